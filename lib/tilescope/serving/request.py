"""From names, paths and flat settings to a Scenario and a Trace."""

import os
from typing import Any

from tilescope.serving.classes import load_classes
from tilescope.serving.scenario import Scenario
from tilescope.serving.settings import Prices, Serving
from tilescope.serving.trace import Trace
from tilescope.serving.trace_files import read_trace
from tilescope.serving.workload import Workload, generate_trace
from tilescope.sim import MachineLike
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.models import Model, load_model

GENERATED = ("chat", "router")
_Source = str | os.PathLike[str]


def make_scenario(
    model: Model | _Source,
    machine: MachineLike = "h100",
    classes: _Source | None = None,
    draft_model: Model | _Source | None = None,
    **settings: Any,
) -> Scenario:
    """`settings` are fields of Serving and of Prices."""
    prices = {name: settings.pop(name) for name in Prices.model_fields if name in settings}
    scenario = Scenario(
        model=_model(model),
        machine=Experiment(machine=machine).machine,
        serving=Serving(**settings),
        prices=Prices(**prices),
        classes=load_classes(classes) if classes else (),
        draft_model=_model(draft_model) if draft_model else None,
    )
    if draft_model and not scenario.speculates:
        raise InputError("draft_model needs draft_tokens, or a class whose strategy is speculative")
    return scenario


def make_trace(
    source: _Source, scenario: Scenario, workload: Workload | None = None, name: str = ""
) -> Trace:
    """A file; or "chat"; or "router", which has the scenario's classes in equal shares."""
    if source not in GENERATED:
        return read_trace(source, name)
    if source == "router" and not scenario.classes:
        raise InputError('the router workload needs classes; give classes="router" or a file')
    classes = scenario.classes if source == "router" else ()
    return generate_trace(workload or Workload(), classes, scenario.serving.seed)


def _model(given: Model | _Source) -> Model:
    return given if isinstance(given, Model) else load_model(given)

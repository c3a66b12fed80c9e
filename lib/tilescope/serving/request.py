"""From names, paths and flat settings to a Scenario and a Trace."""

from typing import Any

from tilescope.run.progress import Progress, quiet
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
from tilescope.spec.reading import FilePath

GENERATED = ("chat", "router")


def make_scenario(
    model: Model | FilePath,
    machine: MachineLike = "h100",
    classes: FilePath | None = None,
    draft_model: Model | FilePath | None = None,
    **settings: Any,
) -> Scenario:
    """A model and a machine, by name or file. `settings` are fields of Serving and of Prices."""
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
    source: FilePath, scenario: Scenario, workload: Workload | None = None, progress: Progress = quiet
) -> Trace:
    """Reads a file, or generates "chat" or "router", which has the scenario's classes in equal shares."""
    if source not in GENERATED:
        return read_trace(source, progress=progress)
    if source == "router" and not scenario.classes:
        raise InputError('the router workload needs classes; give classes="router" or a file')
    classes = scenario.classes if source == "router" else ()
    return generate_trace(workload or Workload(), classes, scenario.serving.seed)


def _model(given: Model | FilePath) -> Model:
    return given if isinstance(given, Model) else load_model(given)

"""`tilescope replay`: a trace through the scheduler, with each step priced by the simulator."""

import json as json_format
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from tilescope.app.terminal import progress_bar
from tilescope.app.value_flags import value_flags, value_from
from tilescope.serving import sweep as sweeps
from tilescope.serving.opened_step import OpenedStep, open_step
from tilescope.serving.replay import replay as run_replay
from tilescope.serving.report import LATENCIES, STATISTICS, summarise
from tilescope.serving.request import GENERATED, make_scenario, make_trace
from tilescope.serving.settings import Prices, Serving, Target
from tilescope.serving.workload import Workload
from tilescope.sim.explain import format_us
from tilescope.spec.errors import InputError
from tilescope.spec.experiment_files import save_experiment

Switch = Annotated[bool, Parameter(negative=())]
if TYPE_CHECKING:
    Flags = Any
else:
    _SECTIONS = {"Server": Serving, "Generated workload": Workload, "Cost": Prices, "Sweep": Target}
    Flags = value_flags("ReplayFlags", _SECTIONS)


def replay(
    trace: str,
    /,
    *,
    model: str = "llama-3.1-8b",
    machine: str = "h100",
    classes: str | None = None,
    draft_model: str | None = None,
    sweep: Switch = False,
    step: int | None = None,
    save: Path | None = None,
    json: Switch = False,
    flags: Flags | None = None,
) -> int:
    """Simulate serving a trace of requests.

    Parameters
    ----------
    trace
        A file in the Azure, Mooncake, BurstGPT or Bailian format, or a table of arrival_s, input_tokens and
        output_tokens. Or a generated workload: chat, or router for the classes in equal shares.
    model
        A model preset, a config.json, its folder or a Hub name.
    machine
        The machine that is simulated: a name, or a machine file.
    classes
        A TOML file of request classes, or router for the built-in ones.
    draft_model
        The model that drafts, when there are draft tokens.
    sweep
        Find the page size, cache format and batch limit that meet the target at least cost.
    step
        Show this one step of the main model, counted from 0.
    save
        With --step: write its attention, with the real lengths and block table, as an experiment.
    json
        Print JSON.
    """
    workload, target = value_from(flags, Workload), value_from(flags, Target)
    for given, needs, applies in (
        (workload.model_fields_set, f"a generated workload ({' or '.join(GENERATED)})", trace in GENERATED),
        (target.model_fields_set, "--sweep", sweep),
        ({"save"} if save else set(), "--step", step is not None),
        ({"step"} if step is not None else set(), "a single replay, not a sweep", not sweep),
    ):
        if given and not applies:
            raise InputError(f"--{min(given).replace('_', '-')} needs {needs}; leave it out")
    settings = dict(value_from(flags, Serving)) | dict(value_from(flags, Prices))
    scenario = make_scenario(
        model, machine, classes or ("router" if trace == "router" else None), draft_model, **settings
    )
    requests = make_trace(trace, scenario, workload)
    with progress_bar() as progress:
        if sweep:
            points = sweeps.sweep_serving(requests, scenario, target, progress=progress)
            found: Any = {
                "best": asdict(points[0]) if points[0].meets else None,
                "points": [*map(asdict, points)],
            }
            words = _sweep_report(points, target)
        elif step is not None:
            opened = open_step(requests, scenario, step, progress=progress)
            found = {name: value for name, value in vars(opened).items() if name != "experiments"}
            words = _step_report(opened)
            if save:
                save_experiment(next(iter(opened.experiments.values())), save)
        else:
            found = summarise(run_replay(requests, scenario, progress))
            words = _report(found)
    print(json_format.dumps(found, indent=2) if json else "\n".join(words))
    return int(sweep and not found["best"])


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _time(ms: float | None) -> str:
    return "-" if ms is None else format_us(1e3 * ms)


def _report(found: dict[str, Any]) -> list[str]:
    def show(name: str, form: str = ",") -> str:
        return _figure(found[name], form)

    labels = STATISTICS
    failed = f"; {show('failed_in_trace')} that failed in the trace are left out" * bool(
        found["failed_in_trace"]
    )
    lines = [
        f"Requests   {show('requests')} ({found['format']}): "
        f"{show('finished')} finished, {show('refused')} refused{failed}",
        *(f"Refused    line {refusal['line']}: {refusal['reason']}" for refusal in found["refusals"][:5]),
        f"Simulated  {show('duration_s', ',.1f')} s on {found['machine']}, in {show('steps')} steps: "
        f"{show('output_tokens_per_s', ',.0f')} output tokens a second",
        *(
            f"Device     {device['model']}: busy {_figure(device['busy'], '.0%')}, mean batch "
            f"{_figure(device['mean_batch'], '.1f')}, "
            f"at most {device['peak_pages']:,} of {device['pages']:,} pages"
            for device in found["devices"]
        ),
        f"Memory     {show('waste', '.1%')} of held slots were unused; {show('preemptions')} preemptions",
        f"Prompts    {show('prompt_tokens')} tokens, {show('reusable_prompt_tokens')} reusable, "
        f"{show('cached_prompt_tokens')} found in the prefix cache; "
        f"{show('result_hit_rate', '.1%')} of answers came from the result cache",
        *(
            [f"Drafts     {show('draft_acceptance', '.0%')} of draft tokens kept"]
            if found["draft_acceptance"]
            else []
        ),
        f"Cost       ${show('cost_per_million_tokens', ',.3f')} a million tokens at this load, "
        f"against ${show('api_cost_per_million_tokens', ',.3f')} from the API",
        *(f"Note       {note}" for note in found["notes"]),
        "",
        f"{'Simulated time':30}" + "".join(f"{label:>11}" for label in labels),
    ]
    for row in (found, *found["classes"]):
        lines += (
            [f"{row['name']}: {row['requests']:,} requests on {row['model']}"] if row is not found else []
        )
        for name, title in LATENCIES.items():
            lines.append(
                f"  {title:28}" + "".join(f"{_time(row[f'{name}_{label}']):>11}" for label in labels)
            )
    return lines


def _step_report(opened: OpenedStep) -> list[str]:
    tokens = sum(q_len for q_len, _, _ in opened.lengths)
    return [
        f"Step {opened.number:,} starts at {opened.start_s:,.3f} s, with {len(opened.lengths):,} sequences "
        f"and {tokens:,} new tokens. The replay charged {format_us(opened.replayed_us)}.",
        "",
        f"{'Part':34}{'Layers':>7}{'Simulated':>12}",
        *(f"{name:34}{times:>7}{format_us(us):>12}" for name, times, us in opened.parts),
        f"{'all':41}{format_us(sum(us for _, _, us in opened.parts)):>12}",
    ]


def _sweep_report(points: list[sweeps.SweepPoint], target: Target) -> list[str]:
    layout = "{:>9} {:>6} {:>9} {:>10} {:>12} {:>10} {:>8} {:>12}"
    goal = f"{target.percentile:g}% within {_time(target.ttft_ms)} to the first token"
    goal += f" and {_time(target.tpot_ms)} a token"
    verdict = "The first row is the cheapest." if points[0].meets else "No setting meets it at any load."
    lines = [f"Target: {goal}. {verdict} Times are simulated.", ""]
    lines.append(
        layout.format(
            "Page size", "Cache", "Sequences", "Load", "First token", "Per token", "Refused", "$ a million"
        )
    )
    for point in points:
        load, cost = f"{point.load:.3g}x", _figure(point.cost_per_million_tokens, ".4f")
        figures = load if point.meets else "misses", _time(point.ttft_ms), _time(point.tpot_ms), point.refused
        lines.append(
            layout.format(
                point.page_size, point.cache_dtype, point.max_seqs, *figures, cost if point.meets else "-"
            )
        )
    return lines

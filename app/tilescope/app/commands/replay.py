"""`tilescope replay`: a trace through the scheduler, with each step priced by the simulator."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilescope.app.serve import advice
from tilescope.app.serve.advice import dollars, ms_text
from tilescope.app.terminal import Switch, labelled, print_json, progress_bar
from tilescope.app.value_flags import value_flags, value_from
from tilescope.app.wording import bytes_text, counted
from tilescope.serving.opened_step import OpenedStep, open_step
from tilescope.serving.replay import replay as run_replay
from tilescope.serving.report import LATENCIES, STATISTICS, summarise
from tilescope.serving.request import GENERATED, make_scenario, make_trace
from tilescope.serving.scenario import Scenario
from tilescope.serving.settings import Prices, Serving, Stretch, Target
from tilescope.serving.sweep import Swept, sweep_serving
from tilescope.serving.workload import Workload
from tilescope.sim import get_machine
from tilescope.sim.explain import format_us
from tilescope.spec.errors import InputError
from tilescope.spec.experiment_files import save_experiment
from tilescope.spec.saving import check_writable

if TYPE_CHECKING:
    Flags = Any
else:
    Flags = value_flags(
        "ReplayFlags",
        {"Server": Serving, "Sweep": Target, "Trace file": Stretch, "Workload": Workload, "Cost": Prices},
    )

_SWEPT = {"page_size": "page_sizes", "cache_dtype": "cache_dtypes", "max_seqs": "batch_limits"}
_LABEL_WIDTH = 11
_LISTED = 4  # refusals, and replicas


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
    """Simulate serving a trace of requests, or find the settings that serve it best.

    Parameters
    ----------
    trace
        A file (Azure, Mooncake, BurstGPT, Bailian, or arrival_s,input_tokens,output_tokens), chat or router.
    model
        A model preset, a config.json, its folder or a Hub name.
    machine
        The machine that is simulated: a name, or a machine file.
    classes
        A TOML file of request classes, or router for the built-in ones.
    draft_model
        The model that drafts, when there are draft tokens.
    sweep
        Recommend a page size, cache format and batch limit, with their costs. One that is given is kept.
    step
        Show this one step of the main model, counted from 0.
    save
        With --step: write its attention, with the real lengths and block table, as an experiment.
    json
        Print JSON.
    """
    serving, prices = value_from(flags, Serving), value_from(flags, Prices)
    workload, stretch, target = (
        value_from(flags, Workload),
        value_from(flags, Stretch),
        value_from(flags, Target),
    )
    for given, needs, applies in (
        (workload.model_fields_set, f"a generated workload ({' or '.join(GENERATED)})", trace in GENERATED),
        (stretch.model_fields_set, "a trace file", trace not in GENERATED),
        (target.model_fields_set, "--sweep", sweep),
        ({"save"} if save else set(), "--step", step is not None),
        ({"step"} if step is not None else set(), "a single replay, not a sweep", not sweep),
        ({"replicas"} & serving.model_fields_set, "a single replay, since a sweep finds it", not sweep),
    ):
        if given and not applies:
            raise InputError(f"{_flag(min(given))} needs {needs}; leave it out")
    if save:
        check_writable(save)
    classes = classes or ("router" if trace == "router" else None)
    scenario = make_scenario(model, machine, classes, draft_model, **dict(serving), **dict(prices))
    with progress_bar() as progress:
        requests = make_trace(trace, scenario, workload, progress).between(stretch.start, stretch.duration)
        if sweep:
            kept: Any = {
                _SWEPT[name]: [value]
                for name, value in serving
                if name in _SWEPT.keys() & serving.model_fields_set
            }
            swept = sweep_serving(requests, scenario, target, **kept, progress=progress)
            found: dict[str, Any] = asdict(swept) | {"target": dict(target), "simulated": True}
            found |= {"model": scenario.model.name, "machine": _machine_name(scenario)}
            words = _sweep_report(swept, scenario)
        elif step is not None:
            opened = open_step(requests, scenario, step, progress=progress)
            found = {name: value for name, value in vars(opened).items() if name != "experiments"}
            words = _step_report(opened)
            if save:
                save_experiment(next(iter(opened.experiments.values())), save)
        else:
            found = summarise(run_replay(requests, scenario, progress))
            words = [labelled(_summary(found), _LABEL_WIDTH), "", *_latency_table(found)]
    if json:
        print_json(found)
    else:
        print("\n".join(words))
    return int(sweep and not (swept.best and swept.best.meets))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _summary(found: dict[str, Any]) -> list[tuple[str, str]]:
    def show(name: str, form: str = ",") -> str:
        return _figure(found[name], form)

    def optional(name: str, words: str) -> str:
        return words if found[name] else ""

    replicas, where = found["replicas"], "request" if found["format"] == "generated" else "line"
    return [
        (
            "Requests",
            f"{show('requests')} ({found['format']}): {show('finished')} finished, {show('refused')} refused"
            + optional(
                "failed_in_trace", f"; {show('failed_in_trace')} failed in the trace and are left out"
            ),
        ),
        *(("Refused", f"{where} {one['line']}: {one['reason']}") for one in found["refusals"][:_LISTED]),
        (
            "Simulated",
            f"{show('duration_s', ',.1f')} s on {found['machine']}, in {show('steps')} steps: "
            f"{show('output_tokens_per_s', ',.0f')} output tokens a second",
        ),
        *(("Replica", _replica_line(replica)) for replica in replicas[:_LISTED]),
        ("", f"and {len(replicas) - _LISTED} more, which --json lists" * (len(replicas) > _LISTED)),
        (
            "Pool",
            f"{show('waste', '.1%')} of held slots unused; {counted(found['preemptions'], 'preemption')}",
        ),
        (
            "Prompts",
            f"{show('prompt_tokens')} tokens, {show('reusable_prompt_tokens')} reusable, "
            f"{show('cached_prompt_tokens')} found in the prefix cache",
        ),
        (
            "Answers",
            optional("result_hit_rate", f"{show('result_hit_rate', '.1%')} came from the result cache"),
        ),
        ("Drafts", optional("draft_acceptance", f"{show('draft_acceptance', '.0%')} of draft tokens kept")),
        (
            "Cost",
            f"{dollars(found['cost_per_million_tokens'])} a million tokens at this load, against "
            f"{dollars(found['api_cost_per_million_tokens'])} from the API",
        ),
        *(("Note", note) for note in found["notes"]),
    ]


def _replica_line(replica: dict[str, Any]) -> str:
    return (
        f"{replica['name']}: busy {_figure(replica['busy'], '.0%')}, mean batch "
        f"{_figure(replica['mean_batch'], '.1f')}; weights {bytes_text(replica['weight_bytes'])}, cache "
        f"up to {bytes_text(replica['peak_cache_bytes'])} of {bytes_text(replica['cache_bytes'])}"
    )


def _latency_table(found: dict[str, Any]) -> list[str]:
    lines = [f"{'Simulated time':30}" + "".join(f"{label:>11}" for label in STATISTICS)]
    for row in (found, *found["classes"]):
        if row is not found:
            lines.append(f"{row['name']}: {row['requests']:,} requests on {row['model']}")
        for name, title in LATENCIES.items():
            times = (ms_text(row[f"{name}_{label}"]) for label in STATISTICS)
            lines.append(f"  {title:28}" + "".join(f"{time:>11}" for time in times))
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


def _machine_name(scenario: Scenario) -> str:
    return get_machine(scenario.machine, measure=False).name


def _sweep_report(swept: Swept, scenario: Scenario) -> list[str]:
    target, serving = swept.target, scenario.serving
    devices = f"{serving.tensor_parallel} x " * (serving.tensor_parallel > 1) + _machine_name(scenario)
    lines = [
        ("Serving", f"{scenario.model.name} with {serving.weights} weights, simulated on {devices}."),
        ("Target", f"{advice.latencies(target, target.ttft_ms, target.tpot_ms)}."),
        *advice.advice(swept, scenario.prices),
    ]
    if swept.best:
        settings = advice.settings_of(swept.best).items()
        lines.append(("Flags", " ".join(f"{_flag(name)} {value}" for name, value in settings if value)))
    words = [labelled(lines, _LABEL_WIDTH)]
    if not swept.points[0].meets:
        return words
    shown = swept.best_of_each_format()
    others = [point for point in swept.points if point.cache_dtype == swept.points[0].cache_dtype][1:]
    words += [
        "",
        "The best of each format, then the first-ranked format's other settings.",
        advice.ROWS_CAPTION,
        "",
    ]
    for cells in (advice.HEADINGS, *map(advice.row, shown), *[()] * bool(others), *map(advice.row, others)):
        widths = (max(len(heading), 6) for heading in advice.HEADINGS)
        words.append(" ".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=False)))
    return words

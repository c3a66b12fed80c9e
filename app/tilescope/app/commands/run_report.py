"""The text that `tilescope run` prints."""

from tilescope.app.problem_text import problem_text
from tilescope.app.terminal import labelled
from tilescope.plan.expert_load import expert_load
from tilescope.run.result import Result
from tilescope.sim.explain import format_us
from tilescope.spec.field_text import to_text

_LABEL_WIDTH = 11


def report(result: Result) -> str:
    """The verdict and the times, and for a layer a table of its operations."""
    done, verdict, simulation = result.execution, result.execution.verdict, result.simulation
    timing, part = done.timing, "the sample" if done.sample else "the output"
    threads = f"{done.threads_used} of {done.threads}" if done.threads_used < done.threads else done.threads
    checked = f" Checked {verdict.checked_rows:,} of {verdict.rows:,} rows of {part}."
    tolerance = f"{verdict.kernel_excess:.1%} of its tolerance"
    took = format_us(timing.median_us) + (" for the sample alone," if done.sample else "")
    if getattr(done.problem, "devices", 1) > 1 and done.steps:
        took += " with the devices' shards run in turn"
    schedule = " ".join(f"{name}={to_text(value)}" for name, value in done.schedule if value is not None)
    lines = [
        ("Problem", problem_text(result.experiment.problem)),
        ("Schedule", schedule),
        ("Sample", f"Too large to run here, so this ran on {done.sample}." if done.sample else ""),
        ("Verdict", f"{verdict.summary}.{checked if verdict.checked_rows < verdict.rows else ''}"),
        (
            "Error",
            f"The kernel added {verdict.kernel_error:.2g} ({tolerance}) and "
            f"storage lost {verdict.storage_error:.2g}, on outputs of up to {verdict.output_size:.3g}.",
        ),
        (
            "Measured",
            f"{took} on this CPU ({done.isa}, threads: {threads}; "
            f"median of {timing.repeats}, best {format_us(timing.best_us)}).",
        ),
        (
            "Simulated",
            f"{format_us(result.predicted_us)} on {simulation.machine.name}. {simulation.error_note}",
        ),
        ("Why", simulation.explanation),
        ("Experts", _expert_load(result)),
        *(("Warning", f"{warning}.") for warning in result.warnings),
    ]
    text = labelled(lines, _LABEL_WIDTH)
    return "\n".join([text, "", *_step_table(result)]) if done.steps else text


def _expert_load(result: Result) -> str:
    step = getattr(result.simulation, "steps", {}).get("gate_up", result.simulation)
    if not getattr(getattr(step, "problem", None), "expert_rows", None):
        return ""
    return expert_load(step.problem, step.schedule.tile_m).sentence


def _step_table(result: Result) -> list[str]:
    width = max(11, *map(len, result.execution.steps))
    layout = f"{{:10}} {{:{width}}} " + "{:>18} {:>9} {:>10} {:>10} {:>10}"
    measured = "Sample" if result.execution.sample else "Measured"
    lines = [layout.format("Stage", "Operation", "Tile", "Error", "Bytes", measured, "Simulated")]
    for step in result.step_summaries():
        done, tile = result.execution.steps.get(step["name"]), step["schedule"]
        sizes = [tile[name] for name in ("tile_q", "tile_kv", "tile_m", "tile_k", "tile_n") if name in tile]
        sizes = ["-"] if step["link_bytes"] else sizes
        error = took = "-"
        if done:
            error = f"{done.verdict.kernel_error:.2g}" if done.verdict.ok else "WRONG"
            took = format_us(done.timing.median_us)
        figures = (
            error,
            f"{(step['link_bytes'] or step['bytes']) / 1e6:.2f} MB",
            took,
            format_us(step["predicted_us"]),
        )
        lines.append(layout.format(step["stage"], step["name"], " x ".join(map(str, sizes)), *figures))
    return [*lines, "", "A tile is queries x keys, rows x columns, or a matmul's m x k x n."]

"""One step of a replay: its operations, its sequences, and the way into the Workbench."""

from collections.abc import Callable, Sequence

from tilescope.app.blocks import Block, bar, box, card, columns, table
from tilescope.app.controls import index_control
from tilescope.app.handover import workbench_link
from tilescope.app.serve.settings import Settings
from tilescope.app.wording import counted, time_text
from tilescope.serving.opened_step import OpenedStep
from tilescope.serving.step import phase

_LISTED_SEQUENCES = 256


def step_view(
    desk: Settings, steps: int, open_step: Callable[..., None], picker: Block | None, step: OpenedStep
) -> list[Block | None]:
    tokens, total = sum(q_len for q_len, *_ in step.lengths), sum(us for *_, us in step.parts)
    caption = (
        f"At {step.start_s:,.3f} s: {counted(len(step.lengths), 'sequence')} and "
        f"{counted(tokens, 'new token')}. "
        f"Its operations add up to {time_text(total)}; the replay charged {time_text(step.replayed_us)}, "
        "with any draft and host time."
    )
    name, which = desk.option("part", "Operation", {name: name for name in step.experiments})
    opener = box("line", which, workbench_link("open_step", step.experiments[name]))
    mover = index_control("step", "Step", step.number, steps, lambda number: open_step(number=number))
    tables = columns(box("", _parts(step)), _sequences(step))
    return [card(f"Step {step.number:,}", caption, opener, tables, tools=[picker, mover])]


def _parts(step: OpenedStep) -> Block:
    slowest = max(us for *_, us in step.parts)
    rows = [
        [name, str(times), bar(us / slowest, "simulated", time_text(us))] for name, times, us in step.parts
    ]
    return table("parts", ["Operation", "Times", "Simulated, in all"], rows, align="lrl")


def _sequences(step: OpenedStep) -> Block:
    tables = next(iter(step.experiments.values())).block_table or [()] * len(step.lengths)
    rows = [
        [f"{request:,}", phase(q_len, sampled), f"{q_len:,}", f"{kv_len:,}", _pages_text(pages)]
        for request, (q_len, kv_len, sampled), pages in zip(step.requests, step.lengths, tables, strict=True)
    ]
    headings = ["Request", "Phase", "New", "Keys", "Block table"]
    return table("sequences", headings, rows[:_LISTED_SEQUENCES], align="rlrrl")


def _pages_text(pages: Sequence[int]) -> str:
    held = [str(page) for page in pages if page >= 0]
    return ", ".join(held if len(held) <= 5 else [*held[:3], "…", held[-1]]) or "contiguous"

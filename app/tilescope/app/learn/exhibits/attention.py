"""The faults of the walk."""

from collections.abc import Iterator
from functools import partial

from tilescope.app.blocks import Block, text
from tilescope.app.learn.exhibit import Exhibit
from tilescope.app.learn.marks import trial_picture
from tilescope.check.diff import judge
from tilescope.check.expect import expect_attention
from tilescope.check.faults.catalogue import faults
from tilescope.check.faults.fault import Fault
from tilescope.check.faults.host import Host
from tilescope.check.faults.trial import Trial

_ROOMS = {
    "masks": "Masks and windows", "pages": "Pages and slots", "quantisation": "Narrow formats",
    "rope_and_mla": "RoPE and MLA", "softmax": "Online softmax", "splits": "Splits and merges",
}  # fmt: skip
_SCORES = {
    "low": "very negative scores", "high": "very large scores", "outliers": "two outlier channels",
}  # fmt: skip


def _describe(trial: Trial) -> str:
    problem = trial.problem
    parts = [
        f"lengths {', '.join(map(str, problem.kv_lens))}",
        f"{problem.q_len} new each",
        f"width {problem.head_dim}",
        problem.window and f"a window of {problem.window}",
        problem.softcap and f"a cap of {problem.softcap:g}",
        trial.split and f"splits of {trial.split}",
        _SCORES.get(trial.scores),
        trial.unused != 0 and "NaN in unused slots",
        trial.zero_rows and "a row of zeros",
        trial.full_pool and "a full pool",
        "shuffled pages" if trial.shuffled else "pages in order",
    ]
    return "; ".join(str(part) for part in parts if part)


def _mark(fault: Fault, on: bool) -> Iterator[Block]:
    yield from trial_picture(fault.trial, fault.walk if on else Host)
    yield text(
        f"The input: {_describe(fault.trial)}. Tiles and pages hold {fault.trial.tile_kv} keys.", "muted"
    )


def _smallest(fault: Fault, on: bool) -> str:
    numbers = [f"{value:,}" if isinstance(value, int) else f"{value:.{9 if abs(value) > 1e4 else 4}g}"
               for value in fault.smallest(fault.walk if on else Host)]  # fmt: skip
    listed = numbers[0] if len(numbers) == 1 else f"[{', '.join(numbers)}]"
    return listed.replace("nan", "NaN").replace("inf", "∞").replace("-", "−")


def _ordinary(fault: Fault) -> str:
    trial = fault.trial.change(**fault.ordinary)
    walk = trial.walk(fault.walk)
    passes = judge(walk.attend_all()[0], expect_attention(walk.call)).ok
    return f"With the fault on, the output passes a test on random data with {_describe(trial)}." * passes


EXHIBITS = [
    Exhibit(
        fault.name, fault.title, _ROOMS.get(fault.walk.__module__.rpartition(".")[2], "Attention"),
        fault.story,
        partial(_mark, fault), fault.smallest_input, partial(_smallest, fault), fault.hidden_by,
        getattr(fault.walk, fault.step), fault.fix, fault.reports, partial(_ordinary, fault),
    )
    for fault in faults().values()
]  # fmt: skip

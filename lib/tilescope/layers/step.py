"""A layer is a list of Steps. Each reads named tensors, and leaves its result under its own name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilescope.spec.formats import FloatName
from tilescope.spec.problem import Problem, RowOp
from tilescope.spec.schedule import Schedule

# Takes a step's inputs by role. It gives the result, or a dict: the result under "", and more tensors.
Compute = Callable[..., Any]


@dataclass(frozen=True)
class Source:
    """Where a step finds an input: a tensor of the layer, a weight or an earlier result, or a part of one.

    A step's result has the step's name. It may leave further tensors, such as NAME.scale.
    """

    tensor: str
    heads: int | None = None  # each token's row is cut into this many heads
    columns: tuple[int, int] | None = None  # of each head, or else of the row
    within: tuple[int, int] | None = None  # the columns of the row that hold those heads; all if None

    @property
    def step(self) -> str:
        """The step that made it, if one did."""
        return self.tensor.partition(".")[0]


@dataclass(frozen=True)
class Step:
    """One named Problem of a list, with its inputs and its schedule."""

    name: str
    stage: str
    summary: str
    problem: Problem
    inputs: dict[str, Source]  # by the role that they have in the problem: x, w, gamma, cos...
    schedule: Schedule = field(default_factory=Schedule)
    accelerator_only: bool = False  # data movement that is priced there, and that the C kernels do not need
    compute: Compute | None = None  # runs in NumPy; the problem then only gives its price
    peers: range = range(0)  # the devices in its collective


class StepList:
    """Builds a list of steps. Each method adds one and returns its name, for later steps to read."""

    def __init__(self, working: FloatName) -> None:
        self.working = working  # the format of results
        self.steps: dict[str, Step] = {}
        self.stage = ""  # of the steps that are added next

    def add(
        self,
        name: str,
        summary: str,
        problem: Problem,
        compute: Compute | None = None,
        **inputs: Source | str | None,
    ) -> str:
        """An input that is None is left out."""
        sources = {
            role: Source(source) if isinstance(source, str) else source
            for role, source in inputs.items()
            if source is not None
        }
        self.steps[name] = Step(name, self.stage, summary, problem, sources, compute=compute)
        return name

    def swiglu(self, name: str, x: str, rows: int, inner: int) -> str:
        """x holds `inner` gate columns, then as many up columns."""
        problem = RowOp(kind="activation", rows=rows, width=inner, gated=True, dtype=self.working)
        gate, up = Source(x, columns=(0, inner)), Source(x, columns=(inner, 2 * inner))
        return self.add(name, "SwiGLU", problem, x=gate, up=up)


def edges(steps: Mapping[str, Step]) -> list[tuple[str, str]]:
    """(maker, reader) for each pair of steps of which one reads the other's result."""
    pairs = [(source.step, step.name) for step in steps.values() for source in step.inputs.values()]
    return [pair for pair in dict.fromkeys(pairs) if pair[0] in steps]

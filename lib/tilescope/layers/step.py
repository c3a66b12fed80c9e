"""A layer is a list of Steps. Each reads named tensors, and leaves its result under its own name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilescope.spec.problem import Problem
from tilescope.spec.schedule import Schedule

# Takes a step's inputs by role. It gives the result, or a dict: the result under "", and more tensors.
Compute = Callable[..., Any]


@dataclass(frozen=True)
class Source:
    """An input of the layer, a weight, or a step's result. A step may leave more, such as NAME.scale."""

    tensor: str
    heads: int | None = None  # each token's row is first cut into this many heads
    columns: tuple[int, int] | None = None  # then only these are taken
    within: tuple[int, int] | None = None  # before both, the row is cut down to these columns

    @property
    def step(self) -> str:
        """The step that made it, if one did."""
        return self.tensor.partition(".")[0]


@dataclass(frozen=True)
class Step:
    name: str
    stage: str
    summary: str
    problem: Problem
    inputs: dict[str, Source]  # by the role that they have in the problem: x, w, gamma, cos...
    schedule: Schedule = field(default_factory=Schedule)
    accelerator_only: bool = False  # data movement that is priced there, and that the C kernels do not need
    compute: Compute | None = None  # runs in NumPy; the problem then only gives its price
    peers: range = range(0)  # the devices in its collective


def edges(steps: Mapping[str, Step]) -> list[tuple[str, str]]:
    """(maker, reader) for each pair of steps of which one reads the other's result."""
    pairs = [(source.step, step.name) for step in steps.values() for source in step.inputs.values()]
    return [pair for pair in dict.fromkeys(pairs) if pair[0] in steps]

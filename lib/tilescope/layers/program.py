"""One device's list of steps, with its part of the whole layer's tensors."""

from dataclasses import dataclass, field
from typing import Any

from tilescope.layers.llama import weight_matmul
from tilescope.layers.step import Compute, Source, Step
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.links import Collective
from tilescope.spec.problem import Problem, RowOp, Transfer

Piece = tuple[str, Any]  # a tensor's name, and a NumPy index into it


@dataclass
class Program:
    """Every device's steps come in the same order, but a device leaves out those that it has no rows for."""

    layer: ExpertsLayer | ShardedLayer
    device: int
    steps: dict[str, Step] = field(default_factory=dict)
    given: dict[str, Piece] = field(default_factory=dict)  # its own name for a piece of an input or a weight
    results: list[Piece] = field(default_factory=list)  # a step, and where it lies in the whole output
    stage: str = ""  # of the steps that are added next

    def add(
        self,
        name: str,
        summary: str,
        problem: Problem,
        compute: Compute | None = None,
        **inputs: Source | str,
    ) -> str:
        sources = {role: Source(one) if isinstance(one, str) else one for role, one in inputs.items()}
        self.steps[name] = Step(name, self.stage, summary, problem, sources, compute=compute)
        return name

    def take(self, tensor: str, index: Any = ..., name: str = "") -> str:
        self.given[name or tensor] = tensor, index
        return name or tensor

    def matmul(
        self, name: str, summary: str, x: str, w: str, shape: tuple[int, int, int], **fields: Any
    ) -> str:
        """`shape` is m, n and k."""
        fields = {"dtype": self.layer.dtype, "out_dtype": self.layer.working} | fields
        return self.add(name, summary, weight_matmul(*shape, **fields), x=x, w=w)

    def swiglu(self, name: str, x: str, rows: int, inner: int) -> str:
        problem = RowOp(kind="activation", rows=rows, width=inner, gated=True, dtype=self.layer.working)
        gate, up = Source(x, columns=(0, inner)), Source(x, columns=(inner, 2 * inner))
        return self.add(name, "SwiGLU", problem, x=gate, up=up)

    def move(self, name: str, summary: str, shape: tuple[int, int], compute: Compute, **inputs: str) -> str:
        """Rows that NumPy moves here. They are priced as a copy."""
        problem = Transfer(rows=shape[0], width=shape[1], dtype=self.layer.working)
        return self.add(name, summary, problem, compute, **inputs)

    def collective(
        self, name: str, summary: str, kind: Collective, x: str, shape: tuple[int, int], **fields: Any
    ) -> str:
        """Among `peers`, by default all. A device that is alone has nothing to do."""
        layer = self.layer
        peers = fields.pop("peers", range(layer.devices))
        if len(peers) == 1:
            return x
        problem = Transfer(
            collective=kind, rows=shape[0], width=shape[1], devices=len(peers), algorithm=layer.algorithm,
            dtype=layer.link_dtype or layer.working, **fields,
        )  # fmt: skip
        self.steps[name] = Step(name, self.stage, summary, problem, {"x": Source(x)}, peers=peers)
        return name

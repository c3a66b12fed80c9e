"""One device's list of steps, with its part of the whole layer's tensors."""

from typing import Any

from tilescope.layers.llama import weight_matmul
from tilescope.layers.step import Compute, Source, Step, StepList
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.links import Collective
from tilescope.spec.problem import Transfer

Piece = tuple[str, Any]  # a tensor's name, and a NumPy index into it


class Program(StepList):
    """Every device's steps come in the same order, but a device leaves out those that it has no rows for."""

    def __init__(self, layer: ExpertsLayer | ShardedLayer, device: int) -> None:
        super().__init__(layer.working)
        self.layer, self.device = layer, device
        self.given: dict[str, Piece] = {}  # the pieces of inputs and weights that it holds, by its own names
        self.results: list[Piece] = []  # steps, and where their results lie in the whole output

    def take(self, tensor: str, index: Any = ..., name: str = "") -> str:
        """Gives the device `tensor[index]`, by default under the tensor's own name."""
        self.given[name or tensor] = tensor, index
        return name or tensor

    def matmul(
        self, name: str, summary: str, x: str, w: str, shape: tuple[int, int, int], **fields: Any
    ) -> str:
        """`shape` is m, n and k."""
        fields = {"dtype": self.layer.dtype, "out_dtype": self.working} | fields
        return self.add(name, summary, weight_matmul(*shape, **fields), x=x, w=w)

    def move(self, name: str, summary: str, shape: tuple[int, int], compute: Compute, **inputs: str) -> str:
        """Rows that NumPy moves here. They are priced as a copy."""
        problem = Transfer(rows=shape[0], width=shape[1], dtype=self.working)
        return self.add(name, summary, problem, compute, **inputs)

    def collective(
        self,
        name: str,
        summary: str,
        kind: Collective,
        x: str,
        shape: tuple[int, int],
        peers: range | None = None,
        shares: Any = None,
    ) -> str:
        """Among `peers`, by default all. `shape` is the whole tensor's. A device that is alone keeps x."""
        layer = self.layer
        peers = peers or range(layer.devices)
        if len(peers) == 1:
            return x
        problem = Transfer(
            collective=kind, rows=shape[0], width=shape[1], shares=shares, devices=len(peers),
            algorithm=layer.algorithm, dtype=layer.link_dtype or self.working,
        )  # fmt: skip
        self.steps[name] = Step(name, self.stage, summary, problem, {"x": Source(x)}, peers=peers)
        return name

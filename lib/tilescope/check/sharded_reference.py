"""Expert blocks and sharded layers in float64, on one device. It knows nothing of Steps, lists or links."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tilescope.check import reference
from tilescope.check.reference import Floats
from tilescope.check.row_reference import activation, rms_norm, rounded, wide
from tilescope.kernels.arrays import Array
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.experts import ExpertsLayer, Router
from tilescope.spec.problem import RowOp

_QUERIES_AT_ONCE = 128


def gates_of(router: Router, logits: Floats, bias: Array | None) -> dict[int, float]:
    """One token's gates, by expert."""
    scores = reference.softmax(logits)[0] if router.scoring == "softmax" else activation(logits, "sigmoid")
    merit, size = (scores if bias is None else scores + bias).tolist(), router.experts // router.groups
    groups = [range(first, first + size) for first in range(0, router.experts, size)]
    groups.sort(key=lambda group: -sum(sorted(merit[at] for at in group)[-router.group_best :]))
    allowed = [expert for group in groups[: router.top_groups] for expert in group]
    chosen = sorted(allowed, key=lambda expert: (-merit[expert], expert))[: router.per_token]
    total = scores[chosen].sum() + 1e-20 if router.normalise else 1
    return {expert: router.gate_scale * scores[expert] / total for expert in chosen}


@dataclass(frozen=True, eq=False)
class ShardedReference:
    """With `rounding`, results are rounded to the formats that hold them and carry them."""

    layer: ExpertsLayer | ShardedLayer
    tensors: Mapping[str, Array]
    rounding: bool

    def output(self) -> Floats:
        layer, tensors = self.layer, self.tensors
        if isinstance(layer, ExpertsLayer):
            return self._depths(layer) if layer.has_depths else self._experts(layer, wide(tensors["x"]))
        if layer.scheme == "ring":
            return self._round(_attend(layer, wide(tensors["q"]), self._carry(wide(tensors["kv"]))))
        x = wide(tensors["x"])
        if layer.uses("chunks"):
            return self._carry(self._linear(self._carry(x), tensors["w_matmul"]))
        qkv = self._linear(self._norm(x), tensors["w_qkv"])
        attended = _attend(layer, *np.hsplit(qkv, [layer.heads * layer.head_dim]))
        x = self._norm(x + self._carry(self._linear(attended, tensors["w_o"])))
        return self._carry(self._mlp(x, tensors["w_gate_up"], tensors["w_down"]))

    def _depths(self, layer: ExpertsLayer) -> Floats:
        x = wide(self.tensors["x"]).copy()
        scores = (x @ wide(self.tensors["w_depth_score"][0])).tolist()
        ranked = sorted(range(len(x)), key=lambda token: -scores[token])
        if layer.threshold is not None:
            count = sum(score > layer.threshold for score in scores)
        else:
            count = max(1, math.floor(Fraction(layer.capacity or 1).limit_denominator() * len(x)))
        entering = sorted(ranked[:count])
        x[entering] += self._experts(layer, x[entering])
        return x

    def _experts(self, layer: ExpertsLayer, x: Floats) -> Floats:
        tensors, out = self.tensors, np.zeros(x.shape)
        queues: dict[int, list[tuple[int, float]]] = {}
        for token, logits in enumerate(reference.matmul(x, tensors["w_router"])):
            for expert, gate in gates_of(layer, logits, tensors.get("bias")).items():
                queues.setdefault(expert, []).append((token, gate))
        for expert, queue in queues.items():
            tokens, gates = map(np.array, zip(*queue[: layer.expert_limit(len(x))], strict=True))
            result = self._mlp(
                self._carry(x[tokens]), tensors["w_gate_up"][expert], tensors["w_down"][expert]
            )
            out[tokens] += gates[:, None] * self._carry(result)
        if layer.shared_inner:
            out += self._mlp(x, tensors["w_shared_up"], tensors["w_shared_down"])
        return out

    def _mlp(self, x: Floats, gate_up: Array, down: Array) -> Floats:
        gate, up = np.hsplit(self._linear(x, gate_up), 2)
        return self._linear(self._round(activation(gate, "swish") * up), down)

    def _linear(self, x: Floats, w: Array) -> Floats:
        coded = self.rounding and self.layer.dtype.endswith("a8")
        return self._round(reference.matmul(reference.int8_rows(x) if coded else x, w))

    def _norm(self, x: Floats) -> Floats:
        return self._carry(self._round(rms_norm(x, RowOp().eps) * self.tensors["gamma"]))

    def _round(self, x: Floats) -> Floats:
        return rounded(x, self.layer.working) if self.rounding else x

    def _carry(self, x: Floats) -> Floats:
        dtype = self.layer.link_dtype
        if not self.rounding or dtype is None or self.layer.devices == 1:
            return x
        return reference.int8_rows(x) if dtype == "int8" else rounded(x, dtype)


def _attend(layer: ShardedLayer, q: Floats, kv: Floats) -> Floats:
    q, (k, v) = q.reshape(len(q), layer.heads, -1), kv.reshape(len(q), 2, layer.kv_heads, -1).swapaxes(0, 1)
    blocks = np.array_split(np.arange(len(q)), -(-len(q) // _QUERIES_AT_ONCE))
    return np.vstack([reference.attention(q, k, v, tokens=some)[0] for some in blocks]).reshape(len(q), -1)

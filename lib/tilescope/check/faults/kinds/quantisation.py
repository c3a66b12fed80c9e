"""Faults of narrow number formats, and of the loops that unpack them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tilescope.check.faults.fault import Fault, Query, Settings, github
from tilescope.check.faults.host import Cut, Host
from tilescope.check.faults.trial import answer, by_hand, showcase
from tilescope.check.walk import Rows
from tilescope.kernels.arrays import Array
from tilescope.spec.formats import FORMATS

_GROUP = 32  # weights that share a scale
_VECTOR = 4  # keys that the main loop takes at once


class ZeroScale(Host):
    def load_keys(self, rows: Rows, slots: Array) -> tuple[Array, Array]:
        def through_codes(part: Array) -> Array:
            scale = np.where(slots[:, None] < 0, 1, np.abs(part).max(axis=1, keepdims=True))
            return np.asarray(part / scale * scale)

        keys, values = super().load_keys(rows, slots)
        return through_codes(keys), through_codes(values)


@dataclass(frozen=True, eq=False)
class StaysRotated(Host):
    rotated: Literal["values", "keys"] = "values"
    block: int = 0  # columns that are mixed together; 0 is the largest power of two that divides the width

    def load_keys(self, rows: Rows, slots: Array) -> tuple[Array, Array]:
        keys, values = super().load_keys(rows, slots)
        part = values if self.rotated == "values" else keys
        size = np.gcd(part.shape[1], self.block or 1 << 20)
        hadamard = np.where(np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) % 2, -1, 1)
        mixed = (part.reshape(-1, size) @ hadamard.astype(np.float32) / size**0.5).reshape(part.shape)
        return (keys, mixed) if self.rotated == "values" else (mixed, values)


class SaturatingPairs(Host):
    """Of int8 arithmetic it takes only the saturation, so that rounding does not blur the mark."""

    def dot(self, query: Array, keys: Array) -> Array:
        lowest = min(float(query.min()), 0)
        q_step, k_step = _power_above((query.max() - lowest) / 255), _power_above(np.abs(keys).max() / 127)
        products = (query[:, None] - lowest) / q_step * (keys / k_step)  # unsigned times signed
        pairs = np.add.reduceat(products, np.arange(0, keys.shape[1], 2), axis=-1)
        lost = (pairs - pairs.clip(-32768, 32767)).sum(axis=-1)
        return np.asarray(super().dot(query, keys) - lost * q_step * k_step)


@dataclass(frozen=True, eq=False)
class HalfOverflow(Host):
    held: Literal["sum", "dot", "score"] = "sum"  # what is kept in float16

    def dot(self, query: Array, keys: Array) -> Array:
        dots = super().dot(query, keys)
        narrow = {"sum": query.sum(axis=1, keepdims=True), "dot": dots, "score": self.scale_of(dots)}[
            self.held
        ]
        return np.where(np.abs(narrow) > FORMATS["f16"].highest, np.float32(np.inf) * dots, dots)

    def scale_of(self, dots: Array) -> Array:
        return dots * self.plan.problem.softmax_scale


class RaggedGroup(Host):
    def dot(self, query: Array, keys: Array) -> Array:
        packed = np.pad(keys, ((0, 0), (0, -keys.shape[1] % _GROUP)))  # rows are whole groups long
        return super().dot(query, packed.ravel()[: keys.size].reshape(keys.shape))


class TailStride(Host):
    def load_keys(self, rows: Rows, slots: Array) -> tuple[Array, Array]:
        keys, values = super().load_keys(rows, slots)
        count, width = int((slots >= 0).sum()), values.shape[1]
        tail = np.arange(count - count % _VECTOR, count)
        values = values.copy()
        values[tail] = values.ravel()[
            tail[:, None] + np.arange(width)
        ]  # row + column, not row * width + column
        return keys, values


def _power_above(size: float) -> float:
    return float(2 ** np.ceil(np.log2(max(size, 1e-30))))


def _scores(walk: Host) -> list[float]:
    rows = walk.rows(walk.plan.tasks()[0], 0)
    keys = walk.load_keys(rows, walk.call.slots(0))[0]
    return [float(score) for score in walk.dot(walk.load_query(rows), keys)[0]]


def _rotations(query: Query) -> Settings:
    return [{"rotated": part, "block": block} for part in ("values", "keys") for block in (0, 16, 32, 64)]


FAULTS = [
    Fault(
        name="zero-scale",
        title="An all-zero row gets a scale of 0, then 0 / 0",
        step="load_keys",
        story="A quantiser divides by the row's largest magnitude. For padding or a dead channel that is 0.",
        hidden_by="Random rows are never all zero.",
        fix="Keep the scale above a tiny floor.",
        reports=github("ROCm/aiter/issues/4289", "huggingface/kernels-community/issues/681"),
        walk=ZeroScale,
        smallest_input="One key, whose value is [0, 0, 0, 0].",
        smallest=lambda kind: answer(by_hand(kind, [[0, 0, 0, 0]], [1])),
        trial=showcase(zero_rows=True),
        ordinary={"zero_rows": False},
        cuts=lambda query, walk: [query.exact_cut, Cut((0, max(query.kv_len, 1)))],
    ),
    Fault(
        name="rotation-not-undone",
        title="The cache is stored rotated, and the rotation is not undone",
        step="load_keys",
        story="One large channel flattens the others in 4 bits, so rows are mixed by a Hadamard "
        "matrix before "
        "they are stored. One path through the code forgets to unmix them.",
        hidden_by="A rotation keeps norms, and random rows look just as random after it. "
        "A test that reads its reference from the same cache agrees with the kernel.",
        fix="Rotate the query as the keys were, and rotate the output back.",
        reports=github("ggml-org/llama.cpp/issues/25382", "ggml-org/llama.cpp/pull/25391"),
        walk=StaysRotated,
        smallest_input="One key, whose value is [1, 2, 3, 4].",
        smallest=lambda kind: answer(by_hand(kind, [[1, 2, 3, 4]])),
        trial=showcase(),
        settings=_rotations,
    ),
    Fault(
        name="int8-saturation",
        title="An int8 dot product saturates at 16 bits",
        step="dot",
        story="AVX2 multiplies unsigned by signed bytes, and adds each pair of products into 16 bits.",
        hidden_by="It takes two large codes side by side in both operands, which random data seldom has.",
        fix="Widen to 16 bits before multiplying, use VNNI, or keep one operand to 7 bits.",
        reports=github("uxlfoundation/oneDNN/issues/518", "pytorch/FBGEMM/issues/199"),
        walk=SaturatingPairs,
        smallest_input="The dot product of unsigned [250, 250] and signed [100, 100].",
        smallest=lambda kind: _scores(by_hand(kind, [0], [100, 100], query=(250, 250))),
        trial=showcase(scores="outliers"),
        ordinary={"scores": "normal"},
        settings=None,
    ),
    Fault(
        name="f16-overflow",
        title="A sum is kept in float16, and overflows",
        step="dot",
        story="Every input fits float16, but a block's sum, or a dot product, passes 65,504.",
        hidden_by="Random inputs are near 1. Real activations reach thousands.",
        fix="Keep sums and scores in float32.",
        reports=github("ggml-org/llama.cpp/pull/21652"),
        walk=HalfOverflow,
        smallest_input="The dot product of 32 activations of 4096 with weights of 1.",
        smallest=lambda kind: _scores(by_hand(kind, [0], [1] * 32, query=[4096] * 32)),
        trial=showcase((45, 70, 23, 30), scores="high", q_len=9),
        ordinary={"scores": "normal"},
        settings=lambda query: [{"held": held} for held in ("score", "dot", "sum")],
        assumes=2,
    ),
    Fault(
        name="ragged-group",
        title="Packed rows are read without their padding",
        step="dot",
        story=f"4-bit rows are padded to whole groups of {_GROUP}. The reader steps by the unpadded width, "
        "so each row starts earlier than the last.",
        hidden_by="Usual widths are multiples of the group, and the first row is always right.",
        fix="Step by the padded width.",
        reports=github("ROCm/hip-ep/pull/588", "microsoft/onnxruntime/issues/28551"),
        walk=RaggedGroup,
        smallest_input="Dot products of 40 ones with a row of 40 ones and a row of 40 twos.",
        smallest=lambda kind: _scores(by_hand(kind, [0, 0], [[1] * 40, [2] * 40], query=[1] * 40)),
        trial=showcase(head_dim=40),
        ordinary={"head_dim": 32},
        settings=lambda query: [{}] if query.call.problem.head_dim % _GROUP else [],
    ),
    Fault(
        name="tail-stride",
        title="The tail loop forgets the row stride",
        step="load_keys",
        story=f"The main loop takes {_VECTOR} rows at once. A hand-copied loop takes those left over, and "
        "indexes them by row + column.",
        hidden_by="Sizes that fill whole vectors never reach the tail.",
        fix="Send the tail through the same code as the main loop, with a mask.",
        reports=github("ggml-org/llama.cpp/pull/25390"),
        walk=TailStride,
        smallest_input="Equal scores, and six values of width 2 that hold 1 to 12.",
        smallest=lambda kind: answer(by_hand(kind, np.arange(1, 13).reshape(6, 2), tile=8)),
        trial=showcase((45, 64, 23)),
        ordinary={"kv_len": (48, 64, 32)},
        settings=None,
    ),
]

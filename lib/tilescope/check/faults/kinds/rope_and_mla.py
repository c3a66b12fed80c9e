"""Faults in how a query is turned and scaled."""

from dataclasses import dataclass

import numpy as np

from tilescope.check.faults.fault import Fault, Query, Settings, github
from tilescope.check.faults.host import Host
from tilescope.check.faults.rotary import Pairs, tables_for, turned
from tilescope.check.faults.trial import answer, by_hand, showcase
from tilescope.check.walk import Rows
from tilescope.kernels.arrays import Array

_YARN_FACTORS = 40, 32, 64, 16, 8, 4, 2
_MLA = {"head_dim": 48, "latent_dim": 32, "scale": 24**-0.5}


@dataclass(frozen=True, eq=False)
class WrongPairing(Host):
    right: Pairs = "half"

    def load_query(self, rows: Rows) -> Array:
        cos, sin = tables_for(rows.position, self.plan.problem)
        plain = turned(super().load_query(rows), (cos, -sin), self.right)
        return turned(plain, (cos, sin), "interleaved" if self.right == "half" else "half")


@dataclass(frozen=True, eq=False)
class CacheWidthScale(Host):
    latent_only: bool = False

    def scale(self, rows: Rows, scores: Array) -> Array:
        problem = self.plan.problem
        return scores * float((problem.value_dim if self.latent_only else problem.head_dim) ** -0.5)


@dataclass(frozen=True, eq=False)
class NoYarn(Host):
    factor: float = 40
    mscale_all_dim: float = 1.0

    def scale(self, rows: Rows, scores: Array) -> Array:
        return super().scale(rows, scores) / _yarn(self.factor, self.mscale_all_dim)


def _yarn(factor: float, mscale_all_dim: float = 1.0) -> float:
    return float(1 + 0.1 * mscale_all_dim * np.log(factor)) ** 2


def _yarn_settings(query: Query) -> Settings:
    """Only those that leave the scale of a head of some whole width."""
    problem = query.call.problem
    for factor in _YARN_FACTORS if problem.latent_dim else ():
        for all_dim in (1.0, 0.707):
            width = (problem.softmax_scale / _yarn(factor, all_dim)) ** -2
            if abs(width - 8 * round(width / 8)) < 1e-3 * width:
                yield {"factor": factor, "mscale_all_dim": all_dim}


def _mla_by_hand(kind: type[Host], scale: float) -> list[float]:
    keys = np.zeros((2, 576))
    keys[0, 0] = 16
    return answer(by_hand(kind, [1, 0], keys, query=[1] * 576, scale=scale))


def _query_at_1(kind: type[Host]) -> list[float]:
    walk = by_hand(kind, [0, 0], query=(np.cos(1), 0, np.sin(1), 0))
    return [round(float(value), 6) for value in walk.load_query(walk.rows(walk.plan.tasks()[0], 0))[0]]


_ONE_KEY = "A single key gets all the weight at any scale, and a reference that shares the slip agrees."

FAULTS = [
    Fault(
        name="rope-pairing",
        title="RoPE turns the wrong columns of the query together",
        step="load_query",
        story="Some models pair column i with i + width / 2, and some with its neighbour. "
        "Here the query is turned one way, and the keys were turned the other.",
        hidden_by="At position 0 nothing turns, and both pairings keep the norm.",
        fix="Take the pairing from the model, and use it for queries and keys alike.",
        reports=github("vllm-project/vllm-ascend/issues/12765", "vllm-project/vllm-ascend/pull/7341"),
        walk=WrongPairing,
        smallest_input="The query [1, 0, 0, 0], turned for position 1.",
        smallest=_query_at_1,
        trial=showcase((45, 12, 23)),
        ordinary={"kv_len": (1, 1, 1), "q_len": 1},
        settings=lambda query: [{}, {"right": "interleaved"}],
    ),
    Fault(
        name="scale-from-cache-width",
        title="The softmax scale comes from the width of the cache",
        step="scale",
        story="MLA attends over a latent that is wider than its heads. The scale still belongs to the heads, "
        "but the kernel's default is 1 / √width.",
        hidden_by=_ONE_KEY,
        fix="Pass the model's scale, and use it.",
        reports=github("ollama/ollama/pull/13893"),
        walk=CacheWidthScale,
        smallest_input="Heads of 192 columns over a cache of 576, dot products [16, 0], V = [1, 0].",
        smallest=lambda kind: _mla_by_hand(kind, 192**-0.5),
        trial=showcase((45, 12, 23), **_MLA),
        ordinary={"scale": None},
        settings=lambda query: [{}, {"latent_only": True}] if query.call.problem.latent_dim else [{}],
    ),
    Fault(
        name="scale-without-yarn",
        title="The MLA softmax scale leaves out YaRN's factor",
        step="scale",
        story="A model whose context was stretched by YaRN multiplies its scale by (1 + 0.1 ln factor)².",
        hidden_by=_ONE_KEY,
        fix="Apply mscale_all_dim from the config's rope_scaling to the softmax scale.",
        reports=github("onnxruntime/mobius/pull/548"),
        walk=NoYarn,
        smallest_input="Heads of 192 columns, a YaRN factor of 40, dot products [16, 0], V = [1, 0].",
        smallest=lambda kind: _mla_by_hand(kind, 192**-0.5 * _yarn(40)),
        trial=showcase((45, 12, 23), **_MLA | {"scale": 24**-0.5 * _yarn(40)}),
        ordinary={"kv_len": (1, 1, 1), "q_len": 1},
        settings=_yarn_settings,
    ),
]

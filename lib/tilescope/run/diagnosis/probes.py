"""The probing inputs for a problem. Each has one thing that an ordinary test lacks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescope.check.call import AttentionCall
from tilescope.check.faults.pool import exact_in_16_bits
from tilescope.check.faults.rotary import Pairs, tables_for, turned
from tilescope.check.faults.trial import Trial
from tilescope.kernels.arrays import Array
from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError

_PURPOSES = {
    "decode": "lengths from 1 to 1,023 on shuffled pages",
    "alone": "the last sequence of decode, by itself",
    "prefill": "new tokens with and without a cache before them",
    "sharp": "scores far apart, so that the scale and the merge matter",
    "edge": "all the weight on the first and last keys, and at the window's edge",
    "window": "new tokens whose windows start in different tiles",
    "unused": "NaN in every slot that holds no token",
    "empty": "sequences with no keys",
    "low": "equal scores of -300 to -120,000",
    "high": "equal scores of 300 to 120,000",
    "zeros": "keys and values that are all 0",
    "full": "a token in the last slot of the pool",
}
EQUAL_SCORES = ("low", "high")
_PROBED = {
    *("op", "batch", "kv_len", "q_len", "heads", "kv_heads", "head_dim", "v_dim", "latent_dim", "page_size"),
    *("dtype", "causal", "window", "chunk", "scale", "softcap", "sinks", "bias"),
}
MAX_PROBE_VALUES = 1 << 27  # in one probe's cache, or in its scores
_PADDING_TOKENS = 2


def kind_of(probe: str) -> str:
    """A probe with a further option has its name in front, as in "window-edge"."""
    return probe.rpartition("-")[2]


def place_of(probe: str) -> tuple[int, str]:
    kinds = list(_PURPOSES)
    return kinds.index(probe) if probe in kinds else len(kinds), probe


def purpose_of(probe: str) -> str:
    return _PURPOSES.get(kind_of(probe), "")


@dataclass(frozen=True)
class Probes:
    """The problem gives the shapes and options. The batch and the lengths are the probes' own."""

    problem: Attention
    append: bool = False  # the kernel also writes the new tokens to the cache
    rope: Pairs | None = None  # the kernel also turns the queries

    def __post_init__(self) -> None:
        if not isinstance(self.problem, Attention):
            raise InputError(f"probes are for attention, but op is {self.problem.op!r}")
        if others := sorted(self.problem.model_dump(exclude_defaults=True).keys() - _PROBED):
            shape = self.problem.model_dump(include={"heads", "kv_heads", "head_dim", "latent_dim"})
            raise InputError(
                f"probes do not cover {others[0]}; switch it off in the kernel, and give only the shape: "
                + ", ".join(f"{name} {size}" for name, size in shape.items() if size)
            )
        if self.problem.dtype == "int4":
            raise InputError("kernels pack int4 in many ways, so there is no int4 probe; use another dtype")
        if self.rope not in (None, "half", "interleaved"):
            raise InputError(f"rope is {self.rope!r}; use half or interleaved")
        if self.problem.softmax_scale <= 0:
            raise InputError(f"scale is {self.problem.scale}, but probes need a positive one")

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each probe's name, and the kernel's arguments."""
        trials = self._trials()
        for trial in trials.values():
            _check_size(trial.problem)
        for name, trial in trials.items():
            yield name, self._arguments(trial)

    def _trials(self) -> dict[str, Trial]:
        problem, page = self.problem, self.problem.page_size
        fixed = int(problem.q_lens.max()) if "q_len" in problem.model_fields_set else None
        reach = problem.window or problem.chunk or 0

        def trial(kv_lens: tuple[int, ...], q_lens: Any = 1, **settings: Any) -> Trial:
            lengths = np.array(kv_lens)
            lengths = np.where(lengths > 0, np.maximum(lengths, fixed or 0), 0)
            new = fixed or np.clip(q_lens, 1, np.maximum(lengths, 1))
            return Trial(problem, seed=kv_lens[-1]).change(kv_len=lengths, q_len=new, **settings)

        past_reach = (reach, reach + 1, reach + 2, reach + 75, reach + 600) if reach else (1, 131, 4200)
        trials = {
            "decode": trial((1, 2, 17, 64, 100, 257, 1023)),
            "alone": trial((1023,)),
            "prefill": trial((1, 70, 150, 201, page + 2), (1, 70, 33, 5, 7)),
            "sharp": trial((5, 47, 130, 300, 700), (1, 3, 1, 2, 1), scores="sharp"),
            "edge": trial(past_reach, scores="edge"),
            "unused": trial((3, 1, page, 33, 100, 128), (1, 1, 1, 4, 1, 1), unused=np.nan),
            "empty": trial((0, 20, 0, 1023, 1)),
            "low": trial((5, 19, 37, 70, 45), (1, 3, 1, 5, 2), scores="low"),
            "high": trial((5, 19, 37, 70, 45), (1, 3, 1, 5, 2), scores="high"),
            "zeros": trial((9, 21, 40, 70), zero_rows=True),
        }
        if reach:
            trials["window"] = trial((reach + 290, reach + 135, 1), (9, 140, 1))
        if self.append:
            trials["full"] = trial((page + (fixed or 1) + 2, 30), full_pool=True)
        return trials

    def _arguments(self, trial: Trial) -> dict[str, Any]:
        (call, pool), problem = trial.build(), trial.problem
        k, v = pool.k, pool.v
        if problem.dtype == "bf16":  # NumPy has none of its own, and float32 holds the same values
            k, v = k.astype(np.float32), None if v is None else v.astype(np.float32)
        arguments = {
            "q": call.q, "k_cache": k, "v_cache": v, "block_table": pool.table,
            "kv_lens": problem.kv_lens.astype(np.int32), "q_lens": problem.q_lens.astype(np.int32),
            "scale": problem.softmax_scale, "causal": problem.causal, "window": problem.window,
            "chunk": problem.chunk, "softcap": problem.softcap, "latent_dim": problem.latent_dim,
            "k_scale": pool.k_scale, "v_scale": pool.v_scale, "sinks": call.sinks, "bias": call.bias,
        }  # fmt: skip
        if self.rope:
            cos, sin = tables_for(np.maximum(call.plan().tokens["position"], 0), problem)
            q = exact_in_16_bits(turned(call.q, (cos, -sin), self.rope).clip(-6e4, 6e4))
            arguments |= {"q": q, "cos": cos, "sin": sin, "interleaved": self.rope == "interleaved"}
        if self.append:
            arguments |= _take_new_tokens(call, {"k_new": k, "v_new": v})
        return arguments


def _take_new_tokens(call: AttentionCall, pools: dict[str, Array | None]) -> dict[str, Array]:
    """Moves them out of the pools, and pads them as a server pads its batch."""
    slots = np.concatenate([call.slots(at)[-count:] for at, count in enumerate(call.problem.q_lens)])
    taken = {"slot_mapping": np.append(slots, [-1] * _PADDING_TOKENS)}
    for name, pool in pools.items():
        if pool is not None:
            rows = pool.reshape(-1, *pool.shape[2:])
            taken[name] = np.concatenate(
                [rows[slots], np.zeros((_PADDING_TOKENS, *rows.shape[1:]), rows.dtype)]
            )
            rows[slots] = 0
    return taken


def _check_size(problem: Attention) -> None:
    slots = int(problem.kv_lens.sum()) + (problem.batch + 2) * problem.page_size
    cache = slots * problem.kv_heads * (problem.head_dim + problem.value_dim)
    by_query = (problem.q_lens * np.maximum(problem.kv_lens, problem.head_dim)).sum() * problem.heads
    if (largest := max(cache, int(by_query))) > MAX_PROBE_VALUES:
        raise InputError(
            f"a probe would hold {largest:,} values, and the limit is {MAX_PROBE_VALUES:,}; "
            "use fewer heads, or a smaller window, page or q_len"
        )

"""The inputs that a user's kernel is handed, as plain arrays, and what it must make of them."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilescope.check.call import AttentionCall, MatmulCall
from tilescope.check.diff import Expected
from tilescope.check.expect import expect_attention
from tilescope.check.tolerance import Rounding
from tilescope.kernels.arrays import Array
from tilescope.kernels.weights import PackedWeights
from tilescope.run.prepared import prepare
from tilescope.run.progress import Progress
from tilescope.run.sample import tokens_to_check
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import Problem

_OPTIONAL = ("mask", "bias", "indices", "logn", "sinks", "alibi_slopes")
_DEVIATIONS = 6  # of a sum of independent roundings


def own_data(experiment: Experiment, progress: Progress) -> tuple[Problem, dict[str, Array], Expected]:
    """`out` is NaN, or what a matmul adds to. An accelerator may round to the problem's 16-bit format."""
    if experiment.problem.op not in ("attention", "matmul"):
        raise InputError(f"tensors are given for attention and matmul, not a {experiment.problem.op}")
    prepared = prepare(experiment, progress)
    call = prepared.case.call
    working = "f16" if call.problem.dtype not in ("f32", "bf16") else call.problem.dtype
    if isinstance(call, AttentionCall):
        return call.problem, *_attention(call, working, progress)
    return call.problem, *_matmul(call, prepared.expected(progress), working)


def _attention(call: AttentionCall, working: Any, progress: Progress) -> tuple[dict[str, Array], Expected]:
    problem, stored_as = call.problem, FORMATS[working].storage
    q, pages = call.q.astype(stored_as), call.cache.pages
    k, v = (
        rows.reshape(pages, problem.page_size, problem.kv_heads, -1).astype(
            np.float32 if FORMATS[problem.dtype].quantised else stored_as
        )
        for rows in call.cache.read(np.arange(pages * problem.page_size))
    )
    tensors = {"q": q, "k": k, "v": v, "block_table": call.block_table}
    tensors |= {"kv_lens": problem.kv_lens.astype(np.int32), "q_lens": problem.q_lens.astype(np.int32)}
    tensors |= {name: array for name in _OPTIONAL if (array := getattr(call, name)) is not None}
    tensors["out"] = np.full((len(q), problem.heads, problem.value_dim), np.nan, np.float32)
    expected = expect_attention(
        replace(call, q=q.astype(np.float32)),
        tokens=tokens_to_check(problem, problem.kv_lens),
        rounding=Rounding(weights=working, output=working),
        progress=lambda share: progress("Computing the reference", share),
    )
    return tensors, expected


def _matmul(call: MatmulCall, expected: Expected, working: str) -> tuple[dict[str, Array], Expected]:
    problem = call.problem
    tensors: dict[str, Any] = {"x": call.x, "w": call.w, "out": call.start}
    if call.start is None:
        tensors["out"] = np.full((problem.batch, problem.m, problem.n), np.nan, np.float32)
    if isinstance(call.w, PackedWeights):
        tensors |= {"w": call.w.codes(), "w_scale": call.w.scale, "w_zero_point": call.w.zero_point}
    tensors = {name: a[0] if problem.batch == 1 else a for name, a in tensors.items() if a is not None}
    extras = {"bias": call.bias, "x_scale": call.x_scale, "x_zero_point": call.x_zero_point}
    tensors |= {name: np.asarray(extra) for name, extra in extras.items() if extra is not None}
    slack = 2 * FORMATS[working].roundoff * np.abs(expected.stored)
    if problem.weight_bits < problem.activation_bits:  # each decoded weight is rounded before it is used
        spread = np.sqrt(np.square(expected.stored).mean(axis=1, keepdims=True))
        slack += _DEVIATIONS * FORMATS[working].roundoff * spread
    return tensors, replace(expected, tolerance=expected.tolerance + slack)

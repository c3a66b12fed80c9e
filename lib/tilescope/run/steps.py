"""Runs a Step on the C kernels, over a dict of named tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilescope.check.call import AttentionCall
from tilescope.check.operations import Inputs, source_rows
from tilescope.kernels import rows
from tilescope.kernels.arrays import F32, Array
from tilescope.kernels.attention import paged_attention
from tilescope.kernels.cache import KVCache
from tilescope.kernels.codes import Codes, Quantizer
from tilescope.kernels.matmul import matmul
from tilescope.kernels.weights import quantize
from tilescope.layers.step import Step
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import Attention, Matmul, RowOp, Transfer

Tensors = dict[str, Any]


def packed(weights: Mapping[str, Array]) -> Tensors:
    """With the int8 matrices packed for the matmul kernel."""
    return {name: quantize(array) if array.dtype == np.int8 else array for name, array in weights.items()}


def run_step(step: Step, tensors: Tensors, threads: int | None = None, wide: bool = True) -> Any:
    """Returns the step's result, and adds it to `tensors`.

    With `wide`, a result is rounded to its format but held as float32, which the next kernel reads.
    """
    problem, inputs = step.problem, inputs_of(step, tensors)
    options: Any = {"schedule": step.schedule, "threads": threads}
    if step.compute:
        result = step.compute(**inputs)
    elif isinstance(problem, Attention) and "kv" in inputs:
        out, lse = attention_call(problem, inputs).run(**options)
        result = {"": out, "lse": lse}
    elif isinstance(problem, Attention):
        result = _attend(problem, inputs, options)
    elif isinstance(problem, Matmul):
        result = _multiply(problem, inputs, options)
    elif isinstance(problem, RowOp):
        result = _transform(problem, inputs, options, wide)
    else:
        result = _move(problem, inputs, options, wide)
    if isinstance(result, dict):
        tensors.update({f"{step.name}.{name}": more for name, more in result.items() if name})
        result = result[""]
    if isinstance(result, Codes):
        tensors[step.name], tensors[f"{step.name}.scale"] = result.codes, result.scale
    else:
        tensors[step.name] = result
    return result


def inputs_of(step: Step, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """A step's inputs, by role.

    A source that is not among the tensors comes from a step that only an accelerator needs.
    """
    inputs = {}
    for role, source in step.inputs.items():
        found = tensors.get(source.tensor)
        if found is None:
            continue
        if source.within:
            found = found[:, slice(*source.within)]
        if source.heads:
            found = found.reshape(len(found), source.heads, -1)
        inputs[role] = found[..., slice(*source.columns)] if source.columns else found
    return inputs


def _attend(problem: Attention, inputs: Inputs, options: Any) -> Any:
    """The lengths are tensors, so that one list of steps serves step after step."""
    return paged_attention(
        inputs["q"].reshape(-1, problem.heads, problem.head_dim), inputs["cache"], inputs["block_table"],
        inputs["kv_lens"], inputs["q_lens"], problem.softmax_scale, problem.causal, problem.window,
        problem.softcap, indices=inputs.get("indices"), **options,
    )  # fmt: skip


def attention_call(problem: Attention, inputs: Inputs) -> AttentionCall:
    """For one sequence that has no cache: each row of `kv` holds a token's keys, then its values."""
    kv = inputs["kv"].reshape(-1, 2, problem.kv_heads, problem.head_dim)
    cache = KVCache(1, len(kv), problem.kv_heads, problem.head_dim, problem.dtype)
    cache.write(np.arange(len(kv)), kv[:, 0], kv[:, 1])
    q = inputs["q"].reshape(-1, problem.heads, problem.head_dim)
    return AttentionCall(problem.as_stored(), q, cache, np.zeros((1, 1), np.int32))


def operands(problem: Matmul, inputs: Inputs) -> tuple[Array, Any]:
    """x and w, shaped as `matmul` takes them. The experts of a grouped matmul share one x."""
    w = inputs["w"]
    batch_axes = () if problem.expert_rows else w.shape[:-2]
    return inputs["x"].reshape(*batch_axes, problem.m, problem.k), w


def activations_for(problem: Matmul, x: Array) -> str | None:
    """Floats that no step has quantised are left to the matmul."""
    return "int8" if problem.activation_bits == 8 and x.dtype != np.int8 else None


def addends(inputs: Inputs) -> list[Array]:
    """What is added to a product. Unlike `matmul`'s own accumulate, it is left as it was."""
    return [inputs[role] for role in ("bias", "accumulate") if role in inputs]


def _multiply(problem: Matmul, inputs: Inputs, options: Any) -> Array:
    x, w = operands(problem, inputs)
    y = matmul(x, w, activations_for(problem, x), expert_rows=problem.expert_rows, **options)
    for addend in addends(inputs):
        y += addend
    if y.dtype == F32 and problem.out_dtype != "f32":
        rows.cast(y, dtype=problem.out_dtype, out=y, threads=options["threads"])
    return y


def _transform(problem: RowOp, inputs: Inputs, options: Any, wide: bool) -> Any:
    kind, x = problem.kind, inputs["x"]
    if kind != "rope":  # there, the heads share a token's angles
        x = x.reshape(problem.rows, problem.width)
    elif len(x) != len(inputs["cos"]):
        x = x.reshape(len(inputs["cos"]), -1, problem.width)
    if problem.quantises:
        given = {role: inputs.get(role) for role in ("scale", "zero_point", "smoothing")}
        options["quantize"] = Quantizer(problem.bits, problem.per, problem.group, problem.symmetric, **given)
    else:
        options |= {"dtype": problem.dtype, "out": np.empty(x.shape, F32) if wide else None}

    if kind == "rope":
        return rows.rope(x, inputs["cos"], inputs["sin"], problem.pairing, problem.rotary_dim, **options)
    if kind == "activation":
        return rows.activation(x, problem.function, inputs.get("up"), **options)
    if kind == "dequantize":
        terms = inputs["scale"], inputs.get("zero_point"), problem.group
        return rows.dequantize(x, *terms, channel_scale=inputs.get("channel_scale"), **options)
    if kind in ("softmax", "quantize"):
        return rows.softmax(x, **options) if kind == "softmax" else rows.cast(x, **options)
    options |= {role: inputs.get(role) for role in ("beta", "residual", "add")}
    norm = rows.rms_norm if kind == "rms_norm" else rows.layer_norm
    return norm(x, inputs["gamma"], problem.eps, gemma=problem.gemma, **options)


def _move(problem: Transfer, inputs: Inputs, options: Any, wide: bool) -> Any:
    if (cache := inputs.get("cache")) is not None:
        keys = inputs["x"] if "v" in inputs else source_rows(problem.rows, inputs)[:, None]
        cache.write(inputs["slots"], keys, inputs.get("v"))
        return cache
    x, storage = inputs["x"], F32 if wide else FORMATS[problem.dtype].storage
    if problem.kind == "transpose":
        x = x.reshape(-1, problem.inner_rows, problem.width).swapaxes(0, 1)
        return rows.cast(x, dtype=problem.dtype, out=np.empty(x.shape, storage), **options)
    out, column = np.empty((problem.rows, problem.width), storage), 0
    for part in (inputs[role].reshape(problem.rows, -1) for role in ("x", "right") if role in inputs):
        rows.cast(part, dtype=problem.dtype, out=out[:, column : column + part.shape[1]], **options)
        column += part.shape[1]
    return out

"""The user's own tensors, from a .npz or .safetensors file. Their shapes set the problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescope.kernels.arrays import Array
from tilescope.run.array_files import by_known_names, check_not_bits, read_arrays
from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError, misspelling_of, suggest
from tilescope.spec.experiment import Experiment
from tilescope.spec.reading import FilePath, about, plain_name

MAX_TENSOR_BYTES = 1 << 30

_ATTENTION = ("q", "k", "v", "kv_lens", "q_lens", "bias", "mask", "sinks", "indices", "scale", "latent_dim")
_MATMUL = ("x", "w", "bias")
_RESULTS = ("out", "output", "o", "y", "lse")  # often dumped beside the inputs, and not needed
_ALIASES = {name: name for name in (*_ATTENTION, *_MATMUL, *_RESULTS)} | {
    "query": "q", "key": "k", "value": "v", "query_states": "q", "key_states": "k", "value_states": "v",
    "attn_mask": "mask", "attention_mask": "mask", "seq_lens": "kv_lens",
    "sm_scale": "scale", "softmax_scale": "scale", "weight": "w", "input": "x",
}  # fmt: skip
_MOST_HEADS_OF_A_MODEL = 256


@dataclass(frozen=True, eq=False)
class FileData:
    """The tensors of a file, and the problem that they make."""

    fields: dict[str, Any]  # of the problem, as the shapes set them
    parts: dict[str, list[Array]]  # by name, then by sequence or place in the batch

    def tensor(self, name: str, index: int, shape: tuple[int, ...]) -> Array:
        """One part, as float32. A sample asks for a smaller shape, and gets the start of each axis."""
        return self.parts[name][index][tuple(map(slice, shape))].astype(np.float32)

    def check_agrees(self, experiment: Experiment) -> None:
        """Refuses an experiment that differs in anything that the shapes decide. The scale may differ."""
        for name, found in self.fields.items():
            wanted = experiment.value_of(name)
            if name == "v_dim" and wanted == self.fields["head_dim"]:
                wanted = None
            if name != "scale" and (_one_or_each(wanted) if isinstance(wanted, tuple) else wanted) != found:
                raise InputError(
                    f"{name} is {wanted!r:.40}, but {experiment.tensors} makes it {found!r:.40}; leave it out"
                )


def open_tensors(path: FilePath, axes: str | None = None) -> FileData:
    """Reads a file. `axes` is "bnsd" or "bsnd", for q, k and v whose shapes would allow either."""
    stored = read_arrays(path, MAX_TENSOR_BYTES)
    with about(path):
        arrays, others = by_known_names(stored, _ALIASES)
        is_matmul = "x" in arrays or "w" in arrays
        if missing := [name for name in (("x", "w") if is_matmul else ("q", "k")) if name not in arrays]:
            held = ", ".join(name[:40] for name in list(stored)[:8]) or "nothing"
            paged = "; tilescope diagnose reads a paged cache" if "cache" in held.lower() else ""
            raise InputError(
                f"{missing[0]} is missing; it holds {held}, and needs q, k and v, or x and w{paged}"
            )
        known = _MATMUL if is_matmul else _ATTENTION
        if unknown := others + sorted(arrays.keys() - {*known, *_RESULTS}):
            raise InputError(f"unknown array {unknown[0][:60]!r}: {_advice(plain_name(unknown[0]), known)}")
        for name in sorted(arrays.keys() & {"q", "k", "v", "x", "w"}):
            check_not_bits(name, arrays[name], ("uint8", "int16", "uint16"))
        data = _matmul(arrays) if is_matmul else _attention(arrays, axes)
        for name, parts in data.parts.items():
            _check_finite(name, parts)
    return data


def _advice(name: str, known: tuple[str, ...]) -> str:
    """For an array that is not read."""
    meant = misspelling_of(name, known)
    if not meant and (field := misspelling_of(name, Attention.model_fields)):
        return f"leave it out, and set the experiment's {field}"
    return suggest(name, known)


def _check_finite(name: str, parts: list[Array]) -> None:
    for part in parts:
        with np.errstate(over="ignore"):
            values = part.astype(np.float32, copy=False)
        hides_keys = (values == -np.inf) if name == "bias" and part.ndim == 2 else False
        if not (np.isfinite(values) | hides_keys).all():
            raise InputError(f"{name} holds NaN or infinity, so there is no right answer to check against")


def _matmul(arrays: dict[str, Array]) -> FileData:
    x, w = arrays["x"], arrays["w"]
    if x.ndim < 1 or w.ndim not in (2, 3) or x.shape[-1] != w.shape[-1] or not (x.size and w.size):
        raise InputError(f"x has shape {x.shape} and w {w.shape}; they must be [M, K] and [N, K]")
    if w.ndim == 2:
        x, w = x.reshape(1, -1, x.shape[-1]), w[None]
    if x.ndim != 3 or len(x) != len(w):
        raise InputError(f"w has shape {w.shape}, so x must be [{len(w)}, M, K], not {x.shape}")
    parts = {"x": list(x), "w": list(w)}
    fields = {"op": "matmul", "batch": len(x), "m": x.shape[1], "n": w.shape[1], "k": x.shape[2]}
    if "bias" in arrays:
        parts["bias"] = [_shaped("bias", arrays["bias"], (w.shape[1],), "[N]")]
    return FileData(fields | ({"bias": True} if "bias" in arrays else {}), parts)


def _attention(arrays: dict[str, Array], axes: str | None) -> FileData:
    tensors: dict[str, Array] = {name: arrays[name] for name in ("q", "k", "v") if name in arrays}
    q, k, v = tensors["q"], tensors["k"], tensors.get("v", tensors["k"])
    shapes = ", ".join(f"{name} {array.shape}" for name, array in tensors.items())
    if not (2 <= q.ndim == k.ndim <= 4) or q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise InputError(
            f"the shapes {shapes} do not match; give [tokens, heads, width] for each, or add a batch axis, "
            "with q as wide as k, and v as long as k"
        )
    if q.ndim == 4 and (len(q) != len(k) or not len(q)):
        raise InputError(f"the shapes {shapes} do not have the same batch, of at least 1")
    if q.ndim == 3 and not axes and q.shape[1] > _MOST_HEADS_OF_A_MODEL:
        raise InputError(
            f"the shapes {shapes} would have {q.shape[1]} heads; set axes to bnsd for "
            "[heads, tokens, width], or to bsnd for [tokens, heads, width]"
        )
    if q.ndim == 4 and not axes:
        axes = _guess_axes(q.shape, k.shape, shapes)
    if q.ndim > 2 and axes == "bnsd":
        tensors = {name: array.swapaxes(-3, -2) for name, array in tensors.items()}
    elif q.ndim == 2:
        tensors = {name: array[:, None] for name, array in tensors.items()}
    q, k = tensors["q"], tensors["k"]

    if q.ndim == 4:
        kv_lens = _lengths(arrays, "kv_lens", [k.shape[1]] * len(k))
        q_lens = _lengths(arrays, "q_lens", [q.shape[1]] * len(q))
    else:
        kv_lens = _lengths(arrays, "kv_lens", [len(k)])
        q_lens = _lengths(arrays, "q_lens", [len(q) // len(kv_lens)] * len(kv_lens))
    parts = {name: _cut(name, array, q_lens if name == "q" else kv_lens) for name, array in tensors.items()}
    fields: dict[str, Any] = {
        "op": "attention", "batch": len(kv_lens), "kv_len": _one_or_each(kv_lens),
        "q_len": _one_or_each(q_lens), "heads": q.shape[-2], "kv_heads": k.shape[-2], "head_dim": k.shape[-1],
    }  # fmt: skip
    if "v" in arrays:
        fields |= {"v_dim": v.shape[-1] if v.shape[-1] != k.shape[-1] else None, "latent_dim": None}
    for name in {"scale", "latent_dim"} & arrays.keys():
        fields[name] = _shaped(name, arrays[name], (1,), "one number").item()
    _add_options(arrays, FileData(fields, parts), q_lens, max(kv_lens))
    return FileData(fields, parts)


def _add_options(arrays: dict[str, Array], data: FileData, q_lens: list[int], keys: int) -> None:
    """Adds the bias, mask, sinks and lists of keys to `data`."""
    shape, ends = (sum(q_lens), keys), np.cumsum(q_lens)[:-1]
    named = [name for name in ("bias", "mask") if name in arrays]
    if named:
        bias = sum(_as_bias(name, _shaped(name, arrays[name], shape, "[tokens, keys]")) for name in named)
        data.parts["bias"], data.fields["bias"] = np.split(np.asarray(bias), ends), True
    if "sinks" in arrays:
        data.parts["sinks"] = [_shaped("sinks", arrays["sinks"], (data.fields["heads"],), "[heads]")]
        data.fields["sinks"] = True
    if (indices := arrays.get("indices")) is not None:
        listed = indices.dtype.kind in "iu" and indices.ndim == 2 and len(indices) == shape[0]
        if not listed or not indices.size or indices.min() < -1 or indices.max() >= keys:
            raise InputError(f"indices must be [{shape[0]}, k] positions under {keys}, padded with -1")
        data.parts["indices"], data.fields["top_k"] = np.split(indices, ends), indices.shape[1]


def _as_bias(name: str, array: Array) -> Array:
    """What a mask or a bias adds to the scores."""
    is_binary = name == "mask" and bool(((array == 0) | (array == 1)).all())
    if array.dtype.kind == "b" or (is_binary and array.dtype.kind in "iu"):
        return np.where(array, 0, -np.inf)
    if is_binary and array.any():
        raise InputError(
            "mask holds the floats 0 and 1, which would be added to the scores; "
            "save it as booleans if 1 means seen, or else call it bias"
        )
    return array.astype(np.float32) if array.dtype.kind in "iu" else array


def _guess_axes(q: tuple[int, ...], k: tuple[int, ...], shapes: str) -> str:
    def possible(heads: int) -> bool:
        return 0 < k[heads] <= q[heads] <= _MOST_HEADS_OF_A_MODEL and q[heads] % k[heads] == 0

    readings = [axes for axes, at in (("bnsd", 1), ("bsnd", 2)) if possible(at)]
    if len(readings) != 1:
        raise InputError(
            f"the shapes {shapes} do not show which axis is the heads; set axes to bnsd for "
            "[batch, heads, tokens, width], or to bsnd for [batch, tokens, heads, width]"
        )
    return readings[0]


def _lengths(arrays: dict[str, Array], name: str, default: list[int]) -> list[int]:
    if name not in arrays:
        return default
    lengths = arrays[name].ravel()
    if lengths.dtype.kind not in "iu" or not lengths.size or lengths.min() < 0:
        raise InputError(f"{name} must hold one whole number, 0 or more, for each sequence")
    return [int(length) for length in lengths]


def _cut(name: str, tensor: Array, lengths: list[int]) -> list[Array]:
    """Each sequence's [tokens, heads, width]."""
    which = "q_lens" if name == "q" else "kv_lens"
    if tensor.ndim == 4:
        if len(lengths) != len(tensor) or max(lengths) > tensor.shape[1]:
            raise InputError(f"{which} must be {len(tensor)} lengths of at most {tensor.shape[1]}")
        return [rows[:length] for rows, length in zip(tensor, lengths, strict=True)]
    if sum(lengths) != len(tensor):
        raise InputError(f"{name} has {len(tensor)} tokens, but {which} add up to {sum(lengths)}")
    return np.split(tensor, np.cumsum(lengths)[:-1])


def _shaped(name: str, array: Array, shape: tuple[int, ...], meaning: str) -> Array:
    if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
        raise InputError(f"{name} has shape {array.shape}, but must be {meaning}: {shape}")
    return array.reshape(shape)


def _one_or_each(lengths: Sequence[int]) -> int | tuple[int, ...]:
    return lengths[0] if len(set(lengths)) == 1 else tuple(lengths)

"""Operations on each row of a [..., width] tensor: the public calls. docs/rows.md describes them."""

from typing import Any, TypedDict, Unpack

import numpy as np

from tilescope.kernels.arrays import F32, FLOAT_FORMATS, as_array, numbers
from tilescope.kernels.codes import Codes, Quantizer, group_size, run_into_codes
from tilescope.kernels.native import FORMAT_CODES, lib, output
from tilescope.kernels.row_launch import RowKernel
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import check_rotated
from tilescope.spec.schedule import Schedule

_FLOATS = {name: FORMATS[name].storage for name in FLOAT_FORMATS.values()}
_ACTIVATIONS = {  # C's function, and the slope of its sigmoid
    "relu": (lib.TS_RELU, 1.0), "gelu": (lib.TS_GELU, 1.0), "gelu_tanh": (lib.TS_GELU_TANH, 1.0),
    "gelu_fast": (lib.TS_SWISH, 1.702), "swish": (lib.TS_SWISH, 1.0), "silu": (lib.TS_SWISH, 1.0),
    "sigmoid": (lib.TS_SIGMOID, 1.0),
}  # fmt: skip
_PAIRINGS = {  # C's pairing, and the spans into which it cuts the turned columns
    "half": (lib.TS_HALVES, 1), "quarter": (lib.TS_HALVES, 2),
    "interleaved": (lib.TS_ADJACENT, 1), "deinterleave": (lib.TS_DEINTERLEAVE, 1),
}  # fmt: skip


class Options(TypedDict, total=False):
    """What every row operation takes."""

    dtype: str | None  # the result is rounded to this; x's own format if not given
    out: Any  # where the result goes. A float32 array may hold values rounded to 16 bits
    quantize: Quantizer | None  # the result is Codes
    schedule: Schedule | None
    threads: int | None


_OPTIONS = frozenset(Options.__annotations__)


def rms_norm(
    x: Any,
    gamma: Any = None,
    eps: float = 1e-5,
    *,
    beta: Any = None,
    gemma: bool = False,
    residual: Any = None,
    add: Any = None,
    return_sum: bool = False,
    **options: Unpack[Options],
) -> Any:
    """With s = x + residual: s / sqrt(mean(s^2) + eps) * gamma + beta + add. `return_sum` also gives s."""
    kernel = _norm(lib.TS_RMS_NORM, x, eps, beta, residual, add, options)
    kernel.read("extra_gain" if gemma else "gain", "gamma", gamma)
    return _finish(kernel, options, return_sum)


def layer_norm(
    x: Any,
    gamma: Any = None,
    eps: float = 1e-5,
    *,
    beta: Any = None,
    gemma: bool = False,
    residual: Any = None,
    add: Any = None,
    return_sum: bool = False,
    **options: Unpack[Options],
) -> Any:
    """As `rms_norm`, once each row's mean is taken away. Cohere's has a gamma of [heads, width]."""
    kernel = _norm(lib.TS_LAYER_NORM, x, eps, beta, residual, add, options)
    kernel.read("extra_gain" if gemma else "gain", "gamma", gamma)
    return _finish(kernel, options, return_sum)


def rope(
    x: Any,
    cos: Any,
    sin: Any,
    pairing: str = "half",
    rotary_dim: int | None = None,
    **options: Unpack[Options],
) -> Any:
    """Turns the first `rotary_dim` columns of x [..., heads, width], or of x [tokens, width].

    The heads share cos and sin, which have an entry for each pair or for each output column.
    """
    x = numbers("x", x)
    variant, spans = _choose("pairing", pairing, _PAIRINGS)
    kernel = _kernel(x, options, kind=lib.TS_ROPE, variant=variant)
    if not isinstance(rotary_dim, int | np.integer | None):
        raise InputError(f"rotary_dim is {rotary_dim!r}; give a whole number, or None for every column")
    rotated = x.shape[-1] if rotary_dim is None else int(rotary_dim)
    check_rotated(rotated, x.shape[-1], pairing)
    cos, sin = numbers("cos", cos), numbers("sin", sin)
    if cos.shape != sin.shape or cos.shape[-1:] not in ((rotated,), (rotated // 2,)):
        raise InputError(
            f"cos has shape {cos.shape} and sin {sin.shape}, but turning {rotated} columns needs both "
            f"to end in {rotated // 2} or {rotated}; give rotary_dim to turn fewer"
        )
    if pairing == "interleaved" and cos.shape[-1] < rotated:
        cos, sin = cos.repeat(2, axis=-1), sin.repeat(2, axis=-1)
    kernel.fields |= {"rotated": rotated, "span": rotated // spans, "per_pair": cos.shape[-1] < rotated}
    for name, table in (("cos", cos), ("sin", sin)):
        kernel.read(name, name, table[..., None, :] if x.ndim > 2 else table, table.shape[-1])
    return _finish(kernel, options)


def softmax(x: Any, **options: Unpack[Options]) -> Any:
    """A row that is all -inf gives 0."""
    return _finish(_kernel(x, options, kind=lib.TS_SOFTMAX), options)


def activation(x: Any, function: str = "swish", up: Any = None, **options: Unpack[Options]) -> Any:
    """function(x), times `up` if that is given."""
    variant, slope = _choose("function", function, _ACTIVATIONS)
    kernel = _kernel(x, options, kind=lib.TS_ACTIVATION, variant=variant, slope=slope)
    kernel.read("gain", "up", up)
    return _finish(kernel, options)


def swiglu(x: Any, **options: Unpack[Options]) -> Any:
    """swish of each row's first half, times its second half."""
    x = numbers("x", x)
    if not x.ndim or x.shape[-1] % 2:
        raise InputError(f"x has shape {x.shape}, but its rows must have two equal halves: gate, then up")
    half = x.shape[-1] // 2
    return activation(x[..., :half], "swish", x[..., half:], **options)


def cast(x: Any, **options: Unpack[Options]) -> Any:
    """A copy, rounded to `dtype`. With views as `x` or `out` it transposes and joins."""
    return _finish(_kernel(x, options, kind=lib.TS_COPY), options)


def quantize_rows(
    x: Any, *, schedule: Schedule | None = None, threads: int | None = None, **settings: Any
) -> Codes:
    """`settings` are the fields of a Quantizer. The default is int8, symmetric, with a scale for each row."""
    codes: Codes = cast(x, quantize=Quantizer(**settings), schedule=schedule, threads=threads)
    return codes


def dequantize(
    codes: Any,
    scale: Any,
    zero_point: Any = None,
    group: int | None = None,
    *,
    channel_scale: Any = None,
    **options: Unpack[Options],
) -> Any:
    """(codes - zero_point) * scale * channel_scale, for int8 codes or a matmul's int32 sums."""
    codes = numbers("codes", codes)
    if codes.dtype.kind not in "iu":
        raise InputError(f"codes has dtype {codes.dtype}, but must hold integers")
    kernel = _kernel(codes, options, kind=lib.TS_COPY)
    columns = 1 if group is None else group_size(group, codes.shape[-1])
    kernel.read("zero", "zero_point", zero_point, group=columns)
    kernel.read("scale", "scale", numbers("scale", scale), group=columns)
    kernel.read("channel_scale", "channel_scale", channel_scale)
    return _finish(kernel, options)


def _choose(name: str, given: Any, known: dict[str, Any]) -> Any:
    if not isinstance(given, str) or given not in known:
        raise InputError(f"unknown {name} {given!r}: {suggest(given, known)}")
    return known[given]


def _kernel(x: Any, options: Options, **fields: Any) -> RowKernel:
    if not _OPTIONS.issuperset(options):
        unknown = min(options.keys() - _OPTIONS)
        raise InputError(f"unknown option {unknown!r}: {suggest(unknown, sorted(_OPTIONS))}")
    return RowKernel(numbers("x", x), options.get("schedule"), options.get("threads"), **fields)


def _norm(kind: int, x: Any, eps: float, beta: Any, residual: Any, add: Any, options: Options) -> RowKernel:
    if not isinstance(eps, int | float | np.floating) or not 0 <= eps <= 1e30:
        raise InputError(f"eps is {eps!r:.60}; give a small number that is not negative")
    kernel = _kernel(x, options, kind=kind, eps=eps)
    kernel.read("residual", "residual", residual)
    kernel.read("shift", "beta", beta)
    kernel.read("added", "add", add)
    return kernel


def _finish(kernel: RowKernel, options: Options, return_sum: bool = False) -> Any:
    dtype, how = options.get("dtype"), options.get("quantize")
    out: Any = options.get("out")
    own = kernel.x.dtype if kernel.x.dtype in FLOAT_FORMATS else F32
    rounded = own if dtype is None else _choose("dtype", dtype, _FLOATS)
    total = np.empty(kernel.shape, own) if return_sum else None
    if out is not None and how is not None:
        raise InputError("out cannot be combined with quantize, whose codes come with their scales")
    if out is not None:
        out = as_array("out", out)
        if out.shape != kernel.shape or out.dtype not in FLOAT_FORMATS or not out.flags.writeable:
            raise InputError(f"out must be a writable f32, f16 or bf16 array of shape {kernel.shape}")
    elif how is None:
        out = output(kernel.shape, rounded)
    if dtype is not None and (out is None or out.dtype != rounded):
        kernel.fields["round_to"] = FORMAT_CODES[dtype]
    if how is None:
        kernel.run(out, total)
    result = out if how is None else run_into_codes(kernel, how, total)
    return (result, total) if return_sum else result

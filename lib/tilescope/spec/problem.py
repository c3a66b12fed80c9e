"""A Problem is one of four operations. Attention, the largest, has its own file."""

from math import isqrt
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError
from tilescope.spec.formats import FloatName, FormatName
from tilescope.spec.limits import MAX_BATCH, MAX_DIMENSION
from tilescope.spec.links import MAX_DEVICES, Algorithm, Collective, even_shares
from tilescope.spec.value import Value, knob

__all__ = ["MATMUL_BITS", "Attention", "Matmul", "Problem", "RowOp", "Transfer"]

MAX_ROWS_MOVED = (1 << 31) - 1  # a transfer that is only priced may move every key of a large batch

MatmulFormat = Literal["f32", "f16", "bf16", "w8a8", "w8a16", "w4a16", "w4a8"]
MATMUL_BITS: dict[str, tuple[int, int]] = {  # of a weight, and of an activation
    "f32": (32, 32),
    "f16": (16, 16),
    "bf16": (16, 16),
    "w8a8": (8, 8),
    "w8a16": (8, 16),
    "w4a16": (4, 16),
    "w4a8": (4, 8),
}


_OWN_FORMATS: dict[str, FloatName] = {"f32": "f32", "f16": "f16"}


def working_format(dtype: MatmulFormat) -> FloatName:
    """Of the results between such matmuls."""
    return _OWN_FORMATS.get(dtype, "bf16")


class Matmul(Value):
    """y [m, n] = x [m, k] . w [n, k] transposed, `batch` times over with other x and w."""

    op: Literal["matmul"] = "matmul"
    m: int = knob(32, "Rows of x: tokens", ge=1, le=MAX_DIMENSION)
    n: int = knob(512, "Outputs", ge=1, le=MAX_DIMENSION)
    k: int = knob(512, "Inputs, which are summed over", ge=1, le=MAX_DIMENSION)
    batch: int = knob(1, "Independent products: one for each head", ge=1, le=MAX_BATCH)
    expert_rows: tuple[Annotated[int, Field(ge=0)], ...] | None = knob(
        None, "Grouped matmul: the rows of x, in order, that each expert's w multiplies", max_length=MAX_BATCH
    )
    dtype: MatmulFormat = knob("w8a8", "A float format, or the bits of weights and activations")
    group: int | None = knob(None, "Weights that share a scale; a whole row if not given", ge=1)
    symmetric: bool = knob(True, "Quantise around zero, with no zero points")
    static: bool = knob(False, "int8 activations share one scale fixed beforehand, not one per token")
    out_dtype: FloatName = knob("f16", "Format in which an accelerator stores y", kinds=("ascend", "gpu"))
    layout: Literal["nd", "nz"] = knob("nd", "Layout of the weights", kinds=("ascend",))
    transpose_x: bool = knob(False, "x is stored as [k, m]")
    transpose_w: bool = knob(False, "w is stored as [k, n]")
    bias: bool = knob(False, "Add a bias to each output column")
    accumulate: bool = knob(False, "Add to what y already holds")
    weight_fraction: float = knob(
        1.0, "Share of the weight bytes left by offline compression", kinds=("ascend",), gt=0, le=1
    )

    @model_validator(mode="before")
    @classmethod
    def _count_rows(cls, given: Any) -> Any:
        rows = given.get("expert_rows") if isinstance(given, dict) else None
        countable = isinstance(rows, tuple | list) and all(isinstance(count, int) for count in rows)
        return {"m": max(sum(rows or ()), 1)} | given if countable else given

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.expert_rows is not None and (sum(self.expert_rows), self.batch) != (self.m, 1):
            raise InputError(
                f"expert_rows add up to {sum(self.expert_rows):,}; they must add up to m ({self.m:,}), "
                "and batch must be 1"
            )
        return self

    @model_validator(mode="after")
    def _check_quantisation(self) -> Self:
        if self.group is not None and self.weight_bits > 8:
            raise InputError(f"group needs quantised weights, not {self.dtype}")
        if self.static and self.activation_bits > 8:
            raise InputError(f"static needs int8 activations (w8a8 or w4a8), not {self.dtype}")
        return self

    @property
    def matrices(self) -> int:
        """In w: one for each product, or for each expert."""
        return len(self.expert_rows) if self.expert_rows else self.batch

    @property
    def weight_bits(self) -> int:
        return MATMUL_BITS[self.dtype][0]

    @property
    def activation_bits(self) -> int:
        return MATMUL_BITS[self.dtype][1]


RowKind = Literal["rms_norm", "layer_norm", "rope", "softmax", "activation", "quantize", "dequantize"]
Activation = Literal["relu", "gelu", "gelu_tanh", "gelu_fast", "swish", "sigmoid"]
Pairing = Literal["half", "quarter", "interleaved", "deinterleave"]
ScaleSharing = Literal["row", "group", "channel", "tensor"]

_NORMS = ("rms_norm", "layer_norm")
_KINDS_WITH = {
    "gemma": _NORMS, "beta": _NORMS, "eps": _NORMS, "residual": _NORMS, "function": ("activation",),
    "gated": ("activation",), "pairing": ("rope",), "rotary_dim": ("rope",), "codes": ("dequantize",),
    "int8_output": (*_NORMS, "activation"),
}  # fmt: skip
_OF_QUANTISING = ("bits", "static", "smoothing")
_OF_ANY_CODES = ("per", "group", "symmetric")


class RowOp(Value):
    """An operation on each row of a [rows, width] tensor."""

    op: Literal["row"] = "row"
    kind: RowKind = knob("rms_norm", "What is done to each row")
    rows: int = knob(32, "Rows", ge=1, le=MAX_DIMENSION)
    width: int = knob(1024, "Columns", ge=1, le=MAX_DIMENSION)
    dtype: FloatName = knob("f16", "Working format")

    eps: float = knob(1e-5, "Added to the variance in a norm", ge=0, le=1e30)
    gemma: bool = knob(False, "A norm multiplies by 1 + gamma")
    beta: bool = knob(False, "A norm adds beta to each column")
    residual: Literal["before", "after"] | None = knob(None, "A second tensor is added around the norm")
    function: Activation = knob("swish", "The activation")
    gated: bool = knob(False, "The activation is multiplied by a second tensor, as in SwiGLU")
    pairing: Pairing = knob("half", "Which columns RoPE turns together")
    rotary_dim: int | None = knob(None, "Leading columns that RoPE turns; all if not given", ge=2)

    int8_output: bool = knob(False, "The result is quantised")
    bits: int = knob(8, "Bits of a code", ge=2, le=8)
    per: ScaleSharing = knob("row", "What shares a scale")
    group: int | None = knob(None, "Columns in a group", ge=1)
    symmetric: bool = knob(True, "Quantise around zero, with no zero points")
    static: bool = knob(False, "Scales are fixed beforehand")
    smoothing: bool = knob(False, "Each column is multiplied by a factor before it is quantised")
    codes: Literal["int32", "int8"] = knob(
        "int32", "What is dequantised: a matmul's sums, which also have a scale for each column, or codes"
    )

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for name, field in type(self).model_fields.items():
            if getattr(self, name) != field.default and not self.uses(name):
                raise InputError(f"{name} does not apply to this {self.kind}; leave it out")
        if (self.per == "group") != (self.group is not None):
            raise InputError("per='group' and group go together; give both or neither")
        if self.int8_output and not self.static and self.per in ("channel", "tensor"):
            raise InputError(
                f"per={self.per!r} needs all rows at once; set static, or quantize in a step of its own"
            )
        if self.kind == "rope":
            check_rotated(self.rotary_dim or self.width, self.width, self.pairing)
        return self

    def uses(self, name: str) -> bool:
        """Whether a field means anything for this kind of operation."""
        if name in _OF_QUANTISING + _OF_ANY_CODES:
            return self.quantises or (self.kind == "dequantize" and name in _OF_ANY_CODES)
        return self.kind in _KINDS_WITH.get(name, [self.kind])

    @property
    def quantises(self) -> bool:
        return self.kind == "quantize" or self.int8_output


def check_rotated(rotated: int, width: int, pairing: str) -> None:
    multiple = 4 if pairing == "quarter" else 2
    if not 0 < rotated <= width or rotated % multiple:
        raise InputError(
            f"RoPE would turn {rotated} of {width} columns; with pairing {pairing!r}, "
            f"rotary_dim must be a multiple of {multiple} within the width"
        )


class Transfer(Value):
    """Rows moved within memory, with no arithmetic but rounding; or between devices, by a collective."""

    op: Literal["transfer"] = "transfer"
    kind: Literal["copy", "transpose", "scatter", "join"] = knob(
        "copy", "scatter writes rows to a cache, by slot; join puts two tensors side by side"
    )
    rows: int = knob(32, "Rows", ge=1, le=MAX_ROWS_MOVED)
    width: int = knob(1024, "Columns", ge=1, le=MAX_DIMENSION)
    dtype: FormatName = knob("f16", "Format of the destination")
    layout: Literal["nd", "nz"] = knob("nd", "Layout of the destination")
    inner: int | None = knob(
        None, "transpose: rows [outer, inner] become [inner, outer]; as square as can be if not given", ge=1
    )
    staged: bool = knob(
        False, "The copy stays in the shared cache for the next operation, which pays for main memory"
    )

    collective: Collective | None = knob(
        None, "The rows, which are those of the whole tensor, cross the links"
    )
    devices: int = knob(2, "Devices that take part in the collective", ge=2, le=MAX_DEVICES)
    algorithm: Algorithm = knob("ring", "Pieces go round a ring, or direct to every device at once")
    shares: tuple[Annotated[int, Field(ge=0)], ...] | None = knob(
        None, "Rows of each device, or in all_to_all from each to each; as even as can be if not given"
    )

    @model_validator(mode="after")
    def _check_collective(self) -> Self:
        for name, field in type(self).model_fields.items():
            if getattr(self, name) != field.default and not self.uses(name):
                reason = "does not apply to this" if self.collective else "needs a"
                raise InputError(f"{name} {reason} collective; leave it out")
        if self.collective and self.dtype in ("fp8", "int4"):
            raise InputError(f"dtype is {self.dtype}, but a link carries f32, f16, bf16 or int8")
        if self.shares is not None and (len(self.shares), sum(self.shares)) != (self._pieces, self.rows):
            raise InputError(f"shares must be {self._pieces} numbers that add up to rows ({self.rows:,})")
        return self

    def uses(self, name: str) -> bool:
        """Whether a field means anything, with this collective or with none."""
        if name == "shares":
            return self.collective not in (None, "broadcast")
        if name in ("devices", "algorithm"):
            return self.collective is not None
        return self.collective is None or name not in ("kind", "layout", "inner", "staged")

    @property
    def row_shares(self) -> tuple[int, ...]:
        return self.shares or even_shares(self.rows, self._pieces)

    @property
    def _pieces(self) -> int:
        return self.devices * (self.devices if self.collective == "all_to_all" else 1)

    @model_validator(mode="after")
    def _check_inner(self) -> Self:
        if self.inner is not None and (self.kind != "transpose" or self.rows % self.inner):
            raise InputError(f"inner is for a transpose, and must divide rows ({self.rows})")
        if self.kind == "join" and self.width < 2:
            raise InputError("a join needs a width of at least 2")
        return self

    @property
    def inner_rows(self) -> int:
        return self.inner or next(size for size in range(isqrt(self.rows), 0, -1) if self.rows % size == 0)


Problem = Attention | Matmul | RowOp | Transfer

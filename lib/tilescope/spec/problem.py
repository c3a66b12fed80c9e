"""A Problem is one of four operations. Attention, the largest, has its own file."""

from typing import Literal, Self

from pydantic import model_validator

from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError
from tilescope.spec.formats import FloatName, FormatName
from tilescope.spec.limits import MAX_BATCH, MAX_DIMENSION
from tilescope.spec.value import Value, knob

__all__ = ["MATMUL_BITS", "Attention", "Matmul", "Problem", "RowOp", "Transfer"]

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


class Matmul(Value):
    """y [m, n] = x [m, k] . w [n, k] transposed, `batch` times over with other x and w."""

    op: Literal["matmul"] = "matmul"
    m: int = knob(32, "Rows of x: tokens", ge=1, le=MAX_DIMENSION)
    n: int = knob(512, "Outputs", ge=1, le=MAX_DIMENSION)
    k: int = knob(512, "Inputs, which are summed over", ge=1, le=MAX_DIMENSION)
    batch: int = knob(1, "Independent products: one for each head", ge=1, le=MAX_BATCH)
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

    @model_validator(mode="after")
    def _check_quantisation(self) -> Self:
        if self.group is not None and self.weight_bits > 8:
            raise InputError(f"group needs quantised weights, not {self.dtype}")
        if self.static and self.activation_bits > 8:
            raise InputError(f"static needs int8 activations (w8a8 or w4a8), not {self.dtype}")
        return self

    @property
    def weight_bits(self) -> int:
        return MATMUL_BITS[self.dtype][0]

    @property
    def activation_bits(self) -> int:
        return MATMUL_BITS[self.dtype][1]


RowKind = Literal["rms_norm", "layer_norm", "rope", "softmax", "activation", "quantize", "dequantize"]


class RowOp(Value):
    """An operation on each row of a [rows, width] tensor."""

    op: Literal["row"] = "row"
    kind: RowKind = knob("rms_norm", "What is done to each row")
    rows: int = knob(32, "Rows", ge=1, le=MAX_DIMENSION)
    width: int = knob(1024, "Columns", ge=1, le=MAX_DIMENSION)
    dtype: FloatName = knob("f16", "Working format")


class Transfer(Value):
    """Rows moved from one place in memory to another, with no arithmetic."""

    op: Literal["transfer"] = "transfer"
    kind: Literal["copy", "transpose", "scatter"] = knob("copy", "scatter writes rows to a cache, by slot")
    rows: int = knob(32, "Rows", ge=1, le=MAX_DIMENSION)
    width: int = knob(1024, "Columns", ge=1, le=MAX_DIMENSION)
    dtype: FormatName = knob("f16", "Format of the destination")
    layout: Literal["nd", "nz"] = knob("nd", "Layout of the destination")


Problem = Attention | Matmul | RowOp | Transfer

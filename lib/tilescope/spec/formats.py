"""Number formats of stored tensors."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

FormatName = Literal["f32", "f16", "bf16", "fp8", "int8", "int4"]
FloatName = Literal["f32", "f16", "bf16"]


@dataclass(frozen=True)
class Format:
    name: FormatName
    bits: int
    storage: np.dtype[Any]  # int4 packs two codes in a byte, the even column in the low half
    # Largest error of storing a value: relative to that value for the floating formats, and in units of
    # the scale for the integer ones.
    roundoff: float
    lowest: float  # of the codes
    highest: float

    @property
    def quantised(self) -> bool:
        """Whether stored codes are multiplied by a scale."""
        return self.bits <= 8

    def bytes_for(self, elements: int) -> int:
        return -(-elements * self.bits // 8)


FORMATS: dict[str, Format] = {
    entry.name: entry
    for entry in (
        Format("f32", 32, np.dtype(np.float32), 2.0**-24, -3.4028235e38, 3.4028235e38),
        Format("f16", 16, np.dtype(np.float16), 2.0**-11, -65504.0, 65504.0),
        Format("bf16", 16, np.dtype(ml_dtypes.bfloat16), 2.0**-8, -3.3895314e38, 3.3895314e38),
        Format("fp8", 8, np.dtype(ml_dtypes.float8_e4m3fn), 2.0**-4, -448.0, 448.0),
        Format("int8", 8, np.dtype(np.int8), 0.5, -128.0, 127.0),
        Format("int4", 4, np.dtype(np.uint8), 0.5, 0.0, 15.0),
    )
}

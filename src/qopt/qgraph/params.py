"""What a tensor's integers stand for: real = (code - zero_point) * scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qopt.graph.core import Array

DType = np.dtype[Any]
CODE_TYPES = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16")))


def code_type(bits: int, signed: bool) -> DType:
    return np.dtype(f"{'' if signed else 'u'}int{bits}")


@dataclass(frozen=True)
class QuantParams:
    """The type, scale and zero point of a whole tensor."""

    dtype: DType
    scale: float
    zero_point: int

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def lowest(self) -> int:
        return int(np.iinfo(self.dtype).min)

    @property
    def highest(self) -> int:
        return int(np.iinfo(self.dtype).max)

    @property
    def arrays(self) -> tuple[Array, Array]:
        """The scale and the zero point, as a QuantizeLinear takes them."""
        return np.array(self.scale, np.float32), np.array(self.zero_point, self.dtype)

    @property
    def span(self) -> tuple[float, float]:
        return self.real(self.lowest), self.real(self.highest)

    def real(self, code: float) -> float:
        return (code - self.zero_point) * self.scale

    def with_sign(self, signed: bool) -> "QuantParams":
        """The same values in the type of that signedness."""
        dtype = code_type(self.bits, signed)
        return QuantParams(
            dtype, self.scale, self.zero_point - self.lowest + int(np.iinfo(dtype).min)
        )

    def saturate(self, codes: Any) -> Array:
        """NaN gives the lowest code, as in QuantizeLinear."""
        return np.asarray(np.minimum(np.fmax(codes, self.lowest), self.highest)).astype(self.dtype)

    def quantize(self, real: Array) -> Array:
        with np.errstate(all="ignore"):  # a mask overflows, and then saturates as it should
            return self.saturate(np.rint(real / np.float32(self.scale)) + self.zero_point)

    def dequantize(self, codes: Array) -> Array:
        return np.asarray((codes.astype(np.float32) - self.zero_point) * np.float32(self.scale))

    def widened(self, bits: int) -> "QuantParams":
        """For the same range, with each 8-bit code on the finer grid."""
        # 255 x 257 is the last code, so a Clip that ends the range still ends it.
        steps = 257 if bits == 16 and not self.signed else 2 ** (bits - 8)
        scale = float(np.float32(self.scale / steps))
        return QuantParams(code_type(16, self.signed), scale, self.zero_point * steps)


@dataclass(frozen=True)
class QuantizedArray:
    """A dequantized constant. `scale` and `zero_point` broadcast against `codes`."""

    codes: Array
    scale: Array
    zero_point: Array

    @property
    def real(self) -> Array:
        steps = self.codes - self.zero_point if self.zero_point.any() else self.codes
        return np.asarray(steps.astype(np.float32) * self.scale)

    @property
    def params(self) -> QuantParams | None:
        """None unless one scale and zero point serve all of it."""
        scales, zeros = np.unique(self.scale), np.unique(self.zero_point)
        if self.codes.dtype not in CODE_TYPES or len(scales) > 1 or len(zeros) > 1:
            return None
        return (
            QuantParams(self.codes.dtype, float(scales[0]), int(zeros[0]))
            if scales[0] > 0
            else None
        )

    @property
    def axes(self) -> list[int]:
        """Those along which its scale or zero point is given."""
        parts = self.scale, self.zero_point
        return [a for a in range(self.codes.ndim) if any(part.shape[a] > 1 for part in parts)]

    @staticmethod
    def along(
        axis: int | None, codes: Array, scale: Array, zero_point: int = 0
    ) -> "QuantizedArray":
        """With one scale for each index of `axis`, or one for all."""
        shape = [-1 if other == axis else 1 for other in range(codes.ndim)]
        zeros = np.full([1] * codes.ndim, zero_point, np.int64)
        return QuantizedArray(codes, np.asarray(scale, np.float32).reshape(shape), zeros)

    def unsigned(self) -> "QuantizedArray":
        """With int8 codes as uint8."""
        if self.codes.dtype != np.int8:
            return self
        codes = np.asarray(self.codes.view(np.uint8) ^ 0x80)
        return QuantizedArray(codes, self.scale, self.zero_point + 128)

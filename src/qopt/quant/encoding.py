"""A tensor's integer type, scale and zero point, and how a range becomes those."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from qopt.graph.core import Array

SMALLEST_SCALE = 1e-12  # so that the product of two scales is a normal float32


@dataclass(frozen=True)
class Encoding:
    """real = (code - zero_point) * scale"""

    dtype: np.dtype[Any]
    scale: float
    zero_point: int

    @property
    def onnx_type(self) -> int:
        return int(onnx.helper.np_dtype_to_tensor_dtype(self.dtype))

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def parameters(self) -> tuple[Array, Array]:
        return np.array(self.scale, np.float32), np.array(self.zero_point, self.dtype)

    def quantize(self, real: Array) -> Array:
        limits = np.iinfo(self.dtype)
        with np.errstate(all="ignore"):  # a mask overflows, and then saturates as it should
            codes = np.rint(real / np.float32(self.scale)) + self.zero_point
            return np.asarray(np.clip(codes, limits.min, limits.max), self.dtype)

    def dequantize(self, codes: Array) -> Array:
        return (codes.astype(np.float32) - self.zero_point) * np.float32(self.scale)

    def widened(self, bits: int) -> "Encoding":
        """For the same range, with each 8-bit code on the finer grid."""
        # 255 x 257 is the last code, so a Clip that ends the range still ends it.
        steps = 257 if bits == 16 and self.dtype.kind == "u" else 2 ** (bits - 8)
        dtype = np.dtype(f"{self.dtype.kind}2")
        return Encoding(dtype, float(np.float32(self.scale / steps)), self.zero_point * steps)

    def coarser(self, scale: float, power_of_two: bool) -> "Encoding":
        return (
            replace(self, scale=float(settled(np.array(scale), power_of_two)))
            if scale > self.scale
            else self
        )


def settled(scales: Array, power_of_two: bool) -> Array:
    scales = np.maximum(scales, SMALLEST_SCALE)
    return np.asarray(2 ** np.ceil(np.log2(scales) - 1e-9) if power_of_two else scales, np.float32)


def for_range(
    low: float, high: float, bits: int, symmetric: bool, signed: bool, power_of_two: bool
) -> Encoding:
    """Zero is always exact. Fewer than 16 bits above 8 are stored in 16."""
    low, high = min(float(low), 0.0), max(float(high), 0.0)
    high = high if high > low else 1.0
    signed = signed or (symmetric and low < 0)
    dtype = np.dtype(f"{'' if signed else 'u'}int{8 if bits <= 8 else 16}")
    if symmetric:
        step = max(high, -low) / (2 ** (bits - signed) - 1)
        return Encoding(dtype, float(settled(np.array(step), power_of_two)), 0)
    levels = 2**bits - 1
    below = min(max(round(-low / (high - low) * levels), low < 0), levels - (high > 0))
    # With the zero point rounded, the step grows a little so that neither end is cut.
    step = max(-low / below if below else 0, high / (levels - below) if below < levels else 0)
    scale = float(settled(np.array(step), power_of_two))
    return Encoding(dtype, scale, int(below) - signed * 2 ** (bits - 1))

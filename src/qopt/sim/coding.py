"""What a tensor's integers stand for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qopt import kernels
from qopt.graph.core import Array

DType = np.dtype[Any]
CODE_TYPES = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16")))


def code_type(bits: int, signed: bool) -> DType:
    return np.dtype(f"{'' if signed else 'u'}int{bits}")


def all_codes(dtype: DType) -> Array:
    """From the lowest up, the order of a table's entries."""
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def look_up(entries: Array, codes: Array) -> Array:
    found: Array = entries[codes.astype(np.intp) - np.iinfo(codes.dtype).min]
    return found


def round_away(values: Any) -> Any:
    """Ties away from zero. Adding a half and flooring would round the value just below it up."""
    whole = np.trunc(values)
    with np.errstate(invalid="ignore"):
        return whole + np.copysign(np.abs(values - whole) >= 0.5, values)


@dataclass(frozen=True)
class Coding:
    """real = (code - zero_point) * scale, for a whole tensor."""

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
    def quantization(self) -> kernels.Quantization:
        return kernels.Quantization(self.dtype, self.scale, self.zero_point)

    def real(self, code: float) -> float:
        return (code - self.zero_point) * self.scale

    def with_sign(self, signed: bool) -> "Coding":
        """The same values in the type of that signedness."""
        dtype = code_type(self.bits, signed)
        return Coding(dtype, self.scale, self.zero_point - self.lowest + int(np.iinfo(dtype).min))

    def saturate(self, codes: Any) -> Array:
        """NaN gives the lowest code, as in QuantizeLinear."""
        return np.asarray(np.minimum(np.fmax(codes, self.lowest), self.highest)).astype(self.dtype)

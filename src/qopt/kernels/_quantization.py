"""What codes stand for, and the way between them and float32."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qopt.kernels._arrays import (
    FLOAT32,
    KernelError,
    SetOnce,
    Shape,
    check_count,
    code_type,
    frozen,
    instance,
    integers,
    last_axis,
    limits,
    reals,
)
from qopt.kernels._backends import Backend
from qopt.kernels._descriptions import Kernel, saturation
from qopt.kernels._operator import Unary


class Quantization(SetOnce):
    """real = (code - zero_point) * scale, for a whole tensor or for each channel."""

    def __init__(self, dtype: DTypeLike, scale: ArrayLike, zero_point: ArrayLike = 0) -> None:
        self.dtype = code_type(dtype, "dtype")
        scales = reals(scale, FLOAT32, "the scale")
        zeros = integers(zero_point, *limits(self.dtype), f"a zero point of {self.dtype}")
        if len(scales) > 1:
            check_count(len(zeros), len(scales), "the zero point")
        self.scale, self.zero_point = map(frozen, np.broadcast_arrays(scales, zeros))

    def __repr__(self) -> str:
        return f"Quantization('{self.dtype}', {self.scale.tolist()}, {self.zero_point.tolist()})"


def per_tensor(quantization: Quantization, what: str) -> tuple[np.float32, int]:
    """The only scale and zero point."""
    instance(quantization, Quantization, what)
    if len(quantization.scale) > 1:
        raise KernelError(f"{what} must have one scale, not {len(quantization.scale)}")
    return quantization.scale[0], int(quantization.zero_point[0])


class Quantize(Unary):
    """saturate(even(x / scale) + zero_point) in float32. NaN gives the lowest code.

    With `ties_away`, ties round away from zero, as in LiteRT.
    """

    def __init__(self, quantization: Quantization, *, ties_away: bool = False) -> None:
        instance(quantization, Quantization, "the quantization")
        super().__init__((FLOAT32,), quantization.dtype)
        self._quantization, self._ties_away = quantization, bool(ties_away)

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        scale, zero_point = self._quantization.scale, self._quantization.zero_point
        check_count(len(scale), last_axis(shapes[0]), "the scale")
        store = saturation(self.output_dtype)
        return shapes[0], backend.quantize(store, scale, zero_point, self._ties_away)


class Dequantize(Unary):
    """float32(x - zero_point) * scale, or with `divides` the quotient, for scales like TIDL's."""

    def __init__(self, quantization: Quantization, *, divides: bool = False) -> None:
        instance(quantization, Quantization, "the quantization")
        super().__init__((quantization.dtype,), FLOAT32)
        self._quantization, self._divides = quantization, bool(divides)

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        scale, zero_point = self._quantization.scale, self._quantization.zero_point
        check_count(len(scale), last_axis(shapes[0]), "the scale")
        dtype = self._quantization.dtype
        return shapes[0], backend.dequantize(dtype, scale, zero_point, self._divides)

"""Activations as tables. Whatever its form on a chip, each is run as one entry per code."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from qopt.kernels._arrays import (
    CODE_TYPES,
    INT64,
    Array,
    KernelError,
    Shape,
    all_codes,
    code_type,
    frozen,
    instance,
    limits,
)
from qopt.kernels._backends import Backend
from qopt.kernels._descriptions import Kernel, Lookup
from qopt.kernels._multiplier import round_away
from qopt.kernels._operator import Unary
from qopt.kernels._quantization import Dequantize, Quantization, Quantize, per_tensor

Function: TypeAlias = Callable[[Any], Any]


def evaluate(function: Function, points: Iterable[Any]) -> Array:
    """Call it on one number at a time, so that any Python function will do."""
    values = []
    with np.errstate(all="ignore"):
        for point in points:
            try:
                values.append(float(function(point)))
            except (ArithmeticError, ValueError, TypeError) as error:
                raise KernelError(
                    f"the function fails at {point}: {error}",
                    "it must give a number, or an infinity, for every input code",
                ) from error
            if math.isnan(values[-1]):
                raise KernelError(f"the function is NaN at {point}", "give it a value there")
    return np.array(values)


def ideal_codes(function: Function, x: Quantization, y: Quantization) -> Array:
    """For each input code, the output code before rounding: saturated, in float64."""
    x_scale, x_zero = per_tensor(x, "the input's quantization")
    y_scale, y_zero = per_tensor(y, "the output's quantization")
    points = (all_codes(x.dtype).astype(INT64) - x_zero) * float(x_scale)
    with np.errstate(over="ignore"):
        ideal: Array = evaluate(function, points.tolist()) / float(y_scale) + y_zero
    return np.clip(ideal, *limits(y.dtype))


def _check_entries(entries: Array, count: int, dtypes: tuple[Any, ...], what: str) -> None:
    instance(entries, np.ndarray, what)
    if entries.dtype not in dtypes or entries.shape != (count,):
        raise KernelError(
            f"{what} must be {count} of {' or '.join(map(str, dtypes))}, "
            f"not shape {entries.shape} of {entries.dtype}"
        )


class Table(Unary):
    """y = entries[x - lowest code]: 256 entries for an 8-bit `dtype`, 65,536 for a 16-bit one."""

    _in_place = True

    def __init__(self, entries: Array, dtype: DTypeLike) -> None:
        self.dtype = code_type(dtype, "dtype")
        _check_entries(entries, 256**self.dtype.itemsize, CODE_TYPES, "the entries")
        self.entries = frozen(entries)
        self._lookup = Lookup(self.entries, limits(self.dtype)[0])
        super().__init__((self.dtype,), entries.dtype)

    @staticmethod
    def from_function(function: Function, x: Quantization, y: Quantization) -> "Table":
        """The nearest code to the function at each input, in float64, ties away from zero."""
        return Table(round_away(ideal_codes(function, x, y)).astype(y.dtype), x.dtype)

    @staticmethod
    def rescaling(x: Quantization, y: Quantization) -> "Table":
        """Dequantize, then quantize: what onnxruntime does to each input of a Concat."""
        per_tensor(x, "the input's quantization")
        per_tensor(y, "the output's quantization")
        return Table(Quantize(y)(Dequantize(x)(all_codes(x.dtype))), x.dtype)

    def worst_error(self, function: Function, x: Quantization, y: Quantization) -> float:
        """The largest distance from the saturated function over all inputs, in output steps."""
        ideal = ideal_codes(function, x, y)
        if (x.dtype, y.dtype) != (self.dtype, self.output_dtype):
            raise KernelError(
                f"the table maps {self.dtype} to {self.output_dtype}, not {x.dtype} to {y.dtype}"
            )
        return float(np.abs(self.entries - ideal).max())

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        return shapes[0], backend.look_up(self._lookup)


class InterpolatedTable(Table):
    """LiteRT's int16 table: 513 `knots`, 128 codes apart, joined by straight lines."""

    def __init__(self, knots: Array) -> None:
        _check_entries(knots, 513, (np.dtype("int16"),), "the knots")
        self.knots = frozen(knots)
        x, wide = np.arange(-32768, 32768), knots.astype(INT64)
        left, right = wide[256 + (x >> 7)], wide[257 + (x >> 7)]
        entries = left + (((right - left) * (x & 127) + 64) >> 7)
        super().__init__(entries.astype(np.int16), np.int16)

    @classmethod
    def from_function(cls, function: Function, x: Quantization, y: Quantization) -> Self:
        """LiteRT's builder, in float32: each knot is moved by half the error midway to the next.

        The function is called with np.float32 values.
        """
        x_scale, x_zero = per_tensor(x, "the input's quantization")
        y_scale, y_zero = per_tensor(y, "the output's quantization")
        if x.dtype != np.int16 or y.dtype != np.int16 or x_zero or y_zero:
            raise KernelError(
                "an interpolated table maps int16 to int16, both with zero point 0",
                "use Table.from_function",
            )
        low, high = -32768 * x_scale, 32767 * x_scale
        step = (high - low) / 512
        codes_per_unit = 65536 / (32767 * y_scale + 32768 * y_scale)

        def codes(points: Array) -> Array:
            with np.errstate(over="ignore"):
                values: Array = evaluate(function, points).astype(np.float32) * codes_per_unit
            return np.clip(values, -1e37, 1e37)  # infinities would subtract to NaN

        points = low + np.arange(513, dtype=np.float32) * step
        values = codes(points)
        knots = round_away(values[:-1])
        error = round_away((values[1:] + knots) / 2) - round_away(codes(points[:-1] + step / 2))
        knots = np.append(knots - round_away(error / 2), round_away(codes(np.array([high]))))
        return cls(np.clip(knots, -32768, 32767).astype(np.int16))

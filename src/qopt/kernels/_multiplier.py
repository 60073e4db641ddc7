"""Rounding rules as values, and how each runtime turns a real scale into one."""

from enum import StrEnum
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from qopt.kernels._arrays import (
    INT64,
    Array,
    KernelError,
    SetOnce,
    check_count,
    frozen,
    integer,
    integers,
    reals,
)

MAX_SHIFT = 64


class Rounding(StrEnum):
    """How an accumulator `a` is scaled by a value `m` and a shift `n`; `z` is the zero point."""

    FLOAT32 = "float32"
    """even(float32(a) * m) + z"""
    FLOAT32_OFFSET = "float32_offset"
    """even(float32(a) * m + z)"""
    FLOAT64 = "float64"
    """away(float64(a) * m) + z"""
    HALF_UP = "half_up"
    """floor(a * m / 2^n + 1/2) + z"""
    DOUBLE = "double"
    """HALF_UP by the first 31 bits of the shift, then away() by the rest, + z"""


_REAL_TYPES = {
    Rounding.FLOAT32: np.float32,
    Rounding.FLOAT32_OFFSET: np.float32,
    Rounding.FLOAT64: np.float64,
}


def round_away(values: Any) -> Any:
    """Ties away from zero. Adding a whole half would round the value just below a half up."""
    is_single = getattr(values, "dtype", None) == np.float32
    half = np.float32(0.5) if is_single else np.float64(0.5)
    return np.trunc(values + np.copysign(np.nextafter(half, -half), values))


class Multiplier(SetOnce):
    """A rounding rule with its value and shift: one of each, or one per channel.

    The float rules take a number and no shift. The integer rules take a value
    below 2^31 and a shift up to 64, and stand for value / 2^shift.
    """

    def __init__(self, rounding: Rounding | str, value: ArrayLike, shift: ArrayLike = 0) -> None:
        try:
            self.rounding = Rounding(rounding)
        except ValueError:
            raise KernelError(
                f"there is no rounding rule {rounding!r}", f"choose {', '.join(Rounding)}"
            ) from None
        shifts = integers(shift, 0, MAX_SHIFT, "the shift")
        if self.rounding in _REAL_TYPES:
            values = reals(value, _REAL_TYPES[self.rounding], "the multiplier", allow_zero=True)
            if shifts.any():
                raise KernelError(f"the rule {self.rounding} takes no shift")
        else:
            values = integers(value, 0, 2**31 - 1, f"a {self.rounding} multiplier")
        if len(values) > 1:
            check_count(len(shifts), len(values), "the shift")
        self.value, self.shift = map(frozen, np.broadcast_arrays(values, shifts))

    def __len__(self) -> int:
        return len(self.value)

    def __repr__(self) -> str:
        return f"Multiplier({self.rounding.value!r}, {self.value.tolist()}, {self.shift.tolist()})"

    @property
    def ratio(self) -> Array:
        """The real factor that this stands for, as float64."""
        ratio: Array = np.ldexp(self.value.astype(np.float64), -self.shift)
        return ratio

    @classmethod
    def float32(
        cls,
        x_scale: ArrayLike,
        weight_scale: ArrayLike,
        y_scale: ArrayLike,
        *,
        offset: bool = False,
    ) -> Self:
        """onnxruntime's: (x * weight) / y, each step in float32. `offset` is for its Mul."""
        x, weight, y = _scales(x_scale, weight_scale, y_scale)
        with np.errstate(over="ignore"):
            return cls(Rounding.FLOAT32_OFFSET if offset else Rounding.FLOAT32, x * weight / y)

    @staticmethod
    def real_ratio(x_scale: ArrayLike, weight_scale: ArrayLike, y_scale: ArrayLike) -> Array:
        """x * weight / y in float64 from float32 scales, as LiteRT forms it for its three rules."""
        x, weight, y = (s.astype(np.float64) for s in _scales(x_scale, weight_scale, y_scale))
        ratio: Array = x * weight / y
        return ratio

    @classmethod
    def float64(cls, ratio: ArrayLike) -> Self:
        """LiteRT's FLOAT."""
        return cls(Rounding.FLOAT64, ratio)

    @classmethod
    def double(cls, ratio: ArrayLike) -> Self:
        """LiteRT's DOUBLE: a 31-bit multiplier, rounded twice."""
        mantissa, exponent = _mantissa_and_exponent(ratio, 31)
        return cls(Rounding.DOUBLE, mantissa, 31 - exponent)

    @classmethod
    def wide(cls, ratio: ArrayLike) -> Self:
        """LiteRT's WIDE, for 64-bit accumulators: a 15-bit multiplier, rounded once."""
        mantissa, exponent = _mantissa_and_exponent(ratio, 15)
        return cls(Rounding.HALF_UP, np.minimum((mantissa + 2**15) >> 16, 32767), 15 - exponent)

    @classmethod
    def shift_only(cls, shift: ArrayLike) -> Self:
        """TIDL's path A: a rounding shift."""
        return cls(Rounding.HALF_UP, 1, shift)

    @classmethod
    def shift_to_fit(cls, largest: float, bits: int, *, signed: bool) -> Self:
        """TIDL's path A: the least shift that brings accumulators up to `largest` into `bits`."""
        (magnitude,) = reals([largest], np.float64, "the largest accumulator", allow_zero=True)
        if signed and magnitude >= 1 and np.frexp(magnitude)[0] == 0.5:
            magnitude -= 1
        fraction, exponent = np.frexp(magnitude)
        needed = int(exponent) - int(fraction == 0.5)
        return cls.shift_only(max(0, needed - (integer(bits, 2, 16, "bits") - signed)))

    @classmethod
    def best_8bit(cls, ratio: ArrayLike, max_shift: int = 40, *, at_least: bool = False) -> Self:
        """TIDL's path B: the nearest m / 2^n with m from 1 to 255; of equals, the first m.

        `at_least` passes over candidates below the ratio, as its InnerProduct does.
        """
        ratios = reals(ratio, np.float64, "the ratio")[:, None]
        values = np.arange(1, 256)
        shifts = round_away(np.log2(values) - np.log2(ratios))
        shifts = np.clip(shifts, 0, integer(max_shift, 0, MAX_SHIFT, "max_shift")).astype(INT64)
        excess = values * np.ldexp(1.0, -np.arange(MAX_SHIFT + 1))[shifts] - ratios
        errors = np.where(excess < 0, np.inf, excess) if at_least else np.abs(excess)
        if np.isinf(errors.min(axis=1)).any():
            raise KernelError(f"no 8-bit multiplier reaches the ratio {ratios.max()}")
        best = errors.argmin(axis=1)
        return cls(Rounding.HALF_UP, values[best], shifts[np.arange(len(best)), best])

    @classmethod
    def fit_8bit(cls, ratio: ArrayLike, max_shift: int = 40) -> Self:
        """TIDL's path B: the largest shift that keeps the multiplier within 255."""
        ratios = reals(ratio, np.float64, "the ratio")
        if ratios.max() > 255:
            raise KernelError(f"no 8-bit multiplier reaches the ratio {ratios.max()}")
        fraction, exponent = np.frexp(ratios)
        shifts = 8 - exponent - (fraction * 256 > 255)
        shifts = np.minimum(shifts, integer(max_shift, 0, MAX_SHIFT, "max_shift"))
        return cls(Rounding.HALF_UP, round_away(np.ldexp(ratios, shifts)).astype(INT64), shifts)

    @classmethod
    def divide_by(cls, count: ArrayLike) -> Self:
        """away(a / count), exactly for accumulators below 2^48: LiteRT's average pool."""
        # Just above the reciprocal, so that a tie cannot fall short.
        return cls.float64(np.nextafter(1 / integers(count, 1, 2**31, "the count"), 2))


def _scales(x: ArrayLike, weight: ArrayLike, y: ArrayLike) -> list[Array]:
    named = {"the input's scale": x, "the weights' scale": weight, "the output's scale": y}
    scales = {
        what: reals(scale, np.float32, what, allow_zero=what == "the weights' scale")
        for what, scale in named.items()
    }
    for what, scale in scales.items():
        check_count(len(scale), max(map(len, scales.values())), what)
    return list(scales.values())


def _mantissa_and_exponent(ratio: ArrayLike, max_exponent: int) -> tuple[Array, Array]:
    """ratio = mantissa * 2^(exponent - 31). Like LiteRT, flushes ratios below 2^-32 to 0."""
    ratios = reals(ratio, np.float64, "the ratio", allow_zero=True)
    fraction, exponent = np.frexp(ratios)
    mantissa = round_away(fraction * 2**31).astype(INT64)
    carry = mantissa >> 31
    mantissa, exponent = mantissa >> carry, exponent + carry
    if exponent.max() > max_exponent:
        raise KernelError(f"the ratio must be below 2**{max_exponent}, not {ratios.max()}")
    tiny = exponent < -31
    return np.where(tiny, 0, mantissa), np.where(tiny, 0, exponent)

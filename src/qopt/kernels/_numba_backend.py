"""Each operator in terms of the loops of _loops.py. It runs on the caller's thread alone."""

from collections.abc import Callable, Sequence

import numpy as np

from qopt.kernels import _loops
from qopt.kernels._arrays import FLOAT32, INT32, INT64, Array, DType, Shape, last_axis, limits
from qopt.kernels._descriptions import (
    CheckedTerm,
    Kernel,
    Lines,
    Lookup,
    Operand,
    Product,
    Store,
    Weights,
)
from qopt.kernels._multiplier import Multiplier, Rounding, round_away
from qopt.kernels._window import Window

_RULES: dict[Rounding, Callable[..., int]] = {
    Rounding.FLOAT32: _loops.float32_rule,
    Rounding.FLOAT32_OFFSET: _loops.float32_offset_rule,
    Rounding.FLOAT64: _loops.float64_rule,
    Rounding.HALF_UP: _loops.half_up_rule,
    Rounding.DOUBLE: _loops.double_rule,
}


def _flat(array: Array, shape: Shape) -> Array:
    return np.broadcast_to(array, shape or (1,)).flatten()


def _scale(
    sums: Array, multiplier: Multiplier, zero_point: int = 0, pick: Array | None = None
) -> Array:
    """The multiplier runs along the last axis, unless `pick` indexes it."""
    values, shifts = multiplier.value, multiplier.shift
    if pick is not None and len(multiplier) > 1:
        values, shifts = values[pick], shifts[pick]
    a, m, n = (_flat(array, sums.shape) for array in (sums.astype(INT64), values, shifts))
    return _loops.scale(_RULES[multiplier.rounding], a, m, n, zero_point).reshape(sums.shape)


def _look_up(table: Lookup, codes: Array) -> Array:
    entries: Array = table.entries[codes.astype(INT64) - table.lowest]
    return entries


def _requantize(sums: Array, output: Store | None, pick: Array | None = None) -> Array:
    if output is None:
        return sums
    codes = np.clip(_scale(sums, output.multiplier, output.zero_point, pick), *output.bounds)
    return codes if output.table is None else _look_up(output.table, codes)


def _round_even(reals: Array) -> Array:
    return _loops.round_even(reals.flatten()).reshape(reals.shape)


def _padded(x: Array, padding: Sequence[int], value: int = 0) -> Array:
    top, left, bottom, right = padding
    return np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=value)


def _convolve(product: Product, x: Array, weights: Array, bias: Array, shape: Shape) -> Array:
    window, sums = product.window, np.zeros(shape, INT64) + bias
    centred = _padded(x.astype(INT32) - product.zero_point, window.padding)
    _loops.convolve(centred, weights.astype(INT32, order="C"), window.stride, window.dilation, sums)
    return _requantize(sums.astype(product.accumulator), product.output)


def _window_sums(x: Array, window: Window, shape: Shape) -> Array:
    sums = np.zeros(shape, x.dtype)
    _loops.window_sums(_padded(x, window.padding), window.kernel, window.stride, sums)
    return sums


def _counts(x: Array, window: Window, counted: Sequence[int], shape: Shape) -> Array:
    """How many taps of each window count towards its average."""
    inner = tuple(map(min, counted, window.padding))
    outer = tuple(pad - part for pad, part in zip(window.padding, inner, strict=True))
    ones = _padded(np.ones((1, *x.shape[1:3], 1), INT64), inner, 1)
    return _window_sums(ones, window._replace(padding=outer), (1, *shape[1:3], 1))


def _kernel(compute: Callable[[Array, Array, Shape], Array]) -> Kernel:
    """From a function of the two operands and the output's shape."""

    def kernel(x: Array, other: Array, out: Array, threads: int) -> None:
        with np.errstate(all="ignore"):  # infinities and NaN have their results, as in C
            out[...] = np.reshape(compute(x, other, out.shape), out.shape)

    return kernel


class NumbaBackend:
    def requantize(self, output: Store) -> Kernel:
        return _kernel(lambda x, _, shape: _requantize(x, output))

    def look_up(self, table: Lookup) -> Kernel:
        return _kernel(lambda x, _, shape: _look_up(table, x))

    def copy(self, lines: Lines) -> None:
        """There is no arithmetic to state, so NumPy copies."""

    def convolution(self, product: Product, weights: Weights, shape: Shape) -> Kernel:
        def compute(x: Array, _: Array, shape: Shape) -> Array:
            if x.ndim != 4:  # a matrix product
                x = x.reshape(1, -1, 1, x.shape[-1])
                shape = (*x.shape[:3], shape[-1])
            return _convolve(product, x, weights.values, weights.bias, shape)

        return _kernel(compute)

    def variable_product(
        self, product: Product, dtype: DType, zero_point: int, depth: int, columns: int
    ) -> Kernel:
        def compute(x: Array, matrices: Array, shape: Shape) -> Array:
            weights = (matrices.astype(INT32) - zero_point).swapaxes(1, 2)[:, :, None, None]
            weights = np.broadcast_to(weights, (len(x), *weights.shape[1:]))
            no_bias = np.zeros(1, INT64)
            return np.concatenate(
                [
                    _convolve(product, image[None], matrix, no_bias, (1, *shape[1:]))
                    for image, matrix in zip(x, weights, strict=True)
                ]
            )

        return _kernel(compute)

    def add(
        self, terms: Sequence[CheckedTerm], bias: int, accumulator: DType, output: Store | None
    ) -> Kernel:
        def side(x: Array, term: CheckedTerm) -> Array:
            return _scale((x.astype(INT64) - term.zero_point) * term.factor, term.multiplier)

        return _kernel(
            lambda a, b, shape: _requantize(side(a, terms[0]) + side(b, terms[1]) + bias, output)
        )

    def multiply(
        self, operands: Sequence[Operand], bias: int, accumulator: DType, output: Store | None
    ) -> Kernel:
        (_, a_zero), (_, b_zero) = operands

        def compute(a: Array, b: Array, shape: Shape) -> Array:
            return _requantize(
                (a.astype(INT64) - a_zero) * (b.astype(INT64) - b_zero) + bias, output
            )

        return _kernel(compute)

    def float_add(
        self, dtypes: Sequence[DType], constants: Sequence[float], output: Store
    ) -> Kernel:
        a_ratio, b_ratio, offset = constants

        def compute(a: Array, b: Array, shape: Shape) -> Array:
            sums = _flat(np.array(offset, FLOAT32), shape)
            for codes, ratio in ((b, b_ratio), (a, a_ratio)):
                sums = _loops.fused_multiply_add(_flat(codes.astype(INT64), shape), ratio, sums)
            return _requantize(_round_even(sums), output)

        return _kernel(compute)

    def max_pool(self, window: Window, dtype: DType) -> Kernel:
        lowest, _ = limits(dtype)

        def compute(x: Array, _: Array, shape: Shape) -> Array:
            y, padded = np.full(shape, lowest), _padded(x.astype(INT64), window.padding, lowest)
            _loops.window_maxima(padded, window.kernel, window.stride, window.dilation, y)
            return y

        return _kernel(compute)

    def average_pool(
        self,
        window: Window,
        counted: Sequence[int],
        operand: Operand,
        accumulator: DType,
        output: Store | None,
    ) -> Kernel:
        def compute(x: Array, _: Array, shape: Shape) -> Array:
            sums = _window_sums(x.astype(INT64) - operand[1], window, shape)
            return _requantize(sums, output, pick=_counts(x, window, counted, shape) - 1)

        return _kernel(compute)

    def float_average_pool(
        self,
        window: Window,
        counted: Sequence[int],
        operand: Operand,
        constants: Sequence[float],
        output: Store,
    ) -> Kernel:
        x_scale, y_scale, y_zero = map(np.float32, constants)

        def compute(x: Array, _: Array, shape: Shape) -> Array:
            sums = _window_sums((x.astype(FLOAT32) - operand[1]) * x_scale, window, shape)
            means = sums / _counts(x, window, counted, shape).astype(FLOAT32)
            return _requantize(_round_even(means / y_scale + y_zero), output)

        return _kernel(compute)

    def softmax(self, dtype: DType, exponentials: Array, levels: float, output: Store) -> Kernel:
        def compute(x: Array, _: Array, shape: Shape) -> Array:
            rows = x.astype(INT64, order="C").reshape(-1, last_axis(shape))
            return _requantize(_loops.softmax(rows, exponentials, levels), output)

        return _kernel(compute)

    def quantize(self, output: Store, scale: Array, zero_point: Array, ties_away: bool) -> Kernel:
        def compute(x: Array, _: Array, shape: Shape) -> Array:
            steps = _round_even(round_away(x / scale) if ties_away else x / scale)
            codes: Array = np.clip(steps + zero_point, *output.bounds)
            return codes

        return _kernel(compute)

    def dequantize(self, dtype: DType, scale: Array, zero_point: Array, divides: bool) -> Kernel:
        apply = np.divide if divides else np.multiply
        return _kernel(lambda x, _, shape: apply((x - zero_point).astype(FLOAT32), scale))

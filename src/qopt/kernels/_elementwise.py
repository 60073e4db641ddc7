"""Add and multiply. Shapes broadcast as in NumPy, and `out` may be an input."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from qopt.kernels._arrays import (
    ACCUMULATOR_LIMIT,
    Array,
    KernelError,
    Shape,
    accumulator_type,
    broadcast_shape,
    instance,
    integer,
    operand,
    operand_pair,
    reach,
)
from qopt.kernels._backends import Backend
from qopt.kernels._descriptions import CheckedTerm, Kernel
from qopt.kernels._multiplier import Multiplier, Rounding
from qopt.kernels._operator import Binary
from qopt.kernels._quantization import Quantization, per_tensor
from qopt.kernels._requantization import Requantize, store_of, stored_type
from qopt.kernels._tables import Table


class _Elementwise(Binary):
    _in_place = True

    def _kernel(self, backend: Backend) -> Kernel:
        """Takes operands of the output's shape, or of one of its rows."""
        raise NotImplementedError

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        shape, run = broadcast_shape(*shapes), self._kernel(backend)
        if all(_is_whole_or_row(given, shape) for given in shapes):
            return shape, run

        def kernel(a: Array, b: Array, out: Array, threads: int) -> None:
            run(_expanded(a, shape), _expanded(b, shape), out, threads)

        return shape, kernel


def _is_whole_or_row(given: Shape, shape: Shape) -> bool:
    return given == shape or (given[-1:] == shape[-1:] and math.prod(given) == shape[-1])


def _expanded(x: Array, shape: Shape) -> Array:
    if _is_whole_or_row(x.shape, shape):
        return x
    return (
        np.full(shape[-1], x.item(), x.dtype) if x.size == 1 else np.broadcast_to(x, shape).copy()
    )


class Term(NamedTuple):
    """One side of an Add: (x - zero_point) * factor, then scaled by `multiplier` if given."""

    dtype: DTypeLike
    zero_point: int = 0
    factor: int = 1
    multiplier: Multiplier | None = None


def _checked_term(term: Term) -> CheckedTerm:
    instance(term, Term, "each side of an Add")
    multiplier = Multiplier.double(1) if term.multiplier is None else term.multiplier
    instance(multiplier, Multiplier, "a term's multiplier")
    if len(multiplier) > 1 or multiplier.rounding != Rounding.DOUBLE or multiplier.ratio[0] > 1:
        raise KernelError(
            f"a term takes one double multiplier of at most 1, not {multiplier}",
            "put what is above 1 into its factor",
        )
    factor = integer(term.factor, 1 - 2**31, 2**31 - 1, "a term's factor")
    return CheckedTerm(*operand(term.dtype, term.zero_point), factor, multiplier)


def _checked_bias(bias: int) -> int:
    return integer(bias, -ACCUMULATOR_LIMIT, ACCUMULATOR_LIMIT, "the bias")


class Add(_Elementwise):
    """The sum of two terms and a bias, in integers: LiteRT's and TIDL's Add, and their Sub."""

    def __init__(
        self, a: Term, b: Term, bias: int = 0, *, output: Requantize | None = None
    ) -> None:
        self._terms = _checked_term(a), _checked_term(b)
        self._bias, self._output = _checked_bias(bias), store_of(output)
        bound = sum(term.bound for term in self._terms) + abs(self._bias)
        self.accumulator_dtype = accumulator_type(bound)
        result = stored_type(self._output, self.accumulator_dtype, 1)
        super().__init__(self._terms[0].dtype, self._terms[1].dtype, result)

    def _kernel(self, backend: Backend) -> Kernel:
        return backend.add(self._terms, self._bias, self.accumulator_dtype, self._output)


class Multiply(_Elementwise):
    """(a - its zero point) * (b - its zero point) + bias."""

    def __init__(
        self,
        *,
        dtypes: tuple[DTypeLike, DTypeLike],
        zero_points: tuple[int, int] = (0, 0),
        bias: int = 0,
        output: Requantize | None = None,
    ) -> None:
        a, b = self._operands = operand_pair(dtypes, zero_points)
        self._bias, self._output = _checked_bias(bias), store_of(output)
        self.accumulator_dtype = accumulator_type(reach(*a) * reach(*b) + abs(self._bias))
        super().__init__(a[0], b[0], stored_type(self._output, self.accumulator_dtype, 1))

    def _kernel(self, backend: Backend) -> Kernel:
        return backend.multiply(self._operands, self._bias, self.accumulator_dtype, self._output)


def _to_float32(exact: Fraction) -> np.float32:
    """Rounds once. Going through float64 could land on a tie that the exact value is not."""
    near = np.float32(float(exact))
    around = near, np.nextafter(near, -np.inf), np.nextafter(near, np.inf)
    return min(around, key=lambda value: abs(Fraction(float(value)) - exact))


class FloatAdd(_Elementwise):
    """onnxruntime's QLinearAdd: two fused multiply-adds in float32. It is not commutative."""

    def __init__(
        self,
        a: Quantization,
        b: Quantization,
        y: Quantization,
        *,
        bounds: tuple[int, int] | None = None,
        table: Table | None = None,
    ) -> None:
        a_scale, a_zero = per_tensor(a, "the first input's quantization")
        b_scale, b_zero = per_tensor(b, "the second input's quantization")
        y_scale, y_zero = per_tensor(y, "the output's quantization")
        if max(float(a_scale), float(b_scale)) / float(y_scale) > 2.0**100:
            raise KernelError(f"the output's scale {y_scale} is too small: float32 would overflow")
        ra, rb = a_scale / y_scale, b_scale / y_scale
        zeros = Fraction(float(ra)) * a_zero + Fraction(float(rb * b_zero))
        self._constants = float(ra), float(rb), float(y_zero - _to_float32(zeros))
        self._output = Requantize(Multiplier.shift_only(0), y.dtype, bounds=bounds, table=table)
        super().__init__(a.dtype, b.dtype, self._output.output_dtype)

    def _kernel(self, backend: Backend) -> Kernel:
        return backend.float_add(
            self._a_dtypes + self._b_dtypes, self._constants, self._output._store
        )

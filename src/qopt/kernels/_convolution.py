"""Convolutions and matrix products: sum((x - zero_point) * (w - weight_zero_point)) + bias.

The accumulator is int32 if no input could overflow it, and int64 otherwise. With `wraps`, it is
int32 in any case, and wraps as a chip's does.
"""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qopt.kernels._arrays import (
    ACCUMULATOR_LIMIT,
    INT32,
    Array,
    DType,
    KernelError,
    Shape,
    accumulator_type,
    broadcast_shape,
    check_count,
    code_type,
    instance,
    integer,
    integers,
    limits,
    operand,
    operand_pair,
    reach,
)
from qopt.kernels._backends import Backend
from qopt.kernels._descriptions import Kernel, Product, Weights, sum_bounds
from qopt.kernels._operator import Binary, Unary
from qopt.kernels._requantization import Requantize, store_of, stored_type
from qopt.kernels._window import Sizes, Window


def _accumulator(bound: int, least_weight: int, greatest_weight: int, wraps: bool) -> DType:
    """A weight that its zero point has moved beyond int16 is multiplied in halves, in int64."""
    fits = least_weight >= -(2**15) and greatest_weight < 2**15
    if wraps and not fits:
        raise KernelError("with wraps, the weights less their zero point must fit int16")
    return INT32 if wraps else accumulator_type(bound if fits else max(bound, 2**31))


def _checked_weights(weights: Array, axes: tuple[str, ...]) -> None:
    instance(weights, np.ndarray, "the weights")
    code_type(weights.dtype, "the weights' type")
    if weights.ndim != len(axes) or not weights.size:
        raise KernelError(f"the weights must be ({', '.join(axes)}), not {weights.shape}")


class Convolution(Unary):
    """A 2-D convolution of (batch, height, width, channels), padded with the zero point.

    `weights` are (outputs, height, width, channels / groups). Without `output`, the
    result is the accumulators.
    """

    def __init__(
        self,
        weights: Array,
        bias: ArrayLike = 0,
        *,
        dtype: DTypeLike,
        zero_point: int = 0,
        weight_zero_point: ArrayLike = 0,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        groups: int = 1,
        wraps: bool = False,
        output: Requantize | None = None,
    ) -> None:
        _checked_weights(weights, ("outputs", "height", "width", "channels / groups"))
        outputs = len(weights)
        dtype, zero_point = operand(dtype, zero_point)
        low, high = limits(dtype)
        groups = integer(groups, 1, outputs, "groups")
        if outputs % groups:
            raise KernelError(f"{outputs} outputs do not divide into {groups} groups")
        zeros = integers(weight_zero_point, *limits(weights.dtype), "the weights' zero point")
        biases = integers(bias, -ACCUMULATOR_LIMIT, ACCUMULATOR_LIMIT, "the bias")
        check_count(len(zeros), outputs, "the weights' zero point")
        check_count(len(biases), outputs, "the bias")

        signed: DType = np.dtype(np.int16) if weights.itemsize == 1 else INT32
        values = weights.astype(signed, order="C") - zeros.astype(signed).reshape(-1, 1, 1, 1)
        self._weights = Weights(values, np.broadcast_to(biases, outputs))
        least, greatest = sum_bounds(values, low - zero_point, high - zero_point)
        bound = max(-int((least + biases).min()), int((greatest + biases).max()))
        self.accumulator_dtype = _accumulator(bound, int(values.min()), int(values.max()), wraps)
        window = Window.checked(weights.shape[1:3], stride, dilation, padding)
        store = store_of(output)
        self._product = Product(
            dtype, zero_point, self.accumulator_dtype, store, window, groups, bound
        )
        super().__init__((dtype,), stored_type(store, self.accumulator_dtype, outputs))

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        outputs, _, _, inputs = self._weights.values.shape
        channels = inputs * self._product.groups
        if len(shapes[0]) == 4 and shapes[0][3] != channels:
            raise KernelError(
                f"the weights take {channels} channels, but the input has shape {shapes[0]}",
                "the input must be (batch, height, width, channels)",
            )
        shape = self._product.window.output_shape(shapes[0], outputs)
        return shape, backend.convolution(self._product, self._weights, shape)


class MatMul(Convolution):
    """(..., depth) times constant `weights` of (depth, outputs)."""

    def __init__(
        self,
        weights: Array,
        bias: ArrayLike = 0,
        *,
        dtype: DTypeLike,
        zero_point: int = 0,
        weight_zero_point: ArrayLike = 0,
        wraps: bool = False,
        output: Requantize | None = None,
    ) -> None:
        _checked_weights(weights, ("depth", "outputs"))
        super().__init__(
            weights.T[:, None, None, :],
            bias,
            dtype=dtype,
            zero_point=zero_point,
            weight_zero_point=weight_zero_point,
            wraps=wraps,
            output=output,
        )

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        outputs, _, _, depth = self._weights.values.shape
        if shapes[0][-1:] != (depth,):
            raise KernelError(
                f"the input's last axis must be {depth}, but its shape is {shapes[0]}"
            )
        shape = (*shapes[0][:-1], outputs)
        return shape, backend.convolution(self._product, self._weights, shape)


class VariableMatMul(Binary):
    """(..., rows, depth) times (..., depth, columns); leading axes broadcast as in np.matmul."""

    def __init__(
        self,
        depth: int,
        *,
        dtypes: tuple[DTypeLike, DTypeLike],
        zero_points: tuple[int, int] = (0, 0),
        wraps: bool = False,
        output: Requantize | None = None,
    ) -> None:
        self._depth = integer(depth, 1, 2**28, "the depth")
        (a, a_zero), (b, b_zero) = operand_pair(dtypes, zero_points)
        self._b_zero = b_zero
        bound = self._depth * reach(a, a_zero) * reach(b, b_zero)
        least, greatest = (end - b_zero for end in limits(b))
        self.accumulator_dtype = _accumulator(bound, least, greatest, wraps)
        store = store_of(output)
        self._product = Product(a, a_zero, self.accumulator_dtype, store)
        columns = len(store.multiplier) if store else 1
        super().__init__(a, b, stored_type(store, self.accumulator_dtype, columns))

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        a, b = shapes
        if min(len(a), len(b)) < 2 or not a[-1] == b[-2] == self._depth:
            raise KernelError(
                f"cannot multiply shapes {a} and {b}",
                f"pass (..., rows, {self._depth}) and (..., {self._depth}, columns)",
            )
        batch = broadcast_shape(a[:-2], b[:-2])
        stored_type(self._product.output, self.accumulator_dtype, b[-1])
        run = backend.variable_product(self._product, self._b_dtypes[0], self._b_zero, *b[-2:])

        def kernel(x: Array, other: Array, out: Array, threads: int) -> None:
            if x.shape[:-2] != batch:
                x = np.broadcast_to(x, batch + a[-2:]).copy()
            if other.shape[:-2] != batch and other.size != b[-2] * b[-1]:
                other = np.broadcast_to(other, batch + b[-2:])
            images = x.reshape(-1, a[-2], 1, a[-1]), out.reshape(-1, a[-2], 1, b[-1])
            run(images[0], other.reshape(-1, *b[-2:]), images[1], threads)

        return (*batch, a[-2], b[-1]), kernel

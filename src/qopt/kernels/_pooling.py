"""Pools on (batch, height, width, channels). A global pool is one whose kernel is the image."""

from numpy.typing import DTypeLike

from qopt.kernels._arrays import KernelError, Shape, accumulator_type, code_type, operand, reach
from qopt.kernels._backends import Backend
from qopt.kernels._descriptions import Kernel, saturation
from qopt.kernels._operator import Unary
from qopt.kernels._quantization import Quantization, per_tensor
from qopt.kernels._requantization import Requantize, store_of, stored_type
from qopt.kernels._window import Sizes, Window, sizes


def _pool_window(kernel: Sizes, stride: Sizes, dilation: Sizes, padding: Sizes) -> Window:
    window = Window.checked(kernel, stride, dilation, padding)
    if any(pad >= window.extent(side % 2) for side, pad in enumerate(window.padding)):
        raise KernelError(
            f"padding {window.padding} would leave a window outside the image",
            f"pad by less than the window, {window.extent(0)}x{window.extent(1)}",
        )
    return window


class MaxPool(Unary):
    """The largest code in each window, padding left out."""

    def __init__(
        self,
        kernel: Sizes,
        *,
        dtype: DTypeLike,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
    ) -> None:
        self._window = _pool_window(kernel, stride, dilation, padding)
        dtype = code_type(dtype, "dtype")
        super().__init__((dtype,), dtype)

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        shape = self._window.output_shape(shapes[0])
        return shape, backend.max_pool(self._window, self.output_dtype)


class AveragePool(Unary):
    """sum(x - zero_point) over each window, in integers, requantized by `output`.

    The multiplier does the dividing. It has one value, or one for each count of taps
    from 1 to the kernel's area. A window's count is its taps inside the image, and
    those within `counted_padding` of it.
    """

    def __init__(
        self,
        kernel: Sizes,
        *,
        dtype: DTypeLike,
        zero_point: int = 0,
        stride: Sizes = 1,
        padding: Sizes = 0,
        counted_padding: Sizes = 0,
        output: Requantize | None = None,
    ) -> None:
        self._window = _pool_window(kernel, stride, 1, padding)
        self._counted = sizes(counted_padding, 4, 0, "counted_padding")
        self._operand, self._output = operand(dtype, zero_point), store_of(output)
        taps = self._window.taps
        if output is not None and len(output.multiplier) not in (1, taps):
            raise KernelError(
                f"the multiplier has {len(output.multiplier)} values for a window of {taps} taps",
                f"give one, or one for each count from 1 to {taps}",
            )
        self.accumulator_dtype = accumulator_type(taps * reach(*self._operand))
        super().__init__(self._operand[:1], stored_type(self._output, self.accumulator_dtype, taps))

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        return self._window.output_shape(shapes[0]), backend.average_pool(
            self._window, self._counted, self._operand, self.accumulator_dtype, self._output
        )


class FloatAveragePool(Unary):
    """onnxruntime's QLinearAveragePool: dequantize, average in float32, quantize."""

    def __init__(
        self,
        kernel: Sizes,
        x: Quantization,
        y: Quantization,
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        counted_padding: Sizes = 0,
    ) -> None:
        self._window = _pool_window(kernel, stride, 1, padding)
        self._counted = sizes(counted_padding, 4, 0, "counted_padding")
        x_scale, x_zero = per_tensor(x, "the input's quantization")
        y_scale, y_zero = per_tensor(y, "the output's quantization")
        self._operand = x.dtype, x_zero
        self._constants = float(x_scale), float(y_scale), float(y_zero)
        super().__init__((x.dtype,), y.dtype)

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        output = saturation(self.output_dtype)
        return self._window.output_shape(shapes[0]), backend.float_average_pool(
            self._window, self._counted, self._operand, self._constants, output
        )

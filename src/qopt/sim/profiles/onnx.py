"""onnxruntime's integer operators on x86-64; at 16 bits, the same formulas on 64-bit sums.

Every float operation is one in float32, in the order written, and ties round to even.
"""

import math
from collections.abc import Sequence

import numpy as np

from qopt import kernels
from qopt.graph.core import Array
from qopt.kernels import Multiplier
from qopt.kernels._arrays import all_codes
from qopt.qgraph.params import QuantParams
from qopt.sim.network import Layer, Tensor
from qopt.sim.profiles.base import (
    Bilinear,
    Function,
    NoIntegerForm,
    Operation,
    Product,
    Profile,
    Store,
    Weights,
    Window,
    accumulator_bits,
    kernel_params,
    multiplying,
    then,
)
from qopt.sim.program import Kernel


class Onnx(Profile):
    name = "onnx"
    exact_with = "onnxruntime's integer operators on x86-64"
    fuses_functions = True

    def remark(self, layer: Layer, form: str) -> str | None:
        if form != "integer":
            return None
        wide = any(constant.codes.itemsize == 2 for constant in self.network.constants_of(layer))
        if wide or any(params.bits == 16 for params in self.stated(layer)):
            return "onnxruntime runs 16 bits in float; this is its 8-bit formula on larger sums"
        if layer.kind == "ConvTranspose":
            return "onnxruntime runs it in float; this is the formula of its convolution"
        return None

    def held_as(self, stated: QuantParams) -> QuantParams:
        """int8 runs as uint8, which moves the ties where a zero point is added before rounding."""
        return stated.with_sign(False) if stated.bits == 8 else stated

    def product(self, layer: Layer, x: QuantParams, weights: Weights) -> Product:
        """y = even(float32(sum + bias) * (((alpha * sx) * sw) / sy)) + zy"""
        y, bits = self.held_params(layer.output), accumulator_bits(x, weights.codes)
        x_scale = np.float32(weights.gain) * np.float32(x.scale)
        if bits > 32 and (np.abs(weights.real_bias) >= x_scale * weights.scale * 2.0**53).any():
            # As in a dead channel. onnxruntime runs 16 bits in float, and so cuts no bias.
            raise NoIntegerForm("its bias is too large for the steps of its sums")
        bias = weights.bias_in(x_scale * weights.scale, layer, bits)
        output = self.requantize(layer, Multiplier.float32(x_scale, weights.scale, y.scale), y)
        return Product(weights.codes, weights.zero_point, bias, Store(output, y, bits))

    def variable_product(self, layer: Layer, a: QuantParams, b: QuantParams) -> Store:
        y = self.held_params(layer.output)
        output = self.requantize(layer, Multiplier.float32(a.scale, b.scale, y.scale), y)
        return Store(output, y, accumulator_bits(a, b))

    def add(self, layer: Layer, a: QuantParams, b: QuantParams) -> Operation:
        """y = even(fma(a, sa / sy, fma(b, sb / sy, k))), with the zero points in k."""
        y = self.held_params(layer.output)
        if layer.kind == "Sub":
            return self._subtract(layer, a, b, y)
        bounds, swapped = self.bounds(layer.output, y), _first_is_repeated(layer)
        first, second = (b, a) if swapped else (a, b)

        def build(entries: Array | None) -> Kernel:
            table = None if entries is None else kernels.Table(entries, y.dtype)
            add = kernels.FloatAdd(
                kernel_params(first),
                kernel_params(second),
                kernel_params(y),
                bounds=bounds,
                table=table,
            )
            return (lambda p, q, **rest: add(q, p, **rest)) if swapped else add

        return Operation(build, y)

    def _subtract(self, layer: Layer, a: QuantParams, b: QuantParams, y: QuantParams) -> Operation:
        """y = even(float32(ka * (a - za) - kb * (b - zb)) * (t / sy)) + zy; k = round(s / t)"""
        layer.note("onnxruntime subtracts in float, and may round a near tie the other way")
        step = max(a.scale, b.scale) / 2**30
        p = kernels.Term(a.dtype, a.zero_point, round(a.scale / step))
        q = kernels.Term(b.dtype, b.zero_point, -round(b.scale / step))
        output = self.requantize(layer, Multiplier.float32(step, 1, y.scale), y)
        return Operation(lambda entries: kernels.Add(p, q, output=then(output, entries)), y)

    def multiply(self, layer: Layer, a: QuantParams, b: QuantParams) -> Operation:
        """y = even((a - za) * (b - zb) * ((sa * sb) / sy) + zy)"""
        y = self.held_params(layer.output)
        multiplier = Multiplier.float32(a.scale, b.scale, y.scale, offset=True)
        return multiplying(a, b, self.requantize(layer, multiplier, y), y)

    def rescale(self, tensor: Tensor, x: QuantParams) -> tuple[Array, QuantParams]:
        y = self.held_params(tensor)
        return all_codes(x.dtype) if x == y else self.quantize(self.reals(x), y), y

    def function(
        self, layer: Layer, x: QuantParams, function: Function
    ) -> tuple[Array, QuantParams]:
        y = self.held_params(layer.output)
        return self.quantize(function(self.reals(x)), y), y

    def average_pool(
        self, layer: Layer, x: QuantParams, window: Window
    ) -> tuple[Kernel, QuantParams]:
        """y = even((sum((x - zx) * sx) / count) / sy + zy)"""
        y = self.held_params(layer.output)
        if not any(window.padding) and math.prod(layer.output.shape[2:]) == 1:
            whole = self.network.tensors[layer.inputs[0]].shape[2:]
            if math.prod(window.kernel) == math.prod(whole):
                return self.global_pool(layer, x, window.kernel)
        counted = window.counted
        if counted is not None and counted != window.padding and x.bits == y.bits == 8:
            layer.note("unlike ONNX, onnxruntime's integer pool counts what ceil_mode adds")
            counted = window.padding
        pool = kernels.FloatAveragePool(
            window.kernel,
            kernel_params(x),
            kernel_params(y),
            stride=window.stride,
            padding=window.padding,
            counted_padding=counted or 0,
        )
        return pool, y

    def global_pool(
        self, layer: Layer, x: QuantParams, size: Sequence[int]
    ) -> tuple[Kernel, QuantParams]:
        """y = even(float32(sum(x - zx)) * (sx / (sy * count))) + zy"""
        y = self.held_params(layer.output)
        divisor = np.float32(y.scale) * np.float32(math.prod(size))
        output = self.requantize(layer, Multiplier.float32(x.scale, 1, divisor), y)
        return kernels.AveragePool(size, dtype=x.dtype, zero_point=x.zero_point, output=output), y

    def softmax(self, layer: Layer, x: QuantParams, length: int) -> tuple[Kernel, QuantParams]:
        """y = even(e * floor(1 / sy) / sum(e)) + zy, with e from a table of exponentials."""
        y = self.held_params(layer.output)
        return kernels.Softmax(kernel_params(x), kernel_params(y)), y

    def bilinear(self, layer: Layer, old: Sequence[int], new: Sequence[int]) -> Bilinear:
        raise NoIntegerForm("onnxruntime interpolates in float")


def _first_is_repeated(layer: Layer) -> bool:
    """Whether an Add's first input is broadcast along the innermost axis. It then comes second."""
    a, b = (value.shape or () for value in layer.nodes[0].reads)
    rank = max(len(a), len(b))
    pairs = zip(*((1,) * (rank - len(shape)) + shape for shape in (a, b)), strict=True)
    return next((p == 1 for p, q in reversed(list(pairs)) if (p, q) != (1, 1)), True)

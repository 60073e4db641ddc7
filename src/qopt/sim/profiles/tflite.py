"""LiteRT's reference kernels, for the model that a converter would make of the file.

Tensors are signed, a change of scale is a QUANTIZE, and a global pool is an AVERAGE_POOL_2D.
Real ratios are formed in float64. DOUBLE, WIDE and FLOAT are the rules of `kernels.Multiplier`.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from qopt import kernels
from qopt.graph.core import Array
from qopt.graph.traits import PRODUCTS
from qopt.kernels import Multiplier, Requantize, Term
from qopt.kernels._arrays import all_codes
from qopt.kernels._multiplier import round_away
from qopt.qgraph.params import QuantizedArray, QuantParams
from qopt.sim.network import ARITHMETIC, Layer, Tensor
from qopt.sim.profiles import fixed_point
from qopt.sim.profiles.base import (
    Bilinear,
    Function,
    NoIntegerForm,
    Operation,
    Product,
    Profile,
    Store,
    Taps,
    Weights,
    Window,
    accumulator_bits,
    kernel_params,
    multiplying,
    then,
)
from qopt.sim.program import Kernel

_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)


class Tflite(Profile):
    name = "tflite"
    exact_with = "LiteRT's reference kernels"

    def remark(self, layer: Layer, form: str) -> str | None:
        if form != "integer":
            return None
        all_params, lacking = [params.with_sign(True) for params in self.stated(layer)], ""
        weights = self.network.constants_of(layer) if layer.kind in PRODUCTS else []
        if any(params.bits == 16 and params.zero_point for params in all_params):
            lacking = "a zero point at 16 bits"
        elif len({c.bits for c in all_params}) > 1 and layer.kind in (*PRODUCTS, *ARITHMETIC):
            lacking = "a change of width"
        elif not all(map(_is_symmetric_int8, weights)):
            lacking = "weights other than symmetric 8-bit ones"
        return f"not checked against LiteRT with {lacking}" if lacking else None

    def held_as(self, stated: QuantParams) -> QuantParams:
        return stated.with_sign(True)

    def quantizer(self, y: QuantParams) -> Kernel:
        """y = away(x / sy) + zy"""
        return kernels.Quantize(kernel_params(y), ties_away=True)

    def product(self, layer: Layer, x: QuantParams, weights: Weights) -> Product:
        """Convolutions: DOUBLE on 32-bit sums, WIDE on 64-bit ones. FULLY_CONNECTED: FLOAT."""
        y, bits = self.held_params(layer.output), accumulator_bits(x, weights.codes)
        scale = weights.scale * np.float32(weights.gain)
        bias = weights.bias_in(np.float32(x.scale) * scale, layer, bits)
        rule = _integer_rule(bits) if layer.kind.startswith("Conv") else Multiplier.float64
        output = self.requantize(layer, rule(Multiplier.real_ratio(x.scale, scale, y.scale)), y)
        return Product(weights.codes, weights.zero_point, bias, Store(output, y, bits))

    def variable_product(self, layer: Layer, a: QuantParams, b: QuantParams) -> Store:
        """BATCH_MATMUL, which alone multiplies its inputs' scales in float32."""
        y, bits = self.held_params(layer.output), accumulator_bits(a, b)
        ratio = float(np.float32(a.scale) * np.float32(b.scale)) / y.scale
        return Store(self.requantize(layer, _integer_rule(bits)(ratio), y), y, bits)

    def add(self, layer: Layer, a: QuantParams, b: QuantParams) -> Operation:
        """y = DOUBLE(p + q, t / (2^L * sy)) + zy, with p = DOUBLE((a - za) << L, sa / t)"""
        y = self.held_params(layer.output)
        lift, common = 2**20 if a.bits == b.bits == 8 else 2**15, 2 * max(a.scale, b.scale)
        p, q = (
            Term(x.dtype, x.zero_point, lift // 2)  # the same, and no rounding to pay for
            if x.scale == common / 2
            else Term(x.dtype, x.zero_point, lift, Multiplier.double(x.scale / common))
            for x in (a, b)
        )
        output = self.requantize(layer, Multiplier.double(common / (lift * y.scale)), y)
        if layer.kind == "Add":
            return Operation(lambda entries: kernels.Add(p, q, output=then(output, entries)), y)
        # A negative factor would round its ties the other way.
        left, right = kernels.Add(p, q._replace(factor=0)), kernels.Add(p._replace(factor=0), q)

        def build(entries: Array | None) -> Kernel:
            store = then(output, entries)
            return lambda a, b, **rest: store(np.asarray(left(a, b) - right(a, b)), **rest)

        return Operation(build, y)

    def multiply(self, layer: Layer, a: QuantParams, b: QuantParams) -> Operation:
        """y = DOUBLE((a - za) * (b - zb), sa * sb / sy) + zy"""
        y = self.held_params(layer.output)
        multiplier = Multiplier.double(a.scale * b.scale / y.scale)
        return multiplying(a, b, self.requantize(layer, multiplier, y), y)

    def rescale(self, tensor: Tensor, x: QuantParams) -> tuple[Array, QuantParams]:
        """QUANTIZE: y = DOUBLE(x - zx, sx / sy) + zy. RELU divides its scales in float32."""
        y, layer = self.held_params(tensor), tensor.producer
        if layer is not None and layer.ops == ["Relu"]:
            return _scaled(x, y, np.float32(x.scale) / np.float32(y.scale)), y
        return _scaled(x, y, x.scale / y.scale), y

    def function(
        self, layer: Layer, x: QuantParams, function: Function
    ) -> tuple[Array, QuantParams]:
        y = self.held_params(layer.output)
        op = layer.ops[0] if len(layer.ops) == 1 else ""
        symmetric = x.dtype == y.dtype == _INT16 and x.zero_point == y.zero_point == 0
        if op == "LeakyRelu" and layer.operands["alpha"] > 0:
            sx, sy, alpha = x.scale, y.scale, layer.operands["alpha"]
            below = all_codes(x.dtype) < x.zero_point
            return np.where(below, _scaled(x, y, sx * alpha / sy), _scaled(x, y, sx / sy)), y
        if op == "Sigmoid" and symmetric and y.scale == 2**-15:
            return _logistic16(x.scale), y
        if op == "Exp" and symmetric:
            table = kernels.InterpolatedTable.from_function(
                _exp, kernel_params(x), kernel_params(y)
            )
            return table.entries, y
        if op in _TABULATED and x.dtype == y.dtype == _INT8:
            function = _TABULATED[op]
        else:
            layer.note("the nearest codes to the function; LiteRT's own kernel may differ")
        with np.errstate(all="ignore"):
            steps = function(self.reals(x)).astype(np.float32) * (1 / np.float32(y.scale))
        return y.saturate(round_away(steps) + y.zero_point), y

    def average_pool(
        self, layer: Layer, x: QuantParams, window: Window
    ) -> tuple[Kernel, QuantParams]:
        """y = away(sum(x) / count) on the raw codes, and then a QUANTIZE."""
        if any(window.counted or ()):
            raise NoIntegerForm("LiteRT's pool cannot count its padding")
        counts = np.arange(1, window.kernel[0] * window.kernel[1] + 1)
        divide = Requantize(
            Multiplier.divide_by(counts if any(window.padding) else counts[-1]), x.dtype
        )
        entries, y = self.rescale(layer.output, x)
        pool = kernels.AveragePool(
            window.kernel,
            dtype=x.dtype,
            stride=window.stride,
            padding=window.padding,
            output=then(divide, entries),
        )
        return pool, y

    def global_pool(
        self, layer: Layer, x: QuantParams, size: Sequence[int]
    ) -> tuple[Kernel, QuantParams]:
        return self.average_pool(layer, x, Window(size, (1, 1), (0,) * 4, None))

    def softmax(self, layer: Layer, x: QuantParams, length: int) -> tuple[Kernel, QuantParams]:
        """gemmlowp's fixed-point softmax, which gives steps of 1/256, and then a QUANTIZE."""
        if x.dtype != _INT8:
            raise NoIntegerForm("LiteRT's 16-bit softmax is not modelled")
        if x.scale <= 2**-26 or length >= 2**12:
            raise NoIntegerForm("LiteRT's softmax cannot take this scale, or rows this long")
        entries, y = self.rescale(layer.output, QuantParams(_INT8, 1 / 256, -128))
        return fixed_point.Softmax(x.scale, kernels.Table(entries, _INT8)), y

    def bilinear(self, layer: Layer, old: Sequence[int], new: Sequence[int]) -> Bilinear:
        """Positions in 1024ths; y = away(sum / 2^20) on the raw codes."""
        mode = layer.operands["coordinate_transformation_mode"]
        if mode == "pytorch_half_pixel" and min(new) > 1:
            mode = "half_pixel"
        if mode not in ("half_pixel", "asymmetric", "align_corners"):
            raise NoIntegerForm(f"LiteRT has no {mode} resize")
        rows, columns = (_taps(a, b, mode) for a, b in zip(old, new, strict=True))
        return Bilinear(rows, columns, lambda sums: (sums + 2**19 - (sums < 0)) >> 20)


def _is_symmetric_int8(weights: QuantizedArray) -> bool:
    middle = 128 if weights.codes.dtype.kind == "u" else 0
    return weights.codes.itemsize == 1 and bool((weights.zero_point == middle).all())


def _integer_rule(bits: int) -> Callable[[ArrayLike], Multiplier]:
    return Multiplier.double if bits == 32 else Multiplier.wide


def _scaled(x: QuantParams, y: QuantParams, ratio: float | np.floating) -> Array:
    steps = all_codes(x.dtype).astype(np.int32) - x.zero_point
    return Requantize(Multiplier.double(float(ratio)), y.dtype, y.zero_point)(steps)


def _exp(x: Array) -> Array:
    """Correctly rounded, as the C library's is but for a few values; NumPy's float32 one is not."""
    with np.errstate(over="ignore"):
        return np.exp(np.asarray(x, np.float64)).astype(np.float32)


_TABULATED: dict[str, Function] = {
    "Sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "Tanh": lambda x: np.tanh(x.astype(np.float64)),
    "Exp": _exp,
}


def _logistic16(scale: float) -> Array:
    """Interpolates a fixed table of 65536 * sigmoid(j / 24)."""
    at, middle, after = (65536 / (1 + np.exp(-(np.arange(256) + d) / 24)) for d in (0, 0.5, 1))
    table = np.minimum(65535, np.rint(at + (middle - (at + after) / 2) / 2)).astype(np.int64)
    multiplier, shift = scale * 12288, 0
    while multiplier <= 16383.5 and shift <= 30:
        multiplier, shift = multiplier * 2, shift + 1
    u = (all_codes(_INT16).astype(np.int64) * int(multiplier) + (2**shift >> 1)) >> shift
    j, t = np.minimum(np.abs(u) >> 9, 254), np.abs(u) & 511
    v = np.where(
        np.abs(u) >> 9 >= 255, 32767 * 1024, 512 * table[j] + t * (table[j + 1] - table[j])
    )
    return (np.where(u >= 0, v + 512, 2**25 - v + 511) >> 10).astype(_INT16)


def _taps(old: int, new: int, mode: str) -> Taps:
    spans = (old - 1, new - 1) if mode == "align_corners" and new > 1 else (old, new)
    step = (1024 * spans[0] + spans[1] // 2) // spans[1]
    position = np.arange(new) * step + (step // 2 - 512 if mode == "half_pixel" else 0)
    low = np.clip(position // 1024, 0, old - 1)
    return Taps(low, np.clip((position + 1023) // 1024, 0, old - 1), position - 1024 * low, 1024)

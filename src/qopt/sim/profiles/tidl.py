"""TIDL's arithmetic, as docs/profiles.md states it. No device has confirmed it.

TIDL takes only ranges from a QDQ file, and derives scales and integer weights again. Its scale S
is a float32 and the reciprocal of ONNX's: real = (code - z) / S. rs(v, n) is a shift that rounds
ties up and saturates; rounding at compile time takes ties away from zero. Whatever is assumed
beyond the known formulas is noted on the layer.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from qopt import kernels
from qopt.graph.core import QUANTIZE, Array
from qopt.kernels import Multiplier, Requantize, Term
from qopt.kernels._arrays import all_codes
from qopt.kernels._multiplier import round_away
from qopt.qgraph.params import QuantizedArray, QuantParams, code_type
from qopt.sim.network import Layer, Network, Tensor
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
    fitted_bias,
    multiplying,
    then,
)
from qopt.sim.profiles.fixed_point import distances_from_peak
from qopt.sim.profiles.tidl_paths import SOFTMAX_STEPS, Chip, Paths, keeps_params
from qopt.sim.program import Kernel

_INNER_PRODUCTS = ("Gemm", "MatMul")
_SQUASHING = ("Sigmoid", "Tanh", "HardSigmoid", "Elu")
_COMPUTED_DIRECTLY = ("Sigmoid", "Tanh", "HardSigmoid", "Elu", "Gelu", "Erf", "HardSwish")
_NEVER_NEGATIVE = ("Sigmoid", "HardSigmoid", "Softmax")
_KEEPING_SIGN = ("AveragePool", "GlobalAveragePool", "Concat")
_USEFUL_INPUT = {"Sigmoid": 6.0, "Tanh": 4.0, "HardSigmoid": 3.0}
_HEADROOM = 1.25
_NOTICEABLE = 0.05
_TOLERATED_ERROR, _MOST_MOVE = 0.001, 0.02
_MAX_SHIFT = {8: 40, 16: 64}
_BIAS_BITS = {8: 30, 16: 53}


def _f32(value: Any) -> Any:
    return np.asarray(value, np.float32).astype(np.float64)[()]


def _s(params: QuantParams) -> float:
    return float(_f32(1 / params.scale))


def _make_params(bits: int, signed: bool, s: float, zero_point: int = 0) -> QuantParams:
    return QuantParams(code_type(bits, signed), 1 / float(_f32(s)), zero_point)


def _from_range(low: float, high: float, bits: int, signed: bool, asymmetric: bool) -> QuantParams:
    plain = _make_params(bits, signed, 1)
    peak = max(-low, high) or 1.0
    if asymmetric:
        s = _f32((2**bits - 1) / (high - low if low <= 0 <= high and low < high else peak))
    else:
        s = _f32(plain.highest / peak)
    if s < 1 and plain.lowest <= low and high <= plain.highest:
        s = 1.0
    zero = int(plain.saturate(round_away(plain.highest - s * high))) if asymmetric else 0
    return _make_params(bits, signed, s, zero)


def _rounded(values: Array, bits: int) -> Array:
    return _make_params(bits, True, 1).saturate(round_away(values))


class Tidl(Profile):
    name = "tidl"
    exact_with = "the formulas in qopt's docs/profiles.md, which no TI device or tool has confirmed"

    def __init__(self, network: Network, chip: Chip) -> None:
        super().__init__(network)
        self._chip, self._paths = chip, Paths(network, chip)

    def remark(self, layer: Layer, form: str) -> str | None:
        if form == "float" and layer.kind == QUANTIZE:
            return "TIDL would read only its first scale and zero point, as 8 bits"
        return None

    # Ranges and scales

    def _range(self, tensor: Tensor) -> tuple[float, float]:
        stated, layer = tensor.params, tensor.producer
        assert stated is not None
        assert layer is not None
        ends = np.clip([stated.real(stated.lowest), stated.real(stated.highest)], *layer.bounds)
        readers = {" ".join(r.ops) if r in self._paths.on_b else "" for r in tensor.readers}
        if len(readers) == 1 and (useful := _USEFUL_INPUT.get(readers.pop())):
            ends = np.clip(ends, -useful, useful)
        return float(_f32(ends[0])), float(_f32(ends[1]))

    def _type(self, tensor: Tensor) -> tuple[int, bool]:
        assert tensor.params is not None
        inner_product = tensor.producer is not None and tensor.producer.kind in _INNER_PRODUCTS
        return tensor.params.bits, self._range(tensor)[0] < 0 or inner_product

    def held_params(self, tensor: Tensor) -> QuantParams:
        asymmetric = self._paths.has_zero_point(tensor)
        return _from_range(*self._range(tensor), *self._type(tensor), asymmetric)

    def constant(self, constant: QuantizedArray) -> tuple[Array, QuantParams]:
        real = constant.real
        params = _from_range(
            float(real.min()), float(real.max()), 8 * constant.codes.itemsize, True, False
        )
        return params.saturate(round_away(real.astype(np.float64) * _s(params))), params

    def shown(self, tensor: Tensor, held: QuantParams) -> QuantParams:
        return held

    def dequantizer(self, x: QuantParams) -> Kernel:
        return kernels.Dequantize(kernels.Quantization(x.dtype, _s(x), x.zero_point), divides=True)

    def limits(self, tensor: Tensor, y: QuantParams) -> tuple[int, int]:
        """A range that starts at 0 may be all that a quantizer left of a Relu or a Relu6."""
        stated, layer = tensor.params, tensor.producer
        assert stated is not None
        assert layer is not None
        keeps_sign = keeps_params(layer) or layer.kind in _KEEPING_SIGN
        inputs = map(self.network.params_of, layer.inputs)
        explained = layer.folded or layer.ops[-1] in _NEVER_NEGATIVE
        if explained or not _starts_at_0(stated) or (keeps_sign and all(map(_starts_at_0, inputs))):
            return y.lowest, y.highest
        low, high = self.quantize([0, stated.real(stated.highest)], y)
        return int(low), int(high)

    def _on_b(self, layer: Layer) -> bool:
        on_b = layer in self._paths.on_b
        layer.note("path B" if on_b else "path A")
        return on_b

    def _shift(self, layer: Layer, s_acc: float, headroom: float = 1.0) -> tuple[int, QuantParams]:
        """Path A: the least n that brings the range into the type; Sy = Sacc / 2^n."""
        (low, high), (bits, signed) = self._range(layer.output), self._type(layer.output)
        peak = max(-low, high) * (1.0 if _is_clipped(layer) else headroom)
        n = int(Multiplier.shift_to_fit(_f32(peak * s_acc), bits, signed=signed).shift[0])
        return n, _make_params(bits, signed, s_acc / 2**n)

    def _output(self, layer: Layer, multiplier: Multiplier, y: QuantParams) -> Requantize:
        """The zero point is never added here: on path B it is part of the bias."""
        return Requantize(multiplier, y.dtype, bounds=self.bounds(layer.output, y))

    def _shifted(self, layer: Layer, s_acc: float) -> tuple[Requantize, QuantParams]:
        n, y = self._shift(layer, s_acc)
        return self._output(layer, Multiplier.shift_only(n), y), y

    # Products

    def product(self, layer: Layer, x: QuantParams, weights: Weights) -> Product:
        if layer.kind == "ConvTranspose":
            raise NoIntegerForm("TIDL's arithmetic for it is not known")
        path = self._product_b if self._on_b(layer) else self._product_a
        real, bias = weights.real.astype(np.float64), weights.real_bias.astype(np.float64)
        codes, whole_bias, store = path(layer, x, real, bias, self._paths.bits(layer))
        return Product(codes.reshape(weights.codes.shape), 0, whole_bias, store)

    def _product_a(
        self, layer: Layer, x: QuantParams, weights: Array, bias: Array, b: int
    ) -> tuple[Array, Array, Store]:
        """One weight scale; y = rs(sum + bias, n)."""
        sx, bias_peak, is_conv = _s(x), np.abs(bias).max(), layer.kind == "Conv"
        sw = _f32(2 ** (b - 1) / (np.abs(weights).max() or 1))
        if (
            is_conv
            and bias_peak
            and (most := _f32(2 ** (2 * b - 1 - x.signed) / (bias_peak * sx))) < sw
        ):
            layer.note(f"the bias costs the weights {math.log2(sw / most):.1f} of their {b} bits")
            sw = most
        (low, high), (bits, signed) = self._range(layer.output), self._type(layer.output)
        sy = _f32(2 ** (bits - signed) / (max(-low, high) or 1))
        if _is_clipped(layer) and sx * sw >= sy:
            n = math.floor(math.log2(sx * sw / sy))
            sw, y = _f32(sy * 2**n / sx), _make_params(bits, signed, sy)
        else:
            n, y = self._shift(layer, _f32(sx * sw), 1.0 if is_conv else _HEADROOM)
        if is_conv:
            whole_bias = _split_bias(bias, _f32(sx * sw), b, x.signed)
            wanted = bias_peak * sx * sw
            if np.abs(whole_bias).max() < (1 - _NOTICEABLE) * wanted - 1:
                layer.note(f"a truncated factor leaves its bias over {_NOTICEABLE:.0%} too small")
        else:
            whole_bias = fitted_bias(round_away(bias * sx * sw), layer, 4 * b)
            if bias_peak:
                layer.note("assumed: the bias is rounded to the accumulator's steps")
        return _rounded(weights * sw, b), whole_bias, self._store_a(layer, n, y, b)

    def _store_a(self, layer: Layer, n: int, y: QuantParams, b: int) -> Store:
        if y.bits == b or n < 8:
            return Store(self._output(layer, Multiplier.shift_only(n), y), y, 4 * b)
        # From 16 bits to 8: rs(sum, n - 8), and then a shift that truncates.
        wide = code_type(16, y.signed)
        top_bytes = np.clip(all_codes(wide) >> 8, *self.bounds(layer.output, y)).astype(y.dtype)
        return Store(then(Requantize(Multiplier.shift_only(n - 8), wide), top_bytes), y, 4 * b, 8)

    def _product_b(
        self, layer: Layer, x: QuantParams, weights: Array, bias: Array, b: int
    ) -> tuple[Array, Array, Store]:
        """Weight scales per channel; y = rs((sum(w * x) + B) * m, n), with the zero points in B."""
        y = self.held_params(layer.output)
        sx, sy, peaks = _s(x), _s(y), np.abs(weights).max(axis=1)
        first = sw = _f32((2 ** (b - 1) - 1) / np.where(peaks > 0, peaks, peaks.max() or 1))

        def rounded(sw: Array) -> tuple[Array, Array, Array]:
            codes = _rounded(weights * sw[:, None], b)
            zero_term = x.zero_point * codes.sum(axis=1, dtype=np.int64)
            whole_bias = round_away(bias * sx * sw + y.zero_point * sx * sw / sy - zero_term)
            return codes, zero_term, whole_bias

        while True:
            codes, zero_term, whole_bias = rounded(sw)
            too_large = np.abs(whole_bias) >= 2 ** _BIAS_BITS[b]
            if not too_large.any():
                break
            sw = np.where(too_large, sw / 2, sw)
        if halved := np.count_nonzero(sw != first):
            layer.note(f"the bias costs the weights bits in {halved} of {len(sw)} channels")
        at_least = layer.kind in _INNER_PRODUCTS
        multiplier = Multiplier.best_8bit(sy / (sx * sw), _MAX_SHIFT[b], at_least=at_least)
        if self._paths.goes_as_float:
            # The weight scale then moves to where the multiplier is exact.
            exact = _f32(sy / (sx * multiplier.ratio))
            error = np.abs(sw / exact - 1)
            moves = (error > _TOLERATED_ERROR) & (error < _MOST_MOVE)
            if moves.any():
                codes, zero_term, whole_bias = rounded(np.where(moves, exact, sw))
        store = Store(self._output(layer, multiplier, y), y, 4 * b)
        # The kernels take the input's zero point off for themselves.
        return codes, whole_bias.astype(np.int64) + zero_term, store

    def variable_product(self, layer: Layer, a: QuantParams, b: QuantParams) -> Store:
        layer.note("path A")
        shift, y = self._shift(layer, _f32(_s(a) * _s(b)), _HEADROOM)
        return self._store_a(layer, shift, y, self._paths.bits(layer))

    # Elementwise layers

    def add(self, layer: Layer, a: QuantParams, b: QuantParams) -> Operation:
        bits, scales = self._paths.bits(layer), np.array([_s(a), _s(b)])
        signs = np.array([1, -1 if layer.kind == "Sub" else 1])
        if layer.kind == "Sub":
            layer.note("assumed: an Add with a negative factor")
        if self._on_b(layer):
            # y = rs((ka * a + kb * b + B) * m, n)
            y = self.held_params(layer.output)
            ratios = _s(y) / scales
            multiplier = Multiplier.fit_8bit(ratios.max() / 2 ** (bits - 2), _MAX_SHIFT[bits])
            c = multiplier.ratio[0]
            factors = round_away(np.minimum(ratios / c, 2 ** (bits - 1) - 1))
            zeros = (signs * ratios * [a.zero_point, b.zero_point]).sum()
            bias = int(round_away((y.zero_point - zeros) / c))
            output = self._output(layer, multiplier, y)
        else:
            # y = rs(ka * a + kb * b, n)
            s_acc = scales.min() * 2 ** (bits - 2)
            bias, factors, (output, y) = 0, np.trunc(s_acc / scales), self._shifted(layer, s_acc)
        if not factors.all():
            layer.note("one input is lost: its steps are too fine beside the other's")
        p, q = (Term(x.dtype, factor=int(k)) for x, k in zip((a, b), signs * factors, strict=True))
        return Operation(lambda entries: kernels.Add(p, q, bias, output=then(output, entries)), y)

    def multiply(self, layer: Layer, a: QuantParams, b: QuantParams) -> Operation:
        if not self._on_b(layer):
            # y = rs(a * b, n)
            return multiplying(a, b, *self._shifted(layer, _f32(_s(a) * _s(b))))
        # y = rs(((a - za) * (b - zb) + B) * m, n)
        y = self.held_params(layer.output)
        output = self._output(layer, Multiplier.best_8bit(_s(y) / (_s(a) * _s(b))), y)
        return multiplying(a, b, output, y, int(round_away(y.zero_point * _s(a) * _s(b) / _s(y))))

    def rescale(self, tensor: Tensor, x: QuantParams) -> tuple[Array, QuantParams]:
        return all_codes(x.dtype), x

    def concat(
        self, layer: Layer, inputs: Sequence[QuantParams]
    ) -> tuple[list[Array], QuantParams]:
        bits, codes = self._paths.bits(layer), [all_codes(x.dtype).astype(np.int64) for x in inputs]
        if not self._on_b(layer):
            # y = rs(x * k, n)
            layer.note("assumed: its factors are truncated, as an Add's are")
            s_acc = min(map(_s, inputs)) * 2 ** (bits - 1)
            output, y = self._shifted(layer, s_acc)
            return [output(q * int(s_acc / _s(x))) for q, x in zip(codes, inputs, strict=True)], y
        first = inputs[0]
        if len(set(inputs)) == 1 and (
            self._paths.has_zero_point(layer.output) or not first.zero_point
        ):
            return [all_codes(first.dtype)] * len(inputs), first
        # y = rs((x + B) * m, n)
        y, tables = self.held_params(layer.output), []
        for q, x in zip(codes, inputs, strict=True):
            output = self._output(layer, Multiplier.best_8bit(_s(y) / _s(x), _MAX_SHIFT[bits]), y)
            tables.append(output(q + int(y.zero_point * _s(x) / _s(y) - x.zero_point)))
        return tables, y

    def function(
        self, layer: Layer, x: QuantParams, function: Function
    ) -> tuple[Array, QuantParams]:
        """y = round(f((x - zx) / Sx) * Sy + zy)"""
        y, on_b = self.held_params(layer.output), self._on_b(layer)
        if not on_b and len(layer.ops) == 1 and layer.ops[0] in _SQUASHING:
            # Sacc = Sx * 2^(b - 1), so a wide input leaves the output few levels.
            shift, y = self._shift(layer, _s(x) * 2 ** (x.bits - 1))
            low, high = self._range(layer.output)
            if not shift and (levels := round((high - low) * _s(y)) + 1) < 2 ** (y.bits - 2):
                layer.note(f"the wide range of its input leaves the output {levels} levels")
        if x.bits == 16 or (not self._chip.has_tables and set(layer.ops) & set(_COMPUTED_DIRECTLY)):
            layer.note("assumed: the nearest codes; the chip computes or interpolates them")
        elif layer.ops == ["Sigmoid"]:
            layer.note("assumed: the exact function; TIDL's series may differ by a step")
        reals = (all_codes(x.dtype).astype(np.float64) - x.zero_point) / _s(x)
        values = function(reals.astype(np.float32)).astype(np.float64)
        return y.saturate(round_away(values * _s(y) + y.zero_point)), y

    # Pools, softmax and resize

    def average_pool(
        self, layer: Layer, x: QuantParams, window: Window
    ) -> tuple[Kernel, QuantParams]:
        """y = rs(sum * floor(2^Q / count), n). Padding counts at the top and the left only."""
        self._on_b(layer)
        counted = (*window.padding[:2], 0, 0)
        if counted != tuple(window.counted or (0, 0, 0, 0)):
            layer.note("unlike ONNX, TIDL counts the padding at the top and the left only")
        (height, width), stride = window.kernel, tuple(window.stride)
        q = 8 if x.bits == 8 and height == width in (2, 3) and stride == (2, 2) else 12
        n, y = self._shift(layer, _s(x) * 2**q)
        factors = 2**q // np.arange(1, height * width + 1)
        pool = kernels.AveragePool(
            window.kernel,
            dtype=x.dtype,
            stride=stride,
            padding=window.padding,
            counted_padding=counted,
            output=self._output(layer, Multiplier("half_up", factors, n), y),
        )
        return pool, y

    def global_pool(
        self, layer: Layer, x: QuantParams, size: Sequence[int]
    ) -> tuple[Kernel, QuantParams]:
        """y = rs(sum * round(2^12 / count), n)"""
        self._on_b(layer)
        n, y = self._shift(layer, _s(x) * 2**12, _HEADROOM)
        count = math.prod(size)
        factor = int(round_away(2**12 / count))
        if abs(error := factor * count / 2**12 - 1) > 0.02:
            layer.note(f"its 12-bit reciprocal of {count} is off by {error:+.0%}")
        output = self._output(layer, Multiplier("half_up", factor, n), y)
        return kernels.AveragePool(size, dtype=x.dtype, output=output), y

    def softmax(self, layer: Layer, x: QuantParams, length: int) -> tuple[Kernel, QuantParams]:
        """e = round(255 * exp((x - max) / Sx)); y = rs(e * m, n), with (m, n) for Sy / sum(e)."""
        layer.note("assumed: the largest shift whose multiplier fits 8 bits")
        y = self.held_params(layer.output)
        if not self._on_b(layer):
            y = _make_params(y.bits, False, 256 if y.bits == 8 else SOFTMAX_STEPS * length)
        exps = round_away((2**x.bits - 1) * np.exp(-np.arange(2**x.bits) / _s(x)))
        return partial(_softmax, exps.astype(np.int32), y), y

    def bilinear(self, layer: Layer, old: Sequence[int], new: Sequence[int]) -> Bilinear:
        """Weights in quarters at twice the size, and eighths at four times; the shift truncates."""
        factor = new[0] // old[0]
        centred = layer.operands["coordinate_transformation_mode"].endswith("half_pixel")
        if not centred or factor not in (2, 4) or [size * factor for size in old] != list(new):
            raise NoIntegerForm("TIDL's arithmetic is known for half-pixel resizes by 2 and 4")
        unit, taps = 2 * factor, []
        for size in old:
            low, weight = np.divmod(2 * np.arange(size * factor) + 1 - factor, unit)
            taps.append(Taps(np.maximum(low, 0), np.minimum(low + 1, size - 1), weight, unit))
        return Bilinear(taps[0], taps[1], lambda sums: sums // unit**2)


def _starts_at_0(params: QuantParams | None) -> bool:
    return params is not None and params.zero_point == params.lowest


def _is_clipped(layer: Layer) -> bool:
    return layer.bounds[1] < math.inf


def _split_bias(bias: Array, s_acc: float, b: int, signed_input: bool) -> Array:
    """A convolution's bias on path A: b bits of its own, times a whole factor."""
    sb = _f32(2 ** (b - 1) / (np.abs(bias).max() or 1))
    codes, factor = _rounded(bias * sb, b).astype(np.float64), _f32(s_acc / sb)
    most = (2**b - 1) // (2 if signed_input else 1)
    if factor <= 1:
        whole = np.trunc(codes * factor)
    elif factor <= most:
        whole = codes * np.trunc(factor)
    else:
        whole = most * _rounded(np.trunc(codes * factor / most), b).astype(np.float64)
    result: Array = whole.astype(np.int64)
    return result


def _softmax(exps: Array, y: QuantParams, x: Array, *, out: Array, threads: int) -> None:
    terms = exps.take(distances_from_peak(x))
    fraction, exponent = np.frexp(_s(y) / terms.sum(axis=0, dtype=np.int64))
    shifts = np.clip(8 - exponent - (fraction * 256 > 255), 0, 30)
    terms *= np.minimum(np.ldexp(fraction, exponent + shifts) + 0.5, 255).astype(np.int32)
    terms += 1 << shifts >> 1
    terms >>= shifts
    out[...] = np.minimum(terms, y.highest).astype(y.dtype).T.reshape(x.shape)

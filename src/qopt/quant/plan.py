"""All the numbers of a quantized model: each tensor's encoding, and each constant's codes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from qopt.graph.core import Array, Node, Value
from qopt.quant.calibration import Statistics
from qopt.quant.encoding import Encoding, for_range
from qopt.quant.layers import FLOAT, Layer
from qopt.quant.ranges import Ranges
from qopt.quant.sites import Site, Sites, Unit
from qopt.quant.steps import size_of
from qopt.quant.weights import Rounded, choose_scales, corrected_bias, nearest

# The inputs that are data if they are constant. Others are settings, or need float's range.
_DATA_INPUTS = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Concat", "Max", "Min", "Sum", "MatMul"), slice(None)),
    **dict.fromkeys(("Gemm", "PRelu", "LayerNormalization", "InstanceNormalization"), slice(2)),
    "Gather": slice(1),
    "Div": slice(None),
    "Where": slice(1, 3),
}


@dataclass
class Coded:
    """A constant as it is stored. `axis` has a scale for each index, or is None."""

    codes: Array
    scales: Array
    zero_points: Array
    axis: int | None = None

    @property
    def real(self) -> Array:
        shape = [-1 if axis == self.axis else 1 for axis in range(self.codes.ndim)]
        steps = self.codes.astype(np.float32) - self.zero_points.reshape(shape)
        return np.asarray(steps * self.scales.reshape(shape), np.float32)


@dataclass
class Basis:
    """What all plans for one model share."""

    sites: Sites
    statistics: Statistics
    ranges: Ranges
    searches_weights: bool
    corrects_bias: bool
    rounded: dict[tuple[Layer, int, Encoding | None], Rounded] = field(default_factory=dict)


class Plan:
    """Sites that are not in `bits` stay in float."""

    def __init__(self, basis: Basis, bits: dict[Site, int]) -> None:
        sites = self.sites = basis.sites
        self.bits, self._statistics, self._ranges = bits, basis.statistics, basis.ranges
        self._chosen = {site: basis.ranges.encoding(site, width) for site, width in bits.items()}
        self.rounded: dict[Layer, Rounded] = {}
        self.notes: list[str] = []
        for layer in sites.layers:
            if self._ends(layer):
                key = layer, self.weight_bits(layer), self._input(layer)
                if key not in basis.rounded:
                    basis.rounded[key] = self._round(
                        layer, basis.searches_weights, basis.corrects_bias
                    )
                self.rounded[layer] = basis.rounded[key]
                self._limit_multiplier(layer)
        self.encodings = {v: self._chosen[site] for site in bits for v in site.tensors}

    def _encoding(self, value: Value) -> Encoding | None:
        return self._chosen.get(self.sites.of[value]) if value in self.sites.of else None

    def conversions(self, unit: Unit) -> dict[Value, Encoding]:
        """The 8-bit tensors that this unit reads or writes in 16 bits, and their encodings so."""
        ends = {v: own for v in self.sites.converted(unit) if (own := self._encoding(v))}
        narrow = {value: own for value, own in ends.items() if own.bits == 8}
        bits, is_mixed = self.sites.scheme.wide_bits, len(narrow) < len(ends)
        return {value: own.widened(bits) for value, own in narrow.items() if is_mixed}

    def _inside(self, layer: Layer, value: Value) -> Encoding | None:
        return self.conversions(self.sites.unit_of[layer.node]).get(value) or self._encoding(value)

    def _input(self, layer: Layer) -> Encoding | None:
        return self._inside(layer, layer.x)

    def _ends(self, layer: Layer) -> list[Encoding]:
        ends = (layer.x, *self.sites.unit_of[layer.node].results)
        return [encoding for value in ends if (encoding := self._encoding(value))]

    def size(self, value: Value) -> int:
        """In elements; with free dimensions, the most that calibration saw."""
        return (self._statistics[value].largest if value in self._statistics else 0) or size_of(
            value
        )

    def weight_bits(self, layer: Layer) -> int:
        scheme = self.sites.scheme
        wide = scheme.wide_weights and any(end.bits > 8 for end in self._ends(layer))
        return scheme.wide_bits if wide else 8

    def output_costs(self, layer: Layer) -> Array:
        result, shape = layer.node.results[0], layer.weights.shape[:2]
        if self.sites.axes.get(result) != layer.axis:
            return np.ones(shape)
        gains = self._ranges.gain(result)
        return np.asarray((gains + gains.mean() * 1e-3).reshape(shape))

    def _round(self, layer: Layer, searches: bool, corrects: bool) -> Rounded:
        seen, bits = self._statistics.get(layer.x), self.weight_bits(layer)
        shape = len(layer.weights), -1
        if seen is None or self.sites.axes.get(layer.x) != layer.axis:
            searches = corrects = False
        corrects = corrects and layer.bias_place is not None
        costs = None
        if seen and searches:
            costs = (
                self.output_costs(layer),
                (seen.variance if corrects else seen.power).reshape(shape),
            )
        scales = choose_scales(layer, self.sites.scheme, bits, self._input(layer), costs)
        rounded = Rounded(nearest(layer.weights, scales, bits), scales, layer.bias)
        if seen and corrects:
            return replace(rounded, bias=corrected_bias(layer, rounded, seen.mean.reshape(shape)))
        return rounded

    def _limit_multiplier(self, layer: Layer) -> None:
        scheme, x = self.sites.scheme, self._input(layer)
        for value in self.sites.unit_of[layer.node].results:
            if x and scheme.most_multiplier and (y := self._inside(layer, value)):
                multiplier = x.scale * float(self.rounded[layer].scales.max()) / y.scale
                if (excess := multiplier / scheme.most_multiplier) > 1:
                    own = self._chosen[site := self.sites.of[value]]
                    self._chosen[site] = own.coarser(
                        own.scale * excess * 1.001, scheme.power_of_two
                    )
                    self.notes.append(
                        f"{value.name!r} got a range {excess:.3g} times as wide as its "
                        f"data, to keep its multiplier within {scheme.most_multiplier}"
                    )

    def constants(self, nodes: Sequence[Node]) -> Iterator[tuple[tuple[Node, int], Coded | Array]]:
        """What takes the place of these nodes' constants: codes, or floats where none would do."""
        layers = {node: la for la in self.rounded for node in (la.node, la.adder) if node}
        for node in nodes:
            if layer := layers.get(node):
                yield from self._of_layer(layer) if node is layer.node else ()
            elif node not in self.sites.products:
                yield from self._of_node(node)

    def real_constants(self, nodes: Sequence[Node]) -> dict[tuple[Node, int], Array]:
        wanted = [
            *nodes,
            *(la.node for la in self.rounded if la.adder in nodes and la.node not in nodes),
        ]
        return {at: c.real if isinstance(c, Coded) else c for at, c in self.constants(wanted)}

    def _of_layer(self, layer: Layer) -> Iterator[tuple[tuple[Node, int], Coded | Array]]:
        rounded, x = self.rounded[layer], self._input(layer)
        several = rounded.scales.size > 1
        scales = rounded.scales.reshape(-1 if several else ())
        zeros = np.zeros(scales.shape, rounded.codes.dtype)
        yield (
            (layer.node, 1),
            Coded(
                layer.stored(rounded.codes), scales, zeros, layer.output_axis if several else None
            ),
        )
        if layer.bias_place and (layer.bias_value or rounded.bias.any()):
            bias = layer.stored_bias(rounded.bias)
            yield layer.bias_place, self._bias(bias, x, scales, self.weight_bits(layer))

    def _bias(self, bias: Array, x: Encoding | None, scales: Array, bits: int) -> Coded | Array:
        if x is None:
            return bias.astype(np.float32)
        steps = np.float32(x.scale) * scales
        if bits > 8:
            # Chips then have a wider bias than ONNX can store. One left in float would be cut to
            # 32 bits by onnxruntime's optimizer, so it gets a coarser grid.
            sizes = np.abs(bias).reshape(-1, steps.size).max(0).reshape(steps.shape)
            steps = np.asarray(np.ldexp(steps, np.maximum(np.frexp(sizes / steps)[1] - 30, 0)))
        codes = np.rint(bias / steps.astype(np.float64))
        most = 2 ** ((self.sites.scheme.bias_bits if bits == 8 else 32) - 1) - 1
        codes = codes.clip(-most, most).astype(np.int32)
        return Coded(
            codes, steps, np.zeros(steps.shape, np.int32), bias.ndim - 1 if steps.ndim else None
        )

    def _of_node(self, node: Node) -> Iterator[tuple[tuple[Node, int], Coded | Array]]:
        unit, scheme = self.sites.unit_of.get(node), self.sites.scheme
        if unit is None or unit.is_pattern or node.kind not in _DATA_INPUTS:
            return
        if node is not unit.nodes[0] and node.kind != "PRelu":
            return  # part of a fused function
        ends = [(v, e) for v in unit.inputs + unit.results if (e := self._encoding(v))]
        for index, value in list(enumerate(node.inputs))[_DATA_INPUTS[node.kind]] if ends else ():
            if value is None or value.const is None or value.dtype != FLOAT:
                continue
            if not value.const.size or not np.isfinite(value.const).all():
                continue
            site, beside = self.sites.of[ends[0][0]], ends[0][1]
            # Slopes count as weights: Qualcomm's compiler fails on several in 16 bits.
            is_wide = beside.bits > 8 and (scheme.wide_weights or node.kind != "PRelu")
            bits = scheme.wide_bits if is_wide else 8
            low, high = float(value.const.min()), float(value.const.max())
            encoding = for_range(
                low, high, bits, site.symmetric, beside.dtype.kind == "i", scheme.power_of_two
            )
            if node.kind in scheme.shares_scale:
                encoding = beside
            coded = Coded(encoding.quantize(value.const), *encoding.parameters)
            # A divisor or an epsilon must not lose its digits to a larger neighbour.
            if node.kind != "Div" or np.allclose(coded.real, value.const, 1e-2, 0):
                yield (node, index), coded

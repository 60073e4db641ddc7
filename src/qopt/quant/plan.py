"""All the numbers of a quantized model: each tensor's scale, and each constant's codes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from qopt.graph.core import Array, Node, Value
from qopt.graph.traits import FLOAT
from qopt.qgraph.layers import FusedLayer
from qopt.qgraph.params import QuantizedArray, QuantParams
from qopt.qgraph.runner import size_of
from qopt.qgraph.weighted import WeightedLayer
from qopt.quant.alignment import aligned
from qopt.quant.placement import Placement, ScaleGroup
from qopt.quant.ranges import Ranges
from qopt.quant.scales import for_range, settled
from qopt.quant.statistics import Statistics
from qopt.quant.weights import Rounded, choose_scales, corrected_bias, nearest

# The inputs that are data if they are constant. Others are settings, or need float's range.
_DATA_INPUTS = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Concat", "Max", "Min", "Sum", "MatMul"), slice(None)),
    **dict.fromkeys(("Gemm", "PRelu", "LayerNormalization", "InstanceNormalization"), slice(2)),
    "Gather": slice(1),
    "Div": slice(None),
    "Where": slice(1, 3),
}
_LEFT_BY_FIT = 0.25


@dataclass
class Basis:
    """What all plans for one model share."""

    placement: Placement
    statistics: Statistics
    ranges: Ranges
    searches_weights: bool
    corrects_bias: bool
    rounded: dict[tuple[WeightedLayer, int, QuantParams | None], Rounded] = field(
        default_factory=dict
    )
    fitted: dict[WeightedLayer, Rounded] = field(default_factory=dict)


class Plan:
    """Groups that are not in `bits` stay in float."""

    def __init__(self, basis: Basis, bits: dict[ScaleGroup, int]) -> None:
        placement = self.placement = basis.placement
        self.bits, self._statistics = bits, basis.statistics
        self._chosen = {group: basis.ranges.params(group, width) for group, width in bits.items()}
        self._chosen |= aligned(placement, basis.ranges, self._chosen)
        self.rounded: dict[WeightedLayer, Rounded] = {}
        self.plain: dict[WeightedLayer, Rounded] = {}  # before any fitting
        self.notes: list[str] = []
        for layer in placement.weighted:
            if self._ends(layer):
                key = layer, self.weight_bits(layer), self._input(layer)
                if key not in basis.rounded:
                    basis.rounded[key] = self._round(
                        layer, basis.searches_weights, basis.corrects_bias
                    )
                plain = self.plain[layer] = basis.rounded[key]
                # Weights that were fitted between other widths still suit, if their grid does.
                fitted = basis.fitted.get(layer, plain)
                self.rounded[layer] = (
                    fitted if np.array_equal(fitted.scales, plain.scales) else plain
                )
                self._limit_multiplier(layer)
        self.params = {v: self._chosen[group] for group in bits for v in group.tensors}

    @property
    def refitted(self) -> int:
        return sum(self.rounded[layer].codes is not own.codes for layer, own in self.plain.items())

    def left_by_fit(self, layer: WeightedLayer) -> float:
        """The share of the noise of rounding its weights that is expected to stay."""
        return 1 if self.rounded[layer].codes is self.plain[layer].codes else _LEFT_BY_FIT

    def _params(self, value: Value) -> QuantParams | None:
        return (
            self._chosen.get(self.placement.group_of[value])
            if value in self.placement.group_of
            else None
        )

    def conversions(self, fused: FusedLayer) -> dict[Value, QuantParams]:
        """The 8-bit tensors that this layer reads or writes in 16 bits, and their parameters so."""
        ends = {v: own for v in self.placement.converted(fused) if (own := self._params(v))}
        narrow = {value: own for value, own in ends.items() if own.bits == 8}
        bits, is_mixed = self.placement.scheme.wide_bits, len(narrow) < len(ends)
        return {value: own.widened(bits) for value, own in narrow.items() if is_mixed}

    def _inside(self, layer: WeightedLayer, value: Value) -> QuantParams | None:
        return self.conversions(self.placement.layer_of[layer.node]).get(value) or self._params(
            value
        )

    def _input(self, layer: WeightedLayer) -> QuantParams | None:
        return self._inside(layer, layer.x)

    def _ends(self, layer: WeightedLayer) -> list[QuantParams]:
        ends = (layer.x, *self.placement.layer_of[layer.node].results)
        return [params for value in ends if (params := self._params(value))]

    def size(self, value: Value) -> int:
        """In elements; with free dimensions, the most that calibration saw."""
        return (self._statistics[value].largest if value in self._statistics else 0) or size_of(
            value
        )

    def weight_bits(self, layer: WeightedLayer) -> int:
        scheme = self.placement.scheme
        wide = scheme.wide_weights and any(end.bits > 8 for end in self._ends(layer))
        return scheme.wide_bits if wide else 8

    def output_costs(self, layer: WeightedLayer) -> Array:
        result, shape = layer.node.results[0], layer.weights.shape[:2]
        if self.placement.axes.get(result) != layer.axis:
            return np.ones(shape)
        gains = self._statistics[result].gains
        return np.asarray((gains + gains.mean() * 1e-3).reshape(shape))

    def _round(self, layer: WeightedLayer, searches: bool, corrects: bool) -> Rounded:
        seen, bits = self._statistics.get(layer.x), self.weight_bits(layer)
        shape = len(layer.weights), -1
        if seen is None or self.placement.axes.get(layer.x) != layer.axis:
            searches = corrects = False
        corrects = corrects and layer.bias_place is not None
        costs = None
        if seen and searches:
            costs = (
                self.output_costs(layer),
                (seen.variance if corrects else seen.power).reshape(shape),
            )
        scales = choose_scales(layer, self.placement.scheme, bits, self._input(layer), costs)
        rounded = Rounded(nearest(layer.weights, scales, bits), scales, layer.bias)
        if seen and corrects:
            return replace(rounded, bias=corrected_bias(layer, rounded, seen.mean.reshape(shape)))
        return rounded

    def _limit_multiplier(self, layer: WeightedLayer) -> None:
        scheme, x = self.placement.scheme, self._input(layer)
        for value in self.placement.layer_of[layer.node].results:
            if x and scheme.most_multiplier and (y := self._inside(layer, value)):
                multiplier = x.scale * float(self.rounded[layer].scales.max()) / y.scale
                if (excess := multiplier / scheme.most_multiplier) > 1:
                    own = self._chosen[group := self.placement.group_of[value]]
                    scale = settled(np.array(own.scale * excess * 1.001), scheme.power_of_two)
                    self._chosen[group] = replace(own, scale=float(scale))
                    self.notes.append(
                        f"{value.name!r} got a range {excess:.3g} times as wide as its "
                        f"data, to keep its multiplier within {scheme.most_multiplier}"
                    )

    def constants(
        self, nodes: Sequence[Node]
    ) -> Iterator[tuple[tuple[Node, int], QuantizedArray | Array]]:
        """What takes the place of these nodes' constants: codes, or floats where none would do."""
        layers = {node: la for la in self.rounded for node in (la.node, la.adder) if node}
        for node in nodes:
            if layer := layers.get(node):
                yield from self._of_layer(layer) if node is layer.node else ()
            elif node not in self.placement.products:
                yield from self._of_node(node)

    def _of_layer(
        self, layer: WeightedLayer
    ) -> Iterator[tuple[tuple[Node, int], QuantizedArray | Array]]:
        rounded, x = self.rounded[layer], self._input(layer)
        several = rounded.scales.size > 1
        scales, axis = (
            rounded.scales.reshape(-1 if several else ()),
            layer.output_axis if several else None,
        )
        yield (layer.node, 1), QuantizedArray.along(axis, layer.stored(rounded.codes), scales)
        if layer.bias_place and (layer.bias_value or rounded.bias.any()):
            bias = layer.stored_bias(rounded.bias)
            yield layer.bias_place, self._bias(bias, x, scales, self.weight_bits(layer))

    def _bias(
        self, bias: Array, x: QuantParams | None, scales: Array, bits: int
    ) -> QuantizedArray | Array:
        if x is None:
            return bias.astype(np.float32)
        steps = np.float32(x.scale) * scales
        if bits > 8:
            # Chips then have a wider bias than ONNX can store. One left in float would be cut to
            # 32 bits by onnxruntime's optimizer, so it gets a coarser grid.
            sizes = np.abs(bias).reshape(-1, steps.size).max(0).reshape(steps.shape)
            steps = np.asarray(np.ldexp(steps, np.maximum(np.frexp(sizes / steps)[1] - 30, 0)))
        codes = np.rint(bias / steps.astype(np.float64))
        most = 2 ** ((self.placement.scheme.bias_bits if bits == 8 else 32) - 1) - 1
        codes = codes.clip(-most, most).astype(np.int32)
        return QuantizedArray.along(bias.ndim - 1 if steps.ndim else None, codes, steps)

    def _of_node(self, node: Node) -> Iterator[tuple[tuple[Node, int], QuantizedArray | Array]]:
        fused, scheme = self.placement.layer_of.get(node), self.placement.scheme
        if fused is None or fused.is_pattern or node.kind not in _DATA_INPUTS:
            return
        if node is not fused.nodes[0] and node.kind != "PRelu":
            return  # part of a fused function
        ends = [(v, e) for v in fused.inputs + fused.results if (e := self._params(v))]
        for index, value in list(enumerate(node.inputs))[_DATA_INPUTS[node.kind]] if ends else ():
            if value is None or value.const is None or value.dtype != FLOAT:
                continue
            if not value.const.size or not np.isfinite(value.const).all():
                continue
            group, beside = self.placement.group_of[ends[0][0]], ends[0][1]
            # Slopes count as weights: Qualcomm's compiler fails on several in 16 bits.
            is_wide = beside.bits > 8 and (scheme.wide_weights or node.kind != "PRelu")
            bits = scheme.wide_bits if is_wide else 8
            low, high = float(value.const.min()), float(value.const.max())
            params = for_range(
                low, high, bits, group.symmetric, beside.dtype.kind == "i", scheme.power_of_two
            )
            if node.kind in scheme.shares_scale:
                params = beside
            coded = QuantizedArray.along(
                None, params.quantize(value.const), params.arrays[0], params.zero_point
            )
            # A divisor or an epsilon must not lose its digits to a larger neighbour.
            if node.kind != "Div" or np.allclose(coded.real, value.const, 1e-2, 0):
                yield (node, index), coded

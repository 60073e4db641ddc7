"""What the quantizer's choices cost in time on the chip, as shares of the 8-bit model's."""

from collections.abc import Iterable

from qopt.graph.core import Value
from qopt.graph.cost import elements
from qopt.qgraph.layers import FusedLayer
from qopt.qgraph.speed import layer_work
from qopt.quant.placement import Placement
from qopt.targets.speed import LayerWork, layer_seconds


class Costs:
    def __init__(self, placement: Placement) -> None:
        self._placement, speed = placement, placement.target.speed
        weight_bits = 16 if placement.scheme.wide_weights else 8
        works = {fused: layer_work(fused) for fused in placement.layers}
        narrow = {fused: layer_seconds(speed, work) for fused, work in works.items()}
        self._total = speed.seconds_per_frame + sum(narrow.values()) or 1
        self._more = {
            fused: layer_seconds(speed, work, 16, weight_bits) - narrow[fused]
            for fused, work in works.items()
        }

    def of_widening(self, layers: Iterable[FusedLayer]) -> float:
        return sum(self._more[fused] for fused in layers) / self._total

    def of_gate(self, x: Value) -> float:
        """One more layer, or three where the chip had fused the activation into the one before."""
        layers = 1 if x in self._placement.group_of else 3
        work = LayerWork(macs=0, activations=2 * elements(x))
        return layers * layer_seconds(self._placement.target.speed, work) / self._total

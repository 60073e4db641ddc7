"""Where a scheme puts quantizers in a graph, and which of them share a scale."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from networkx.utils import UnionFind

from qopt.graph.core import Graph, Value
from qopt.qgraph.indices import index_tensors
from qopt.qgraph.layers import INPUT, MOVE, FusedLayer, fused_layers
from qopt.qgraph.weighted import weighted_layer
from qopt.quant.channels import channel_axes
from qopt.targets.scheme import lists
from qopt.targets.target import Target


@dataclass(eq=False)
class ScaleGroup:
    """Tensors with one scale and zero point."""

    tensors: list[Value] = field(default_factory=list)
    sources: list[Value] = field(default_factory=list)  # those that are not only moved
    symmetric: bool = False
    signed: bool = False

    @property
    def name(self) -> str:
        return self.sources[0].name


class Placement:
    """`masked` has the range that each tensor with a mask needs."""

    def __init__(
        self, graph: Graph, target: Target, masked: Mapping[Value, tuple[float, float]] = {}
    ) -> None:
        self.graph, self.target, self.scheme, self.masked = graph, target, target.scheme, masked
        self.nodes = graph.ordered()
        found = (weighted_layer(graph, node) for node in self.nodes)
        self.products = {product.node: product for product in found if product}
        self.axes = channel_axes(graph, self.nodes, list(self.products.values()))
        # What a mask's Clip reads has no range that integers could hold.
        clips = (v.producer for v in masked if v.producer and v.producer.kind == "Clip")
        unquantized = (index_tensors(graph) - masked.keys()) | {clip.reads[0] for clip in clips}
        self.layers = fused_layers(graph, target, unquantized)
        self.layer_of = {node: layer for layer in self.layers for node in layer.nodes}
        self.weighted = [p for p in self.products.values() if p.node in self.layer_of]
        self.group_of: dict[Value, ScaleGroup] = {}
        self.groups = self._groups(unquantized)

    def ends(self, layer: FusedLayer) -> list[ScaleGroup]:
        return [self.group_of[v] for v in layer.inputs + layer.results if v in self.group_of]

    def converted(self, layer: FusedLayer) -> list[Value]:
        """The tensors that the chip must have in 16 bits too, once any end of this layer is."""
        converts = lists(self.scheme.converts_around, layer.kind)
        return [v for v in layer.inputs + layer.results if converts and v in self.group_of]

    def _groups(self, unquantized: set[Value]) -> list[ScaleGroup]:
        ports = (value for layer in self.layers for value in layer.inputs + layer.results)
        tensors = dict.fromkeys(value for value in ports if value not in unquantized)
        shared, moved = UnionFind(tensors), set[Value]()
        for layer in self.layers:
            inputs = layer.inputs[:1] if layer.kind == MOVE else layer.inputs
            if layer.kind == MOVE or lists(self.scheme.shares_scale, layer.kind):
                shared.union(*(value for value in inputs + layer.results if value in tensors))
                reads = layer.nodes[0].reads
                joins = layer.kind == "Concat" and set(reads) <= tensors.keys()
                if (layer.kind == MOVE or joins) and reads[0] in tensors:
                    moved.update(layer.results)
        groups: dict[Value, ScaleGroup] = {}
        for value in tensors:
            group = self.group_of[value] = groups.setdefault(shared[value], ScaleGroup())
            group.tensors.append(value)
            group.sources += [] if value in moved else [value]
            if value.producer not in self.layer_of:
                self._constrain(value, INPUT, "out")
        for layer in self.layers:
            for index, value in enumerate(layer.inputs):
                self._constrain(value, layer.kind, str(index))
            for value in layer.results:
                self._constrain(value, layer.kind, "out")
        return list(groups.values())

    def _constrain(self, value: Value, kind: str, port: str) -> None:
        if group := self.group_of.get(value):
            name, has_zero_points = f"{kind}.{port}", lists(self.scheme.zero_points, kind)
            group.symmetric |= name in self.scheme.symmetric or not has_zero_points
            group.signed |= name in self.scheme.signed

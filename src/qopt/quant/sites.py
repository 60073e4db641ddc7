"""Where a scheme puts quantizers in a graph, and which of them share a scale."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from networkx.utils import UnionFind

from qopt.graph.core import Graph, Node, Value
from qopt.quant import roles
from qopt.quant.layers import Layer, layer_of
from qopt.quant.roles import is_activation, variables
from qopt.targets.judge import Judge
from qopt.targets.partition import Partition
from qopt.targets.scheme import lists
from qopt.targets.target import Target

# Kinds of layer that are not one operator's name.
INPUT, MOVE, FUNCTION = "Input", "Move", "Function"


@dataclass(eq=False)
class Unit:
    """Nodes that the chip runs as one layer, with no quantizer between them."""

    kind: str
    nodes: list[Node]
    is_pattern: bool = False  # then its kind is the name of the target's rule

    @property
    def results(self) -> list[Value]:
        return [value for value in self.nodes[-1].results if is_activation(value)]

    @property
    def inputs(self) -> list[Value]:
        inner = {value for node in self.nodes for value in node.results}
        reads = (value for node in self.nodes for value in variables(node))
        return [value for value in dict.fromkeys(reads) if value not in inner]


@dataclass(eq=False)
class Site:
    """Tensors with one scale and zero point."""

    tensors: list[Value] = field(default_factory=list)
    sources: list[Value] = field(default_factory=list)  # those that are not only moved
    symmetric: bool = False
    signed: bool = False

    @property
    def name(self) -> str:
        return self.sources[0].name


class Sites:
    def __init__(
        self, graph: Graph, target: Target, masked: Mapping[Value, tuple[float, float]] = {}
    ) -> None:
        self.graph, self.scheme, self.masked = graph, target.scheme, masked
        self.nodes = graph.ordered()
        self._place = {node: at for at, node in enumerate(self.nodes)}
        judge = Judge(graph, target)
        verdicts = Partition(judge).verdicts
        self.on_chip = {n for n in self.nodes if not n.domain and verdicts[n].status != "rejected"}
        found = (layer_of(graph, node) for node in self.nodes)
        self.products = {layer.node: layer for layer in found if layer}
        self.axes = roles.channel_axes(graph, self.nodes, list(self.products.values()))
        self.functions = roles.functions(self.nodes)
        fed_to_layers = {layer.x for layer in self.products.values()}
        self._alone = roles.counts(graph, self.nodes) - fed_to_layers - masked.keys()
        # What a mask's Clip reads has no range that integers could hold.
        clips = (v.producer for v in masked if v.producer and v.producer.kind == "Clip")
        self._alone |= {clip.reads[0] for clip in clips}
        self.units = self._units(judge)
        self.unit_of = {node: unit for unit in self.units for node in unit.nodes}
        self.of: dict[Value, Site] = {}
        self.all = self._sites()
        self.layers: list[Layer] = [la for la in self.products.values() if la.node in self.unit_of]

    def ends(self, unit: Unit) -> list[Site]:
        return [self.of[value] for value in unit.inputs + unit.results if value in self.of]

    def converted(self, unit: Unit) -> list[Value]:
        """The tensors that the chip must have in 16 bits too, once any end of this unit is."""
        converts = lists(self.scheme.converts_around, unit.kind)
        return [value for value in unit.inputs + unit.results if converts and value in self.of]

    def _kind(self, node: Node) -> str:
        if roles.moves(self.graph, node):
            return MOVE
        if node.kind == "MatMul" and len(variables(node)) == 2:
            return "VariableMatMul"
        return node.kind

    def _units(self, judge: Judge) -> list[Unit]:
        computing = [
            node
            for node in self.nodes
            if node in self.on_chip
            and node.kind not in ("Shape", "Size")
            and any(is_activation(v) and v not in self._alone for v in node.reads + node.results)
        ]
        patterns: dict[Node, Unit] = {}
        for node in reversed(computing):
            found = None if node in patterns else judge.pattern_around(node)
            if found and not all(roles.moves(self.graph, part) for part in found[1]):
                unit = Unit(found[0], sorted(found[1], key=self._place.__getitem__), True)
                patterns.update(dict.fromkeys(unit.nodes, unit))
        units, free = [], set(computing) - patterns.keys()
        for node in computing:
            if node in free:
                adder = self.products[node].adder if node in self.products else None
                unit = Unit(self._kind(node), [node, adder] if adder and adder in free else [node])
            elif node in patterns and node is patterns[node].nodes[-1]:
                unit = patterns[node]
            else:
                continue
            unit.nodes = self._fused(unit, free, patterns)
            free.difference_update(unit.nodes)
            for taken in unit.nodes:
                patterns.pop(taken, None)
            units.append(unit)
        return units

    def _fused(self, unit: Unit, free: set[Node], patterns: dict[Node, Unit]) -> list[Node]:
        chains = [unit.nodes]
        for sequence in map(str.split, self.scheme.fused):
            chain = unit.nodes if sequence[:1] == [unit.kind] else []
            for kind in sequence[1:]:
                after = self._only_readers(chain[-1].results[0], kind) if chain else []
                allowed = all(n in free or (kind == FUNCTION and n in patterns) for n in after)
                chain = chain + after if after and allowed else []
            chains.append(chain)
        return max(chains, key=len)

    def _only_readers(self, value: Value, kind: str) -> list[Node]:
        """The nodes of this kind behind which the tensor can be hidden."""
        if kind != FUNCTION:
            readers = self.graph.readers(value)
            alone = len(readers) == 1 and not value.is_output and readers[0].kind == kind
            return readers if alone and len(variables(readers[0])) == 1 else []
        nodes = self.function_of(value)
        inner = [value, *(node.results[0] for node in nodes[:-1])]
        hidden = all(not v.is_output and set(self.graph.readers(v)) <= set(nodes) for v in inner)
        return nodes if hidden else []

    def function_of(self, value: Value) -> list[Node]:
        """The nodes that compute elementwise functions of this tensor alone, in order."""
        root, found, pending = self.functions.get(value, value), set[Node](), [value]
        while pending:
            for node in self.graph.readers(pending.pop()):
                if node not in found and self.functions.get(node.results[0]) is root:
                    found.add(node)
                    pending += node.results
        known, alone = {value}, []
        for node in sorted(found, key=self._place.__getitem__):
            if known.issuperset(variables(node)):
                known.add(node.results[0])
                alone.append(node)
        return alone

    def _sites(self) -> list[Site]:
        scheme = self.scheme
        ports = (value for unit in self.units for value in unit.inputs + unit.results)
        tensors = dict.fromkeys(value for value in ports if value not in self._alone)
        shared, moved = UnionFind(tensors), set[Value]()
        for unit in self.units:
            inputs = unit.inputs[:1] if unit.kind == MOVE else unit.inputs
            if unit.kind == MOVE or lists(scheme.shares_scale, unit.kind):
                shared.union(*(value for value in inputs + unit.results if value in tensors))
                reads = unit.nodes[0].reads
                only_moved = unit.kind == MOVE or (
                    unit.kind == "Concat" and set(reads) <= tensors.keys()
                )
                if only_moved and reads[0] in tensors:
                    moved.update(unit.results)
        sites: dict[Value, Site] = {}
        for value in tensors:
            site = self.of[value] = sites.setdefault(shared[value], Site())
            site.tensors.append(value)
            site.sources += [] if value in moved else [value]
            if value.producer not in self.unit_of:
                self._constrain(value, INPUT, "out")
        for unit in self.units:
            for index, value in enumerate(unit.inputs):
                self._constrain(value, unit.kind, str(index))
            for value in unit.results:
                self._constrain(value, unit.kind, "out")
        return list(sites.values())

    def _constrain(self, value: Value, kind: str, port: str) -> None:
        if site := self.of.get(value):
            name = f"{kind}.{port}"
            site.symmetric |= name in self.scheme.symmetric or not lists(
                self.scheme.zero_points, kind
            )
            site.signed |= name in self.scheme.signed

"""Group a float graph's nodes into the layers that a chip runs. All other nodes stay on the CPU."""

from collections.abc import Collection
from dataclasses import dataclass

from qopt.graph.core import Graph, Node, Value
from qopt.graph.traits import ELEMENTWISE, is_activation, moves_data, variables
from qopt.qgraph.indices import index_tensors
from qopt.qgraph.weighted import weighted_layer
from qopt.targets.judge import Judge
from qopt.targets.partition import Partition
from qopt.targets.target import Target

# Kinds of layer that are not one operator's name.
INPUT, MOVE, FUNCTION = "Input", "Move", "Function"


@dataclass(eq=False)
class FusedLayer:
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


def fused_layers(
    graph: Graph, target: Target, unquantized: Collection[Value] | None = None
) -> list[FusedLayer]:
    """In the order in which they run. Nodes on `unquantized` tensors alone make no layer."""
    exempt = index_tensors(graph) if unquantized is None else unquantized
    judge, nodes = Judge(graph, target), graph.ordered()
    verdicts = Partition(judge).verdicts
    computing = [
        node
        for node in nodes
        if verdicts[node].status != "rejected"
        and not node.domain
        and node.kind not in ("Shape", "Size")
        and any(is_activation(v) and v not in exempt for v in node.reads + node.results)
    ]
    patterns = _patterns(judge, computing)
    layers, free = [], set(computing) - patterns.keys()
    for node in computing:
        if node in free:
            product = weighted_layer(graph, node)
            adder = [product.adder] if product and product.adder and product.adder in free else []
            layer = FusedLayer(_kind(graph, node), [node, *adder])
        elif node in patterns and node is patterns[node].nodes[-1]:
            layer = patterns[node]
        else:
            continue
        chains = (
            _chain(graph, layer, text.split(), free, patterns) for text in target.scheme.fused
        )
        layer.nodes = max([layer.nodes, *chains], key=len)
        free.difference_update(layer.nodes)
        for taken in layer.nodes:
            patterns.pop(taken, None)
        layers.append(layer)
    return layers


def _kind(graph: Graph, node: Node) -> str:
    if moves_data(graph, node) and is_activation(node.reads[0]):
        return MOVE
    return "VariableMatMul" if node.kind == "MatMul" and len(variables(node)) == 2 else node.kind


def _patterns(judge: Judge, computing: list[Node]) -> dict[Node, FusedLayer]:
    """The layers that the target accepts only as a whole, by each of their nodes."""
    patterns: dict[Node, FusedLayer] = {}
    places = {node: at for at, node in enumerate(judge.graph.ordered())}
    for node in reversed(computing):
        found = None if node in patterns else judge.pattern_around(node)
        if found and not all(moves_data(judge.graph, part) for part in found[1]):
            layer = FusedLayer(found[0], sorted(found[1], key=places.__getitem__), True)
            patterns.update(dict.fromkeys(layer.nodes, layer))
    return patterns


def _chain(
    graph: Graph, layer: FusedLayer, kinds: list[str], free: set[Node], patterns: Collection[Node]
) -> list[Node]:
    """The layer's nodes and those that follow them in this sequence; none if it does not fit."""
    chain = layer.nodes if kinds[:1] == [layer.kind] else []
    for kind in kinds[1:]:
        after = _only_readers(graph, chain[-1].results[0], kind) if chain else []
        allowed = all(node in free or (kind == FUNCTION and node in patterns) for node in after)
        chain = chain + after if after and allowed else []
    return chain


def _only_readers(graph: Graph, value: Value, kind: str) -> list[Node]:
    """The nodes of this kind behind which the tensor can be hidden."""
    if kind != FUNCTION:
        node = graph.sole_reader(value)
        return [node] if node and node.kind == kind and len(variables(node)) == 1 else []
    return fused_function(graph, value)


def fused_function(graph: Graph, value: Value, ends: Collection[Value] = ()) -> list[Node]:
    """The tensor's function nodes, if only the last one's result is read by anything else."""
    nodes = function_nodes(graph, value, ends)
    inner = [value, *(node.results[0] for node in nodes[:-1])]
    hidden = all(not v.is_output and set(graph.readers(v)) <= set(nodes) for v in inner)
    return nodes if hidden else []


def function_nodes(graph: Graph, value: Value, ends: Collection[Value] = ()) -> list[Node]:
    """The nodes that compute elementwise functions of this tensor alone, up to `ends`."""
    known, nodes = [value], list[Node]()
    for tensor in known:
        for node in sorted(graph.readers(tensor), key=lambda reader: reader.order):
            inputs = [v for v in node.reads if v.const is None or v.const.size != 1]
            if node.kind in ELEMENTWISE and node not in nodes and set(known).issuperset(inputs):
                nodes.append(node)
                known += [result for result in node.results if result not in ends]
    return nodes

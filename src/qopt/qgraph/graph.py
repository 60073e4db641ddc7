"""The one picture of a quantized model that quantizing, simulating, analyzing and export share."""

from dataclasses import dataclass, field

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Node, Value
from qopt.graph.extract import copy_of
from qopt.graph.origin import Origin
from qopt.graph.splice import splice
from qopt.qgraph.params import QuantizedArray, QuantParams


@dataclass
class QuantizedGraph:
    """A float graph without Q/DQ nodes, and the integers that its tensors are held in.

    A tensor without an entry stays in float, or lies inside a fused layer. An Identity between two
    quantized tensors converts from one's integers to the other's, as between 8 and 16 bits.
    An integer tensor with an entry holds the codes themselves, as a model's integer output does.
    What has no place here, such as a scale for each channel of an activation, stays as plain nodes.
    """

    graph: Graph
    params: dict[Value, QuantParams] = field(default_factory=dict)
    # A quantized constant's own `const` holds the real values that its codes stand for.
    constants: dict[Value, QuantizedArray] = field(default_factory=dict)
    # The names that a file has for a tensor besides its own, each with the name that replaced it.
    aliases: dict[str, str] = field(default_factory=dict)

    def copy(self) -> "QuantizedGraph":
        """Without the nodes that no output needs. Weights are shared."""
        graph = copy_of(self.graph)
        copies = graph.values()
        params = {copies[v.name]: p for v, p in self.params.items() if v.name in copies}
        constants = {copies[v.name]: c for v, c in self.constants.items() if v.name in copies}
        return QuantizedGraph(graph, params, constants, dict(self.aliases))

    def converts(self, node: Node) -> bool:
        """Whether the node only gives the values that it reads in its result's integers."""
        return node.kind == "Identity" and node.results[0] in self.params

    def takes_codes(self, node: Node) -> bool:
        """Whether it reads plain integers, as a model's input may be, as its result's codes."""
        return node.kind == DEQUANTIZE and node.results[0] in self.params

    def gives_codes(self, node: Node) -> bool:
        return node.kind == QUANTIZE and node.results[0] in self.params

    def bypass(self, node: Node, source: Value) -> None:
        """Have `source` stand for the node's result. If both are quantized, its integers win."""
        result = node.results[0]
        of_result = self.params.pop(result, None)
        params = self.params.pop(source, of_result)
        splice(self.graph, node, {result: source}, [], Origin(("export",), (node.label,)))
        for value, other in ((source, result), (result, source)):
            if not (value.producer or value.is_input):
                self.aliases[value.name] = other.name
            elif params:
                self.params[value] = params

"""The one picture of a quantized model that quantizing, simulating, analyzing and export share."""

from dataclasses import dataclass, field

from qopt.graph.core import Graph, Value
from qopt.qgraph.params import QuantizedArray, QuantParams


@dataclass
class QuantizedGraph:
    """A float graph without Q/DQ nodes, and the integers that its tensors are held in.

    A tensor without an entry stays in float, or lies inside a fused layer. An Identity between two
    quantized tensors converts from one's integers to the other's, as between 8 and 16 bits.
    """

    graph: Graph
    params: dict[Value, QuantParams] = field(default_factory=dict)
    # A quantized constant's own `const` holds the real values that its codes stand for.
    constants: dict[Value, QuantizedArray] = field(default_factory=dict)

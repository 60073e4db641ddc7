"""What a quantizer chose for the tensors of a float graph."""

from dataclasses import dataclass, field

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Graph, Node, Value
from qopt.graph.protos import FLOATS, attribute_values
from qopt.graph.traits import PRODUCTS
from qopt.qgraph.params import QuantizedArray, QuantParams
from qopt.quant.widths import EVERY_TENSOR, INT8, INT16, Precision, parse


@dataclass
class Choices:
    codings: dict[Value, QuantParams] = field(default_factory=dict)  # of the tensors that vary
    constants: dict[Value, QuantizedArray] = field(default_factory=dict)
    everywhere: str = INT8
    named: dict[Value, str] = field(default_factory=dict)  # precisions that have no coding

    @property
    def is_quantized(self) -> bool:
        return bool(self.codings)

    def precision(self, value: Value) -> str:
        if value in self.codings:
            return INT16 if self.codings[value].bits == 16 else INT8
        if value in self.constants:
            return INT16 if self.constants[value].codes.itemsize == 2 else INT8
        return self.named.get(value, self.everywhere)

    def is_wide(self, value: Value) -> bool:
        return value.dtype in FLOATS and self.precision(value) != INT8

    def ask(self, graph: Graph, precision: Precision | None) -> list[str]:
        """Take the caller's `precision`, and return what they should know."""
        asked = parse(precision or {})
        self.everywhere = asked.pop(EVERY_TENSOR, INT8)
        if self.is_quantized and self.everywhere == INT8 and asked:
            raise QoptError(
                "--precision names a tensor, and the model is quantized already",
                "give it to `qopt quantize`, or export the float model",
            )
        tensors = {name: v for name, v in graph.values().items() if is_activation(v)}
        tensors = {n.name: n.results[0] for n in graph if is_activation(n.results[0])} | tensors
        for name, kind in asked.items():
            if name not in tensors:
                raise unknown_name("float tensor", name, filter(None, tensors))
            self.named[tensors[name]] = kind
        if self.everywhere == INT8 or not (self.codings or self.constants):
            return []
        self.codings, self.constants = {}, {}
        return [
            f"--precision {self.everywhere} drops the model's ranges, and leaves its weights "
            "rounded; export the float model to get them whole"
        ]


def is_activation(value: Value) -> bool:
    return value.dtype in FLOATS and value.const is None


def has_weights(node: Node) -> bool:
    return node.kind in PRODUCTS and node.reads[1].const is not None


def output_axis(node: Node) -> int:
    """Of a product's weights."""
    if node.kind == "MatMul":
        return len(node.reads[1].shape or ()) - 1
    return int(node.kind != "Conv" and not attribute_values(node).get("transB"))

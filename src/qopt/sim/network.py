"""Group a QDQ graph's nodes into the layers that a chip would run.

A quantizer and its dequantizers are no layers: they give one `Tensor` its coding, and all their
values stand for that tensor. Whatever follows a shape that depends on the data is left in `tail`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from qopt.graph.core import Graph, Node, Value
from qopt.graph.operands import read
from qopt.graph.protos import FLOATS, is_plain
from qopt.qgraph.params import QuantParams
from qopt.sim.constants import CONTRIB_ACTIVATIONS, DEQUANTIZERS, QUANTIZERS, Constants

# Kinds of layer that are not one operator.
QUANTIZE = "Quantize"  # floats to codes
ADOPT = "Adopt"  # plain integers, read as codes
RESCALE = "Rescale"  # codes to other codes
FUNCTION = "Function"  # elementwise nodes on one tensor

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
# Each result is one element of the first input, so quantizing before or after is the same.
_MOVES = (
    *RESHAPES,
    *("Transpose", "Slice", "Split", "Expand", "Tile", "Gather", "Pad", "Resize", "MaxPool"),
    *("DepthToSpace", "SpaceToDepth"),
)
ARITHMETIC = ("Add", "Sub", "Mul")
_ELEMENTWISE = frozenset(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf "  # noqa: SIM905
    "Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu "
    "Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round "
    "Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh "
    "ThresholdedRelu Where Xor".split()
) | set(CONTRIB_ACTIVATIONS)


@dataclass(eq=False)
class Tensor:
    name: str
    value: Value  # the first that stands for it
    coding: QuantParams | None  # as the file has it
    producer: "Layer | None" = None
    readers: "list[Layer]" = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return fixed_shape(self.value)


@dataclass(eq=False)
class Layer:
    kind: str
    nodes: list[Node]  # without the folded activations
    inputs: list[Value]  # those that are not constant
    outputs: list[Tensor] = field(default_factory=list)
    operands: dict[str, Any] = field(default_factory=dict)  # of the first node, by name
    bounds: tuple[float, float] = (-math.inf, math.inf)  # of the folded activations
    folded: list[Node] = field(default_factory=list)
    moves: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def ops(self) -> list[str]:
        return [node.op for node in self.nodes]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def fixed_shape(value: Value) -> tuple[int, ...]:
    assert value.shape is not None
    return tuple(map(int, value.shape))


def _is_settled(value: Value) -> bool:
    return value.is_fixed and is_plain(value.dtype) and 0 not in fixed_shape(value)


class Network:
    """With `folds_across_pairs`, a Relu or Clip folds into its producer past a quantizer."""

    def __init__(self, graph: Graph, folds_across_pairs: bool) -> None:
        self.graph = graph
        self.constants = Constants(graph)
        self.inputs = [value for value in graph.inputs if value.name not in graph.defaults]
        self.tensors = {value: Tensor(value.name, value, None) for value in self.inputs}
        self.layers: list[Layer] = []
        self.tail: list[Node] = []
        self._folds_across_pairs = folds_across_pairs
        self._variable = set(self.constants.variable_nodes)
        self._functions: dict[Value, tuple[Tensor, list[Node]]] = {}
        self._wanted: dict[Value, QuantParams | None] = {}
        self._taken: set[Node] = set()

        unsettled: set[Value] = {value for value in self.inputs if not _is_settled(value)}
        for node in self.constants.variable_nodes:
            if unsettled.intersection(node.reads) or not all(map(_is_settled, node.results)):
                unsettled.update(node.results)
                self.tail.append(node)
        self._in_tail = set(self.tail)
        for node in reversed(self.constants.variable_nodes):
            self._wanted.update((value, self._wanted_coding(value)) for value in node.results)
        for node in self.constants.variable_nodes:
            if node not in self._taken and node not in self._in_tail:
                self._add(node)

        after = [value for node in self.tail for value in node.reads] + list(graph.outputs)
        self.results = [value for value in dict.fromkeys(after) if value in self.tensors]
        for value in reversed(graph.outputs):
            if value in self.tensors and value.dtype in FLOATS and self.tensors[value].coding:
                self.tensors[value].name = value.name
        self.live = self.needed(self.tensors[value] for value in self.results)
        for layer in self.live:
            for value in layer.inputs:
                self.tensors[value].readers.append(layer)
        self.by_name = {value.name: tensor for value, tensor in self.tensors.items()}
        self.by_name.update((t.name, t) for t in self.tensors.values() if t.coding)

    def needed(self, tensors: Iterable[Tensor]) -> list[Layer]:
        """The layers that compute these tensors, in order."""
        wanted, layers = set(tensors), []
        for layer in reversed(self.layers):
            if wanted.intersection(layer.outputs):
                wanted.update(self.tensors[value] for value in layer.inputs)
                layers.append(layer)
        return layers[::-1]

    def coding(self, value: Value) -> QuantParams | None:
        """The coding of the integers that a float value was dequantized from."""
        if value in self.constants.quantized:
            return self.constants.quantized[value].coding
        return (
            self.tensors[value].coding if value in self.tensors and value.dtype in FLOATS else None
        )

    def is_elementwise(self, node: Node) -> bool:
        """Whether each result depends only on the same element of inputs of its own shape."""
        return node.kind in _ELEMENTWISE and all(
            math.prod(fixed_shape(value)) == 1
            if value in self.constants
            else value.shape == node.results[0].shape
            for value in node.reads
        )

    def _readers(self, value: Value) -> list[Node]:
        """Not those that only read its shape."""
        return [node for node in self.graph.readers(value) if node in self._variable]

    def _sole_reader(self, value: Value) -> Node | None:
        readers = self._readers(value)
        alone = len(readers) == 1 and not value.is_output
        return readers[0] if alone and readers[0] not in self._in_tail else None

    def _operands(self, node: Node) -> dict[str, Any]:
        operands = read(node, self.graph.opset)
        return operands.values if operands else {}

    def _moves(self, node: Node) -> bool:
        if node.kind not in _MOVES or node in self._in_tail:
            return False
        if node.kind in (*RESHAPES, "Gather", "Expand"):
            return True
        operands = self._operands(node)
        if node.kind == "Resize":
            cropped = operands["coordinate_transformation_mode"] == "tf_crop_and_resize"
            if operands["mode"] != "nearest" or cropped:
                return False
        alone = node.kind != "MaxPool" or len(node.results) == 1
        return alone and all(value in self.constants for value in node.reads[1:])

    def _wanted_coding(self, value: Value) -> QuantParams | None:
        """The coding that every reader gives the value, at once or after moving it."""
        codings: set[QuantParams | None] = set()
        for node in self._readers(value):
            if node.kind in QUANTIZERS and node.reads[0] is value and node not in self._in_tail:
                codings.add(self.constants.coding_of(node))
            elif self._moves(node) or (node.kind == "Concat" and node not in self._in_tail):
                codings.update(self._wanted[result] for result in node.results)
            else:
                return None
        agreed = len(codings) == 1 and not value.is_output and value.dtype in FLOATS
        return codings.pop() if agreed else None

    def _clamp(self, node: Node | None) -> tuple[float, float] | None:
        if node is None or node.kind not in ("Relu", "Clip"):
            return None
        operands = {"min": 0.0, "max": None} if node.kind == "Relu" else self._operands(node)
        low, high = operands["min"], operands["max"]
        if not all(bound is None or isinstance(bound, int | float) for bound in (low, high)):
            return None
        return -math.inf if low is None else low, math.inf if high is None else high

    def _activations(self, value: Value) -> list[Node]:
        """The Relus and Clips between the value and a quantizer, with any pairs among them."""
        chain: list[Node] = []
        end = 0
        while node := self._sole_reader(value):
            is_pair = node.kind in QUANTIZERS + DEQUANTIZERS and self.constants.coding_of(node)
            if not (self._clamp(node) or (is_pair and self._folds_across_pairs)):
                break
            chain.append(node)
            value = node.results[0]
            if not is_pair and self._wanted[value]:
                end = len(chain)
        return chain[:end]

    def _bias_after(self, node: Node) -> list[Node]:
        """An Add that completes a product with quantized weights."""
        product, add = node.results[0], self._sole_reader(node.results[0])
        if node.kind != "MatMul" or node.reads[1] not in self.constants.quantized or add is None:
            return []
        biases = [fixed_shape(value) for value in add.reads if value in self.constants]
        if add.kind != "Add" or not biases or add.results[0].shape != product.shape:
            return []
        return [add] if math.prod(biases[0][:-1]) == 1 else []

    def _function(self, node: Node) -> tuple[Tensor, list[Node]] | None:
        """The one coded tensor that the node's result is a function of, and the nodes between."""
        if not self.is_elementwise(node):
            return None
        roots, nodes = set(), []
        for value in (value for value in node.reads if value not in self.constants):
            if self.coding(value):
                roots.add(self.tensors[value])
            elif value in self._functions:
                roots.add(self._functions[value][0])
                nodes += self._functions[value][1]
            else:
                return None
        return (roots.pop(), [*dict.fromkeys(nodes), node]) if len(roots) == 1 else None

    def _new_layer(self, kind: str, nodes: list[Node]) -> Layer:
        inside = {value for node in nodes for value in node.results}
        reads = dict.fromkeys(value for node in nodes for value in node.reads)
        inputs = [value for value in reads if value not in inside and value not in self.constants]
        self.layers.append(Layer(kind, nodes, inputs, operands=self._operands(nodes[0])))
        return self.layers[-1]

    def _define(self, layer: Layer, value: Value, coding: QuantParams | None) -> None:
        self.tensors[value] = Tensor(value.name, value, coding, layer)
        layer.outputs.append(self.tensors[value])

    def _add_quantizer(self, node: Node, coding: QuantParams) -> None:
        value, result = node.reads[0], node.results[0]
        source = self.tensors[value]
        if source.coding == coding:
            self.tensors[result] = source
            return
        kind = ADOPT if node.kind in DEQUANTIZERS else RESCALE if self.coding(value) else QUANTIZE
        self._define(self._new_layer(kind, [node]), result, coding)
        # Users know a tensor by its name in the float model.
        if kind == QUANTIZE and not value.is_output and not self._has_other_quantizer(value, node):
            self.tensors[result].name = value.name

    def _has_other_quantizer(self, value: Value, node: Node) -> bool:
        others = (reader for reader in self._readers(value) if reader is not node)
        return any(n.kind in QUANTIZERS and n.results[0] in self.tensors for n in others)

    def _add(self, node: Node) -> None:
        is_pair = node.kind in QUANTIZERS + DEQUANTIZERS
        if is_pair and (coding := self.constants.coding_of(node)):
            self._add_quantizer(node, coding)
            return
        nodes = [node, *self._bias_after(node)]
        results = nodes[-1].results
        folded = self._activations(results[0]) if len(results) == 1 else []
        results = folded[-1].results if folded else results
        self._taken.update(nodes, folded)

        kind, moves, wanted = node.kind, self._moves(node), self._wanted[results[0]]
        coded = [self.coding(value) for value in node.reads]
        function = self._function(node)
        if function and not wanted:
            self._functions[results[0]] = function
        elif function and coded[0] and self._clamp(node):
            kind, folded = RESCALE, [node, *folded]
        elif function and not (all(coded) and (moves or kind in ARITHMETIC)):
            kind, nodes, moves = FUNCTION, function[1], False
        layer = self._new_layer(kind, nodes)
        layer.moves, layer.folded = moves, [n for n in folded if self._clamp(n)]
        for low, high in filter(None, map(self._clamp, folded)):
            layer.bounds = tuple(min(max(end, low), high) for end in layer.bounds)  # type: ignore[assignment]

        adds_a_value = node.kind == "Pad" and layer.operands["constant_value"]
        keeps = (moves and not adds_a_value) or (node.kind == "Concat" and len(set(coded)) == 1)
        kept = coded[0] if keeps else None
        for value in results:
            self._define(layer, value, self._wanted[value] or kept)

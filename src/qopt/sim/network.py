"""Group a quantized graph's nodes into what the kernels run, between tensors held in integers.

Whatever follows a shape that depends on the data is left in `tail`.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from qopt.graph.core import Array, Node, Value
from qopt.graph.operands import read
from qopt.graph.protos import FLOATS, is_plain
from qopt.graph.traits import MOVES, POINTWISE, PRODUCTS, RESHAPES, clamp_bounds
from qopt.qgraph.folding import fold_constants
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.layers import FUNCTION as FUNCTION
from qopt.qgraph.layers import fused_function, fused_layers
from qopt.qgraph.params import QuantizedArray, QuantParams
from qopt.qgraph.runner import FloatNodes
from qopt.qgraph.weighted import bias_after
from qopt.targets.target import Target

# Kinds of layer that are not one operator.
QUANTIZE = "Quantize"  # floats to codes
ADOPT = "Adopt"  # plain integers, read as codes
RESCALE = "Rescale"  # codes to other codes

ARITHMETIC = ("Add", "Sub", "Mul")
# These move data too, and run as pools or in float.
_MOVES = MOVES - {"GatherElements", "GlobalMaxPool", "ReduceMax", "ReduceMin"}


@dataclass(eq=False)
class Tensor:
    name: str
    value: Value  # the first that stands for it
    params: QuantParams | None  # as the graph states them
    producer: "Layer | None" = None
    readers: "list[Layer]" = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return fixed_shape(self.value)


@dataclass(eq=False)
class Layer:
    """What is lowered at once. A fused layer may take several; see `Network.fused`."""

    kind: str
    nodes: list[Node]  # without the folded activations
    inputs: list[Value]  # those that are not constant
    outputs: list[Tensor] = field(default_factory=list)
    operands: dict[str, Any] = field(default_factory=dict)  # of the first node, by name
    bounds: tuple[float, float] = (-math.inf, math.inf)  # of the folded activations
    folded: list[Node] = field(default_factory=list)
    moves: bool = False
    notes: list[str] = field(default_factory=list)
    parts: "tuple[Layer, Layer] | None" = None  # a sum, and the function that is fused with it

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


def constant(value: Value) -> Array:
    assert value.const is not None
    return value.const


def _is_settled(value: Value) -> bool:
    return value.is_fixed and is_plain(value.dtype) and 0 not in fixed_shape(value)


def is_elementwise(node: Node) -> bool:
    """Whether each result depends only on the same element of inputs of its own shape."""
    return node.kind in POINTWISE and all(
        value.shape == node.results[0].shape if value.const is None else value.const.size == 1
        for value in node.reads
    )


def variable_inputs(nodes: list[Node]) -> list[Value]:
    inside = {value for node in nodes for value in node.results}
    reads = dict.fromkeys(value for node in nodes for value in node.reads)
    return [value for value in reads if value not in inside and value.const is None]


class Network:
    """Takes the graph for its own.

    The quantizers mark where layers end. But a `target` that takes only ranges from a file fuses
    a Relu or Clip past a quantizer, wherever `fused_layers` has them in one layer. With
    `fuses_functions`, a product or an Add takes in the elementwise function that follows it.
    """

    def __init__(
        self, quantized: QuantizedGraph, target: Target | None, fuses_functions: bool
    ) -> None:
        fold_constants(quantized)
        self.quantized, self.graph = quantized, quantized.graph
        self.constants = quantized.constants
        self.inputs: list[Value] = []
        self.tensors: dict[Value, Tensor] = {}
        self.layers: list[Layer] = []
        self.tail: dict[Node, None] = {}
        self.sessions: dict[Hashable, FloatNodes] = {}  # of `Lowering.function`
        self._target, self._fuses_functions = target, fuses_functions
        self._functions: dict[Value, tuple[Tensor, list[Node]]] = {}
        self._wanted: dict[Value, QuantParams | None] = {}
        self._taken: set[Node] = set()

        for value in (value for value in self.graph.inputs if value.const is None):
            given = replace(value) if value in quantized.params else value
            self.inputs.append(given)
            self.tensors[given] = Tensor(value.name, given, None)
            if given is not value:
                self._add_conversion(Node("Identity", (given,), (value,)))
        nodes = self.graph.ordered()
        unsettled = {value for value in self.graph.inputs if not _is_settled(value)}
        for node in nodes:
            if unsettled.intersection(node.reads) or not all(map(_is_settled, node.results)):
                unsettled.update(node.results)
                self.tail[node] = None
        for node in reversed(nodes):
            self._wanted.update((value, self._wanted_params(value)) for value in node.results)
        for node in nodes:
            if node not in self._taken and node not in self.tail:
                self._add(node)

        after = [value for node in self.tail for value in node.reads] + list(self.graph.outputs)
        self.results = [value for value in dict.fromkeys(after) if value in self.tensors]
        self._ends = {self.tensors[value] for value in self.results}
        self.live = self.needed(self._ends)
        for layer in self.live:
            for value in layer.inputs:
                self.tensors[value].readers.append(layer)
        inner = {layer.parts[0].output for layer in self.layers if layer.parts}
        self.by_name = {v.name: tensor for v, tensor in self.tensors.items() if tensor not in inner}
        for alias, name in reversed(quantized.aliases.items()):
            if name in self.by_name:
                self.by_name.setdefault(alias, self.by_name[name])

        # What runs in float after the last quantizer, such as a detector's decoding.
        self.host: set[Layer] = set()
        for layer in reversed(self.live):
            readers = (reader for tensor in layer.outputs for reader in tensor.readers)
            is_last = self.host.issuperset(readers) and not any(t.params for t in layer.outputs)
            if is_last and self.runs_in_float(layer):
                self.host.add(layer)
        # The chip's layers, each by its last part: all that lies between quantized tensors.
        self.fused = self.grouped(lambda layer: layer not in self.host)

    def grouped(self, belongs: Callable[[Layer], bool]) -> dict[Layer, list[Layer]]:
        """Of these layers, those that feed only one, through floats, join it. Keys end groups."""
        last: dict[Layer, Layer] = {}
        for layer in filter(belongs, reversed(self.live)):
            ends = {last.get(reader) for tensor in layer.outputs for reader in tensor.readers}
            hidden = not any(tensor.params or tensor in self._ends for tensor in layer.outputs)
            last[layer] = (ends.pop() if hidden and len(ends) == 1 else None) or layer
        groups: dict[Layer, list[Layer]] = {}
        for layer in reversed(last):
            groups.setdefault(last[layer], []).append(layer)
        return groups

    def runs_in_float(self, layer: Layer) -> bool:
        """Whether no arithmetic could have an integer form of it."""
        if layer.kind in (QUANTIZE, ADOPT):
            return False
        if any(value.dtype in FLOATS and not self.params_of(value) for value in layer.inputs):
            return True
        return layer.kind not in PRODUCTS and not any(t.params for t in layer.outputs)

    def nodes_of(self, layer: Layer) -> list[tuple[str, str]]:
        """The operator and name of each node of the fused layer that this ends, as in the file."""
        parts = self.fused.get(layer, [layer])
        nodes = dict.fromkeys(node for part in parts for node in part.nodes + part.folded)
        converts = layer.kind in (QUANTIZE, RESCALE)
        return [
            ("QuantizeLinear" if converts and node.kind == "Identity" else node.op, node.label)
            for node in nodes
        ]

    def is_listed(self, layer: Layer) -> bool:
        """Whether its results are a whole layer's, and not inside one."""
        return layer in self.fused or layer in self.host

    def needed(self, tensors: Iterable[Tensor]) -> list[Layer]:
        """The layers that compute these tensors, in order."""
        wanted, layers = set(tensors), []
        for layer in reversed(self.layers):
            if wanted.intersection(layer.outputs):
                wanted.update(self.tensors[value] for value in layer.inputs)
                layers.append(layer)
        return layers[::-1]

    def params_of(self, value: Value) -> QuantParams | None:
        """The integers that a float value is held in."""
        if value in self.constants:
            return self.constants[value].params
        tensor = self.tensors.get(value)
        return tensor.params if tensor and value.dtype in FLOATS else None

    def constants_of(self, layer: Layer) -> list[QuantizedArray]:
        """Its quantized weights or constant operands, without a bias."""
        return [self.constants[v] for v in layer.nodes[0].reads[:2] if v in self.constants]

    def _operands(self, node: Node) -> dict[str, Any]:
        operands = read(node, self.graph.opset)
        return operands.values if operands else {}

    def _moves(self, node: Node) -> bool:
        if node.kind not in _MOVES or node in self.tail:
            return False
        if node.kind in (*RESHAPES, "Gather", "Expand"):
            return True
        operands = self._operands(node)
        if node.kind == "Resize":
            cropped = operands["coordinate_transformation_mode"] == "tf_crop_and_resize"
            if operands["mode"] != "nearest" or cropped:
                return False
        alone = node.kind != "MaxPool" or len(node.results) == 1
        return alone and all(value.const is not None for value in node.reads[1:])

    def _wanted_params(self, value: Value) -> QuantParams | None:
        """Its own, or those that it gets wherever it is moved to."""
        if value in self.quantized.params:
            return self.quantized.params[value]
        found: set[QuantParams | None] = set()
        for node in self.graph.readers(value):
            if not (self._moves(node) or (node.kind == "Concat" and node not in self.tail)):
                return None
            found.update(self._wanted[result] for result in node.results)
        agreed = len(found) == 1 and not value.is_output and value.dtype in FLOATS
        return found.pop() if agreed else None

    @cached_property
    def _fused_with_producer(self) -> set[Node]:
        layers = fused_layers(self.graph, self._target) if self._target else []
        return {node for layer in layers for node in layer.nodes[1:]}

    def _activations(self, value: Value) -> list[Node]:
        """The Relus and Clips on the way to a quantized tensor."""
        chain: list[Node] = []
        end = 0
        while (node := self.graph.sole_reader(value)) and clamp_bounds(self.graph, node):
            is_apart = value in self.quantized.params and node not in self._fused_with_producer
            if is_apart or node in self.tail:
                break
            chain.append(node)
            value = node.results[0]
            if self._wanted[value]:
                end = len(chain)
        return chain[:end]

    def _bias_after(self, node: Node) -> list[Node]:
        """An Add that completes a product with quantized weights."""
        add = bias_after(self.graph, node)
        if add is None or add in self.tail or node.results[0] in self.quantized.params:
            return []
        return [add] if node.reads[1] in self.constants else []

    def _function(self, node: Node) -> tuple[Tensor, list[Node]] | None:
        """The one coded tensor that the node's result is a function of, and the nodes between."""
        if not is_elementwise(node):
            return None
        roots, nodes = set(), []
        for value in variable_inputs([node]):
            if self.params_of(value):
                roots.add(self.tensors[value])
            elif value in self._functions:
                roots.add(self._functions[value][0])
                nodes += self._functions[value][1]
            else:
                return None
        return (roots.pop(), [*dict.fromkeys(nodes), node]) if len(roots) == 1 else None

    def _new_layer(self, kind: str, nodes: list[Node]) -> Layer:
        layer = Layer(kind, nodes, variable_inputs(nodes), operands=self._operands(nodes[0]))
        self.layers.append(layer)
        return layer

    def _define(self, layer: Layer, value: Value, params: QuantParams | None) -> None:
        self.tensors[value] = Tensor(value.name, value, params, layer)
        layer.outputs.append(self.tensors[value])

    def _add_conversion(self, node: Node) -> None:
        value, result = node.reads[0], node.results[0]
        params = self.quantized.params[result]
        if self.tensors[value].params == params:
            self.tensors[result] = self.tensors[value]
            return
        kind = RESCALE if self.params_of(value) else QUANTIZE if value.dtype in FLOATS else ADOPT
        self._define(self._new_layer(kind, [node]), result, params)

    def _add(self, node: Node) -> None:
        quantized = self.quantized
        if quantized.takes_codes(node) or quantized.gives_codes(node) or quantized.converts(node):
            stated = [quantized.params.get(value) for value in (node.reads[0], node.results[0])]
            if node.kind != "Identity" or stated[0] != stated[1]:
                self._add_conversion(node)
                return
        nodes = [node, *self._bias_after(node)]
        results = nodes[-1].results
        folded = self._activations(results[0]) if len(results) == 1 else []
        results = folded[-1].results if folded else results
        self._taken.update(nodes, folded)

        kind, moves, wanted = node.kind, self._moves(node), self._wanted[results[0]]
        coded = [self.params_of(value) for value in node.reads]
        function = self._function(node)
        if function and not wanted:
            self._functions[results[0]] = function
        elif function and coded[0] and clamp_bounds(self.graph, node):
            kind, folded = RESCALE, [node, *folded]
        elif function and not (all(coded) and (moves or kind in ARITHMETIC)):
            kind, nodes, moves = FUNCTION, function[1], False
        layer = self._new_layer(kind, nodes)
        layer.moves, layer.folded = moves, folded
        for bounds in filter(None, (clamp_bounds(self.graph, clamp) for clamp in folded)):
            low, high = (min(max(end, bounds[0]), bounds[1]) for end in layer.bounds)
            layer.bounds = low, high

        adds_a_value = node.kind == "Pad" and layer.operands["constant_value"]
        keeps = (moves and not adds_a_value) or (node.kind == "Concat" and len(set(coded)) == 1)
        kept = coded[0] if keeps else None
        for value in results:
            self._define(layer, value, self._wanted[value] or kept)
        sums = kind in (*PRODUCTS, "Add") and all(map(self.params_of, layer.inputs))
        if self._fuses_functions and sums and not wanted and not function:
            self._fuse_function(layer)

    def _fuse_function(self, head: Layer) -> None:
        nodes = fused_function(self.graph, head.output.value, self.quantized.params)
        if not nodes or not all(map(is_elementwise, nodes)):
            return
        *inner, result = (node.results[0] for node in nodes)
        if result in self.quantized.params and self.quantized.params.keys().isdisjoint(inner):
            layer = self.layers[-1] = replace(head, nodes=head.nodes + nodes, outputs=[])
            self._define(layer, result, self._wanted[result])
            function = Layer(FUNCTION, nodes, [head.output.value], layer.outputs)
            layer.parts = head, function
            self._taken.update(nodes)

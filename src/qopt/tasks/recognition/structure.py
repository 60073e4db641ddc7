"""Questions about the end of a graph, which hold however a rewrite has spelled it."""

from collections.abc import Iterable, Sequence

import numpy as np

from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.quantized import under_pairs
from qopt.graph.traits import PRODUCTS, RESHAPES

_MOVES = RESHAPES | {"Identity", "Cast", "Dropout", "Transpose"}
_READS_NO_VALUES = ("Shape", "Size")
# Detectors start their scores near 1%, and training leaves the bias well below this.
_LOW_PRIOR = -1.0

ImageShape = tuple[int, int | None, int | None]  # channels, height and width; None for a free side


def image_input(graph: Graph) -> ImageShape | None:
    return image_among(sizes(value) for value in graph.inputs if value.name not in graph.defaults)


def image_among(shapes: Iterable[Sequence[int | None]]) -> ImageShape | None:
    """The first of rank 4. Any others, such as a depth frame, must have the same size."""
    images = [_as_image(shape) for shape in shapes if len(shape) == 4]
    return images[0] if len({image and image[1:] for image in images}) == 1 else None


def _as_image(shape: Sequence[int | None]) -> ImageShape | None:
    _, first, second, third = shape
    if first and (first in (1, 3) or third not in (1, 3, 4)):
        return first, second, third
    return (third, first, second) if third else None


def sizes(value: Value) -> tuple[int | None, ...]:
    """The shape, with None for each free dimension."""
    return tuple(dim if isinstance(dim, int) else None for dim in value.shape or ())


def constant(graph: Graph, value: Value) -> Array | None:
    """A weight, also where an exporter has listed it as an input or only moves it."""
    while value.const is None and value.producer and value.producer.kind in _MOVES:
        value = value.producer.reads[0]
    return value.const if value.const is not None else graph.defaults.get(value.name)


def unconverted(value: Value) -> Value:
    """The tensor before any change of its width, which only some of its readers may get."""
    value = under_pairs(value)
    while value.producer and value.producer.kind == "Identity":
        value = under_pairs(value.producer.reads[0])
    return value


def is_learned(graph: Graph, node: Node) -> bool:
    """Whether this is a layer with trained weights. Those of a DFL are whole numbers."""
    if node.kind not in PRODUCTS:
        return False
    weights = constant(graph, node.reads[1])
    return weights is None or not np.array_equal(weights, weights.round())


def last_layers(graph: Graph, ends: Iterable[Value]) -> list[Node]:
    """The learned layers nearest to these tensors, in the order in which they are joined."""
    layers, seen, stack = [], set(), list(ends)[::-1]
    while stack:
        node = stack.pop().producer
        if node is None or node in seen or node.kind in _READS_NO_VALUES:
            continue
        seen.add(node)
        if is_learned(graph, node):
            layers.append(node)
        else:
            stack += node.reads[::-1]
    return layers


def value_readers(graph: Graph, value: Value) -> list[Node]:
    return [node for node in graph.readers(value) if node.kind not in _READS_NO_VALUES]


def _weight_count(graph: Graph, value: Value) -> int:
    """0 unless the tensor is a weight, or the exponential of one."""
    node = value.producer
    weights = constant(graph, node.reads[0] if node and node.kind == "Exp" else value)
    return 0 if weights is None else weights.size


def layer_result(graph: Graph, layer: Node) -> Value:
    """A convolution's result, after any scale and bias per channel that were not folded in."""
    value = layer.results[0]
    while not value.is_output and len(readers := value_readers(graph, value)) == 1:
        (node,) = readers
        others = [_weight_count(graph, other) for other in node.reads if other is not value]
        # After a convolution a single factor decodes boxes. YOLO-World has one after the product
        # of its features and its words.
        per_channel = (
            node.kind in ("Add", "Mul")
            and len(others) == 1
            and (layer.kind != "Conv" if others[0] == 1 else others[0] == sizes(value)[1])
            and node.results[0].shape == value.shape
        )
        # A rewrite may have made a matrix product of a 1x1 convolution.
        unflattened = (
            node.kind == "Reshape" and len(sizes(value)) < len(sizes(node.results[0])) == 4
        )
        if not (per_channel or unflattened or node.kind == "BatchNormalization"):
            break
        value = node.results[0]
    return value


def last_step(value: Value, skipping: Iterable[str] = ()) -> Node | None:
    """The last node that computes something on the way to this tensor."""
    passed = _MOVES | set(skipping)
    while (node := under_pairs(value).producer) and node.kind in passed:
        value = node.reads[0]
    return node


def last_kind(value: Value, skipping: Iterable[str] = ()) -> str:
    node = last_step(value, skipping)
    return node.kind if node else ""


def unscaled(graph: Graph, value: Value, skipping: Iterable[str] = ()) -> tuple[Value, float]:
    """The tensor before it is multiplied or divided by one positive number, and the factor."""
    node = last_step(value, skipping)
    if node and node.kind in ("Mul", "Div"):
        orders = [node.reads, node.reads[::-1]] if node.kind == "Mul" else [node.reads]
        for scaled, other in orders:
            number = constant(graph, other)
            if number is not None and number.size == 1 and number.item() > 0:
                return scaled, number.item() if node.kind == "Mul" else 1 / number.item()
    return value, 1


def linear_layer(graph: Graph, value: Value, skipping: Iterable[str] = ()) -> Node | None:
    """The learned layer that gives this tensor, but for a factor, biases and like layers."""
    node = last_step(unscaled(graph, value, skipping)[0], skipping)
    if node and node.kind == "Add":
        terms = [term for term in node.reads if constant(graph, term) is None]
        layers = [linear_layer(graph, term, skipping) for term in terms]
        return layers[0] if layers and all(layers) else None
    return node if node and is_learned(graph, node) else None


def bias(graph: Graph, layer: Node) -> Array | None:
    if len(layer.reads) > 2:
        return constant(graph, layer.reads[2])
    for node in value_readers(graph, layer.results[0]):
        if node.kind == "Add":
            terms = (constant(graph, value) for value in node.reads)
            return next((term for term in terms if term is not None), None)
    return None


def is_low_prior(biases: Array | None) -> bool:
    """Whether a layer's biases are those of a detector's sigmoid scores."""
    return biases is not None and float(biases.mean()) < _LOW_PRIOR

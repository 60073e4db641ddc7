"""Heads that are told by their outputs' shapes and last operators.

Each reader gives a head if the outputs can be read as its task, and says whether the graph shows
that they should be. A head that is not evident is only used when the user asks for that task.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from qopt.graph.core import Graph, Value
from qopt.graph.protos import FLOATS
from qopt.tasks.head import Activation, Columns, Head, Task
from qopt.tasks.recognition.structure import (
    bias,
    constant,
    image_input,
    is_low_prior,
    last_kind,
    last_step,
    linear_layer,
    sizes,
    unscaled,
)

_POOLS = ("GlobalAveragePool", "AveragePool", "ReduceMean", "GlobalMaxPool", "MaxPool")
_NORMS = ("LpNormalization", "LayerNormalization", "RMSNormalization", "BatchNormalization")
_SUMS = ("ReduceSum", "MatMul")
_PICKS = ("Gather", "Slice")
_EMBEDDING_UNIT = 64  # embeddings are nearly always a multiple of this long, and classes seldom
_KEYPOINT_COUNTS = (17, 26, 68, 98, 106, 133)  # of the usual sets for bodies and faces
_TALLEST_LINE = 64
_WHITE = 255


@dataclass(frozen=True)
class Reading:
    head: Head
    evident: bool


@dataclass(frozen=True)
class Ending:
    """A graph, with what all readers need to know of it."""

    graph: Graph
    input_size: tuple[int, int] | None
    names: int  # how many class names or characters came with the model

    @property
    def only(self) -> Value | None:
        return self.graph.outputs[0] if len(self.graph.outputs) == 1 else None

    def head(self, task: Task, *outputs: Value, family: str = "") -> Head:
        return Head(task, family or task, tuple(v.name for v in outputs), self.input_size)


def _activation(value: Value) -> Activation:
    node = last_step(value, ["Resize"])
    if node and node.kind == "Div":  # Keras spells a softmax out
        powers, total = last_step(node.reads[0]), last_step(node.reads[1], ["Expand"])
        is_share = total and total.kind in _SUMS and last_step(total.reads[0]) is powers
        return "softmax" if is_share and powers and powers.kind == "Exp" else "none"
    kinds: dict[str, Activation] = {"Softmax": "softmax", "Sigmoid": "sigmoid", "ArgMax": "argmax"}
    return kinds.get(node.kind if node else "", "none")


def _is_log_softmax(value: Value) -> bool:
    node = last_step(value)
    if node and node.kind == "Log":
        return last_kind(node.reads[0]) == "Softmax"
    if node and node.kind == "Sub":
        return last_kind(node.reads[1]) == "Log"
    return last_kind(value) == "LogSoftmax"


def _vector_length(value: Value) -> int | None:
    rest = [size for size in sizes(value)[1:] if size != 1]
    return rest[0] if len(rest) == 1 and value.dtype in FLOATS else None


def _is_pooled(graph: Graph, value: Value) -> bool:
    return last_kind(unscaled(graph, value)[0]) in _POOLS


def _classifier(ending: Ending) -> Reading | None:
    graph, value = ending.graph, ending.graph.outputs[0]
    if not (count := _vector_length(value)):
        return None
    head = replace(ending.head("classification", value), classes=count)
    head = replace(head, activation=_activation(value))
    if not ending.only:
        return Reading(head, False)
    if head.activation == "softmax" or _is_log_softmax(value) or ending.names == count:
        return Reading(head, head.activation != "sigmoid")
    # SqueezeNet has a Relu between its classes' layer and the pool.
    layer = linear_layer(graph, value, (*_POOLS, "Pad", "Relu") if _is_pooled(graph, value) else ())
    evident = layer is not None and bias(graph, layer) is not None and count % _EMBEDDING_UNIT != 0
    note = "The last layer has no softmax, and its results are taken to be the classes' scores."
    return Reading(replace(head, assumptions=(note,)), evident)


def _is_normalized(graph: Graph, value: Value) -> bool:
    """Whether the tensor is divided by a norm, whatever scale and bias follow."""
    node = last_step(value, _PICKS)
    if node is None or node.kind in _NORMS:
        return node is not None
    variables = [term for term in node.reads if constant(graph, term) is None]
    if node.kind in ("Add", "Mul") and len(variables) == 1:
        return _is_normalized(graph, variables[0])
    return node.kind in ("Div", "Mul") and any(_is_norm(graph, term) for term in variables[1:])


def _is_norm(graph: Graph, value: Value) -> bool:
    """Or its reciprocal, however it is kept from 0."""
    node = last_step(value, ("Clip", "Relu", "Expand", "Reciprocal"))
    if node and node.kind in ("Add", "Sub", "Max", "Div"):
        variables = [term for term in node.reads if constant(graph, term) is None]
        return len(variables) == 1 and _is_norm(graph, variables[0])
    return node is not None and node.kind in ("ReduceL2", "Sqrt", "Pow")


def _embedding(ending: Ending) -> Reading | None:
    graph, value = ending.graph, ending.graph.outputs[0]
    length = _vector_length(value)
    if value.dtype not in FLOATS or not (length or len(sizes(value)) == 3):
        return None
    evident = (length or sizes(value)[-1] or 0) >= _EMBEDDING_UNIT and _is_normalized(graph, value)
    if length and length >= _EMBEDDING_UNIT:
        projected = linear_layer(graph, value) is not None and length % _EMBEDDING_UNIT == 0
        evident = evident or projected or _is_pooled(graph, value)
    return Reading(ending.head("embedding", value), evident and ending.only is not None)


def _text(ending: Ending) -> Reading | None:
    graph, value = ending.graph, ending.graph.outputs[0]
    shape = sizes(value)
    if len(shape) != 3 or not shape[2] or value.dtype not in FLOATS:
        return None
    batch = graph.inputs[0].shape[0] if graph.inputs and graph.inputs[0].shape else 1
    steps_first = value.shape is not None and value.shape[0] != batch and value.shape[1] == batch
    head = replace(
        ending.head("text", value, family="ctc"),
        classes=shape[2],
        background=0,
        activation=_activation(value),
        batch_axis=int(steps_first),
    )
    activated = head.activation == "softmax" or _is_log_softmax(value)
    _, height, width = image_input(graph) or (0, None, None)
    line = height is not None and height <= _TALLEST_LINE and (not width or width >= 2 * height)
    linear = linear_layer(graph, value) is not None and shape[2] % _EMBEDDING_UNIT != 0
    evident = shape[2] - ending.names in (1, 2) and ending.names > 0
    evident = evident or (line and (activated or linear))
    note = "The first class is taken to be the CTC blank."
    return Reading(replace(head, assumptions=(note,)), evident and ending.only is not None)


def _simcc(ending: Ending) -> Reading | None:
    if len(ending.graph.outputs) != 2 or not ending.input_size:
        return None
    height, width = ending.input_size
    for x, y in (ending.graph.outputs, ending.graph.outputs[::-1]):
        if len(sizes(x)) != 3 or len(sizes(y)) != 3:
            return None
        (_, count, across), (_, other, down) = sizes(x), sizes(y)
        if count and count == other and across and down and across * height == down * width:
            head = ending.head("keypoints", x, y, family="simcc")
            linear = all(linear_layer(ending.graph, value) for value in (x, y))
            return Reading(replace(head, keypoint_shape=(count, 3)), linear and across >= width)
    return None


@dataclass(frozen=True)
class _Map:
    value: Value
    channels: int
    channels_last: bool
    reduction: float | None  # the input's height over the map's, if the map has its proportions


def _map_output(ending: Ending) -> _Map | None:
    value, image = ending.graph.outputs[0], image_input(ending.graph)
    shape = sizes(value)
    if image is None or len(shape) not in (3, 4):
        return None
    shape = shape[1:] if len(shape) == 4 else (1, *shape[1:])
    readings = [(shape[0], False, shape[1], shape[2]), (shape[2], True, shape[0], shape[1])]
    for channels, last, rows, columns in readings[: len(sizes(value)) - 2]:
        if not channels or 1 in (rows, columns):
            continue
        if not (ending.input_size and rows and columns):
            return _Map(value, channels, last, None)
        reduction = ending.input_size[0] / rows
        if abs(ending.input_size[1] / reduction - columns) <= 1:
            return _Map(value, channels, last, reduction)
    return None


def _map_head(ending: Ending, task: Task, found: _Map, family: str = "") -> Head:
    return replace(ending.head(task, found.value, family=family), channels_last=found.channels_last)


def is_coarse_scores(ending: Ending) -> bool:
    """SegFormer's classes and a pose model's heatmaps look alike."""
    found = _map_output(ending) if ending.only else None
    return bool(found and found.channels > 1 and linear_layer(ending.graph, found.value))


def _heatmaps(ending: Ending) -> Reading | None:
    if not (found := _map_output(ending)) or found.value.dtype not in FLOATS:
        return None
    head = _map_head(ending, "keypoints", found, "heatmap")
    evident = (
        found.reduction == 4
        and found.channels in _KEYPOINT_COUNTS
        and linear_layer(ending.graph, found.value) is not None
        and ending.only is not None
        and ending.names != found.channels
    )
    note = "The output is taken to be a heatmap for each keypoint, going by its shape."
    return Reading(replace(head, keypoint_shape=(found.channels, 3), assumptions=(note,)), evident)


def _segmentation(ending: Ending) -> Reading | None:
    if not (found := _map_output(ending)):
        return None
    graph, value = ending.graph, found.value
    head = replace(_map_head(ending, "segmentation", found), classes=max(found.channels, 2))
    head = replace(head, activation=_activation(value))
    if head.activation == "argmax" or value.dtype not in FLOATS:
        node = last_step(value, ["Resize"])
        scores = sizes(node.reads[0]) if node and node.kind == "ArgMax" else ()
        count = scores[-1 if scores[1:3] == sizes(value)[1:3] else 1] if len(scores) == 4 else 0
        evident = head.activation == "argmax" and ending.only is not None
        head = replace(head, activation="argmax", classes=count or 0)
        return Reading(head, evident) if found.channels == 1 else None
    evident = head.activation == "softmax" or _is_log_softmax(value)
    if not evident and linear_layer(graph, value, ["Resize"]) and found.channels > 1:
        # Three channels may be an image, and two of a grey or stacked input its colours or flow.
        colour = (image_input(graph) or (0,))[0] == 3
        full_size = found.reduction == 1 or (not found.reduction and last_kind(value) == "Resize")
        evident = ending.names == found.channels or (full_size and colour and found.channels != 3)
        note = "The output has no softmax, and its channels are taken to be the classes' scores."
        head = replace(head, assumptions=(note,))
    # A second output of the same shape is an auxiliary head, left over from training.
    return Reading(head, evident and all(v.shape == value.shape for v in graph.outputs))


def _is_positive(value: Value) -> bool:
    node = last_step(value, ["Resize"])
    if node and node.kind == "Add":  # a Softplus that a rewrite has spelled out
        return set(map(last_kind, node.reads)) == {"Relu", "Log"}
    return node is not None and node.kind in ("Relu", "Softplus", "Exp", "Reciprocal")


def _depth(ending: Ending) -> Reading | None:
    if not (found := _map_output(ending)) or found.channels != 1:
        return None
    value, factor = unscaled(ending.graph, found.value, ["Resize"])
    # Depth in metres is a sigmoid times the greatest depth. Times 1 or 255 it may be a mask.
    in_metres = last_kind(value, ["Resize"]) == "Sigmoid" and 1 < factor < _WHITE - 1
    positive = in_metres or _is_positive(value)
    colour = (image_input(ending.graph) or (0,))[0] == 3
    evident = positive and colour and 1 <= (found.reduction or 0) <= 2 and ending.only is not None
    note = "The output is taken to be depth, since it is one positive value for each pixel."
    return Reading(replace(_map_head(ending, "depth", found), assumptions=(note,)), evident)


def _dense_map(ending: Ending) -> Reading | None:
    if not (found := _map_output(ending)) or found.value.dtype not in FLOATS:
        return None
    evident = ending.only is not None and len(sizes(found.value)) == 4 and found.channels <= 4
    return Reading(_map_head(ending, "map", found), evident)


def _of_one_layer(value: Value) -> Value:
    """A decoder stacks the results of its layers, which are all alike, and picks the last."""
    node = last_step(value, _PICKS)
    stacks = node and node.kind == "Concat" and len(sizes(node.results[0])) > len(sizes(value))
    return node.reads[-1] if node and stacks else value


def _is_query_box(value: Value) -> bool:
    """A sigmoid, or D-FINE's centre and size, which it computes from the corners."""
    node = last_step(value, _PICKS)
    if node and node.kind == "Concat":
        return [last_kind(column) == "Sub" for column in node.reads] == [False, False, True, True]
    return node is not None and node.kind == "Sigmoid"


def _detr(ending: Ending) -> Reading | None:
    """Queries, each with a box as shares of the input and a score for each class."""
    graph, outputs = ending.graph, list(ending.graph.outputs)
    join = last_step(outputs[0]) if ending.only else None
    parts = list(join.reads) if join and join.kind == "Concat" else outputs
    shapes = [sizes(value) for value in (*parts, *outputs)]
    if len(parts) != 2 or not ending.input_size or any(len(shape) != 3 for shape in shapes):
        return None
    if len({shape[1] for shape in shapes}) > 1 or not all(shape[2] for shape in shapes):
        return None
    widths = [shape[2] or 0 for shape in shapes]
    parts = [_of_one_layer(value) for value in parts]
    box = next((i for i in (0, 1) if widths[i] == 4 and _is_query_box(parts[i])), None)
    if box is None:
        return None

    def columns(index: int, form: str) -> Columns:
        if len(outputs) == 2:
            return Columns(outputs[index].name, "ack", widths[index], 0, widths[index], form)
        start = widths[0] * index
        return Columns(outputs[0].name, "ack", widths[2], start, start + widths[index], form)

    scores, classes = parts[1 - box], widths[1 - box]
    activations: dict[str, Activation] = {"Sigmoid": "sigmoid", "Softmax": "softmax"}
    activation = activations.get(last_kind(scores, _PICKS), "none")
    layer = linear_layer(graph, scores, (*_PICKS, "Sigmoid", "Softmax", "Concat"))
    # Only the first DETR has a class for nothing. All that refine reference boxes use sigmoids.
    refines = linear_layer(graph, parts[box], (*_PICKS, "Sigmoid")) is None
    low_prior = layer is not None and is_low_prior(bias(graph, layer))
    focal = activation == "sigmoid" or (activation == "none" and (refines or low_prior))
    note = "Boxes are taken to be centres and sizes, as shares of the input."
    head = replace(
        ending.head("detection", *outputs, family="detr"),
        classes=classes,
        background=None if focal else classes - 1,
        activation=activation,
        layouts=({"box": columns(box, "xywh-shares"), "classes": columns(1 - box, activation)},),
        assumptions=(note,),
    )
    attends = any(
        node.kind == "Attention"
        or (node.kind == "Softmax" and node is not last_step(scores, _PICKS))
        for node in graph
    )
    return Reading(head, attends and layer is not None)


READERS: tuple[Callable[[Ending], Reading | None], ...] = (
    _classifier,
    _detr,
    _simcc,
    _text,
    _embedding,
    _heatmaps,
    _segmentation,
    _depth,
    _dense_map,
)

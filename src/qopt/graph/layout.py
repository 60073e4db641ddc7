"""Tell where an input's channels are: from how the graph reads it, and only then from its shape.

Sizes alone mislead: [1, 16, 4, 4] is no RGBA image. So an input's axes are followed to the first
operators for which ONNX fixes their meaning. `load` notes the result on each input.
"""

from collections import deque

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Layout, Node, Value
from qopt.graph.dims import Dim, Shape, product
from qopt.graph.operands import WINDOWED, read
from qopt.graph.traits import ARITHMETIC, ELEMENTWISE, JOINS, RESHAPES

# For each axis of a tensor, the input's axis that it stems from.
_Axes = tuple[int | None, ...]

_LIKELIEST_CHANNELS = (3, 1, 4, 2)
_CHANNELS_FIRST = {
    *WINDOWED,
    *("BatchNormalization", "ConvInteger", "DepthToSpace", "GlobalAveragePool", "GlobalLpPool"),
    *("GlobalMaxPool", "GridSample", "GroupNormalization", "InstanceNormalization", "LRN"),
    *("QLinearConv", "RoiAlign", "SpaceToDepth"),
}

_BROADCASTS = ARITHMETIC | JOINS | {"Mean", "Pow", "Sum", "Where"}
_KEEPS_AXES = ELEMENTWISE | {
    *(QUANTIZE, DEQUANTIZE, "Cast", "CastLike", "Dropout", "DynamicQuantizeLinear", "Expand"),
    *("Identity", "LayerNormalization", "LpNormalization", "MeanVarianceNormalization", "Pad"),
    *("Resize", "Slice", "Softmax", "Split", "Tile"),
}


def layout_of(value: Value) -> Layout | None:
    """For a model's input. None if neither the graph nor the shape says that it has channels."""
    return value.layout or layout_by_shape(value.shape)


def channel_count(value: Value, layout: Layout) -> Dim:
    return 1 if layout.channels is None or value.shape is None else value.shape[layout.channels]


def layout_by_shape(shape: Shape | None) -> Layout | None:
    """An image has up to four channels, first or last. With more, it is taken to be NCHW."""
    if shape is None or len(shape) not in (3, 4):
        return None
    first, last = len(shape) - 3, len(shape) - 1
    counts = _LIKELIEST_CHANNELS if first else _LIKELIEST_CHANNELS[:2]
    axis = next((a for count in counts for a in (first, last) if shape[a] == count), None)
    if axis is None and first:
        axis = next((a for a in (first, last) if isinstance(shape[a], int)), None)
    if axis is None:
        return None
    return Layout(axis, tuple(a for a in range(first, last + 1) if a != axis))


def traced_layout(graph: Graph, value: Value) -> Layout | None:
    """What the nearest Conv, pool or the like takes the axes for."""
    if value.shape is None or len(value.shape) < 2:
        return None
    seen: dict[Value, _Axes] = {value: tuple(range(len(value.shape)))}
    pending = deque(seen)
    while pending:
        tensor = pending.popleft()
        for node in graph.readers(tensor):
            if node.kind in _CHANNELS_FIRST and node.inputs[0] is tensor:
                if layout := _as_read(value.shape, seen[tensor]):
                    return layout
            elif node.inputs[0:1] == (tensor,) or node.kind in _BROADCASTS:
                for result in node.results:
                    axes = _followed(node, tensor, result, seen[tensor], graph.opset)
                    if axes and result not in seen:
                        seen[result] = axes
                        pending.append(result)
    return None


def _as_read(shape: Shape, axes: _Axes) -> Layout | None:
    """`axes` are those of a tensor that is read as batch, channels and then space."""
    spatial = tuple(axis for axis in axes[2:] if axis is not None)
    if not spatial or len(spatial) < len(axes) - 2:
        return None
    others = [axis for axis in range(len(shape)) if axis not in spatial]
    channels = axes[1]
    if channels is None:  # they were picked apart, or are one that a Reshape moved
        rest = [axis for axis in others if axis != axes[0]]
        channels = rest[-1] if rest else None
    if channels is not None and channels > min(spatial):
        is_last = channels == len(shape) - 1 and list(spatial) == sorted(spatial)
        if not is_last:
            return None  # the model works across its axes, which says nothing of the input
    return Layout(channels, tuple(sorted(spatial)))


def _followed(node: Node, source: Value, result: Value, axes: _Axes, opset: int) -> _Axes | None:
    if source.shape is None or result.shape is None:
        return None
    gained = len(result.shape) - len(axes)
    if node.kind in _KEEPS_AXES or node.kind in _BROADCASTS:
        return (None,) * gained + axes if gained >= 0 else None
    if node.kind in RESHAPES:
        # An axis survives if it keeps its size, and as many elements lie before it.
        places = dict(zip(_places(source.shape), axes, strict=True))
        return tuple(p and places.get(p) for p in _places(result.shape))
    operands = read(node, opset)
    if operands is None:
        return None
    if node.kind == "Transpose":
        return tuple(axes[axis] for axis in operands.values["perm"])
    if node.kind == "Gather" or node.kind.startswith("Reduce"):
        gone = [operands.values["axis"]] if node.kind == "Gather" else operands.values["axes"]
        if gained < 0 and isinstance(gone, list):
            return tuple(axis for place, axis in enumerate(axes) if place not in gone)
        return axes if gained == 0 else None
    return None


def _places(shape: Shape) -> list[tuple[Dim, Dim] | None]:
    """Axes of size 1 cannot be told apart."""
    return [None if size == 1 else (product(shape[:i]), size) for i, size in enumerate(shape)]

"""Decide which of a model's inputs are the images that options without a name are meant for."""

import math
from collections.abc import Sequence

from qopt.errors import QoptError
from qopt.graph.core import Layout, Value
from qopt.graph.dims import Dim, show_shape
from qopt.graph.layout import channel_count, layout_of

_FEW_CHANNELS = (1, 2, 3, 4)


def image_layout(value: Value) -> Layout:
    layout = layout_of(value)
    if layout is None or not isinstance(channel_count(value, layout), int):
        raise QoptError(
            f"input {value.name!r} has shape {show_shape(value.shape)}, which is not an image's",
            "an image input has its channels first or last; pin their number with --shape",
        )
    return layout


def channels_of(value: Value) -> Dim | None:
    layout = layout_of(value)
    return layout and channel_count(value, layout)


def image_inputs(inputs: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """The inputs that are images, and those that may as well be a state or a feature map."""
    # Tokens of [1, 77, 512] have a grey image's shape, so other ranks need the graph's word.
    maps = [v for v in inputs if v.layout and len(v.layout.spatial) > 1 or _has_rank_4(v)]  # noqa: RUF021
    maps = maps or [v for v in inputs if v.layout or channels_of(v) == 3]
    few = [v for v in maps if channels_of(v) in _FEW_CHANNELS]
    largest = [v for v in maps if _area(v) == max(map(_area, maps))]
    counts = {channels_of(v) for v in largest}
    if 3 in counts or counts <= set(_FEW_CHANNELS):
        sure = [v for v in few if channels_of(v) in counts or channels_of(v) == 3]
        return sure, [v for v in few if v not in sure]
    if colour := [v for v in few if channels_of(v) == 3]:
        return colour, [v for v in few if v not in colour]
    sure = [v for v in maps if {channels_of(v)} == counts]
    return sure, [v for v in maps if v not in sure]


def _has_rank_4(value: Value) -> bool:
    return len(value.shape or ()) == 4


def _area(value: Value) -> float:
    layout, shape = layout_of(value), value.shape or ()
    sizes = [shape[axis] for axis in layout.spatial] if layout else shape[2:]
    return math.prod(size if isinstance(size, int) else math.inf for size in sizes)

"""Write the folder's program that takes a photo and draws the result."""

from collections.abc import Sequence
from typing import Any

from qopt.graph.protos import dtype_name
from qopt.tasks.head import DETECTION_TASKS, Columns, Head
from qopt.vendors.common import text
from qopt.vendors.common.handover import Handover, Written

PROGRAM = "photo.py"
_NOTHING_TO_DRAW = ("embedding", "unknown")


def why_no_program(handover: Handover) -> str:
    """Ask before the vendor's writer changes the inputs."""
    graph, head = handover.graph, handover.head
    if head.task in _NOTHING_TO_DRAW:
        return f"the model is {head.description}"
    if len(graph.inputs) != 1 or len(shape := graph.inputs[0].shape or ()) != 4 or shape[0] != 1:
        return "the model's input is not one image with a batch size of 1"
    if not (picture := handover.pictures.get(graph.inputs[0])):
        return "the export was not told how to prepare a photo; give it photos, or --mean and --std"
    if picture.deep or picture.channels not in (1, 3) or graph.info.two_bytes:
        return "the model does not take a photo of 8 bits"
    if head.anchors_missing:
        return "the model does not hold its anchors; give them with --anchors"
    return ""


def program(handover: Handover, written: Written, tails: Sequence[str]) -> str:
    """`tails` are the files that the host runs after the chip's part."""
    ((value, picture),), head = handover.pictures.items(), written.head or handover.head
    sizes = [size for axis, size in enumerate(value.shape or ()) if axis not in (0, picture.axis)]
    mean, std = picture.mean_and_std
    layouts = [{role: _columns(c) for role, c in layout.items()} for layout in head.layouts]
    return text.program(
        handover.target.vendor,
        head=head,
        is_detector=head.task in DETECTION_TASKS,
        forms={role: columns.form for role, columns in head.layouts[0].items()} if layouts else {},
        layouts=layouts,
        levels=_levels(head, layouts),
        thresholds=written.thresholds or handover.thresholds(),
        input_name=value.name,
        input_dtype=dtype_name(value.dtype),
        height=sizes[0],
        width=sizes[1],
        picture=picture,
        mean=mean,
        std=std,
        normalizes=picture.normalizes and value.name not in handover.graph.info.folded,
        models=written.float_models,
        tails=list(tails),
        **written.photo,
    )


def _columns(columns: Columns) -> tuple[Any, ...]:
    c = columns
    return c.tensor, c.order, c.width, c.start, c.stop, c.first_row


def _levels(head: Head, layouts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Empty where the outputs are a list of detections."""
    if head.selection:
        return []
    return [
        {"grid": level.grid, "step": level.step, "anchors": level.anchors, "columns": layout}
        for level, layout in zip(head.levels, layouts, strict=False)
    ]

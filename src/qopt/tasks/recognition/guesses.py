"""Every head that a detector's raw tensors could be, going by their shapes alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations

from qopt.graph.core import Value
from qopt.tasks.head import Coding, Head, Level, RawTensor, Role, Task
from qopt.tasks.recognition.structure import sizes

Roles = tuple[tuple[Role, int], ...]
Stack = Sequence[Sequence[Value]]  # the raw tensors of each level, the finest level first

_ANCHORS_PER_CELL = (3, 1, 2, 4, 5)
_NANODET_BINS = (8, 11, 17)
_MOST_POSE_CLASSES = 8  # where one tensor holds both classes and keypoints
# Gain and offset: YOLOv8's, YOLO26's, that of the YOLOv5 and YOLOX pose models, and MMPose's.
_KEYPOINT_FORMULAS = ((2.0, 0.0), (1.0, 0.5), (2.0, -0.5), (1.0, 0.0))
_TASKS: dict[Role, Task] = {
    "coefficients": "instance-segmentation",
    "keypoints": "pose",
    "angle": "oriented-detection",
}


def guesses(base: Head, stack: Stack) -> Iterator[Head]:
    """The likeliest first. Anchors are stand-ins, in the right number.

    `base` has what is known already: the outputs, the input's size and any prototypes.
    """
    for order in permutations(range(len(stack[0]))):
        ordered = [[level[index] for index in order] for level in stack]
        channels = [[sizes(value)[1] or 0 for value in level] for level in ordered]
        if all(counts == channels[0] for counts in channels):
            if len(order) == 1:
                yield from _one_tensor(base, ordered, channels[0][0])
            else:
                yield from _anchor_free(base, ordered, channels[0])
        if len(order) == 2 and not base.prototypes:
            yield from _ssd(base, ordered, channels)


def _one_tensor(base: Head, stack: Stack, channels: int) -> Iterator[Head]:
    masks = base.mask_coefficients
    for anchors in _ANCHORS_PER_CELL:
        rest = channels // anchors - 5
        if channels % anchors or rest <= masks:
            continue
        splits = [(rest - masks, masks)]
        if not masks:
            splits += [(c, rest - c) for c in range(1, min(rest - 2, _MOST_POSE_CLASSES + 1))]
        for classes, extra in splits:
            roles: Roles = (("box", 4), ("objectness", 1), ("classes", classes))
            for head, more in _with_extra(base, Coding("yolov5"), extra):
                yield from _built(head, "yolov5", stack, [roles + more], anchors)
    for bins in _NANODET_BINS:
        if channels > 4 * bins and not masks:
            roles = (("classes", channels - 4 * bins), ("box", 4 * bins))
            # NanoDet-Plus has a fourth level, and measures from a cell's corner.
            for offset in (0.0, 0.5) if len(stack) > 3 else (0.5, 0.0):
                head = replace(base, coding=Coding("distances", bins, offset))
                yield from _built(head, "nanodet", stack, [roles])


def _anchor_free(base: Head, stack: Stack, channels: list[int]) -> Iterator[Head]:
    box, second, *rest = channels
    roles: list[Roles]
    if box == 4 and second == 1 and rest:
        roles = [(("box", 4),), (("objectness", 1),), (("classes", rest[0]),)]
        for head, more in _with_extra(base, Coding("yolox"), sum(rest[1:])):
            yield from _built(head, "yolox", stack, [*roles, more] if more else roles)
    if box % 4 == 0 and len(rest) < 2:
        roles = [(("box", box),), (("classes", second),)]
        for offset in (0.5, 0.0):
            coding = Coding("distances", box // 4, offset)
            family = {4: "yolo26", 32: "nanodet", 64: "yolov8", 68: "yolov6"}.get(box)
            family = family if family and offset else "anchor-free"
            for head, more in _with_extra(base, coding, sum(rest)):
                yield from _built(head, family, stack, [*roles, more] if more else roles)


def _with_extra(base: Head, coding: Coding, channels: int) -> Iterator[tuple[Head, Roles]]:
    """What further channels could be: mask coefficients, an angle or keypoints."""
    newest = coding.box == "distances" and coding.bins == 1
    if base.prototypes:
        if channels == base.mask_coefficients:
            yield replace(base, coding=coding), (("coefficients", channels),)
    elif channels == 0:
        yield replace(base, coding=coding), ()
    elif channels == 1:
        codings = [replace(coding, angle="sigmoid"), replace(coding, angle="radians")]
        for one in codings[:: -1 if newest else 1] if coding.box == "distances" else ():
            yield replace(base, coding=one), (("angle", 1),)
    else:
        first = 1 if newest else 0 if coding.box == "distances" else 2
        for values in (count for count in (3, 2) if channels % count == 0):
            for gain, offset in _KEYPOINT_FORMULAS[first:] + _KEYPOINT_FORMULAS[:first]:
                one = replace(coding, keypoint_gain=gain, keypoint_offset=offset)
                head = replace(base, coding=one, keypoint_shape=(channels // values, values))
                yield head, (("keypoints", channels),)


def _built(
    head: Head, family: str, stack: Stack, roles: Sequence[Roles], anchors: int = 0
) -> Iterator[Head]:
    """The head, unless its grids fit no whole strides."""
    assert head.input_size
    levels = []
    for values in stack:
        grid = _grid(values[0])
        strides = [
            stride
            for stride in (2**power for power in range(1, 9))
            if tuple(math.ceil(side / stride) for side in head.input_size) == grid
        ]
        if not strides:
            return
        step = float(strides[0]), float(strides[0])
        tensors = tuple(RawTensor(v.name, r) for v, r in zip(values, roles, strict=True))
        levels.append(Level(grid, step, tensors, _stand_ins(step, anchors)))
    counts = dict(pair for group in roles for pair in group)
    task = next((task for role, task in _TASKS.items() if role in counts), head.task)
    yield replace(head, task=task, family=family, classes=counts["classes"], levels=tuple(levels))


def _ssd(base: Head, stack: Stack, channels: list[list[int]]) -> Iterator[Head]:
    assert base.input_size
    classes = channels[0][1] * 4 // channels[0][0]
    if any(box % 4 or scores != box // 4 * classes for box, scores in channels):
        return
    levels = []
    for (box, scores), (count, _) in zip(stack, channels, strict=True):
        grid = _grid(box)
        step = base.input_size[1] / grid[1], base.input_size[0] / grid[0]
        tensors = (
            RawTensor(box.name, (("box", 4),)),
            RawTensor(scores.name, (("classes", classes),)),
        )
        levels.append(Level(grid, step, tensors, _stand_ins(step, count // 4)))
    head = replace(base, family="ssd", classes=classes, levels=tuple(levels))
    for variances in ((0.1, 0.2), (1.0, 1.0)):
        if classes > 1:
            coding = Coding("ssd", variances=variances, scores="softmax")
            yield replace(head, coding=coding, background=0)
        yield replace(head, coding=Coding("ssd", variances=variances))


def _grid(value: Value) -> tuple[int, int]:
    return sizes(value)[2] or 0, sizes(value)[3] or 0


def _stand_ins(step: tuple[float, float], count: int) -> tuple[tuple[float, float], ...]:
    """Squares of two to six strides, which is about what trained heads use."""
    factors = (2 * 3 ** (index / max(count - 1, 1)) for index in range(count))
    return tuple((step[0] * factor, step[1] * factor) for factor in factors)

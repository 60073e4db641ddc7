"""Say what a model is for. A wrong answer is worse than none, so doubt gives "unknown"."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Graph, Value
from qopt.graph.dims import show_shape
from qopt.graph.parts import output_parts
from qopt.options import HeadOptions
from qopt.tasks.head import DETECTION_TASKS, TASKS, Head, Measured, Task
from qopt.tasks.recognition.detectors import grid_detectors
from qopt.tasks.recognition.names import Names, given_names, metadata, stored_names, with_names
from qopt.tasks.recognition.shaped import READERS, Ending, is_coarse_scores
from qopt.tasks.recognition.structure import image_input, sizes

Anchors = Sequence[Sequence[Sequence[float]]]  # [level][anchor][width, height]

_MOST_CHANNELS = 256  # an axis longer than this, beside a shorter one, counts positions
_NEEDS = {
    "classification": "one score for each class",
    "segmentation": "a map of scores for each class, or a map of classes",
    "keypoints": "a heatmap for each keypoint, or SimCC's two outputs",
    "text": "scores of the shape [batch, steps, characters]",
    "embedding": "a vector, or one for each token",
    "depth": "a map with one channel",
    "map": "a map with the input's proportions",
}


def recognize(
    graph: Graph,
    task: str | None = None,
    *,
    class_names: Names | None = None,
    anchors: Anchors | None = None,
) -> Head:
    """The head of a float model. A detector's input must have a fixed height and width.

    `task` is one of `TASKS`, and overrides what the graph suggests. `class_names` replaces those
    in the metadata, and holds a text model's characters. `anchors`, in input pixels and the
    finest level first, are for a graph that does not hold its own.
    """
    asked = None if task is None else _task(task)
    stored = stored_names(graph)
    names = stored if class_names is None else given_names(class_names, characters=True)
    _, height, width = image_input(graph) or (0, None, None)
    ending = Ending(graph, (height, width) if height and width else None, len(names))

    head = next((h for h in _heads(ending, asked) if asked in (None, h.task)), None)
    if head is None:
        raise _unreadable(ending, asked)
    if anchors is not None and asked is None and head.task == "unknown":  # they say what it is
        head = next((h for h in _heads(ending, "detection") if h.anchors_missing), head)
    if class_names is None:
        head = with_names(head, stored) or head if stored and head.classes else head
    else:
        head = _with_given_names(head, given_names(class_names, head.task == "text"))
    return head if anchors is None else _with_anchors(head, anchors)


def head_of(graph: Graph, options: HeadOptions) -> Head:
    return recognize(graph, options.task, class_names=options.class_names, anchors=options.anchors)


def _task(text: str) -> Task:
    wanted = re.sub(r"[\s_]+", "-", text.strip().lower())
    for task in TASKS:
        if task == wanted:
            return task
    raise unknown_name("task", text, TASKS)


def _heads(ending: Ending, asked: Task | None) -> Iterator[Head]:
    graph = ending.graph
    if ending.input_size and asked in (None, *DETECTION_TASKS):
        found = grid_detectors(graph, ending.input_size, asked is not None)
        for head in _unambiguous(list(found), ending, asked):
            yield head
            if asked == "detection":
                yield _boxes_only(head)
    for reader in READERS:
        if (reading := reader(ending)) and (asked or reading.evident):
            yield reading.head
    notes: tuple[str, ...] = ()
    if image_input(graph) and not ending.input_size and not asked:
        notes = ("The input's size is free; a detector is only recognised with --shape.",)
    elif not asked and is_coarse_scores(ending):
        notes = ("If its maps are scores, give --task segmentation or --task keypoints.",)
    outputs = tuple(dict.fromkeys(value.name for value in graph.outputs))
    head = Head("unknown", "unknown", outputs, ending.input_size, None, assumptions=notes)
    yield replace(head, measured=_measured(graph))


def _unambiguous(heads: list[Head], ending: Ending, asked: Task | None) -> list[Head]:
    """Narrow down the readings of raw outputs by what else is known."""
    if any(head.proved for head in heads):
        return heads
    shape = tuple(map(int, re.findall(r"\d{1,4}", metadata(ending.graph, "kpt_shape"))))
    heads = [
        head
        for head in heads
        if not head.keypoint_shape
        or (head.keypoint_shape == shape if shape else head.keypoint_shape[1] == 3)
    ]
    heads = [head for head in heads if head.classes == ending.names] or heads
    return [head for head in heads if head.task == asked] or heads


def _boxes_only(head: Head) -> Head:
    """Score only the boxes of a head that also gives masks or keypoints."""
    if head.task == "oriented-detection":
        return head
    return replace(head, task="detection")


def _measured(graph: Graph) -> tuple[Measured, ...]:
    values = graph.values()
    parts = (part for part in output_parts(graph) if values[part.output].other_type is None)
    return tuple(Measured(part, _channel_axes(values[part.name])) for part in parts)


def _channel_axes(value: Value) -> tuple[int, ...]:
    shape = sizes(value)
    if len(shape) == 4 and value.producer and value.producer.kind != "Transpose":
        ends = [1, 3] if (shape[3] or _MOST_CHANNELS) * 4 <= (shape[2] or 0) else [1]
    else:
        ends = sorted({1, len(shape) - 1}) if len(shape) > 1 else [0] * len(shape)
    lengths = {axis: length for axis in ends if (length := shape[axis])}
    shortest = min(lengths.values(), default=0)
    if len(shape) == 4:
        return tuple(axis for axis, length in lengths.items() if length == shortest)
    return tuple(axis for axis, n in lengths.items() if n <= max(shortest, _MOST_CHANNELS))


def _unreadable(ending: Ending, task: Task | None) -> QoptError:
    shapes = ", ".join(show_shape(value.shape) for value in ending.graph.outputs)
    found = next(_heads(ending, None))
    if task in DETECTION_TASKS and not ending.input_size:
        fix = "give the input a fixed height and width with --shape"
    else:
        needs = _NEEDS.get(task or "", "the head of a detector that qopt knows")
        fix = f"that task needs {needs}; without --task, the model is {found.description}"
    return QoptError(f"the model's outputs ({shapes}) cannot be read for the task {task!r}", fix)


def _with_given_names(head: Head, names: Sequence[str]) -> Head:
    if named := with_names(head, names):
        return named
    what = "characters" if head.task == "text" else "class names"
    raise QoptError(
        f"{len(names):,} {what} were given, and the model is {head.description}",
        f"give the {what} that the model was trained with, in its order",
    )


def _with_anchors(head: Head, anchors: Anchors) -> Head:
    if not head.anchors_missing:
        raise QoptError(
            f"the model is {head.description}, and needs no anchors", "leave out the anchors"
        )
    counts = [level.per_cell for level in head.levels]
    try:
        levels = []
        for level, given in zip(head.levels, anchors, strict=True):
            pairs = np.array(given, float).reshape(level.per_cell, 2)
            if not (np.isfinite(pairs) & (pairs > 0)).all():
                raise ValueError
            levels.append(replace(level, anchors=tuple((w, h) for w, h in pairs.tolist())))
    except (ValueError, TypeError):
        raise QoptError(
            f"the anchors do not fit the model, whose strides {head.strides} have {counts} each",
            "give a positive width and height for each, in input pixels, the finest stride first",
        ) from None
    return replace(
        head, levels=tuple(levels), anchors_missing=False, assumptions=head.assumptions[:1]
    )

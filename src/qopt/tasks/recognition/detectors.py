"""Recognise a detector that has a grid of candidates for each stride.

Where the graph decodes its boxes, the formulas are proved. Where it does not, only the roles of
the raw tensors can be, so more is asked of the structure and the formulas are an assumption.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from qopt.graph.core import Graph, Node, Value
from qopt.graph.runtime import RunError
from qopt.tasks.head import Head, Level, Role
from qopt.tasks.recognition.guesses import Stack, guesses
from qopt.tasks.recognition.probe import probe
from qopt.tasks.recognition.proof import anchors_from_boxes, prove
from qopt.tasks.recognition.structure import (
    bias,
    is_low_prior,
    last_layers,
    layer_result,
    sizes,
    unconverted,
    value_readers,
)

_MOST_TENSORS_PER_LEVEL = 4
_USUAL_BINS = (1, 8, 11, 16, 17)


def grid_detectors(graph: Graph, input_size: tuple[int, int], asked: bool) -> Iterator[Head]:
    """One head if it is proved, or else each that is plausible, the likeliest first.

    If the user has `asked` for a detector, nothing more need suggest that this is one.
    """
    outputs = list(dict.fromkeys(graph.outputs))
    maps = [value for value in outputs if len(sizes(value)) == 4 and all(sizes(value)[1:])]
    finest = max(maps[::-1], key=lambda value: sizes(value)[2] or 0, default=None)
    for prototypes in dict.fromkeys([None, finest]):
        ends = [value for value in outputs if value is not prototypes]
        base = Head("detection", "", tuple(value.name for value in outputs), input_size)
        if prototypes:
            count = sizes(prototypes)[1] or 0
            base = replace(base, prototypes=prototypes.name, mask_coefficients=count)
        by_raw = {layer_result(graph, layer): layer for layer in last_layers(graph, ends)}
        unproved = []
        for raws in (list(by_raw), _joined(graph, list(by_raw))):
            for head in _explanations(graph, base, raws, ends):
                if head.proved:
                    yield _named(head)
                    return
                if set(raws) == set(by_raw):
                    unproved.append(head)
        unproved.sort(key=lambda head: head.activation == "none")
        for lenient in (False, True) if asked else (False,):
            yield from (_assumed(h) for h in unproved if _plausible(graph, h, by_raw, lenient))


def _joined(graph: Graph, raws: list[Value]) -> list[Value]:
    """YOLOv7-pose joins two convolutions' channels before it deals them out to the anchors."""
    readers = [value_readers(graph, value) for value in raws]
    if all([node.kind for node in nodes] == ["Concat"] for nodes in readers):
        return list(dict.fromkeys(nodes[0].results[0] for nodes in readers))
    return []


def _stack(raws: Sequence[Value]) -> Stack | None:
    levels: dict[tuple[int, ...], list[Value]] = {}
    for value in raws:
        if len(sizes(value)) != 4 or not all(sizes(value)[1:]):
            return None
        levels.setdefault(tuple(size or 0 for size in sizes(value)[2:]), []).append(value)
    counts = {len(values) for values in levels.values()}
    if len(levels) < 2 or len(counts) > 1 or max(counts) > _MOST_TENSORS_PER_LEVEL:
        return None
    return [levels[grid] for grid in sorted(levels, reverse=True)]


def _explanations(graph: Graph, base: Head, raws: list[Value], ends: list[Value]) -> Iterator[Head]:
    stack = _stack(raws)
    heads = list(guesses(base, stack)) if stack else []
    if not heads:
        return
    try:
        probed = probe(graph, raws, ends)
    except RunError:
        return
    fitted: dict[Hashable, list[tuple[Level, ...]]] = {}
    for guess in heads:
        variants = [guess]
        if guess.levels[0].anchors:
            key = guess.family, tuple(level.per_cell for level in guess.levels)
            if key not in fitted:
                fitted[key] = list(dict.fromkeys(anchors_from_boxes(guess, probed)))
            variants = [_anchored(guess, levels) for levels in fitted[key]]
            variants.append(replace(guess, anchors_missing=True))
        for variant in variants:
            head = prove(variant, probed)
            if head and (head.proved or head.anchors_missing or not head.levels[0].anchors):
                yield head


def _anchored(guess: Head, fitted: Sequence[Level]) -> Head:
    pairs = zip(guess.levels, fitted, strict=True)
    return replace(guess, levels=tuple(replace(new, tensors=old.tensors) for old, new in pairs))


def _named(head: Head) -> Head:
    """Tell apart the families that share their formulas."""
    head = replace(head, anchors_missing=False)
    if head.family == "yolov8" and head.selection == "topk":
        return replace(head, family="yolov10")
    if head.family == "yolo26" and head.layouts[0]["box"].order == "ack" and not head.selection:
        return replace(head, family="yolov6")
    return head


def _plausible(graph: Graph, head: Head, layers: dict[Value, Node], asked: bool) -> bool:
    assert head.coding
    by_name = {value.name: layer for value, layer in layers.items()}
    level, coding = head.levels[0], head.coding

    def source(role: Role) -> Value | None:
        name = level.tensor(role)
        return unconverted(by_name[name].reads[0]) if name else None

    def low_prior(level: Level, role: Role) -> bool:
        columns = level.raw_layout()[role]
        biases = bias(graph, by_name[columns.tensor])
        if biases is None or biases.size != level.per_cell * columns.width:
            return False
        return is_low_prior(biases.reshape(level.per_cell, -1)[:, columns.start : columns.stop])

    def is_objectness(role: Role) -> bool:
        """YOLOX's is on the box branch. Without branches, only its bias tells it from an angle."""
        has_branches = source("classes") is not source("box")
        return source(role) is source("box") and (has_branches or low_prior(level, role))

    activated = head.activation != "none"
    if head.keypoint_shape and coding.box != "distances":
        return False
    if coding.box == "yolov5":
        by_anchor = all(sizes(value)[1:2] == (level.per_cell,) for value in graph.outputs)
        evident = by_anchor or all(low_prior(level, "objectness") for level in head.levels)
        return level.per_cell == 3 and (evident or asked)
    if coding.box == "ssd":
        several = any(level.per_cell > 1 for level in head.levels)
        focal = all(low_prior(level, "classes") for level in head.levels)
        fits = asked and (activated or focal == (coding.scores == "sigmoid"))
        return several and (head.activation == "softmax" or fits)
    if coding.box == "yolox":
        return is_objectness("objectness")
    if len(level.tensors) == 1 and not activated:
        return asked  # only the sigmoid shows where the classes end
    if is_objectness("angle") or coding.bins not in _USUAL_BINS:
        return False
    return activated or asked or all(low_prior(level, "classes") for level in head.levels)


def _assumed(head: Head) -> Head:
    notes = ["qopt assumes that the usual formulas for this layout decode them."]
    if head.anchors_missing:
        notes.append("The graph does not hold its anchors, so stand-ins are used.")
    return replace(head, assumptions=tuple(notes))

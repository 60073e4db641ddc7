"""How much an error in each of a model's final values matters to its task.

Each weight is per unit of error, and costs add as squares. A detector's background hardly counts,
and nor does a classifier's unlikely class.
"""

import numpy as np

from qopt.graph.core import Array, Graph
from qopt.graph.parts import comparable_tensors, output_parts
from qopt.graph.traits import is_activation
from qopt.tasks.formulas import Candidates, class_scores, sigmoid, softmax
from qopt.tasks.head import Head, Level, Tensors

_TEMPERATURE = 2.0  # softer than the model's own, since other inputs are closer calls
_LEAST_CHANCE = 1e-3
# Moving a box's side by a tenth of its size costs mAP about as much as a logit's error of 1.
_BOX_WEIGHT = 10.0
_MOST_CANDIDATES = 256
_STEP = 0.01


def importance(head: Head, graph: Graph, tensors: Tensors) -> dict[str, Array]:
    """For a detector's raw tensors, and else for the outputs. `tensors` are those of one run."""
    if head.levels and head.coding:
        weights = {name: np.zeros_like(tensors[name]) for name in head.raw_tensors}
        for row in range(len(tensors[head.raw_tensors[0]])):
            own, into = ({n: t[n][row] for n in weights} for t in (tensors, weights))
            total = sum(_weigh_level(head, level, own, into) for level in head.levels)
            if head.prototypes:
                into[head.prototypes] += np.sqrt(total) * _evenly(own[head.prototypes])
        return weights
    name = head.outputs[0] if head.outputs else ""
    if head.task in ("classification", "text", "segmentation") and head.activation != "argmax":
        axis = _class_axis(head, tensors[name].shape)
        if not head.assumptions and axis is not None and tensors[name].shape[axis] > 1:
            return {name: _of_classes(tensors[name], axis, head.activation)}
    return _of_parts(graph, tensors)


def _class_axis(head: Head, shape: tuple[int, ...]) -> int | None:
    axes = [axis for axis in range(len(shape)) if axis != head.batch_axis]
    if head.task == "classification":
        return max(axes, key=shape.__getitem__, default=None)
    if head.task == "text":
        return -1
    return None if len(axes) < 3 else -1 if head.channels_last else -3


def _evenly(values: Array) -> float:
    """The weight at which an error as large as the values costs 1."""
    energy = float(np.square(values[np.isfinite(values)], dtype=np.float64).sum())
    return 1 / energy**0.5 if energy else 0.0


def _of_parts(graph: Graph, tensors: Tensors) -> dict[str, Array]:
    """Each part of each output counts alike, whatever its size."""
    ends = [value for value in comparable_tensors(graph) if is_activation(value)]
    weights = {v.name: np.full_like(tensors[v.name], _evenly(tensors[v.name])) for v in ends}
    for part in (part for part in output_parts(graph) if part.output in weights):
        whole = tensors[part.output]
        places = part.take(np.arange(whole.size).reshape(whole.shape))
        weights[part.output].flat[places.ravel()] = _evenly(part.take(whole))
    return weights


def _of_classes(scores: Array, axis: int, activation: str) -> Array:
    if activation == "none":
        chances = softmax(scores / np.float32(_TEMPERATURE), axis)
        return np.asarray(np.sqrt(chances * (1 - chances)))
    return np.asarray(1 / np.sqrt(np.maximum(scores, _LEAST_CHANCE)))


def _weigh_level(head: Head, level: Level, raw: Tensors, weights: Tensors) -> float:
    """Fill in the level's weights, and return the sum of its scores."""
    assert head.coding is not None
    layout = level.raw_layout()
    values, into = (
        {role: columns.read(side, level.per_cell, level.cells) for role, columns in layout.items()}
        for side in (raw, weights)
    )
    classes = class_scores(head.coding, values["classes"], "raw")
    present = sigmoid(values["objectness"]) if "objectness" in values else np.float32(1)
    scores = classes * present
    if head.background is not None:
        scores[..., head.background] = 0
    best = scores.max(2, keepdims=True)
    into["classes"][...] = np.sqrt(scores * (1 - classes))
    if "objectness" in values:
        into["objectness"][...] = np.sqrt(best * (1 - present))
    for role in values.keys() & {"keypoints", "coefficients", "angle"}:
        into[role][...] = np.sqrt(best / values[role].shape[2]) / max(
            float(values[role].std()), 1e-6
        )

    likeliest = np.argsort(-best.ravel())[:_MOST_CANDIDATES]
    anchor, cell = np.divmod(likeliest, level.cells)
    candidates, box = Candidates(head.coding, level, anchor, cell), values["box"][anchor, cell]
    corners = candidates.boxes(box, "raw")
    sizes = np.tile(np.maximum(corners[:, 2:] - corners[:, :2], 1), 2)
    for column, nudge in enumerate(_STEP * np.eye(box.shape[1], dtype=np.float32)):
        slopes = (candidates.boxes(box + nudge, "raw") - corners) / sizes / _STEP
        size = np.sqrt(best[anchor, cell, 0] * np.square(slopes).sum(1))
        into["box"][anchor, cell, column] = _BOX_WEIGHT * size
    return float(best.sum())

"""Decode a model's outputs into a compact prediction for each input."""

from collections.abc import Iterator, Sequence

import numpy as np

from qopt.errors import QoptError, some_names
from qopt.graph.core import Array
from qopt.tasks.detections import Thresholds, from_levels, from_list
from qopt.tasks.formulas import sigmoid, softmax
from qopt.tasks.head import DETECTION_TASKS, Head, Tensors
from qopt.tasks.predictions import (
    Classes,
    DenseMap,
    Embedding,
    Keypoints,
    Parts,
    Prediction,
    Raster,
    Segments,
    Size,
    Text,
)

_FOR_MAP = Thresholds()
_SAMPLED_SIDE = 48  # of the grid on which a segmentation keeps its probabilities
_KEPT_PER_STEP = 4  # of a text model's classes
_SMALLEST_PROBABILITY = 1e-30


def decode(
    head: Head, outputs: Tensors, thresholds: Thresholds = _FOR_MAP, input_size: Size | None = None
) -> list[Prediction]:
    """A prediction for each input of one run, in the pixels of the model's input.

    An unknown model's run gives one prediction, since its outputs need not follow the batch.
    `input_size` is only needed where the model's own is free and a map is smaller than it.
    """
    if missing := [name for name in head.outputs if name not in outputs]:
        raise QoptError(
            f"the model does not give {some_names(missing)}",
            "compare models that have the same outputs",
        )
    if head.task == "unknown":
        parts = (m.part.take(np.asarray(outputs[m.part.output])) for m in head.measured)
        return [Parts(tuple(parts))]
    inputs = _by_input(outputs, head.outputs, head.batch_axis)
    if head.task not in DETECTION_TASKS:
        size = input_size or head.input_size
        return [_plain(head, [one[name] for name in head.outputs], size) for one in inputs]
    if head.selection or not head.levels:
        return [from_list(head, one, thresholds) for one in inputs]
    return [from_levels(head, one, thresholds) for one in inputs]


def _by_input(tensors: Tensors, names: Sequence[str], axis: int | None) -> Iterator[Tensors]:
    if axis is None:
        yield tensors
        return
    for rows in zip(*(np.moveaxis(tensors[name], axis, 0) for name in names), strict=True):
        yield dict(zip(names, rows, strict=True))


def _plain(head: Head, arrays: list[Array], size: Size | None) -> Prediction:
    if head.family == "simcc":
        assert size
        return _simcc(arrays[0].astype(np.float32), arrays[1].astype(np.float32), size)
    values = arrays[0].astype(np.float32)
    if head.task == "classification":
        if head.activation != "none":
            values = np.log(np.maximum(values, _SMALLEST_PROBABILITY))
        return Classes(np.nan_to_num(values.ravel(), nan=-1e4, posinf=1e4, neginf=-1e4))
    if head.task == "embedding":
        values = np.atleast_1d(values.squeeze())
        return Embedding(values.reshape(-1, values.shape[-1]))
    if head.task == "text":
        return _text(head, values)
    maps = values[None] if values.ndim == 2 else values
    maps = np.moveaxis(maps, 2, 0) if head.channels_last else maps
    height, width = size or maps.shape[1:]
    if head.task == "keypoints":
        return _heatmap_peaks(maps, (height, width))
    if head.task == "segmentation":
        return _segments(head, maps, (height, width))
    values = maps[0] if head.task == "depth" else np.moveaxis(maps, 0, 2)
    return DenseMap(Raster(values, (0, 0, width, height)))


def _simcc(across: Array, down: Array, size: Size) -> Keypoints:
    x = across.argmax(1) * size[1] / across.shape[1]
    y = down.argmax(1) * size[0] / down.shape[1]
    return Keypoints(np.stack([x, y, np.minimum(across.max(1), down.max(1))], axis=1), max(size))


def _heatmap_peaks(maps: Array, size: Size) -> Keypoints:
    """Each peak moves a quarter of a cell towards its higher neighbour, as is usual."""
    count, rows, columns = maps.shape
    y, x = np.divmod(maps.reshape(count, -1).argmax(1), columns)
    each, padded = np.arange(count), np.pad(maps, ((0, 0), (1, 1), (1, 1)), "reflect")
    right = np.sign(padded[each, y + 1, x + 2] - padded[each, y + 1, x]) / 4
    down = np.sign(padded[each, y + 2, x + 1] - padded[each, y, x + 1]) / 4
    points = [(x + right) * size[1] / columns, (y + down) * size[0] / rows, maps[each, y, x]]
    return Keypoints(np.stack(points, axis=1), max(size))


def _segments(head: Head, maps: Array, size: Size) -> Segments:
    rectangle = (0, 0, size[1], size[0])
    if head.activation == "argmax":
        return Segments(Raster(maps[0].astype(np.int16), rectangle))
    if len(maps) == 1:
        foreground = maps if head.activation == "sigmoid" else sigmoid(maps)
        maps = np.concatenate([1 - foreground, foreground])
        activated = True
    else:
        activated = head.activation != "none"
    down, across = (-(-side // _SAMPLED_SIDE) for side in maps.shape[1:])
    sample = maps[:, down // 2 :: down, across // 2 :: across].reshape(len(maps), -1).T
    classes = Raster(maps.argmax(0).astype(np.int16), rectangle)
    return Segments(classes, sample.copy() if activated else softmax(sample))


def collapse(head: Head, path: Array) -> tuple[int, ...]:
    """CTC's rule: repeats merge, and then blanks drop out. So do spaces at either end."""
    changes = np.diff(path, prepend=-1) != 0
    symbols = path[changes & (path != head.background)].tolist()
    inked = [index for index, symbol in enumerate(symbols) if head.class_name(symbol) != " "]
    return tuple(symbols[inked[0] : inked[-1] + 1]) if inked else ()


def _text(head: Head, values: Array) -> Text:
    left = values if head.activation == "softmax" else softmax(values)
    steps, best, probabilities = np.arange(len(left)), [], []
    for _ in range(min(_KEPT_PER_STEP, left.shape[1])):
        best.append(left.argmax(1))
        probabilities.append(left[steps, best[-1]])
        left[steps, best[-1]] = -1
    symbols = collapse(head, best[0])
    text = "".join(head.class_names[s] if head.class_names else f"[{s}]" for s in symbols)
    return Text(symbols, text, np.stack(best, axis=1), np.stack(probabilities, axis=1))

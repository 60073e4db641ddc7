"""Test a guess at a detector's head against what its decoding part computes.

The guess says what each candidate's box, scores and so on must be. It stands if all of them turn
up in the outputs, and nothing else does. Where they turn up is how the outputs are then read.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from qopt.graph.core import Array
from qopt.tasks import formulas
from qopt.tasks.formulas import BOX_FORMS, Candidates
from qopt.tasks.geometry import centres_and_sizes
from qopt.tasks.head import Columns, Head, Layout, Level, Tensors
from qopt.tasks.recognition.probe import Probe

_JOINED_ORDERS = ("ack", "cak", "kac", "kca")
_QUICK_ROWS = 48  # of each level, enough to refute a guess; finished boxes are then all checked
_SELECTED_ROWS = 8

Expected = dict[str, dict[str, Array]]  # by role, then by form with the most decoded first


def prove(head: Head, probe: Probe) -> Head | None:
    """The head with the layouts of its outputs, or None if it does not explain them."""
    layouts = _layouts(head, probe, _QUICK_ROWS)
    if layouts and replace(head, layouts=layouts).decoded:
        layouts = _layouts(head, probe, None)
    if not layouts:
        return None
    form = layouts[0]["classes"].form
    head = replace(head, layouts=layouts)
    assert head.coding
    head = replace(
        head, proved=head.decoded, activation="none" if form == "raw" else head.coding.scores
    )
    if probe.selection:
        return _with_selection(head, probe) if head.proved else None
    batched = all(array.shape[:1] == (probe.batch,) for array in probe.outputs.values())
    return head if batched else replace(head, batch_axis=None)


def _tables(head: Head, index: int, tensors: Tensors) -> Iterator[Columns]:
    """Each way to see one of the tensors as a table with the rows of this level."""
    counts = [level.per_cell * level.cells for level in head.levels]
    anchored = any(level.per_cell > 1 for level in head.levels)
    orders = _JOINED_ORDERS if anchored else ("ack", "kac")
    for name, array in tensors.items():
        if array.size and array.size % sum(counts) == 0:
            width = array.size // sum(counts)
            for order in orders:
                yield Columns(name, order, width, 0, width, first_row=sum(counts[:index]))
        if array.size and array.size % counts[index] == 0:
            width = array.size // counts[index]
            for order in (*orders, "akc") if anchored else orders:
                yield Columns(name, order, width, 0, width)


def _expected(head: Head, level: Level, raw: Tensors, anchor: Array, cell: Array) -> Expected:
    assert head.coding
    assert head.input_size
    coding, chosen = head.coding, Candidates(head.coding, level, anchor, cell)
    values = {
        role: columns.read(raw, level.per_cell, level.cells)[anchor, cell]
        for role, columns in level.raw_layout().items()
    }
    forms: Expected = {role: {} for role in values}
    scores = formulas.class_scores(coding, values["classes"], "raw")
    if "objectness" in values:
        forms["objectness"]["sigmoid"] = formulas.sigmoid(values["objectness"])
        forms["classes"]["product"] = scores * forms["objectness"]["sigmoid"]
    forms["classes"][coding.scores] = scores
    angle = None
    if "angle" in values:
        angle = formulas.angles(coding, values["angle"], "raw")
        if coding.angle == "sigmoid":
            forms["angle"]["radians"] = angle[:, None]
    if head.keypoint_shape:
        points = chosen.keypoints(values["keypoints"], head.keypoint_shape)
        forms["keypoints"]["pixels"] = points.reshape(len(points), -1)
    boxes = chosen.boxes(values["box"], "raw", angle)
    forms["box"] = {form: formulas.from_corners(boxes, form, head.input_size) for form in BOX_FORMS}
    if coding.box == "yolov5":
        forms["box"]["sigmoid"] = formulas.sigmoid(values["box"])
    elif coding.bins > 1:
        forms["box"]["distances"] = formulas.distances(coding, values["box"])
        forms["box"]["pixel-distances"] = forms["box"]["distances"] * np.tile(level.step, 2)
    return {role: forms[role] | {"raw": values[role]} for role in values}


def _find(table: Array, wanted: Array, tolerance: float) -> Iterator[int]:
    """Each column of the table at which the wanted columns start."""
    count, allowed = wanted.shape[1], tolerance * np.abs(wanted).max(0)
    if count <= table.shape[1]:
        first_row = table[0, : table.shape[1] - count + 1]
        for start in np.flatnonzero(np.abs(first_row - wanted[0, 0]) <= allowed[0]):
            if (np.abs(table[:, start : start + count] - wanted) <= allowed).all():
                yield int(start)


def _layouts(head: Head, probe: Probe, most_rows: int | None) -> tuple[Layout, ...] | None:
    layouts, explained = [], set()
    for index, level in enumerate(head.levels):
        rows = np.random.default_rng(0).permutation(level.per_cell * level.cells)[:most_rows]
        anchor, cell = np.divmod(rows, level.cells)
        expected = _expected(head, level, probe.raw, anchor, cell)
        scores = next(iter(expected["classes"].values()))
        # Some exports add a column that only serves to skip cells.
        gates = {"best": scores.max(1, keepdims=True), "ones": np.ones((len(rows), 1))}
        gates["sum"] = scores.sum(1, keepdims=True).clip(0, 1)
        found: dict[tuple[str, str], Columns] = {}
        for columns in _tables(head, index, probe.dense):
            view = columns.read(probe.dense, level.per_cell, level.cells)
            table, covered = view[anchor, cell], np.zeros(columns.width, bool)
            for role, forms in (expected | {"gate": gates}).items():
                for form, wanted in forms.items():
                    for start in _find(table, wanted, probe.tolerance):
                        stop = start + wanted.shape[1]
                        covered[start:stop] = True
                        found[role, form] = replace(columns, start=start, stop=stop, form=form)
            if covered.all():
                explained.add(columns.tensor)
        layout = {}
        for role, forms in expected.items():
            if places := [found[role, form] for form in forms if (role, form) in found]:
                layout[role] = places[0]
            elif role != "objectness" or ("classes", "product") not in found:
                return None
        layouts.append(layout)
    if len({tuple(sorted((r, c.form) for r, c in layout.items())) for layout in layouts}) > 1:
        return None
    return tuple(layouts) if probe.selection or explained == set(probe.dense) else None


def anchors_from_boxes(head: Head, probe: Probe) -> Iterator[tuple[Level, ...]]:
    """The levels with anchors that are read off the boxes which raw tensors of zeros give."""
    for form, order, last in product(BOX_FORMS, (*_JOINED_ORDERS, "akc"), (False, True)):
        levels: list[Level] = []
        source = None
        for index, level in enumerate(head.levels):
            tables = [t for t in _tables(head, index, probe.at_zero) if t.order == order]
            # A grid of one cell fits almost anything, so stay with the tensor that has fitted.
            for table in sorted(tables, key=lambda table: table.tensor != source):
                start = table.width - 4 if last else 0
                columns = replace(table, start=start, stop=start + 4, form=form)
                if table.width >= 4 and (fitted := _anchored(head, level, columns, probe)):
                    levels.append(fitted)
                    source = table.tensor
                    break
            else:
                break
        else:
            yield tuple(levels)


def _anchored(head: Head, level: Level, columns: Columns, probe: Probe) -> Level | None:
    assert head.coding
    assert head.input_size
    values = columns.read(probe.at_zero, level.per_cell, level.cells).reshape(-1, 4)
    boxes = formulas.to_corners(values.astype(np.float64), columns.form, head.input_size)
    centres, sizes = centres_and_sizes(boxes.reshape(level.per_cell, level.cells, 4))
    step = centres[0, -1] / (np.array(level.grid[::-1]) - 0.5)
    spans = step * level.grid[::-1] / head.input_size[::-1]
    uniform = np.abs(sizes - sizes[:, :1]).max() <= probe.tolerance * max(head.input_size)
    if not (uniform and sizes.min() > 0 and (spans > 0.75).all() and (spans < 2).all()):
        return None
    anchors = tuple((round(w, 3), round(h, 3)) for w, h in np.median(sizes, axis=1).tolist())
    if head.coding.box == "ssd":
        level = replace(level, step=(round(float(step[0]), 4), round(float(step[1]), 4)))
    return replace(level, anchors=anchors)


def _with_selection(head: Head, probe: Probe) -> Head | None:
    """Find the columns of a list of detections: each of its rows must be one of the candidates."""
    assert head.input_size
    levels = [
        _expected(head, level, probe.raw, *np.divmod(np.arange(count), level.cells))
        for level in head.levels
        for count in [level.per_cell * level.cells]
    ]
    candidates = {
        role: np.concatenate([next(iter(level[role].values())) for level in levels])
        for role in levels[0]
        if role != "objectness"
    }
    for name, array in probe.outputs.items():
        batched = array.ndim > 2
        if array.ndim < 2 or array.shape[-1] < 4 or not array.size:
            continue
        if not batched and probe.batch > 1:
            continue
        count = array.shape[-2]
        ones = {n: a[0] if batched else a for n, a in probe.outputs.items() if a.ndim}
        tables = {
            n: a.reshape(count, -1)[:_SELECTED_ROWS].astype(np.float64)
            for n, a in ones.items()
            if a.size and a.size % count == 0
        }
        for start, form in product(range(min(array.shape[-1] - 3, 4)), BOX_FORMS):
            box = Columns(name, "ack", array.shape[-1], start, start + 4, form)
            if layout := _selected_layout(head, box, tables, candidates, probe.tolerance):
                axis = 0 if batched else None
                return replace(head, layouts=(layout,), selection=probe.selection, batch_axis=axis)
    return None


def _selected_layout(
    head: Head, box: Columns, tables: Tensors, candidates: dict[str, Array], tolerance: float
) -> Layout | None:
    assert head.input_size
    limits = np.tile(head.input_size[::-1], 2)
    given = formulas.to_corners(box.read(tables)[0], box.form, head.input_size)
    # Both are clipped, since the graph may have clipped its own.
    apart = np.abs(given.clip(0, limits)[:, None] - candidates["box"].clip(0, limits)).max(-1)
    same_box = apart <= tolerance * limits.max()
    if not same_box.any(1).all():
        return None
    singles = [
        (Columns(name, "ack", table.shape[1], column, column + 1, "selected"), table[:, column])
        for name, table in tables.items()
        for column in range(table.shape[1])
    ]
    labels = [single for single in singles if np.isin(single[1], range(head.classes)).all()]
    for (label, numbers), (score, values) in product(labels, singles):
        errors = np.abs(candidates["classes"][:, numbers.astype(int)].T - values[:, None])
        errors[~same_box] = np.inf
        if errors.min(1).max() > tolerance:
            continue
        layout, rows = {"box": box, "label": label, "classes": score}, errors.argmin(1)
        for role in candidates.keys() - layout.keys():
            wanted = candidates[role][rows]
            for name, table in tables.items():
                for start in _find(table, wanted, tolerance):
                    stop = start + wanted.shape[1]
                    layout[role] = Columns(name, "ack", table.shape[1], start, stop, "selected")
        if candidates.keys() <= layout.keys():
            return layout
    return None

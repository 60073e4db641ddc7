"""Write named operands as one opset spells them: the reverse of `operands`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qopt.graph.core import Value
from qopt.graph.dims import Free, Undecided
from qopt.graph.operands import AXIS_OF_FIRST_INPUT, GRID_MODES, UNRESOLVED_PAD, WINDOWED
from qopt.graph.protos import DTYPE_CODES
from qopt.graph.schemas import SOFTMAXES

Values = dict[str, Any]


class Unbuildable(Exception):
    """The node cannot be written in this model; the message says what it needs."""


def spell(kind: str, values: Values, first: Value | None, opset: int) -> str:
    """Adapt `values` in place, and return the operator's name in this opset."""
    for name, value in values.items():
        listed = isinstance(value, Value) and value.const is not None and value.const.ndim == 1
        if listed and name in ("axes", "steps", "scales", "sizes", "split") and value.const.size:
            values[name] = value.const.tolist()
    if opset < 11 and first is not None and first.shape is not None:
        _count_axes_from_front(kind, values, len(first.shape))
    adapter = _reduction if kind.startswith("Reduce") else _ADAPTERS.get(kind)
    if adapter:
        adapter(values, first, opset)
    return "Upsample" if kind == "Resize" and opset < 10 else kind


def _count_axes_from_front(kind: str, values: Values, rank: int) -> None:
    if isinstance(axes := values.get("axes"), list):
        rank += len(axes) if kind == "Unsqueeze" else 0
        values["axes"] = [axis + rank if axis < 0 else axis for axis in axes]
    if kind in AXIS_OF_FIRST_INPUT and values.get("axis", 0) < 0:
        values["axis"] += rank


def _window(values: Values, first: Value | None, opset: int) -> None:
    if values.get("auto_pad", "NOTSET") == "NOTSET":
        values.pop("auto_pad", None)
    if "auto_pad" in values or "output_shape" in values:
        if any(pad != UNRESOLVED_PAD for pad in values.pop("pads", ())):
            raise Undecided
    elif values.get("pads") == [UNRESOLVED_PAD]:
        raise Undecided
    if all(dilation == 1 for dilation in values.get("dilations", ())) and "w" not in values:
        values.pop("dilations", None)


def _reduction(values: Values, first: Value | None, opset: int) -> None:
    if isinstance(values.get("axes"), list) and not values["axes"]:
        del values["axes"]


def _slice(values: Values, first: Value | None, opset: int) -> None:
    steps = values.get("steps")
    if opset < 10 and isinstance(steps, list) and set(steps) == {1}:
        del values["steps"]
    elif opset >= 10 and steps is None and isinstance(values.get("starts"), list):
        values["steps"] = [1] * len(values["starts"])  # some importers want all four


def _split(values: Values, first: Value | None, opset: int) -> None:
    if opset < 18:
        values.pop("num_outputs", None)


def _reshape(values: Values, first: Value | None, opset: int) -> None:
    """Write free dimensions as 0 (copy) where they stay in place, and one other as -1."""
    shape = values.get("shape")
    if not values.get("allowzero"):
        values.pop("allowzero", None)
    if not isinstance(shape, list) or not any(isinstance(size, Free) for size in shape):
        return
    before = (first.shape if first else None) or ()
    sizes = [
        (0 if before[axis : axis + 1] == (size,) else -1) if isinstance(size, Free) else size
        for axis, size in enumerate(shape)
    ]
    if sizes.count(-1) > 1 or "allowzero" in values:
        raise Undecided
    values["shape"] = sizes


def _resize(values: Values, first: Value | None, opset: int) -> None:
    if opset >= 11:
        if values.get("nearest_mode") == "opset10":
            raise Unbuildable("opset 10, which rounds in its own way when it shrinks")
        if opset < 13:
            for name in ("roi", "scales"):
                values.setdefault(name, np.zeros(0, np.float32))
        return
    scales, rounding = values.get("scales"), values.pop("nearest_mode", None)
    grows = isinstance(scales, list) and min(scales) >= 1
    rounds_alike = rounding == "opset10" or (rounding == "floor" and grows)
    if values.pop("coordinate_transformation_mode", None) != "asymmetric" or not (
        values.get("mode", "nearest") == "linear" or rounds_alike
    ):
        raise Unbuildable("opset 11 for this kind of Resize")


def _softmax(values: Values, first: Value | None, opset: int) -> None:
    axis, shape = values.setdefault("axis", -1), first.shape if first else None
    flatten = values.pop("flatten", 0)
    if axis == -1 or (shape is not None and all(size == 1 for size in shape[axis:][1:])):
        if opset < 11 and shape is not None:
            values["axis"] = axis % len(shape)
    elif flatten and opset >= 13:
        raise Unbuildable("an opset before 13 for a Softmax over several axes")
    elif not flatten and opset < 13:
        raise Unbuildable("opset 13 for a Softmax over an inner axis")


def _cast(values: Values, first: Value | None, opset: int) -> None:
    if isinstance(to := values.get("to"), str):
        if to not in DTYPE_CODES:
            raise Unbuildable(f"a type such as 'float32', not {to!r}")
        values["to"] = DTYPE_CODES[to]


def _pad(values: Values, first: Value | None, opset: int) -> None:
    fill = values.get("constant_value")
    if isinstance(fill, int | float) and fill == 0:
        del values["constant_value"]
    if values.get("mode") == "wrap" and opset < 19:
        raise Unbuildable("opset 19 for Pad in wrap mode")


def _top_k(values: Values, first: Value | None, opset: int) -> None:
    if opset >= 10 and isinstance(values.get("k"), int):
        values["k"] = [values["k"]]


def _grid_sample(values: Values, first: Value | None, opset: int) -> None:
    if opset < 20 and "mode" in values:
        old = {new: old for old, new in GRID_MODES.items()}
        values["mode"] = old.get(values["mode"], values["mode"])


def _roi_align(values: Values, first: Value | None, opset: int) -> None:
    if opset < 16 and values.pop("coordinate_transformation_mode", None) != "output_half_pixel":
        raise Unbuildable("opset 16 for RoiAlign in half_pixel mode")


def _dft(values: Values, first: Value | None, opset: int) -> None:
    values.setdefault("axis", -2)


_ADAPTERS: dict[str, Callable[[Values, Value | None, int], None]] = {
    **dict.fromkeys(WINDOWED, _window),
    **dict.fromkeys(SOFTMAXES, _softmax),
    "Cast": _cast,
    "DFT": _dft,
    "GridSample": _grid_sample,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Slice": _slice,
    "Split": _split,
    "TopK": _top_k,
}

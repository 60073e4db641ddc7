"""Read a node's operands by name, the same in every opset.

Defaults are filled in, axes count from the front, and padding is explicit.
Whatever `read` gives, `Builder.op` takes back with the same meaning.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from qopt.graph.core import Node, Value
from qopt.graph.dims import Free, is_fixed
from qopt.graph.protos import attribute_values, dtype_name, is_plain
from qopt.graph.schemas import (
    SOFTMAXES,
    input_names,
    operand_of_attribute,
    schema_defaults,
    schema_of,
    signature,
)

# Stands for each pad that auto_pad only settles when the model runs.
UNRESOLVED_PAD = Free.anonymous("auto_pad")
WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool", "DeformConv")
AXIS_OF_FIRST_INPUT = frozenset(
    "ArgMax ArgMin Concat CumSum Flatten Gather GatherElements Hardmax LayerNormalization "  # noqa: SIM905
    "LogSoftmax LpNormalization RMSNormalization ScatterElements Softmax Split TopK".split()
)
GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}  # before and from opset 20
_FLOAT_MAX = float(np.finfo(np.float32).max)


@dataclass(slots=True)
class Operands:
    values: dict[str, Any]
    defaults: dict[str, Any]
    rank: int | None  # that axes refer to

    def fill(self, name: str, default: Any) -> None:
        self.defaults[name] = default
        if self.values[name] is None:
            self.values[name] = default

    def is_default(self, name: str) -> bool:
        value = self.values[name]
        return value is None or (
            not isinstance(value, np.ndarray) and value == self.defaults.get(name)
        )

    def from_front(self, axes: Any) -> Any:
        if self.rank is None or not isinstance(axes, int | list):
            return axes
        if isinstance(axes, list):
            return [self.from_front(axis) for axis in axes]
        return axes + self.rank if axes < 0 else axes


def read(node: Node, opset: int) -> Operands | None:
    """The node's operands, or None for an operator that is not standard in this opset."""
    if "operands" not in node.memo:
        node.memo["operands"] = _read(node, opset)
    operands: Operands | None = node.memo["operands"]
    return operands


def _read(node: Node, opset: int) -> Operands | None:
    named = signature(node.kind)
    if named is None or schema_of(node.op, opset) is None:
        return None
    values = dict(_defaults(node.op, node.kind, opset))
    for name, value in attribute_values(node).items() if node.attributes else ():
        values[operand_of_attribute(node.op, name)] = value
    names = input_names(node.op, opset)
    for name, given in zip(names, node.inputs, strict=False):
        values[name] = given
        numbers = given.const if given and name in named.settings else None
        if given and numbers is not None and is_plain(given.dtype):
            # The standard wants a scalar or a vector; onnxruntime reads some in any shape.
            values[name] = (numbers.ravel() if numbers.ndim > 1 else numbers).tolist()
    if named.variadic:
        values[names[-1]] = list(node.inputs[len(names) - 1 :])
    ranked = node.outputs if node.kind == "Unsqueeze" else node.inputs
    shape = ranked[0].shape if ranked and ranked[0] else None
    operands = Operands(values, dict(named.defaults), None if shape is None else len(shape))
    if node.kind in AXIS_OF_FIRST_INPUT:
        values["axis"] = operands.from_front(values["axis"])
        operands.defaults["axis"] = operands.from_front(named.defaults.get("axis"))
    if "axes" in values:
        values["axes"] = operands.from_front(values["axes"])
    adapter = _reduction if node.kind.startswith("Reduce") else _ADAPTERS.get(node.kind)
    if adapter:
        adapter(operands, node, opset)
    return operands


@cache
def _defaults(op: str, kind: str, opset: int) -> dict[str, Any]:
    named = signature(kind)
    assert named is not None
    stated = {operand_of_attribute(op, n): value for n, value in schema_defaults(op, opset).items()}
    return dict.fromkeys(named.inputs) | named.defaults | stated


def _shape(value: Value | None) -> Any:
    return value.shape if value else None


def _scalar(setting: Any) -> Any:
    return setting[0] if isinstance(setting, list) and len(setting) == 1 else setting


def _window(operands: Operands, node: Node, opset: int) -> None:
    values = operands.values
    weights = _shape(values.get("w"))
    if weights is not None and is_fixed(weights[2:]):
        operands.fill("kernel_shape", list(weights[2:]))
    if values["kernel_shape"] is None:
        values["pads"] = values["pads"] or [UNRESOLVED_PAD]
        return
    rank = len(values["kernel_shape"])
    operands.fill("strides", [1] * rank)
    operands.fill("dilations", [1] * rank)
    operands.fill("pads", [0] * 2 * rank)
    if node.kind == "ConvTranspose":
        operands.fill("output_padding", [0] * rank)
    if values.get("output_shape") is not None:
        pads = _padding_to_output_shape(values, node)
        values["pads"] = pads or [UNRESOLVED_PAD] * 2 * rank
        if pads:
            values.update(output_shape=None, auto_pad="NOTSET")
    elif values.get("auto_pad") == "VALID":
        values.update(auto_pad="NOTSET", pads=[0] * 2 * rank)
    elif values.get("auto_pad", "NOTSET") != "NOTSET":
        pads = _same_padding(values, node)
        values["pads"] = pads or [UNRESOLVED_PAD] * 2 * rank
        if pads:
            values["auto_pad"] = "NOTSET"


def _same_padding(values: dict[str, Any], node: Node) -> list[int] | None:
    """SAME padding as numbers, in the cases where runtimes agree on them."""
    shape = _shape(node.inputs[0])
    if any(dilation != 1 for dilation in values["dilations"]):
        return None
    totals = []
    for axis, (size, step) in enumerate(
        zip(values["kernel_shape"], values["strides"], strict=True)
    ):
        if node.kind == "ConvTranspose":
            if size < step or values["output_padding"][axis]:
                return None
            total = size - step
        elif step == 1:
            total = size - 1
        elif shape is None or isinstance(shape[axis + 2], Free):
            return None
        else:
            total = size - 1 - (shape[axis + 2] - 1) % step
        if total < -1:
            return None
        totals.append(max(total, 0))
    return _halves(values, totals)


def _padding_to_output_shape(values: dict[str, Any], node: Node) -> list[int] | None:
    """What a ConvTranspose crops to give its `output_shape`, if that is all that it does."""
    shape, wanted = _shape(node.inputs[0]), values["output_shape"]
    if shape is None or not is_fixed(shape[2:]) or len(wanted) != len(shape) - 2:
        return None
    parts = (values[name] for name in ("kernel_shape", "strides", "dilations", "output_padding"))
    totals = [
        (size - 1) * step + (kernel - 1) * dilation + 1 + extra - goal
        for size, goal, kernel, step, dilation, extra in zip(shape[2:], wanted, *parts, strict=True)
    ]
    return _halves(values, totals) if min(totals) >= 0 else None


def _halves(values: dict[str, Any], totals: list[int]) -> list[int]:
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return small + large if values["auto_pad"] == "SAME_UPPER" else large + small


def _reduction(operands: Operands, node: Node, opset: int) -> None:
    values = operands.values
    if isinstance(values["axes"], Value):
        return
    if values["axes"]:
        values.update(axes=sorted(set(values["axes"])), noop_with_empty_axes=0)
    elif values["noop_with_empty_axes"]:
        values["axes"] = []
    else:
        values["axes"] = None
    if operands.rank is not None:
        operands.fill("axes", list(range(operands.rank)))


def _slice(operands: Operands, node: Node, opset: int) -> None:
    values = operands.values
    starts = values["starts"]
    count = len(starts) if isinstance(starts, list) else (_shape(starts) or [None])[0]
    if not isinstance(count, int):
        return
    operands.fill("axes", list(range(count)))
    operands.fill("steps", [1] * count)
    parts = [values[name] for name in ("starts", "ends", "axes", "steps")]
    shape = _shape(node.inputs[0])
    if shape is None or not all(isinstance(part, list) and len(part) == count for part in parts):
        return
    bounds = [
        _clamped(start, end, step, shape[axis])
        if 0 <= axis < len(shape) and isinstance(shape[axis], int)
        else (start, end)
        for start, end, axis, step in zip(*parts, strict=True)
    ]
    values.update(starts=[start for start, _ in bounds], ends=[end for _, end in bounds])


def _clamped(start: int, end: int, step: int, size: int) -> tuple[int, int]:
    if step < 0 and end in (2**31 - 1, 2**63 - 1):
        end = -size - 1  # onnxruntime reads the largest end as "all the way"
    start, end = (start + size if start < 0 else start), (end + size if end < 0 else end)
    if step > 0:
        return min(max(start, 0), size), min(max(end, 0), size)
    # -1 would mean the last element, so "before the first" stays negative enough.
    return min(max(start, 0), size - 1), min(end, size - 1) if end >= 0 else -size - 1


def _split(operands: Operands, node: Node, opset: int) -> None:
    values, shape = operands.values, _shape(node.inputs[0])
    if values["split"] in (None, []) and shape and isinstance(size := shape[values["axis"]], int):
        part = -(-size // len(node.outputs))
        sizes = [max(0, min(part, size - part * index)) for index in range(len(node.outputs))]
        values.update(split=None, num_outputs=None)
        operands.fill("split", sizes)
    elif values["split"] is None:
        values["num_outputs"] = len(node.outputs)


def _squeeze(operands: Operands, node: Node, opset: int) -> None:
    shape = _shape(node.inputs[0])
    if operands.values["axes"] == []:
        operands.values["axes"] = None  # as onnxruntime reads it
    if is_fixed(shape):
        operands.fill("axes", [axis for axis, size in enumerate(shape) if size == 1])


def _transpose(operands: Operands, node: Node, opset: int) -> None:
    if operands.rank is not None:
        operands.fill("perm", list(range(operands.rank))[::-1])


def _spread(amounts: list[Any], axes: list[int], rank: int, elsewhere: Any) -> list[Any]:
    by_axis = dict(zip(axes, amounts, strict=False))
    return [by_axis.get(axis, elsewhere) for axis in range(rank)]


def _pad(operands: Operands, node: Node, opset: int) -> None:
    values, rank = operands.values, operands.rank
    values["constant_value"] = _scalar(values["constant_value"])
    if values["constant_value"] == []:
        values["constant_value"] = None
    operands.fill("constant_value", 0)
    pads, axes = values["pads"], values["axes"]
    if isinstance(pads, list) and isinstance(axes, list) and rank is not None:
        before, after = pads[: len(axes)], pads[len(axes) :]
        values.update(
            pads=_spread(before, axes, rank, 0) + _spread(after, axes, rank, 0), axes=None
        )


def _resize(operands: Operands, node: Node, opset: int) -> None:
    values, shape = operands.values, _shape(node.inputs[0])
    if opset < 11:
        scales = values["scales"]
        grows = node.op == "Upsample" or (isinstance(scales, list) and min(scales) >= 1)
        values["coordinate_transformation_mode"] = "asymmetric"
        # Opset 10 rounds down where it enlarges and up where it shrinks.
        values["nearest_mode"] = "floor" if grows else "opset10"
    for name in ("roi", "scales", "sizes"):
        if values[name] == []:
            values[name] = None
    if values["coordinate_transformation_mode"] != "tf_crop_and_resize":
        values["roi"] = None
    unused = {"nearest": ["cubic_coeff_a"], "linear": ["cubic_coeff_a", "nearest_mode"]}
    for name in unused.get(values["mode"], ["nearest_mode"]):
        values[name] = operands.defaults[name]
    axes = values["axes"]
    if axes is None or shape is None or values["roi"] is not None:
        return
    if isinstance(values["scales"], list):
        values.update(scales=_spread(values["scales"], axes, len(shape), 1.0), axes=None)
    elif isinstance(values["sizes"], list) and values["keep_aspect_ratio_policy"] == "stretch":
        sizes = dict(zip(axes, values["sizes"], strict=False))
        values.update(sizes=[sizes.get(axis, size) for axis, size in enumerate(shape)], axes=None)


def _clip(operands: Operands, node: Node, opset: int) -> None:
    wide = node.inputs[0] is not None and dtype_name(node.inputs[0].dtype) == "float64"
    for name, sign in (("min", -1), ("max", 1)):
        bound = _scalar(operands.values[name])
        unbounded = isinstance(bound, float) and sign * bound >= (np.inf if wide else _FLOAT_MAX)
        operands.values[name] = None if unbounded else bound


def _softmax(operands: Operands, node: Node, opset: int) -> None:
    # Before opset 13 it works on all axes from `axis` on, as if they were one.
    axis, shape = operands.values["axis"], _shape(node.inputs[0])
    single = axis == -1 or (shape is not None and all(size == 1 for size in shape[axis + 1 :]))
    operands.values["flatten"] = int(opset < 13 and not single)


def _batch_norm(operands: Operands, node: Node, opset: int) -> None:
    if opset < 14:
        operands.values["training_mode"] = int(len(node.results) > 1)
    if not operands.values["training_mode"]:
        operands.values["momentum"] = operands.defaults["momentum"]


def _cast(operands: Operands, node: Node, opset: int) -> None:
    operands.values["to"] = dtype_name(operands.values["to"])


def _top_k(operands: Operands, node: Node, opset: int) -> None:
    operands.values["k"] = _scalar(operands.values["k"])


def _grid_sample(operands: Operands, node: Node, opset: int) -> None:
    mode = operands.values["mode"]
    operands.values["mode"] = GRID_MODES.get(mode, mode)


def _roi_align(operands: Operands, node: Node, opset: int) -> None:
    if opset < 16:
        operands.values["coordinate_transformation_mode"] = "output_half_pixel"


def _dft(operands: Operands, node: Node, opset: int) -> None:
    operands.fill("axis", -2)


_ADAPTERS: dict[str, Callable[[Operands, Node, int], None]] = {
    **dict.fromkeys(WINDOWED, _window),
    **dict.fromkeys(SOFTMAXES, _softmax),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "DFT": _dft,
    "GridSample": _grid_sample,
    "Pad": _pad,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "TopK": _top_k,
    "Transpose": _transpose,
}

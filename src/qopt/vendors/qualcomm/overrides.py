"""The file for SNPE's --quantization_overrides, in AIMET's encoding format 0.6.1."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from qopt.graph.core import Node, Value
from qopt.graph.traits import moves_data
from qopt.qgraph.params import QuantizedArray, QuantParams, code_type
from qopt.quant.placement import Placement
from qopt.quant.widths import FLOAT16, INT16
from qopt.vendors.common.choices import has_weights, is_activation, output_axis
from qopt.vendors.common.handover import Handover

Entry = dict[str, Any]
HALF: Entry = {"dtype": "float", "bitwidth": 16}
# The chip writes these at 16 bits, whatever it is asked for.
_FIXED_AT_16_BITS = {
    "Sigmoid": QuantParams(code_type(16, False), 2.0**-16, 0),
    "Tanh": QuantParams(code_type(16, False), 2.0**-15, 2**15),
}
_FUSED = ("BatchNormalization", "Clip", "LeakyRelu", "PRelu", "Relu")


def overrides(handover: Handover, complete: bool) -> dict[str, Any]:
    """`complete` says that a tensor without a coding is meant to stay in float."""
    graph, choices = handover.graph, handover.choices
    if complete:
        _complete(handover)
    elif choices.named:
        _widen_products(handover)
    activations, parameters = dict[str, list[Entry]](), dict[str, list[Entry]]()
    for value in (*graph.inputs, *(value for node in graph.ordered() for value in node.results)):
        if coding := choices.codings.get(value):
            activations[value.name] = [_entry(coding, symmetric=False)]
        elif kind := choices.named.get(value):
            whole = {"dtype": "int", "bitwidth": 16 if kind == INT16 else 8}
            activations[value.name] = [HALF if kind == FLOAT16 else whole]
    for node in graph.ordered():
        in_halves = any(choices.named.get(value) == FLOAT16 for value in node.results)
        for index, value in enumerate(node.reads):
            if value in choices.constants:
                if entries := _parameter(handover, node, index, choices.constants[value]):
                    parameters[value.name] = entries
            elif (
                in_halves
                and value.const is not None
                and value.const.dtype.kind == "f"
                and node.kind != "Resize"
            ):
                parameters.setdefault(value.name, [HALF])
    handover.warnings += _multiplier_warnings(handover)
    return {"version": "0.6.1", "activation_encodings": activations, "param_encodings": parameters}


def _entry(coding: QuantParams, symmetric: bool) -> Entry:
    """real = (code + offset) * scale, with codes from 0."""
    offset = coding.lowest - coding.zero_point
    return {
        "dtype": "int",
        "bitwidth": coding.bits,
        "is_symmetric": str(symmetric),
        "scale": coding.scale,
        "offset": offset,
        "min": offset * coding.scale,
        "max": (offset + 2**coding.bits - 1) * coding.scale,
    }


def _widen_products(handover: Handover) -> None:
    """A product reads in the width of its result, so a narrow one would undo a wide input."""
    placement, named = Placement(handover.graph, handover.target), handover.choices.named
    wide = {value for value, kind in named.items() if kind == INT16}
    for unit in placement.layers:
        if placement.converted(unit) and not wide.isdisjoint(unit.inputs):
            for value in unit.results:
                named.setdefault(value, INT16)


def _complete(handover: Handover) -> None:
    """SNPE gives 8 bits to whatever has no entry, even if the model leaves it in float."""
    graph, choices = handover.graph, handover.choices
    inner = {
        value
        for unit in Placement(graph, handover.target).layers
        if any(result in choices.codings for result in unit.results)
        for node in unit.nodes[:-1]
        for value in node.results
    }
    for node in graph.ordered():
        for value in filter(is_activation, node.results):
            coding = choices.codings.get(value)
            if coding and coding.bits == 16 and node.kind in _FIXED_AT_16_BITS:
                choices.codings[value] = _FIXED_AT_16_BITS[node.kind]
            elif moves_data(graph, node) and node.reads[0] in choices.codings:
                if coding is None or (
                    node.kind == "Transpose" and coding.bits == choices.codings[node.reads[0]].bits
                ):
                    choices.codings[value] = choices.codings[node.reads[0]]
            elif coding is None and value not in inner and not _is_fused(handover, value):
                choices.named[value] = FLOAT16
    for value in filter(is_activation, graph.inputs):
        if value not in choices.codings:
            choices.named[value] = FLOAT16


def _is_fused(handover: Handover, value: Value) -> bool:
    """Whether only activations lie between it and a quantized tensor, as in other tools."""
    graph, first = handover.graph, value.producer
    assert first is not None
    while value not in handover.choices.codings:
        readers = graph.readers(value)
        if value.is_output or len(readers) != 1 or sum(map(is_activation, readers[0].reads)) != 1:
            return False
        if readers[0].kind not in _FUSED:
            return False
        value = readers[0].results[0]
    return all(v in handover.choices.codings for v in first.reads if is_activation(v))


def _parameter(handover: Handover, node: Node, index: int, constant: QuantizedArray) -> list[Entry]:
    dtype, axes = constant.codes.dtype, constant.axes
    if dtype.itemsize > 2:
        return []  # a bias, whose scale follows from the input's and the weights'
    zeros, middle = constant.zero_point, 0 if dtype.kind == "i" else 2 ** (8 * dtype.itemsize - 1)
    symmetric = bool((zeros == middle).all())
    is_weight = index == 1 and has_weights(node)
    if axes and not (symmetric and is_weight and axes == [output_axis(node)]):
        handover.notes.append(
            f"SNPE quantizes the constant of {node!r} anew: the chip's per-channel weights are "
            "symmetric, along the output's axis"
        )
        return []
    pairs = zip(
        *(part.ravel().tolist() for part in np.broadcast_arrays(constant.scale, zeros)), strict=True
    )
    return [_entry(QuantParams(dtype, scale, zero), symmetric) for scale, zero in pairs]


def _multiplier_warnings(handover: Handover) -> Iterator[str]:
    graph, choices, most = handover.graph, handover.choices, handover.target.scheme.most_multiplier
    for node in filter(has_weights, graph.ordered()):
        after = [node.results[0], *(reader.results[0] for reader in graph.consumers(node))]
        x, weights = choices.codings.get(node.reads[0]), choices.constants.get(node.reads[1])
        y = next((choices.codings[value] for value in after if value in choices.codings), None)
        if not (x and weights and y):
            continue
        # A wide input is converted to a narrow result's width, and so gets coarser steps.
        step = x.scale * max((2**x.bits - 1) / (2**y.bits - 1), 1)
        if 0 < most < (multiplier := step * weights.scale.max() / y.scale) - 0.5:
            yield (
                f"{node!r} has a multiplier of {multiplier:.0f}; above {most} Qualcomm's emulator "
                "gives only zeros. `qopt quantize` keeps within that"
            )

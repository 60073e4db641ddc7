"""The file for SNPE's --quantization_overrides, in AIMET's encoding format 0.6.1."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from qopt.graph.core import Node
from qopt.graph.protos import attribute_values
from qopt.graph.traits import has_weights, is_activation, moves_data
from qopt.qgraph.layers import fused_layers
from qopt.qgraph.params import QuantizedArray, QuantParams, code_type
from qopt.quant.widths import FLOAT16, INT16
from qopt.targets.scheme import lists
from qopt.vendors.common.handover import Handover

Entry = dict[str, Any]
HALF: Entry = {"dtype": "float", "bitwidth": 16}
# The chip writes these at 16 bits, whatever it is asked for.
_FIXED_AT_16_BITS = {
    "Sigmoid": QuantParams(code_type(16, False), 2.0**-16, 0),
    "Tanh": QuantParams(code_type(16, False), 2.0**-15, 2**15),
}
# Other quantizers leave a tensor without params before these too, and do not mean it as float.
_ACTIVATIONS = ("Clip", "LeakyRelu", "PRelu", "Relu")
_FUSED_BY_OTHERS = (*_ACTIVATIONS, *(f"BatchNormalization {kind}" for kind in ("", *_ACTIVATIONS)))


def overrides(handover: Handover, complete: bool) -> dict[str, Any]:
    """`complete` says that a tensor without params is meant to stay in float."""
    graph = handover.graph
    if complete:
        _complete(handover)
    elif handover.precisions:
        _widen_products(handover)
    activations, parameters = dict[str, list[Entry]](), dict[str, list[Entry]]()
    for value in (*graph.inputs, *(value for node in graph.ordered() for value in node.results)):
        if params := handover.params.get(value):
            activations[value.name] = [_entry(params, symmetric=False)]
        elif kind := handover.precisions.get(value):
            whole = {"dtype": "int", "bitwidth": 16 if kind == INT16 else 8}
            activations[value.name] = [HALF if kind == FLOAT16 else whole]
    for node in graph.ordered():
        kinds = map(handover.precisions.get, node.results)
        in_float16 = FLOAT16 in kinds and node.kind != "Resize"
        for index, value in enumerate(node.reads):
            if value in handover.constants:
                if entries := _parameter(handover, node, index, handover.constants[value]):
                    parameters[value.name] = entries
            elif in_float16 and value.const is not None and value.const.dtype.kind == "f":
                parameters.setdefault(value.name, [HALF])
    handover.warnings += _multiplier_warnings(handover)
    return {"version": "0.6.1", "activation_encodings": activations, "param_encodings": parameters}


def _entry(params: QuantParams, symmetric: bool) -> Entry:
    """real = (code + offset) * scale, with codes from 0."""
    offset = params.lowest - params.zero_point
    return {
        "dtype": "int",
        "bitwidth": params.bits,
        "is_symmetric": str(symmetric),
        "scale": params.scale,
        "offset": offset,
        "min": offset * params.scale,
        "max": (offset + 2**params.bits - 1) * params.scale,
    }


def _widen_products(handover: Handover) -> None:
    """A product reads in the width of its result, so a narrow one would undo a wide input."""
    named, converted = handover.precisions, handover.target.scheme.converts_around
    in_16_bits = {value for value, kind in named.items() if kind == INT16}
    for layer in fused_layers(handover.graph, handover.target):
        if lists(converted, layer.kind) and not in_16_bits.isdisjoint(layer.inputs):
            for value in layer.results:
                named.setdefault(value, INT16)


def _complete(handover: Handover) -> None:
    """SNPE gives 8 bits to whatever has no entry, even if the model leaves it in float."""
    graph = handover.graph
    scheme = handover.target.scheme
    chains = [f"{kind} {after}" for kind in {n.kind for n in graph} for after in _FUSED_BY_OTHERS]
    lenient = replace(handover.target, scheme=replace(scheme, fused=[*scheme.fused, *chains]))
    inner = {
        value
        for layer in fused_layers(graph, lenient)
        if any(result in handover.params for result in layer.results)
        for node in layer.nodes[:-1]
        for value in node.results
    }
    for node in graph.ordered():
        for value in filter(is_activation, node.results):
            params = handover.params.get(value)
            if params and params.bits == 16 and node.kind in _FIXED_AT_16_BITS:
                handover.params[value] = _FIXED_AT_16_BITS[node.kind]
            elif moves_data(graph, node) and node.reads[0] in handover.params:
                if params is None or (
                    node.kind == "Transpose" and params.bits == handover.params[node.reads[0]].bits
                ):
                    handover.params[value] = handover.params[node.reads[0]]
            elif params is None and value not in inner:
                handover.precisions[value] = FLOAT16
    for value in filter(is_activation, graph.inputs):
        if value not in handover.params:
            handover.precisions[value] = FLOAT16


def _output_axis(node: Node) -> int:
    """Of a product's weights."""
    if node.kind == "MatMul":
        return len(node.reads[1].shape or ()) - 1
    return int(node.kind != "Conv" and not attribute_values(node).get("transB"))


def _parameter(handover: Handover, node: Node, index: int, constant: QuantizedArray) -> list[Entry]:
    dtype, axes = constant.codes.dtype, constant.axes
    if dtype.itemsize > 2:
        return []  # a bias, whose scale follows from the input's and the weights'
    zeros, middle = constant.zero_point, 0 if dtype.kind == "i" else 2 ** (8 * dtype.itemsize - 1)
    symmetric = bool((zeros == middle).all())
    is_weight = index == 1 and has_weights(node)
    if axes and not (symmetric and is_weight and axes == [_output_axis(node)]):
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
    graph, most = handover.graph, handover.target.scheme.most_multiplier
    for node in filter(has_weights, graph.ordered()):
        after = [node.results[0], *(reader.results[0] for reader in graph.consumers(node))]
        x, weights = handover.params.get(node.reads[0]), handover.constants.get(node.reads[1])
        y = next((handover.params[value] for value in after if value in handover.params), None)
        if not (x and weights and y):
            continue
        # A wide input is converted to a narrow result's width, and so gets coarser steps.
        step = x.scale * max((2**x.bits - 1) / (2**y.bits - 1), 1)
        if 0 < most < (multiplier := step * weights.scale.max() / y.scale) - 0.5:
            yield (
                f"{node!r} has a multiplier of {multiplier:.0f}; above {most} Qualcomm's emulator "
                "gives only zeros. `qopt quantize` keeps within that"
            )

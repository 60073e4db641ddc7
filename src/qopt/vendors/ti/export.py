"""Write the folder for TI's edgeai-tidl-tools."""

from dataclasses import replace
from importlib import resources
from typing import Any

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import Node, Value
from qopt.graph.opsets import move_to_opset
from qopt.graph.spelling import Unbuildable
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.writer import write_qdq
from qopt.quant.widths import INT16
from qopt.rulelang.values import Version
from qopt.sim.profiles.tidl_paths import takes_symmetric_type
from qopt.targets.judge import Judge
from qopt.targets.partition import Partition
from qopt.targets.survey import survey
from qopt.vendors.common.choices import has_weights, is_activation
from qopt.vendors.common.folder import Draft
from qopt.vendors.common.handover import MODEL, Handover, Written
from qopt.vendors.ti.layers import layer_end

OPTIONS_VERSION = 1
SCRIPT, FLOAT_MODEL = "tidl.py", "float.onnx"
# TIDL runs every frame in every iteration, in an emulator. TI advises 10 to 50 of each.
_MOST_FRAMES, _ITERATIONS = 50, 10
_QDQ_SINCE, _PER_CHANNEL_OPSET = [11, 0], 13
_SYMMETRIC, _ASYMMETRIC = 0, 4
_ADVANCED = "advanced_options:"


def write(handover: Handover, draft: Draft) -> Written:
    graph, target, choices = handover.graph, handover.target, handover.choices
    for value, coding in choices.codings.items():
        if coding.dtype == np.uint8 and coding.zero_point == 128:  # symmetric, which is int8 here
            choices.codings[value] = coding.with_sign(True)
    judge = _judge(handover)
    partition, check = Partition(judge), survey(judge)
    on_npu = [node for node in partition.nodes if partition.on_npu(node)]
    features, parameters, bits = _widths(handover, judge, on_npu)
    is_mixed = bool(features or parameters)
    why_float = _why_not_qdq(handover, judge, on_npu, bits == 16 or is_mixed)
    as_qdq = choices.is_quantized and not why_float
    frames = _write_calibration(handover, draft)
    is_symmetric = not target.scheme.per_channel or takes_symmetric_type(
        graph, choices.codings.values(), choices.constants.values()
    )
    options: dict[str, Any] = {
        "tensor_bits": bits,
        "max_num_subgraphs": target.most_subgraphs or 16,
        "accuracy_level": 1,
        f"{_ADVANCED}quantization_scale_type": _SYMMETRIC if is_symmetric else _ASYMMETRIC,
        f"{_ADVANCED}calibration_iterations": _ITERATIONS,
    }
    lists = {
        f"{_ADVANCED}output_feature_16bit_names_list": features,
        f"{_ADVANCED}params_16bit_names_list": parameters,
        "deny_list:layer_type": list(filter(None, handover.denied)),
        "deny_list:layer_name": [n.name for n in (*handover.denied.get("", ()), *handover.host)],
    }
    options |= {key: ",".join(dict.fromkeys(names)) for key, names in lists.items() if names}
    if target.patch:
        options[f"{_ADVANCED}c7x_firmware_version"] = target.patch
    if frames:
        options[f"{_ADVANCED}calibration_frames"] = frames
    if as_qdq:
        options[f"{_ADVANCED}prequantized_model"] = 1
        draft.model(
            MODEL, write_qdq(QuantizedGraph(graph, choices.codings, choices.constants), signed=True)
        )
    elif why_float:
        handover.notes.append(f"the model goes as float, since {why_float}")
    float_model = FLOAT_MODEL if as_qdq else MODEL
    draft.model(float_model, graph)
    before_11 = Version.key(target.sdk) < _QDQ_SINCE
    settings = {
        "version": OPTIONS_VERSION,
        "model": MODEL,
        "float_model": float_model,
        "inputs": [value.name for value in graph.inputs],
        "environment": {"TIDL_RT_ONNX_VARDIM": "1"} if before_11 else {},
        "compile": options,
    }
    draft.json("options.json", settings)
    draft.text(SCRIPT, (resources.files(__package__) / "script.py").read_text())
    form = "an 8-bit QDQ model" if as_qdq else f"a float model for {bits} bits"
    if is_mixed:
        form += f", with {len({*features, *parameters}):,} of its layers listed for 16"
    ranges = {value.name: _range(handover, value) for value in choices.codings}
    return Written(
        form=form,
        check=check,
        commands=[f"python3 {SCRIPT} compile", f"python3 {SCRIPT} run"],
        readme={
            "inputs": [(value, handover.pictures.get(value)) for value in graph.inputs],
            "as_qdq": as_qdq,
            "mixed": is_mixed,
            "denied": bool(handover.denied or handover.host),
            "subgraphs": check.subgraphs,
        },
        plan={"ranges": ranges, "subgraphs": check.subgraphs},
        float_models=[float_model],
    )


def _judge(handover: Handover) -> Judge:
    denied = [node for nodes in handover.denied.values() for node in nodes]
    plain = Judge(handover.graph, handover.target)
    for node in handover.denied.get("", ()):
        if pattern := plain.pattern_around(node):
            raise QoptError(
                f"{node!r} is part of {pattern[0]}, and TIDL's deny list does not reach into that",
                "cut the model before it with `qopt rewrite --end`",
            )
    reached = [node for node in denied if not plain.pattern_around(node)]
    if len(reached) < len(denied):
        handover.notes.append("the deny list does not reach the nodes inside fused patterns")
    if handover.host:
        handover.notes.append(
            f"{len(handover.host):,} nodes that integers would ruin are on the deny list, so that "
            "the Arm cores run them in float"
        )
    names = frozenset(value.name for node in reached + handover.host for value in node.results)
    return Judge(handover.graph, replace(handover.target, on_host=names))


def _widths(
    handover: Handover, judge: Judge, on_npu: list[Node]
) -> tuple[list[str], list[str], int]:
    """The layers with a 16-bit output, those with only 16-bit weights, and `tensor_bits`."""
    choices = handover.choices
    tensors = [value for node in on_npu for value in node.results if is_activation(value)]
    known = [value for value in tensors if value in choices.codings or not choices.is_quantized]
    if known and all(map(choices.is_wide, known)):
        return [], [], 16
    wide = dict.fromkeys(layer_end(judge, value) for value in known if choices.is_wide(value))
    # An input is no layer, so what reads a wide one is listed.
    for node in on_npu:
        if not has_weights(node) and any(v.is_input and choices.is_wide(v) for v in node.reads):
            wide |= {
                layer_end(judge, value): None for value in node.results if is_activation(value)
            }
    weighted = (
        layer_end(judge, node.results[0])
        for node in filter(has_weights, on_npu)
        if choices.is_wide(node.reads[0])
        or (node.reads[1] in choices.constants and choices.precision(node.reads[1]) == INT16)
    )
    return [value.name for value in wide], [v.name for v in weighted if v not in wide], 8


def _why_not_qdq(handover: Handover, judge: Judge, on_npu: list[Node], is_wide: bool) -> str:
    graph, target, choices = handover.graph, handover.target, handover.choices
    if not choices.is_quantized:
        return ""
    if is_wide or any(map(choices.is_wide, [*choices.codings, *choices.constants])):
        return "TIDL reads QDQ models of 8 bits only"
    if Version.key(target.sdk) < _QDQ_SINCE:
        return f"TI lists the QDQ operators only from SDK 11.0, not for {target.sdk}"
    for node in filter(has_weights, on_npu):
        weights = choices.constants.get(node.reads[1])
        if weights is None or layer_end(judge, node.results[0]) not in choices.codings:
            return f"TIDL needs every layer quantized, and {node!r} is not"
        if weights.codes.dtype != np.int8 or weights.zero_point.any():
            return f"the weights of {node!r} are not symmetric int8"
    if any(len(constant.axes) > 1 for constant in choices.constants.values()):
        return "its weights are quantized in blocks"
    per_channel = any(constant.axes for constant in choices.constants.values())
    shifted = any(coding.zero_point for coding in choices.codings.values())
    if not target.scheme.per_channel and (per_channel or shifted):
        return f"the {target.soc} has neither zero points nor per-channel weights"
    try:
        move_to_opset(graph, max(graph.opset, _PER_CHANNEL_OPSET))
    except Unbuildable as problem:
        return str(problem)
    return ""


def _range(handover: Handover, value: Value) -> tuple[float, float]:
    """TIDL makes a symmetric range's larger end the top code, so the spare lowest one stays out."""
    coding = handover.choices.codings[value]
    low, high = coding.span
    return (-high if coding.signed and not coding.zero_point else low), high


def _write_calibration(handover: Handover, draft: Draft) -> int:
    if handover.samples is None:
        handover.notes.append(
            f"there are no calibration data: add --data, or see `{SCRIPT} --help`"
        )
        return 0
    for number, sample in enumerate(handover.samples.stream(_MOST_FRAMES)):
        arrays = [sample[value.name] for value in handover.graph.inputs]
        np.savez(draft.file(f"calibration/{number:04}.npz"), *arrays)
    return handover.samples.written

"""Write the folder for TI's edgeai-tidl-tools."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from qopt.graph.core import Graph, Node, Value
from qopt.graph.opsets import move_to_opset
from qopt.graph.protos import dtype_name
from qopt.graph.spelling import Unbuildable
from qopt.graph.traits import has_weights, is_activation
from qopt.qgraph.layers import fused_layers
from qopt.qgraph.writer import write_qdq
from qopt.quant.widths import INT16
from qopt.reports import CheckReport, Risk
from qopt.rulelang.values import Version
from qopt.sim.profiles.tidl_paths import takes_symmetric_type
from qopt.targets.judge import Judge
from qopt.targets.partition import Partition
from qopt.targets.survey import survey
from qopt.targets.target import Target
from qopt.vendors.common.folder import Draft
from qopt.vendors.common.handover import MODEL, Handover, Written, keep_on_host
from qopt.vendors.common.names import word
from qopt.vendors.ti import demo_apps, detector, script

OPTIONS_VERSION = 1
SCRIPT, FLOAT_MODEL = "tidl.py", "float.onnx"
# TIDL runs every frame in every iteration, in an emulator. TI advises 10 to 50 of each.
_MOST_FRAMES, _ITERATIONS = 50, 10
_QDQ_SINCE, _PER_CHANNEL_OPSET = [11, 0], 13
_SYMMETRIC, _ASYMMETRIC = 0, 4
_ADVANCED = "advanced_options:"
_CONVERT_INPUTS_AND_OUTPUTS = 3  # on the DSP, not on the Arm cores
_USUAL_COMPILER_FLAGS = 1601
# The importer's table holds 4,096 layers, with those that it inserts.
_MOST_SUBGRAPH_NODES = 4000
_CORES = {"AM69A": 4, "AM67A": 2, "J742S2": 2}
_INPUT_TYPES = (TensorProto.FLOAT, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64)


def write(handover: Handover, draft: Draft) -> Written:
    graph = handover.graph
    # TIDL names its files after the graph, and pastes their names into shell commands.
    graph.header.graph.name = word(graph.header.graph.name)
    for value, params in handover.params.items():
        if params.dtype == np.uint8 and params.zero_point == 128:  # symmetric, which is int8 here
            handover.params[value] = params.with_sign(True)
    detection = detector.hand_over(handover)
    if handover.host:
        handover.notes.append(
            f"{len(handover.host):,} nodes that would lose their accuracy in integers are on the "
            "deny list, so that the Arm cores run them in float"
        )
    _deny_unreadable_types(handover)
    target = keep_on_host(handover.target, handover.host)
    judge, layer_end = Judge(graph, target), _layer_ends(graph, target)
    partition, check = Partition(judge), survey(judge)
    on_npu = [node for node in partition.nodes if partition.on_npu(node)]
    heads = detection.in_16_bits if detection else []
    features, parameters, bits = _widths(handover, layer_end, on_npu, heads)
    is_mixed = bool(features or parameters)
    why_float = _why_not_qdq(handover, layer_end, on_npu, bits == 16 or is_mixed)
    if detection and handover.params:
        why_float = "TI publishes no QDQ model that ends in its detection layer"
    as_qdq = bool(handover.params) and not why_float
    frames = _write_calibration(handover, draft)
    is_symmetric = not target.scheme.per_channel or takes_symmetric_type(
        graph, handover.params, handover.constants.values()
    )
    options: dict[str, Any] = {
        "tensor_bits": bits,
        "max_num_subgraphs": target.most_subgraphs or 16,
        "accuracy_level": 1,
        f"{_ADVANCED}quantization_scale_type": _SYMMETRIC if is_symmetric else _ASYMMETRIC,
        f"{_ADVANCED}calibration_iterations": _ITERATIONS,
        f"{_ADVANCED}add_data_convert_ops": _CONVERT_INPUTS_AND_OUTPUTS,
        f"{_ADVANCED}max_num_subgraph_nodes": _MOST_SUBGRAPH_NODES,
        "ti_internal_nc_flag": _USUAL_COMPILER_FLAGS,
    }
    # An operator on the list could also take nodes from the detection layer.
    operators = set() if detection else {node.op for node in graph} & {*handover.options.deny}
    named = [node for node in handover.denied if node in graph and node.op not in operators]
    lists = {
        f"{_ADVANCED}output_feature_16bit_names_list": features,
        f"{_ADVANCED}params_16bit_names_list": parameters,
        "deny_list:layer_type": [name for name in handover.options.deny if name in operators],
        "deny_list:layer_name": [node.name for node in named + handover.host],
    }
    options |= {key: ",".join(dict.fromkeys(names)) for key, names in lists.items() if names}
    if detection:
        options["object_detection:meta_layers_names_list"] = detector.FILE
        options["object_detection:meta_arch_type"] = detection.meta_arch.type
        draft.text(detector.FILE, detection.meta_arch.text)
    if target.patch:
        options[f"{_ADVANCED}c7x_firmware_version"] = target.patch
    if frames:
        options[f"{_ADVANCED}calibration_frames"] = frames
    if as_qdq:
        options[f"{_ADVANCED}prequantized_model"] = 1
        draft.model(MODEL, handed := write_qdq(handover.quantized, signed=True))
        partition = Partition(Judge(handed, target))
    elif why_float:
        handover.notes.append(f"the model goes as float, since {why_float}")
    float_model = FLOAT_MODEL if as_qdq else MODEL
    draft.model(float_model, whole := detection.model(graph) if detection else graph)
    if not (no_app := demo_apps.why_not(handover, bool(detection))):
        demo_apps.write(handover, whole, draft)
    before_11 = Version.key(target.sdk) < _QDQ_SINCE
    settings = {
        "version": OPTIONS_VERSION,
        "model": MODEL,
        "float_model": float_model,
        "inputs": [value.name for value in graph.inputs],
        "soc": target.soc,
        "cores": _CORES.get(target.soc, 1),
        "batch": next((int(value.shape[0]) for value in graph.inputs if value.shape), 1),
        "environment": {"TIDL_RT_ONNX_VARDIM": "1"} if before_11 else {},
        "compile": options,
    }
    draft.json("options.json", settings)
    draft.text(SCRIPT, inspect.getsource(script))
    form = f"a float model, which TIDL will quantize to {bits} bits"
    if as_qdq:
        form = "an 8-bit QDQ model"
    if count := len({*features, *parameters}):
        form += f", except for {count:,} layers set to 16 bits in options.json"
    if detection:
        form += "; TIDL's detection layer decodes its boxes"
    ranges = {value.name: _range(handover, value) for value in handover.params}
    return Written(
        form=form,
        check=_with_raised_limit(check, partition),
        commands=[f"python3 {SCRIPT} compile", f"python3 {SCRIPT} run"],
        readme={
            "inputs": [(value, handover.pictures.get(value)) for value in graph.inputs],
            "as_qdq": as_qdq,
            "mixed": is_mixed,
            "detection": detection,
            "no_app": no_app,
            "cores": settings["cores"],
            "denied": bool(operators or named or handover.host),
            "subgraphs": check.subgraphs,
        },
        plan={
            "ranges": ranges,
            "subgraphs": check.subgraphs,
            "raw_tensors": [value.name for value in detection.raws] if detection else [],
        },
        float_models=[float_model],
        thresholds=detection.layer.thresholds if detection else None,
        head=detector.head_of_outputs(handover.head, detection.layer) if detection else None,
    )


def _deny_unreadable_types(handover: Handover) -> None:
    """The importer stops at a subgraph's input of another type, so the Arm cores convert it."""
    judge = Judge(handover.graph, keep_on_host(handover.target, handover.host))
    on_arm = set[Node]()
    for node in handover.graph.ordered():
        entering = (v for v in node.reads if v.is_input or v.producer in on_arm)
        if judge.verdict(node).status != "accepted":
            on_arm.add(node)
        elif odd := next((v for v in entering if v.dtype not in _INPUT_TYPES), None):
            on_arm.add(node)
            handover.host.append(node)
            handover.notes.append(
                f"{node!r} is on the deny list, since TIDL takes no {dtype_name(odd.dtype)} input"
            )


def _with_raised_limit(check: CheckReport, partition: Partition) -> CheckReport:
    """`check` warns of TIDL's default limit on a subgraph's nodes, which the options raise."""
    largest = max(map(len, partition.subgraphs), default=0)
    risks = [risk for risk in check.warnings if risk.rule != "too_many_nodes"]
    if largest > _MOST_SUBGRAPH_NODES:
        message = f"A subgraph has {largest} nodes, and TIDL splits it at {_MOST_SUBGRAPH_NODES}."
        risks.append(Risk(rule="too_many_nodes", message=message, remedy="", nodes=[]))
    return replace(check, warnings=risks)


def _layer_ends(graph: Graph, target: Target) -> Callable[[Value], Value]:
    """TIDL names a layer by the result of the last node that is fused into it."""
    ends = {
        value: layer.nodes[-1].results[0]
        for layer in fused_layers(graph, target)
        for node in layer.nodes[:-1]
        for value in node.results
    }
    return lambda value: ends.get(value, value)


def _widths(
    handover: Handover,
    layer_end: Callable[[Value], Value],
    on_npu: list[Node],
    heads: Sequence[Value],
) -> tuple[list[str], list[str], int]:
    """The layers with a 16-bit output, those with only 16-bit weights, and `tensor_bits`."""
    tensors = [value for node in on_npu for value in node.results if is_activation(value)]
    known = [value for value in tensors if value in handover.params or not handover.params]
    if known and all(map(handover.is_16_bit, known)):
        return [], [], 16
    wide = dict.fromkeys(layer_end(value) for value in known if handover.is_16_bit(value))
    wide |= dict.fromkeys(map(layer_end, heads))
    # An input is no layer, so what reads a wide one is listed.
    for node in on_npu:
        if not has_weights(node) and any(v.is_input and handover.is_16_bit(v) for v in node.reads):
            wide |= {layer_end(value): None for value in node.results if is_activation(value)}
    weighted = (
        layer_end(node.results[0])
        for node in filter(has_weights, on_npu)
        if handover.is_16_bit(node.reads[0])
        or (node.reads[1] in handover.constants and handover.precision(node.reads[1]) == INT16)
    )
    return [value.name for value in wide], [v.name for v in weighted if v not in wide], 8


def _why_not_qdq(
    handover: Handover, layer_end: Callable[[Value], Value], on_npu: list[Node], is_mixed: bool
) -> str:
    graph, target = handover.graph, handover.target
    if not handover.params:
        return ""
    if not target.scheme.per_channel:
        # One user's QDQ MobileNetV2 fell from 53% to 10% top-1 there, even with one scale a tensor.
        return (
            f"the {target.soc} has neither zero points nor per-channel weights, and is reported "
            "to lose most of a QDQ model's accuracy"
        )
    if is_mixed or any(map(handover.is_16_bit, [*handover.params, *handover.constants])):
        return "TIDL reads QDQ models of 8 bits only"
    if Version.key(target.sdk) < _QDQ_SINCE:
        return f"TI lists the QDQ operators only from SDK 11.0, not for {target.sdk}"
    for node in filter(has_weights, on_npu):
        weights = handover.constants.get(node.reads[1])
        if weights is None or layer_end(node.results[0]) not in handover.params:
            return f"TIDL needs every layer quantized, and {node!r} is not"
        if weights.codes.dtype != np.int8 or weights.zero_point.any():
            return f"the weights of {node!r} are not symmetric int8"
    if any(len(constant.axes) > 1 for constant in handover.constants.values()):
        return "its weights are quantized in blocks"
    try:
        move_to_opset(graph, max(graph.opset, _PER_CHANNEL_OPSET))
    except Unbuildable as problem:
        return str(problem)
    return ""


def _range(handover: Handover, value: Value) -> tuple[float, float]:
    """TIDL makes a symmetric range's larger end the top code, so the spare lowest one stays out."""
    params = handover.params[value]
    low, high = params.span
    return (-high if params.signed and not params.zero_point else low), high


def _write_calibration(handover: Handover, draft: Draft) -> int:
    for number, sample in enumerate(handover.calibration_inputs(_MOST_FRAMES)):
        arrays = [sample[value.name] for value in handover.graph.inputs]
        np.savez(draft.file(f"calibration/{number:04}.npz"), *arrays)
    return handover.inputs_written

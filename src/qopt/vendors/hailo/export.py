"""Write the folder for Hailo's Dataflow Compiler."""

import inspect
import math
import shlex
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from qopt.data.stacks import Stack
from qopt.errors import QoptError
from qopt.graph.core import Array, Graph, Layout, Node, Value
from qopt.graph.cost import elements
from qopt.graph.extract import extract
from qopt.graph.layout import traced_layout
from qopt.graph.protos import dtype_name
from qopt.graph.runtime import RunError
from qopt.graph.traits import PRODUCTS, has_weights, is_activation
from qopt.qgraph.runner import Step
from qopt.rewriter.edits.chip_part import needed_cut
from qopt.rewriter.edits.cuts import cut
from qopt.targets.judge import Judge
from qopt.targets.survey import survey
from qopt.vendors.common.folder import Draft
from qopt.vendors.common.handover import MODEL, Handover, Written, keep_on_host
from qopt.vendors.common.inputs import Picture, channels_last
from qopt.vendors.common.names import word
from qopt.vendors.common.text import as_yaml
from qopt.vendors.hailo import levels, optimize_script, parse_script, shortcuts
from qopt.vendors.hailo.detector import Detector, cut_detector
from qopt.vendors.hailo.finish import BEGIN, END, NMS, Input, Plan, normalization_lines, script_name
from qopt.vendors.hailo.hailort import thresholds_in
from qopt.vendors.hailo.nms import YOLOV5, YOLOV8, Decoder

NET, FRONT = "model", "front.onnx"
_USUAL_SOC = "hailo8"  # for a target of the user's own that lists no chips
_MOST_FLOAT_BYTES = 2 << 30
_LEAST_USUAL_SHARE = 0.9
_STEPS, _WIDE_STEPS = 2**8 - 1, 2**15 - 1
# The Model Zoo's functions that size an image in these ways, and leave its pixels from 0 to 255.
_ZOO_RESIZES = {"stretch": "regnet_detection", "crop": "fastvit", "letterbox": "yolo_v5"}


def write(handover: Handover, draft: Draft) -> Written:
    given_tails, detector = len(handover.tails), cut_detector(handover)
    part, front = (handover.graph, None) if detector else _chip_part(handover)
    # Behind a part that the host runs, the pixels never reach the chip.
    pictures = {} if front else {v.name: picture for v, picture in handover.pictures.items()}
    for value in part.inputs:
        picture = pictures.pop(value.name, None) if len(value.shape or ()) != 4 else None
        if picture and picture.describe():
            handover.warnings.append(
                "the model script prepares only inputs of rank 4, so your program must "
                f"prepare {value.name!r} as the calibration data are: {picture.describe()}"
            )
    draft.model(MODEL, part)
    if front:
        draft.model(FRONT, front)
    check = survey(Judge(part, handover.target))
    inputs = [_input(handover, part, value, pictures.get(value.name)) for value in part.inputs]
    _write_calibration(handover, draft, part, inputs, pictures, front)
    images = handover.inputs_written
    ends = list(dict.fromkeys(_node(value) for value in part.outputs if value.producer))
    is_transformer = any(risk.rule == shortcuts.TRANSFORMER_RULE for risk in check.warnings)
    at_risk = [n for risk in check.warnings if risk.rule == shortcuts.RULE for n in risk.nodes]
    # The Model Zoo's transformers compile without shortcuts.
    plan = _plan(handover, part, inputs, detector, [] if is_transformer else at_risk)
    pending = plan.pending()
    decoder, config = (detector.decoder, detector.config) if detector else (None, None)
    if config:
        draft.json(NMS, config)
    sigmoid_steps = {
        end.raw.name: _WIDE_STEPS if _node(end.output) in plan.wide_ends else _STEPS
        for end in (detector.with_sigmoid if detector else ())
    }
    if handover.was_quantized:
        handover.notes.append(_what_reaches_the_chip(handover, plan))
    if handover.was_quantized and sigmoid_steps:
        handover.notes.append(
            "the chip computes the heads' sigmoids and rounds their results, which the quantized "
            "model may leave in float; `qopt evaluate` of the folder rounds them too"
        )
    batch, soc = levels.batch_size(part), handover.target.soc or _USUAL_SOC
    common = shortcuts.TRANSFORMER_LINES if is_transformer else ()
    script = script_name(levels.usual_level(images).number)
    for level in levels.LEVELS:
        lines = _script(plan, decoder, [*common, *levels.settings(level, images, batch)])
        draft.text(script_name(level.number), "\n".join(lines) + "\n")
    starts = [value.name for value in part.inputs]
    signals = [value.name for value in part.inputs if _is_signal(part, value)]
    if signals:
        draft.text("parse.py", inspect.getsource(parse_script))
    for_zoo = len(inputs) == 1 and len(part.inputs[0].shape or ()) == 4 and inputs[0].shape[2] == 3
    if for_zoo:
        network = _zoo_network(soc, starts, ends, pictures.get(starts[0]))
        draft.text("network.yaml", as_yaml(network))
    if len(inputs) > 1:
        draft.text("optimize.py", inspect.getsource(optimize_script))
    by_level = [levels.images_for(level, images) for level in levels.LEVELS]
    return Written(
        form=_form(len(handover.tails) > given_tails or bool(front), decoder, plan),
        check=check,
        commands=_commands(soc, script, inputs, signals, starts, ends, bool(pending)),
        readme={
            "inputs": [
                (v, pictures.get(v.name), i) for v, i in zip(part.inputs, inputs, strict=True)
            ],
            "front": front,
            "front_pictures": {v.name: picture for v, picture in handover.pictures.items()},
            "ends": [(_node(value), value.name) for value in part.outputs if value.producer],
            "soc": soc,
            "script": script,
            "pending": pending,
            "transformer": is_transformer,
            "attention": bool(plan.attention),
            "decoder": decoder,
            "nms": config,
            "wide_outputs": bool(detector and detector.wide),
            "equalized": bool(handover.graph.info.equalization),
            "for_zoo": for_zoo,
            "own_weights": handover.own_weights,
            "batch": batch,
            "images": by_level,
            "disk": [levels.adaround_disk(part, count) for count in by_level],
        },
        plan=asdict(plan)
        | {"parse": {"soc": soc, "starts": starts, "ends": ends, "signals": signals}},
        float_models=[FRONT, MODEL] if front else [MODEL],
        thresholds=thresholds_in(config) if config else None,
        sigmoid_steps=sigmoid_steps,
        photo={
            "has_nms": bool(decoder),
            "takes_bytes": any(picture.is_8_bit_colour for picture in pictures.values()),
            "chip_inputs": [(value.name, axis_order(part, value)) for value in part.inputs],
            "chip_outputs": [
                (_node(v), v.name, v.shape, dtype_name(v.dtype)) for v in part.outputs if v.producer
            ],
        },
    )


def _node(value: Value) -> str:
    assert value.producer is not None
    return value.producer.name


def _chip_part(handover: Handover) -> tuple[Graph, Graph | None]:
    """The part that the chip runs, and what comes before it. What follows joins the tails."""
    whole = handover.graph
    needed = needed_cut(whole, keep_on_host(handover.target, handover.host))
    if needed is None:
        return whole, None
    if not needed.end_nodes:
        raise QoptError(f"{handover.target.name} takes no part of this model", handover.help)
    # By tensors, since a node's name may also be another tensor's.
    nodes = {node.name: node for node in whole}
    own = {value.name: value for value in whole.inputs}
    starts = [
        value
        for name in needed.start_nodes
        for value in ([own[name]] if name in own else nodes[name].reads)
        if not value.is_weight
    ]
    ends = [v for name in needed.end_nodes for v in nodes[name].results if whole.is_used(v)]
    part, tail = cut(whole, [value.name for value in starts], [value.name for value in ends])
    handover.tails[:0] = [tail] if tail else []
    if 1 - needed.host_share < _LEAST_USUAL_SHARE:
        handover.warnings.append(
            f"the host is left with {needed.host_share:.0%} of the multiply-accumulates; "
            + handover.help
        )
    computed = [value for value in dict.fromkeys(starts) if not value.is_input]
    return part, extract(whole, [], computed) if computed else None


def _is_signal(part: Graph, value: Value) -> bool:
    """Whether the input is [batch, channels, length], as a Conv1d takes it."""
    return len(value.shape or ()) == 3 and traced_layout(part, value) == Layout(1, (2,))


def axis_order(part: Graph, value: Value) -> list[int]:
    return [0, 2, 1] if _is_signal(part, value) else channels_last(part, value)


def _as_hailo(array: Array, order: list[int]) -> Array:
    """Hailo's tensors are NHWC or NC. Tokens and signals lie along the width."""
    array = array.transpose(order)
    return array[:, None] if array.ndim == 3 else np.atleast_2d(array)


def _input(handover: Handover, part: Graph, value: Value, picture: Picture | None) -> Input:
    mean, std = picture.mean_and_std if picture and picture.normalizes else ([], [])
    is_bytes = picture is not None and picture.is_8_bit_colour
    sizes: Any = value.shape
    suffix = f"{part.inputs.index(value)}_{word(value.name)}" if len(part.inputs) > 1 else ""
    return Input(
        name=value.name,
        file=f"calibration{suffix}.npy",
        shape=list(_as_hailo(np.broadcast_to(0, sizes), axis_order(part, value)).shape[1:]),
        mean=mean,
        std=std,
        swap_rb=picture is not None and picture.step.swap_rb,
        wide=not is_bytes and _is_16_bit(handover, value),
    )


def _is_16_bit(handover: Handover, copy: Value) -> bool:
    return handover.is_16_bit(handover.values.get(copy.name, copy))


def _wide_nodes(handover: Handover, part: Graph) -> list[str]:
    """Both ends of a 16-bit tensor: widening only a layer's output is reported to wrap."""

    def may_be_wide(node: Node) -> bool:
        variables = sum(map(is_activation, node.reads))
        return node.kind != "Softmax" and not (node.kind in PRODUCTS and variables > 1)

    def touches_wide(node: Node) -> bool:
        tensors = [value for value in node.reads + node.results if is_activation(value)]
        weights = [v for v in node.reads[1:2] if handover.values[v.name] in handover.constants]
        return any(_is_16_bit(handover, value) for value in tensors + weights * has_weights(node))

    return [node.name for node in part.ordered() if may_be_wide(node) and touches_wide(node)]


def _wide_ends(
    handover: Handover, part: Graph, detector: Detector | None, wide_nodes: list[str]
) -> list[str]:
    wide = {value for value in part.outputs if value.producer and _is_16_bit(handover, value)}
    wide.update(detector.wide if detector else ())
    for group in detector.of_one_width if detector else ():
        if any(end.output in wide or _node(end.raw) in wide_nodes for end in group):
            wide.update(end.output for end in group)
    return [_node(value) for value in part.outputs if value in wide]


def _plan(
    handover: Handover,
    part: Graph,
    inputs: list[Input],
    detector: Detector | None,
    attention: list[str],
) -> Plan:
    wide = _wide_nodes(handover, part)
    plan = Plan(
        inputs=inputs,
        wide=wide,
        wide_ends=_wide_ends(handover, part, detector, wide),
        weighted=[node.name for node in part.ordered() if has_weights(node)],
        attention=attention,
        heads=[],
    )
    if not (detector and detector.decoder):
        return plan
    return replace(
        plan,
        heads=[[_node(end.raw) for end in level] for level in detector.levels],
        meta_arch=detector.decoder.meta_arch,
        keys=detector.decoder.keys,
        sigmoids=list(map(_node, detector.lacking_sigmoid)),
    )


def _form(is_cut: bool, decoder: Decoder | None, plan: Plan) -> str:
    parts = [decoder.title] if decoder else []
    if count := len({*plan.wide, *plan.wide_ends}):
        parts.append(f"{count:,} nodes set to 16 bits")
    form = "a float model, cut for the chip" if is_cut else "a float model"
    return f"{form}, with {' and '.join(parts)}" if parts else form


def _what_reaches_the_chip(handover: Handover, plan: Plan) -> str:
    kept = ["the equalized weights"] * bool(handover.graph.info.equalization)
    kept += ["the 16-bit layers (through `qopt finish`)"] * bool(plan.wide)
    return (
        f"Hailo's tool quantizes again: of qopt's choices, {' and '.join(kept) or 'none'} reach "
        "the chip. It finds its own ranges and rounding, so the score on the chip may differ"
    )


def _write_calibration(
    handover: Handover,
    draft: Draft,
    part: Graph,
    inputs: list[Input],
    pictures: dict[str, Picture],
    front: Graph | None,
) -> None:
    stacks, as_bytes = {entry.name: Stack(draft.file(entry.file)) for entry in inputs}, set[str]()
    for value, picture in handover.pictures.items():
        size = 4 * elements(value) * min(handover.dataset.count or 0, levels.MOST_IMAGES)
        whole = picture.is_8_bit_colour and picture.from_images and picture.step.fit.amount <= 255
        if whole and value.name in pictures and size > _MOST_FLOAT_BYTES:
            as_bytes.add(value.name)
            handover.notes.append(
                f"the calibration images are saved as uint8, since float32, the usual type, would "
                f"take {size / 1e9:.1f} GB; if Hailo's tool refuses that, convert them with NumPy"
            )
    orders = {value.name: axis_order(part, value) for value in part.inputs}
    try:
        has_data = handover.dataset.has_data
        run_front = Step(front, front.ordered(), front.outputs) if front and has_data else None
        for sample in handover.calibration_inputs(levels.MOST_IMAGES):
            sample |= run_front(sample) if run_front else {}
            for name, stack in stacks.items():
                array = _before_the_script(sample[name], orders[name], pictures.get(name))
                stack.append(
                    array.round().astype(np.uint8) if name in as_bytes else array.astype(np.float32)
                )
    except RunError as error:
        raise QoptError(
            f"the host's part does not run on the data: {error}", "check them"
        ) from None


def _before_the_script(array: Array, order: list[int], picture: Picture | None) -> Array:
    if picture is None:
        return _as_hailo(array, order)
    pixels = _as_hailo(picture.pixels(array), order)
    swapped = picture.step.per_channel("the input", picture.channels)[0]
    return pixels[..., swapped] if picture.step.swap_rb else pixels


def _script(plan: Plan, decoder: Decoder | None, settings: list[str]) -> list[str]:
    lines = normalization_lines(plan.inputs[0], 1, None) if len(plan.inputs) == 1 else []
    lines += [BEGIN, *(f"# Still missing: {what}." for what in plan.pending())]
    if plan.attention:
        lines += ["# As reported, with another model's names:"]
        lines += [f"#   {line}" for line in shortcuts.REPORTED_LINES]
    lines += [END]
    if decoder == YOLOV5 and plan.sigmoids:
        lines += ["change_output_activation(sigmoid)"]
    if decoder:
        how = f"meta_arch={decoder.meta_arch}, engine={decoder.engine}"
        lines += [f'nms_postprocess("{NMS}", {how})']
    if decoder == YOLOV8:
        lines += ["allocator_param(width_splitter_defuse=disabled)"]
    return lines + settings


def _commands(
    soc: str,
    script: str,
    inputs: list[Input],
    signals: list[str],
    starts: list[str],
    ends: list[str],
    named: bool,
) -> list[str]:
    chip = f"--hw-arch {shlex.quote(soc)}"
    parse = f"hailo parser onnx {MODEL} {chip} --net-name {NET} --har-path {NET}.har"
    if signals:
        parse = f"python3 parse.py {chip} --signals {shlex.join(signals)}"
    optimize = (
        f"hailo optimize {NET}.har {chip} --model-script {script} "
        f"--calib-set-path {inputs[0].file} --output-har-path optimized.har"
    )
    return [
        f"{parse} --start-node-names {shlex.join(starts)} --end-node-names {shlex.join(ends)}",
        *[f"qopt finish . {NET}.har"] * named,
        optimize if len(inputs) == 1 else f"python3 optimize.py {script}",
        f"hailo compiler optimized.har {chip}",
    ]


def _zoo_network(
    soc: str, starts: list[str], ends: list[str], picture: Picture | None
) -> dict[str, Any]:
    fit = picture.step.fit if picture else None
    preprocessing: dict[str, Any] = {
        "network_type": "classification",
        "meta_arch": _ZOO_RESIZES[fit.mode if fit else "stretch"],
    }
    if fit and fit.mode == "letterbox":
        preprocessing["padding_color"] = math.floor(fit.amount)
    return {
        "base": ["base/base.yaml"],
        "network": {"network_name": NET},
        "paths": {"network_path": [MODEL], "alls_script": None},
        # True keeps hailomz from normalizing the images before the script or the model does.
        "parser": {"nodes": [starts, ends], "normalization_params": {"normalize_in_net": True}},
        "preprocessing": preprocessing,
        "evaluation": {"dataset_name": "imagenet"},  # read, but not used for a folder of images
        "info": {"supported_hw_arch": [soc]},  # hailomz refuses a chip that is not listed
    }

"""Write the folder for Luxonis's modelconverter, which drives Qualcomm's SNPE."""

from collections.abc import Callable
from typing import Any, NamedTuple

from qopt.data.feeds import Feed
from qopt.graph.core import Value
from qopt.graph.protos import FLOATS, dtype_name, numpy_dtype
from qopt.qgraph.params import QuantParams
from qopt.quant.widths import FLOAT16, INT8, INT16
from qopt.targets.judge import Judge
from qopt.targets.survey import survey
from qopt.vendors.common.folder import Draft
from qopt.vendors.common.handover import MODEL, Handover, Written
from qopt.vendors.common.inputs import Picture, channels_last
from qopt.vendors.common.names import word
from qopt.vendors.common.text import as_yaml
from qopt.vendors.qualcomm.detector import rebuild
from qopt.vendors.qualcomm.finish import CONFIG, DLC, layout_of
from qopt.vendors.qualcomm.heads import archive_heads
from qopt.vendors.qualcomm.overrides import overrides
from qopt.vendors.qualcomm.pixels import BYTES, holds_bytes, take_pixels, take_words
from qopt.vendors.qualcomm.record_script import NN_DATA

YAML, OVERRIDES = "modelconverter.yaml", "overrides.json"
_MOST_INPUTS = 1024
_NEARLY_WHITE = 250
_ENCODINGS = {"RGB888i": "RGB", "BGR888i": "BGR", "GRAY8": "GRAY"}
_STORED = {INT8: "uint8", INT16: "uint16", FLOAT16: "float16"}


class _Input(NamedTuple):
    value: Value
    picture: Picture | None
    takes_pixels: bool
    dai_type: str | None  # of the camera's frames; None for what is sent as NNData
    folder: str
    order: list[int]  # of its axes, in SNPE

    @property
    def is_float_frame(self) -> bool:
        return self.dai_type is not None and self.value.dtype in FLOATS


def write(handover: Handover, draft: Draft) -> Written:
    if (detector := rebuild(handover)) is None:
        handover.cut_off_host()
    graph = handover.graph
    in_float16, was_quantized = handover.in_float16, bool(handover.params)
    inputs = [_input(handover, number, value) for number, value in enumerate(graph.inputs)]

    def feed(sample: Feed) -> Feed:
        pixels = {i.value.name: i.picture for i in inputs if i.takes_pixels and i.picture}
        sample = sample | {name: picture.pixels(sample[name]) for name, picture in pixels.items()}
        return {
            v.name: sample[v.name].astype(numpy_dtype(v.dtype), copy=False) for v in graph.inputs
        }

    # From dark frames SNPE would choose a range in which a camera's 255 is not 255.
    is_dark = not in_float16 and _write_calibration(handover, draft, inputs, feed) < _NEARLY_WHITE
    encodings = None if in_float16 else _encodings(handover, inputs, was_quantized, is_dark)
    keeps_ports = encodings is not None and (is_dark or _keeps_ports(handover, inputs))
    if encodings:
        draft.json(OVERRIDES, encodings)
    draft.model(MODEL, graph)
    draft.text(
        YAML, as_yaml(_converter_settings(handover, inputs, encodings is not None, keeps_ports))
    )
    heads = archive_heads(handover, detector)
    config = _archive_config(handover, inputs, heads)
    draft.json(CONFIG, config)
    form = f"a float model for {handover.default_precision}"
    if was_quantized and encodings:
        widths = [entries[0] for entries in encodings["activation_encodings"].values()]
        counts = {
            "8 bits": sum(entry["bitwidth"] == 8 for entry in widths),
            "16 bits": sum((e["dtype"], e["bitwidth"]) == ("int", 16) for e in widths),
            "float16": sum(entry["dtype"] == "float" for entry in widths),
        }
        tensors = ", ".join(f"{count:,} in {what}" for what, count in counts.items() if count)
        form = f"a float model with rounded weights, and overrides for its tensors: {tensors}"
    if detector:
        form += "; its head is rebuilt for DepthAI's parser"
    described = zip(inputs, config["model"]["inputs"], strict=True)
    return Written(
        form=form,
        check=survey(Judge(graph, handover.target)),
        commands=[
            f"modelconverter convert rvc4 --path {YAML} --to native --output-dir model",
            f"qopt finish . output/model/{DLC}",
        ],
        readme={
            "inputs": [_for_readme(handover, entry, stored) for entry, stored in described],
            # Otherwise SNPE chooses their ranges.
            "outputs": {
                value.name: handover.params[value].with_sign(False)
                for value in graph.outputs
                if keeps_ports and value in handover.params
            },
            "in_float16": in_float16,
            "keeps_ports": keeps_ports,
            "parser": heads[0]["parser"] if heads else None,
            "detector": detector,
        },
        plan={
            "inputs": {
                i.value.name: {
                    "shape": _sizes(i.value),
                    "dtype": numpy_dtype(i.value.dtype).name,
                    "order": i.order,
                }
                for i in inputs
            }
        },
        float_models=[MODEL],
        feed=feed,
        thresholds=detector.metadata.thresholds if detector else None,
        head=detector.head if detector else None,
        photo={
            "dai_type": inputs[0].dai_type if inputs else None,
            "in_float16": in_float16,
            "shapes": {value.name: tuple(_sizes(value)) for value in graph.outputs},
            **dict.fromkeys(("parsed", "nms_across_classes", "clips_boxes"), bool(detector)),
        },
    )


def _input(handover: Handover, number: int, value: Value) -> _Input:
    picture = handover.pictures.get(value)
    folder, dai_type = f"calibration/{number}_{word(value.name)}", None
    order = channels_last(handover.graph, value)
    is_frame = len(order) == 4 and _sizes(value)[0] == 1
    if len(order) == 4 and not is_frame and not handover.in_float16:
        handover.warnings.append(f"SNPE quantizes at a batch of 1, and {value.name!r} has more")
    if picture is None and is_frame and _takes_bytes(handover, value):
        dai_type = {1: "GRAY8", 3: "RGB888i"}.get(_sizes(value)[order[-1]])
        if value.name in handover.graph.info.two_bytes:
            dai_type = "RAW8"
    take_words(handover, value)
    takes_pixels = picture is not None and holds_bytes(handover, value, picture)
    if picture and takes_pixels:
        value = take_pixels(handover, value, picture)
        colour = "BGR888i" if picture.step.swap_rb else "RGB888i"
        dai_type = (colour if picture.channels == 3 else "GRAY8") if is_frame else None
        if picture.folded and handover.graph.info.preprocessing[value.name].swap_rb:
            handover.notes.append(
                f"{value.name!r} has a swap of red and blue folded in, and qopt feeds it RGB; "
                f"if the swap is meant for BGR frames, say BGR888i in {CONFIG}"
            )
    if handover.in_float16 or (value.dtype in FLOATS and dtype_name(value.dtype) != "float32"):
        dai_type = None
    return _Input(value, picture, takes_pixels, dai_type, folder, order)


def _takes_bytes(handover: Handover, value: Value) -> bool:
    params = handover.params.get(value)
    return dtype_name(value.dtype) == "uint8" or (
        params is not None and params.with_sign(False) == BYTES
    )


def _encodings(
    handover: Handover, inputs: list[_Input], quantized: bool, is_dark: bool
) -> dict[str, Any] | None:
    if (
        not (handover.params or handover.precisions or is_dark)
        and handover.default_precision == INT8
    ):
        return None
    # A frame's bytes become the input's codes as they are, whatever its calibration saw.
    handover.quantized.params |= {entry.value: BYTES for entry in inputs if entry.is_float_frame}
    return overrides(handover, complete=quantized)


def _keeps_ports(handover: Handover, inputs: list[_Input]) -> bool:
    """modelconverter would reset each input and output to 8 bits, with a range of its own."""
    outputs = {_stored_type(handover, value) for value in handover.graph.outputs}
    return outputs != {"uint8"} or not all(entry.dai_type for entry in inputs)


def _write_calibration(
    handover: Handover,
    draft: Draft,
    inputs: list[_Input],
    feed: Callable[[Feed], Feed],
) -> float:
    """Return how bright the darkest camera input gets."""
    for entry in inputs:
        # Even if empty: without a folder, modelconverter would calibrate on noise.
        draft.file(entry.folder).mkdir()
    lines, brightest = [], {entry.value.name: 0.0 for entry in inputs if entry.is_float_frame}
    for number, sample in enumerate(map(feed, handover.calibration_inputs(_MOST_INPUTS))):
        files = {entry.value.name: f"{entry.folder}/{number:04}.raw" for entry in inputs}
        for (name, file), entry in zip(files.items(), inputs, strict=True):
            array = sample[name].transpose(entry.order)
            draft.file(file).write_bytes(array.astype("<f4").tobytes())
            if name in brightest:
                brightest[name] = max(brightest[name], float(array.max()))
        lines.append(" ".join(f"{name}:={file}" for name, file in files.items()) + "\n")
    if not lines:
        return _NEARLY_WHITE
    draft.text("input_list.txt", "".join(lines))
    return min(brightest.values(), default=_NEARLY_WHITE)


def _converter_settings(
    handover: Handover, inputs: list[_Input], overridden: bool, keeps_ports: bool
) -> dict[str, Any]:
    entries = []
    for value, _, _, dai_type, folder, order in inputs:
        shape = _sizes(value)
        entry: dict[str, Any] = {
            "name": value.name,
            "shape": shape or [1],
            "layout": layout_of(len(shape) or 1, order == sorted(order)),
        }
        entry["data_type"] = dtype_name(value.dtype).replace("bool", "boolean")
        # Left out, this would make modelconverter swap red and blue.
        entry["encoding"] = _ENCODINGS.get(dai_type or "", "NONE")
        if not handover.in_float16:
            entry["calibration"] = {"path": folder}
        entries.append(entry)
    settings: dict[str, Any] = {"quantization_mode": "FP16_STANDARD"}
    if not handover.in_float16:
        wide = ["--act_bitwidth", "16"] * (handover.default_precision == INT16)
        settings = {
            "quantization_mode": "CUSTOM",
            "snpe_dlc_quant_args": ["--bias_bitwidth", "32", *wide],
        }
    if overridden:
        settings |= {"encodings": OVERRIDES, "strict_quantization_overrides": True}
        settings["normalize_io_encodings"] = not keeps_ports
    return {
        "name": "model",
        "input_model": MODEL,
        "onnx_simplification": False,
        "onnx_optimizations": False,
        "inputs": entries,
        "outputs": [{"name": value.name} for value in dict.fromkeys(handover.graph.outputs)],
        "rvc4": settings,
    }


def _sizes(value: Value) -> list[int]:
    return [size for size in value.shape or () if isinstance(size, int)]


def _stored_type(handover: Handover, value: Value) -> str:
    if value.dtype in FLOATS:
        return _STORED[FLOAT16 if handover.in_float16 else handover.precision(value)]
    name = dtype_name(value.dtype)
    return {"bool": "boolean", "int64": "int32"}.get(name, name)


def _archive_config(
    handover: Handover, inputs: list[_Input], heads: list[dict[str, Any]]
) -> dict[str, Any]:
    """SNPE lays inputs out channels last. The outputs' shapes are known only from the DLC."""
    described = []
    for value, _, _, dai_type, _, order in inputs:
        shape = [_sizes(value)[axis] for axis in order] or [1]
        described.append(
            {
                "name": value.name,
                "dtype": "uint8" if dai_type else _stored_type(handover, value),
                "input_type": "image" if dai_type else "raw",
                "shape": shape,
                "layout": layout_of(len(shape), channels_are_last=True),
                "preprocessing": {"dai_type": dai_type} if dai_type else {},
            }
        )
    precision = "float16" if handover.in_float16 else "int8"
    outputs = dict.fromkeys(handover.graph.outputs)
    return {
        "config_version": "1.0",
        "model": {
            "metadata": {"name": "model", "path": DLC, "precision": precision},
            "inputs": described,
            "outputs": [{"name": v.name, "dtype": _stored_type(handover, v)} for v in outputs],
            "heads": heads,
        },
    }


def _for_readme(handover: Handover, entry: _Input, stored: dict[str, Any]) -> dict[str, Any]:
    params: QuantParams | None = handover.params.get(entry.value)
    facts = {
        "params": params and params.with_sign(False),
        "span": params and params.span,
        "nn_type": NN_DATA.get(stored["dtype"], "INT"),
    }
    return entry._asdict() | stored | facts | {"is_float": entry.value.dtype in FLOATS}

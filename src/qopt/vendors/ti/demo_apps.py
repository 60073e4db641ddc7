"""Write param.yaml, dataset.yaml and model/, with which TI's edgeai-gst-apps run the folder."""

import colorsys
from typing import Any

from onnx import TensorProto

from qopt.graph.build import Builder
from qopt.graph.core import Graph, Value
from qopt.graph.extract import extract
from qopt.graph.protos import dtype_name
from qopt.tasks.head import DETECTION_TASKS, Head
from qopt.vendors.common.endings import end_with
from qopt.vendors.common.folder import Draft
from qopt.vendors.common.handover import MODEL, Handover
from qopt.vendors.common.inputs import Picture
from qopt.vendors.common.photo import why_no_program
from qopt.vendors.common.text import as_yaml

APP_MODEL, APP_ARTIFACTS = f"model/{MODEL}", "artifacts/app"
_GOLDEN_SECTION = 0.618  # of the colour wheel, which keeps neighbouring classes apart


def why_not(handover: Handover, has_detection_layer: bool) -> str:
    """Why the apps cannot run the model, if they cannot."""
    head = handover.head
    if head.task in DETECTION_TASKS and not has_detection_layer:
        return "they need the outputs of TIDL's detection layer"
    if head.task not in ("classification", "segmentation", "detection"):
        return f"the model is {head.description}"
    if why := why_no_program(handover):
        return why
    if any(picture.channels != 3 for picture in handover.pictures.values()):
        return "they give the model only colour images"
    if handover.tails and not has_detection_layer:
        return "they cannot run a tail on the host"
    return ""


def write(handover: Handover, model: Graph, draft: Draft) -> None:
    """`model` is the float one, since the apps let onnxruntime's optimizer move Q/DQ nodes."""
    head, (picture,) = handover.head, handover.pictures.values()
    if head.task != "detection":
        model = extract(model, [], [model.values()[head.outputs[0]]])
    if head.task == "segmentation" and head.activation != "argmax":
        _end_in_classes(model, head)
    draft.model(APP_MODEL, model)
    draft.text("param.yaml", as_yaml(_params(head, picture, model)))
    draft.text("dataset.yaml", as_yaml(_dataset(head)))


def _end_in_classes(model: Graph, head: Head) -> None:
    """The apps colour a map of class numbers, and would take the first class's scores for one."""
    builder, (scores,) = Builder(model, "classes"), model.outputs
    rank = len(scores.shape or ())
    axis = rank - 1 if head.channels_last else rank - 3
    if rank < 3 or (scores.shape or ())[axis] == 1:
        classes = builder.one("Greater", scores, 0.5 if head.activation == "sigmoid" else 0.0)
    else:
        classes = builder.one("ArgMax", scores, axis=axis, keepdims=1)
    dtype = TensorProto.UINT8 if head.classes <= 256 else TensorProto.INT32
    end_with(builder, [builder.one("Cast", classes, to=dtype)])


def _params(head: Head, picture: Picture, model: Graph) -> dict[str, Any]:
    shape = enumerate(model.inputs[0].shape or ())
    size = [int(length) for axis, length in shape if axis not in (0, picture.axis)]
    layout, fit = "NCHW" if picture.axis == 1 else "NHWC", picture.step.fit
    resize: int | list[int] = size.copy()
    if head.task == "classification":  # the apps scale its shorter side to this, and crop
        resize = round(max(size) / (fit.amount if fit.mode == "crop" else 1))
    mean, std = picture.mean_and_std
    postprocess: dict[str, Any] = {"data_layout": layout}
    if head.task == "detection":
        # TIDL gives the score before the class, and the apps want it after.
        swap = {"src_indices": [5, 4], "dst_indices": [4, 5]}
        postprocess = {"formatter": swap, "normalized_detections": False}
    return {
        "task_type": head.task,
        "preprocess": {
            "resize": resize,
            "crop": size,
            "data_layout": layout,
            "reverse_channels": picture.step.swap_rb,
        },
        "session": {
            "session_name": "onnxrt",
            "model_path": APP_MODEL,
            "artifacts_folder": APP_ARTIFACTS,
            "input_data_layout": layout,
            "input_optimization": not picture.normalizes,
            "input_mean": mean if picture.normalizes else None,
            "input_scale": [1 / part for part in std] if picture.normalizes else None,
            "input_details": list(map(_details, model.inputs)),
            "output_details": list(map(_details, model.outputs)),
        },
        "postprocess": postprocess,
        "metric": {"label_offset_pred": 0},
    }


def _details(value: Value) -> dict[str, Any]:
    kind = "float" if value.dtype == TensorProto.FLOAT else dtype_name(value.dtype)
    shape = [size if isinstance(size, int) else -1 for size in value.shape or ()]
    return {"name": value.name, "shape": shape, "type": f"tensor({kind})"}


def _dataset(head: Head) -> dict[str, Any]:
    numbers = range(max(head.classes, 2 if head.task == "segmentation" else 1))
    colours = (colorsys.hsv_to_rgb(number * _GOLDEN_SECTION % 1, 0.7, 1) for number in numbers)
    return {
        "categories": [
            {"id": number, "name": head.class_name(number), "supercategory": ""}
            for number in numbers
        ],
        "color_map": [[round(255 * part) for part in colour] for colour in colours],
    }

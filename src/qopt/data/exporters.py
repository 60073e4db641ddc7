"""Read the preprocessing and the class names that an exporter stored in a model or beside it.

A wrong guess is a silently wrong model. So a file counts only if it fits the model, and a step
that the options cannot express makes it count for nothing.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qopt.data.image_inputs import channels_of
from qopt.data.preprocessing import Fit, preprocessing_for
from qopt.errors import QoptError
from qopt.files import read_text
from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Value
from qopt.graph.layout import layout_of
from qopt.graph.protos import dtype_name
from qopt.options import DataOptions

_KEEPING_VALUES = ("Cast", "Identity", "Transpose", "Reshape", QUANTIZE, DEQUANTIZE)
_NORMALIZING = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
_HUGGING_FACE_INPUT = "pixel_values"
_OTHER_STEPS = ("do_pad", "keep_aspect_ratio", "rescale_offset", "include_top")
_CONVNEXT_STRETCHES_FROM = 384
# Another program's file of the same name may hold anything.
_UNFIT = (QoptError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class Exported:
    pixels: DataOptions
    source: str
    class_names: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()


def exported_settings(graph: Graph, path: Path | None) -> Exported | None:
    """For a model whose only input is an image in float, and that does not normalize it itself."""
    if len(graph.fed_inputs) != 1:
        return None
    (image,) = graph.fed_inputs
    if "float" not in dtype_name(image.dtype) or _is_normalized_inside(graph, image):
        return None
    for read in (_ultralytics, _hugging_face, _timm):
        for folder in _folders(path):
            with suppress(*_UNFIT):
                if found := read(graph, image, folder):
                    step = preprocessing_for([image], found.pixels)[image.name]
                    step.per_channel(image.name, channels_of(image) or 0)
                    return found
    return None


def _folders(path: Path | None) -> Iterator[Path | None]:
    yield path and path.parent
    if path and path.absolute().parent.name == "onnx":  # as in Hugging Face's repositories
        yield path.absolute().parent.parent


def _is_normalized_inside(graph: Graph, value: Value) -> bool:
    return any(
        node.kind in _NORMALIZING
        or (node.kind in _KEEPING_VALUES and _is_normalized_inside(graph, node.results[0]))
        for node in graph.readers(value)
    )


def _ultralytics(graph: Graph, image: Value, _: Path | None) -> Exported | None:
    stored = {entry.key: entry.value for entry in graph.header.metadata_props}
    if stored.get("author") != "Ultralytics":
        return None
    if channels_of(image) != int(stored.get("channels", 3)):
        return None
    resize = "crop" if stored["task"] == "classify" else "letterbox"
    if "RTDETR" in (stored.get("head", "") + stored.get("description", "")).upper().replace(
        "-", ""
    ):
        resize = "stretch"
    return Exported(DataOptions(std=[255.0], resize=resize), "the model's Ultralytics metadata")


def _hugging_face(graph: Graph, image: Value, folder: Path | None) -> Exported | None:
    if folder is None or image.name != _HUGGING_FACE_INPUT:
        return None
    config = _json(file := folder / "preprocessor_config.json")
    size, fit = _hugging_face_fit(config)
    if size != _size(image) or any(map(config.get, _OTHER_STEPS)):
        return None
    swaps = config.get("do_flip_channel_order", False)
    scale = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    mean, std = [0.0], [1.0]
    if config.get("do_normalize", "do_flip_channel_order" not in config):
        mean, std = config["image_mean"], config["image_std"]
    mean, std = (_scaled(numbers, scale)[:: -1 if swaps else 1] for numbers in (mean, std))
    names: tuple[str, ...] = ()
    with suppress(*_UNFIT):
        names = _class_names(graph, _json(folder / "config.json")["id2label"])
    pixels = DataOptions(mean=mean, std=std, swap_rb=bool(swaps), resize=str(fit))
    return Exported(pixels, str(file), names, (file, folder / "config.json"))


def _hugging_face_fit(config: dict[str, Any]) -> tuple[tuple[int, int], Fit]:
    """The height and width that the processor gives, and how a photo gets them."""

    def sides(size: Any) -> tuple[int, int]:
        if isinstance(size, int):
            return size, size
        if size.get("shortest_edge") and not size.get("longest_edge"):
            return sides(size["shortest_edge"])
        return size["height"], size["width"]

    size, share = sides(config["size"]), config.get("crop_pct")
    kind = config.get("image_processor_type") or config.get("feature_extractor_type", "")
    if kind.startswith("ConvNext"):
        return size, Fit("crop", share or 0.875) if size[0] < _CONVNEXT_STRETCHES_FROM else Fit()
    if config.get("do_center_crop"):
        cropped = sides(config["crop_size"])
        share = 0.875 if kind.startswith("Levit") else share or 1
        return cropped, Fit("crop", share * cropped[0] / size[0])
    if not isinstance(config["size"], int) and not config["size"].get("height"):
        raise ValueError("the size follows each photo's proportions")
    return size, Fit()


def _timm(graph: Graph, image: Value, folder: Path | None) -> Exported | None:
    if folder is None:
        return None
    config = _json(file := folder / "config.json")
    data = config["pretrained_cfg"]
    shape = [channels_of(image), *_size(image)]
    if shape not in (data["input_size"], data.get("test_input_size")):
        return None
    if not _has_classes(graph, config["num_classes"] or config["num_features"]):
        return None
    share = data.get("crop_pct", 0.875)
    if shape != data["input_size"]:
        share = data.get("test_crop_pct", share)
    mode = data.get("crop_mode", "center")
    if mode != "center" and (mode, share) != ("squash", 1):
        return None
    fit = Fit("crop", share) if mode == "center" else Fit()
    mean, std = (_scaled(data[key], 255) for key in ("mean", "std"))
    names = _class_names(graph, config.get("label_names") or [])
    return Exported(DataOptions(mean=mean, std=std, resize=str(fit)), str(file), names, (file,))


def _json(file: Path) -> Any:
    return json.loads(read_text(file)) if file.is_file() else {}


def _size(image: Value) -> tuple[object, ...]:
    layout = layout_of(image)
    return tuple(image.shape[axis] for axis in layout.spatial) if layout and image.shape else ()


def _scaled(numbers: Any, scale: float) -> list[float]:
    return [float(f"{number * scale:.9g}") for number in np.ravel(numbers)]


def _has_classes(graph: Graph, count: int) -> bool:
    shapes = (value.shape or () for value in graph.outputs)
    return any(count in (shape[1], shape[-1]) for shape in shapes if len(shape) > 1)


def _class_names(graph: Graph, names: Any) -> tuple[str, ...]:
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    # LABEL_0 is what Hugging Face writes for a class without a name.
    are_real = all(isinstance(name, str) and not name.startswith("LABEL_") for name in names)
    return tuple(names) if are_real and _has_classes(graph, len(names)) else ()

"""Read the input size, preprocessing and class names that an exporter left in or beside a model.

A wrong guess is a silently wrong model. So a file counts only if it fits the model, and a step
that the options cannot express makes it count for nothing.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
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
_HUGGING_FACE_INPUT, PROCESSOR = "pixel_values", "preprocessor_config.json"
_OTHER_STEPS = ("do_pad", "keep_aspect_ratio", "rescale_offset", "include_top")
_CONVNEXT_STRETCHES_FROM = 384
# Another program's file of the same name may hold anything.
_UNFIT = (QoptError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class Exported:
    pixels: DataOptions
    source: str
    shape: tuple[int, ...] | None  # of the input, with its free dimensions filled in
    class_names: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    stretches_first: bool = False  # and then crops, whereas qopt's crop keeps the proportions


def exported_settings(graph: Graph, path: Path | None) -> Exported | None:
    """For a model whose only input is an image in float, and that does not normalize it itself.

    A free dimension fits any size.
    """
    if (image := _raw_image(graph)) is None:
        return None
    for read in (_ultralytics, _hugging_face, _timm):
        for folder in _folders(path):
            with suppress(*_UNFIT):
                if found := read(graph, image, folder):
                    sized = replace(image, shape=found.shape or image.shape)
                    step = preprocessing_for([sized], found.pixels)[image.name]
                    step.per_channel(image.name, channels_of(sized) or 0)
                    return found
    return None


def settings_file(graph: Graph, path: Path | None) -> Path | None:
    """A file that seems to be meant for this model's preprocessing, whether or not it fits."""
    if (image := _raw_image(graph)) is None:
        return None
    for folder in filter(None, _folders(path)):
        if image.name == _HUGGING_FACE_INPUT and (file := folder / PROCESSOR).is_file():
            return file
        with suppress(*_UNFIT):
            if (file := folder / "config.json").is_file() and '"pretrained_cfg"' in read_text(file):
                return file
    return None


def _raw_image(graph: Graph) -> Value | None:
    if len(graph.fed_inputs) != 1:
        return None
    (image,) = graph.fed_inputs
    is_raw = "float" in dtype_name(image.dtype) and not _is_normalized_inside(graph, image)
    return image if is_raw else None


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
    if channels_of(image) != (channels := int(stored.get("channels", 3))):
        return None
    resize = "crop" if stored["task"] == "classify" else "letterbox"
    described = stored.get("head", "") + stored.get("description", "")
    if "RTDETR" in described.upper().replace("-", ""):
        resize = "stretch"
    shape = None
    with suppress(*_UNFIT):
        shape = _filled(image, [channels, *json.loads(stored["imgsz"])])
    pixels = DataOptions(std=[255.0], resize=resize)
    return Exported(pixels, "the model's Ultralytics metadata", shape)


def _hugging_face(graph: Graph, image: Value, folder: Path | None) -> Exported | None:
    if folder is None or image.name != _HUGGING_FACE_INPUT:
        return None
    config = _json(file := folder / PROCESSOR)
    size, share, stretches = _hugging_face_fit(config)
    if any(map(config.get, _OTHER_STEPS)):
        return None
    swaps = config.get("do_flip_channel_order", False)
    scale = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    mean, std = [0.0], [1.0]
    if config.get("do_normalize", "do_flip_channel_order" not in config):
        mean, std = config["image_mean"], config["image_std"]
    mean, std = (_scaled(numbers, scale)[:: -1 if swaps else 1] for numbers in (mean, std))
    channels = channels_of(image)
    if not isinstance(channels, int):  # Optimum leaves even that free
        channels = _json(folder / "config.json").get("num_channels", 3)
    if (shape := _filled(image, [channels, *size])) is None:
        return None
    names: tuple[str, ...] = ()
    with suppress(*_UNFIT):
        names = _class_names(graph, _json(folder / "config.json")["id2label"])
    pixels = DataOptions(mean=mean, std=std, swap_rb=bool(swaps), resize=_resize(share, stretches))
    files = file, folder / "config.json"
    return Exported(pixels, str(file), shape, names, files, stretches and share != 1)


def _hugging_face_fit(config: dict[str, Any]) -> tuple[tuple[int, int], float, bool]:
    """The height and width that it gives, the share that it crops, and whether it stretches."""

    def sides(size: Any) -> tuple[int, int]:
        if isinstance(size, int):
            return size, size
        if size.get("shortest_edge") and not size.get("longest_edge"):
            return sides(size["shortest_edge"])
        return size["height"], size["width"]

    size, share = sides(config["size"]), config.get("crop_pct")
    has_both_sides = isinstance(config["size"], dict) and bool(config["size"].get("height"))
    kind = config.get("image_processor_type") or config.get("feature_extractor_type", "")
    if kind.startswith("ConvNext") and size[0] < _CONVNEXT_STRETCHES_FROM:
        return size, share or 0.875, False
    if config.get("do_center_crop"):
        cropped = sides(config["crop_size"])
        share = 0.875 if kind.startswith("Levit") else share or 1
        return cropped, share * cropped[0] / size[0], has_both_sides
    if not (has_both_sides or isinstance(config["size"], int) or kind.startswith("ConvNext")):
        raise ValueError("the size follows each photo's proportions")
    return size, 1, True


def _resize(share: float, stretches: bool) -> str:
    return str(Fit() if stretches and share == 1 else Fit("crop", share))


def _timm(graph: Graph, image: Value, folder: Path | None) -> Exported | None:
    if folder is None:
        return None
    config = _json(file := folder / "config.json")
    data = config["pretrained_cfg"]
    shape, share = _filled(image, data["input_size"]), data.get("crop_pct", 0.875)
    if shape is None:
        shape, share = _filled(image, data["test_input_size"]), data.get("test_crop_pct", share)
    if shape is None:
        return None
    if not _has_classes(graph, config["num_classes"] or config["num_features"]):
        return None
    if (mode := data.get("crop_mode", "center")) not in ("center", "squash"):
        return None
    stretches = mode == "squash"
    mean, std = (_scaled(data[key], 255) for key in ("mean", "std"))
    names = _class_names(graph, config.get("label_names") or [])
    pixels = DataOptions(mean=mean, std=std, resize=_resize(share, stretches))
    return Exported(pixels, str(file), shape, names, (file,), stretches and share != 1)


def _json(file: Path) -> Any:
    return json.loads(read_text(file)) if file.is_file() else {}


def _filled(image: Value, stated: list[Any]) -> tuple[int, ...] | None:
    """The input's shape with these channels, height and width, unless it has others."""
    if (layout := layout_of(image)) is None or image.shape is None:
        return None
    sizes = dict(zip((layout.channels, *layout.spatial), map(int, stated), strict=True))
    if list(sizes.values()) != stated or min(stated) < 1 or sizes.pop(None, 1) != 1:
        return None
    shape = []
    for axis, own in enumerate(image.shape):
        if isinstance(own, int) and sizes.get(axis, own) != own:
            return None
        shape.append(own if isinstance(own, int) else sizes.get(axis, 1))
    return tuple(shape)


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

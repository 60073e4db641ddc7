"""Read a folder's config.json back, and decode as it tells DepthAI to."""

import json
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from qopt.data.feeds import Feed
from qopt.errors import QoptError
from qopt.files import read_text
from qopt.graph.extract import extract
from qopt.tasks.detections import Thresholds
from qopt.tasks.predictions import Prediction
from qopt.vendors.common.exported import ExportedFolder, Predictor, float_runner
from qopt.vendors.common.folder import blaming
from qopt.vendors.common.handover import MODEL
from qopt.vendors.qualcomm import parser
from qopt.vendors.qualcomm.finish import CONFIG
from qopt.vendors.qualcomm.heads import YOLO_PARSERS


class _Input(msgspec.Struct):
    name: str
    preprocessing: dict[str, Any] = {}


class _Head(msgspec.Struct):
    parser: str
    metadata: dict[str, Any]


class _Model(msgspec.Struct):
    inputs: list[_Input]
    heads: list[_Head] | None = None


class _Config(msgspec.Struct):
    model: _Model


def _model(folder: Path) -> _Model:
    with blaming(folder / CONFIG):
        return msgspec.convert(json.loads(read_text(folder / CONFIG)), _Config).model


def bgr_inputs(folder: ExportedFolder) -> list[str]:
    inputs = _model(folder.path).inputs
    return [entry.name for entry in inputs if entry.preprocessing.get("dai_type") == "BGR888i"]


def yolo_heads(folder: Path) -> list[_Head]:
    return [head for head in _model(folder).heads or () if head.parser in YOLO_PARSERS]


def predictor(folder: ExportedFolder, from_outputs: bool = False) -> Predictor:
    """The parsers for classes and segments do just what the model's own decoding does.

    With `from_outputs`, a detector's predictor takes the chip's outputs in place of a feed.
    """
    yolos = yolo_heads(folder.path)
    if not yolos:
        return folder.own_predictor()
    with blaming(folder.path / CONFIG):
        metadata = msgspec.convert(yolos[0].metadata, parser.YoloMetadata)
    head, chip = folder.head, folder.graph(MODEL)
    size, values = head.input_size, chip.values()
    if size is None or not head.levels or not values.keys() >= {*head.raw_tensors}:
        raise QoptError(
            f"{folder.path / CONFIG} has a YOLO head, and the model is {head.description}",
            "remove that head, or export again",
        )
    run_body = folder.runner(head.raw_tensors)
    run_head = float_runner(extract(chip, [values[n] for n in head.raw_tensors], chip.outputs))

    def predict(feed: Feed, thresholds: Thresholds) -> list[Prediction]:
        outputs = feed if from_outputs else run_head(dict(run_body(feed)))
        in_float16 = {n: a.astype(np.float16).astype(np.float32) for n, a in outputs.items()}
        with blaming(folder.path / CONFIG, "is damaged, and its head does not fit the model"):
            return [parser.parse(metadata, in_float16, size, thresholds)]

    return Predictor(predict, metadata.thresholds, parser.NAME, tuple(parser.rules(metadata)))

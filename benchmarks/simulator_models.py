"""The models that the simulator's benchmarks share, quantized by onnxruntime's quantize_static.

CORPUS is a folder of NAME.onnx with a manifest.json, which gives each model's `inputs` (name to
shape), `mean` and `std`. IMAGES is a folder of photos.
"""

import argparse
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from PIL import Image

CALIBRATION_IMAGES = 4
EXACT_ON_AVX2 = "session.x64quantprecision"
TYPES = {"uint8": quantization.QuantType.QUInt8, "int8": quantization.QuantType.QInt8}


def argument_parser(description: str, models: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, epilog=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--models", nargs="+", default=models.split())
    parser.add_argument("--cache", type=Path, default=Path("build/quantized"))
    return parser


def arguments(description: str, models: str) -> argparse.Namespace:
    return argument_parser(description, models).parse_args()


def feeds(given: argparse.Namespace, name: str, start: int, count: int) -> Iterator[dict]:
    facts = json.loads((given.corpus / "manifest.json").read_text())[name]
    ((tensor, (_, _, height, width)),) = facts["inputs"].items()
    for path in sorted(given.images.iterdir())[start : start + count]:
        pixels = np.asarray(Image.open(path).convert("RGB").resize((width, height)))
        x = (pixels - np.array(facts["mean"])) / facts["std"]
        yield {tensor: np.ascontiguousarray(x.transpose(2, 0, 1)[None], np.float32)}


def quantized(given: argparse.Namespace, name: str, activations: str) -> Path:
    """With int8 weights, per channel."""
    path = given.cache / f"{name}.{activations}.onnx"
    if path.exists():
        return path
    items = feeds(given, name, 0, CALIBRATION_IMAGES)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(items, None)

    logging.disable(logging.WARNING)
    given.cache.mkdir(parents=True, exist_ok=True)
    source, model = given.cache / "float.onnx", onnx.load(given.corpus / f"{name}.onnx")
    old = model.opset_import[0].version < 13
    onnx.save(onnx.version_converter.convert_version(model, 13) if old else model, source)
    # Without this step it skips weights in Constant nodes, and quantizes the sizes of Pads.
    quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
    options = {"per_channel": True, "activation_type": TYPES[activations]}
    quantization.quantize_static(source, path, Reader(), **options)
    return path


def session(
    model: Path | bytes, threads: int, *entries: str, keep_layout: bool = False
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    if keep_layout:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.log_severity_level, options.intra_op_num_threads = 3, threads
    for entry in entries:
        options.add_session_config_entry(entry, "1")
    return onnxruntime.InferenceSession(model, options)

"""Quantize a model of one input on random data, and save that data: MODEL QDQ INPUTS.npy."""

import logging
import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, quantize_static


class Reader(CalibrationDataReader):
    def __init__(self, name: str, arrays: np.ndarray) -> None:
        self._feeds = ({name: array} for array in arrays)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


if __name__ == "__main__":
    model, quantized, data = sys.argv[1:]
    (image,) = onnx.load(model).graph.input
    shape = [dim.dim_value for dim in image.type.tensor_type.shape.dim]
    inputs = np.random.default_rng(0).standard_normal((16, *shape), np.float32)
    logging.disable(logging.WARNING)
    # On half of them, so that the others have something to saturate.
    quantize_static(model, quantized, Reader(image.name, inputs[:8]))
    np.save(data, inputs)

"""Give archives to DepthAI's own parsers, without a device, and write their answers as JSON.

Run by luxonis_head_checks.py with the Python of modelconverter's venv. Each folder's photo.py
runs as on a device: onnxruntime stands in for the chip, and all messages and parsers are real.
"""

import json
import runpy
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import luxonis_offline  # noqa: F401

# isort: split
import depthai as dai
import numpy as np
import onnxruntime
from depthai_nodes.node import ClassificationParser, SegmentationParser, YOLOExtendedParser
from depthai_nodes.node.parsers.utils import decode_head
from luxonis_ml.nn_archive import Config
from PIL import Image

TYPE = dai.TensorInfo.DataType
PIPELINE = dai.Pipeline


def chip(folder, frame):
    """The model's outputs for a frame."""
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"))
    pixels = np.array(frame.getData()).reshape(1, frame.getHeight(), frame.getWidth(), 3)
    feed = {session.get_inputs()[0].name: pixels.transpose(0, 3, 1, 2).astype(np.float32)}
    names = [output.name for output in session.get_outputs()]
    results = (a if a.dtype.kind == "f" else a.astype(np.int32) for a in session.run(None, feed))
    return dict(zip(names, results, strict=True))


def message_of(outputs, frame, native):
    """`addTensor` gives a batch of 1 a stride of 0, which the native parsers refuse."""
    message = dai.NNData()
    for name, array in outputs.items():
        if native and array.ndim == 4:
            array = array[0]
        elif native and name.startswith("kpt"):
            array = np.repeat(array, 2, 0)
        message.addTensor(name, array, TYPE.FP16 if array.dtype.kind == "f" else TYPE.INT)
    message.setTransformation(frame.getTransformation())
    return message


def natively(kind, archive, message):
    with PIPELINE(createImplicitDevice=False) as pipeline:
        parser = pipeline.create(kind)
        parser.setNNArchiveHead(archive.getConfig().model.heads[0])
        parser.setRunOnHost(True)
        messages, results = parser.input.createInputQueue(), parser.out.createOutputQueue()
        pipeline.start()
        messages.send(message)
        return results.get(timedelta(seconds=30))


def in_python(kind, archive, message):
    with PIPELINE(createImplicitDevice=False) as pipeline:
        parser = pipeline.create(kind).build(decode_head(archive.getConfig().model.heads[0]))
        given = parser.extract(message)
        if kind is ClassificationParser:
            return parser.compute(given, is_softmax=parser.is_softmax)
        if kind is SegmentationParser:
            return parser.compute(given, classes_in_one_layer=parser.classes_in_one_layer)
        return parser.compute(given)


def parsed(folder, photo):
    archive, found = dai.NNArchive(str(folder / "model.tar.xz")), {}
    heads = Config(**json.loads((folder / "config.json").read_text())).model.heads
    found["schema"] = [type(head.metadata).__name__ for head in heads]
    pipeline = mock.MagicMock()
    network = pipeline.return_value.__enter__.return_value.create.return_value

    def result():
        (frame,), _ = network.input.createInputQueue.return_value.send.call_args
        outputs = chip(folder, frame)
        plain, for_native = message_of(outputs, frame, False), message_of(outputs, frame, True)
        parser = heads[0].parser if heads else ""
        if parser.startswith("YOLO"):
            found["python"] = in_python(YOLOExtendedParser, archive, plain)
            answer = natively(dai.node.DetectionParser, archive, for_native)
            found["count"] = len(answer.detections)
            return answer
        if parser == "ClassificationParser":
            found["python"] = in_python(ClassificationParser, archive, plain)
            answer = natively(dai.beta.node.ClassificationParser, archive, plain)
            found["native"] = dict(zip(answer.classes, answer.scores, strict=True))
        if parser == "SegmentationParser":
            found["python"] = in_python(SegmentationParser, archive, plain)
            found["native"] = natively(dai.node.SegmentationParser, archive, for_native).getCvMask()
        return plain

    network.out.createOutputQueue.return_value.get.side_effect = result
    program = runpy.run_path(str(folder / "photo.py"))
    pixels, _, _ = program["fitted"](Image.open(photo).convert("RGB"))
    with mock.patch.object(dai, "Pipeline", pipeline):
        found["device"] = program["on_device"](pixels)
    (node,), _ = pipeline.return_value.__enter__.return_value.create.call_args
    assert {"setNNArchive", "input", "out"} <= set(dir(node))
    return found | {"pc": program["on_pc"](pixels)}


if __name__ == "__main__":
    answer, *jobs = map(Path, sys.argv[1:])
    answers = [parsed(folder, photo) for folder, photo in zip(jobs[::2], jobs[1::2], strict=True)]
    answer.write_text(json.dumps(answers, default=lambda array: array.tolist()))

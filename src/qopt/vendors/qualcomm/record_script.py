#!/usr/bin/env python3
"""Save what Qualcomm's emulator or an RVC4 makes of this folder's model, for `qopt confirm`.

emulator: needs `pip install onnxruntime-qnn onnx` on x86-64 Linux.
device: needs DepthAI 3, and the model.tar.xz of `qopt finish`.
Exit status: 0 done, 1 the tool failed and that was saved, 2 something is missing or wrong.
"""

from __future__ import annotations

from qopt.vendors.common.recorder import (
    HERE,
    Recording,
    common_arguments,
    fail,
    manifest,
    recording,
    spread,
)

# isort: split
import argparse
import json
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

PROVIDER, PARTITION = "QNNExecutionProvider", "partition.json"
# Without the first two it emulates an older core, whose numbers differ.
BACKEND = {"soc_model": "43", "htp_arch": "73", "offload_graph_io_quantization": "0"}
NN_DATA = {"uint8": "U8F", "uint16": "U16F", "float16": "FP16", "float32": "FP32", "int8": "I8"}
ERRORS_ONLY = 3
LONGEST_WAIT = timedelta(minutes=2)


def archive_inputs() -> Any:
    return json.loads((HERE / "config.json").read_bytes())["model"]["inputs"]


def read_inputs(listing: Path, most: int) -> list[dict[str, Any]]:
    """From SNPE's list of files, with their channels last."""
    lines = listing.read_text().splitlines() if listing.is_file() else []
    lines = [line for line in lines if ":=" in line]
    if not lines:
        fail(f"{listing} lists no inputs; export with --data, or give --data here")
    feeds: list[dict[str, Any]] = []
    for index in spread(len(lines), most):
        files = dict(item.split(":=", 1) for item in lines[index].split() if ":=" in item)
        feeds.append({})
        for entry in archive_inputs():
            path = listing.parent / files.get(entry["name"], "")
            if not path.is_file() or path.stat().st_size != 4 * np.prod(entry["shape"]):
                fail(f"{listing} names no file of float32{entry['shape']} for {entry['name']}")
            feeds[-1][entry["name"]] = np.fromfile(path, "<f4").reshape(entry["shape"])
    return feeds


def as_onnx(feed: dict[str, Any]) -> dict[str, Any]:
    arrays = {}
    for name, of in manifest()["plan"]["inputs"].items():
        array = feed[name].transpose(np.argsort(of["order"] or [0])).reshape(of["shape"])
        arrays[name] = array.astype(of["dtype"], order="C")
    return arrays


def open_session(model: str | bytes, log_level: int = ERRORS_ONLY) -> Any:
    """On the emulated Hexagon V73."""
    import onnxruntime
    import onnxruntime_qnn

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = log_level
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    backend = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), **BACKEND}
    options.add_provider_for_devices(emulated_devices(), backend)
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def emulated_devices() -> list[Any]:
    import onnxruntime
    import onnxruntime_qnn

    if not any(device.ep_name == PROVIDER for device in onnxruntime.get_ep_devices()):
        library = onnxruntime_qnn.get_library_path()
        onnxruntime.register_execution_provider_library(PROVIDER, library)
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]


def on_emulator(given: argparse.Namespace, feeds: list[dict[str, Any]]) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnx
        import onnxruntime
        import onnxruntime_qnn
    except ImportError as error:
        fail(f"{error}; run: pip install onnxruntime-qnn onnx")
    onnxruntime.set_default_logger_severity(ERRORS_ONLY)

    def run(npu: Any, feed: dict[str, Any]) -> dict[str, Any]:
        results = npu.run(None, as_onnx(feed))
        return {output.name: results[index] for index, output in enumerate(npu.get_outputs())}

    # The emulator reads no overrides, so it gets the QDQ model that they were written from.
    quantized = HERE / "reference" / "quantized.onnx"
    model = onnx.load(quantized if quantized.exists() else HERE / "model.onnx")
    source = f"Qualcomm's emulator (onnxruntime-qnn {onnxruntime_qnn.__version__})"
    with recording(given, source + ("" if quantized.exists() else ", in float16")) as record:
        npu = open_session(model.SerializeToString())
        parts = [
            {"on_npu": part.ep_name == PROVIDER, "nodes": [node.name for node in part.get_nodes()]}
            for part in npu.get_provider_graph_assignment_info()
        ]
        record.add_file(PARTITION, json.dumps(parts).encode())
        for feed in feeds:
            record.add_run(as_onnx(feed), run(npu, feed))
        if given.layers:
            with record.optional("the layers"):
                expose_layers(model.graph)
                record.add_layers(run(open_session(model.SerializeToString()), feeds[0]))


def expose_layers(graph: Any) -> None:
    """Make an output of each quantized activation, or of every activation in a float model."""
    known = {value.name for value in (*graph.initializer, *graph.output)}
    readers = [node for node in graph.node if node.op_type == "DequantizeLinear"] or graph.node
    for node in readers:
        if not known.issuperset(node.input) and node.output[0] not in known:
            graph.output.add(name=node.output[0])


def message_for(dai: Any, entry: dict[str, Any], array: Any) -> Any:
    if entry["input_type"] == "image":
        _, height, width, channels = array.shape
        frame = dai.ImgFrame()
        frame.setData(np.rint(array).clip(0, 255).astype(np.uint8).ravel())
        frame.setType(getattr(dai.ImgFrame.Type, entry["preprocessing"]["dai_type"]))
        frame.setSize(width, height)
        frame.setStride(width * channels)
        frame.setTransformation(dai.ImgTransformation(width, height))
        return frame
    is_float = manifest()["plan"]["inputs"][entry["name"]]["dtype"].startswith("float")
    if is_float and entry["dtype"].startswith("uint"):
        path = HERE / "overrides.json"
        encodings = json.loads(path.read_bytes())["activation_encodings"] if path.exists() else {}
        if "scale" not in encodings.get(entry["name"], [{}])[0]:
            fail(f"SNPE chose the scale of {entry['name']}; export a quantized model")
        encoding = encodings[entry["name"]][0]
        codes = np.rint(array / encoding["scale"]) - encoding["offset"]
        array = codes.clip(0, np.iinfo(entry["dtype"]).max)
    kind = NN_DATA.get(entry["dtype"], "INT")
    message = dai.NNData()
    tensor = array.astype("int32" if kind == "INT" else entry["dtype"])
    message.addTensor(entry["name"], tensor, dataType=getattr(dai.TensorInfo.DataType, kind))
    return message


def run_pipeline(record: Recording, dai: Any, feeds: list[dict[str, Any]]) -> None:
    entries = archive_inputs()
    with dai.Pipeline() as pipeline:
        network = pipeline.create(dai.node.NeuralNetwork)
        network.setNNArchive(dai.NNArchive(str(HERE / "model.tar.xz")))
        ports = [network.inputs[e["name"]] for e in entries] if entries[1:] else [network.input]
        queues = [port.createInputQueue() for port in ports]
        answers = network.out.createOutputQueue()
        pipeline.start()
        for feed in feeds:
            for index, entry in enumerate(entries):
                queues[index].send(message_for(dai, entry, feed[entry["name"]]))
            answer = answers.get(LONGEST_WAIT)
            if answer is None:
                raise TimeoutError(f"the device gave no answer within {LONGEST_WAIT}")
            names = answer.getAllLayerNames()
            record.add_run(as_onnx(feed), {n: answer.getTensor(n, dequantize=True) for n in names})


def on_device(given: argparse.Namespace, feeds: list[dict[str, Any]]) -> None:
    if given.layers:
        fail("a device gives no layers; leave out --layers, or use the emulator")
    if not (HERE / "model.tar.xz").exists():
        fail("there is no model.tar.xz in the folder; run `qopt finish` as README.md says")
    os.environ.setdefault("DEPTHAI_TELEMETRY", "0")
    try:
        import depthai
    except ImportError as error:
        fail(f"{error}; run: pip install depthai")
    with recording(given, f"the device (DepthAI {depthai.__version__})") as record:
        run_pipeline(record, depthai, feeds)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("on", choices=["emulator", "device"])
    common_arguments(parser, data="a list such as input_list.txt")
    given = parser.parse_args(argv)
    feeds = read_inputs(given.data or HERE / "input_list.txt", given.inputs)
    (on_device if given.on == "device" else on_emulator)(given, feeds)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Save what Hailo's parser, emulator or chip makes of this folder's model, for `qopt confirm`.

parser: needs the Dataflow Compiler, and saves its reasons if it refuses a node.
emulator: needs the Dataflow Compiler and optimized.har.
device: needs HailoRT and model.hef.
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
import importlib
import json
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

NETWORK = "network.hn"
SOURCES = "sources.json"  # for each output, the ONNX nodes that it comes from
MOST_MILLISECONDS = 10_000


def package(name: str, product: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        fail(f"{error}; run this where {product} is installed")


def needed(name: str) -> str:
    if not (HERE / name).exists():
        fail(f"there is no {name} in the folder; make it as README.md says")
    return str(HERE / name)


def read_inputs(given: argparse.Namespace) -> dict[str, Any]:
    """By their ONNX names, each as a stack that is laid out as for calibration."""
    stacks = {}
    for entry in manifest()["plan"]["inputs"]:
        path = (given.data or HERE) / entry["file"]
        if not path.is_file():
            fail(f"there is no {path}; export with --data, or give --data here")
        stack = np.load(path, mmap_mode="r")
        if list(stack.shape[1:]) != entry["shape"]:
            fail(f"{path} holds inputs of {list(stack.shape[1:])}, not {entry['shape']}")
        stacks[entry["name"]] = np.array(stack[spread(len(stack), given.inputs)], np.float32)
    return stacks


def by_layer(stacks: dict[str, Any]) -> dict[str, Any]:
    """For several inputs, whose layers `qopt finish` has named."""
    names = {entry["file"]: entry["name"] for entry in manifest()["plan"]["inputs"]}
    files = json.loads(Path(needed("inputs.json")).read_bytes())["files"]
    return {layer: stacks[names[file]] for layer, file in files.items()}


def on_parser(given: argparse.Namespace) -> None:
    client = package("hailo_sdk_client", "the Dataflow Compiler")
    asked = manifest()["plan"]["parse"]
    options = {"start_node_names": asked["starts"], "end_node_names": asked["ends"]}
    if asked["signals"]:
        dims = package("hailo_sdk_client.exposed_definitions", "the Dataflow Compiler").Dims
        axes = [dims.BATCH, dims.CHANNELS, dims.WIDTH]
        options["net_input_format"] = dict.fromkeys(asked["signals"], axes)
    with recording(given, "Hailo's parser") as record:
        runner = client.ClientRunner(hw_arch=asked["soc"])
        runner.translate_onnx_model(needed("model.onnx"), "model", **options)
        record.add_file(NETWORK, json.dumps(runner.get_hn_dict()).encode())


def save_layers(record: Recording, model: Any, layers: dict[str, Any], first: Any) -> None:
    """As Hailo's diagnostic tool does it, through a private attribute."""
    tensorflow = importlib.import_module("tensorflow")
    names = [name for name, layer in layers.items() if layer["type"] != "output_layer"]
    model = model._model
    model.compile(save_interlayer=[name for name in names if layers[name].get("original_names")])

    def run(data: Any) -> Any:
        model(data)
        return model.interlayer_tensors

    tensors = tensorflow.function(run)(first)
    record.add_layers({name: np.asarray(tensor) for name, tensor in tensors.items()})


def on_emulator(given: argparse.Namespace) -> None:
    client, stacks = package("hailo_sdk_client", "the Dataflow Compiler"), read_inputs(given)
    har, only = needed("optimized.har"), next(iter(stacks.values()))
    data = by_layer(stacks) if len(stacks) > 1 else only
    first = {layer: stack[:1] for layer, stack in data.items()} if len(stacks) > 1 else only[:1]
    with recording(given, "Hailo's emulator") as record:
        runner = client.ClientRunner(har=har)
        network = runner.get_hn_dict()
        record.add_file(NETWORK, json.dumps(network).encode())
        order = network.get("net_params", {}).get("output_layers_order", [])
        sources = [network["layers"].get(name, {}).get("original_names") or [] for name in order]
        record.add_file(SOURCES, json.dumps(sources).encode())
        with runner.infer_context(client.InferenceContext.SDK_QUANTIZED) as context:
            results = runner.infer(context, data, batch_size=1)
            results = results if isinstance(results, list) else [results]
            for index in range(len(only)):
                outputs = {str(place): result[index] for place, result in enumerate(results)}
                record.add_run({name: stack[index] for name, stack in stacks.items()}, outputs)
            if given.layers:
                with record.optional("the layers"):
                    save_layers(record, runner.get_keras_model(context), network["layers"], first)


def as_array(result: Any) -> Any:
    """NMS gives rows for each class. Lay them out as the emulator does: [classes, 5, rows]."""
    if not isinstance(result, list):
        return np.array(result)
    by_class = [np.reshape(rows, (-1, 5)).T for rows in result]
    most = max(rows.shape[1] for rows in by_class)
    return np.stack([np.pad(rows, [(0, 0), (0, most - rows.shape[1])]) for rows in by_class])


def run_hef(record: Recording, hailo: Any, model: Any, stacks: dict[str, Any]) -> None:
    fed = (
        by_layer(stacks) if len(stacks) > 1 else {model.input_names[0]: next(iter(stacks.values()))}
    )
    for layer, stack in fed.items():
        is_pixels = np.array_equal(stack, stack.astype(np.uint8)) and stack.shape[-1] == 3
        fed[layer] = stack.astype(np.uint8) if is_pixels else stack
        kind = hailo.FormatType.UINT8 if is_pixels else hailo.FormatType.FLOAT32
        model.input(layer).set_format_type(kind)
    names = model.hef.get_sorted_output_names() if model.output_names[1:] else model.output_names
    if names[1:]:
        with record.optional("the outputs' nodes"):
            sources = list(map(model.hef.get_original_names_from_vstream_name, names))
            record.add_file(SOURCES, json.dumps(sources).encode())
    for name in names:
        model.output(name).set_format_type(hailo.FormatType.FLOAT32)
    seconds = []
    with model.configure() as configured:
        for index in range(min(map(len, stacks.values()))):
            buffers = {name: np.empty(model.output(name).shape, np.float32) for name in names}
            bindings = configured.create_bindings(output_buffers=buffers)
            for layer, stack in fed.items():
                bindings.input(layer).set_buffer(stack[index])
            start = time.perf_counter()
            configured.run([bindings], MOST_MILLISECONDS)
            seconds.append(time.perf_counter() - start)
            results = [as_array(bindings.output(name).get_buffer()) for name in names]
            outputs = {str(place): result for place, result in enumerate(results)}
            record.add_run({name: stack[index] for name, stack in stacks.items()}, outputs)
    if seconds[1:]:  # the first run also loads the network
        record.about["milliseconds"] = 1000 * statistics.median(seconds[1:])


def on_device(given: argparse.Namespace) -> None:
    hailo, hef = package("hailo_platform", "HailoRT"), needed("model.hef")
    stacks = read_inputs(given)
    with recording(given, "the device (HailoRT)") as record:
        settings = hailo.VDevice.create_params()
        settings.scheduling_algorithm = hailo.HailoSchedulingAlgorithm.ROUND_ROBIN
        with hailo.VDevice(settings) as device:
            run_hef(record, hailo, device.create_infer_model(hef), stacks)


def main(argv: list[str] | None = None) -> None:
    steps = {"parser": on_parser, "emulator": on_emulator, "device": on_device}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("on", choices=list(steps))
    common_arguments(parser, data="a folder with another calibration.npy")
    given = parser.parse_args(argv)
    if given.layers and given.on != "emulator":
        fail("only the emulator gives layers; leave out --layers")
    steps[given.on](given)


if __name__ == "__main__":
    main()

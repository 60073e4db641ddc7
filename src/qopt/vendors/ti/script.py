#!/usr/bin/env python3
"""Compile the model in this folder with TI's edgeai-tidl-tools, or run it against the CPU.

It needs only NumPy and TI's build of onnxruntime. The settings are in options.json.
Exit status: 0 done, 2 something is missing or wrong.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

HERE = Path(__file__).resolve().parent
APP_MODEL, APP_ARTIFACTS = HERE / "model" / "model.onnx", HERE / "artifacts" / "app"
TRACES = Path("/tmp")  # TIDL writes them nowhere else
ADVANCED = "advanced_options:"
WIDE_LISTS = (ADVANCED + "output_feature_16bit_names_list", ADVANCED + "params_16bit_names_list")
PREQUANTIZED = ADVANCED + "prequantized_model"
RANGES = ADVANCED + "quant_params_proto_path"
META_ARCH = "object_detection:meta_layers_names_list"
FILE_OPTIONS = (RANGES, META_ARCH)
INFERENCE_MODES = {"throughput": 1, "latency": 2}
# TI's importer pastes paths into shell commands without quotes, and into buffers of 512 bytes.
PLAIN_PATH = re.compile(r"/[\w./+-]{0,200}", re.ASCII)


def arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("action", choices=["compile", "run"])
    add(
        "--bits", type=int, choices=[8, 16, 32], help="in place of tensor_bits; 32 is for a PC only"
    )
    add(
        "--data",
        type=Path,
        default=HERE / "calibration",
        help="a folder with one .npz for each frame, whose arrays are the model's inputs by name "
        "or in order; or, for one input, .npy files",
    )
    add(
        "--prototxt",
        choices=["write", "read"],
        help="write: have the compiler write tidl.prototxt; read: compile with ranges.prototxt",
    )
    add("--app", action="store_true", help="for TI's demo apps, which read param.yaml")
    add("--cores", type=int, default=1, help="how many of the SoC's C7x cores to use")
    add(
        "--mode",
        choices=list(INFERENCE_MODES),
        default="latency",
        help="with --cores: latency splits each frame over them, and throughput gives each core "
        "its own frames of the batch",
    )
    add("--first-core", type=int, default=1, help="run: the first core to use, counted from 1")
    add("--traces", type=Path, metavar="DIR", help="run: keep each layer of the first frame here")
    add(
        "--debug-level",
        type=int,
        choices=[3, 4],
        default=4,
        help="with --traces: 3 for integers only, which a device short of memory may need",
    )
    given = parser.parse_args(argv)
    if given.action == "compile" and given.traces:
        parser.error("--traces goes with run")
    return given


def fail(message: str) -> NoReturn:
    print("error: " + message, file=sys.stderr)
    sys.exit(2)


def frame(path: Path, names: list[str]) -> dict[str, Any]:
    stored = np.load(path)
    if isinstance(stored, np.ndarray):
        stored = {"arr_0": stored}
    keys = [name if name in stored else f"arr_{index}" for index, name in enumerate(names)]
    if not all(key in stored for key in keys):
        fail(f"{path} does not hold an array for each of {names}")
    return {name: stored[keys[index]] for index, name in enumerate(names)}


def frame_files(folder: Path) -> list[Path]:
    if not (files := sorted(folder.resolve().glob("*.np[yz]"))):
        fail(f"{folder} holds no .npz or .npy files; export with --data, or give --data here")
    return files


def session(model: Path, provider: str | None = None, options: dict[str, Any] | None = None) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    # TIDL gives its outputs more axes than the model declares, which onnxruntime 1.23 checks.
    for side in ("input", "output"):
        settings.add_session_config_entry(f"session.disable_{side}_validation", "1")
    # onnxruntime's fusions would undo the spellings that TIDL takes. But the demo apps leave them
    # on, and the artifacts fit only the graph that the compiler saw.
    if model != APP_MODEL:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    cpu = "CPUExecutionProvider"
    if provider is None:
        return onnxruntime.InferenceSession(str(model), settings, providers=[cpu])
    if provider not in onnxruntime.get_available_providers():
        fail(f"this onnxruntime has no {provider}; use the one that edgeai-tidl-tools installs")
    opened = onnxruntime.InferenceSession(
        str(model), settings, providers=[provider, cpu], provider_options=[options, {}]
    )
    # Otherwise a failure would be answered from the CPU, and look like perfect agreement.
    opened.disable_fallback()
    if provider not in opened.get_providers():
        fail(f"{provider} did not start; see its messages above")
    return opened


def provider_options(settings: dict[str, Any], given: argparse.Namespace) -> dict[str, Any]:
    options = dict(settings["compile"])
    bits = options["tensor_bits"] = given.bits or options["tensor_bits"]
    if bits != 8:
        for key in WIDE_LISTS:
            options.pop(key, None)
    if bits != 8 or given.prototxt or given.app:
        options.pop(PREQUANTIZED, None)
    if given.prototxt:
        # Ranges are read for symmetric quantization only. Level 0 leaves the biases as they are.
        name = "tidl.prototxt" if given.prototxt == "write" else "ranges.prototxt"
        options[RANGES] = name
        options[ADVANCED + "quantization_scale_type"] = 0
        options["accuracy_level"] = 0
    variant = "_prototxt_" + given.prototxt if given.prototxt else ""
    variant += f"_{given.cores}cores_{given.mode}" if given.cores > 1 else ""
    artifacts = APP_ARTIFACTS if given.app else HERE / "artifacts" / f"{bits}bit{variant}"
    options["artifacts_folder"] = str(artifacts)
    return options | core_options(settings, given)


def core_options(settings: dict[str, Any], given: argparse.Namespace) -> dict[str, Any]:
    cores, first, most = given.cores, given.first_core, settings["cores"]
    if min(cores, first) < 1 or first + cores - 1 > most:
        fail(f"cannot use {cores} cores from core {first} on: the {settings['soc']} has {most}")
    if cores == 1:
        return {"core_number": first} if first > 1 else {}
    if given.mode == "throughput" and settings["batch"] % cores:
        fail(
            f"the model's batch of {settings['batch']} is no multiple of {cores} cores; "
            "export it with such a batch, or use --mode latency"
        )
    return {
        ADVANCED + "inference_mode": INFERENCE_MODES[given.mode],
        ADVANCED + "num_cores": cores,
        "core_start_idx": first,
    }


def is_plain(path: str) -> bool:
    return PLAIN_PATH.fullmatch(os.path.realpath(path)) is not None


@contextmanager
def plain_folder() -> Iterator[Path]:
    """A temporary working directory whose path is safe to give to TI's tools."""
    before, parent = os.getcwd(), tempfile.gettempdir()
    with tempfile.TemporaryDirectory(dir=parent if is_plain(parent) else "/tmp") as work:
        os.chdir(work)
        try:
            yield Path(work).resolve()
        finally:
            os.chdir(before)


def tools_path() -> str:
    tools = os.environ.get("TIDL_TOOLS_PATH", "")
    if not tools:
        fail("TIDL_TOOLS_PATH is not set; set up edgeai-tidl-tools first")
    if not is_plain(tools):
        fail(
            f"TIDL_TOOLS_PATH is {os.path.realpath(tools)!r}, which TI's importer would paste into "
            "shell commands; move the tools to a short path of letters, digits and _ . / + -"
        )
    return os.path.realpath(tools)


def compile_model(
    model: Path, options: dict[str, Any], files: list[Path], names: list[str]
) -> None:
    artifacts = Path(options["artifacts_folder"])
    options["tidl_tools_path"] = tools_path()
    # The compiler starts once it has seen this many.
    options[ADVANCED + "calibration_frames"] = len(files)
    named = {key: options[key] for key in FILE_OPTIONS if key in options}
    with plain_folder() as work:
        (work / "artifacts").mkdir()
        options["artifacts_folder"] = str(work / "artifacts")
        for key, name in named.items():
            options[key] = str(work / name)
            if (HERE / name).exists():
                shutil.copy(HERE / name, work)
        compiler = session(model, "TIDLCompilationProvider", options)
        for path in files:
            compiler.run(None, frame(path, names))
        del compiler  # it may still write as it closes
        shutil.rmtree(artifacts, ignore_errors=True)
        artifacts.parent.mkdir(exist_ok=True)
        shutil.move(str(work / "artifacts"), artifacts)
        for name in named.values():
            if (work / name).exists() and not (HERE / name).exists():
                shutil.copy(work / name, HERE)
    if not any(artifacts.glob("*.bin")):
        fail(f"the compiler left no network in {artifacts}; see its messages above")
    print(f"wrote {artifacts}")


@contextmanager
def on_tidl(model: Path, options: dict[str, Any]) -> Iterator[Any]:
    """A session that runs the compiled model, on the device or in TI's emulation."""
    artifacts = Path(options["artifacts_folder"])
    if not artifacts.is_dir():
        fail(f"there is no {artifacts}; compile with the same options first")
    tools = os.environ.get("TIDL_TOOLS_PATH", "")
    options = {key: value for key, value in options.items() if key not in FILE_OPTIONS}
    # Only the compiler needs the tools. TI's own apps give this word in their place.
    options["tidl_tools_path"] = os.path.realpath(tools) if tools and is_plain(tools) else "null"
    with plain_folder() as work:
        if not is_plain(str(artifacts)):
            skipped = shutil.ignore_patterns("tempDir")
            artifacts = shutil.copytree(artifacts, work / "artifacts", ignore=skipped)
        options["artifacts_folder"] = str(artifacts)
        yield session(model, "TIDLExecutionProvider", options)


def compare(npu: Any, cpu: Any, files: list[Path], names: list[str]) -> None:
    outputs = [output.name for output in cpu.get_outputs()]
    signal, noise, worst = (dict.fromkeys(outputs, 0.0) for _ in range(3))
    for path in files:
        feeds = frame(path, names)
        expected, found = cpu.run(outputs, feeds), npu.run(outputs, feeds)
        for index, name in enumerate(outputs):
            # TIDL may add leading axes of size 1.
            wanted, got = (np.asarray(x[index], np.float64).ravel() for x in (expected, found))
            gap = np.abs(wanted - got) if wanted.size == got.size else np.array([math.inf])
            gap = np.nan_to_num(gap, nan=math.inf, posinf=math.inf)
            signal[name] += float(np.square(wanted).sum())
            noise[name] += float(np.square(gap).sum())
            worst[name] = max(worst[name], float(gap.max(initial=0)))
    print(f"TIDL against the float model on the CPU, {len(files)} frames:")
    for name in outputs:
        if noise[name] in (0, math.inf):
            print(f"  {name}: " + ("NaN, or another size" if noise[name] else "identical"))
        else:
            decibels = 10 * math.log10(max(signal[name], 1e-30) / noise[name])
            print(f"  {name}: SQNR {decibels:.1f} dB, off by at most {worst[name]:.3g}")


def objects(session: Any, feeds: dict[str, Any]) -> Any:
    """The used rows of the detection layer's outputs: x1, y1, x2, y2, score, class, and so on."""
    table, *labels = session.run(None, feeds)
    rows = np.column_stack([table.reshape(-1, table.shape[-1]), *map(np.ravel, labels)])
    return rows[rows[:, 4] > 0]


def compare_objects(npu: Any, cpu: Any, files: list[Path], names: list[str]) -> None:
    """TIDL's rows are in no order, so each object is looked for among them."""
    expected = matched = given = 0
    for path in files:
        feeds = frame(path, names)
        wanted, found = objects(cpu, feeds), objects(npu, feeds)
        a, b = wanted[:, None], found[None]
        sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
        shared = sides.clip(0).prod(2)
        union = sum((x[..., 2:4] - x[..., :2]).prod(2) for x in (a, b)) - shared
        matched += int(((2 * shared >= union) & (a[..., 5] == b[..., 5])).any(1).sum())
        expected, given = expected + len(wanted), given + len(found)
    print(f"TIDL against the float model on the CPU, {len(files)} frames:")
    print(f"  The float model finds {expected} objects, and TIDL finds {given}.")
    print(f"  TIDL has {matched} of the {expected}, with the same class and an IoU from 0.5.")


def trace_files() -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in TRACES.glob("*tidl_trace*")}


def new_traces(before: dict[Path, int]) -> list[Path]:
    return [path for path, time in trace_files().items() if before.get(path) != time]


def run_model(
    model: Path, cpu: Any, options: dict[str, Any], files: list[Path], given: argparse.Namespace
) -> None:
    artifacts, names = Path(options["artifacts_folder"]), [x.name for x in cpu.get_inputs()]
    if given.traces and given.traces.exists() and any(given.traces.iterdir()):
        fail(f"{given.traces} is not empty")
    if given.traces:
        options["debug_level"], files = given.debug_level, files[:1]
    before = trace_files()
    with on_tidl(model, options) as npu:
        (compare_objects if META_ARCH in options else compare)(npu, cpu, files, names)
    if given.traces:
        if not (new := new_traces(before)):
            fail(f"TIDL wrote no traces to {TRACES}")
        given.traces.mkdir(parents=True, exist_ok=True)
        for path in new:
            shutil.move(str(path), given.traces / path.name)
        for path in artifacts.rglob("*layer_info.txt"):
            shutil.copy(path, given.traces)
        print(f"wrote {len(new)} traces to {given.traces}")


def read_settings() -> dict[str, Any]:
    settings: dict[str, Any] = json.loads((HERE / "options.json").read_bytes())
    for name, value in settings["environment"].items():
        os.environ.setdefault(name, value)
    return settings


def infer(feeds: dict[str, Any]) -> dict[str, Any]:
    """The outputs of what a plain `compile` wrote, in the shapes that the model declares."""
    settings = read_settings()
    options = provider_options(settings, arguments(["run"]))
    with on_tidl(HERE / settings["model"], options) as npu:
        results = npu.run(None, feeds)
        return {
            port.name: results[index].reshape(port.shape)
            if all(isinstance(size, int) for size in port.shape)
            else results[index]
            for index, port in enumerate(npu.get_outputs())
        }


def main(argv: list[str] | None = None) -> None:
    given, settings = arguments(argv), read_settings()
    files, options = frame_files(given.data), provider_options(settings, given)
    model = HERE / settings["model" if options.get(PREQUANTIZED) else "float_model"]
    reference = HERE / settings["float_model"]
    if given.app:
        model = reference = APP_MODEL
        if not model.exists():
            fail("TI's demo apps cannot run this model; README.md says why")
    if given.action == "run":
        run_model(model, session(reference), options, files, given)
        return
    if given.prototxt:
        # The compiler reads this file if it is there, and writes it if not.
        prototxt = HERE / options[RANGES]
        if given.prototxt == "read" and not prototxt.exists():
            fail(f"there is no {prototxt}; `qopt finish` makes it from tidl.prototxt")
        if given.prototxt == "write" and prototxt.exists():
            fail(f"{prototxt} is there already; remove it to have it written again")
    compile_model(model, options, files, settings["inputs"])


if __name__ == "__main__":
    main()

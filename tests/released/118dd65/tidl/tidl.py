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
import shutil
import sys
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

HERE = Path(__file__).resolve().parent
TRACES = Path("/tmp")  # TIDL writes them nowhere else
ADVANCED = "advanced_options:"
WIDE_LISTS = (ADVANCED + "output_feature_16bit_names_list", ADVANCED + "params_16bit_names_list")
PREQUANTIZED = ADVANCED + "prequantized_model"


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


def session(model: Path, provider: str | None = None, options: dict[str, Any] | None = None) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    # onnxruntime's fusions would undo the spellings that TIDL takes.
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
    if bits != 8 or given.prototxt:
        options.pop(PREQUANTIZED, None)
    if given.prototxt:
        # Ranges are read for symmetric quantization only. Level 0 leaves the biases as they are.
        name = "tidl.prototxt" if given.prototxt == "write" else "ranges.prototxt"
        options[ADVANCED + "quant_params_proto_path"] = str(HERE / name)
        options[ADVANCED + "quantization_scale_type"] = 0
        options["accuracy_level"] = 0
    variant = "_prototxt_" + given.prototxt if given.prototxt else ""
    options["artifacts_folder"] = str(HERE / "artifacts" / f"{bits}bit{variant}")
    options["tidl_tools_path"] = os.environ.get("TIDL_TOOLS_PATH", "")
    return options


def compile_model(
    model: Path, options: dict[str, Any], files: list[Path], names: list[str]
) -> None:
    if not options["tidl_tools_path"]:
        fail("TIDL_TOOLS_PATH is not set; set up edgeai-tidl-tools first")
    artifacts = Path(options["artifacts_folder"])
    shutil.rmtree(artifacts, ignore_errors=True)
    artifacts.mkdir(parents=True)
    # The compiler starts once it has seen this many.
    options[ADVANCED + "calibration_frames"] = len(files)
    compiler = session(model, "TIDLCompilationProvider", options)
    for path in files:
        compiler.run(None, frame(path, names))
    if not any(artifacts.glob("*.bin")):
        fail(f"the compiler left no network in {artifacts}; see its messages above")
    print(f"wrote {artifacts}")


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


def trace_files() -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in TRACES.glob("*tidl_trace*")}


def run_model(
    model: Path, cpu: Any, options: dict[str, Any], files: list[Path], given: argparse.Namespace
) -> None:
    artifacts, names = Path(options["artifacts_folder"]), [x.name for x in cpu.get_inputs()]
    if not artifacts.is_dir():
        fail(f"there is no {artifacts}; compile with the same options first")
    if given.traces and given.traces.exists() and any(given.traces.iterdir()):
        fail(f"{given.traces} is not empty")
    if given.traces:
        options["debug_level"], files = given.debug_level, files[:1]
    before = trace_files()
    compare(session(model, "TIDLExecutionProvider", options), cpu, files, names)
    if given.traces:
        new = [path for path, time in trace_files().items() if before.get(path) != time]
        if not new:
            fail(f"TIDL wrote no traces to {TRACES}")
        given.traces.mkdir(parents=True, exist_ok=True)
        for path in new:
            shutil.move(str(path), given.traces / path.name)
        for path in artifacts.rglob("*layer_info.txt"):
            shutil.copy(path, given.traces)
        print(f"wrote {len(new)} traces to {given.traces}")


def main(argv: list[str] | None = None) -> None:
    given = arguments(argv)
    settings = json.loads((HERE / "options.json").read_bytes())
    for name, value in settings["environment"].items():
        os.environ.setdefault(name, value)
    files = sorted(given.data.glob("*.np[yz]"))
    if not files:
        fail(f"{given.data} holds no .npz or .npy files; export with --data, or give --data here")
    options = provider_options(settings, given)
    model = HERE / settings["model" if options.get(PREQUANTIZED) else "float_model"]
    if given.action == "run":
        run_model(model, session(HERE / settings["float_model"]), options, files, given)
        return
    if given.prototxt:
        # The compiler reads this file if it is there, and writes it if not.
        prototxt = Path(options[ADVANCED + "quant_params_proto_path"])
        if given.prototxt == "read" and not prototxt.exists():
            fail(f"there is no {prototxt}; `qopt finish` makes it from tidl.prototxt")
        if given.prototxt == "write" and prototxt.exists():
            fail(f"{prototxt} is there already; remove it to have it written again")
    compile_model(model, options, files, settings["inputs"])


if __name__ == "__main__":
    main()

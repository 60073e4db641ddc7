"""Time `Simulator.run` in each arithmetic beside onnxruntime's integer session, on the same file.

A model is the name of one in the corpus, or a QDQ file whose name begins with that and a dot.
One from the corpus gets uint8 activations, with which onnxruntime fuses every layer and is fastest.

The rival is the session whose results are right. Without VNNI that is not the default one, whose
products saturate. A shared CPU changes speed, so ratios are taken within each round.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from simulator_models import (
    CALIBRATION_IMAGES,
    EXACT_ON_AVX2,
    argument_parser,
    feeds,
    quantized,
    session,
)

import qopt
from qopt import kernels

MODELS = "resnet18 efficientnet_lite0 shufflenet_v2 yolox_nano yolov5n yolo11n"
PROFILES = {
    "onnx": {"arithmetic": "onnx"},
    "tflite": {"arithmetic": "tflite"},
    "tidl": {"arithmetic": "tidl"},
    "tidl A": {"arithmetic": "tidl", "soc": "TDA4VM"},
}


def milliseconds(calls: dict[str, Callable], threads: int, rounds: int) -> dict[str, np.ndarray]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            start = time.perf_counter()
            call()
            times[name].append(1e3 * (time.perf_counter() - start))
            if threads > 1 and name not in PROFILES:
                time.sleep(0.1)  # onnxruntime's idle threads spin for a while
    return {name: np.array(found) for name, found in times.items()}


def race(path: Path, item: dict, threads: int, rounds: int) -> str:
    calls = {
        "onnxruntime": partial(session(path, threads, EXACT_ON_AVX2).run, None, item),
        "default": partial(session(path, threads).run, None, item),
    }
    for label, options in PROFILES.items():
        calls[label] = partial(qopt.Simulator(path, threads=threads, **options).run, item)
    ms = milliseconds(calls, threads, rounds)
    gains = {label: np.median(ms["onnxruntime"] / ms[label]) for label in ms}
    return ", ".join(f"{label} {np.median(ms[label]):.1f} ({gains[label]:.2f}x)" for label in ms)


def main() -> None:
    parser = argument_parser(__doc__, MODELS)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    print(f"back end {kernels.current_backend()}; median ms, and speed over onnxruntime")
    for model in given.models:
        name = Path(model).name.partition(".")[0]
        path = quantized(given, name, "uint8") if model == name else Path(model)
        (item,) = feeds(given, name, CALIBRATION_IMAGES, 1)
        if session(path, 1).get_inputs()[0].type == "tensor(float16)":
            item = {tensor: array.astype(np.float16) for tensor, array in item.items()}
        for threads in given.threads:
            found = race(path, item, threads, given.rounds)
            print(f"{path.stem}, {threads} thread(s): {found}", flush=True)


if __name__ == "__main__":
    main()

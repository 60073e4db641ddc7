"""Time `Simulator.run` in each arithmetic beside onnxruntime's int8 session, on the same file.

The file has uint8 activations, with which onnxruntime fuses every layer and is fastest. Its default
session is the rival, though its products saturate on a CPU without VNNI; "exact" is the session
whose results qopt's equal. A shared CPU changes speed, so ratios are taken within each round.
"""

import time
from functools import partial

import numpy as np
from simulator_models import (
    CALIBRATION_IMAGES,
    EXACT_ON_AVX2,
    arguments,
    feeds,
    quantized,
    session,
)

import qopt
from qopt import kernels

ROUNDS = 11
PROFILES = {
    "onnx": {},
    "tflite": {"arithmetic": "tflite"},
    "tidl": {"arithmetic": "tidl"},
    "tidl A": {"arithmetic": "tidl", "soc": "TDA4VM"},
}


def milliseconds(calls: dict, threads: int) -> dict[str, np.ndarray]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()
            start = time.perf_counter()
            call()
            times[name].append(1e3 * (time.perf_counter() - start))
            if threads > 1 and name not in PROFILES:
                time.sleep(0.1)  # onnxruntime's idle threads spin for a while
    return {name: np.array(found) for name, found in times.items()}


def main() -> None:
    given = arguments(__doc__, "resnet18 efficientnet_lite0 yolo11n")
    print(f"back end {kernels.current_backend()}; median ms")
    for name in given.models:
        path, (item,) = quantized(given, name, "uint8"), feeds(given, name, CALIBRATION_IMAGES, 1)
        for threads in (1, 2):
            calls = {
                label: partial(session(path, threads, *entries).run, None, item)
                for label, entries in (("exact", [EXACT_ON_AVX2]), ("onnxruntime", []))
            }
            for label, options in PROFILES.items():
                calls[label] = partial(qopt.Simulator(path, threads=threads, **options).run, item)
            ms = milliseconds(calls, threads)
            gain = np.median(ms["onnxruntime"] / ms["onnx"])
            slowest = max(np.median(ms[p] / ms["onnx"]) for p in PROFILES if p != "onnx")
            print(
                f"{name}, {threads} thread(s):",
                ", ".join(f"{label} {np.median(found):.1f}" for label, found in ms.items()),
                f"| speed-up {gain:.2f}, slowest over onnx {slowest:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

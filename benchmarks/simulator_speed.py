"""Time `Simulator.run` in each arithmetic beside onnxruntime's int8 session, on the same file.

The file has uint8 activations, with which onnxruntime fuses every layer and is fastest. Its session
has the default options, though its products then saturate on a CPU without VNNI.
"""

import statistics
import time
from functools import partial

from simulator_models import CALIBRATION_IMAGES, arguments, feeds, quantized, session

import qopt
from qopt import kernels

ROUNDS, RUNS = 5, 3
PROFILES = {
    "onnx": {},
    "tflite": {"arithmetic": "tflite"},
    "tidl": {"arithmetic": "tidl"},
    "tidl A": {"arithmetic": "tidl", "soc": "TDA4VM"},
}


def milliseconds(calls: dict) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()
            for _ in range(RUNS):
                start = time.perf_counter()
                call()
                times[name].append(1e3 * (time.perf_counter() - start))
            time.sleep(0.1 * (name == "onnxruntime"))  # its idle threads spin for a while
    return {name: statistics.median(found) for name, found in times.items()}


def main() -> None:
    given = arguments(__doc__, "resnet18 efficientnet_lite0 yolo11n")
    print(f"back end {kernels.current_backend()}; median ms")
    for name in given.models:
        path, (item,) = quantized(given, name, "uint8"), feeds(given, name, CALIBRATION_IMAGES, 1)
        for threads in (1, 2):
            calls = {"onnxruntime": partial(session(path, threads).run, None, item)}
            for label, options in PROFILES.items():
                calls[label] = partial(qopt.Simulator(path, threads=threads, **options).run, item)
            ms = milliseconds(calls)
            slowest = max(ms[label] for label in PROFILES if label != "onnx") / ms["onnx"]
            print(
                f"{name}, {threads} thread(s):",
                ", ".join(f"{label} {value:.1f}" for label, value in ms.items()),
                f"| speed-up {ms['onnxruntime'] / ms['onnx']:.2f}, slowest over onnx {slowest:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

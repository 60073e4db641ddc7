"""Time `qopt quantize` as a whole process, beside one float pass over the same images.

The float pass is onnxruntime's default session, timed without the reading of images. Any further
options go to the command.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

TIMED_IMAGES = 16


def seconds_per_image(model: Path, files: list[Path]) -> float:
    session = onnxruntime.InferenceSession(model)
    (info,), times = session.get_inputs(), []
    for file in files[: TIMED_IMAGES + 1]:
        pixels = np.asarray(Image.open(file).convert("RGB").resize(info.shape[:1:-1]), np.float32)
        feed = {info.name: np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / 255)}
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="takes RGB from 0 to 1")
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=256)
    parser.add_argument("--target", default="hailo")
    parser.add_argument("--effort", default="best")
    given, options = parser.parse_known_args()
    files = sorted(given.images.resolve().rglob("*.jpg"))[: given.count]
    one_pass = seconds_per_image(given.model, files) * len(files)
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "images.txt")
        listing.write_text("\n".join(map(str, files)))
        command = [sys.executable, "-m", "qopt", "quantize", given.model, Path(folder, "out.onnx")]
        command += ["-t", given.target, "--effort", given.effort, "--data", listing, "--std", "255"]
        start = time.perf_counter()
        done = subprocess.run([*command, *options, "--json"], check=False, stdout=subprocess.PIPE)
        seconds = time.perf_counter() - start
    used, report = resource.getrusage(resource.RUSAGE_CHILDREN), json.loads(done.stdout)
    print(
        f"{len(files)} images: {seconds:.0f} s ({used.ru_utime + used.ru_stime:.0f} s of CPU), "
        f"{seconds / one_pass:.1f} times a float pass of {one_pass:.0f} s; peak memory "
        f"{used.ru_maxrss * 1024 / 1e9:.2f} GB, expected {report['expected_bytes'] / 1e9:.2f} GB; "
        f"worst SQNR {min(output['sqnr_db'] for output in report['outputs'])} dB; "
        f"exit status {done.returncode}"
    )


if __name__ == "__main__":
    main()

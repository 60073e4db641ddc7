"""The time and the peak memory of the whole `qopt analyze` command, on few images and on more."""

import json
import os
import tempfile
import time
from pathlib import Path

from simulator_memory import peak_megabytes
from simulator_models import arguments, quantized

COUNTS = (32, 8, 96)

if __name__ == "__main__":
    given = arguments(__doc__, "efficientnet_lite0")
    images = sorted(given.images.resolve().iterdir())
    for name in given.models:
        facts = json.loads((given.corpus / "manifest.json").read_text())[name]
        pixels = [f"--{key}={facts[key]}" for key in ("mean", "std")]
        models = given.corpus / f"{name}.onnx", quantized(given, name, "uint8")
        for count in COUNTS:
            with tempfile.TemporaryDirectory(dir=given.cache) as folder:
                listed, page = Path(folder, "images.txt"), Path(folder, "report.html")
                listed.write_text("\n".join(map(os.fspath, images[-count:])))
                start, used = time.perf_counter(), os.times()
                peak = peak_megabytes("analyze", *models, "--data", listed, *pixels, "--html", page)
                seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - sum(used[2:4])
                figures = f"{seconds:.0f} s, {cpu:.0f} s of CPU, peak {peak} MB"
                print(f"{name}, {count} images: {figures}", flush=True)

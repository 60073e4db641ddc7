"""The peak memory of `qopt simulate` on few inputs and on many, from images and from one array."""

import os
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from simulator_models import arguments, feeds, quantized

COUNTS = (10, 400)
# A child's peak starts from its parent's size, so a small process has to start it.
MEASURE = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def peak_megabytes(*words: object) -> int:
    command = [sys.executable, "-c", MEASURE, sys.executable, "-m", "qopt", *map(str, words)]
    return int(subprocess.check_output(command)) >> (20 if sys.platform == "darwin" else 10)


def main() -> None:
    given = arguments(__doc__, "efficientnet_lite0")
    for name in given.models:
        model, (item,) = quantized(given, name, "uint8"), feeds(given, name, 0, 1)
        ((tensor, x),) = item.items()
        for count in COUNTS:
            with tempfile.TemporaryDirectory(dir=given.cache) as folder:
                listed, stacked, out = (Path(folder, n) for n in ("a.txt", "a.npy", "out.npz"))
                images = islice(cycle(sorted(given.images.resolve().iterdir())), count)
                listed.write_text("\n".join(map(os.fspath, images)))
                np.save(stacked, np.broadcast_to(x, (count, *x.shape[1:])))
                for label, data in (("images", listed), ("rows of one .npy", stacked)):
                    peak = peak_megabytes(
                        "simulate", model, "--data", data, "-o", out, "--tensor", tensor
                    )
                    size = out.stat().st_size >> 20
                    print(f"{name}, {count} {label}: peak {peak} MB, output {size} MB", flush=True)


if __name__ == "__main__":
    main()

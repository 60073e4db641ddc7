"""Peak memory and size of a Hailo export for a few and for many calibration images.

MODEL takes one image with pixels of 0 to 1. The photos in IMAGES are repeated as needed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[16, 200])
    given = parser.parse_args()
    print("| Images | Peak memory | CPU time | `calibration.npy` |\n|---|---|---|---|")
    for count in given.counts:
        with tempfile.TemporaryDirectory() as folder:
            listed, out = Path(folder, "images.txt"), Path(folder, "out")
            photos = islice(cycle(sorted(given.images.resolve().iterdir())), count)
            listed.write_text("".join(f"{photo}\n" for photo in photos))
            options = ["-t", "hailo", "--std", "255", "--resize", "letterbox", "--data", listed]
            command = [sys.executable, "-m", "qopt", "export", given.model, out, *options]
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            if status:
                sys.exit("the export failed")
            size, seconds = (
                (out / "calibration.npy").stat().st_size,
                usage.ru_utime + usage.ru_stime,
            )
            memory = usage.ru_maxrss * 1024 / 1e9
            print(
                f"| {count:,} | {memory:.2f} GB | {seconds:.0f} s | {size / 1e9:.1f} GB |",
                flush=True,
            )

#!/usr/bin/env python3
"""Optimize model.har with a model script, giving each input its own calibration data.

Hailo's command line takes data for one input only. Usage: optimize.py SCRIPT.alls
"""

import json
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent


def main(script: str) -> None:
    if not (HERE / "inputs.json").exists():
        sys.exit("error: the input layers have no names yet; run `qopt finish . model.har` first")
    from hailo_sdk_client import ClientRunner

    files = json.loads((HERE / "inputs.json").read_bytes())["files"]
    runner = ClientRunner(har=str(HERE / "model.har"))
    runner.load_model_script(script)
    runner.optimize({layer: np.load(HERE / file) for layer, file in files.items()})
    runner.save_har(str(HERE / "optimized.har"))


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(sys.argv[1])

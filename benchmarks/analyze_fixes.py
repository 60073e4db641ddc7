"""Quantize a model plainly, follow the first fix that `analyze` prints, and score both with labels.

`analyze` gets no labels. Any other options, such as --mean or --resize, prepare the photos.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any


def qopt(*words: object) -> Any:
    command = [sys.executable, "-m", "qopt", *map(str, words), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode > 1:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("model", "calibration", "photos", "labels", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--target", default="tidl")
    given, pixels = parser.parse_known_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    plain, first, second = (given.folder / f"{name}.onnx" for name in ("plain", "first", "second"))
    data = ["--data", given.calibration]
    plainly = ["--target", given.target, "--effort", "plain", "--precision", "int8", "--no-verify"]
    qopt("quantize", given.model, plain, *data, *pixels, *plainly)
    report = qopt("analyze", given.model, plain, *data, "--html", given.folder / "report.html")
    (given.folder / "report.json").write_text(json.dumps(report))
    fix = report["fixes"][0]
    filled = {"OUT": first, "QDQ": second, "DATA": given.calibration}
    for command in fix["commands"]:
        qopt(*(filled.get(word, word) for word in shlex.split(command)[1:]))
    fixed = second if len(fix["commands"]) > 1 else first
    scored = ["--data", given.photos, "--labels", given.labels]
    exact, *models = qopt("evaluate", given.model, plain, fixed, *scored)["models"]
    print(f"float: {exact['score']:.1f}; first fix: {shlex.join(fix['options'])}")
    for model, said in zip(models, (report["verdict"], fix), strict=True):
        real = "{value:.1f}% ({low:.1f} to {high:.1f})".format(**model["kept"])
        print(
            f"{model['path']}: {model['score']:.1f}, which is {real} with "
            f"{model['int16_share']:.1%} in 16 bits; analyze said {said['kept']:.1f}% with "
            f"{said['int16_share']:.1%}"
        )

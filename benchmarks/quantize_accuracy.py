"""Quantize classifiers, and compare their logits with the float model's on other images.

MODELS holds NAME.onnx and a manifest.json with each model's mean and std. IMAGES holds the folders
calib and eval, whose files are named CLASS_anything.jpg and have the models' input size. Both
models run in onnxruntime, in its integer operators where it has them.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import qopt
from qopt.quant.quantizer import EFFORTS

FAST = EFFORTS["fast"]
# For --efforts: `fast` with one step left out or changed.
EFFORTS |= {
    "no-equalization": replace(FAST, equalizes=False),
    "no-weight-search": replace(FAST, searches_weights=False),
    "no-bias-correction": replace(FAST, corrects_bias=False),
    "minmax": replace(FAST, method="minmax"),
    "percentile": replace(FAST, method="percentile"),
}


def logits(model: bytes | Path, files: list[Path], mean: list, std: list) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or sums saturate
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session, found = onnxruntime.InferenceSession(model, options), []
    for file in files:
        x = (np.asarray(Image.open(file).convert("RGB")) - mean) / std
        feed = {session.get_inputs()[0].name: x.transpose(2, 0, 1)[None].astype(np.float32)}
        found.append(session.run(None, feed)[0][0])
    return np.array(found, np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--names", nargs="+", default=["efficientnet_lite0", "resnet18"])
    parser.add_argument("--targets", nargs="+", default=["rvc4", "hailo"])
    parser.add_argument("--efforts", nargs="+", default=["plain", "fast", "best"], choices=EFFORTS)
    parser.add_argument("--max-16bit", type=float)
    parser.add_argument("--every", type=int, default=1, help="measure on every n-th image only")
    given = parser.parse_args()
    manifest = json.loads((given.models / "manifest.json").read_text())
    files = sorted((given.images / "eval").iterdir())[:: given.every]
    labels = np.array([int(file.name.partition("_")[0]) for file in files])
    print("| Model | Target | Effort | SQNR, dB | Top-1 | Agreement | Seconds |")
    for name in given.names:
        path = given.models / f"{name}.onnx"
        pixels = {key: manifest[name][key] for key in ("mean", "std")}
        exact = logits(path, files, **pixels)
        print(f"| {name} | | float | | {np.mean(exact.argmax(1) == labels):.1%} | | |", flush=True)
        for target in given.targets:
            for effort in given.efforts:
                start = time.perf_counter()
                options = {"effort": effort, "max_16bit": given.max_16bit, **pixels}
                model = qopt.quantize(path, given.images / "calib", target, **options).model
                seconds = time.perf_counter() - start
                found = logits(model.SerializeToString(), files, **pixels)
                sqnr = 10 * np.log10(np.sum(exact**2) / np.sum((found - exact) ** 2))
                top = found.argmax(1)
                print(
                    f"| {name} | {target} | {effort} | {sqnr:.1f} | {np.mean(top == labels):.1%} "
                    f"| {np.mean(top == exact.argmax(1)):.1%} | {seconds:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()

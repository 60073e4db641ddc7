"""Quantize trained models without labels, and score them on labelled inputs that qopt did not see.

CORPUS holds NAME.onnx for each model. IMAGES holds the folders calib and eval, whose files are
named CLASS_anything.jpg. COCO holds images/train, images/val and labels/val, in YOLO's format.
Text lines are drawn here. A model that PIXELS does not list is taken for an ImageNet classifier.
Each model is scored in the target's arithmetic, and in onnxruntime's.
"""

import argparse
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFont
from quantizer_peers import PEERS

import qopt
from qopt.quant.quantizer import EFFORTS

IMAGENET = {"mean": "imagenet", "std": "imagenet"}
PIXELS = {
    "yolox_nano": {"mean": 0, "std": 1, "swap_rb": True, "resize": "letterbox"},
    "yolov5n": {"mean": 0, "std": 255, "resize": "letterbox"},
    "mobilenetv3_large": IMAGENET,
    "efficientnet_lite0": {"mean": 127, "std": 128},
    "resnet18": IMAGENET,
    "vit_base": {"mean": 127.5, "std": 127.5},
    "ppocr_rec": {"mean": 127.5, "std": 127.5},
}
WORDS = "the quick brown fox jumps over lazy dog Invoice Total 2024 Street Market open 17 price"

FAST = replace(EFFORTS["fast"], refits=False)
# The steps of quantizing, one more in each.
EFFORTS |= {
    "ranges": replace(FAST, equalizes=False, searches_weights=False, corrects_bias=False),
    "bias": replace(FAST, equalizes=False),
}
MODES = {
    "default": {},
    **{effort: {"precision": "int8", "effort": effort} for effort in EFFORTS},
}


@dataclass
class Trial:
    calibration: object
    inputs: object
    labels: object
    options: dict = field(default_factory=dict)


def text_lines(count: int, seed: int) -> tuple[list[Image.Image], list[str]]:
    random, images, texts = np.random.default_rng(seed), [], []
    while len(images) < count:
        text = " ".join(random.choice(WORDS.split(), 3))
        font = ImageFont.load_default(int(random.integers(24, 31)))
        if font.getlength(text) < 312:
            image = Image.new("RGB", (320, 48), (int(random.integers(190, 256)),) * 3)
            ink = tuple(random.integers(0, 80, 3).tolist())
            ImageDraw.Draw(image).text((4, int(random.integers(2, 9))), text, ink, font)
            images.append(image)
            texts.append(text)
    return images, texts


def trial_for(name: str, given: argparse.Namespace) -> Trial:
    if name == "ppocr_rec":
        shapes = {"shapes": {"x": [1, 3, 48, 320]}}
        return Trial(text_lines(128, 0)[0], *text_lines(300, 1), shapes)
    if name.startswith("yolo"):
        images = given.coco / "images"
        return Trial(images / "train", images / "val", given.coco / "labels" / "val")
    files = sorted((given.images / "eval").iterdir())[:: given.every]
    labels = [int(file.name.partition("_")[0]) for file in files]
    return Trial(given.images / "calib", files, labels)


def scored(
    model: onnx.ModelProto | Path, trial: Trial, options: dict, arithmetic: str | None = None
) -> float:
    inputs = {"data": trial.inputs, "labels": trial.labels, "arithmetic": arithmetic}
    return qopt.evaluate(model, **inputs, **options).models[0].score


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in ("corpus", "images", "coco"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("--names", nargs="+", default=list(PIXELS)[:5])
    parser.add_argument("--targets", nargs="*", default=["tidl", "rvc4", "hailo"])
    parser.add_argument("--soc")
    parser.add_argument("--modes", nargs="+", default=["default"], choices=MODES)
    parser.add_argument("--peers", nargs="+", default=[], choices=PEERS)
    parser.add_argument("--every", type=int, default=1, help="score on every n-th ImageNet photo")
    parser.add_argument("--save", type=Path, help="a folder for the quantized models")
    given = parser.parse_args()
    row("Model", "Target", "Mode", "Score", "Kept", "In onnx", "Estimate", "8-bit MACs", "Seconds")
    for name in given.names:
        path, trial = given.corpus / f"{name}.onnx", trial_for(name, given)
        pixels = PIXELS.get(name, IMAGENET)
        options = pixels | trial.options
        exact = scored(path, trial, options)
        row(name, "", "float", f"{exact:.1f}")
        for peer in given.peers:
            score = scored(PEERS[peer](path, trial.calibration, pixels), trial, options)
            row(name, "CPU", peer, f"{score:.1f}", "", f"{score / exact:.1%}")
        for target, mode in ((target, mode) for target in given.targets for mode in given.modes):
            start = time.perf_counter()
            chosen = options | MODES[mode] | {"soc": given.soc}
            result = qopt.quantize(path, trial.calibration, target, **chosen)
            seconds, report = time.perf_counter() - start, result.report
            if given.save:
                result.save(given.save / f"{name}.{target}.{mode}.onnx")
            own = plain = scored(result.model, trial, options)
            if report.arithmetic != "onnx":
                plain = scored(result.model, trial, options, "onnx")
            shares = own / exact, plain / exact, report.score.kept, 1 - report.wide.mac_share
            row(name, target, mode, f"{own:.1f}", *(f"{s:.1%}" for s in shares), f"{seconds:.0f}")


if __name__ == "__main__":
    main()

"""Quantize classifiers for rvc4, and compare Qualcomm's emulator with qopt's simulator.

The emulator runs the QDQ model, and then the exported folder: its float model with its overrides
applied by the tests' own reader, on raw pixels. Needs the `qnn` extra. CORPUS has NAME.onnx and a
manifest.json with each model's `mean` and `std`; CALIBRATION and EVALUATION are folders of photos.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import qopt
from qopt.vendors.qualcomm.session import open_session, refused_nodes

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/vendors")]
from handed_models import sqnr  # noqa: E402
from oracle import session  # noqa: E402
from overrides_reader import with_overrides  # noqa: E402

IMAGES = 16
FORMS = ["qdq", "folder"]


def logits(opened, frames: np.ndarray) -> np.ndarray:
    name = opened.get_inputs()[0].name
    return np.concatenate([opened.run(None, {name: frame[None]})[0] for frame in frames])


def measure(given: argparse.Namespace, name: str) -> str:
    facts = json.loads((given.corpus / "manifest.json").read_text())[name]
    ((tensor, (_, _, height, width)),) = facts["inputs"].items()
    files = sorted(given.evaluation.iterdir())
    photos = (Image.open(file).convert("RGB") for file in files[:: len(files) // IMAGES][:IMAGES])
    pixels = np.array([photo.resize((width, height)) for photo in photos])
    raw, normalized = (
        np.ascontiguousarray(array.transpose(0, 3, 1, 2), np.float32)
        for array in (pixels, (pixels - np.array(facts["mean"])) / facts["std"])
    )
    path = given.corpus / f"{name}.onnx"
    model = qopt.quantize(
        path, given.calibration, "rvc4", mean=facts["mean"], std=facts["std"]
    ).model
    wanted, simulator = logits(session(path), normalized), qopt.Simulator(model)
    simulated = np.concatenate(
        [next(iter(simulator.run({tensor: x[None]}).values())) for x in normalized]
    )
    cells = [name, f"{sqnr(simulated, wanted):.1f} dB"]
    with tempfile.TemporaryDirectory() as folder:
        qopt.export(model, folder)
        exported = with_overrides(Path(folder))
    for form, (proto, frames) in zip(FORMS, ((model, normalized), (exported, raw)), strict=True):
        if form not in given.forms:
            cells.append("")
            continue
        emulator = open_session(proto.SerializeToString())
        refused = len(refused_nodes(emulator))
        whole = f"{refused} nodes refused" if refused else "whole"
        cells.append(f"{sqnr(logits(emulator, frames), wanted):.1f} dB, {whole}")
    return "| " + " | ".join(cells) + " |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in ("corpus", "calibration", "evaluation"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("--models", nargs="+", default=["efficientnet_lite0", "resnet18"])
    parser.add_argument(
        "--forms", nargs="+", choices=FORMS, default=FORMS, help="each takes minutes"
    )
    arguments = parser.parse_args()
    print(
        "| Model | Simulator | Emulator, QDQ model | Emulator, exported folder |\n|---|---|---|---|"
    )
    for model_name in arguments.models:
        print(measure(arguments, model_name), flush=True)

"""Quantize each model for each target on a few inputs; run it in onnxruntime and the simulator.

MODELS holds NAME.onnx and a manifest.json with each model's input shapes, mean and std. Integer
inputs are taken to be tokens, and are drawn at random with some padding.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from PIL import Image

import qopt

INPUTS = 4


def feeds(facts: dict, images: Path) -> list[dict]:
    found, random = [], np.random.default_rng(0)
    for file in sorted(images.iterdir())[::50][:INPUTS]:
        feed = {}
        for name, shape in facts["inputs"].items():
            if facts["mean"] is None:
                real = np.arange(shape[1])[None] < random.integers(8, shape[1])
                ids = random.integers(1000, 20000, shape) if "input" in name else "mask" in name
                feed[name] = (real * ids).astype(np.int64)
            else:
                pixels = np.asarray(Image.open(file).convert("RGB").resize(shape[:1:-1]))
                x = (pixels - np.array(facts["mean"])) / facts["std"]
                feed[name] = x.transpose(2, 0, 1)[None].astype(np.float32)
        found.append(feed)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--names", nargs="+")
    parser.add_argument("--targets", nargs="+", default=["tidl", "hailo", "rvc4"])
    parser.add_argument("--effort", default="fast")
    parser.add_argument("--precision", default="int8")
    given = parser.parse_args()
    manifest = json.loads((given.models / "manifest.json").read_text())
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or sums saturate
    options.log_severity_level = 3
    print("| Model | Target | Worst SQNR, dB | Same verdict | Two runs agree, dB | Warnings |")
    for name in given.names or manifest:
        data, path = feeds(manifest[name], given.images), given.models / f"{name}.onnx"
        for target in given.targets:
            rewritten = qopt.rewrite(path, target, shapes=manifest[name]["inputs"], verify=False)
            result = qopt.quantize(
                rewritten.model, data, effort=given.effort, precision=given.precision
            )
            onnx.checker.check_model(result.model, full_check=True)
            before, after = rewritten.report.after, qopt.check(result.model)
            verdicts = [
                (r.ok, r.subgraphs, {n.name for n in r.cpu_nodes if not n.op.endswith("Linear")})
                for r in (before, after)
            ]
            session = onnxruntime.InferenceSession(result.model.SerializeToString(), options)
            theirs = session.run(None, data[0])[0].astype(np.float64)
            ours = qopt.Simulator(result.model).run(data[0])[session.get_outputs()[0].name]
            gap = np.sum((ours - theirs) ** 2)
            agreement = f"{10 * np.log10(np.sum(theirs**2) / gap):.0f}" if gap else "equal"
            worst = min(q.sqnr_db for q in result.report.outputs)
            warnings = [w.kind for w in result.report.warnings if w.kind != "few"]
            cells = name, target, f"{worst:.1f}", verdicts[0] == verdicts[1], agreement, *warnings
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()

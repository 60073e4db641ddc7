"""Rewrite and verify a folder of models, and print how much of each is on the NPU.

    python benchmarks/corpus_table.py FOLDER [--target tidl] [--sdk 11.0] [--soc AM68A]

FOLDER/manifest.json, if it is there, pins shapes: {"NAME": {"inputs": {"x": [1, 3, 224, 224]}}}.
"""

import argparse
import json
from pathlib import Path

import qopt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="tidl")
    parser.add_argument("--sdk")
    parser.add_argument("--soc")
    given = parser.parse_args()
    listing = given.folder / "manifest.json"
    manifest = json.loads(listing.read_text()) if listing.exists() else {}
    print("| Model | CPU nodes before | after | Subgraphs | Nodes | MACs | Verified |")
    print("|---|---|---|---|---|---|---|")
    for name in given.names or sorted(path.stem for path in given.folder.glob("*.onnx")):
        shapes = manifest.get(name, {}).get("inputs")
        path = given.folder / f"{name}.onnx"
        report = qopt.rewrite(
            path, given.target, sdk=given.sdk, soc=given.soc, shapes=shapes
        ).report
        before, after = report.before, report.after
        dropped = "".join(f", without {entry.rule}" for entry in report.dropped)
        print(
            f"| {name} | {len(before.cpu_nodes)} | {len(after.cpu_nodes)} | {after.subgraphs} "
            f"| {after.nodes} | {after.macs / max(before.macs, 1):.3f}x "
            f"| {report.verification.status}{dropped} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Rewrite and verify a folder of models for hailo or rvc4, and print what the chip gets.

    python benchmarks/chip_table.py FOLDER hailo|rvc4 [NAME...]

For hailo each model is also cut where its report says. For rvc4 Qualcomm's compiler is asked about
the result, which needs the `qnn` extra. FOLDER/manifest.json pins shapes, as for corpus_table.py.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

import qopt


def hailo_row(path, shapes):
    whole = qopt.rewrite(path, "hailo", shapes=shapes)
    report, cut = whole.report, whole.report.after.cut
    left = [len(report.before.cpu_nodes), len(report.after.cpu_nodes)]
    if cut is None:
        return [*left, "none", "100%", report.verification.status]
    if cut.start_nodes:
        part = qopt.rewrite(whole.model, start=cut.start_nodes, end=cut.end_nodes).report
    else:
        part = qopt.rewrite(path, "hailo", shapes=shapes, cut_tail=True).report
    status = " and ".join(dict.fromkeys(r.verification.status for r in (report, part)))
    share = math.floor(1000 * part.after.npu_macs / report.after.macs) / 10
    where = f"{len(cut.start_nodes)}, {len(cut.end_nodes)}"
    return [*left, where, f"{share}%" if part.ok else "its part is refused", status]


def rvc4_row(path, shapes):
    result = qopt.rewrite(path, "rvc4", shapes=shapes)
    with tempfile.TemporaryDirectory() as folder:
        (written,) = result.save(Path(folder, "model.onnx"))
        verdict = qopt.check(written, compiler=True).compiler
    report = result.report
    answer = "whole" if verdict.ok else verdict.error or f"refuses {', '.join(verdict.refused)}"
    left = [len(report.before.cpu_nodes), len(report.after.cpu_nodes)]
    return [*left, answer, report.verification.status]


TABLES = {
    "hailo": (
        hailo_row,
        ["Off the chip as exported", "After", "Start, end nodes", "MACs on the chip", "Verified"],
    ),
    "rvc4": (rvc4_row, ["Refused as exported", "After", "Qualcomm's compiler", "Verified"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("target", choices=TABLES)
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    listing = given.folder / "manifest.json"
    manifest = json.loads(listing.read_text()) if listing.exists() else {}
    row, columns = TABLES[given.target]
    print(f"| Model | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name in given.names or sorted(path.stem for path in given.folder.glob("*.onnx")):
        cells = row(given.folder / f"{name}.onnx", manifest.get(name, {}).get("inputs"))
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()

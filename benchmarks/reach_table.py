"""Rewrite and verify the models of reach_models.py, and print what stays off the NPU.

    python benchmarks/reach_table.py FOLDER [--target tidl] [--sdk 11.0] [--no-verify] [NAME...]

A file is named ARCHITECTURE.EXPORTER.onnx, and FOLDER/manifest.json pins its shapes.
"""

import argparse
import json
from collections import Counter
from itertools import groupby
from pathlib import Path

import networkx as nx

import qopt

LOOK_UP, SELECTION = "embedding", "final selection"
PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


def leftovers(result):
    """What each node off the NPU is: part of an embedding or a final selection, or its operator."""
    graph = result.model.graph
    nodes = {node.name: node for node in graph.node}
    makers = {tensor: node.name for node in graph.node for tensor in node.output}
    flow = nx.DiGraph((makers[x], n.name) for n in graph.node for x in n.input if x in makers)
    flow.add_nodes_from(nodes)
    tables = {tensor.name for tensor in graph.initializer}

    def kind(node):
        if node.op_type == "Gather" and node.input[0] in tables:
            return LOOK_UP
        before = {nodes[name].op_type for name in nx.ancestors(flow, node.name)}
        after = {nodes[name].op_type for name in nx.descendants(flow, node.name)}
        selects = "TopK" in before and not PRODUCTS & (after | {node.op_type})
        return SELECTION if selects else node.op_type

    return {kind(nodes[node.name]) for node in result.report.after.cpu_nodes}


def outcomes(report, left):
    cut = report.after.cut
    return {
        "files": True,
        "fully on the NPU as exported": not report.before.cpu_nodes,
        "fully on the NPU after rewriting": not left,
        "that, apart from embeddings and final selections": left <= {LOOK_UP, SELECTION},
        "fully on the NPU, or with 99% of the MACs before the cut": not left
        or (cut is not None and cut.host_share <= 0.01),
        "verified equal with no rule dropped": report.verification.status == "equal"
        and not report.dropped,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="tidl")
    parser.add_argument("--sdk")
    parser.add_argument("--no-verify", dest="verify", action="store_false")
    given = parser.parse_args()
    manifest = json.loads((given.folder / "manifest.json").read_text())
    paths = sorted(given.folder.glob("*.onnx"))
    totals = Counter()
    print("| Architecture | Nodes off the NPU, before and after | MACs | Left |\n|---|---|---|---|")
    for name, files in groupby(paths, key=lambda path: path.name.split(".")[0]):
        if given.names and name not in given.names:
            continue
        counts, growth, kinds = [], [], set()
        for path in files:
            shapes = manifest.get(path.stem, {}).get("inputs")
            result = qopt.rewrite(
                path, given.target, sdk=given.sdk, shapes=shapes, verify=given.verify
            )
            report, left = result.report, leftovers(result)
            before, after = report.before, report.after
            exporter = path.stem.split(".")[1]
            counts.append(f"{exporter} {len(before.cpu_nodes)} → {len(after.cpu_nodes)}")
            growth.append(after.macs / before.macs)
            kinds |= left
            if given.verify and (report.verification.status != "equal" or report.dropped):
                kinds.add(f"**{exporter} did not verify**")
            totals.update({text: int(holds) for text, holds in outcomes(report, left).items()})
        cells = [name, ", ".join(counts), f"{max(growth):.2f}x", ", ".join(sorted(kinds))]
        print(f"| {' | '.join(cells)} |", flush=True)
    print("", *(f"{count} {text}" for text, count in totals.items()), sep="\n")


if __name__ == "__main__":
    main()

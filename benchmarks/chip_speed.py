"""Fit each chip's speed constants to the published times in chip_speed.toml, and test the fit.

    python benchmarks/chip_speed.py FOLDER [--each]

FOLDER holds what chip_speed_networks.py built, and keeps their layer tables for the next run.
The error is measured on one family of networks at a time, with constants fitted to the others.
It prints each chip's [speed] table, and how far the shipped one is from it.
"""

import argparse
import json
import math
import re
import tomllib
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np

import qopt
from qopt.graph.load import load
from qopt.graph.source import open_model
from qopt.qgraph.layers import fused_layers
from qopt.qgraph.speed import layer_work
from qopt.targets.speed import LayerWork, layer_seconds
from qopt.targets.target import load_target

RATES = ["macs", "depthwise_macs", "activation_bytes", "weight_bytes"]
CONSTANTS = [f"{rate}_per_second" for rate in RATES] + ["seconds_per_layer", "seconds_per_frame"]
SLOWDOWNS = ["slowdown_16bit_activations", "slowdown_16bit_weights"]
# The widths of activations and weights: in the first and last layers, and in all others.
PRECISIONS = {
    "int8": [(8, 8), (8, 8)],
    "ends_16bit": [(16, 16), (8, 8)],
    "activations_16bit": [(16, 8), (16, 8)],
    "all_16bit": [(16, 16), (16, 16)],
}
# A constant that is a factor e from its start costs as much as one time that is 15% off.
PULL = 0.15


def layer_table(folder, network, target):
    """Each layer's work, and whether it is a first or a last one."""
    kept = folder / f"{network}.{target}.json"
    if not kept.exists():
        model = qopt.rewrite(folder / f"{network}.onnx", target, verify=False).model
        graph = load(open_model(model))
        rows = [
            [astuple(layer_work(layer)), is_at_an_end(layer)]
            for layer in fused_layers(graph, load_target(target))
        ]
        kept.write_text(json.dumps(rows))
    return [(LayerWork(*work), at_end) for work, at_end in json.loads(kept.read_text())]


def is_at_an_end(layer):
    return any(v.is_input for v in layer.inputs) or any(v.is_output for v in layer.results)


def summed(layers, precision):
    """Time is linear in the work, so a fit can take all layers of one kind as one."""
    groups = {}
    for work, at_end in layers:
        if work.activations:
            key = (PRECISIONS[precision][not at_end], work.is_depthwise)
            groups[key] = groups.get(key, 0) + np.array([*astuple(work)[:3], 1])
    return [
        (LayerWork(*(sums[:3] / sums[3]), is_depthwise), bits, sums[3])
        for (bits, is_depthwise), sums in groups.items()
    ]


def seconds(speed, groups):
    layers = sum(count * layer_seconds(speed, work, *bits) for work, bits, count in groups)
    return speed.seconds_per_frame + layers


def fit(start, names, times):
    """Least squares on the logarithms, by damped Gauss-Newton steps."""

    def moved(logs):
        values = {n: getattr(start, n) * math.exp(x) for n, x in zip(names, logs, strict=True)}
        return replace(start, **values | {n: max(values[n], 1) for n in SLOWDOWNS if n in values})

    def residuals(logs):
        speed = moved(logs)
        errors = [math.log(seconds(speed, groups) / time) for _, _, groups, time in times]
        return np.array([*errors, *(PULL * logs)])

    logs = np.zeros(len(names))
    for _ in range(40):
        here = residuals(logs)
        slopes = [(residuals(logs + 1e-5 * step) - here) / 1e-5 for step in np.eye(len(names))]
        logs -= np.clip(np.linalg.lstsq(np.transpose(slopes), here)[0], -1, 1) / 2
    return moved(logs)


def family(network):
    return re.match("yolo|res|mobilenet|[a-z]+", network)[0]


def study(chip, folder, each):
    shipped = load_target(chip["target"], soc=chip.get("soc")).speed
    times = [
        (network, precision, summed(layer_table(folder, network, chip["target"]), precision), time)
        for precision in PRECISIONS
        for network, figure in chip.get(precision, {}).items()
        for time in [figure / 1000 if chip["unit"] == "ms" else 1 / figure]
    ]
    macs, memory = chip["start"]["macs_per_second"], chip["start"]["bytes_per_second"]
    values = [macs, macs / 10, memory, memory / 3, 1e-5, 3e-4]
    start = replace(shipped, **dict(zip(CONSTANTS, values, strict=True)))
    names = CONSTANTS
    if "all_16bit" in chip:
        start, names = replace(start, **dict.fromkeys(SLOWDOWNS, 2)), CONSTANTS + SLOWDOWNS
    factors = []
    families = dict.fromkeys(family(network) for network, *_ in times)
    for left_out in families:
        speed = fit(start, names, [row for row in times if family(row[0]) != left_out])
        for network, precision, groups, time in times:
            if family(network) == left_out:
                ratio = seconds(speed, groups) / time
                factors.append(max(ratio, 1 / ratio))
                if each:
                    print(f"#   {network} {precision}: {1000 * time:.2f} ms, estimate x{ratio:.2f}")
    speed = fit(start, names, times)
    drift = max(abs(seconds(shipped, row[2]) / seconds(speed, row[2]) - 1) for row in times)
    print(
        f"# {chip['target']} {chip.get('soc', '')}: {len(times)} times, {len(families)} families. "
        f"Left out: median factor {np.median(factors):.2f}, worst {max(factors):.2f}. "
        f"The shipped constants are within {drift:.0%} of this fit."
    )
    print(f"[soc.{chip['soc']}.speed]" if "soc" in chip else "[speed]")
    for name in names:
        value = f"{getattr(speed, name):{'.2f' if name in SLOWDOWNS else '.2e'}}"
        print(name, "=", re.sub(r"e\+?(-?)0?", r"e\1", value))
    print(f"error_factor = {math.ceil(10 * np.quantile(factors, 0.9, method='higher')) / 10}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--each", action="store_true", help="print each left-out network too")
    arguments = parser.parse_args()
    for chip in tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["chip"]:
        study(chip, arguments.folder, arguments.each)

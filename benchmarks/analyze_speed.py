"""Time the whole `qopt analyze` command on generated graphs, to see how it grows with the nodes.

Each graph is analyzed with a QDQ file, and without one. With --models it runs on those instead.
Any further words, such as --keep 1%, go to the command.
"""

import argparse
import os
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import onnx
from generated_graph import chain, generated_graph
from simulator_memory import peak_megabytes

import qopt

GRAPHS = {"chain": chain, "mixed": generated_graph}


def timed(what: str, repeats: int, *words: object) -> None:
    for _ in range(repeats):
        before = os.times()
        peak = peak_megabytes("analyze", *words)
        *_, user, system, wall = np.subtract(os.times(), before)
        print(f"{what}: {wall:.1f} s, {user + system:.1f} s of CPU, peak {peak} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs=2, metavar=("MODEL", "QDQ"))
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument("--nodes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--inputs", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=1)
    given, rest = parser.parse_known_args()
    if given.models:
        timed(given.models[0], given.repeats, *given.models, *rest)
    for kind, nodes in () if given.models else product(given.graphs, given.nodes):
        with tempfile.TemporaryDirectory() as folder:
            model, qdq, data = (Path(folder, name) for name in ("in.onnx", "qdq.onnx", "x.npy"))
            onnx.save(made := GRAPHS[kind](nodes), model)
            shape = [dim.dim_value for dim in made.graph.input[0].type.tensor_type.shape.dim]
            shape[0] *= given.inputs
            np.save(data, np.random.default_rng(0).standard_normal(shape, np.float32))
            qopt.quantize(model, data, "tidl", precision="int8").save(qdq)
            what, words = f"{kind}, {nodes} nodes", ["--data", data, *rest]
            timed(f"{what}, with QDQ", given.repeats, model, qdq, *words)
            timed(f"{what}, without", given.repeats, model, "--target", "tidl", *words)

"""Time the whole `qopt analyze` command on generated graphs, to see how it grows with the nodes.

With --models it runs on those instead. Any further words, such as --keep 1%, go to the command.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from generated_graph import CHANNELS, SIZE, generated_graph
from simulator_memory import peak_megabytes

import qopt


def timed(what: str, *words: object) -> None:
    start = time.perf_counter()
    peak = peak_megabytes("analyze", *words)
    print(f"{what}: {time.perf_counter() - start:.1f} s, peak {peak} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs=2, metavar=("MODEL", "QDQ"))
    parser.add_argument("--nodes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--inputs", type=int, default=16)
    given, rest = parser.parse_known_args()
    if given.models:
        timed(given.models[0], *given.models, *rest)
    for nodes in () if given.models else given.nodes:
        with tempfile.TemporaryDirectory() as folder:
            model, qdq, data = (Path(folder, name) for name in ("in.onnx", "qdq.onnx", "x.npy"))
            shape = given.inputs, CHANNELS, SIZE, SIZE
            np.save(data, np.random.default_rng(0).standard_normal(shape, np.float32))
            onnx.save(generated_graph(nodes), model)
            qopt.quantize(model, data, "tidl", precision="int8").save(qdq)
            timed(f"{nodes} nodes, {given.inputs} inputs", model, qdq, "--data", data, *rest)

"""Rewrite and verify a generated model above 2 GB, with external data: `large_model.py FOLDER`."""

import resource
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import qopt
from qopt.graph.wire import point_outside

WIDTH, LAYERS = 8192, 9  # 256 MB each


def write_model(folder: Path) -> Path:
    random, graph, x = np.random.default_rng(0), onnx.GraphProto(name="large"), "x"
    with (folder / "weights.bin").open("wb") as file:
        for layer in range(LAYERS):
            for name, shape in ((f"w{layer}", [WIDTH, WIDTH]), (f"b{layer}", [WIDTH])):
                values = (random.random(shape, np.float32) - 0.5) * 0.05
                tensor = graph.initializer.add(name=name, dims=shape, data_type=1)
                point_outside(tensor, "weights.bin", file.tell(), values.nbytes)
                values.tofile(file)
            graph.node.append(helper.make_node("MatMul", [x, f"w{layer}"], [f"m{layer}"]))
            graph.node.append(helper.make_node("Add", [f"m{layer}", f"b{layer}"], [f"a{layer}"]))
            graph.node.append(helper.make_node("Tanh", [f"a{layer}"], [x := f"t{layer}"]))
    graph.input.append(helper.make_tensor_value_info("x", 1, [1, 4, WIDTH]))
    graph.output.append(helper.make_tensor_value_info(x, 1, [1, 4, WIDTH]))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (folder / "large.onnx").write_bytes(model.SerializeToString())
    return folder / "large.onnx"


if __name__ == "__main__":
    path = write_model(Path(sys.argv[1]))
    start = time.perf_counter()
    result = qopt.rewrite(path, "tidl")
    result.save(path.with_name("out.onnx"))
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"whole: {result.report.ok}, verification: {result.report.verification.status}")
    share = peak * 1024 / path.with_name("weights.bin").stat().st_size
    print(f"{seconds:.0f} s, {peak / 2**20:.1f} GB at the peak ({share:.2f} x the file)")
    print(f"as written: {qopt.verify(path, path.with_name('out.onnx')).status}")

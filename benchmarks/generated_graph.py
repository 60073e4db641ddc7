"""A long graph of small blocks, with work for every phase: `generated_graph.py NODES OUT`."""

import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

CHANNELS, SIZE = 8, 16


def generated_graph(count: int) -> onnx.ModelProto:
    random, graph = np.random.default_rng(0), onnx.GraphProto(name="generated")

    def weight(*shape: int) -> str:
        values = random.uniform(0.1, 0.3, shape).astype(np.float32)
        graph.initializer.append(numpy_helper.from_array(values, f"c{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def node(op: str, *inputs: str, **attributes: object) -> str:
        name = f"t{len(graph.node)}"
        graph.node.append(helper.make_node(op, inputs, [name], f"n{len(graph.node)}", **attributes))
        return name

    shape = [1, CHANNELS, SIZE, SIZE]
    graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    x, block = "x", 0
    while len(graph.node) < count:
        y = node("Conv", x, weight(CHANNELS, CHANNELS, 3, 3), pads=[1] * 4)
        y = node("BatchNormalization", y, *[weight(CHANNELS) for _ in range(4)])
        y = node("Identity", node("Relu", y))
        if block % 4 == 0:
            y = node("Reshape", node("Flatten", y), node("Shape", x))
        elif block % 4 == 1:
            y = node("Mul", node("Sigmoid", y), node("Sigmoid", y))
        elif block % 4 == 2:
            y = node("MaxPool", y, kernel_shape=[5, 5], pads=[2] * 4)
        x, block = node("Tanh", node("Sub" if block % 4 == 3 else "Add", x, y)), block + 1
    graph.output.append(helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, shape))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    onnx.save(generated_graph(int(sys.argv[1])), sys.argv[2])

"""Long graphs of small blocks: `generated_graph.py {chain,mixed} NODES OUT`.

In `chain`, TIDL needs two rewrites in every five nodes. `mixed` has work for every phase.
"""

import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

CHANNELS, SIZE = 8, 16


class Sketch:
    def __init__(self) -> None:
        self.random, self.graph = np.random.default_rng(0), onnx.GraphProto(name="generated")

    def constant(self, values: np.ndarray) -> str:
        name = f"c{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def weight(self, *shape: int) -> str:
        return self.constant(self.random.uniform(0.1, 0.3, shape).astype(np.float32))

    def node(self, op: str, *inputs: str, **attributes: object) -> str:
        number = len(self.graph.node)
        self.graph.node.append(
            helper.make_node(op, inputs, [f"t{number}"], f"n{number}", **attributes)
        )
        return f"t{number}"

    def model(self, output: str, shape: list[int], opset: int) -> onnx.ModelProto:
        self.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
        self.graph.output.append(
            helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, shape)
        )
        opsets = [helper.make_opsetid("", opset)]
        return helper.make_model(self.graph, opset_imports=opsets, ir_version=8)


def chain(count: int) -> onnx.ModelProto:
    sketch, x = Sketch(), "x"
    node, weight = sketch.node, sketch.weight
    pads, *bounds = (
        sketch.constant(np.array(numbers, np.int64))
        for numbers in ([1, 1, 0, 0], [1, 1], [5, SIZE + 1], [0, 1])
    )
    while len(sketch.graph.node) < count:
        y = node("Add", node("MatMul", x, weight(SIZE, SIZE)), weight(SIZE))
        x = node("Slice", node("Sigmoid", node("Pad", y, pads)), *bounds)
    return sketch.model(x, [4, SIZE], 13)


def generated_graph(count: int) -> onnx.ModelProto:
    sketch, x, block = Sketch(), "x", 0
    node, weight = sketch.node, sketch.weight
    while len(sketch.graph.node) < count:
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
    return sketch.model(x, [1, CHANNELS, SIZE, SIZE], 17)


if __name__ == "__main__":
    kind, nodes, out = sys.argv[1:]
    onnx.save({"chain": chain, "mixed": generated_graph}[kind](int(nodes)), out)

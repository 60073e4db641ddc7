"""Gradients against central differences of the model in onnxruntime."""

import numpy as np
import onnx
import pytest
from oracle import feeds_for, model, session

from qopt.graph.derivatives import backwards
from qopt.graph.load import load
from qopt.graph.source import open_model

CONSTANTS = """float[6,2,3,3] w, float[4,3,3,3] t, float[5,6] m, float[4] k, float[6] row,
    float[4] spread = {1, 2, 3, 4}, float low = {-0.5}, float high = {0.5}, int64[1] last = {-1},
    int64[1] one = {1}, int64[1] five = {5}, int64[1] two = {2}, int64[2] flat = {20, 6},
    int64[2] sizes = {1, 3}, int64[8] pads = {0,0,1,0,0,0,0,2}, float[4] twice = {1, 1, 2, 2}"""
STEP = 2e-3

BODIES = [
    "y = Conv<group=2, pads=[1,0,1,2]>(x, w)",
    "y = Conv<group=2, strides=[2,2], pads=[1,1,1,1]>(x, w)",
    "y = Conv<group=2, dilations=[2,1], pads=[3,3,3,3]>(x, w)",
    "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, t)",
    "f = Reshape(x, flat)  y = Gemm<transB=1, alpha=2.0>(f, m)",
    "f = Transpose<perm=[0,1,3,2]>(x)  s = Tanh(f)  y = MatMul(x, s)",
    "s = Sigmoid(x)  y = Mul(x, s)",
    "e = Exp(x)  d = Sub(row, x)  y = Div(d, e)",
    "r = Relu(x)  c = Clip(x, low, high)  y = Add(r, c)",
    "y = HardSwish(x)",
    "g = GlobalAveragePool(x)  y = Mul(x, g)",
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    "y = AveragePool<kernel_shape=[1,2], strides=[1,2]>(x)",
    "y = ReduceMax<keepdims=0>(x, one)",
    "y = Softmax<axis=1>(x)",
    "y = LogSoftmax(x)",
    "y = LayerNormalization(x, row)",
    "y = InstanceNormalization(x, k, spread)",
    "y = BatchNormalization(x, k, k, k, spread)",
    "a, b = Split<axis=1>(x, sizes)  y = Concat<axis=1>(b, x)",
    "s = Slice(x, one, five, last, two)  y = Pad(s, pads)",
    "y = Resize(x, , twice)",
]


def assert_right_gradient(body, other_inputs="", **given):
    proto = model(f"(float[1,4,5,6] x{other_inputs}) => (y) <{CONSTANTS}> {{ {body} }}")
    graph, feeds = load(open_model(proto)), feeds_for(proto) | given
    names = [name for node in proto.graph.node for name in node.output]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name != "y")
    run = session(proto).run
    tensors = feeds | dict(zip(names, run(names, feeds), strict=True))
    random = np.random.default_rng(1)
    weights = random.standard_normal(tensors["y"].shape, np.float32)

    gradients = {"y": weights}
    for node in reversed(graph.ordered()):
        arriving = [gradients.get(value.name) for value in node.results]
        for value, part in backwards(node, graph.opset, tensors, arriving):
            gradients[value.name] = gradients.get(value.name, 0) + part

    x, expected = feeds["x"], []
    for nudge in STEP * np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape):
        above, below = (run(["y"], feeds | {"x": moved})[0] for moved in (x + nudge, x - nudge))
        expected.append(np.sum(weights * (above - below)) / (2 * STEP))
    assert np.linalg.norm(gradients["x"].ravel() - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("body", BODIES)
def test_a_gradient_is_the_models_slope(body):
    assert_right_gradient(body)


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceSum(r, last)",
        "y = Concat<axis=-1>(r, r)",
        "y = Transpose(r)",
        "y = LayerNormalization(r, row)",
    ],
)
def test_axes_count_from_the_end_where_only_the_run_knows_the_rank(body):
    shape = np.array([4, 5, 6])
    assert_right_gradient(f"r = Reshape(x, shape)  {body}", ", int64[R] shape", shape=shape)

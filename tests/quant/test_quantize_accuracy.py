"""Each step gains on a model that needs it, judged in onnxruntime on inputs that it did not see."""

import json

import numpy as np
import onnx
import pytest
from oracle import model, run
from quantized_models import activations, data, network, quantized, scaled, smooth_data, sqnr

from qopt.graph.load import load
from qopt.graph.source import Source
from qopt.qgraph.weighted import weighted_layer

SPREAD = np.geomspace(0.03, 3, 16)


def lopsided():
    """The channels between two layers differ a hundredfold, and the second evens them out."""
    return scaled(network(), w2=SPREAD, b2=SPREAD, w3=1 / SPREAD[:, None])


def gain(original, target, feeds, unseen, low, high):
    models = (quantized(original, target, feeds, **{"precision": "int8"} | o) for o in (low, high))
    figures = [sqnr(original, result.model, unseen) for result in models]
    return figures[1] - figures[0]


@pytest.mark.parametrize("target", ["hailo", "rvc4"])
def test_equalization_mends_lopsided_channels(target):
    original = lopsided()
    unseen = data(original, 8, 100)
    assert gain(original, target, data(original, 64), unseen, {"effort": "plain"}, {}) > 8


def test_the_recorded_factors_lead_back_to_the_original_tensor():
    original = lopsided()
    result = quantized(original, "hailo", precision="int16").model
    entry = json.loads(result.metadata_props[0].value)["equalization"]["r2"]
    for proto in (original, result):
        proto.graph.output.add(name="r2")
    feed = data(original, 1)[0]
    right, found = run(original, feed)[1], run(result, feed)[1]
    factors = np.array(entry["factors"])
    assert (entry["axis"], factors.max() / factors.min() > 10) == (1, True)
    error = np.abs(found / factors[:, None, None] - right).max((0, 2, 3))
    assert (error <= 0.01 * right.max((0, 2, 3))).all()


def test_a_transformers_outlier_channels_move_into_the_weights():
    original = model("""(float[1,16,32] x) => (float[1,16,32] y) <float[32] g, float[32,32] w>
        { n = LayerNormalization(x, g)  y = MatMul(n, w) }""")
    outliers = np.array([60.0] * 2 + [1] * 30)
    original = scaled(original, g=outliers, w=1 / outliers)
    unseen = data(original, 8, 100)
    assert gain(original, "rvc4", data(original, 64), unseen, {"effort": "plain"}, {}) > 8


def test_a_channel_that_calibration_hardly_saw_keeps_its_room():
    """Each input excites one channel, as a class does one feature; half never came up."""
    original = model("""(float[1,32] x) => (float[1,8] y) <float[32,32] u, float[32,8] w>
        { a = MatMul(x, u)  r = Relu(a)  y = MatMul(r, w) }""")
    original.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.eye(32, dtype="f"), "u"))
    noise = np.random.default_rng(0).uniform(0, 0.05, (32, 32))
    feeds = [{"x": row[None]} for row in np.float32(np.eye(32) + noise)]
    assert sqnr(original, quantized(original, feeds=feeds[:16]).model, feeds[16:]) > 25


def test_bias_correction_takes_off_the_mean_error_of_rounding():
    original = model("""(float[1,256] x) => (float[1,8] y) <float[8,256] w, float[8] b>
        { y = Gemm<transB=1>(x, w, b) }""")
    weights = onnx.numpy_helper.to_array(original.graph.initializer[0])
    weights = weights - weights.mean(1, keepdims=True)
    original.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
    feeds = [{"x": 1 + feed["x"] / 8} for feed in data(original, 80)]
    plain = {"effort": "plain"}
    assert gain(original, "hailo", feeds[:64], feeds[64:], plain, {"method": "minmax"}) > 3


@pytest.mark.parametrize("method", ["error", "percentile"])
def test_one_wild_value_does_not_set_the_range(method):
    original = model("(float[1,16384] x) => (float[1,16384] y) { y = Abs(x) }")
    feeds = data(original, 64)
    feeds[3]["x"][0, 0] = 50
    tops = [
        activations(quantized(original, feeds=feeds, method=m, precision="int8").model)["y"].range[
            1
        ]
        for m in (method, "minmax")
    ]
    assert 3 < tops[0] < 40
    assert tops[1] == pytest.approx(50)


def test_the_flat_tails_of_a_sigmoid_get_no_codes():
    original = model(
        "(float[1,64] x) => (float[1,64] y) <float[64,64] w> { a = MatMul(x, w) y = Sigmoid(a) }"
    )
    low, high = activations(quantized(scaled(original, w=10)).model)["a"].range
    assert -12 < low < -5
    assert 5 < high < 12


def test_a_gates_input_gets_only_the_range_that_its_clip_passes():
    original = model("""(float[1,64] x) => (float[1,64] y)
        <float[64,64] w, float two={2}, float zero={0}, float five={5}> {
        a = MatMul(x, w) b = Add(a, two) c = Clip(b, zero, five) y = Mul(a, c) }""")
    low, high = activations(quantized(scaled(original, w=10)).model)["b"].range
    assert (low, high) == pytest.approx((0, 5), abs=0.6)


def test_best_beats_fast_where_inputs_are_correlated():
    original, wide = network(), {"precision": "int16"}  # which leaves the weights' error alone
    assert (
        gain(
            original, "rvc4", smooth_data(64), smooth_data(16, 100), wide, wide | {"effort": "best"}
        )
        > 3
    )


def test_best_does_not_overfit_a_layer_with_one_row_for_each_input():
    original = model("""(float[1,128] x) => (float[1,16] y) <float[128,128] u, float[128,16] w>
        { a = MatMul(x, u)  r = Relu(a)  y = MatMul(r, w) }""")
    best = quantized(original, effort="best")
    unseen = data(original, 64, 100)
    assert best.report.refitted == 0
    assert (
        sqnr(original, best.model, unseen) > sqnr(original, quantized(original).model, unseen) - 0.5
    )


@pytest.mark.parametrize(
    "layer",
    [
        "Conv<strides=[2,1], pads=[2,0,1,1], dilations=[2,1], group=2>",
        'Conv<auto_pad="SAME_LOWER", strides=[2,2], group=2>',
    ],
)
def test_best_sees_the_patches_that_the_layer_does(layer):
    original = model(
        f"(float[2,4,9,8] x) => (y) <float[6,2,3,2] w, float[6] b> {{ y = {layer}(x, w, b) }}"
    )
    original = onnx.shape_inference.infer_shapes(original)
    feeds = [{"x": f["x"].cumsum(2).cumsum(3) + 20} for f in data(original, 48)]
    # A fit to wrong patches gains too, through the bias, so the patches themselves are checked.
    graph = load(Source(original))
    conv = weighted_layer(graph, *graph)
    patches = conv.patches(feeds[0]["x"], 10**6, np.random.default_rng(0))
    products = conv.weights.reshape(2, 3, -1) @ patches.swapaxes(1, 2) + conv.bias[..., None]
    (right,) = run(original, feeds[0])
    np.testing.assert_allclose(products.ravel(), right.swapaxes(0, 1).ravel(), atol=1e-3)
    wide = {"precision": "int16"}
    assert gain(original, "rvc4", feeds[:40], feeds[40:], wide, wide | {"effort": "best"}) > 1


def test_the_reported_sqnr_is_the_true_one_for_each_part_of_an_output():
    original = model("""(float[1,8] x) => (float[1,8] y) <float[8,4] u, float[8,4] v>
        { boxes = MatMul(x, u)  s = MatMul(x, v)  scores = Sigmoid(s)
          y = Concat<axis=1>(boxes, scores) }""")
    result = quantized(
        scaled(original, u=100), decode_on_npu=True, precision="int8", method="minmax"
    )
    found = {quality.part: quality.sqnr_db for quality in result.report.outputs}
    for name, part in (("boxes", np.s_[:, :4]), ("scores", np.s_[:, 4:])):
        right = sqnr(original, result.model, data(original), part=part)
        assert found[name] == pytest.approx(right, abs=0.02)
    assert found["scores"] < 5 < 30 < found["boxes"]

"""Models in which a shortcut of the quantizer would give a wrong result without an error."""

import numpy as np
import onnxruntime
import pytest
from oracle import model, run
from PIL import Image
from quantized_models import (
    NETWORK,
    activations,
    data,
    network,
    quantized,
    scaled,
    smooth_data,
    sqnr,
)

import qopt

TARGETS = ["rvc4", "tidl", "hailo"]


def uniform(low, high, shape, count=20, start=0):
    randoms = map(np.random.default_rng, range(start, start + count))
    return [{"x": np.float32(random.uniform(low, high, shape))} for random in randoms]


@pytest.mark.parametrize("target", TARGETS)
def test_data_far_from_a_pole_are_no_flat_tail(target):
    original = model("""(float[1,8,16] x) => (float[1,8,16] y)
        <float[16,16] w, float e={0.000001}, int64[1] last={-1}> {
        h = MatMul(x, w) p = Mul(h, h) v = ReduceMean(p, last) a = Add(v, e) s = Sqrt(a)
        r = Reciprocal(s) y = Mul(h, r) }""")
    assert sqnr(original, quantized(original, target).model, data(original)) > 28


@pytest.mark.parametrize("target", TARGETS)
def test_a_wide_layers_bias_survives_onnxruntimes_optimizer(target):
    original = scaled(network(), b1=20, b2=20, b3=20, b4=20)
    result, feed = quantized(original, target, precision="int16").model, data(original)[0]
    (found,) = onnxruntime.InferenceSession(result.SerializeToString()).run(None, feed)
    (right,) = run(original, feed)
    assert np.abs(found - right).max() < 0.02 * np.abs(right).max()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("scaling", ["Div(z, sixteen)", "Mul(sixteenth, z)"])
def test_a_mask_that_is_scaled_afterwards_still_hides(target, scaling):
    original = model(f"""(float[1,12,64] x, bool[1,12,12] m) => (float[1,12,12] p)
        <float[64,64] w, float sixteen={{16}}, float sixteenth={{0.0625}}, float big={{-1e9}}> {{
        q = MatMul(x, w) t = Transpose<perm=[0,2,1]>(x) s = MatMul(q, t)
        z = Where(m, s, big) a = {scaling} p = Softmax(a) }}""")
    original, seen = scaled(original, w=0.05), np.tril(np.ones((1, 12, 12), bool))
    feeds = [feed | {"m": seen} for feed in data(original)]
    assert run(quantized(original, target, feeds).model, feeds[0])[0][~seen].max() < 0.004


@pytest.mark.parametrize("target", TARGETS)
def test_a_large_offset_is_no_mask(target):
    original = model("""(float[1,1,8,8] x) => (y) <float[4,1,3,3] w, float c={-32768}>
        { d = Add(x, c) a = Abs(d) y = Conv(a, w) }""")
    feeds = uniform(0, 65535, (1, 1, 8, 8))
    assert sqnr(original, quantized(original, target, feeds).model, feeds) > 30


@pytest.mark.parametrize(
    "masking",
    ["z = Where(m, h, low)", "n = Not(m) f = Cast<to=1>(n) k = Mul(f, low) z = Add(h, k)"],
)
def test_a_mask_before_a_maximum_sets_no_range(masking):
    original = model(f"""(float[1,12,8] x, bool[1,12,1] m) => (float[1,1,8] y)
        <float[8,8] w, float low={{-10000}}, int64[1] rows={{1}}>
        {{ h = MatMul(x, w) {masking} y = ReduceMax(z, rows) }}""")
    feeds = [feed | {"m": np.arange(12).reshape(1, 12, 1) < 7} for feed in data(original)]
    assert sqnr(original, quantized(original, feeds=feeds).model, feeds) > 28


@pytest.mark.parametrize("target", ["rvc4", "tidl"])
def test_indices_that_are_fed_as_floats_are_left_alone(target):
    original = model("""(float[1,6] x) => (float[1,6,8] y) <float[1000,8] e, float[8,8] w>
        { i = Cast<to=7>(x) g = Gather(e, i) y = MatMul(g, w) }""")
    feeds = [{"x": np.floor(feed["x"])} for feed in uniform(0, 1000, (1, 6))]
    result = quantized(original, target, feeds).model
    assert "x" not in activations(result)
    assert sqnr(original, result, feeds) > 28


@pytest.mark.parametrize(("precision", "least"), [("fp16", 100), ("int16", 25)])
def test_a_channel_that_never_fired_keeps_its_relu6(precision, least):
    original = model("""(float[1,2,8,8] x) => (y) <float[2,2,1,1] w={1,0,0,0.2},
        float[2,2,1,1] v={1,8,0.3,-8}, float zero={0}, float six={6}>
        { c = Conv(x, w) r = Clip(c, zero, six) y = Conv(r, v) }""")
    feeds, unseen = uniform(-4, 4, (1, 2, 8, 8), 100), uniform(-4, 4, (1, 2, 8, 8), 8, 200)
    for feed in feeds:
        feed["x"][:, 1] = -np.abs(feed["x"][:, 1])
    result = quantized(original, feeds=feeds, precision=precision).model
    for proto in (original, result):
        proto.graph.output.add(name="r")
    assert sqnr(original, result, unseen, output=1) > least


def test_a_matmul_after_a_relu_suits_the_tda4vm():
    original = model("""(float[8] x) => (float[3] y) <float[8,6] w, float[6] b, float[6,3] v>
        { m = MatMul(x, w) a = Add(m, b) r = Relu(a) y = MatMul(r, v) }""")
    assert quantized(original, "tidl", soc="TDA4VM").report.check.ok


def test_a_precision_that_is_overruled_is_said_to_be():
    gated = model("(float[1,3,4,4] x) => (y) <float[4,3,1,1] w> { c = Conv(x, w) y = Sigmoid(c) }")
    report = quantized(gated, "tidl", precision={"": "int16", "y": "int8"}).report
    assert "the chip cannot go to 8 bits at 'y', so 16 bits were used" in report.notes
    report = quantized(network(), precision={"x": "int16"}, max_16bit=0.1).report
    assert "--precision alone takes a share of 100.0%, above --max-16bit" in report.notes


def test_statistics_bring_their_preprocessing_and_know_their_model(tmp_path):
    photos, stats, feeds = tmp_path / "photos", tmp_path / "stats.zip", smooth_data(24)
    photos.mkdir()
    for number, feed in enumerate(feeds):
        pixels = (feed["x"][0].transpose(1, 2, 0) * 40 + 128).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(photos / f"{number}.png")
    first = quantized(network(), feeds=photos, mean=128, std=40, effort="best")
    first.save(tmp_path / "first.onnx", stats)
    for told in ({}, {"mean": 128, "std": 40}):
        again = quantized(network(), feeds=photos, stats=stats, effort="best", **told)
        assert again.model == first.model
    with pytest.raises(qopt.QoptError, match=r"another preprocessing: mean \[128\.0\]"):
        quantized(network(), feeds=photos, stats=stats, std=255)
    other = model(NETWORK.replace("r1 = Relu", "r1 = Exp"))
    with pytest.raises(qopt.QoptError, match="other weights or operators"):
        qopt.quantize(scaled(other, w1=0.2, w2=0.3, w3=0.25, w4=0.25), None, "rvc4", stats=stats)


def test_ranges_without_a_name_are_refused():
    with pytest.raises(qopt.QoptError, match="the ranges cannot be"):
        qopt.quantize(network(), None, "rvc4", ranges=[0, 1])


@pytest.mark.parametrize("soc", ["AM68A", "TDA4VM"])
def test_a_product_of_signed_inputs_stays_signed_for_tidl_though_it_is_never_negative(soc):
    original = model("(float[1,4,8] a, float[1,8,4] b) => (y) { y = MatMul(a, b) }")
    feeds = [{name: -np.abs(x) for name, x in feed.items()} for feed in data(original)]
    assert quantized(original, "tidl", feeds, soc=soc).report.check.ok


def test_a_mean_and_scale_applied_twice_are_noticed_behind_padding():
    once = [{"x": (feed["x"] - 120) / 58} for feed in uniform(0, 255, (1, 3, 12, 12))]
    twice = [{"x": (feed["x"] - 120) / 58} for feed in once]
    assert quantized(network(), feeds=once).report.warnings == []
    (warning,) = quantized(network(), feeds=twice).report.warnings
    assert "scaled twice" in warning.message


def test_data_too_faint_for_the_first_layers_bias_are_noticed():
    for_pixels = scaled(network(), w1=1 / 50)
    faint, right = (uniform(0, top, (1, 3, 12, 12)) for top in (8, 255))
    assert quantized(for_pixels, feeds=right).report.warnings == []
    (warning,) = quantized(for_pixels, feeds=faint).report.warnings
    assert "--std may be too large" in warning.message

"""The `onnx` profile against onnxruntime: bit for bit with its integer operators."""

import logging
import platform
from pathlib import Path

import numpy as np
import onnx
import oracle
import pytest
from onnxruntime import quantization
from qdq import NETWORK, NETWORK_LAYOUT, assert_same, float_run, forms, fused_run, quantize

import qopt

FEATURES = np._core._multiarray_umath.__cpu_features__
needs_fma = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64") or not (FEATURES["AVX2"] and FEATURES["FMA3"]),
    reason="the profile follows onnxruntime on x86-64 with FMA",
)

INTEGER_OPERATORS = {
    "conv": "(float[2,5,9,11] x) => (float y) <float[7,5,3,2] w, float[7] b>"
    "{ y = Conv<pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]>(x, w, b) }",
    "grouped": "(float[1,6,8,8] x) => (float y) <float[9,2,3,3] w> { y = Conv<group = 3>(x, w) }",
    "same": "(float[1,4,8,8] x) => (float y) <float[4,4,3,3] w>"
    '{ y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, w) }',
    "conv1d": "(float[2,4,30] x) => (float y) <float[6,4,5] w, float[6] b>"
    "{ y = Conv<pads = [2, 1], strides = [2]>(x, w, b) }",
    "gemm": "(float[40,9] x) => (float y) <float[40,17] w, float[17] b>"
    "{ y = Gemm<transA = 1>(x, w, b) }",
    "gemm_alpha": "(float[9,40] x) => (float y) <float[17,40] w>"
    "{ y = Gemm<transB = 1, alpha = 0.3>(x, w) }",
    "matmul": "(float[2,3,9,40] x) => (float y) <float[40,17] w> { y = MatMul(x, w) }",
    "attention": "(float[2,3,9,8] a, float[1,3,8,9] b) => (float y) { y = MatMul(a, b) }",
    "add": "(float[3,50,60] a, float[3,50,60] b) => (float y) { y = Add(a, b) }",
    "add_column_first": "(float[300,1] a, float[300,300] b) => (float y) { y = Add(a, b) }",
    "add_column_second": "(float[300,300] a, float[300,1] b) => (float y) { y = Add(a, b) }",
    "add_constant": "(float[1,8,9,9] x) => (float y) <float[8,1,1] c> { y = Add(c, x) }",
    "add_number": "(float[900] x) => (float y) <float c = {3}> { y = Add(c, x) }",
    "mul": "(float[2,50,9,9] a, float[2,50,1,1] b) => (float y) { y = Mul(a, b) }",
    "square": "(float[900] x) => (float y) { y = Mul(x, x) }",
    "concat": "(float[2,3,4,5] a, float[2,3,6,5] b) => (float y){ y = Concat<axis = -2>(a, b, a) }",
    "sigmoid": "(float[900] x) => (float y) { y = Sigmoid(x) }",
    "leaky": "(float[900] x) => (float y) { y = LeakyRelu<alpha = 0.1>(x) }",
    "softmax": "(float[9,30,7] x) => (float y) { y = Softmax<axis = 1>(x) }",
    "global": "(float[2,90,7,5] x) => (float y) { y = GlobalAveragePool(x) }",
    "whole": "(float[9,900,2,2] x) => (float y) { y = AveragePool<kernel_shape = [2, 2]>(x) }",
    "average": "(float[1,9,8,8] x) => (float y)"
    "{ y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(x) }",
    "average_ceil": "(float[1,9,8,8] x) => (float y)"
    "{ y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x) }",
    "average_ceil_counted": "(float[1,9,8,8] x) => (float y) { y = AveragePool<kernel_shape = "
    "[3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1>(x) }",
}


@needs_fma
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", INTEGER_OPERATORS)
def test_each_integer_operator(name, dtype):
    text = INTEGER_OPERATORS[name]
    if name in ("square", "concat") and dtype == np.int8:
        dtype = np.uint8  # onnxruntime leaves int8 with two readers in float
    # Short decimal scales make near ties, where rival formulas part.
    decimal = {"a": (dtype, 0.03, 77), "b": (dtype, 0.05, 31), "y": (dtype, 0.02, 101)}
    decimal = decimal if name.startswith(("add", "mul")) else {"x": decimal["a"], "y": decimal["y"]}
    for seed, codings in enumerate(({}, decimal)):
        # With AveragePool's dilations, from opset 19, onnxruntime's own fusion fails.
        style = "contrib" if "Pool" in text else "onnxruntime"
        q = quantize(text, dtype, codings=codings, seed=seed, style=style)
        simulator = qopt.Simulator(q.model)
        assert_same(simulator.run(q.feeds), fused_run(q.model, q.feeds))
        assert forms(simulator)["y"] in ("integer", "table")


@needs_fma
@pytest.mark.parametrize("style", ["onnxruntime", "nncf", "aimet"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_whole_network_in_each_tools_style(style, per_channel):
    """The three files say the same, and onnxruntime fuses all of the first."""
    layout = NETWORK_LAYOUT | {"per_channel": per_channel}
    text = NETWORK.replace("AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>", "LeakyRelu")
    plain, styled = quantize(text, **layout), quantize(text, style=style, **layout)
    simulator = qopt.Simulator(styled.model)
    assert_same(simulator.run(plain.feeds), fused_run(plain.model, plain.feeds))
    assert not {"float", "sums"} & set(forms(simulator).values())


@needs_fma
def test_a_file_that_aimet_wrote():
    model = onnx.load(Path(__file__).parent / "tools" / "aimet.onnx")
    simulator, feeds = qopt.Simulator(model), oracle.feeds_for(model)
    assert_same(simulator.run(feeds), fused_run(model, feeds))
    assert not {"float", "sums"} & set(forms(simulator).values())


def test_a_file_that_nncf_wrote():
    """NNCF has no quantizer before a SiLU or at the output, and its biases are floats."""
    model = onnx.load(Path(__file__).parent / "tools" / "nncf.onnx")
    simulator, feeds = qopt.Simulator(model), oracle.feeds_for(model)
    np.testing.assert_allclose(simulator.run(feeds)["y"], float_run(model, feeds)["y"], atol=1e-3)
    left = [layer.ops for layer in simulator.layers if layer.form in ("float", "sums")]
    assert left == [["Gemm"]]
    assert ["Add", "Sigmoid", "Mul"] in [layer.ops for layer in simulator.layers]


@needs_fma
def test_a_file_from_onnxruntimes_quantizer(tmp_path):
    text = NETWORK.replace("<axis = 1, num_outputs = 2>", "<axis = 1>")
    source = oracle.model(text, opset=17)
    feeds = oracle.feeds_for(source)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self, items=iter([feeds])):  # noqa: B008
            return next(items, None)

    onnx.save(source, tmp_path / "float.onnx")
    logging.disable(logging.WARNING)
    try:
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(
            tmp_path / "float.onnx", tmp_path / "q.onnx", Reader(), **options
        )
    finally:
        logging.disable(logging.NOTSET)
    expected = fused_run(onnx.load(tmp_path / "q.onnx"), feeds)
    assert_same(qopt.Simulator(tmp_path / "q.onnx").run(feeds), expected)


@needs_fma
@pytest.mark.parametrize("name", ["conv", "conv1d", "gemm"])
def test_sums_wrap_around_biases_at_the_ends_of_int32(name):
    """onnxruntime's quantizer gives such biases to channels whose weights are nearly 0."""
    q = quantize(INTEGER_OPERATORS[name])
    (bias,) = (t for t in q.model.graph.initializer if t.name == "b/codes")
    codes = q.constants["b"][0].copy()
    codes[[1, 4]] = 2**31 - 1, -(2**31)
    bias.CopyFrom(onnx.numpy_helper.from_array(codes, bias.name))
    simulator, expected = qopt.Simulator(q.model), fused_run(q.model, q.feeds)
    assert len(np.unique(expected["y"][:, 1])) == 2
    assert_same(simulator.run(q.feeds), expected)
    np.testing.assert_array_equal(simulator.inspect(q.feeds)["y"].dequantized(), expected["y"])


def test_int8_and_uint8_files_of_the_same_values_agree():
    signed, unsigned = (quantize(NETWORK, t, **NETWORK_LAYOUT) for t in (np.int8, np.uint8))
    a, b = (qopt.Simulator(q.model).inspect(q.feeds) for q in (signed, unsigned))
    assert signed.codings
    for name in signed.codings:
        assert (a[name].data.dtype, a[name].zero_point) == (np.int8, signed.codings[name][2])
        np.testing.assert_array_equal(a[name].data.astype(int) + 128, b[name].data)


# onnxruntime runs these in float, so they can differ at ties.
OTHER_LAYERS = {
    "sub": "(float[3,50,6] a, float[50,1] b) => (float y) { y = Sub(a, b) }",
    "sub_from_number": "(float[900] x) => (float y) <float c = {3}> { y = Sub(c, x) }",
    "deconv": "(float[2,4,5,6] x) => (float y) <float[4,3,3,4] w, float[3] b> { y = ConvTranspose"
    "<strides = [2, 3], pads = [1, 0, 0, 2], output_padding = [1, 2]>(x, w, b) }",
    "deconv_grouped": "(float[1,6,5,5] x) => (float y) <float[6,2,2,2] w, float[6] b> { y = "
    "ConvTranspose<strides = [2, 2], group = 3, dilations = [2, 1], pads = [3, 2, 0, 0]>"
    "(x, w, b) }",
    "deconv1d": "(float[1,4,9] x) => (float y) <float[4,3,4] w>"
    "{ y = ConvTranspose<strides = [2], pads = [1, 1]>(x, w) }",
    "gemm_beta": "(float[9,40] x) => (float y) <float[40,17] w, float[17] b>"
    "{ y = Gemm<alpha = 0.3, beta = 2.5>(x, w, b) }",
    "vector": "(float[40] x) => (float y) <float[40,17] w> { y = MatMul(x, w) }",
    "global_max": "(float[2,9,7,5] x) => (float y) { y = GlobalMaxPool(x) }",
    "average1d": "(float[2,9,20] x) => (float y) { y = AveragePool<kernel_shape = [3]>(x) }",
    "scalar": "(float a, float b) => (float y) { y = Sub(a, b) }",
}
EVERY_LAYER = INTEGER_OPERATORS | OTHER_LAYERS


@pytest.mark.parametrize("arithmetic", ["onnx", "tflite"])
@pytest.mark.parametrize(
    ("dtype", "output", "weights"),
    [
        (np.int8, np.uint8, np.uint8),
        (np.uint16, np.uint16, np.int8),
        (np.int16, np.int8, np.int16),
        (np.uint8, np.uint16, np.int8),
    ],
)
@pytest.mark.parametrize("name", sorted(set(EVERY_LAYER) - {"softmax", "average_ceil_counted"}))
def test_mixed_widths_are_within_rounding_of_the_float_layer(
    name, dtype, output, weights, arithmetic
):
    q = quantize(EVERY_LAYER[name], dtype, types={"y": output}, weight_type=weights)
    simulator = qopt.Simulator(q.model, arithmetic)
    step, expected = float(q.codings["y"][1]), float_run(q.model, q.feeds)["y"]
    allowed = 1.01 * step
    if arithmetic == "tflite":
        # Its pools round to the input's steps first, and WIDE has a 15-bit multiplier.
        allowed += 2 * step * (output == np.uint16)
        allowed += q.codings["x"][1] / 2 if "AveragePool" in EVERY_LAYER[name] else 0
    assert np.abs(simulator.run(q.feeds)["y"] - expected).max() <= allowed
    counts_padding = (name, arithmetic) == ("average", "tflite")
    assert forms(simulator)["y"] in (("float",) if counts_padding else ("integer", "table"))


def test_16_bits_follow_the_same_formula_on_sums_beyond_32_bits():
    q = quantize(EVERY_LAYER["gemm"], np.int16, weight_type=np.int16, style="contrib")
    seen = qopt.Simulator(q.model).inspect(q.feeds)
    (_, sx, zx), (_, sy, zy), (w, sw, _) = q.codings["x"], q.codings["y"], q.constants["w"]
    sums = (seen["x"].data.T.astype(np.int64) - zx) @ w + q.constants["b"][0]
    assert np.abs(sums).max() > 2**31
    expected = np.clip(np.rint(sums.astype(np.float32) * (sx * sw / sy)) + zy, -32768, 32767)
    np.testing.assert_array_equal(seen["y"].data, expected)

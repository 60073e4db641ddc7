"""Quantizers sit where each chip has them, with the types and scales that it takes."""

import numpy as np
import onnx
import pytest
from oracle import model, run
from quantized_models import activations, data, network, operand, quantized, scaled, sqnr

import qopt

CHIPS = [
    ("rvc4", {}),
    ("hailo", {}),
    ("tidl", {}),
    ("tidl", {"sdk": "10.0"}),
    ("tidl", {"soc": "TDA4VM"}),
]
TWO_INPUTS = """(float[1,3,8,8] rgb, float[1,1,8,8] depth) => (float[1,4,8,8] y)
    <float[4,3,1,1] u, float[4,1,1,1] v, float[4,4,1,1] w> {
    a = Conv(rgb, u)  d = Conv(depth, v)  e = Sigmoid(d)  s = Add(a, e)  y = Conv(s, w) }"""


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize(("target", "chip"), CHIPS)
def test_the_result_runs_everywhere_and_keeps_its_interface(target, chip, precision):
    original = network(opset=11)
    result = quantized(original, target, precision=precision, **chip)
    for side in ("input", "output"):
        assert getattr(result.model.graph, side) == getattr(original.graph, side)
    feeds = data(original, 4, start=100)
    assert sqnr(original, result.model, feeds) > 30
    checked = qopt.check(result.model)
    assert (checked.ok, checked.subgraphs, checked.obstacles) == (True, 1, [])
    assert "ir_version" not in [warning.rule for warning in checked.warnings]
    step = activations(result.model)["y"].scale
    simulated = qopt.Simulator(result.model, "onnx").run(feeds[0])["y"]
    gap = np.abs(simulated - run(result.model, feeds[0])[0]).max()
    assert gap <= step * (2.01 if precision == "int8" else 64)


def test_rvc4_has_per_channel_weights_and_no_quantizer_before_a_relu():
    result = quantized(network(), precision="int8").model
    found = activations(result)
    assert set(found) == {"x", "r1", "r2", "c3", "sum", "top", "mean", "flat", "y"}
    assert {coding.dtype for coding in found.values()} == {"uint8"}
    assert found["r1"].zero == 0 < found["c3"].zero
    assert found["top"][:2] == found["sum"][:2]
    weights, bias = operand(result, "Conv", 1), operand(result, "Conv", 2)
    assert (weights.dtype, weights.scale.shape, weights.is_symmetric) == ("uint8", (16,), True)
    assert weights.steps.min() >= -127
    assert bias.dtype == "int32"
    np.testing.assert_array_equal(bias.scale, weights.scale * found["x"].scale)


def test_hailo_has_one_weight_scale_fuses_any_activation_and_shares_across_concat():
    original = model("""(float[1,3,8,8] x) => (float[1,8,8,8] y) <float[4,3,1,1] u, float[4,3,1,1] v>
        { a = Conv(x, u)  g = Sigmoid(a)  silu = Mul(a, g)  b = Conv(x, v)
          y = Concat<axis=1>(silu, b) }""")
    result = quantized(original, "hailo").model
    found = activations(result)
    assert set(found) == {"x", "silu", "b", "y"}
    assert found["silu"][:2] == found["b"][:2] == found["y"][:2]
    assert operand(result, "Conv", 1).scale.shape == ()


def test_tidl_has_zero_points_only_where_its_sdk_and_soc_do():
    def zero_points(**chip):
        found = activations(quantized(network(), "tidl", **chip).model)
        return {name for name, coding in found.items() if not coding.is_symmetric}

    assert "c3" in zero_points(sdk="11.0")
    assert "x" not in zero_points(sdk="11.0")
    assert "c3" not in zero_points(sdk="10.0")  # an Add reads it
    assert not zero_points(soc="TDA4VM")


def test_a_bias_fits_the_16_bits_of_the_tda4vm():
    original = scaled(network(), b1=300)
    result = quantized(original, "tidl", soc="TDA4VM", precision="int8").model
    assert 2**12 < np.abs(operand(result, "Conv", 2).codes).max() < 2**15
    assert sqnr(original, result, data(original, 4)) > 25


def test_a_large_bias_beside_tiny_weights_is_not_clipped():
    original = scaled(network(), w1=np.array([1e-9] * 8 + [1] * 8))
    assert sqnr(original, quantized(original, effort="plain").model, data(original, 4)) > 30


@pytest.mark.parametrize(
    ("op", "precision", "scale", "zero"),
    [
        ("Sigmoid", "int8", 1 / 255, 0),
        ("Softmax", "int8", 1 / 255, 0),
        ("Sigmoid", "int16", 2**-16, 0),
        ("Tanh", "int16", 2**-15, 32768),
    ],
)
def test_rvc4_fixes_some_ranges_whatever_the_data(op, precision, scale, zero):
    original = model(f"(float[1,8] x) => (float[1,8] y) {{ y = {op}(x) }}")
    feeds = [{"x": feed["x"] / 100} for feed in data(original)]
    y = activations(quantized(original, feeds=feeds, precision=precision).model)["y"]
    assert (y.scale, y.zero) == (np.float32(scale), zero)


def test_a_multiplier_stays_below_the_limit_of_the_rvc4():
    original = model("""(float[1,2,4,4] x) => (float[1,1,4,4] y) <float[1,2,1,1] w = {1, -1}>
        { y = Conv(x, w) }""")
    feeds = [{"x": f["x"][:, :1] + 1e-6 * f["x"]} for f in data(original)]
    result = quantized(original, feeds=feeds, precision="int8")
    found, weights = activations(result.model), operand(result.model, "Conv", 1)
    assert 250 < found["x"].scale * weights.scale.max() / found["y"].scale <= 255
    assert "multiplier" in result.report.notes[0]


def own_target(folder, settings):
    (folder / "target.toml").write_text(f"[quantization]\n{settings}")
    (folder / "accept.rules").write_text("@accept\ndef anything(y=ANY(*xs, **rest)):\n    pass\n")
    return folder


def test_a_users_target_can_ask_for_powers_of_two(tmp_path):
    target = own_target(tmp_path, 'power_of_two = true\nzero_points = []\nper_channel = ["Conv"]')
    result = quantized(network(), target).model
    codings = [*activations(result).values(), operand(result, "Conv", 1)]
    assert all((np.frexp(c.scale)[0] == 0.5).all() and c.is_symmetric for c in codings)
    assert sqnr(network(), result, data(result, 4)) > 25


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("per_chanel = []", "quantization.per_channel"),
        ("per_channel = true", "must be a list"),
        ("bias_bits = 3", "between 8 and 32"),
        ("fixed_ranges.Sigmoid = [1, 0]", "holds 0"),
    ],
)
def test_a_mistake_in_a_scheme_is_named(tmp_path, settings, message):
    with pytest.raises(qopt.QoptError, match=message):
        quantized(network(), own_target(tmp_path, settings))


def wide(result):
    return {name for name, c in activations(result.model).items() if c.dtype.endswith("16")}


def test_precision_names_one_tensor_or_the_branch_of_an_input():
    original = model(TWO_INPUTS)
    assert wide(quantized(original, precision={"a": "int16"})) == {"a"}
    assert wide(quantized(original, precision={"depth": "int16"})) == {"depth", "d", "e"}
    mixed = quantized(original, precision={"": "int16", "rgb": "int8", "y": "fp16"})
    assert wide(mixed) == {"depth", "d", "e", "s"}
    assert ("y" in activations(mixed.model), mixed.report.float16) == (False, ["y"])


def test_weights_widen_where_the_chip_has_no_mixed_product():
    for target, dtype, top in (("rvc4", "uint8", 127), ("hailo", "int16", 2**14 - 1)):
        result = quantized(network(), target, precision="int16", effort="plain").model
        weights = operand(result, "Conv", 1)
        assert (weights.dtype, np.abs(weights.steps).max()) == (dtype, top)


def test_width_spreads_through_layers_that_cannot_change_it():
    result = quantized(model(TWO_INPUTS), "tidl", precision={"d": "int16"})
    assert wide(result) == {"d", "e"}
    assert (result.report.wide.neighbours, result.report.wide.changes) == (["e"], 2)


def test_fp16_is_refused_where_the_chip_has_none():
    with pytest.raises(qopt.QoptError, match="nothing in float16"):
        quantized(network(), "hailo", precision="fp16")


ATTENTION = """(float[1,8,16] x, int64[1,8] keep) => (float[1,8,16] y)
    <float[16,16] wq, float[16,16] wk, float one = {1}, float low = {-3.4e38}, int64[1] at = {1},
     float eighth = {0.01}> {
    q = MatMul(x, wq)  k = MatMul(x, wk)  kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, kt)
    scores = Mul(s, eighth)
    real = Cast<to=1>(keep)  row = Unsqueeze(real, at)  gone = Sub(one, row)  mask = Mul(gone, low)
    masked = Add(scores, mask)  p = Softmax(masked)  y = MatMul(p, x) }"""


def test_a_mask_is_left_alone_and_sets_no_range():
    original = model(ATTENTION)
    feeds = [f | {"keep": np.int64([[1] * 5 + [0] * 3])} for f in data(original)]
    result = quantized(original, feeds=feeds).model
    found = activations(result)
    assert not {"real", "row", "gone"} & found.keys()
    assert all(coding.scale < 10 for coding in found.values())
    assert sqnr(original, result, feeds) > 20


def test_a_constant_mask_sets_no_range():
    original = model("""(float[1,2,2] x) => (float[1,2,2] y) <float[2,2] mask = {0, -1e9, 0, 0}>
        { masked = Add(x, mask)  y = Softmax(masked) }""")
    result = quantized(original).model
    assert run(result, data(original, 1)[0])[0][0, 0].tolist() == [1, 0]
    assert sqnr(original, result, data(original, 8)) > 30


def test_indices_stay_integers_and_their_agreement_is_reported():
    original = model("""(float[1,8] x) => (int64[1,1] y) <float[8,5] w>
        { s = MatMul(x, w)  y = ArgMax<axis=1>(s) }""")
    result = quantized(original)
    quality, scores = result.report.outputs
    assert (quality.after_selection, scores.output, scores.sqnr_db > 30) == (True, "s", True)
    same = [run(original, feed)[0] == run(result.model, feed)[0] for feed in data(original)]
    assert (quality.sqnr_db, quality.equal_share) == (None, pytest.approx(np.mean(same), abs=1e-4))


def test_an_old_softmax_over_several_axes_keeps_its_meaning():
    original = model("(float[2,3,2] x) => (float[2,3,2] y) { y = Softmax<axis=1>(x) }", opset=11)
    assert sqnr(original, quantized(original).model, data(original, 4)) > 30


def test_what_the_chip_refuses_stays_in_float():
    original = model("""(float[1,4,4,4] x) => (float[1,4,4,4] y) <float[4,4,1,1] w>
        { a = Conv(x, w)  b = Atanh(a)  y = Sign(b) }""")
    result = quantized(scaled(original, w=0.02), "tidl")
    assert set(activations(result.model)) == {"x", "a"}
    assert [node.op for node in result.report.check.cpu_nodes] == ["Atanh", "Sign"]


def test_free_dimensions_survive():
    original = model("""(float[N,3,H,W] x) => (float[N,4,H,W] y) <float[4,3,3,3] w>
        { a = Conv<pads=[1,1,1,1]>(x, w)  y = Relu(a) }""")
    result = quantized(original, effort="best").model
    assert result.graph.input == original.graph.input
    x = np.random.default_rng(0).normal(0, 0.5, (2, 3, 5, 7)).astype(np.float32)
    assert sqnr(original, result, [{"x": x}]) > 25


def test_the_argument_is_untouched_and_the_bytes_repeat():
    original = network()
    results = [quantized(original, effort="best", max_16bit=0.3).model for _ in range(2)]
    assert original == network()
    assert len({onnx.ModelProto.SerializeToString(result) for result in results}) == 1


def test_weights_that_are_also_inputs_are_quantized_as_weights():
    original = network()
    feeds = data(original)
    original.graph.input.append(onnx.helper.make_tensor_value_info("w1", 1, [16, 3, 3, 3]))
    result = quantized(original, feeds=feeds).model
    assert [info.name for info in result.graph.input] == ["x"]
    assert operand(result, "Conv", 1).dtype == "uint8"


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_a_range_never_reaches_past_its_clip(precision):
    original = model("""(float[1,3,3,3] x) => (float[1,4,1,1] y)
        <float[64,3,3,3] u, float[64] b, float[4,64,1,1] v, float zero={0}, float six={6}> {
        a = Conv(x, u, b)  r = Clip(a, zero, six)  y = Conv(r, v) }""")
    graph = quantized(original, "rvc4", data(original, 8), precision=precision).model.graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    ((scale, zero),) = (
        [stored[name] for name in node.input[1:]] for node in graph.node if node.input[0] == "r"
    )
    assert 5 < (int(np.iinfo(zero.dtype).max) - int(zero)) * scale <= 6.00001


@pytest.mark.parametrize("target", ["rvc4", "hailo", "tidl"])
def test_a_layer_norm_in_parts_has_no_quantizer_inside(target):
    original = model(
        """(float[1,4,8] x) => (float[1,4,8] y) <float two={2}, float e={0.001}> {
        m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)
        a = Add(v, e)  s = Sqrt(a)  y = Div(d, s) }""",
        opset=13,
    )
    assert set(activations(quantized(original, target).model)) == {"x", "y"}


@pytest.mark.parametrize("target", ["rvc4", "tidl"])
def test_a_gemm_that_adds_a_variable_stays_on_the_chip(target):
    original = model("""(float[3,4] x, float[3,5] c) => (float[3,5] y) <float[4,5] w>
        { y = Gemm(x, w, c) }""")
    result = quantized(original, target).model
    assert qopt.check(result).ok
    assert sqnr(original, result, data(original, 4)) > 30

"""Each kind of finding is planted, and is absent from a healthy model of the same build."""

import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnxruntime.quantization import QuantType
from planted import (
    CNN,
    built,
    changed,
    constant,
    feeds_for,
    first,
    healthy,
    kinds,
    quantized,
    row,
    sqnr,
    tensors_of,
)

import qopt
from qopt.cli import main


@pytest.mark.parametrize("target", [None, "tidl", "hailo", "rvc4"])
def test_a_healthy_model_has_no_finding(target):
    report = healthy().analyze(target=target)
    assert report.findings == []
    assert report.ok


@pytest.mark.parametrize("tensor", ["stem", "branch", "joined", "deep", "mean", "y"])
@pytest.mark.parametrize(("factor", "kind"), [(40, "range_too_wide"), (1 / 50, "range_too_narrow")])
def test_a_wrong_scale_is_the_first_finding_and_no_later_layer_is_blamed(tensor, factor, kind):
    report = healthy().scaled(tensor, factor).analyze()
    assert first(report) == (kind, tensor)
    assert set(kinds(report)[1:]) <= {"constant_output"}
    assert report.findings[0].gain_db > 10
    assert not report.ok


@pytest.mark.parametrize(
    "options", [{"target": "tidl"}, {"arithmetic": "tflite"}, {"sensitivity": 0}]
)
def test_a_wrong_scale_is_found_in_every_arithmetic_and_without_sensitivities(options):
    assert first(healthy().scaled("branch", 40).analyze(**options)) == ("range_too_wide", "branch")


def test_two_faults_do_not_mask_each_other():
    report = healthy().scaled("stem", 1 / 50).scaled("mean", 40).analyze()
    found = {(finding.kind, finding.tensor) for finding in report.findings}
    assert {("range_too_narrow", "stem"), ("range_too_wide", "mean")} <= found


DETECTOR = """(float[1,3,8,8] x) => (float[1,9,64] y)
<float[8,3,3,3] w0, float[4,8,1,1] w1, float[5,8,1,1] w2, float[1] pixels = {150},
 int64[3] s = {0, 0, 64}>
{
  c = Conv<pads = [1, 1, 1, 1]>(x, w0)
  offsets = Conv(c, w1)
  boxes = Mul(offsets, pixels)
  logits = Conv(c, w2)
  scores = Sigmoid(logits)
  head = Concat<axis = 1>(boxes, scores)
  y = Reshape(head, s)
}"""


def test_scores_beside_boxes_are_lost_and_the_printed_cut_brings_them_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = quantized(built(DETECTOR))
    onnx.save(case.model, "my model.onnx")
    report = qopt.analyze("my model.onnx", case.qdq, data=case.feeds, target="rvc4")
    assert first(report) == ("mixed_ranges", "head")
    parts = {output.part: output.sqnr_db for output in report.outputs}
    assert parts["boxes"] > 25 > 3 > parts["scores"]
    assert report.findings[0].options == ["--end", "boxes", "--end", "scores"]

    assert CliRunner().invoke(main, shlex.split(report.findings[0].command)[1:]).exit_code == 0
    cured = qopt.analyze("OUT", data=case.feeds)
    assert cured.findings == []
    assert {output.output: output.sqnr_db > 25 for output in cured.outputs} == dict.fromkeys(
        parts, True
    )


@pytest.mark.parametrize("target", ["tidl", "hailo", "rvc4"])
def test_the_concat_is_named_also_where_its_inputs_are_given_its_scale(target):
    model = built(DETECTOR)
    feeds, plainly = feeds_for(model), {"effort": "plain", "precision": "int8"}
    qdq = qopt.quantize(model, feeds, target, decode_on_npu=True, **plainly).model
    assert first(qopt.analyze(model, qdq, data=feeds)) == ("mixed_ranges", "head")


def test_a_concat_of_like_ranges_is_no_finding():
    assert kinds(quantized(built(DETECTOR, pixels=lambda _: [1])).analyze()) == []


MASKED = """(float[1,8,8] x) => (float[1,8,8] y)
<float[8,8] w, float[8] mask = {0, 0, 0, 0, 0, 0, -1, -1}>
{ scores = MatMul(x, w)  masked = Add(scores, mask)  y = Softmax(masked) }"""


def test_an_add_of_a_huge_mask_is_cured_by_softening_it():
    report = quantized(built(MASKED, mask=lambda mask: 1e4 * mask)).analyze()
    assert first(report) == ("mixed_ranges", "masked")
    assert report.findings[0].options == ["--enable", "soften_mask"]
    assert kinds(quantized(built(MASKED)).analyze()) == []


TWO_LAYERS = """(float[1,8,8,8] x) => (float[1,8,8,8] y) <float[16,8,1,1] w1, float[8,16,1,1] w2>
{ c = Conv(x, w1)  hidden = Relu(c)  y = Conv(hidden, w2) }"""


def uneven(factor):
    """The same function, with one channel larger on the way."""
    factors = np.ones((16, 1, 1), np.float32)
    factors[5] = factor
    return built(TWO_LAYERS, w1=lambda w: w * factors[..., None], w2=lambda w: w / factors)


def test_an_outlier_channel_is_named_and_equalizing_cures_it():
    case = quantized(uneven(60))
    report = case.analyze()
    (found,) = [f for f in report.findings if f.kind == "outlier_channels"]
    assert found.tensor == "hidden"
    assert found.evidence[0].endswith("1 of 16 channels reach over half of its range: 5")
    assert found.options == ["--effort", "fast"]
    cured = qopt.quantize(case.model, case.feeds, "rvc4", effort="fast").model
    assert kinds(replace(case, qdq=cured).analyze()) == []
    assert kinds(quantized(uneven(1)).analyze()) == []


def test_filters_of_very_different_sizes_on_one_scale():
    report = quantized(uneven(60), per_channel=False).analyze()
    assert any(f.kind == "outlier_channels" and "weights" in f.message for f in report.findings)


def test_one_weight_that_drowns_its_filter():
    def spiked(w):
        w = w.copy()
        w[:, 0] = 40
        return w

    model = built(TWO_LAYERS, w1=lambda w: w * (np.arange(16) > 0).reshape(-1, 1, 1, 1), w2=spiked)
    report = quantized(model).analyze()
    assert first(report) == ("coarse_weights", "y")
    assert report.findings[0].gain_db > 10


GATE = """(float[1,4,16,16] x) => (float[1,4,16,16] y) <float[4,4,1,1] w>
{ logits = Conv(x, w)  y = Sigmoid(logits) }"""


@pytest.mark.parametrize("options", [{}, {"target": "tidl", "soc": "AM62A", "sdk": "10.1"}])
def test_a_sigmoid_with_a_wide_input_is_starved_and_the_clamp_cures_it(options):
    case = quantized(built(GATE, w=lambda w: 900 * w))
    report = case.analyze(**options)
    assert first(report) == ("starved_sigmoid", "y")
    assert report.findings[0].options == ["--enable", "clamp_before_sigmoid"]
    clamped = qopt.rewrite(case.model, "tidl", enable="clamp_before_sigmoid").model
    cured = quantized(clamped, case.feeds).analyze(**options)
    assert "starved_sigmoid" not in kinds(cured)
    assert kinds(quantized(built(GATE)).analyze(**options)) == []


STEEP = """(float[1,512] x, float[1,512] z) => (float[1,512] y) <float[1] e = {0.001}, float p = {-0.5}>
{ square = Mul(z, z)  d = Add(square, e)  %s }"""


@pytest.mark.parametrize("last", ["y = Div(x, d)", "y = Pow(d, p)"])
def test_a_divisor_near_zero(last):
    options = {"op_types_to_quantize": ["Mul", "Add"]}
    assert ("near_zero", "y") in {
        (f.kind, f.tensor) for f in quantized(built(STEEP % last), **options).analyze().findings
    }
    assert kinds(quantized(built(STEEP % last, e=lambda _: [3]), **options).analyze()) == []


def test_nan_in_an_output_is_traced_to_where_it_begins():
    case = quantized(
        built(STEEP % "q = Div(x, d)  y = Sin(q)"), op_types_to_quantize=["Mul", "Add"]
    )
    (found,) = [f for f in case.analyze().findings if f.kind == "nan_output"]
    assert (found.tensor, found.evidence[-1]) == ("y", "it begins at 'q'")


def test_nan_in_the_float_model_comes_first():
    case = quantized(
        built(
            "(float[1,64] x) => (float[1,64] y) <float[64,64] w> { m = MatMul(x, w)  y = Sqrt(m) }"
        )
    )
    found = case.analyze().findings[0]
    assert (found.kind, found.tensor) == ("nan_output", "y")
    assert "float model itself" in found.message


def test_a_constant_output_follows_its_cause():
    assert kinds(healthy().scaled("y", 1e4).analyze()) == ["range_too_wide", "constant_output"]


DENSE = "(float[1,%d] x) => (float[1,8] y) <float[8,%d] w, float[8] b> { y = Gemm<transB = 1>(x, w, b) }"


def test_a_bias_that_the_quantizer_cut_to_int32():
    model = built(DENSE % (16, 16), w=lambda w: 1e-8 * w)
    case = quantized(model, extra_options={"QDQDisableWeightAdjustForInt32Bias": True})
    assert first(case.analyze()) == ("bias_overflow", "y")


def test_a_float_bias_that_does_not_fit_the_accumulator():
    model = built(DENSE % (16, 16), w=lambda w: 1e-8 * w)
    options = {"QuantizeBias": False, "QDQDisableWeightAdjustForInt32Bias": True}
    report = quantized(model, extra_options=options).analyze()
    assert first(report) == ("bias_overflow", "y")
    assert "does not fit 32 bits" in report.findings[0].evidence[0]


@pytest.mark.parametrize(("terms", "expected"), [(80_000, ["accumulator_overflow"]), (40_000, [])])
def test_sums_beyond_32_bits(terms, expected):
    # Each term is about 240 x 127, and 2^31 holds 70,000 of them.
    model = built(DENSE % (terms, terms), w=np.ones_like)
    feeds = [
        {"x": np.random.default_rng(i).uniform(0.9, 1, (1, terms)).astype("f")} for i in range(2)
    ]
    report = quantized(model, feeds).analyze()
    assert [kind for kind in kinds(report) if "overflow" in kind] == expected


@pytest.mark.parametrize(
    ("multiplier", "target", "told"),
    [(256, "rvc4", True), (254, "rvc4", False), (256, "hailo", False)],
)
def test_a_multiplier_that_the_rvc4_cannot_take(multiplier, target, told):
    case = healthy()
    product = constant(case.qdq, "stem_scale") * constant(case.qdq, "w2_scale").max()
    report = case.changed("branch_scale", lambda _: product / multiplier).analyze(target=target)
    assert (first(report) == ("multiplier_too_large", "branch")) == told
    assert ("multiplier_too_large" in kinds(report)) == told


@pytest.mark.parametrize(
    "prepare", [lambda x: 58 * x + 120, lambda x: (x - 120) / 58, lambda x: x / 58]
)
def test_data_prepared_twice_or_not_at_all_is_blamed_and_not_the_ranges(prepare):
    report = healthy().analyze(data=[{"x": prepare(feed["x"])} for feed in healthy().feeds])
    assert first(report) == ("data_range", "x")
    assert not [kind for kind in kinds(report) if kind.startswith("range")]


def test_other_data_of_the_same_kind_is_no_finding():
    feeds = feeds_for(healthy().model, 72)
    assert kinds(quantized(healthy().model, feeds[:8], feeds[8:]).analyze()) == []


def chain(layers):
    weights = ", ".join(f"float[24,24] w{i}" for i in range(layers))
    nodes = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(layers))
    random = np.random.default_rng(0)
    turns = {
        f"w{i}": lambda _: np.linalg.qr(random.normal(size=(24, 24)))[0] for i in range(layers)
    }
    return built(
        f"(float[16,24] t0) => (float[16,24] t{layers}) <{weights}> {{ {nodes} }}", **turns
    )


def test_error_spread_over_many_layers_has_no_scapegoat():
    case = quantized(chain(30))
    assert kinds(case.analyze(sensitivity=1)) == []
    coarser = {f"t{i}_scale": lambda scale: 3 * scale for i in range(1, 31)}
    report = replace(case, qdq=changed(case.qdq, **coarser)).analyze(sensitivity=1)
    assert [(finding.kind, finding.tensor) for finding in report.findings] == [("spread", None)]


def test_a_wrong_scale_comes_before_a_larger_error_that_is_spread():
    case = quantized(chain(30))
    coarser = {f"t{i}_scale": lambda scale: 4 * scale for i in range(1, 31)}
    case = replace(case, qdq=changed(case.qdq, **coarser)).scaled("t15", 2.25)
    wrong, rest = case.analyze(sensitivity=1).findings
    assert (wrong.kind, wrong.tensor, rest.kind) == ("range_too_wide", "t15", "spread")
    assert wrong.share < 0.2 < rest.share


CANCELLING = """(float[1,256] x) => (float[1,256] y) <float[1] offset = {1}>
{ lifted = Add(x, offset)  s = Sin(lifted)  t = Softplus(s)  y = Mul(t, s) }"""


def test_a_model_that_16_bits_do_not_save():
    model = built(CANCELLING, offset=lambda _: [2e5])
    report = qopt.analyze(model, data=feeds_for(model), target="rvc4")
    assert "wrong_at_16_bits" in kinds(report)
    assert report.outputs[0].wide_sqnr_db < 20
    model = built(CANCELLING, offset=lambda _: [300])
    report = qopt.analyze(model, data=feeds_for(model), target="rvc4")
    assert "wrong_at_16_bits" not in kinds(report)
    assert report.outputs[0].sqnr_db < 20 < report.outputs[0].wide_sqnr_db


def test_a_16_bit_file_that_is_wrong():
    case = quantized(built(CNN), activation_type=QuantType.QUInt16)
    assert kinds(case.analyze()) == []
    assert kinds(case.scaled("deep", 1 / 50).analyze())[:2] == [
        "range_too_narrow",
        "wrong_at_16_bits",
    ]


def test_a_file_made_from_other_weights():
    other = built(CNN, w3=lambda w: w[::-1])
    report = replace(healthy(), model=other).analyze()
    assert first(report) == ("models_differ", "deep")
    assert row(report, "joined").sqnr_db > 25


def test_a_tensor_whose_small_changes_matter():
    text = """(float[1,256] x) => (float[1,256] y) <float[1] gain = {12}>
    { phase = Mul(x, gain)  y = Sin(phase) }"""
    x = np.random.default_rng(0).integers(-127, 128, (4, 1, 256)).astype("f") / 16
    case = quantized(built(text, gain=lambda _: [12]), [{"x": array} for array in x])
    assert kinds(case.analyze())[0] == "sensitive"


def test_a_chips_own_arithmetic_is_blamed_where_it_is_coarse():
    # TIDL averages with a 12-bit reciprocal, and 4096 / 2,916 rounds to 1.
    text = """(float[1,2,54,54] x) => (float[1,4,1,1] y) <float[4,2,1,1] w>
    { c = Conv(x, w)  r = Relu(c)  y = GlobalAveragePool(r) }"""
    case = quantized(built(text))
    assert first(case.analyze(target="tidl")) == ("arithmetic", "y")
    assert kinds(case.analyze()) == []


@pytest.mark.parametrize("sensitivity", [0, 4])
@pytest.mark.parametrize("size", [1e9, 3e38, np.inf])
def test_a_mask_that_saturates_its_range_does_its_work_and_is_no_finding(size, sensitivity):
    case = quantized(
        built(MASKED, mask=lambda mask: 12 * mask), op_types_to_quantize=["MatMul", "Softmax"]
    )
    huge = {"mask": lambda mask: np.where(mask < 0, -size, 0)}
    case = replace(case, model=changed(case.model, **huge), qdq=changed(case.qdq, **huge))
    report = case.analyze(sensitivity=sensitivity)
    assert report.findings == []
    assert row(report, "masked").sqnr_db > 30


def test_a_tensor_that_a_rewrite_made_is_told_by_the_next_name_in_the_float_model():
    text = """(float[1,3,8,8] x) => (float[1,3,8,8] y) <float[3,3,1,1] w>
    { c = Conv(x, w)  y = Sub(x, c) }"""
    rewritten = qopt.rewrite(built(text), "tidl", enable="sub_as_add").model
    (made,) = [n.output[0] for n in rewritten.graph.node if n.output[0] not in ("c", "y")]
    case = replace(quantized(rewritten), model=built(text)).scaled(made, 40)
    found = case.analyze().findings[0]
    assert (found.kind, found.layer, found.tensor) == ("range_too_wide", made, "y")


def test_weights_whose_change_the_next_layer_undoes_are_not_blamed():
    text = """(float[1,16] x) => (float[1,16] y) <float[16,16] w1, float[16,16] w2>
    { hidden = MatMul(x, w1)  y = MatMul(hidden, w2) }"""
    factors = np.linspace(0.5, 2, 16)
    equalized = built(text, w1=lambda w: w * factors, w2=lambda w: w / factors[:, None])
    assert kinds(replace(quantized(equalized), model=built(text)).analyze()) == []


def test_a_confident_classifier_is_not_called_constant():
    text = """(float[1,16] x) => (float[1,2] y) <float[2,16] w, float[2] c = {15, 0}>
    { logits = Gemm<transB = 1>(x, w, c)  y = Softmax(logits) }"""
    case = quantized(built(text))
    assert len({qopt.Simulator(case.qdq).run(feed)["y"].tobytes() for feed in case.feeds}) == 1
    assert kinds(case.analyze()) == []


def test_an_output_that_ignores_its_input():
    report = healthy().scaled("deep", 1e4).analyze()
    assert kinds(report) == ["range_too_wide", "constant_output"]
    assert "the same for every input" in report.findings[1].message


def test_a_file_with_float_activations_is_not_called_16_bit():
    head = "(float[4,8] x) => (float[4,2] y)"
    model = built(f"{head} <float[8,2] w> {{ y = MatMul(x, w) }}")
    codes = np.rint(constant(model, "w") / 0.5).astype(int).ravel().tolist()
    qdq = built(
        f"{head} <int8[8,2] q = {{{str(codes)[1:-1]}}}, float s = {{0.5}}>"
        "{ w = DequantizeLinear(q, s)  y = MatMul(x, w) }"
    )
    report = qopt.analyze(model, qdq, data=feeds_for(model))
    assert first(report) == ("coarse_weights", "y")
    assert "wrong_at_16_bits" not in kinds(report)


@pytest.mark.parametrize(("op", "flat"), [("HardSigmoid", 2.5), ("Sigmoid", 8), ("Tanh", 4)])
@pytest.mark.parametrize("sensitivity", [0, 4])
def test_clipping_where_the_only_reader_is_flat_is_no_fault(op, flat, sensitivity):
    text = f"(float[16,8] x) => (float[16,8] y) <float[8,8] w> {{ m = MatMul(x, w)  y = {op}(m) }}"
    case = quantized(built(text, w=lambda w: 3 * flat * w))

    def within(end):
        qdq = changed(case.qdq, m_scale=lambda _: end / 127, m_zero_point=lambda _: 0)
        return replace(case, qdq=qdq).analyze(sensitivity=sensitivity)

    assert kinds(report := within(flat)) == []
    assert row(report, "m").clipped == 0
    assert row(report, "m").sqnr_db > 25
    assert first(within(flat / 8)) == ("range_too_narrow", "m")


def coarse_before_a_clip(steps):
    text = """(float[64,8] x) => (float[64,8] y) <float[8,8] w, float low = {0}, float high = {6}>
    { m = MatMul(x, w)  y = Clip(m, low, high) }"""
    model = built(text, w=lambda w: 100 * w)
    case = quantized(model, extra_options={"QDQKeepRemovableActivations": True})
    return replace(
        case, qdq=changed(case.qdq, m_scale=lambda _: 6 / steps, m_zero_point=lambda _: 0)
    )


def test_a_range_spent_on_what_a_clip_cuts_off_is_not_cured_by_calibrating():
    found = coarse_before_a_clip(0.7).analyze().findings[0]
    assert (found.kind, found.options) == ("range_too_wide", ["--precision", "m=int16"])
    assert "only 0 to 6 is kept" in found.evidence[0]


def test_a_measured_gain_rounds_before_a_later_clip():
    case = coarse_before_a_clip(2.4)
    exact = [tensors_of(case.model, feed, ["y"])["y"] for feed in case.feeds]
    given = [tensors_of(case.qdq, feed, ["y"])["y"] for feed in case.feeds]
    reading = next(node for node in case.qdq.graph.node if node.op_type == "MatMul")
    effect = row(case.analyze(sensitivity=8), "x").sensitivity
    reading.input[0] = "x"
    without = [tensors_of(case.qdq, feed, ["y"])["y"] for feed in case.feeds]
    assert effect.measured
    assert effect.gain_db == pytest.approx(sqnr(exact, without) - sqnr(exact, given), abs=0.2)


def test_a_lost_score_is_explained_even_if_the_outputs_have_a_high_sqnr():
    # What varies in y is about as large as one of its steps.
    text = "(float[8,64] x) => (float[8,64] y) <float gain = {0.003}, float lift = {1}> "
    case = quantized(built(text + "{ small = Mul(x, gain)  y = Add(small, lift) }"))
    report = case.analyze()
    assert report.sqnr_db > 45
    assert report.verdict.kept < 95
    assert (report.findings[0].tensor, report.findings[0].severity) == ("y", "error")
    assert case.analyze(keep=0.1).findings == []


def test_an_error_of_which_a_few_tensors_make_half_is_not_called_spread():
    # Rounding to 7 times the usual step leaves about 25 dB, and six such tensors about 17.
    case = quantized(chain(12))
    for odd in range(1, 12, 2):
        case = case.scaled(f"t{odd}", 7)
    (found,) = case.analyze().findings
    assert found.message.startswith("Small errors add up")
    assert not any(f"'t{even}'" in found.message for even in range(0, 13, 2))

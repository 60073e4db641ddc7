"""Verification must catch wrong rules, name them, and not cry wolf."""

import numpy as np
import onnx
import pytest
from oracle import assert_equal, fired, model, ops

import qopt

# Boxes in the hundreds and scores near 1e-4 in one output, as an untrained detector has them.
DETECTOR = """(float[1,8,50] x) => (y) <int64[2] parts={4,4}, float wide={600}, float low={-9}> {
    a, b = Split<axis=1>(x, parts) boxes = Mul(a, wide) logits = Add(b, low)
    scores = Sigmoid(logits) y = Concat<axis=1>(boxes, scores) }"""


def rule_file(folder, pattern, result, kind="prefer", name="wrong"):
    path = folder / f"{name}.rules"
    path.write_text(f"@{kind}\ndef {name}({pattern}):\n    return {result}\n")
    return path


@pytest.mark.parametrize(
    ("pattern", "result"),
    [
        ("y=Sigmoid(x)", "Mul(Sigmoid(x), 0.5)"),
        ("y=Concat(a, b, axis=1)", "Concat(a, Mul(b, 0.5), axis=1)"),  # no inner tensor shows this
        ("y=Concat(a, b, axis=1)", "Concat(a, Mul(b, 1.02), axis=1)"),
        ("y=Mul(a, b)", "Mul(Mul(a, b), 1.001)"),
        ("y=Sigmoid(x)", "Sqrt(Mul(Sigmoid(x), -1))"),
    ],
)
def test_wrong_rule_is_named_and_the_run_redone_without_it(tmp_path, pattern, result):
    original = model(DETECTOR)
    done = qopt.rewrite(original, "tidl", rules=rule_file(tmp_path, pattern, result))
    assert [entry.rule for entry in done.report.dropped] == ["wrong"]
    assert done.report.verification.status == "equal"
    assert "split_to_slices" in fired(done)
    assert_equal(original, done.model)


def test_wrong_rule_is_found_inside_a_chain_of_right_ones(tmp_path):
    original = model("(float[1,2,8,8] a, float[1,2,8,8] b) => (y) { y = Mean(a, b, b) }")
    rules = rule_file(tmp_path, "y=Sum(a, b, c)", "Add(a, b)", kind="legalize")
    done = qopt.rewrite(original, "tidl", rules=rules)
    assert [entry.rule for entry in done.report.dropped] == ["wrong"]
    assert done.report.ok


def test_two_wrong_rules_are_both_dropped(tmp_path):
    rules = [
        rule_file(tmp_path, "y=Sigmoid(x)", "Tanh(x)", name="first"),
        rule_file(tmp_path, "y=Mul(a, b)", "Add(a, b)", name="second"),
    ]
    done = qopt.rewrite(model(DETECTOR), "tidl", rules=rules)
    assert {entry.rule for entry in done.report.dropped} == {"first", "second"}


def test_fault_hidden_by_a_saturated_output_is_seen_inside(tmp_path):
    original = model(
        "(float[64] x) => (y) <float far={-500}> { t = Tanh(x) a = Add(t, far) y = Relu(a) }"
    )
    done = qopt.rewrite(original, "tidl", rules=rule_file(tmp_path, "y=Tanh(x)", "Sigmoid(x)"))
    assert [entry.rule for entry in done.report.dropped] == ["wrong"]


def test_rule_that_is_only_wrong_far_from_zero_is_caught(tmp_path):
    original = model("(float[64] x) => (y) <float o={0}, float s={6}> { y = Clip(x, o, s) }")
    rules = rule_file(tmp_path, "y=Clip(x, min=0, max=6)", "Relu(x)")
    assert qopt.rewrite(original, "tidl", rules=rules).report.dropped


def test_rule_that_is_only_right_for_one_batch_is_caught(tmp_path):
    original = model("(float[N,8] x) => (y) { y = Relu(x) }")
    rules = rule_file(tmp_path, "y=Relu(x)", "Max(Relu(x), ReduceMax(Relu(x), axes=[0]))")
    assert qopt.rewrite(original, "tidl", rules=rules).report.dropped


@pytest.mark.parametrize("jump", ["Floor(m)", "ArgMax<axis=1>(m)", "QuantizeLinear(m, step)"])
def test_rounding_that_a_later_step_magnifies_is_no_fault(tmp_path, jump):
    # Many of these products lie on a step, so the folded factor moves some across it.
    original = model(
        "(float[64,64] x) => (y) <float step={2}, float a={0.1}, float b={10}, float c={1.5}> {"
        f" r = Round(x) p = Mul(r, a) q = Mul(p, c) m = Mul(q, b) y = {jump} }}"
    )
    rules = rule_file(tmp_path, "y=Mul(Mul(x, a), b)", "Mul(x, a * b)", "simplify", "merged")
    done = qopt.rewrite(original, "tidl", rules=rules)
    assert "merged" in fired(done)
    assert (done.report.verification.status, done.report.dropped) == ("equal", [])


def test_near_ties_are_allowed_but_other_indices_are_not():
    def ranking(gain):
        return model(
            f"(float[32,1] x) => (y) <float[1,4] g={{{gain}}}> {{ m = Mul(x, g) y = ArgMax<axis=1>(m) }}"
        )

    tie, other = ranking("1,1.0000001,1,1"), ranking("1,1,1.0000001,1")
    assert qopt.verify(tie, other).ok
    other.graph.node[0].output[0] = other.graph.node[1].input[0] = "renamed"
    assert qopt.verify(tie, other).ok
    assert not qopt.verify(ranking("1,2,1,1"), other).ok


def test_model_that_cannot_run_is_said_to_be_unverified():
    original = model("(float[4] x) => (float[4] y) { i = Identity(x) y = acme.Magic(i) }")
    original.opset_import.add(domain="acme", version=1)
    done = qopt.rewrite(original, "tidl")
    assert ops(done.model) == ["Magic"]
    assert (done.report.verification.status, done.report.verification.ok) == ("unverified", False)


def test_outputs_that_are_never_finite_verify_nothing():
    original = model("(float[4] x) => (y) <float o={0}> { z = Mul(x, o) y = Div(z, z) }")
    assert qopt.verify(original, original).status == "unverified"


def test_approximation_runs_only_when_named_and_reports_its_error():
    original = model("(float[16,256] x) => (y) { y = Sigmoid(x) }")
    assert ops(qopt.rewrite(original, "tidl").model) == ["Sigmoid"]
    report = qopt.rewrite(original, "tidl", enable="sigmoid_to_hard_sigmoid").report
    x = np.linspace(-10, 10, 20001)
    worst = np.abs(1 / (1 + np.exp(-x)) - np.clip(x / 6 + 0.5, 0, 1)).max()
    assert report.verification.status == "approximate"
    assert report.verification.outputs[0].max_abs == pytest.approx(worst, rel=0.01)


def test_approximation_does_not_hide_a_wrong_rule(tmp_path):
    rules = rule_file(tmp_path, "y=Mul(a, b)", "Add(a, b)")
    done = qopt.rewrite(model(DETECTOR), "tidl", rules=rules, enable="clamp_before_sigmoid")
    assert [entry.rule for entry in done.report.dropped] == ["wrong"]
    assert done.report.verification.status == "approximate"


def test_own_data_reaches_what_noise_does_not(tmp_path):
    original = model("(float[4] x) => (y) <float top={1000}> { y = Min(x, top) }")
    rules = rule_file(tmp_path, "y=Min(x, _)", "LeakyRelu(x, alpha=1.0)", "simplify")
    assert not qopt.rewrite(original, "tidl", rules=rules).report.dropped
    data = ({"x": np.full(4, 2000, np.float32)} for _ in range(2))
    report = qopt.rewrite(original, "tidl", rules=rules, data=data).report
    assert [entry.rule for entry in report.dropped] == ["wrong"]
    assert report.verification.samples == 2


def test_verify_tells_a_changed_weight_from_a_reused_name():
    text = "(float[2,4] x) => (y) <float[4,4] w, float c={2}> { m = MatMul(x, w) p = Mul(m, c) y = Relu(p) }"
    original, folded, changed = model(text), model(text), model(text, seed=1)
    # As other optimizers do it: the MatMul absorbs the factor and keeps its own name.
    weights = onnx.numpy_helper.to_array(original.graph.initializer[-1])
    folded.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(weights * 2, "w"))
    del folded.graph.node[1]
    folded.graph.node[1].input[0] = "m"
    assert qopt.verify(original, folded).ok
    assert qopt.verify(original, changed).first_difference.tensor == "m"


def test_verify_refuses_other_outputs_and_shapes():
    original = model("(float[4] x) => (y) { y = Relu(x) }")
    assert not qopt.verify(original, model("(float[4] x) => (z) { z = Relu(x) }")).ok
    assert not qopt.verify(original, model("(float[5] x) => (y) { y = Relu(x) }")).ok
    assert not qopt.verify(original, model("(float[4] x) => (y) { r = Relu(x) y = Flatten(r) }")).ok


def test_verify_says_when_types_differ():
    a, b = (model(f"(float[4] x) => (y) {{ y = Cast<to={to}>(x) }}") for to in (1, 11))
    assert "'y' is float32 in the first model and float64" in qopt.verify(a, b).notes[0]


def test_mask_does_not_hide_wrong_scores(tmp_path):
    original = model(
        "(float[4,4] x) => (y) <float[4,4] m={0,0,0,-1e9,0,0,-1e9,0,0,-1e9,0,0,-1e9,0,0,0}> { y = Add(x, m) }"
    )
    rules = rule_file(tmp_path, "y=Add(x, m)", "Add(Mul(x, 0.5), m)")
    assert qopt.rewrite(original, "tidl", rules=rules).report.dropped


def test_halved_scores_are_caught_in_a_single_row(tmp_path):
    original = model(DETECTOR.replace("1,8,50", "1,8,1").replace("-9", "-3"))
    rules = rule_file(tmp_path, "y=Concat(a, b, axis=1)", "Concat(a, Mul(b, 0.5), axis=1)")
    assert qopt.rewrite(original, "tidl", rules=rules).report.dropped


def test_rule_that_confuses_two_free_axes_is_caught(tmp_path):
    original = model("(float[1,H,W] x) => (y) { y = ReduceMean<keepdims=0>(x) }")
    side = "Cast(Gather(Shape(x), 1), to='float32')"
    wrong = f"Div(ReduceSum(x, keepdims=0), Mul({side}, {side}))"
    rules = rule_file(tmp_path, "y=ReduceMean(x, **rest)", wrong)
    assert qopt.rewrite(original, "tidl", rules=rules, enable="wrong").report.dropped


@pytest.mark.parametrize(
    "text",
    [
        "(float[1,4,48,48] x) => (y) <float[4] s, float[4] o={0,0,0,0}> { n = InstanceNormalization(x, s, o) y = GlobalAveragePool(n) }",
        "(float[1,1,1080,1920] x) => (y) { r = Abs(x) y = GlobalAveragePool(r) }",
    ],
)
def test_long_and_cancelling_sums_are_no_fault(tmp_path, text):
    report = qopt.rewrite(model(text), "tidl").report
    assert (report.ok, report.verification.status, report.dropped) == (True, "equal", [])
    rules = rule_file(tmp_path, "y=GlobalAveragePool(x)", "Add(ReduceMean(x, axes=[2, 3]), 0.02)")
    assert qopt.rewrite(model(text), "tidl", rules=rules, enable="wrong").report.dropped


def test_an_output_that_is_only_nan_is_not_called_verified_beside_a_good_one():
    original = model(
        "(float[4] x) => (y, r) <float o={0}> { z = Mul(x, o) y = Div(z, z) r = Relu(x) }"
    )
    assert qopt.verify(original, original).status == "unverified"


def in_float16(body, constants):
    return model(f"(float16[1,4,8,8] x) => (y) <{constants}> {{ {body} }}")


def float16_cases():
    """The constants are float32 and are cast, since ONNX's text has no float16 numbers."""
    cast = "k = Cast<to=10>(a) m = Cast<to=10>(b)"
    bodies = {
        "subnormal": ("t = Tanh(x) s = Add(t, k) y = Sigmoid(s)", -16, 1),
        "magnified subnormal": ("s = Mul(x, k) t = Abs(s) y = Mul(t, m)", 1e-7, 3e4),
        "overflow": ("t = Abs(x) s = Mul(t, k) y = Div(s, m)", 5e4, 1e3),
    }
    return [
        pytest.param(
            in_float16(f"{cast} {body}", f"float a={{{a:.9f}}}, float b={{{b:.9f}}}"), id=name
        )
        for name, (body, a, b) in bodies.items()
    ]


@pytest.mark.parametrize("original", float16_cases())
def test_the_limits_of_float16_are_no_mismatch(original):
    result = qopt.rewrite(original, "tidl", float32=True)
    assert (result.report.verification.status, result.report.dropped) == ("equal", [])
    assert qopt.verify(original, result.model).ok
    assert qopt.verify(result.model, original).ok


@pytest.mark.parametrize("shift", [0, -8, -11])
def test_a_fault_in_small_float16_numbers_is_still_found(shift):
    def scores(shift):
        body = "k = Cast<to=10>(a) t = Tanh(x) s = Add(t, k) p = Sigmoid(s) y = Cast<to=1>(p)"
        return in_float16(body, f"float a={{{shift:.2f}}}")

    wrong = qopt.rewrite(scores(shift + 0.1), "tidl", float32=True).model
    for node in wrong.graph.node:  # leaves only the output to compare
        node.input[:] = [name + "'" * (name in "tsp") for name in node.input]
        node.output[:] = [name + "'" * (name in "tsp") for name in node.output]
    assert qopt.verify(scores(shift), wrong).status == "different"

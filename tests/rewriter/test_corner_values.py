"""Inputs that noise never draws, on which a rewrite that is right in real numbers goes wrong."""

import numpy as np
import pytest
from oracle import model, ops, rewritten, run

import qopt

WHOLE = np.arange(1, 4097, dtype=np.float32)
LOWEST = "float low={-3.4e38}, float o={0}"


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (
            "(float[2] x) => (y) <float a={1}, float e={1e-8}> { p = Add(x, a) q = Add(p, e) y = Log(q) }",
            {"x": [-1, 0]},
        ),
        (
            "(float[4096] x) => (y) <float a={41}> { p = Mul(x, a) q = Div(p, a) r = Div(q, a) y = Floor(r) }",
            {"x": WHOLE * 41},
        ),
        (
            "(float[4096] x, float[4096] d) => (y) { q = Div(x, d) y = Cast<to=6>(q) }",
            {"x": WHOLE * 3, "d": WHOLE},
        ),
        ("(float[2] x) => (y) { s = Softplus(x) y = Log(s) }", {"x": [-30, 1]}),
        (
            "(float[2] x, bool[2] m) => (y) <float o={0}> { y = Where(m, x, o) }",
            {"x": [np.nan, 1], "m": np.array([False, True])},
        ),
        (
            "(float[2] x) => (y) <bool[2] m={0,1}, float e={1e-6}, float o={0}> { a = Add(x, e) r = Sqrt(a) y = Where(m, r, o) }",
            {"x": [-1, 1]},
        ),
        (
            "(float[2,2] x) => (y) <bool[2,1] m={0,1}, float[2,2] w, float o={0}> { l = Log(x) g = Gemm(l, w) y = Where(m, g, o) }",
            {"x": [[0, 0], [1, 2]]},
        ),
        (
            f"""(float[2,2] x, bool[2,2] m) => (y) <float[2,2] w, {LOWEST}> {{ p = MatMul(x, w)
            a = Where(m, p, low) k = Where(m, o, low) b = Add(a, k) s = Softmax(b) n = IsNaN(s) y = Where(n, o, s) }}""",
            {"x": [[1, 2], [3, 4]], "m": np.array([[False, False], [True, True]])},
        ),
        (
            "(float[N,4] a, float[M,4] b) => (y) { y = Sub(a, b) }",
            {"a": np.ones((3, 4), np.float32), "b": [[1, 2, 3, 4]]},
        ),
        (
            "(float[n,n] x) => (y) <int64[2] order={1,0}> { s = Shape(x) t = Gather(s, order) r = Reshape(x, t) y = Relu(r) }",
            {"x": np.ones((2, 3), np.float32)},
        ),
    ],
)
@pytest.mark.parametrize(("sdk", "soc"), [("10.1", "AM62A"), ("11.0", "AM68A")])
def test_result_survives(text, feeds, sdk, soc):
    feeds = {k: v if isinstance(v, np.ndarray) else np.float32(v) for k, v in feeds.items()}
    original = model(text)
    assert np.isfinite(run(original, feeds)[0]).all()
    rewritten(original, feeds=feeds, sdk=sdk, soc=soc)


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        (
            "(float[1,1,4,4] x) => (y) <float[1,1,3,3] w, float[3,1,1] c> { k = Conv(x, w) y = Mul(k, c) }",
            18,
        ),
        (
            "(float[1,4,3,3] x) => (y) <float[2] s, float[2] b> { y = GroupNormalization<num_groups=2>(x, s, b) }",
            18,
        ),
        (
            "(float[1,1,5,6] x) => (y) { p = MaxPool<kernel_shape=[2,3], strides=[2,2], pads=[1,0,1,0], ceil_mode=1>(x) y = Relu(p) }",
            22,
        ),
        (
            "(float[1,2,4,4] x) => (y) <float[2,3,5,5] w> { y = ConvTranspose<strides=[3,3], output_shape=[11,13]>(x, w) }",
            18,
        ),
        ("(float[1,2,4,4] x, float[3] b) => (y) <float[3,2,3,3] w> { y = Conv(x, w, b) }", 18),
    ],
)
def test_rare_spelling_comes_out_whole(text, opset):
    assert rewritten(model(text, opset)).report.ok


def test_opset_stays_where_a_body_needs_its_types():
    branch = "g () => (float[4] r) { q = QuantizeLinear(x, s, z) r = DequantizeLinear(q, s, z) }"
    text = f"(float[4] x, bool c) => (y) <float s={{0.1}}, int16 z={{0}}> {{ y = If<then_branch={branch}, else_branch={branch}>(c) }}"
    result = rewritten(model(text, 21))
    assert result.model.opset_import[0].version == 21
    assert "types in its body" in result.report.notes[0]


def test_random_node_is_not_copied():
    original = model(
        "(float[4] x) => (y) { [noise] n = RandomNormalLike(x) a = Add(x, n) y = Sub(a, n) }"
    )
    with pytest.raises(qopt.QoptError, match="is random"):
        qopt.rewrite(original, "tidl", unshare="noise")


def test_epsilon_that_float32_cannot_hold_is_refused():
    original = model("(double[4] x) => (y) <double e={1e-60}> { y = Add(x, e) }")
    with pytest.raises(qopt.QoptError, match="too small for float32"):
        qopt.rewrite(original, "tidl", float32=True)


def test_gemm_ignores_a_bias_times_zero():
    text = "(float[2,2] x) => (y) <float[2,2] w, float[2] b={inf,1}, float c={2}> { g = Gemm<beta=0.0>(x, w, b) y = Mul(g, c) }"
    assert ops(rewritten(model(text)).model) == ["Gemm"]


def test_split_of_a_free_size_keeps_the_opset_in_which_its_parts_may_differ():
    original = model("(float[N] x) => (a, b) { a, b = Split<num_outputs=2>(x) }")
    result = rewritten(original, "hailo", {"x": np.arange(3, dtype=np.float32)})
    assert any("the opset stays 18" in note for note in result.report.notes)


def test_scales_of_any_rank_are_read_as_onnxruntime_reads_them():
    text = "(float[1,2,3,4] x) => (y) <float[1,4,1] s={1,1,1,1}> { r = Resize(x, , s) y = Relu(r) }"
    result = qopt.rewrite(model(text), "tidl")
    assert (result.report.verification.status, result.report.notes) == ("equal", [])


def test_forced_removal_between_an_input_and_an_output_comes_to_rest():
    original = model("(float[2,4] x) => (y) { y = Flatten(x) }")
    assert ops(rewritten(original, sdk="11.2", enable="drop_same_shape").model) == ["Identity"]

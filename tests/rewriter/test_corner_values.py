"""Inputs that noise never draws, on which a rewrite that is right in real numbers goes wrong."""

from copy import deepcopy
from itertools import chain

import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from oracle import assert_close, feeds_for, model, ops, rewritten, run

import qopt
from qopt.graph.load import load
from qopt.graph.save import to_model
from qopt.graph.source import Source
from qopt.rewriter.sweep import Sweep
from qopt.rewriter.workspace import Workspace
from qopt.rulelang.examples import example_model, examples
from qopt.rulelang.library import shipped_rules
from qopt.targets.target import no_target

WHOLE = np.arange(1, 4097, dtype=np.float32)
HIDDEN_ROW = np.array([[False, False], [True, True]])
GUARD = "s = Softmax(a) n = IsNaN(s) y = Where(n, o, s)"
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
            {"x": [[1, 2], [3, 4]], "m": HIDDEN_ROW},
        ),
        (
            f"(float[2,2] a) => (y) <float o={{0}}> {{ {GUARD} }}",
            {"a": [[-np.inf, -np.inf], [0, 1]]},
        ),
        (
            f"""(float[2,2] x, float[2,2] b, bool[2,2] m) => (y) <float low={{-inf}}, float o={{0}}> {{
            p = MatMul(x, x) k = Where(m, b, low) a = Add(p, k) {GUARD} }}""",
            {"x": [[1, 2], [3, 4]], "b": [[0, 0], [-np.inf, -np.inf]], "m": HIDDEN_ROW},
        ),
        (
            f"""(float[2,2] x, bool[2,2] m) => (y) <float o={{0}}, float i={{1}}> {{
            p = MatMul(x, x) f = Cast<to=1>(m) k = Div(i, f) a = Sub(p, k) {GUARD} }}""",
            {"x": [[1, 2], [3, 4]], "m": HIDDEN_ROW},
        ),
        (
            f"""(float[2,2] x, bool[2,2] m) => (y) <float t={{0.5}}, {LOWEST}> {{
            p = MatMul(x, x) k = Where(m, p, low) a = Div(k, t) {GUARD} }}""",
            {"x": [[1, 2], [3, 4]], "m": HIDDEN_ROW},
        ),
        (
            f"""(float[2,2] x, bool[2,2] m) => (y) <float t={{2}}, {LOWEST}> {{
            p = MatMul(x, x) k = Where(m, p, low) a = Mul(k, t) {GUARD} }}""",
            {"x": [[1, 2], [3, 4]], "m": HIDDEN_ROW},
        ),
        (
            """(float[2] a, float[2] b) => (y) <bool[2] m={0,1}, float o={0}> {
            p = Mul(a, a) q = Mul(b, b) s = Add(p, q) r = Sqrt(s) d = Div(a, r) y = Where(m, d, o) }""",
            {"a": [0, 3], "b": [0, 4]},
        ),
        (
            "(float[2] d) => (y) <float o={0}> { l = Log(d) e = Equal(d, o) q = Div(l, d) y = Where(e, o, q) }",
            {"d": [0, 2]},
        ),
        (
            "(float[2] x) => (y) <float o={0}> { d = Exp(x) e = Equal(d, o) q = Div(x, d) y = Where(e, o, q) }",
            {"x": [100, 2]},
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


def test_a_mask_that_overflows_when_it_is_cast_keeps_its_guard():
    text = f"""(float16[2,2] x, bool[2,2] m) => (y) <float low={{-1e9}}, float z={{0}}, float16 o={{0}}> {{
        p = MatMul(x, x) k = Where(m, z, low) h = Cast<to=10>(k) a = Add(p, h) {GUARD} }}"""
    feeds = {"x": np.ones((2, 2), np.float16), "m": HIDDEN_ROW}
    assert "IsNaN" in ops(rewritten(model(text), feeds=feeds, enable="drop_nan_guard").model)


def test_flags_of_an_unknown_rank_are_counted_as_they_were():
    original = model(
        "(bool[] x) => (y) { i = Cast<to=7>(x) s = ReduceSum(i) y = Cast<to=1>(s) }", 17
    )
    assert qopt.rewrite(original, "tidl", verify=False).report.notes == []


def with_a_broadcasting_number(proto):
    """Each copy has one axis of the first input shrunk to 1, and a number that spreads over it."""
    for index, number in enumerate(proto.graph.initializer):
        dims = proto.graph.input[0].type.tensor_type.shape.dim if proto.graph.input else []
        for axis in range(len(dims)) if not number.dims else ():
            copy = deepcopy(proto)
            shape = [max(dims[axis].dim_value, 2)] + [1] * (len(dims) - axis - 1)
            spread = np.broadcast_to(onnx.numpy_helper.to_array(number), shape)
            copy.graph.initializer[index].CopyFrom(
                onnx.numpy_helper.from_array(spread, number.name)
            )
            copy.graph.input[0].type.tensor_type.shape.dim[axis].dim_value = 1
            yield copy


def test_no_rule_drops_the_broadcast_of_a_number():
    compared = 0
    for rule in (rule for rule in shipped_rules() if rule.kind != "approximate"):
        models = [example_model(rule, example) for example in examples(rule) if example.fires]
        for original in chain.from_iterable(map(with_a_broadcasting_number, models)):
            try:
                expected = run(original, feeds := feeds_for(original))
            except (errors.Fail, errors.InvalidArgument, errors.RuntimeException):
                continue  # the operator takes only a scalar there
            graph = load(Source(original))
            Sweep(Workspace(graph, no_target()), [rule], forced=True).run(graph.ordered())
            assert_close(run(to_model(graph), feeds), expected)
            compared += 1
    assert compared > 50


@pytest.mark.parametrize("size", [3, "N"])
@pytest.mark.parametrize(
    ("squeeze", "opset"), [("Squeeze<axes: ints = []>(x)", 11), ("Squeeze(x, none)", 13)]
)
def test_squeeze_of_no_axes_drops_all_of_size_1(squeeze, opset, size):
    text = f"(float[1,{size},1] x) => (y) <int64[0] none={{}}> {{ s = {squeeze} y = Relu(s) }}"
    original = model(text, opset)
    result = qopt.rewrite(original, "tidl", opset=17, verify=False)
    feeds = feeds_for(original)
    assert_close(run(result.model, feeds), run(original, feeds))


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

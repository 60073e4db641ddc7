"""Models of any opset that onnxruntime runs, and the opset in which they come out."""

import numpy as np
import onnx
import pytest
from oracle import assert_equal, feeds_for, fired, model, ops, rewritten, run

import qopt
from qopt.graph.join import joined
from qopt.graph.load import load
from qopt.graph.save import to_model
from qopt.graph.source import Source

CLASSIC = """(float[1,3,8,8] x) => (y)
<float[4,3,3,3] w, float[4] g, float[4] b, float[4] m, float[4] v={1,2,3,4}, float[5,64] f,
 float[5] c, int64[2] rows={1,64}> {
  conv = Conv<pads=[1,1,1,1]>(x, w)
  norm = BatchNormalization<spatial=1>(conv, g, b, m, v)
  local = LRN<size=3>(norm)
  pool = MaxPool<kernel_shape=[2,2], strides=[2,2]>(local)
  flat = Reshape(pool, rows)
  kept, mask = Dropout<ratio=0.5>(flat)
  scores = Gemm<transB=1>(kept, f, c)
  y = Softmax(scores) }"""
UPSAMPLE = "Upsample<scales=[1.0,1.0,2.0,2.0]>(x)"
SCAN = """(float[2,3] s, float[2,4,3] x) => (float[2,3] last, float[2,4,3] all) {
  last, all = Scan<num_scan_inputs=1, directions=[1], body=
    g (float[3] a, float[3] b) => (float[3] c, float[3] d) { c = Add(a, b) d = Neg(c) }>("", s, x) }"""
OLD_FORMS = {
    "classic": (CLASSIC, 7),
    "nearest": (f"(float[1,2,3,3] x) => (y) {{ y = {UPSAMPLE} }}", 7),
    "linear": (
        '(float[1,2,3,3] x) => (y) { y = Upsample<mode="linear", scales=[1.0,1.0,2.0,1.5]>(x) }',
        8,
    ),
    "norm of each element": (
        """(float[2,2,2] x) => (y) <float[2,2] g, float[2,2] b, float[2,2] m, float[2,2] v={1,2,3,4}>
        { y = BatchNormalization<spatial=0>(x, g, b, m, v) }""",
        7,
    ),
    **{
        f"moments {settings}": (
            f"(float[2,3,4,4] x) => (float[2,3,4,4] y) {{ y = MeanVarianceNormalization<{settings}>(x) }}",
            8,
        )
        for settings in ("across_channels=0", "across_channels=1", "normalize_variance=0")
    },
    "scan": (SCAN, 8),
    "first reshape": (
        "(float[2,6] x) => (float[3,4] y) { r = Reshape<shape=[3,-1]>(x) y = Softmax(r) }",
        4,
    ),
}


def opset_of(proto):
    return proto.opset_import[0].version


@pytest.mark.parametrize("target", ["tidl", "hailo"])
@pytest.mark.parametrize("name", OLD_FORMS)
def test_old_form_comes_out_equal(name, target):
    original = model(*OLD_FORMS[name])
    given = original.SerializeToString()
    result = rewritten(original, target)
    assert original.SerializeToString() == given
    assert result.report.before.opset == opset_of(original)
    assert result.report.after.opset == opset_of(result.model) >= (11 if target == "hailo" else 9)
    assert "raise_opset" in fired(result)


def test_old_form_in_a_body_comes_out_equal():
    branch = f"g () => (float[1,1,4,4] r) {{ r = {UPSAMPLE} }}"
    text = f"(float[1,1,2,2] x, bool c) => (y) {{ y = If<then_branch={branch}, else_branch={branch}>(c) }}"
    assert opset_of(rewritten(model(text, 8)).model) == 9


def test_file_of_ir_version_3_verifies_and_quantizes():
    original = model(CLASSIC.replace("LRN<size=3>", "Relu"), 7)
    feeds = feeds_for(original)
    original.ir_version = 3  # in which every weight is also listed as an input
    for tensor in original.graph.initializer:
        info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        original.graph.input.append(info)
    result = qopt.rewrite(original, "tidl")
    assert (result.report.ok, result.report.verification.status) == (True, "equal")
    assert_equal(original, result.model, feeds)
    quantized = qopt.quantize(original, [feeds], target="tidl").model
    np.testing.assert_allclose(run(quantized, feeds)[0], run(original, feeds)[0], atol=0.1)


def test_check_names_the_opset_of_the_file():
    report = qopt.check(model(CLASSIC, 7), "hailo")
    assert report.obstacles == ["opset 7 is below 11, the first that the SDK reads"]


def test_scan_with_lengths_is_refused():
    text = SCAN.replace('""', "n").replace("(float[2,3] s", "(int64[2] n, float[2,3] s")
    with pytest.raises(qopt.QoptError, match="Scan 'last' has sequence_lens"):
        qopt.check(model(text, 8), "tidl")


@pytest.mark.parametrize("opset", [9, 11, 13, 19])
@pytest.mark.parametrize(
    ("text", "given"),
    [
        (CLASSIC, 8),
        ("(float[2,3,4] x) => (y) { y = Softmax<axis=1>(x) }", 11),
        ("(float[N,3,4] x) => (y) { y = LogSoftmax(x) }", 9),
        (f"(float[1,2,3,3] x) => (y) {{ y = {UPSAMPLE} }}", 7),
        ("(float[3,2] x, float[1,2] u) => (y) <int64[1,2] i={2,0}> { y = Scatter(x, i, u) }", 9),
        ("(float[2,4] x) => (y) <float a={0}, float b={1}> { y = Clip(x, a, b) }", 18),
    ],
)
def test_model_is_written_in_the_opset_asked_for(text, given, opset):
    assert opset_of(rewritten(model(text, given), opset=opset).model) == opset


@pytest.mark.parametrize(("target", "opset"), [("tidl", 8), ("tidl", 20), ("hailo", 10)])
def test_opset_that_the_sdk_cannot_read_is_refused(target, opset):
    with pytest.raises(qopt.QoptError, match=f"--opset is {opset}"):
        qopt.rewrite(model(CLASSIC, 8), target, opset=opset)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("(float[4] x) => (float[4] y, float[4] m) { y, m = Dropout(x) }", "not boolean"),
        ("(float[4] x) => (float[4] y) { y = Affine<alpha=2.0, beta=1.0>(x) }", "no Affine"),
    ],
)
def test_opset_that_cannot_hold_the_model_is_refused(text, problem):
    with pytest.raises(qopt.QoptError, match=f"cannot be written in opset 13.*{problem}"):
        qopt.rewrite(model(text, 9), "tidl", opset=13)


def test_opset_rises_where_that_puts_more_on_the_npu():
    # A stride of 3 takes a strided Slice, which opset 9 lacks.
    pool = "(float[1,2,8,8] x) => (y) { y = MaxPool<kernel_shape=[5,5], strides=[3,3]>(x) }"
    result = rewritten(model(pool, 9))
    assert (result.report.ok, opset_of(result.model)) == (True, 13)
    assert not fired(rewritten(result.model))
    for options in ({"opset": 9}, {"disable": "raise_opset"}):
        kept = rewritten(model(pool, 9), **options)
        assert (kept.report.ok, opset_of(kept.model)) == (False, 9)


def test_opset_stays_where_a_later_one_does_not_help(tmp_path):
    rules = tmp_path / "own.rules"
    rules.write_text("@legalize\ndef rounded(y=Ceil(x)):\n    return Round(Ceil(x))\n")
    result = rewritten(model("(float[4] x) => (y) { y = Ceil(x) }", 9), rules=rules, sdk="10.0")
    assert (ops(result.model), opset_of(result.model)) == (["Ceil"], 9)
    assert not fired(result)


def test_raised_model_joins_its_older_tail():
    original = model("(float[2,3,4] x) => (y) { r = Relu(x) y = Softmax<axis=1>(r) }", 11)
    result = qopt.rewrite(original, "tidl", end="r", opset=13)
    parts = [load(Source(part)) for part in (result.model, result.tail)]
    assert_equal(original, to_model(joined(parts)))

"""What `rewrite` does for the RVC4. qnn_checks.py holds the verdicts to the real compiler."""

import math
from importlib import metadata

import numpy as np
import pytest
from oracle import feeds_for, fired, model, ops, rewritten, run

import qopt

MAP = "(float[1,3,8,8] x) => (y)"
CONV = "float[4,3,3,3] w, float[3,1,1] c={2,-0.5,4}"
MENDED = {
    "rank 6": """(float[1,8,8,4] x) => (y) <int64[6] s={1,2,4,2,4,4}, int64[3] b={4,16,4}> {
        r = Reshape(x, s) t = Transpose<perm=[0,1,3,2,4,5]>(r) y = Reshape(t, b) }""",
    "rank 6 arithmetic": """(float[4,6,4] x) => (y) <int64[6] s={2,2,2,3,2,2}, int64[1] b={96},
        float[3,1,2] c> { r = Reshape(x, s) m = Mul(r, c) e = Softmax(m) y = Reshape(e, b) }""",
    "MatMul of rank 5": "(float[2,2,3,4,5] a, float[2,1,3,5,6] b) => (y) { y = MatMul(a, b) }",
    "lone Erf": f"{MAP} {{ y = Erf(x) }}",
    "dilated MaxPool": f"{MAP} {{ y = MaxPool<kernel_shape=[3,3], dilations=[2,2]>(x) }}",
    "padded": f"{MAP} {{ y = MaxPool<kernel_shape=[3,3], dilations=[2,2], pads=[2,2,2,2]>(x) }}",
    "dilated AveragePool": f"{MAP} {{ y = AveragePool<kernel_shape=[3,3], dilations=[2,2]>(x) }}",
    "LayerNorm": f"{MAP} <float[3,8,8] g> {{ y = LayerNormalization<axis=1>(x, g, g) }}",
    "needless Casts": f"{MAP} {{ d = Cast<to=11>(x) f = Cast<to=1>(d) y = Relu(f) }}",
    "bytes to float": "(uint8[1,8] x) => (y) { y = Cast<to=1>(x) }",
    "edge Pad": f'{MAP} <int64[8] p={{0,0,1,1,0,0,1,1}}> {{ y = Pad<mode="edge">(x, p) }}',
    "nearest Resize": f"{MAP} <float[4] s={{1,1,1.5,1.5}}> {{ y = Resize(x, , s) }}",
}
SWAP = "r, g, b = Split<axis=1, num_outputs=3>(x) s = Concat<axis=1>(b, g, r)"
FUSIONS = [
    ("div_by_constant", "y = Div(x, c)", ["Mul"]),
    ("sub_constant_as_add", "y = Sub(x, c)", ["Add"]),
    ("mul_into_conv", "k = Conv(x, w) y = Mul(k, d)", ["Conv"]),
    ("add_into_conv", "k = Conv(x, w) y = Add(k, d)", ["Conv"]),
    ("mul_into_next_conv", "m = Mul(x, c) y = Conv<pads=[1,1,1,1]>(m, w)", ["Conv"]),
    ("add_into_next_conv", "a = Add(x, c) y = Conv(a, w)", ["Conv"]),
    (
        "scale_past_shift_into_conv",
        "m = Mul(x, c) a = Add(m, c) y = Conv<pads=[1,1,1,1]>(a, w)",
        ["Add", "Conv"],
    ),
    ("split_concat_into_conv", f"{SWAP} y = Conv(s, w)", ["Conv"]),
    (
        "split_concat_into_conv",
        f"{SWAP} a = Sub(s, c) m = Div(a, c) y = Conv<pads=[1,1,1,1]>(m, w)",
        ["Add", "Conv"],
    ),
]


def with_weights(body):
    return model(f"{MAP} <{CONV}, float[4,1,1] d> {{ {body} }}")


@pytest.mark.parametrize("trouble", MENDED)
def test_what_the_chip_refuses_or_gets_wrong_is_rewritten(trouble):
    report = rewritten(model(MENDED[trouble], opset=19), "rvc4").report
    assert (report.before.ok, report.after.ok) == (False, True)


def test_erf_is_rebuilt_to_within_float32s_rounding():
    points = np.concatenate([np.linspace(-6, 6, 4000), [0, 1e-20, 1e30, -np.inf]]).astype("f")
    result = rewritten(model("(float[4004] x) => (y) { y = Erf(x) }"), "rvc4").model
    (found,) = run(result, {"x": points})
    np.testing.assert_allclose(found, [math.erf(x) for x in points], rtol=1e-6)


@pytest.mark.parametrize(("rule", "body", "left"), FUSIONS)
def test_each_of_the_converters_fusions_is_exact_and_has_its_own_switch(rule, body, left):
    result = rewritten(with_weights(body), "rvc4")
    assert (ops(result.model), rule in fired(result)) == (left, True)
    assert ops(rewritten(with_weights(body), "rvc4", disable=rule).model) != left


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, c) y = Conv<pads=[1,1,1,1]>(a, w)",
        "k = Conv(x, w) m = Mul(k, d) y = Add(m, k)",
        "y = Sub(c, x)",
        "y = Div(c, x)",
        "r, g, b = Split<axis=1, num_outputs=3>(x) s = Concat<axis=1>(b, b, r) y = Conv(s, w)",
    ],
)
def test_a_fusion_that_would_change_the_results_is_not_made(body):
    assert ops(rewritten(with_weights(body), "rvc4").model) == ops(with_weights(body))


def test_the_division_inside_a_gelu_stays():
    text = f"""{MAP} <float r={{1.4142135}}, float one={{1}}, float half={{0.5}}> {{
        d = Div(x, r) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half) }}"""
    assert fired(rewritten(model(text), "rvc4")) == set()


@pytest.mark.parametrize(
    ("dtype", "flag"), [("double", "float32"), ("float16", "float32"), ("int64", "int32-inputs")]
)
def test_a_risky_type_gets_a_warning_whose_edit_ends_it(dtype, flag):
    body = "y = Gather(t, x)" if dtype == "int64" else "y = Relu(x)"
    original = model(f"({dtype}[1,8] x) => (y) <float[100,2] t> {{ {body} }}")
    (risk,) = qopt.check(original, "rvc4").warnings
    assert f"--{flag}" in risk.remedy
    after = qopt.rewrite(original, "rvc4", **{flag.replace("-", "_"): True}).report.after
    assert (after.ok, after.warnings) == (True, [])


def test_the_compiler_of_another_target_cannot_be_asked():
    with pytest.raises(qopt.QoptError, match="--target rvc4"):
        qopt.check(with_weights("y = Relu(x)"), "tidl", compiler=True)


def test_a_missing_compiler_is_named_with_its_install_command(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(qopt.QoptError, match=r"onnxruntime-qnn\n.*pip install"):
        qopt.check(with_weights("y = Relu(x)"), "rvc4", compiler=True)


@pytest.mark.parametrize(
    "body",
    [
        "m = MatMul(x, w) y = Add(m, b)",
        "c = Conv(x, k) y = LeakyRelu(c)",
        "c = Conv(x, k) y = PRelu(c, s)",
    ],
)
def test_quantize_leaves_no_weights_to_the_cpu(body):
    original = model(f"""(float[1,4,6,8] x) => (y)
        <float[8,5] w, float[5] b, float[4,4,3,3] k, float[4,1,1] s> {{ {body} }}""")
    data = [feeds_for(original, seed) for seed in range(2)]
    quantized = qopt.quantize(original, data, target="rvc4", effort="plain", verify=False).model
    (layer,) = (node for node in quantized.graph.node if node.op_type in ("Conv", "Gemm"))
    readers = [node.op_type for node in quantized.graph.node if layer.output[0] in node.input]
    assert (readers, qopt.check(quantized, "rvc4").warnings) == (["QuantizeLinear"], [])

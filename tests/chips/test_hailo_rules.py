"""Hailo's verdicts say how well they are known, and `rewrite` applies the reported remedies."""

import pytest
from oracle import model, ops, rewritten

import qopt

MAP = "(float[1,4,6,10] x) => (y)"
PADS = "<int64[8] p={0,0,1,2,0,0,2,1}>"
REMEDIED = [
    ("padding_becomes_zeros", f'{MAP} {PADS} {{ y = Pad<mode="reflect">(x, p) }}'),
    ("padding_becomes_zeros", f'{MAP} {PADS} {{ y = Pad<mode="edge">(x, p) }}'),
    (
        "tiling_conv_transpose",
        f"{MAP} <float[4,3,2,2] w> {{ y = ConvTranspose<strides=[2,2]>(x, w) }}",
    ),
    (
        "tiling_conv_transpose",
        f"{MAP} <float[4,3,4,4] w> {{ y = ConvTranspose<strides=[4,4]>(x, w) }}",
    ),
    *(
        (
            "shifted_conv_transpose",
            f"""{MAP} <float[4,3,3,3] w> {{
            y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[{n},{n}]>(x, w) }}""",
        )
        for n in (0, 1)
    ),
    ("inverse_root", f"{MAP} <float e={{-0.5}}> {{ a = Exp(x) y = Pow(a, e) }}"),
    ("product_with_itself", f"{MAP} {{ y = Mul(x, x) }}"),
    (
        "single_group_norm",
        f"""{MAP} <int64[3] s={{1,1,-1}}, int64[4] b={{1,4,6,10}}, float[1] g> {{
        r = Reshape(x, s) n = InstanceNormalization(r, g, g) y = Reshape(n, b) }}""",
    ),
    (
        "narrow_dilated_conv",
        f"{MAP} <float[4,4,3,3] w> {{ y = Conv<dilations=[3,3], pads=[3,3,3,3]>(x, w) }}",
    ),
]


def warned(report):
    return [risk.rule for risk in report.warnings if risk.rule != "default_attributes"]


@pytest.mark.parametrize(("warning", "text"), REMEDIED)
def test_what_is_reported_wrong_is_warned_of_and_rewritten(warning, text):
    report = rewritten(model(text, opset=17), "hailo").report
    assert warned(report.before) == [warning]
    assert (report.ok, report.after.warnings) == (True, [])


def test_the_remedy_for_max_can_lose_digits_and_so_must_be_asked_for():
    original = model("(float[1,8] a, float[1,8] b) => (y) { y = Max(a, b) }")
    assert warned(rewritten(original, "hailo").report.after) == ["coarse_max"]
    assert ops(rewritten(original, "hailo", enable="max_by_relu").model) == ["Sub", "Relu", "Add"]


def test_an_attention_whose_keys_are_transposed_as_a_stack_comes_out_whole():
    original = model("""(float[1,6,8] x) => (y)
        <int64[4] heads={1,6,2,4}, int64[3] stack={2,6,4}, int64[4] back={1,2,4,6},
         float[8,8] w, float[8,8] u> {
        a = MatMul(x, w) b = Reshape(a, heads) q = Transpose<perm=[0,2,1,3]>(b)
        c = MatMul(x, u) d = Reshape(c, heads) k = Transpose<perm=[0,2,1,3]>(d)
        s = Reshape(k, stack) t = Transpose<perm=[0,2,1]>(s) keys = Reshape(t, back)
        m = MatMul(q, keys) p = Softmax(m) y = MatMul(p, q) }""")
    report = rewritten(original, "hailo").report
    assert (report.before.ok, report.after.ok) == (False, True)


def test_floor_goes_to_the_host():
    original = model("(float[1,8] x) => (y) { r = Relu(x) y = Floor(r) }")
    result = qopt.rewrite(original, "hailo", cut_tail=True)
    assert (ops(result.model), ops(result.tail)) == (["Relu"], ["Floor"])


@pytest.mark.parametrize(
    ("body", "status", "evidence"),
    [
        ("y = Sin(x)", "rejected", "reported"),
        ("y = Erf(x)", "rejected", "reported"),
        ("y = ReduceMax(x)", "rejected", "second-hand"),
        ("y = Flatten<axis=2>(x)", "unknown", "unknown"),
        ("y = Hardmax(x)", "unknown", "unknown"),
    ],
)
def test_a_refusal_states_its_evidence(body, status, evidence):
    (node,) = qopt.check(model(f"{MAP} {{ {body} }}", opset=17), "hailo").cpu_nodes
    assert (node.status, node.evidence) == (status, evidence)


def test_accepted_nodes_are_counted_by_their_evidence():
    report = qopt.check(model(f"{MAP} {{ r = Relu(x) t = Tanh(r) y = Neg(t) }}", 17), "hailo")
    assert report.evidence == {"second-hand": 2, "reported": 1}


def test_every_verdict_and_warning_of_the_target_states_its_evidence_and_source():
    judging = [r for r in qopt.list_rules("hailo") if r.kind in ("accept", "limit", "warn", "cut")]
    assert judging
    assert [r.name for r in judging if "\nEvidence: " not in r.doc or "Source: " not in r.doc] == []


@pytest.mark.parametrize(("opset", "wanted"), [(9, 11), (10, 11), (13, 13), (20, 17)])
def test_the_opset_is_brought_into_the_range_that_the_parser_reads(opset, wanted):
    pad = "Pad<pads=[0,0,1,1,0,0,1,1]>(x)" if opset < 11 else "Relu(x)"
    result = rewritten(model(f"{MAP} {{ p = {pad} y = Tanh(p) }}", opset), "hailo")
    assert bool(result.report.before.obstacles) == (opset != wanted)
    assert (result.report.ok, result.model.opset_import[0].version) == (True, wanted)


def test_default_attributes_are_written_out():
    text = f"""{MAP} <float[4,4,3,3] w, float[4] p, float[4] v> {{
        c = Conv(x, w) r = Relu(c) y = BatchNormalization(r, p, p, p, v) }}"""
    result = rewritten(model(text, opset=11), "hailo")
    conv, _, norm = ({a.name for a in node.attribute} for node in result.model.graph.node)
    assert conv == {"dilations", "group", "kernel_shape", "pads", "strides"}
    assert "epsilon" in norm
    assert [risk.rule for risk in result.report.before.warnings] == ["default_attributes"]
    assert result.report.after.warnings == []


def test_unshare_splits_a_matmul_with_several_consumers():
    original = model("""(float[1,2,4,4] x) => (a, b) {
        [shared] m = MatMul(x, x) p = Softmax(m) q = Softmax(m)
        a = MatMul(p, x) b = MatMul(x, q) }""")
    assert "shared_matmul" in warned(qopt.check(original, "hailo"))
    assert "shared_matmul" not in warned(
        rewritten(original, "hailo", unshare="shared").report.after
    )


def test_a_negative_threshold_becomes_zero():
    original = model("(float[1,64] x) => (y) <float c={-1}> { y = Greater(x, c) }")
    assert qopt.check(original, "hailo").warnings
    assert not rewritten(original, "hailo").report.after.warnings


@pytest.mark.parametrize(
    ("name", "soc"), [(None, "hailo8"), ("Hailo-8L", "hailo8l"), ("15", "hailo15h")]
)
def test_a_chip_is_named_as_hw_arch_spells_it(name, soc):
    target = qopt.check(model("(float[1,4] x) => (y) { y = Relu(x) }"), "hailo", soc=name).target
    assert target.soc == soc
    assert ("not public" in target.basis) == (soc == "hailo15h")


def test_an_image_transformer_needs_no_cut_and_gets_the_zoos_script_lines():
    vit = model("""(float[1,4,8] x) => (y) <float[1,1,8] t, float[8] g, float[8,3] w, int64 o={0},
        int64[4] s={1,5,2,4}, int64[3] b={1,5,8}> {
        c = Concat<axis=1>(t, x) r = Reshape(c, s) h = Transpose<perm=[0,2,1,3]>(r)
        k = Transpose<perm=[0,1,3,2]>(h) p = MatMul(h, k) a = Softmax(p) m = MatMul(a, h)
        u = Transpose<perm=[0,2,1,3]>(m) v = Reshape(u, b) first = Gather<axis=1>(v, o)
        n = LayerNormalization(first, g, g) y = Gemm(n, w) }""")
    report = qopt.rewrite(vit, "hailo").report.after
    assert report.ok
    (risk,) = (risk for risk in report.warnings if risk.rule == "transformer_script")
    assert "quantization_param({ew_add*}, precision_mode=a16_w16)" in risk.script

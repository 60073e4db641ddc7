"""What `rewrite` makes of models for TIDL, beyond their results being equal."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from oracle import assert_equal, feeds_for, fired, model, ops, rewritten

import qopt

LAYER_NORM = """m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two)
    v = ReduceMean<axes=[-1]>(p) a = Add(v, e) s = Sqrt(a) n = Div(d, s)"""
GELU = ["Div", "Erf", "Add", "Mul", "Mul"]


def whole(text, opset=13, **options):
    result = rewritten(model(text, opset), **options)
    assert result.report.after.cpu_nodes == []
    assert qopt.check(result.model).ok
    return result.model


def constant(proto, name):
    return next(onnx.numpy_helper.to_array(t) for t in proto.graph.initializer if t.name == name)


@pytest.mark.parametrize("opset", [9, 10, 13, 18, 21])
def test_slice_over_several_axes_becomes_one_for_each(opset):
    text = (
        "<int64[3] s={1,2,-3}, int64[3] e={3,99,-1}, int64[3] a={1,2,3}> { y = Slice(x, s, e, a) }"
    )
    if opset == 9:
        text = "{ y = Slice<starts=[1,2,-3], ends=[3,99,-1], axes=[1,2,3]>(x) }"
    assert ops(whole(f"(float[1,4,8,8] x) => (y) {text}", opset)) == ["Slice"] * 3


@pytest.mark.parametrize(
    ("shape", "enable", "expected"),
    [
        ("3,4", (), ["Gemm"]),
        ("1,1,3,4", (), ["Reshape", "Gemm", "Reshape"]),
        ("2,3,4", (), ["MatMul", "Add"]),
        ("2,3,4", "batched_matmul_add_to_gemm", ["Reshape", "Gemm", "Reshape"]),
    ],
)
def test_matmul_and_add_become_gemm(shape, enable, expected):
    text = (
        f"(float[{shape}] x) => (y) <float[4,5] w, float[5] b> {{ m = MatMul(x, w) y = Add(m, b) }}"
    )
    result = whole(text, enable=enable)
    assert ops(result) == expected
    for gemm in (node for node in result.graph.node if node.op_type == "Gemm"):
        assert constant(result, gemm.input[2]).shape == (1, 5)


@pytest.mark.parametrize(
    ("size", "node", "becomes_matmul"),
    [
        ("32,32", "GlobalAveragePool(x)", False),
        ("32,33", "GlobalAveragePool(x)", True),
        ("24,24", "AveragePool<kernel_shape=[12,12], strides=[4,4]>(x)", True),
        ("8,8", "ReduceMean<axes=[1]>(x)", True),
        ("8,8", "ReduceSum(x)", True),
    ],
)
def test_large_pooling_becomes_matmul(size, node, becomes_matmul):
    assert (
        "MatMul" in ops(whole(f"(float[1,3,{size}] x) => (y) {{ y = {node} }}"))
    ) == becomes_matmul


def test_split_becomes_slices_for_the_outputs_that_are_used():
    text = "(float[1,9] x) => (a, c) <int64[3] s={2,4,3}> { a, b, c = Split<axis=1>(x, s) }"
    assert ops(whole(text)) == ["Slice", "Slice"]


def test_unused_optional_output_goes():
    result = whole("(float[1,1,4,4] x) => (y) { y, where = MaxPool<kernel_shape=[3,3]>(x) }")
    assert list(result.graph.node[0].output) == ["y"]


def test_unshare_gives_each_reader_a_copy_that_later_runs_keep():
    text = "(float[4,4] x) => (a, b, c) { [shared] m = MatMul(x, x) a = Relu(m) b = Tanh(m) c = Add(m, m) }"
    result = whole(text, unshare="shared")
    reads = [node.input[0] for node in result.graph.node if node.op_type != "MatMul"]
    assert (ops(result).count("MatMul"), len(set(reads))) == (3, 3)
    assert qopt.rewrite(result).model == result


def test_equal_nodes_merge_and_dead_ones_go():
    text = "(float[4] x) => (y) { a = Tanh(x) b = Tanh(x) dead = Sign(x) y = Mul(a, b) }"
    assert ops(whole(text)) == ["Tanh", "Mul"]


def test_nodes_whose_large_weights_differ_late_do_not_merge():
    original = model(
        "(float[1,64] x) => (y) <float[64,2] v, float[64,2] w> { a = MatMul(x, v) b = MatMul(x, w) y = Mul(a, b) }"
    )
    weights = constant(original, "v").copy()
    weights[-1] += 1
    original.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
    assert ops(rewritten(original).model).count("MatMul") == 2


def test_fused_layer_norm_is_left_alone_even_by_a_forced_rule():
    text = f"(float[1,4,8] x) => (n) <float two={{2}}, float e={{0.001}}> {{ {LAYER_NORM} }}"
    assert ops(whole(text, enable="reduce_to_matmul")) == ops(model(text, 13))


def test_layer_norm_with_a_leak_is_taken_apart():
    text = f"(float[1,4,8] x) => (n, d) <float two={{2}}, float e={{0.001}}> {{ {LAYER_NORM} }}"
    assert "ReduceMean" not in ops(whole(text))


@pytest.mark.parametrize(
    "spelling",
    [
        "d = Div(x, r) e = Erf(d) a = Add(e, one) h = Mul(x, half) y = Mul(h, a)",
        "d = Mul(q, x) e = Erf(d) a = Add(one, e) h = Mul(half, a) y = Mul(x, h)",
        "d = Mul(x, q) e = Erf(d) a = Add(e, one) m = Mul(a, x) y = Mul(m, half)",
        "d = Div(x, r) e = Erf(d) h = Mul(e, half) a = Add(h, half) y = Mul(x, a)",
        "y = Gelu(x)",
    ],
)
def test_every_spelling_of_gelu_becomes_the_fused_one(spelling):
    numbers = "<float r={1.4142135}, float q={0.70710678}, float one={1}, float half={0.5}>"
    assert ops(whole(f"(float[4,8] x) => (y) {numbers} {{ {spelling} }}", 20)) == GELU


def test_gelu_is_found_although_its_half_could_fold_into_the_next_layer():
    text = """(float[4,8] x) => (y) <float q={0.70710678}, float one={1}, float half={0.5}, float[8,3] w> {
        d = Mul(x, q) e = Erf(d) a = Add(e, one) m = Mul(a, x) g = Mul(m, half) y = MatMul(g, w) }"""
    assert ops(whole(text)) == [*GELU, "MatMul"]


@pytest.mark.parametrize(
    ("opset", "sdk", "expected"),
    [
        (12, "11.0", ["HardSigmoid", "Mul"]),
        (14, "11.0", ["HardSwish"]),
        (14, "10.0", ["HardSigmoid", "Mul"]),
    ],
)
def test_hard_swish_becomes_the_best_form_that_opset_and_sdk_have(opset, sdk, expected):
    text = """(float[4,8] x) => (y) <float o={0}, float t={3}, float s={6}> {
        a = Add(x, t) c = Clip(a, o, s) m = Mul(x, c) y = Div(m, s) }"""
    assert ops(whole(text, opset, sdk=sdk)) == expected


def test_cast_climbs_past_two_unsqueezes_to_the_input():
    text = """(int64[1,8] mask) => (y) <int64[1] a={1}> {
        u = Unsqueeze(mask, a) v = Unsqueeze(u, a) f = Cast<to=1>(v) y = Relu(f) }"""
    assert ops(whole(text)) == ["Cast", "Reshape", "Relu"]


def test_chain_of_rank_seven_is_brought_down_whole():
    text = """(float[1,8,4,4] x) => (y) <int64[7] up={2,2,2,2,2,2,2}, int64[2] down={8,16}, float[2,1] c> {
        r = Reshape(x, up) t = Transpose<perm=[0,1,4,5,6,2,3]>(r) a = Add(t, c) s = Softmax(a) y = Reshape(s, down) }"""
    whole(text)


def test_padding_mask_of_an_attention_comes_out_whole():
    text = """(float[1,2,4,4] scores, int64[1,4] mask) => (y)
        <int64[4] row={1,1,1,4}, bool[1,1,4,1] all={1,1,1,1}, float o={0}, float low={-1e30}> {
        b = Cast<to=9>(mask) r = Reshape(b, row) m = And(all, r) w = Where(m, o, low)
        a = Add(scores, w) y = Softmax(a) }"""
    whole(text)


def test_cheapest_rewrite_wins():
    text = "(float[1,3,32,32] x) => (y) <float[8,3,6,6] w> { y = Conv<strides=[2,2], pads=[2,2,2,2]>(x, w) }"
    report = rewritten(model(text)).report
    assert report.after.macs == report.before.macs == 8 * 16 * 16 * 3 * 36


def test_no_simplification_makes_a_legal_node_illegal():
    text = "(float[1,2,2,2] x) => (y) <int64[8] p={0,0,3,3,0,0,3,3}, float[3,2,7,7] w> { q = Pad(x, p) y = Conv(q, w) }"
    assert ops(whole(text)) == ["Pad", "Conv"]


def test_rewrite_that_would_stay_illegal_is_not_made():
    text = "(float[2,4] x) => (y) { y = Softplus(x) }"
    result = rewritten(model(text), sdk="10.0")
    assert ops(result.model) == ["Softplus"]
    attempts = {attempt.rule: attempt.found for attempt in result.report.after.cpu_nodes[0].tried}
    assert attempts["softplus_by_parts"].startswith("its Exp needs SDK 10.1")


FREE = """(float[batch,4,H,W] x) => (y) <int64[2] s={1,1}, int64[2] e={3,99}, int64[2] a={1,2}> {
    c = Slice(x, s, e, a) y = GlobalAveragePool(c) }"""


def test_free_dimensions_survive_and_the_report_names_the_shape_to_pin():
    original = model(FREE)
    result = rewritten(original)
    assert result.model.graph.input == original.graph.input
    assert ops(result.model) == ["Slice", "Slice", "GlobalAveragePool"]
    assert result.report.after.free_inputs == {"x": ["batch", 4, "H", "W"]}
    assert {node.status for node in result.report.after.cpu_nodes} == {"unknown"}
    assert_equal(original, result.model, feeds_for(original, free=5))


def test_pinned_shape_does_the_rest_and_every_tensor_gets_its_shape():
    feeds = {"x": np.random.default_rng(0).random((1, 4, 40, 40), np.float32)}
    result = rewritten(model(FREE), feeds=feeds, shapes={"x": [1, 4, 40, 40]})
    graph = result.model.graph
    assert result.report.ok
    assert {v.name for v in (*graph.value_info, *graph.output)} == {n.output[0] for n in graph.node}
    assert all(
        d.dim_value
        for v in (*graph.value_info, *graph.output)
        for d in v.type.tensor_type.shape.dim
    )


def test_pinning_one_input_pins_those_that_share_its_dimensions():
    original = model("(float[N,L] a, float[N,L] b) => (y) { y = Add(a, b) }")
    assert qopt.check(original, "tidl", shapes={"a": [1, 8]}).ok


def test_shape_arithmetic_folds_around_a_free_batch():
    text = """(float[N,4,6] x) => (y) <int64[1] two={2}> {
        n = Shape<end=1>(x) c = Shape<start=1, end=2>(x) w = Shape<start=2>(x) h = Div(c, two)
        s = Concat<axis=0>(n, h, two, w) y = Reshape(x, s) }"""
    result = rewritten(model(text)).model
    assert ops(result) == ["Reshape"]
    assert constant(result, result.graph.node[0].input[1]).tolist() == [0, 2, 2, 6]


@pytest.mark.parametrize("opset", [20, 21, 23, 24])
def test_opset_and_ir_version_come_down_to_what_the_sdk_reads(opset):
    original = model("(uint8[2,8] x) => (y) { f = Cast<to=1, saturate=1>(x) y = Gelu(f) }", opset)
    original.ir_version = 11
    original.opset_import.add(domain="ai.onnx.ml", version=5)
    assert not qopt.check(original, "tidl").ok
    result = rewritten(original).model
    assert (result.ir_version, [(o.domain, o.version) for o in result.opset_import]) == (
        8,
        [("", 18)],
    )


def test_what_keeps_the_opset_high_is_named():
    text = "(float[4] x) => (y) <float s={0.1}> { [int4] q = QuantizeLinear<output_dtype=22>(x, s) y = DequantizeLinear(q, s) }"
    original = model(text, 21)
    original.ir_version = 10
    report = rewritten(original).report
    assert not report.ok
    assert any("the opset stays 21: QuantizeLinear 'int4'" in note for note in report.notes)


def test_metadata_and_names_survive_and_new_nodes_say_where_they_came_from():
    original = model(
        "(float[1,2,8,8] x) => (y) { [act] r = Relu(x) [pool] y = MaxPool<kernel_shape=[5,5]>(r) }"
    )
    original.doc_string, original.graph.node[0].doc_string = "about the model", "about the node"
    original.metadata_props.add(key="classes", value="cat,dog")
    result = rewritten(original, sdk="10.1", soc="am62a").model
    entries = {entry.key: entry.value for entry in result.metadata_props}
    assert (result.doc_string, entries["classes"]) == ("about the model", "cat,dog")
    assert (result.graph.node[0].name, result.graph.node[0].doc_string) == ("act", "about the node")
    assert result.graph.node[-1].name == "pool"
    origin = json.loads(result.graph.node[1].doc_string.removeprefix("qopt:"))
    assert origin == {"version": 1, "rules": ["max_pool_cascade"], "from": ["pool"]}
    assert json.loads(entries["qopt"]) == {
        "tail": None,
        "version": 1,
        "target": {"name": "tidl", "sdk": "10.1", "soc": "AM62A", "arithmetic": "tidl"},
    }
    assert qopt.check(result).target.soc == "AM62A"


def test_weights_listed_as_inputs_become_constants_only_on_request():
    original = model(
        "(float[1,2,4,4] x, float[3,2,1,1] w) => (y) <float[3,2,1,1] w> { y = Conv(x, w) }"
    )
    assert "inputs_with_defaults" in [risk.rule for risk in qopt.check(original, "tidl").warnings]
    assert len(qopt.rewrite(original, "tidl").model.graph.input) == 2
    frozen = qopt.rewrite(original, "tidl", enable="freeze_defaults")
    assert (len(frozen.model.graph.input), ops(frozen.model), frozen.report.ok) == (
        1,
        ["Conv"],
        True,
    )


@pytest.mark.parametrize(
    ("listed", "body"),
    [
        ("float[3,2,1,1] w", "y = Conv(x, w, b)"),
        ("float[3] b", "y = Conv(x, w, b)"),
        ("float[3,2,1,1] w", "v = Transpose<perm=[0,1,3,2]>(w) y = Conv(x, v, b)"),
    ],
)
def test_a_layer_whose_weights_are_listed_as_inputs_stays_as_it_is(listed, body):
    text = f"(float[1,2,4,4] x, {listed}) => (y) <float[3,2,1,1] w, float[3] b> {{ {body} }}"
    result = qopt.rewrite(model(text), "tidl")
    assert ops(result.model)[-1] == "Conv"
    (conv,) = (node for node in result.report.after.cpu_nodes if node.op == "Conv")
    assert {attempt.needs for attempt in conv.tried} == {"--enable freeze_defaults"}
    assert ops(qopt.rewrite(result.model, enable="freeze_defaults").model) == ["Conv"]


def test_before_ir_4_listed_weights_are_constants():
    original = model(
        "(float[1,2,4,4] x, float[3,2,1,1] w) => (y) <float[3,2,1,1] w> { y = Conv(x, w) }", 9
    )
    original.ir_version = 3
    result = qopt.rewrite(original, "tidl")
    onnx.checker.check_model(result.model)
    assert (result.report.ok, result.report.verification.status) == (True, "equal")


def test_custom_operators_and_control_flow_pass_through():
    original = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 13, "com.microsoft" : 1]>
        g (float[2,4] x, bool c) => (float[2,4] y) <float[2,4] f> {
            f = com.microsoft.QuickGelu<alpha=1.5>(x) d = Sub(f, x)
            y = If(c) <then_branch = t () => (float[2,4] p) { p = Neg(d) },
                       else_branch = e () => (float[2,4] q) { q = Sub(d, x) }> }""")
    result = rewritten(original).model
    assert ops(result) == ["QuickGelu", "Mul", "Add", "If"]
    assert result.graph.node[0] == original.graph.node[0]
    assert {a.name: a.g for a in result.graph.node[-1].attribute} == {
        a.name: a.g for a in original.graph.node[-1].attribute
    }


def test_pool_on_whose_size_onnx_and_onnxruntime_disagree_is_left_alone():
    window = "kernel_shape=[2,2], dilations=[3,1]"
    original = model(
        f'(float[1,3,4,8] x) => (y) {{ y = MaxPool<auto_pad="SAME_LOWER", {window}>(x) }}'
    )
    result = qopt.rewrite(original, "tidl", verify=False).model
    assert ops(result) == ["MaxPool"]
    assert_equal(original, result)


def test_disabled_rule_is_not_used():
    text = "(float[4] a, float[4] b) => (y) { y = Sub(a, b) }"
    assert "sub_as_add" in fired(rewritten(model(text)))
    assert ops(rewritten(model(text), disable="sub_as_add").model) == ["Sub"]


def test_long_chain_needs_no_recursion():
    steps = " ".join(f"t{i + 1} = {'Identity' if i % 2 else 'Tanh'}(t{i})" for i in range(3000))
    assert len(rewritten(model(f"(float[4] t0) => (t3000) {{ {steps} }}")).model.graph.node) == 1500


def test_enabled_rule_is_not_undone_to_please_the_target():
    text = "(float[4,8] x) => (y) { h = HardSigmoid<alpha=0.1666667>(x) y = Mul(h, x) }"
    result = rewritten(model(text), sdk="10.0", enable="hard_swish_from_hard_sigmoid")
    assert ops(result.model) == ["HardSwish"]
    assert not result.report.ok

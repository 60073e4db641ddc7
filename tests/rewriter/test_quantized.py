"""Q/DQ pairs stay whole and in the right places, or the rule declines."""

import numpy as np
import pytest
from oracle import feeds_for, model, ops, rewritten, run

import qopt

PAIRS = ("QuantizeLinear", "DequantizeLinear")
NUMBERS = "float s={0.03}, uint8 z={120}, float t={0.11}, int8 u={-3}"


def quantized(shape, node, weights=""):
    return model(
        f"""(float[{shape}] x) => (y) <{NUMBERS}{weights}> {{
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) {node}
        r = QuantizeLinear(f, t, u) y = DequantizeLinear(r, t, u) }}""",
        13,
    )


def assert_every_layer_is_between_pairs(proto):
    made_by = {node.output[0]: node.op_type for node in proto.graph.node}
    for node in (node for node in proto.graph.node if node.op_type not in PAIRS):
        assert made_by[node.input[0]] == "DequantizeLinear"
        assert {n.op_type for n in proto.graph.node if node.output[0] in n.input} == {
            "QuantizeLinear"
        }


@pytest.mark.parametrize(
    ("shape", "node", "weights"),
    [
        ("1,2,9,9", "f = MaxPool<kernel_shape=[7,7], pads=[3,3,3,3]>(d)", ""),
        (
            "1,2,9,9",
            "f = Slice(d, a, b, c)",
            ", int64[2] a={1,2}, int64[2] b={5,7}, int64[2] c={2,3}",
        ),
        ("1,4,3,3", "f = Softmax<axis=1>(d)", ""),
        ("1,2,40,40", "f = GlobalAveragePool(d)", ""),
        (
            "1,2,9",
            "w = DequantizeLinear<axis=0>(v, p) f = Conv(d, w)",
            ", int8[3,2,3] v, float[3] p={0.01,0.02,0.015}",
        ),
    ],
)
def test_rewritten_quantized_node_keeps_every_tensor_quantized(shape, node, weights):
    original = quantized(shape, node, weights)
    result = rewritten(original)
    assert result.report.ok
    assert_every_layer_is_between_pairs(result.model)
    feeds = feeds_for(original, seed=2)
    np.testing.assert_array_equal(run(result.model, feeds), run(original, feeds))
    assert qopt.rewrite(result.model).model == result.model
    assert qopt.verify(original, result.model).status == "equal"


def test_only_a_tie_may_round_the_other_way():
    # Means of four codes on the same grid lie half-way between two codes one time in four.
    def pooled(factor):
        return model(f"""(float[1,4,16,16] x) => (y) <float s={{0.03}}, float c={{{factor}}}> {{
            q = QuantizeLinear(x, s) d = DequantizeLinear(q, s)
            p{len(factor)} = AveragePool<kernel_shape=[2,2], strides=[2,2]>(d)
            m{len(factor)} = Mul(p{len(factor)}, c) y = QuantizeLinear(m{len(factor)}, s) }}""")

    original, nudged = pooled("1"), pooled("1.000001")
    feeds = feeds_for(original)
    assert not np.array_equal(run(original, feeds), run(nudged, feeds))
    assert qopt.verify(original, nudged).ok
    assert not qopt.verify(original, pooled("1.01")).ok


def test_rule_declines_where_a_new_tensor_would_have_no_range():
    result = rewritten(quantized("2,8", "f = Softsign(d)"))
    assert ops(result.model).count("Softsign") == 1
    (node,) = result.report.after.cpu_nodes
    assert any("no range" in attempt.needs for attempt in node.tried)


def test_quantized_weights_count_as_constants_and_are_never_folded_into():
    node = "w = DequantizeLinear(v, s) c = Conv(d, w) f = Mul(c, t)"
    original = quantized("1,2,5,5", node, ", int8[3,2,3,3] v")
    assert qopt.check(original, "tidl").ok
    assert ops(rewritten(original).model) == ops(original)


def test_fused_pattern_is_seen_through_its_pairs():
    def pair(name):
        return f"{name}q = QuantizeLinear({name}, s, z) {name}d = DequantizeLinear({name}q, s, z)"

    node = f"""i = Div(d, root) {pair("i")} e = Erf(id) {pair("e")} k = DequantizeLinear(full, step)
        a = Add(ed, k) {pair("a")} m = Mul(d, ad) {pair("m")} f = Mul(md, half)"""
    weights = (
        ", float root={1.4142135}, uint8 full={255}, float step={0.003921569}, float half={0.5}"
    )
    assert qopt.check(quantized("2,8", node, weights), "tidl").ok

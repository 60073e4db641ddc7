"""Spellings from common exporters that must reach the NPU, and those that must not."""

import numpy as np
import onnx
import pytest
from oracle import feeds_for, fired, model, ops, rewritten, run

import qopt

ATTENTION = """(float[1,4,8] q, float[1,8,4] k, int64[1,4] mask) => (y)
    <bool[4,4] causal={{1,0,0,0,1,1,0,0,1,1,1,0,1,1,1,1}}, int64[3] row={{1,1,4}}, int64[3] all={{1,4,4}},
     float o={{0}}, float low={{{low}}}, float[1,4,4] bias> {{
    flags = Cast<to=9>(mask) keys = Reshape(flags, row) p = MatMul(q, k) {mask}
    s = Softmax(a) n = IsNaN(s) g = Where(n, o, s) y = MatMul(g, q) }}"""
MASKS = {
    "padding": "m = Where(keys, o, low) a = Add(p, m)",
    "causal and padding": "both = And(causal, keys) m = Where(both, o, low) a = Add(p, m)",
    "position bias": "e = Expand(keys, all) m = Where(e, bias, low) a = Add(p, m)",
    "masked fill": "hide = Not(keys) a = Where(hide, low, p)",
    "compared": "none = Constant<value_int=0>() hide = Equal(mask, none) a = Where(hide, low, p)",
    "causal": "a = Where(causal, p, low)",
}


def left(result):
    return sorted(node.op for node in result.report.after.cpu_nodes)


@pytest.mark.parametrize("mask", [[1, 1, 0, 0], [0, 0, 7, -1], [0, 0, 0, 0]])
@pytest.mark.parametrize("low", ["-inf", "-3.4e38"])
@pytest.mark.parametrize("spelling", MASKS)
def test_masked_attention_is_equal_even_where_a_row_is_masked_whole(spelling, low, mask):
    original = model(ATTENTION.format(mask=MASKS[spelling], low=low))
    feeds = feeds_for(original) | {"mask": np.array([mask])}
    assert left(rewritten(original, feeds=feeds)) == []


def test_every_layer_loses_the_guard_of_a_shared_mask():
    layer = "p{0} = MatMul({1}, k) a{0} = Add(p{0}, m) s{0} = Softmax(a{0}) n{0} = IsNaN(s{0}) g{0} = Where(n{0}, o, s{0}) {2} = MatMul(g{0}, {1})"
    original = model(
        f"""(float[4,8] q, float[8,4] k, int64[4] mask) => (y) <float o={{0}}, float low={{-inf}}> {{
        flags = Cast<to=9>(mask) m = Where(flags, o, low) {layer.format(1, "q", "h")} {layer.format(2, "h", "y")} }}"""
    )
    assert left(rewritten(original)) == []


def one_hot(count):
    classes = ",".join(map(str, range(count)))
    return model(
        f"""(int64[{count},1] x) => (y) <int64[{count}] k={{{classes}}}>
        {{ e = Equal(x, k) c = Cast<to=1>(e) y = Relu(c) }}"""
    )


def with_8_bit_tensors(proto, feeds):
    """Run node by node, with each float tensor rounded to 127 steps on either side of zero."""

    def rounded(x):
        step = np.abs(x).max() / 127 or 1
        return np.asarray(np.round(x / step) * step, x.dtype) if x.dtype.kind == "f" else x

    tensors = feeds | {t.name: onnx.numpy_helper.to_array(t) for t in proto.graph.initializer}
    for node in proto.graph.node:
        given = {name: rounded(tensors[name]) for name in node.input}
        constants = [onnx.numpy_helper.from_array(x, name) for name, x in given.items()]
        graph = onnx.helper.make_graph(
            [node], "one", [], [onnx.ValueInfoProto(name=node.output[0])], constants
        )
        alone = onnx.helper.make_model(graph, opset_imports=proto.opset_import, ir_version=8)
        (tensors[node.output[0]],) = run(alone, {})
    return tensors["y"]


@pytest.mark.parametrize("count", [2, 5, 11, 15, 16, 17])
def test_small_one_hot_survives_8_bits(count):
    feeds = {"x": np.arange(count)[:, None]}
    result = rewritten(one_hot(count), feeds=feeds)
    assert left(result) == []
    assert "compared_integers" in [risk.rule for risk in result.report.after.warnings]
    np.testing.assert_allclose(with_8_bit_tensors(result.model, feeds), np.eye(count), atol=0.01)


def test_one_hot_marks_nothing_for_a_number_outside_its_classes():
    feeds = {"x": np.array([[-1], [4], [2**62], [-(2**62)]])}
    assert not run(rewritten(one_hot(4), feeds=feeds).model, feeds)[0].any()


def test_one_hot_of_bytes_stays_on_the_cpu():
    assert left(rewritten(one_hot(256))) == ["Cast", "Equal"]


def test_token_numbers_are_ranked_on_the_cpu_and_the_token_is_picked_on_the_npu():
    original = model(
        """(int64[1,5] ids, float[1,5,4] x) => (y) <int64[1,1] o={0}> {
        i = ArgMax<axis=1>(ids) c = Concat<axis=1>(o, i) r = Relu(x) y = GatherND(r, c) }"""
    )
    assert left(rewritten(original)) == ["ArgMax"]


def test_floor_division_of_ranked_indices_is_a_plain_one():
    original = model(
        """(float[1,12] x) => (y) <int64[1] k={5}, int64 o={0}, int64 n={3}> {
        v, i = TopK(x, k) m = Mod(i, n) below = Less(i, o) rest = Cast<to=9>(m) both = And(below, rest)
        down = Cast<to=7>(both) q = Div(i, n) y = Sub(q, down) }"""
    )
    assert left(rewritten(original)) == ["Div"]


def test_division_gives_zero_only_for_a_zero_divisor():
    original = model(
        "(float[5] x, float[5] d) => (y) <float o={0}> { e = Equal(d, o) q = Div(x, d) y = Where(e, o, q) }"
    )
    feeds = {"x": np.float32([1e9, 0, 3, 3, 1e30]), "d": np.float32([0, -0.0, 1e-20, -7, 1e30])}
    result = rewritten(original, feeds=feeds)
    assert left(result) == []
    np.testing.assert_array_equal(run(result.model, feeds), run(original, feeds))


@pytest.mark.parametrize("stride", [1, 2, 8])
def test_long_filter_is_one_conv(stride):
    text = f"(float[1,1,1,700] x) => (y) <float[4,1,1,256] w> {{ y = Conv<strides=[1,{stride}], pads=[0,9,0,300]>(x, w) }}"
    result = rewritten(model(text))
    assert (left(result), ops(result.model).count("Conv")) == ([], 1)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_unrolled_cells_share_their_weights(op, gates):
    size = 32 * gates
    text = f"(float[6,1,32] x) => (y) <float[1,{size},32] w, float[1,{size},32] r> {{ y = {op}<hidden_size=32>(x, w, r) }}"
    original = model(text)
    result = rewritten(original)
    assert left(result) == []
    assert sum(np.prod(t.dims) for t in result.model.graph.initializer) < 2.2 * size * 32


def test_convnext_block_parses_for_hailo():
    original = model(
        """(float[1,8,6,6] x) => (y) <float[8,1,3,3] k, float[8] g, float[8,32] w, float[32] b, float[32,8] v,
        float[8] c, float r={1.4142135}, float one={1}, float half={0.5}> {
        near = Conv<group=8, pads=[1,1,1,1]>(x, k) t = Transpose<perm=[0,2,3,1]>(near) l = LayerNormalization(t, g, c)
        m = MatMul(l, w) h = Add(b, m) d = Div(h, r) e = Erf(d) a = Add(e, one) p = Mul(h, a) gelu = Mul(p, half)
        n = MatMul(gelu, v) o = Add(n, c) s = Mul(o, g) u = Transpose<perm=[0,3,1,2]>(s) y = Add(u, x) }"""
    )
    assert left(rewritten(original, "hailo")) == []


def test_no_finite_number_is_close_to_infinity(tmp_path):
    rules = tmp_path / "own.rules"
    rules.write_text(
        "@simplify\ndef no_floor(y=Max(x, c)):\n    require(close(c, -inf))\n    return x\n"
    )
    for floor, drops in [("-inf", True), ("0.5", False)]:
        text = f"(float[4] x) => (y) <float c={{{floor}}}> {{ m = Max(x, c) y = Tanh(m) }}"
        result = qopt.rewrite(model(text), "tidl", rules=rules, verify=False)
        assert ("no_floor" in fired(result)) == drops

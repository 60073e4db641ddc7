"""What is found out about one node is reused for its like, and for nothing else."""

from itertools import count

import onnx
import pytest
from oracle import fired, model, ops, rewritten

import qopt
from qopt.graph.load import load
from qopt.graph.save import to_model
from qopt.graph.source import Source
from qopt.rewriter import blueprints, sweep
from qopt.rewriter.workspace import Workspace
from qopt.rulelang.examples import examples, model_from_text
from qopt.rulelang.library import shipped_rules
from qopt.rulelang.rule import Rule
from qopt.targets import judge
from qopt.targets.target import load_target, no_target


def remember_nothing(patch):
    """Every evaluation seems to have read more than forms."""
    for module in (blueprints, sweep, judge):
        patch.setattr(module, "reads_beyond_forms", count().__next__)


def side_by_side(texts, opset):
    """One model with each of the graphs twice, on different random weights."""
    whole = onnx.helper.make_model(
        onnx.GraphProto(name="all"), opset_imports=[onnx.helper.make_opsetid("", opset)]
    )
    for seed, text in enumerate(texts * 2):
        part = model_from_text(text, opset, seed).graph
        whole.graph.MergeFrom(onnx.compose.add_prefix_graph(part, f"{seed}/"))
    return whole


def test_each_shipped_rule_gives_the_same_bytes_with_and_without_blueprints(monkeypatch):
    def applied(rule, proto):
        graph = load(Source(proto))
        sweep.Sweep(Workspace(graph, no_target()), [rule], forced=True).run(graph.ordered())
        return to_model(graph).SerializeToString()

    cases = []
    for rule in shipped_rules():
        by_opset = {}
        for example in examples(rule):
            by_opset.setdefault(int(example.settings.get("opset", 18)), []).append(example.text)
        cases += [(rule, side_by_side(texts, opset)) for opset, texts in by_opset.items()]
    followed, follow = [], blueprints._follow
    monkeypatch.setattr(blueprints, "_follow", lambda *given: followed.append(1) or follow(*given))
    quick = [applied(*case) for case in cases]
    assert len(followed) > 100
    remember_nothing(monkeypatch)
    followed.clear()
    assert [c[0].name for c, known in zip(cases, quick, strict=True) if applied(*c) != known] == []
    assert not followed


def blocks(repeats):
    body = "".join(
        f"m{i} = MatMul(x{i}, w{i}) a{i} = Add(m{i}, b{i}) p{i} = Pad(a{i}, pads) "
        f"g{i} = Sigmoid(p{i}) s{i} = Slice(g{i}, starts, ends, axes) x{i + 1} = Sub(s{i}, x{i}) "
        for i in range(repeats)
    )
    weights = "".join(f", float[6,6] w{i}, float[6] b{i}" for i in range(repeats))
    return model(
        f"""(float[4,6] x0) => (float[4,6] x{repeats}) <int64[4] pads = {{1,1,0,0}},
        int64[2] starts = {{1,1}}, int64[2] ends = {{5,7}}, int64[2] axes = {{0,1}} {weights}>
        {{ {body} }}""",
        opset=17,
    )


@pytest.mark.parametrize("target", [target.name for target in qopt.list_targets()])
def test_repeated_blocks_give_the_same_model_and_report_without_any_memory(target, monkeypatch):
    quick = rewritten(blocks(5), target)
    remember_nothing(monkeypatch)
    slow = qopt.rewrite(blocks(5), target, verify=False)
    assert (quick.model, quick.report) == (slow.model, slow.report)


def test_a_rule_that_builds_is_evaluated_no_more_often_in_a_longer_model(monkeypatch):
    names, evaluate = [], Rule.evaluate
    monkeypatch.setattr(Rule, "evaluate", lambda r, *a: names.append(r.name) or evaluate(r, *a))
    counts = []
    for repeats in (4, 12):
        names.clear()
        assert "slice_per_axis" in fired(rewritten(blocks(repeats)))
        counts.append([names.count(name) for name in ("slice_per_axis", "matmul_add_to_gemm")])
    assert counts[0] == counts[1]


def test_one_form_with_other_numbers_is_matched_anew():
    result = rewritten(
        model("""(float[2,3] x) => (float[2,3] y) <float two = {2}, float one = {1}> {
            a = Relu(x) b = Pow(a, two) c = Relu(b) d = Pow(c, one) e = Tanh(d) y = Pow(e, two) }""")
    )
    assert ops(result.model).count("Pow") == 2


def test_one_form_with_other_indices_is_built_anew():
    rewritten(
        model("""(float[1,4,6,6] x) => (float[1,2,6,6] a, float[1,2,6,6] b)
            <int64[2] i = {0,3}, int64[2] j = {2,1}> {
            a = Gather<axis=1>(x, i) b = Gather<axis=1>(x, j) }"""),
        enable=["gather_to_slices"],
    )


def test_a_tensor_that_is_read_twice_is_another_context(tmp_path):
    (tmp_path / "own.rules").write_text(
        "@simplify\ndef silu_of_one(y=Mul(x, Sigmoid(x))):\n    return Div(x, Add(Exp(Neg(x)), 1))\n"
    )
    result = rewritten(
        model("""(float[2,3] x) => (float[2,3] y, float[2,3] z) {
            a = Relu(x) b = Relu(a) c = Relu(b) s = Sigmoid(b) y = Mul(a, s) t = Sigmoid(c) z = Mul(c, t) }"""),
        rules=[tmp_path / "own.rules"],
        disable=[rule.name for rule in shipped_rules() if rule.kind == "simplify"],
    )
    assert [(use.rule, use.count) for use in result.report.rules] == [("silu_of_one", 1)]


def target_of(folder, rules):
    (folder / "target.toml").write_text("format = 1\n")
    (folder / "accept.rules").write_text(rules)
    return folder


@pytest.mark.parametrize(
    ("rules", "rejected"),
    [
        ("@limit\ndef a(y=Neg(x)):\n    require(not x.is_input)\n", ["a"]),
        ("@limit\ndef a(y=Neg(x)):\n    require(not y.is_output)\n", ["y"]),
        ("@limit\ndef a(y=Neg(x)):\n    require(x.op != Abs)\n", ["e"]),
        ("@limit\ndef a(y=Neg(Abs(x))):\n    require(False)\n", ["e"]),
        ("@limit\ndef a(y=Neg(x)):\n    require('alpha' not in x.written)\n", ["y"]),
    ],
)
def test_a_verdict_that_rests_on_neighbours_holds_for_its_node_alone(tmp_path, rules, rejected):
    chain = model("""(float[2] x) => (float[2] y) {
        a = Neg(x) b = Neg(a) c = Neg(b) d = Abs(c) e = Neg(d) f = Elu<alpha=2.0>(e) y = Neg(f) }""")
    takes_all = "@accept\ndef everything(y=ANY(*inputs, **rest)):\n    pass\n"
    report = qopt.check(chain, target_of(tmp_path, takes_all + rules))
    assert [node.name for node in report.cpu_nodes] == rejected


def test_each_rejected_node_is_explained_by_its_own_numbers(tmp_path):
    rules = "@accept\ndef add(y=Add(x, c)):\n    require(x.rank == 4 and c.value > 0)\n"
    chain = model(
        "(float[2] x) => (float[2] y) <float p = {1}, float q = {2}, float r = {3}> "
        "{ a = Add(x, p) b = Add(a, q) y = Add(b, r) }"
    )
    report = qopt.check(chain, target_of(tmp_path, rules))
    assert [node.found[-1] for node in report.cpu_nodes] == ["1", "2", "3"]


def test_two_pairs_on_one_tensor_are_another_form_than_pairs_on_two(tmp_path):
    rules = (
        "@accept\ndef everything(y=ANY(*inputs, **rest)):\n    pass\n"
        "@limit\ndef square(y=Mul(x, x)):\n    require(False)\n"
    )
    pairs = "".join(
        f"q{name} = QuantizeLinear({x}, s) {name} = DequantizeLinear(q{name}, s) "
        for name, x in zip("abcd", "xzxx", strict=True)
    )
    products = model(
        f"(float[2] x, float[2] z) => (u, y) <float s = {{0.1}}> {{ {pairs} u = Mul(a, b) y = Mul(c, d) }}"
    )
    report = qopt.check(products, target_of(tmp_path, rules))
    assert [node.name for node in report.cpu_nodes] == ["y"]


def test_a_verdict_on_what_lies_upstream_follows_changes_there(tmp_path):
    rules = (
        "@accept\ndef everything(y=ANY(*inputs, **rest)):\n    pass\n"
        "@limit\ndef a(y=Neg(x)):\n    require(upstream(x, Abs)[0].is_input)\n"
    )
    graph = load(Source(model("(float[2] x) => (y) { a = Relu(x) b = Abs(a) y = Neg(b) }")))
    judging = judge.Judge(graph, load_target(target_of(tmp_path, rules)))
    _, middle, last = graph.ordered()
    assert judging.rejects(last)
    graph.assign(middle, inputs=graph.inputs)
    assert not judging.rejects(last)

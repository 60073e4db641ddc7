"""Verdicts, partitions and the choice of target."""

import pytest
from oracle import model

import qopt

RELU = "(float[4] x) => (y) { y = Relu(x) }"


def chain(*steps):
    nodes = " ".join(f"t{i + 1} = {step}(t{i})" for i, step in enumerate(steps))
    return model(f"(float[2,4] t0) => (t{len(steps)}) {{ {nodes} }}")


def test_report_gives_limit_value_subgraphs_and_share():
    report = qopt.check(
        model("""(float[1,2,10,10] x) => (y) <float[3,2,1,1] a, float[1,3,9,9] b> {
        c = Conv(x, a) [big] d = Conv(c, b) y = Relu(d) }"""),
        "tidl",
    )
    (node,) = report.cpu_nodes
    assert (node.name, node.op, node.rule) == ("big", "Conv", "conv")
    assert "kernel = [9, 9]" in node.found
    assert (report.ok, report.subgraphs, report.npu_macs, report.macs) == (
        False,
        2,
        600,
        600 + 4 * 243,
    )


@pytest.mark.parametrize(
    ("nodes", "subgraphs"),
    [
        ("a = Relu(x) b = Sign(x) y = Add(a, b)", 1),  # the CPU node can run first
        ("a = Relu(x) b = Sign(a) y = Add(a, b)", 2),  # a path leaves and comes back
        ("a = Relu(x) b = Sign(a) c = Tanh(x) y = Add(c, b)", 2),
        ("a = Relu(x) b = Sign(a) c = Tanh(b) d = Sign(c) y = Add(a, d)", 3),
        ("y = Sign(x)", 0),
    ],
)
def test_subgraphs_are_convex_and_few(nodes, subgraphs):
    assert qopt.check(model(f"(float[4] x) => (y) {{ {nodes} }}"), "tidl").subgraphs == subgraphs


def test_group_that_only_reshapes_is_not_offloaded():
    report = qopt.check(chain("Sign", "Flatten<axis=0>", "Sign"), "tidl")
    assert (report.npu_nodes, report.subgraphs) == (0, 0)


def test_node_whose_scalar_leaves_its_subgraph_is_not_offloaded():
    report = qopt.check(model("(float[1] x) => (y) { r = Relu(x) y = Squeeze(r) }"), "tidl")
    assert [node.op for node in report.cpu_nodes] == ["Squeeze"]


@pytest.mark.parametrize(
    ("steps", "warnings"),
    [
        (["Relu", "Sign"] * 16, []),
        (["Relu", "Sign"] * 17, ["too_many_subgraphs"]),
        (["Relu"] * 864, []),
        (["Relu"] * 865, ["too_many_nodes"]),
    ],
)
def test_warns_above_the_subgraph_and_node_limits(steps, warnings):
    assert [risk.rule for risk in qopt.check(chain(*steps), "tidl").warnings] == warnings


def test_limit_that_holds_at_any_size_rejects_a_node_with_free_dimensions():
    text = "(float[N,2,H,W] x) => (y, z) { y = MaxPool<kernel_shape=[5,5]>(x) z = GlobalAveragePool(x) }"
    assert [node.status for node in qopt.check(model(text), "tidl").cpu_nodes] == [
        "rejected",
        "unknown",
    ]


def test_layers_of_one_form_are_judged_by_their_own_numbers():
    text = """(float[4] x) => (y, z) <float a={0}, float b={1}> { y = Clip(x, a) z = Clip(x, b) }"""
    assert [node.name for node in qopt.check(model(text), "tidl").cpu_nodes] == ["z"]


def test_variable_div_on_sdk_10_1_is_whole_with_a_warning():
    original = model("(float[4] a, float[4] b) => (y) { y = Div(a, b) }")
    report = qopt.rewrite(original, "tidl", sdk="10.1", soc="AM62A").report
    (risk,) = report.after.warnings
    assert (report.ok, risk.rule) == (True, "division_by_reciprocal")
    assert "16 bits" in risk.remedy


def test_every_warning_has_a_remedy_and_every_limit_a_source():
    rules = qopt.list_rules("tidl")
    assert {"accept", "limit", "warn"} <= {rule.kind for rule in rules}
    for rule in rules:
        assert rule.kind != "warn" or "\nRemedy:" in rule.doc, rule.name
        assert rule.kind not in ("accept", "limit", "warn") or "\nSource:" in rule.doc, rule.name


@pytest.mark.parametrize(
    ("sdk", "soc", "expected"),
    [
        (None, None, ("11.0", "AM68A", ["sdk", "soc"])),
        (None, "am62a", ("11.1", "AM62A", ["sdk"])),
        ("10_01", "j721e", ("10.1", "TDA4VM", [])),
        ("10.01.00.04", None, ("10.1", "AM68A", ["soc"])),
        ("11", None, ("11.0", "AM68A", ["soc"])),
    ],
)
def test_sdk_and_soc_in_their_usual_spellings(sdk, soc, expected):
    target = qopt.check(model(RELU), "TIDL", sdk=sdk, soc=soc).target
    assert (target.sdk, target.soc, target.assumed) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "no target is given"),
        ({"target": "tidl", "sdk": "9.2"}, "choose from 10.0, 10.1, 11.0, 11.1, 11.2"),
        ({"target": "tidl", "soc": "AM63A"}, "did you mean"),
        ({"target": "tidl", "sdk": "11.0", "soc": "AM62A"}, "not released for AM62A"),
    ],
)
def test_unknown_chip_is_refused(options, message):
    with pytest.raises(qopt.QoptError, match=message):
        qopt.check(model(RELU), **options)

"""Hold the rvc4 target to Qualcomm's compiler and emulator. `make test-qnn` runs this file."""

import json
import re
from functools import cache

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from oracle import feeds_for, model, rewritten, run
from qnn_cases import GROUPS

import qopt
from qopt.cli import main
from qopt.vendors.qualcomm.session import open_session, refused_nodes

CASES = list(dict.fromkeys(case for group in GROUPS for case in group()))
WRONG_VALUES = {r.name for r in qopt.list_rules("rvc4") if (r.file or "").endswith("wrong.rules")}


def emulated(proto):
    """The session, if the compiler takes the whole model."""
    try:
        opened = open_session(proto.SerializeToString())
    except Exception:
        return None
    return None if refused_nodes(opened) else opened


def inputs_for(proto):
    feeds = feeds_for(proto)
    random = np.random.default_rng(0)
    for name, given in feeds.items():
        if given.dtype.kind in "iu" and name != "i":  # indices stay within any axis
            feeds[name] = random.integers(1, 100, given.shape).astype(given.dtype)
        elif proto.graph.node[0].op_type == "Tan":  # float16 cannot resolve its poles
            feeds[name] = np.tanh(given)
    return feeds


def computes_rightly(opened, original):
    """To within float16, or a step of quantization; wrong modes miss by far more."""
    feeds = inputs_for(original)
    if any(node.op_type == "Cast" for node in original.graph.node):
        feeds = {k: np.asarray(np.round(abs(1.0 * v)) % 6, v.dtype) for k, v in feeds.items()}
    quantized = original.graph.node[-1].op_type == "QuantizeLinear"
    for actual, expected in zip(opened.run(None, feeds), run(original, feeds), strict=True):
        actual, expected = np.float64(actual), np.float64(expected)
        in_range = np.abs(expected) < 1e4
        near = np.isclose(actual, expected, rtol=0.03, atol=1 if quantized else 0.03)[in_range]
        if near.size and near.mean() < 0.98:
            return False
    return True


def runs_on_the_cpu(proto):
    try:
        run(proto, inputs_for(proto))
    except Exception:
        return False
    return True


@cache
def refusing_rules(text, opset):
    return {node.rule for node in qopt.check(model(text, opset), "rvc4").cpu_nodes}


@cache
def outcome(text, opset):
    """The rules that refuse the model, and what the compiler makes of it."""
    proto, refusing = model(text, opset), refusing_rules(text, opset)
    opened = emulated(proto)
    if opened is None:
        return refusing, "refused"
    right = not runs_on_the_cpu(proto) or computes_rightly(opened, proto)
    return refusing, "right" if right else "wrong"


@pytest.mark.parametrize(("text", "opset"), CASES)
def test_our_verdict_is_the_compilers(text, opset):
    refusing, found = outcome(text, opset)
    if not refusing:
        assert found == "right"
    elif refusing <= WRONG_VALUES:
        # Such a limit covers a whole family, of which some members come out right by chance.
        assert "wrong" in [outcome(*case)[1] for case in CASES if refusing_rules(*case) & refusing]
    else:
        assert found == "refused"


@pytest.mark.parametrize("rule", sorted(WRONG_VALUES))
def test_each_limit_beyond_the_compilers_guards_against_wrong_values(rule):
    assert ({rule}, "wrong") in [outcome(*case) for case in CASES if rule in refusing_rules(*case)]


def test_each_rule_is_probed_from_its_refusing_side():
    judging = {r.name for r in qopt.list_rules("rvc4") if r.kind in ("accept", "limit")}
    met = {rule for case in CASES for rule in refusing_rules(*case)}
    # Their parts are refused by others.
    assert judging - met == {"fused_gelu", "fused_layer_norm", "fused_rms_norm", "quantization"}


def multiplies_between_rank_5_transposes(proto):
    nodes = proto.graph.node
    wide = [n for n in nodes if n.op_type == "Transpose" and len(n.attribute[0].ints) == 5]
    return len(wide) > 1 and any(node.op_type == "MatMul" for node in nodes)


@pytest.mark.parametrize(
    ("text", "opset"), [c for c in CASES if refusing_rules(*c) and runs_on_the_cpu(model(*c))]
)
def test_what_rewrite_makes_is_equal_and_if_accepted_compiles_and_is_right(text, opset):
    original = model(text, opset)
    result = rewritten(original, "rvc4", inputs_for(original))
    if result.report.ok and len(result.model.graph.node):
        opened = emulated(result.model)
        assert opened is not None
        if multiplies_between_rank_5_transposes(result.model):
            pytest.skip("it compiles, but the emulator then crashes; see docs/rvc4.md")
        assert computes_rightly(opened, original)


@pytest.mark.parametrize(("factor", "warned"), [(60000, False), (1000000, True)])
def test_a_constant_is_warned_of_where_float16_cuts_it_down(factor, warned):
    scaled = model(f"(float[2] x) => (y) <float c={{{factor}}}> {{ y = Mul(x, c) }}")
    (found,) = emulated(scaled).run(None, {"x": np.float32([0.01, 0.02])})
    assert np.allclose(found, [0.01 * factor, 0.02 * factor], rtol=0.01) != warned
    assert bool(qopt.check(scaled, "rvc4").warnings) == warned


def test_two_byte_warning_states_what_the_emulator_returns():
    depth = model("(float[1,1,256,256] depth) => (y) { y = Identity(depth) }")
    result = qopt.rewrite(depth, "rvc4", two_bytes="depth")
    frame = np.arange(65536, dtype="<u2").reshape(1, 1, 256, 256)
    (back,) = emulated(result.model).run(None, {"depth": frame.view(np.uint8)})
    error = np.abs(back.round() - frame).ravel()
    (warning,) = result.report.after.warnings
    stated = re.search(r"up to (\S+)\. .* (\S+) of the 65,536 .* than (\d+)", warning.message)
    measured = [np.flatnonzero(error)[0] - 1, (error == 0).sum(), error.max()]
    assert [int(figure.replace(",", "")) for figure in stated.groups()] == measured


def check_with_compiler(tmp_path, text, *options):
    onnx.save(model(text), tmp_path / "model.onnx")
    command = ["check", str(tmp_path / "model.onnx"), "-t", "rvc4", "--compiler", *options]
    return CliRunner().invoke(main, command)


def test_command_names_the_refused_node_though_names_repeat(tmp_path):
    text = """(float[1,3,8,8] x) => (y) <float[3,3,3,3] w> {
        [same] c = Conv(x, w) [lone] e = Erf(c) [same] y = Relu(e) }"""
    done = check_with_compiler(tmp_path, text, "--json")
    verdict = json.loads(done.stdout)["compiler"]
    assert (done.exit_code, verdict["refused"], verdict["disputed"]) == (1, ["lone"], [])


def test_command_says_that_the_compiler_takes_a_model_and_keeps_its_chatter_out(tmp_path, capfd):
    done = check_with_compiler(tmp_path, "(float[1,8] x) => (y) { y = Relu(x) }")
    assert (done.exit_code, "compiler accepts every node" in done.stdout) == (0, True)
    assert capfd.readouterr() == ("", "")


def test_command_reports_a_compiler_that_gives_up(tmp_path):
    text = "(float[1,2,4,4,4] x) => (y) <float[2,2,2,2,2] w> { y = Conv<dilations=[2,2,2]>(x, w) }"
    done = check_with_compiler(tmp_path, text)
    assert (done.exit_code, "compiler failed on the model" in done.stdout) == (1, True)


@pytest.mark.parametrize("indices", ["a = ArgMax<axis=2>(x)", "v, a = TopK(x, k)"])
def test_command_survives_a_crash_of_the_compiler(tmp_path, indices):
    text = f"""(float[12,4,2] x) => (y) <int64[5] s={{2,2,3,4,1}}, int64[1] k={{1}}> {{
        {indices} y = Reshape(a, s) }}"""
    report = json.loads(check_with_compiler(tmp_path, text, "--json").stdout)
    assert "crashed" in report["compiler"]["error"]
    assert [node["op"] for node in report["cpu_nodes"]] == ["Reshape"]


def test_command_shows_where_the_rules_are_stricter(tmp_path):
    text = "(float[4,1] x) => (y) { [odd] y = LogSoftmax(x) }"
    verdict = json.loads(check_with_compiler(tmp_path, text, "--json").stdout)["compiler"]
    assert (verdict["ok"], verdict["disputed"]) == (True, ["odd"])

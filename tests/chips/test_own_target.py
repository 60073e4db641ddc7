"""Follow docs/targets.md, with its files and commands, in a folder outside the package."""

import re
import shlex
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner
from oracle import assert_equal, model, ops

import qopt
from qopt.cli import main
from qopt.targets import target

PAGE = (Path(__file__).parents[2] / "docs" / "targets.md").read_text()
MODEL = """(float[1,2,12,12] x) => (y) <float[2,2,3,3] w> {
    c = Conv(x, w) p = MaxPool<kernel_shape=[7,7], pads=[3,3,3,3]>(c) d = Sub(c, p) y = Tanh(d) }"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mychip").mkdir()
    for text, name in re.findall(r"```\w+\n(# (mychip/\S+)\n.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(text)


def append(name, text):
    path = Path("mychip", name)
    path.write_text(text + "\n" + (path.read_text() if path.exists() else ""))


def test_the_page_leads_to_a_working_target():
    original = model(MODEL)
    onnx.save(original, "model.onnx")
    commands = re.findall(r"^qopt (.*)", PAGE, re.MULTILINE)
    tested, checked, done = (CliRunner().invoke(main, shlex.split(line)) for line in commands)
    assert (tested.exit_code, checked.exit_code, done.exit_code) == (0, 1, 0)
    assert "accepts 1 of 4 nodes" in checked.stdout
    assert "warning[coarse_sigmoid]" in done.stdout
    written = onnx.load("out.onnx")
    assert (ops(written).count("MaxPool"), {"Sub", "Tanh"} & set(ops(written))) == (3, set())
    assert written.opset_import[0].version == 17
    assert_equal(original, written)


def test_the_page_lists_every_setting():
    settings = target._GENERAL | target._LIMITS | target._SOC_ONLY
    assert [key for key in settings if not re.search(rf"`\[?{key}\b", PAGE)] == []


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("target.toml", 'cpu_fallback = "no"', "true or false"),
        ("target.toml", 'vendor = "halo"', "did you mean 'hailo'"),
        ("cut.rules", "@cut\ndef head(y=Tanh(x)):\n    pass", "cut.rules:2: head returns nothing"),
        ("cut.rules", "@cut\ndef head(y=Tanh(x)):\n    return 3", "cut.rules:2: head returned 3"),
    ],
)
def test_a_mistake_in_the_folder_is_named(name, text, cause):
    append(name, text)
    with pytest.raises(qopt.QoptError, match=cause):
        qopt.check(model(MODEL), "mychip")


def test_a_quoted_format_is_not_taken_for_a_later_one():
    Path("mychip/target.toml").write_text('format = "1"')
    with pytest.raises(qopt.QoptError, match="format must be a whole number"):
        qopt.check(model(MODEL), "mychip")


def test_a_cut_rule_of_ones_own_decides_the_end_nodes():
    append("target.toml", "cpu_fallback = false")
    append("cut.rules", "@cut\ndef scores(y=Sigmoid(x)):\n    return x")
    original = model("(float[1,8] x) => (y) { [last] r = Relu(x) y = Sigmoid(r) }", opset=17)
    assert qopt.check(original, "mychip").cut.end_nodes == ["last"]


def test_the_examples_of_a_cut_rule_of_ones_own_are_run():
    append(
        "cut.rules",
        '''@cut
def scores(y=Sigmoid(x)):
    """End before a Sigmoid.

    fires: (float[4] x) => (y) { r = Relu(x) y = Sigmoid(r) }
    declines: (float[4] x) => (y) { y = Relu(x) }
    """
    return x''',
    )
    assert [result.problem for result in qopt.check_rules("mychip/cut.rules")] == [None, None]


@pytest.mark.parametrize(
    ("line", "message", "nearest"),
    [
        ('quantization.per_channel = ["Cnov"]', "per_channel: unknown layer 'Cnov'", "Conv"),
        ('quantization.fused = ["Conv Rleu"]', "unknown layer 'Rleu'", "Relu"),
        ('quantization.symmetric = ["Conv.otu"]', "unknown port 'Conv.otu'", "Conv.out"),
        ('quantization.signed = ["Relu.1"]', "unknown port 'Relu.1'", "Relu.0"),
        ("quantization.fixed_ranges.Sigmiod = [0, 1]", "unknown layer 'Sigmiod'", "Sigmoid"),
        ('quantization.arithmetic = "tdil"', "unknown arithmetic 'tdil'", "tidl"),
        ('never_alone = ["a.b.Own", "reshape"]', "unknown operator 'reshape'", "Reshape"),
        ('[soc.A]\n[soc.B]\nquantization.never_wide = ["Mvoe"]', "soc.B.quantization", "Move"),
    ],
)
def test_a_misspelt_name_is_refused_with_the_nearest(line, message, nearest):
    Path("mychip/target.toml").write_text(line)
    with pytest.raises(qopt.QoptError, match=message) as refusal:
        target.load_target("mychip")
    assert refusal.value.help == f"did you mean {nearest!r}?"


@pytest.mark.parametrize("body", ["y = Gemm(x, w, b)", "p = MatMul(x, w) y = Add(p, b)"])
def test_the_library_does_not_undo_a_users_preference(body):
    rule = "@prefer\ndef no_gemm(y=Gemm(x, w, b)):\n    return Add(MatMul(x, w), b)\n"
    Path("my.rules").write_text(rule)
    given = model(f"(float[2,8] x) => (y) <float[8,4] w, float[4] b> {{ {body} }}")
    result = qopt.rewrite(given, "tidl", rules=["my.rules"])
    assert ops(result.model) == ["MatMul", "Add"]
    assert qopt.rewrite(result.model, rules=["my.rules"]).model == result.model


def test_legalizing_does_not_undo_a_users_preference():
    Path("my.rules").write_text(
        "@prefer\ndef no_relu(y=Relu(x)):\n    return LeakyRelu(x, alpha=0.0)\n"
        "@legalize\ndef back(y=Sign(LeakyRelu(x, alpha=0.0))):\n    return Tanh(Mul(Relu(x), 1e30))\n"
    )
    given = model("(float[1,2,4,4] x) => (y) { r = Relu(x) y = Sign(r) }")
    result = qopt.rewrite(given, "tidl", rules=["my.rules"])
    assert ops(result.model) == ["LeakyRelu", "Sign"]
    (sign,) = result.report.after.cpu_nodes
    assert any(a.rule == "back" and "@prefer" in a.needs for a in sign.tried)


def test_a_users_preference_for_a_rejected_node_beats_a_cheaper_rule():
    rule = "@prefer\ndef mine(y=Sub(x, c)):\n    return Add(Mul(Add(x, x), 0.5), -c)\n"
    Path("my.rules").write_text(rule)
    given = model("(float[1,2,4,4] x) => (y) <float[1,2,4,4] c> { y = Sub(x, c) }")
    assert not qopt.check(given, "tidl").ok
    assert "mine" in [
        use.rule for use in qopt.rewrite(given, "tidl", rules="my.rules").report.rules
    ]

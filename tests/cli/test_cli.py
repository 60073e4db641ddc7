"""The command, as a user meets it."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from oracle import model, ops

from qopt.cli import main, terminal

TROUBLED = """(float[N,2,40,40] x) => (y) {
    [pool] p = MaxPool<kernel_shape=[5,5]>(x) [mean] y = GlobalAveragePool(p) }"""
PINNED = ["--target", "tidl", "--shape", "x=1,2,40,40"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(TROUBLED), "in.onnx")
    onnx.save(model("(float[4] x) => (y) { y = Sign(x) }"), "sign.onnx")
    return tmp_path


def qopt(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | environment
    )


def test_check_rewrite_check_verify():
    before = qopt("check", "in.onnx", *PINNED)
    assert before.exit_code == 1
    for expected in (
        "SDK 11.0 (assumed)",
        "kernel = [5, 5]",
        "at most 1,024 pixels",
        "accepts 0 of 2 nodes",
    ):
        assert expected in before.stdout
    done = qopt("rewrite", "in.onnx", "out.onnx", *PINNED, "--strict")
    assert done.exit_code == 0
    for expected in ("MaxPool -> 2 MaxPool", "the results are equal", "against onnxruntime"):
        assert expected in done.stdout
    assert qopt("check", "out.onnx").exit_code == 0
    assert qopt("verify", "in.onnx", "out.onnx").exit_code == 0
    assert qopt("verify", "in.onnx", "sign.onnx").exit_code == 1


def test_nodes_left_on_the_cpu_fail_only_a_strict_run():
    arguments = ["rewrite", "sign.onnx", "out.onnx", "--target", "tidl"]
    assert (qopt(*arguments).exit_code, qopt(*arguments, "--strict").exit_code) == (0, 1)
    assert "1 Sign node" in qopt(*arguments).stdout


def test_free_dimension_is_answered_with_the_flag_that_pins_it():
    assert "--shape x=1,2,40,40" in qopt("rewrite", "in.onnx", "out.onnx", "-t", "tidl").stdout


@pytest.mark.parametrize(
    "shape",
    [
        *("x=1x2x40x40", "x=[1, 2, 40, 40]", "x=(1,2,40,40,)", "x = 1 2 40 40"),
        *("x:1x2x40x40", "x[1,2,40,40]", "x:[1,2,40,40]", "1,2,40,40", "[1,2,40,40]"),
    ],
)
def test_shape_in_other_spellings(shape):
    assert (
        qopt("rewrite", "in.onnx", "out.onnx", "-t", "tidl", "--shape", shape, "--strict").exit_code
        == 0
    )


@pytest.mark.parametrize(
    ("option", "text", "key", "wanted"),
    [
        ("--shape", "in:0=1,3", "shapes", {"in:0": [1, 3]}),
        ("--shape", "in:0:1x3", "shapes", {"in:0": [1, 3]}),
        ("--range", "x=0-255", "ranges", {"x": (0, 255)}),
        ("--range", "x=-2--1e-3", "ranges", {"x": (-2, -0.001)}),
        ("--range", "x=-1.5..1.5", "ranges", {"x": (-1.5, 1.5)}),
        ("--range", "x=[-2, -1]", "ranges", {"x": (-2, -1)}),
        ("--mean", "(1.5, 2, 3)", "mean", [1.5, 2, 3]),
        ("--mean", "x=1 2 3", "mean", {"x": [1, 2, 3]}),
        ("--max-16bit", "30%", "max_16bit", 0.3),
        ("--min-sqnr", "25 dB", "min_sqnr", 25),
    ],
)
def test_numbers_in_their_usual_spellings(option, text, key, wanted):
    context = main.commands["convert"].make_context("convert", ["in.onnx", "out", option, text])
    assert context.params[key] == wanted


def test_two_precisions_for_one_tensor_are_refused(folder):
    twice = ["--precision", "int16", "--precision", "fp16"]
    assert_refused(folder, "given twice", "export", "in.onnx", "out", *PINNED, *twice)


def test_output_may_be_the_input():
    assert qopt("rewrite", "in.onnx", "in.onnx", "--target", "tidl").exit_code == 0
    assert "MatMul" in ops(onnx.load("in.onnx"))


@pytest.mark.parametrize(
    "command",
    [
        ["check", "in.onnx", *PINNED],
        ["rewrite", "in.onnx", "out.onnx", *PINNED],
        ["verify", "in.onnx", "sign.onnx"],
        ["rules", "list"],
        ["rules", "show", "slice_per_axis"],
        ["targets"],
    ],
)
def test_json_is_one_versioned_object(command):
    assert json.loads(qopt(*command, "--json").stdout)["version"] == 1


def test_rules_are_shown_from_their_own_text():
    assert "Slice one axis at a time." in qopt("rules", "list").stdout
    assert "require(len(axes) > 1" in qopt("rules", "show", "slice_per_axis").stdout
    assert "1,024" in qopt("rules", "show", "global_average_pool").stdout


def test_wrong_rule_is_named_on_stderr_even_with_json(folder):
    (folder / "my.rules").write_text("@prefer\ndef halve(y=Sign(x)):\n    return Mul(x, 0.5)\n")
    done = qopt("rewrite", "sign.onnx", "out.onnx", "-t", "tidl", "--rules", "my.rules", "--json")
    assert "rule halve was dropped" in done.stderr
    assert json.loads(done.stdout)["dropped"][0]["rule"] == "halve"
    assert qopt("rules", "test", "my.rules").exit_code == 1


def test_verify_on_a_stack_of_arrays():
    np.save("x.npy", np.random.default_rng(0).random((5, 2, 40, 40)))
    done = qopt("rewrite", "in.onnx", "out.onnx", *PINNED, "--data", "x=x.npy", "--json")
    assert json.loads(done.stdout)["verification"]["samples"] == 5


def test_control_characters_in_a_name_do_not_reach_the_terminal():
    hostile = model("(float[4] x) => (y) { y = Sign(x) }")
    hostile.graph.node[0].op_type = "Sign\x1b[2J"
    onnx.save(hostile, "in.onnx")
    assert "\x1b" not in qopt("check", "in.onnx", "-t", "tidl").stdout


def nested_functions(body):
    head = '<domain: "l", opset_import: ["": 18, "l": 1]>'
    text = f'<ir_version: 8, opset_import: ["": 18, "l": 1]> g (float[2] x) => (float[2] y) {{ y = l.f40(x) }} {head} f0 (a) => (b) {{ b = Relu(a) }}'
    text += "".join(f"{head} f{n + 1} (a) => (b) {{ {body.format(n)} }}" for n in range(40))
    return onnx.parser.parse_model(text).SerializeToString()


BAD_FILES = {
    "is empty": b"",
    "truncated": model(TROUBLED).SerializeToString()[:60],
    "not an ONNX model": b"hello, world\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "PyTorch checkpoint": b"PK\x03\x04data.pkl",
    "a pickle": b"\x80\x04\x95",
    "over the limit": model(
        "(float[1000000,1000000] x) => (y) { y = Relu(x) }"
    ).SerializeToString(),
    "'e' has shape": model(
        "(float[1] x) => (y) <int64[2] s={1000000,1000000}> { e = Expand(x, s) y = Relu(e) }"
    ).SerializeToString(),
    "'w' hold NaN": model(
        "(float[2] x) => (y) <float[2] w={1,nan}> { y = MatMul(x, w) }"
    ).SerializeToString(),
    "'s' hold NaN": model(
        "(float[2] x) => (y) <int8[2] q={1,2}, float s={nan}> { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    ).SerializeToString(),
    "unfold to over": nested_functions("t = l.f{0}(a) b = l.f{0}(t)"),
    "call themselves": nested_functions("b = l.f40(a)"),
    "has a cycle": model("(float[4] x) => (y) { a = Add(x, y) y = Relu(a) }").SerializeToString(),
    "nothing defines": model("(float[4] x) => (y) { y = Add(x, z) }").SerializeToString(),
    "twice": model("(float[4] x) => (y) { y = Relu(x) y = Tanh(x) }").SerializeToString(),
    "is invalid": model("(float[4] x, float[5] z) => (y) { y = Add(x, z) }").SerializeToString(),
    "opset 6": model("(float[4] x) => (y) { y = Add(x, x) }", 6).SerializeToString(),
}


def assert_refused(folder, message, *arguments):
    (folder / "out.onnx").write_bytes(b"old")
    before = sorted(folder.iterdir())
    result = qopt(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("error:")) == (2, "", 1)
    assert message in result.stderr
    assert "help:" in result.stderr
    assert ((folder / "out.onnx").read_bytes(), sorted(folder.iterdir())) == (b"old", before)


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_model_exits_2_and_loses_nothing(folder, message):
    (folder / "bad.onnx").write_bytes(BAD_FILES[message])
    assert_refused(folder, message, "rewrite", "bad.onnx", "out.onnx", "-t", "tidl")
    assert_refused(folder, message, "check", "bad.onnx", "-t", "tidl")
    assert_refused(folder, message, "verify", "in.onnx", "bad.onnx")
    (folder / "out.npz").write_bytes(b"old")
    assert_refused(folder, message, "simulate", "bad.onnx", "--data", ".", "-o", "out.npz")
    assert (folder / "out.npz").read_bytes() == b"old"


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.png", "x.raw", "x.txt", "x.rules"])
def test_any_file_may_be_a_git_lfs_pointer(folder, name):
    (folder / name).write_bytes(BAD_FILES["Git LFS pointer"])
    option = "--rules" if name == "x.rules" else "--data"
    assert_refused(folder, "git lfs pull", "rewrite", "in.onnx", "out.onnx", *PINNED, option, name)


def test_array_shorter_than_its_header_says(folder):
    with open("x.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 2, 40, 40)}
        np.lib.format.write_array_header_1_0(file, header)
    assert_refused(folder, "too short", "verify", "in.onnx", "in.onnx", "--data", "x.npy")


def test_models_that_would_never_finish_are_not_run(folder, monkeypatch):
    monkeypatch.setattr("qopt.graph.runtime.MOST_LOOP_SECONDS", 0.1)
    endless = """(float[N] x) => (float[N] y) <bool c={1}> { y = Loop(, c, x)
        <body = b (int64 i, bool k, float[N] v) => (bool o, float[N] u) { o = Identity(k) u = Neg(v) }> }"""
    vast = "(float[1] x) => (y) <int64[2] s={100000,40000}> { e = Expand(x, s) y = ReduceSum(e) }"
    for text, message in ((endless, "Loop has not ended"), (vast, "4,000,000,000 elements")):
        onnx.save(model(text), "bad.onnx")
        assert_refused(folder, message, "verify", "bad.onnx", "bad.onnx")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's devices")
def test_devices_in_place_of_files(folder):
    assert_refused(folder, "is a device", "check", "/dev/zero", "-t", "tidl")
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "qopt", "targets"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.splitlines()[0]) == (2, "error: No space left on device")


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("rew", "plain,rewrite"),
        ("check --tar", "plain,--target"),
        ("check --target t", "plain,tidl"),
        ("check --soc am62", "plain,AM62A"),
        ("rules show slice_per", "plain,slice_per_axis"),
        ("rewrite in", "file,in"),
        ("simulate --data in", "file,in"),
    ],
)
def test_shell_completion(line, offered):
    asked = {"_QOPT_COMPLETE": "bash_complete", "COMP_WORDS": f"qopt {line}"}
    asked["COMP_CWORD"] = str(len(line.split()))
    assert CliRunner().invoke(main, env=asked, prog_name="qopt").stdout.split() == [offered]


@pytest.mark.parametrize(
    ("line", "meant"),
    [("rewrit", "rewrite"), ("rules lst", "list"), ("check in.onnx --taget tidl", "--target")],
)
def test_mistyped_command_or_option_gets_a_suggestion(line, meant):
    result = qopt(*line.split())
    assert result.exit_code == 2
    assert meant in result.stderr.partition("Did you mean")[2]


def test_every_command_has_an_example():
    groups = [main, main.commands["rules"]]
    leaves = [c for group in groups for c in group.commands.values() if c not in groups]
    assert [command.name for command in leaves if "Example" not in command.help] == []


def test_colour_only_on_a_terminal_and_without_no_color():
    def coloured(terminal, no_color):
        arguments = ["check", "in.onnx", *PINNED]
        result = CliRunner().invoke(main, arguments, color=terminal, env={"NO_COLOR": no_color})
        return "\x1b" in result.output

    assert (coloured(True, None), coloured(True, "1"), coloured(False, None)) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("No such file", "gone.onnx out.onnx -t tidl"),
        ("Is a directory", ". out.onnx -t tidl"),
        ("create the folder", "in.onnx no/out.onnx -t tidl"),
        ("did you mean 'tidl'", "in.onnx out.onnx -t tdil"),
        ("did you mean 'slice_per_axis'", "in.onnx out.onnx -t tidl --enable slice_per_axes"),
        ("unknown rule 'nope'", "in.onnx out.onnx -t tidl --disable nope"),
        ("unknown input 'image'", "in.onnx out.onnx -t tidl --shape image=1,2,40,40"),
        ("cannot become [1, 3, 40, 40]", "in.onnx out.onnx -t tidl --shape x=1,3,40,40"),
        ("NAME=1,3,224,224", "in.onnx out.onnx -t tidl --shape x=1,2,H,W"),
        ("unknown node 'pol'", "in.onnx out.onnx -t tidl --unshare pol"),
        ("--unshare NODE", "in.onnx out.onnx -t tidl --enable unshare"),
        ("No such file", "in.onnx out.onnx -t tidl --rules gone.rules"),
        ("gone.npy", "in.onnx out.onnx -t tidl --data gone.npy"),
    ],
)
def test_bad_argument_exits_2_and_loses_nothing(folder, message, arguments):
    assert_refused(folder, message, "rewrite", *arguments.split())


def test_two_processes_write_the_same_bytes(folder):
    for seed in "12":
        python("-m", "qopt", "rewrite", "in.onnx", f"{seed}.onnx", *PINNED, PYTHONHASHSEED=seed)
    assert (folder / "1.onnx").read_bytes() == (folder / "2.onnx").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "heavy"),
    [
        (["--help"], "onnx"),
        (["rewrite", "in.onnx", "out.onnx", *PINNED], "numba"),
    ],
)
def test_heavy_libraries_load_late(arguments, heavy):
    imports = python("-X", "importtime", "-m", "qopt", *arguments).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "click" in loaded
    assert heavy not in loaded


def test_a_piped_table_keeps_names_as_they_are(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    name = "[red]a[/red] :smile: " + "b" * 200
    terminal.table([(name, "1"), ("c\n\x1b", "22")], indent=2, right=True)
    terminal.paragraph(name, 2, "red")
    second = r"c\n\x1b".ljust(len(name))
    assert capsys.readouterr().out == f"  {name}   1\n  {second}  22\n{name}\n"


def test_help_does_not_load_rich():
    code = "import sys, qopt.cli as c; c.main(['-h'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"click", "rich", "onnx"} & set(loaded) == {"click"}

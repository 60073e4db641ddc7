"""`qopt analyze`, and --html on every command that has it."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from planted import built, healthy

import qopt
from qopt.cli import main

ANALYZE = ["analyze", "float.onnx", "qdq.onnx", "--data", "x.npy"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = healthy().scaled("branch", 40)
    onnx.save(case.model, "float.onnx")
    onnx.save(case.qdq, "qdq.onnx")
    np.save("x.npy", np.concatenate([feed["x"] for feed in case.feeds]))


def command(*words, status=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_the_verdict_and_the_finding_come_before_the_tables():
    text = command(*ANALYZE).stdout
    places = [
        text.index(part)
        for part in (
            "It keeps",
            "error[range_too_wide]",
            "was not tried",
            "add the most noise",
            "arg-max",
        )
    ]
    assert places == sorted(places)
    assert "measured for" in text
    assert "gradients" not in text  # so small a model needs no estimates
    assert "flat" not in text
    assert "flat" in command(*ANALYZE, "--all").stdout


def test_json_is_the_only_output_and_is_the_python_calls():
    printed = json.loads(command(*ANALYZE, "--json", "--html", "page.html").stdout)
    report = qopt.analyze("float.onnx", "qdq.onnx", data="x.npy")
    assert printed == report.to_dict()
    assert (printed["version"], printed["findings"][0]["tensor"]) == (1, "branch")
    assert Path("page.html").read_text("utf-8") == report.to_html()


def test_without_a_file_the_two_widths_stand_side_by_side():
    text = command("analyze", "float.onnx", "--data", "x.npy", "--target", "hailo").stdout
    assert "SQNR  16-bit" in text
    assert "No layer stands out" in text


@pytest.mark.parametrize(
    "words",
    [
        [*ANALYZE, "--html", "x.npy"],
        [*ANALYZE, "--html", "nowhere/page.html"],
        ["analyze", "float.onnx", "--html", "qdq.onnx", "--data", "x.npy", "-t", "rvc4"],
        ["check", "float.onnx", "-t", "tidl", "--html", "float.onnx"],
        ["rewrite", "float.onnx", "out", "-t", "tidl", "--html", "out"],
    ],
)
def test_a_page_never_replaces_a_model_or_its_data(words):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "help:" in command(*words, status=2).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_check_and_rewrite_say_what_runs_where():
    text = """(float[1,3,8,8] x) => (float[1,3,8,8] y) <float[3,3,1,1] w>
    { [a] c = Conv(x, w)  [b] r = Relu(c)  [c] p = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(r)
      [d] y = Conv(p, w) }"""
    onnx.save(built(text), "parted.onnx")
    check = ["check", "parted.onnx", "-t", "tidl", "--json", "--html", "check.html"]
    assert json.loads(command(*check, status=1).stdout)["stretches"] == [
        {"subgraph": 0, "nodes": 2, "macs": 576, "first": "a", "ops": {"Conv": 1, "Relu": 1}},
        {"subgraph": None, "nodes": 1, "macs": 0, "first": "c", "ops": {"MaxPool": 1}},
        {"subgraph": 1, "nodes": 1, "macs": 576, "first": "d", "ops": {"Conv": 1}},
    ]
    assert "1 MaxPool node on the CPU" in Path("check.html").read_text("utf-8")
    result = command("rewrite", "parted.onnx", "out.onnx", "-t", "tidl", "--html", "rewrite.html")
    assert "wrote rewrite.html" in result.stdout
    page = Path("rewrite.html").read_text("utf-8")
    assert page.index("1 of 4 nodes on the CPU") < page.rindex("All 5 nodes on the NPU")

"""`record.py` and `confirm` against Qualcomm's real compiler and emulator: `make test-qnn`."""

import subprocess
import sys

import head_models as heads
import numpy as np
import onnx
import pytest
from handed_models import PIXELS, depths, inputs, net, quantized, quantized_pose
from oracle import model
from recorded_results import confirmed, found_as, kinds, record, with_fault

import qopt


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_script_runs_by_itself_and_is_confirmed(out):
    qopt.export(quantized("rvc4"), out, data={"image": inputs()})
    script = [sys.executable, out / "record.py", "emulator", "results.zip", "--layers"]
    subprocess.run(script, cwd=out.parent, check=True)
    report = qopt.confirm(out, out.parent / "results.zip")
    assert kinds(report) == {}
    assert "11 on the NPU and 0 off it" in report.agreements[0]
    assert {"r1", "r3", "scores"} <= {layer.name for layer in report.layers}
    assert all(abs(layer.sqnr_db - layer.foreseen_db) < 3 for layer in report.layers)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: quantized("rvc4", ("r1",)), {"data": {"image": inputs()}}),
        (quantized_pose, {"data": {"image": inputs(), "depth": depths()}}),
        (net, {"data": {"image": inputs()}, "target": "rvc4", **PIXELS}),
    ],
    ids=["16 bits", "two inputs and float16", "float"],
)
def test_other_widths_are_confirmed(out, make, options):
    qopt.export(make(), out, **options)
    report = confirmed(out, "emulator", "--layers")
    assert (kinds(report), report.notes[1:]) == ({}, [])
    assert report.outputs
    assert report.layers


def test_a_detector_is_scored_through_depthais_parser(out):
    images = np.random.default_rng(0).random((4, 3, heads.HEIGHT, heads.WIDTH), np.float32)
    options = {"effort": "plain", "precision": "int8", "score_threshold": 0.05}
    qopt.convert(heads.yolov8(), out, "rvc4", data=images, **options)
    report = confirmed(out, "emulator")
    assert report.ok
    assert "mAP" in report.score.metric
    assert report.score.score == pytest.approx(report.score.foreseen, abs=10)


def test_a_planted_fault_is_traced_to_its_layer(out):
    qopt.export(quantized("rvc4"), out, data={"image": inputs()})
    path = out / "reference/quantized.onnx"
    right = path.read_bytes()
    onnx.save(with_fault(onnx.load(path), "conv3"), path)
    results = record(out, "emulator", "--layers")
    path.write_bytes(right)
    report = qopt.confirm(out, results)
    assert not report.ok
    assert found_as(report, "layer").nodes == ["conv3"]


def test_a_node_that_the_compiler_refuses_is_named(out, tmp_path):
    """The target's rules are made wrong, so that they take an operator that the chip lacks."""
    (target := tmp_path / "hopeful").mkdir()
    (target / "target.toml").write_text('vendor = "qualcomm"')
    (target / "accept.rules").write_text(
        '@accept\ndef relu(y=Relu(x)):\n    """Any."""\n    require(True)\n\n'
        '@accept\ndef erf(y=Erf(x)):\n    """Any."""\n    require(True)\n'
    )
    text = "(float[1,4,6,6] x) => (y) { [relu] r = Relu(x) [erf] y = Erf(r) }"
    data = np.random.default_rng(0).normal(size=(2, 4, 6, 6)).astype(np.float32)
    qopt.export(model(text), out, target, data=data)
    assert found_as(confirmed(out, "emulator"), "refused").nodes == ["erf"]

"""`qopt simulate`: its files, its report, and that a failure loses nothing."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image
from qdq import quantize

import qopt
from qopt.cli import main, progress

MODEL = """(float[1,3,4,6] x) => (float y) <float[5,3,1,1] w, float[6] c>
{ a = Conv(x, w)  y = LayerNormalization(a, c) }"""


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(quantize(MODEL, np.int8).model, "q.onnx")
    stack = np.random.default_rng(0).normal(0, 2, (3, 3, 4, 6)).astype(np.float32)
    np.save("x.npy", stack)
    return [{"x": row[None]} for row in stack]


def simulate(*words, status=0):
    result = CliRunner().invoke(main, ["simulate", "q.onnx", *words], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_outputs_and_tensors_are_joined_along_the_batch(inputs):
    result = simulate("--data", "x.npy", "-o", "out.npz", "--tensor", "a")
    seen = [qopt.Simulator("q.onnx").inspect(feeds) for feeds in inputs]
    with np.load("out.npz") as out:
        assert sorted(out) == ["a", "a.codes", "a.scale", "a.zero_point", "y"]
        np.testing.assert_array_equal(out["y"], np.vstack([s["y"].dequantized() for s in seen]))
        np.testing.assert_array_equal(
            out["a.codes"], np.vstack([s["a"].data for s in seen]), strict=True
        )
        np.testing.assert_allclose(
            out["a"], (out["a.codes"] - out["a.zero_point"]) * out["a.scale"]
        )
    assert "Ran 3 inputs in onnx arithmetic" in result.stdout
    assert "2 of 3 layers ran in integers" in result.stdout
    assert "LayerNormalization: no integer form of it is known" in result.stdout


def test_the_report_sums_saturation_over_all_inputs(inputs):
    report = json.loads(simulate("--data", "x=x.npy", "--layers", "--json").stdout)
    seen = [qopt.Simulator("q.onnx").inspect(feeds)["a"] for feeds in inputs]
    assert (report["version"], report["inputs"], report["sources"]) == (1, 3, {"x": ["x.npy"]})
    assert [layer["form"] for layer in report["layers"]] == ["quantize", "integer", "float"]
    assert report["measurements"][1] == {
        "name": "a",
        "values": 360,
        "saturated_low": sum(t.saturated_low for t in seen),
        "saturated_high": sum(t.saturated_high for t in seen),
        "headroom": min(t.headroom for t in seen),
    }
    assert report["measurements"][1]["saturated_high"] > 0


def test_images_are_prepared_as_the_options_say(inputs):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 10, 3), np.uint8)
    Path("a=b").mkdir()
    Image.fromarray(pixels).save("a=b/one.png")
    simulate(
        "--data",
        "x=a=b",
        "--mean",
        "100,110,120",
        "--std",
        "60",
        "--swap-rb",
        "--resize",
        "crop",
        "-o",
        "out.npz",
    )
    x = ((pixels[:, 2:8, ::-1] - np.array([100, 110, 120])) / 60).transpose(2, 0, 1)[None]
    np.testing.assert_array_equal(
        np.load("out.npz")["y"], qopt.Simulator("q.onnx").run({"x": x})["y"]
    )


def test_results_of_different_shapes_are_numbered(tmp_path):
    q = quantize("(float[1,T] x) => (float y) { y = Relu(x) }")
    qopt.simulate(q.model, ({"x": np.ones((1, n))} for n in (2, 2, 5)), tmp_path / "out.npz")
    shapes = {name: array.shape for name, array in np.load(tmp_path / "out.npz").items()}
    assert shapes == {"y/0": (1, 2), "y/1": (1, 2), "y/2": (1, 5)}


def test_a_trace_holds_every_tensor_of_the_first_input(inputs):
    simulate("--data", "x.npy", "--trace", "t", "--arithmetic", "tflite")
    index, seen = (
        json.loads(Path("t/trace.json").read_text()),
        qopt.Simulator("q.onnx", "tflite").inspect(inputs[0]),
    )
    assert (index["version"], index["arithmetic"]) == (1, "tflite")
    assert [entry["name"] for entry in index["tensors"]] == ["x", "a", "y"]
    for entry in index["tensors"]:
        tensor = seen[entry["name"]]
        np.testing.assert_array_equal(np.load(Path("t", *entry["files"])), tensor.data, strict=True)
        assert (entry["scale"], entry["zero_point"]) == (tensor.scale, tensor.zero_point)


TIDL_TRACE = "--data", "x.npy", "--trace", "t", "--arithmetic", "tidl", "--trace-format", "tidl"


def test_a_trace_in_tis_form_replaces_an_earlier_one(inputs):
    simulate("--data", "x.npy", "--trace", "t")
    Path("t/notes.txt").write_text("mine")
    simulate(*TIDL_TRACE)
    a, stem = (
        qopt.Simulator("q.onnx", "tidl").inspect(inputs[0])["a"],
        "t/tidl_trace_subgraph_0_0001_0001_0001_00001_00005_00006x00004",
    )
    assert Path(f"{stem}.y").read_bytes() == a.data.tobytes()
    np.testing.assert_array_equal(np.fromfile(f"{stem}_float.bin", "<f4"), a.dequantized().ravel())
    assert Path("t/subgraph_0_tidl_net.bin.layer_info.txt").read_text() == "0 0 x\n1 1 a\n2 2 y\n"
    assert not list(Path("t").glob("*.npy"))
    assert Path("t/notes.txt").exists()


def test_a_devices_trace_is_never_overwritten(inputs):
    Path("t").mkdir()
    Path("t/tidl_trace_subgraph_0_0000_0001_0001_00001_00003_00006x00004.y").write_bytes(b"device")
    assert "new or empty folder" in simulate(*TIDL_TRACE, status=2).stderr
    assert [path.read_bytes() for path in Path("t").iterdir()] == [b"device"]


def test_a_models_names_stay_text(inputs):
    model, name = onnx.load("q.onnx"), "../\u51fa \n\x1b[31m"
    for node in model.graph.node:
        node.input[:] = [name if given == "a" else given for given in node.input]
        node.output[:] = [name if given == "a" else given for given in node.output]
    onnx.save(model, "q.onnx")
    result = simulate(*TIDL_TRACE, "--tensor", name, "-o", "out.npz")
    assert "\x1b" not in result.output
    assert np.load("out.npz")[name].shape == (3, 5, 4, 6)
    assert json.loads(Path("t/trace.json").read_text())["tensors"][1]["name"] == name
    lines = next(Path("t").glob("*layer_info.txt")).read_text("utf-8").splitlines()
    assert [len(line.split()) for line in lines] == [3, 3, 3]
    assert sorted(path.name for path in Path().iterdir()) == ["out.npz", "q.onnx", "t", "x.npy"]


def test_a_failure_half_way_loses_nothing(inputs):
    Path("photos").mkdir()
    Image.new("RGB", (6, 4)).save("photos/a.png")
    Path("photos/b.png").write_bytes(b"broken")
    Path("out.npz").write_bytes(b"earlier")
    result = simulate("--data", "photos", "-o", "out.npz", "--trace", "t", status=2)
    assert "b.png" in result.stderr
    assert Path("out.npz").read_bytes() == b"earlier"
    assert sorted(path.name for path in Path().iterdir()) == [
        "out.npz",
        "photos",
        "q.onnx",
        "x.npy",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-o", "x.npy"], "both read and written"),
        (["-o", "q.onnx"], "both read and written"),
        (["-o", "no/out.npz"], "no folder"),
        (["--trace", "x.npy"], "cannot make the folder"),
        (["--trace", "t", "--trace-format", "tidl"], "--arithmetic tidl"),
        (["--tensor", "A"], "did you mean 'a'"),
        (["--resize", "crop:2"], "crop:0.875"),
    ],
)
def test_bad_arguments(inputs, words, message):
    assert message in simulate("--data", "x.npy", *words, status=2).stderr


def test_progress_counts_every_input(inputs):
    calls = []
    qopt.simulate("q.onnx", "x.npy", progress=lambda *call: calls.append(call))
    assert calls == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_neither_inputs_nor_results_are_held(tmp_path, save):
    model = quantize("(float[batch,50000] x) => (float y) { y = Relu(x) }").model
    save(tmp_path / "x", np.ones((100, 50000), np.float32))
    (data,) = tmp_path.iterdir()
    tracemalloc.start()
    try:
        qopt.simulate(model, data, tmp_path / "out.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.load(tmp_path / "out.npz")["y"].nbytes == 20_000_000 > 3 * peak


def test_only_simulating_loads_the_kernels():
    code = "import sys, qopt, qopt.cli; qopt.rewrite; print('qopt.kernels' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_images_without_their_mean_and_std_are_pointed_out(inputs):
    Image.new("RGB", (6, 4), (0, 90, 200)).save("a.png")
    assert "67% of the values for 'x' lie outside" in simulate("--data", "a.png").stderr
    assert not simulate("--data", "a.png", "--mean", "128", "--std", "128").stderr


def test_the_report_names_a_firmware_that_was_spelled_out(inputs):
    words = "--data", "x.npy", "--arithmetic", "tidl", "--sdk", "11_00_06_00"
    assert "(SDK 11.0.6, AM68A)" in simulate(*words).stdout


def test_progress_in_a_log_does_not_count_the_lowering(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    with progress.showing_progress() as report:
        for done in (1, 2, 3):
            now = {1: 100, 2: 130, 3: 131}[done]
            report("simulated", done, 3)
    assert capsys.readouterr().err == "simulated 2 of 3, 0:30 left\n"

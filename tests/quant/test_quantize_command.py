"""`qopt quantize`: its data, its statistics, its warnings and its errors."""

import json
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from oracle import model, run
from PIL import Image
from quantized_models import activations, data, network, quantized, scaled, sqnr

import qopt
from qopt.cli import main

DEPTH = """(float[1,3,8,8] rgb, float[1,1,8,8] depth) => (float[1,4,8,8] y)
    <float[4,3,1,1] u, float[4,1,1,1] v> { a = Conv(rgb, u)  d = Conv(depth, v)  y = Add(a, d) }"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "in.onnx")
    np.save("x.npy", np.concatenate([feed["x"] for feed in data(network())]))


def quantize(*words, status=0, out="out.onnx"):
    arguments = ["quantize", "in.onnx", out, "-t", "rvc4", *words]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def metadata():
    return json.loads(onnx.load("out.onnx").metadata_props[0].value)


def test_the_summary_gives_the_sqnr_and_what_it_rests_on():
    result = quantize("--data", "x.npy")
    true = sqnr(network(), "out.onnx", data(network()))
    (row,) = (line.split() for line in result.stdout.splitlines() if line.startswith("  'y'"))
    assert float(row[1]) == pytest.approx(true, abs=0.055)  # rounded to two places, and then to one
    assert "Checked against the float model on 24 of the calibration inputs" in result.stdout
    assert "verified equal" in result.stdout
    assert "GB of memory" in result.stderr
    assert "warning" not in result.stderr


def test_json_and_the_exit_status_of_a_goal_not_reached():
    result = quantize(
        "--data", "x.npy", "--min-sqnr", "150", "--max-16bit", "50%", "--json", status=1
    )
    report = json.loads(result.stdout)
    assert (report["version"], report["ok"], report["files"]) == (1, False, ["out.onnx"])
    assert 0 < report["wide"]["tensor_share"] <= 0.5
    assert "150 dB was not reached" in result.stderr


def camera_data():
    onnx.save(scaled(model(DEPTH), v=1e-4), "in.onnx")
    random, feeds = np.random.default_rng(0), []
    for name in ("photos", "frames"):
        Path(name).mkdir()
    for index in range(16):
        rgb, depth = random.integers(0, 256, (8, 8, 3)), random.integers(0, 40001, (8, 8))
        depth[0, 0] = 40000
        Image.fromarray(rgb.astype(np.uint8)).save(f"photos/{index}.png")
        Image.fromarray(depth.astype(np.uint16)).save(f"frames/{index}.png")
        rgb = np.float32(rgb.transpose(2, 0, 1)[None] / 127.5 - 1)
        feeds.append({"rgb": rgb, "depth": np.float32(depth[None, None])})
    return feeds


PHOTOS = ["--data", "rgb=photos", "--mean", "rgb=127.5", "--std", "rgb=127.5"]


def test_an_image_and_a_16_bit_depth_frame_come_from_two_folders():
    feeds = camera_data()
    assert (
        "warning"
        not in quantize(*PHOTOS, "--data", "depth=frames", "--precision", "depth=int16").stderr
    )
    found = activations(onnx.load("out.onnx"))
    assert (found["depth"].dtype, found["depth"].range) == ("uint16", pytest.approx((0, 40000)))
    assert (found["rgb"].dtype, found["rgb"].range) == ("uint8", pytest.approx((-1, 1), abs=0.01))
    assert sqnr("in.onnx", "out.onnx", feeds) > 35
    assert metadata()["preprocessing"]["rgb"]["mean"] == [127.5]


def test_later_commands_prepare_images_as_quantize_was_told():
    feeds = camera_data()
    quantize(*PHOTOS, "--data", "depth=frames")
    qopt.simulate("out.onnx", {"rgb": "photos/0.png", "depth": "frames/0.png"}, output="y.npz")
    np.testing.assert_allclose(np.load("y.npz")["y"], run("out.onnx", feeds[0])[0], atol=0.1)


def test_a_range_stands_in_for_one_input_and_marks_a_trial():
    camera_data()
    result = quantize(*PHOTOS, "--range", "depth=0:8000")
    assert activations(onnx.load("out.onnx"))["depth"].range == pytest.approx((0, 8000))
    assert "only a trial" in result.stderr
    assert metadata()["quantization"]["trial"] == ["depth"]


def test_saved_statistics_give_the_same_model_without_the_data():
    quantize("--data", "x.npy", "--save-stats", "stats.zip", "--precision", "int8")
    result = quantize("--stats", "stats.zip", "--precision", "int8", out="again.onnx")
    assert Path("again.onnx").read_bytes() == Path("out.onnx").read_bytes()
    assert "Checked against nothing" in result.stdout
    assert "16 bits" in quantize("--stats", "stats.zip", "--max-16bit", "0.5").stdout
    assert (
        "fitted the weights"
        in quantize("--stats", "stats.zip", "--data", "x.npy", "--effort", "best").stdout
    )


def test_statistics_that_do_not_fit_are_refused():
    quantize("--data", "x.npy", "--save-stats", "stats.zip")
    assert (
        "need more than statistics"
        in quantize("--stats", "stats.zip", "--effort", "best", status=2).stderr
    )
    with zipfile.ZipFile("stats.zip") as whole, zipfile.ZipFile("short.zip", "w") as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: -8 if name == "bins" else None])
    for damaged in ("short.zip", "x.npy"):
        assert "is damaged" in quantize("--stats", damaged, status=2).stderr
    onnx.save(scaled(network(), w3=1.01), "in.onnx")
    assert "other weights" in quantize("--stats", "stats.zip", status=2).stderr


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        (lambda x: x, []),
        (lambda x: x[:3], ["few"]),
        (lambda x: x * 0 + 1, ["constant"]),
        (lambda x: x[[0] * 24], ["constant"]),
        (lambda x: x * 58 + 120, ["scale"]),
        (lambda x: x / 255, ["scale"]),
    ],
)
def test_doubtful_data_get_a_warning(change, kinds):
    result = quantized(network(), feeds={"x": change(np.load("x.npy"))})
    assert [warning.kind for warning in result.report.warnings] == kinds


def test_photos_count_one_by_one_in_a_batch_and_a_std_for_0_to_1_is_named():
    original = model("(float[4,3,8,8] x) => (y) <float[4,3,3,3] w> { y = Conv(x, w) }")
    pixels = np.random.default_rng(0).integers(0, 256, (18, 8, 8, 3), np.uint8)
    photos = [Image.fromarray(one) for one in pixels]
    assert not quantized(original, feeds=photos, mean=128, std=128).report.warnings
    (few,) = quantized(original, feeds=photos[:9], mean=128, std=128).report.warnings
    assert "(9)" in few.message
    (scale,) = quantized(original, feeds=photos, mean=0.5, std=0.5).report.warnings
    assert "are for pixels of 0 to 255" in scale.message


def test_nan_inside_the_model_gets_a_warning():
    result = quantized(model("(float[1,8] x) => (float[1,8] y) { y = Log(x) }"))
    assert [warning.kind for warning in result.report.warnings] == ["not_finite"]


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_an_iterator_serves_as_well_as_a_list(effort):
    feeds = data(network())
    results = [quantized(network(), feeds=given, effort=effort) for given in (feeds, iter(feeds))]
    assert results[0].model == results[1].model


def test_memory_does_not_grow_with_the_data():
    original = model(
        "(float[1,4,64,64] x) => (float[1,4,64,64] y) <float[4,4,1,1] w> { y = Conv(x, w) }"
    )

    def peak(count):
        random = np.random.default_rng(0)
        feeds = ({"x": random.random((1, 4, 64, 64), np.float32)} for _ in range(count))
        tracemalloc.start()
        quantized(original, feeds=feeds)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(640) < 1.1 * peak(160)  # by then, all samples are full


def test_a_rewritten_model_is_not_rewritten_again():
    original = model(
        "(float[1,8] x) => (float[1,4] y) <float[8,4] w, float[4] b> { m = MatMul(x, w) y = Add(m, b) }"
    )
    kept = qopt.rewrite(original, "tidl", disable="matmul_add_to_gemm").model
    for given, op in ((original, "Gemm"), (kept, "MatMul")):
        assert op in [node.op_type for node in quantized(given, "tidl").model.graph.node]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no data for input 'x'"),
        (["--data", "missing"], "missing"),
        (["--data", "x.npy", "--effort", "bets"], "did you mean 'best'"),
        (["--data", "x.npy", "--method", "kl"], "unknown method"),
        (["--data", "x.npy", "--precision", "int4"], "unknown precision"),
        (["--data", "x.npy", "--precision", "summ=int16"], "did you mean 'sum'"),
        (["--data", "x.npy", "--max-16bit", "half"], "0.2 or 20%"),
        (["--data", "x.npy", "--save-stats", "out.onnx"], "one file"),
        (["--data", "x.npy", "--range", "x=0:1"], "leave out one"),
        (["--range", "x=1:0"], "LO below HI"),
        (["--range", "0:1"], "NAME=0:255"),
        (["--range", "z=0:1"], "unknown input"),
    ],
)
def test_bad_options_are_explained_and_lose_nothing(words, message):
    Path("out.onnx").write_text("old")
    assert message in quantize(*words, status=2).stderr
    assert Path("out.onnx").read_text() == "old"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: quantized(network()).model, "already quantized"),
        (lambda: scaled(network(), w2=np.inf), "'w2' of Conv 'c2' hold infinity"),
        (lambda: model("(int64[2] x) => (int64[2] y) { y = Neg(x) }"), "nothing to quantize"),
    ],
)
def test_a_model_that_cannot_be_quantized_is_refused(build, message):
    with pytest.raises(qopt.QoptError, match=message):
        quantized(build())


def test_no_inputs_at_all_are_refused():
    with pytest.raises(qopt.QoptError, match="no inputs"):
        quantized(network(), feeds=iter([]))

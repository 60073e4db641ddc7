"""`qopt convert`."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from handed_models import (
    PIXELS,
    POSE,
    checked,
    command,
    contents,
    depths,
    inputs,
    net,
    normalized,
    photos,
    read_json,
    scores,
    sqnr,
)
from oracle import model, ops
from overrides_reader import with_overrides
from PIL import Image

import qopt

TROUBLED = """(float[N,3,16,16] image) => (y) <float[4,3,3,3] w, float[4,4,1,1] v> {
    c = Conv(image, w) p = MaxPool<kernel_shape=[5,5]>(c) d = Conv(p, v) y = Sign(d) }"""
HALVES = """(float16[1,3,16,16] image, uint16[1,1,16,16] depth) => (y)
    <float[4,3,3,3] w1, float[4,1,3,3] w2, float per_metre={0.001}> {
    i = Cast<to=1>(image) a = Conv(i, w1) half = Cast<to=10>(a) b = Cast<to=1>(half)
    d = Cast<to=1>(depth) m = Mul(d, per_metre) c = Conv(m, w2) y = Add(b, c) }"""
GIVEN = "--mean 120,110,100 --std 60,55,50 --data photos"


@pytest.fixture(autouse=True)
def pixels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(net(), "net.onnx")
    return photos(tmp_path / "photos")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def convert(arguments):
    return command("convert", *arguments.split())


def assert_is_unrounded(path):
    found, wanted = (
        onnxruntime.InferenceSession(made.SerializeToString()).run(None, {"image": inputs(1)})
        for made in (checked(path), net())
    )
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())


@pytest.mark.parametrize("target", ["tidl", "hailo", "rvc4"])
def test_it_gives_what_the_steps_give_one_by_one(tmp_path, out, target):
    done = convert(f"net.onnx out -t {target} {GIVEN} --precision r2=int16 --json")
    assert done.exit_code == 0
    assert json.loads(done.stdout) == read_json(out / "report.json")
    report = json.loads(done.stdout)
    assert sorted(name.rstrip("/") for name in report["export"]["files"]) == sorted(
        p.name for p in out.iterdir()
    )
    assert (report["analyze"]["inputs"], report["analyze"]["quantized"]) == (
        6,
        "out/quantized.onnx",
    )
    assert "r2" in (out / "report.html").read_text()
    for step in (
        f"rewrite net.onnx rewritten.onnx -t {target}",
        f"quantize rewritten.onnx quantized.onnx {GIVEN} --precision r2=int16",
        "export quantized.onnx steps --data photos"
        + " --weights rewritten.onnx" * (target == "hailo"),
    ):
        assert command(*step.split()).exit_code == 0
    by_steps = contents(tmp_path / "steps")
    del by_steps["qopt.json"]
    if target == "hailo":  # convert hands over the equalized float model, which has no file
        del by_steps["model.onnx"]
        assert_is_unrounded(out / "model.onnx")
        assert b"the equalized weights" not in by_steps.pop("README.md")
        assert "the equalized weights" in (out / "README.md").read_text()
    assert by_steps.items() <= contents(out).items()
    assert convert(f"net.onnx out -t {target} {GIVEN} --no-analysis").exit_code == 0


def test_the_options_of_rewrite_apply_and_the_tail_comes_along(out):
    onnx.save(model(TROUBLED), "troubled.onnx")
    given = f"troubled.onnx out -t tidl {GIVEN} --shape image=1,3,16,16 --strict --no-analysis"
    whole = convert(given)
    assert (whole.exit_code, "1 of the model's nodes are off the NPU" in whole.stderr) == (1, True)
    assert convert(given + " --cut-tail --precision int8").exit_code == 0
    assert ops(checked(out / "tail.onnx")) == ["Sign"]
    assert ops(checked(out / "float.onnx")).count("MaxPool") == 2


@pytest.mark.parametrize(
    "options",
    [{}, {"fold_preprocessing": True}, {"fold_preprocessing": True, "nhwc": True, "uint8": True}],
)
def test_preprocessing_is_applied_once_wherever_it_goes(out, pixels, options):
    qopt.convert(net(), out, "rvc4", data="photos", analysis=False, **PIXELS, **options)
    frames = pixels if "nhwc" in options else np.float32(pixels.transpose(0, 3, 1, 2))
    assert sqnr(scores(with_overrides(out), frames), scores(net(), normalized(pixels))) > 28


@pytest.mark.parametrize("edit", ["", "--two-bytes depth"])
def test_an_image_a_16_bit_depth_and_float16_casts_go_to_the_rvc4(tmp_path, out, edit):
    onnx.save(model(HALVES, 17), "pose.onnx")
    (tmp_path / "depths").mkdir()
    for number, frame in enumerate(depths().astype(np.uint16)):
        Image.fromarray(frame[0]).save(f"depths/{number:03}.png")
    data = "--data image=photos --data depth=depths --std image=255"
    assert (
        convert(
            f"pose.onnx out -t rvc4 --float32 {data} --precision depth=int16 --strict {edit}"
        ).exit_code
        == 0
    )
    image, depth = read_json(out / "config.json")["model"]["inputs"]
    assert (image["preprocessing"], depth["dtype"]) == (
        {"dai_type": "RGB888i"},
        "uint8" if edit else "uint16",
    )
    first = np.fromfile(out / "calibration/1_depth/0000.raw", "<f4")
    np.testing.assert_array_equal(
        first[::2] + 256 * first[1::2] if edit else first, depths()[0].ravel()
    )
    widths = {
        e["bitwidth"] for (e,) in read_json(out / "overrides.json")["activation_encodings"].values()
    }
    assert widths == {8, 16}


def test_a_later_start_is_calibrated_on_what_the_model_gives_there(out):
    qopt.convert(net(), out, "tidl", data="photos", start="r1", analysis=False, **PIXELS)
    probed = net()
    probed.graph.output.insert(0, onnx.ValueInfoProto(name="r1"))
    np.testing.assert_allclose(
        np.load(out / "calibration/0005.npz")["arr_0"], scores(probed, inputs()[5:]), atol=1e-5
    )


def test_data_that_can_be_read_only_once_reach_every_step(out):
    report = qopt.convert(
        net(), out, "hailo", data=({"image": x[None]} for x in inputs(20)), sensitivity=0
    )
    assert (report.quantize.inputs, report.analyze.inputs, report.export.calibration_inputs) == (
        20,
        16,
        20,
    )
    assert_is_unrounded(out / "model.onnx")


@pytest.mark.parametrize("precision", ["fp16", "float16", {"": "FP16"}])
def test_float16_throughout_needs_no_data(out, precision):
    report = qopt.convert(net(), out, "rvc4", precision=precision, **PIXELS)
    assert (report.ok, report.quantize, report.analyze) == (True, None, None)
    assert "FP16_STANDARD" in (out / "modelconverter.yaml").read_text()


def test_a_range_in_place_of_data_gives_a_trial(out):
    report = qopt.convert(
        model(POSE), out, "rvc4", data={"image": inputs()}, ranges={"depth": (0, 9000)}
    )
    assert any("only a trial" in warning for warning in report.export.warnings)


def test_a_goal_that_was_missed_is_the_answer_no(out):
    done = convert(f"net.onnx out -t tidl {GIVEN} --min-sqnr 300 --no-analysis")
    assert (done.exit_code, "300 dB was not reached" in done.stderr, out.exists()) == (
        1,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("net.onnx out -t tidl", "add --data"),
        ("net.onnx photos -t tidl --data photos", "lies in the folder"),
        ("net.onnx out -t tidl --data missing", "cannot read missing"),
        ("net.onnx out -t tidl --data photos --effort most", "unknown effort"),
        ("net.onnx out -t tidl --precision fp16", "does not compute in float16"),
        ("net.onnx out -t rvc4 --data photos --deny Conv", "--deny is for tidl"),
    ],
)
def test_bad_input_gets_one_message_and_no_folder(tmp_path, arguments, message):
    before = contents(tmp_path)
    done = convert(arguments)
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert contents(tmp_path) == before

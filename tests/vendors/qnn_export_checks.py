"""Run quantized models and their exported folders in Qualcomm's emulator: `make test-qnn`."""

import head_models as heads
import numpy as np
import pytest
from handed_models import (
    PIXELS,
    net,
    normalized,
    photos,
    scores,
    sqnr,
)
from oracle import feeds_for, model, run
from overrides_reader import with_overrides

import qopt
from qopt.vendors.qualcomm.session import open_session, refused_nodes


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("precision", ["int8", "int16", {"r1": "int16"}, {"scores": "int16"}])
def test_the_model_compiles_whole_and_is_as_accurate_as_simulated(tmp_path, precision, exported):
    pixels = photos(tmp_path / "photos", 32)
    given = qopt.quantize(net(), tmp_path / "photos", "rvc4", precision=precision, **PIXELS).model
    compiled, frames, simulator = given, normalized(pixels), qopt.Simulator(given)
    if exported:
        qopt.export(given, tmp_path / "out")
        compiled = with_overrides(tmp_path / "out")
        frames = np.float32(pixels.transpose(0, 3, 1, 2))
    session = open_session(compiled.SerializeToString())
    assert refused_nodes(session) == []
    emulated = [session.run(None, {"image": frame[None]})[0][0] for frame in frames]
    simulated = [simulator.run({"image": x[None]})["scores"][0] for x in normalized(pixels)]
    wanted = scores(net(), normalized(pixels))
    assert sqnr(emulated, wanted) == pytest.approx(sqnr(simulated, wanted), abs=2)


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize(
    "text",
    [
        "(float[1,4,6,6] x) => (y) <float[4,1,1] slopes> { y = PRelu(x, slopes) }",
        "(float[3,4] x, float[3,5] c) => (y) <float[4,5] w> { y = Gemm(x, w, c) }",
    ],
)
def test_operands_that_are_neither_data_nor_plain_weights_compile(text, precision):
    original = model(text)
    feeds = [feeds_for(original, seed) for seed in range(16)]
    given = qopt.quantize(original, feeds, "rvc4", precision=precision).model
    session = open_session(given.SerializeToString())
    assert refused_nodes(session) == []
    assert sqnr(session.run(None, feeds[0])[0], run(original, feeds[0])[0]) > 30


@pytest.mark.parametrize(
    "make", [heads.yolov5, heads.yolox, heads.nanodet, lambda: heads.yolov8(1, "keypoints")]
)
def test_a_head_that_is_rebuilt_for_depthai_compiles_and_keeps_its_values(tmp_path, make):
    data = np.random.default_rng(0).random((8, 3, heads.HEIGHT, heads.WIDTH), np.float32)
    qopt.convert(make(), tmp_path / "out", "rvc4", data=data, effort="plain", analysis=False)
    compiled = with_overrides(tmp_path / "out")
    session = open_session(compiled.SerializeToString())
    assert refused_nodes(session) == []
    emulated = session.run(None, {"x": data[:1]})
    for found, wanted in zip(emulated, run(compiled, {"x": data[:1]}), strict=True):
        assert sqnr(found, wanted) > 35

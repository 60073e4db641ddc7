"""Run quantized models and their exported folders in Qualcomm's emulator: `make test-qnn`."""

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

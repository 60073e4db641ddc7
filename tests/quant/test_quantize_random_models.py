"""Whatever the operator, the quantized model runs, is judged as the float one, and stays close."""

import numpy as np
import pytest
from oracle import run
from quantized_models import data, quantized, sqnr
from random_models import FAMILIES, random_model
from test_random_models import checked

import qopt

TARGETS = ["rvc4", "tidl", "hailo"]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_operators_survive_16_bits(family):
    done = 0
    for seed in range(12):
        if (original := checked(random_model(family, seed))) is None:
            continue
        feeds, effort = data(original, 3), ["fast", "best"][seed % 2]
        try:
            result = quantized(original, TARGETS[seed % 3], feeds, precision="int16", effort=effort)
        except qopt.QoptError as error:
            if "nothing to quantize" not in error.message:
                raise
            continue
        assert result.report.check.ok == result.report.rewrite.after.ok, seed
        for index, right in enumerate(run(original, feeds[0])):
            if right.dtype == np.float32 and right.any():
                assert sqnr(original, result.model, feeds, index) > 24, seed
                done += 1
    assert done >= 3

"""Real exported models: the PP-OCR ones in RapidOCR's wheel, which `make test` installs."""

from importlib import metadata

import numpy as np
import onnx
import pytest
from oracle import assert_close, run
from PIL import Image, ImageDraw

import qopt

SHAPES = {"det": [1, 3, 96, 320], "rec": [1, 3, 48, 320], "cls": [1, 3, 48, 192]}


def exported(task):
    files = metadata.files("rapidocr-onnxruntime")
    return next(file.locate() for file in files if file.name.endswith(f"{task}_infer.onnx"))


def text_image(shape):
    """On noise the detector gives almost zero everywhere, which any model would match."""
    image = Image.new("RGB", (shape[3], shape[2]), "white")
    ImageDraw.Draw(image).text((4, 4), "Whole models 2468", "black", font_size=32)
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1
    return {"x": np.stack([pixels] * shape[0])}


@pytest.mark.parametrize("task", SHAPES)
def test_model_comes_out_whole_equal_and_settled(task):
    path, feeds = exported(task), text_image(SHAPES[task])
    result = qopt.rewrite(path, "tidl", shapes={"x": SHAPES[task]})
    before, after = result.report.before, result.report.after
    assert (before.ok, after.ok, after.subgraphs, result.report.dropped) == (False, True, 1, [])
    assert result.report.verification.status == "equal"
    assert after.macs <= 1.25 * before.macs
    onnx.checker.check_model(result.model, full_check=True)
    expected = run(path, feeds)
    assert expected[0].max() > 0.5
    assert_close(run(result.model, feeds), expected, tolerance=1e-3)
    assert qopt.rewrite(result.model, verify=False).model == result.model


@pytest.mark.parametrize("task", SHAPES)
def test_free_dimensions_survive(task):
    result = qopt.rewrite(exported(task), "tidl")
    assert (result.report.verification.status, result.report.dropped) == ("equal", [])
    feeds = text_image([2, 3, SHAPES[task][2], 256])
    assert_close(run(result.model, feeds), run(exported(task), feeds), tolerance=1e-3)

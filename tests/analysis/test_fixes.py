"""A printed command must make a model that is fed and shaped as the analyzed one was."""

import shlex

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image
from planted import CNN, built, changed, feeds_for, quantized
from test_findings import DETECTOR

import qopt
from qopt.analysis.fixes import widen
from qopt.cli import main
from qopt.graph.info import update_info


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(finding):
    result = CliRunner().invoke(main, shlex.split(finding.command)[1:])
    assert result.exit_code == 0, result.output


def test_a_fix_calibrates_with_the_same_preprocessing(tmp_path):
    (tmp_path / "DATA").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (4, 12, 12, 3), np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(f"DATA/{index}.png")
    prepared = ((pixels[..., ::-1] - [120, 110, 100]) / 58.395).astype(np.float32)
    case = quantized(built(CNN), [{"x": x.transpose(2, 0, 1)[None]} for x in prepared])
    onnx.save(case.model, "model.onnx")
    fed = {"data": "DATA", "mean": [120, 110, 100], "std": 58.395, "swap_rb": True}
    wrong = case.scaled("branch", 40).qdq
    (found, *_) = qopt.analyze("model.onnx", wrong, target="rvc4", resize="crop", **fed).findings
    assert "--mean 120,110,100 --std 58.395 --resize crop:1 --swap-rb" in found.command
    follow(found)
    assert qopt.analyze("model.onnx", "OUT", data=case.feeds).findings == []


def test_a_fix_pins_the_free_dimensions():
    case = quantized(built(DETECTOR))
    for dim, name in zip(
        case.model.graph.input[0].type.tensor_type.shape.dim[2:], "HW", strict=True
    ):
        dim.dim_param = name
    onnx.save(case.model, "model.onnx")
    follow(qopt.analyze("model.onnx", case.qdq, data=case.feeds, target="rvc4").findings[0])
    dims = onnx.load("OUT").graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_value for dim in dims] == [1, 3, 8, 8]


def test_a_fix_does_not_start_from_the_uncut_model():
    onnx.save(model := built(CNN), "model.onnx")
    cut = quantized(qopt.rewrite(model, "rvc4", end=["deep"]).model, feeds_for(model))
    report = qopt.analyze("model.onnx", cut.scaled("branch", 40).qdq, data=cut.feeds)
    assert report.findings[0].command.startswith("qopt quantize IN OUT")


def offsets():
    """Rounding either sum loses x behind the offset, so 16 bits for one of them gain nothing."""
    return built(
        """(float[1,8,8,8] x) => (float[1,8,8,8] y) <float[8,8,1,1] w1, float[8,8,1,1] w2,
         float[8,8,1,1] w3, float[8] b1, float[8] b2, float[8] b3>
        { one = Conv(x, w1, b1)  two = Conv(one, w2, b2)  y = Conv(two, w3, b3) }""",
        **dict.fromkeys(["w1", "w2", "w3"], lambda _: np.eye(8)[..., None, None]),
        b1=lambda _: 200 * np.eye(8)[0],
        b2=lambda _: 200 * (np.eye(8)[1] - np.eye(8)[0]),
        b3=lambda _: -200 * np.eye(8)[1],
    )


def test_the_first_fix_with_16_bits_takes_in_the_others():
    feeds = feeds_for(model := offsets())
    qdq = qopt.quantize(model, feeds, "rvc4", precision="int8").model
    update_info(qdq, target=None)  # so that no fix is tried, and each finding keeps its own
    report = qopt.analyze(model, qdq, data=feeds)
    widened = [finding.options[1::2] for finding in report.findings]
    assert sorted(widened[0]) == ["one=int16", "two=int16"]
    assert len(widened[1]) == 1


def test_a_fix_keeps_what_the_model_was_quantized_with():
    onnx.save(model := built(CNN), "model.onnx")
    feeds = feeds_for(model)
    asked = {"effort": "best", "precision": {"deep": "int16"}, "max_16bit": 0.01}
    qdq = qopt.quantize(model, feeds, "rvc4", **asked).model
    scale = next(node.input[1] for node in qdq.graph.node if node.input[0] == "branch")
    wrong = changed(qdq, **{scale: lambda step: step * 40})
    (found, *_) = qopt.analyze("model.onnx", wrong, data=feeds).findings
    assert found.command.endswith("DATA --effort best --max-16bit 0.01 --precision deep=int16")


def test_a_fix_overrides_only_what_it_sets_itself():
    earlier = {"precision": {"a": "int8", "b": "int16"}, "max_16bit": 0.1}
    assert widen("", "a").shell_lines("m", [], [], earlier) == [
        "qopt quantize m OUT --data DATA --precision a=int16 --precision b=int16 --max-16bit 0.1"
    ]

"""Hold the rvc4 folders to modelconverter, luxonis-ml and DepthAI. `make test-luxonis` runs this."""

import os
import subprocess
from pathlib import Path

import head_models
import numpy as np
import pytest
from handed_models import (
    MEAN,
    PIXELS,
    POSE,
    STD,
    depths,
    inputs,
    net,
    quantized,
    quantized_pose,
    read_json,
)
from oracle import model

import qopt

SOUND = ["one", "two", "float", "int16", "fp16", "bytes", "tokens", "masks"]
SPOILED = {
    "unknown_key": ("modelconverter.yaml", "onnx_simplification", "simplification"),
    "unknown_tensor": ("overrides.json", '"r1"', '"r9"'),
    "bad_layout": ("config.json", "NHWC", "NHW"),
}
TOKENS = """(int32[1,8] ids, float[1,8,4] extra) => (y) <float[20,4] table> {
    e = Gather(table, ids) y = Add(e, extra) }"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("luxonis")


@pytest.fixture(scope="module")
def answers(root):
    one, two = {"image": inputs()}, {"image": inputs(), "depth": depths()}
    tokens = {"ids": np.ones((2, 8), np.int32), "extra": np.random.default_rng(0).random((2, 8, 4))}
    frames = np.random.default_rng(0).random((4, 3, 64, 96), np.float32)
    in_bytes = qopt.rewrite(model(POSE), "rvc4", two_bytes="depth").model
    exports = {
        **dict.fromkeys(["one", *SPOILED], (quantized("rvc4"), {"data": one})),
        "two": (quantized_pose(), {"data": two}),
        "float": (net(), {"data": one, "swap_rb": True, **PIXELS}),
        "int16": (net(), {"data": one, "precision": "int16", **PIXELS}),
        "fp16": (net(), {"precision": "fp16", **PIXELS}),
        "bytes": (
            in_bytes,
            {
                "data": one | {"depth": depths().astype("<u2").view(np.uint8)},
                "mean": {"image": MEAN},
                "std": {"image": STD},
            },
        ),
        "masks": (
            qopt.quantize(head_models.yolov8(2, "masks"), frames, "rvc4", effort="plain").model,
            {"data": frames, "std": 255},
        ),
        "tokens": (qopt.quantize(model(TOKENS), tokens, "rvc4").model, {"data": tokens}),
    }
    (root / "model.dlc").write_bytes(b"stands for a DLC")
    for name, (given, options) in exports.items():
        qopt.export(given, root / name, "rvc4", **options)
        qopt.finish(root / name, root / "model.dlc")
    for name, (file, old, new) in SPOILED.items():
        (root / name / file).write_text((root / name / file).read_text().replace(old, new))
    driver = [
        os.environ["LUXONIS_PYTHON"],
        Path(__file__).with_name("luxonis_driver.py"),
        root / "answers.json",
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": str(root)}
    subprocess.run(
        [*driver, *(root / name for name in exports)], check=True, cwd=root, env=environment
    )
    return read_json(root / "answers.json")


def after(arguments, flag):
    return arguments[arguments.index(flag) + 1]


@pytest.mark.parametrize("name", SOUND)
def test_the_validators_accept_the_folder_and_the_model_reaches_snpe_unchanged(root, answers, name):
    found = answers[name]
    assert found.get("error") is None
    assert found["is_archive"]
    given = Path(after(found["commands"]["snpe-onnx-to-dlc"], "-i"))
    assert given.read_bytes() == (root / name / "model.onnx").read_bytes()


@pytest.mark.parametrize("name", SPOILED)
def test_the_validators_can_fail(answers, name):
    assert "error" in answers[name]


@pytest.mark.parametrize("name", ["one", "two"])
def test_every_override_is_read_and_the_input_list_is_ours(root, answers, name):
    overrides, found = read_json(root / name / "overrides.json"), answers[name]
    assert found["encodings"] == [
        len(overrides["activation_encodings"]),
        len(overrides["param_encodings"]),
    ]
    assert (
        found["input_list"].replace(f"{root / name}/", "")
        == (root / name / "input_list.txt").read_text()
    )
    assert after(found["commands"]["snpe-dlc-quant"], "--bias_bitwidth") == "32"
    assert "--override_params" in found["commands"]["snpe-dlc-quant"]


def test_a_16_bit_input_is_not_reset_and_the_readmes_example_sends_its_codes(root, answers):
    found = answers["two"]
    passed = root / "two" / after(found["commands"]["snpe-onnx-to-dlc"], "--quantization_overrides")
    (entry,) = read_json(passed)["activation_encodings"]["depth"]
    assert entry["bitwidth"] == 16
    assert found["depthai_inputs"] == [["image", "IMAGE"], ["depth", "RAW"]]
    kind, codes = found["sent"]["depth"]
    assert kind == "U16F"
    assert [(code + entry["offset"]) * entry["scale"] for code in codes] == pytest.approx(
        [1000, 2500], abs=0.1
    )


def test_the_readmes_commands_are_modelconverters(root, answers):
    arguments = ["convert", "rvc4", "modelconverter.yaml", "native", "output", "model"]
    assert answers["one"]["arguments"] == arguments
    assert "qopt finish . output/model/model.dlc" in (root / "one/README.md").read_text()


def test_float16_skips_the_quantizer(answers):
    assert "snpe-dlc-quant" not in answers["fp16"]["commands"]
    assert answers["fp16"]["sent"] == {"image": ["FP16", [1000, 2500]]}

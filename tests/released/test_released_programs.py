"""The commands and programs in the manual of release 118dd65, on small stand-ins.

They are frozen here, so that a later manual cannot drop one. Only public names are used.
"""

import importlib
import inspect
import json
import math
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from handed_models import parsed
from PIL import Image
from released_files import save_model

import qopt
from qopt import kernels

DETECTOR = """(float[1,3,8,8] images) => (float[1,7,6,6] found) <float pixels={100}> {
    c = Conv(images, w)  t = Relu(c)  b = Conv(t, u)  boxes = Mul(b, pixels)
    s = Conv(t, v)  scores = Sigmoid(s)  found = Concat<axis=1>(boxes, scores) }"""
FREE = (
    "(float[N,3,H,W] {0}) => (float[N,4,h,v] y) {{ c = Conv<strides=[2,2]>({0}, w)  y = Relu(c) }}"
)
ANSWER = (0, 1)  # the status says what was found

COMMANDS = {
    "README": "qopt convert model.onnx out --target tidl --data inputs.npy",
    "analyze": "qopt analyze model.onnx qdq.onnx --target rvc4 --data photos/ --std 255 --html report.html",
    "commands": "qopt rewrite in.onnx out.onnx --target tidl --fold-preprocessing --mean imagenet --std imagenet --swap-rb --nhwc --uint8",
    "commands, in place": "qopt rewrite in.onnx in.onnx --target tidl",
    "data": "qopt simulate qdq.onnx --data photos/ --mean imagenet --std imagenet --resize crop:0.875",
    "convert": "qopt convert model.onnx out/ --target tidl --data photos/ --mean imagenet --std imagenet",
    "export": "qopt export qdq.onnx out/ --target rvc4 --data photos/",
    "hailo": "qopt check yolo11n.onnx --target hailo\nqopt rewrite yolo11n.onnx out.onnx --target hailo --cut-tail",
    "quantize": "qopt quantize in.onnx out.onnx --target rvc4 --data photos/ --mean imagenet --std imagenet",
    "rule-language": "qopt rules test my.rules\nqopt rewrite in.onnx out.onnx --target tidl --rules my.rules",
    "rvc4": "qopt rewrite rgbd.onnx out.onnx --target rvc4 --two-bytes depth",
    "simulate": "qopt simulate qdq.onnx --data x.npy --arithmetic tidl --soc TDA4VM --layers",
    "catalog": "qopt targets\nqopt rules list --target tidl\nqopt rules show max_pool_cascade",
    "pose-on-am62a": """qopt rewrite pose.onnx whole.onnx --target tidl --soc AM62A --sdk 10.1 --shape input=1,3,256,192 --strict
        qopt analyze whole.onnx --data photos/ --mean imagenet --std imagenet --html risks.html
        qopt export whole.onnx out/ --data photos/ --mean imagenet --std imagenet""",
    "detector-at-8-bits": """qopt analyze detector.onnx --target tidl --data photos/ --std 255 --html report.html
        qopt convert detector.onnx out/ --target tidl --data photos/ --std 255 --max-16bit 0.3""",
}  # fmt: skip


@pytest.fixture(autouse=True)
def stand_ins(released):
    for name in ("model", "in"):
        shutil.copy("float.onnx", f"{name}.onnx")
    shutil.copy("quantized.onnx", "qdq.onnx")
    for name in ("detector", "yolo11", "yolo11n"):
        save_model(
            f"{name}.onnx", DETECTOR, {"w": (8, 3, 3, 3), "u": (4, 8, 1, 1), "v": (3, 8, 1, 1)}
        )
    save_model("pose.onnx", FREE.format("input"), {"w": (4, 3, 3, 3)})
    np.save("inputs.npy", np.random.default_rng(0).standard_normal((32, 1, 3, 8, 8), np.float32))
    Path("frames").mkdir()
    for number, frame in enumerate(np.random.default_rng(0).integers(300, 9000, (16, 8, 8))):
        Image.fromarray(frame.astype(np.uint16)).save(f"frames/{number:02}.png")


@pytest.mark.parametrize("page", COMMANDS)
def test_commands(shell, page):
    for line in COMMANDS[page].splitlines():
        assert shell(line)


def test_own_target(shell):
    text = "(float[1,2,8,8] x) => (float[1,2,8,8] y) { p = MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)  y = Tanh(p) }"
    save_model("model.onnx", text, {})
    shell("qopt rules test mychip")
    shell("qopt check model.onnx --target mychip", (1,))
    shell("qopt rewrite model.onnx out.onnx --target mychip --sdk 1.0 --strict")
    assert qopt.check("out.onnx").ok


def test_traces(shell):
    for name in ("traces_32bit", "traces_8bit", "host", "device"):
        shutil.copytree("trace_tidl", name)
    Path("artifacts/tempDir").mkdir(parents=True)
    shutil.copy(next(Path("host").glob("*layer_info.txt")), "artifacts/tempDir")
    Image.open("photos/00.png").save("photo.jpg")
    shell("qopt traces traces_32bit/ traces_8bit/ --html report.html")
    shell("qopt traces host/ device/ --layer-info artifacts/tempDir")
    shell("qopt simulate qdq.onnx --arithmetic tidl --data photo.jpg --trace ours/")
    assert "departs" in shell("qopt traces ours/ device/", (1,))  # the device saw another input


def test_hailo_how_tos(shell):
    shell(
        "qopt convert yolo11.onnx out/ --target hailo --data photos/ --std 255 --resize letterbox --no-analysis"
    )
    parsed(Path("out"), Path("model.hn"))
    with tarfile.open("out/model.har", "w") as archive:
        archive.add("model.hn")
    assert "wrote" in shell("qopt finish out/ out/model.har")
    shutil.copy("out/model.onnx", "model.onnx")
    shutil.copy("out/model.har", "model.har")
    shutil.copy("out/level2.alls", "my.alls")
    shell("qopt check model.onnx --target hailo --har model.har", ANSWER)
    shell("qopt check model.onnx --alls my.alls --har model.har --images photos/", ANSWER)


def test_depth_on_rvc4(shell):
    shell(
        "qopt convert rgbd.onnx out/ --target rvc4 --float32 --data image=photos/ --data depth=frames/ "
        "--mean image=imagenet --std image=imagenet --precision depth=int16 --max-16bit 0.5"
    )
    Path("out/output/model").mkdir(parents=True)
    Path("out/output/model/model.dlc").write_bytes(b"network")
    shell("qopt finish out/ out/output/model/model.dlc")
    assert tarfile.is_tarfile("out/model.tar.xz")
    shutil.copy("out/quantized.onnx", "qdq.onnx")
    shutil.copytree("photos", "rgb")
    shutil.copytree("frames", "depth")
    shell(
        "qopt simulate qdq.onnx --data image=rgb/ --data depth=depth/ --mean image=0 --std image=255"
    )


def test_readme_program():
    whole = qopt.rewrite("model.onnx", target="tidl")
    qopt.quantize(whole.model, "photos/", mean="imagenet", std="imagenet").save("qdq.onnx")
    assert qopt.check("qdq.onnx").ok


def test_python_page_program():
    report = qopt.check("model.onnx", target="tidl", soc="AM62A", sdk="10.1")
    assert "pool" in [node.name for node in report.cpu_nodes if node.needs and node.found]

    save_model("model.onnx", FREE.format("images"), {"w": (4, 3, 3, 3)})
    result = qopt.rewrite("model.onnx", target="tidl", shapes={"images": [1, 3, 640, 640]})
    assert result.report.ok
    assert result.report.verification.ok
    assert result.save("out.onnx") == [Path("out.onnx")]
    assert result.tail is None


def test_quantize_page_program():
    result = qopt.quantize("in.onnx", "photos/", target="rvc4", mean="imagenet", std="imagenet")
    result.save("out.onnx")
    assert result.report.ok
    assert "QuantizeLinear" in {node.op_type for node in result.model.graph.node}


def test_analyze_page_program():
    report = qopt.analyze("model.onnx", "qdq.onnx", data="photos/", mean="imagenet", std="imagenet")
    Path("report.html").write_text(report.to_html(), "utf-8")
    assert "scores" in Path("report.html").read_text("utf-8")
    # Pixels of 0 to 255 saturate a model that was calibrated on normalized ones.
    report = qopt.analyze("model.onnx", "qdq.onnx", data="photos/", mean=0, std=1)
    assert report.findings
    for finding in report.findings:
        assert finding.kind
        assert finding.cure
        assert isinstance(finding.tensor, str | None)


def test_simulate_page_program():
    report = qopt.simulate("qdq.onnx", "photos/", "out.npz", mean="imagenet", std="imagenet")
    assert report.inputs == len(np.load("out.npz")["scores"]) == 16

    x = np.load("x.npy")[:1]
    simulator = qopt.Simulator("qdq.onnx", arithmetic="tidl", threads=2, soc="AM62A")
    assert simulator.run({"input": x})["scores"].shape == (1, 5)
    tensor = simulator.inspect({"input": x})["input"]
    np.testing.assert_allclose((tensor.data - tensor.zero_point) * tensor.scale, x, atol=0.02)
    assert tensor.saturated_high == 0
    assert simulator.layers


def test_kernels_page_programs():
    x = np.full((1, 56, 56, 64), 131, np.uint8)
    weights = np.ones((32, 3, 3, 64), np.int8)
    multiplier = kernels.Multiplier.float32(0.02, np.full(32, 0.01), 0.05)
    output = kernels.Requantize(multiplier, np.uint8, zero_point=10)
    conv = kernels.Convolution(weights, dtype=np.uint8, zero_point=128, padding=1, output=output)
    assert conv(x, threads=2)[0, 1, 1, 0] == 17

    x, y = kernels.Quantization(np.int16, 4 / 32768), kernels.Quantization(np.int8, 1 / 127)
    unit = kernels.PiecewiseLinear.from_function(math.tanh, x, y, pieces=9)
    assert unit.worst_error(math.tanh, x, y) < 1.6


def test_every_public_name_and_keyword_is_still_there():
    for name, keywords in json.loads(Path("signatures.json").read_text()).items():
        module, _, attribute = name.rpartition(".")
        found = getattr(importlib.import_module(module), attribute)
        if keywords:
            today = inspect.signature(found).parameters
            assert today.keys() >= {*keywords["positional"], *keywords["named"]}, name
            assert list(today)[: len(keywords["positional"])] == keywords["positional"], name


def test_every_option_is_still_there(shell):
    for command, options in json.loads(Path("options.json").read_text()).items():
        listed = shell(f"qopt {command} --help").replace(",", " ").split()
        assert set(options) <= set(listed), command

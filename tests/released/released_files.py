"""Have a release of qopt write one small file of each stored format: QOPT FOLDER.

A release's folder is written once, by that release, and never changed. That of 118dd65 also
holds the rule file and the target folder of its manual, and lists of its public names and options.
"""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

CLASSIFIER = """(float[1,3,8,8] input) => (float[1,5] scores) {
    [conv1] c1 = Conv<pads=[1,1,1,1]>(input, w1, b1)  [relu1] r1 = Relu(c1)
    [pool] p = MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(r1)
    [conv2] c2 = Conv(p, w2)  [relu2] r2 = Relu(c2)
    [mean] m = GlobalAveragePool(r2)  [flatten] f = Flatten(m)
    [dense] scores = Gemm<transB=1>(f, w3, b3) }"""
CLASSIFIER_WEIGHTS = {"w1": (4, 3, 3, 3), "b1": (4,), "w2": (8, 4, 1, 1), "w3": (5, 8), "b3": (5,)}
RGBD = """(float[1,3,8,8] image, float[1,1,8,8] depth) => (float[1,4,8,8] heat)
    <float per_metre={0.001}> {
    c = Conv(image, u)  r = Relu(c)  metres = Mul(depth, per_metre)  d = Conv(metres, v)
    s = Add(r, d)  heat = Conv(s, w) }"""
RGBD_WEIGHTS = {"u": (4, 3, 1, 1), "v": (4, 1, 1, 1), "w": (4, 4, 1, 1)}

PIXELS = "--mean imagenet --std imagenet"
SIMULATE = "simulate quantized.onnx --data x.npy"
# Each command's JSON report is stored under its name.
COMMANDS = {
    "check": "check float.onnx --target tidl --soc AM62A --sdk 10.1",
    "check_hailo": "check float.onnx --target hailo",
    "rewrite": "rewrite float.onnx rewritten.onnx --target tidl --soc AM62A --sdk 10.1 "
    f"--fold-preprocessing {PIXELS} --swap-rb --nhwc --uint8",
    "rewrite_two_bytes": "rewrite rgbd.onnx two_bytes.onnx --target rvc4 --two-bytes depth",
    "rewrite_cut": "rewrite float.onnx head.onnx --target tidl --end r2",
    "verify": "verify float.onnx rewritten.onnx",
    "quantize": f"quantize float.onnx quantized.onnx --target tidl --data photos {PIXELS} "
    "--save-stats float.stats",
    "quantize_mixed": f"quantize float.onnx mixed.onnx --target rvc4 --data photos {PIXELS} "
    "--max-16bit 0.5",
    "simulate": f"{SIMULATE} --output outputs.npz --layers",
    "simulate_trace": f"{SIMULATE} --arithmetic tidl --trace trace_qopt",
    "simulate_tidl": f"{SIMULATE} --arithmetic tidl --trace trace_tidl --trace-format tidl",
    "traces": "traces trace_qopt trace_tidl",
    "analyze": "analyze float.onnx quantized.onnx --data x.npy",
    "export_tidl": "export quantized.onnx tidl --data x.npy",
    "export_rvc4": "export mixed.onnx rvc4 --data x.npy",
    "export_hailo": f"export float.onnx hailo --target hailo --data photos {PIXELS} "
    "--precision r1=int16",
    "check_alls": "check float.onnx --alls hailo/level2.alls --images 16",
    "convert": f"convert float.onnx converted --target tidl --data photos {PIXELS}",
}


def save_model(path, text, shapes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> g {text}')
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.normal(0.05, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)


def save_photos(folder):
    folder.mkdir()
    for number, pixels in enumerate(np.random.default_rng(1).integers(0, 256, (16, 8, 8, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number:02}.png")


def write(qopt, folder):
    (folder / "reports").mkdir(parents=True)
    save_model(folder / "float.onnx", CLASSIFIER, CLASSIFIER_WEIGHTS)
    save_model(folder / "rgbd.onnx", RGBD, RGBD_WEIGHTS)
    save_photos(folder / "photos")
    np.save(folder / "x.npy", np.random.default_rng(2).uniform(-2, 2, (2, 3, 8, 8)).astype("f4"))
    for name, line in COMMANDS.items():
        words = [qopt, *shlex.split(line), "--json"]
        done = subprocess.run(words, cwd=folder, capture_output=True, check=False)
        assert done.returncode in (0, 1), done.stderr
        (folder / "reports" / f"{name}.json").write_bytes(done.stdout)


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute(), Path(sys.argv[2]))

"""Small models and data for the export tests, and ways to read a folder that use none of qopt."""

import json
import logging
import os
from functools import cache

import numpy as np
import onnx
from click.testing import CliRunner
from oracle import model, run
from PIL import Image

import qopt
from qopt.cli import main

EFFORT = int(os.environ.get("QOPT_TEST_EFFORT", "1"))
MEAN, STD = [120.0, 110.0, 100.0], [60.0, 55.0, 50.0]
PIXELS = {"mean": MEAN, "std": STD}
NET = """(float[1,3,16,16] image) => (scores)
    <float[8,3,3,3] w1, float[8] b1, float[8,8,3,3] w2, float[8] b2, float[8,8,1,1] w3,
     float[5,8] w4, float[5] b4, float zero={0}, float six={6}> {
    [conv1] c1 = Conv<pads=[1,1,1,1]>(image, w1, b1) [relu1] r1 = Relu(c1)
    [conv2] c2 = Conv<pads=[1,1,1,1]>(r1, w2, b2) [relu6] r2 = Clip(c2, zero, six)
    [conv3] c3 = Conv(r2, w3) [add] sum = Add(c3, r1) [relu3] r3 = Relu(sum)
    [pool] pooled = GlobalAveragePool(r3) [flatten] flat = Flatten(pooled)
    [dense] scores = Gemm<transB=1>(flat, w4, b4) }"""
POSE = """(float[1,3,16,16] image, float[1,1,16,16] depth) => (heat, distance)
    <float[4,3,3,3] w1, float[4] b1, float[4,1,1,1] w2, float[4,4,1,1] w3, float per_metre={0.001}> {
    [conv1] c1 = Conv<pads=[1,1,1,1]>(image, w1, b1) [relu1] r1 = Relu(c1)
    [conv3] c3 = Conv(r1, w3) [gate] heat = Sigmoid(c3)
    [scale] metres = Mul(depth, per_metre) [conv2] c2 = Conv(metres, w2)
    [weigh] distance = Mul(c2, heat) }"""


def photos(folder, count=6, size=16):
    """Writes them, and returns their pixels as NHWC."""
    folder.mkdir()
    pixels = np.random.default_rng(1).integers(0, 256, (count, size, size, 3), np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number:03}.png")
    return pixels


def normalized(pixels):
    return np.ascontiguousarray(((pixels - np.array(MEAN)) / STD).transpose(0, 3, 1, 2), np.float32)


def inputs(count=6):
    return normalized(np.random.default_rng(1).integers(0, 256, (count, 16, 16, 3), np.uint8))


def depths(count=6):
    return np.random.default_rng(2).integers(300, 9000, (count, 1, 16, 16)).astype(np.float32)


def net():
    return model(NET, opset=13)


@cache
def quantized(target, wide=(), **options):
    precision = {"": "int8"} | dict.fromkeys(wide, "int16")
    data = {"image": inputs()}
    return qopt.quantize(
        net(), data, target, **PIXELS, precision=precision, verify=False, **options
    ).model


@cache
def quantized_pose():
    data, precision = {"image": inputs(), "depth": depths()}, {"depth": "int16", "heat": "fp16"}
    pixels = {key: {"image": numbers} for key, numbers in PIXELS.items()}
    return qopt.quantize(
        model(POSE, 13), data, "rvc4", **pixels, precision=precision, verify=False
    ).model


def by_onnxruntime(folder, proto=None, **options):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        items = iter(inputs())

        def get_next(self):
            return next(({"image": image[None]} for image in self.items), None)

    onnx.save(proto or net(), folder / "float.onnx")
    logging.disable(logging.WARNING)
    try:
        quantization.quantize_static(
            folder / "float.onnx", folder / "qdq.onnx", Reader(), **options
        )
    finally:
        logging.disable(logging.NOTSET)
    return folder / "qdq.onnx"


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def read_json(path):
    return json.loads(path.read_text())


def checked(path):
    proto = onnx.load(path)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def constants(proto):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def sqnr(found, wanted):
    found, wanted = np.float64(found), np.float64(wanted)
    return 10 * np.log10(np.square(wanted).sum() / max(np.square(found - wanted).sum(), 1e-30))


def scores(given, images, name="image"):
    return np.concatenate([run(given, {name: image[None]})[0] for image in images])


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def mutated(text, pieces, dice):
    for _ in range(dice.randint(1, 4)):
        at, other = dice.randrange(len(text) + 1), dice.randrange(len(text) + 1)
        new = dice.choice(["", dice.choice(pieces), text[other : other + dice.randrange(30)]])
        text = text[:at] + new + text[at + dice.choice([0, 0, 1, 8]) :]
    return text


def parsed(folder, path):
    """Write a .hn file as Hailo's parser might: numbered with gaps, activations fused in."""
    graph, layers, made = onnx.load(folder / "model.onnx").graph, {}, {}
    kinds = {
        "Conv": "conv",
        "Gemm": "dense",
        "MatMul": "matmul",
        "Softmax": "softmax",
        "Add": "ew_add",
    }

    def add(kind, sources, original, **more):
        name = f"model/{kind}{7 + 3 * len(layers)}"
        layers[name] = {"type": kind, "input": sources, "original_names": [original], **more}
        return name

    for info in reversed(graph.input):
        n, c, h, w = (dim.dim_value for dim in info.type.tensor_type.shape.dim)
        made[info.name] = add("input_layer", [], info.name, output_shapes=[[-n, h, w, c]])
    for node in graph.node:
        sources = [made[name] for name in node.input if name in made]
        if node.op_type in kinds or len(sources) > 1:
            sources = [add(kinds.get(node.op_type, "ew_mult"), sources, node.name)]
        else:
            layers[sources[0]]["original_names"].append(node.name)
        made |= dict.fromkeys(node.output, sources[0])
    for info in graph.output:
        add("output_layer", [made[info.name]], "out")
    path.write_text(json.dumps({"name": "model", "layers": layers}))
    return {
        n: name.split("/")[1] for name, layer in layers.items() for n in layer["original_names"]
    }

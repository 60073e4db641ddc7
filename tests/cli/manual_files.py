"""Small stand-ins for the files that the manual's commands name."""

import json
import runpy
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import head_models
import numpy as np
import onnx
from handed_models import NET, by_onnxruntime, net, parsed, photos, scores
from onnx import numpy_helper
from oracle import model
from PIL import Image

import qopt

ROOT = Path(__file__).parents[2]
COUNT = 6
IMAGENET = np.array([123.675, 116.28, 103.53]), np.array([58.395, 57.12, 57.375])
POSE = """(float[N,3,256,192] input) => (x, y)
    <float[8,3,4,4] w, float[48,384] u, float[48,512] v,
     int64[3] rows={0,8,48}, float tiny={0.001}> {
    c = Conv<strides=[4,4]>(input, w)  r = Relu(c)
    p = MaxPool<kernel_shape=[8,8], strides=[8,8]>(r)
    f = Reshape(p, rows)  n = ReduceL2<axes=[2]>(f)  m = Clip(n, tiny)  g = Div(f, m)
    x = MatMul(g, u)  y = MatMul(g, v) }"""
RGBD = """(float[1,3,16,16] image, float[1,1,16,16] depth) => (heat)
    <float16[4,3,1,1] u, float[4,1,1,1] v, float[17,4,4,4] w, float[4,4,1,1] k,
     float per_metre={0.001}> {
    half = Cast<to=10>(image)  c = Conv(half, u)  f = Cast<to=1>(c)  r = Relu(f)  e = Conv(r, k)
    metres = Mul(depth, per_metre)  d = Conv(metres, v)  s = Add(e, d)
    heat = Conv<strides=[4,4]>(s, w) }"""
THRESHOLDED = (
    NET.replace("=> (scores)", "=> (scores, is_found)")[:-1] + " is_found = Greater(scores, zero) }"
)


def save(proto, path):
    onnx.save(onnx.shape_inference.infer_shapes(proto), path)


def noise_photos():
    photos(Path("photos"), COUNT)
    shutil.copytree("photos", "val")


def classifier():
    """model.onnx, with photos that are labelled by its own answers."""
    save(net(), "model.onnx")
    pixels = photos(Path("photos"), COUNT)
    shutil.copytree("photos", "val")
    fed = ((pixels - IMAGENET[0]) / IMAGENET[1]).transpose(0, 3, 1, 2).astype(np.float32)
    answers = [int(row.argmax()) for row in scores(net(), fed)]
    for number, answer in enumerate(answers):
        Path(f"classes/{answer}").mkdir(parents=True, exist_ok=True)
        shutil.copy(f"photos/{number:03}.png", f"classes/{answer}")
    test_set = list(zip(fed[:, None], answers, strict=True))
    return {"np": np, "qopt": qopt, "x": fed[:1], "test_set": test_set}


def quantized_classifier():
    names = classifier()
    result = qopt.quantize("model.onnx", "photos", "rvc4", mean="imagenet", std="imagenet")
    result.save("qdq.onnx")
    return names


def rewritten_classifier():
    classifier()
    qopt.rewrite("model.onnx", "tidl").save("rewritten.onnx")


def traced_classifier():
    quantized_classifier()
    shutil.copy("photos/000.png", "photo.png")
    Image.open("photo.png").save("photo.jpg")
    qopt.simulate("qdq.onnx", "photo.jpg", arithmetic="tidl", trace="device", trace_format="tidl")


def retrained_classifier():
    classifier()
    retrained = net()
    for weight in (w for w in retrained.graph.initializer if w.dims):
        values = numpy_helper.to_array(weight)
        weight.CopyFrom(numpy_helper.from_array(values * np.float32(1.01), weight.name))
    save(retrained, "retrained.onnx")


def foreign_classifier():
    classifier()
    by_onnxruntime(Path())


def hub_classifier():
    classifier()
    Path("hub").mkdir()
    save(model(NET.replace("image", "pixel_values"), opset=13), "hub/model.onnx")
    mean, std = (list(values / 255) for values in IMAGENET)
    processor = {"do_normalize": True, "image_mean": mean, "image_std": std, "do_resize": True}
    processor |= {"size": {"height": 16, "width": 16}, "do_rescale": True}
    names = dict(enumerate(("emu", "dog", "cat", "bee", "ant")))
    Path("hub/preprocessor_config.json").write_text(json.dumps(processor))
    Path("hub/config.json").write_text(json.dumps({"id2label": names}))
    for folder in list(Path("classes").iterdir()):
        folder.rename(folder.with_name(names[int(folder.name)]))


def thresholded_classifier():
    noise_photos()
    save(model(THRESHOLDED, opset=13), "post.onnx")


def pose():
    noise_photos()
    save(model(POSE, opset=13), "pose.onnx")


def rgbd():
    noise_photos()
    save(model(RGBD), "rgbd.onnx")
    Path("frames").mkdir()
    for number, frame in enumerate(np.random.default_rng(0).integers(300, 9000, (COUNT, 16, 16))):
        Image.fromarray(frame.astype(np.uint16)).save(f"frames/{number:03}.png")
    shutil.copytree("frames", "val_frames")


class _NetWithAttention(head_models.Net):
    def features(self, stride):
        features = super().features(stride)
        if stride != 8:
            return features
        heads = self("Reshape", self.conv(features, 12), [1, 2, 6, -1])
        queries, keys, values = self.split(heads, [2, 2, 2], 2)
        products = self("MatMul", self("Transpose", queries, perm=[0, 1, 3, 2]), keys)
        weights = self("Softmax", self("Mul", products, 0.5), axis=-1)
        mixed = self("MatMul", values, self("Transpose", weights, perm=[0, 1, 3, 2]))
        shape = [1, 4, head_models.HEIGHT // stride, head_models.WIDTH // stride]
        return self("Add", features, self.conv(self("Reshape", mixed, shape), 6, inputs=4))


def _ultralytics(path, extra):
    noise_photos()
    with mock.patch.object(head_models, "Net", _NetWithAttention):
        proto = head_models.yolov8(extra=extra)
    for number, node in enumerate(proto.graph.node):
        node.name = f"node{number}"
    save(proto, path)


def yolo11():
    _ultralytics("yolo11.onnx", "")


def yoloe():
    _ultralytics("yoloe.onnx", "masks")
    qopt.export("yoloe.onnx", "failed", "hailo")
    parse_as_hailo_would(Path("failed"), Path("yoloe.har"))


def hailo_files():
    yolo11()
    save(net(), "model.onnx")
    qopt.export("model.onnx", "out", "hailo", data="photos", std=255)
    parse_as_hailo_would(Path("out"), Path("model.har"))
    shutil.copy("out/level1.alls", "my.alls")


def parse_as_hailo_would(folder, har):
    parsed(folder, Path("model.hn"))
    with tarfile.open(har, "w") as archive:
        archive.add("model.hn")


def shapes(count=COUNT):
    runpy.run_path(str(ROOT / "examples/shapes.py"))["write_folder"](Path(), count)


def detector():
    shapes()
    shutil.copy("shapes.onnx", "detector.onnx")


def yolox_nano():
    """The tutorial's detector, made to take BGR pixels of 0 to 255, as YOLOX does."""
    shapes()
    proto = onnx.load("shapes.onnx")
    (first,) = (w for w in proto.graph.initializer if w.name == proto.graph.node[0].input[1])
    first.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(first)[:, ::-1] / 255, first.name))
    onnx.save(proto, "yolox_nano.onnx")

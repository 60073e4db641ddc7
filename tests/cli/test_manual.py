"""The how-tos' commands run as they are written, on small stand-ins; the docs' links lead somewhere."""

import json
import re
import shlex
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from handed_models import command, parsed, photos
from oracle import model
from PIL import Image
from yolo_models import yolo

ROOT = Path(__file__).parents[2]
POSE = """(float[N,3,256,192] input) => (x, y)
    <float[8,3,4,4] w, float[48,32] u, float[48,32] v, int64[3] rows={0,8,48}, float tiny={0.001}> {
    c = Conv<strides=[4,4]>(input, w)  r = Relu(c)  p = MaxPool<kernel_shape=[8,8], strides=[8,8]>(r)
    f = Reshape(p, rows)  n = ReduceL2<axes=[2]>(f)  m = Clip(n, tiny)  g = Div(f, m)
    x = MatMul(g, u)  y = MatMul(g, v) }"""
DETECTOR = """(float[1,3,16,16] images) => (found)
    <float[8,3,3,3] w, float[4,8,1,1] u, float[3,8,1,1] v, float[8,8,1,1] k, float pixels={100}> {
    c = Conv(images, w)  t0 = Tanh(c)  c1 = Conv(t0, k)  t1 = Tanh(c1)  c2 = Conv(t1, k)  t2 = Tanh(c2)
    c3 = Conv(t2, k)  t3 = Tanh(c3)  c4 = Conv(t3, k)  t = Tanh(c4)  b = Conv(t, u)  boxes = Mul(b, pixels)
    s = Conv(t, v)  scores = Sigmoid(s)  found = Concat<axis=1>(boxes, scores) }"""
RGBD = """(float[1,3,16,16] image, float[1,1,16,16] depth) => (heat)
    <float16[4,3,1,1] u, float[4,1,1,1] v, float[4,4,1,1] w, float[4,4,1,1] k, float per_metre={0.001}> {
    half = Cast<to=10>(image)  c = Conv(half, u)  f = Cast<to=1>(c)  r = Relu(f)  e = Conv(r, k)
    metres = Mul(depth, per_metre)  d = Conv(metres, v)  s = Add(e, d)  heat = Conv(s, w) }"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "photos", count=16)


def steps(page):
    """Runs the page's next command each time that it is called."""
    (block,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/howto" / page).read_text(), re.S)
    lines = [shlex.split(line) for line in block.replace("\\\n", " ").splitlines()]
    assert len(lines) <= 3

    def step(status=0):
        done = command(*lines.pop(0)[1:])
        assert done.exit_code == status, done.output
        return done.output

    return step


def save(proto, path):
    onnx.save(onnx.shape_inference.infer_shapes(proto), path)


def test_pose_on_am62a():
    save(model(POSE, opset=13), "pose.onnx")
    step = steps("pose-on-am62a.md")
    rewritten = step()
    assert "nodes, in 1 subgraph" in rewritten
    assert "division_by_reciprocal" in rewritten
    assert "AM62A" in step()
    step()
    assert {"model.onnx", "options.json", "README.md"} <= {p.name for p in Path("out").iterdir()}
    assert Path("risks.html").exists()


def test_detector_at_8_bits():
    save(model(DETECTOR), "detector.onnx")
    step = steps("detector-at-8-bits.md")
    assert "(16-bit " in step()
    step()
    assert "output_feature_16bit_names_list" in Path("out/options.json").read_text()
    assert "agreement" in step()


def test_yolo_on_hailo():
    save(yolo("detect")[0], "yolo11.onnx")
    step = steps("yolo-on-hailo.md")
    assert "cut off for the host" in step()
    graph, page = onnx.load("out/model.onnx").graph, Path("out/README.md").read_text()
    assert len(graph.output) == 6
    makers = {node.output[0]: node.name for node in graph.node}
    assert all(f"    {makers[info.name]}  {info.name}\n" in page for info in graph.output)
    parsed(Path("out"), Path("model.hn"))
    with tarfile.open("out/model.har", "w") as archive:
        archive.add("model.hn")
    step()
    assert "shortcut(" in Path("out/level0.alls").read_text()


def test_yoloe_matmul1():
    save(yolo("segment")[0], "yoloe.onnx")
    assert command("export", "yoloe.onnx", "out", "-t", "hailo").exit_code == 0
    names = parsed(Path("out"), Path("model.hn"))
    with tarfile.open("yoloe.har", "w") as archive:
        archive.add("model.hn")
    assert f"= shortcut({names['scores']}, [" in steps("yoloe-matmul1.md")(status=1)


def test_depth_on_rvc4():
    save(model(RGBD), "rgbd.onnx")
    Path("frames").mkdir()
    for number, frame in enumerate(np.random.default_rng(0).integers(300, 9000, (16, 16, 16))):
        Image.fromarray(frame.astype(np.uint16)).save(f"frames/{number:03}.png")
    step = steps("depth-on-rvc4.md")
    step()
    ranges = json.loads(Path("out/overrides.json").read_text())["activation_encodings"]
    assert ranges["depth"][0]["bitwidth"] == 16
    assert {entry[0]["bitwidth"] for entry in ranges.values()} == {8, 16}
    dlc = Path("out", re.search(r"qopt finish \. (\S+)", Path("out/README.md").read_text())[1])
    dlc.parent.mkdir(parents=True)
    dlc.write_bytes(b"network")
    step()
    assert tarfile.is_tarfile("out/model.tar.xz")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_docs_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            goal = page.parent / path if path else page
            if not goal.exists() or (anchor and anchor not in anchors(goal)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken

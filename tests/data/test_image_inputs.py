"""Which inputs are images, and where their channels are."""

import numpy as np
import oracle
import pytest
from PIL import Image

import qopt
from qopt.data.dataset import Dataset
from qopt.data.preprocessing import preprocessing_for
from qopt.graph.load import load
from qopt.graph.source import Source
from qopt.options import DataOptions

TURN = "t = Transpose<perm=[0,3,1,2]>"
POOL = "y = GlobalAveragePool"


def inputs_of(text):
    return load(Source(oracle.model(text))).inputs


@pytest.mark.parametrize(
    ("shape", "constants", "nodes", "channels"),
    [
        ("1,1,32,3", "", f"{POOL}(x)", 1),
        ("1,3,8,13", "", f"{TURN}(x) {POOL}(t)", 3),
        ("N,H,W,13", "<float[13] m>", f"s = Sub(x, m) {TURN}(s) {POOL}(t)", 3),
        ("1,8,4,4", "<float s={1}>", f"q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) {POOL}(d)", 1),
        ("1,3,8,1", "<int64[4] s={1,1,3,8}>", f"t = Reshape(x, s) {POOL}(t)", 3),
        ("1,3,8,6", "<int64[1] a={0}, int64[1] z={8}, int64[1] w={2}>",
         f"s = Slice(x, a, z, w, w) c = Concat<axis=3>(s, s) {TURN}(c) {POOL}(t)", 3),
        ("3,8,6", "<int64[1] a={0}>", f"u = Unsqueeze(x, a) {TURN}(u) {POOL}(t)", 2),
        ("3,8,6", "<int64[1] a={1}>", f"u = Unsqueeze(x, a) {POOL}(u)", None),
        ("1,2,4,4,3", "", f"t = Transpose<perm=[0,4,1,2,3]>(x) {POOL}(t)", 4),
    ],
)  # fmt: skip
def test_the_graph_says_where_the_channels_are(shape, constants, nodes, channels):
    (x,) = inputs_of(f"(float[{shape}] x) => (y) {constants} {{ {nodes} }}")
    assert x.layout.channels == channels


@pytest.mark.parametrize("shape", ["4,6", "1,4,6", "N,4,6"])
def test_a_grey_image_needs_no_axis_for_its_channel(shape):
    inputs = inputs_of(f"""(float[{shape}] x) => (y) <int64[4] s={{-1,1,4,6}}> {{
        t = Reshape(x, s) {POOL}(t) }}""")
    pixels = np.arange(24, dtype=np.uint8).reshape(4, 6)
    (feed,) = Dataset(
        Image.fromarray(pixels), inputs, preprocessing_for(inputs, DataOptions(std=2))
    )
    np.testing.assert_array_equal(feed["x"], (pixels if shape == "4,6" else pixels[None]) / 2)
    assert feed["x"].ndim == len(shape.split(","))


def beside(image, other):
    return inputs_of(f"""(float[{image}] x, float[{other}] state) => (y, z) {{
        {POOL}(x) z = GlobalMaxPool(state) }}""")


def test_a_state_beside_an_image_is_left_alone():
    assert list(
        preprocessing_for(beside("1,3,32,32", "1,16,4,4"), DataOptions(std=255, swap_rb=True))
    ) == ["x"]


@pytest.mark.parametrize("shapes", [("1,3,32,32", "1,4,8,8"), ("1,13,32,32", "1,1,32,32")])
def test_an_input_that_may_be_no_image_needs_a_name(shapes):
    with pytest.raises(qopt.QoptError, match=r"not clear.*'state'"):
        preprocessing_for(beside(*shapes), DataOptions(std=255))
    assert list(preprocessing_for(beside(*shapes), DataOptions(std={"x": 255}))) == ["x"]


@pytest.mark.parametrize("shape", [(1, 1, 8, 3), (1, 5, 4, 3), (1, 3, 2, 4, 4), (1, 6, 9)])
def test_preprocessing_folds_along_the_channels_that_the_graph_reads(shape):
    original = oracle.model(f"(float{list(shape)} x) => (y) {{ {POOL}(x) }}")
    mean = np.arange(1.0, shape[1] + 1)
    folded = qopt.rewrite(original, "rvc4", fold_preprocessing=True, nhwc=True, mean=mean, std=2)
    pixels = np.random.default_rng(0).uniform(0, 255, (1, *shape[2:], shape[1])).astype("f")
    by_hand = np.moveaxis((pixels - mean) / 2, -1, 1).astype("f")
    oracle.assert_close(
        oracle.run(folded.model, {"x": pixels}), oracle.run(original, {"x": by_hand})
    )


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_hailo_gets_a_channels_last_input_as_it_is(tmp_path, channels):
    original = oracle.model(f"""(float[1,3,8,{channels}] x) => (y) <float[4,{channels},3,3] w> {{
        {TURN}(x) y = Conv(t, w) }}""")
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3, 8, channels))
    rewritten = qopt.rewrite(original, "hailo").model
    assert len(rewritten.graph.node) == 2
    qopt.export(rewritten, tmp_path / "out", "hailo", data=pixels / 255, std=255)
    np.testing.assert_array_equal(np.load(tmp_path / "out/calibration.npy"), pixels)
    assert "normalization(" in (tmp_path / "out/level0.alls").read_text()

"""Inputs from folders, arrays and lists, as people keep them."""

import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import oracle
import pytest
from PIL import Image

from qopt import QoptError
from qopt.data.feeds import Feeds
from qopt.data.preprocessing import feeding_steps
from qopt.graph.load import load
from qopt.graph.source import Source

PHOTO = "float[1,3,4,6] x"
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def feeds(inputs, data, mean=None, std=None, swap_rb=False, resize=None, metadata=None):
    model = oracle.model(f"({inputs}) => (float y) {{ y = Cast<to = 1>(x) }}")
    if metadata:
        model.metadata_props.add(key="qopt", value=metadata)
    graph = load(Source(model))
    steps = feeding_steps(graph, mean, std, swap_rb, resize)
    return Feeds(data, graph.inputs, (), steps, one_by_one=True)


def only(*arguments, **options):
    (item,) = feeds(*arguments, **options)
    return item["x"]


def grey(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (6, 4), value).save(path, "PNG")


def firsts(stream, name="x"):
    return [item[name].flat[0] for item in stream]


def test_a_folder_with_subfolders_strays_and_any_script():
    for value, name in enumerate(["A.PNG", "b/1.png", "b/c/2.Png", "\u732b \u00e9.png"]):
        grey(f"d/{name}", value)
    for name in (".hidden/x.png", "__MACOSX/x.png", "._A.PNG", "Thumbs.db", "labels.npy"):
        grey(f"d/{name}", 99)
    Path("d/b/back").symlink_to(Path("d").resolve())
    stream = feeds(PHOTO, "d")
    assert (firsts(stream), firsts(stream), stream.count) == ([0, 1, 2, 3], [0, 1, 2, 3], 4)
    assert "skipped Thumbs.db and 1 more" in stream.notes[0]


@pytest.mark.parametrize("layout", ["1,3,4,6", "1,4,6,3", "3,4,6", "N,3,H,W"])
def test_pixels_in_the_models_layout(layout):
    Image.fromarray(PIXELS).save("a.png")
    x = only(f"float[{layout}] x", "a.png", mean={"x": [1, 2, 3]}, std={"x": 2})
    expected = (PIXELS - np.float32([1, 2, 3])) / 2
    expected = expected if layout.endswith("3") else expected.transpose(2, 0, 1)
    np.testing.assert_array_equal(x, expected[None] if len(layout) > 5 else expected, strict=True)


def palette():
    image = Image.new("P", (6, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    image.info["transparency"] = bytes([0, 128])
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (6, 4), 7), "a.png", [7, 7, 7]),
        (Image.new("1", (6, 4), 1), "a.png", [255, 255, 255]),
        (Image.new("LA", (6, 4), (7, 0)), "a.png", [7, 7, 7]),
        (Image.new("RGBA", (9, 9), (10, 20, 30, 0)), "a.png", [10, 20, 30]),
        (palette(), "a.png", [10, 20, 30]),
        (Image.new("CMYK", (6, 4), (255, 0, 55, 0)), "a.tif", [0, 255, 200]),
        (Image.fromarray(np.full((4, 6), 100 * 257, np.uint16)), "a.png", [100, 100, 100]),
    ],
)
def test_every_mode_becomes_rgb(image, name, colour):
    image.save(name)
    assert only(PHOTO, name)[0, :, 2, 3].tolist() == colour
    assert only(PHOTO, name, swap_rb=True)[0, :, 2, 3].tolist() == colour[::-1]


def test_a_fourth_channel_does_not_fade_the_others():
    Image.new("RGBA", (9, 9), (10, 20, 30, 0)).save("a.png")
    assert only("uint8[1,4,5,6] x", "a.png")[0, :, 2, 3].tolist() == [10, 20, 30, 0]


def test_exif_rotation():
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    Image.fromarray(np.rot90(PIXELS)).save("a.png", exif=exif)
    np.testing.assert_array_equal(only("uint8[1,4,6,3] x", "a.png")[0], PIXELS)


@pytest.mark.parametrize(("name", "dtype"), [("d.png", "u2"), ("d.tif", ">u2"), ("d.tif", "f4")])
def test_depth_keeps_its_bits_beside_a_photo(name, dtype):
    depth = (np.arange(24).reshape(4, 6) * 2801.25).astype(dtype)
    Image.fromarray(depth).save(name)
    Image.fromarray(PIXELS).save("a.png")
    (item,) = feeds(f"{PHOTO}, float[1,1,4,6] d", {"x": "a.png", "d": name}, mean={"x": "imagenet"})
    np.testing.assert_array_equal(item["d"][0, 0], depth)
    np.testing.assert_allclose(item["x"][0, 0], PIXELS[..., 0] - 123.675, 1e-6)


def test_mixed_depths_in_one_channel_are_pointed_out():
    grey("d/a.png", 1)
    Image.fromarray(np.full((4, 6), 900, np.uint16)).save("d/b.png")
    stream = feeds("float[1,1,4,6] x", "d")
    assert firsts(stream) == [1, 900]
    assert "8-bit images (a.png) and deeper ones (b.png)" in stream.notes[0]


def test_crop_and_letterbox():
    Image.fromarray(PIXELS).save("a.png")
    np.testing.assert_array_equal(
        only("uint8[1,4,4,3] x", "a.png", resize="crop")[0], PIXELS[:, 1:5]
    )
    middle = only("uint8[1,2,2,3] x", "a.png", resize="crop:0.5")[0]
    np.testing.assert_array_equal(middle, PIXELS[1:3, 2:4])
    for resize, fill in (("letterbox", 114), ({"x": "Letterbox:0"}, 0)):
        expected = np.pad(PIXELS, [(2, 3), (0, 0), (0, 0)], constant_values=fill)
        np.testing.assert_array_equal(only("uint8[1,9,6,3] x", "a.png", resize=resize)[0], expected)
    assert only("float[1,3,8,W] x", "a.png").shape == (1, 3, 8, 12)


def test_folded_preprocessing_is_not_applied_twice():
    grey("a.png", 9)
    metadata = '{"version": 1, "preprocessing": {"x": {"folded": true}}}'
    assert only(PHOTO, "a.png", resize="crop", metadata=metadata).max() == 9
    with pytest.raises(QoptError, match="twice"):
        feeds(PHOTO, "a.png", mean=1, metadata=metadata)


def test_a_fixed_batch_is_filled_from_several_files():
    for value in range(5):
        grey(f"d/{value}.png", value)
    stream = feeds("float[2,3,4,6] x", "d")
    assert [item["x"][:, 0, 0, 0].tolist() for item in stream] == [[0, 1], [2, 3], [4, 4]]
    assert "filled with 1 more" in stream.notes[0]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(4, 2, 3), (4, 1, 2, 3)])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_stacked_arrays(save, shape, order):
    stack = np.arange(24).reshape(shape).astype(">i4", order=order)
    save("a", stack)
    rows = [item["x"] for item in feeds("float[1,2,3] x", next(Path().iterdir()))]
    np.testing.assert_array_equal(rows, np.arange(24, dtype="f").reshape(4, 1, 2, 3), strict=True)


@pytest.mark.parametrize(("first", "count"), [("batch_size", 5), ("points", 1)])
def test_only_a_batch_is_fed_row_by_row(first, count):
    assert len(list(feeds(f"float[{first},3] x", {"x": np.ones((5, 3))}))) == count


def test_several_inputs_from_one_archive_or_from_python():
    inputs, a, b = "float[1,2] x, int64[1] n", np.arange(6).reshape(3, 2), np.array([7, 8, 9])
    np.savez("a.npz", x=a, n=b, labels=[0])
    np.save("n.npy", b)
    items = ({"x": p, "n": q} for p, q in zip(a, b, strict=True))
    for data in ("a.npz", {"x": a, "n": "n.npy"}, items):
        assert [(i["x"].tolist(), i["n"].tolist()) for i in feeds(inputs, data)] == [
            ([[0, 1]], [7]),
            ([[2, 3]], [8]),
            ([[4, 5]], [9]),
        ]


def test_raw_files():
    Path("d").mkdir()
    for value in range(2):
        np.full(72, value + 0.5, "<f4").tofile(f"d/{value}.RAW")
    assert firsts(feeds(PHOTO, "d")) == [0.5, 1.5]
    with pytest.raises(QoptError, match=r"0\.RAW has 288 bytes.*uint8\[1, 3, 4, 6\], which is 72"):
        feeds("uint8[1,3,4,6] x", "d")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_file_as_people_write_it(encoding):
    for value, name in enumerate(["a b.png", "sub/c.png", "\u00e9.png", "#1.png"]):
        grey(f"d/{name}", value)
    lines = [
        "# photos",
        "sub\\c.png 895",
        "",
        ' "a b.png" ',
        unicodedata.normalize("NFD", "\u00e9.png"),
        "#1.png",
        "d/a b.png,",
    ]
    Path("d/list.TXT").write_bytes("\r\n".join(lines).encode(encoding))
    assert firsts(feeds(PHOTO, "d/list.TXT")) == [1, 0, 2, 3, 0]


def test_a_list_file_in_an_ascii_locale():
    grey("\u00e9.png", 1)
    Path("a.txt").write_text("\u00e9.png", "utf-8")
    code = "import qopt.data.listing as m; print(m.find_files(m.Path('a.txt'), ['x'], []))"
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert ".png" in subprocess.check_output(
        [sys.executable, "-c", code], env=ascii_only, text=True
    )


def test_a_list_file_with_several_inputs():
    for value in range(4):
        grey(f"my {value}.png", value)
    Path("a.txt").write_text("%y\nx:=my 0.png x2:=my 1.png\nx2=my 2.png\tx=my 3.png\n")
    stream = feeds(f"{PHOTO}, float[1,1,4,6] x2", "a.txt")
    assert (firsts(stream), firsts(stream, "x2")) == ([0, 3], [1, 2])


def cut_short(path, content):
    content(path)
    Path(path).write_bytes(Path(path).read_bytes()[:-40])


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.png", lambda p: Path(p).write_text("<html>"), "a.png: it is no image"),
        ("a.png", lambda p: cut_short(p, Image.fromarray(PIXELS).save), "a.png.*truncated"),
        (
            "a.npy",
            lambda p: cut_short(p, lambda p: np.save(p, np.ones((3, 4, 6)))),
            "a.npy is damaged",
        ),
        ("a.npz", lambda p: Path(p).write_text(""), "a.npz is damaged"),
        ("a.npy", lambda p: np.save(p, np.array([{}])), "Python objects"),
        (
            "a.npy",
            lambda p: np.save(p, PIXELS),
            r"(?s)\[4, 6, 3\].*\[1, 3, 4, 6\].*move the channels",
        ),
        ("a.npy", lambda p: np.save(p, np.full((3, 4, 6), np.nan)), "a.npy holds NaN"),
        ("a.npz", lambda p: np.savez(p, a=0, b=0), "none is named 'x'"),
        (
            "a.txt",
            lambda p: Path(p).write_text("\ngone.png"),
            "a.txt:2: there is no file 'gone.png'",
        ),
        ("a.txt", lambda p: Path(p).write_text("# nothing"), "lists no files"),
        ("a.mp4", lambda p: Path(p).write_text(""), "holds no data"),
        ("d", lambda p: Path(p).mkdir(), "holds no data"),
        ("d", lambda p: [grey(f"d/a.{s}", 0) for s in ("png", "raw")], "as many images as raw"),
        ("gone", lambda p: None, "no such file"),
    ],
)
def test_a_bad_file_is_named(name, make, message):
    make(name)
    with pytest.raises(QoptError, match=message):
        list(feeds(PHOTO, name))


def test_folders_whose_frames_are_out_of_step_are_refused():
    for frame in (1, 2, 4):
        grey(f"rgb/{frame}.png", frame), grey(f"named/depth_{frame}.png", frame)
    for frame in (1, 3, 4):
        grey(f"depth/{frame}.png", frame)
    inputs = f"{PHOTO}, float[1,1,4,6] d"
    with pytest.raises(QoptError, match=r"rgb/2\.png for 'x'.*depth/3\.png for 'd'"):
        feeds(inputs, {"x": "rgb", "d": "depth"})
    assert firsts(feeds(inputs, {"x": "rgb", "d": "named"}), "d") == [1, 2, 4]


def test_unequal_amounts_stop_the_run_before_it_starts():
    with pytest.raises(QoptError, match="3 for 'x', 2 for 'n'"):
        feeds("float[1] x, float[1] n", {"x": np.ones(3), "n": np.ones(2)})

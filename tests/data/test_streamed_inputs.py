"""Inputs from folders, arrays and lists, as people keep them."""

import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import imagecodecs
import numpy as np
import oracle
import pytest
import tifffile
from PIL import Image

from qopt import QoptError
from qopt.data.dataset import Dataset
from qopt.graph.load import load
from qopt.graph.source import Source
from qopt.options import DataOptions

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
    options = DataOptions(mean=mean, std=std, swap_rb=swap_rb, resize=resize)
    return Dataset.for_model(graph, data, options)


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


def test_mixed_depths_in_one_channel_are_refused():
    grey("d/a.png", 1)
    Image.fromarray(np.full((4, 6), 900, np.uint16)).save("d/b.png")
    with pytest.raises(QoptError, match=r"8-bit images \(d/a.png\) and deeper ones \(d/b.png\)"):
        list(feeds("float[1,1,4,6] x", "d"))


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
    metadata = '{"version": 1, "preprocessing": {"x": {"folded": true, "mean": [0], "std": [1], "swap_rb": false}}}'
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
        ("a.pdf", lambda p: Path(p).write_text(""), "holds no data"),
        ("d", lambda p: Path(p).mkdir(), "holds no data"),
        ("d", lambda p: grey("d/a.heic", 0), "holds no data, only 'a.heic'"),
        ("data.yaml", lambda p: Path(p).write_text(""), "this file as --labels"),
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


def with_folders(left, right):
    for folder, names in (("l", left), ("r", right)):
        for name, frame in names.items():
            grey(f"{folder}/{name}.png", frame)
    return feeds(f"{PHOTO}, float[1,1,4,6] d", {"x": "l", "d": "r"})


@pytest.mark.parametrize(
    ("left", "right"),
    [("left_{:03}", "right_{:03}"), ("cam0_{}", "CAM1-{:04}"), ("{}_a", "run/{:02}")],
)
def test_folders_are_paired_by_frame_number(left, right):
    def named(form, frames):
        return {form.format(frame): frame for frame in frames}

    stream = with_folders(named(left, [1, 2, 10]), named(right, [1, 2, 10]))
    assert (firsts(stream), sorted(firsts(stream))) == (firsts(stream, "d"), [1, 2, 10])
    with pytest.raises(QoptError, match=r"no partner.*3.*for 'x' and .*4.* for 'd'"):
        with_folders(named(left, [3]), named(right, [4]))


def test_folders_are_paired_by_the_words_that_vary():
    with pytest.raises(QoptError, match=r"dog_left.*emu_right"):
        with_folders({"cat_left": 1, "dog_left": 2}, {"cat_right": 1, "emu_right": 3})


DEEP = np.random.default_rng(0).integers(0, 4096, (4, 6, 13), np.uint16)


def save_pnm(path, values, top=4095):
    head = b"P%d\n# a camera\n6 4\n%d\n" % (5 if values.shape[2] == 1 else 6, top)
    Path(path).write_bytes(head + values.astype(">u2" if top > 255 else "u1").tobytes())


def save_tiff(path, values, **options):
    tifffile.imwrite(path, values, **{"photometric": "minisblack"} | options)


@pytest.mark.parametrize(
    ("name", "bands", "save"),
    [
        ("a.pgm", 1, save_pnm),
        ("a.ppm", 3, save_pnm),
        ("a.png", 3, lambda p, v: Path(p).write_bytes(imagecodecs.png_encode(v.copy()))),
        ("a.tif", 3, lambda p, v: save_tiff(p, v, photometric="rgb", compression="lzw")),
        ("a.tif", 13, lambda p, v: save_tiff(p, v, planarconfig="contig")),
        ("a.tif", 5, lambda p, v: save_tiff(p, np.moveaxis(v, 2, 0), planarconfig="separate")),
        ("a.tif", 3, lambda p, v: save_tiff(p, np.moveaxis(v, 2, 0))),
        ("a.tif", 1, lambda p, v: save_tiff(p, np.rot90(v)[..., 0], extratags=[(274, 3, 1, 6)])),
    ],
)
def test_deep_images_and_bands_keep_their_units(name, bands, save):
    save(name, DEEP[..., :bands])
    found = only(f"float[1,{bands},4,6] x", name)[0]
    np.testing.assert_array_equal(found, np.moveaxis(DEEP[..., :bands], 2, 0))


def test_a_pgm_of_few_levels_is_not_stretched():
    save_pnm("a.pgm", DEEP[..., :1] % 16, top=15)
    np.testing.assert_array_equal(only("float[1,4,6,1] x", "a.pgm")[0], DEEP[..., :1] % 16)


def test_deep_colour_is_scaled_for_numbers_that_are_meant_for_8_bits():
    save_pnm("a.ppm", np.full((4, 6, 3), 4095))
    assert only(PHOTO, "a.ppm", std=255).max() == only(PHOTO, "a.ppm", std=4095).max() == 1


def test_pages_that_are_not_the_channels_are_refused():
    save_tiff("a.tif", np.moveaxis(DEEP[..., :2], 2, 0))
    with pytest.raises(QoptError, match=r"a\.tif has 2 bands or pages, and 'x' has 3"):
        only(PHOTO, "a.tif")


@pytest.mark.filterwarnings("error")
def test_a_large_photo_gives_no_python_warning(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20)
    grey("a.png", 7)
    assert only(PHOTO, "a.png").max() == 7


def test_infinity_is_data_unless_the_conversion_makes_it():
    assert only("float[2] x", np.array([0, -np.inf])).tolist() == [0, -np.inf]
    with pytest.raises(QoptError, match="does not fit"):
        only("float[2] x", np.array([0, 1e300]))


class Tensor:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def test_every_python_form_gives_the_same_batches():
    stack = np.arange(3).reshape(3, 1, 1, 1) * np.ones((3, 4, 6))
    paths = [f"{value}.png" for value in range(3)]
    for value, path in enumerate(paths):
        grey(path, value)
    images = [Image.new("L", (6, 4), value) for value in range(3)]
    loader = ([Tensor(rows), Tensor(np.zeros(len(rows)))] for rows in (stack[:1], stack[1:]))
    labelled = [(image, "cat") for image in images]
    forms = [stack, Tensor(stack), list(stack), iter(stack), paths, {"x": paths}, images]
    records = [{"x": Tensor(row), "label": 7} for row in (stack[:2], stack[[2, 2]])]
    hub = [{"image": image, "label": 7} for image in images + images[-1:]]
    assert firsts(feeds(PHOTO, hub)) == [0, 1, 2, 2]
    for data in [*forms, loader, labelled, records, "*.png"]:
        batches = [item["x"][:, 0, 0, 0].tolist() for item in feeds("float[2,3,4,6] x", data)]
        assert batches == [[0, 1], [2, 2]]
    with pytest.raises(QoptError, match="item 1 of the data has 2 members, of which 2 suit"):
        feeds(PHOTO, [(stack[0], stack[1])])
    with pytest.raises(QoptError, match="'xx'"):
        list(feeds(PHOTO, [{"xx": stack[0], "mask": stack[1]}]))


def test_masks_and_earlier_exports_in_a_folder_are_not_photos():
    for name in ("images/val/a.jpg", "images/val/b.jpg", "images/val/lone_mask.png"):
        grey(f"d/{name}", 1)
    for name in ("masks/val/a.png", "images/val/b_mask.png", "out/a.result.png"):
        grey(f"d/{name}", 99)
    Path("d/out/qopt.json").write_text("{}")
    stream = feeds(PHOTO, "d")
    assert (firsts(stream), stream.notes) == ([1, 1, 1], ["read the images in d, and skipped b_mask.png and 1 more"])  # fmt: skip
    assert firsts(feeds(PHOTO, "d/masks")) == [99]


def test_a_signed_tiff_keeps_its_sign():
    save_tiff("a.tif", np.full((4, 6), -100, np.int8))
    assert only("float[1,1,4,6] x", "a.tif").max() == -100


@pytest.mark.parametrize(("value", "is_noted"), [(0.5, True), (200, False), (4000, True)])
def test_a_deep_image_that_does_not_suit_the_std_is_pointed_out(value, is_noted):
    save_tiff("a.tif", np.full((4, 6), value, np.float32))
    stream = feeds("float[1,1,4,6] x", "a.tif", std=255)
    assert firsts(stream) == [pytest.approx(value / 255)]
    assert bool(stream.notes) == is_noted


def test_a_std_for_an_input_of_bytes_is_named_as_the_cause():
    grey("a.png", 7)
    with pytest.raises(QoptError, match="takes integers, and --std"):
        only("uint8[1,4,6,3] x", "a.png", std=255)
    assert only("uint8[1,4,6,3] x", "a.png", std=7).max() == 1

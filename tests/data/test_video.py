"""Videos as data: which frames are taken, and that they arrive as their photos would."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from handed_models import command, net, photos
from PIL import Image

import qopt
from qopt import QoptError
from qopt.data.dataset import Dataset
from qopt.graph.core import Value

av = pytest.importorskip("av")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(path, frames, codec="png", pixels="rgb24", given="rgb24", prepare=lambda stream: None):
    Path(path).parent.mkdir(exist_ok=True)
    with av.open(str(Path(path).absolute()), "w") as file:
        stream = file.add_stream(codec, rate=25)
        coder = stream.codec_context
        coder.height, coder.width, coder.pix_fmt = *frames[0].shape[:2], pixels
        prepare(stream)
        for frame in frames:
            planes = frame.transpose(2, 0, 1) if given == "yuv444p" else frame
            file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format=given)))
        file.mux(stream.encode())
    return path


def numbered(count):
    """Each frame shows its number as ten black or white stripes, which survive compression."""
    bits = (np.arange(count)[:, None] >> np.arange(10) & 1).astype(np.uint8) * 255
    return np.tile(bits.repeat(8, axis=1)[:, None, :, None], (1, 16, 1, 3))


def dataset(data, height=16, width=80):
    return Dataset(data, [Value("x", onnx.TensorProto.FLOAT, (1, 3, height, width))], {})


def numbers(feeds):
    return [int((feed["x"][0, 0, 8, 4::8] > 127) @ (1 << np.arange(10))) for feed in feeds]


@pytest.mark.parametrize(
    ("name", "codec"),
    [("12:30.MP4", "libx264"), ("a.h264", "libx264"), ("a.mts", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx")],
)  # fmt: skip
def test_every_third_frame_of_768_is_taken(name, codec):
    frames = dataset(record(name, numbered(768), codec, "yuv420p"))
    few = frames.sample(5)
    assert numbers(few) == [3 * example.index + 1 for example in few.examples()]
    assert numbers(frames) == list(range(1, 768, 3))
    assert frames.notes == [f"took 256 of the 768 frames of {name}, evenly spaced"]


def test_the_videos_of_a_folder_share_the_frames():
    record("clips/a.mov", numbered(384))
    record("clips/b.mov", numbered(3))
    assert numbers(dataset("clips")) == [*range(1, 384, 3), 0, 1, 2]


def test_a_clip_beside_each_photo_is_skipped():
    record("live/a.mov", numbered(3))
    Image.fromarray(numbered(8)[7]).save("live/a.png")
    assert numbers(dataset("live")) == [7]


def test_a_stream_that_was_cut_begins_at_its_next_keyframe():
    def every_20th(stream):
        stream.codec_context.options = {"g": "20", "sc_threshold": "0", "bf": "0"}

    whole = Path(record("a.mts", numbered(60), "libx264", "yuv420p", prepare=every_20th))
    with av.open(str(whole)) as file:
        start = [packet.pos for packet in file.demux()][7]
    Path("cut.mts").write_bytes(whole.read_bytes()[start:])
    assert numbers(dataset("cut.mts")) == list(range(20, 60))


def test_a_title_need_not_be_utf_8():
    def titled(stream):
        stream.container.metadata["title"] = "cafe au lait"

    file = Path(record("a.avi", numbered(2), prepare=titled))
    assert b"cafe" in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert numbers(dataset(file)) == [0, 1]


def test_a_phones_video_is_turned_upright():
    frame = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    content = Path(record("a.mov", [frame])).read_bytes()
    # QuickTime's matrix for a quarter turn clockwise, in place of the track's identity.
    one, last = 1 << 16, 1 << 30
    plain, turned = ([*corner, 0, 0, 0, last] for corner in ([one, 0, 0, 0, one], [0, one, 0, -one, 0]))  # fmt: skip
    before, _, after = content.rpartition(np.array(plain, ">i4").tobytes())
    Path("a.mov").write_bytes(before + np.array(turned, ">i4").tobytes() + after)
    (feed,) = dataset("a.mov", 6, 4)
    np.testing.assert_array_equal(feed["x"][0].transpose(1, 2, 0), np.rot90(frame, -1))


def test_the_colours_of_hd_video():
    def bt709(stream):
        stream.codec_context.colorspace = 1

    red = np.full((16, 80, 3), [63, 102, 240], np.uint8)  # as ITU-R BT.709 codes it
    (feed,) = dataset(record("a.mkv", [red], "ffv1", "yuv444p", "yuv444p", bt709))
    np.testing.assert_allclose(feed["x"][0, :, 0, 0], [255, 0, 0], atol=2)


def test_a_video_gives_the_model_that_its_frames_give():
    record("a.mov", photos(Path("photos")))
    options = {
        "target": "rvc4",
        "std": 255,
        "effort": "plain",
        "precision": "int8",
        "verify": False,
    }
    a, b = (qopt.quantize(net(), data, **options).model for data in ("a.mov", "photos"))
    assert a == b
    onnx.save(net(), "m.onnx")
    done = command("convert", "m.onnx", "out", "-t", "rvc4", "--data", "a.mov", "--std", "255")
    assert done.exit_code == 0
    assert done.output.count("took 6 of the 6 frames of a.mov") == 1


def test_what_cannot_be_read_is_named(monkeypatch):
    Path("text.mp4").write_text("no video")
    with pytest.raises(QoptError, match=r"cannot read the video text\.mp4"):
        dataset("text.mp4")
    record("depth.mkv", np.full((1, 16, 80), 1000, np.uint16), "ffv1", "gray16le", "gray16le")
    with pytest.raises(QoptError, match="grey values of 16 bits"):
        list(dataset("depth.mkv"))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(QoptError, match="needs the package PyAV") as caught:
        dataset("depth.mkv")
    assert "pip install av" in caught.value.help

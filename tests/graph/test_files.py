"""Reading and writing model files."""

import errno
import os

import numpy as np
import onnx
import pytest
from oracle import assert_close, assert_equal, feeds_for, model, run

import qopt
from qopt.files import read_text
from qopt.graph import save

# Weights large enough to be left in the file's bytes, and to be stored outside it.
HEAVY = """(float[1,200] x) => (y) <float[200,100] v, float[100] b, float[100,300] w> {
    m = MatMul(x, v) a = Add(m, b) n = MatMul(a, w) y = Neg(n) }"""


def external(folder):
    onnx.save(model(HEAVY), folder / "in.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "in.onnx"


def test_path_and_proto_give_the_same_bytes_as_protobuf_writes_them(tmp_path):
    onnx.save(model(HEAVY), tmp_path / "in.onnx")
    qopt.rewrite(tmp_path / "in.onnx", "tidl").save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == qopt.rewrite(model(HEAVY), "tidl").model
    assert_equal(model(HEAVY), onnx.load(tmp_path / "out.onnx"))


def test_external_data_is_read_and_verified(tmp_path):
    result = qopt.rewrite(external(tmp_path), "tidl")
    assert result.report.verification.status == "equal"
    assert_equal(model(HEAVY), result.model)


def test_model_and_data_may_be_links_into_a_download_cache(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    external(tmp_path)
    for name, blob in (("in.onnx", "1f"), ("weights.bin", "2e")):
        (tmp_path / "snapshot" / name).symlink_to(
            (tmp_path / name).rename(tmp_path / "blobs" / blob)
        )
    result = qopt.rewrite(tmp_path / "snapshot" / "in.onnx", "tidl")
    assert result.report.verification.status == "equal"
    assert_equal(model(HEAVY), result.model)


def test_model_too_large_for_one_file_gets_a_data_file_and_may_replace_itself(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(save, "MOST_INLINE_BYTES", 1000)
    path, feeds = external(tmp_path), feeds_for(model(HEAVY))
    for _ in range(2):
        result = qopt.rewrite(path, "tidl")
        result.save(path)
        assert result.report.verification.status == "equal"
        assert path.stat().st_size < 4000
        assert_close(run(path, feeds), run(model(HEAVY), feeds))
    assert len(list(tmp_path.glob("in.onnx.*.data"))) == 1


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("gone.bin", "copy that file"),
        ("../weights.bin", "outside the model's folder"),
        ("link.bin", "outside the model's folder"),
        ("short.bin", "too short"),
        ("pointer.bin", "git lfs pull"),
    ],
)
def test_bad_external_data_is_named(tmp_path, location, message):
    proto = onnx.load(external(tmp_path), load_external_data=False)
    (tmp_path / "short.bin").write_bytes(b"1234")
    (tmp_path / "pointer.bin").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    (tmp_path / "link.bin").symlink_to(np.__file__)
    proto.graph.initializer[0].external_data[0].value = location
    (tmp_path / "in.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(qopt.QoptError, match=message):
        qopt.check(tmp_path / "in.onnx", "tidl")


def test_every_truncation_of_a_file_is_refused(tmp_path):
    whole = model(HEAVY).SerializeToString()
    for length in [*range(120), *range(120, len(whole), 4999), *range(len(whole) - 80, len(whole))]:
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(qopt.QoptError):
            qopt.check(tmp_path / "cut.onnx", "tidl")


def test_damaged_bytes_never_give_a_traceback(tmp_path):
    text = """(float[1,2,9,9] x) => (y) <float[2,2,4,4] w, int64[2] s={1,1}, int64[2] e={2,5}, int64[2] a={1,2}> {
        c = Conv<strides=[2,1], pads=[1,1,1,1]>(x, w) p = MaxPool<kernel_shape=[4,4]>(c) t = Transpose<perm=[0,1,3,2]>(p)
        l = Slice(t, s, e, a) y = Softmax<axis=2>(l) }"""
    whole, random, refused = model(text).SerializeToString(), np.random.default_rng(0), 0
    for _ in range(400 * int(os.environ.get("QOPT_TEST_EFFORT", "1"))):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.choice([0, 1, 2, 3, 7, 100, 127, 255])
        (tmp_path / "bad.onnx").write_bytes(damaged)
        try:
            qopt.rewrite(tmp_path / "bad.onnx", "tidl", verify=False).save(tmp_path / "out.onnx")
        except qopt.QoptError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    "failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()]
)
def test_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, failure):
    def fail(_):
        raise failure

    result = qopt.rewrite(model(HEAVY), "tidl", verify=False)
    (tmp_path / "out.onnx").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((qopt.QoptError, KeyboardInterrupt)):
        result.save(tmp_path / "out.onnx")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out.onnx": b"old"}


def nested(depth):
    """Built in place, since protobuf would not copy so deep a message."""
    proto = model("(float[4] x, bool c) => (float[4] y) { y = Relu(x) }")
    graph, name = proto.graph, "y"
    graph.ClearField("node")
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[name])
        for branch in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=branch, type=onnx.AttributeProto.GRAPH).g
            graph.name, name = branch, f"{branch}{level}"
            graph.output.append(onnx.helper.make_tensor_value_info(name, 1, [4]))
            if branch == "else_branch" or level == depth - 1:
                graph.node.add(op_type="Neg", input=["x"], output=[name])
    return proto


@pytest.mark.parametrize("as_file", [True, False])
@pytest.mark.parametrize("depth", [30, 31, 32, 33, 34, 40, 200])
def test_deep_bodies_are_read_or_named_as_the_cause(tmp_path, depth, as_file):
    (tmp_path / "deep.onnx").write_bytes(nested(depth).SerializeToString())
    given = tmp_path / "deep.onnx" if as_file else nested(depth)
    if depth <= 31:
        assert qopt.rewrite(given, "tidl", verify=False).model.graph.node[0].op_type == "If"
    else:
        with pytest.raises(qopt.QoptError, match=f"nested {depth} deep"):
            qopt.rewrite(given, "tidl", verify=False)


TEXTS = [
    "",
    "a",
    "é.png\n",
    "图.png",
    "+AGE-",
    "~{abc~}",
    "°±²³µ¶·",
    "# coding: latin-1\né",
    "\x1b[0m\x07",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_never_taken_for_another_encoding(tmp_path, encoding):
    for text in [*TEXTS, "x" * 600 + "ü" * 600 + "\N{GRINNING FACE}"]:
        for mark in ["\ufeff", ""] if encoding == "utf-8" else ["\ufeff"]:
            (tmp_path / "text").write_bytes((mark + text).encode(encoding))
            assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize(
    "data", ["café.png\n".encode("cp1252"), "a.png".encode("utf-16-le"), b"x" * 9000 + b"\xe9"]
)
def test_text_in_an_unmarked_encoding_is_refused_and_not_guessed(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(qopt.QoptError, match="save it as UTF-8"):
        read_text(tmp_path / "text")

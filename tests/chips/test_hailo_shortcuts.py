"""The lines against "More than one output is not supported", and the files that name layers."""

import io
import json
import tarfile

import onnx
import pytest
from click.testing import CliRunner
from oracle import model
from yolo_models import yolo

import qopt
from qopt.cli import main

NO_RESHAPES = "allocator_param(automatic_reshapes=disabled)"
PARSED = {
    "net/matmul7": {"type": "matmul", "input": ["net/conv1"], "original_names": ["scores", "mul"]},
    "net/softmax3": {"type": "softmax", "input": ["net/matmul7"], "original_names": ["softmax"]},
    "net/matmul8": {"type": "matmul", "input": ["net/softmax3"], "original_names": ["mixed"]},
    "net/shortcut1": {"type": "shortcut", "input": ["net/matmul8"]},
}
OPTIMIZED = {k: v for k, v in PARSED.items() if k != "net/softmax3"} | {
    "net/reduce_max_softmax3": {"type": "reduce_max", "input": ["net/matmul7"]},
    "net/ew_sub_softmax3": {"type": "ew_sub", "input": ["net/matmul7", "net/reduce_max_softmax3"]},
}
LINES = ["shortcut2 = shortcut(matmul7, [reduce_max_softmax3, ew_sub_softmax3])", NO_RESHAPES]


def network(layers):
    return json.dumps({"name": "net", "layers": layers})


def archive(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, text in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    return path


def risk(har=None, proto=None):
    report = qopt.check(proto or yolo("segment")[0], "hailo", har=har)
    return next(risk for risk in report.warnings if risk.rule == "attention_fan_out")


def test_the_product_before_the_softmax_is_marked_and_no_cure_is_promised():
    found = risk()
    assert found.nodes == ["scores"]
    assert "trigger is unknown" in found.message
    assert "3.33" in found.remedy
    assert found.script[1:] == [
        "shortcut1 = shortcut(matmul1, [reduce_max_softmax1, ew_sub_softmax1])",
        NO_RESHAPES,
    ]


def test_rewrite_gives_the_lines_too():
    (found,) = qopt.rewrite(yolo("detect")[0], "hailo", verify=False).report.after.warnings
    assert found.script[-1] == NO_RESHAPES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layers", [PARSED, OPTIMIZED])
def test_names_come_from_a_hn_file(tmp_path, layers, encoding):
    (tmp_path / "net.hn").write_text(network(layers), encoding)
    assert risk(tmp_path / "net.hn").script == LINES


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_names_come_from_the_current_network_of_a_har(tmp_path, mode):
    members = {"net.native.hn": "{}", "net.hn": network(PARSED), "net.fp.hn": "{}", "net.npz": ""}
    assert risk(archive(tmp_path / "net.har", members, mode)).script == LINES


def test_the_name_of_a_block_stays_in_front_of_its_layers(tmp_path):
    (tmp_path / "net.hn").write_text(network(PARSED).replace("net/", "net/block0__"))
    readers = "[block0__reduce_max_softmax3, block0__ew_sub_softmax3]"
    assert risk(tmp_path / "net.hn").script[0].endswith(f"shortcut(block0__matmul7, {readers})")


def test_a_layer_that_the_network_lacks_becomes_one_comment(tmp_path):
    proto = model("""(float[1,2,4,4] x) => (y) {
        [scores] a = MatMul(x, x) p = Softmax(a) b = MatMul(p, x) y = Softmax(b) }""")
    proto.graph.node[2].name = "second\nquantization_param(x)"
    (tmp_path / "net.hn").write_text(network(PARSED))
    first, comment, last = "\n".join(risk(tmp_path / "net.hn", proto).script).splitlines()
    assert ([first, last], comment[0]) == (LINES, "#")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "neither a .har nor a .hn"),
        (network(PARSED)[:40], "neither a .har nor a .hn"),
        ("[" * 100_000, "neither a .har nor a .hn"),
        ("[]", "no `layers`"),
        (network({"a": {"type": "conv", "input": "b"}}), "no `layers`"),
        (network({"a": {"type": "conv", "input": "b", "original_names": "c"}}), "no `layers`"),
        (network({}), "no matmul layer"),
        (network(PARSED | {"net/matmul9": PARSED["net/matmul7"]}), "2 matmul layers"),
        (network(PARSED).replace("softmax3", "softmax3])\\nevil(["), "cannot name"),
    ],
    ids=range(9),
)
def test_a_bad_network_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "net.hn").write_text(content)
    with pytest.raises(qopt.QoptError, match=cause):
        risk(tmp_path / "net.hn")


def test_a_bad_archive_is_refused_with_its_cause(tmp_path):
    with pytest.raises(qopt.QoptError, match="holds 0 networks"):
        risk(archive(tmp_path / "empty.har", {"net.npz": "x"}))
    whole = archive(tmp_path / "net.har", {"net.hn": network(PARSED) + " " * 2000}).read_bytes()
    (tmp_path / "net.har").write_bytes(whole[:700])
    with pytest.raises(qopt.QoptError, match="damaged archive"):
        risk(tmp_path / "net.har")
    for path in (tmp_path / "missing.har", tmp_path):
        with pytest.raises(qopt.QoptError, match="cannot read"):
            risk(path)


@pytest.mark.parametrize(("target", "status"), [("hailo", 1), ("tidl", 2)])
def test_the_command_prints_the_lines_for_hailo_alone(tmp_path, target, status):
    onnx.save(yolo("segment")[0], tmp_path / "m.onnx")
    (tmp_path / "net.hn").write_text(network(PARSED))
    command = ["check", str(tmp_path / "m.onnx"), "-t", target, "--har", str(tmp_path / "net.hn")]
    done = CliRunner().invoke(main, command)
    assert (done.exit_code, LINES[0] in done.stdout) == (status, target == "hailo")

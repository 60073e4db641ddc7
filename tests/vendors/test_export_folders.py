"""What holds for every vendor: other tools' models, hostile names, and the folder's safety."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from handed_models import (
    PIXELS,
    by_onnxruntime,
    checked,
    command,
    contents,
    inputs,
    net,
    photos,
    quantized,
    read_json,
    scores,
    sqnr,
)
from oracle import model, ops, run

import qopt
from qopt.rulelang.library import shipped_folder
from qopt.vendors.common import unquantize

TARGETS = ["tidl", "hailo", "rvc4"]
HOSTILE = {
    "image": "../../in put\"'\n$(touch pwned)",
    "r1": "a,b c\t${oc.env:HOME}",
    "r2": "a b,c\t${oc.env:HOME}",
    "scores": "--out:=<script>`x`",
    "w1": "\u6a21\u578b; rm",
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("target", TARGETS)
def test_the_readme_tells_how_the_frames_were_sized(tmp_path, out, target):
    photos(tmp_path / "photos")
    qopt.export(net(), out, target, data=tmp_path / "photos", resize="letterbox:7", **PIXELS)
    assert "padded evenly with the pixel value 7" in (out / "README.md").read_text()
    qopt.export(net(), out, target, data=tmp_path / "photos", **PIXELS)
    assert "Size the frames" not in (out / "README.md").read_text()


def test_the_readme_tells_the_targets_known_risks(out):
    qopt.export(model("(float[1,2,4,4] x) => (y) { y = Sigmoid(x) }"), out, "tidl", sdk="10.1")
    assert "coarse_sigmoid: An 8-bit Sigmoid" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("pixels", "unscaled", "too_small"),
    [
        ({}, True, False),
        ({"swap_rb": True}, True, False),
        ({"mean": 0, "std": 1}, False, False),
        ({"std": 255}, False, False),
        ({"mean": [104, 117, 123]}, False, False),
        ({"std": 1 / 255}, False, True),
        ({"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}, False, True),
    ],
)
def test_a_missing_or_misread_scale_is_pointed_out(tmp_path, out, pixels, unscaled, too_small):
    photos(tmp_path / "photos")
    report = qopt.export(net(), out, "tidl", data=tmp_path / "photos", **pixels)
    assert any("as they are" in note for note in report.notes) == unscaled
    assert any("below 1" in warning for warning in report.warnings) == too_small


def test_the_relus_that_onnxruntimes_quantizer_deleted_come_back(tmp_path, out):
    given = by_onnxruntime(tmp_path, per_channel=True)
    assert not {"Relu", "Clip"} & set(ops(onnx.load(given)))
    report = qopt.export(given, out, "hailo", data={"image": inputs()})
    assert [op for op in ops(checked(out / "model.onnx")) if op in ("Relu", "Clip")] == [
        "Relu",
        "Clip",
        "Relu",
    ]
    assert sqnr(scores(out / "model.onnx", inputs()), scores(net(), inputs())) > 35
    assert report.agreement.sqnr_db > 30
    assert not report.warnings


def test_a_wrong_export_would_be_warned_of(tmp_path, out, monkeypatch):
    monkeypatch.setattr(unquantize, "_restore_clamps", lambda *_: 0)
    (warning,) = qopt.export(
        by_onnxruntime(tmp_path), out, "hailo", data={"image": inputs()}
    ).warnings
    assert "agrees with the given one to only" in warning


def test_integer_inputs_stay_and_integer_outputs_become_float(out):
    text = """(uint8[1,2,4,4] x) => (y) <float s={0.03}, uint8 z={100}, float[2,2,1,1] w> {
        real = DequantizeLinear(x, s, z) c = Conv(real, w) y = QuantizeLinear(c, s, z) }"""
    given, x = model(text, 13), np.arange(84, 116, dtype=np.uint8).reshape(1, 2, 4, 4)
    report = qopt.export(given, out, "rvc4", data={"x": x})
    wanted = (run(given, {"x": x})[0] - 100.0) * 0.03
    np.testing.assert_allclose(run(checked(out / "model.onnx"), {"x": x})[0], wanted, atol=0.0151)
    assert "output 'y' was uint8, and is now float" in report.notes
    assert report.agreement.sqnr_db > 15


def test_pairs_in_a_row_and_on_inputs_and_outputs_are_removed(out):
    text = """(float[1,4] x) => (y, same) <float s={0.03}, int8 z={1}, float t={0.0007}, int16 wide={0}> {
        a = QuantizeLinear(x, s, z) same = DequantizeLinear(a, s, z) n = Neg(same)
        b = QuantizeLinear(n, s, z) c = DequantizeLinear(b, s, z)
        d = QuantizeLinear(c, t, wide) y = DequantizeLinear(d, t, wide) }"""
    qopt.export(model(text, 21), out, "rvc4")
    x = np.float32([[1, 2, -1, 0.5]])
    np.testing.assert_array_equal(run(checked(out / "model.onnx"), {"x": x}), [-x, x])
    entries = read_json(out / "overrides.json")["activation_encodings"]
    assert {name: entry["bitwidth"] for name, (entry,) in entries.items()} == {
        "x": 8,
        "same": 8,
        "y": 8,
    }


def with_hostile_names():
    proto = net()
    for item in (*proto.graph.input, *proto.graph.output, *proto.graph.initializer):
        item.name = HOSTILE.get(item.name, item.name)
    for node in proto.graph.node:
        node.name = "" if node.op_type == "Conv" else f"-{node.name} ')"
        node.input[:] = [HOSTILE.get(name, name) for name in node.input]
        node.output[:] = [HOSTILE.get(name, name) for name in node.output]
    return proto


@pytest.mark.parametrize("target", TARGETS)
def test_hostile_names_are_changed_and_mapped(tmp_path, target):
    out, source = tmp_path / "it's, a\nfolder", tmp_path / 'my "model"\n.onnx'
    photos(tmp_path / "photos; $(x)")
    (tmp_path / "photos; $(x)" / "<script>\n# stray.npy").touch()
    data = {HOSTILE["image"]: tmp_path / "photos; $(x)"}
    precision = {HOSTILE["r1"]: "int16", HOSTILE["r2"]: "int16"}
    qopt.quantize(
        with_hostile_names(), data, target, precision=precision, verify=False, **PIXELS
    ).save(source)
    report = qopt.export(source, out, data=data, deny=["-pool ')"] * (target == "tidl"))
    assert {path.name for path in tmp_path.iterdir()} == {out.name, source.name, "photos; $(x)"}
    renamed, proto = read_json(out / "qopt.json")["renamed"]["tensors"], checked(out / "model.onnx")
    assert renamed == report.renamed
    assert {HOSTILE[name] for name in ("image", "r1", "r2", "scores")} <= renamed.keys()
    tensors = {name for node in proto.graph.node for name in (*node.input, *node.output)}
    nodes = [node.name for node in proto.graph.node]
    assert len(set(renamed.values())) == len(renamed)
    assert set(renamed.values()) <= tensors
    assert len(set(nodes)) == len(nodes)
    assert all(re.fullmatch(r"\w+", name, re.ASCII) for name in (*tensors, *nodes))
    assert not any(word in "$`;" for command in report.commands for word in command)
    for path in out.rglob("*.*"):
        if path.suffix not in (".onnx", ".npy", ".npz", ".raw") and path.name != "qopt.json":
            lines = [
                line
                for line in path.read_text().split("\n")
                if path.suffix != ".md" or not line.startswith("    ")
            ]
            assert not re.search(r"touch pwned|<script>|oc\.env:|# stray", "\n".join(lines)), path
    assert report.agreement.sqnr_db > 25


def test_the_tail_follows_a_change_of_name(out):
    given = model("(float[1,2,4,4] x) => (y) <float[2,2,1,1] w> { c = Conv(x, w) y = Sign(c) }")
    given.graph.node[0].output[0] = given.graph.node[1].input[0] = "a b"
    cut = qopt.rewrite(given, "tidl", cut_tail=True)
    qopt.export(cut.model, out, tail=cut.tail)
    assert (
        checked(out / "tail.onnx").graph.input[0].name
        == checked(out / "model.onnx").graph.output[0].name
        == "a_b"
    )


@pytest.mark.parametrize("target", TARGETS)
def test_the_same_input_gives_the_same_files_and_is_left_untouched(tmp_path, target):
    given = quantized(target)
    before = given.SerializeToString()
    for name in "ab":
        report = qopt.export(given, tmp_path / name, data={"image": inputs()})
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert given.SerializeToString() == before
    assert sorted(name.rstrip("/") for name in report.files) == sorted(
        p.name for p in (tmp_path / "b").iterdir()
    )
    assert all(command in (tmp_path / "b/README.md").read_text() for command in report.commands)


def test_an_earlier_export_is_replaced_whole_and_in_place(tmp_path, out, monkeypatch):
    qopt.export(net(), out, "hailo", data={"image": inputs()})
    monkeypatch.chdir(out)
    qopt.export(net(), ".", "tidl")
    qopt.export(net(), tmp_path / "fresh", "tidl")
    assert contents(Path.cwd()) == contents(tmp_path / "fresh")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.hef", "holds model.hef, which qopt did not write"),
        ("calibration/mine.npz", "holds calibration/mine.npz"),
        ("options.json", "has been changed"),
        ("qopt.json", "is damaged"),
    ],
)
def test_a_folder_with_the_users_own_work_is_refused(out, name, message):
    qopt.export(net(), out, "tidl", data={"image": inputs()})
    (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(qopt.QoptError, match=message):
        qopt.export(net(), out, "tidl")
    assert contents(out) == before


def test_a_folder_that_holds_the_input_is_refused(out):
    qopt.export(net(), out, "rvc4", data={"image": inputs()})
    for model_file, data in ((out / "model.onnx", None), (net(), out / "calibration/0_image")):
        with pytest.raises(qopt.QoptError, match="lies in the folder to be written"):
            qopt.export(model_file, out, "rvc4", data=data)


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failure_at_any_step_leaves_things_as_they_were(
    tmp_path, out, monkeypatch, existed, fault
):
    if existed:
        qopt.export(net(), out, "hailo")
    before, steps = contents(tmp_path), {"left": 0}

    def failing(original):
        def step(*arguments):
            steps["left"] -= 1
            if steps["left"] == 0:
                raise fault
            return original(*arguments)

        return step

    monkeypatch.setattr(Path, "rename", failing(Path.rename))
    monkeypatch.setattr(Path, "write_bytes", failing(Path.write_bytes))
    for count in range(1, 100):
        steps["left"] = count
        try:
            qopt.export(net(), out, "tidl")
            break
        except (KeyboardInterrupt, qopt.QoptError):
            assert contents(tmp_path) == before
    assert count > (15 if existed else 4)
    assert (out / "options.json").exists()


def test_a_bad_file_late_in_the_data_leaves_the_folder_as_it_was(tmp_path, out):
    qopt.export(net(), out, "hailo")
    photos(tmp_path / "photos")
    (tmp_path / "photos/zzz.png").write_text("no image")
    before = contents(out)
    with pytest.raises(qopt.QoptError, match=r"zzz\.png"):
        qopt.export(net(), out, "hailo", data=tmp_path / "photos")
    assert contents(out) == before


def test_a_target_of_ones_own_exports_only_if_it_names_a_vendor(tmp_path, out):
    own = shutil.copytree(shipped_folder() / "targets/rvc4", tmp_path / "mine")
    assert "modelconverter.yaml" in qopt.export(net(), out, own).files
    settings = own / "target.toml"
    settings.write_text(settings.read_text().replace('vendor = "qualcomm"', ""))
    with pytest.raises(qopt.QoptError, match="the target mine names no vendor"):
        qopt.export(net(), tmp_path / "other", own)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export net.onnx out", "no target is given"),
        ("export net.onnx net.onnx -t tidl", "it is a file"),
        ("export net.onnx no/out -t tidl", "no folder no"),
        ("export net.onnx . -t tidl", "lies in the folder"),
        ("export net.onnx out -t rvc4 --deny Conv", "--deny is for tidl"),
        ("export net.onnx out -t tidl --iou-threshold 7", "--iou-threshold cannot be 7"),
        ("export net.onnx out -t tidl --precision int4", "unknown precision"),
        ("export net.onnx out -t tidl --precision c9=int16", "unknown float tensor"),
        ("export net.onnx out -t hailo --mean 1,2", "--mean has 2 values"),
        ("export net.onnx out -t hailo --weights net.onnx", "to go with a quantized MODEL"),
        ("export qdq.onnx out --precision r1=int16", "quantized already"),
        ("export free.onnx out -t tidl", "--shape x=1,4"),
        ("export free.onnx out -t hailo --shape x=1,4", "takes no part of this model"),
        ("export dynamic.onnx out -t tidl", "computes on integers"),
        ("finish . net.onnx", "has no qopt.json"),
    ],
)
def test_bad_input_gets_one_message_and_no_folder(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    onnx.save(net(), "net.onnx")
    onnx.save(quantized("tidl"), "qdq.onnx")
    onnx.save(model("(float[N,4] x) => (y) { y = Sin(x) }"), "free.onnx")
    onnx.save(
        model("(float[4] x) => (y, s, z) { y, s, z = DynamicQuantizeLinear(x) }"), "dynamic.onnx"
    )
    before = contents(tmp_path)
    done = command(*arguments.split())
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("target", TARGETS)
def test_finish_refuses_a_wrong_file_and_a_damaged_manifest(out, target):
    qopt.export(quantized(target), out)
    before = contents(out)
    for file in (out / "model.onnx", out / "README.md", out / "missing"):
        assert command("finish", out, file).exit_code == 2
    assert contents(out) == before
    manifest = read_json(out / "qopt.json")
    for change, message in (({"vendor": "../x"}, "is damaged"), ({"version": 2}, "a newer qopt")):
        (out / "qopt.json").write_text(json.dumps(manifest | change))
        with pytest.raises(qopt.QoptError, match=message):
            qopt.finish(out, out / "README.md")


def test_the_command_reports_in_words_and_as_json(tmp_path, out):
    onnx.save(model("(float[1,2,4,4] x) => (y) { r = Relu(x) y = Sign(r) }"), tmp_path / "m.onnx")
    done = command("export", tmp_path / "m.onnx", out, "-t", "tidl")
    assert (done.exit_code, "python3 tidl.py compile" in done.stdout) == (0, True)
    assert "1 of the model's nodes are off the NPU" in done.stderr
    report = json.loads(command("export", tmp_path / "m.onnx", out, "-t", "tidl", "--json").stdout)
    assert (report["version"], report["ok"], report["check"]["cpu_nodes"][0]["op"]) == (
        1,
        False,
        "Sign",
    )


@pytest.mark.parametrize("target", ["hailo", "rvc4"])
@pytest.mark.parametrize("side", [1, 3, 5])
def test_a_small_map_with_many_channels_is_not_taken_for_an_image(out, target, side):
    text = (
        f"(float[1,8,{side},{side}] x) => (y) <float[2,8,1,1] w> {{ r = Relu(x) y = Conv(r, w) }}"
    )
    x = np.random.default_rng(0).random((1, 8, side, side), np.float32)
    qopt.export(model(text, 13), out, target, data={"x": x})
    if target == "hailo":
        stored = np.load(out / "calibration.npy")
    else:
        (entry,) = read_json(out / "config.json")["model"]["inputs"]
        stored = np.fromfile(out / "calibration/0_x/0000.raw", "<f4").reshape(entry["shape"])
        (entry,) = yaml.safe_load((out / "modelconverter.yaml").read_text())["inputs"]
        assert entry["layout"] == "NCHW"
    np.testing.assert_array_equal(stored, x.transpose(0, 2, 3, 1))


def test_a_huge_input_is_exported_without_being_made_up(out):
    report = qopt.export(model("(float[1,3,100000,100000] x) => (y) { y = Relu(x) }"), out, "tidl")
    assert (report.agreement, "not compared" in report.warnings[0]) == (None, True)

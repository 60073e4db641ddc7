"""What release 118dd65 stored opens whole today. Only public names are used here."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from handed_models import parsed, sqnr
from oracle import run
from released_files import COMMANDS

import qopt

# The keys of these objects are names from a model, not fields.
KEYED_BY_NAME = {"ops", "evidence", "renamed", "sources", "free_inputs"}
PROTOTXT = """num_layers: 2
layers { layer_name: "input" layer_type: "TIDL_DataLayer" outputs { min: -7 max: 77 } }
layers { layer_name: "r1" layer_type: "TIDL_ConvolutionLayer" outputs { min: -7 max: 77 } }
"""


def metadata(model):
    return json.loads({entry.key: entry.value for entry in model.metadata_props}["qopt"])


def scores(model):
    return np.concatenate([run(model, {"input": x[None]})[0] for x in np.load("x.npy")])


def lost_fields(old, new, place=""):
    if old is None or (new is None and not isinstance(old, dict | list | bool)):
        return []
    if type(old) is not type(new) and {type(old), type(new)} != {int, float}:
        return [f"{place} was {type(old).__name__} and is {type(new).__name__}"]
    if isinstance(old, list):
        return lost_fields(old[0], new[0], f"{place}[0]") if old and new else []
    if not isinstance(old, dict) or place.rpartition(".")[2] in KEYED_BY_NAME:
        return []
    lost = [f"{place}.{key} is gone" for key in old.keys() - new.keys()]
    for key in old.keys() & new.keys():
        lost += lost_fields(old[key], new[key], f"{place}.{key}")
    return lost


def test_the_comparison_of_reports_sees_a_lost_field_and_a_changed_type():
    old, new = {"a": [{"b": 1}], "c": "x"}, {"a": [{}], "c": 1, "added": 2}
    assert sorted(lost_fields(old, new)) == [".a[0].b is gone", ".c was str and is int"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_replaces_its_old_results_and_keeps_every_field_of_its_report(shell, name):
    old = json.loads(Path(f"reports/{name}.json").read_text())
    new = json.loads(shell(f"qopt {COMMANDS[name]} --json", (0,) if old.get("ok", 1) else (0, 1)))
    assert new["version"] == old["version"] == 1
    assert not lost_fields(old, new)


def test_rule_file_and_target_folder():
    for path, count in (("my.rules", 2), ("mychip", 12)):
        assert [example.problem for example in qopt.check_rules(path)] == [None] * count
    assert "thresholded_relu_at_zero" in {rule.name for rule in qopt.list_rules(rules="my.rules")}
    report = qopt.check("float.onnx", "mychip", sdk="1.0")
    assert report.target.basis == "its data sheet, revision B"
    assert {node.name for node in report.cpu_nodes} >= {"pool", "dense"}
    assert {node.name for node in report.cpu_nodes}.isdisjoint({"conv1", "relu1"})


def test_a_rewritten_model_remembers_its_target_and_its_folded_preprocessing():
    target = qopt.check("rewritten.onnx").target
    assert (target.name, target.sdk, target.soc) == ("tidl", "10.1", "AM62A")
    assert qopt.verify("float.onnx", "rewritten.onnx").status == "equal"
    with pytest.raises(qopt.QoptError):
        qopt.rewrite("rewritten.onnx", fold_preprocessing=True, std=255)
    folded = metadata(onnx.load("rewritten.onnx"))["preprocessing"]["input"]
    kept = metadata(qopt.quantize("rewritten.onnx", "photos").model)["preprocessing"]["input"]
    assert kept.items() >= folded.items()


def test_a_node_keeps_its_origin():
    def origins(model):
        return {node.doc_string for node in model.graph.node if "max_pool" in node.doc_string}

    assert origins(qopt.rewrite("rewritten.onnx").model) == origins(onnx.load("rewritten.onnx"))
    assert origins(onnx.load("rewritten.onnx"))


def test_an_input_of_two_bytes_is_remembered():
    assert qopt.verify("rgbd.onnx", "two_bytes.onnx").status == "equal"


def test_a_tail_is_exported_with_its_model():
    qopt.export("head.onnx", "out")
    (features,) = run("out/model.onnx", {"input": np.load("x.npy")[:1]})
    assert sqnr(run("out/tail.onnx", {"r2": features})[0], scores("float.onnx")[:1]) > 100


def test_a_quantized_model_gives_the_same_integers():
    qopt.simulate("quantized.onnx", "x.npy", "today.npz", arithmetic="onnx")
    np.testing.assert_array_equal(np.load("today.npz")["scores"], np.load("outputs.npz")["scores"])


@pytest.mark.parametrize("file", ["quantized.onnx", "mixed.onnx"])
def test_a_quantized_model_remembers_its_preprocessing_and_its_equalization(file):
    assert metadata(onnx.load(file)).keys() >= {"preprocessing", "equalization", "quantization"}
    report = qopt.analyze("float.onnx", file, data="photos", sensitivity=0)
    assert min(tensor.sqnr_db for tensor in report.tensors) > 25


def test_statistics_still_quantize():
    result = qopt.quantize("float.onnx", target="tidl", stats="float.stats")
    assert result.report.inputs == 16
    assert metadata(result.model)["preprocessing"]["input"]["mean"][0] == pytest.approx(123.675)
    assert sqnr(scores(result.model), scores("float.onnx")) > 25


def test_traces_of_both_formats_are_read():
    tensors = json.loads(Path("trace_qopt/trace.json").read_text())["tensors"]
    report = qopt.traces("trace_qopt", "trace_tidl")
    assert {layer.name: layer.status for layer in report.layers} == {
        tensor["name"]: "identical" for tensor in tensors
    }


@pytest.mark.parametrize("folder", ["tidl", "converted"])
def test_finish_completes_a_tidl_folder(folder):
    Path("tidl.prototxt").write_text(PROTOTXT)
    assert qopt.finish(folder, "tidl.prototxt").ok
    filled = Path(folder, "ranges.prototxt").read_text()
    assert (filled.count("max:"), filled.count("max: 77")) == (2, 0)


def test_finish_completes_a_hailo_folder():
    names = parsed(Path("hailo"), Path("model.hn"))
    assert qopt.finish("hailo", "model.hn").ok
    assert names["conv1"] in Path("hailo/level2.alls").read_text()


def test_finish_completes_an_rvc4_folder():
    Path("model.dlc").write_bytes(b"network")
    qopt.finish("rvc4", "model.dlc")
    with tarfile.open("rvc4/model.tar.xz") as archive:
        config = json.load(archive.extractfile("config.json"))["model"]
        assert archive.extractfile(config["metadata"]["path"]).read() == b"network"
    assert [entry["name"] for entry in config["inputs"]] == ["input"]


@pytest.mark.parametrize("folder", ["tidl", "hailo", "rvc4", "converted"])
def test_a_new_export_replaces_an_old_folder_and_leaves_nothing_of_it(folder):
    def files(place):
        return {path.relative_to(place) for path in Path(place).rglob("*")}

    shutil.copytree(folder, "old")
    for place in ("old", "new"):
        qopt.export("rgbd.onnx", place, "rvc4")
    assert files("old") == files("new")

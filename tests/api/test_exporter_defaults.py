"""Preprocessing and class names that come from a model's exporter."""

import json
import os
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from handed_models import NET, command, inputs, photos
from oracle import model
from PIL import Image

import qopt
from qopt.data.exporters import exported_settings
from qopt.graph.info import read_info
from qopt.graph.load import load
from qopt.graph.source import open_model

NAMES = ["e", "d", "c", "b", "a"]
ULTRALYTICS = {"author": "Ultralytics", "task": "detect"}
HALVES = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
VIT = HALVES | {"size": {"height": 16, "width": 16}}
DATA = {"input_size": [3, 16, 16], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.9}
TIMM = {"num_classes": 5, "label_names": NAMES, "pretrained_cfg": DATA}
SCALED = [127.5] * 3, [63.75] * 3, False


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "photos")


def save(metadata=None, text=NET, **files):
    proto = model(text.replace("image", "pixel_values"), opset=13)
    onnx.helper.set_model_props(proto, metadata or {})
    onnx.save(proto, "m.onnx")
    for name, content in files.items():
        Path(f"{name}.json").write_text(json.dumps(content))


def taken():
    found = exported_settings(load(open_model("m.onnx")), Path("m.onnx"))
    return found and tuple(vars(found.pixels).values())


def quantized(data="photos", **options):
    return qopt.quantize("m.onnx", data, "rvc4", effort="plain", precision="int8", **options)


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        (VIT, (*SCALED, "stretch")),
        (HALVES | {"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": 16}, (*SCALED, "crop:0.8")),
        (HALVES | {"size": 16, "crop_pct": 0.9, "feature_extractor_type": "ConvNextFeatureExtractor"}, (*SCALED, "crop:0.9")),
        ({"size": 16, "do_flip_channel_order": True}, ([0], [255], True, "stretch")),
        (VIT | {"do_center_crop": True, "crop_size": 16}, (*SCALED, "stretch")),
        (VIT | {"do_rescale": False}, ([0.5] * 3, [0.25] * 3, False, "stretch")),
        (VIT | {"size": {"height": 16.0, "width": 16.0}}, (*SCALED, "stretch")),
        (VIT | {"size": 224}, None),
        (VIT | {"size": {"shortest_edge": 16}}, None),
        (VIT | {"do_pad": True}, None),
        (VIT | {"image_mean": [0.5, 0.5]}, None),
        ({"size": 16}, None),
        (["another program's"], None),
    ],
)  # fmt: skip
def test_hugging_face(config, wanted):
    save(preprocessor_config=config)
    assert taken() == wanted


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        (TIMM, (*SCALED, "crop:0.9")),
        (TIMM | {"num_classes": 1000}, None),
        (TIMM | {"pretrained_cfg": DATA | {"input_size": [3, 224, 224]}}, None),
        (TIMM | {"pretrained_cfg": DATA | {"crop_mode": "border"}}, None),
    ],
)
def test_timm(config, wanted):
    save(config=config)
    assert taken() == wanted


def test_ultralytics():
    for more, resize in (
        ({}, "letterbox"),
        ({"task": "classify"}, "crop"),
        ({"head": "RTDETRDecoder"}, "stretch"),
    ):
        save(ULTRALYTICS | more)
        assert taken() == (None, [255], False, resize)
    scaling = NET.replace("(image, w1", "(scaled, w1").replace(
        "[conv1]", "scaled = Div(image, six) [conv1]"
    )
    save(ULTRALYTICS, scaling)
    assert taken() is None


def test_it_gives_the_model_that_the_flags_give_also_from_a_generator():
    save(ULTRALYTICS)
    wanted = quantized(std=255, resize="letterbox").model
    assert quantized().model == wanted
    assert quantized(map(Image.open, sorted(Path("photos").iterdir()))).model == wanted


def test_a_scale_or_arrays_leave_it_out():
    save(ULTRALYTICS)
    swapped = quantized(swap_rb=True)
    assert read_info(swapped.model).preprocessing["pixel_values"].std == (1,)
    assert "metadata has --std 255 --resize letterbox" in swapped.report.notes[0]
    same = quantized(std=[255] * 3, resize="letterbox").report
    assert not any("metadata" in note for note in same.notes)
    assert read_info(quantized(inputs()).model).preprocessing == {}


def test_another_way_to_resize_keeps_the_exporters_scale():
    save(ULTRALYTICS)
    assert quantized(resize="crop").model == quantized(std=255, resize="crop").model
    report = qopt.evaluate("m.onnx", "m.onnx", data="photos", resize="crop")
    assert report.models[0].preprocessing == ["--std", "255", "--resize", "crop:1"]


def test_a_crop_after_stretching_is_said_to_differ():
    save(preprocessor_config=VIT | {"size": {"height": 20, "width": 20}, "do_center_crop": True, "crop_size": 16})  # fmt: skip
    assert "crop:0.8 from preprocessor_config.json; it stretches" in quantized().report.notes[0]


def test_a_file_that_is_not_used_is_named():
    save(config=TIMM | {"num_classes": 1000})
    assert quantized().report.notes[0].startswith("config.json is damaged, does not")
    save(preprocessor_config=VIT | {"do_pad": True})
    for options in ({}, {"resize": "letterbox"}):
        with pytest.raises(qopt.QoptError, match=r"preprocessor_config\.json is damaged, does not"):
            quantized(**options)
    for result in (quantized(std=255), quantized(inputs())):
        assert not any("preprocessor_config" in note for note in result.report.notes)


def test_what_a_quantized_model_remembers_wins_for_its_float_model_too():
    save(ULTRALYTICS)
    quantized(std=2).save("q.onnx")
    report = qopt.evaluate("m.onnx", "q.onnx", data="photos")
    assert [one.preprocessing for one in report.models] == [["--std", "2"]] * 2


each_command = pytest.mark.parametrize(
    "line",
    [
        "quantize m.onnx out.onnx -t rvc4 --effort plain --precision int8",
        "export m.onnx out -t tidl",
        "evaluate m.onnx q.onnx",
        "analyze m.onnx q.onnx",
        "simulate q.onnx",
    ],
)


@each_command
def test_each_command_says_what_it_took(line):
    save(config=TIMM)
    quantized(inputs()).save("q.onnx")
    said = command(*line.split(), "--data", "photos").output
    assert (
        "took --mean 127.5,127.5,127.5 --std 63.75,63.75,63.75 --resize crop:0.9 from config.json"
        in said
    )


def test_convert_records_it_and_the_class_names():
    save(preprocessor_config=VIT, config={"id2label": dict(enumerate(NAMES))})
    said = command("convert", "m.onnx", "out", "-t", "rvc4", "--data", "photos", "--no-analysis")
    assert "took 5 class names from config.json" in said.output
    recipe = tomllib.loads(Path("out/recipe.toml").read_text())
    np.testing.assert_equal((recipe["mean"], recipe["std"]), SCALED[:2])
    stored = {entry.key: entry.value for entry in onnx.load("out/quantized.onnx").metadata_props}
    assert stored["names"] == "{0: 'e', 1: 'd', 2: 'c', 3: 'b', 4: 'a'}"


def test_python_arguments_of_the_wrong_form_get_a_message():
    save()
    for wrong, message in (
        ({"data": None}, "no data"),
        ({"shapes": [1, 3, 16, 16]}, "shapes cannot be"),
        ({"swap_rb": "false"}, "give True or False"),
        ({"data": iter([lambda: 0])}, "cannot keep the data"),
    ):
        with pytest.raises(qopt.QoptError, match=message):
            qopt.evaluate("m.onnx", "m.onnx", **{"data": "photos"} | wrong)
    report = qopt.evaluate("m.onnx", "m.onnx", data=os.scandir("photos"))
    assert report.inputs == len(os.listdir("photos"))


FREE = NET.replace("float[1,3,16,16]", "float[N,3,H,W]")
WIDE = ULTRALYTICS | {"imgsz": "[12, 20]"}


def input_shape(proto):
    return [dim.dim_value or None for dim in proto.graph.input[0].type.tensor_type.shape.dim]


@pytest.mark.parametrize(
    ("declared", "stored", "wanted"),
    [
        ("N,3,H,W", {"metadata": WIDE}, [1, 3, 12, 20]),
        ("2,3,12,W", {"metadata": WIDE}, [2, 3, 12, 20]),
        ("N,C,H,W", {"preprocessor_config": VIT | {"size": {"height": 8, "width": 24}}}, [1, 3, 8, 24]),
        ("N,3,H,W", {"config": TIMM | {"pretrained_cfg": DATA | {"test_input_size": [3, 24, 24]}}}, [1, 3, 16, 16]),
        ("N,3,16,16", {"config": TIMM}, [None, 3, 16, 16]),
        ("N,3,16,W", {"metadata": WIDE}, [None, 3, 16, None]),
        ("N,3,H,W", {"metadata": WIDE | {"imgsz": "[0, true]"}}, [None, 3, None, None]),
        ("N,3,H,W", {"config": TIMM | {"num_classes": 1000}}, [None, 3, None, None]),
    ],
)  # fmt: skip
def test_free_sizes_are_the_exporters(declared, stored, wanted):
    save(text=NET.replace("1,3,16,16", declared), **stored)
    assert input_shape(quantized(verify=False).model) == wanted


def test_a_shape_or_arrays_win_over_the_exporters_size():
    save(WIDE, FREE)
    assert input_shape(quantized(shapes={"": [1, 3, 8, 8]}).model) == [1, 3, 8, 8]
    for arrays in (inputs(), iter(inputs())):
        result = quantized(arrays)
        assert input_shape(result.model) == [None, 3, None, None]
        assert not any("took" in note for note in result.report.notes)


def test_saved_statistics_fit_the_size_that_was_taken():
    save(WIDE, FREE)
    first = quantized()
    first.save("q.onnx", stats="stats.npz")
    assert quantized(None, stats="stats.npz").model == first.model


@each_command
def test_each_command_says_which_size_it_took(line):
    save(WIDE, FREE)
    quantized(inputs()).save("q.onnx")
    said = command(*line.split(), "--data", "photos").output
    assert "took --shape pixel_values=1,3,12,20 from the model's Ultralytics metadata" in said


def test_convert_fixes_a_free_batch_and_records_the_shape():
    save(text=NET.replace("1,3,16,16", "N,3,16,16"), config=TIMM)
    said = command("convert", "m.onnx", "out", "-t", "rvc4", "--data", "photos", "--no-analysis")
    assert "took --shape pixel_values=1,3,16,16 from config.json" in said.output
    recipe = tomllib.loads(Path("out/recipe.toml").read_text())
    assert recipe["shape"] == {"pixel_values": [1, 3, 16, 16]}

"""`qopt check --alls`."""

import json
import random

import numpy as np
import pytest
from handed_models import (
    EFFORT,
    PIXELS,
    command,
    mutated,
    net,
    photos,
    quantized,
)
from oracle import model

import qopt

LEVEL = "model_optimization_flavor(optimization_level={}, compression_level=0)\n".format
ADAROUND = "post_quantization_optimization(adaround, policy=enabled{})\n".format
FINETUNE = "post_quantization_optimization(finetune, policy=enabled{})\n".format
BATCH = "model_optimization_config(calibration, batch_size=4)\n"
NORMALIZE = "n = normalization([120, 110, 100], [60, 55, 50])\n"
NMS = 'nms_postprocess("nms.json", meta_arch=yolov8, engine=cpu)\n'
SOUND = f"""# \u201cquotes\u201d in a comment do no harm
{NORMALIZE}fmt, rgb = input_conversion(input_layer1, nv12_to_rgb, emulator_support = True)
change_output_activation(net/conv7, sigmoid)  # the classes
quantization_param([conv7,
    output_layer1], precision_mode=a16_w16)
quantization_param({{conv[0-9]*, mat?ul1}}, force_range_in=[-4.0, 4.0], force_range_index=0)
sc1 = shortcut(matmul1, [reduce_max_softmax1, ew_sub_softmax1])
context_0.place(2, [conv7_d0])
{LEVEL(3)}{BATCH}{ADAROUND(", batch_size=2")}{NMS}"""
LAYERS = {
    "net/input_layer1": {"type": "input_layer"},
    "net/conv7": {"type": "conv", "original_names": ["conv1"]},
    "net/matmul1": {"type": "matmul"},
    "net/softmax1": {"type": "softmax"},
    "net/output_layer1": {"type": "output_layer"},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.hn").write_text(json.dumps({"layers": LAYERS}))
    (tmp_path / "nms.json").write_text(
        '{"bbox_decoders": [{"reg_layer": "conv7", "cls_layer": ""}]}'
    )
    return tmp_path


def checked_script(text, given=None, **options):
    with open("model.alls", "w", encoding="utf-8") as file:
        file.write(text)
    return qopt.check_alls("model.alls", given, **options)


def traps(text, given=None, **options):
    report = checked_script(text, given, **options)
    found = [(f.line, f.rule) for f in report.findings if f.severity != "note"]
    assert report.ok is (not found)
    return found


def test_a_sound_script_has_no_traps():
    assert traps(SOUND, quantized("hailo"), har="model.hn", images=256) == []
    assert checked_script(SOUND).commands == 11


@pytest.mark.parametrize(
    ("text", "images", "expected"),
    [
        (NMS.replace('"nms.json"', "\u201cnms.json\u201d"), None, [(1, "typographic_quotes")]),
        (LEVEL(2).replace(" ", "\u00a0"), None, [(1, "typographic_characters")]),
        (LEVEL(4) + FINETUNE(""), None, [(2, "adaround_with_finetune")]),
        (LEVEL(2) + ADAROUND(", mode=train_all"), None, [(2, "adaround_with_finetune")]),
        (FINETUNE("") + ADAROUND(""), None, [(1, "adaround_with_finetune")]),
        (LEVEL(4) + FINETUNE("").replace("enabled", "disabled"), None, []),
        (LEVEL(4), 1023, [(1, "too_few_images")]),
        (LEVEL(4), 1024, []),
        (LEVEL(3), 255, [(1, "too_few_images")]),
        (LEVEL(3), 256, []),
        (LEVEL(2), 1000, [(1, "too_few_images")]),
        (LEVEL(2) + FINETUNE(", dataset_size=1000"), 1000, []),
        (LEVEL(1), 10, []),
        ("model_optimization_config(calibration, calibset_size=64)", 10, [(1, "too_few_images")]),
        (LEVEL(4) + BATCH, None, [(2, "adaround_batch_size")]),
        (LEVEL(2) + BATCH, None, []),
        (LEVEL(3) + ADAROUND("").replace("enabled", "disabled"), None, [(2, "adaround_disabled")]),
        (LEVEL(0) + ADAROUND(""), None, [(2, "adaround_trains_4_bits")]),
        (LEVEL(2) + "post_quantization_optimization(finetune)", None, [(2, "no_policy")]),
        # Forms from the Model Zoo's releases.
        ("post_quantization_optimization(finetune, epochs=2)", None, []),
        (LEVEL(4) + BATCH.replace("4", "8"), None, []),
        ("p = portal(net_1.6gf/conv1, conv2)\ns = shortcut(p, net_1.6gf/conv2)", None, []),
        (
            "{ n/a: [n/a_d0],\n b: [b_d0] } = defuse_block(n/a, b)\n" + LEVEL(5),
            None,
            [(3, "bad_number")],
        ),
        (FINETUNE(")"), None, []),
        (NMS.replace("nms.json", "$QOPT_UNSET/nms.json"), None, []),
        (LEVEL(5), None, [(1, "bad_number")]),
        (BATCH.replace("4", "0"), None, [(1, "bad_number")]),
        (NORMALIZE + NORMALIZE, None, [(2, "double_normalization")]),
        ("n = normalization([0.485], [0.229])", None, [(1, "normalization_scale")]),
        ("n = normalization([0, 0, 0], [255])", None, [(1, "normalization_values")]),
        ("normalization([0], [255])", None, [(1, "unnamed_layer")]),
        ("quantisation_param(conv7)", None, [(1, "unknown_command")]),
        ("change_output_activation(/model.23/cv3.0/Conv, sigmoid)", None, [(1, "onnx_name")]),
        (NMS.replace("nms.json", "other.json"), None, [(1, "nms_file")]),
        (NMS.replace("cpu", "nn_core"), None, [(1, "nms_engine")]),
        (LEVEL(4)[:-2] + "\n" + LEVEL(5), None, [(1, "syntax"), (2, "bad_number")]),
        (NMS.replace('json"', "json") + LEVEL(5), None, [(1, "syntax"), (2, "bad_number")]),
        ("a(" + "[" * 5000, None, [(1, "syntax")]),
    ],
)
def test_each_trap_is_found_at_its_line(text, images, expected):
    assert traps(text, images=images) == expected


def test_a_variable_in_the_nms_path_is_expanded(folder, monkeypatch):
    script = NMS.replace("nms.json", "$HMZ_DATA/nms.json")
    monkeypatch.setenv("HMZ_DATA", str(folder))
    assert traps(script) == []
    monkeypatch.setenv("HMZ_DATA", str(folder / "elsewhere"))
    assert traps(script) == [(1, "nms_file")]


def test_an_nms_file_one_folder_above_its_path_is_only_noted(folder):
    script = folder / "chip" / "base" / "model.alls"
    script.parent.mkdir(parents=True)
    script.write_text(NMS.replace("nms.json", "../nms.json"))
    assert [(f.rule, f.severity) for f in qopt.check_alls(script).findings] == [
        ("nms_path", "note")
    ]


def test_normalization_is_held_against_the_model():
    folded = qopt.rewrite(net(), "hailo", fold_preprocessing=True, **PIXELS).model
    divides = model("(float[1,3,4,4] x) => (y) <float d={255}> { y = Div(x, d) }")
    assert traps(NORMALIZE, folded) == traps(NORMALIZE, divides) == [(1, "double_normalization")]
    assert traps(NORMALIZE, net()) == traps(LEVEL(0), folded) == []
    assert traps(NORMALIZE.replace("120", "0"), quantized("hailo")) == [(1, "other_normalization")]
    assert [f.rule for f in checked_script(LEVEL(0), quantized("hailo")).findings] == [
        "no_normalization"
    ]


@pytest.mark.parametrize(
    ("layer", "rule", "remedy"),
    [
        ("conv71", "unknown_layer", "did you mean 'conv7'?"),
        ("{dw*}", "unknown_layer", "choose from"),
        ("other/conv7", "unknown_layer", "conv7"),
        ("conv1", "onnx_name", "write conv7"),
        ('"c1"', "onnx_name", "write conv7"),
    ],
)
def test_layers_are_held_against_the_parsed_network(layer, rule, remedy):
    text = f"quantization_param([conv7, {layer}], precision_mode=a16_w16)"
    (found,) = checked_script(text, net(), har="model.hn").findings
    assert found.rule == rule
    assert remedy in found.remedy


def test_the_layers_of_the_nms_file_are_checked_too(folder):
    (folder / "nms.json").write_text('{"bbox_decoders": [{"reg_layer": "conv51"}]}')
    assert traps(NMS, har="model.hn") == [(1, "nms_file")]
    assert traps(NMS) == []


def test_the_command_needs_no_model_and_counts_the_images_itself(folder):
    checked_script(LEVEL(3))
    photos(folder / "photos", 3)
    np.save("many.npy", np.zeros((256, 2, 2, 3)))
    few = command("check", "--alls", "model.alls", "--images", "photos")
    assert (few.exit_code, "there are 3\n" in few.stdout) == (1, True)
    for images in ("many.npy", "256"):
        done = command("check", "--alls", "model.alls", "--images", images, "--json")
        assert (done.exit_code, json.loads(done.stdout)["ok"]) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check", "Missing argument 'MODEL'"),
        ("check --alls model.alls --target tidl", "--alls is for hailo"),
        ("check --alls model.alls --images 0", "--images cannot be 0"),
        ("check --alls missing.alls", "cannot read missing.alls"),
        ("check m.onnx --images 3", "add --alls"),
    ],
)
def test_bad_input_gets_one_message(arguments, message):
    checked_script(LEVEL(0))
    done = command(*arguments.split())
    assert (done.exit_code, message in done.stderr) == (2, True)


def test_a_damaged_script_gets_findings_or_one_error():
    dice, given, rules = random.Random(0), quantized("hailo"), set()
    pieces = [
        *"()[]{}=,#\"'\\\n */.-",
        "\u201c",
        "\u2013",
        "nan",
        "9" * 5000,
        "\u00b2",
        "\ufeff",
        "\x0c",
    ]
    for round in range(400 * EFFORT):
        text = mutated(SOUND, pieces, dice)
        try:
            report = checked_script(text, None if round % 8 else given, har="model.hn", images=300)
        except qopt.QoptError:
            continue
        assert all(0 <= found.line <= text.count("\n") + 1 for found in report.findings)
        # Four changes cannot cost all the other commands.
        assert report.commands >= 3, text
        rules |= {found.rule for found in report.findings}
    assert {"syntax", "unknown_layer", "typographic_quotes", "unknown_command"} <= rules

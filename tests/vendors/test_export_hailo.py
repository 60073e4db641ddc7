"""The folder for Hailo's compiler, read back by the Model Zoo's formats, and completed from a .hn."""

import ast
import re
import runpy
import shlex
import sys
import types
from unittest import mock

import numpy as np
import pytest
import yaml
from chips.yolo_models import yolo
from handed_models import (
    MEAN,
    PIXELS,
    POSE,
    STD,
    checked,
    constants,
    contents,
    depths,
    inputs,
    net,
    normalized,
    parsed,
    photos,
    quantized,
)
from oracle import model, run

import qopt
from qopt.vendors.hailo import export as hailo_export

SCRIPTS = [f"level{level}.alls" for level in range(5)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def calls(path):
    """By Python's parser, whose syntax a script without patterns shares: (name, arguments, options)."""

    def value(node):
        if isinstance(node, ast.List):
            return list(map(value, node.elts))
        return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)

    found = (statement.value for statement in ast.parse(path.read_text()).body)
    return [
        (c.func.id, list(map(value, c.args)), {k.arg: value(k.value) for k in c.keywords})
        for c in found
    ]


def arguments_of(path, name):
    return [arguments for called, arguments, _ in calls(path) if called == name]


def flag(command, name):
    words = shlex.split(command)
    after = words[words.index(name) + 1 :]
    return after[: next((i for i, word in enumerate(after) if word.startswith("-")), None)]


def test_a_yolo_is_cut_at_its_heads_and_the_tail_gives_its_outputs(out):
    proto, ends = yolo("segment")
    report = qopt.export(proto, out, "hailo")
    part, x = checked(out / "model.onnx"), inputs(1)
    assert {info.name for info in part.graph.output} == set(ends)
    by_name = {node.name: node.output[0] for node in part.graph.node}
    end_nodes = flag(report.commands[0], "--end-node-names")
    assert [by_name[name] for name in end_nodes] == [info.name for info in part.graph.output]
    assert yaml.safe_load((out / "network.yaml").read_text())["parser"]["nodes"] == [
        ["x"],
        end_nodes,
    ]
    heads = dict(zip((info.name for info in part.graph.output), run(part, {"x": x}), strict=True))
    tail = checked(out / "tail.onnx")
    found = run(tail, {info.name: heads[info.name] for info in tail.graph.input})
    np.testing.assert_allclose(found[0], run(proto, {"x": x})[0], rtol=1e-5)
    assert "nms.json" not in report.files
    assert report.commands[1] == "qopt finish . model.har"


@pytest.mark.parametrize("swap_rb", [False, True])
def test_the_script_normalizes_and_the_calibration_is_raw(tmp_path, out, swap_rb):
    pixels = photos(tmp_path / "photos")
    report = qopt.export(net(), out, "hailo", data=tmp_path / "photos", swap_rb=swap_rb, **PIXELS)
    np.testing.assert_array_equal(np.load(out / "calibration.npy"), np.float32(pixels), strict=True)
    lines = calls(out / "level0.alls")
    assert lines[0] == ("normalization", [MEAN, STD], {})
    # The later command's layer comes first, as in the Model Zoo's scripts for BGR models.
    assert (lines[1] == ("input_conversion", ["bgr_to_rgb"], {})) is swap_rb
    assert not any("qopt" in command for command in report.commands)
    network = yaml.safe_load((out / "network.yaml").read_text())
    assert network["parser"]["normalization_params"] == {"normalize_in_net": True}


def test_arrays_are_brought_back_to_pixels(tmp_path, out):
    pixels = photos(tmp_path / "photos")
    qopt.export(
        quantized("hailo"), out, data=iter([{"image": x[None]} for x in normalized(pixels)])
    )
    np.testing.assert_array_equal(np.load(out / "calibration.npy"), pixels)
    (warning,) = qopt.export(
        net(), out, "hailo", data={"image": np.float32(pixels.transpose(0, 3, 1, 2))}, **PIXELS
    ).warnings
    assert "not 0 to 255" in warning


def test_folded_preprocessing_is_not_applied_again(tmp_path, out):
    pixels = photos(tmp_path / "photos")
    folded = qopt.rewrite(net(), "hailo", fold_preprocessing=True, **PIXELS).model
    qopt.export(folded, out, data=tmp_path / "photos")
    assert not arguments_of(out / "level0.alls", "normalization")
    np.testing.assert_array_equal(np.load(out / "calibration.npy"), pixels)
    with pytest.raises(qopt.QoptError, match="would get it twice"):
        qopt.export(folded, out, **PIXELS)
    with pytest.raises(qopt.QoptError, match="other preprocessing"):
        qopt.export(quantized("hailo"), out, std=255)


def test_a_large_calibration_set_is_saved_as_bytes(tmp_path, out, monkeypatch):
    monkeypatch.setattr(hailo_export, "_MOST_FLOAT_BYTES", 1000)
    pixels = photos(tmp_path / "photos")
    qopt.export(net(), out, "hailo", data=tmp_path / "photos", **PIXELS)
    np.testing.assert_array_equal(np.load(out / "calibration.npy"), pixels, strict=True)


@pytest.mark.parametrize(("count", "sizes"), [(300, [300, 256, 300]), (1100, [1024, 256, 1024])])
def test_each_level_asks_for_no_more_images_than_there_are(out, count, sizes):
    qopt.export(net(), out, "hailo", data={"image": inputs(count)})
    assert len(np.load(out / "calibration.npy")) == min(count, 1024)
    trained = []
    for level, script in enumerate(SCRIPTS):
        lines = {(name, *arguments): options for name, arguments, options in calls(out / script)}
        assert lines.pop(("model_optimization_flavor",)) == {
            "optimization_level": level,
            "compression_level": 0,
        }
        batch = lines.pop(("model_optimization_config", "calibration"))["batch_size"]
        trained += [
            (key[1], o["dataset_size"], o["batch_size"] == batch) for key, o in lines.items()
        ]
        assert qopt.check_alls(out / script, out / "model.onnx", images=out / "calibration.npy").ok
    assert trained == [
        (name, size, True)
        for name, size in zip(["finetune", "adaround", "adaround"], sizes, strict=True)
    ]


@pytest.mark.parametrize(("count", "script"), [(6, "level1.alls"), (1024, "level2.alls")])
def test_the_commands_end_at_the_level_that_hailo_would_pick(out, count, script):
    commands = qopt.export(net(), out, "hailo", data={"image": inputs(count)}).commands
    assert flag(commands[1], "--model-script") == [script]
    assert re.findall(r"--model-script (\S+)", (out / "README.md").read_text()) == [script] * 2


@pytest.mark.parametrize(
    ("soc", "arch", "compiler"),
    [(None, "hailo8", "3.x"), ("8L", "hailo8l", "3.x"), ("hailo15m", "hailo15m", "5.x")],
)
def test_every_command_names_the_chosen_chip(out, soc, arch, compiler):
    commands = qopt.export(net(), out, "hailo", soc=soc).commands
    assert [flag(command, "--hw-arch") for command in commands] == [[arch]] * 3
    page = (out / "README.md").read_text()
    assert set(re.findall(r"--hw-arch (\w+)", page)) == {arch}
    assert f"Dataflow Compiler {compiler}" in page
    assert yaml.safe_load((out / "network.yaml").read_text())["info"]["supported_hw_arch"] == [arch]


def test_hailomz_never_gets_an_archive_that_it_has_optimized(out):
    qopt.export(quantized("hailo", ("r2",)), out)
    lines = re.findall(r"^hailomz .*", (out / "README.md").read_text(), re.MULTILINE)
    assert [(flag(line, "--ckpt"), "--har" in line) for line in lines] == [
        (["model.onnx"], False)
    ] * 2


def test_a_transformer_gets_the_model_zoos_lines_and_no_shortcut(out):
    text = """(float[1,4,8] x) => (y) <int64[4] h={1,4,2,4}, int64[3] t={1,4,8}> {
        r = Reshape(x, h) q = Transpose<perm=[0,2,1,3]>(r) u = Reshape(x, h) k = Transpose<perm=[0,2,3,1]>(u)
        w = Reshape(x, h) v = Transpose<perm=[0,2,1,3]>(w)
        s = MatMul(q, k) p = Softmax<axis=-1>(s) m = MatMul(p, v)
        b = Transpose<perm=[0,2,1,3]>(m) a = Reshape(b, t) y = Add(a, x) }"""
    qopt.export(model(text, 13), out, "hailo")
    for script in SCRIPTS:
        lines = (out / script).read_text()
        assert "layers={matmul*}, correction_type=zp_comp_block)" in lines
        assert "quantization_param({ew_add*}, precision_mode=a16_w16)" in lines
        assert "shortcut" not in lines
        assert qopt.check_alls(out / script).ok


def test_the_parser_is_told_where_a_signal_has_its_channels(out, monkeypatch):
    data = np.random.default_rng(0).normal(size=(5, 3, 32)).astype(np.float32)
    text = "(float[1,3,32] x) => (y) <float[8,3,3] w> { [conv] y = Conv(x, w) }"
    report = qopt.export(model(text, 13), out, "hailo", data={"x": data}, soc="hailo8l")
    np.testing.assert_array_equal(np.load(out / "calibration.npy")[:, 0], data.transpose(0, 2, 1))
    assert "network.yaml" not in report.files
    sdk = mock.Mock()
    for name in ("hailo_sdk_client", "hailo_sdk_client.exposed_definitions"):
        monkeypatch.setitem(sys.modules, name, sdk)
    monkeypatch.setattr(sys, "argv", shlex.split(report.commands[0])[1:])
    runpy.run_path(out / sys.argv[0], run_name="__main__")
    sdk.ClientRunner.assert_called_once_with(hw_arch="hailo8l")
    assert sdk.ClientRunner().translate_onnx_model.call_args.kwargs == {
        "start_node_names": ["x"],
        "end_node_names": ["conv"],
        "net_input_format": {"x": [sdk.Dims.BATCH, sdk.Dims.CHANNELS, sdk.Dims.WIDTH]},
    }


def test_the_disk_figure_is_the_reported_one_for_a_model_of_that_size(out):
    text = "(float[1,3,1024,1024] x) => (y) <float[64,3,3,3] w> { y = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w) }"
    qopt.export(model(text, 13), out, "hailo")
    page = (out / "README.md").read_text()
    assert re.findall(r"disk: (\S+) GB", page) == ["47", "190"]
    assert "rough guide" in page
    assert calls(out / "level4.alls")[-1][2]["batch_size"] == 2


def test_16_bit_layers_get_their_names_from_the_parsed_network_only(tmp_path, out):
    report = qopt.export(quantized("hailo", ("r2", "scores")), out)
    assert report.commands[1] == "qopt finish . model.har"
    assert not arguments_of(out / "level0.alls", "quantization_param")
    names = parsed(out, tmp_path / "model.hn")
    (out / "level2.alls").write_text((out / "level2.alls").read_text() + "set_seed(seed=3)\n")
    for _ in range(2):
        assert qopt.finish(out, tmp_path / "model.hn").ok
    for script in SCRIPTS:
        ((layers,),) = arguments_of(out / script, "quantization_param")
        assert set(layers) == {names[node] for node in ("conv2", "conv3", "dense", "out")}
        assert qopt.check_alls(out / script, har=tmp_path / "model.hn").ok
    assert calls(out / "level2.alls")[-1] == ("set_seed", [], {"seed": 3})


def test_the_float_models_weights_can_go_with_the_quantized_ones_widths(tmp_path, out):
    plain = qopt.rewrite(net(), "hailo").model
    qopt.export(quantized("hailo", ("r2",)), out, weights=plain)
    np.testing.assert_array_equal(
        constants(checked(out / "model.onnx"))["w2"], constants(net())["w2"]
    )
    assert arguments_of(out / "level0.alls", "normalization") == [[MEAN, STD]]
    names = parsed(out, tmp_path / "model.hn")
    qopt.finish(out, tmp_path / "model.hn")
    assert arguments_of(out / "level0.alls", "quantization_param") == [
        [[names["conv2"], names["conv3"]]]
    ]
    with pytest.raises(qopt.QoptError, match="other tensors"):
        qopt.export(quantized("hailo"), tmp_path / "other", weights=model(POSE))


def test_an_attention_gets_its_remedy_and_an_unknown_decoding_no_nms(tmp_path, out):
    proto, _ = yolo("detect")
    node_of = {node.output[0]: node.name.replace(" ", "_") for node in proto.graph.node}
    assert "nms.json" not in qopt.export(proto, out, "hailo").files
    names = parsed(out, tmp_path / "model.hn")
    assert qopt.finish(out, tmp_path / "model.hn").ok
    script, softmax = out / "level0.alls", names[node_of["p"]]
    assert arguments_of(script, "shortcut") == [
        [names["scores"], [f"reduce_max_{softmax}", f"ew_sub_{softmax}"]]
    ]
    assert qopt.check_alls(script, out / "model.onnx", har=tmp_path / "model.hn").ok


def test_each_of_several_inputs_gets_its_own_data_and_normalization(tmp_path, out, monkeypatch):
    data, pixels = (
        {"image": inputs(), "depth": depths()},
        {k: {"image": v} for k, v in PIXELS.items()},
    )
    report = qopt.export(
        model(POSE, 13), out, "hailo", data=data, precision={"depth": "int16"}, **pixels
    )
    assert report.commands[2] == "python3 optimize.py level1.alls"
    monkeypatch.setattr(sys, "argv", ["optimize.py", "level0.alls"])
    with pytest.raises(SystemExit, match="run `qopt finish"):
        runpy.run_path(out / "optimize.py", run_name="__main__")
    names, fed = parsed(out, tmp_path / "model.hn"), {}
    qopt.finish(out, tmp_path / "model.hn")
    assert arguments_of(out / "level0.alls", "normalization") == [[MEAN, STD, names["image"]]]
    assert names["depth"] in arguments_of(out / "level0.alls", "quantization_param")[0][0]
    runner = types.SimpleNamespace(load_model_script=str, optimize=fed.update, save_har=str)
    monkeypatch.setitem(
        sys.modules, "hailo_sdk_client", types.SimpleNamespace(ClientRunner=lambda har: runner)
    )
    runpy.run_path(out / "optimize.py", run_name="__main__")
    np.testing.assert_array_equal(fed[f"model/{names['depth']}"], depths().transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(normalized(fed[f"model/{names['image']}"]), inputs())


def test_a_chip_that_starts_inside_the_model_is_calibrated_on_what_the_host_gives_it(out):
    text = """(float[1,3,16,16] image) => (y) <float[4,3,3,3] w> {
        s = Sin(image) [conv] y = Conv(s, w) }"""
    report = qopt.export(model(text, 13), out, "hailo", data={"image": inputs()}, **PIXELS)
    assert (report.ok, report.agreement.sqnr_db) == (True, None)
    assert flag(report.commands[0], "--start-node-names") == ["s"]
    assert [node.op_type for node in checked(out / "front.onnx").graph.node] == ["Sin"]
    assert not arguments_of(out / "level0.alls", "normalization")
    np.testing.assert_allclose(
        np.load(out / "calibration.npy"), np.sin(inputs()).transpose(0, 2, 3, 1), atol=1e-6
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["conv', '["other', "lacks most of the layers"),
        ("model/conv13", "model/conv13, x)\\nevil(", "cannot name"),
        ('"layers"', '"other"', "has no `layers`"),
    ],
)
def test_a_wrong_network_changes_no_script(tmp_path, out, old, new, message):
    qopt.export(quantized("hailo", ("r2",)), out)
    before, path = contents(out), tmp_path / "model.hn"
    parsed(out, path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(qopt.QoptError, match=message):
        qopt.finish(out, path)
    assert contents(out) == before


def test_what_the_network_lacks_is_warned_of(tmp_path, out):
    qopt.export(quantized("hailo", ("r2",)), out)
    path = tmp_path / "model.hn"
    parsed(out, path)
    path.write_text(path.read_text().replace('"conv3"', '"gone"').replace("16, 16, 3", "3, 16, 16"))
    shape, layer = qopt.finish(out, path).warnings
    assert "takes [3, 16, 16]" in shape
    assert "no layer comes from 'conv3'" in layer

"""The folder for TIDL, read back by TI's documented options, and its script run on a stand-in."""

import random
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import descriptor_pb2, message_factory, text_format
from handed_models import (
    EFFORT,
    NET,
    POSE,
    by_onnxruntime,
    checked,
    constants,
    contents,
    depths,
    inputs,
    mutated,
    net,
    normalized,
    photos,
    quantized,
    read_json,
    scores,
    sqnr,
)
from oracle import model, onnxruntime, ops
from tidl_stand_in import PROTOTXT, script_of

import qopt

FEATURES = "advanced_options:output_feature_16bit_names_list"
PARAMETERS = "advanced_options:params_16bit_names_list"
PREQUANTIZED = "advanced_options:prequantized_model"
SCALE_TYPE = "advanced_options:quantization_scale_type"
DOCUMENTED = {
    *("tensor_bits", "max_num_subgraphs", "accuracy_level", "deny_list:layer_type"),
    *("deny_list:layer_name", FEATURES, PARAMETERS, PREQUANTIZED, SCALE_TYPE),
    *("advanced_options:calibration_frames", "advanced_options:calibration_iterations"),
    *("advanced_options:add_data_convert_ops", "advanced_options:max_num_subgraph_nodes"),
    "ti_internal_nc_flag",
}
LAYER_NORM = """(float[1,4,8] x) => (y) <float two={2}, float e={0.001}, float[8,8] w, float[8] b> {
    p0 = MatMul(x, w) h = Add(p0, b) [mean] m = ReduceMean<axes=[-1]>(h) d = Sub(h, m) p = Pow(d, two)
    v = ReduceMean<axes=[-1]>(p) a = Add(v, e) s = Sqrt(a) normed = Div(d, s) y = Tanh(normed) }"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def options(folder):
    found = read_json(folder / "options.json")["compile"]
    assert found.keys() <= DOCUMENTED
    proto = checked(folder / "model.onnx")
    assert proto.ir_version <= 8
    assert proto.opset_import[0].version <= 18
    described = {info.name for info in (*proto.graph.value_info, *proto.graph.output)}
    assert {name for node in proto.graph.node for name in node.output} <= described
    assert set(listed(found, FEATURES) + listed(found, PARAMETERS)) <= described
    return found


def listed(found, key):
    return [name for name in re.split("[, \t]", found.get(key, "")) if name]


@pytest.mark.parametrize("source", ["qopt", "onnxruntime", "float weights", "contrib"])
def test_an_8_bit_model_goes_as_qdq_in_the_form_that_tidl_reads(tmp_path, out, source):
    extra = {"float weights": {"AddQDQPairToWeight": True}, "contrib": {"UseQDQContribOps": True}}
    given = quantized("tidl")
    if source != "qopt":
        given = by_onnxruntime(tmp_path, per_channel=True, extra_options=extra.get(source, {}))
    qopt.export(given, out, "tidl")
    assert (options(out)[PREQUANTIZED], options(out)[SCALE_TYPE]) == (1, 4)
    proto = onnx.load(out / "model.onnx")
    stored, producers = constants(proto), {node.output[0]: node for node in proto.graph.node}
    assert [entry.domain for entry in proto.opset_import] == [""]
    for node in proto.graph.node:
        if node.op_type.endswith("Linear"):
            assert {*node.input[1:]} <= stored.keys()
        if node.op_type in ("Conv", "Gemm"):
            codes, _, zero = (stored[name] for name in producers[node.input[1]].input)
            assert (codes.dtype, zero.any()) == (np.int8, False)
    np.testing.assert_allclose(scores(proto, inputs()), scores(given, inputs()), atol=1e-5)
    assert sqnr(scores(out / "float.onnx", inputs()), scores(net(), inputs())) > 30


@pytest.mark.parametrize(
    ("chip", "reason"),
    [
        ({"sdk": "10.1"}, "only from SDK 11.0"),
        ({"sdk": "11.0", "soc": "TDA4VM"}, "neither zero points"),
    ],
)
def test_a_chip_that_cannot_read_it_gets_the_float_model(out, chip, reason):
    report = qopt.export(quantized("tidl"), out, "tidl", **chip)
    assert any(reason in note for note in report.notes)
    assert "quantized for tidl 11.0 AM68A, not" in report.warnings[0]
    assert PREQUANTIZED not in options(out)
    assert options(out)[SCALE_TYPE] == (0 if "soc" in chip else 4)
    assert "QuantizeLinear" not in ops(onnx.load(out / "model.onnx"))
    environment = read_json(out / "options.json")["environment"]
    assert environment == ({} if "soc" in chip else {"TIDL_RT_ONNX_VARDIM": "1"})


def test_the_tda4vm_gets_the_float_model_even_if_it_was_quantized_for_it(out):
    qopt.export(quantized("tidl", soc="TDA4VM", effort="plain"), out, data={"image": inputs()})
    assert PREQUANTIZED not in options(out)
    assert "DequantizeLinear" not in ops(onnx.load(out / "model.onnx"))
    assert len(list((out / "calibration").iterdir())) == 6


def test_the_options_keep_a_long_model_in_one_subgraph(out):
    chain = " ".join(f"t{n + 1} = {('Tanh', 'Sigmoid')[n % 2]}(t{n})" for n in range(870))
    report = qopt.export(model(f"(float[1,2,4,4] t0) => (t870) {{ {chain} }}"), out, "tidl")
    assert options(out)["advanced_options:max_num_subgraph_nodes"] > 870
    assert options(out)["advanced_options:add_data_convert_ops"] == 3
    assert "too_many_nodes" not in [risk.rule for risk in report.check.warnings]


def test_an_input_type_that_the_importer_refuses_is_converted_on_the_arm_cores(out):
    text = """(%s[1,1,4,4] x) => (y) <float[2,1,1,1] w> {
        [cast] real = Cast<to=1>(x) y = Conv(real, w) }"""
    assert qopt.export(model(text % "uint16"), out, "tidl").ok
    assert options(out)["deny_list:layer_name"] == "cast"
    qopt.export(model(text % "uint8"), out, "tidl")
    assert "deny_list:layer_name" not in options(out)


def test_the_graphs_name_is_fit_for_a_file_name_in_a_shell_command(out):
    given = quantized("tidl")
    given = onnx.load_from_string(given.SerializeToString())
    given.graph.name = "my net; v2/(final)"
    qopt.export(given, out)
    names = {onnx.load(out / file).graph.name for file in ("model.onnx", "float.onnx")}
    assert names == {"my_net_v2_final"}


def test_a_partly_quantized_model_goes_as_float(tmp_path, out):
    report = qopt.export(by_onnxruntime(tmp_path, nodes_to_exclude=["dense"]), out, "tidl")
    assert any("Gemm 'dense' is not" in note for note in report.notes)
    assert PREQUANTIZED not in options(out)


def test_16_bit_tensors_become_the_two_lists(out):
    qopt.export(quantized("tidl", ("r2",)), out)
    found = options(out)
    assert (found["tensor_bits"], listed(found, FEATURES), listed(found, PARAMETERS)) == (
        8,
        ["r2"],
        ["c3"],
    )
    assert PREQUANTIZED not in found


@pytest.mark.parametrize(
    ("text", "name", "features", "parameters"),
    [
        (NET, "c1", ["r1"], []),
        (NET, "conv2", ["r2"], []),
        (NET, "sum", ["r3"], []),
        (NET, "image", [], ["r1"]),
        (NET, "flat", ["flat"], ["scores"]),
        (LAYER_NORM, "p0", ["h"], []),
        (LAYER_NORM, "v", ["normed"], []),
    ],
)
def test_a_layer_is_named_by_its_last_fused_result(out, text, name, features, parameters):
    qopt.export(model(text, 13), out, "tidl", precision={name: "int16"})
    assert (listed(options(out), FEATURES), listed(options(out), PARAMETERS)) == (
        features,
        parameters,
    )


def test_16_bits_throughout_need_no_lists(out):
    given = qopt.quantize(net(), {"image": inputs()}, "tidl", precision="int16").model
    qopt.export(given, out)
    assert options(out)["tensor_bits"] == 16
    assert not {FEATURES, PARAMETERS} & options(out).keys()
    with pytest.raises(qopt.QoptError, match="does not compute in float16"):
        qopt.export(net(), out, "tidl", precision="fp16")


def test_a_deny_list_comes_only_on_request_and_the_partition_is_counted_again(out):
    assert qopt.export(net(), out, "tidl").check.subgraphs == 1
    assert not [key for key in options(out) if "deny" in key]
    report = qopt.export(net(), out, "tidl", deny=["c3", "GlobalAveragePool"])
    assert options(out)["deny_list:layer_name"] == "conv3"
    assert options(out)["deny_list:layer_type"] == "GlobalAveragePool"
    assert (report.ok, report.check.subgraphs) == (True, 3)
    assert [node.name for node in report.check.cpu_nodes] == ["conv3", "pool"]
    with pytest.raises(qopt.QoptError, match="part of fused_layer_norm"):
        qopt.export(model(LAYER_NORM, 13), out, "tidl", deny="mean")
    with pytest.raises(qopt.QoptError, match="did you mean 'conv3'"):
        qopt.export(net(), out, "tidl", deny="comv3")


def test_calibration_frames_are_the_models_inputs_and_few_enough(tmp_path, out):
    pixels = photos(tmp_path / "photos", 100)
    report = qopt.export(quantized("tidl"), out, data=tmp_path / "photos")
    frames = [np.load(file)["arr_0"] for file in sorted((out / "calibration").iterdir())]
    every = [row.tobytes() for row in normalized(pixels).astype("float32")]
    places = [every.index(frame.tobytes()) for frame in frames]
    assert set(np.diff([-1, *places, 100])) <= {1, 2, 3, 4}
    assert options(out)["advanced_options:calibration_frames"] == report.calibration_inputs == 50
    assert "(pixel - [120, 110, 100]) / [60, 55, 50]" in (out / "README.md").read_text()


def test_a_tail_that_rewrite_cut_off_comes_along(tmp_path, out):
    text = "(float[1,2,4,4] x) => (y) <float[2,2,1,1] w> { c = Conv(x, w) y = Sign(c) }"
    cut = qopt.rewrite(model(text), "tidl", cut_tail=True)
    qopt.export(cut.save(tmp_path / "cut.onnx")[0], out)
    assert ops(checked(out / "tail.onnx")) == ["Sign"]
    with pytest.raises(qopt.QoptError, match="the tail takes 'c'"):
        qopt.export(net(), out, "tidl", tail=cut.tail)


@pytest.fixture
def tidl(tmp_path, out, monkeypatch):
    """Exports a model, and gives the folder's script with the stand-in."""

    def exported(given, out=out, **arguments):
        qopt.export(given, out, "tidl", **({"data": {"image": inputs()}} | arguments))
        return script_of(out, tmp_path, monkeypatch)

    return exported


def test_the_script_compiles_at_each_width(tidl, out):
    script, runtime = tidl(quantized("tidl"))
    for arguments in ([], ["--bits", "16"], ["--bits", "32"]):
        script.main(["compile", *arguments])
    assert [(file, o["tensor_bits"], o.get(PREQUANTIZED)) for file, _, o in runtime.opened] == [
        ("model.onnx", 8, 1),
        ("float.onnx", 16, None),
        ("float.onnx", 32, None),
    ]
    assert {path.name for path in (out / "artifacts").iterdir()} == {"8bit", "16bit", "32bit"}
    assert {o["tidl_tools_path"] for _, _, o in runtime.opened} == {"/tools"}


def test_the_readmes_commands_run_in_a_folder_whose_path_a_shell_would_split(
    tidl, tmp_path, monkeypatch
):
    folder = tmp_path / "my models (v2), 100% & more"
    script, runtime = tidl(quantized("tidl", ("r2",)), folder, soc="AM69A")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(script.tempfile, "tempdir", str(folder))
    lines = re.findall(r"^python3 tidl.py (.*)", (folder / "README.md").read_text(), re.M)
    (folder / "ranges.prototxt").touch()
    for line in lines:
        script.main(shlex.split(line))
    assert len(runtime.opened) == len(lines) >= 10
    assert (folder / "tidl.prototxt").exists()
    assert (folder / "traces16" / "tidl_trace_subgraph_0_0001.y").exists()


def test_the_script_refuses_tools_at_a_path_that_a_shell_would_split(tidl, tmp_path, capsys):
    script, runtime = tidl(net())
    (tmp_path / "my tools").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "my tools")
    script.os.environ["TIDL_TOOLS_PATH"] = str(tmp_path / "link")
    with pytest.raises(SystemExit, match="2"):
        script.main(["compile"])
    assert "move the tools" in capsys.readouterr().err
    assert not runtime.opened


def test_the_script_offers_the_cores_that_the_soc_has(tidl):
    script, runtime = tidl(net(), soc="AM69A")
    for line in (
        "compile --cores 2",
        "run --cores 2 --first-core 3",
        "compile",
        "run --first-core 4",
    ):
        script.main(line.split())
    keys = "advanced_options:inference_mode", "advanced_options:num_cores"
    found = [
        [o.get(k) for k in (*keys, "core_start_idx", "core_number")] for *_, o in runtime.opened
    ]
    assert found == [[2, 2, 1, None], [2, 2, 3, None], [None] * 4, [None, None, None, 4]]


def test_the_script_compares_every_output_and_keeps_one_frames_traces(tidl, tmp_path, capsys):
    data = {"image": inputs(), "depth": depths()}
    script, runtime = tidl(model(POSE), data=data, sdk="10.1", precision={"c1": "int16"})
    (tmp_path / "tidl_trace_of_another_run.y").touch()
    script.main(["compile", "--bits", "16"])
    script.main(["run", "--bits", "16", "--traces", str(tmp_path / "traces")])
    assert re.findall(r"(\w+): SQNR (\S+) dB", capsys.readouterr().out) == [
        ("heat", "40.0"),
        ("distance", "40.0"),
    ]
    assert contents(tmp_path / "traces") == {
        "tidl_trace_subgraph_0_0001.y": b"1",
        "subgraph_0_tidl_net.bin.layer_info.txt": b"",
    }
    assert FEATURES not in runtime.opened[0][2]
    assert script.os.environ["TIDL_RT_ONNX_VARDIM"] == "1"


@pytest.mark.parametrize(
    ("arguments", "fault", "message"),
    [
        (["run"], None, "compile with the same options first"),
        (["compile", "--prototxt", "read"], None, "`qopt finish` makes it"),
        (["compile", "--data", "nowhere"], None, "holds no .npz"),
        (["compile", "--cores", "2"], None, "the AM68A has 1"),
        (["compile", "--cores", "2", "--mode", "throughput"], "AM67A", "batch of 1 is no multiple"),
        (["compile"], "falls back", "did not start"),
        (["compile"], "plain onnxruntime", "has no TIDLCompilationProvider"),
    ],
)
def test_the_script_never_passes_the_cpu_off_as_tidl(tidl, capsys, arguments, fault, message):
    script, runtime = tidl(net(), soc="AM67A" if fault == "AM67A" else "AM68A")
    runtime.starts = fault != "falls back"
    if fault == "plain onnxruntime":
        runtime.get_available_providers = onnxruntime.get_available_providers
    with pytest.raises(SystemExit, match="2"):
        script.main(arguments)
    assert message in capsys.readouterr().err


def test_the_script_has_the_prototxt_written_and_read_symmetrically(tidl, out):
    script, runtime = tidl(quantized("tidl"))
    (out / "ranges.prototxt").touch()
    for mode in ("write", "read"):
        script.main(["compile", "--prototxt", mode])
    found = [(file, Path(o[PROTOTXT]).name, o[SCALE_TYPE]) for file, _, o in runtime.opened]
    assert found == [("float.onnx", "tidl.prototxt", 0), ("float.onnx", "ranges.prototxt", 0)]


def written_by_ti(unsigned="0", signed="1", extra=""):
    def layer(name, kind, element_type, more=""):
        output = f"outputs {{\n    min: -7\n    max: 77\n    size: 1\n    element_type: {element_type}\n  }}"
        return f'layers {{\n  layer_name: "{name}"\n  layer_type: "TIDL_{kind}Layer"{extra}\n  {output}{more}\n}}\n'

    weights = (
        "\n  weights { min: -1 max: 1 }\n  bias { min: -2 max: 2 size: 2 value: -2 value: 2e0 }"
    )
    return "num_layers: 5\nquant_type: SYMMETRIC\n" + "".join(
        [
            layer("image", "Data", signed),
            layer("image_netFormat", "DataConvert", signed),
            layer("r1", "Convolution", unsigned, weights),
            layer("inserted_1", "Reshape", signed),
            layer("scores", "InnerProduct", signed, weights),
        ]
    )


def by_protobuf(text):
    """Parsed by protobuf itself, with the fields that TI documents."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="ti.proto", package="ti")
    for name, fields in {
        "Tensor": {"min": kinds.TYPE_FLOAT, "max": kinds.TYPE_FLOAT},
        "Layer": {"layer_name": kinds.TYPE_STRING, "outputs": ".ti.Tensor"},
        "Net": {"layers": ".ti.Layer"},
    }.items():
        message = file.message_type.add(name=name)
        for number, (key, kind) in enumerate(fields.items(), 1):
            nested = (
                {"type_name": kind, "label": kinds.LABEL_REPEATED}
                if isinstance(kind, str)
                else {"type": kind}
            )
            message.field.add(name=key, number=number, **nested)
    net = text_format.Parse(
        text, message_factory.GetMessages([file])["ti.Net"](), allow_unknown_field=True
    )
    return {layer.layer_name: (layer.outputs[0].min, layer.outputs[0].max) for layer in net.layers}


@pytest.mark.parametrize(
    "text",
    [
        written_by_ti(),
        written_by_ti('"uint8"', '"int8"', "\n  layer_index: 3\n  is_symmetric: true"),
        written_by_ti().replace("    min: -7\n", ""),
    ],
)
def test_the_prototxt_gets_the_ranges_and_keeps_all_else(tmp_path, out, text):
    given = quantized("tidl", soc="TDA4VM", effort="plain")
    qopt.export(given, out)
    (tmp_path / "tidl.prototxt").write_text(text)
    report = qopt.finish(out, tmp_path / "tidl.prototxt")
    filled = (out / "ranges.prototxt").read_text()
    ranges, peak = by_protobuf(filled), np.abs(inputs()).max()
    assert ranges["image"] == ranges["image_netFormat"] == pytest.approx((-peak, peak), rel=1e-5)
    probed = net()
    probed.graph.output.insert(0, onnx.ValueInfoProto(name="r1"))
    assert ranges["r1"] == pytest.approx((0, scores(probed, inputs()).max()), rel=1e-5)
    assert ranges["inserted_1"][1] == 77
    assert report.ok is ("min: -7" in text)
    assert "'inserted_1'" in report.notes[1]
    rest = [re.sub(r"\s*(min|max): \S+ *", "", whole).split() for whole in (text, filled)]
    assert rest[0] == rest[1]
    assert filled.count("weights { min: -1 max: 1 }") == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (written_by_ti()[:-30], "tidl.prototxt:5\\d: expected"),
        (written_by_ti().replace("num_layers: 5", "num_layers: 6"), "all the layers"),
        (written_by_ti().replace("SYM", "ASYM"), "only symmetric"),
        (re.sub('name: "', 'name: "other_', written_by_ti()), "no layer of"),
        ("a {" * 1000, "at most 32 levels"),
        ("", "all the layers"),
    ],
)
def test_a_wrong_prototxt_is_refused(tmp_path, out, text, message):
    qopt.export(quantized("tidl"), out)
    (tmp_path / "tidl.prototxt").write_text(text)
    with pytest.raises(qopt.QoptError, match=message):
        qopt.finish(out, tmp_path / "tidl.prototxt")
    assert not (out / "ranges.prototxt").exists()


def test_a_damaged_prototxt_is_filled_in_or_refused(tmp_path, out):
    qopt.export(quantized("tidl"), out)
    dice, outcomes = random.Random(0), set()
    pieces = [
        *"{}<>[]:,;#\"'\\\n -",
        "min",
        "outputs",
        "layers {",
        "nan",
        "\u201c",
        "1e999",
        "\u0663",
    ]
    for _ in range(300 * EFFORT):
        (tmp_path / "tidl.prototxt").write_text(mutated(written_by_ti(), pieces, dice), "utf-8")
        try:
            qopt.finish(out, tmp_path / "tidl.prototxt")
        except qopt.QoptError:
            outcomes.add("refused")
            continue
        outcomes.add("filled")
        # Filling is idempotent, so what was written still parses and still has its ranges.
        first = (out / "ranges.prototxt").rename(tmp_path / "first.prototxt")
        qopt.finish(out, first)
        assert (out / "ranges.prototxt").read_bytes() == first.read_bytes()
    assert outcomes == {"refused", "filled"}

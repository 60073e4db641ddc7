"""The folder for modelconverter, read back as docs/rvc4.md and its sources describe the files."""

import json
import tarfile

import numpy as np
import pytest
import yaml
from handed_models import (
    MEAN,
    PIXELS,
    POSE,
    STD,
    by_onnxruntime,
    checked,
    command,
    constants,
    depths,
    inputs,
    net,
    normalized,
    photos,
    quantized,
    quantized_pose,
    read_json,
    scores,
    sqnr,
)
from oracle import model, run
from overrides_reader import with_overrides

import qopt

INFO = """Id,Name,Type
0,conv1,Conv2d
Input Name,Dimensions,Type,Encoding Info
image,"1,16,16,3",uFxp_8,"bitwidth 8, min 0.0, max 255.0"
Output Name,Dimensions,Type,Encoding Info
scores,"1,5",uFxp_8,"bitwidth 8"
Unconsumed Tensor Name,Dimensions,Type
spare,"1,2",uFxp_8
Total parameters: 42
"""


def settings(folder):
    return yaml.safe_load((folder / "modelconverter.yaml").read_text())


def archive_inputs(folder):
    return {entry["name"]: entry for entry in read_json(folder / "config.json")["model"]["inputs"]}


def as_nchw(pixels):
    return np.float32(pixels.transpose(0, 3, 1, 2))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("wide", [(), ("r2", "scores")])
def test_the_overrides_give_the_quantized_models_results_from_a_cameras_bytes(tmp_path, out, wide):
    pixels, given = photos(tmp_path / "photos"), quantized("rvc4", wide)
    report = qopt.export(given, out, data=tmp_path / "photos")
    assert report.ok
    assert not report.warnings
    assert not {"QuantizeLinear", "DequantizeLinear"} & {
        n.op_type for n in checked(out / "model.onnx").graph.node
    }
    rebuilt, wanted = (
        scores(with_overrides(out), as_nchw(pixels)),
        scores(given, normalized(pixels)),
    )
    (entry,) = read_json(out / "overrides.json")["activation_encodings"]["scores"]
    assert entry["bitwidth"] == (16 if wide else 8)
    # The added Conv's bias is rounded, which moves a few of the first codes.
    assert np.abs(rebuilt - wanted).max() <= 1.01 * (entry["max"] - entry["min"]) / 255
    assert settings(out)["rvc4"]["normalize_io_encodings"] is not bool(wide)
    assert read_json(out / "config.json")["model"]["outputs"] == [
        {"name": "scores", "dtype": "uint16" if wide else "uint8"}
    ]


FORKED = """(float[1,2,4,4] x) => (middle, y)
    <float[4,2,1,1] u, float[4,4,1,1] v, float[4,4,1,1] w, float[4,2,1,1] k> {
    c = Conv(x, u)  middle = Relu(c)  d = Conv(middle, v)  e = Conv(x, k)  s = Add(d, e)  y = Conv(s, w) }"""


@pytest.mark.parametrize(
    ("wide", "ports"),
    [
        ("d", {"x": 8, "middle": 8, "y": 8}),  # an output that a wide Conv reads
        ("e", {"x": 8, "middle": 8, "y": 8}),  # an input that a wide Conv and a narrow one read
        ("s", {"x": 8, "middle": 8, "y": 16}),  # an output that a wide Conv writes
        ("y", {"x": 8, "middle": 8, "y": 16}),
        ("middle", {"x": 8, "middle": 16, "y": 8}),
    ],
)
def test_a_port_with_two_widths_has_the_one_in_which_it_is_made(out, wide, ports):
    data = np.random.default_rng(0).normal(size=(8, 2, 4, 4)).astype(np.float32)
    given = qopt.quantize(
        model(FORKED, 13), {"x": data}, "rvc4", precision={wide: "int16"}, verify=False
    ).model
    assert not qopt.export(given, out).warnings
    entries = read_json(out / "overrides.json")["activation_encodings"]
    archive = read_json(out / "config.json")["model"]
    assert {name: entries[name][0]["bitwidth"] for name in ports} == ports
    assert {port["name"]: port["dtype"] for port in archive["inputs"] + archive["outputs"]} == {
        name: f"uint{bits}" for name, bits in ports.items()
    }
    assert settings(out)["rvc4"]["normalize_io_encodings"] is False
    assert entries[wide][0]["bitwidth"] == 16
    page, (x,), (y,) = (out / "README.md").read_text(), entries["x"], entries["y"]
    assert f"calibrated {x['min']:.6g} to {x['max']:.6g} are cut off" in page
    assert f"`y`, uint{ports['y']}: scale {y['scale']}, offset {y['offset']}\n" in page
    rebuilt = with_overrides(out)
    for feed in ({"x": sample[None]} for sample in data):
        for name, *pair in zip(("middle", "y"), run(rebuilt, feed), run(given, feed), strict=True):
            step = (entries[name][0]["max"] - entries[name][0]["min"]) / 255
            np.testing.assert_allclose(*pair, atol=2.01 * step)


def test_each_entry_follows_the_specification_and_each_weight_lies_on_its_grid(out):
    qopt.export(quantized("rvc4"), out)
    overrides, proto = read_json(out / "overrides.json"), checked(out / "model.onnx")
    weights, tensors = constants(proto), {"image", *(n.output[0] for n in proto.graph.node)}
    assert overrides["version"] == "0.6.1"
    assert (
        {"image", "r1", "r2", "c3", "r3", "scores"}
        <= overrides["activation_encodings"].keys()
        <= tensors
    )
    assert not {"c1", "c2", "sum"} & overrides["activation_encodings"].keys()
    for entries in (
        *overrides["activation_encodings"].values(),
        *overrides["param_encodings"].values(),
    ):
        for entry in entries:
            assert entry["is_symmetric"] in ("True", "False")
            assert type(entry["offset"]) is int
            assert entry["min"] == pytest.approx(entry["offset"] * entry["scale"])
            assert entry["max"] - entry["min"] == pytest.approx(255 * entry["scale"])
    assert len(overrides["param_encodings"]) == 5
    for name, entries in overrides["param_encodings"].items():
        steps = weights[name].reshape(len(entries), -1) / [[entry["scale"]] for entry in entries]
        assert len(entries) == len(weights[name])
        assert {(entry["is_symmetric"], entry["offset"]) for entry in entries} == {("True", -128)}
        np.testing.assert_allclose(steps, steps.round().clip(-127, 127), atol=1e-4)


@pytest.mark.parametrize("how", ["given", "remembered", "folded", "folded as bytes"])
def test_pixels_are_normalized_exactly_once(tmp_path, out, how):
    pixels, source, options = photos(tmp_path / "photos"), net(), {}
    bytes_too = {"uint8": True, "nhwc": True} if how == "folded as bytes" else {}
    if how.startswith("folded"):
        source = qopt.rewrite(source, "rvc4", fold_preprocessing=True, **PIXELS, **bytes_too).model
    source, options = {"given": (source, PIXELS), "remembered": (quantized("rvc4"), {})}.get(
        how, (source, {})
    )
    qopt.export(source, out, "rvc4", data=tmp_path / "photos", **options)
    (entry,) = settings(out)["inputs"]
    assert (entry["encoding"], entry["layout"]) == ("RGB", "NHWC" if bytes_too else "NCHW")
    assert not {"mean_values", "scale_values"} & entry.keys()
    assert archive_inputs(out)["image"]["preprocessing"] == {"dai_type": "RGB888i"}
    files = sorted((out / entry["calibration"]["path"]).iterdir())
    np.testing.assert_array_equal([np.fromfile(f, "<f4").reshape(16, 16, 3) for f in files], pixels)
    found = scores(out / "model.onnx", pixels if bytes_too else as_nchw(pixels))
    assert sqnr(found, scores(net(), normalized(pixels))) > (30 if how == "remembered" else 90)


def test_a_model_that_takes_bgr_asks_the_camera_for_bgr(tmp_path, out):
    pixels = photos(tmp_path / "photos")
    qopt.export(net(), out, "rvc4", data=tmp_path / "photos", swap_rb=True, **PIXELS)
    assert settings(out)["inputs"][0]["encoding"] == "BGR"
    assert archive_inputs(out)["image"]["preprocessing"] == {"dai_type": "BGR888i"}
    first = np.fromfile(out / "calibration/0_image/0000.raw", "<f4").reshape(1, 16, 16, 3)
    np.testing.assert_array_equal(first, pixels[:1, ..., ::-1])
    assert sqnr(scores(out / "model.onnx", as_nchw(first)), scores(net(), normalized(first))) > 90


def test_a_channels_last_model_gets_its_normalization_too(out):
    text = """(float[1,4,4,3] image) => (y) <float[2,3,1,1] w> {
        t = Transpose<perm=[0,3,1,2]>(image) y = Conv(t, w) }"""
    pixels = np.random.default_rng(0).integers(0, 256, (4, 4, 4, 3)).astype(np.float32)
    arrays = np.float32((pixels - MEAN) / STD)
    given = qopt.quantize(model(text), {"image": arrays}, "rvc4", **PIXELS).model
    qopt.export(given, out)
    assert sqnr(scores(with_overrides(out), pixels), scores(given, arrays)) > 40


def test_a_depth_input_keeps_16_bits_and_is_sent_as_nn_data(out):
    report = qopt.export(quantized_pose(), out, data={"image": inputs(), "depth": depths()})
    assert not report.warnings
    activations, entries = (
        read_json(out / "overrides.json")["activation_encodings"],
        archive_inputs(out),
    )
    assert (activations["depth"][0]["bitwidth"], activations["image"][0]["scale"]) == (16, 1)
    assert activations["heat"] == [{"dtype": "float", "bitwidth": 16}]
    assert settings(out)["rvc4"]["normalize_io_encodings"] is False
    assert [entry["encoding"] for entry in settings(out)["inputs"]] == ["RGB", "NONE"]
    assert (entries["depth"]["input_type"], entries["depth"]["dtype"]) == ("raw", "uint16")
    assert (
        f"scale, offset = {activations['depth'][0]['scale']}, 0" in (out / "README.md").read_text()
    )
    lines = (out / "input_list.txt").read_text().splitlines()
    for line, depth in zip(lines, depths(), strict=True):
        files = dict(item.split(":=") for item in line.split(" "))
        assert list(files) == ["image", "depth"]
        np.testing.assert_array_equal(np.fromfile(out / files["depth"], "<f4"), depth.ravel())


@pytest.mark.parametrize("quantizes", [False, True])
def test_a_uint16_inputs_values_become_its_codes(out, quantizes):
    text = """(uint16[1,1,16,16] depth) => (y) <float[2,1,3,3] w> { d = Cast<to=1>(depth) y = Conv(d, w) }"""
    given, data = model(text), {"depth": depths().astype(np.uint16)}
    source = qopt.quantize(given, data, "rvc4", precision="int16").model if quantizes else given
    assert qopt.export(source, out, "rvc4", data=data).ok
    (entry,) = read_json(out / "overrides.json")["activation_encodings"]["depth"]
    assert (entry["bitwidth"], entry["scale"], entry["offset"]) == (16, 1, 0)
    assert settings(out)["rvc4"]["normalize_io_encodings"] is False
    assert archive_inputs(out)["depth"]["dtype"] == "uint16"
    assert (
        sqnr(scores(out / "model.onnx", depths(), "depth"), scores(given, data["depth"], "depth"))
        > 35
    )


def test_the_inside_of_a_fused_layer_gets_no_entry(out):
    text = """(float[1,4,8] x) => (y) <float two={2}, float e={0.001}, float[8] gain, float[8] shift,
        float[8,8] w, float[8] b> {
        p0 = MatMul(x, w) h = Add(p0, b) m = ReduceMean<axes=[-1]>(h) d = Sub(h, m) p = Pow(d, two)
        v = ReduceMean<axes=[-1]>(p) a = Add(v, e) s = Sqrt(a) n = Div(d, s) g = Mul(n, gain) y = Add(g, shift) }"""
    data = {"x": np.random.default_rng(0).standard_normal((8, 4, 8))}
    qopt.export(qopt.quantize(model(text, 13), data, "rvc4").model, out)
    named = list(read_json(out / "overrides.json")["activation_encodings"])
    assert named == ["x", "h__Reshape", "h__Gemm", "h", "y"]


def test_deep_pixels_are_never_taken_for_a_cameras_bytes(out):
    data = {"image": inputs(), "depth": depths() / 1000}
    qopt.export(
        model(POSE), out, "rvc4", data=data, std={"image": STD, "depth": 1000}, mean={"image": MEAN}
    )
    assert [entry["input_type"] for entry in archive_inputs(out).values()] == ["image", "raw"]
    assert "your program prepares it: (pixel - [0]) / [1000]" in (out / "README.md").read_text()


def test_two_bytes_a_pixel_go_as_a_raw_frame(out):
    qopt.export(qopt.rewrite(model(POSE), "rvc4", two_bytes="depth").model, out)
    entry = archive_inputs(out)["depth"]
    assert (entry["shape"], entry["preprocessing"]) == ([1, 16, 32, 1], {"dai_type": "RAW8"})


def test_float16_throughout_needs_no_calibration_and_takes_no_frames(out):
    report = qopt.export(net(), out, "rvc4", precision="fp16", **PIXELS)
    assert settings(out)["rvc4"] == {"quantization_mode": "FP16_STANDARD"}
    assert not {"overrides.json", "calibration/"} & set(report.files)
    entry = archive_inputs(out)["image"]
    assert (entry["dtype"], entry["input_type"], entry["preprocessing"]) == ("float16", "raw", {})
    assert "DataType.FP16" in (out / "README.md").read_text()
    assert "RGB pixels of 0 to 255" in (out / "README.md").read_text()


def test_a_float_model_takes_precisions_by_name(out):
    qopt.export(net(), out, "rvc4", precision={"r1": "int16", "dense": "fp16"})
    overrides, half = read_json(out / "overrides.json"), [{"dtype": "float", "bitwidth": 16}]
    assert overrides["activation_encodings"] == {
        "r1": [{"dtype": "int", "bitwidth": 16}],
        "r2": [{"dtype": "int", "bitwidth": 16}],  # or its Conv would read r1 in 8 bits
        "scores": half,
    }
    assert overrides["param_encodings"] == {"w4": half, "b4": half}


def test_without_data_the_converter_is_never_left_to_calibrate_on_noise(out):
    qopt.export(quantized("rvc4"), out)
    assert list((out / settings(out)["inputs"][0]["calibration"]["path"]).iterdir()) == []


def test_dark_calibration_frames_leave_the_camera_its_whole_range(out):
    dark = normalized(np.full((2, 16, 16, 3), 90))
    assert not qopt.export(net(), out, "rvc4", data={"image": dark}, **PIXELS).warnings
    (image,) = read_json(out / "overrides.json")["activation_encodings"]["image"]
    assert (image["min"], image["max"], image["scale"]) == (0, 255, 1)
    assert settings(out)["rvc4"]["normalize_io_encodings"] is False


def test_what_another_quantizer_left_in_float_stays_so(tmp_path, out):
    given = by_onnxruntime(
        tmp_path, nodes_to_exclude=["pool", "flatten", "dense"], per_channel=True
    )
    qopt.export(given, out, "rvc4")
    activations = read_json(out / "overrides.json")["activation_encodings"]
    assert [activations[name][0]["dtype"] for name in ("r1", "pooled", "scores")] == [
        "int",
        "float",
        "float",
    ]
    assert activations["r1"][0]["offset"] == 0  # an int8 zero point of -128
    np.testing.assert_allclose(
        scores(with_overrides(out), inputs()), scores(given, inputs()), rtol=1e-4
    )


def test_foreign_scales_that_the_chip_cannot_follow_are_mended_or_warned_of(out):
    text = """(float[1,1,2,2] x) => (y) <float one={1}, float small={0.001}, uint8 z={0}, uint16 z16={9},
        int8[1,1,1,1] codes={3}, int8 wz={0}> {
        a = QuantizeLinear(x, one, z) b = DequantizeLinear(a, one, z) w = DequantizeLinear(codes, one, wz)
        c = Conv(b, w) d = QuantizeLinear(c, small, z16) e = DequantizeLinear(d, small, z16)
        s = Sigmoid(e) f = QuantizeLinear(s, small, z16) y = DequantizeLinear(f, small, z16) }"""
    report = qopt.export(model(text, 21), out, "rvc4")
    (entry,) = read_json(out / "overrides.json")["activation_encodings"]["y"]
    assert (entry["scale"], entry["offset"]) == (2**-16, 0)
    assert any("multiplier of 1000" in warning for warning in report.warnings)
    assert checked(out / "model.onnx").opset_import[0].version == 17


@pytest.mark.parametrize("bits", [8, 16])
def test_a_multiplier_counts_the_conversion_of_a_wide_input(out, bits):
    """One step of 8 bits is 257 of 16, so the multiplier of 3 becomes 771."""
    text = f"""(float[1,1,2,2] x) => (y) <float one={{1}}, float s={{3}}, uint{bits} z={{9}},
        uint8 zy={{9}}, int8[1,1,1,1] codes={{3}}, int8 wz={{0}}> {{
        a = QuantizeLinear(x, one, z) b = DequantizeLinear(a, one, z) w = DequantizeLinear(codes, s, wz)
        c = Conv(b, w) d = QuantizeLinear(c, one, zy) y = DequantizeLinear(d, one, zy) }}"""
    warnings = qopt.export(model(text, 21), out, "rvc4").warnings
    assert ["multiplier of 771;" in warning for warning in warnings] == [True] * (bits == 16)


@pytest.fixture
def dlc(tmp_path, out):
    qopt.export(quantized("rvc4"), out)
    (tmp_path / "it's a.dlc").write_bytes(b"network")
    return tmp_path / "it's a.dlc"


def ruled(info):
    rows = (
        row.replace('",', '" | ').replace(',"', ' | "').replace("e,D", "e | D")
        for row in info.splitlines()
    )
    return "\n".join(f"| {row} |\n+---+" for row in rows)


@pytest.mark.parametrize("info", [INFO, ruled(INFO).replace("_8 | ", "_8 |")])
def test_the_archive_is_flat_and_takes_its_shapes_from_the_dlc(out, dlc, info):
    dlc.with_name("info.csv").write_text(info)
    assert qopt.finish(out, dlc).ok
    with tarfile.open(out / "model.tar.xz", "r:xz") as archive:
        assert archive.getnames() == ["config.json", "model.dlc"]
        config = json.load(archive.extractfile("config.json"))["model"]
        assert archive.extractfile(config["metadata"]["path"]).read() == b"network"
    assert config["outputs"] == [{"name": "scores", "dtype": "uint8", "shape": [1, 5]}]


def test_without_the_dlcs_description_the_archive_comes_with_a_warning(out, dlc):
    done = command("finish", out, dlc)
    assert (done.exit_code, (out / "model.tar.xz").exists()) == (0, True)
    assert "no info.csv" in done.stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", "RGB888i", "BGRF16F16F16i", "takes only BGR888i, RGB888i, GRAY8, RAW8"),
        ("config.json", "RGB888i", "BGR888p", "takes only"),
        ("config.json", "RGB888i", "GRAY8", "which a GRAY8 frame is not"),
        ("config.json", '"inputs"', '"in"', "is damaged"),
        ("info.csv", '3",uFxp_8', '3",Float_16', "send it as NNData"),
        ("info.csv", "scores", "logits", "converted from this folder"),
        ("info.csv", "1,16,16,3", "1,32,32,3", "converted from this folder"),
    ],
)
def test_an_archive_that_the_device_would_refuse_is_not_packed(out, dlc, file, old, new, message):
    dlc.with_name("info.csv").write_text(INFO)
    path = out / file if file == "config.json" else dlc.with_name(file)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(qopt.QoptError, match=message):
        qopt.finish(out, dlc)
    assert not (out / "model.tar.xz").exists()


@pytest.mark.parametrize("info", ["", INFO.replace(",", ";"), INFO.partition("Output Name")[0]])
def test_a_description_without_both_tables_is_warned_of_and_not_believed(out, dlc, info):
    dlc.with_name("info.csv").write_text(info)
    report = qopt.finish(out, dlc)
    assert "were not checked" in report.warnings[0]
    assert tarfile.is_tarfile(out / "model.tar.xz")


def test_a_port_that_lost_its_16_bits_in_the_dlc_is_warned_of(out, dlc):
    qopt.export(quantized("rvc4", ("scores",)), out)
    dlc.with_name("info.csv").write_text(INFO)
    (warning,) = qopt.finish(out, dlc).warnings
    assert "'scores' is uint8 in the DLC, and not uint16" in warning

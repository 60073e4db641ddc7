"""The estimate of a chip's time, against sums worked out by hand and against published times."""

import numpy as np
import onnx
import pytest

import qopt
from qopt.graph.load import load
from qopt.graph.source import open_model
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.layers import fused_layers
from qopt.qgraph.reader import read_qdq
from qopt.qgraph.speed import estimate_speed, layer_work
from qopt.targets.speed import LayerWork, Speed, layer_seconds
from qopt.targets.target import load_target

ROUND = Speed(100, 10, 20, 5, 1, 0, slowdown_16bit_activations=2, slowdown_16bit_weights=3)


def model_of(text, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> net {text}')
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def separable():
    text = """(float[1,4,8,8] x) => (float[1,384] y) {
        a = Conv<group=4, pads=[1,1,1,1]>(x, d)
        b = Relu(a)
        c = Conv(b, p)
        y = Flatten(c) }"""
    return model_of(text, d=(4, 1, 3, 3), p=(6, 4, 1, 1))


def estimate(model, target):
    return estimate_speed(read_qdq(load(open_model(model))), target)


@pytest.mark.parametrize(
    ("is_depthwise", "bits", "expected"),
    [
        (False, (8, 8), 1 + 2 + 3 + 4),
        (True, (8, 8), 1 + 20 + 3 + 4),
        (False, (16, 8), 1 + 4 + 6 + 4),
        (False, (8, 16), 1 + 6 + 3 + 8),
        (False, (15, 16), 1 + 12 + 6 + 8),
    ],
)
def test_a_layer_pays_for_itself_its_arithmetic_and_its_bytes(is_depthwise, bits, expected):
    assert layer_seconds(ROUND, LayerWork(200, 60, 20, is_depthwise), *bits) == expected


def test_work_is_counted_for_each_fused_layer():
    layers = fused_layers(load(open_model(separable())), load_target("tidl"))
    assert list(map(layer_work, layers)) == [
        LayerWork(256 * 9, 256 + 256, 36, is_depthwise=True),
        LayerWork(384 * 4, 256 + 384, 24),
        LayerWork(0, 0),
    ]


def test_a_convolution_of_a_grey_image_is_not_depthwise():
    model = model_of("(float[1,1,8,8] x) => (float[1,4,6,6] y) { y = Conv(x, w) }", w=(4, 1, 3, 3))
    (layer,) = fused_layers(load(open_model(model)), load_target("tidl"))
    assert not layer_work(layer).is_depthwise


@pytest.mark.parametrize(("target", "weight_bits"), [("tidl", 16), ("rvc4", 8)])
def test_16_bits_cost_more_than_8(target, weight_bits):
    data = np.random.default_rng(0).normal(size=(2, 4, 8, 8)).astype(np.float32)
    at_8, at_16 = (
        estimate(
            qopt.quantize(separable(), data, target, precision=bits, effort="plain").model,
            load_target(target),
        )
        for bits in ("int8", "int16")
    )
    assert at_8.relative_cost == 1
    assert (at_16.layers[0].activation_bits, at_16.layers[0].weight_bits) == (16, weight_bits)
    assert at_16.milliseconds_at_8_bits == at_8.milliseconds
    assert sum(layer.share for layer in at_16.layers) == pytest.approx(1, abs=1e-4)


def resnet18():
    lines, shapes = ["t = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w)"], {"w": (64, 3, 7, 7)}
    lines += ["r = Relu(t)", "y0 = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)"]
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    for n in range(1, 9):
        before, width, x = widths[n - 1], widths[n], f"y{n - 1}"
        stride = 2 if width > before else 1
        shapes |= {f"u{n}": (width, before, 3, 3), f"v{n}": (width, width, 3, 3)}
        lines += [f"a{n} = Conv<strides=[{stride},{stride}], pads=[1,1,1,1]>({x}, u{n})"]
        lines += [f"b{n} = Relu(a{n})", f"c{n} = Conv<pads=[1,1,1,1]>(b{n}, v{n})"]
        if stride == 2:
            shapes[f"s{n}"] = (width, before, 1, 1)
            lines += [f"d{n} = Conv<strides=[2,2]>({x}, s{n})"]
        lines += [f"e{n} = Add(c{n}, {f'd{n}' if stride == 2 else x})", f"y{n} = Relu(e{n})"]
    text = "(float[1,3,224,224] x) => (float[1,512,7,7] y8) {" + "\n".join(lines) + "}"
    return load(open_model(model_of(text, **shapes)))


def test_the_range_holds_the_published_times_of_resnet18():
    model, rvc4 = QuantizedGraph(resnet18()), load_target("rvc4")
    # From Qualcomm AI Hub, in 8 bits and in float16, and from the Hailo Model Zoo.
    for target, bits, published in (
        (rvc4, 8, 0.548),
        (rvc4, 16, 1.319),
        (load_target("hailo", soc="15L"), 8, 1000 / 379),
    ):
        low, high = estimate_speed(model, target, lambda _, bits=bits: bits).milliseconds
        assert low < published < high < 4 * low


def test_a_poor_fit_gives_only_the_relative_cost():
    found = estimate(separable(), load_target("hailo", soc="hailo8"))
    assert found.milliseconds is None
    assert {layer.milliseconds for layer in found.layers} == {None}
    assert "off by a factor" in found.why_no_time


def test_a_model_unlike_those_of_the_fit_gives_only_the_relative_cost():
    model = model_of("(float[1,8,16] x) => (float[1,8,4] y) { y = MatMul(x, w) }", w=(16, 4))
    found = estimate(model, load_target("rvc4"))
    assert found.milliseconds is None
    assert "convolutional" in found.why_no_time


def own_target(folder, settings):
    (folder / "accept.rules").write_text("")
    (folder / "target.toml").write_text(settings)
    return folder


def test_a_target_without_constants_loads_and_gives_no_times(tmp_path):
    assert not load_target(own_target(tmp_path, "format = 1")).speed.gives_times


def test_a_soc_overrides_single_constants(tmp_path):
    settings = (
        "[speed]\nmacs_per_second = 5\nerror_factor = 2\n[soc.a.speed]\nmacs_per_second = 7.5"
    )
    speed = load_target(own_target(tmp_path, settings)).speed
    assert (speed.macs_per_second, speed.gives_times) == (7.5, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mac_per_second = 5", "speed.mac_per_second"),
        ("macs_per_second = 0", "macs_per_second is 0"),
        ("macs_per_second = nan", "macs_per_second is nan"),
        ('macs_per_second = "2e12"', "macs_per_second is '2e12'"),
        ("seconds_per_layer = -1", "seconds_per_layer is -1"),
        ("error_factor = 0.5", "error_factor is 0.5"),
    ],
)
def test_a_bad_constant_is_named(tmp_path, line, message):
    with pytest.raises(qopt.QoptError, match=message):
        load_target(own_target(tmp_path, f"[speed]\n{line}"))

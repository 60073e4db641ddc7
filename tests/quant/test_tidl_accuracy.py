"""What TIDL's arithmetic would spoil stays accurate in the `tidl` profile."""

import json

import numpy as np
import pytest
from oracle import model, session
from quantized_models import activations, data, quantized
from random_networks import CHIPS, decibels, is_spoiled, random_network

import qopt


def photos(proto):
    """Inputs with a mean, which a wrong divisor then scales."""
    return [{name: x + 1 for name, x in feed.items()} for feed in data(proto, 8)]


def ops(proto, **chip):
    result = qopt.rewrite(proto, target="tidl", **chip)
    assert result.report.after.ok
    return [node.op_type for node in result.model.graph.node]


@pytest.mark.parametrize("seed", range(10))
def test_random_networks_are_not_spoiled(seed):
    for precision in ("int8", "int16"):
        figures = decibels(*random_network(seed), *CHIPS[seed % len(CHIPS)], precision)
        assert not is_spoiled(*figures), (precision, figures)


def test_a_product_that_lies_at_the_end_of_its_range_is_not_clipped():
    original = model("""(float[1,8,4,4] x) => (float[1,8,4,4] y)
        <float[8,8,1,1] w, float[8] b={9,9,9,9,9,9,9,9}, float low={0}, float high={0.5}> {
        a = Conv(x, w, b) c = Clip(a, low, high) m = Mul(c, c) y = Add(m, x) }""")
    result = quantized(original, "tidl", precision="int8")
    assert activations(result.model)["m"].range[1] == pytest.approx(0.25, rel=2e-3)


@pytest.mark.parametrize(("soc", "sdk"), [CHIPS[0], CHIPS[-1]])
@pytest.mark.parametrize("size", ["7,7", "30,30", "12,80", "17,17"])
def test_a_global_pool_of_any_size(size, soc, sdk):
    proto = model(f"(float[1,4,{size}] x) => (y) {{ y = GlobalAveragePool(x) }}")
    assert decibels(proto, photos(proto), soc, sdk, "int16")[1] > 65


def test_a_classifier_takes_in_the_factor_of_its_pool():
    proto = model("""(float[1,4,7,7] x) => (y) <float[5,4] w, float[5] b> {
        p = GlobalAveragePool(x)  f = Flatten(p)  y = Gemm<transB=1>(f, w, b) }""")
    assert ops(proto) == ["Pad", "GlobalAveragePool", "Reshape", "Gemm"]


@pytest.mark.parametrize("counts", [0, 1])
@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape=[3,3], pads=[1,1,1,1]",
        "kernel_shape=[3,3], pads=[0,1,1,0], strides=[2,2], ceil_mode=1",
        "kernel_shape=[2,2], pads=[1,1,1,1], strides=[2,2]",
    ],
)
def test_an_average_pool_with_padding(window, counts):
    proto = model(
        f"(float[2,4,8,8] x) => (y) {{ y = AveragePool<{window}, count_include_pad={counts}>(x) }}"
    )
    assert "AveragePool" not in ops(proto)
    assert decibels(proto, photos(proto), "AM68A", "11.0", "int16")[1] > 65


def test_a_gemm_keeps_its_quiet_outputs():
    proto = model("(float[1,16] x) => (y) <float[2,16] w> { y = Gemm<transB=1>(x, w) }")
    (layer,) = qopt.Simulator(quantized(proto, "tidl").model, "tidl").layers[1:]
    assert "path B" in layer.notes


def test_a_hard_swish_is_found_behind_a_merged_scale():
    text = """(float[1,2,4,4] x) => (y) <float o={0}, float t={3}, float s={6}, float k={0.3}> {
        a = Add(x, t)  c = Clip(a, o, s)  m = Mul(x, c)  d = Div(m, s)  y = Mul(d, k) }"""
    assert ops(model(text)) == ["HardSwish", "Mul"]


LOPSIDED = """(float[1,4,8,8] x) => (y) <float[4,4,1,1] w, float[4,8,1,1] v> {
    a = Conv(x, w)  big = Mul(a, a)  joined = Concat<axis=1>(big, x)  y = Conv(joined, v) }"""


def test_16_bits_escape_the_8_bit_multipliers(tmp_path):
    proto = model(LOPSIDED)
    assert decibels(proto, data(proto, 8), "AM68A", "11.0", "int16")[1] > 65
    for precision, scale_type in (("int16", 0), ({"joined": "int16"}, 4)):
        result = quantized(proto, "tidl", sdk="11.1", precision=precision)
        notes = [note for la in qopt.Simulator(result.model, "tidl").layers for note in la.notes]
        assert ("path B" in notes) == (scale_type == 4)
        qopt.export(result.model, folder := tmp_path / str(scale_type))
        options = json.loads((folder / "options.json").read_text())["compile"]
        assert options["advanced_options:quantization_scale_type"] == scale_type


@pytest.mark.parametrize(("soc", "sdk"), CHIPS)
@pytest.mark.parametrize(("length", "gain"), [(200, 4), (1000, 4), (1000, 0.1)])
def test_a_16_bit_softmax_is_never_cut_off(length, gain, soc, sdk):
    proto = model(f"(float[4,{length}] x) => (y) {{ y = Softmax(x) }}")
    feeds = [{"x": feed["x"] * np.float32(gain)} for feed in data(proto, 4)]
    result = quantized(proto, "tidl", feeds, soc=soc, sdk=sdk, precision="int16")
    simulator, exact = qopt.Simulator(result.model, "tidl"), session(proto)
    for feed in feeds:
        np.testing.assert_allclose(simulator.run(feed)["y"], exact.run(None, feed)[0], atol=0.06)
    would_saturate = (length, gain) == (1000, 4) and (soc == "TDA4VM" or sdk < "11.1")
    assert activations(result.model)["y"].dtype == ("uint8" if would_saturate else "uint16")

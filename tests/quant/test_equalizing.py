"""Channels' factors pass gates, Split and Slice, and ranges suit layers that only shift."""

import numpy as np
import pytest
from oracle import assert_close, model, run
from quantized_models import data, quantized, scaled, sqnr

import qopt
from qopt.data.dataset import Dataset
from qopt.graph.save import to_model
from qopt.options import DataOptions, QuantizeOptions
from qopt.quant import equalize, plan
from qopt.quant.quantizer import quantize_graph
from qopt.sources import GivenModel
from qopt.targets.choice import TargetRequest

TARGETS = ("tidl", "rvc4", "hailo")
LOUDNESS = np.array([30, 1, 0.5, 1, 0.3, 1, 10, 0.5])
MIDDLES = {
    "SiLU": "g = Sigmoid(c)  a = Mul(c, g)",
    "HardSwish": "a = HardSwish(c)",
    "spelled": "u = Add(c, lift)  g = Clip(u, floor, six)  m = Mul(c, g)  a = Div(m, six)",
    "excite": """r = Relu(c)  p = GlobalAveragePool(r)  e = Conv(p, excite)  g = Sigmoid(e)
        a = Mul(r, g)""",
    "Split": "r = Relu(c)  l, h = Split<axis=1>(r, sizes)  a = Concat<axis=1>(h, l)",
    "Slice": """r = Relu(c)  l = Slice(r, zero, three, one)  h = Slice(r, three, eight, one)
        a = Concat<axis=1>(h, l)""",
}


def lopsided(kind):
    """Its channels differ a hundredfold in the middle, and all matter alike at the end."""
    text = f"""(float[1,3,16,16] x) => (float[1,8,16,16] y)
        <float[8,3,3,3] w1, float[8,1,3,3] w2, float[8,8,1,1] excite, int64[2] sizes = {{3, 5}},
         int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] three = {{3}},
         int64[1] eight = {{8}}, float floor = {{0}}, float lift = {{3}}, float six = {{6}}> {{
        c = Conv<pads=[1,1,1,1]>(x, w1)  {MIDDLES[kind]}
        y = Conv<pads=[1,1,1,1], group=8>(a, w2) }}"""
    arriving = np.roll(LOUDNESS, -3) if kind in ("Split", "Slice") else LOUDNESS
    return scaled(model(text), w1=0.2 * LOUDNESS, w2=0.3 / arriving, excite=0.02)


def quantization(proto, target):
    rewritten = qopt.rewrite(proto, target, verify=False).model
    given = GivenModel(rewritten, TargetRequest(target, None, None), None)
    dataset = Dataset.for_model(given.graph, data(proto), DataOptions())
    return quantize_graph(given.graph, given.target, dataset, QuantizeOptions(precision="int8"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", MIDDLES)
def test_the_equalized_model_is_exact_in_float_and_fully_on_the_npu(kind, target):
    proto = lopsided(kind)
    done = quantization(proto, target)
    assert done.report.gates == (kind in ("SiLU", "HardSwish", "spelled"))
    assert done.report.equalized >= 2
    assert done.report.check.ok
    for feed in data(proto, 2, start=100):
        feed = {"x": 3 * feed["x"]}  # far beyond the calibration
        assert_close(run(to_model(done.prepared), feed), run(proto, feed))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", MIDDLES)
def test_lopsided_channels_gain(kind, target):
    proto = lopsided(kind)
    plain, fast = (
        sqnr(proto, quantized(proto, target, precision="int8", effort=e).model, data(proto, 4, 100))
        for e in ("plain", "fast")
    )
    assert fast > max(plain + 10, 24)


@pytest.mark.parametrize("kind", ["SiLU", "HardSwish"])
def test_the_gain_comes_from_the_gate(kind, monkeypatch):
    proto = lopsided(kind)
    opened = quantized(proto, precision="int8").model
    monkeypatch.setattr(equalize, "gated_activations", lambda *_: [])
    closed, feeds = quantized(proto, precision="int8").model, data(proto, 4, 100)
    assert sqnr(proto, opened, feeds) > sqnr(proto, closed, feeds) + 10


def test_a_named_activation_keeps_its_gate_closed():
    report = quantized(lopsided("HardSwish"), precision={"": "int8", "a": "int8"}).report
    assert report.gates == 0


def test_a_product_on_tidl_uses_nearly_all_its_codes(tmp_path, monkeypatch):
    proto = model("(float[1,4,32,32] a, float[1,4,32,32] b) => (y) { p = Add(a, b) y = Mul(p, b) }")

    def least_share():
        shares = []
        for shift in (0.0, 0.3, 0.6, 1.0, 1.5):
            feeds = [{name: x + np.float32(shift) for name, x in f.items()} for f in data(proto, 8)]
            result = quantized(proto, "tidl", feeds, precision="int8")
            qopt.simulate(result.model, feeds, tmp_path / "y.npz")
            levels = np.unique(np.load(tmp_path / "y.npz")["y"])
            shares.append(np.abs(levels).max() / np.diff(levels).min() / 127)
        return min(shares)

    aligned = least_share()
    monkeypatch.setattr(plan, "aligned", lambda *_: {})
    assert aligned > 0.95 > 0.8 > least_share()

"""Layers of several nodes, and the nodes that the host runs."""

import numpy as np
import pytest
from qdq import float_run, quantize

import qopt
from qopt.qgraph import runner

CONV = "(float[1,4,16,16] x) => (y) <float[8,4,3,3] w, float[8] b> { c = Conv(x, w, b) BODY }"


@pytest.mark.parametrize(("dtype", "steps"), [(np.uint8, 1), (np.uint16, 4)])
@pytest.mark.parametrize(
    "body", ["s = Sigmoid(c) y = Mul(c, s)", "y = HardSwish(c)", "y = Tanh(c)", "y = Sin(c)"]
)
def test_a_convolution_and_its_function_are_one_layer_near_the_float_result(body, dtype, steps):
    q = quantize(CONV.replace("BODY", body), dtype, bare=("c", "s"))
    simulator = qopt.Simulator(q.model, "onnx")
    _, layer = simulator.layers
    assert layer.ops[0] == "Conv"
    (found,), (expected,) = simulator.run(q.feeds).values(), float_run(q.model, q.feeds).values()
    assert np.abs(found - expected).max() <= 1.01 * steps * layer.scale
    assert simulator.inspect(q.feeds, layer.name)[layer.name].headroom > 0


@pytest.mark.parametrize(("op", "form"), [("HardSwish", "integer"), ("Sin", "sums")])
def test_a_table_serves_only_where_it_is_fine_enough_and_is_noted(op, form):
    q = quantize(CONV.replace("BODY", f"y = {op}(c)"), bare=("c",))
    _, layer = qopt.Simulator(q.model, "onnx").layers
    assert layer.form == form
    assert any("approximation" in note for note in layer.notes) == (form == "integer")


def test_the_hosts_nodes_run_as_one_threaded_step(monkeypatch):
    body = "s = Sigmoid(c) e = Exp(s) t = Transpose(e) y = Softmax(t)"
    q = quantize(CONV.replace("BODY", body), bare=("s", "e", "t", "y"))
    sessions, session = [], runner.Session
    monkeypatch.setattr(runner, "Session", lambda *a, **k: sessions.append(k) or session(*a, **k))
    simulator = qopt.Simulator(q.model, "onnx", threads=2)
    (found,), (expected,) = simulator.run(q.feeds).values(), float_run(q.model, q.feeds).values()
    assert [options["threads"] for options in sessions] == [2]
    np.testing.assert_allclose(found, expected, rtol=0.05)


@pytest.mark.parametrize(
    ("body", "layers"),
    [
        ("y = Relu(c)", [["Conv", "Relu"]]),
        ("r = Relu(c) y = Relu(r)", [["Conv", "Relu"], ["Relu"]]),
        ("t = Tanh(c) y = Relu(t)", [["Conv"], ["Tanh"], ["Relu"]]),
        ("p = GlobalAveragePool(c) y = Relu(p)", [["Conv"], ["GlobalAveragePool"], ["Relu"]]),
    ],
)
def test_tidl_fuses_past_a_pair_only_what_its_target_lists(body, layers):
    q = quantize(CONV.replace("BODY", body))
    assert [layer.ops for layer in qopt.Simulator(q.model, "tidl").layers[1:]] == layers

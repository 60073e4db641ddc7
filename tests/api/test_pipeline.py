"""What one step decides holds in the later ones."""

import inspect
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from test_own_vendor import DATA, model

import qopt
import qopt.sources

POOLED = "c = Conv(x, w) y = MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(c)"


def windows(made):
    return [list(a.ints) for n in made.graph.node for a in n.attribute if a.name == "kernel_shape"]


def test_a_disabled_rule_stays_off_until_it_is_enabled():
    free = model(POOLED, "(float[N,3,8,8] x) => (float[N,4,8,8] y)")
    rewritten = qopt.rewrite(free, "tidl", disable="max_pool_cascade").model
    shapes = {"x": [1, 3, 8, 8]}
    assert [5, 5] in windows(qopt.quantize(rewritten, DATA, shapes=shapes).model)
    again = qopt.rewrite(rewritten, shapes=shapes, enable="max_pool_cascade").model
    assert [5, 5] not in windows(again)


def test_a_denied_node_stays_in_float(tmp_path):
    net = model(
        "y = Conv(x, w) z = Sigmoid(v)",
        "(float[1,3,8,8] x, float[1,3,8,8] v) => (float[1,4,8,8] y, float[1,3,8,8] z)",
    )
    qopt.convert(net, tmp_path / "out", "tidl", data={"x": DATA, "v": DATA}, deny="Conv")
    wanted = np.einsum(
        "oc,chw->ohw", onnx.numpy_helper.to_array(net.graph.initializer[0])[..., 0, 0], DATA[0]
    )
    for file in ("model.onnx", "quantized.onnx"):
        (found,) = onnxruntime.InferenceSession(tmp_path / "out" / file).run(
            ["y"], {"x": DATA[:1], "v": DATA[:1]}
        )
        np.testing.assert_allclose(found[0], wanted, atol=1e-5)


def test_quantizing_adds_no_node_to_the_cpu():
    net = model(
        "c = Conv(x, w) a = Round(c) s = Constant<value_ints=[1,4,64]>() r = Reshape(a, s) y = Hardmax(r)",
        "(float[1,3,8,8] x) => (float[1,4,64] y)",
    )
    on_cpu = qopt.check(qopt.quantize(net, DATA, "tidl").model).cpu_nodes
    assert sorted(node.op for node in on_cpu) == ["Hardmax", "Reshape", "Round"]


def test_convert_loads_the_model_once(tmp_path, monkeypatch):
    convert, loaded, load = qopt.convert, [], qopt.sources.load
    for module in [m for name, m in sys.modules.items() if name.startswith("qopt.")]:
        if vars(module).get("load") is load:
            monkeypatch.setattr(module, "load", lambda *a, **k: loaded.append(a) or load(*a, **k))
    assert convert(model(POOLED), tmp_path / "out", "tidl", data=iter(DATA)).analyze
    assert len(loaded) == 1


def test_options_show_in_the_signature_and_a_slip_is_named():
    parameters = inspect.signature(qopt.convert).parameters
    assert (parameters["effort"].default, parameters["nms"].default) == ("fast", True)
    with pytest.raises(qopt.QoptError, match="did you mean 'effort'"):
        qopt.quantize(model(POOLED), DATA, "tidl", efort="best")


def test_rewriting_loads_no_kernels(tmp_path):
    onnx.save(model(POOLED), tmp_path / "m.onnx")
    program = "import qopt, sys; qopt.rewrite('m.onnx', 'tidl'); sys.exit('numba' in sys.modules or 'qopt.kernels' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0

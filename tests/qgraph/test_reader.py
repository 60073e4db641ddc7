"""Q/DQ nodes of either domain, in the forms that tools write them."""

import numpy as np
import oracle
import pytest

import qopt
from qopt.graph.load import load
from qopt.graph.source import open_model
from qopt.qgraph.reader import read_qdq

PAIRS = """(float[1,2,12,12] x) => (y) <float s={0.03}, float t={0.06}, TYPE z={3}> {
    q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
    p = MaxPool<kernel_shape=[9,9], pads=[4,4,4,4]>(d)
    r = QuantizeLinear(p, s, z) e = DequantizeLinear(r, s, z)
    u = QuantizeLinear(e, t, z) y = DequantizeLinear(u, t, z) }"""


def paired(domain, dtype="uint8"):
    model = oracle.model(PAIRS.replace("TYPE", dtype), opset=17)
    model.opset_import.add(domain="com.microsoft", version=1)
    for node in model.graph.node:
        node.domain = "" if node.op_type == "MaxPool" else domain
    return model


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
def test_pairs_become_parameters_and_two_in_a_row_a_conversion(domain):
    quantized = read_qdq(load(open_model(paired(domain))))
    assert [node.op for node in quantized.graph.ordered()] == ["MaxPool", "Identity"]
    scales = {value.name: params.scale for value, params in quantized.params.items()}
    assert scales == pytest.approx({"x": 0.03, "p": 0.03, "y": 0.06})


@pytest.mark.parametrize("target", ["tidl", "hailo", "rvc4"])
def test_check_judges_onnxruntimes_pairs_as_the_standard_ones(target):
    standard, contrib = (qopt.check(paired(domain), target) for domain in ("", "com.microsoft"))
    assert contrib.npu_nodes == standard.npu_nodes
    assert [node.op for node in contrib.cpu_nodes] == [node.op for node in standard.cpu_nodes]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_a_rewrite_gives_its_new_tensors_pairs_of_the_same_domain(dtype):
    model = paired("com.microsoft", dtype)
    rewritten = qopt.rewrite(model, target="tidl").model
    ops = [node.op_type for node in rewritten.graph.node]
    assert ops.count("MaxPool") == 4
    assert ops.count("QuantizeLinear") == 6
    feed = oracle.feeds_for(model, 0)
    np.testing.assert_array_equal(oracle.run(rewritten, feed), oracle.run(model, feed))

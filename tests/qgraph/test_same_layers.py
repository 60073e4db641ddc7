"""Every command sees the same layers in a random model, on every target."""

import numpy as np
import onnx
import pytest
import random_models
from random_networks import random_network

import qopt
from qopt.graph.load import load
from qopt.graph.source import open_model
from qopt.qgraph.layers import fused_layers
from qopt.targets.target import load_target

TARGETS = ["tidl", "hailo", "rvc4"]
FAMILIES = ["conv", "pool", "product", "affine", "movement", "reduction"]


def layers_of(model, target):
    """Each layer's operators, by the tensors that it gives."""
    layers = fused_layers(load(open_model(model)), load_target(target, None, None))
    return {v.name: [node.op for node in layer.nodes] for layer in layers for v in layer.results}


def computing(layers):
    return {layer.name: layer.ops for layer in layers if layer.ops != ["QuantizeLinear"]}


def off_the_npu(model, target):
    return {node.op for node in qopt.check(model, target).cpu_nodes}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(6))
def test_the_layers_quantized_are_those_simulated_analyzed_and_exported(seed, target, tmp_path):
    model, feeds = random_network(seed)
    model, feeds = qopt.rewrite(model, target=target, verify=False).model, feeds[:2]
    qdq = qopt.quantize(model, feeds, target, effort="plain", verify=False).model
    quantized = layers_of(model, target)
    assert quantized

    assert computing(qopt.Simulator(qdq).layers) == quantized
    assert computing(qopt.analyze(model, qdq, data=feeds, sensitivity=0).tensors) == quantized
    qopt.export(qdq, tmp_path / "out", target)
    exported = onnx.load(tmp_path / "out" / "model.onnx")
    if any(node.op_type == "QuantizeLinear" for node in exported.graph.node):
        assert computing(qopt.Simulator(exported).layers) == quantized
    else:
        assert layers_of(exported, target) == quantized
    assert off_the_npu(qdq, target) <= off_the_npu(model, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(2))
def test_quantizing_moves_no_node_off_the_npu(seed, family, target):
    model = random_models.random_model(getattr(random_models, family), seed)
    model = qopt.rewrite(model, target=target, verify=False).model
    if not layers_of(model, target):
        pytest.skip("the target takes nothing of this model")
    random, inputs = np.random.default_rng(seed), load(open_model(model)).inputs
    feeds = [{value.name: random.normal(size=value.shape).astype(np.float32) for value in inputs}]
    qdq = qopt.quantize(model, feeds, target, effort="plain", verify=False).model
    assert off_the_npu(qdq, target) <= off_the_npu(model, target)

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
from qopt.vendors.common.unquantize import unquantize

TARGETS = ["tidl", "hailo", "rvc4"]
FAMILIES = ["conv", "pool", "product", "affine", "movement", "reduction"]


def layers_of(model, target):
    """Each layer's operators, by the tensors that it gives; but not what is left to the host."""
    graph = unquantize(load(open_model(model)))[0].graph
    host = graph.info.quantization.host if graph.info.quantization else ()
    layers = fused_layers(graph, load_target(target, None, None))
    found = {v.name: [node.op for node in layer.nodes] for layer in layers for v in layer.results}
    return {name: ops for name, ops in found.items() if name not in host}


def computing(layers):
    """Without the conversions. An output that is made in 16 bits has its name after one."""
    kept = (layer for layer in layers if layer.scale and layer.ops != ["QuantizeLinear"])
    return {layer.name.removesuffix("__wide"): layer.ops for layer in kept}


def off_the_npu(model, target):
    return {node.op for node in qopt.check(model, target).cpu_nodes}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", [*range(4, 12), 23])
def test_the_layers_quantized_are_those_simulated_analyzed_and_exported(seed, target, tmp_path):
    model, feeds = random_network(seed)
    model, feeds = qopt.rewrite(model, target=target, verify=False).model, feeds[:2]
    planned = layers_of(model, target)
    wide = {next(iter(planned)): "int16"} if seed % 2 else None
    qdq = qopt.quantize(model, feeds, target, effort="plain", precision=wide, verify=False).model
    quantized = layers_of(qdq, target)
    # The quantizer may add a Mul that undoes its scaling of a layer's channels.
    assert [ops for ops in quantized.values() if ops != ["Mul"]] == [
        ops for ops in planned.values() if ops != ["Mul"]
    ]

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

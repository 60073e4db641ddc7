"""ONNX's own operator cases between quantizers: no attribute may be misread in silence."""

from contextlib import suppress
from functools import cache

import numpy as np
import onnx
import oracle
import pytest
from onnx import helper, numpy_helper
from qdq import OPERANDS, PRODUCTS, from_range
from test_onnx_cases import runnable_cases

import qopt

NEWEST_QUANTIZER = 25  # the opset up to which onnxruntime has one
TIDL_STEPS = {"AveragePool": 4, "GRU": 6}


def is_real(array):
    return (
        isinstance(array, np.ndarray)
        and array.dtype == np.float32
        and array.size > 0
        and np.isfinite(array).all()
    )


def between_quantizers(source, feeds, results):
    model = onnx.ModelProto()
    model.CopyFrom(source)
    graph, (node,), steps = model.graph, source.graph.node, {}
    (opset,) = model.opset_import
    opset.version = min(max(opset.version, 10), NEWEST_QUANTIZER)

    def pair(name, given, made, values, symmetric=False):
        dtype, steps[name], zero = from_range(values, np.int8, symmetric)
        if node.op_type == "Softmax" and made == name:
            steps[name], zero = np.float32(1 / 256), -128  # the runtimes' own choice
        coding = [f"{name}/scale", f"{name}/zero"]
        constants = np.asarray(steps[name]), np.asarray(zero, dtype)
        graph.initializer.extend(map(numpy_helper.from_array, constants, coding))
        graph.node.append(helper.make_node("QuantizeLinear", [given, *coding], [f"{name}/codes"]))
        graph.node.append(helper.make_node("DequantizeLinear", [f"{name}/codes", *coding], [made]))

    operands = dict(feeds)
    if node.op_type in PRODUCTS + OPERANDS:
        constants = {t.name: numpy_helper.to_array(t) for t in source.graph.initializer}
        operands |= {name: constants[name] for name in node.input[1:2]}
    operands = {name: array for name, array in operands.items() if is_real(array)}
    outputs = {o.name: y for o, y in zip(graph.output, results, strict=True) if is_real(y)}
    del graph.node[:]
    for name, array in operands.items():
        pair(name, name, f"{name}/real", array, symmetric=name not in feeds)
    graph.node.append(node)
    graph.node[-1].input[:] = [f"{n}/real" if n in operands else n for n in node.input]
    graph.node[-1].output[:] = [f"{n}/raw" if n in outputs else n for n in node.output]
    for name, array in outputs.items():
        pair(name, f"{name}/raw", name, array)
    return model, steps


def without_input_pairs(model, feeds):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    given = {f"{name}/real": name for name in feeds}
    for node in copy.graph.node:
        node.input[:] = [given.get(name, name) for name in node.input]
    return copy


@cache
def quantized_cases():
    found = []
    for name, source, feeds, results in runnable_cases():
        plain = len(source.graph.node) == 1 and [o.domain for o in source.opset_import] == [""]
        if plain and feeds and all(map(is_real, feeds.values())) and is_real(results[0]):
            model, steps = between_quantizers(source, feeds, results)
            with suppress(Exception):  # a newer operator, or a divisor that became 0
                oracle.run(model, feeds)
                found.append((name, model, steps, feeds))
    return found


def without_border(maps):
    margins = [min(2, (size - 1) // 2) for size in maps.shape[2:]]
    inner = (slice(m, max(n - max(m, 1), 1)) for m, n in zip(margins, maps.shape[2:], strict=True))
    return maps[(..., *inner)]


def assert_near(model, steps, feeds, arithmetic):
    """onnxruntime is given the input as the profile rounded it. Says if all ran in integers."""
    simulator, (x,) = qopt.Simulator(model, arithmetic), feeds
    rounded = {x: simulator.inspect(feeds, f"{x}/real")[f"{x}/real"].dequantized()}
    expected = oracle.run(without_input_pairs(model, feeds), rounded)
    notes = " ".join(note for layer in simulator.layers for note in layer.notes)
    for (name, found), wanted in zip(simulator.run(feeds).items(), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        if "unlike ONNX" in notes:  # a pool that counts its padding differently, and only that
            assert simulator.layers[-1].ops[0] == "AveragePool"
            found, wanted = without_border(found), without_border(wanted)
        if name not in steps:
            oracle.assert_close(found, wanted)
        else:
            allowed = 1.01 * steps[name]
            if arithmetic == "tflite" and "Pool" in simulator.layers[-1].ops[0]:
                allowed += steps[x] / 2  # its pools round to the input's steps first
            if arithmetic == "tidl":  # it derives other weights and scales, which are coarser
                allowed *= TIDL_STEPS.get(simulator.layers[-1].ops[0], 2.5)
            assert np.abs(found - wanted).max() <= allowed
    assert simulator.inspect(feeds)
    return all(layer.form != "float" for layer in simulator.layers)


@pytest.mark.parametrize("arithmetic", ["onnx", "tflite", "tidl"])
def test_operator_cases_stay_within_rounding(arithmetic):
    failures, in_integers = {}, 0
    for name, *case in quantized_cases():
        try:
            in_integers += assert_near(*case, arithmetic)
        except Exception as error:  # so that one run names every case that fails
            failures[name] = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    assert not failures, "\n".join(f"{name}: {why}" for name, why in failures.items())
    assert len(quantized_cases()) > 600
    assert in_integers > 200

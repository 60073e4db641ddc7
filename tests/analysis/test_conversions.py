"""Files of mixed widths, in which one tensor has two pairs: a conversion between 8 and 16 bits."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from planted import CNN, built, constant, feeds_for, first, kinds, quantized, row, sqnr, tensors_of
from test_findings import DETECTOR, GATE, STEEP

import qopt


def analyzed(model, *wide):
    feeds, precision = feeds_for(model), dict.fromkeys(wide, "int16")
    qdq = qopt.quantize(
        model, feeds, "rvc4", decode_on_npu=True, effort="plain", precision=precision
    ).model
    assert any("__wide" in node.output[0] for node in qdq.graph.node)
    return qdq, qopt.analyze(model, qdq, data=feeds, sensitivity=8, threads=1)


@pytest.mark.parametrize(
    ("wide", "converted"),
    [
        (["branch"], {"stem as uint16"}),
        (["stem"], {"x as uint16", "branch as uint8"}),
        (["deep", "mean"], {"pooled as uint16", "y as uint8"}),
    ],
)
def test_a_conversion_is_a_row_named_after_its_tensor_and_no_finding(wide, converted):
    _, report = analyzed(built(CNN), *wide)
    plain = {"x", "stem", "branch", "joined", "pooled", "deep", "mean", "flat", "y"}
    assert sorted(tensor.name for tensor in report.tensors) == sorted(plain | converted)
    assert all(tensor.matched for tensor in report.tensors)
    assert kinds(report) == []


def test_the_weights_belong_to_the_layer_and_the_rounding_to_the_conversion():
    model = built(CNN)
    qdq, report = analyzed(model, "deep", "mean")
    layer, conversion = row(report, "y"), row(report, "y as uint8")
    assert layer.weights_sensitivity
    assert not conversion.weights_sensitivity
    assert layer.sensitivity.alone_db > 80
    last = next(node for node in qdq.graph.node if node.output[0] == "y")
    step = constant(qdq, last.input[1])
    y = np.array([tensors_of(model, feed, ["y"])["y"] for feed in feeds_for(model)])
    expected = sqnr(y, np.rint(y / step) * step)
    assert conversion.sensitivity.alone_db == pytest.approx(expected, abs=0.2)


def test_a_concat_that_is_narrowed_afterwards_still_mixes_ranges():
    _, report = analyzed(built(DETECTOR), "boxes", "scores")
    assert first(report) == ("mixed_ranges", "head")
    assert report.findings[0].layer in {tensor.name for tensor in report.tensors}


def widened(case, tensor):
    """The reader of an int8 tensor gets it in 16 bits, with the same range."""
    qdq, name = onnx.version_converter.convert_version(case.qdq, 21), f"{tensor}_wide"
    scale, zero_point = (constant(qdq, f"{tensor}_{what}") for what in ("scale", "zero_point"))
    wide = {"s16": np.float32(scale / 256), "z16": np.int16(int(zero_point) * 256)}
    qdq.graph.initializer.extend(numpy_helper.from_array(np.array(v), k) for k, v in wide.items())
    nodes, read = qdq.graph.node, f"{tensor}_DequantizeLinear_Output"
    at = next(index for index, node in enumerate(nodes) if read in node.input)
    nodes[at].input[list(nodes[at].input).index(read)] = name
    nodes.insert(at, helper.make_node("DequantizeLinear", ["codes", *wide], [name]))
    nodes.insert(at, helper.make_node("QuantizeLinear", [read, *wide], ["codes"]))
    qdq.ir_version = 10
    return replace(case, qdq=qdq)


def test_a_sigmoid_stays_starved_when_its_input_is_widened_afterwards():
    case = quantized(built(GATE, w=lambda w: 900 * w))
    logits = case.model.graph.node[-1].input[0]
    found = widened(case, logits).analyze().findings[0]
    assert (found.kind, found.tensor) == ("starved_sigmoid", "y")
    assert f"steps of {constant(case.qdq, f'{logits}_scale'):.3g}" in found.evidence[0]


def test_a_divisor_stays_coarse_when_it_is_widened_afterwards():
    case = quantized(built(STEEP % "y = Div(x, d)"), op_types_to_quantize=["Mul", "Add"])
    assert ("near_zero", "y") in {(f.kind, f.tensor) for f in widened(case, "d").analyze().findings}

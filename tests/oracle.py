"""Build small models, and compare models in onnxruntime without any of qopt's own checking."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime

import qopt
from qopt.rulelang.examples import model_from_text


def model(text, opset=18, seed=0):
    return model_from_text(text, opset, seed)


def session(given):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = given.SerializeToString() if isinstance(given, onnx.ModelProto) else str(given)
    return onnxruntime.InferenceSession(source, options, enable_fallback=False)


def run(given, feeds):
    return session(given).run(None, feeds)


def feeds_for(proto, seed=0, free=3):
    random, feeds = np.random.default_rng(seed), {}
    for info in proto.graph.input:
        tensor = info.type.tensor_type
        shape = [dim.dim_value if dim.dim_value > 0 else free for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = (
            random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 2, shape)
        )
        feeds[info.name] = np.asarray(values, dtype)
    return feeds


def assert_close(actual, expected, tolerance=1e-4):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for a, e in zip(actual, expected, strict=True):
            assert_close(a, e, tolerance)
        return
    if not isinstance(expected, np.ndarray):
        assert actual == expected
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = 4e-3 if expected.dtype == np.float16 else tolerance
    peak = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * peak / 4 + 1e-7)


def assert_equal(original, result, feeds=None):
    feeds = feeds_for(original) if feeds is None else feeds
    assert_close(run(result, feeds), run(original, feeds))


def rewritten(original, target="tidl", feeds=None, **options):
    """Rewrite with verification off, and hold the result to the checker and to onnxruntime."""
    result = qopt.rewrite(original, target, verify=False, **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert_equal(original, result.model, feeds)
    assert not result.report.dropped
    assert not [note for note in result.report.notes if "please report" in note]
    return result


def ops(proto):
    return [node.op_type for node in proto.graph.node]


def fired(result):
    return {use.rule for use in result.report.rules}

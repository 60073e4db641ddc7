"""Small models, quantized by onnxruntime's own tool, and faults to plant in them."""

import logging
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import oracle
from onnx import numpy_helper
from onnxruntime import quantization

import qopt

CNN = """(float[1,3,12,12] x) => (float[1,10] y)
<float[12,3,3,3] w1, float[12] b1, float[12,12,3,3] w2, float[12] b2, float[16,12,3,3] w3,
 float[16] b3, float[10,16] w4, float[10] b4, float zero = {0}, float six = {6}>
{
  c1 = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
  stem = Relu(c1)
  branch = Conv<pads = [1, 1, 1, 1]>(stem, w2, b2)
  joined = Add(branch, stem)
  pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(joined)
  c3 = Conv<strides = [2, 2]>(pooled, w3, b3)
  deep = Clip(c3, zero, six)
  mean = GlobalAveragePool(deep)
  flat = Flatten(mean)
  y = Gemm<transB = 1>(flat, w4, b4)
}"""


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    qdq: onnx.ModelProto
    feeds: list

    def analyze(self, **options):
        options = {"data": self.feeds, "sensitivity": 4, "threads": 1} | options
        return qopt.analyze(self.model, self.qdq, **options)

    def scaled(self, tensor, factor):
        """With the scale of one tensor's pair changed."""
        return self.changed(f"{tensor}_scale", lambda scale: scale * factor)

    def changed(self, name, change):
        return replace(self, qdq=changed(self.qdq, **{name: change}))


def constant(model, name):
    return numpy_helper.to_array(next(t for t in model.graph.initializer if t.name == name))


def changed(model, **changes):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for name, change in changes.items():
        array = constant(copy, name)
        new = numpy_helper.from_array(np.asarray(change(array), array.dtype), name)
        next(t for t in copy.graph.initializer if t.name == name).CopyFrom(new)
    return copy


def built(text, **changes):
    """Its random weights keep the size of the values from layer to layer."""
    model, random = oracle.model(text, opset=17), np.random.default_rng(1)

    def drawn(array):
        spread = np.prod(array.shape[1:]) ** -0.5 if array.ndim > 1 else 0.1
        return random.normal(0, spread, array.shape)

    weights = {t.name: drawn for t in model.graph.initializer if t.name[0] in "wb"}
    return changed(changed(model, **weights), **changes)


def feeds_for(model, count=8):
    return [oracle.feeds_for(model, seed) for seed in range(count)]


def quantized(model, feeds=None, calibration=None, **options):
    feeds = feeds or feeds_for(model)
    items = iter(calibration or feeds)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(items, None)

    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "qdq.onnx")
            onnx.save(model, source)
            options = {"per_channel": True} | options
            quantization.quantize_static(source, result, Reader(), **options)
            return Case(model, onnx.load(result), feeds)
    finally:
        logging.disable(logging.NOTSET)


@cache
def healthy():
    return quantized(built(CNN))


def tensors_of(model, feed, names):
    """In onnxruntime, every node as ONNX defines it."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return dict(zip(names, oracle.run(copy, feed), strict=True))


def sqnr(expected, actual):
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    return 10 * np.log10(np.sum(expected**2) / np.sum((actual - expected) ** 2))


def kinds(report):
    return [finding.kind for finding in report.findings]


def first(report):
    return report.findings[0].kind, report.findings[0].tensor


def row(report, name):
    return next(tensor for tensor in report.tensors if tensor.name == name)

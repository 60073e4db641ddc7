"""Write a small classifier with the things that TIDL refuses or is reported to fail on."""

import sys

import numpy as np
import onnx
import onnx.parser

MODEL = """
<ir_version: 8, opset_import: ["" : 13]>
troubled (float[1,3,96,96] image) => (float[1,10] scores)
<int64[2] starts = {4, 4}, int64[2] ends = {44, 44}, int64[2] axes = {2, 3}>
{
  [stem] features = Conv<strides = [2, 2], pads = [2, 2, 2, 2]>(image, stem_weight)
  [relu] active = Relu(features)
  [crop] cropped = Slice(active, starts, ends, axes)
  [split] left, right = Split<axis = 1>(cropped)
  [pool] pooled = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(left)
  [contrast] edges = Sub(pooled, right)
  [average] mean = GlobalAveragePool(edges)
  [flatten] flat = Flatten(mean)
  [dense] product = MatMul(flat, dense_weight)
  [bias] scores = Add(product, dense_bias)
}
"""
WEIGHTS = {"stem_weight": (16, 3, 6, 6), "dense_weight": (8, 10), "dense_bias": (10,)}


def troubled_model() -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        values = random.normal(0, 0.2, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


if __name__ == "__main__":
    onnx.save(troubled_model(), sys.argv[1])

"""Save seeded noise for a model of one input, where real data would be: MODEL INPUTS.npy."""

import sys

import numpy as np
import onnx

if __name__ == "__main__":
    model, data = sys.argv[1:]
    (image,) = onnx.load(model).graph.input
    shape = [dim.dim_value for dim in image.type.tensor_type.shape.dim]
    np.save(data, np.random.default_rng(0).standard_normal((32, *shape), np.float32))

"""Softmax along the last axis, as onnxruntime's QLinearSoftmax computes it."""

import math

import numpy as np

from qopt.kernels._arrays import KernelError, Shape, last_axis
from qopt.kernels._backends import Backend
from qopt.kernels._descriptions import Kernel, saturation
from qopt.kernels._operator import Unary
from qopt.kernels._quantization import Quantization, per_tensor


class Softmax(Unary):
    """1 / y.scale is rounded down to a whole number, so 1/256 serves better than 1/255."""

    _in_place = True

    def __init__(self, x: Quantization, y: Quantization) -> None:
        self._scale = float(per_tensor(x, "the input's quantization")[0])
        y_scale, y_zero = per_tensor(y, "the output's quantization")
        if not 2.0**-100 <= y_scale <= 1:
            raise KernelError(f"a softmax needs an output scale from 2**-100 to 1, not {y_scale}")
        self._levels = float(np.floor(1 / y_scale))
        self._output = saturation(y.dtype, y_zero)
        super().__init__((x.dtype,), y.dtype)

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        (dtype,), length = self._dtypes, max(last_axis(shapes[0]), 1)
        # The exponentials are as large as they can be without their sum overflowing.
        headroom = np.float32(math.log(np.finfo(np.float32).max / np.float32(length))) - 5
        lift = float(headroom) / self._scale
        distances = range(256**dtype.itemsize)
        exponentials = np.array([math.exp((lift - d) * self._scale) for d in distances], np.float32)
        return shapes[0], backend.softmax(dtype, exponentials, self._levels, self._output)

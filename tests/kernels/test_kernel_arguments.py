"""Bad arguments raise a KernelError that names the cause, before anything is written."""

import math

import numpy as np
import pytest

import qopt
from qopt import kernels
from qopt.kernels import (
    Convolution,
    KernelError,
    Multiplier,
    Piece,
    Quantization,
    Requantize,
    Table,
    Term,
)

W = np.ones((4, 3, 3, 2), np.int8)
X = np.ones((1, 5, 5, 2), np.uint8)
Q = Quantization(np.uint8, 0.1)
ONE = Multiplier.shift_only(0)
THREE = Requantize(Multiplier.shift_only([1, 2, 3]), np.int8)
BYTES = np.uint8, np.uint8


def conv(weights=W, bias=0, **settings):
    return Convolution(weights, bias, **{"dtype": np.uint8} | settings)


def identity():
    return Table(np.arange(256).astype(np.uint8), np.uint8)


def in_one_buffer(operator, x_slice, out_slice):
    buffer = np.zeros((3, 8), np.uint8)
    return operator(buffer[:, x_slice], out=buffer[:, out_slice])


MISTAKES = {
    "no rounding rule 'nearest'": lambda: Multiplier("nearest", 1),
    "shift must be from 0 to 64, not 65": lambda: Multiplier.shift_only(65),
    "shift must be from 0 to 64, not -1": lambda: Multiplier.shift_only([3, -1]),
    "shift must be integers": lambda: Multiplier.shift_only(1.5),
    "not 2147483648": lambda: Multiplier("double", 2**31, 31),
    "half_up multiplier must be integers": lambda: Multiplier("half_up", 0.5),
    "takes no shift": lambda: Multiplier("float32", 0.5, 1),
    "not nan": lambda: Multiplier("float32", math.nan),
    "finite and 0 or more as float32": lambda: Multiplier.float32(1e30, 1e30, 1),
    "output's scale must be finite and positive": lambda: Multiplier.float32(1, 1, 0),
    "shift has 3 values for 2": lambda: Multiplier("half_up", [1, 2], [1, 2, 3]),
    "ratio must be below 2..15": lambda: Multiplier.wide(1e5),
    "no 8-bit multiplier reaches": lambda: Multiplier.fit_8bit(300),
    "must be one value or a list": lambda: Multiplier("half_up", [[1], [2, 3]]),
    "must be a Multiplier, not float": lambda: Requantize(0.5, np.int8),
    "float32, which is not a type of codes": lambda: Requantize(ONE, np.float32),
    "int7, which is not": lambda: Requantize(ONE, "int7"),
    "zero point of uint8 must be from 0 to 255": lambda: Requantize(ONE, np.uint8, -1),
    "upper bound must be from 5": lambda: Requantize(ONE, np.int8, bounds=(5, 4)),
    "table takes uint8": lambda: Requantize(ONE, np.int8, table=identity()),
    "must be int32 or int64, not int16": lambda: THREE(np.zeros(3, np.int16)),
    "3 values for 2 channels": lambda: THREE(np.zeros((3, 2), np.int32)),
    "weights' type is float64": lambda: conv(W * 0.5),
    "weights must be .outputs, height": lambda: conv(W[0]),
    "bias has 3 values for 4": lambda: conv(bias=[1, 2, 3]),
    "bias must be integers": lambda: conv(bias=0.5),
    "a sum could reach": lambda: conv(bias=2**62 - 1),
    "4 outputs do not divide into 3": lambda: conv(groups=3),
    "stride must be from 1": lambda: conv(stride=(1, 0)),
    "padding must be from 0": lambda: conv(padding=-1),
    "top, left, bottom, right": lambda: conv(padding=(1, 1)),
    "3 values for 4 channels": lambda: conv(output=THREE),
    "must be a NumPy array, not list": lambda: conv()(X.tolist()),
    "must be uint8, not int8": lambda: conv()(X.view(np.int8)),
    "must be int16, not .i2": lambda: conv(dtype=np.int16)(X.astype(np.dtype("i2").newbyteorder())),
    "weights take 2 channels": lambda: conv()(np.ones((1, 2, 5, 5), np.uint8)),
    "batch, height, width, channels": lambda: conv()(X[0]),
    "7x7 window does not fit": lambda: conv(dilation=3)(X),
    "strides .50, 2, 10, 1.": lambda: conv()(X.transpose(0, 2, 1, 3)),
    "strides .50, 10, -2, 1.": lambda: conv()(X[:, :, ::-1]),
    "strides .50, 10, 2, 1. for shape .1, 5, 4": lambda: conv()(X[:, :, :4]),
    "strides .0, 0, 0, 1.": lambda: conv()(np.broadcast_to(X[0, 0, 0], X.shape)),
    "strides .2,.": lambda: identity()(X.ravel()[::2]),
    "not aligned": lambda: THREE(np.zeros(13, np.uint8)[1:].view(np.int32)),
    "out must have shape .1, 3, 3, 4.": lambda: conv()(X, out=np.zeros((1, 3, 3, 3), np.int32)),
    "out must be int32": lambda: conv()(X, out=np.zeros((1, 3, 3, 4), np.uint8)),
    "read-only": lambda: identity()(X, out=np.frombuffer(bytes(50), np.uint8).reshape(X.shape)),
    "out overlaps an input": lambda: in_one_buffer(identity(), slice(0, 4), slice(1, 5)),
    "out overlaps": lambda: kernels.MaxPool(3, padding=1, dtype=np.uint8)(X, out=X),
    "threads must be from 1": lambda: conv()(X, threads=0),
    "threads must be one integer": lambda: conv()(X, threads=1.5),
    "takes 1 input shape.s., not 2": lambda: conv().output_shape(X.shape, X.shape),
    "a size must be from 0": lambda: conv().output_shape((1, -5, 5, 2)),
    "last axis must be 3": lambda: kernels.MatMul(W[0, 0], dtype=np.uint8)(X),
    "cannot multiply shapes": lambda: kernels.VariableMatMul(2, dtypes=BYTES)(X, X),
    "dtypes must be a pair": lambda: kernels.Multiply(dtypes=np.int8),
    "do not broadcast": lambda: kernels.Multiply(dtypes=BYTES)(X, X[0, :3]),
    "takes one multiplier, not 3": lambda: kernels.Multiply(dtypes=BYTES, output=THREE),
    "of at most 1": lambda: kernels.Add(Term("int8", 0, 1, Multiplier.double(2)), Term("int8")),
    "float32 would overflow": lambda: kernels.FloatAdd(Q, Q, Quantization(np.uint8, 1e-38)),
    "window outside the image": lambda: kernels.MaxPool(2, padding=2, dtype=np.int8),
    "window of 4 taps": lambda: kernels.AveragePool(2, dtype=np.int8, output=THREE),
    "must have one scale": lambda: kernels.Softmax(Quantization(np.int8, [1, 2]), Q),
    "scale has 3 values": lambda: kernels.Dequantize(Quantization(np.uint8, [1, 2, 3]))(X),
    "scale must be finite and positive": lambda: Quantization(np.int8, 1e-60),
    "differ only along axis": lambda: kernels.Concat([None, None], dtype=np.uint8)(X, X[:, :3]),
    "takes 2 inputs, not 1": lambda: kernels.Concat([None, None], dtype=np.uint8)(X),
    "entries must be 65536": lambda: Table(np.zeros(256, np.int8), np.int16),
    "function fails at 0.0": lambda: Table.from_function(math.log, Q, Q),
    "function is NaN": lambda: Table.from_function(lambda v: np.sqrt(v - 1), Q, Q),
    "maps int16 to int16": lambda: kernels.InterpolatedTable.from_function(abs, Q, Q),
    "starts must rise from 0": lambda: kernels.PiecewiseLinear([Piece(1, 1, 0, 0)], *BYTES),
    "slope must be from -1023": lambda: kernels.PiecewiseLinear([Piece(0, 1024, 0, 0)], *BYTES),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(KernelError, match=message):
        MISTAKES[message]()


def test_a_kernel_error_is_a_qopt_error():
    assert issubclass(KernelError, qopt.QoptError)


def test_disjoint_channels_of_one_buffer_do_not_overlap(backend):
    assert in_one_buffer(identity(), slice(0, 4), slice(4, 8)).shape == (3, 4)


def test_constants_cannot_be_changed_after_they_were_checked():
    output = Requantize(ONE, np.uint8)
    with pytest.raises(AttributeError):
        output.dtype = np.dtype(np.int16)
    with pytest.raises(AttributeError):
        ONE.shift = np.array([99])
    with pytest.raises(ValueError, match="read-only"):
        ONE.shift[0] = 99

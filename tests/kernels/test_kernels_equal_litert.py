"""Bit for bit against LiteRT's reference kernels. `make test-litert` installs it."""

import ctypes
import ctypes.util

import numpy as np
import pytest
from kernel_data import assert_same, codes, pair, pick, scales, zero_point

from qopt import kernels
from qopt.kernels import Multiplier, Quantization, Requantize, Term

litert = pytest.importorskip("ai_edge_litert.interpreter")
peer = pytest.importorskip("qopt.bench.litert_peer")
Tensor, VALID = peer.Tensor, 1

TYPES = [np.int8, np.int16]


def oracle(operator, tensors, options=None, **fields):
    interpreter = litert.Interpreter(
        model_content=peer.one_operator_model(operator, tensors, options, **fields),
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    for index, tensor in enumerate(tensors[:-1]):
        if not tensor.constant:
            interpreter.set_tensor(index, tensor.data)
    interpreter.invoke()
    return interpreter.get_tensor(len(tensors) - 1)


def activation(rng, shape, dtype, around):
    zero = zero_point(rng, dtype) // 4 if dtype == np.int8 else 0
    return Tensor(codes(rng, shape, dtype), scales(rng, around), zero)


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
def test_convolution(backend, rng, dtype, depthwise):
    rule, bias_type = (
        (Multiplier.double, np.int32) if dtype == np.int8 else (Multiplier.wide, np.int64)
    )
    for turn in range(6):
        kernel, dilation = ((3, 3), (1, 1)) if turn % 2 else (pair(rng, 1, 4), pair(rng, 1, 2))
        stride, channels = pick(rng, [1, 2]), pick(rng, [35, 64])
        x = activation(rng, (1, 12, 13, channels), dtype, 0.05)
        w = codes(rng, (channels, *kernel, 1 if depthwise else channels), np.int8)
        w_scales = scales(rng, 0.004, channels)
        bias = rng.integers(-9999, 9999, channels, bias_type)
        y = activation(rng, (1, 1, 1, channels), dtype, 0.02 * w[0].size ** 0.5)
        output = Requantize(
            rule(Multiplier.real_ratio(x.scale, w_scales, y.scale)), dtype, y.zero_point
        )
        window = {"stride": stride, "dilation": dilation, "groups": channels if depthwise else 1}
        layer = kernels.Convolution(
            w, bias, dtype=dtype, zero_point=x.zero_point, output=output, **window
        )

        fields = {"padding": VALID, "strideH": stride, "strideW": stride, "depthMultiplier": 1}
        fields |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
        if depthwise:
            weights = Tensor(w.transpose(3, 1, 2, 0), w_scales, constant=True, axis=3)
            operator, options = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
        else:
            weights, operator, options = (
                Tensor(w, w_scales, constant=True),
                "CONV_2D",
                "Conv2DOptions",
            )
        tensors = [x, weights, Tensor(bias, x.scale * w_scales, constant=True), y]
        assert_same(layer(x.data), oracle(operator, tensors, options, **fields))


@pytest.mark.parametrize("dtype", TYPES)
def test_fully_connected(backend, rng, dtype):
    x, w = activation(rng, (150, 700), dtype, 0.05), codes(rng, (67, 700), np.int8)
    x.data[0], w[0] = np.iinfo(dtype).max, 127  # at 16 bits, a sum beyond 2^31
    w_scales, y = scales(rng, 0.004, 67), activation(rng, (150, 67), dtype, 0.5)
    w_scales[0] /= 64
    bias = rng.integers(-9999, 9999, 67, np.int32 if dtype == np.int8 else np.int64)
    multiplier = Multiplier.float64(Multiplier.real_ratio(x.scale, w_scales, y.scale))
    output = Requantize(multiplier, dtype, y.zero_point)
    layer = kernels.MatMul(w.T, bias, dtype=dtype, zero_point=x.zero_point, output=output)
    constants = Tensor(w, w_scales, constant=True), Tensor(bias, x.scale * w_scales, constant=True)
    assert_same(
        layer(x.data), oracle("FULLY_CONNECTED", [x, *constants, y], "FullyConnectedOptions")
    )


@pytest.mark.parametrize("dtype", TYPES)
def test_add(backend, rng, dtype):
    lift = 2**20 if dtype == np.int8 else 2**15
    for _ in range(10):
        a, b, y = (activation(rng, (10_001,), dtype, 0.05) for _ in range(3))
        common = 2 * float(max(a.scale, b.scale))
        terms = [
            Term(dtype, t.zero_point, lift, Multiplier.double(float(t.scale) / common))
            for t in (a, b)
        ]
        output = Requantize(
            Multiplier.double(common / (lift * float(y.scale))), dtype, y.zero_point
        )
        expected = oracle("ADD", [a, b, y], "AddOptions", potScaleInt16=False)
        assert_same(kernels.Add(*terms, output=output)(a.data, b.data), expected)


@pytest.mark.parametrize("dtype", TYPES)
def test_multiply(backend, rng, dtype):
    for _ in range(10):
        a, b = (activation(rng, (10_001,), dtype, 0.05) for _ in range(2))
        y = activation(rng, (10_001,), dtype, 0.002 * np.iinfo(dtype).max)
        multiplier = Multiplier.double(Multiplier.real_ratio(a.scale, b.scale, y.scale))
        multiply = kernels.Multiply(
            dtypes=(dtype, dtype),
            zero_points=(a.zero_point, b.zero_point),
            output=Requantize(multiplier, dtype, y.zero_point),
        )
        assert_same(multiply(a.data, b.data), oracle("MUL", [a, b, y], "MulOptions"))


@pytest.mark.parametrize("dtype", TYPES)
def test_pools(backend, rng, dtype):
    x = activation(rng, (2, 9, 11, 35), dtype, 0.05)
    fields = {"filterHeight": 3, "filterWidth": 4, "strideH": 1, "strideW": 1}
    window = {"kernel": (3, 4), "padding": (1, 1, 1, 2), "dtype": dtype}
    divide = Requantize(Multiplier.divide_by(np.arange(1, 13)), dtype)
    average = kernels.AveragePool(**window, output=divide)
    assert_same(average(x.data), oracle("AVERAGE_POOL_2D", [x, x], "Pool2DOptions", **fields))
    largest = oracle("MAX_POOL_2D", [x, x], "Pool2DOptions", **fields)
    assert_same(kernels.MaxPool(**window)(x.data), largest)


def test_interpolated_table(backend, rng):
    expf = ctypes.CDLL(ctypes.util.find_library("m")).expf
    expf.argtypes, expf.restype = [ctypes.c_float], ctypes.c_float
    x = np.arange(-32768, 32768).astype(np.int16)
    for _ in range(5):
        x_scale, y_scale = scales(rng, 1e-4), scales(rng, 5e-4)
        quantizations = Quantization(np.int16, x_scale), Quantization(np.int16, y_scale)
        table = kernels.InterpolatedTable.from_function(expf, *quantizations)
        assert_same(table(x), oracle("EXP", [Tensor(x, x_scale), Tensor(x, y_scale)]))

"""Bit for bit against onnxruntime's own integer operators."""

import platform

import numpy as np
import pytest
from kernel_data import BYTES, CODES, assert_same, codes, pair, pick, scales, zero_point

from qopt import kernels
from qopt.bench.onnxruntime_peer import one_node_session
from qopt.kernels import Multiplier, Quantization, Requantize, Table

EVERY_PAIR = np.indices((256, 256)).astype(np.uint8)


def has_fused_multiply_add():
    features = np._core._multiarray_umath.__cpu_features__
    return platform.machine() in ("x86_64", "AMD64") and features["AVX2"] and features["FMA3"]


def oracle(op, *inputs, dtype, variable=(0,), domain="com.microsoft", **attributes):
    """A Quantization among the inputs stands for its scale and its zero point."""
    arrays = []
    for given in inputs:
        if isinstance(given, Quantization):
            arrays += [given.scale.squeeze(), given.zero_point.astype(given.dtype).squeeze()]
        else:
            arrays.append(np.array(given, order="C"))
    named = {f"input{index}": array for index, array in enumerate(arrays)}
    fed = tuple(f"input{index}" for index in variable)
    session = one_node_session(op, named, fed, np.dtype(dtype), domain=domain, **attributes)
    return session.run(None, {name: named[name] for name in fed})[0]


def quantization(rng, dtype, around=0.05):
    return Quantization(dtype, scales(rng, around), zero_point(rng, dtype))


def as_int8(x, q):
    """Without VNNI, onnxruntime saturates on uint8 x int8. The same values as int8 are safe."""
    return (x ^ 128).view(np.int8), Quantization(np.int8, q.scale, q.zero_point - 128)


@pytest.mark.parametrize("kind", ["dense", "3x3", "grouped", "depthwise"])
@pytest.mark.parametrize(
    ("dtype", "weight_type"), [(np.int8, np.int8), (np.uint8, np.int8), (np.uint8, np.uint8)]
)
def test_convolution(backend, rng, dtype, weight_type, kind):
    groups, inputs, outputs = {
        "dense": (1, 19, 37),
        "3x3": (1, 72, 64),
        "grouped": (3, 6, 33),
        "depthwise": (43, 1, 43),
    }[kind]
    for per_channel in (False, True, True):
        kernel, dilation = ((3, 3), (1, 1)) if kind == "3x3" else (pair(rng, 1, 5), pair(rng, 1, 2))
        stride, padding = (pick(rng, [1, 2]),) * 2, pair(rng, 0, 2, 4)
        x = codes(rng, (2, 15, 17, groups * inputs), dtype)
        w = codes(rng, (outputs, *kernel, inputs), weight_type)
        bias = rng.integers(-9999, 9999, outputs, np.int32)
        middle = 128 * (dtype == np.uint8)
        qx = Quantization(dtype, scales(rng, 0.05), middle + rng.integers(-30, 30))
        qy = quantization(rng, dtype, 0.02 * w[0].size ** 0.5)
        w_zero = 131 * (weight_type == np.uint8)
        qw = Quantization(weight_type, scales(rng, 0.004, outputs if per_channel else 1), w_zero)
        output = Requantize(
            Multiplier.float32(qx.scale, qw.scale, qy.scale), dtype, qy.zero_point[0]
        )
        window = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
        zeros = {"zero_point": qx.zero_point[0], "weight_zero_point": w_zero}
        got = kernels.Convolution(w, bias, dtype=dtype, output=output, **zeros, **window)(x)
        if dtype != weight_type:
            (x, qx), (got, qy) = as_int8(x, qx), as_int8(got, qy)
        attributes = {"strides": stride, "dilations": dilation, "pads": padding, "group": groups}
        operands = x.transpose(0, 3, 1, 2), qx, w.transpose(0, 3, 1, 2), qw, qy, bias
        expected = oracle("QLinearConv", *operands, dtype=x.dtype, domain="", **attributes)
        assert_same(got, expected.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("dtype", BYTES)
def test_matmul_with_sums_that_float32_must_round(backend, rng, dtype):
    a, b = codes(rng, (2, 70, 1500), dtype) | 100, codes(rng, (1500, 65), dtype) | 100
    lowest = np.iinfo(dtype).min
    qa, qb = (Quantization(dtype, scales(rng, 0.01), lowest) for _ in range(2))
    sums = (a.astype(int) - lowest) @ (b.astype(int) - lowest)
    assert sums.min() > 2**24
    qy = Quantization(dtype, sums.mean() * qa.scale * qb.scale / 240, lowest)
    expected = oracle("QLinearMatMul", a, qa, b, qb, qy, dtype=dtype, domain="")
    output = Requantize(Multiplier.float32(qa.scale, qb.scale, qy.scale), dtype, lowest)
    constant = kernels.MatMul(
        b, dtype=dtype, zero_point=lowest, weight_zero_point=lowest, output=output
    )
    assert_same(constant(a), expected)
    variable = kernels.VariableMatMul(
        1500, dtypes=(dtype, dtype), zero_points=(lowest, lowest), output=output
    )
    assert_same(variable(a, b), expected)
    assert_same(output(sums), expected)


@pytest.mark.skipif(not has_fused_multiply_add(), reason="onnxruntime adds differently here")
@pytest.mark.parametrize("dtype", BYTES)
def test_add(backend, rng, dtype):
    a, b = EVERY_PAIR.view(dtype)
    for _ in range(12):
        qa, qb, qy = (quantization(rng, dtype) for _ in range(3))
        expected = oracle("QLinearAdd", a, qa, b, qb, qy, dtype=dtype, variable=(0, 3))
        assert_same(kernels.FloatAdd(qa, qb, qy)(a, b), expected)


@pytest.mark.skipif(
    not has_fused_multiply_add(), reason="onnxruntime multiplies differently on Arm"
)
@pytest.mark.parametrize("dtype", BYTES)
def test_multiply(backend, rng, dtype):
    a, b = EVERY_PAIR.view(dtype)
    for _ in range(12):
        qa, qb, qy = (quantization(rng, dtype, around) for around in (0.05, 0.05, 0.2))
        multiplier = Multiplier.float32(qa.scale, qb.scale, qy.scale, offset=True)
        multiply = kernels.Multiply(
            dtypes=(dtype, dtype),
            zero_points=(qa.zero_point[0], qb.zero_point[0]),
            output=Requantize(multiplier, dtype, qy.zero_point[0]),
        )
        expected = oracle("QLinearMul", a, qa, b, qb, qy, dtype=dtype, variable=(0, 3))
        assert_same(multiply(a, b), expected)


@pytest.mark.parametrize("channels", [1, 37])
@pytest.mark.parametrize("dtype", CODES)
def test_quantize_and_dequantize(backend, rng, dtype, channels):
    q = Quantization(dtype, scales(rng, 0.1, channels), codes(rng, channels, dtype))
    x = codes(rng, (500, 37), dtype)
    reals = oracle("DequantizeLinear", x, q, dtype=np.float32, domain="")
    assert_same(kernels.Dequantize(q)(x), reals)
    reals += q.scale / 2
    assert_same(
        kernels.Quantize(q)(reals), oracle("QuantizeLinear", reals, q, dtype=dtype, domain="")
    )


@pytest.mark.parametrize("dtype", BYTES)
def test_sigmoid_table(backend, rng, dtype):
    info = np.iinfo(dtype)
    qx, qy = quantization(rng, dtype), Quantization(dtype, 1 / 256, info.min)
    reals = kernels.Dequantize(qx)(np.arange(info.min, info.max + 1).astype(dtype))
    entries = kernels.Quantize(qy)(oracle("Sigmoid", reals, dtype=np.float32, domain=""))
    x = codes(rng, 5001, dtype)
    assert_same(Table(entries, dtype)(x), oracle("QLinearSigmoid", x, qx, qy, dtype=dtype))


@pytest.mark.parametrize("dtype", BYTES)
def test_concat(backend, rng, dtype):
    for _ in range(6):
        qa, qb, qy = (quantization(rng, dtype) for _ in range(3))
        a, b = codes(rng, (50, 33), dtype), codes(rng, (50, 70), dtype)
        concat = kernels.Concat([Table.rescaling(qa, qy), Table.rescaling(qb, qy)], dtype=dtype)
        expected = oracle("QLinearConcat", qy, a, qa, b, qb, dtype=dtype, variable=(2, 5), axis=1)
        assert_same(concat(a, b), expected)


@pytest.mark.parametrize("dtype", BYTES)
def test_pools(backend, rng, dtype):
    for counted in (0, 1, 0, 1):
        x, qx, qy = (
            codes(rng, (2, 8, 9, 150), dtype),
            quantization(rng, dtype),
            quantization(rng, dtype),
        )
        kernel, stride, padding = pair(rng, 2, 4), pair(rng, 1, 2), pair(rng, 0, 1, 4)
        window = {"stride": stride, "padding": padding}
        attributes = {"kernel_shape": kernel, "strides": stride, "pads": padding}
        planar = oracle("MaxPool", x.transpose(0, 3, 1, 2), dtype=dtype, domain="", **attributes)
        assert_same(kernels.MaxPool(kernel, dtype=dtype, **window)(x), planar.transpose(0, 2, 3, 1))

        attributes |= {"channels_last": 1, "count_include_pad": counted}
        pool = kernels.FloatAveragePool(kernel, qx, qy, counted_padding=counted, **window)
        assert_same(pool(x), oracle("QLinearAveragePool", x, qx, qy, dtype=dtype, **attributes))

        output = Requantize(Multiplier.float32(qx.scale, 1, qy.scale * 72), dtype, qy.zero_point[0])
        whole = kernels.AveragePool((8, 9), dtype=dtype, zero_point=qx.zero_point[0], output=output)
        expected = oracle("QLinearGlobalAveragePool", x, qx, qy, dtype=dtype, channels_last=1)
        assert_same(whole(x), expected)


@pytest.mark.parametrize("y_scale", [1 / 256, 1 / 255])
@pytest.mark.parametrize("dtype", BYTES)
def test_softmax(backend, rng, dtype, y_scale):
    if (dtype, y_scale) == (np.int8, 1 / 256):
        pytest.importorskip("onnxruntime", minversion="1.32")  # 1.28 gives other codes here
    for length in (2, 3, 10, 197, 1000):
        x, qx = codes(rng, (20_000 // length, length), dtype), quantization(rng, dtype)
        qy = Quantization(dtype, y_scale, np.iinfo(dtype).min)
        expected = oracle("QLinearSoftmax", x, qx, qy, dtype=dtype, axis=-1, opset=13)
        assert_same(kernels.Softmax(qx, qy)(x), expected)

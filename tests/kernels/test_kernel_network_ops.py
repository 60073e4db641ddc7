"""Add, multiply, pools, concat, softmax, quantize and dequantize against the exact model."""

import math
from fractions import Fraction

import exact_model
import numpy as np
import pytest
from exact_model import to_float
from kernel_data import (
    CODES,
    EDGES,
    assert_same,
    codes,
    pair,
    pick,
    run_in_slices,
    scales,
    zero_point,
)

from qopt import kernels
from qopt.kernels import Multiplier, Quantization, Requantize, Table, Term

SHAPE_PAIRS = [
    ((2, 3, 5, 33), (2, 3, 5, 33)),
    ((2, 3, 5, 17), (17,)),
    ((1, 1, 1, 9), (2, 3, 5, 9)),
    ((2, 3, 5, 8), (2, 1, 1, 8)),
    ((3, 5, 1), (5, 7)),
    ((4, 300), (1,)),
    ((1025,), (1025,)),
]


def quantization(rng, dtype, around=0.05):
    return Quantization(dtype, scales(rng, around), zero_point(rng, dtype))


def fields(q):
    return Fraction(float(q.scale[0])), int(q.zero_point[0])


@pytest.mark.parametrize("shapes", SHAPE_PAIRS, ids=str)
def test_integer_add(backend, rng, shapes):
    for largest_factor in (100, 2**14, 2**31 - 1):
        terms, inputs, total = [], [], 12345
        for shape in shapes:
            dtype, factor = pick(rng, CODES), int(rng.integers(-largest_factor, largest_factor))
            zero, x = zero_point(rng, dtype), codes(rng, shape, dtype)
            rule, value = "double", int(rng.integers(1, 2 ** pick(rng, [2, 31])))
            shift = (value - 1).bit_length() + pick(rng, [0, 0, 1, 5])
            terms.append(Term(dtype, zero, factor, Multiplier(rule, value, shift)))
            inputs.append(x)
            scaled = (x.astype(np.int64) - zero) * factor
            total = total + exact_model.each(exact_model.scale, rule, scaled, value, shift)
        add = kernels.Add(*terms, 12345)
        assert add(*inputs).tolist() == total.tolist()
        assert run_in_slices(add, *inputs).tolist() == total.tolist()


@pytest.mark.parametrize("value", [2**29, 2**30 - 1, 2**30])
def test_terms_as_large_as_int32_allows(backend, value):
    x = np.array([255, 254, 1, 0], np.uint8)
    term = Term(np.uint8, 0, (2**31 - 1) // 255, Multiplier("double", value, 30))
    got = kernels.Add(term, Term(np.uint8, factor=0))(x, x)
    assert got.tolist() == [exact_model.scale("double", int(v) * term.factor, value, 30) for v in x]


@pytest.mark.parametrize("shapes", SHAPE_PAIRS, ids=str)
@pytest.mark.parametrize("dtype", CODES)
def test_multiply(backend, rng, shapes, dtype):
    dtypes = dtype, pick(rng, CODES)
    a, b = (codes(rng, shape, kind) for shape, kind in zip(shapes, dtypes, strict=True))
    zeros = tuple(zero_point(rng, kind) for kind in dtypes)
    sums = (a.astype(np.int64) - zeros[0]) * (b.astype(np.int64) - zeros[1]) - 7
    output = Requantize(Multiplier("half_up", 201, 6 + 8 * b.itemsize), dtype)
    settings = {"dtypes": dtypes, "zero_points": zeros, "bias": -7}
    np.testing.assert_array_equal(kernels.Multiply(**settings)(a, b), sums)
    expected = exact_model.requantize(sums, "half_up", 201, 6 + 8 * b.itemsize, dtype)
    assert_same(run_in_slices(kernels.Multiply(**settings, output=output), a, b), expected)


@pytest.mark.parametrize("dtype", CODES)
def test_float_add(backend, rng, dtype):
    for _ in range(6):
        quantizations = [quantization(rng, dtype) for _ in range(3)]
        (sa, za), (sb, zb), (sy, zy) = map(fields, quantizations)
        ra, rb = to_float(sa / sy), to_float(sb / sy)
        offset = to_float(zy - to_float(ra * za + to_float(rb * zb)))
        a, b = codes(rng, (2, 301), dtype)
        inner = exact_model.each(to_float, b.astype(object) * rb + offset)
        sums = exact_model.each(lambda v: round(to_float(v)), a.astype(object) * ra + inner)
        assert_same(kernels.FloatAdd(*quantizations)(a, b), exact_model.saturate(sums, dtype))


def test_float_add_rounds_each_fused_step_once(backend):
    # 3 * ra = 2.5 + 2^-23 lies midway between two float32; only b's 2^-80 tips it upwards.
    a_code = 3
    ra = (5 * 2**22 + 1) // a_code * 2.0**-23
    a, b, y = (Quantization(np.uint8, scale) for scale in (ra, 2.0**-80, 1.0))
    got = kernels.FloatAdd(a, b, y)(np.full(2, a_code, np.uint8), np.array([0, 1], np.uint8))
    assert got.tolist() == [2, 3]


def test_add_in_place_on_threads(backend, rng):
    a, b = codes(rng, (2, 100, 333), np.int8)
    expected = np.clip(a.astype(int) - b, -128, 127).astype(np.int8)
    output = Requantize(Multiplier.shift_only(0), np.int8)
    kernels.Add(Term(np.int8), Term(np.int8, factor=-1), output=output)(a, b, out=b, threads=3)
    assert_same(b, expected)


def pool_case(rng, dtype, channels):
    kernel = pair(rng, 1, 5)
    padding = tuple(int(rng.integers(kernel[side % 2])) for side in range(4))
    x = codes(rng, (2, *pair(rng, 5, 9), channels), dtype)
    return x, {"kernel": kernel, "stride": pair(rng, 1, 3), "padding": padding}


def tap_counts(x, counted, kernel, stride, padding):
    top, left, bottom, right = map(min, counted, padding)
    mask = np.zeros(
        (1, x.shape[1] + padding[0] + padding[2], x.shape[2] + padding[1] + padding[3], 1)
    )
    rows = slice(padding[0] - top, padding[0] + x.shape[1] + bottom)
    mask[:, rows, padding[1] - left : padding[1] + x.shape[2] + right] = 1
    return exact_model.windows(mask, kernel, stride).sum(axis=(4, 5)).astype(int)


@pytest.mark.parametrize("dtype", CODES)
def test_max_pool(backend, rng, dtype):
    for channels in [*EDGES, 200]:
        x, window = pool_case(rng, dtype, channels)
        window["dilation"] = pair(rng, 1, 2) if max(window["kernel"]) < 4 else (1, 1)
        expected = exact_model.windows(x, **window, fill=np.iinfo(dtype).min).max(axis=(4, 5))
        pool = kernels.MaxPool(**window, dtype=dtype)
        assert_same(pool(x), expected)
        assert_same(run_in_slices(pool, x, threads=3), expected)


@pytest.mark.parametrize("dtype", CODES)
def test_average_pool_divides_by_each_windows_count(backend, rng, dtype):
    for channels in [*EDGES, 1030]:
        x, window = pool_case(rng, dtype, channels)
        zero, counted = zero_point(rng, dtype), pair(rng, 0, 2, 4)
        sums = exact_model.windows(x.astype(int) - zero, **window).sum(axis=(4, 5))
        counts = tap_counts(x, counted, **window)
        expected = np.sign(sums) * ((2 * np.abs(sums) + counts) // (2 * counts)) + zero
        divide = Multiplier.divide_by(np.arange(math.prod(window["kernel"])) + 1)
        output = Requantize(divide, dtype, zero)
        pool = kernels.AveragePool(
            **window, dtype=dtype, zero_point=zero, counted_padding=counted, output=output
        )
        assert_same(run_in_slices(pool, x, threads=2), expected.astype(dtype))


def test_a_global_sum_beyond_int32(backend):
    x = np.full((1, 200, 200, 40), 65535, np.uint16)
    got = kernels.AveragePool((200, 200), dtype=np.uint16)(x, threads=2)
    assert_same(got, np.full((1, 1, 1, 40), 65535 * 200 * 200))


@pytest.mark.parametrize("dtype", CODES)
def test_float_average_pool(backend, rng, dtype):
    for channels in (1, 7, 33):
        x, window = pool_case(rng, dtype, channels)
        qx, qy, counted = quantization(rng, dtype), quantization(rng, dtype), pair(rng, 0, 2, 4)
        taps = exact_model.windows((x - qx.zero_point).astype(np.float32) * qx.scale, **window)
        sums = taps.reshape(*taps.shape[:4], -1).cumsum(axis=4)[..., -1]
        means = sums / tap_counts(x, counted, **window).astype(np.float32)
        expected = np.rint(means / qy.scale + qy.zero_point.astype(np.float32))
        pool = kernels.FloatAveragePool(x=qx, y=qy, counted_padding=counted, **window)
        assert_same(pool(x), exact_model.saturate(expected, dtype))


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("batch", [1, 2])
def test_concat_copies_or_looks_up(backend, rng, axis, batch):
    shapes = [[batch, 3, 4, 35] for _ in range(3)]
    shapes[1][axis], shapes[2][axis] = 1, 6
    a, b, c = map(codes, [rng] * 3, shapes, (np.int8, np.uint8, np.uint16))
    narrow, wide = codes(rng, 256, np.int8), codes(rng, 65536, np.int8)
    tables = None, Table(narrow, np.uint8), Table(wide, np.uint16)
    concat = kernels.Concat(tables, dtype=np.int8, axis=axis)
    expected = np.concatenate([a, narrow[b], wide[c]], axis)
    assert_same(concat(a, b, c), expected)
    assert_same(run_in_slices(concat, a, b, c), expected)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("length", [1, 2, 17, 1000])
def test_softmax_is_the_nearest_code_to_the_real_one(backend, rng, dtype, length):
    levels, lowest = 256 ** np.dtype(dtype).itemsize, np.iinfo(dtype).min
    x = codes(rng, (6, length), dtype)
    softmax = kernels.Softmax(
        Quantization(dtype, 16 / levels), Quantization(dtype, 1 / levels, lowest)
    )
    exponentials = np.exp(x * (16 / levels))
    real = np.minimum(exponentials / exponentials.sum(axis=1, keepdims=True) * levels, levels - 1)
    got = run_in_slices(softmax, x, threads=2)
    assert np.abs(got.astype(int) - lowest - real).max() < 0.52  # float32 sums add a little


@pytest.mark.parametrize("dtype", CODES)
def test_quantize_and_dequantize(backend, rng, dtype):
    for channels in [*EDGES, 1030]:
        count = pick(rng, [1, channels])
        q = Quantization(dtype, scales(rng, 0.1, count), codes(rng, count, dtype))
        x = codes(rng, (21, channels), dtype)
        reals = (x - q.zero_point).astype(np.float32) * q.scale
        assert_same(run_in_slices(kernels.Dequantize(q), x, threads=2), reals)
        ties = reals + q.scale / 2
        expected = exact_model.saturate(np.rint(ties / q.scale) + q.zero_point, dtype)
        assert_same(kernels.Quantize(q)(ties, threads=2), expected)
        assert_same(run_in_slices(kernels.Quantize(q), ties), expected)


@pytest.mark.parametrize("dtype", CODES)
def test_ties_away_and_dividing(backend, rng, dtype):
    q = Quantization(dtype, scales(rng, 0.1), zero_point(rng, dtype))
    x = codes(rng, (70, 19), dtype)
    reals = (x - q.zero_point).astype(np.float32)
    assert_same(run_in_slices(kernels.Dequantize(q, divides=True), x), reals / q.scale)
    ties = (reals + np.float32(0.5)) * q.scale
    ties = np.stack([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    steps = exact_model.each(lambda v: exact_model.away(Fraction(v)), ties / q.scale)
    expected = exact_model.saturate(steps + q.zero_point, dtype)
    assert_same(run_in_slices(kernels.Quantize(q, ties_away=True), ties), expected)


def test_ties_away_at_the_corners(backend):
    below = np.nextafter(np.float32(0.5), np.float32(0))
    x = np.array([0.5, -0.5, below, -below, 2.5, -2.5, np.inf, -np.inf, np.nan], np.float32)
    got = kernels.Quantize(Quantization(np.int8, 1), ties_away=True)(x)
    assert got.tolist() == [1, -1, 0, 0, 3, -3, 127, -128, -128]


@pytest.mark.parametrize("channels", [1, 2, 3, 16, 85, 255, 256, 257])
def test_short_rows_are_joined_across_spans_and_threads(backend, rng, channels):
    a, b = codes(rng, (30_000 // channels, channels), np.int8), codes(rng, channels, np.uint16)
    multiply = kernels.Multiply(dtypes=(np.int8, np.uint16))
    assert_same(run_in_slices(multiply, a, b, threads=3), a.astype(np.int32) * b)
    entries = codes(rng, 256, np.int8)
    whole = np.concatenate([a, a], axis=1)
    Table(entries, np.int8)(whole[:, channels:], out=whole[:, channels:], threads=3)
    assert_same(whole, np.concatenate([a, entries[a.astype(int) + 128]], axis=1))


def test_quantize_saturates_infinities_and_gives_nan_the_lowest_code(backend):
    x = np.array([np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-45, -0.0], np.float32)
    got = kernels.Quantize(Quantization(np.int8, 0.5, -3))(x)
    assert got.tolist() == [127, -128, -128, 127, -128, -3, -3]


def test_scalars_and_empty_arrays(backend):
    multiply = kernels.Multiply(dtypes=(np.int8, np.int8))
    three = np.array(3, np.int8)
    assert multiply(three, three).tolist() == 9
    assert multiply(three, np.array([1, 2], np.int8)).tolist() == [3, 6]
    assert multiply(three, np.zeros((0, 2), np.int8)).shape == (0, 2)
    assert kernels.Dequantize(Quantization(np.int8, 0.5))(three).tolist() == 1.5

import itertools
from unittest import mock

import exact_model
import numpy as np
import pytest
from kernel_data import (
    BYTES,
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
from qopt.kernels import Convolution, MatMul, Multiplier, Requantize, Table, VariableMatMul

WIDTHS = [
    (np.uint8, np.int8),
    (np.int8, np.int8),
    (np.uint8, np.uint8),
    (np.int16, np.int8),
    (np.uint16, np.int8),
    (np.int16, np.int16),
    (np.uint16, np.uint16),
    (np.int8, np.int16),
    (np.int8, np.uint16),
]
SAME = {"padding": (1, 1, 1, 1)}


def each_method(used):
    """Make the C back end take, in turn, every method that it holds to be exact for a layer."""
    if kernels.current_backend() == "numba":
        yield
        return
    from qopt.kernels import _c_backend, _methods

    def only_the_chosen(*layer):
        offered[:] = _methods.method_costs(*layer)
        used.add(offered[index][:2] if not offered[index].whole_images else offered[index])
        return {offered[index]: 0}

    offered, index = [None], 0
    with mock.patch.object(_c_backend, "method_costs", only_the_chosen):
        while index < len(offered):
            yield
            index += 1


def check(rng, x, weights, **settings):
    """The accumulators, and the codes from a fused store, against the model. Gives the methods."""
    outputs = len(weights)
    settings.setdefault("zero_point", zero_point(rng, x.dtype))
    if weights.dtype.kind == "u":
        settings["weight_zero_point"] = codes(rng, outputs, weights.dtype)
    bias = rng.integers(-(2**16), 2**16, outputs)
    sums = exact_model.convolve(x, weights, bias, **settings)

    dtype = pick(rng, CODES)
    info = np.iinfo(dtype)
    shift = max(int(np.abs(sums).max()).bit_length() + 7 - info.bits, 1)
    values = rng.integers(1, 256, pick(rng, [1, outputs]))
    expected = np.clip((sums * values + 2 ** (shift - 1) >> shift) + 3, info.min, info.max)
    entries = codes(rng, 2**info.bits, pick(rng, CODES)) if rng.random() < 0.3 else None
    table = None if entries is None else Table(entries, dtype)
    output = Requantize(Multiplier("half_up", values, shift), dtype, 3, table=table)
    expected = expected.astype(dtype) if entries is None else entries[expected - info.min]

    used = set()
    for _ in each_method(used):
        np.testing.assert_array_equal(
            Convolution(weights, bias, dtype=x.dtype, **settings)(x), sums
        )
        fused = Convolution(weights, bias, dtype=x.dtype, output=output, **settings)
        assert_same(run_in_slices(fused, x, threads=int(rng.integers(1, 5))), expected)
    return used


def symmetric(weights):
    """Without -128, which may rule out the folded method."""
    return np.maximum(weights, -127) if weights.dtype == np.int8 else weights


def random_window(rng, largest_kernel):
    kernel, dilation = pair(rng, 1, largest_kernel), pick(rng, [(1, 1), pair(rng, 1, 3)])
    size = [(k - 1) * d + int(rng.integers(1, 15)) for k, d in zip(kernel, dilation, strict=True)]
    window = {"stride": pair(rng, 1, 4), "dilation": dilation, "padding": pair(rng, 0, 4, 4)}
    return size, kernel, window


@pytest.mark.parametrize(("dtype", "weight_type"), WIDTHS)
def test_dense_and_grouped_windows(backend, rng, dtype, weight_type):
    for _ in range(16):
        size, kernel, window = random_window(rng, 4)
        groups = pick(rng, [1, 1, 2, 3, 8])
        inputs, outputs = (pick(rng, EDGES[: 17 if groups == 1 else 11]) for _ in range(2))
        x = codes(rng, (rng.integers(1, 3), *size, groups * inputs), dtype)
        weights = codes(rng, (groups * outputs, *kernel, inputs), weight_type)
        check(rng, x, pick(rng, [weights, symmetric(weights)]), groups=groups, **window)


@pytest.mark.parametrize(("dtype", "weight_type"), WIDTHS)
def test_depthwise_windows(backend, rng, dtype, weight_type):
    for channels in [*EDGES[1:], 40, 48, 96]:
        size, kernel, window = random_window(rng, 7)
        x = codes(rng, (rng.integers(1, 3), *size, channels), dtype)
        check(rng, x, codes(rng, (channels, *kernel, 1), weight_type), groups=channels, **window)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kernel", [3, 5])
def test_depthwise_at_each_width(backend, rng, kernel, stride):
    for width in range(1, 20):
        x = codes(rng, (1, 5, width, 35), pick(rng, BYTES))
        window = {"stride": (stride, stride), "padding": (kernel // 2,) * 4}
        check(rng, x, codes(rng, (35, kernel, kernel, 1), np.int8), groups=35, **window)


@pytest.mark.parametrize("across", [3, 5])
def test_depthwise_at_each_height(backend, rng, across):
    """Rows are multiplied in pairs, and an odd last one apart."""
    for down, channels in itertools.product(range(1, 7), [3, 200]):
        x = codes(rng, (2, 12, pick(rng, [5, 11]), channels), pick(rng, BYTES))
        weights = codes(rng, (channels, down, across, 1), pick(rng, BYTES))
        window = {"stride": pair(rng, 1, 2), "dilation": (pick(rng, [1, 2]), 1)}
        check(rng, x, weights, groups=channels, padding=pair(rng, 0, 2, 4), **window)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("dtype", "weight_type"), WIDTHS[:3])
def test_3x3_around_tile_edges(backend, rng, dtype, weight_type, stride):
    for height, width in [(2, 2), (2, 13), (3, 4), (4, 8), (5, 7), (6, 6), (9, 11), (20, 23)]:
        inputs, outputs = pick(rng, EDGES), pick(rng, EDGES)
        x = codes(rng, (rng.integers(1, 3), height * stride + 1, width * stride + 1, inputs), dtype)
        weights = codes(rng, (outputs, 3, 3, inputs), weight_type)
        check(rng, x, symmetric(weights), stride=(stride, stride), padding=pair(rng, 0, 2, 4))


@pytest.mark.parametrize(
    ("shape", "weights", "settings"),
    [
        ((2, 150, 130, 3), (16, 3, 3, 3), {"stride": (2, 2), **SAME}),
        ((1, 50, 300, 9), (5, 5, 2, 9), SAME),
        ((1, 23, 21, 300), (400, 1, 1, 300), {}),
        ((1, 2, 3, 700), (330, 1, 1, 700), {}),
        ((1, 4, 4, 160), (176, 3, 3, 160), SAME),
        ((2, 70, 60, 80), (80, 3, 3, 1), {"groups": 80, **SAME}),
    ],
)
def test_layers_larger_than_the_cache_blocks(backend, rng, shape, weights, settings):
    check(rng, codes(rng, shape, np.uint8), symmetric(codes(rng, weights, np.int8)), **settings)


@pytest.mark.parametrize("inputs", [2, 114, 115, 520])
@pytest.mark.parametrize(("dtype", "weight_type"), [*WIDTHS[:2], *WIDTHS[3:6]])
def test_extreme_sums_neither_saturate_nor_wrap(backend, rng, dtype, weight_type, inputs):
    """At 8 bits, 114 channels are the last whose sums Winograd's larger tile can hold."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    weights = np.full((32, 3, 3, inputs), np.iinfo(weight_type).min, weight_type)
    weights[1::2] = np.iinfo(weight_type).max
    weights[2:4, 1::2] = weights[3:1:-1, 1::2]
    x = np.full((3, 6, 10, inputs), low, dtype)
    x[1], x[2, ::2, ::2], x[2, 1::2, 1::2] = high, high, high
    for zero in (low, high):
        check(rng, x, weights, zero_point=zero)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("outputs", [4, 16, 36, 48])
def test_float32_store_at_each_tile_size(backend, rng, dtype, outputs):
    """This rule is stored straight from the registers, for whole and half panels."""
    for rows, (inputs, groups) in itertools.product(range(1, 18), [(3, 1), (16, 1), (1, outputs)]):
        x = codes(rng, (1, 2, rows, inputs * groups), dtype)
        weights, bias = codes(rng, (outputs, 2, 1, inputs), np.int8), codes(rng, outputs, np.int16)
        ratio = scales(rng, 2**-8, pick(rng, [1, outputs]))
        zero, info = zero_point(rng, dtype), np.iinfo(dtype)
        sums = exact_model.convolve(x, weights, bias, groups=groups).astype(np.float32)
        bounds = info.min + 3, info.max - 5
        expected = np.clip(np.rint(sums * ratio) + zero, *bounds).astype(dtype)
        output = Requantize(Multiplier("float32", ratio), dtype, zero, bounds=bounds)
        layer = Convolution(weights, bias, dtype=dtype, groups=groups, output=output)
        assert_same(layer(x), expected)
        assert_same(run_in_slices(layer, x), expected)


@pytest.mark.parametrize("zero", [0, 128])
def test_windows_over_padding_that_adds_nothing(backend, rng, zero):
    """Each back end stages one of these zero points as 0, and may then skip kernel rows."""
    for _ in range(12):
        size, kernel, window = random_window(rng, 4)
        inputs, groups = pick(rng, [48, 65]), pick(rng, [1, 2])
        x = codes(rng, (2, *size, groups * inputs), np.uint8)
        weights = codes(rng, (groups * pick(rng, [3, 33]), *kernel, inputs), np.int8)
        check(rng, x, weights, zero_point=zero, groups=groups, **window)


def test_winograd_inputs_at_their_largest(backend, rng):
    """Signs that drive each transformed code to its extreme."""
    rows = np.array([[1, 0, -1, 0, 1, 0], [0, -1, -1, 1, 1, 0], [0, 1, 0, -1, 0, 1]])
    signs = np.array([s * np.outer(a, b) for a in rows for b in rows for s in (1, -1)])
    x = np.repeat(np.where(signs > 0, 255, 0)[..., None], 64, axis=3).astype(np.uint8)
    check(rng, x, codes(rng, (64, 3, 3, 64), np.int8))


@pytest.mark.parametrize(("bias", "expected"), [(2**31 - 256, np.int32), (2**31 - 255, np.int64)])
def test_accumulator_widens_just_when_it_must(backend, bias, expected):
    layer = MatMul(np.ones((1, 1), np.int8), bias, dtype=np.uint8)
    assert_same(layer(np.array([[255]], np.uint8)), np.array([[bias + 255]], expected))


@pytest.mark.parametrize("bias", [0, 1, 2, 300])
@pytest.mark.parametrize("sign", [1, -1])
def test_sums_whose_product_with_the_multiplier_just_fits_int32(backend, sign, bias):
    """Only a layer whose sums can pass that point clamps them first."""
    bias = sign * (bias + (2**31 - 1 - 2**15) // 255 - 256)
    output = Requantize(Multiplier("half_up", 255, 16), np.int8)
    layer = MatMul(np.full((1, 32), sign, np.int8), bias, dtype=np.uint8, output=output)
    got = layer(np.arange(256, dtype=np.uint8)[:, None])
    assert (got == (127 if sign > 0 else -128)).all()


@pytest.mark.parametrize(("dtype", "groups"), [(np.uint8, 1), (np.int8, 32), (np.int16, 1)])
def test_sums_wrap_where_asked(backend, rng, dtype, groups):
    x = codes(rng, (1, 6, 6, 32), dtype)
    weights = symmetric(codes(rng, (32, 3, 3, 32 // groups), np.int8))
    bias = rng.choice([-(2**31), 2**31 - 1, 2**40 + 5], 32)
    sums = exact_model.convolve(x, weights, bias, groups=groups, zero_point=3)
    wrapped = (sums + 2**31) % 2**32 - 2**31
    output = Requantize(Multiplier.shift_only(24), np.int16)
    for _ in each_method(set()):
        settings = {"dtype": dtype, "groups": groups, "zero_point": 3, "wraps": True}
        assert_same(Convolution(weights, bias, **settings)(x), wrapped.astype(np.int32))
        got = Convolution(weights, bias, output=output, **settings)(x)
        assert_same(got, ((wrapped + 2**23) >> 24).astype(np.int16))


def test_8bit_sums_beyond_int32(backend, rng):
    x, weights = (
        np.full((1, 1, 2, 70_000), 255, np.uint8),
        np.full((2, 1, 1, 70_000), -128, np.int8),
    )
    check(rng, x, weights, zero_point=0)


@pytest.mark.parametrize("rows", [*range(1, 18), 47, 48, 49, 97])
def test_matmul_at_each_row_count(backend, rng, rows):
    depth, columns = pick(rng, EDGES), pick(rng, EDGES)
    x, weights = codes(rng, (rows, depth), np.int8), codes(rng, (depth, columns), np.int8)
    expected = (x.astype(np.int32) + 5) @ weights + 11
    layer = MatMul(weights, 11, dtype=np.int8, zero_point=-5)
    assert_same(layer(x, threads=2), expected)
    assert_same(layer(x[0]), expected[0])
    assert_same(layer(x[None, :, None]), expected[None, :, None])


@pytest.mark.parametrize(("dtype", "weight_type"), WIDTHS[:3])
def test_pointwise_around_piece_and_panel_edges(backend, rng, dtype, weight_type):
    for depth in (4, 15, 16, 17, 24, 28, 32, 33, 111, 112, 113, 120, 224, 225):
        rows, columns = (
            pick(rng, [1, 2, 3, 47, 48, 49, 97]),
            pick(rng, [16, 17, 33, 47, 48, 49, 97]),
        )
        weights = symmetric(codes(rng, (columns, 1, 1, depth), weight_type))
        check(rng, codes(rng, (2, rows, 1, depth), dtype), weights)


@pytest.mark.parametrize("dtype", BYTES)
def test_every_pattern_of_signs_at_full_size(backend, rng, dtype):
    """Where a byte multiply-add would saturate."""
    info = np.iinfo(dtype)
    middle = info.min + 128
    x = np.array(list(itertools.product([info.min, middle - 1, middle, info.max], repeat=4)), dtype)
    for lows in itertools.product((-127, -128), repeat=2):  # of a pair's first and second weight
        weights = np.array(list(itertools.product(*[(low, 0, 127) for low in lows * 2])), np.int8)
        check(rng, x[None, None], weights[:, None, None])


def test_the_checks_above_reach_every_method(backend, rng):
    x, weights = codes(rng, (1, 6, 6, 8), np.uint8), symmetric(codes(rng, (8, 3, 3, 8), np.int8))
    winograd = {("convolution", 0), ("winograd", 2), ("winograd", 4)}
    expected = {"numba": set(), "neon": {("convolution", 0)}}
    expected |= dict.fromkeys(("avx2", "avx512bw"), winograd | {("folded", 0)})
    assert check(rng, x, weights) == expected.get(backend, winograd)
    x, weights = codes(rng, (1, 6, 6, 32), np.uint8), codes(rng, (32, 3, 3, 1), np.int8)
    staged = {("depthwise", tile, *whole) for tile in (1, 2) for whole in ([], [True])}
    both = staged | {("interleaved", 0)}
    expected = {"numba": set(), "avx2": both, "avx512bw": both}
    assert check(rng, x, weights, groups=32) == expected.get(backend, staged)


@pytest.mark.parametrize(("a_type", "b_type"), WIDTHS)
@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((), ()), ((3,), (3,)), ((2, 3), ()), ((), (2,)), ((2, 1), (1, 3))]
)
def test_variable_right_side(backend, rng, a_type, b_type, a_batch, b_batch):
    rows, depth, columns = (pick(rng, EDGES[seed:]) for seed in (0, 4, 8))
    a, b = (
        codes(rng, (*a_batch, rows, depth), a_type),
        codes(rng, (*b_batch, depth, columns), b_type),
    )
    for zeros in (0, 0), (zero_point(rng, a_type), zero_point(rng, b_type)):
        sums = (a.astype(np.int64) - zeros[0]) @ (b.astype(np.int64) - zeros[1])
        layer = VariableMatMul(depth, dtypes=(a_type, b_type), zero_points=zeros)
        np.testing.assert_array_equal(layer(a, b, threads=3), sums)
        np.testing.assert_array_equal(run_in_slices(layer, a, b), sums)


def test_one_operator_serves_many_shapes(backend, rng):
    weights = codes(rng, (32, 3, 3, 32), np.int8)
    layer = Convolution(weights, dtype=np.uint8, padding=1)
    for size in (16, 1, 2, 16):
        x = codes(rng, (1, size, size, 32), np.uint8)
        np.testing.assert_array_equal(layer(x), exact_model.convolve(x, weights, **SAME))
    assert layer(np.zeros((0, 4, 4, 32), np.uint8)).shape == (0, 4, 4, 32)


def test_later_changes_to_the_arguments_do_not_matter(backend):
    weights, bias = np.full((2, 2), 3, np.int8), np.array([1, 2])
    layer = MatMul(weights, bias, dtype=np.int8)
    weights[...], bias[...] = 0, 0
    assert layer(np.array([1, 1], np.int8)).tolist() == [7, 8]

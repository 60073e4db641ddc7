import itertools
from fractions import Fraction

import exact_model
import numpy as np
import pytest
from kernel_data import CODES, EDGES, assert_same, codes, pick, run_in_slices, scales, zero_point

from qopt.kernels import Multiplier, Requantize, Rounding, Table


@pytest.mark.parametrize("accumulator", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("multiplier", "expected"),
    [
        (Multiplier("float32", 0.5), [-1, -1, 1, 1, 3, 3]),
        (Multiplier("float32_offset", 0.5), [-2, 0, 0, 2, 2, 4]),
        (Multiplier("float64", 0.5), [-2, -1, 0, 2, 3, 4]),
        (Multiplier("half_up", 1, 1), [-1, 0, 1, 2, 3, 4]),
        (Multiplier("double", 2**30, 31), [-1, 0, 1, 2, 3, 4]),
        (Multiplier("double", 2**31 - 1, 32), [-2, -1, 0, 2, 3, 4]),
    ],
    ids=repr,
)
def test_ties_follow_the_rule(backend, accumulator, multiplier, expected):
    sums = np.array([-5, -3, -1, 1, 3, 5], accumulator)  # halved, each is a tie
    assert Requantize(multiplier, np.int8, zero_point=1)(sums).tolist() == expected


def random_multiplier(rng, rule, count):
    if rule.startswith("float"):
        values = [scales(rng, 2.0 ** rng.integers(-40, 20)) for _ in range(count)]
        return np.where(rng.random(count) < 0.05, 0, values), np.zeros(count, int)
    lengths = rng.integers(1, 32, count)
    kinds = [rng.integers(0, 2**lengths), 2**lengths - 1, 2 ** (lengths - 1)]
    return np.choose(rng.integers(0, 3, count), kinds), rng.integers(0, 65, count)


def accumulators(rng, ratios, accumulator, dtype, rows):
    """Extremes, small values, and sums on and beside a tie within the output's range."""
    info = np.iinfo(accumulator)
    fixed = np.array([info.min, info.min + 1, -1, 0, 1, info.max], accumulator)
    span = np.iinfo(dtype).max >> rng.integers(0, 8, (rows, 1))
    ties = (rng.integers(-span, span + 1, (rows, len(ratios))) + 0.5) / np.maximum(ratios, 1e-30)
    near = np.clip(ties, info.min * 0.99, info.max * 0.99).astype(accumulator)
    near += rng.integers(-1, 2, near.shape, accumulator)
    return np.concatenate([np.repeat(fixed[:, None], len(ratios), axis=1), near])


@pytest.mark.parametrize("accumulator", [np.int32, np.int64])
@pytest.mark.parametrize("rule", list(Rounding))
def test_rules_equal_the_exact_model(backend, rng, rule, accumulator):
    for channels in EDGES:
        dtype = pick(rng, CODES)
        zero = zero_point(rng, dtype)
        values, shifts = random_multiplier(rng, rule, channels)
        multiplier = Multiplier(rule, values, shifts)
        sums = accumulators(rng, multiplier.ratio, accumulator, dtype, rows=9 + 300 // channels)
        expected = exact_model.requantize(sums, rule, values, shifts, dtype, zero)
        operator = Requantize(multiplier, dtype, zero)
        assert_same(operator(sums), expected)
        assert_same(run_in_slices(operator, sums), expected)


@pytest.mark.parametrize("rule", ["half_up", "double"])
@pytest.mark.parametrize("value", [0, 1, 3, 255, 2**30, 2**31 - 1])
def test_every_shift_is_exact(backend, rng, rule, value):
    shifts = np.arange(65)
    multiplier = Multiplier(rule, value, shifts)
    for accumulator in (np.int32, np.int64):
        sums = accumulators(rng, multiplier.ratio, accumulator, np.int16, rows=12)
        expected = exact_model.requantize(sums, rule, value, shifts, np.int16)
        assert_same(Requantize(multiplier, np.int16)(sums), expected)


@pytest.mark.parametrize("accumulator", [np.int32, np.int64])
@pytest.mark.parametrize("dtype", CODES)
def test_half_up_on_both_sides_of_its_shortcuts(backend, rng, dtype, accumulator):
    """A product is taken in int32, or exactly in float64, while the shift is small enough."""
    info = np.iinfo(dtype)
    for shift in range(39):
        values, zero = rng.integers(1, 2 ** pick(rng, [1, 8, 15]), 19), zero_point(rng, dtype)
        multiplier = Multiplier("half_up", values, shift)
        sums = accumulators(rng, multiplier.ratio, accumulator, dtype, rows=6)
        ends = np.array([[info.min - zero], [info.max - zero]]) / multiplier.ratio
        sums = np.concatenate([sums, ends.clip(-(2**31), 2**31 - 1).astype(accumulator)])
        if accumulator == np.int64:
            sums = sums.clip(-(2**51), 2**51 - 1 + shift % 4 // 3)  # now and then just beyond
        expected = exact_model.requantize(sums, "half_up", values, shift, dtype, zero)
        assert_same(Requantize(multiplier, dtype, zero)(sums), expected)


@pytest.mark.parametrize("rule", ["half_up", "double"])
@pytest.mark.parametrize("dtype", CODES)
def test_small_ratios_with_and_without_a_relu(backend, rng, rule, dtype):
    """LiteRT's rule takes a shorter way if no result is negative."""
    for least_shift, lowest in itertools.product([32, 33], [-1, 0, 2]):
        values, shifts = rng.integers(2**30, 2**31, 33), np.arange(33) % 32 + least_shift
        values[::3] = 2**30
        multiplier = Multiplier(rule, values, shifts)
        sums = accumulators(rng, multiplier.ratio, np.int32, dtype, rows=12)
        sums = np.concatenate([sums, np.repeat(np.arange(-9, 9, dtype=np.int32)[:, None], 33, 1)])
        bounds = 5 + lowest, np.iinfo(dtype).max
        expected = exact_model.requantize(sums, rule, values, shifts, dtype, 5).clip(*bounds)
        assert_same(Requantize(multiplier, dtype, 5, bounds=bounds)(sums), expected)


@pytest.mark.parametrize("lowest", [0, -250])
@pytest.mark.parametrize("rule", ["half_up", "double"])
def test_sums_within_a_float32_error_of_the_next_code(backend, rng, rule, lowest):
    """Each lies among zeros, since one doubtful estimate sends its neighbours the exact way."""
    for shift, zero in itertools.product(range(36, 55, 2), [0, 250]):
        value = int(rng.integers(2**30, 2**31))
        codes_at = np.repeat(np.arange(1, 256) - zero, 2)
        nudges = np.sign(codes_at - 0.5) * 2.0 ** (30 - shift) * (rule == "double")
        steps = codes_at - 0.5 - nudges + rng.uniform(-3, 3, len(codes_at)) * 2.0**-16
        sums = np.zeros((len(steps), 128), np.int32)
        sums[:, 0] = np.rint(steps * 2.0**shift / value).clip(-(2**31), 2**31 - 1)
        bounds = max(zero + lowest, 0), 255
        expected = exact_model.requantize(sums[:, 0], rule, value, shift, np.uint8, zero)
        got = Requantize(Multiplier(rule, value, shift), np.uint8, zero, bounds=bounds)(sums)
        assert_same(got[:, 0], expected.clip(*bounds))


@pytest.mark.parametrize("rule", ["half_up", "double"])
def test_wide_sums_within_a_float64_error_of_the_next_code(backend, rng, rule):
    for shift, _ in itertools.product(range(30, 65), range(6)):
        value, code = int(rng.integers(1, 2**31)), int(rng.integers(-(2**15), 2**15))
        nudge = int(np.sign(code)) * 2**30 if rule == "double" and shift > 31 else 0
        edge = ((2 * code - 1 << shift - 1) - nudge) // value
        for total in np.clip([edge, edge + 1], -(2**62), 2**62).astype(np.int64)[:, None]:
            expected = exact_model.requantize(total, rule, value, shift, np.int16)
            assert_same(Requantize(Multiplier(rule, value, shift), np.int16)(total), expected)


def test_wide_sums_are_rounded_to_float32_once(backend, rng):
    ties = (rng.integers(2**23, 2**24, (40, 33)) * 2 + 1) << 20
    sums = (ties + rng.integers(-1, 2, ties.shape)) * rng.choice([-1, 1], ties.shape)
    ratios, shifts = scales(rng, 2.0**-31, 33), np.zeros(33, int)
    expected = exact_model.requantize(sums, "float32", ratios, shifts, np.int16)
    assert_same(Requantize(Multiplier("float32", ratios), np.int16)(sums), expected)


@pytest.mark.parametrize("length", [*EDGES, 2047, 2048, 2049, 50_001])
def test_one_multiplier_serves_any_length(backend, rng, length):
    sums = rng.integers(-5000, 5000, length, np.int32)
    got = Requantize(Multiplier.shift_only(5), np.uint8, 100)(sums, threads=3)
    assert_same(got, np.clip((sums + 16) // 32 + 100, 0, 255).astype(np.uint8))


@pytest.mark.parametrize("accumulator", [np.int32, np.int64])
@pytest.mark.parametrize("result", CODES)
@pytest.mark.parametrize("dtype", CODES)
def test_bounds_apply_before_the_table(backend, rng, dtype, result, accumulator):
    entries = codes(rng, 256 ** np.dtype(dtype).itemsize, result)
    sums = rng.integers(-200, 200, (70, 37), accumulator)
    multiplier = Multiplier.shift_only(np.zeros(37, int))
    operator = Requantize(multiplier, dtype, 9, bounds=(3, 120), table=Table(entries, dtype))
    assert_same(operator(sums), entries[np.clip(sums + 9, 3, 120) - np.iinfo(dtype).min])


def test_divide_by_rounds_ties_away(backend):
    counts, sums = np.arange(1, 200), np.arange(-400, 400, 3, dtype=np.int32)[:, None]
    expected = exact_model.each(lambda a, n: exact_model.away(Fraction(a, n)), sums, counts)
    got = Requantize(Multiplier.divide_by(counts), np.int16)(np.repeat(sums, 199, axis=1))
    assert_same(got, expected.astype(np.int16))


@pytest.mark.parametrize(
    ("ratio", "double", "wide"),
    [
        (0.5, (2**30, 31), (2**14, 15)),
        (3.0, (3 * 2**29, 29), (3 * 2**13, 13)),
        (1 - 2.0**-33, (2**30, 30), (2**14, 14)),  # the mantissa rounds up to 2^31
        (1 - 2.0**-20, (2**31 - 2**11, 31), (32767, 15)),  # and here its top 15 bits would
        (2.0**-40, (0, 31), (0, 15)),
    ],
)
def test_litert_multipliers_at_their_corners(ratio, double, wide):
    for multiplier, expected in (Multiplier.double(ratio), double), (Multiplier.wide(ratio), wide):
        assert (multiplier.value[0], multiplier.shift[0]) == expected

"""TIDL's two paths against a big-integer statement of them. No device was at hand."""

import math
from fractions import Fraction

import exact_model
import numpy as np
import pytest
from kernel_data import assert_same, codes, scales

from qopt import kernels
from qopt.kernels import Multiplier, Requantize, Table, Term

TYPES = [np.int8, np.uint8, np.int16, np.uint16]


def rs(values, shift, dtype):
    rounded = exact_model.each(lambda v, n: exact_model.up(Fraction(v, 2**n)), values, shift)
    return exact_model.saturate(rounded, dtype)


def best(ratio, limit, at_least=False):
    ratio, found = Fraction(ratio), []
    for m in range(1, 256):
        n = min(max(exact_model.away(Fraction(math.log2(m / ratio))), 0), limit)
        if Fraction(m, 2**n) >= ratio or not at_least:
            found.append((abs(ratio - Fraction(m, 2**n)), m, n))
    return min(found)[1:]


def fit(ratio, limit):
    n = max(n for n in range(limit + 1) if Fraction(ratio) * 2**n <= 255)
    return exact_model.away(Fraction(ratio) * 2**n), n


def pairs(multiplier):
    return list(zip(multiplier.value.tolist(), multiplier.shift.tolist(), strict=True))


@pytest.mark.parametrize("limit", [12, 40, 64])
def test_multipliers(rng, limit):
    ratios = [*(2 ** rng.uniform(-36, 7, 25)), 1.0, 0.75, 255.0, 255 / 256, 255.5 / 256, 2.0**-9]
    assert pairs(Multiplier.best_8bit(ratios, limit)) == [best(r, limit) for r in ratios]
    above = Multiplier.best_8bit(ratios, limit, at_least=True)
    assert pairs(above) == [best(r, limit, at_least=True) for r in ratios]
    assert pairs(Multiplier.fit_8bit(ratios, limit)) == [fit(r, limit) for r in ratios]


@pytest.mark.parametrize(
    ("largest", "bits", "signed", "shift"),
    [
        (0, 8, True, 0),
        (100, 8, True, 0),
        (1024, 8, True, 3),
        (1025, 8, True, 4),
        (1024, 8, False, 2),
        (1024.5, 8, False, 3),
        (3e9, 16, True, 17),
    ],
)
def test_the_shift_of_path_a(largest, bits, signed, shift):
    assert pairs(Multiplier.shift_to_fit(largest, bits, signed=signed)) == [(1, shift)]


@pytest.mark.parametrize("dtype", TYPES)
def test_convolution_on_both_paths(backend, rng, dtype):
    bits = np.iinfo(dtype).bits
    x, w = codes(rng, (1, 6, 7, 40), dtype), codes(rng, (35, 3, 3, 40), f"int{bits}")
    bias, padding = rng.integers(-(4**bits), 4**bits, 35), (1, 1, 1, 1)
    taps = exact_model.windows(x, (3, 3), padding=padding, fill=5).astype(object)
    sums = np.tensordot(taps, w.astype(object), axes=([4, 5, 3], [1, 2, 3])) + bias
    # TIDL's bias holds the zero point's term, which the kernels take off for themselves.
    own_bias = bias + 5 * w.sum(axis=(1, 2, 3), dtype=np.int64)

    def layer(multiplier):
        output = Requantize(multiplier, dtype)
        return kernels.Convolution(w, own_bias, dtype=dtype, zero_point=5, padding=1, output=output)

    assert_same(layer(Multiplier.shift_only(bits + 4))(x), rs(sums, bits + 4, dtype))
    ratios = scales(rng, 2.0 ** -(bits + 4), 35).astype(float)
    m, n = np.array([best(ratio, 64) for ratio in ratios]).T
    assert_same(layer(Multiplier.best_8bit(ratios, 64))(x), rs(sums * m, n, dtype))


def test_a_53_bit_bias_with_the_largest_shifts(backend, rng):
    bias = rng.integers(-(2**53), 2**53, 20)
    shifts, x, w = np.arange(45, 65), codes(rng, (9, 5), np.int16), codes(rng, (5, 20), np.int16)
    output = Requantize(Multiplier("half_up", 255, shifts), np.int16)
    expected = rs((x.astype(object) @ w.astype(object) + bias) * 255, shifts, np.int16)
    assert_same(kernels.MatMul(w, bias, dtype=np.int16, output=output)(x), expected)


def test_16_to_8_bits_truncates_its_second_shift(backend, rng):
    sums = rng.integers(-(2**28), 2**28, 3000)
    top_byte = Table((np.arange(-32768, 32768) >> 8).astype(np.int8), np.int16)
    got = Requantize(Multiplier.shift_only(12), np.int16, table=top_byte)(sums)
    assert_same(got, (rs(sums, 12, np.int16) // 256).astype(np.int8))


@pytest.mark.parametrize("dtype", TYPES)
def test_add_and_multiply(backend, rng, dtype):
    bits = np.iinfo(dtype).bits
    a, b = codes(rng, (2, 1500), dtype)
    big_a, big_b = a.astype(object), b.astype(object)
    ka, kb, (m, n) = 2 ** (bits - 2), 2 ** (bits - 3) + 3, fit(0.7 / 2 ** (bits - 2), 40)
    output = Requantize(Multiplier("half_up", m, n), dtype)
    add = kernels.Add(Term(dtype, factor=ka), Term(dtype, factor=kb), -321, output=output)
    assert_same(add(a, b), rs((ka * big_a + kb * big_b - 321) * m, n, dtype))
    multiply = kernels.Multiply(dtypes=(dtype, dtype), zero_points=(3, 99), bias=77, output=output)
    assert_same(multiply(a, b), rs(((big_a - 3) * (big_b - 99) + 77) * m, n, dtype))


@pytest.mark.parametrize("dtype", TYPES)
def test_average_pool_counts_only_top_and_left_padding(backend, rng, dtype):
    x = codes(rng, (1, 4, 5, 17), dtype)
    sums = exact_model.windows(x, (3, 3), padding=(1, 1, 1, 1)).astype(object).sum(axis=(4, 5))
    counts = np.outer([3, 3, 3, 2], [3, 3, 3, 3, 2])[..., None]
    output = Requantize(Multiplier("half_up", 4096 // np.arange(1, 10), 12), dtype)
    pool = kernels.AveragePool(
        3, dtype=dtype, padding=1, counted_padding=(1, 1, 0, 0), output=output
    )
    assert_same(pool(x), rs(sums * (4096 // counts), 12, dtype))

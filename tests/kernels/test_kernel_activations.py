import math
from fractions import Fraction

import exact_model
import numpy as np
import pytest
from kernel_data import CODES, EDGES, assert_same, codes, run_in_slices

from qopt.kernels import InterpolatedTable, Piece, PiecewiseLinear, Quantization, Table


def silu(v):
    return v / (1 + math.exp(-v))


def every_code(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


@pytest.mark.parametrize("result", CODES)
@pytest.mark.parametrize("dtype", CODES)
def test_every_code_finds_its_entry(backend, rng, dtype, result):
    entries = codes(rng, len(every_code(dtype)), result)
    table = Table(entries, dtype)
    assert_same(table(every_code(dtype)), entries)
    for shape in [(n,) for n in EDGES] + [(3, 129), (40_001,)]:
        x = codes(rng, shape, dtype)
        expected = entries[x.astype(int) - np.iinfo(dtype).min]
        assert_same(table(x, threads=3), expected)
        assert_same(run_in_slices(table, x), expected)


@pytest.mark.parametrize("size", [1023, 1024, 1535, 1536, 40_001])
def test_a_table_works_in_place(backend, rng, size):
    entries, x = codes(rng, 256, np.uint8), codes(rng, size, np.uint8)
    expected = entries[x]
    Table(entries, np.uint8)(x, out=x[:])
    assert_same(x, expected)


def test_from_function_rounds_ties_away_and_saturates():
    x, y = Quantization(np.int8, 0.5), Quantization(np.int8, 1.0)
    table = Table.from_function(lambda v: math.inf if v > 60 else v, x, y)
    assert table(np.array([-3, -1, 1, 3, 120, 121], np.int8)).tolist() == [-2, -1, 1, 2, 60, 127]


def test_worst_error_counts_output_steps():
    x, y = Quantization(np.uint8, 1.0), Quantization(np.uint8, 4.0)
    table = Table(np.zeros(256, np.uint8), np.uint8)
    assert table.worst_error(lambda v: v, x, y) == 255 / 4
    assert Table.from_function(lambda v: v, x, y).worst_error(lambda v: v, x, y) == 0.5


def test_interpolation_is_the_nearest_point_on_the_line(backend, rng):
    knots = codes(rng, 513, np.int16)
    line = np.interp(np.arange(65536), np.arange(513) * 128, knots)
    got = InterpolatedTable(knots)(every_code(np.int16))
    assert_same(got, np.floor(line + 0.5).astype(np.int16))


def test_interpolated_tanh_is_within_its_curvature():
    x, y = Quantization(np.int16, 8 / 32768), Quantization(np.int16, 1 / 32768)
    # A chord of h = 1/32 misses by up to h^2/8 * max|f''| = 3.08 steps, which the builder halves.
    # It spaces its knots by 65535/512 codes, so the middle one is half a code, or 4 steps, off.
    error = InterpolatedTable.from_function(math.tanh, x, y).worst_error(math.tanh, x, y)
    assert 4 < error < 3.08 / 2 + 4 + 1


def test_pieces_multiply_shift_offset_and_shift(backend):
    pieces = [Piece(-128, -3, 1, 5), Piece(-7, 1023, 15, -4), Piece(20, 77, 2, -900)]

    def unit(x):
        _, slope, shift, offset = [piece for piece in pieces if piece.start <= x][-1]
        return exact_model.up(Fraction(exact_model.up(Fraction(x * slope, 2**shift)) + offset, 4))

    expected = exact_model.saturate(exact_model.each(unit, every_code(np.int8)), np.int8)
    got = PiecewiseLinear(pieces, np.int8, np.int8, fraction_bits=2)(every_code(np.int8))
    assert_same(got, expected)


def test_a_fit_finds_the_corners_of_relu6():
    x, y = Quantization(np.int8, 1 / 8), Quantization(np.uint8, 1 / 8, 10)
    unit = PiecewiseLinear.from_function(lambda v: min(max(v, 0), 6), x, y, pieces=3)
    assert unit.entries.tolist() == [min(max(code, 0), 48) + 10 for code in range(-128, 128)]


@pytest.mark.parametrize("pieces", [1, 2, 4, 9])
def test_a_fit_to_a_parabola_is_near_the_best_possible(pieces):
    x, y = Quantization(np.int16, 1 / 32768), Quantization(np.int16, 1 / 8192)
    unit = PiecewiseLinear.from_function(lambda v: v * v, x, y, pieces)
    best = (2 / pieces) ** 2 / 8 * 8192  # equal widths h, each missing by h^2 / 8
    assert len(unit.pieces) <= pieces
    assert best * 0.99 < unit.worst_error(lambda v: v * v, x, y) < best * 1.05 + 1


def test_nine_pieces_follow_silu_on_a_16bit_accumulator():
    x, y = Quantization(np.int16, 8 / 32768), Quantization(np.uint8, 8.3 / 255, 9)
    unit = PiecewiseLinear.from_function(silu, x, y)
    real = every_code(np.int16) * float(x.scale[0])
    error = np.abs(unit.entries - (real / (1 + np.exp(-real)) / y.scale[0] + 9)).max()
    assert unit.worst_error(silu, x, y) == pytest.approx(error)
    assert error < 1

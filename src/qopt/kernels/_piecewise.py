"""A piecewise-linear activation unit with integer slopes, after published accounts of Hailo's."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from qopt.kernels._arrays import (
    INT64,
    Array,
    KernelError,
    all_codes,
    code_type,
    instance,
    integer,
    limits,
    listed,
)
from qopt.kernels._quantization import Quantization
from qopt.kernels._tables import Function, Table, ideal_codes

MAX_SLOPE = 2**10 - 1
MAX_SLOPE_SHIFT = 2**4 - 1


class Piece(NamedTuple):
    """From the code `start` up to the next piece: shifted(x * slope, shift) + offset."""

    start: int
    slope: int
    shift: int
    offset: int


def _shifted(values: Array, shift: int) -> Array:
    shifted: Array = (values + (1 << shift >> 1)) >> shift
    return shifted


def _apply(piece: Piece, x: Array, fraction_bits: int, bounds: tuple[int, int]) -> Array:
    fine = _shifted(x * piece.slope, piece.shift) + piece.offset
    return np.clip(_shifted(fine, fraction_bits), *bounds)


class PiecewiseLinear(Table):
    """y = saturate(shifted(piece(x), fraction_bits)), where shifts round ties up.

    A slope has a sign and 10 bits, and its shift 4 bits.
    """

    def __init__(
        self,
        pieces: Sequence[Piece],
        dtype: DTypeLike,
        output_dtype: DTypeLike,
        fraction_bits: int = 3,
    ) -> None:
        dtype, output_dtype = code_type(dtype, "dtype"), code_type(output_dtype, "output_dtype")
        low, high = limits(dtype)
        self.fraction_bits = integer(fraction_bits, 0, 15, "fraction_bits")
        pieces = listed(pieces, "pieces")
        for piece in pieces:
            instance(piece, Piece, "each piece")
        self.pieces = tuple(
            Piece(
                integer(piece.start, low, high, "a piece's start"),
                integer(piece.slope, -MAX_SLOPE, MAX_SLOPE, "a piece's slope"),
                integer(piece.shift, 0, MAX_SLOPE_SHIFT, "a piece's shift"),
                integer(piece.offset, -(2**32), 2**32, "a piece's offset"),
            )
            for piece in pieces
        )
        edges = [piece.start for piece in self.pieces] + [high + 1]
        if edges[0] != low or edges != sorted(set(edges)):
            raise KernelError(f"the pieces' starts must rise from {low}, not be {edges[:-1]}")
        entries = [
            _apply(piece, np.arange(start, stop), self.fraction_bits, limits(output_dtype))
            for piece, (start, stop) in zip(self.pieces, pairwise(edges), strict=True)
        ]
        super().__init__(np.concatenate(entries).astype(output_dtype), dtype)

    @classmethod
    def from_function(
        cls,
        function: Function,
        x: Quantization,
        y: Quantization,
        pieces: int = 9,
        fraction_bits: int = 3,
    ) -> Self:
        """At most `pieces` pieces, placed to make the worst error small."""
        pieces = integer(pieces, 1, 256, "the number of pieces")
        fraction_bits = integer(fraction_bits, 0, 15, "fraction_bits")
        ideal = ideal_codes(function, x, y)
        fitter = _Fitter(all_codes(x.dtype).astype(INT64), ideal, fraction_bits, limits(y.dtype))
        whole, enough = fitter.line(0, len(ideal))
        best, too_little = [whole], 0.0
        while enough - too_little > max(enough, 1) / 256:
            tolerance = (enough + too_little) / 2
            if cover := fitter.cover(tolerance, pieces):
                best, enough = cover, tolerance
            else:
                too_little = tolerance
        return cls(best, x.dtype, y.dtype, fraction_bits)


class _Fitter(NamedTuple):
    """Errors are those of the integer pieces, so that slopes are judged as they will be stored."""

    codes: Array
    ideal: Array
    fraction_bits: int
    bounds: tuple[int, int]

    def line(self, begin: int, end: int) -> tuple[Piece, float]:
        """A piece and its worst error. The chord has the best slope for a convex or concave arc."""
        x, ideal = self.codes[begin:end], self.ideal[begin:end]
        fine = ideal * 2**self.fraction_bits
        chord = (fine[-1] - fine[0]) / max(len(x) - 1, 1)
        shift = MAX_SLOPE_SHIFT
        while shift and abs(chord) * 2**shift > MAX_SLOPE:
            shift -= 1
        slope = int(np.clip(round(chord * 2**shift), -MAX_SLOPE, MAX_SLOPE))
        rest = fine - _shifted(x * slope, shift)
        # Ties go up in the last shift, which raises its input by half a step on average.
        middle = (rest.max() + rest.min()) / 2 - (0.5 if self.fraction_bits else 0)
        piece = Piece(int(x[0]), slope, shift, int(np.floor(middle + 0.5)))
        return piece, float(np.abs(_apply(piece, x, self.fraction_bits, self.bounds) - ideal).max())

    def cover(self, tolerance: float, most: int) -> list[Piece] | None:
        """Pieces from left to right, each as long as the tolerance allows."""
        pieces: list[Piece] = []
        begin, count = 0, len(self.codes)
        for _ in range(most):
            piece, error = self.line(begin, count)
            if error <= tolerance:
                return [*pieces, piece]
            fits, fails = begin, count
            while fails - fits > 1:
                end = (fits + fails) // 2
                longer, error = self.line(begin, end)
                if error <= tolerance:
                    piece, fits = longer, end
                else:
                    fails = end
            if fits == begin:
                return None
            pieces.append(piece)
            begin = fits
        return None

"""Plain descriptions of operations. Operators check and fill them, and back ends read them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qopt.kernels._arrays import INT64, Array, DType, limits, reach
from qopt.kernels._multiplier import Multiplier
from qopt.kernels._window import Window

# What a back end makes of a description: (x, second operand or None, out, threads)
Kernel: TypeAlias = Callable[[Array, Any, Array, int], None]
Operand: TypeAlias = tuple[DType, int]  # with its zero point
UNSCALED = Multiplier.shift_only(0)


class Lookup(NamedTuple):
    entries: Array
    lowest: int  # the code of the first entry


class Lines(NamedTuple):
    """A copy, as lines of evenly spaced runs of adjacent bytes; see struct qopt_line."""

    starts: Array  # int64: for each line, its offset in the input and in the output, in bytes
    runs: int
    run_bytes: int
    x_stride: int
    y_stride: int
    planes: int = 1
    plane_stride: int = 0


class Store(NamedTuple):
    """How accumulators become codes."""

    multiplier: Multiplier
    dtype: DType
    zero_point: int
    bounds: tuple[int, int]
    table: Lookup | None = None

    @property
    def output_dtype(self) -> DType:
        return self.dtype if self.table is None else self.table.entries.dtype


def saturation(dtype: DType, zero_point: int = 0) -> Store:
    """The store of an operator that has done its own rounding."""
    return Store(UNSCALED, dtype, zero_point, limits(dtype))


class CheckedTerm(NamedTuple):
    dtype: DType
    zero_point: int
    factor: int
    multiplier: Multiplier

    @property
    def bound(self) -> int:
        return reach(self.dtype, self.zero_point) * abs(self.factor)


@dataclass(frozen=True)
class Product:
    """All that a back end needs to know of a layer, but for its weights."""

    dtype: DType
    zero_point: int
    accumulator: DType
    output: Store | None
    window: Window = field(default_factory=Window)
    groups: int = 1
    largest_sum: int = 2**31  # in size, for any input; 2^31 if it is not known


@dataclass(frozen=True)
class Weights:
    values: Array  # (outputs, height, width, inputs of a group), less their zero point
    bias: Array  # int64
    packed: dict[Any, Any] = field(default_factory=dict)  # the back end's, shared by all shapes


def sum_bounds(weights: Array, low: int, high: int) -> tuple[Array, Array]:
    """Each output's least and greatest sum over inputs from `low` to `high`."""
    rows = weights.reshape(len(weights), -1)
    positive = np.maximum(rows, 0).sum(axis=1, dtype=INT64)
    negative = rows.sum(axis=1, dtype=INT64) - positive
    return positive * low + negative * high, positive * high + negative * low

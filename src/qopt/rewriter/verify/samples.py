"""Seeded random inputs for a model, in several spreads and, where it is free, several sizes."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from qopt.graph.core import Array, Graph, Value
from qopt.graph.dims import Free, Shape
from qopt.graph.protos import attribute_values, dtype_name, is_plain, numpy_dtype
from qopt.graph.traits import RESHAPES

SPREADS = ("normal", "positive", "wide")
_WIDE = 8  # far enough out to reach a Relu6's bound or a sigmoid's tail
_SIZES = (64, 96, 32, 48, 128, 224, 256, 16, 8, 4, 3, 2, 1)
_SIZE_STEP = 32  # the stride of most image networks
_MOST_ELEMENTS = 1 << 29
_PASSES_INDICES = RESHAPES | {"Cast", "Identity", "Slice"}


class NoSample(Exception):
    """Random data cannot stand in for this input."""


class InputSpec(NamedTuple):
    name: str
    dtype: int
    shape: Shape | None
    rows: int = 0  # of the smallest table that it indexes
    pixels: bool = False


def input_specs(graph: Graph) -> list[InputSpec]:
    return [InputSpec(v.name, v.dtype, v.shape, _rows_indexed(graph, v)) for v in graph.fed_inputs]


def _rows_indexed(graph: Graph, value: Value) -> int:
    limits, pending = [], [value]
    while pending:
        value = pending.pop()
        for node in graph.readers(value):
            table = node.reads[0]
            if node.kind in _PASSES_INDICES and table is value:
                pending += node.results
            elif node.kind in ("Gather", "GatherElements") and table is not value and table.shape:
                limits.append(table.shape[attribute_values(node).get("axis", 0)])
    return min((rows for rows in limits if isinstance(rows, int)), default=0)


def size_choices(specs: Sequence[InputSpec], turn: int) -> Iterator[dict[Free, int]]:
    """Sizes for the free axes, in the order in which to try them."""
    is_batch: dict[Free, bool] = {}
    for spec in specs:
        for axis, dim in enumerate(spec.shape or ()):
            if isinstance(dim, Free):
                is_batch.setdefault(dim, axis == 0)
    others = [dim for dim, first in is_batch.items() if not first]
    # A rewrite that took a free dimension for a number only shows at a second size,
    # and one that confused two only where they differ.
    batches = (1,) if len(others) == len(is_batch) else (2, 1) if turn == 1 else (1, 2, 64)
    sizes = (*_SIZES[turn:], *_SIZES[:turn]) if others else (1,)
    for batch, size, apart in product(batches, sizes, (1, 0) if len(others) > 1 else (0,)):
        step = apart * min(size, _SIZE_STEP)
        yield dict.fromkeys(is_batch, batch) | {
            dim: size + step * (index % 4) for index, dim in enumerate(others)
        }


def draw(specs: Sequence[InputSpec], turn: int, sizes: dict[Free, int]) -> dict[str, Array]:
    random, feeds = np.random.default_rng(turn), {}
    for spec in specs:
        if spec.shape is None or not is_plain(spec.dtype):
            lacks = "no shape" if is_plain(spec.dtype) else f"the type {dtype_name(spec.dtype)}"
            raise NoSample(f"input {spec.name!r} has {lacks}")
        shape = [sizes[dim] if isinstance(dim, Free) else dim for dim in spec.shape]
        if math.prod(shape) > _MOST_ELEMENTS:
            raise NoSample(f"input {spec.name!r} would have {math.prod(shape):,} elements")
        feeds[spec.name] = np.asarray(
            _values(spec, SPREADS[turn], shape, random), numpy_dtype(spec.dtype)
        )
    return feeds


def _values(spec: InputSpec, spread: str, shape: list[int], random: np.random.Generator) -> Array:
    dtype = numpy_dtype(spec.dtype)
    if spec.pixels:
        return random.integers(0, 256, shape)
    if dtype.kind == "f":
        if spread == "positive":
            return random.uniform(0.05, 1, shape)
        return random.standard_normal(shape) * (_WIDE if spread == "wide" else 1)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    limits = np.iinfo(dtype)
    if spec.rows:
        return random.integers(0, min(spec.rows, limits.max), shape)
    if dtype.itemsize <= 2:
        return random.integers(limits.min, limits.max + 1, shape)
    # Wide integers are mostly masks and lengths.
    low, high = {"normal": (0, 2), "positive": (1, 2), "wide": (0, 100)}[spread]
    return random.integers(low, high, shape)

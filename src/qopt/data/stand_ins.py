"""Seeded noise within a range, for the inputs that have no data."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Array, Value
from qopt.graph.dims import show_shape
from qopt.graph.protos import dtype_name, is_plain, numpy_dtype
from qopt.options import Ranges

_LARGEST_END = 1e15


def checked_ranges(
    ranges: Ranges, inputs: Sequence[Value], data: object
) -> dict[Value, tuple[float, float]]:
    fed = {value.name: value for value in inputs}
    for name in ranges.keys() - fed.keys():
        raise unknown_name("input", name, fed)
    checked = {fed[name]: _checked(fed[name], span) for name, span in ranges.items()}
    rest = [name for name in fed if name not in ranges]
    if ranges and rest and data is None:
        raise QoptError(f"there is no data for input {rest[0]!r}", "add --data PATH")
    for name in ranges.keys() & data.keys() if isinstance(data, Mapping) else ():
        raise QoptError(f"input {name!r} has both data and a range", "leave out one of the two")
    if ranges and not rest and data is not None:
        raise QoptError(
            "every input has a range, so none takes the data", "leave out one of the two"
        )
    return checked


def drawn(ranges: Mapping[Value, tuple[float, float]], seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    return {value.name: _drawn(value, *span, random) for value, span in ranges.items()}


def _checked(value: Value, span: Sequence[float]) -> tuple[float, float]:
    try:
        low, high = map(float, span)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise QoptError(
            f"the range of {value.name!r} cannot be {span!r}",
            "write it as NAME=LO:HI, with LO below HI",
        )
    if max(-low, high) > _LARGEST_END:
        raise QoptError(
            f"the range {low:g}:{high:g} of {value.name!r} is too large: products of such values "
            "overflow float32",
            f"give finite ends within {_LARGEST_END:g} of 0",
        )
    if not value.is_fixed or not is_plain(value.dtype):
        raise QoptError(
            f"a range cannot stand in for {value.name!r}, which is "
            f"{dtype_name(value.dtype)}{show_shape(value.shape)}",
            "pin its shape with --shape, or give it data",
        )
    dtype = numpy_dtype(value.dtype)
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max:
        raise QoptError(
            f"the range {low:g}:{high:g} does not fit the {dtype} of {value.name!r}", "narrow it"
        )
    return low, high


def _drawn(value: Value, low: float, high: float, random: np.random.Generator) -> Array:
    array = np.asarray(random.uniform(low, high, value.shape))
    array.flat[:1], array.flat[-1:] = low, high
    dtype = numpy_dtype(value.dtype)
    return np.asarray(array if dtype.kind == "f" else np.rint(array), dtype)

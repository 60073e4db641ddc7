"""Checks on arguments. The C kernels trust whatever has passed them."""

import operator
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from qopt.errors import QoptError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Item = TypeVar("Item")

CODE_TYPES = tuple(np.dtype(name) for name in ("int8", "uint8", "int16", "uint16"))
INT32, INT64, FLOAT32 = np.dtype("int32"), np.dtype("int64"), np.dtype("float32")

# Leaves a bit of int64 to spare for rounding.
ACCUMULATOR_LIMIT = 2**62


class KernelError(QoptError, ValueError):
    """An argument that the kernels cannot take."""


class SetOnce:
    """Attributes cannot be rebound: kernels are set up from them long after they were checked."""

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, name):
            raise AttributeError(f"{name} cannot be changed; build a new {type(self).__name__}")
        super().__setattr__(name, value)


def code_type(dtype: DTypeLike, what: str) -> DType:
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found not in CODE_TYPES:
        raise KernelError(
            f"{what} is {dtype if found is None else found}, which is not a type of codes",
            "use int8, uint8, int16 or uint16",
        )
    return found


@cache
def limits(dtype: DType) -> tuple[int, int]:
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def last_axis(shape: Shape) -> int:
    return shape[-1] if shape else 1


@cache
def all_codes(dtype: DType) -> Array:
    """From the lowest up, the order of a table's entries."""
    low, high = limits(dtype)
    return frozen(np.arange(low, high + 1), dtype)


def look_up(entries: Array, codes: Array) -> Array:
    found: Array = entries.take(codes.astype(np.intp) - limits(codes.dtype)[0])
    return found


def reach(dtype: DType, zero_point: int) -> int:
    """The largest distance of a code from the zero point."""
    low, high = limits(dtype)
    return max(zero_point - low, high - zero_point)


def accumulator_type(bound: int) -> DType:
    """The narrowest accumulator that holds every sum up to `bound` in size."""
    if bound >= ACCUMULATOR_LIMIT:
        raise KernelError(
            f"a sum could reach {bound}, and the accumulator holds less than 2**62",
            "use a smaller bias or smaller factors",
        )
    return INT32 if bound < 2**31 else INT64


def integer(value: Any, low: int, high: int, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise KernelError(f"{what} must be one integer, not {value!r}") from None
    if not low <= number <= high:
        raise KernelError(f"{what} must be from {low} to {high}, not {number}")
    return number


def _vector(values: ArrayLike, kinds: str, noun: str, what: str) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:
        raise KernelError(f"{what} must be one value or a list of them, not {values!r}") from None
    if array.dtype.kind not in kinds:
        raise KernelError(f"{what} must be {noun}, not {array.dtype}")
    if array.ndim > 1 or array.size == 0:
        raise KernelError(f"{what} must be one value or a list of them, not shape {array.shape}")
    return np.atleast_1d(array)


def frozen(array: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """A private, read-only copy: packed forms could not follow a later change."""
    copy = np.array(array, dtype, order="C")
    copy.flags.writeable = False
    return copy


def integers(values: ArrayLike, low: int, high: int, what: str) -> Array:
    """One or more integers in a range, as a vector of int64."""
    array = _vector(values, "iu", "integers of at most 64 bits", what)
    for extreme in (array.min(), array.max()):
        integer(extreme, low, high, what)
    return frozen(array, INT64)


def reals(values: ArrayLike, dtype: DTypeLike, what: str, *, allow_zero: bool = False) -> Array:
    """One or more positive, finite numbers, as a vector of `dtype`."""
    given = _vector(values, "iuf", "numbers", what)
    with np.errstate(over="ignore"):
        array = frozen(given, dtype)
    good = np.isfinite(array) & (array >= 0 if allow_zero else array > 0)
    if not good.all():
        sign = "0 or more" if allow_zero else "positive"
        raise KernelError(
            f"{what} must be finite and {sign} as {array.dtype}, not {given[~good][0]}"
        )
    return array


def instance(value: object, kind: type, what: str) -> None:
    if not isinstance(value, kind):
        raise KernelError(f"{what} must be a {kind.__name__}, not {type(value).__name__}")


def listed(items: Iterable[Item], what: str) -> tuple[Item, ...]:
    try:
        each = iter(items)
    except TypeError:
        raise KernelError(f"{what} must be a list, not {type(items).__name__}") from None
    return tuple(each)


def check_count(count: int, channels: int, what: str) -> None:
    if count not in (1, channels):
        raise KernelError(
            f"{what} has {count} values for {channels} channels", "give one, or one per channel"
        )


def check_array(array: Array, dtypes: tuple[DType, ...], what: str) -> None:
    if not isinstance(array, np.ndarray):
        raise KernelError(f"{what} must be a NumPy array, not {type(array).__name__}")
    if array.dtype not in dtypes:
        raise KernelError(f"{what} must be {' or '.join(map(str, dtypes))}, not {array.dtype}")
    if not array.flags.aligned:
        raise KernelError(f"{what} is not aligned to its element size", "pass a .copy() of it")
    if not has_even_rows(array):
        raise KernelError(
            f"{what} has strides {array.strides} for shape {array.shape}, but the last axis "
            "must be contiguous and the rows evenly spaced",
            "use np.ascontiguousarray",
        )


def has_even_rows(array: Array) -> bool:
    """Whether it is contiguous, or a slice of that along its last axis."""
    if array.flags.c_contiguous:
        return True
    *leading, (channels, step) = zip(array.shape, array.strides, strict=True)
    if channels > 1 and step != array.itemsize:
        return False
    expected = None
    for size, stride in reversed(leading):
        if size > 1:
            if stride != expected if expected else stride < channels * array.itemsize:
                return False
            expected = size * stride
    return True


def check_output(out: Array, shape: Shape, dtype: DType) -> None:
    check_array(out, (dtype,), "out")
    if out.shape != shape:
        raise KernelError(f"out must have shape {shape}, not {out.shape}")
    if not out.flags.writeable:
        raise KernelError("out is read-only")


def check_apart(out: Array, x: Array, *, in_place: bool) -> None:
    """With `in_place`, `out` may also be the very same elements as `x`."""
    if not np.may_share_memory(out, x) or (in_place and (out is x or _coincide(out, x))):
        return
    if np.shares_memory(out, x):
        raise KernelError("out overlaps an input", "give it memory of its own")


def _coincide(a: Array, b: Array) -> bool:
    same_layout = (a.shape, a.strides, a.itemsize) == (b.shape, b.strides, b.itemsize)
    return same_layout and a.ctypes.data == b.ctypes.data


def check_threads(threads: int) -> None:
    if type(threads) is not int or threads < 1:
        integer(threads, 1, 2**31, "threads")


def operand(dtype: DTypeLike, zero_point: int) -> tuple[DType, int]:
    checked = code_type(dtype, "dtype")
    return checked, integer(zero_point, *limits(checked), f"a zero point of {checked}")


def operand_pair(
    dtypes: tuple[DTypeLike, DTypeLike], zero_points: tuple[int, int]
) -> list[tuple[DType, int]]:
    for pair, what in ((dtypes, "dtypes"), (zero_points, "zero_points")):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise KernelError(f"{what} must be a pair, one for each input, not {pair!r}")
    return list(map(operand, dtypes, zero_points))


def broadcast_shape(a: Shape, b: Shape) -> Shape:
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        raise KernelError(f"shapes {a} and {b} do not broadcast") from None

"""The functions that rules may call. Each is general; the logic of a rule lives in the rule."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qopt.graph.core import Array, Value
from qopt.graph.dims import Free, Undecided, product
from qopt.graph.protos import DTYPE_CODES, is_plain, numpy_dtype
from qopt.graph.quantized import under_pairs
from qopt.rulelang.values import (
    NEIGHBOUR_READS,
    WEIGHT_READS,
    Operator,
    bounded,
    check_count,
    check_shape,
    data,
    items,
    numbers,
    truth,
)

HELPERS: dict[str, Callable[..., Any]] = {}
CONSTANTS = {"inf": math.inf, "pi": math.pi}


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    HELPERS[function.__name__.rstrip("_")] = function
    return function


@helper
def len_(xs: Any) -> int:
    return len(data(xs))


@helper
def range_(*bounds: int) -> list[int]:
    span = range(*bounds)
    check_count(len(span))
    return list(span)


@helper
def list_(xs: Any) -> list[Any]:
    return items(xs)


@helper
def sorted_(xs: Any) -> list[Any]:
    return sorted(items(xs))


@helper
def reversed_(xs: Any) -> list[Any]:
    return items(xs)[::-1]


@helper
def zip_(*lists: Any) -> list[Any]:
    return bounded([list(row) for row in zip(*map(items, lists), strict=False)])


@helper
def enumerate_(xs: Any) -> list[Any]:
    return bounded([[index, item] for index, item in enumerate(items(xs))])


@helper
def index(xs: Any, item: Any) -> int:
    return items(xs).index(item)


@helper
def split(text: str, separator: str) -> list[str]:
    return str.split(text, separator)


def _one_number(x: Any) -> Any:
    return numbers(x).item()


@helper
def int_(x: Any) -> int:
    return int(_one_number(x))


@helper
def float_(x: Any) -> float:
    return float(_one_number(x))


def _reduction(name: str, on_list: Callable[[list[Any]], Any]) -> None:
    """As Python's on lists; over all elements, or along `axis`, on arrays."""

    def reduce(*xs: Any, axis: int | None = None) -> Any:
        subject = data(xs[0]) if len(xs) == 1 else list(xs)
        if isinstance(subject, list) and axis is None:
            return on_list(subject)
        return getattr(np, name)(numbers(subject), axis=axis)

    HELPERS[name] = reduce


def _product(xs: list[Any]) -> Any:
    if not all(isinstance(x, int | float | Free) for x in xs):
        raise TypeError("prod takes numbers")
    if sum(x.bit_length() - 1 for x in xs if isinstance(x, int)) > 4096:
        raise OverflowError("the product is too large")
    return product(xs)


_reduction("min", min)
_reduction("max", max)
_reduction("sum", sum)
_reduction("prod", _product)
_reduction("all", lambda xs: all(map(truth, xs)))
_reduction("any", lambda xs: any(map(truth, xs)))


def _elementwise(name: str) -> None:
    def apply(x: Any) -> Any:
        with np.errstate(all="ignore"):
            return getattr(np, name)(numbers(x))

    HELPERS[name] = apply


for _name in ("abs", "ceil", "exp", "floor", "isfinite", "log", "log2", "sqrt"):
    _elementwise(_name)


@helper
def gcd(a: int, b: int) -> int:
    return math.gcd(a, b)


@helper
def same(a: Any, b: Any) -> bool:
    """Known to be equal: where `==` would be undecided, this is false."""
    if isinstance(a, Value) and isinstance(b, Value):
        return under_pairs(a) is under_pairs(b)
    if isinstance(a, np.ndarray | Value) or isinstance(b, np.ndarray | Value):
        return bool(np.array_equal(numbers(a), numbers(b)))
    return bool(a == b)


@helper
def is_free(size: Any) -> bool:
    return isinstance(size, Free)


@helper
def close(x: Any, number: float, tolerance: float = 0.0) -> bool:
    """Whether `x` is a constant whose elements all equal `number`, up to their own rounding."""
    WEIGHT_READS.count += 1
    if isinstance(x, Value) and (x.const is None or not is_plain(x.dtype)):
        return False
    array = x.const if isinstance(x, Value) else numbers(x)
    assert array is not None
    if array.dtype.kind == "f" and not float(number).is_integer():
        # Sources spell such constants with seven digits or so.
        tolerance = builtins.max(tolerance, 1e-6, float(np.finfo(array.dtype).eps))
    margin = tolerance * abs(number) if math.isfinite(number) else 0

    def is_near(item: Any) -> bool:
        return bool(item == number or abs(item.item() - number) <= margin)

    if not array.size or not is_near(array.flat[0]):
        return False
    return array.size == 1 or (is_near(array.min()) and is_near(array.max()))


@helper
def array(xs: Any) -> Array:
    return numbers(xs)


@helper
def full(shape: Any, number: float) -> Array:
    return np.full(check_shape(items(shape)), _one_number(number), np.float32)


@helper
def zeros(shape: Any) -> Any:
    return full(shape, 0)


@helper
def ones(shape: Any) -> Any:
    return full(shape, 1)


@helper
def eye(size: int) -> Array:
    return np.eye(check_shape([size, size])[0], dtype=np.float32)


@helper
def reshape(x: Any, shape: Any) -> Array:
    return numbers(x).reshape(items(shape))


@helper
def transpose(x: Any, perm: Any = None) -> Array:
    return numbers(x).transpose(perm)


@helper
def concatenate(xs: Any, axis: int = 0) -> Array:
    arrays = [numbers(x) for x in items(xs)]
    check_shape([sum(part.size for part in arrays)])
    return np.concatenate(arrays, axis)


@helper
def pad(x: Any, before: Any, after: Any) -> Array:
    """Zeros around each axis."""
    widths = list(zip(items(before), items(after), strict=True))
    check_shape(size + a + b for size, (a, b) in zip(numbers(x).shape, widths, strict=True))
    return np.pad(numbers(x), widths)


@helper
def repeat(x: Any, count: int, axis: int) -> Array:
    check_shape([numbers(x).size, count])
    return np.repeat(numbers(x), count, axis)


@helper
def broadcast_to(x: Any, shape: Any) -> Array:
    return np.broadcast_to(numbers(x), check_shape(items(shape)))


@helper
def broadcast_shape(a: Any, b: Any) -> list[Any]:
    a, b = items(a), items(b)
    a, b = [1] * (len(b) - len(a)) + a, [1] * (len(a) - len(b)) + b
    pairs = list(zip(a, b, strict=True))
    if any(1 not in pair and pair[0] != pair[1] and Free in map(type, pair) for pair in pairs):
        raise Undecided
    return [n if m == 1 else m for m, n in pairs]


@helper
def where(condition: Any, a: Any, b: Any) -> Array:
    arrays = [numbers(x) for x in (condition, a, b)]
    check_shape(np.broadcast_shapes(*(part.shape for part in arrays)))
    return np.where(*arrays)


@helper
def cast(x: Any, dtype: str) -> Array:
    return numbers(x).astype(numpy_dtype(DTYPE_CODES[dtype]))


@helper
def holds(wide: str, narrow: str) -> bool:
    """Whether every value of the type `narrow` is exactly a value of the type `wide`."""
    if not all(is_plain(DTYPE_CODES.get(name, 0)) for name in (wide, narrow)):
        return False
    a, b = np.dtype(wide), np.dtype(narrow)
    # NumPy calls int64 to float64 safe, though it rounds.
    return bool(np.can_cast(b, a)) and not (b.kind in "iu" and b.itemsize == 8 and a != b)


@helper
def output_index(x: Value) -> int:
    """Which of its operator's outputs `x` is, counting those that the node leaves out."""
    if not isinstance(x, Value) or x.producer is None:
        raise TypeError("output_index takes the result of an operator")
    return x.producer.outputs.index(x)


@helper
def upstream(x: Value, through: Operator, inner: bool = False) -> list[Value]:
    """The tensors that `x` is computed from by the given operators; with `inner`, all between."""
    NEIGHBOUR_READS.count += 1
    seen, pending, sources = {x}, [x], []
    while pending:
        value = under_pairs(pending.pop())
        if value.producer is None or value.producer.kind not in through.names:
            sources.append(value)
            continue
        sources += [value] if inner else []
        pending += [read for read in dict.fromkeys(value.producer.reads) if read not in seen]
        seen.update(value.producer.reads)
    return sources

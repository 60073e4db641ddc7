"""What rules compute with, and the limits that keep a rule's time and memory bounded."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qopt.graph.core import QUANTIZE, Array, Graph, Node, Value
from qopt.graph.cost import elements
from qopt.graph.dims import Free, Undecided, product, show_shape
from qopt.graph.protos import FLOATS, attribute_values, dtype_name, is_plain
from qopt.graph.quantized import integer_type, leaves_graph, readers_past_pairs, under_pairs
from qopt.graph.schemas import input_names
from qopt.rulelang.outcomes import Declined, Reason

MOST_ITEMS = 1 << 20
MOST_ELEMENTS = 1 << 28
_NEAREST = 16  # a residual stream would otherwise be walked to its end for every match
_MIXES_ELEMENTS = re.compile("Conv|MatMul|Gemm|Einsum|Pool|Reduce|Norm|Softmax|Arg|TopK|Shape|Size")


@dataclass(frozen=True)
class Operator:
    """One ONNX operator, or several joined by `|`. ANY stands for all of them."""

    names: frozenset[str]

    def __or__(self, other: Operator) -> Operator:
        return Operator(self.names | other.names)

    def __contains__(self, other: object) -> bool:
        return isinstance(other, Operator) and other.names <= self.names

    def __str__(self) -> str:
        return " | ".join(sorted(self.names))


ANY = "ANY"


class Version(str):
    """Compares with strings number by number, so that "9.2" comes before "10.0"."""

    @staticmethod
    def key(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)]

    def __lt__(self, other: str) -> bool:
        return self.key(self) < self.key(other)

    def __le__(self, other: str) -> bool:
        return self.key(self) <= self.key(other)

    def __gt__(self, other: str) -> bool:
        return self.key(self) > self.key(other)

    def __ge__(self, other: str) -> bool:
        return self.key(self) >= self.key(other)


class _Reads:
    count = 0


# Counts every look at a constant's numbers. A verdict that took none holds for any weights.
WEIGHT_READS = _Reads()
# Counts every look at the nodes outside a match.
NEIGHBOUR_READS = _Reads()


def reads_beyond_forms() -> int:
    """While this stays the same, what a rule finds holds for all matches of the same forms."""
    return WEIGHT_READS.count + NEIGHBOUR_READS.count


def data(item: Any) -> Any:
    """The array of a constant tensor; anything else as it is."""
    if not isinstance(item, Value):
        return item
    WEIGHT_READS.count += 1
    if item.const is None or not is_plain(item.dtype):
        state = "quantized" if item.is_weight else "computed at run time"
        state = state if item.const is None else dtype_name(item.dtype)
        raise Declined(Reason("a plain constant", f"{item.name!r} is {state}"))
    # Sums on weights are done in float32 and rounded once, when the node is built.
    return item.const.astype(np.float32) if item.const.dtype == np.float16 else item.const


def numbers(item: Any) -> Array:
    array = np.asarray(data(item))
    if array.dtype.kind not in "biuf":
        if has_free(item):
            raise Undecided
        raise TypeError(f"{show(item)} is not made of numbers")
    return array


def plain(result: Any) -> Any:
    """NumPy's scalars as Python's, so that shapes and attributes hold ordinary numbers."""
    scalar = isinstance(result, np.generic) or (isinstance(result, np.ndarray) and not result.ndim)
    return result.item() if scalar else result


def items(collection: Any) -> list[Any]:
    collection = data(collection)
    if isinstance(collection, np.ndarray):
        check_count(len(collection))
        return collection.tolist() if collection.ndim == 1 else list(collection)
    if not isinstance(collection, list | str):
        raise TypeError(f"{show(collection)} is not a list")
    return list(collection)


def check_count(count: int) -> None:
    if count > MOST_ITEMS:
        raise Declined(Reason(f"lists of at most {MOST_ITEMS:,} items", f"{count:,}"))


def check_shape(shape: Iterable[Any]) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in shape)
    if math.prod(sizes) > MOST_ELEMENTS:
        raise Declined(
            Reason(f"constants of at most {MOST_ELEMENTS:,} elements", show(list(sizes)))
        )
    return sizes


def bounded(result: list[Any]) -> list[Any]:
    """Count through nested lists too: doubling one sixty times takes no memory, only time."""
    if len(result) <= MOST_ITEMS and list not in map(type, result):
        return result
    count, pending = 0, [result]
    while pending:
        part = pending.pop()
        count += len(part)
        check_count(count)
        pending += [item for item in part if isinstance(item, list)]
    return result


def has_free(item: Any) -> bool:
    return isinstance(item, Free) or (isinstance(item, list) and any(map(has_free, item)))


def equal(a: Any, b: Any) -> Any:
    """`==`, undecided where the answer rests on a free dimension."""
    if type(a) is type(b) and isinstance(a, int | str):
        return a == b
    if a is None or b is None or (isinstance(a, Value) and isinstance(b, Value)):
        return a is b
    a, b = data(a), data(b)
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        check_shape(np.broadcast_shapes(np.shape(a), np.shape(b)))
        return plain(numbers(a) == numbers(b))
    if a == b:
        return True
    if _may_be_equal(a, b):
        raise Undecided
    return False


def _may_be_equal(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_may_be_equal, a, b))
    return isinstance(a, Free) or isinstance(b, Free) or bool(a == b)


def contains(collection: Any, item: Any) -> bool:
    if isinstance(collection, Operator | str | dict):
        return item in collection
    choices = items(collection)
    return item in choices or any(equal(item, choice) for choice in choices)


def truth(item: Any) -> bool:
    if isinstance(item, np.ndarray) and item.size != 1:
        raise TypeError("an array is neither true nor false; use all(...) or any(...)")
    return bool(item)


def show(item: Any) -> str:
    if isinstance(item, Value):
        return f"{dtype_name(item.dtype)}{show_shape(item.shape)}"
    if isinstance(item, np.ndarray):
        return show(item.tolist()) if item.size <= 8 else f"an array {show_shape(item.shape)}"
    if isinstance(item, list):
        return "[" + ", ".join(map(show, item[:12])) + (", ...]" if len(item) > 12 else "]")
    return f"{item:g}" if isinstance(item, float) else str(item)


def _shape(tensor: Value) -> list[Any]:
    if tensor.shape is None:
        raise Undecided
    return list(tensor.shape)


def _maker(tensor: Value) -> Operator | None:
    node = under_pairs(tensor).producer
    return Operator(frozenset([node.kind])) if node else None


def _written(tensor: Value, graph: Graph) -> list[str]:
    node = under_pairs(tensor).producer
    if node is None or node.domain:
        return []
    inputs = zip(input_names(node.op, graph.opset), node.inputs, strict=False)
    return [*(name for name, value in inputs if value is not None), *attribute_values(node)]


def _downstream(tensor: Value, graph: Graph) -> list[Value]:
    found = {tensor: None}
    pending = deque(found)
    while pending and len(found) <= _NEAREST:
        for reader in readers_past_pairs(graph, pending.popleft()):
            if reader.kind != QUANTIZE and not _MIXES_ELEMENTS.search(reader.kind):
                pending.extend(value for value in reader.results if value not in found)
                found.update(dict.fromkeys(reader.results))
    return list(found)[1:]


# Attributes of a tensor. Numbers, lists and arrays have them too, as constants would.
ATTRIBUTES: dict[str, Callable[[Value, Graph], Any]] = {
    "shape": lambda t, _: _shape(t),
    "rank": lambda t, _: len(_shape(t)),
    "size": lambda t, _: elements(t) if t.is_fixed else product(_shape(t)),
    "dtype": lambda t, _: dtype_name(t.dtype),
    "value": lambda t, _: data(t),
    "is_const": lambda t, _: t.is_weight,
    "is_fixed": lambda t, _: t.is_fixed,
    "is_float": lambda t, _: t.dtype in FLOATS,
    "is_input": lambda t, _: under_pairs(t).is_input,
    "is_output": lambda t, g: leaves_graph(g, t),
    "op": lambda t, _: _maker(t),
    "inputs": lambda t, _: node.reads if (node := under_pairs(t).producer) else [],
    "written": _written,
    "readers": lambda t, g: [Operator(frozenset([n.kind])) for n in readers_past_pairs(g, t)],
    "downstream": _downstream,
    "quantized": lambda t, g: dtype_name(code) if (code := integer_type(g, t)) else None,
}
SUBGRAPH = "subgraph"  # one more, which only @warn rules can ask for
# Those that a tensor's type and its own storage settle. Any other may read its neighbours.
ABOUT_ITSELF = ("shape", "rank", "size", "dtype", "value", "is_const", "is_fixed", "is_float")


def looks_around(item: Any, name: str, graph: Graph, matched: tuple[Node, ...]) -> bool:
    """For an attribute that is not ABOUT_ITSELF, whether it takes more than the matched forms."""
    if name in ("op", "written"):
        return getattr(item, "producer", None) not in matched
    return graph.has_pairs or name not in ("is_input", "quantized")


def attribute(subject: Any, name: str, graph: Graph) -> Any:
    if not isinstance(subject, Value):
        if subject is None:
            raise TypeError(f"an absent operand has no {name}; test it with `is None` first")
        if name == "is_const":
            return True
        subject = Value.of("", numbers(subject))
    return ATTRIBUTES[name](subject, graph)

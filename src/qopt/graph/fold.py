"""Decide which nodes may be computed ahead of time, and compute them."""

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Array, Node
from qopt.graph.cost import elements
from qopt.graph.protos import is_plain
from qopt.graph.runtime import evaluate

# Elements that a folded result may have beyond its inputs, so that a model stays about its size.
MOST_GROWTH = 1 << 19
_RANDOM = frozenset(
    {"Bernoulli", "Multinomial"}
    | {f"Random{law}{like}" for law in ("Normal", "Uniform") for like in ("", "Like")}
)
CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})


def is_random(node: Node) -> bool:
    if node.kind == "Dropout":
        training = node.inputs[2] if len(node.inputs) > 2 else None
        return training is not None and (training.const is None or bool(training.const.any()))
    return node.kind in _RANDOM


def is_pure(node: Node) -> bool:
    """Whether equal inputs are known to give equal results."""
    return not (node.domain or node.kind in CONTROL_FLOW or is_random(node))


def is_foldable(node: Node) -> bool:
    # Folding Q or DQ would throw the quantization away.
    return is_pure(node) and node.kind not in (QUANTIZE, DEQUANTIZE)


def folded(node: Node, opset: int, most_growth: int = MOST_GROWTH) -> list[Array] | None:
    """The results of a node whose inputs are all constant, unless they are far larger."""
    if any(value.const is None for value in node.reads) or not is_foldable(node):
        return None
    if not all(is_plain(value.dtype) for value in node.results):
        return None
    arrays = [value.const if value else None for value in node.inputs]
    room = most_growth + sum(array.size for array in arrays if array is not None)
    if sum(elements(value) for value in node.results) > room:
        return None
    results = evaluate(node, arrays, opset)
    return results if results and sum(array.size for array in results) <= room else None

"""What a node costs: multiply-accumulates, and elements written."""

import math

from qopt.graph.core import Node, Value
from qopt.graph.protos import attribute_values
from qopt.graph.traits import RESHAPES


def _dims(value: Value) -> list[int]:
    """Free dimensions count as 1, which keeps costs comparable with one another."""
    return [dim if isinstance(dim, int) else 1 for dim in value.shape or ()]


def elements(value: Value) -> int:
    return math.prod(value.shape if value.is_fixed else _dims(value))  # type: ignore[arg-type]


def macs(node: Node) -> int:
    kind = node.kind
    if kind in ("Conv", "DeformConv", "ConvInteger"):
        return elements(node.results[0]) * math.prod(_dims(node.reads[1])[1:])
    if kind == "QLinearConv":
        return elements(node.results[0]) * math.prod(_dims(node.reads[3])[1:])
    if kind == "ConvTranspose":
        return elements(node.reads[0]) * math.prod(_dims(node.reads[1])[1:])
    if kind in ("MatMul", "MatMulInteger", "QLinearMatMul"):
        return elements(node.results[0]) * math.prod(_dims(node.reads[0])[-1:])
    if kind == "Gemm":
        return elements(node.reads[0]) * math.prod(_dims(node.results[0])[-1:])
    if kind == "Einsum" and len(node.inputs) > 1:
        return _einsum_macs(node)
    if kind in ("RNN", "GRU", "LSTM"):
        steps = math.prod(_dims(node.reads[0])[:2])
        return steps * (elements(node.reads[1]) + elements(node.reads[2]))
    if kind == "Attention":
        keys = math.prod(_dims(node.reads[1])[-2:-1])
        return keys * (elements(node.reads[0]) + elements(node.results[0]))
    return 0


def _einsum_macs(node: Node) -> int:
    terms = attribute_values(node)["equation"].replace(" ", "").split("->")[0].split(",")
    sizes: dict[str, int] = {}
    for term, value in zip(terms, node.reads, strict=False):
        dims = _dims(value)
        head, _, tail = term.partition("...")
        sizes.update(zip(head, dims, strict=False))
        sizes.update(zip(tail[::-1], dims[::-1], strict=False))
        batch = math.prod(dims[len(head) : len(dims) - len(tail)])
        sizes["..."] = max(sizes.get("...", 1), batch)
    return math.prod(sizes.values())


def moved(node: Node) -> int:
    return 0 if node.kind in RESHAPES else sum(map(elements, node.results))

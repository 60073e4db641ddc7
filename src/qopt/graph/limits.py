"""Refuse a model that no machine could run, or whose weights are broken. See docs/limits.md."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import onnx

from qopt.errors import QoptError
from qopt.graph.core import Array, Node, Value
from qopt.graph.cost import elements
from qopt.graph.dims import show_shape
from qopt.graph.mapping import release
from qopt.graph.protos import FLOATS, with_nested
from qopt.graph.traits import WEIGHTED

MOST_ELEMENTS = 1 << 36
MOST_NODES = 2_000_000
_DEEPEST_BODIES = 31  # protobuf reads 100 levels, and each body takes three


def check_size(value: Value) -> None:
    if elements(value) > MOST_ELEMENTS:
        raise QoptError(
            f"{value.name!r} has shape {show_shape(value.shape)}, which is over the limit of "
            f"{MOST_ELEMENTS:,} elements",
            "check --shape, or export the model with smaller inputs",
        )


def check_weights(nodes: Iterable[Node]) -> None:
    """Elsewhere a NaN may be meant, as in a Where that marks missing values."""
    pending = [value for node in nodes if node.kind in WEIGHTED for value in node.reads]
    pending = [value for value in dict.fromkeys(pending) if value.is_weight]
    for value in pending:
        if value.producer is not None:
            pending += value.producer.reads
        elif value.dtype in FLOATS and value.const is not None and _holds_nan(value.const):
            raise QoptError(
                f"the weights {value.name!r} hold NaN",
                "export the model again, from a checkpoint whose training did not diverge",
            )


def _holds_nan(weights: Array) -> bool:
    with np.errstate(invalid="ignore"):
        least = weights.min() if weights.size else 0
    release(weights)
    return bool(least != least)


def check_inlined_size(model: onnx.ModelProto) -> None:
    """Forty functions that each call the next twice would inline to a million million nodes."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def count(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(size((node.domain, node.op_type, node.overload)) for node in with_nested(nodes))

    @cache
    def size(key: tuple[str, str, str]) -> int:
        return max(count(functions[key].node), 1) if key in functions else 1

    try:
        problem = f"unfold to over {MOST_NODES:,} nodes" * (count(model.graph.node) > MOST_NODES)
    except RecursionError:
        problem = "call themselves, or nest too deeply"
    if problem:
        raise QoptError(f"the model's functions {problem}", "export it without functions")


def body_depth(graph: onnx.GraphProto) -> int:
    depth, graphs = 0, [graph]
    while graphs := [
        attribute.g
        for outer in graphs
        for node in outer.node
        if node.op_type in ("If", "Loop", "Scan", "SequenceMap")
        for attribute in node.attribute
        if attribute.HasField("g")
    ]:
        depth += 1
    return depth


def refuse_deep_nesting(depth: int, model: str) -> None:
    if depth > _DEEPEST_BODIES:
        raise QoptError(
            f"{model} has If, Loop or Scan bodies nested {depth} deep, and protobuf reads at most "
            f"{_DEEPEST_BODIES}",
            "export it with less nesting, as by tracing it with fixed conditions",
        )

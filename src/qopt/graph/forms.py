"""Tell which nodes are alike, so that what is found out about one serves for all.

Models repeat their layers. A node's form is all of it but its names, its neighbours and the
numbers in its weights. Its context is its form with those of the nodes that feed it.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any

from qopt.graph.core import CONTEXT, Graph, Node, Value
from qopt.graph.quantized import under_pairs
from qopt.graph.schemas import signature

_FORM = "form"
_is_input = attrgetter("is_input")


@dataclass(eq=False, slots=True)
class Form:
    """A graph has one of these for each form and each context, so they compare by identity."""

    outline: int  # the same in any opset, and whether or not it reads the model's inputs
    is_fixed: bool  # whether all of the node's tensors are
    memo: dict[Hashable, Any] = field(default_factory=dict)


def form_of(graph: Graph, node: Node) -> Form:
    form: Form | None = node.memo.get(_FORM)
    if form is None:
        outline = _outline(node, graph.has_pairs)
        captures = [value.is_fixed for value in node.captures] if node.captures else ()
        # A target's patterns take two pairs on one tensor for that tensor twice.
        sources = tuple(_repeats([under_pairs(v) for v in node.reads])) if graph.has_pairs else None
        key = outline, graph.opset, sources, *map(_is_input, node.reads), *captures
        form = graph.forms.get(key)
        if form is None:
            is_fixed = all(value.is_fixed for value in node.reads + node.results)
            form = graph.forms[key] = Form(
                graph.forms.setdefault(outline, len(graph.forms)), is_fixed
            )
        # Behind a Q/DQ pair, a tensor becomes a weight by changes that are nodes away.
        if not graph.has_pairs:
            node.memo[_FORM] = form
    return form


def context_of(graph: Graph, node: Node) -> Form:
    """For a graph without Q/DQ pairs, which a pattern may see through."""
    context: Form | None = node.memo.get(CONTEXT)
    if context is None:
        form, tensors = form_of(graph, node), list(node.reads)
        feeders: list[Form | None] = []
        for value in node.reads:
            if value.producer is None:
                feeders.append(None)
            else:
                feeders.append(form_of(graph, value.producer))
                tensors += value.producer.reads
        key = form, *feeders, *_repeats(tensors)
        context = graph.forms.get(key)
        if context is None:
            context = graph.forms[key] = Form(form.outline, form.is_fixed)
        node.memo[CONTEXT] = context
    return context


def _repeats(tensors: list[Value]) -> Iterable[int]:
    """Tells which of the tensors are one and the same, if any are."""
    if len(set(tensors)) == len(tensors):
        return ()
    return map(dict(zip(tensors, count())).__getitem__, tensors)


def _outline(node: Node, has_pairs: bool) -> Hashable:
    named = signature(node.kind)
    parts: list[Hashable] = []
    has_settings = named is not None and bool(named.settings)
    first_seen: dict[Value, int] = {}
    for position, value in enumerate(node.inputs):
        if value is None:
            parts.append(None)
            continue
        stored: Hashable
        if value.const is None:
            stored = "quantized" if has_pairs and value.is_weight else None
        else:
            stored = value.const.tobytes() if has_settings and position else "constant"
        parts.append((value.dtype, value.shape, stored, first_seen.setdefault(value, position)))
    results = [value and (value.dtype, value.shape) for value in node.outputs]
    return node.kind, node.attributes, tuple(parts), tuple(results)

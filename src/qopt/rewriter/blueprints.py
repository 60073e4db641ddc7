"""Match and evaluate a rule once for each context, and copy the outcome at every other.

A blueprint is only drawn where the rule and the builder saw nothing but forms. Following it
then gives the very nodes, constants and names that the rule would give.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from qopt.graph.build import Builder, Built, Named
from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.dims import Shape
from qopt.graph.forms import context_of
from qopt.graph.protos import FLOATS
from qopt.graph.runtime import evaluate
from qopt.graph.shapes import SHAPED_BY_FLOATS
from qopt.graph.spelling import Unbuildable
from qopt.graph.traits import RESHAPES
from qopt.rulelang.frame import Frame
from qopt.rulelang.matcher import Match, Matcher
from qopt.rulelang.rule import Rule
from qopt.rulelang.values import reads_beyond_forms

_MOST_MATCHES = 8  # at one root; a pattern of many commutative operators has no end of them

# A place is an index into the tensors of the match, which the new ones follow as they are made.
Places = dict[Value, int]


class _Constant(NamedTuple):
    word: str
    dtype: int
    array: Array


class _Operation(NamedTuple):
    op: str
    attributes: tuple[bytes, ...]
    inputs: list[int | None]
    types: list[tuple[int, Shape]]
    is_folded: bool  # from weights of the match, so anew each time


class _Blueprint(NamedTuple):
    steps: list[_Constant | _Operation]
    returned: int | list[int]


class _Unlike(Exception):
    """Matches of the same forms may differ in this."""


@dataclass(slots=True)
class _Precedent:
    """A match that a rule has in every context of one kind."""

    index: int  # among the rule's matches there
    feeders: list[int]  # which inputs of the root its other nodes compute
    blueprint: _Blueprint | None = None


@dataclass(slots=True)
class Site:
    """Where a rule matches. With a precedent, the match itself is only made if it is needed."""

    nodes: tuple[Node, ...]  # the root first
    match: Match | None = None
    precedent: _Precedent | None = None


class Blueprints:
    def __init__(self, graph: Graph, chip: dict[str, Any]) -> None:
        self._graph, self._chip = graph, chip
        self._matcher = Matcher(graph)

    def sites(self, rule: Rule, root: Node) -> Iterable[Site]:
        if not rule.fits_a_context(self._graph):
            return self._matched(rule, root)
        memo = context_of(self._graph, root).memo
        if (precedents := memo.get((self, rule))) is not None:
            return [Site(_nodes_of(known, root), None, known) for known in precedents]
        reads, matched = reads_beyond_forms(), iter(self._matched(rule, root))
        sites = list(islice(matched, _MOST_MATCHES))
        if len(sites) < _MOST_MATCHES and reads == reads_beyond_forms():
            producers = [value.producer for value in root.reads]
            for index, site in enumerate(sites):
                site.precedent = _Precedent(index, list(map(producers.index, site.nodes[1:])))
            memo[self, rule] = [site.precedent for site in sites]
        return chain(sites, matched)

    def _matched(self, rule: Rule, root: Node) -> Iterable[Site]:
        return (Site(match.nodes, match) for match in self._matcher.matches(rule.pattern, root))

    def evaluate(self, rule: Rule, site: Site, builder: Builder) -> Any:
        """What the rule returns at the site. Its new nodes go to the builder, which is empty."""
        tensors = list(dict.fromkeys([v for n in site.nodes for v in n.reads + n.results]))
        # Inference reads the numbers that are known of a tensor, and they are no part of a form.
        precedent = None if [v for v in tensors if v.known is not None] else site.precedent
        if precedent and precedent.blueprint:
            return _follow(precedent.blueprint, tensors, builder)
        match, reads = self._match(rule, site), reads_beyond_forms()
        returned = rule.evaluate(match, Frame(self._graph, self._chip, builder, matched=site.nodes))
        if precedent and reads == reads_beyond_forms():
            with suppress(_Unlike):
                places = {value: place for place, value in enumerate(tensors)}
                precedent.blueprint = _draw(builder, returned, places)
        return returned

    def _match(self, rule: Rule, site: Site) -> Match:
        if site.match is not None:
            return site.match
        assert site.precedent is not None
        matches = self._matcher.matches(rule.pattern, site.nodes[0])
        return next(islice(matches, site.precedent.index, None))


def _nodes_of(precedent: _Precedent, root: Node) -> tuple[Node, ...]:
    if not precedent.feeders:
        return (root,)
    return root, *filter(None, [root.reads[at].producer for at in precedent.feeders])


def _place(value: Any, places: Places) -> int:
    if not isinstance(value, Value) or value not in places:
        raise _Unlike
    return places[value]


def _draw(builder: Builder, returned: Any, places: Places) -> _Blueprint:
    weights = {value for value in places if value.const is not None}  # and what comes of them
    steps: list[_Constant | _Operation] = []
    for entry in builder.log:
        if isinstance(entry, Named):
            made, word = [entry.value], entry.word
        else:
            _refuse_if_numbers_matter(entry, weights)
            made, word = entry.results, entry.node.op
        is_constant = made[0].const is not None
        if isinstance(entry, Built) and not (is_constant and weights.isdisjoint(entry.node.reads)):
            inputs = [_place(value, places) if value else None for value in entry.node.inputs]
            types = [(value.dtype, value.shape or ()) for value in made]
            steps.append(_Operation(word, entry.node.attributes, inputs, types, is_constant))
            weights.update(made if is_constant else ())
        else:
            steps += [_Constant(word, v.dtype, v.const) for v in made if v.const is not None]
        for value in made:
            places[value] = len(places)
    if isinstance(returned, list) and returned:
        return _Blueprint(steps, [_place(value, places) for value in returned])
    return _Blueprint(steps, _place(returned, places))


def _refuse_if_numbers_matter(built: Built, weights: set[Value]) -> None:
    """A weight may only pass through, or be computed with. Integers can settle a shape."""
    node = built.node
    given = [part for item in built.given for part in (item if type(item) is list else [item])]
    for value in weights.intersection(part for part in given if isinstance(part, Value)):
        became_setting = sum(part is value for part in given) > node.reads.count(value)
        if value.dtype not in FLOATS or node.kind in SHAPED_BY_FLOATS or became_setting:
            raise _Unlike
    # A new free dimension is named for its tensor.
    if not all(v.is_fixed for v in node.results) or any(v.known is not None for v in built.results):
        raise _Unlike


def _follow(blueprint: _Blueprint, tensors: list[Value], builder: Builder) -> Any:
    fresh_name, near = builder.graph.fresh_name, builder.near
    for step in blueprint.steps:
        if isinstance(step, _Constant):
            name = fresh_name(near, step.word)
            tensors.append(Value(name, step.dtype, step.array.shape, step.array))
            continue
        inputs = [None if place is None else tensors[place] for place in step.inputs]
        results = [Value(fresh_name(near, step.op), dtype, shape) for dtype, shape in step.types]
        node = Node(step.op, tuple(inputs), tuple(results), step.attributes)
        if step.is_folded:
            _compute(node, builder.opset)
        else:
            builder.keep(node)
        tensors += results
    returned = blueprint.returned
    return tensors[returned] if isinstance(returned, int) else [tensors[at] for at in returned]


def _compute(node: Node, opset: int) -> None:
    arrays = [value.const if value else None for value in node.inputs]
    if node.kind in RESHAPES and arrays[0] is not None:
        node.results[0].const = arrays[0].reshape(node.results[0].shape)
        return
    results = evaluate(node, arrays, opset)
    if results is None:
        raise Unbuildable(f"weights on which onnxruntime runs a {node.op}")
    for value, array in zip(node.results, results, strict=True):
        value.const = array

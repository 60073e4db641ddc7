"""Match a pattern against the graph, from its root towards the inputs.

A match whose structure fits but whose operands do not is still reported, with
the reason, since that is the answer to "why did my rule not fire?".
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qopt.graph.core import Graph, Node, Value
from qopt.graph.operands import Operands, read
from qopt.graph.quantized import under_pairs
from qopt.graph.schemas import signature
from qopt.rulelang.helpers import close
from qopt.rulelang.outcomes import Reason
from qopt.rulelang.patterns import WILDCARD, Call, Either, Literal, Part, Pattern, Variable, calls
from qopt.rulelang.values import ANY, WEIGHT_READS, show

_COMMUTATIVE = frozenset({"Add", "And", "Equal", "Max", "Mean", "Min", "Mul", "Or", "Sum", "Xor"})


class Match(NamedTuple):
    bindings: dict[str, Any]
    nodes: tuple[Node, ...]  # the root first
    miss: Reason | None = None

    def bind(self, name: str, value: Any) -> "Match":
        return Match({**self.bindings, name: value}, self.nodes, self.miss)

    def missing(self, needs: str, found: str = "") -> "Match":
        return self if self.miss else Match(self.bindings, self.nodes, Reason(needs, found))


class Matcher:
    """With `judging`, patterns see through Q/DQ pairs, as a chip's compiler does."""

    def __init__(self, graph: Graph, judging: bool = False) -> None:
        self.graph = graph
        self.judging = judging

    def matches(self, root: Part, node: Node) -> Iterator[Match]:
        for call in calls(root):
            result = next(iter(node.results), None) if ANY in call.ops else _result_of(node)
            yield from self._node(call, node, Match({root.name: result}, ()))

    def _tensor(self, pattern: Pattern, item: Any, match: Match) -> Iterator[Match]:
        if isinstance(pattern, Variable):
            if pattern.name not in match.bindings:
                yield match if pattern.name == WILDCARD else match.bind(pattern.name, item)
            elif self._same(match.bindings[pattern.name], item):
                yield match
        elif isinstance(pattern, Call):
            if node := self._producer(item):
                yield from self._node(pattern, node, match)
        elif isinstance(pattern, Literal):
            if self._is_literal(item, pattern.value):
                yield match
        elif isinstance(pattern, Either):
            for option in pattern.options:
                yield from self._tensor(option, item, match)
        else:
            yield from self._part(pattern, item, match)

    def _part(self, part: Part, item: Any, match: Match) -> Iterator[Match]:
        whole = item
        if part.index is not None:
            node = self._producer(item)
            if node is None or node.outputs[part.index : part.index + 1] != (self._seen(item),):
                return
            whole = node.results
        if part.name not in match.bindings:
            yield from self._tensor(part.pattern, item, match.bind(part.name, whole))
        elif self._same(match.bindings[part.name], whole):
            yield match

    def _seen(self, value: Value) -> Value:
        return under_pairs(value) if self.judging else value

    def _producer(self, item: Any) -> Node | None:
        if not isinstance(item, Value):
            return None
        value = self._seen(item)
        node = value.producer
        if node is None or node.outputs[0] is value:
            return node
        return node if isinstance(_result_of(node), list) else None

    def _same(self, a: Any, b: Any) -> bool:
        if not isinstance(a, Value) or not isinstance(b, Value):
            return bool(a == b)
        if a.const is not None and b.const is not None and a is not b:
            WEIGHT_READS.count += 1
            return a.dtype == b.dtype and np.array_equal(a.const, b.const)
        return self._seen(a) is self._seen(b)

    def _is_literal(self, item: Any, literal: Any) -> bool:
        if item is None or literal is None:
            return item is literal
        WEIGHT_READS.count += 1
        if isinstance(literal, list):
            given = item.const if isinstance(item, Value) else item
            return given is not None and np.array_equal(given, literal)
        if self.judging and isinstance(item, Value) and item.const is None and item.is_weight:
            return _dequantizes_to(item, literal)
        return bool(close(item, literal))

    def _node(self, call: Call, node: Node, match: Match) -> Iterator[Match]:
        if ANY in call.ops:
            assert call.more is not None
            given = [value for value in node.inputs if value]
            found = match._replace(nodes=(*match.nodes, node)).bind(
                call.more, given[len(call.inputs) :]
            )
            if len(given) >= len(call.inputs):
                yield from self._inputs(call.inputs, given, found.bind(str(call.rest), {}))
            return
        if node.kind not in call.ops:
            return
        operands, named = read(node, self.graph.opset), signature(node.kind)
        if operands is None or named is None:
            return
        operand_list = [operands.values[name] for name in named.inputs]
        given = [*operand_list[:-1], *operand_list[-1]] if named.variadic else operand_list
        spare = len(given) - len(call.inputs)
        if named.variadic and (spare < 0 or (spare and not call.more)):
            return
        if node not in match.nodes:
            match = Match(match.bindings, (*match.nodes, node), match.miss)
        orders = [given]
        if node.kind in _COMMUTATIVE and len(given) == len(call.inputs) == 2:
            orders += [given[::-1]] if given[0] is not given[1] else []
        positional = named.inputs if call.more else named.inputs[: len(call.inputs)]
        for order in orders:
            for found in self._inputs(call.inputs, order, match):
                if call.more:
                    found = found.bind(call.more, order[len(call.inputs) :])
                found = self._operands(call, node, operands, positional, found)
                yield found if named.several_results else self._sole_result(node, found)

    def _inputs(
        self, patterns: tuple[Pattern, ...], given: list[Any], match: Match
    ) -> Iterator[Match]:
        if not patterns:
            yield match
            return
        for found in self._tensor(patterns[0], given[0], match):
            yield from self._inputs(patterns[1:], given[1:], found)

    def _operands(
        self, call: Call, node: Node, operands: Operands, positional: tuple[str, ...], match: Match
    ) -> Match:
        named = signature(node.kind)
        assert named is not None
        others = {name: value for name, value in operands.values.items() if name not in positional}
        for name, pattern in call.keywords:
            value = others.pop(name, None)
            if isinstance(value, Value) and name in named.settings:
                match = match.missing(f"constant {name}", f"{value.name!r} is computed at run time")
            elif isinstance(pattern, Literal):
                if not _holds(operands, name, value, pattern.value):
                    match = match.missing(f"{name} = {show(pattern.value)}", show(value))
            elif pattern.name not in match.bindings:
                match = match if pattern.name == WILDCARD else match.bind(pattern.name, value)
            elif not self._same(earlier := match.bindings[pattern.name], value):
                match = match.missing(f"{name} = {show(earlier)} throughout", show(value))
        if call.rest:
            return match.bind(call.rest, {k: v for k, v in others.items() if v is not None})
        for name, value in others.items():
            if not operands.is_default(name):
                default = operands.defaults.get(name)
                needs = f"no {name}" if default is None else f"{name} = {show(default)}"
                return match.missing(needs, show(value))
        return match

    def _sole_result(self, node: Node, match: Match) -> Match:
        for value in node.outputs[1:]:
            if value is not None and self.graph.is_used(value):
                return match.missing(f"{node.op} with one output", f"{value.name!r} is used too")
        return match


def _result_of(node: Node) -> Any:
    named = signature(node.kind)
    return node.results if named and named.several_results else next(iter(node.results), None)


def _holds(operands: Operands, name: str, value: Any, literal: Any) -> bool:
    if name in ("axis", "axes"):
        literal = operands.from_front(literal)
    if isinstance(value, float) and isinstance(literal, int | float):
        return bool(close(value, literal))
    return not isinstance(value, np.ndarray) and bool(value == literal)


def _dequantizes_to(weight: Value, number: float) -> bool:
    """Whether a quantized constant is `number` to within one step."""
    source = under_pairs(weight)
    if source is not weight:
        return bool(close(source, number))
    assert weight.producer is not None
    codes, scale, *zero = (value.const for value in weight.producer.reads)
    if codes is None or scale is None or scale.size != 1 or any(z is None for z in zero):
        return False
    real = (codes.astype(np.float64) - sum(z.item() for z in zero if z is not None)) * scale.item()
    return bool(np.all(np.abs(real - number) <= abs(scale.item())))

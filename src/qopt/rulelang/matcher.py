"""Match a pattern against the graph, from its root towards the inputs.

A match whose structure fits but whose operands do not is still reported, with
the reason, since that is the answer to "why did my rule not fire?".
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from qopt.graph.core import Graph, Node, Value
from qopt.graph.operands import Operands, read
from qopt.graph.quantized import under_pairs
from qopt.graph.schemas import Signature, signature
from qopt.rulelang.helpers import close
from qopt.rulelang.outcomes import Reason
from qopt.rulelang.patterns import WILDCARD, Call, Either, Literal, Part, Pattern, Variable
from qopt.rulelang.values import ANY, NEIGHBOUR_READS, WEIGHT_READS, show

_COMMUTATIVE = frozenset({"Add", "And", "Equal", "Max", "Mean", "Min", "Mul", "Or", "Sum", "Xor"})


@dataclass(slots=True)
class Match:
    bindings: dict[str, Any]
    nodes: tuple[Node, ...]  # the root first
    miss: Reason | None = None

    def bind(self, name: str, value: Any) -> "Match":
        return Match({**self.bindings, name: value}, self.nodes, self.miss)


class Matcher:
    """With `judging`, patterns see through Q/DQ pairs, as a chip's compiler does."""

    def __init__(self, graph: Graph, judging: bool = False) -> None:
        self.graph = graph
        self.judging = judging

    def matches(self, root: Part, node: Node) -> Iterator[Match]:
        for call, names in root.tops:
            if ANY in call.ops:
                first = next(iter(node.results), None)
                yield from self._any(call, node, Match(dict.fromkeys(names, first), ()))
            elif node.kind in call.ops:
                yield from self._node(call, node, Match(dict.fromkeys(names, _result_of(node)), ()))

    def _tensor(self, pattern: Pattern, item: Any, match: Match) -> Iterable[Match]:
        if isinstance(pattern, Variable):
            return self._variables([pattern.name], [item], match)
        if isinstance(pattern, Call):
            if (node := self._producer(item)) is None:
                return ()
            if ANY in pattern.ops:
                return self._any(pattern, node, match)
            return self._node(pattern, node, match) if node.kind in pattern.ops else ()
        if isinstance(pattern, Literal):
            return [match] if self._is_literal(item, pattern.value) else ()
        if isinstance(pattern, Either):
            return (m for option in pattern.options for m in self._tensor(option, item, match))
        return self._part(pattern, item, match)

    def _variables(self, names: list[str], items: list[Any], match: Match) -> Iterable[Match]:
        bindings = dict(match.bindings)
        for name, item in zip(names, items, strict=False):
            if name in bindings:
                if not self._same(bindings[name], item):
                    return ()
            elif name != WILDCARD:
                bindings[name] = item
        return [Match(bindings, match.nodes, match.miss)]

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
        if node is None or len(node.outputs) == 1:
            return node
        NEIGHBOUR_READS.count += 1  # a context does not say which of the results is read
        return node if node.outputs[0] is value or isinstance(_result_of(node), list) else None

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

    def _any(self, call: Call, node: Node, match: Match) -> Iterable[Match]:
        given = [value for value in node.inputs if value]
        if len(given) < len(call.inputs):
            return ()
        spare = {str(call.more): given[len(call.inputs) :], str(call.rest): {}}
        found = Match(match.bindings | spare, (*match.nodes, node), match.miss)
        return self._inputs(call.inputs, given, found)

    def _node(self, call: Call, node: Node, match: Match) -> Iterator[Match]:
        operands, named = read(node, self.graph.opset), signature(node.kind)
        if operands is None or named is None:
            return
        given, count = [operands.values[name] for name in named.inputs], len(call.inputs)
        if named.variadic:
            given[-1:] = given[-1]
            if len(given) < count or (len(given) > count and not call.more):
                return
        if node not in match.nodes:
            match = Match(match.bindings, (*match.nodes, node), match.miss)
        orders = [given]
        if node.kind in _COMMUTATIVE and len(given) == count == 2 and given[0] is not given[1]:
            orders.append(given[::-1])
        for order in orders:
            if call.names is None:
                fits = self._inputs(call.inputs, order, match)
            else:
                fits = self._variables(call.names, order, match)
            for found in fits:
                bindings = dict(found.bindings)
                if call.more:
                    bindings[call.more] = order[count:]
                miss = self._operands(call, named, operands, bindings)
                if len(node.outputs) > 1 and not named.several_results:
                    miss = miss or self._second_result(node)
                yield Match(bindings, found.nodes, found.miss or miss)

    def _inputs(
        self, patterns: tuple[Pattern, ...], given: list[Any], match: Match
    ) -> Iterable[Match]:
        if not patterns:
            return [match]
        first = self._tensor(patterns[0], given[0], match)
        if len(patterns) == 1 or not first:
            return first
        return (whole for m in first for whole in self._inputs(patterns[1:], given[1:], m))

    def _operands(
        self, call: Call, named: Signature, operands: Operands, bindings: dict[str, Any]
    ) -> Reason | None:
        """Adds the call's keywords to `bindings`, and says which operand first does not fit."""
        others, miss = dict(operands.values), None
        for name in named.inputs if call.more else named.inputs[: len(call.inputs)]:
            del others[name]
        for name, pattern in call.keywords:
            value = others.pop(name, None)
            if isinstance(value, Value) and name in named.settings:
                NEIGHBOUR_READS.count += 1  # the reason names the tensor
                miss = miss or Reason(f"constant {name}", f"{value.name!r} is computed at run time")
            elif isinstance(pattern, Literal):
                if not _holds(operands, name, value, pattern.value):
                    miss = miss or Reason(f"{name} = {show(pattern.value)}", show(value))
            elif pattern.name not in bindings:
                if pattern.name != WILDCARD:
                    bindings[pattern.name] = value
            elif not self._same(earlier := bindings[pattern.name], value):
                miss = miss or Reason(f"{name} = {show(earlier)} throughout", show(value))
        if call.rest:
            bindings[call.rest] = {k: v for k, v in others.items() if v is not None}
            return miss
        for name, value in () if miss else others.items():
            if not operands.is_default(name):
                default = operands.defaults.get(name)
                needs = f"no {name}" if default is None else f"{name} = {show(default)}"
                return Reason(needs, show(value))
        return miss

    def _second_result(self, node: Node) -> Reason | None:
        NEIGHBOUR_READS.count += 1
        for value in node.outputs[1:]:
            if value is not None and self.graph.is_used(value):
                return Reason(f"{node.op} with one output", f"{value.name!r} is used too")
        return None


def _result_of(node: Node) -> Any:
    named = signature(node.kind)
    return node.results if named and named.several_results else next(iter(node.results), None)


def _holds(operands: Operands, name: str, value: Any, literal: Any) -> bool:
    if name in ("axis", "axes"):
        literal = operands.from_front(literal)
    if isinstance(value, float) and isinstance(literal, int | float):
        return value == literal or bool(close(value, literal))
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

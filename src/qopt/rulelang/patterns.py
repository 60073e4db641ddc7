"""A rule's signature as a pattern: a DAG of operators that ends in the node to replace."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qopt.graph.schemas import signature
from qopt.rulelang.expressions import Scope
from qopt.rulelang.values import ANY, Operator

WILDCARD = "_"
_MOST_NODES = 256


@dataclass(frozen=True, eq=False)
class Variable:
    name: str


@dataclass(frozen=True, eq=False)
class Literal:
    value: Any


@dataclass(frozen=True, eq=False)
class Call:
    ops: frozenset[str]
    inputs: tuple[Pattern, ...]
    more: str | None  # the name after *
    keywords: tuple[tuple[str, Variable | Literal], ...]
    rest: str | None  # the name after **

    @cached_property
    def names(self) -> list[str] | None:
        """Of the inputs, if each is just a variable."""
        names = [pattern.name for pattern in self.inputs if isinstance(pattern, Variable)]
        return names if len(names) == len(self.inputs) else None


@dataclass(frozen=True, eq=False)
class Either:
    options: tuple[Pattern, ...]


@dataclass(frozen=True, eq=False)
class Part:
    """A parameter of the rule; with `index`, one of its several results."""

    name: str
    pattern: Pattern
    index: int | None = None

    @cached_property
    def tops(self) -> list[tuple[Call, tuple[str, ...]]]:
        """The operators that can stand at its top, each with the parts that are then its result."""
        return [
            (call, (self.name, *names))
            for option in _options(self.pattern)
            for call, names in (option.tops if isinstance(option, Part) else [(option, ())])
            if isinstance(call, Call)
        ]


Pattern = Variable | Literal | Call | Either | Part
Path = tuple[frozenset[str], ...]


def _options(pattern: Pattern) -> list[Pattern]:
    if isinstance(pattern, Either):
        return [one for option in pattern.options for one in _options(option)]
    return [pattern]


def calls(pattern: Pattern) -> list[Call]:
    """The operators that can stand at the top of a pattern."""
    return [call for call, _ in Part(WILDCARD, pattern).tops]


def needs_a_node(pattern: Pattern) -> bool:
    if isinstance(pattern, Either):
        return all(map(needs_a_node, pattern.options))
    return needs_a_node(pattern.pattern) if isinstance(pattern, Part) else isinstance(pattern, Call)


def paths_to_root(pattern: Pattern) -> list[Path]:
    """For each operator in the pattern: it, its reader, and so on up to the root."""
    found: dict[Path, None] = {}
    pending: list[tuple[Pattern, Path]] = [(pattern, ())]
    while pending:
        below, above = pending.pop()
        for call in calls(below):
            found[call.ops, *above] = None
            pending += [(child, (call.ops, *above)) for child in call.inputs]
    return list(found)


class PatternReader:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.parts: dict[str, Part] = {}
        self.unused: set[str] = set()
        self.sizes: dict[str, int] = {}
        self.size = 0

    def read(self, function: ast.FunctionDef) -> Part:
        given = function.args
        others = given.posonlyargs or given.kwonlyargs or given.vararg or given.kwarg
        if not given.args or len(given.defaults) != len(given.args) or others:
            self.scope.fail(
                function, "each parameter of a rule needs a pattern", "write def name(y=Relu(x)):"
            )
        for parameter, tree in zip(given.args, given.defaults, strict=True):
            name, self.size = parameter.arg, 0
            pattern = self._pattern(tree)
            if name in self.scope.variables:
                self.scope.fail(parameter, f"{name} is used before the pattern that defines it")
            self.parts[name], self.sizes[name] = Part(name, pattern), self.size
            self.scope.variables.add(name)
            self.unused.add(name)
        if not needs_a_node(pattern):
            self.scope.fail(tree, "the last pattern must be an operator, as in y=Relu(x)")
        for stray in sorted(self.unused - {name}):
            self.scope.fail(function, f"{stray} is not part of {name}, which the rule replaces")
        return self.parts[name]

    def _pattern(self, tree: ast.expr) -> Pattern:
        match tree:
            case ast.Name(id=name) if name in self.parts:
                self._use(name, tree)
                return self.parts[name]
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=int(index))) if (
                name in self.parts
            ):
                self._use(name, tree)
                return Part(name, self.parts[name].pattern, index)
            case ast.BinOp(left=left, op=ast.BitOr(), right=right):
                return Either((self._pattern(left), self._pattern(right)))
            case ast.Call():
                return self._call(tree)
        leaf = self._leaf(tree)
        if isinstance(leaf, Literal) and isinstance(leaf.value, str):
            self.scope.fail(tree, "an input cannot be text", "give an attribute as name=value")
        return leaf

    def _use(self, name: str, at: ast.expr) -> None:
        self.unused.discard(name)
        self._grow(self.sizes[name], at)

    def _grow(self, nodes: int, at: ast.expr) -> None:
        self.size += nodes
        if self.size > _MOST_NODES:
            self.scope.fail(at, f"the pattern has more than {_MOST_NODES} operators")

    def _leaf(self, tree: ast.expr) -> Variable | Literal:
        if isinstance(tree, ast.Name):
            return Variable(self._variable(tree))
        try:
            value = ast.literal_eval(tree)
        except (ValueError, TypeError):
            self.scope.fail(tree, f"`{ast.unparse(tree)}` cannot stand in a pattern")
        listed = isinstance(value, list | tuple) and all(isinstance(v, int | float) for v in value)
        if not (listed or value is None or isinstance(value, int | float | str)):
            self.scope.refuse(tree)
        return Literal(list(value) if listed else value)

    def _variable(self, tree: ast.expr) -> str:
        if not isinstance(tree, ast.Name):
            self.scope.fail(tree, "* and ** in a pattern take a name")
        if tree.id != WILDCARD:
            self.scope.variables.add(tree.id)
        return tree.id

    def _operator(self, tree: ast.expr) -> Operator:
        if isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.BitOr):
            return self._operator(tree.left) | self._operator(tree.right)
        if isinstance(tree, ast.Name):
            op = Operator(frozenset([ANY])) if tree.id == ANY else self.scope.lookup(tree)
            if isinstance(op, Operator):
                return op
        self.scope.fail(tree, f"`{ast.unparse(tree)}` is not an operator")

    def _call(self, tree: ast.Call) -> Call:
        op = self._operator(tree.func)
        self.scope.check_operands(tree, op)
        self._grow(1, tree)
        arguments, more = list(tree.args), None
        if arguments and isinstance(last := arguments[-1], ast.Starred):
            arguments, more = arguments[:-1], self._variable(last.value)
        rest = next((self._variable(k.value) for k in tree.keywords if not k.arg), None)
        keywords = tuple((k.arg, self._leaf(k.value)) for k in tree.keywords if k.arg)
        if ANY in op.names and (keywords or not more or not rest):
            self.scope.fail(tree, "ANY is written ANY(*inputs, **rest)")
        if not (more or rest):
            self._check_complete(tree, op, len(arguments), {name for name, _ in keywords})
        return Call(op.names, tuple(map(self._pattern, arguments)), more, keywords, rest)

    def _check_complete(self, at: ast.Call, op: Operator, count: int, given: set[str]) -> None:
        for kind in sorted(op.names):
            named = signature(kind)
            assert named is not None
            for name in named.inputs[count:]:
                if name not in named.optional | named.settings | given:
                    self.scope.fail(at, f"{kind} always has the input {name}", "give it a name")

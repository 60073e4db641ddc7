"""Check the expressions of a rule file and turn them into closures.

Python never runs a rule file. Only the syntax named here has a meaning, and
every name must be a variable, an operator, a helper or another such function.
"""

from __future__ import annotations

import ast
import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from qopt.errors import unknown_name
from qopt.graph.core import Value
from qopt.graph.dims import Undecided
from qopt.graph.schemas import operator_names, signature
from qopt.rulelang import values
from qopt.rulelang.frame import Frame
from qopt.rulelang.helpers import CONSTANTS, HELPERS
from qopt.rulelang.outcomes import Declined, Reason, RuleError
from qopt.rulelang.values import Operator, bounded, data, items, numbers, plain, truth

Env = dict[str, Any]
Code = Callable[[Env, Frame], Any]

CHIP_NAMES = ("sdk", "soc")
_MOST_PRODUCTS = 1 << 36
_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
}


def _unequal(a: Any, b: Any) -> Any:
    result = values.equal(a, b)
    return ~result if isinstance(result, np.ndarray) else not result


_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: values.equal,
    ast.NotEq: _unequal,
    ast.Lt: lambda a, b: arithmetic(operator.lt, a, b),
    ast.LtE: lambda a, b: arithmetic(operator.le, a, b),
    ast.Gt: lambda a, b: arithmetic(operator.gt, a, b),
    ast.GtE: lambda a, b: arithmetic(operator.ge, a, b),
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda a, b: values.contains(b, a),
    ast.NotIn: lambda a, b: not values.contains(b, a),
}


def arithmetic(apply: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if type(a) is int and type(b) is int:
        growth = b if apply is operator.pow else 1
        if a.bit_length() * growth + b.bit_length() > 4096:
            raise OverflowError("the number is too large")
        return apply(a, b)
    a, b = data(a), data(b)
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        a, b = (x if isinstance(x, int | float) else numbers(x) for x in (a, b))
        left, right = np.shape(a), np.shape(b)
        if apply is operator.matmul:
            if math.prod(left) * math.prod(right) // max([*left[-1:], 1]) > _MOST_PRODUCTS:
                raise Declined(Reason(f"a product of at most {_MOST_PRODUCTS:,} terms"))
            left, right = (*left[:-1], 1), (*right[:-2], 1, *right[-1:])
        values.check_shape(np.broadcast_shapes(left, right))
        with np.errstate(all="ignore"):
            return plain(apply(a, b))
    for sequence, other in ((a, b), (b, a)):
        if isinstance(sequence, str) and apply is operator.mod:
            raise TypeError("write text with an f-string")
        if isinstance(sequence, list | str) and apply is operator.mul:
            values.check_count(len(sequence) * operator.index(other))
    result = apply(a, b)
    if isinstance(result, str):
        values.check_count(len(result))
    return bounded(result) if isinstance(result, list) else result


@dataclass(eq=False)
class Function:
    """A function written in a rule file."""

    name: str
    signature: inspect.Signature
    body: Code | None = None
    calls: list[Function] = field(default_factory=list)


@dataclass
class Scope:
    path: str
    shared: dict[str, Any]  # functions and constants
    variables: set[str] = field(default_factory=set)
    calls: list[Function] = field(default_factory=list)

    def fail(self, at: ast.AST, message: str, help: str | None = None) -> NoReturn:
        raise RuleError(self.path, getattr(at, "lineno", 1), message, help)

    def fail_unknown(self, at: ast.AST, kind: str, name: str, known: Any) -> NoReturn:
        error = unknown_name(kind, name, known)
        self.fail(at, error.message, error.help)

    def refuse(self, at: ast.AST) -> NoReturn:
        text = ast.unparse(at).split("\n")[0][:60]
        self.fail(at, f"`{text}` is not part of the rule language", "see docs/rule-language.md")

    def lookup(self, at: ast.Name) -> Any:
        """What a name that is not a variable stands for."""
        for table in (self.shared, HELPERS, CONSTANTS):
            if at.id in table:
                return table[at.id]
        if at.id in operator_names():
            return Operator(frozenset([at.id]))
        if at.id == "require":
            self.fail(at, "`require(...)` must stand on a line of its own")
        known = [*self.variables, *self.shared, *HELPERS, *operator_names(), "require"]
        self.fail_unknown(at, "operator" if at.id[0].isupper() else "name", at.id, known)

    def check_operands(self, call: ast.Call, op: Operator) -> None:
        for kind in sorted(op.names - {values.ANY}):
            named = signature(kind)
            assert named is not None
            count = sum(not isinstance(argument, ast.Starred) for argument in call.args)
            if count > len(named.inputs) and not named.variadic:
                self.fail(call, f"{kind} takes these inputs: {', '.join(named.inputs) or 'none'}")
            for keyword in call.keywords:
                if keyword.arg and keyword.arg not in named.operands:
                    self.fail_unknown(keyword, f"{kind} operand", keyword.arg, named.operands)
                if keyword.arg in named.inputs[:count]:
                    self.fail(keyword, f"{kind} is given {keyword.arg} twice")


def expression(tree: ast.expr, scope: Scope) -> Code:
    compiler = _COMPILERS.get(type(tree))
    if compiler is None:
        scope.refuse(tree)
    return compiler(tree, scope)


def assigner(target: ast.expr, scope: Scope) -> Callable[[Env, Any], None]:
    """Binds a name, or several from a list."""
    if isinstance(target, ast.Name):
        name = target.id
        return lambda env, value: env.__setitem__(name, value)
    if not isinstance(target, ast.Tuple | ast.List):
        scope.fail(target, "only names can be assigned", "build a new list or array instead")
    parts = [assigner(part, scope) for part in target.elts]

    def unpack(env: Env, value: Any) -> None:
        given = items(value)
        if len(given) != len(parts):
            raise ValueError(f"{len(parts)} names for {len(given)} values")
        for part, item in zip(parts, given, strict=True):
            part(env, item)

    return unpack


def _constant(tree: ast.Constant, scope: Scope) -> Code:
    value = tree.value
    if not (value is None or isinstance(value, int | float | str)):
        scope.refuse(tree)
    return lambda env, frame: value


def _name(tree: ast.Name, scope: Scope) -> Code:
    name = tree.id
    if name in scope.variables:
        return lambda env, frame: env[name]
    if name in CHIP_NAMES:
        return lambda env, frame: frame.chip[name]
    value = scope.lookup(tree)
    if isinstance(value, Function) or callable(value):
        scope.fail(tree, f"{name} is a function and must be called")
    return lambda env, frame: value


def _attribute(tree: ast.Attribute, scope: Scope) -> Code:
    subject, name = expression(tree.value, scope), tree.attr
    if name == values.SUBGRAPH:
        return lambda env, frame: frame.subgraph_of(subject(env, frame))
    if name not in values.ATTRIBUTES:
        scope.fail_unknown(tree, "attribute", name, values.ATTRIBUTES)
    of_tensor, may_look_around = values.ATTRIBUTES[name], name not in values.ABOUT_ITSELF

    def run(env: Env, frame: Frame) -> Any:
        item = subject(env, frame)
        if may_look_around and values.looks_around(item, name, frame.graph, frame.matched):
            values.NEIGHBOUR_READS.count += 1
        if type(item) is Value:
            return of_tensor(item, frame.graph)
        return values.attribute(item, name, frame.graph)

    return run


def _elements(trees: list[ast.expr], scope: Scope) -> Code:
    starred = [isinstance(tree, ast.Starred) for tree in trees]
    codes = [expression(t.value if isinstance(t, ast.Starred) else t, scope) for t in trees]
    if not any(starred):
        return lambda env, frame: [code(env, frame) for code in codes]
    return lambda env, frame: [
        item
        for code, star in zip(codes, starred, strict=True)
        for item in (items(code(env, frame)) if star else [code(env, frame)])
    ]


def _list(tree: ast.List | ast.Tuple, scope: Scope) -> Code:
    elements = _elements(tree.elts, scope)
    if all(isinstance(part, ast.List | ast.Load | ast.Constant) for part in ast.walk(tree)):
        literal = ast.literal_eval(tree)  # nothing in the language changes a list
        return lambda env, frame: literal
    return lambda env, frame: bounded(elements(env, frame))


def binary(op: ast.operator, left: Code, right: Code, at: ast.AST, scope: Scope) -> Code:
    apply = _BINARY.get(type(op))
    if apply is None:
        scope.refuse(at)
    return lambda env, frame: arithmetic(apply, left(env, frame), right(env, frame))


def _binary(tree: ast.BinOp, scope: Scope) -> Code:
    return binary(tree.op, expression(tree.left, scope), expression(tree.right, scope), tree, scope)


def _unary(tree: ast.UnaryOp, scope: Scope) -> Code:
    operand = expression(tree.operand, scope)
    if isinstance(tree.op, ast.Not):
        return lambda env, frame: not truth(operand(env, frame))
    if isinstance(tree.op, ast.USub):
        return lambda env, frame: plain(-data(operand(env, frame)))
    scope.refuse(tree)


def _boolean(tree: ast.BoolOp, scope: Scope) -> Code:
    *first, last = [expression(value, scope) for value in tree.values]
    decisive = isinstance(tree.op, ast.Or)

    def run(env: Env, frame: Frame) -> Any:
        for code in first:
            if truth(value := code(env, frame)) == decisive:
                return value
        return last(env, frame)

    return run


def _compare(tree: ast.Compare, scope: Scope) -> Code:
    first = expression(tree.left, scope)
    links = [
        (_COMPARISONS[type(op)], expression(side, scope))
        for op, side in zip(tree.ops, tree.comparators, strict=True)
    ]

    def run(env: Env, frame: Frame) -> Any:
        left, result = first(env, frame), True
        for compare, side in links:
            if not truth(result):
                break
            right = side(env, frame)
            left, result = right, compare(left, right)
        return result

    return run


def _conditional(tree: ast.IfExp, scope: Scope) -> Code:
    test, yes, no = (expression(part, scope) for part in (tree.test, tree.body, tree.orelse))
    return lambda env, frame: (yes if truth(test(env, frame)) else no)(env, frame)


def _index(tree: ast.expr, scope: Scope) -> Code:
    if isinstance(tree, ast.Tuple):
        parts = [_index(part, scope) for part in tree.elts]
        return lambda env, frame: tuple(part(env, frame) for part in parts)
    if not isinstance(tree, ast.Slice):
        return expression(tree, scope)
    ends = [
        expression(end or ast.Constant(None), scope) for end in (tree.lower, tree.upper, tree.step)
    ]
    return lambda env, frame: slice(*[end(env, frame) for end in ends])


def _subscript(tree: ast.Subscript, scope: Scope) -> Code:
    subject, index = expression(tree.value, scope), _index(tree.slice, scope)

    def run(env: Env, frame: Frame) -> Any:
        whole, where = data(subject(env, frame)), index(env, frame)
        if isinstance(whole, np.ndarray):
            parts = where if isinstance(where, tuple) else (where,)
            picks = [numbers(p).size for p in parts if not isinstance(p, int | slice | None)]
            values.check_shape([whole.size // max(whole.shape, default=1) if picks else 1, *picks])
        return plain(whole[where])

    return run


def _comprehension(tree: ast.ListComp | ast.GeneratorExp, scope: Scope) -> Code:
    names = {n.id for g in tree.generators for n in ast.walk(g.target) if isinstance(n, ast.Name)}
    inner = Scope(scope.path, scope.shared, scope.variables | names, scope.calls)
    element = expression(tree.elt, inner)
    loops = [
        (
            assigner(g.target, inner),
            expression(g.iter, inner),
            [expression(c, inner) for c in g.ifs],
        )
        for g in tree.generators
    ]

    def fill(result: list[Any], depth: int, env: Env, frame: Frame) -> list[Any]:
        assign, source, conditions = loops[depth]
        choices = items(source(env, frame))
        frame.spend(len(choices))
        for item in choices:
            frame.watch_clock()
            assign(env, item)
            if all(truth(condition(env, frame)) for condition in conditions):
                if depth + 1 < len(loops):
                    fill(result, depth + 1, env, frame)
                else:
                    result.append(element(env, frame))
        return result

    return lambda env, frame: bounded(fill([], 0, dict(env), frame))


def _text(tree: ast.JoinedStr, scope: Scope) -> Code:
    if any(isinstance(part, ast.FormattedValue) and part.format_spec for part in tree.values):
        scope.refuse(tree)
    parts = [
        expression(p.value if isinstance(p, ast.FormattedValue) else p, scope) for p in tree.values
    ]
    return lambda env, frame: "".join(values.show(part(env, frame)) for part in parts)[:1000]


def _keywords(keywords: list[ast.keyword], scope: Scope) -> Code:
    named = [(k.arg, expression(k.value, scope)) for k in keywords if k.arg]
    spread = [expression(k.value, scope) for k in keywords if not k.arg]

    def run(env: Env, frame: Frame) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for code in spread:
            given.update(code(env, frame))
        given.update((name, code(env, frame)) for name, code in named)
        return given

    return run


def _call(tree: ast.Call, scope: Scope) -> Code:
    inputs, keywords = _elements(tree.args, scope), _keywords(tree.keywords, scope)
    fixed = isinstance(tree.func, ast.Name) and tree.func.id not in scope.variables
    callee = scope.lookup(tree.func) if fixed and isinstance(tree.func, ast.Name) else None
    if isinstance(callee, Function):
        _check_arguments(tree, callee.signature, scope)
        scope.calls.append(callee)
        return _function_call(callee, inputs, keywords)
    if callable(callee):
        _check_arguments(tree, inspect.signature(callee), scope)
        return _helper_call(callee, inputs, keywords)
    if isinstance(callee, Operator):
        scope.check_operands(tree, callee)
    op = expression(tree.func, scope)
    return lambda env, frame: frame.build(op(env, frame), inputs(env, frame), keywords(env, frame))


def _check_arguments(call: ast.Call, expected: inspect.Signature, scope: Scope) -> None:
    if any(isinstance(a, ast.Starred) for a in call.args) or not all(k.arg for k in call.keywords):
        return
    try:
        expected.bind(*call.args, **{str(keyword.arg): None for keyword in call.keywords})
    except TypeError as error:
        name = ast.unparse(call.func)
        scope.fail(call, f"{name}: {error}", f"call it as {name}({', '.join(expected.parameters)})")


def _helper_call(helper: Callable[..., Any], inputs: Code, keywords: Code) -> Code:
    reads_tensors = helper is not HELPERS["same"]  # which only tells two of them apart

    def run(env: Env, frame: Frame) -> Any:
        given = inputs(env, frame)
        if reads_tensors and Value in map(type, given):
            values.WEIGHT_READS.count += 1  # here, so that no helper can forget to
        try:
            return plain(helper(*given, **keywords(env, frame)))
        except TypeError:
            # NumPy turns the complaint of a free dimension into its own error.
            if values.has_free(given):
                raise Undecided from None
            raise

    return run


def _function_call(function: Function, inputs: Code, keywords: Code) -> Code:
    names = list(function.signature.parameters)

    def run(env: Env, frame: Frame) -> Any:
        given, named = inputs(env, frame), keywords(env, frame)
        if named or len(given) != len(names):
            bound = function.signature.bind(*given, **named)
            bound.apply_defaults()
            given = list(bound.args)
        frame.spend(1)
        frame.watch_clock()
        assert function.body is not None
        return function.body(dict(zip(names, given, strict=True)), frame)

    return run


_COMPILERS: dict[type, Callable[[Any, Scope], Code]] = {
    ast.Attribute: _attribute,
    ast.BinOp: _binary,
    ast.BoolOp: _boolean,
    ast.Call: _call,
    ast.Compare: _compare,
    ast.Constant: _constant,
    ast.GeneratorExp: _comprehension,
    ast.IfExp: _conditional,
    ast.JoinedStr: _text,
    ast.List: _list,
    ast.ListComp: _comprehension,
    ast.Name: _name,
    ast.Subscript: _subscript,
    ast.Tuple: _list,
    ast.UnaryOp: _unary,
}

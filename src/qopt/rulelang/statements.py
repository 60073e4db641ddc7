"""Check the body of a rule or function and turn it into a closure."""

import ast
from collections.abc import Iterator
from functools import cache
from typing import Any

from qopt.graph.dims import Undecided
from qopt.rulelang.expressions import CHIP_NAMES, Code, Env, Scope, assigner, binary, expression
from qopt.rulelang.frame import Frame
from qopt.rulelang.outcomes import Declined, Reason, RuleError
from qopt.rulelang.values import items, show, truth

# What a slip in a rule raises from the Python underneath it.
MISTAKES = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RecursionError,
    TypeError,
    ValueError,
)
_GO_ON = object()  # a statement's result when it did not return


def body(function: ast.FunctionDef, scope: Scope) -> Code:
    statements = function.body[1:] if ast.get_docstring(function) is not None else function.body
    scope.variables.update(_assigned_names(statements))
    run = _block(statements, scope)
    return lambda env, frame: None if (result := run(env, frame)) is _GO_ON else result


def _assigned_names(statements: list[ast.stmt]) -> Iterator[str]:
    for statement in statements:
        targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
        for target in filter(None, targets):
            yield from (part.id for part in ast.walk(target) if isinstance(part, ast.Name))
        if isinstance(statement, ast.If | ast.For):
            yield from _assigned_names(statement.body + statement.orelse)


def _block(statements: list[ast.stmt], scope: Scope) -> Code:
    steps = [(statement.lineno, _statement(statement, scope)) for statement in statements]

    def run(env: Env, frame: Frame) -> Any:
        for line, step in steps:
            try:
                result = step(env, frame)
            except MISTAKES as error:
                unset = isinstance(error, KeyError) and error.args[0] in scope.variables
                problem = f"{error} has no value yet" if unset else str(error)
                raise RuleError(scope.path, line, problem or type(error).__name__) from None
            if result is not _GO_ON:
                return result
        return _GO_ON

    return run


def _statement(tree: ast.stmt, scope: Scope) -> Code:
    match tree:
        case ast.Return(value=value):
            return expression(value or ast.Constant(None), scope)
        case ast.Pass():
            return lambda env, frame: _GO_ON
        case ast.Assign(targets=[target], value=value):
            return _assignment(target, expression(value, scope), scope)
        case ast.AugAssign(target=target, op=op, value=value):
            result = binary(op, expression(target, scope), expression(value, scope), tree, scope)
            return _assignment(target, result, scope)
        case ast.If(test=test, body=then, orelse=otherwise):
            condition = expression(test, scope)
            yes = _block(then, scope)
            no = _block(otherwise, scope)
            return lambda env, frame: (yes if truth(condition(env, frame)) else no)(env, frame)
        case ast.For(orelse=[]):
            return _loop(tree, scope)
        case ast.Expr(value=ast.Call(func=ast.Name(id="require")) as call):
            return _require(call, scope)
        case ast.Expr(value=ast.Call() as call):
            return _assignment(ast.Name(""), expression(call, scope), scope)
    scope.refuse(tree)


def _assignment(target: ast.expr, value: Code, scope: Scope) -> Code:
    assign = assigner(target, scope)

    def run(env: Env, frame: Frame) -> Any:
        assign(env, value(env, frame))
        return _GO_ON

    return run


def _loop(tree: ast.For, scope: Scope) -> Code:
    assign, source = assigner(tree.target, scope), expression(tree.iter, scope)
    step = _block(tree.body, scope)

    def run(env: Env, frame: Frame) -> Any:
        choices = items(source(env, frame))
        frame.spend(len(choices))
        for item in choices:
            frame.watch_clock()
            assign(env, item)
            if (result := step(env, frame)) is not _GO_ON:
                return result
        return _GO_ON

    return run


def _require(call: ast.Call, scope: Scope) -> Code:
    if not 1 <= len(call.args) <= 2 or call.keywords:
        scope.fail(call, "require takes a condition and, if you like, words for it")
    test = call.args[0]
    condition = expression(test, scope)
    words = expression(call.args[1], scope) if len(call.args) == 2 else None

    @cache
    def evidence() -> dict[str, Code]:
        return {ast.unparse(part): expression(part, scope) for part in _evidence(test, scope)}

    def reason(env: Env, frame: Frame) -> Reason:
        found = {}
        for text, part in evidence().items():
            try:
                found[text] = show(part(env, frame))
            except (*MISTAKES, Declined, Undecided, RuleError):
                continue  # a part that the condition never reached
        try:
            needs = show(words(env, frame)) if words else ast.unparse(test)
        except (*MISTAKES, Declined, Undecided, RuleError):
            needs = ast.unparse(test)
        return Reason(needs, ", ".join(f"{name} = {value}" for name, value in found.items()))

    def run(env: Env, frame: Frame) -> Any:
        try:
            holds = truth(condition(env, frame))
        except Undecided:
            if frame.builder is not None:
                raise
            # A target goes on, since a later limit may reject the node at every size.
            frame.undecided = holds = True
        if not holds:
            raise Declined(lambda: reason(env, frame))
        return _GO_ON

    return run


def _evidence(tree: ast.expr, scope: Scope) -> Iterator[ast.expr]:
    """The parts of a condition whose values explain why it failed."""
    if isinstance(tree, ast.BoolOp):
        for value in tree.values:
            yield from _evidence(value, scope)
    elif isinstance(tree, ast.UnaryOp):
        yield from _evidence(tree.operand, scope)
    elif isinstance(tree, ast.Compare):
        for side in (tree.left, *tree.comparators):
            if isinstance(side, ast.List | ast.Tuple | ast.BinOp):
                yield from _variables(side, scope)
            elif any(_variables(side, scope)):
                yield side
    else:
        yield from _variables(tree, scope)


def _variables(tree: ast.AST, scope: Scope) -> Iterator[ast.expr]:
    match tree:
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id=name)):
            if name in scope.variables or name in CHIP_NAMES:
                yield tree
        case _:
            for child in ast.iter_child_nodes(tree):
                yield from _variables(child, scope)

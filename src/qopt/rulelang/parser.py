"""Load rule files. Every mistake that can be seen without a model is reported here.

The shipped files load with fewer checks, to save time. A test loads them as a user's are.
"""

import ast
import inspect
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import networkx as nx
import onnx

from qopt.errors import QoptError
from qopt.files import read_text
from qopt.graph.core import Graph
from qopt.rulelang import statements
from qopt.rulelang.expressions import Code, Function, Scope, expression
from qopt.rulelang.frame import Frame
from qopt.rulelang.outcomes import Declined, RuleError
from qopt.rulelang.patterns import PatternReader
from qopt.rulelang.rule import REWRITE_KINDS, Rule

FORMAT = 1
SUFFIX = ".rules"
_MOST_NESTING = 100


@dataclass
class RuleFiles:
    rules: list[Rule] = field(default_factory=list)
    shared: dict[str, Any] = field(default_factory=dict)


@dataclass
class _File:
    path: str
    lines: list[str]
    tree: ast.Module
    names: dict[str, Any] = field(default_factory=dict)  # the private ones


def rule_files_in(given: Iterable[str | os.PathLike[str]]) -> list[Path]:
    paths: dict[Path, Path] = {}
    for path in map(Path, given):
        found = [path]
        if path.is_dir():
            listed = sorted(path.iterdir())
            found = [p for p in listed if p.suffix.lower() == SUFFIX and p.name[0] != "."]
        if not found:
            raise QoptError(f"{path} holds no {SUFFIX} files", "give a rule file or their folder")
        paths.update((file.resolve(), file) for file in found)
    return list(paths.values())


def load_rules(
    paths: Sequence[Path], kinds: Sequence[str], inherited: Mapping[str, Any], built_in: bool
) -> RuleFiles:
    """The rules of files that share their functions and constants, but for those named _x."""
    files = [_parse(path, built_in) for path in paths]
    loaded = RuleFiles(shared=dict(inherited))
    own: set[str] = set()
    for file in files:
        for statement in file.tree.body:
            _declare(statement, file, loaded.shared, own)
    functions: dict[Function, tuple[str, int]] = {}
    for file in files:
        visible = loaded.shared | file.names
        for tree in (s for s in file.tree.body if isinstance(s, ast.FunctionDef)):
            scope = Scope(file.path, visible)
            if tree.decorator_list:
                loaded.rules.append(_rule(tree, file, scope, kinds, built_in))
                continue
            function = visible[tree.name]
            scope.variables.update(function.signature.parameters)
            function.body, function.calls = _body(tree, scope, built_in), scope.calls
            functions[function] = file.path, tree.lineno
    _refuse_recursion(functions)
    return loaded


def _parse(path: Path, built_in: bool) -> _File:
    text = path.read_text("utf-8") if built_in else read_text(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except SyntaxError as error:
        odd = re.search(r"[\u00a0\u2018-\u201f]", error.text or "")
        fix = "retype the typographic quotes or spaces on that line" if odd else None
        raise RuleError(str(path), error.lineno or 1, error.msg, fix) from None
    except (RecursionError, MemoryError, ValueError):
        raise RuleError(str(path), 1, "the file is nested too deeply to read") from None
    if not built_in:
        _refuse_deep_nesting(tree, path)
    return _File(str(path), text.split("\n"), tree)


def _refuse_deep_nesting(tree: ast.Module, path: Path) -> None:
    level: list[ast.AST] = [tree]
    for _ in range(_MOST_NESTING):
        level = [child for parent in level for child in ast.iter_child_nodes(parent)]
    if level:
        line = next((part.lineno for part in level if hasattr(part, "lineno")), 1)
        raise RuleError(str(path), line, f"this is nested more than {_MOST_NESTING} deep")


def _declare(statement: ast.stmt, file: _File, shared: dict[str, Any], own: set[str]) -> None:
    scope = Scope(file.path, shared | file.names)
    value: Any
    match statement:
        case ast.Expr(value=ast.Constant(value=str())) | ast.FunctionDef(decorator_list=[_, *_]):
            return
        case ast.FunctionDef(name=name):
            value = Function(name, _signature(statement, scope))
        case ast.Assign(targets=[ast.Name(id=name)], value=tree):
            value = _constant(tree, scope)
        case _:
            scope.refuse(statement)
    if name == "FORMAT":
        if value != FORMAT:
            scope.fail(statement, f"this qopt reads format {FORMAT}, not {value}", "upgrade qopt")
    elif name in own or name in file.names:
        scope.fail(statement, f"{name} is defined twice")
    elif name.startswith("_"):
        file.names[name] = value
    else:
        shared[name] = value
        own.add(name)


def _constant(tree: ast.expr, scope: Scope) -> Any:
    code = expression(tree, scope)
    if scope.calls:
        scope.fail(tree, "a constant cannot call a function of a rule file")
    try:
        return code({}, Frame(Graph(onnx.ModelProto(), 0), {}))
    except KeyError as name:
        scope.fail(tree, f"a constant cannot depend on {name}", "make it a function")
    except Declined as declined:
        scope.fail(tree, f"this {declined.reason}")
    except statements.MISTAKES as error:
        scope.fail(tree, str(error))


def _signature(tree: ast.FunctionDef, scope: Scope) -> inspect.Signature:
    given = tree.args
    if given.posonlyargs or given.kwonlyargs or given.vararg or given.kwarg:
        scope.fail(tree, "a function takes plain parameters only")
    if any(isinstance(default, ast.Call) for default in given.defaults):
        scope.fail(
            tree, f"the rule {tree.name} has no kind", "write one above it, such as @legalize"
        )
    defaults = [inspect.Parameter.empty] * (len(given.args) - len(given.defaults))
    defaults += [_constant(default, scope) for default in given.defaults]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    try:
        return inspect.Signature(
            [
                inspect.Parameter(a.arg, kind, default=d)
                for a, d in zip(given.args, defaults, strict=True)
            ]
        )
    except ValueError as error:
        scope.fail(tree, str(error))


def _kind(tree: ast.FunctionDef, scope: Scope, kinds: Sequence[str]) -> tuple[str, bool]:
    match tree.decorator_list:
        case [ast.Name(id=kind)]:
            shared = False
        case [
            ast.Call(
                func=ast.Name(id=kind),
                args=[],
                keywords=[ast.keyword(arg="shared", value=ast.Constant(value=bool(shared)))],
            )
        ]:
            pass
        case _:
            scope.fail(
                tree.decorator_list[-1], "a rule has one kind, as @kind or @kind(shared=True)"
            )
    if kind not in kinds:
        choices = ", ".join(f"@{choice}" for choice in kinds)
        scope.fail(
            tree.decorator_list[0], f"@{kind} is no kind of rule for this file", f"use {choices}"
        )
    return kind, shared


def _rule(
    tree: ast.FunctionDef, file: _File, scope: Scope, kinds: Sequence[str], built_in: bool
) -> Rule:
    kind, shared = _kind(tree, scope, kinds)
    pattern = PatternReader(scope).read(tree)
    variables = frozenset(scope.variables)
    body = _body(tree, scope, built_in)
    if kind in (*REWRITE_KINDS, "cut") and not _returns(tree.body):
        wanted = "the tensors to end at" if kind == "cut" else f"what replaces {pattern.name}"
        scope.fail(tree, f"{tree.name} returns nothing", f"return {wanted}")
    text = "\n".join(file.lines[tree.decorator_list[0].lineno - 1 : tree.end_lineno])
    return Rule(
        name=tree.name,
        kind=kind,
        doc=ast.get_docstring(tree) or "",
        doc_line=tree.body[0].lineno,
        path=file.path,
        line=tree.lineno,
        text=text,
        pattern=pattern,
        variables=variables,
        body=body,
        shared=shared,
        built_in=built_in,
    )


def _body(tree: ast.FunctionDef, scope: Scope, built_in: bool) -> Code:
    """A run needs few of the shipped bodies, so each is compiled when it is first called."""
    if not built_in:
        return statements.body(tree, scope)
    compiled = cache(lambda: statements.body(tree, scope))
    return lambda env, frame: compiled()(env, frame)


def _returns(block: list[ast.stmt]) -> bool:
    return any(
        _returns(statement.body + statement.orelse)
        if isinstance(statement, ast.If | ast.For)
        else isinstance(statement, ast.Return) and statement.value is not None
        for statement in block
    )


def _refuse_recursion(functions: dict[Function, tuple[str, int]]) -> None:
    calls = nx.DiGraph([(caller, callee) for caller in functions for callee in caller.calls])
    if not nx.is_directed_acyclic_graph(calls):
        function = nx.find_cycle(calls)[0][0]
        raise RuleError(*functions[function], f"{function.name} calls itself", "use a for loop")


def check_unique(rules: Iterable[Rule], taken: Iterable[str] = ()) -> None:
    places = dict.fromkeys(taken, "qopt's passes")
    for rule in rules:
        if rule.name in places:
            message = f"the name {rule.name} is already used in {places[rule.name]}"
            raise RuleError(rule.path, rule.line, message, "rename the rule")
        places[rule.name] = f"{rule.path}:{rule.line}"

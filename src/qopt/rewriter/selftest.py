"""Run the examples in rules' docstrings. A rewrite must also leave the results as they were."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx

from qopt.errors import QoptError
from qopt.graph.load import load
from qopt.graph.save import to_model
from qopt.graph.source import Source
from qopt.reports import ExampleResult
from qopt.rewriter.sweep import Runaway, Sweep
from qopt.rewriter.verify.reference import Reference
from qopt.rewriter.verify.verifier import Verifier
from qopt.rewriter.workspace import Workspace
from qopt.rulelang.examples import Example, example_model, examples
from qopt.rulelang.library import shipped_rules, user_rules
from qopt.rulelang.rule import TARGET_KINDS, Rule
from qopt.targets.judge import Judge
from qopt.targets.partition import Partition
from qopt.targets.target import SETTINGS_FILE, load_target, no_target, shipped_targets


def run_examples(path: str | os.PathLike[str] | None) -> Iterator[ExampleResult]:
    if path is None:
        yield from _results(shipped_rules(), None)
        for name in shipped_targets():
            yield from _results(load_target(name).rules, name)
        return
    folder = Path(path) if Path(path).is_dir() else Path(path).parent
    if (folder / SETTINGS_FILE).is_file():
        rules = load_target(folder).rules
        whole = Path(path).is_dir()
        yield from _results(
            (r for r in rules if whole or Path(r.path) == Path(path).resolve()), folder
        )
    else:
        yield from _results(user_rules([path]), None)


def _results(rules: Iterable[Rule], target: str | Path | None) -> Iterator[ExampleResult]:
    for rule in rules:
        found = examples(rule)
        for word, fires in (("fires", True), ("declines", False)):
            if not any(example.fires == fires for example in found):
                problem = f"its docstring has no `{word}:` example"
                yield ExampleResult(rule=rule.name, file=rule.path, line=rule.line, problem=problem)
        for example in found:
            try:
                outcome = _problem(rule, example, target)
            except QoptError as error:
                outcome = error.message
            yield ExampleResult(rule=rule.name, file=rule.path, line=example.line, problem=outcome)


def _problem(rule: Rule, example: Example, name: str | Path | None) -> str | None:
    source = Source(example_model(rule, example))
    graph, settings = load(source), example.settings
    target = load_target(name, settings.get("sdk"), settings.get("soc")) if name else no_target()
    if rule.kind in TARGET_KINDS:
        judge = Judge(graph, target)
        if rule.kind == "warn":
            fired = rule.name in [
                found.name for found in judge.warnings(Partition(judge).subgraphs)
            ]
        else:
            fired = any(judge.fires(rule, node) for node in graph)
        return None if fired == example.fires else "it fired" if fired else "it did not fire"

    reference, space = Reference(graph, lambda: source), Workspace(graph, target)
    sweep = Sweep(space, [rule], forced=True)
    try:
        sweep.run(graph.ordered())
    except Runaway:
        return "it keeps firing on its own result"
    if space.notes:
        return next(iter(space.notes))
    if space.history.last is None:
        why = sweep.declines.get(rule.name, "matches nothing there")
        return f"it did not fire: it {why}" if example.fires else None
    if not example.fires:
        return "it fired"
    try:
        onnx.checker.check_model(to_model(graph), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return f"the result is not valid ONNX: {error}"
    approximations = [rule.name] if rule.kind == "approximate" else []
    report = Verifier(reference, approximations=approximations).verify(graph)
    if report.first_difference:
        return (
            f"the results differ: {report.first_difference.tensor} {report.first_difference.detail}"
        )
    return None if report.ok else report.notes[0]

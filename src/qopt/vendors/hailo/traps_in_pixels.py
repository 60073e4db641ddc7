"""Traps in a script's normalization, which must be applied exactly once."""

from collections.abc import Iterator

import numpy as np

from qopt.data.preprocessing import feeding_steps
from qopt.graph.core import Graph
from qopt.options import NO_PREPROCESSING
from qopt.vendors.hailo.alls import Command
from qopt.vendors.reports import ERROR, NOTE, WARNING, ScriptFinding

_PIXEL_SIZED = 30  # a mean or a divisor from here up can only be meant for 0 to 255
_TWICE = "double_normalization"


def normalization_traps(commands: list[Command], graph: Graph | None) -> Iterator[ScriptFinding]:
    normalized, found = set[str](), [c for c in commands if c.name == "normalization"]
    for command in found:
        if (numbers := _numbers(command)) is None:
            yield ScriptFinding(
                "normalization_values",
                command.line,
                ERROR,
                "normalization takes a list of means, then as many deviations other than 0",
                "write it as name = normalization([0, 0, 0], [255, 255, 255])",
            )
            continue
        mean, std = numbers
        if not any(mean) and set(std) == {1}:
            continue
        layer = command.arguments[2].text if len(command.arguments) > 2 else ""
        if layer in normalized or (normalized and (not layer or "" in normalized)):
            yield ScriptFinding(
                _TWICE, command.line, ERROR, "an earlier line normalizes this input too", "keep one"
            )
        normalized.add(layer)
        if max(map(abs, mean + std)) <= 1:
            yield ScriptFinding(
                "normalization_scale",
                command.line,
                WARNING,
                "these numbers are for pixels of 0 to 1, and the chip gets pixels of 0 to 255",
                "multiply each by 255",
            )
        if graph is not None and (not layer or len(graph.inputs) == 1):
            yield from _against_model(command.line, mean, std, graph)
    if graph is not None and not found:
        for name, step in feeding_steps(graph, NO_PREPROCESSING).items():
            if any(step.mean) or set(step.std) != {1}:
                yield ScriptFinding(
                    "no_normalization",
                    0,
                    NOTE,
                    f"the model takes {name!r} normalized, and the script does not normalize",
                    "add that line, or normalize the calibration data and every frame yourself",
                )


def _numbers(command: Command) -> tuple[list[float], list[float]] | None:
    try:
        mean, std = ([float(leaf.text) for leaf in term.leaves()] for term in command.arguments[:2])
    except ValueError:
        return None
    fine = mean and len(mean) == len(std) and all(std) and np.isfinite(mean + std).all()
    return (mean, std) if fine else None


def _against_model(
    line: int, mean: list[float], std: list[float], graph: Graph
) -> Iterator[ScriptFinding]:
    recorded = graph.info.preprocessing
    steps = feeding_steps(graph, NO_PREPROCESSING)
    fix = "delete this line, and feed pixels of 0 to 255"
    for value in graph.inputs:
        entry = recorded.get(value.name)
        if entry and entry.folded and not any(entry.mean) and set(entry.std) == {1}:
            continue  # only a cast or a change of layout is folded in
        if entry and entry.folded:
            message = f"{value.name!r} has its normalization folded in, and would get it twice"
            yield ScriptFinding(_TWICE, line, ERROR, message, fix)
        elif entry and value.name in steps:
            step = steps[value.name]
            own = [np.resize(part, len(mean)).tolist() for part in (step.mean, step.std)]
            if not np.allclose([mean, std], own, rtol=0.01, atol=0.01):
                message = f"the model remembers other numbers for {value.name!r}"
                yield ScriptFinding(
                    "other_normalization", line, WARNING, message, f"write {own[0]}, {own[1]}"
                )
        for node in graph.readers(value) if not entry else ():
            constants = (v.const for v in node.reads if v.const is not None)
            sizes = [np.abs(a).max(initial=0) for a in constants if a.dtype.kind == "f"]
            shifts = node.kind in ("Add", "Sub", "Div") and max(sizes, default=0) >= _PIXEL_SIZED
            if shifts or (node.kind == "Mul" and 0 < max(sizes, default=0) <= 1 / _PIXEL_SIZED):
                message = (
                    f"the model begins with {node!r}, which looks like a normalization of its own"
                )
                yield ScriptFinding(_TWICE, line, WARNING, message, fix)

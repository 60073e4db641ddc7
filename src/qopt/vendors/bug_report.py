"""Describe a disagreement for a bug report: names, shapes and figures, but no weights or data."""

import json
import re
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from qopt.errors import QoptError
from qopt.files import check_writable, read_text, staging
from qopt.graph.core import Node, Value
from qopt.graph.protos import attribute_values, dtype_name
from qopt.vendors.common.folder import as_json
from qopt.vendors.common.recorded import RecordedFolder
from qopt.vendors.reports import ConfirmReport

VERSION, _KIND = 1, "qopt disagreement"
_MOST_NODES, _MOST_LAYERS_BEFORE, _MOST_REASON_LENGTH, _MOST_ATTRIBUTE_LENGTH = 10, 5, 300, 8
# An error's text may print an array, or name a user's folders.
_ARRAY = re.compile(r"\[[^\[\]]*(?:\d\.|\de[-+]\d|(?:\d+[\s,]+){8})[^\[\]]*(?:\]|$)")
_PATH = re.compile(r"(?<![\w.])(?:[A-Za-z]:\\|~?/)[^'\"\n:,]*")


def check_destination(path: Path) -> None:
    check_writable(path)
    try:
        is_replaceable = not path.exists() or json.loads(read_text(path))["kind"] == _KIND
    except (QoptError, ValueError, KeyError, TypeError, RecursionError):
        is_replaceable = False
    if not is_replaceable:
        raise QoptError(f"{path} exists, and is not an earlier report", "choose another name")


def write_bug_report(path: Path, folder: RecordedFolder, report: ConfirmReport) -> None:
    nodes, foreseen = {node.name: node for node in folder.chip}, folder.foreseen
    first = next((at for at, layer in enumerate(report.layers) if layer.departs), None)
    around = [] if first is None else report.layers[: first + 1][-1 - _MOST_LAYERS_BEFORE :]
    content = {
        "version": VERSION,
        "kind": _KIND,
        "qopt": metadata.version("qopt-npu"),
        "target": {"name": foreseen.target, "sdk": foreseen.sdk, "soc": foreseen.soc},
        "source": report.source,
        "opset": folder.chip.opset,
        "inputs": report.inputs,
        "disagreements": [
            {
                "kind": found.kind,
                "message": found.message,
                "reason": _without_private_parts(found.reason, nodes),
                "nodes": [_described(nodes[name]) for name in found.nodes[:_MOST_NODES]],
            }
            for found in report.disagreements
        ],
        "layers": list(map(asdict, around)),
        "time": asdict(report.time),
    }
    with staging() as stage:
        stage.write(path, [as_json(content).encode()])


def _without_private_parts(reason: str, nodes: dict[str, Node]) -> str:
    line = _ARRAY.sub("[...]", reason.partition("\n")[0])
    # PyTorch's names for nodes look like paths.
    line = _PATH.sub(lambda path: path[0] if path[0].split()[0] in nodes else "PATH", line)
    return line[:_MOST_REASON_LENGTH]


def _described(node: Node) -> dict[str, Any]:
    attributes = {name: v for name, v in attribute_values(node).items() if _is_setting(v)}
    return {
        "name": node.name,
        "op": node.op,
        "attributes": attributes,
        "inputs": list(map(_typed, node.reads)),
        "outputs": list(map(_typed, node.results)),
    }


def _is_setting(value: Any) -> bool:
    """Such as a mode or the strides. A float or a tensor may have been trained."""
    if isinstance(value, list | tuple):
        return len(value) <= _MOST_ATTRIBUTE_LENGTH and all(type(each) is int for each in value)
    return isinstance(value, int | str)


def _typed(value: Value) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else None for size in value.shape or ()]
    return {"type": dtype_name(value.dtype), "shape": shape, "constant": value.const is not None}

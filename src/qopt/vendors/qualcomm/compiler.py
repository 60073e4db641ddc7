"""Ask Qualcomm's compiler which nodes it takes.

It runs in a child process, because it writes to the terminal, may crash, and
has been reported to run out of memory.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from qopt.errors import QoptError
from qopt.files import staging
from qopt.graph.core import Graph
from qopt.graph.extract import extract
from qopt.graph.save import save
from qopt.reports import CheckReport, CompilerVerdict

PACKAGE = "onnxruntime-qnn"
_INSTALL = "run pip install '.[qnn]' in qopt's folder; it needs x86-64 Linux"
_NUMBERED = re.compile(r"qopt_node_(\d+)(?:_token_\d+)*")


def review(report: CheckReport, graph: Graph, har: Path | None, compiler: bool) -> CheckReport:
    if not compiler:
        return report
    verdict = _verdict(graph, {node.name for node in report.cpu_nodes})
    return replace(report, ok=report.ok and verdict.ok, compiler=verdict)


def _verdict(graph: Graph, off_npu: Collection[str]) -> CompilerVerdict:
    """`off_npu` names the nodes that the target's rules do not accept."""
    try:
        version = metadata.version(PACKAGE)
    except metadata.PackageNotFoundError:
        raise QoptError(f"--compiler needs the package {PACKAGE}", _INSTALL) from None
    if any(not value.is_fixed for value in graph.inputs):
        raise QoptError("--compiler needs fixed shapes", "pin the inputs with --shape")
    # The compiler answers by node name, and a model's names may be missing or repeat.
    numbered = extract(graph, [], graph.outputs)
    labels = [node.label for node in numbered.ordered()]
    for index, node in enumerate(numbered.ordered()):
        node.name = f"qopt_node_{index}"
    answer = _run_child(numbered)

    def named(text: str) -> str:
        return _NUMBERED.sub(lambda found: labels[int(found[1])], text)

    refused = [
        named(name) if _NUMBERED.fullmatch(name) else f"a {op} that onnxruntime adds"
        for name, op in answer.get("refused", ())
    ]
    error = named(" ".join(answer["error"].split()))[:600] if "error" in answer else None
    differing = set(refused).symmetric_difference(off_npu)
    return CompilerVerdict(
        ok=not refused and error is None,
        checked_against=f"{PACKAGE} {version}, compiling for Hexagon V73; not SNPE, and no device",
        refused=refused,
        disputed=[] if error else [label for label in labels if label in differing],
        error=error,
    )


def _run_child(graph: Graph) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="qopt-", ignore_cleanup_errors=True) as folder:
        model, answer = Path(folder, "model.onnx"), Path(folder, "answer.json")
        with staging() as stage:
            save(graph, model, stage)
        command = [sys.executable, "-P", "-m", f"{__package__}.session", str(model), str(answer)]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if not answer.exists():
            last = (child.stderr.decode(errors="replace").strip() or "no message").splitlines()[-1]
            raise QoptError(f"{PACKAGE} does not load: {last}", _INSTALL)
        crash = {"error": f"it crashed or ran out of memory (exit status {child.returncode})"}
        return dict(json.loads(answer.read_text() or "{}") or crash)

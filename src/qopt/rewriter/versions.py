"""Bring a model to an opset and IR version that the target's SDK reads."""

import onnx

from qopt.errors import QoptError
from qopt.graph.core import Graph, Node
from qopt.graph.fold import CONTROL_FLOW
from qopt.graph.old_opsets import stated_opset
from qopt.graph.opsets import (
    AXIS_SOFTMAX_OPSET,
    adopt_spellings,
    raise_to_opset,
    respelled,
    unflatten_softmaxes,
)
from qopt.graph.protos import dtype_name, node_proto, with_nested
from qopt.graph.schemas import OLDEST_OPSET, STANDARD_DOMAINS
from qopt.graph.spelling import Unbuildable
from qopt.rewriter.passes import expand_definition
from qopt.rewriter.sweep import Sweep
from qopt.rewriter.workspace import Workspace
from qopt.targets.target import Target

# The last data type that each IR version has.
_LAST_TYPE = {8: 16, 9: 20, 10: 22, 11: 23, 12: 24, 13: 26}
_WIDELY_READ_OPSET = 17  # for a target that states no last opset


def check_wanted_opset(opset: int, target: Target) -> None:
    least = max(target.least_opset, OLDEST_OPSET)
    top = target.top_opset or onnx.defs.onnx_opset_version()
    if not isinstance(opset, int) or not least <= opset <= top:
        raise QoptError(
            f"--opset is {opset!r}, and qopt writes opsets {least} to {top} for {target.name}",
            "choose one of those, or leave out --opset",
        )


def opsets_worth_trying(graph: Graph, target: Target) -> list[int]:
    """The later opsets in which rules can build more, the nearest first."""
    last = target.safe_opset or target.top_opset or _WIDELY_READ_OPSET
    return [opset for opset in sorted({AXIS_SOFTMAX_OPSET, last}) if graph.opset < opset <= last]


def record_upgrade(space: Workspace) -> None:
    """Loading wrote a very old model in a later opset, which is the rewrite's first step."""
    graph = space.graph
    if (old := stated_opset(graph)) < graph.opset:
        for entry in graph.header.opset_import:
            if entry.domain in STANDARD_DOMAINS:
                graph.assign(entry, version=graph.opset)
        space.log("raise_opset", f"opset {old} to {graph.opset}", [], [])


def raise_opset(space: Workspace, wanted: int | None = None) -> str | None:
    """Raise the opset to `wanted` or the SDK's first, or else say what prevents that."""
    graph, mark = space.graph, space.mark
    old, opset = graph.opset, wanted or space.target.least_opset
    if old >= opset:
        return None
    try:
        if old < AXIS_SOFTMAX_OPSET <= opset:
            unflatten_softmaxes(graph)
        raise_to_opset(graph, opset)
    except Unbuildable as problem:
        graph.undo(mark)
        return str(problem)
    space.log("raise_opset", f"opset {old} to {opset}", [], [])
    return None


def lower_opset(
    space: Workspace, tidy: Sweep, expands: bool, wanted: int | None = None
) -> str | None:
    """Lower the opset if it is above `wanted` or the SDK's last, or else say what prevents that."""
    graph, target = space.graph, space.target
    top = wanted or target.top_opset
    if not top or graph.opset <= top:
        return None
    obstacle = None
    for opset in dict.fromkeys((wanted or target.safe_opset or top, top)):
        mark = space.mark
        obstacle = _convert(space, tidy, opset, expands)
        if obstacle is None:
            break
        graph.undo(mark)
    return obstacle


def _convert(space: Workspace, tidy: Sweep, opset: int, expands: bool) -> str | None:
    graph = space.graph
    converted: dict[Node, Node] = {}
    while len(converted) < len(graph):
        converted, mark = {}, space.mark
        for node in graph.ordered():
            try:
                converted[node] = respelled(graph, node, graph.opset, opset)
            except Unbuildable as problem:
                if not (expands and _expanded(space, node)):
                    return f"{node!r} needs {problem}"
        if space.mark > mark:
            converted = {}
            tidy.run(tidy.affected(mark))
    label = f"opset {graph.opset} to {opset}"
    adopt_spellings(graph, converted, opset)
    space.log("lower_opset", label, [], [])
    return None


def _expanded(space: Workspace, node: Node) -> bool:
    try:
        expand_definition(space, node)
    except Unbuildable:
        return False
    return True


def lower_ir_version(graph: Graph, top: int) -> str | None:
    """Lower the IR version if it is too high, or else say what prevents that."""
    header = graph.header
    # An old runtime refuses a domain that is too new for it, even if no node uses it.
    branching = (node_proto(node) for node in graph if node.op in CONTROL_FLOW)
    used = {node.domain for node in graph} | {inner.domain for inner in with_nested(branching)}
    for entry in [] if header.functions else list(header.opset_import):
        if entry.domain not in (*used, *STANDARD_DOMAINS):
            header.opset_import.remove(entry)
    if not top or header.ir_version <= top:
        return None
    last = _LAST_TYPE.get(max(top, min(_LAST_TYPE)), max(onnx.TensorProto.DataType.values()))
    for value in graph.values().values():
        if value.dtype > last:
            return f"{value.name!r} has the type {dtype_name(value.dtype)}"
    header.ir_version = top
    for info in (*header.graph.input, *header.graph.output):
        info.ClearField("metadata_props")
    header.graph.ClearField("metadata_props")
    return None

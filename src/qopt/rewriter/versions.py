"""Bring a model down to an opset and IR version that the target's SDK reads."""

import onnx

from qopt.graph.core import Graph, Node
from qopt.graph.fold import CONTROL_FLOW
from qopt.graph.load import STANDARD_DOMAINS
from qopt.graph.opsets import respelled
from qopt.graph.protos import dtype_name, node_proto, with_nested
from qopt.graph.spelling import Unbuildable
from qopt.rewriter.passes import expand_definition
from qopt.rewriter.sweep import Sweep
from qopt.rewriter.workspace import Workspace

# The last data type that each IR version has.
_LAST_TYPE = {8: 16, 9: 20, 10: 22, 11: 23, 12: 24, 13: 26}


def lower_opset(space: Workspace, tidy: Sweep, expands: bool) -> str | None:
    """Lower the opset if it is too high, or else say what prevents that."""
    graph, target = space.graph, space.target
    if not target.top_opset or graph.opset <= target.top_opset:
        return None
    obstacle = None
    for opset in dict.fromkeys((target.safe_opset or target.top_opset, target.top_opset)):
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
    for node, new in converted.items():
        graph.assign(node, op=new.op, inputs=new.inputs, attributes=new.attributes)
    label = f"opset {graph.opset} to {opset}"
    graph.assign(graph, opset=opset)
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

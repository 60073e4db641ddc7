"""Cut a model at named places, or just before what the NPU cannot take."""

from collections.abc import Sequence

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Node, Value
from qopt.graph.extract import extract
from qopt.targets.judge import Judge
from qopt.targets.partition import Partition
from qopt.targets.target import Target


def find_nodes(graph: Graph, names: Sequence[str]) -> list[Node]:
    """Nodes by their own name, or by that of a result."""
    nodes = {value.name: node for node in graph for value in node.results}
    nodes |= {node.name: node for node in graph if node.name}
    for name in names:
        if name not in nodes:
            raise unknown_name("node", name, nodes)
    return list(dict.fromkeys(nodes[name] for name in names))


def find_tensors(graph: Graph, names: Sequence[str], as_starts: bool) -> list[Value]:
    """A node stands for what it reads at a start, and for what it writes at an end."""
    values, nodes = graph.values(), {node.name: node for node in graph if node.name}
    found: list[Value] = []
    for name in names:
        if name not in values and name not in nodes:
            hint = "(a constant or a computation of shapes is no place to cut)"
            raise unknown_name("tensor or node", name, [*values, *nodes], hint)
        node = None if name in values else nodes[name]
        tensors = [values[name]] if node is None else node.reads if as_starts else node.results
        tensors = [value for value in tensors if not value.is_weight]
        if not tensors:
            raise QoptError(f"{name!r} is a constant", "cut at a tensor that depends on the inputs")
        found += tensors
    return _typed(found)


def _typed(values: list[Value]) -> list[Value]:
    for value in values:
        if value.other_type is None and (not value.dtype or value.shape is None):
            raise QoptError(
                f"cannot cut at {value.name!r}: its type or rank is unknown",
                "pin the inputs with --shape, or cut elsewhere",
            )
    return list(dict.fromkeys(values))


def cut(graph: Graph, start: Sequence[str], end: Sequence[str]) -> tuple[Graph, Graph | None]:
    """The part between the named places, and the tail that `end` leaves for the host."""
    starts, ends = find_tensors(graph, start, True), find_tensors(graph, end, False)
    head = extract(graph, starts, ends or graph.outputs)
    fed = {value.name for value in head.inputs}
    for value in starts:
        if value.name not in fed:
            raise QoptError(
                f"the outputs do not depend on the start {value.name!r}",
                "leave it out: it lies before another start, or after the end",
            )
    if not len(head):
        raise QoptError("no node lies between the start and the end", "choose them further apart")
    return head, _tail(graph, [*starts, *ends]) if ends else None


def _tail(graph: Graph, given: Sequence[Value]) -> Graph | None:
    tail = extract(graph, given, graph.outputs)
    return tail if len(tail) else None


def cut_tail(graph: Graph, target: Target) -> tuple[Graph, Graph | None]:
    """Cut off the least that leaves no CPU node after an NPU node."""
    head, off = graph, set[str]()
    while late := _late_cpu_results(head, target):
        off |= late
        nodes = graph.ordered()
        for node in nodes:
            if any(value.name in off for value in node.reads + node.results):
                off.update(value.name for value in node.results)
        for node in reversed(nodes):
            # A pair stays whole, so that a float tensor crosses the cut.
            if node.kind == QUANTIZE and any(
                r.results[0].name in off for r in graph.consumers(node)
            ):
                off.add(node.results[0].name)
        read = [v for node in nodes if node.results[0].name in off for v in node.reads]
        crossing = [v for v in (*read, *graph.outputs) if v.producer and not v.is_weight]
        ends = _typed([value for value in crossing if value.name not in off])
        if not ends:
            raise QoptError("--cut-tail would leave nothing for the NPU", "`qopt check` says why")
        head = extract(graph, [], ends)
    return (graph, None) if head is graph else (head, _tail(graph, ends))


def _late_cpu_results(graph: Graph, target: Target) -> set[str]:
    partition, after_npu, names = Partition(Judge(graph, target)), set[Node](), set[str]()
    if any(not value.is_fixed for value in graph.inputs):
        raise QoptError("--cut-tail needs fixed shapes", "pin the inputs with --shape")
    for node in partition.nodes:
        follows = not after_npu.isdisjoint(graph.producers(node))
        if follows and not partition.on_npu(node):
            names.update(value.name for value in node.results)
        if follows or (partition.on_npu(node) and node.kind not in (QUANTIZE, DEQUANTIZE)):
            after_npu.add(node)
    return names

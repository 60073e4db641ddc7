"""Find the one part of a model that a chip without a CPU fallback should run.

Such a chip's parser takes what lies between start and end nodes. All inputs of
a start node are fed from outside, so no node of the part may read both a tensor
of the host and one of the part.
"""

from collections import Counter
from collections.abc import Iterable

from qopt.errors import QoptError
from qopt.graph.core import Graph, Node, Value
from qopt.graph.cost import macs
from qopt.graph.extract import extract
from qopt.reports import Cut
from qopt.rewriter.edits.cuts import cut_tail
from qopt.targets.judge import Judge
from qopt.targets.partition import Partition
from qopt.targets.target import Target


def needed_cut(graph: Graph, target: Target) -> Cut | None:
    """Where the chip must start and end, if it cannot take the whole."""
    if target.cpu_fallback or any(not value.is_fixed for value in graph.inputs):
        return None
    part = _largest_part(graph, target)
    if part is graph:
        return None
    front = _front(graph, target)
    if front is not None and _work(front) >= _work(part):
        part = front

    own = {value.name for value in graph.inputs}
    starts = [n for n in part.ordered() if any(v.is_input and v.name not in own for v in n.reads)]
    # Once a start is named, the parser must be told of the model's inputs too.
    inputs = [v.name for v in part.inputs if starts and not set(part.readers(v)) <= set(starts)]
    ends = list(dict.fromkeys(value.producer for value in part.outputs if value.producer))
    uses, total = Counter(node.name for node in graph), _work(graph)
    nameless = [n.label for n in dict.fromkeys(starts + ends) if not n.name or uses[n.name] > 1]
    note = f"{', '.join(map(repr, nameless))}: no node name of its own; `qopt rewrite` gives one"
    return Cut(
        start_nodes=inputs + [node.label for node in starts],
        end_nodes=[node.label for node in ends],
        host_nodes=len(graph) - len(part),
        host_share=1 - _work(part) / total if total else 0.0,
        notes=[note] if nameless else [],
    )


def _work(nodes: Iterable[Node]) -> int:
    return sum(map(macs, nodes))


def _front(graph: Graph, target: Target) -> Graph | None:
    """What --cut-tail leaves, if the chip takes all of it."""
    try:
        head = cut_tail(graph, target)[0]
    except QoptError:
        return None
    partition = Partition(Judge(head, target))
    return head if all(map(partition.on_npu, partition.nodes)) else None


def _largest_part(graph: Graph, target: Target) -> Graph:
    # A cut can go through a pattern that was accepted as a whole, so each part is judged anew.
    while True:
        partition = Partition(Judge(graph, target))
        if all(map(partition.on_npu, partition.nodes)):
            return graph
        groups = [_fed_at_its_start(graph, group) for group in partition.subgraphs]
        best = max(groups, key=lambda group: (_work(group), len(group)), default=set[Node]())
        nodes = [node for node in partition.nodes if node in best]
        ends = [
            value
            for node in nodes
            for value in node.results
            if not value.is_weight
            and (value.is_output or not best.issuperset(graph.readers(value)))
        ]
        graph = extract(graph, [v for node in nodes for v in _from_host(node, best)], ends)


def _from_host(node: Node, members: set[Node]) -> list[Value]:
    return [v for v in node.reads if v.producer and v.producer not in members and not v.is_weight]


def _fed_at_its_start(graph: Graph, group: list[Node]) -> set[Node]:
    """The group without all that comes before a node which reads from the host."""
    members = set(group)
    pending = [node for node in group if _from_host(node, members)]
    while pending:
        for value in pending.pop().reads:
            if value.producer in members and value.producer and not value.is_weight:
                members.remove(value.producer)
                readers = graph.consumers(value.producer)
                pending += [value.producer, *(node for node in readers if node in members)]
    return members

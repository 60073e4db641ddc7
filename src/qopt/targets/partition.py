"""Group the accepted nodes into the subgraphs that would run on the NPU.

Each subgraph is convex: no path leaves it and comes back, so it can run in one
call. A vendor's partitioner may cut differently; this counts what the limits
alone make necessary.
"""

from collections.abc import Iterable

import networkx as nx

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Node, Value
from qopt.rulelang.outcomes import Reason
from qopt.targets.heads import host_part
from qopt.targets.judge import Judge, Verdict


class Partition:
    def __init__(self, judge: Judge) -> None:
        self._graph, self._target = judge.graph, judge.target
        self.nodes = self._graph.ordered()
        self.verdicts = {node: judge.verdict(node) for node in self.nodes}
        for node, rule in host_part(self._graph, self._target).items():
            self.verdicts[node] = Verdict("rejected", rule, Reason("a place before the cut"))
        self._scalar_makers = {n for n in self.nodes for value in n.results if value.shape == ()}
        self.subgraphs = self._subgraphs()
        while self._demote():
            self.subgraphs = self._subgraphs()

    def on_npu(self, node: Node) -> bool:
        return self.verdicts[node].status == "accepted"

    def _demote(self) -> bool:
        """Move to the CPU what is fine by itself but not in its subgraph."""
        target, moved = self._target, False
        for group in self.subgraphs:
            members = set(group)
            kinds = {node.kind for node in group} - {QUANTIZE, DEQUANTIZE}
            if kinds and kinds <= set(target.never_alone):
                reason = Reason("a subgraph that does more than change shapes")
                moved |= self._reject(group, reason)
            elif target.keeps_scalars:
                leaking = [n for n in group if n in self._scalar_makers and self._leaks(n, members)]
                moved |= self._reject(leaking, Reason("no rank-0 tensor to leave its subgraph"))
        return moved

    def _reject(self, nodes: list[Node], reason: Reason) -> bool:
        self.verdicts.update(dict.fromkeys(nodes, Verdict("rejected", None, reason)))
        return bool(nodes)

    def _leaks(self, node: Node, members: set[Node]) -> bool:
        return any(
            value.shape == ()
            and not value.is_weight
            and (value.is_output or not members.issuperset(self._graph.readers(value)))
            for value in node.results
        )

    def _subgraphs(self) -> list[list[Node]]:
        groups = _connected(self._stages())
        if len(groups) > 1:
            groups = _merged(self._graph, self.nodes, groups)
        # Dequantized weights that only the CPU reads are no subgraph.
        return [g for g in groups if not all(v.is_weight for node in g for v in node.results)]

    def _stages(self) -> dict[Node, int]:
        """For each NPU node, how often the data has gone to the CPU and back on the way to it."""
        stages: dict[Node, int] = {}
        earliest: dict[Node, int] = {}  # the first stage that can read the node's results
        for node in self.nodes:
            stage, on_npu = 0, self.on_npu(node)
            for feeder in self._graph.producers(node):
                stage = max(stage, earliest[feeder] + (not on_npu and feeder in stages))
            earliest[node] = stage
            if on_npu:
                stages[node] = stage
        return stages


def _connected(stages: dict[Node, int]) -> list[list[Node]]:
    """The nodes of one stage that tensors join, in the order given."""
    joined: nx.utils.UnionFind[Node] = nx.utils.UnionFind()
    first: dict[tuple[Value, int], Node] = {}
    for node, stage in stages.items():
        for value in node.reads:
            if value.producer and stages.get(value.producer) == stage:
                joined.union(value.producer, node)
            elif value.const is None:
                joined.union(first.setdefault((value, stage), node), node)
    groups: dict[Node, list[Node]] = {}
    for node in stages:
        groups.setdefault(joined[node], []).append(node)
    return list(groups.values())


def _merged(graph: Graph, nodes: Iterable[Node], groups: list[list[Node]]) -> list[list[Node]]:
    """Join neighbouring groups wherever the direct edge is the only way between them."""
    members = {group[0]: group for group in groups}
    leader = {node: group[0] for group in groups for node in group}
    quotient: nx.DiGraph[Node] = nx.DiGraph()
    for node in nodes:
        for feeder in graph.producers(node):
            if (tail := leader.get(feeder, feeder)) is not (head := leader.get(node, node)):
                quotient.add_edge(tail, head)
    for tail in [key for key in reversed(members) if key in quotient]:
        for head in [key for key in quotient.successors(tail) if key in members]:
            quotient.remove_edge(tail, head)
            if nx.has_path(quotient, tail, head):
                quotient.add_edge(tail, head)
                continue
            nx.contracted_nodes(quotient, head, tail, self_loops=False, copy=False)
            members[head] += members.pop(tail)
            break
    return list(members.values())

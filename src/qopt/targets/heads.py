"""Find the nodes that a target's @cut rules leave to the host.

A @cut rule returns the tensors at which the NPU's part should end. All that is
computed from them is the host's, even where the chip would take it.
"""

from collections.abc import Iterator

from qopt.graph.core import Graph, Node, Value
from qopt.graph.cost import macs
from qopt.graph.dims import Undecided
from qopt.rulelang.frame import Frame
from qopt.rulelang.matcher import Matcher
from qopt.rulelang.outcomes import Declined, RuleError
from qopt.rulelang.rule import Rule, RuleSet
from qopt.rulelang.values import show
from qopt.targets.target import Target

# A pattern in the middle of a model can look like its head; what follows tells them apart.
MOST_HOST_SHARE = 0.25


def host_part(graph: Graph, target: Target) -> dict[Node, Rule]:
    rules = RuleSet((rule for rule in target.rules if rule.kind == "cut"), judging=True)
    found: dict[Node, Rule] = {}
    if not rules.rules:
        return found
    most = MOST_HOST_SHARE * sum(map(macs, graph))
    for node in graph.ordered():
        for rule in rules.rooted_at(node):
            for ends in _ends(graph, target, rule, node):
                later = _computed_from(graph, ends)
                if sum(map(macs, later)) <= most:
                    found = dict.fromkeys(later, rule) | found
    return found


def _ends(graph: Graph, target: Target, rule: Rule, node: Node) -> Iterator[list[Value]]:
    for match in Matcher(graph, judging=True).matches(rule.pattern, node):
        frame = Frame(graph, target.chip)
        try:
            returned = rule.evaluate(match, frame)
        except (Declined, Undecided):
            continue
        ends = returned if isinstance(returned, list) else [returned]
        if not all(isinstance(end, Value) for end in ends):
            problem = f"{rule.name} returned {show(returned)}"
            raise RuleError(rule.path, rule.line, problem, "return the tensors to end at")
        if not frame.undecided:
            yield ends


def _computed_from(graph: Graph, ends: list[Value]) -> set[Node]:
    nodes = set[Node]()
    pending = [reader for end in ends for reader in graph.readers(end)]
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes.add(node)
            pending += graph.consumers(node)
    return nodes

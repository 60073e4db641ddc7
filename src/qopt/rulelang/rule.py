"""A loaded rule, and sets of rules indexed by the operators that they match."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qopt.graph.core import Graph, Node
from qopt.graph.dims import Undecided
from qopt.graph.quantized import readers_past_pairs, under_pairs
from qopt.graph.spelling import Unbuildable
from qopt.rulelang.expressions import Code
from qopt.rulelang.frame import Frame
from qopt.rulelang.matcher import Match
from qopt.rulelang.outcomes import Declined, Reason
from qopt.rulelang.patterns import Part, Path, calls, needs_a_node, paths_to_root
from qopt.rulelang.values import ANY

REWRITE_KINDS = ("simplify", "legalize", "prefer", "approximate")
TARGET_KINDS = ("accept", "limit", "warn", "cut")


@dataclass(eq=False)
class Rule:
    name: str
    kind: str
    doc: str
    doc_line: int
    path: str
    line: int
    text: str
    pattern: Part
    variables: frozenset[str]
    body: Code
    shared: bool  # inner nodes of a match may have other readers, and then stay for them
    built_in: bool

    @property
    def summary(self) -> str:
        return " ".join(self.doc.split("\n\n")[0].split())

    @property
    def is_users_preference(self) -> bool:
        return self.kind == "prefer" and not self.built_in

    @cached_property
    def paths(self) -> list[Path]:
        return paths_to_root(self.pattern)

    @cached_property
    def _roots(self) -> list[tuple[frozenset[str], list[frozenset[str]]]]:
        """The operators that the root can be, each with those that must feed it."""
        return [
            (
                call.ops,
                [
                    frozenset().union(*(below.ops for below in calls(child)))
                    for child in call.inputs
                    if needs_a_node(child)
                ],
            )
            for call in calls(self.pattern)
        ]

    @cached_property
    def spans_nodes(self) -> bool:
        return any(len(path) > 1 for path in self.paths)

    def evaluate(self, match: Match, frame: Frame) -> Any:
        """What the body returns. Raises `Declined` or `Undecided` where it does not apply."""
        if match.miss:
            if match.miss.needs.startswith("auto_pad") and not match.nodes[0].reads[0].is_fixed:
                raise Undecided
            raise Declined(match.miss)
        try:
            return self.body(dict.fromkeys(self.variables) | match.bindings, frame)
        except Unbuildable as problem:
            raise Declined(Reason(str(problem))) from None

    def may_start_at(self, kind: str, feeders: frozenset[str]) -> bool:
        """A quick test on the root's operator and those that feed it."""
        for ops, needed in self._roots:
            if (kind in ops or ANY in ops) and all(ANY in n or n & feeders for n in needed):
                return True
        return False


class RuleSet:
    def __init__(self, rules: Iterable[Rule], judging: bool = False) -> None:
        self.rules = list(rules)
        self._judging = judging
        self._by_root: dict[tuple[str, frozenset[str]], list[Rule]] = {}
        self._by_member: dict[str, dict[Path, list[Rule]]] = {}

    def rooted_at(self, node: Node) -> list[Rule]:
        reads = map(under_pairs, node.reads) if self._judging else node.reads
        key = node.kind, frozenset([v.producer.kind for v in reads if v.producer is not None])
        if key not in self._by_root:
            self._by_root[key] = [rule for rule in self.rules if rule.may_start_at(*key)]
        return self._by_root[key]

    def around(self, graph: Graph, node: Node) -> list[tuple[Rule, Node]]:
        """Each rule, with a root, whose match there could include `node`."""
        found = {(rule, node): None for rule in self.rooted_at(node)}
        reached: dict[Path, list[Node]] = {(): [node]}
        for path, rules in self._paths_from(node.kind).items():
            for root in self._follow(graph, path, reached):
                starting = self.rooted_at(root)
                found.update(((rule, root), None) for rule in rules if rule in starting)
        return list(found)

    def _paths_from(self, kind: str) -> dict[Path, list[Rule]]:
        if kind not in self._by_member:
            paths = self._by_member[kind] = {}
            for rule in self.rules:
                for first, *above in rule.paths:
                    if above and (kind in first or ANY in first):
                        paths.setdefault(tuple(above), []).append(rule)
        return self._by_member[kind]

    def _follow(self, graph: Graph, path: Path, reached: dict[Path, list[Node]]) -> list[Node]:
        if path not in reached:
            reached[path] = [
                reader
                for node in self._follow(graph, path[:-1], reached)
                for value in node.results
                for reader in (
                    readers_past_pairs(graph, value) if self._judging else graph.readers(value)
                )
                if reader.kind in path[-1] or ANY in path[-1]
            ]
        return reached[path]

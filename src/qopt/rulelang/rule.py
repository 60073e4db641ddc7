"""A loaded rule, and sets of rules indexed by the operators that they match."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

from qopt.graph.core import Graph, Node
from qopt.graph.dims import Undecided
from qopt.graph.forms import context_of, form_of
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
_kind_of = attrgetter("kind")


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
    def depth(self) -> int:
        """The most nodes on a way from the pattern's inputs to its result."""
        return max(map(len, self.paths))

    @property
    def spans_nodes(self) -> bool:
        return self.depth > 1

    def fits_a_context(self, graph: Graph) -> bool:
        """Whether a node's context holds all that the pattern can see from there."""
        return self.depth <= 2 and not graph.has_pairs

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
    """Sets of one `name` share what they learn, so they must be the same rules for one chip."""

    def __init__(self, rules: Iterable[Rule], judging: bool = False, name: str = "") -> None:
        self.rules = list(rules)
        self._judging = judging
        self._memo_key = name or self
        self._by_root: dict[tuple[str, frozenset[str]], list[Rule]] = {}
        self._by_member: dict[str, dict[Path, list[Rule]]] = {}
        self._by_readers: dict[tuple[str, ...], dict[Path, list[Rule]]] = {}

    def rooted_at(self, node: Node) -> list[Rule]:
        reads = map(under_pairs, node.reads) if self._judging else node.reads
        key = node.kind, frozenset([v.producer.kind for v in reads if v.producer is not None])
        if key not in self._by_root:
            self._by_root[key] = [rule for rule in self.rules if rule.may_start_at(*key)]
        return self._by_root[key]

    def open_at(self, graph: Graph, node: Node) -> list[Rule]:
        """The rules rooted at the node, less those that were dismissed at one like it."""
        if not self.rules:
            return self.rules
        if graph.has_pairs:
            return self._not_dismissed(graph, node)
        memo = context_of(graph, node).memo
        rules: list[Rule] | None = memo.get(self._memo_key)
        if rules is None:
            rules = memo[self._memo_key] = self._not_dismissed(graph, node)
        return rules

    def dismiss(self, graph: Graph, node: Node, rule: Rule) -> None:
        """The rule has declined every match at this root, and has read nothing but their forms."""
        if rule.depth == 1:
            form_of(graph, node).memo.setdefault(self._memo_key, set()).add(rule)
        if rule.fits_a_context(graph):
            rules = [other for other in self.open_at(graph, node) if other is not rule]
            context_of(graph, node).memo[self._memo_key] = rules

    def _not_dismissed(self, graph: Graph, node: Node) -> list[Rule]:
        if not (rules := self.rooted_at(node)):
            return rules
        dismissed = form_of(graph, node).memo.get(self._memo_key, ())
        return [rule for rule in rules if rule not in dismissed]

    def around(self, graph: Graph, node: Node) -> list[tuple[Rule, Node]]:
        """Each open rule, with a root, whose match there could include `node`."""
        return [(rule, node) for rule in self.open_at(graph, node)] + self.above(graph, node)

    def above(self, graph: Graph, node: Node) -> list[tuple[Rule, Node]]:
        """The same for roots other than the node itself, and whether or not a rule is open."""
        if not (paths := self._paths_through(graph, node)):
            return []
        found: dict[tuple[Rule, Node], None] = {}
        reached: dict[Path, list[Node]] = {(): [node]}
        for path, rules in paths.items():
            for root in self._follow(graph, path, reached):
                starting = self.rooted_at(root)
                found.update({(rule, root): None for rule in rules if rule in starting})
        return list(found)

    def may_include(self, kind: str) -> bool:
        return kind in self._members or ANY in self._members

    @cached_property
    def _members(self) -> set[str]:
        return {kind for rule in self.rules for path in rule.paths for kind in path[0]}

    def _paths_through(self, graph: Graph, node: Node) -> dict[Path, list[Rule]]:
        """The ways up to a root that begin with one of the node's readers."""
        key = node.kind, *map(_kind_of, self._consumers(graph, node))
        paths = self._by_readers.get(key)
        if paths is None:
            kinds, every = {*key[1:], ANY}, self._paths_from(node.kind)
            paths = self._by_readers[key] = {p: rules for p, rules in every.items() if p[0] & kinds}
        return paths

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
                for reader in self._consumers(graph, node)
                if reader.kind in path[-1] or ANY in path[-1]
            ]
        return reached[path]

    def _consumers(self, graph: Graph, node: Node) -> list[Node]:
        if self._judging and graph.has_pairs:
            return [reader for value in node.results for reader in readers_past_pairs(graph, value)]
        return graph.consumers(node)

"""Apply passes and rules from a worklist until none of them applies.

A step puts only what it touched back on the list, so the work follows the
changes and not the size of the graph.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

from qopt.graph.core import Node
from qopt.rewriter.blueprints import Site
from qopt.rewriter.firing import fire
from qopt.rewriter.passes import NodePass
from qopt.rewriter.workspace import Workspace
from qopt.rulelang.outcomes import Declined, Reason
from qopt.rulelang.rule import Rule, RuleSet
from qopt.rulelang.values import reads_beyond_forms

# Steps in a row that rewrite each other's results without shrinking the graph.
MOST_GENERATIONS = 24
_STEPS_PER_NODE = 64


class Runaway(Exception):
    """Rules keep firing without the graph coming to rest."""

    def __init__(self, rules: Sequence[str]) -> None:
        self.rules = list(rules)


class Sweep:
    """`forced` rules fire wherever they match; others only where the target loses nothing."""

    def __init__(
        self,
        space: Workspace,
        rules: Sequence[Rule] = (),
        passes: Sequence[NodePass] = (),
        forced: bool = False,
        protected: Sequence[Rule] = (),
        tidy: "Sweep | None" = None,
    ) -> None:
        self.space = space
        self.rules = RuleSet(rules)
        self.declines: dict[str, Reason] = {}  # the last reason of each forced rule
        self._passes = passes
        self._forced = forced
        self._protected = {rule.name: rule for rule in protected}
        self._tidy = tidy
        self._generations: dict[Node, tuple[str, ...]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._passes and not self.rules.rules

    def run(self, nodes: Iterable[Node], commit: Callable[[], None] = lambda: None) -> None:
        """`commit` is called after each step that stays."""
        graph = self.space.graph
        queue = deque(dict.fromkeys(nodes))
        queued, fired = set(queue), list[str]()
        budget = _STEPS_PER_NODE * (len(graph) + 16)
        journal = graph.journal
        while queue:
            node, mark = queue.popleft(), len(journal)
            queued.remove(node)
            if node not in graph:
                continue
            name = self._visit(node)
            if name:
                fired.append(name)
                if len(fired) > budget:
                    raise Runaway([rule for rule, _ in Counter(fired).most_common(4)])
            if len(journal) > mark:
                again = [root for root in dict.fromkeys(self.affected(mark)) if root not in queued]
                queued.update(again)
                queue.extend(again)
                commit()

    def affected(self, mark: int) -> list[Node]:
        """The nodes at which a rule might fire because of the steps since `mark`."""
        graph, nodes = self.space.graph, self.space.touched(mark)
        return nodes + [root for node in nodes for _, root in self.rules.above(graph, node)]

    def _visit(self, node: Node) -> str | None:
        space, graph = self.space, self.space.graph
        for apply in self._passes:
            if apply(space, node):
                return None
        for rule in self.rules.open_at(graph, node):
            reads = reads_beyond_forms()
            for site in space.blueprints.sites(rule, node):
                if self._attempt(rule, site):
                    return rule.name
            if reads == reads_beyond_forms() and not self._forced:
                self.rules.dismiss(graph, node, rule)
        return None

    def _is_own_result(self, rule: Rule, site: Site) -> bool:
        """A rule that adds to its match would find that match again in what it built."""
        if rule.kind == "simplify" and rule.built_in:
            return False
        return all(node.origin and rule.name in node.origin.rules for node in site.nodes)

    def _note_cycle(self, rule: Rule, root: Node) -> None:
        assert root.origin is not None
        cycle = root.origin.rules[root.origin.rules.index(rule.name) :]
        if len(cycle) > 1 and (self._forced or not rule.built_in):
            self.space.note(f"stopped a cycle: {', '.join(cycle)} undo each other's work")
        elif rule.kind == "simplify":
            self.space.note(f"{rule.name} matches its own result, and was applied only once")

    def _attempt(self, rule: Rule, site: Site) -> bool:
        space, mark, size = self.space, self.space.mark, len(self.space.graph)
        try:
            fire(space, rule, site)
        except Declined as declined:
            if self._forced:
                self.declines[rule.name] = declined.reason
            return False
        if len(space.graph) >= size and self._is_own_result(rule, site):
            space.graph.undo(mark)
            self._note_cycle(rule, site.nodes[0])
            return False
        if self._tidy and not self._forced:
            self._tidy.run(space.added(mark))
        if not self._forced and (self.undoes(site.nodes, mark) or not space.keeps_legality(mark)):
            space.graph.undo(mark)
            return False
        # Our own simplifications may rightly pass a node down a long chain; the budget bounds them.
        earlier = max((self._generations.get(node, ()) for node in site.nodes), key=len)
        if len(space.graph) >= size and (earlier or self._forced or not rule.built_in):
            if len(earlier) >= MOST_GENERATIONS:
                raise Runaway(list(dict.fromkeys([rule.name, *earlier[:-9:-1]])))
            self._generations.update(dict.fromkeys(space.added(mark), (*earlier, rule.name)))
        return True

    def undoes(self, gone: Iterable[Node], mark: int) -> bool:
        """Whether a protected rule that made these nodes would now have to fire again."""
        names = {name for node in gone if node.origin for name in node.origin.rules}
        space = self.space
        for rule in (self._protected[name] for name in sorted(names & self._protected.keys())):
            for node in space.added(mark):
                for again in space.blueprints.sites(rule, node):
                    before = space.mark
                    try:
                        fire(space, rule, again)
                    except Declined:
                        continue
                    space.graph.undo(before)
                    return True
        return False

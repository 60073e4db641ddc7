"""Replace nodes that the target rejects with equal nodes that it accepts.

Each candidate is tried in the graph, tidied and legalized in turn, and taken
back unless all of it is accepted. A user's preferences go first, and then larger
matches. Among equal ones the cheapest wins, and then the rule's name, so the
result never varies.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from qopt.graph.core import Change, Node
from qopt.graph.forms import form_of
from qopt.graph.spelling import Unbuildable
from qopt.rewriter.firing import fire
from qopt.rewriter.passes import expand_definition
from qopt.rewriter.sweep import Sweep
from qopt.rewriter.workspace import Workspace
from qopt.rulelang.outcomes import Declined, Reason
from qopt.rulelang.rule import Rule, RuleSet

MOST_DEPTH = 16
MOST_TRIALS = 1500  # for one node, with all that it leads to


class _Candidate(NamedTuple):
    size: int
    name: str
    apply: Callable[[], None]
    is_users_preference: bool = False

    @property
    def rank(self) -> tuple[bool, int]:
        return not self.is_users_preference, -self.size


class Legalizer:
    """No candidate may undo the work of a rule that `guard` protects."""

    def __init__(
        self, space: Workspace, rules: Sequence[Rule], tidy: Sweep, guard: Sweep, expands: bool
    ) -> None:
        self.space = space
        self.tried: dict[Node, dict[str, Reason]] = {}  # why each rule left a node as it is
        self._rules = RuleSet(rules)
        self._tidy = tidy
        self._guard = guard
        self._expands = expands
        self._trials = 0
        self._winners: dict[Hashable, int] = {}
        self._hopeless: dict[Hashable, dict[str, Reason]] = {}
        # For the node in hand: where its trials begin, and at what depth each dead end was met.
        self._start = 0
        self._dead_ends: dict[Hashable, int] = {}
        self._too_deep = 0

    def legalize(self, node: Node) -> bool:
        form = self._outline(node)
        if form in self._hopeless:
            self.tried[node] = self._hopeless[form]
            return False
        self._trials, self.tried[node] = 0, {}
        self._start, self._dead_ends = self.space.mark, {}
        if self._fix(node, (), self.tried[node]):
            del self.tried[node]
            return True
        if self._trials > MOST_TRIALS:
            self._hopeless[form] = self.tried[node]
            rules = ", ".join(self.tried[node])
            self.space.note(
                f"gave up on {node!r} after {MOST_TRIALS} trials that began with {rules}"
            )
        return False

    def _outline(self, node: Node) -> int:
        return form_of(self.space.graph, node).outline

    def _candidates(self, node: Node) -> list[_Candidate]:
        space, found = self.space, []
        for rule, root in self._rules.around(space.graph, node):
            for site in space.blueprints.sites(rule, root):
                if node in site.nodes:
                    apply, size = partial(fire, space, rule, site), len(site.nodes)
                    found.append(_Candidate(size, rule.name, apply, rule.is_users_preference))
        # Where a rule for this operator has declined, its definition would make the same mistake.
        if self._expands and not any(candidate.size == 1 for candidate in found):
            found.append(
                _Candidate(0, "expand_definition", partial(expand_definition, space, node))
            )
        return sorted(found, key=attrgetter("rank", "name"))

    def _fix(self, node: Node, above: tuple[Hashable, ...], reasons: dict[str, Reason]) -> bool:
        if all(value.const is not None for value in node.reads):
            if not node.domain and node.reads:
                reasons["fold_constants"] = Reason(
                    "--enable fold_large_constants for a large result"
                )
            return False
        graph, form = self.space.graph, self._outline(node)
        # The same node after the same operators again means that the rules go round in a circle.
        producers = graph.producers(node)
        place = form, *[other.kind for other in producers]
        if place in above:
            return False
        # Many orders of the same rules lead to one dead end, and each would explore it again.
        neighbours = producers + graph.consumers(node)
        spot = form, tuple(map(self._outline, neighbours)), self._is_new(node) or node
        least = self._dead_ends.get(spot, MOST_DEPTH)
        if len(above) >= least:
            self._too_deep += least > 0
            return False
        too_deep = self._too_deep
        if self._choose(node, form, neighbours, (*above, place), reasons):
            return True
        self._dead_ends[spot] = len(above) if self._too_deep > too_deep else 0
        return False

    def _is_new(self, node: Node) -> bool:
        return node in self.space.added(self._start)

    def _choose(
        self,
        node: Node,
        form: Hashable,
        neighbours: list[Node],
        above: tuple[Hashable, ...],
        reasons: dict[str, Reason],
    ) -> bool:
        candidates = self._candidates(node)
        near = tuple([other.kind for other in neighbours])
        situation = form, near, *[candidate[:2] for candidate in candidates]
        # Models repeat their layers: what won for one is tried alone for the next.
        if situation in self._winners:
            known = candidates[self._winners[situation]]
            if self._cheapest([known], node, above, {}):
                return True
        for _, equals in groupby(candidates, key=lambda candidate: candidate.rank):
            if winner := self._cheapest(list(equals), node, above, reasons):
                self._winners[situation] = candidates.index(winner)
                return True
        return False

    def _cheapest(
        self,
        candidates: list[_Candidate],
        node: Node,
        above: tuple[Hashable, ...],
        reasons: dict[str, Reason],
    ) -> _Candidate | None:
        """Leaves the cheapest candidate that works in the graph."""
        space, mark = self.space, self.space.mark
        best: tuple[tuple[int, ...], _Candidate, list[Change]] | None = None
        for candidate in candidates:
            reason = self._try(candidate, node, above)
            if reason is None:
                if len(candidates) == 1:
                    return candidate
                cost = space.cost_since(mark)
                if best is None or cost < best[0]:
                    if candidate is candidates[-1]:
                        return candidate
                    best = cost, candidate, space.graph.journal[mark:]
            elif reason.needs:
                reasons.setdefault(candidate.name, reason)
            space.graph.undo(mark)
        if best is None:
            return None
        space.graph.redo(best[2])
        return best[1]

    def _try(self, candidate: _Candidate, node: Node, above: tuple[Hashable, ...]) -> Reason | None:
        """Leaves the candidate in the graph, and says what is wrong with it, if anything."""
        space, mark = self.space, self.space.mark
        if self._trials > MOST_TRIALS:
            return Reason(f"more than {MOST_TRIALS} trials")
        try:
            candidate.apply()
        except Declined as declined:
            return declined.reason
        except Unbuildable:
            return Reason("")  # most operators have no definition; that is no news
        self._trials += 1
        self._tidy.run(self._tidy.affected(mark))
        pending = space.added(mark)
        while pending:
            for new in pending:
                if (
                    new in space.graph
                    and space.judge.rejects(new)
                    and not self._mend(new, above, mark)
                ):
                    return self._blame(new)
            pending = [new for new in space.added(mark) if space.judge.rejects(new)]
        if node in space.graph and space.judge.rejects(node):
            return self._blame(node)
        if self._guard.undoes(space.removed(mark), mark):
            return Reason("a result that keeps what --enable or your @prefer rule asked for")
        return None if space.keeps_legality(mark) else Reason("its neighbours to stay accepted")

    def _mend(self, node: Node, above: tuple[Hashable, ...], mark: int) -> bool:
        if self._fix(node, above, {}):
            return True
        # It may only be the seam to a rejected neighbour, and go when that is rewritten too.
        graph, judge, new = self.space.graph, self.space.judge, set(self.space.added(mark))
        for other in graph.producers(node) + graph.consumers(node):
            if other not in graph or other in new or not judge.rejects(other):
                continue
            # Only the depth carries over to the model's own nodes: a chain may well repeat a form.
            history = above if self._is_new(other) else (None,) * len(above)
            if self._fix(other, history, {}) and not (node in graph and judge.rejects(node)):
                return True
        return False

    def _blame(self, node: Node) -> Reason:
        verdict = self.space.judge.verdict(node)
        assert verdict.reason is not None
        problem = verdict.reason if verdict.rule else "is not supported"
        return Reason("a result that the target takes", f"its {node.op} {problem}")

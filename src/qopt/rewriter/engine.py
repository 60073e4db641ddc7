"""Run the phases over a graph until a whole round changes nothing."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice

from qopt.graph.core import Graph, Node
from qopt.rewriter import passes
from qopt.rewriter.legalizer import Legalizer
from qopt.rewriter.selection import Selection
from qopt.rewriter.sequences import unroll_sequences
from qopt.rewriter.sweep import Runaway, Sweep
from qopt.rewriter.versions import lower_opset, opsets_worth_trying, raise_opset, record_upgrade
from qopt.rewriter.workspace import Workspace
from qopt.targets.target import Target

MOST_ROUNDS = 16


class Engine:
    """With `rewinds` the journal is kept, and with it every weight that was replaced.

    `opset` is the one that the user asks for; without it the engine chooses.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        selection: Selection,
        rewinds: bool = False,
        opset: int | None = None,
    ):
        self.space = space = Workspace(graph, target)
        self.opset_obstacle: str | None = None
        self._wanted_opset = opset
        self._selection = selection
        self._rewinds = rewinds
        folding = self._enabled(
            dead_code=passes.dead_code,
            fold_constants=passes.fold_constants,
            fold_large_constants=passes.fold_large_constants,
            inline_constant_if=passes.inline_constant_if,
            unroll_sequences=unroll_sequences,
            unused_outputs=passes.unused_outputs,
        )
        merging = self._enabled(common_subexpressions=passes.CommonSubexpressions())
        protected = selection.forced + selection.prefer
        self._fold = Sweep(space, passes=folding)
        self._tidy = Sweep(space, selection.simplify, folding + merging, protected=protected)
        self.forced = Sweep(space, selection.forced, forced=True, protected=selection.forced)
        own = [rule for rule in selection.prefer if not rule.built_in]
        library = [rule for rule in selection.prefer if rule.built_in]
        self._own_prefer = Sweep(space, own, protected=selection.forced, tidy=self._fold)
        self._prefer = Sweep(space, library, protected=selection.forced + own, tidy=self._fold)
        self._expands = "expand_definition" in selection.passes
        self.legalizer = Legalizer(
            space, selection.legalize, self._tidy, self._prefer, self._expands
        )

    def _enabled(self, **candidates: passes.NodePass) -> list[passes.NodePass]:
        return [apply for name, apply in candidates.items() if name in self._selection.passes]

    def fold(self) -> None:
        if "freeze_defaults" in self._selection.passes:
            passes.freeze_defaults(self.space)
        self._sweep(self._fold)

    def run(self, unshare: Sequence[Node] = ()) -> None:
        history = self.space.history
        record_upgrade(self.space)
        passes.unshare(self.space, unshare)
        if "raise_opset" in self._selection.passes:
            raise_opset(self.space, self._wanted_opset)  # first, so that rules build in it
        self.fold()
        phases: list[Callable[[], None]] = [
            partial(self._sweep, self.forced),
            partial(self._sweep, self._tidy),
            self._legalize,
            partial(self._sweep, self._own_prefer),
            partial(self._sweep, self._prefer),
        ]
        # Every phase must have seen the whole graph as it ends, or a second run could change it.
        idle = 0
        for phase in islice(cycle(phases), MOST_ROUNDS * len(phases)):
            last = history.last
            phase()
            idle = idle + 1 if history.last is last else 0
            if idle == len(phases):
                self.opset_obstacle = self._settle_opset()
                idle = idle if history.last is last else 0
            if idle == len(phases):
                return
        recent = Counter(step.rule for step in history.steps()[-MOST_ROUNDS:])
        raise Runaway([name for name, _ in recent.most_common(4)])

    def _settle_opset(self) -> str | None:
        """Move to the opset that the model should end in, or else say what prevents that."""
        space, wanted, enabled = self.space, self._wanted_opset, self._selection.passes
        if "raise_opset" in enabled:
            if obstacle := raise_opset(space, wanted):
                return obstacle
            for opset in () if wanted else opsets_worth_trying(space.graph, space.target):
                if self._raise_if_it_helps(opset):
                    break
        if "lower_opset" in enabled:
            return lower_opset(space, self._tidy, self._expands, wanted)
        return None

    def _raise_if_it_helps(self, opset: int) -> bool:
        """Keep the later opset only if the target then rejects fewer nodes."""
        space, tried = self.space, self.legalizer.tried
        if not any("opset" in why.needs for reasons in tried.values() for why in reasons.values()):
            return False
        mark, earlier = space.mark, dict(tried)
        rejected = sum(map(space.judge.rejects, space.graph))
        if raise_opset(space, opset) is None:
            self._legalize(commits=False)
            if sum(map(space.judge.rejects, space.graph)) < rejected:
                return True
        space.graph.undo(mark)
        tried.clear()
        tried.update(earlier)
        return False

    def _sweep(self, sweep: Sweep) -> None:
        if not sweep.is_empty:
            sweep.run(self.space.graph.ordered(), self._commit)

    def _legalize(self, commits: bool = True) -> None:
        space = self.space
        self.legalizer.tried.clear()
        for node in space.graph.ordered():
            if node in space.graph and space.judge.rejects(node):
                self.legalizer.legalize(node)
                if commits:
                    self._commit()

    def _commit(self) -> None:
        if not self._rewinds:
            self.space.graph.journal.clear()

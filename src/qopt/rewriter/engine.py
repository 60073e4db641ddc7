"""Run the phases over a graph until a whole round changes nothing."""

from collections import Counter
from collections.abc import Sequence

from qopt.graph.core import Graph, Node
from qopt.rewriter import passes
from qopt.rewriter.legalizer import Legalizer
from qopt.rewriter.selection import Selection
from qopt.rewriter.sweep import Runaway, Sweep
from qopt.rewriter.versions import lower_opset
from qopt.rewriter.workspace import Workspace
from qopt.targets.target import Target

MOST_ROUNDS = 16


class Engine:
    """With `rewinds` the journal is kept, and with it every weight that was replaced."""

    def __init__(self, graph: Graph, target: Target, selection: Selection, rewinds: bool = False):
        self.space = space = Workspace(graph, target)
        self.opset_obstacle: str | None = None
        self._selection = selection
        self._rewinds = rewinds
        folding = self._enabled(
            dead_code=passes.dead_code,
            fold_constants=passes.fold_constants,
            fold_large_constants=passes.fold_large_constants,
            inline_constant_if=passes.inline_constant_if,
            unused_outputs=passes.unused_outputs,
        )
        merging = self._enabled(common_subexpressions=passes.CommonSubexpressions())
        protected = selection.forced + selection.prefer
        self._fold = Sweep(space, passes=folding)
        self._tidy = Sweep(space, selection.simplify, folding + merging, protected=protected)
        self.forced = Sweep(space, selection.forced, forced=True)
        self._prefer = Sweep(space, selection.prefer, protected=selection.forced, tidy=self._fold)
        self._expands = "expand_definition" in selection.passes
        self.legalizer = Legalizer(space, selection.legalize, self._tidy, self._expands)
        self._pending: dict[Sweep, dict[Node, None]] = {}
        self._seen = 0

    def _enabled(self, **candidates: passes.NodePass) -> list[passes.NodePass]:
        return [apply for name, apply in candidates.items() if name in self._selection.passes]

    def fold(self) -> None:
        if "freeze_defaults" in self._selection.passes:
            passes.freeze_defaults(self.space)
        self._fold.run(self.space.graph.ordered())
        self._hand_on()

    def run(self, unshare: Sequence[Node] = ()) -> None:
        space, graph = self.space, self.space.graph
        passes.unshare(space, unshare)
        self.fold()
        nodes = graph.ordered()
        self._pending = {s: dict.fromkeys(nodes) for s in (self.forced, self._tidy, self._prefer)}
        for _ in range(MOST_ROUNDS):
            last = space.history.last
            self._sweep(self.forced)
            self._sweep(self._tidy)
            self._legalize()
            self._sweep(self._prefer)
            if space.history.last is last and "lower_opset" in self._selection.passes:
                self.opset_obstacle = lower_opset(space, self._tidy, self._expands)
                self._hand_on()
            if space.history.last is last:
                return
        recent = Counter(step.rule for step in space.history.steps()[-MOST_ROUNDS:])
        raise Runaway([name for name, _ in recent.most_common(4)])

    def _sweep(self, sweep: Sweep) -> None:
        nodes, self._pending[sweep] = self._pending[sweep], {}
        sweep.run(sorted(nodes, key=lambda node: node.order))
        self._hand_on(but=sweep)

    def _legalize(self) -> None:
        space = self.space
        self.legalizer.tried.clear()
        for node in space.graph.ordered():
            if node in space.graph and space.judge.rejects(node) and self.legalizer.legalize(node):
                self._hand_on(but=self._tidy)

    def _hand_on(self, but: Sweep | None = None) -> None:
        """Tell the other phases where to look again."""
        for sweep, pending in self._pending.items():
            if sweep is not but and (sweep is self._tidy or sweep.rules.rules):
                pending.update(dict.fromkeys(sweep.affected(self._seen)))
        if not self._rewinds:
            self.space.graph.journal.clear()
        self._seen = self.space.mark

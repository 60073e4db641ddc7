"""Find the step that made the results wrong, by rewinding the graph's journal."""

from bisect import bisect_left

from qopt.rewriter.verify.verifier import Verifier
from qopt.rewriter.workspace import Step, Workspace


def step_at_fault(space: Workspace, verifier: Verifier) -> Step | None:
    """The first step after which the graph fails; None if it failed before any."""
    graph, journal = space.graph, list(space.graph.journal)
    ends = [0] + [at + 1 for at, change in enumerate(journal) if change.subject is space.history]

    def fails_at(end: int) -> bool:
        graph.undo(min(end, space.mark))
        graph.redo(journal[space.mark : end])
        return not verifier.passes_again(graph)

    first = bisect_left(ends, True, key=fails_at)
    return journal[ends[first] - 1].new if 0 < first < len(ends) else None

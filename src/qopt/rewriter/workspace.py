"""The graph under rewriting, with the one way in which anything changes it: a step.

A step replaces one node and leaves a valid graph with the same results. Steps
go into the graph's journal, so that a trial can be taken back and a wrong step
can be found by rewinding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qopt.graph.core import Graph, Node, Value
from qopt.graph.cost import macs, moved
from qopt.graph.origin import Origin
from qopt.graph.splice import needed, splice
from qopt.rewriter.blueprints import Blueprints
from qopt.targets.judge import Judge
from qopt.targets.target import Target


class Step(NamedTuple):
    rule: str
    node: str
    before: tuple[str, ...]  # operators
    after: tuple[str, ...]
    previous: Step | None


@dataclass
class History:
    last: Step | None = None

    def steps(self) -> list[Step]:
        steps, step = [], self.last
        while step is not None:
            steps.append(step)
            step = step.previous
        return steps[::-1]


class Workspace:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph = graph
        self.target = target
        self.blueprints = Blueprints(graph, target.chip)
        self.judge = Judge(graph, target)
        self.history = History()
        self.notes: dict[str, None] = {}

    @property
    def mark(self) -> int:
        return len(self.graph.journal)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def log(self, rule: str, node: str, before: Sequence[Node], after: Sequence[Node]) -> None:
        """End a step."""
        was, now = tuple([n.op for n in before]), tuple([n.op for n in after])
        self.graph.assign(self.history, last=Step(rule, node, was, now, self.history.last))

    def replace(
        self,
        rule: str,
        matched: Sequence[Node],
        results: dict[Value, Value],
        built: Sequence[Node] = (),
        leaving: Sequence[Node] | None = None,
    ) -> None:
        """One step: the root `matched[0]` goes, with those matched nodes that are `leaving`."""
        root, nodes = matched[0], needed(built, results.values())
        gone = sorted(matched if leaving is None else leaving, key=lambda node: node.order)
        origin = Origin.merged(rule, [node.origin or Origin((), (node.label,)) for node in gone])
        heirs = [node for node in gone if node.name]
        for node in reversed(nodes):
            # Vendors' options name nodes, so a Conv that absorbs its neighbour stays that Conv.
            if alike := [old for old in heirs if old.op == node.op]:
                heirs.remove(alike[-1])
                node.name = alike[-1].name
            else:
                node.name = self.graph.fresh_name(root.label, f"{node.op}_node")
        splice(self.graph, root, results, nodes, origin)
        self.log(rule, root.label, gone, nodes)

    def added(self, mark: int) -> list[Node]:
        """The nodes made since `mark` that are still there."""
        changes = self.graph.journal[mark:]
        return self.graph.present([c.subject for c in changes if not c.field and c.new])

    def removed(self, mark: int) -> list[Node]:
        """The nodes that have gone since `mark`, with those that came in between."""
        return [c.subject for c in self.graph.journal[mark:] if not c.field and not c.new]

    def touched(self, mark: int) -> list[Node]:
        """The nodes that a pattern may now see differently."""
        graph, nodes = self.graph, []
        for change in graph.journal[mark:]:
            subject = change.subject
            if change.field == "inputs" and isinstance(subject, Node):
                swapped = [
                    v
                    for pair in zip(change.old, change.new, strict=False)
                    if pair[0] is not pair[1]
                    for v in pair
                ]
                nodes += [
                    subject,
                    *(value.producer for value in swapped if value and value.producer),
                ]
            elif isinstance(subject, Node):
                nodes += [subject, *graph.producers(subject)]
            elif isinstance(subject, Value):
                nodes += [*graph.readers(subject), *filter(None, [subject.producer])]
        return graph.present(dict.fromkeys(nodes))

    def keeps_legality(self, mark: int) -> bool:
        """Whether no legal node became illegal since `mark`, and no more came than went."""
        graph, judge = self.graph, self.judge
        near = self.touched(mark)
        near += [reader for node in self.added(mark) for reader in graph.consumers(node)]
        rejected = [node for node in dict.fromkeys(near) if judge.rejects(node)]
        if not rejected:
            return True
        removed, changes = self.removed(mark), graph.undo(mark)
        spoiled = any(node in graph and not judge.rejects(node) for node in rejected)
        came = sum(node not in graph for node in rejected)
        went = sum(node in graph and judge.rejects(node) for node in removed)
        graph.redo(changes)
        return not spoiled and came <= went

    def cost_since(self, mark: int) -> tuple[int, int, int]:
        """The change in multiply-accumulates, elements written and nodes."""
        signed = [(c.subject, 1 if c.new else -1) for c in self.graph.journal[mark:] if not c.field]
        return (
            sum(sign * macs(node) for node, sign in signed),
            sum(sign * moved(node) for node, sign in signed),
            sum(sign for _, sign in signed),
        )

"""How much of its score a quantized model keeps: by labels, the user's function, or an estimate."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qopt import tasks
from qopt.data.dataset import Dataset
from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.extract import copy_of
from qopt.graph.join import joined
from qopt.graph.parts import comparable_tensors
from qopt.graph.spelling import Unbuildable
from qopt.options import HeadOptions, Metric, QuantizeOptions
from qopt.qgraph.runner import Step, Tensors
from qopt.quant.reports import TaskScore
from qopt.tasks import Head, Prediction
from qopt.tasks.predictions import Detections
from qopt.tasks.scoring.scores import CONFIDENT
from qopt.tasks.truth import GroundTruth

Run = Callable[[Tensors], Tensors]
_GENERAL = ("unknown", "map")


@dataclass(frozen=True)
class Task:
    """What a model is for, and what there is to score it with."""

    head: Head
    general: Head  # for the measure that suits any model
    truth: GroundTruth | None
    metric: Metric | None
    inputs: tuple[str, ...]
    tail: Step | None  # what the host does to a cut model's outputs

    @staticmethod
    def of(
        graph: Graph,
        tail: Graph | None,
        dataset: Dataset,
        head: HeadOptions,
        options: QuantizeOptions,
    ) -> "Task":
        # What follows a selection changes wholly at the smallest error, so it is left out.
        comparable = copy_of(graph)
        ends = comparable_tensors(comparable) or comparable.outputs
        comparable.outputs = tuple(value for value in ends if value.const is None)
        general, whole = tasks.recognize(comparable, "unknown"), _with_tail(graph, tail)
        found = tasks.head_of(whole or graph, head)
        truth = None if options.labels is None else GroundTruth(found, dataset, options.labels)
        # The answers to noise are close calls, and tell nothing of the task's score.
        is_trial = dataset.ranges and not (truth or options.metric or options.keep)
        if found.task == "unknown" or is_trial:
            found = replace(general, assumptions=found.assumptions)
        step = Step(tail, tail.ordered(), tail.outputs) if tail and whole else None
        fed = tuple(value.name for value in graph.fed_inputs)
        return Task(found, general, truth, options.metric, fed, step)

    def finished(self, outputs: Tensors) -> Tensors:
        return outputs | self.tail(outputs) if self.tail else outputs

    def head_within(self, graph: Graph) -> Head:
        """The task's head, unless the tensors that it reads were cut off."""
        needed = self.head.raw_tensors or self.head.outputs
        return self.head if graph.values().keys() >= set(needed) else self.general

    @property
    def has_large_answers(self) -> bool:
        return self.head.task in (*_GENERAL, "depth")


def _with_tail(graph: Graph, tail: Graph | None) -> Graph | None:
    """None also if the tail needs more than the model's outputs."""
    if tail is None or {v.name for v in tail.inputs} - {v.name for v in graph.outputs}:
        return None
    try:
        return joined([graph, tail])
    except Unbuildable:
        return None


class Scorer:
    """`runs` are the float model's, with each input's index; it fills `whole` with the first."""

    def __init__(
        self, task: Task, run: Run, runs: Iterable[tuple[int, Tensors]], whole: Sequence[Tensors]
    ) -> None:
        self._task, self._head, self._notes = task, task.head, task.head.assumptions
        self._indices, self._answers = list[int](), list[Prediction]()
        for index, outputs in runs:
            self._indices.append(index)
            self._answers += tasks.decode(self._head, task.finished(outputs))
        if not (task.truth or task.metric) and _finds_nothing(self._answers):
            self._head, self._indices = task.general, self._indices[: len(whole)]
            self._answers = [one for own in whole for one in tasks.decode(self._head, own)]
            self._notes = ("It finds nothing in these inputs, so its outputs were compared.",)
        self.count = len(self._indices)
        self._own = task.truth.score(self._indices, self._answers)[0] if task.truth else None
        self._users = self._by_metric(run) if task.metric else 0.0
        if task.metric and self._users <= 0:
            raise QoptError(
                f"the metric gives the float model {self._users:g}, so no share of it can be kept",
                "return a positive number, and a higher one for a better model",
            )

    def covers(self, output: str) -> bool:
        """Whether the score tells if this output is right, better than its SQNR can."""
        is_read = output in self._head.outputs or self._task.tail is not None
        return is_read and self._head.task not in _GENERAL

    def score(self, run: Run, runs: Iterable[Tensors]) -> TaskScore | None:
        """None if there is nothing to go by, as when all outputs are sequences."""
        head, task = self._head, self._task
        answers = [one for outputs in runs for one in tasks.decode(head, task.finished(outputs))]
        found = TaskScore(
            task=task.head.task,
            model=task.head.description,
            assumptions=list(self._notes),
            basis="similarity" if head.task in _GENERAL else "estimate",
            kept=0,
        )
        if task.metric:
            own = self._by_metric(run)
            kept = own / self._users
            return replace(found, basis="metric", kept=kept, before=self._users, after=own)
        if task.truth and self._own:
            after = task.truth.score(self._indices, answers)[0]
            share = tasks.share_kept(self._own, after)
            return replace(
                found,
                basis="labels",
                metric=after.metric,
                kept=share.value / 100,
                interval=(share.low / 100, share.high / 100),
                before=self._own.value,
                after=after.value,
            )
        if head.task == "unknown" and not head.measured:
            return None
        return replace(found, kept=tasks.estimated_share_kept(head, self._answers, answers))

    def _by_metric(self, run: Run) -> float:
        names = self._task.inputs

        def model(feed: Any) -> Tensors:
            named = feed if hasattr(feed, "keys") else {names[0]: feed}
            if set(names) - set(named):
                raise QoptError(
                    f"the metric must feed the model's inputs {', '.join(names)}",
                    "call the model with {input name: array}",
                )
            outputs = self._task.finished(run({name: np.asarray(named[name]) for name in names}))
            return {name: np.array(array) for name, array in outputs.items()}

        assert self._task.metric is not None
        value: Any = self._task.metric(model)
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise QoptError(f"the metric returned {value!r}", "return one finite number")
        return float(value)


def _finds_nothing(answers: Sequence[Prediction]) -> bool:
    """As an untrained detector does, or one that is given other data than its own."""
    return all(
        isinstance(one, Detections) and one.scores.max(initial=0) < CONFIDENT for one in answers
    )

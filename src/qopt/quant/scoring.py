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
from qopt.graph.parts import comparable_tensors
from qopt.options import HeadOptions, Metric, QuantizeOptions
from qopt.qgraph.runner import Tensors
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

    @staticmethod
    def of(graph: Graph, dataset: Dataset, head: HeadOptions, options: QuantizeOptions) -> "Task":
        # What follows a selection changes wholly at the smallest error, so it is left out.
        comparable = copy_of(graph)
        comparable.outputs = tuple(comparable_tensors(comparable)) or comparable.outputs
        found, general = tasks.head_of(graph, head), tasks.recognize(comparable, "unknown")
        truth = None if options.labels is None else GroundTruth(found, dataset, options.labels)
        if found.task == "unknown":
            found = replace(general, assumptions=found.assumptions)
        fed = tuple(value.name for value in graph.inputs if value.name not in graph.defaults)
        return Task(found, general, truth, options.metric, fed)

    @property
    def has_large_answers(self) -> bool:
        return self.head.task in (*_GENERAL, "depth")


class Scorer:
    """`runs` are the float model's, with each input's index; it fills `whole` with the first."""

    def __init__(
        self, task: Task, run: Run, runs: Iterable[tuple[int, Tensors]], whole: Sequence[Tensors]
    ) -> None:
        self._task, self._head, self._notes = task, task.head, task.head.assumptions
        self._indices, self._answers = list[int](), list[Prediction]()
        for index, outputs in runs:
            self._indices.append(index)
            self._answers += tasks.decode(self._head, outputs)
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
        return self._head.task not in _GENERAL and output in self._head.outputs

    def score(self, run: Run, runs: Iterable[Tensors]) -> TaskScore:
        head, task = self._head, self._task
        answers = [one for outputs in runs for one in tasks.decode(head, outputs)]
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
            outputs = run({name: np.asarray(named[name]) for name in names})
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

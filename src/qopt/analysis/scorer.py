"""Score quantized models against their float original, all on the same inputs."""

from dataclasses import dataclass, replace
from functools import cached_property

from qopt.analysis.answers import Answers, figures, kept_figure
from qopt.analysis.original import FloatModel
from qopt.analysis.reports import Figure
from qopt.analysis.runnable import Runnable, WorkShares, in_onnxruntime
from qopt.data.dataset import Dataset
from qopt.data.feeds import Feed
from qopt.graph.core import Graph
from qopt.graph.extract import copy_of, extract
from qopt.graph.load import pin_shapes
from qopt.options import HeadOptions, Progress
from qopt.tasks import GroundTruth, Head, Score, head_of

_MOST_CALIBRATED = 64
_MOST_SCORED = {False: 128, True: 512}  # by whether there are labels
_FEWEST_TO_SPLIT = 32  # half of fewer would calibrate a fix much worse than its command does


@dataclass(frozen=True)
class Task:
    """A float model, what it is for, and what completes a quantized model that was cut from it."""

    head: Head
    model: Runnable
    tail: Graph | None

    @staticmethod
    def of(original: FloatModel, quantized: Graph, first: Feed, told: HeadOptions) -> "Task | None":
        """None if the quantized model gives tensors that the float one lacks."""
        graph, fed = copy_of(original.graph), original.as_fed(first)
        free = (v.name for v in graph.inputs if v.name in fed and not v.is_fixed)
        if shapes := {name: fed[name].shape for name in free}:
            pin_shapes(graph, shapes)
        values, names = graph.values(), [value.name for value in quantized.outputs]
        if not values.keys() >= set(names):
            return None
        ends = [values[name] for name in names]
        tail = extract(graph, ends, graph.outputs)
        if not {value.name for value in tail.inputs} <= {*names, *tail.defaults}:
            graph, tail = extract(graph, [], ends), extract(graph, ends, ends)
        plain = in_onnxruntime(graph)
        model = replace(plain, run=lambda feed: plain.run(original.as_fed(feed)))
        return Task(head_of(graph, told), model, tail if len(tail) else None)


@dataclass(frozen=True)
class Outcome:
    kept: float  # in percent of the float model's score; an estimate if there are no labels
    interval: Figure | None  # of that, with labels
    score: Figure | None  # with labels
    work: WorkShares
    answers: Answers


class Scorer:
    """Sets some of the data aside for calibrating fixes, and scores on others if there are any."""

    def __init__(
        self, task: Task, dataset: Dataset, truth: GroundTruth | None, progress: Progress
    ) -> None:
        self.task, self._truth, self._progress = task, truth, progress
        size = dataset.size()
        self.is_held_out = size >= _FEWEST_TO_SPLIT
        aside = min(size // 2, _MOST_CALIBRATED) if self.is_held_out else 0
        self.calibration = dataset.sample(aside or size)
        self.scored = dataset.sample(_MOST_SCORED[truth is not None], skip=aside)

    @cached_property
    def reference(self) -> Answers:
        head, what = self.task.head, "scoring the float model"
        return Answers(head, self.task.model.predictor(head), self.scored, self._progress, what)

    @cached_property
    def float_score(self) -> Score | None:
        return self.reference.scores(self._truth)[0] if self._truth else None

    def outcome(self, model: Runnable, what: str) -> Outcome:
        reference, head, tail = self.reference, self.task.head, self.task.tail
        predict = (model.then(tail) if tail else model).predictor(head)
        answers = Answers(head, predict, self.scored, self._progress, f"scoring {what}")
        work = model.work() or WorkShares(0, 0)
        if self._truth is None or self.float_score is None:
            return Outcome(round(answers.estimated_kept(reference), 2), None, None, work, answers)
        score = answers.scores(self._truth)[0]
        kept = kept_figure(self.float_score, score)
        return Outcome(kept.value, kept, figures([score])[0], work, answers)

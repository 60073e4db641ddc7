"""`evaluate`: score several models on the same inputs, by their task's own metric."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

from qopt.analysis.answers import Answers, figures, kept_figure, recognized
from qopt.analysis.fixes import feeding_options
from qopt.analysis.gallery import gallery
from qopt.analysis.reports import EvaluatedModel, EvaluateReport
from qopt.analysis.runnable import default_threads
from qopt.api.evaluated_data import check_arrays, dataset_for, take_exported_preprocessing
from qopt.api.evaluated_models import OpenedModel, Simulation, open_all
from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.data.forms import repeatable
from qopt.errors import QoptError
from qopt.graph.load import Shapes
from qopt.graph.source import ModelLike
from qopt.options import (
    DataOptions,
    HeadOptions,
    PathLike,
    Progress,
    check_keep,
    flat_options,
    no_progress,
)
from qopt.sim.simulator import check_threads
from qopt.targets.choice import TargetRequest
from qopt.tasks import GroundTruth, Labels, Score

__all__ = ["EvaluateReport", "evaluate"]

_FEW_INPUTS = 100
_HOPELESS, _POOR_TOP_1 = 5, 50  # percent


@flat_options
def evaluate(
    model: ModelLike,
    *others: ModelLike,
    data: Data,
    labels: Labels | None = None,
    keep: float | None = None,
    target: PathLike | None = None,
    sdk: str | None = None,
    soc: str | None = None,
    arithmetic: str | None = None,
    shapes: Shapes | None = None,
    pixels: DataOptions,
    task: HeadOptions,
    threads: int | None = None,
    progress: Progress | None = None,
) -> EvaluateReport:
    """Score float models, QDQ models and exported folders side by side.

    Without `labels`, the first model's answers stand in for them. With `keep`, the report is `ok`
    only if each of the others keeps that share of the first model's score.
    """
    threads = default_threads() if threads is None else threads
    _check_request(bool(others), labels, keep, threads)
    simulation = Simulation(TargetRequest(target, sdk, soc), arithmetic, threads)
    if data is None:
        raise QoptError("there are no data to score the models on", "add --data PATH")
    data = repeatable(data)
    opened = open_all((model, *others), shapes, data, task, simulation)
    take_exported_preprocessing(opened, data, pixels)
    entries = []
    for one in opened:
        with _about(one, len(opened)):
            entries.append(_Entry(one, dataset_for(one, opened, data, pixels)))
    _check_comparable(entries, labels is not None)
    check_arrays(opened, [entry.dataset for entry in entries])
    if labels is not None:
        for entry in entries:
            with _about(entry.opened, len(opened)):
                entry.truth = GroundTruth(entry.head, entry.dataset, labels)
    for entry in entries:
        with _about(entry.opened, len(opened)):
            entry.run(entries[0], progress or no_progress)
    return _report(entries, keep)


class _Entry:
    """One model on its way through the evaluation."""

    answers: Answers
    scores: list[Score]
    own_decoding_score: float | None = None

    def __init__(self, opened: OpenedModel, dataset: Dataset) -> None:
        self.opened, self.head, self.dataset = opened, opened.head, dataset
        self.truth: GroundTruth | None = None
        self.fits = {str(step.fit) for step in dataset.steps.values()} - {"stretch"}

    def sees_as(self, other: "_Entry") -> bool:
        """Whether the two give the same kind of answer, in the same pixels."""
        form = attrgetter("task", "classes", "keypoint_shape", "input_size")
        a, b = ((form(one.head), one.fits) for one in (self, other))
        if a != b or self.head.task != "unknown":
            return a == b
        if self.opened.is_folder or other.opened.is_folder:  # an export may rename the outputs
            return len(self.head.measured) == len(other.head.measured)
        return self.head.measured == other.head.measured

    def run(self, first: "_Entry", progress: Progress) -> None:
        model, label = self.opened.start(), self.opened.label
        self.answers = Answers(self.head, model.predict, self.dataset, progress, f"running {label}")
        self.computed_in, self.work = model.computed_in, model.work()
        self.scores = self._scores(self.answers, first)
        if model.own_decoding:
            what = f"running {label} with the model's own decoding"
            answers = Answers(self.head, model.own_decoding, self.dataset, progress, what)
            self.own_decoding_score = figures(self._scores(answers, first))[0].value

    def _scores(self, answers: Answers, first: "_Entry") -> list[Score]:
        return answers.scores(self.truth) if self.truth else answers.agreement(first.answers)

    def described(self, first: "_Entry") -> EvaluatedModel:
        is_other, listed = self is not first, figures(self.scores)
        comparable = is_other and self.truth is not None and first.scores[0].value > 0
        estimated = None
        if is_other and not self.truth:
            estimated = round(self.answers.estimated_kept(first.answers), 2)
        return EvaluatedModel(
            path=self.opened.path,
            score=listed[0].value,
            scores=listed,
            kept=kept_figure(first.scores[0], self.scores[0]) if comparable else None,
            estimated_kept=estimated,
            computed_in=self.computed_in,
            own_decoding_score=self.own_decoding_score,
            int8_share=self.work.int8 if self.work else None,
            int16_share=self.work.int16 if self.work else None,
            head=recognized(self.head),
            preprocessing=feeding_options(self.dataset.steps),
        )


@contextmanager
def _about(model: OpenedModel, models: int) -> Iterator[None]:
    """Among several models, an error must say which one it is about."""
    try:
        yield
    except QoptError as error:
        if models == 1 or model.label in error.message:
            raise
        raise QoptError(f"{model.label}: {error.message}", error.help) from None


def _check_request(has_others: bool, labels: Labels | None, keep: object, threads: int) -> None:
    check_threads(threads)
    if not has_others and labels is None:
        raise QoptError(
            "there is nothing to compare the model with", "add --labels, or a second model"
        )
    check_keep(keep)
    if keep is not None and not has_others:
        raise QoptError("--keep is a share of the first model's score", "add a second model")


def _check_comparable(entries: Sequence[_Entry], has_labels: bool) -> None:
    first, *others = entries
    for other in others:
        a, b = first.opened, other.opened
        both = f"{a.label} is {first.head.description}, and {b.label} is {other.head.description}"
        if first.head.task != other.head.task:
            raise QoptError(both, "compare models of one task, or name it with --task")
        if not has_labels and not first.sees_as(other):
            fed = [(one.head.input_size, one.fits) for one in (first, other)]
            unlike = f"outputs: {both}" if fed[0] == fed[1] else "input size and resizing"
            raise QoptError(
                f"without labels, {a.label} and {b.label} need the same {unlike}",
                "add --labels, or give --shape and --resize so that they are fed alike",
            )


def _report(entries: Sequence[_Entry], keep: float | None) -> EvaluateReport:
    first, labelled = entries[0], entries[0].truth is not None
    models = [entry.described(first) for entry in entries]
    alike = len(entries) > 1 and all(first.sees_as(entry) for entry in entries)
    differences, pictures = gallery([entry.answers for entry in entries]) if alike else ([], [])
    shares = [one.kept.value if one.kept else one.estimated_kept or 0 for one in models[1:]]
    notes = [note for entry in entries for note in (*entry.dataset.notes, *entry.opened.notes)]
    inputs = len(first.answers.rows)
    if labelled and first.scores[0].value < _HOPELESS:
        notes.append(
            f"{first.opened.label} gets almost nothing right; check --mean, --std, --swap-rb and "
            "--resize, and that the labels count the classes as the model does"
        )
    is_nameless = first.head.task == "classification" and not first.head.class_names
    if labelled and is_nameless and first.scores[0].value < _POOR_TOP_1:
        notes.append(
            f"{first.opened.label} has no class names, so the order of its classes was assumed; "
            "if the score is too low, give them in the model's order with --class-names"
        )
    if inputs < _FEW_INPUTS:
        notes.append(
            f"a score on {inputs} input{'s' * (inputs > 1)} is rough; see its interval, or give "
            "more inputs"
        )
    return EvaluateReport(
        ok=keep is None or all(share >= 100 * keep for share in shares),
        task=first.head.task,
        metric=first.scores[0].metric,
        labelled=labelled,
        inputs=inputs,
        keep=keep,
        models=models,
        differences=differences,
        notes=list(dict.fromkeys(notes)),
        pictures=pictures,
    )

"""A model's decoded answers on a dataset, kept on disk, and their scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qopt.analysis.reports import Figure, Recognized
from qopt.analysis.runnable import Predict
from qopt.data.dataset import Dataset
from qopt.data.spool import Spool
from qopt.options import Progress
from qopt.tasks import (
    GroundTruth,
    Head,
    Interval,
    Prediction,
    Score,
    agreement,
    estimated_share_kept,
    share_kept,
)

_MOST_ESTIMATED = 512  # inputs; the estimate is steady long before


class Row(NamedTuple):
    example: int  # its `Example.index`
    place: int  # in that example's batch
    file: Path | None


class Answers:
    """Runs the model on every input. Predictions are in the input's pixels."""

    def __init__(
        self, head: Head, predict: Predict, dataset: Dataset, progress: Progress, what: str
    ) -> None:
        self.head, self.dataset = head, dataset
        self.predictions = Spool[Prediction]()
        self.rows: list[Row] = []
        self.indices: list[int] = []
        for example in dataset.examples():
            with np.errstate(all="ignore"):
                found = predict(example.feed)
            if head.batch_axis is not None and len(found) > example.padding:
                found = found[: len(found) - example.padding]
            files = dataset.row_files(example)
            for place, prediction in enumerate(found):
                file = files[place] if len(files) == len(found) else None
                self.rows.append(Row(example.index, place, file))
                self.predictions.append(prediction)
            self.indices.append(example.index)
            progress(what, len(self.indices), dataset.count)

    def scores(self, truth: GroundTruth) -> list[Score]:
        return truth.score(self.indices, self.predictions)

    def agreement(self, reference: "Answers") -> list[Score]:
        return agreement(reference.head, reference.predictions, self.predictions)

    def estimated_kept(self, reference: "Answers") -> float:
        """In percent."""
        step = -(-len(self.rows) // _MOST_ESTIMATED)
        before, after = (side.predictions[::step] for side in (reference, self))
        return 100 * estimated_share_kept(reference.head, before, after)


def figures(scores: Sequence[Score]) -> list[Figure]:
    return [_figure(score.metric, score, score.higher_is_better) for score in scores]


def kept_figure(reference: Score, candidate: Score) -> Figure:
    return _figure(f"share of the {reference.metric}", share_kept(reference, candidate), True)


def _figure(metric: str, interval: Interval, higher_is_better: bool) -> Figure:
    value, low, high = (round(float(x), 4) for x in (interval.value, interval.low, interval.high))
    return Figure(metric=metric, value=value, low=low, high=high, higher_is_better=higher_is_better)


def recognized(head: Head) -> Recognized:
    return Recognized(
        task=head.task,
        family=head.family,
        description=head.description,
        assumptions=list(head.assumptions),
    )

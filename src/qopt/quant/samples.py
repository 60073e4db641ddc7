"""Which of the user's inputs serve which step. Each sample is spread evenly over the data."""

from dataclasses import dataclass

from qopt.data.dataset import Dataset
from qopt.graph.core import Graph
from qopt.graph.cost import macs, moved
from qopt.quant.scoring import Task

_FEWEST_TO_SPLIT, _HELD_SHARE = 32, 4  # one input in so many
_WORK_OF_ELEMENT = 100  # in multiply-accumulates
# The work that a step may take, and the fewest and the most inputs that it gets.
_GRADIENTS = 1e11, 4, 24
_TRIALS = 6e11, 8, 32
_TRIALS_OF_ONE_ANSWER = 8e11, 32, 64  # an input tells less of a classifier than of a detector
_TRIALS_WITH_LABELS = 4e12, 32, 256


@dataclass(frozen=True)
class Samples:
    fitting: Dataset  # all but the held-back ones: for calibration, and for fitting the weights
    gradients: Dataset
    search: Dataset
    held_back: Dataset | None


def split_samples(graph: Graph, dataset: Dataset, task: Task) -> Samples:
    work = max(sum(macs(node) + _WORK_OF_ELEMENT * moved(node) for node in graph), 1)

    def count(most_work: float, fewest: int, most: int) -> int:
        return int(min(max(most_work // work, fewest), most))

    is_sparse = task.head.task in ("classification", "text", "keypoints", "embedding")
    limits = _TRIALS_WITH_LABELS if task.truth else _TRIALS_OF_ONE_ANSWER if is_sparse else _TRIALS
    trials, size = count(*limits), dataset.size()
    held_back, fitting = None, dataset
    # The user's metric has inputs of its own.
    if size >= _FEWEST_TO_SPLIT and not task.metric:
        held_back, fitting = dataset.split(min(trials, size // _HELD_SHARE))
    return Samples(fitting, fitting.sample(count(*_GRADIENTS)), fitting.sample(trials), held_back)

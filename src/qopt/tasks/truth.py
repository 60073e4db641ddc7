"""The labels of a dataset, against which predictions for any of its examples are scored."""

from collections.abc import Sequence
from itertools import accumulate

from qopt.data.dataset import Dataset
from qopt.data.listing import IMAGES, kind_of
from qopt.data.spool import Computed
from qopt.errors import QoptError
from qopt.tasks.framing import Framing, on_photo
from qopt.tasks.head import Head
from qopt.tasks.labels.reading import Labels, read_labels
from qopt.tasks.predictions import Prediction
from qopt.tasks.scoring.scores import score
from qopt.tasks.scoring.uncertainty import Score

_WITHOUT_PLACES = ("classification", "text", "embedding")  # their labels hold no coordinates


class GroundTruth:
    """Reads and checks all the labels at once, so that wrong ones stop a run before it begins.

    The labels are those of the whole data, even if `dataset` is a sample.
    """

    def __init__(self, head: Head, dataset: Dataset, labels: Labels) -> None:
        if not dataset.has_data:
            raise QoptError("there are labels, but no data", "add --data, or leave out --labels")
        self.head = head
        examples = dataset.every_row_file()
        if head.batch_axis is None:
            examples = [files[:1] for files in examples]
        self._starts = [0, *accumulate(map(len, examples))]
        files = [file for example in examples for file in example if file]
        count, reader = self._starts[-1], dataset.image_reader
        are_photos = len(files) == count and all(kind_of(file) == IMAGES for file in files)
        self._framings: list[Framing] = []
        if head.task in _WITHOUT_PLACES:
            is_named = are_photos or len(set(files)) == count
        else:
            is_named = are_photos
            if reader and not are_photos:
                raise QoptError(
                    "labels are in a photo's pixels, and not every image was given as a file",
                    "give the images' paths, or arrays with labels in the input's pixels",
                )
            if reader:
                self._framings = [Framing.of_file(file, reader) for file in files]
        self._labels = read_labels(labels, files if is_named else count, head)

    def score(self, indices: Sequence[int], predictions: Sequence[Prediction]) -> list[Score]:
        """The task's scores, the main one first, on the examples with these `Example.index`es.

        `predictions` are in the input's pixels, and hold the rows of those examples in order.
        The rows that fill the data's last batch may be among them, and do not count.
        """
        spans = [range(*self._starts[index : index + 2]) for index in indices]
        rows = [row for span in spans for row in span]
        counted, last = list(range(len(predictions))), len(self._starts) - 2
        if last in indices:
            end = sum(map(len, spans[: list(indices).index(last) + 1]))
            del counted[end : end + max(len(counted) - len(rows), 0)]
        if len(counted) != len(rows):
            raise QoptError(
                f"the model gives {len(predictions):,} answers for {len(rows):,} inputs",
                "give data whose first axis counts the inputs",
            )

        def found(at: int) -> Prediction:
            one = predictions[counted[at]]
            return on_photo(one, self._framings[rows[at]]) if self._framings else one

        labels = Computed(len(rows), lambda at: self._labels[rows[at]])
        return score(self.head, Computed(len(rows), found), labels)

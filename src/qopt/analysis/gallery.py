"""The inputs on which models differ most, with each model's answer drawn on them."""

import heapq
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qopt.analysis.answers import Answers, Row
from qopt.analysis.reports import DifferingInput
from qopt.analysis.runnable import image_size
from qopt.data.decoding import Raster, decode, reading
from qopt.data.feeds import Feed
from qopt.tasks import Framing, Prediction, caption, difference, draw, on_photo
from qopt.tasks.head import DETECTION_TASKS
from qopt.tasks.scoring.scores import CONFIDENT, confident_score

if TYPE_CHECKING:
    from PIL.Image import Image

_SHOWN = 6
_LEAST_DIFFERENCE = 0.001
_NOTHING_TO_DRAW = ("embedding", "unknown")
_CAPTION_ONLY = ("classification", "text")  # the page's own text holds any character
_LONGER_SIDE, _CAPTIONED_SIDE = 480, 240


def gallery(models: Sequence[Answers]) -> tuple[list[DifferingInput], list[list[bytes]]]:
    """The others are compared with the first. An input that is no image gets no pictures."""
    first, head = models[0], models[0].head
    with np.errstate(all="ignore"):
        gaps = [
            max(difference(head, reference, candidate) for candidate in candidates)
            for reference, *candidates in zip(*(one.predictions for one in models), strict=True)
        ]
    worst = heapq.nlargest(_SHOWN, range(len(gaps)), key=gaps.__getitem__)
    worst = [at for at in worst if gaps[at] >= _LEAST_DIFFERENCE]
    answers: dict[int, list[Any]] = {at: [one.predictions[at] for one in models] for at in worst}
    least = CONFIDENT
    if head.task in DETECTION_TASKS:
        least = confident_score([found[0] for found in answers.values()]) or CONFIDENT
    inputs = [
        DifferingInput(
            input=first.rows[at].example,
            file=str(file) if (file := first.rows[at].file) else None,
            difference=round(gaps[at], 4),
            answers=[caption(head, found, least) for found in answers[at]],
        )
        for at in worst
    ]
    if head.task in _NOTHING_TO_DRAW:
        return inputs, [[] for _ in worst]
    feeds = {e.index: e.feed for e in first.dataset.take(one.input for one in inputs).examples()}
    rows = ((first.rows[at], answers[at]) for at in worst)
    return inputs, [_pictures(first, row, feeds[row.example], found, least) for row, found in rows]


def _pictures(
    model: Answers, row: Row, feed: Feed, answers: list[Prediction], least: float
) -> list[bytes]:
    reader = model.dataset.image_reader
    if reader and row.file and (image := _photo(row.file)):
        framing = Framing.of_file(row.file, reader)
        answers = [on_photo(answer, framing) for answer in answers]
    elif (image := _input_as_image(feed, row.place)) is None:
        return []
    if model.head.task in _CAPTION_ONLY:
        image.thumbnail((_LONGER_SIDE, _CAPTIONED_SIDE))
        return [_jpeg(image)]
    return [
        _jpeg(draw(model.head, answer, image, least_score=least, like=answers[0]))
        for answer in answers
    ]


def _photo(file: Path) -> "Image | None":
    """None for one of more than 8 bits, which only its input's range makes visible."""
    with reading(file):
        image = decode(file)
        return None if isinstance(image, Raster) else image.convert("RGB")


def _input_as_image(feed: Feed, place: int) -> "Image | None":
    from PIL.Image import fromarray

    if (size := image_size(feed)) is None:
        return None
    batch = next(array for array in feed.values() if np.ndim(array) == 4)
    values = np.nan_to_num(batch[min(place, len(batch) - 1)].astype(np.float32), posinf=0, neginf=0)
    values = np.moveaxis(values, 0, 2) if values.shape[1:] == size else values
    if values.shape[2] > 4:
        return None
    values = values[..., :3] if values.shape[2] >= 3 else values[..., :1].repeat(3, 2)
    shares = (values - values.min()) / max(float(np.ptp(values)), 1e-12)
    return fromarray((255 * shares).astype(np.uint8))


def _jpeg(image: "Image") -> bytes:
    """Without the photo's metadata, which may say where it was taken."""
    file = io.BytesIO()
    image.info = {}
    image.save(file, "JPEG", quality=85)
    return file.getvalue()

"""Recognise what a model is for, decode its outputs, and score them."""

from qopt.tasks.decoding import decode, decode_raw
from qopt.tasks.detections import Thresholds
from qopt.tasks.drawing import caption, draw
from qopt.tasks.framing import Framing, on_photo, photo_size
from qopt.tasks.head import TASKS, Head
from qopt.tasks.labels.reading import Labels, read_labels
from qopt.tasks.predictions import Label, Prediction
from qopt.tasks.recognition.recognize import head_of, recognize
from qopt.tasks.scoring.difference import difference
from qopt.tasks.scoring.estimate import estimated_share_kept
from qopt.tasks.scoring.scores import agreement, score
from qopt.tasks.scoring.uncertainty import Interval, Score, share_kept
from qopt.tasks.truth import GroundTruth

__all__ = [
    "TASKS",
    "Framing",
    "GroundTruth",
    "Head",
    "Interval",
    "Label",
    "Labels",
    "Prediction",
    "Score",
    "Thresholds",
    "agreement",
    "caption",
    "decode",
    "decode_raw",
    "difference",
    "draw",
    "estimated_share_kept",
    "head_of",
    "on_photo",
    "photo_size",
    "read_labels",
    "recognize",
    "score",
    "share_kept",
]

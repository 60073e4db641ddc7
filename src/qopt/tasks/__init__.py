"""Recognise what a model is for, decode its outputs, and score them."""

from qopt.tasks.decoding import decode
from qopt.tasks.detections import Thresholds
from qopt.tasks.drawing import caption, draw
from qopt.tasks.framing import Framing, on_photo
from qopt.tasks.head import Head
from qopt.tasks.labels.reading import Labels, read_labels
from qopt.tasks.predictions import Prediction
from qopt.tasks.recognition.recognize import head_of, recognize
from qopt.tasks.scoring.difference import difference
from qopt.tasks.scoring.estimate import estimated_share_kept
from qopt.tasks.scoring.scores import agreement, score
from qopt.tasks.scoring.uncertainty import Interval, Score, share_kept
from qopt.tasks.truth import GroundTruth

__all__ = [
    "Framing",
    "GroundTruth",
    "Head",
    "Interval",
    "Labels",
    "Prediction",
    "Score",
    "Thresholds",
    "agreement",
    "caption",
    "decode",
    "difference",
    "draw",
    "estimated_share_kept",
    "head_of",
    "on_photo",
    "read_labels",
    "recognize",
    "score",
    "share_kept",
]

"""How much two predictions for one input differ, to choose the inputs that are worth showing."""

import numpy as np

from qopt.tasks.formulas import softmax
from qopt.tasks.head import Head
from qopt.tasks.predictions import Classes, Detections, Prediction, Segments, Text
from qopt.tasks.scoring.estimate import estimated_share_kept
from qopt.tasks.scoring.metrics import edit_distance
from qopt.tasks.scoring.pairing import pair


def difference(head: Head, reference: Prediction, candidate: Prediction) -> float:
    """From 0 for the same answer to 1. A changed answer that was sure counts for most."""
    match reference, candidate:
        case Classes() as a, Classes() as b:
            moved = np.abs(softmax(a.logits) - softmax(b.logits)).sum() / 2
            return float(moved + (a.top(1)[0] != b.top(1)[0])) / 2
        case Detections() as found, Detections() as other:
            return _detections(head, found, other)
        case Text(symbols), Text(others):
            return edit_distance(symbols, others) / max(len(symbols), len(others), 1)
        case Segments(classes), Segments(other_classes):
            return float(np.mean(classes.values != other_classes.values))
    return 1 - estimated_share_kept(head, [reference], [candidate])


def _detections(head: Head, reference: Detections, candidate: Detections) -> float:
    rows, overlaps = pair(head, reference, candidate)
    # Squared, or the many faint detections would outweigh the few that are drawn.
    a, b = reference.scores.astype(float) ** 2, candidate.scores.astype(float) ** 2
    shared = (np.minimum(np.append(a, 0)[rows], b) * overlaps).sum()
    lost = max(float(a.sum() + b.sum() - 2 * shared), 0)
    return float(lost / (lost + shared + 0.25))  # so an input with nothing sure differs little

"""Estimate from a few unlabelled inputs how much of its real score a changed model keeps.

Plain agreement is too harsh and too noisy for that: most answers that change were close calls,
which the float model got wrong about as often as right. So the float model's probabilities are
taken as the chances of each label, and both models get the score that they can expect under them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import Array
from qopt.tasks.decoding import collapse
from qopt.tasks.formulas import softmax
from qopt.tasks.head import DETECTION_TASKS, Head
from qopt.tasks.predictions import (
    Classes,
    DenseMap,
    Detections,
    Embedding,
    Keypoints,
    Prediction,
    Segments,
    Text,
)
from qopt.tasks.scoring import metrics
from qopt.tasks.scoring.pairing import pair
from qopt.tasks.scoring.similarity import similarity

# A classifier's first choice is right more often than its softmax says. This sharpens it.
_TEMPERATURE = 0.5
_RIVALS = 16  # the classes that could take first place
_MOST_DONORS = 128
_LEAST_PROBABILITY = 1 / 512  # what an 8-bit softmax rounds to 0
_UNSURE = 0.3  # on average, a classifier's first choice is further ahead of its second than this
_FEWEST_FOR_VARIANCE = 8  # inputs: on fewer, some channel always stays still by chance
_TEXT_SHIFTS = range(-8, 8)

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# A detector's mean score, weighted by the scores, on a hard task such as COCO's and on an easy one.
# On an easy task its boxes are precise, and it has no errors that a change could put right.
_SURENESS = (0.5, 0.85)
# The float model's median miss (1 - IoU with the real object) at a score of 0, and at 1 by task.
_MISS_IF_UNSURE, _MISSES_IF_SURE = 0.3, (0.08, 0.04)
# Of the miss between two models' boxes. Much of it may be NMS keeping a neighbour that is as good.
_HARMFUL_SHARES = (0.4, 0.8)
# On a hard task small changes are often for the better. Against labels, detectors lost these shares
# of a small apparent loss, and the whole of a large one.
_REAL_SHARES, _LARGE_LOSS = (0.5, 1.0), 0.4
# The float model's own errors, in units of what the metric still counts as right.
_KEYPOINT_SPREAD = 0.5
_DEPTH_SPREAD = 0.7
# Against labels, a search lost up to this many times as much recall as those steps lost cosine.
_RECALL_PER_COSINE = 2


def estimated_share_kept(
    head: Head, reference: Sequence[Prediction], candidate: Sequence[Prediction]
) -> float:
    """From 0 to 1, which an identical model gets. About 32 inputs are enough."""
    if not reference or len(reference) != len(candidate):
        raise ValueError("both models need a prediction for each of the same inputs")
    before: Sequence[Any] = reference
    after: Sequence[Any] = candidate
    if head.task in DETECTION_TASKS:
        share = _detections(head, before, after)
    elif head.task == "classification":
        share = _classes(head, before, after)
    elif head.task == "text":
        share = _lines(head, before, after)
    elif head.task == "segmentation":
        share = _segments(before, after)
    elif head.task == "keypoints":
        share = _keypoints(before, after)
    elif head.task == "depth":
        share = _depths(before, after)
    elif head.task == "embedding":
        share = _embeddings(before, after)
    else:
        share = _general(head, before, after)
    return float(np.clip(np.nan_to_num(share), 0, 1))


def _general(head: Head, before: Sequence[Prediction], after: Sequence[Prediction]) -> float:
    return float(similarity(head, before, after)(np.ones((1, len(before))))[0])


def _last_best(scores: Array) -> Array:
    """The argmax, with ties going against the float model's first choice."""
    result: Array = scores.shape[-1] - 1 - scores[..., ::-1].argmax(-1)
    return result


def _classes(head: Head, before: Sequence[Classes], after: Sequence[Classes]) -> float:
    """Each input's errors are tried on every input, which makes n x n trials of n inputs."""
    a, b = (np.array([one.logits for one in side], np.float64) for side in (before, after))
    if np.array_equal(a, b):
        return 1.0
    if head.activation != "none" and b.min() < min(a.min(), np.log(1e-20)):
        a, b = (np.maximum(side, np.log(_LEAST_PROBABILITY)) for side in (a, b))
    noise_share = float(np.square(a - b).sum() / max(np.square(a).sum(), 1e-30))
    order = np.argsort(-a, axis=1, kind="stable")
    if a.shape[1] > _RIVALS:
        # The last place goes to the outsider that the candidate likes best.
        outsiders = order[:, _RIVALS - 1 :]
        best = np.take_along_axis(b, outsiders, 1).argmax(1)[:, None]
        order = np.hstack([order[:, : _RIVALS - 1], np.take_along_axis(outsiders, best, 1)])
    a, b = (np.take_along_axis(side, order, 1) for side in (a, b))
    a, b = a - a.mean(1, keepdims=True), b - b.mean(1, keepdims=True)
    gain = (a * b).sum() / max((a * a).sum(), 1e-30)  # a common factor changes no answer
    errors = (b - gain * a)[:: -(-len(a) // _MOST_DONORS)]
    chances = softmax(a / _TEMPERATURE)
    share = min(_right_choices(logits, gain, errors) for logits in (a, _with_close_calls(a)))
    # Outputs that never pick a class, or always the same one, may be measurements and no scores.
    doubtful = np.mean(chances[:, 0] - chances[:, 1]) < _UNSURE or len(set(order[:, 0])) == 1
    if not (doubtful and head.assumptions):
        return share
    if len(a) < _FEWEST_FOR_VARIANCE:  # the values are then judged together
        return min(share, 1 - noise_share)
    return min(share, _general(head, before, after))


def _right_choices(logits: Array, gain: float, errors: Array) -> float:
    chances = softmax(logits / _TEMPERATURE)
    chosen = _last_best(gain * logits[:, None] + errors)
    return float(np.take_along_axis(chances, chosen, 1).mean() / chances[:, 0].mean())


def _with_close_calls(logits: Array) -> Array:
    """Only close calls are lost, and a few inputs may hold none by chance.

    So the first choices' leads are also spread exponentially, with the same mean and order.
    """
    leads = logits[:, 0] - logits[:, 1]
    ranks = (np.argsort(np.argsort(leads)) + 0.5) / len(leads)
    return np.column_stack([logits[:, 1] - leads.mean() * np.log1p(-ranks), logits[:, 1:]])


def _detections(head: Head, before: Sequence[Detections], after: Sequence[Detections]) -> float:
    """The expected average precision, with all classes on one curve to steady it."""
    chances, misses = [], []
    for reference, candidate in zip(before, after, strict=True):
        rows, overlaps = pair(head, reference, candidate)
        chances.append(np.append(reference.scores, 0)[rows])
        misses.append(1 - overlaps)
    own = np.concatenate([one.scores for one in before])
    if not own.size:
        raise QoptError(
            "the float model finds nothing in these inputs, so its score cannot be estimated",
            "give inputs that show its classes, and check --mean, --std and --swap-rb",
        )
    sureness = np.square(own).sum() / own.sum()
    least_miss, harmful, real = (
        float(np.interp(sureness, _SURENESS, by_task))
        for by_task in (_MISSES_IF_SURE, _HARMFUL_SHARES, _REAL_SHARES)
    )
    if head.task == "oriented-detection":  # against labels, all of its apparent loss was real
        real = 1
    miss, allowed = np.concatenate(misses)[:, None], 1 - _IOU_THRESHOLDS
    # Independent errors add as squares, and 1 - OKS is a square already.
    if head.task == "pose":
        room = allowed - miss
    else:
        room = np.sqrt(np.maximum(allowed**2 - (harmful * miss) ** 2, 0))
    scores = np.concatenate([one.scores for one in after])
    expected = _expected_precision(scores, np.concatenate(chances), room, least_miss)
    loss = 1 - expected / _expected_precision(own, own, allowed, least_miss)
    return 1 - loss * float(np.interp(loss, (0, _LARGE_LOSS), (real, 1)))


def _expected_precision(scores: Array, chances: Array, room: Array, least_miss: float) -> float:
    """`chances` that each detection is an object; `room` for its miss at each IoU threshold."""
    typical = np.interp(chances, (0, 1), (_MISS_IF_UNSURE, least_miss))[:, None]
    hits = chances[:, None] / (1 + (typical / np.maximum(room, 1e-6)) ** 3)
    # Ties, which coarse scores have many of, must not fall back on the order of the rows.
    hits = hits[np.lexsort((np.random.default_rng(0).random(len(scores)), -scores))]
    precision = (np.cumsum(hits, axis=0) - hits + 1) / np.arange(1, len(hits) + 1)[:, None]
    return float((hits * precision).sum())


def _lines(head: Head, before: Sequence[Text], after: Sequence[Text]) -> float:
    """Each step's errors are also tried on the steps that are about as close a call."""
    logits, errors = [], []
    for reference, candidate in zip(before, after, strict=True):
        same = reference.best[:, :, None] == candidate.best[:, None]
        given = np.nan_to_num((same * candidate.probabilities[:, None]).sum(2))
        logits.append(np.log(np.maximum(reference.probabilities, _LEAST_PROBABILITY)))
        errors.append(np.log(np.maximum(given, _LEAST_PROBABILITY)) - logits[-1])
    steps, error = np.concatenate(logits), np.concatenate(errors)
    if not error.any():
        return 1.0
    order = np.argsort(steps[:, 0] - steps[:, 1], kind="stable")
    place, last = np.argsort(order), len(order) - 1
    donors = (order[np.clip(place + shift, 0, last)] for shift in _TEXT_SHIFTS)
    choices = np.array([_last_best(steps + error[rows]) for rows in donors])
    ends = np.cumsum([len(one.best) for one in before])[:-1]
    kept = total = 0.0
    for reference, tried in zip(before, np.split(choices, ends, axis=1), strict=True):
        paths = reference.best[np.arange(tried.shape[1]), tried]
        texts = [collapse(head, path) for path in paths]
        # Readers rely on a line being exact, so one that is read otherwise counts as lost.
        chance = _chance_of(reference.symbols, reference, head)
        kept += chance * float(np.mean([text == reference.symbols for text in texts]))
        total += chance
    return kept / total if total else 0.0


def _chance_of(symbols: tuple[int, ...], line: Text, head: Head) -> float:
    """CTC's forward sum over all the paths that read as these symbols."""
    states = np.full(2 * len(symbols) + 1, head.background)
    states[1::2] = symbols
    weights = line.probabilities.astype(float)
    emitted = ((line.best[:, :, None] == states) * weights[:, :, None]).sum(1)
    if head.class_names:  # before and after the text, a space is as good as a blank
        spaces = np.array([[head.class_names[n] == " " for n in step] for step in line.best])
        emitted[:, [0, -1]] += (spaces * weights).sum(1, keepdims=True)
    may_skip = np.append([False, False], states[2:] != states[:-2])[: len(states)]
    reached = np.zeros(len(states) + 2)
    reached[2] = 1
    for step in emitted:
        reached[2:] = (reached[2:] + reached[1:-1] + reached[:-2] * may_skip) * step
    return float(reached[-2:].sum())


def _segments(before: Sequence[Segments], after: Sequence[Segments]) -> float:
    if before[0].probabilities is None:
        return metrics.mean_iou(after, before)[0].value / 100
    a, b = (
        np.concatenate([one.probabilities for one in side if one.probabilities is not None])
        for side in (before, after)
    )
    chances = a ** (1 / _TEMPERATURE)
    chances /= np.maximum(chances.sum(1, keepdims=True), 1e-30)
    present = chances.sum(0)

    def expected_ious(chosen: Array) -> float:
        shared = np.bincount(chosen, chances[np.arange(len(chosen)), chosen], len(present))
        union = np.bincount(chosen, minlength=len(present)) + present - shared
        return float((shared / np.maximum(union, 1)).sum())

    return expected_ious(b.argmax(1)) / expected_ious(a.argmax(1))


def _keypoints(before: Sequence[Keypoints], after: Sequence[Keypoints]) -> float:
    """The chance to stay within reach, if the float model's own errors are Gaussian."""
    offsets = np.array([metrics.keypoint_offsets(b, a) for a, b in zip(before, after, strict=True)])
    weights = np.array([one.points[:, 2] for one in before]).clip(1e-6)
    spread = 2 * _KEYPOINT_SPREAD**2
    within = (1 - np.exp(-1 / (spread + offsets**2))) / (1 - np.exp(-1 / spread))
    return float((within * weights).sum() / weights.sum())


def _depths(before: Sequence[DenseMap], after: Sequence[DenseMap]) -> float:
    """As for keypoints, on the logarithm of the depth."""
    shares = []
    for reference, candidate in zip(before, after, strict=True):
        floor = max(float(reference.map.values.max()) / 100, 1e-12)
        a, b = (np.log(np.maximum(one.map.values, floor)) for one in (reference, candidate))
        spreads = np.hypot(_DEPTH_SPREAD, (a - b) / np.log(metrics.DEPTH_FACTOR))
        # tanh(0.85 x) is close to the chance that a Gaussian lies within x deviations.
        shares.append(np.mean(np.tanh(0.85 / spreads) / np.tanh(0.85 / _DEPTH_SPREAD)))
    return float(np.mean(shares))


def _embeddings(before: Sequence[Embedding], after: Sequence[Embedding]) -> float:
    """The cosine about the inputs' mean, since what all embeddings share tells none apart."""
    a, b = (np.concatenate([one.vectors for one in side]) for side in (before, after))
    centre = a.mean(0) if len(a) > 1 else 0
    return min(float(metrics.cosines(a - centre, b - centre).mean()), _neighbours(before, after))


def _neighbours(before: Sequence[Embedding], after: Sequence[Embedding]) -> float:
    """A search must tell lookalikes apart, so judge the step from each input to its nearest."""
    a, b = (np.array([one.vectors.mean(0) for one in side], float) for side in (before, after))
    a, rows = np.unique(a, axis=0, return_index=True)
    if len(a) < 2:
        return 1.0
    a, b = a - a.mean(0), b[rows]
    distances = np.square(a).sum(1) - 2 * a @ a.T  # squared, less a constant in each row
    np.fill_diagonal(distances, np.inf)
    nearest = distances.argmin(1)
    # The median, since a few inputs may be copies in all but their noise.
    cosine = float(np.median(metrics.cosines(a - a[nearest], b - b[nearest])))
    return 1 - _RECALL_PER_COSINE * (1 - cosine)

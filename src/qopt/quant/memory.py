"""Foresee the memory that quantizing takes. Nothing in it grows past a bound with the data."""

from qopt.data.dataset import Dataset
from qopt.qgraph.runner import STEP_ELEMENTS, needed_after, size_of
from qopt.quant import quality, refit
from qopt.quant.placement import Placement

_LIBRARIES = 350 << 20
_COPIES_OF_WEIGHTS = 5  # as read, as equalized, in onnxruntime, and while it loads them
_COPIES_OF_TENSORS = 3
_COPIES_OF_COVARIANCE = 6


def expected_bytes(placement: Placement, inputs: Dataset | None, refits: bool) -> int:
    graph = placement.graph
    weights = sum(v.const.nbytes for v in graph.values().values() if v.const is not None)
    total = _LIBRARIES + _COPIES_OF_WEIGHTS * weights
    if inputs is None:
        return total
    count = inputs.count or refit.MOST_INPUTS
    live = 4 * max(
        sum(map(size_of, later))
        for later in needed_after([[n] for n in placement.nodes], graph.outputs)
    )
    ends = 4 * sum(map(size_of, graph.outputs))
    total += _COPIES_OF_TENSORS * (live + 4 * STEP_ELEMENTS)
    total += 2 * min(quality.MOST_BYTES, ends * count)
    if refits:
        shapes = (layer.weights.shape for layer in placement.weighted)
        covariance = 4 * max((groups * (c * taps) ** 2 for groups, _, c, taps in shapes), default=0)
        total += min(refit.WORKING_BYTES, 2 * live * count) + _COPIES_OF_COVARIANCE * covariance
    return total

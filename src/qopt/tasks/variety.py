"""Notice an output that has become constant."""

import numpy as np

from qopt.graph.core import Array

_NOTICEABLE = 0.01
_FEWEST_INPUTS = 4


class Variety:
    """How far the values lie apart within one input, and between inputs."""

    def __init__(self) -> None:
        self.first: Array | None = None
        self.within = self.between = self.peak = 0.0
        self.inputs = self.not_finite = 0

    def add(self, array: Array) -> None:
        if missing := int(np.count_nonzero(~np.isfinite(array))):
            self.not_finite += missing
            array = np.nan_to_num(array, posinf=0, neginf=0)
        array = array.astype(np.float64)
        self.first = array if self.first is None else self.first
        self.inputs += 1
        if array.shape != self.first.shape:
            self.between = np.inf
        elif array.size:
            self.within = max(self.within, float(np.ptp(array)))
            self.between = max(self.between, float(np.abs(array - self.first).max()))
            self.peak = max(self.peak, float(np.abs(array).max()))


def is_stuck(actual: Variety, expected: Variety) -> bool:
    """Whether it is one number, or the same for every input, where the float one is not."""
    if actual.between:
        return False
    # A confident classifier's outputs round to the same codes, and a few inputs can by chance.
    moves = expected.between > _NOTICEABLE * expected.peak and expected.inputs >= _FEWEST_INPUTS
    return moves or (not actual.within and expected.within > _NOTICEABLE * expected.peak)

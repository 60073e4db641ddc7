"""What statistics and gradients need of a tensor's values."""

import math

import numpy as np

from qopt.graph.core import Array


def finite(values: Array) -> Array:
    """With 0 for each NaN or infinity. If there is none, it is the same array."""
    return values if math.isfinite(values.sum()) else np.nan_to_num(values, posinf=0, neginf=0)

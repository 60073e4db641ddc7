"""How a range becomes a type, a scale and a zero point."""

import numpy as np

from qopt.graph.core import Array
from qopt.qgraph.params import QuantParams

SMALLEST_SCALE = 1e-12  # so that the product of two scales is a normal float32


def settled(scales: Array, power_of_two: bool) -> Array:
    scales = np.maximum(scales, SMALLEST_SCALE)
    return np.asarray(2 ** np.ceil(np.log2(scales) - 1e-9) if power_of_two else scales, np.float32)


def for_range(
    low: float, high: float, bits: int, symmetric: bool, signed: bool, power_of_two: bool
) -> QuantParams:
    """Zero is always exact. Fewer than 16 bits above 8 are stored in 16."""
    low, high = min(float(low), 0.0), max(float(high), 0.0)
    high = high if high > low else 1.0
    signed = signed or (symmetric and low < 0)
    dtype = np.dtype(f"{'' if signed else 'u'}int{8 if bits <= 8 else 16}")
    if symmetric:
        step = max(high, -low) / (2 ** (bits - signed) - 1)
        return QuantParams(dtype, float(settled(np.array(step), power_of_two)), 0)
    levels = 2**bits - 1
    below = min(max(round(-low / (high - low) * levels), low < 0), levels - (high > 0))
    # With the zero point rounded, the step grows a little so that neither end is cut.
    step = max(-low / below if below else 0, high / (levels - below) if below < levels else 0)
    scale = float(settled(np.array(step), power_of_two))
    return QuantParams(dtype, scale, int(below) - signed * 2 ** (bits - 1))

"""Signal-to-noise ratios as reports give them."""

import math

# JSON has no infinity, so an exact result has this SQNR, and NaN its negative.
MOST_DB = 150.0


def decibels(noise_ratio: float) -> float:
    """Of an error's energy as a share of the signal's."""
    least = 10 ** (-MOST_DB / 10)
    return -10 * math.log10(min(max(noise_ratio, least), 1 / least)) + 0.0

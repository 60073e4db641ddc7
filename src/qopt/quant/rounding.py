"""Fit a layer's 8-bit weights to its data, in closed form.

With H the covariance of the layer's input, the error of a change D to the weights is D'HD.
Factoring H = LL' makes that |L'D|^2: the weights are rounded one input at a time, from the last,
each making up for those already rounded. This is GPTQ's method.
"""

from dataclasses import dataclass

import numpy as np

from qopt.graph.core import Array
from qopt.quant.weights import top_code

_BLOCK = 64
_LEAST_DAMPING, _DAMPING_FOR_FEW_ROWS = 1e-3, 0.1


@dataclass
class Moments:
    """Sums over patches, by group. They are taken about `origin`, which keeps float32 precise."""

    origin: Array
    rows: int
    sums: Array
    squares: Array

    @staticmethod
    def about(origin: Array) -> "Moments":
        groups, _, columns = origin.shape
        squares = np.zeros((groups, columns, columns), np.float32)
        return Moments(origin, 0, np.zeros(origin.shape, np.float32), squares)

    def add(self, patches: Array) -> None:
        patches = patches - self.origin
        self.rows += patches.shape[1]
        self.sums += patches.sum(1, keepdims=True)
        if len(patches) == 1:  # only then does NumPy see the symmetry
            self.squares[0] += patches[0].T @ patches[0]
        else:
            self.squares += patches.swapaxes(1, 2) @ patches

    @property
    def mean(self) -> Array:
        return np.asarray(self.origin + self.sums / self.rows)


def fitted_codes(weights: Array, scales: Array, moments: Moments, centred: bool) -> Array:
    """`weights` are [groups, outputs, columns]. Without a bias, the moments are not `centred`."""
    covariance, top = moments.squares / moments.rows, top_code(8)
    if centred:
        mean = moments.sums / moments.rows
        covariance -= mean.swapaxes(1, 2) * mean
    diagonal = np.einsum("gii->gi", covariance)
    # The strongest inputs are rounded first, while most others can still make up for them.
    order = np.argsort(diagonal.mean(0), kind="stable")
    damping = _LEAST_DAMPING + _DAMPING_FOR_FEW_ROWS * len(order) / moments.rows
    diagonal += damping * np.abs(diagonal).mean(1, keepdims=True) + 1e-20
    lower = np.linalg.cholesky(covariance[:, order][:, :, order])
    columns = np.ascontiguousarray(weights.swapaxes(1, 2)[:, order])
    # A tool that derives the scales again finds the same grid only if the peaks keep the top code.
    is_peak = np.arange(len(order))[:, None] == np.abs(columns).argmax(1)[:, None]
    is_peak &= np.abs(columns) > (top - 0.5) * scales[:, None]
    codes, change = np.empty_like(columns), np.empty_like(columns)
    for end in range(len(order), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        earlier = lower[:, end:, start:end].swapaxes(1, 2) @ change[:, end:]
        for at in range(end - 1, start - 1, -1):
            recent = lower[:, None, at + 1 : end, at] @ change[:, at + 1 : end]
            excess = (earlier[:, at - start] + recent[:, 0]) / lower[:, at, at, None]
            wanted = columns[:, at] - np.where(is_peak[:, at], 0, excess)
            codes[:, at] = np.clip(np.rint(wanted / scales), -top, top)
            change[:, at] = codes[:, at] * scales - columns[:, at]
    return codes[:, np.argsort(order)].swapaxes(1, 2)

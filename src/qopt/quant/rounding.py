"""Fit a layer's integer weights to its data, in closed form.

With H the covariance of the layer's input on the quantized path, and E that input's covariance
with what the float weights then miss of the float output, the error of a change D to the weights is
D'HD - 2D'E. Factoring H = LL' makes that |L'D - inverse(L)E|^2: the weights are rounded one input
at a time, from the last, each making up for those already rounded. This is GPTQ's method, with a
damped least-squares refit folded into it.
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
    inputs: Array
    misses: Array
    squares: Array
    products: Array

    @staticmethod
    def about(origin: Array, outputs: int) -> "Moments":
        groups, _, columns = origin.shape
        shapes = (1, columns), (1, outputs), (columns, columns), (columns, outputs)
        return Moments(origin, 0, *(np.zeros((groups, *shape), np.float32) for shape in shapes))

    def add(self, inputs: Array, misses: Array) -> None:
        inputs = inputs - self.origin
        self.rows += inputs.shape[1]
        self.inputs += inputs.sum(1, keepdims=True)
        self.misses += misses.sum(1, keepdims=True)
        if len(inputs) == 1:  # only then does NumPy see the symmetry
            self.squares[0] += inputs[0].T @ inputs[0]
        else:
            self.squares += inputs.swapaxes(1, 2) @ inputs
        self.products += inputs.swapaxes(1, 2) @ misses

    @property
    def means(self) -> tuple[Array, Array]:
        return self.origin + self.inputs / self.rows, self.misses / self.rows


def fitted_codes(
    weights: Array, scales: Array, bits: int, moments: Moments, centred: bool
) -> Array:
    """`weights` are [groups, outputs, columns]. Without a bias, the moments are not `centred`."""
    covariance, cross = moments.squares / moments.rows, moments.products / moments.rows
    if centred:
        mean = moments.inputs.swapaxes(1, 2) / moments.rows
        covariance -= mean * mean.swapaxes(1, 2)
        cross -= mean * moments.means[1]
    diagonal = np.einsum("gii->gi", covariance)
    # The strongest inputs are rounded first, while most others can still make up for them.
    order = np.argsort(diagonal.mean(0), kind="stable")
    damping = _LEAST_DAMPING + _DAMPING_FOR_FEW_ROWS * len(order) / moments.rows
    diagonal += damping * np.abs(diagonal).mean(1, keepdims=True) + 1e-20
    lower = np.linalg.cholesky(covariance[:, order][:, :, order])
    goal = _solve_lower(lower, cross[:, order])
    columns = np.ascontiguousarray(weights.swapaxes(1, 2)[:, order])
    codes, change = np.empty_like(columns), np.empty_like(columns)
    for end in range(len(order), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        left = goal[:, start:end] - lower[:, end:, start:end].swapaxes(1, 2) @ change[:, end:]
        for at in range(end - 1, start - 1, -1):
            rest = (
                left[:, at - start]
                - (lower[:, None, at + 1 : end, at] @ change[:, at + 1 : end])[:, 0]
            )
            wanted = columns[:, at] + rest / lower[:, at, at, None]
            codes[:, at] = np.clip(np.rint(wanted / scales), -top_code(bits), top_code(bits))
            change[:, at] = codes[:, at] * scales - columns[:, at]
    return codes[:, np.argsort(order)].swapaxes(1, 2)


def _solve_lower(lower: Array, right: Array) -> Array:
    solved = np.empty_like(right)
    for start in range(0, right.shape[1], _BLOCK):
        block = np.s_[start : start + _BLOCK]
        rest = right[:, block] - lower[:, block, :start] @ solved[:, :start]
        solved[:, block] = np.linalg.inv(lower[:, block, block]) @ rest
    return solved

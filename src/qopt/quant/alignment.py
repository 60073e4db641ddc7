"""Suit the ranges to layers that rescale by a shift alone.

The step of such a layer's result is the product of its inputs' steps times a power of two, so up
to half of its codes go unused. Moving the inputs' ranges a little puts that step where it is
needed, and costs them next to nothing, since each range lies at the flat bottom of its error.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from qopt.graph.core import Array
from qopt.qgraph.params import QuantParams
from qopt.quant.placement import Placement, ScaleGroup
from qopt.quant.ranges import OCTAVES, Ranges
from qopt.targets.scheme import lists

_MOVES = np.linspace(-0.5, 1, 49)  # in octaves
_MARGIN = 0.05  # octaves: the chip derives its steps again, and they may differ by a code or two
_ROUNDS = 2


@dataclass
class _Step:
    """Up to whole octaves, a step's logarithm is `fixed` plus each free one's, so many times."""

    times: Counter[ScaleGroup]
    fixed: float = 0.0


def aligned(
    placement: Placement, ranges: Ranges, chosen: dict[ScaleGroup, QuantParams]
) -> dict[ScaleGroup, QuantParams]:
    """Only the groups whose parameters change."""
    derived = _derived_steps(placement, chosen)
    free = dict.fromkeys(group for step in derived.values() for group in step.times)
    curves = {group: ranges.errors(group, chosen[group].bits) for group in (*free, *derived)}
    logs = {group: math.log2(params.scale) for group, params in chosen.items()}
    moves = dict.fromkeys(free, 0.0)

    def error(group: ScaleGroup, octaves: Array) -> Array:
        curve = curves[group]
        return np.zeros_like(octaves) if curve is None else np.interp(octaves, OCTAVES, curve)

    def offset(group: ScaleGroup) -> float:
        own = derived[group]
        total = sum(n * (logs[other] + moves[other]) for other, n in own.times.items())
        return total + own.fixed - logs[group]

    def least_error(group: ScaleGroup, offsets: Array) -> Array:
        above = offsets % 1
        return np.minimum(error(group, above), error(group, above - 1 - _MARGIN))

    for group in [group for group in free if curves[group] is not None] * _ROUNDS:
        total = error(group, _MOVES)
        for other in (other for other, step in derived.items() if group in step.times):
            change = derived[other].times[group] * (_MOVES - moves[group])
            total += least_error(other, offset(other) + change)
        moves[group] = float(_MOVES[total.argmin()])
    for group in (group for group in derived if curves[group] is not None):
        # The chip takes the least step that holds the range, so a larger one needs no asking.
        above = np.array(offset(group) % 1)
        is_below = error(group, above - 1 - _MARGIN) < error(group, above)
        move = min(float(above) - bool(is_below) - _MARGIN, 0)
        # Where many values lie at the very end, the margin costs more than a step twice as large.
        moves[group] = move if error(group, np.array(move)) <= error(group, above + 1) else 0
    return {
        group: replace(chosen[group], scale=float(np.float32(chosen[group].scale * 2**move)))
        for group, move in moves.items()
        if move
    }


def _derived_steps(
    placement: Placement, chosen: dict[ScaleGroup, QuantParams]
) -> dict[ScaleGroup, _Step]:
    steps: dict[ScaleGroup, _Step] = {}
    for layer in placement.layers:
        ends = placement.ends(layer)
        is_whole = len(ends) == len(layer.inputs) + 1 and all(end in chosen for end in ends)
        if not (is_whole and lists(placement.scheme.shifts_only, layer.kind)):
            continue
        step = steps[ends[-1]] = _Step(Counter())
        for value in layer.nodes[0].reads:
            if value.const is not None:
                top = 2 ** (chosen[ends[0]].bits - 1) - 1
                step.fixed += math.log2((float(np.abs(value.const).max(initial=0)) or 1) / top)
            elif group := placement.group_of.get(value):
                earlier = steps.get(group) or _Step(Counter([group]))
                step.times, step.fixed = step.times + earlier.times, step.fixed + earlier.fixed
    return steps

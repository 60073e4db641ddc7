"""What rounding each tensor, and each layer's weights, is expected to cost the model's answers.

Such noises add up, so one shows its cost even where others are as bad, and widening it alone
would gain nothing.
"""

import numpy as np

from qopt.qgraph.weighted import WeightedLayer
from qopt.quant.placement import ScaleGroup
from qopt.quant.plan import Plan
from qopt.quant.statistics import Statistics

Cause = ScaleGroup | WeightedLayer


def noises(plan: Plan, statistics: Statistics) -> dict[Cause, float]:
    found: dict[Cause, float] = {g: _of_group(plan, statistics, g) for g in plan.bits}
    return found | {layer: _of_weights(plan, statistics, layer) for layer in plan.rounded}


def _of_group(plan: Plan, statistics: Statistics, group: ScaleGroup) -> float:
    step = plan.params[group.sources[0]].scale
    seen = (statistics[value] for value in group.sources)
    return float(sum(own.gains @ own.shares.sum((1, 2)) for own in seen) * step**2 / 12)


def _of_weights(plan: Plan, statistics: Statistics, layer: WeightedLayer) -> float:
    result, x = statistics[layer.node.results[0]], statistics.get(layer.x)
    # The errors of the nearest codes: fitted ones lie further off, and do less harm.
    plain = plan.plain[layer]
    errors = np.square(plain.real - layer.weights) @ layer.coverage()
    powers = np.ones(1) if x is None else x.variance
    if powers.size != errors.shape[0] * errors.shape[2]:
        powers = np.full(errors.shape[::2], powers.mean())
    by_output = np.einsum("goc,gc->go", errors, powers.reshape(errors.shape[::2])).ravel()
    gains = result.gains if result.gains.size == by_output.size else result.gains.mean()
    return float((by_output * gains).sum() * result.coherence * plan.left_by_fit(layer))

"""Go through the layers in order, and round each one's weights to suit what it is fed.

A working set of inputs is carried through the float model, one layer at a time. It has a fixed size
in bytes: where the maps have become small, more inputs are run up to that point and join it. So no
input passes a layer twice, and nothing goes to disk.

The layers are not fitted to the quantized model's own noisy tensors. Least squares would then damp
each feature a little, and over many layers that costs more of the score than the noise did.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from qopt.data.dataset import Dataset
from qopt.graph.core import Array
from qopt.qgraph.runner import Step, Tensors, needed_after, split
from qopt.qgraph.weighted import WeightedLayer
from qopt.quant.heap import release_freed
from qopt.quant.plan import Plan
from qopt.quant.rounding import Moments, fitted_codes
from qopt.quant.weights import Rounded

WORKING_BYTES = 256 << 20
MOST_INPUTS, _FEWEST_INPUTS = 512, 5
_HELD_BACK = 8  # one input in so many
_ROWS_PER_COLUMN, _FEWEST_ROWS, _MOST_ROWS = 16, 8192, 32768
_CHUNK_ELEMENTS = 1 << 23


@dataclass
class _Stage:
    step: Step
    kept: list[str]

    def advanced(self, tensors: Tensors) -> Tensors:
        tensors = tensors | self.step(tensors)
        return {name: tensors[name] for name in self.kept if name in tensors}


def refit(
    plan: Plan, inputs: Dataset, tick: Callable[[int, int], None]
) -> dict[WeightedLayer, Rounded]:
    """For each layer with 8-bit weights, the better of its fitted and its nearest ones."""
    graph = plan.placement.graph
    layers = {layer.node: layer for layer in plan.rounded if plan.weight_bits(layer) == 8}
    runs = split(plan.placement.nodes, layers.__contains__)
    after = needed_after(runs)
    # What an input takes at a point, or at any later one.
    sizes = [4 * sum(map(plan.size, live)) + 1 for live in (set(graph.inputs), *after[:-1])]
    room = np.clip(
        WORKING_BYTES // np.maximum.accumulate(sizes[::-1])[::-1], _FEWEST_INPUTS, MOST_INPUTS
    )
    carried: list[Tensors] = []
    stages: list[_Stage] = []
    fitted: dict[WeightedLayer, Rounded] = {}
    for run, later, capacity in zip(runs, after, room.tolist(), strict=True):
        release_freed()
        # Each pass over the data has a cost of its own, so the set grows in large steps.
        if capacity >= min(1.5 * len(carried), inputs.size()) and len(carried) < inputs.size():
            for tensors in inputs.sample(capacity - len(carried), skip=len(carried)):
                for stage in stages:
                    tensors = stage.advanced(tensors)
                carried.append(tensors)
        if layer := layers.get(run[0]):
            fitted[layer] = _fit(plan, layer, carried)
            tick(len(fitted), len(layers))
        if len(fitted) == len(layers):
            break
        stage = _Stage(Step(graph, run, later), sorted(value.name for value in later))
        stages += [stage] if len(carried) < min(inputs.size(), room[-1]) else []
        for at, tensors in enumerate(carried):
            carried[at] = stage.advanced(tensors)
    return fitted


def _patches(layer: WeightedLayer, carried: list[Tensors], rows: int) -> Iterator[Array]:
    random, found = np.random.default_rng(0), list[Array]()
    for tensors in carried:
        found.append(layer.patches(tensors[layer.x.name], -(-rows // len(carried)), random))
        if tensors is carried[-1] or sum(part.size for part in found) > _CHUNK_ELEMENTS:
            yield np.concatenate(found, 1)
            found = []


def _fit(plan: Plan, layer: WeightedLayer, carried: list[Tensors]) -> Rounded:
    plain, has_bias = plan.rounded[layer], layer.bias_place is not None
    if not layer.has_patches or len(carried) < 2 or layer.x.name not in carried[0]:
        return plain
    weights = layer.weights.reshape(*layer.weights.shape[:2], -1)
    used = [tensors for at, tensors in enumerate(carried) if at % _HELD_BACK != 1]
    rows = min(max(_ROWS_PER_COLUMN * weights.shape[2], _FEWEST_ROWS), _MOST_ROWS)
    moments = None
    for patches in _patches(layer, used, rows):
        if not patches.size or not np.isfinite(patches).all():
            return plain
        moments = moments or Moments.about(patches.mean(1, keepdims=True) * has_bias)
        moments.add(patches)
    assert moments is not None
    try:
        codes = fitted_codes(weights, plain.scales, moments, has_bias)
    except np.linalg.LinAlgError:  # too near singular for float32
        return plain
    fitted = replace(plain, codes=codes.reshape(plain.codes.shape).astype(plain.codes.dtype))
    if has_bias:
        fitted.bias = layer.bias - (moments.mean @ _change(layer, fitted))[:, 0]
    errors, judged = np.zeros(2), 0
    for patches in _patches(layer, carried[1::_HELD_BACK], rows // 4):
        judged += patches.shape[1]
        for at, rounded in enumerate((plain, fitted)):
            gap = patches @ _change(layer, rounded) + (rounded.bias - layer.bias)[:, None]
            errors[at] += np.sum((gap**2).sum(1) * plan.output_costs(layer))
    # On few rows, a small gain may be chance.
    return fitted if errors[1] < errors[0] * (1 - 1 / max(judged, 1)) else plain


def _change(layer: WeightedLayer, rounded: Rounded) -> Array:
    return np.asarray(
        (rounded.real - layer.weights).reshape(*layer.weights.shape[:2], -1).swapaxes(1, 2)
    )

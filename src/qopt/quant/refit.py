"""Go through the layers in order, fitting each to what the quantized model really feeds it.

A working set of inputs is carried through the float and the quantized model side by side, one layer
at a time. It has a fixed size in bytes: where the maps have become small, more inputs are run up to
that point and join it. So no input passes a layer twice, and nothing goes to disk.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from qopt.data.dataset import Dataset
from qopt.graph.core import Array, Node, Value
from qopt.qgraph.runner import Step, Tensors, needed_after, split
from qopt.qgraph.weighted import WeightedLayer
from qopt.quant.heap import release_freed
from qopt.quant.plan import Plan
from qopt.quant.rounding import Moments, fitted_codes
from qopt.quant.weights import Rounded

WORKING_BYTES = 384 << 20
MOST_INPUTS, _FEWEST_INPUTS = 512, 5
_HELD_BACK = 8  # one input in so many
_ROWS_PER_COLUMN, _FEWEST_ROWS, _MOST_ROWS = 16, 8192, 32768
_CHUNK_ELEMENTS = 1 << 23


@dataclass
class _Pair:
    exact: Tensors
    coded: Tensors


@dataclass
class _Stage:
    exact: Step
    coded: Step
    kept: list[str]

    def advance(self, pair: _Pair) -> None:
        exact, coded = pair.exact | self.exact(pair.exact), pair.coded | self.coded(pair.coded)
        pair.exact, pair.coded = ({n: t[n] for n in self.kept if n in t} for t in (exact, coded))


def refit(plan: Plan, inputs: Dataset, tick: Callable[[int, int], None]) -> int:
    """Improves `plan.rounded`, and counts the layers whose new weights were better."""
    graph, layers = plan.placement.graph, {layer.node: layer for layer in plan.rounded}
    runs = split(plan.placement.nodes, layers.__contains__)
    after = needed_after(runs)
    before = [set(graph.inputs), *after[:-1]]
    # What an input takes at a point, or at any later one; the quantized path holds codes.
    sizes = [
        sum(plan.size(v) * (5 if v in plan.params else 8) for v in live) + 1 for live in before
    ]
    room = np.clip(
        WORKING_BYTES // np.maximum.accumulate(sizes[::-1])[::-1], _FEWEST_INPUTS, MOST_INPUTS
    )
    pairs: list[_Pair] = []
    stages: list[_Stage] = []
    improved = done = offered = 0
    for run, later, capacity in zip(runs, after, room.tolist(), strict=True):
        release_freed()
        # Each pass over the data has a cost of its own, so the set grows in large steps.
        if capacity >= min(1.5 * offered, inputs.size()) and offered < inputs.size():
            pairs += _caught_up(plan, inputs.sample(capacity - offered, skip=offered), stages)
            offered = capacity
        if layer := layers.get(run[0]):
            improved, done = improved + _fit(plan, layer, pairs), done + 1
            tick(done, len(layers))
        if later:
            stage = _stage(plan, run, later)
            stages += [stage] if offered < min(inputs.size(), room[-1]) else []
            for pair in pairs:
                stage.advance(pair)
    return improved


def _stage(plan: Plan, run: list[Node], later: set[Value]) -> _Stage:
    graph = plan.placement.graph
    coded = Step(graph, run, later, plan.params, plan.real_constants(run))
    return _Stage(Step(graph, run, later), coded, sorted(value.name for value in later))


def _caught_up(plan: Plan, feeds: Dataset, stages: list[_Stage]) -> Iterator[_Pair]:
    params_of = {value.name: params for value, params in plan.params.items()}
    for feed in feeds:
        pair = _Pair(
            feed, {n: params_of[n].quantize(a) if n in params_of else a for n, a in feed.items()}
        )
        for stage in stages:
            stage.advance(pair)
        yield pair


def _chunks(
    plan: Plan, layer: WeightedLayer, pairs: list[_Pair], rows: int
) -> Iterator[tuple[Array, Array]]:
    """Patches of the quantized path, and what the float weights miss of the float output."""
    matrix = layer.weights.reshape(*layer.weights.shape[:2], -1).swapaxes(1, 2)
    params, name, random = plan.params.get(layer.x), layer.x.name, np.random.default_rng(0)
    found: list[list[Array]] = []
    for pair in pairs:
        coded = params.dequantize(pair.coded[name]) if params else pair.coded[name]
        found.append(layer.patches([pair.exact[name], coded], -(-rows // len(pairs)), random))
        if pair is pairs[-1] or sum(both[0].size for both in found) > _CHUNK_ELEMENTS:
            exact, coded = (np.concatenate(side, 1) for side in zip(*found, strict=True))
            found = []
            exact -= coded
            yield coded, exact @ matrix


def _fit(plan: Plan, layer: WeightedLayer, pairs: list[_Pair]) -> bool:
    if not layer.has_patches or len(pairs) < 2 or layer.x.name not in pairs[0].exact:
        return False
    plain, has_bias = plan.rounded[layer], layer.bias_place is not None
    weights = layer.weights.reshape(*layer.weights.shape[:2], -1)
    held = pairs[1::_HELD_BACK]
    used = [pair for at, pair in enumerate(pairs) if at % _HELD_BACK != 1]
    rows = min(max(_ROWS_PER_COLUMN * weights.shape[2], _FEWEST_ROWS), _MOST_ROWS)
    moments = None
    for inputs, misses in _chunks(plan, layer, used, rows):
        if not inputs.size or not np.isfinite(misses).all():
            return False
        moments = moments or Moments.about(
            inputs.mean(1, keepdims=True) * has_bias, weights.shape[1]
        )
        moments.add(inputs, misses)
    assert moments is not None
    candidates = [plain]
    try:
        codes = fitted_codes(weights, plain.scales, plan.weight_bits(layer), moments, has_bias)
        candidates.append(
            replace(plain, codes=codes.reshape(plain.codes.shape).astype(plain.codes.dtype))
        )
    except np.linalg.LinAlgError:
        pass  # too near singular for float32; the plain weights still get their bias
    if has_bias:
        candidates += [_with_bias(layer, rounded, moments) for rounded in candidates]
    errors, judged = np.zeros(len(candidates)), 0
    for inputs, misses in _chunks(plan, layer, held, rows // 4):
        judged += inputs.shape[1]
        # The mean error of earlier layers is left as it is. Most results lie where a Relu is flat,
        # and moving those to their right mean moves the others further off, layer after layer.
        misses -= moments.means[1] * has_bias
        for at, rounded in enumerate(candidates):
            gap = inputs @ _change(layer, rounded) + (rounded.bias - layer.bias)[:, None] - misses
            errors[at] += np.sum((gap**2).sum(1) * plan.output_costs(layer))
    errors[0] *= 1 - 1 / max(judged, 1)  # on few rows, a small gain may be chance
    plan.rounded[layer] = best = candidates[int(np.argmin(np.nan_to_num(errors, nan=np.inf)))]
    return best.codes is not plain.codes


def _change(layer: WeightedLayer, rounded: Rounded) -> Array:
    return np.asarray(
        (rounded.real - layer.weights).reshape(*layer.weights.shape[:2], -1).swapaxes(1, 2)
    )


def _with_bias(layer: WeightedLayer, rounded: Rounded, moments: Moments) -> Rounded:
    return replace(rounded, bias=layer.bias - (moments.means[0] @ _change(layer, rounded))[:, 0])

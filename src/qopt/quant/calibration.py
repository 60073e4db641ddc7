"""Stream the data through the float model once, and keep each tensor's statistics."""

from collections.abc import Iterable

from qopt.errors import QoptError
from qopt.graph.core import Value
from qopt.graph.runtime import RunError
from qopt.graph.traits import is_activation
from qopt.qgraph.runner import Chain, Tensors, split_by_size
from qopt.quant.heap import release_freed
from qopt.quant.masks import Masks
from qopt.quant.placement import Placement
from qopt.quant.statistics import ChannelStatistics, Statistics

# A tensor without a quantizer needs no extremes, only its usual size.
_ALWAYS_OBSERVED, _THEN_EVERY = 32, 7


def observed(placement: Placement) -> list[Value]:
    fed = [value for value in placement.graph.inputs if value.name not in placement.graph.defaults]
    made = (value for node in placement.nodes for value in node.results)
    return [value for value in (*fed, *made) if is_activation(value)]


def channel_count(placement: Placement, value: Value) -> int:
    return int(value.shape[placement.axes[value]]) if value.shape and value in placement.axes else 1


def calibrate(placement: Placement, feeds: Iterable[Tensors], binned: bool = True) -> Statistics:
    statistics = _gathered(placement, feeds, binned)
    release_freed()
    return statistics


def _gathered(placement: Placement, feeds: Iterable[Tensors], binned: bool) -> Statistics:
    statistics = {
        value: ChannelStatistics.empty(channel_count(placement, value))
        for value in observed(placement)
    }
    masks, by_name = Masks(placement.graph), {value.name: value for value in statistics}

    def observe(tensors: Tensors, turn: int) -> None:
        for value in (by_name[name] for name in tensors if name in by_name):
            array, seen = tensors[value.name], statistics[value]
            if value in masks.carriers:
                array, masked = masks.without_mask(value, array)
                seen.masked |= masked
            if turn < _ALWAYS_OBSERVED or value in placement.group_of or turn % _THEN_EVERY == 0:
                seen.observe(array, placement.axes.get(value), turn, binned)

    chain = Chain(placement.graph, split_by_size(placement.nodes), statistics)
    for turn, tensors in enumerate(feeds):
        observe(tensors, turn)
        for at, step in enumerate(chain.steps):
            try:
                results = step(tensors)
            except RunError as error:
                raise QoptError(
                    f"the model cannot run on item {turn + 1} of the data: {error}",
                    "give data of the model's input types and shapes",
                ) from None
            observe(results, turn)
            tensors = chain.carried(at, tensors | results)
    return statistics

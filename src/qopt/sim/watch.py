"""Steps that copy a tensor out as it is computed, and count what its layer lost."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from qopt.graph.core import Array
from qopt.qgraph.params import QuantParams
from qopt.sim.layers.lowering import Exact, Lowering
from qopt.sim.network import ADOPT, Layer, Tensor
from qopt.sim.reports import SimulatedTensor

Sink = Callable[[Tensor, SimulatedTensor], None]


def watch(lowering: Lowering, tensor: Tensor, sink: Sink) -> None:
    view, held, shown = lowering.views[tensor], lowering.held.get(tensor), None
    exact, layer = lowering.exact.get(tensor), tensor.producer
    count: Callable[[Array, Array], tuple[int, int]] | None = None
    if held is not None and layer is not None:
        shown = lowering.profile.shown(tensor, held)
        low, high = lowering.profile.limits(tensor, held)
        if exact is None and layer.kind != ADOPT:
            exact = Exact(lowering.in_float([layer])[0])
        count = partial(_saturated, layer, held, low, high)
    inputs = [view] if exact is None else [view, exact.view]

    def step(data: Array, before: Array | None = None, *, out: object, threads: int) -> None:
        saturated, headroom = (0, 0), None
        if exact is not None and before is not None:
            if count is not None:
                saturated = count(data, exact.real(before))
            if exact.accumulator_bits:
                peak = max(int(before.max()) + 1, -int(before.min()))
                headroom = exact.accumulator_bits - 1 - math.log2(peak)
        data = data.copy()
        if shown is not None and shown.dtype != data.dtype:
            data = (data.view(f"u{data.itemsize}") ^ 2 ** (shown.bits - 1)).view(shown.dtype)
        seen = SimulatedTensor(
            name=tensor.name,
            data=np.asarray(data),
            scale=shown.scale if shown else None,
            zero_point=shown.zero_point if shown else None,
            saturated_low=saturated[0],
            saturated_high=saturated[1],
            headroom=headroom,
        )
        sink(tensor, seen)

    lowering.steps.emit(step, inputs)


def _saturated(
    layer: Layer, params: QuantParams, low: int, high: int, codes: Array, exact: Array
) -> tuple[int, int]:
    """What a Relu or a Clip cuts is meant to go, and a range that starts at 0 acts as a Relu."""
    below, above = params.real(low - 0.5), params.real(high + 0.5)
    under = over = 0
    with np.errstate(over="ignore"):  # a mask's range can end beyond float32
        if layer.bounds[0] < below and low != params.zero_point:
            under = int(np.count_nonzero((codes == low) & (exact < below)))
        if layer.bounds[1] > above:
            over = int(np.count_nonzero((codes == high) & (exact > above)))
    return under, over

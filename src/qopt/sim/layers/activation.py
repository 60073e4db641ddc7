"""Run a sum and the function that is fused with it as a chip does: 16 bits, and then a table."""

from collections.abc import Callable

import numpy as np

from qopt.graph.core import Array
from qopt.graph.traits import FLOAT
from qopt.kernels._arrays import all_codes
from qopt.qgraph.params import QuantParams
from qopt.sim.layers.lowering import Exact, Lowering
from qopt.sim.network import Layer

_SIZES = np.exp2(np.arange(-16 * 64, 16 * 64) / 64, dtype=np.float32)
_PROBES = np.concatenate([-_SIZES[::-1], _SIZES])
_SUM_TYPE = np.dtype(np.uint16)
# By the result's bits: how many steps a table's neighbouring entries may lie apart.
_LARGEST_JUMP = {8: 1, 16: 4}


def fused(lowering: Lowering, layer: Layer, lower: Callable[[Lowering, Layer], str]) -> str:
    """Where no table is fine enough, the function runs in float, all its nodes at once."""
    assert layer.parts is not None
    (head, function), y = layer.parts, lowering.profile.held_params(layer.output)
    nodes, sums = lowering.function(function, layer.output.value), head.output

    def evaluate(reals: Array) -> Array:
        return np.asarray(nodes(reals)[0]).reshape(reals.shape)

    table = _table(evaluate, y) if sums.value.dtype == FLOAT else None
    sums.params = table[0] if table else None
    if layer.output in lowering.watched:
        lowering.watched.add(sums)
    form = lower(lowering, head)
    if table:
        lowering.define_table(layer.output, lowering.views[sums], table[1], y)
        layer.note("an approximation: its sums are rounded to 16 bits for its function's table")
    else:
        lowering.define_plain(layer.output, *lowering.in_float([function], [layer.output.value]))
    if exact := lowering.exact.get(sums):
        view, real, bits = exact
        lowering.exact[layer.output] = Exact(view, lambda x: evaluate(real(x)), bits)
    return form


def _table(function: Callable[[Array], Array], y: QuantParams) -> tuple[QuantParams, Array] | None:
    """Its input's integers, which span the values outside which the result no longer moves."""
    codes = y.quantize(function(_PROBES))
    changes = np.flatnonzero(codes[1:] != codes[:-1])
    if not changes.size or max(-_PROBES[changes[0]], _PROBES[changes[-1]]) > _PROBES[-1] / 2:
        return None
    low, high = min(_PROBES[changes[0]], 0), max(_PROBES[changes[-1] + 1], 0)
    scale = float(np.float32((high - low) / (2**16 - 3)))  # a spare code at each end
    x = QuantParams(_SUM_TYPE, scale, round(float(-low) / scale) + 1)
    entries = y.quantize(function(x.dequantize(all_codes(_SUM_TYPE))))
    jump = np.abs(np.diff(entries.astype(np.int32))).max()
    return (x, entries) if jump <= _LARGEST_JUMP[y.bits] else None

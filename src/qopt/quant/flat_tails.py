"""Find the part of a range that a tensor's readers tell apart. A Sigmoid's tails need no codes."""

import math
from dataclasses import replace

import numpy as np

from qopt.graph.core import Graph, Value
from qopt.graph.runtime import evaluate
from qopt.graph.traits import POOLS, Bounds, moves_data
from qopt.qgraph.layers import function_nodes
from qopt.quant.statistics import Statistics

_PROBES = 2049
_MOST_SPAN = 8.0  # of a function's results that sets the tolerance: quiet channels count too
_EVERYTHING = -math.inf, math.inf


def mark_flat_tails(graph: Graph, statistics: Statistics, values: list[Value]) -> None:
    for value in values:
        if limits := _limits(graph, statistics, value):
            statistics[value] = replace(statistics[value], limits=limits)


def _limits(graph: Graph, statistics: Statistics, value: Value) -> dict[int, Bounds]:
    """For 8 and for 16 bits."""
    low, high = statistics[value].low.min(initial=0), statistics[value].high.max(initial=0)
    while len(readers := graph.readers(value)) == 1 and not value.is_output:
        (reader,) = readers
        if not moves_data(graph, reader) or len(reader.results) > 1 or reader.kind in POOLS:
            break
        value = reader.results[0]
    nodes = function_nodes(graph, value)
    if not nodes or value.is_output or not set(graph.readers(value)) <= set(nodes):
        return {}
    # Further than the data went, since a range may leave room.
    probes = np.linspace(2 * low, 2 * high, _PROBES, dtype=np.float32)
    arrays, ends = {value: probes}, {8: (_PROBES - 1, 0), 16: (_PROBES - 1, 0)}
    for node in nodes:
        inputs = [arrays.get(v, v.const) if v else None for v in node.inputs]
        results, result = evaluate(node, inputs, graph.opset), node.results[0]
        if results is None or not np.isfinite(results[0]).all():
            return {}
        y = arrays[result] = results[0].ravel()
        if result.is_output or not set(graph.readers(result)) <= set(nodes):
            # The probes include 0, where a function such as 1 / x is far beyond its real size.
            span = min(np.ptp(y), np.ptp(statistics[result].extremes), _MOST_SPAN)
            for bits, (first, last) in ends.items():
                starts, stops = (
                    _flat_length(side, span / 2 ** (bits + 3)) for side in (y, y[::-1])
                )
                ends[bits] = min(first, starts), max(last, _PROBES - 1 - stops)
    return {bits: _bounds(probes, *both) for bits, both in ends.items()}


def _flat_length(y: np.ndarray, tolerance: float) -> int:
    return max(int(np.argmax(np.abs(y - y[0]) > tolerance)) - 1, 0)


def _bounds(probes: np.ndarray, first: int, last: int) -> Bounds:
    if first >= last:
        return _EVERYTHING
    return min(float(probes[first]), 0), max(float(probes[last]), 0)

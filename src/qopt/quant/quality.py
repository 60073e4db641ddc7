"""Compare a quantized model with the float one, in the chip's arithmetic, on a few inputs."""

import os
from copy import deepcopy

import numpy as np

from qopt.data.dataset import Dataset
from qopt.graph.core import Array, Graph
from qopt.graph.extract import copy_of
from qopt.graph.parts import comparable_tensors, output_parts
from qopt.graph.protos import FLOATS, is_plain
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.runner import Chain, Tensors, size_of, split_by_size
from qopt.quant.reports import OutputQuality
from qopt.sim.profiles import arithmetic_of
from qopt.sim.simulator import GraphSimulator
from qopt.targets.target import Target
from qopt.tasks.sqnr import decibels
from qopt.tasks.variety import Variety, is_stuck

MOST_BYTES = 128 << 20
MOST_INPUTS, _FEWEST_INPUTS = 32, 2
_NOISE_DB = 6  # the error is then half as large as the values
_MOST_THREADS = 8


def _with_comparable_outputs(graph: Graph) -> Graph:
    for value in comparable_tensors(graph):
        if not value.is_output:
            value.is_output, graph.outputs = True, (*graph.outputs, value)
    return graph


def _float_runs(graph: Graph, inputs: Dataset) -> tuple[list[Tensors], list[Tensors]]:
    size = 4 * sum(map(size_of, (*graph.inputs, *graph.outputs)))
    chain, room = Chain(graph, split_by_size(graph.ordered())), MOST_BYTES
    feeds: list[Tensors] = []
    results: list[Tensors] = []
    for feed in inputs.sample(min(max(room // size, _FEWEST_INPUTS), MOST_INPUTS)):
        feeds.append(feed)
        results.append(deepcopy(chain.run(feed)))  # one array would keep the whole pool alive
        # With free dimensions, only the data tell the size.
        room -= sum(getattr(a, "nbytes", 0) for a in (feed | results[-1]).values())
        if room < 0 and len(feeds) >= _FEWEST_INPUTS:
            break
    return feeds, results


class FloatReference:
    """Each part of a concatenated output is judged on its own scale."""

    def __init__(self, source: Graph, inputs: Dataset) -> None:
        graph = _with_comparable_outputs(copy_of(source))
        self.feeds, self._expected = _float_runs(graph, inputs)
        self.comparable = [value.name for value in comparable_tensors(source)]
        outputs = {v.name: v for v in graph.outputs if v.producer and is_plain(v.dtype)}
        self._parts = [part for part in output_parts(graph) if part.output in outputs]
        self._is_float = np.array([outputs[p.output].dtype in FLOATS for p in self._parts], bool)
        self._counts = np.array([part.output in self.comparable for part in self._parts], bool)
        self._signals = np.sum([self._sums(at, None) for at in range(len(self.feeds))], 0)
        self._varieties = [Variety() for _ in self._parts]
        for results in self._expected:
            self._observe(self._varieties, results)

    @property
    def has_floats(self) -> bool:
        return bool((self._is_float & self._counts).any())

    def _sums(self, at: int, outputs: Tensors | None) -> Array:
        """By part: the error's energy, or for integers how many differ. `None` is all wrong."""
        sums = np.zeros(len(self._parts))
        for index, part in enumerate(self._parts):
            whole = self._expected[at][part.output]
            comparable = outputs is not None and outputs[part.output].shape == whole.shape
            right = part.take(whole)
            found = part.take(outputs[part.output]) if outputs and comparable else None
            if not self._is_float[index]:
                sums[index] = right.size if found is None else np.count_nonzero(right != found)
                continue
            with np.errstate(all="ignore"):
                gap = (right if found is None else right - found)[np.isfinite(right)]
                sums[index] = np.square(gap, dtype=np.float64).sum()
        return np.nan_to_num(sums, nan=1e300, posinf=1e300)

    def _observe(self, varieties: list[Variety], outputs: Tensors) -> None:
        for variety, part, counts in zip(varieties, self._parts, self._counts, strict=True):
            if counts:
                variety.add(part.take(outputs[part.output]))

    def noise(self, at: int, outputs: Tensors) -> float:
        """One input's share in the outputs' relative error, summed over their parts."""
        shares = self._sums(at, outputs) / np.maximum(self._signals, 1e-300)
        return float(shares[self._counts].clip(max=1e6).sum())

    def measure(self, quantized: QuantizedGraph, target: Target) -> tuple[list[OutputQuality], str]:
        """Also says what computed the figures."""
        exposed = quantized.copy()
        _with_comparable_outputs(exposed.graph)
        names = (value.name for value in comparable_tensors(quantized.graph))
        own_names = dict(zip(self.comparable, names, strict=True))
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        simulator = GraphSimulator(exposed, arithmetic_of(target), threads)
        errors, varieties = np.zeros(len(self._parts)), [Variety() for _ in self._parts]
        for at, feed in enumerate(self.feeds):
            outputs = simulator.run(feed)
            outputs |= {name: outputs[own] for name, own in own_names.items()}
            errors += self._sums(at, outputs)
            self._observe(varieties, outputs)
        qualities = [self._quality(at, errors[at], seen) for at, seen in enumerate(varieties)]
        return qualities, simulator.arithmetic.description

    def _quality(self, index: int, error: float, seen: Variety) -> OutputQuality:
        part, expected = self._parts[index], self._varieties[index]
        with np.errstate(over="ignore"):
            share = float(error / np.maximum(self._signals[index], 1e-300))
        problem = None
        if seen.not_finite > expected.not_finite:
            problem = "not_finite"
        elif is_stuck(seen, expected):
            problem = "constant"
        elif self._is_float[index] and expected.peak and decibels(share) < _NOISE_DB:
            problem = "noise"
        return OutputQuality(
            output=part.output,
            part=part.name,
            sqnr_db=round(decibels(share), 2) if self._is_float[index] else None,
            equal_share=None if self._is_float[index] else round(1 - share, 4),
            after_selection=not self._counts[index],
            problem=problem,
        )


def worst(qualities: list[OutputQuality]) -> float | None:
    figures = (q.sqnr_db for q in qualities if not q.after_selection)
    return min((figure for figure in figures if figure is not None), default=None)

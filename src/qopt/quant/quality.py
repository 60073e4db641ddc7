"""Compare a quantized model with the float one, in the chip's arithmetic, on a few inputs."""

import os
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from qopt.data.dataset import Dataset
from qopt.graph.core import Array, Graph
from qopt.graph.extract import copy_of
from qopt.graph.parts import comparable_tensors, output_parts
from qopt.graph.protos import FLOATS, is_plain
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.runner import Chain, Tensors, split_by_size
from qopt.quant.reports import OutputQuality, TaskScore
from qopt.quant.scoring import Scorer, Task
from qopt.sim.profiles import arithmetic_of
from qopt.sim.simulator import GraphSimulator
from qopt.targets.target import Target
from qopt.tasks.sqnr import decibels
from qopt.tasks.variety import Variety, is_stuck

MOST_BYTES = 96 << 20  # of the float outputs that are kept whole
_FEWEST_INPUTS = 2
_NOISE_DB = 6  # the error is then half as large as the values
_MOST_THREADS = 8


@dataclass(frozen=True)
class Quality:
    outputs: list[OutputQuality]
    score: TaskScore | None
    arithmetic: str  # what computed the figures

    @property
    def is_usable(self) -> bool:
        return not any(output.problem for output in self.outputs)

    @property
    def kept(self) -> float:
        return 1.0 if self.score is None else self.score.kept

    @property
    def worst_db(self) -> float | None:
        figures = (q.sqnr_db for q in self.outputs if not q.after_selection)
        return min((figure for figure in figures if figure is not None), default=None)


def _with_comparable_outputs(graph: Graph) -> Graph:
    for value in comparable_tensors(graph):
        if not value.is_output:
            value.is_output, graph.outputs = True, (*graph.outputs, value)
    return graph


class FloatReference:
    """Each part of a concatenated output is judged on its own scale."""

    def __init__(self, source: Graph, inputs: Dataset, task: Task) -> None:
        graph = _with_comparable_outputs(copy_of(source))
        self._inputs, self._expected = inputs, list[Tensors]()
        chain = Chain(graph, split_by_size(graph.ordered()))
        self._scorer = Scorer(task, chain.run, self._float_runs(chain, task), self._expected)
        self.count = self._scorer.count
        self._comparable = [value.name for value in comparable_tensors(source)]
        outputs = {v.name: v for v in graph.outputs if v.producer and is_plain(v.dtype)}
        self._parts = [part for part in output_parts(graph) if part.output in outputs]
        self._is_float = np.array([outputs[p.output].dtype in FLOATS for p in self._parts], bool)
        self._counts = np.array([part.output in self._comparable for part in self._parts], bool)
        self._signals = np.sum([self._sums(expected, None) for expected in self._expected], 0)
        self._varieties = [Variety() for _ in self._parts]
        for results in self._expected:
            self._observe(self._varieties, results)

    def _float_runs(self, chain: Chain, task: Task) -> Iterator[tuple[int, Tensors]]:
        room = MOST_BYTES
        for example in self._inputs.examples():
            is_full = room < 0 and len(self._expected) >= _FEWEST_INPUTS
            if is_full and task.has_large_answers:
                return
            results = deepcopy(chain.run(example.feed))  # one array would keep the whole pool alive
            if not is_full:
                self._expected.append(results)
                room -= sum(getattr(array, "nbytes", 0) for array in results.values())
            yield example.index, results

    def _sums(self, expected: Tensors, outputs: Tensors | None) -> Array:
        """By part: the error's energy, or for integers how many differ. `None` is all wrong."""
        sums = np.zeros(len(self._parts))
        for index, part in enumerate(self._parts):
            whole = expected[part.output]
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

    def measure(self, quantized: QuantizedGraph, target: Target) -> Quality:
        exposed = quantized.copy()
        _with_comparable_outputs(exposed.graph)
        names = (value.name for value in comparable_tensors(quantized.graph))
        own_names = dict(zip(self._comparable, names, strict=True))
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        simulator = GraphSimulator(exposed, arithmetic_of(target), threads)
        errors, varieties = np.zeros(len(self._parts)), [Variety() for _ in self._parts]

        def run(feed: Tensors) -> Tensors:
            outputs = simulator.run(feed)
            return outputs | {name: outputs[own] for name, own in own_names.items()}

        def runs() -> Iterator[Tensors]:
            for at, feed in zip(range(self.count), self._inputs, strict=False):
                outputs = run(feed)
                if at < len(self._expected):
                    errors[:] += self._sums(self._expected[at], outputs)
                    self._observe(varieties, outputs)
                yield outputs

        score = self._scorer.score(run, runs())
        qualities = [self._quality(at, errors[at], seen) for at, seen in enumerate(varieties)]
        return Quality(qualities, score, simulator.arithmetic.description)

    def _quality(self, index: int, error: float, seen: Variety) -> OutputQuality:
        part, expected = self._parts[index], self._varieties[index]
        with np.errstate(over="ignore"):
            share = float(error / np.maximum(self._signals[index], 1e-300))
        is_scored = self._scorer.covers(part.output)
        problem = None
        if seen.not_finite > expected.not_finite:
            problem = "not_finite"
        elif is_stuck(seen, expected):
            problem = "constant"
        elif self._is_float[index] and expected.peak and not is_scored:
            problem = "noise" if decibels(share) < _NOISE_DB else None
        return OutputQuality(
            output=part.output,
            part=part.name,
            sqnr_db=round(decibels(share), 2) if self._is_float[index] else None,
            equal_share=None if self._is_float[index] else round(1 - share, 4),
            after_selection=not self._counts[index],
            problem=problem,
        )

"""Compare a model's outputs with the float model's, on a few of the calibration inputs."""

from copy import deepcopy

import numpy as np

from qopt.graph.core import Array, Graph
from qopt.graph.parts import output_parts
from qopt.graph.protos import FLOATS, is_plain
from qopt.quant.decibels import decibels
from qopt.quant.inputs import Inputs
from qopt.quant.reports import OutputQuality
from qopt.quant.steps import Chain, Tensors, size_of, split_by_size

MOST_BYTES = 128 << 20
MOST_INPUTS, _FEWEST_INPUTS = 32, 2


def _chain(graph: Graph) -> Chain:
    return Chain(graph, split_by_size(graph.ordered()), fast=False)


def _float_runs(graph: Graph, inputs: Inputs) -> tuple[list[Tensors], list[Tensors]]:
    size = 4 * sum(map(size_of, (*graph.inputs, *graph.outputs)))
    chain, room = _chain(graph), MOST_BYTES
    feeds: list[Tensors] = []
    results: list[Tensors] = []
    for feed in inputs.sample(0, min(max(room // size, _FEWEST_INPUTS), MOST_INPUTS)):
        feeds.append(feed)
        results.append(deepcopy(chain.run(feed)))  # one array would keep the whole pool alive
        # With free dimensions, only the data tell the size.
        room -= sum(getattr(a, "nbytes", 0) for a in (feed | results[-1]).values())
        if room < 0 and len(feeds) >= _FEWEST_INPUTS:
            break
    return feeds, results


class Yardstick:
    """Each part of a concatenated output is judged on its own scale."""

    def __init__(self, graph: Graph, inputs: Inputs) -> None:
        self.feeds, self._expected = _float_runs(graph, inputs)
        outputs = {v.name: v for v in graph.outputs if v.producer and is_plain(v.dtype)}
        self._parts = [part for part in output_parts(graph) if part.output in outputs]
        self._is_float = np.array([outputs[p.output].dtype in FLOATS for p in self._parts], bool)
        self._signals = sum(self._sums(at, None) for at in range(len(self.feeds)))

    @property
    def has_floats(self) -> bool:
        return bool(self._is_float.any())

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

    def noise(self, at: int, outputs: Tensors) -> float:
        """One input's share in the outputs' relative error, summed over their parts."""
        return float(
            (self._sums(at, outputs) / np.maximum(self._signals, 1e-300)).clip(max=1e6).sum()
        )

    def measure(self, graph: Graph) -> list[OutputQuality]:
        chain = _chain(graph)
        errors = sum(self._sums(at, chain.run(feed)) for at, feed in enumerate(self.feeds))
        with np.errstate(over="ignore"):
            shares = errors / np.maximum(self._signals, 1e-300)
        return [
            OutputQuality(
                output=part.output,
                part=part.name,
                sqnr_db=round(decibels(share), 2) if is_float else None,
                equal_share=None if is_float else round(1 - float(share), 4),
            )
            for part, share, is_float in zip(self._parts, shares, self._is_float, strict=True)
        ]


def worst(qualities: list[OutputQuality]) -> float | None:
    return min((q.sqnr_db for q in qualities if q.sqnr_db is not None), default=None)

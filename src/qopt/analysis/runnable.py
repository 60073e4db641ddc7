"""A model as a function from inputs to outputs: in float or in a chip's integers."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qopt.data.feeds import Feed
from qopt.errors import QoptError, some_names
from qopt.graph.core import Graph
from qopt.graph.cost import macs
from qopt.graph.protos import FLOATS, numpy_dtype
from qopt.graph.runtime import RunError
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.runner import Chain, Tensors, split_by_size
from qopt.sim.network import Network
from qopt.sim.profiles import Arithmetic
from qopt.sim.simulator import GraphSimulator
from qopt.targets.target import Target
from qopt.tasks import Head, Prediction, decode
from qopt.tasks.predictions import Size
from qopt.tasks.recognition.structure import image_among

Predict = Callable[[Feed], list[Prediction]]
_MOST_THREADS = 8


class WorkShares(NamedTuple):
    """Of the multiply-accumulates. The rest run in float."""

    int8: float
    int16: float


@dataclass(frozen=True)
class Runnable:
    run: Callable[[Feed], Tensors]  # the next run may overwrite its results
    computed_in: str
    work: Callable[[], WorkShares | None] = lambda: None  # known once it has run

    def predictor(self, head: Head) -> Predict:
        def predict(feed: Feed) -> list[Prediction]:
            return decode(head, self.run(feed), input_size=head.input_size or image_size(feed))

        return predict

    def then(self, tail: Graph) -> "Runnable":
        """Followed by a float model that reads its outputs, and perhaps its inputs, by name."""
        after = in_onnxruntime(tail)
        needed = {v.name: numpy_dtype(v.dtype) for v in tail.inputs if v.name not in tail.defaults}

        def run(feed: Feed) -> Tensors:
            tensors = feed | self.run(feed)
            if missing := [name for name in needed if name not in tensors]:
                raise QoptError(
                    f"the tail reads {some_names(missing)}, which its model does not give",
                    "cut the model again, with ends that the tail can start from",
                )
            return tensors | after.run({n: np.asarray(tensors[n], t) for n, t in needed.items()})

        return replace(self, run=run, computed_in=f"{self.computed_in}, with its tail in float")


def image_size(feed: Feed) -> Size | None:
    _, height, width = image_among(map(np.shape, feed.values())) or (0, None, None)
    return (height, width) if height and width else None


def default_threads() -> int:
    return min(os.cpu_count() or 1, _MOST_THREADS)


def in_onnxruntime(graph: Graph) -> Runnable:
    def failure(error: RunError) -> QoptError:
        return QoptError(
            f"onnxruntime cannot run the model: {error}",
            "check the data's size, or cut off that part with `qopt rewrite --end`",
        )

    try:
        chain = Chain(graph, split_by_size(graph.ordered()))
    except RunError as error:
        raise failure(error) from None
    constants = {value.name: value.const for value in graph.outputs if value.const is not None}

    def run(feed: Feed) -> Tensors:
        try:
            return constants | chain.run(feed)
        except RunError as error:
            raise failure(error) from None

    return Runnable(run, "onnxruntime")


def in_simulator(quantized: QuantizedGraph, arithmetic: Arithmetic, threads: int) -> Runnable:
    return simulated_by(GraphSimulator(quantized, arithmetic, threads))


def simulated_by(simulator: GraphSimulator) -> Runnable:
    """An output that holds codes is given as the values that they stand for."""
    quantized = simulator.quantized
    outputs = [v for v in quantized.graph.outputs if v.dtype not in FLOATS]
    coded = {value.name: quantized.params[value] for value in outputs if value in quantized.params}

    def run(feed: Feed) -> Tensors:
        results = simulator.run(feed)
        return results | {name: params.dequantize(results[name]) for name, params in coded.items()}

    def work() -> WorkShares | None:
        return work_shares(simulator.latest.network) if simulator.latest else None

    return Runnable(run, simulator.arithmetic.description, work)


def approximation(arithmetic: Arithmetic, target: Target | None) -> str | None:
    """A note, unless this is the target's own arithmetic."""
    name = arithmetic.kind.name
    if target and not (arithmetic.chip and target.scheme.arithmetic == name):
        return f"the {name} arithmetic only approximates that of {target.name}"
    return None


def work_shares(network: Network) -> WorkShares:
    """A layer counts as 16-bit if any tensor on it is, as in the quantizer's report."""
    last_part = {part: last for last, parts in network.fused.items() for part in parts}
    by_bits, total = {8: 0, 16: 0}, 0
    for layer in network.live:
        work = sum(map(macs, layer.nodes))
        total += work
        reads = [network.tensors[value].params for value in layer.inputs]
        if work and all(reads):
            ends = filter(None, [*reads, last_part.get(layer, layer).output.params])
            stored = (network.constants.get(v) for node in layer.nodes for v in node.reads[:2])
            bits = [p.bits for p in ends] + [8 * c.codes.itemsize for c in stored if c]
            by_bits[16 if max(bits, default=8) > 8 else 8] += work
    return WorkShares(*(by_bits[bits] / (total or 1) for bits in (8, 16)))

"""Run the float models of a folder one after the other, against the model that was given."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from qopt.data.feeds import Feed
from qopt.graph.core import Graph, Value
from qopt.graph.cost import elements
from qopt.graph.parts import comparable_tensors
from qopt.graph.protos import FLOATS, is_plain, numpy_dtype
from qopt.graph.runtime import RunError, Session
from qopt.graph.source import ModelLike, Source, open_model
from qopt.qgraph.params import QuantParams
from qopt.tasks.head import Tensors
from qopt.tasks.sqnr import ErrorSum
from qopt.vendors.common.handover import Handover
from qopt.vendors.reports import Agreement

_MOST_RANDOM_ELEMENTS = 1 << 27


class Probes(NamedTuple):
    """Taken before the vendor changes the handover. Names are the new ones unless stated."""

    feeds: list[Feed]
    whose: str
    renamed: dict[str, str]
    compared: list[str]  # by the given model's names
    output_params: dict[str, QuantParams]  # for the outputs that the given model has as integers


def probes(handover: Handover) -> Probes:
    first, params = handover.first, handover.params
    old = _inverse(handover.renamed_tensors)
    return Probes(
        feeds=first or _random_feeds(handover),
        whose=f"the first {len(first)} of your inputs" if first else "one random input",
        renamed=handover.renamed_tensors,
        compared=[old.get(value.name, value.name) for value in _last_floats(handover.graph)],
        output_params={v.name: params[v] for v in handover.graph.outputs if v in params},
    )


def _inverse(names: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in names.items()}


def _last_floats(graph: Graph) -> list[Value]:
    """What NMS, an ArgMax or a threshold gives changes wholly at the smallest error."""
    ends = comparable_tensors(graph)
    for value in ends:  # which grows
        if value.dtype not in FLOATS and value.producer:
            ends += [v for v in value.producer.reads if v.producer and v not in ends]
    floats = [value for value in ends if value.dtype in FLOATS]
    return floats or [value for value in graph.outputs if is_plain(value.dtype)]


def _random_feeds(handover: Handover) -> list[Feed]:
    """One, or none if it would be huge."""
    graph = handover.graph
    if sum(map(elements, graph.inputs)) > _MOST_RANDOM_ELEMENTS:
        return []
    random, sample = np.random.default_rng(0), {}
    for value in (value for value in graph.inputs if is_plain(value.dtype)):
        shape = tuple(map(int, value.shape or ()))
        if picture := handover.pictures.get(value):
            array = picture.step.apply(random.integers(0, 256, shape), picture.axis)
        elif params := handover.params.get(value):
            array = random.uniform(*params.span, shape) / 2
        else:
            array = random.random(shape) if value.dtype in FLOATS else np.ones(shape)
        sample[value.name] = np.asarray(array, numpy_dtype(value.dtype))
    return [sample]


def compare(
    given: ModelLike, files: Sequence[Path], probes: Probes, feed: Callable[[Feed], Feed]
) -> Agreement:
    """Raises `RunError` if `given` or a file does not run."""
    if not probes.feeds:
        raise RunError("the inputs are too large to make up; add --data")
    expected = _expected(given, probes)
    tensors = [feed(dict(fed)) for fed in probes.feeds]
    parts = [open_model(file, runnable=True) for file in files]
    for number, part in enumerate(parts, 1):
        # A later part may read a tensor from the inside of this one.
        read = {info.name for later in parts[number:] for info in later.model.graph.input}
        session = _session(part, read | expected[0].keys())
        for known in tensors:
            known |= session.run({info.name: known[info.name] for info in part.model.graph.input})
    for wanted, found in zip(expected, tensors, strict=True):
        for name in (name for name in wanted if wanted[name].shape != found[name].shape):
            raise RunError(f"the two give {name!r} different shapes")
    errors = error_sums(expected, tensors, list(expected[0])).values()
    worst = min((error.sqnr for error in errors if error.noise), default=None)
    return Agreement(
        sqnr_db=None if worst is None else round(worst, 1),
        checked_against=f"onnxruntime {onnxruntime.__version__}, on {probes.whose}",
    )


def _expected(given: ModelLike, probes: Probes) -> list[Tensors]:
    """The given model's compared tensors for each probe, as real numbers and by the new names."""
    source, old = open_model(given, runnable=True), _inverse(probes.renamed)
    new = {name: probes.renamed.get(name, name) for name in probes.compared}
    session, inputs = _session(source, set(new)), source.model.graph.input
    types = {info.name: numpy_dtype(info.type.tensor_type.elem_type) for info in inputs}

    def run(feed: Feed) -> Tensors:
        fed = {old.get(name, name): array for name, array in feed.items()}
        results = session.run({name: array.astype(types[name]) for name, array in fed.items()})
        tensors = {new[name]: array for name, array in results.items() if name in new}
        if not tensors:
            raise RunError("it gives no numbers to compare")
        for name in tensors.keys() & probes.output_params.keys():
            if tensors[name].dtype.kind != "f":
                tensors[name] = probes.output_params[name].dequantize(tensors[name])
        return tensors

    return list(map(run, probes.feeds))


def _session(source: Source, names: set[str]) -> Session:
    """It also gives these inner tensors. The model may be the caller's, and is not edited."""
    graph = source.model.graph
    inner = {name for node in graph.node for name in node.output}
    more = onnx.ModelProto()
    for name in sorted(inner & names - {info.name for info in graph.output}):
        more.graph.output.add(name=name)
    # Protobuf merges two messages that follow each other.
    return Session(source.model.SerializeToString() + more.SerializeToString(), source.folder)


def error_sums(
    wanted: Iterable[Tensors], found: Iterable[Tensors], names: Sequence[str]
) -> dict[str, ErrorSum]:
    sums: dict[str, ErrorSum] = defaultdict(ErrorSum)
    for expected, given in zip(wanted, found, strict=True):
        for name in names:
            exact = np.ravel(expected[name]).astype(np.float64)
            with np.errstate(all="ignore"):
                sums[name].add(exact, np.ravel(given[name]) - exact)
    return sums

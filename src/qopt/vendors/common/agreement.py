"""Run the float models of a folder one after the other, against the model that was given."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

from qopt.data.feeds import Feed
from qopt.graph.cost import elements
from qopt.graph.protos import FLOATS, is_plain, numpy_dtype
from qopt.graph.runtime import RunError, Session
from qopt.graph.source import ModelLike, open_model
from qopt.qgraph.params import QuantParams
from qopt.tasks.sqnr import ErrorSum
from qopt.vendors.common.handover import Handover
from qopt.vendors.reports import Agreement

_MOST_RANDOM_ELEMENTS = 1 << 27


class Probes(NamedTuple):
    """Taken before the vendor changes the handover. All names are the new ones."""

    feeds: list[Feed]
    whose: str
    renamed: dict[str, str]
    output_params: dict[str, QuantParams]  # for the outputs that the given model has as integers


def probes(handover: Handover) -> Probes:
    first, params = handover.first, handover.params
    outputs = {value.name: params[value] for value in handover.graph.outputs if value in params}
    whose = f"the first {len(first)} of your inputs" if first else "one random input"
    return Probes(first or _random_feeds(handover), whose, handover.renamed_tensors, outputs)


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
    source, renamed = open_model(given, runnable=True), probes.renamed
    session = Session(source.model.SerializeToString(), source.folder)
    types = {info.name: info.type.tensor_type.elem_type for info in source.model.graph.input}
    old = {new: name for name, new in renamed.items()}
    feeds = ({old.get(name, name): a for name, a in fed.items()} for fed in probes.feeds)
    expected = [
        session.run({name: a.astype(numpy_dtype(types[name])) for name, a in fed.items()})
        for fed in feeds
    ]
    del source, session
    tensors = [feed(dict(fed)) for fed in probes.feeds]
    parts = [open_model(file, runnable=True) for file in files]
    for number, part in enumerate(parts, 1):
        graph = part.model.graph
        # A later part may read a tensor from the inside of this one, which may also be compared.
        read = {info.name for later in parts[number:] for info in later.model.graph.input}
        read |= {renamed.get(name, name) for name in expected[0]}
        inner = {name for node in graph.node for name in node.output}
        for name in sorted(inner & read - {info.name for info in graph.output}):
            graph.output.add(name=name)
        session = Session(part.model.SerializeToString(), part.folder)
        for known in tensors:
            known |= session.run({info.name: known[info.name] for info in part.model.graph.input})
    errors: dict[str, ErrorSum] = defaultdict(ErrorSum)
    for results, known in zip(expected, tensors, strict=True):
        for name, wanted in results.items():
            found = known[new := renamed.get(name, name)]
            if not isinstance(wanted, np.ndarray) or found.dtype.kind != "f":
                continue
            if wanted.shape != found.shape:
                raise RunError(f"the two give {name!r} different shapes")
            if wanted.dtype.kind != "f":
                wanted = probes.output_params[new].dequantize(wanted)
            with np.errstate(all="ignore"):
                errors[name].add(wanted.astype(np.float64), found.astype(np.float64) - wanted)
    worst = min((error.sqnr for error in errors.values() if error.noise), default=None)
    return Agreement(
        sqnr_db=None if worst is None else round(worst, 1),
        checked_against=f"onnxruntime {onnxruntime.__version__}, on {probes.whose}",
    )

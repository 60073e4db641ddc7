"""Run the float models of a folder one after the other, against the model that was given."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from qopt.graph.core import Array, Graph, Value
from qopt.graph.cost import elements
from qopt.graph.protos import FLOATS, is_plain, numpy_dtype
from qopt.graph.runtime import RunError, Session
from qopt.graph.source import ModelLike, open_model
from qopt.qgraph.params import QuantParams
from qopt.vendors.common.choices import Choices
from qopt.vendors.common.inputs import Picture, Sample
from qopt.vendors.reports import Agreement

_MOST_RANDOM_ELEMENTS = 1 << 27


def random_samples(
    graph: Graph, choices: Choices, pictures: Mapping[Value, Picture]
) -> list[Sample]:
    """One, or none if it would be huge."""
    if sum(map(elements, graph.inputs)) > _MOST_RANDOM_ELEMENTS:
        return []
    random, sample = np.random.default_rng(0), {}
    for value in (value for value in graph.inputs if is_plain(value.dtype)):
        shape = tuple(map(int, value.shape or ()))
        if picture := pictures.get(value):
            array = picture.step.apply(random.integers(0, 256, shape), picture.axis)
        elif coding := choices.codings.get(value):
            array = random.uniform(*coding.span, shape) / 2
        else:
            array = random.random(shape) if value.dtype in FLOATS else np.ones(shape)
        sample[value.name] = np.asarray(array, numpy_dtype(value.dtype))
    return [sample]


def compare(
    given: ModelLike,
    files: Sequence[Path],
    samples: Sequence[Sample],
    feed: Callable[[Sample], Sample],
    renamed: Mapping[str, str],
    codings: Mapping[str, QuantParams],
    whose: str,
) -> Agreement:
    """`samples` are for `given`. Raises `RunError` if that or a file does not run."""
    if not samples:
        raise RunError("the inputs are too large to make up; add --data")
    source = open_model(given, runnable=True)
    session = Session(source.model.SerializeToString(), source.folder)
    types = {info.name: info.type.tensor_type.elem_type for info in source.model.graph.input}
    expected = [
        session.run({name: a.astype(numpy_dtype(types[name])) for name, a in sample.items()})
        for sample in samples
    ]
    del source, session
    tensors = [feed({renamed.get(name, name): a for name, a in s.items()}) for s in samples]
    for file in files:
        part = open_model(file, runnable=True)
        session = Session(part.model.SerializeToString(), part.folder)
        for known in tensors:
            known |= session.run({info.name: known[info.name] for info in part.model.graph.input})
    worst = math.inf
    for name, first in expected[0].items():
        new = renamed.get(name, name)
        if not isinstance(first, np.ndarray) or tensors[0][new].dtype.kind != "f":
            continue
        if any(e[name].shape != t[new].shape for e, t in zip(expected, tensors, strict=True)):
            raise RunError(f"the two give {name!r} different shapes")
        wanted = np.concatenate([results[name].ravel() for results in expected]).astype(np.float64)
        if first.dtype.kind != "f":
            wanted = (wanted - codings[new].zero_point) * codings[new].scale
        worst = min(worst, _sqnr(wanted, np.concatenate([t[new].ravel() for t in tensors])))
    return Agreement(
        sqnr_db=None if worst == math.inf else round(worst, 1),
        checked_against=f"onnxruntime {onnxruntime.__version__}, on {whose}",
    )


def _sqnr(wanted: Array, found: Array) -> float:
    finite = np.isfinite(wanted)
    signal = float(np.square(wanted[finite]).sum())
    with np.errstate(all="ignore"):
        noise = float(np.nan_to_num(np.square(wanted - found)[finite].sum(), nan=1e30, posinf=1e30))
    return 10 * math.log10(max(signal, 1e-30) / noise) if noise else math.inf

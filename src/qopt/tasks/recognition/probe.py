"""Run only the decoding part of a detector, on made-up raw tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qopt.graph.core import Array, Graph, Value
from qopt.graph.extract import extract
from qopt.graph.protos import FLOATS, numpy_dtype
from qopt.graph.runtime import Session
from qopt.graph.save import to_model
from qopt.tasks.head import Tensors
from qopt.tasks.recognition.structure import sizes

_PICKS_ROWS = {"TopK", "NonMaxSuppression", "NonZero", "If", "Loop"}
# As a share of a column's largest value. Float32 must allow for constants that were float16.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 4e-3


@dataclass(frozen=True)
class Probe:
    """The tensors of two runs. Only `outputs` keeps its batch axis."""

    raw: Tensors  # random
    outputs: Tensors  # of the model, on those
    dense: Tensors  # with a row for each candidate: the outputs, or the tensors before a selection
    at_zero: Tensors  # the same for raw tensors of zeros, where each box is its anchor
    selection: Literal["nms", "topk"] | None
    batch: int
    tolerance: float


def probe(graph: Graph, raws: Sequence[Value], outputs: Sequence[Value]) -> Probe:
    """Raises `RunError` where onnxruntime cannot run that part."""
    before, after = set(raws), set[Value]()
    inner, kinds = [], set()
    for node in graph.ordered():
        if node.kind == "Shape" or not any(v in before or v in after for v in node.reads):
            continue
        kinds.add(node.kind)
        if node.kind in _PICKS_ROWS or any(value in after for value in node.reads):
            after.update(node.results)
        else:
            before.update(node.results)
            inner += [value for value in node.results if value.dtype in FLOATS]
    selects = any(value in after for value in outputs)
    dense = inner if selects else list(outputs)

    part = extract(graph, raws, list(dict.fromkeys([*outputs, *dense])))
    session = Session(to_model(part).SerializeToString(), threads=1)
    zeros = {
        value.name: np.zeros([size or 1 for size in sizes(value)], numpy_dtype(value.dtype))
        for value in part.inputs
        if value.name not in part.defaults
    }
    random = np.random.default_rng(0)
    noise = {
        value.name: random.standard_normal(zeros[value.name].shape, np.float32).astype(
            zeros[value.name].dtype
        )
        for value in raws
    }
    results, at_zero = session.run(zeros | noise), session.run(zeros)
    batch = sizes(raws[0])[0] or 1

    def first(array: Array) -> Array:
        one = array[0] if array.shape[:1] == (batch,) else array
        return np.asarray(one, np.float32)

    half = any(array.dtype == np.float16 for array in (*noise.values(), *results.values()))
    return Probe(
        raw={name: first(array) for name, array in noise.items()},
        outputs={value.name: results[value.name] for value in outputs},
        dense={value.name: first(results[value.name]) for value in dense},
        at_zero={value.name: first(at_zero[value.name]) for value in dense},
        selection=None if not selects else "topk" if kinds & _PICKS_ROWS == {"TopK"} else "nms",
        batch=batch,
        tolerance=_HALF_TOLERANCE if half else _TOLERANCE,
    )

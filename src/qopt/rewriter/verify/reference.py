"""The original model: what verification must know of it, and its results on sample inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from qopt.errors import QoptError
from qopt.graph.core import QUANTIZE, Array, Graph, Node, Value
from qopt.graph.cost import elements
from qopt.graph.dims import Shape
from qopt.graph.fold import is_random
from qopt.graph.operands import read
from qopt.graph.protos import FLOATS, dtype_name, is_plain, numpy_dtype
from qopt.graph.runtime import Endless, RunError, Session, TransientSession
from qopt.graph.save import needs_external_data
from qopt.graph.source import Source
from qopt.rewriter.verify.measure import near_ranking_ties, near_rounding_ties
from qopt.rewriter.verify.samples import (
    SPREADS,
    InputSpec,
    NoSample,
    draw,
    input_specs,
    size_choices,
)

Feeds = dict[str, Any]
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
TOLERANCE = 1e-4
_MOST_ELEMENTS = 1 << 30
# Operators whose result can jump when an input moves by one rounding step.
_JUMPS = frozenset(
    {"ArgMax", "ArgMin", "Ceil", "DynamicQuantizeLinear", "Floor", "Hardmax", "Mod", "Round"}
    | {"Sign", "ThresholdedRelu", "TopK", "Shrink"}
)
_LONG_SUMS = ("AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum")
_SUMS_OF_FEW = ("Add", "Sub", "Conv", "Gemm", "MatMul")


class Ties(NamedTuple):
    """For integers that are chosen by comparing floats: those floats, and a test for near ties."""

    source: str
    explain: Callable[[Array, Array, Array, float], bool]


class Tensor(NamedTuple):
    elements: int
    place: tuple[Any, ...]  # its operator, what that reads, and what reads it
    follows_jump: bool
    follows_float16: bool
    is_random: bool
    ties: Ties | None
    terms: tuple[str, ...]  # the tensors whose elements it sums, where those may cancel


class Bridge(NamedTuple):
    """An input that an edit has changed: its new form, and how to get the old from that."""

    spec: InputSpec
    shape: Shape  # of the old input
    to_original: Callable[[Array], Array]


class Sample(NamedTuple):
    feeds: Feeds  # for the model under test
    expected: Feeds


def place_of(graph: Graph, node: Node) -> tuple[Any, ...]:
    reads = [value.name for value in node.reads if value.const is None]
    return node.kind, *reads, *sorted(reader.kind for reader in graph.consumers(node))


class Reference:
    """Made before the graph is rewritten; it keeps nothing of the graph itself."""

    def __init__(
        self, graph: Graph, source: Callable[[], Source], other: Graph | None = None
    ) -> None:
        """`other` is a model to compare with, which may compute in coarser types than this one."""
        self._source = source
        self.session_type = TransientSession if needs_external_data(graph) else Session
        self.specs = input_specs(graph)
        self.tensors: dict[str, Tensor] = {}
        values = [*graph.values().values(), *(other.values().values() if other else ())]
        types = {dtype_name(dtype) for dtype in {value.dtype for value in values}}
        self.tolerance = max(
            (_TOLERANCES.get(name, TOLERANCE) for name in types), default=TOLERANCE
        )
        self.in_float16 = {v.name for v in values if v.dtype == onnx.TensorProto.FLOAT16}
        after_float16 = set(self.in_float16)
        jumped: set[Value] = set()
        for node in graph.ordered():
            random = is_random(node)
            from_float = any(value.dtype in FLOATS and value.const is None for value in node.reads)
            for value in node.results:
                jumps = node.kind in _JUMPS or value.dtype not in FLOATS or bool(node.captures)
                jumps = from_float and jumps and node.kind not in ("Shape", "Size")
                if random or jumps or not jumped.isdisjoint(node.reads):
                    jumped.add(value)
                if after_float16 and any(v.name in after_float16 for v in node.reads):
                    after_float16.add(value.name)
                if is_plain(value.dtype) or value.is_output:
                    ties = _ties(graph, node) if value is node.results[-1] else None
                    entry = Tensor(
                        elements(value),
                        place_of(graph, node),
                        value in jumped,
                        value.name in after_float16,
                        random,
                        ties,
                        _terms(node, self.in_float16),
                    )
                    self.tensors[value.name] = entry

    def samples(
        self, probes: Sequence[str], data: Iterable[Feeds] | None, bridges: Mapping[str, Bridge]
    ) -> Iterator[Sample]:
        """Raises `RunError` or `NoSample` if the model runs on nothing."""
        for name, tensor in self.tensors.items():
            if tensor.elements > _MOST_ELEMENTS:  # the system would kill us, not refuse
                raise RunError(f"{name!r} would have {tensor.elements:,} elements")
        session = self._session(probes)

        def run(feeds: Feeds) -> Sample:
            given = {k: bridges[k].to_original(v) if k in bridges else v for k, v in feeds.items()}
            for spec in self.specs:
                # A bridge gives the type that an earlier edit has left.
                if spec.name in bridges:
                    given[spec.name] = given[spec.name].astype(numpy_dtype(spec.dtype))
            return Sample(feeds, session.run(given))

        if data is None:
            specs = [bridges[s.name].spec if s.name in bridges else s for s in self.specs]
            yield from _random_samples(specs, run)
            return
        for index, feeds in enumerate(data):
            try:
                yield run(dict(feeds))
            except RunError as error:
                problem = f"the model cannot run on item {index + 1} of the data: {error}"
                raise QoptError(
                    problem, "give data of the model's input types and shapes"
                ) from None

    def _session(self, probes: Sequence[str]) -> Session | TransientSession:
        source = self._source()
        body = source.model.graph
        # Tensors inside a function have no name in the file.
        named = {name for node in body.node for name in node.output} - {o.name for o in body.output}
        extra = onnx.ModelProto()
        for name in dict.fromkeys(probes):
            if name in named:
                extra.graph.output.add(name=name)
        try:
            # Joined messages merge, which adds outputs without touching the caller's model.
            data = source.model.SerializeToString() + extra.SerializeToString()
        except Exception:  # protobuf's error differs from version to version
            raise RunError("a model above 2 GB must be given as a path") from None
        return self.session_type(data, source.folder)


def _terms(node: Node, in_float16: set[str]) -> tuple[str, ...]:
    floats = [v for v in node.reads if v.dtype in FLOATS and is_plain(v.dtype) and not v.is_weight]
    # onnxruntime keeps float32 between float16 nodes, so a stage fed in float16 is coarser.
    coarse = node.kind in _SUMS_OF_FEW and any(value.name in in_float16 for value in floats)
    return tuple(value.name for value in floats) if coarse or node.kind in _LONG_SUMS else ()


def _ties(graph: Graph, node: Node) -> Ties | None:
    if node.kind in ("ArgMax", "ArgMin", "TopK") and (operands := read(node, graph.opset)):
        return Ties(node.reads[0].name, partial(near_ranking_ties, operands.values["axis"]))
    if node.kind == QUANTIZE and (scale := node.reads[1].const) is not None and scale.size == 1:
        return Ties(node.reads[0].name, partial(near_rounding_ties, float(scale.item())))
    return None


def _random_samples(specs: list[InputSpec], run: Callable[[Feeds], Sample]) -> Iterator[Sample]:
    failure: Exception = NoSample()
    spare, given = None, False
    for turn, spread in enumerate(SPREADS):
        for sizes in size_choices(specs, turn):
            try:
                sample = run(draw(specs, turn, sizes))
            except Endless:
                raise
            except RunError as error:
                failure = failure if isinstance(failure, RunError) else error
                continue
            # Rules promise equal results only while the original's tensors are numbers.
            if _has(np.isnan, sample) or (spread == "wide" and _has(np.isinf, sample)):
                spare = spare or sample
            else:
                given = True
                yield sample
            break
    if not given:
        if spare is None:
            raise failure
        yield spare


def _has(test: Callable[[Array], Array], sample: Sample) -> bool:
    arrays = [
        a for a in sample.expected.values() if isinstance(a, np.ndarray) and a.dtype.kind == "f"
    ]
    return any(test(array).any() for array in arrays)

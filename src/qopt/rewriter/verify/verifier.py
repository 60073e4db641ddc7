"""Compare a graph with the original, on its outputs and on the inner tensors that they share.

The two models first run freely. Where they then differ, that may be rounding
which a later step has magnified, so the graph runs again with each shared
tensor fed from the original. What still differs is a real difference, and
shows in the very tensor where it arises.
"""

import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from qopt.errors import QoptError
from qopt.files import staging
from qopt.graph.core import Graph, Value
from qopt.graph.protos import is_plain, numpy_dtype
from qopt.graph.runtime import RunError, Session, TransientSession
from qopt.graph.save import needs_external_data, save, to_model
from qopt.graph.source import Source, open_model
from qopt.reports import Difference, VerifyReport
from qopt.rewriter.verify.measure import difference, rounding_of_sum, severity
from qopt.rewriter.verify.reference import Bridge, Feeds, Reference, Sample, place_of
from qopt.rewriter.verify.samples import NoSample

MOST_PROBED_ELEMENTS = 1 << 27
# How far rounding may grow on the way to an output, in tolerances, if nothing jumps.
_MOST_MAGNIFIED = 100
_NOISE = 1e-6  # of onnxruntime's own Sigmoid, Tanh and Erf near their limits
_GIVEN = "{}/as in the original"
RUNTIME = f"onnxruntime {onnxruntime.__version__} on the CPU, optimizations off"


def unverified(why: str) -> VerifyReport:
    return VerifyReport(
        ok=False, status="unverified", checked_against="nothing", outputs=[], notes=[why]
    )


@contextmanager
def as_source(graph: Graph) -> Iterator[Source]:
    if not needs_external_data(graph):
        yield Source(to_model(graph))
        return
    with tempfile.TemporaryDirectory(prefix="qopt-", ignore_cleanup_errors=True) as folder:
        with staging() as stage:
            save(graph, Path(folder, "model.onnx"), stage)
        yield open_model(Path(folder, "model.onnx"), runnable=True)


class Verifier:
    def __init__(
        self,
        reference: Reference,
        data: Iterable[Feeds] | None = None,
        bridges: Mapping[str, Bridge] | None = None,
        approximations: Collection[str] = (),
        most_probed: int = MOST_PROBED_ELEMENTS,
    ) -> None:
        self._most_probed = most_probed
        self.reference = reference
        self.data = data
        self.bridges = bridges or {}
        self.approximations = set(approximations)
        self.failed_on: Sample | None = None

    def verify(
        self, graph: Graph, source: Source | None = None, trusts_names: bool = True
    ) -> VerifyReport:
        """Without `trusts_names`, an inner tensor is shared only if its place is the same too."""
        reference, probes = self.reference, self._probes(graph, trusts_names)
        tied = [t.ties.source for n in probes if (t := reference.tensors.get(n)) and t.ties]
        terms = [term for n in probes if (t := reference.tensors.get(n)) for term in t.terms]
        wanted = [*probes, *tied, *terms, *(value.name for value in graph.inputs)]
        try:
            samples = reference.samples(wanted, self.data, self.bridges)
            if source is not None:
                return self._compare(_Trial(self, graph, source, probes), samples)
            with as_source(graph) as written:
                return self._compare(_Trial(self, graph, written, probes), samples)
        except (RunError, NoSample) as error:
            free = any(not value.is_fixed for value in graph.inputs)
            fix = "; --shape or --data may help" if free or isinstance(error, NoSample) else ""
            return unverified(f"the original model cannot run: {error}{fix}")

    def passes_again(self, graph: Graph) -> bool:
        """Whether the graph, as it is now, gives the right results where it last failed."""
        assert self.failed_on is not None
        probes = [name for name in self._probes(graph, True) if name in self.failed_on.expected]
        with as_source(graph) as source:
            return _Trial(self, graph, source, probes).fault(self.failed_on) is None

    def _probes(self, graph: Graph, trusts_names: bool) -> list[str]:
        """The tensors to compare, in order. If not all fit, those next to a rewrite go first."""
        known, nodes, ranked = self.reference.tensors, graph.ordered(), []
        for node in nodes:
            untouched = not any(near.origin for near in (node, *graph.consumers(node)))
            for value in node.results:
                tensor = known.get(value.name)
                inner = is_plain(value.dtype) and not value.is_output
                if tensor and inner and (trusts_names or tensor.place == place_of(graph, node)):
                    ranked.append((untouched, tensor.elements, value.name))
        room, chosen = self._most_probed, {value.name for value in graph.outputs}
        for _, size, name in sorted(ranked):
            if size <= room:
                room -= size
                chosen.add(name)
        made = [value.name for node in nodes for value in node.results if value.name in chosen]
        return list(dict.fromkeys([*made, *(value.name for value in graph.outputs)]))

    def _compare(self, trial: "_Trial", samples: Iterator[Sample]) -> VerifyReport:
        count, fault = 0, None
        for sample in samples:
            count += 1
            if fault := trial.fault(sample):
                self.failed_on = sample
                break
        if not count:
            raise QoptError("the data hold no inputs", "give at least one")
        blind = [name for name in trial.worst if name not in trial.seen_finite]
        if not fault and len(blind) == len(trial.worst):
            return unverified("the original gives only NaN or infinity here; try --data")
        for name in (name for name in blind if not fault and name not in trial.seen_number):
            return unverified(f"the original gives only NaN for {name!r} here; try --data")
        whose = "seeded random" if self.data is None else "your"
        notes = [*trial.notes, *(f"the original gives no finite value for {n!r}" for n in blind)]
        return VerifyReport(
            ok=fault is None,
            status="different" if fault else "approximate" if trial.approximated else "equal",
            checked_against=f"{RUNTIME}, on {whose} inputs",
            samples=count,
            tensors=trial.compared,
            tolerance=self.reference.tolerance,
            outputs=list(trial.worst.values()),
            first_difference=fault,
            notes=notes,
        )


class _Trial:
    """One graph under test, with its sessions opened when they are first needed."""

    def __init__(self, verifier: Verifier, graph: Graph, source: Source, probes: list[str]) -> None:
        self._reference, self._graph, self._source = verifier.reference, graph, source
        self._probes = probes
        self._values = graph.values()
        self._sessions: dict[bool, Session | TransientSession] = {}
        self._inexact = self._downstream_of(verifier.approximations, until=set(probes))
        self.approximated = self._downstream_of(verifier.approximations, until=set())
        self.worst: dict[str, Difference] = {}
        self.seen_finite: set[str] = set()
        self.seen_number: set[str] = set()  # an infinity is compared too, and NaN is not
        self.notes: dict[str, None] = {}
        self.compared = 0

    def _downstream_of(self, rules: set[str], until: set[str]) -> set[str]:
        names: set[str] = set()
        for node in self._graph.ordered() if rules else ():
            made = node.origin is not None and not rules.isdisjoint(node.origin.rules)
            if made or any(v.name in names and v.name not in until for v in node.reads):
                names.update(value.name for value in node.results)
        return names

    def fault(self, sample: Sample) -> Difference | None:
        """The first tensor that really differs."""
        tolerance, known = self._reference.tolerance, self._reference.tensors
        try:
            free = self._differences(sample, forced=False)
            for value in self._graph.outputs:
                self._note_output(free[value.name], sample.expected[value.name])
            if all(severity(found) <= tolerance for found in free.values()):
                return None
            for name, found in self._differences(sample, forced=True).items():
                excused = name in self._inexact or (name in known and known[name].is_random)
                # onnxruntime keeps float32 between float16 nodes, so what a stage is fed may be
                # coarser than what the original used. Then the free run is the better witness.
                if name in known and known[name].follows_float16:
                    excused = excused or severity(free[name]) <= tolerance
                if severity(found) > tolerance and not excused:
                    return found
        except RunError as error:
            return Difference(tensor="", error=None, max_abs=None, detail=f"it cannot run: {error}")
        for name in (value.name for value in self._graph.outputs):
            found = free[name]
            if severity(found) <= tolerance or name in self.approximated:
                continue
            if name in known and known[name].follows_jump:
                cause = "a step such as rounding, ranking or chance magnifies the last digits"
            elif (found.max_abs or 1) <= _NOISE:
                continue
            elif severity(found) <= tolerance * _MOST_MAGNIFIED:
                cause = "the model magnifies rounding"
            else:
                return found
            self.notes[f"{name!r} agrees stage by stage but not end to end: {cause}"] = None
        return None

    def _note_output(self, found: Difference, expected: object) -> None:
        name = found.tensor
        self.worst[name] = max(self.worst.get(name, found), found, key=severity)
        floats = isinstance(expected, np.ndarray) and expected.dtype.kind == "f" and expected.size
        if not floats or np.isfinite(expected).any():  # type: ignore[call-overload]
            self.seen_finite.add(name)
        elif not np.isnan(expected).all():  # type: ignore[call-overload]
            self.seen_number.add(name)

    def _differences(self, sample: Sample, forced: bool) -> dict[str, Difference]:
        known = sample.expected | sample.feeds
        names = [name for name in self._probes if name in known]
        given = [name for name in names if forced and self._can_be_fed(self._values[name])]
        if forced not in self._sessions:
            self._sessions[forced] = self._session(names, given)
        feeds = {v.name: _cast(known[v.name], v) for v in self._graph.inputs if v.name in known}
        feeds |= {_GIVEN.format(name): _cast(known[name], self._values[name]) for name in given}
        actual = self._sessions[forced].run(feeds)
        self.compared = len(names)
        return {name: self._difference(name, known, actual[name]) for name in names}

    def _difference(self, name: str, known: Feeds, actual: object) -> Difference:
        tolerance, tensor = self._reference.tolerance, self._reference.tensors.get(name)
        float16 = tensor is not None and tensor.follows_float16
        found = difference(name, known[name], actual, tolerance, float16)
        if found.error is None and tensor and tensor.ties and isinstance(actual, np.ndarray):
            source, explain = tensor.ties
            if source in known and explain(known[source], known[name], actual, tolerance):
                return Difference(tensor=name, error=0.0, max_abs=0.0, detail="near ties")
        if tensor and found.max_abs and severity(found) > tolerance:
            is_mean, coarse = tensor.place[0] != "ReduceSum", self._reference.in_float16
            rounding = sum(
                rounding_of_sum(known[term], known[name], is_mean, term in coarse)
                for term in tensor.terms
                if term in known
            )
            if found.max_abs <= rounding:
                return replace(found, error=0.0, detail="rounding in a sum")
        return found

    def _can_be_fed(self, value: Value) -> bool:
        return (
            value.producer is not None
            and is_plain(value.dtype)
            and bool(self._graph.readers(value))
        )

    def _session(self, probes: list[str], given: list[str]) -> Session | TransientSession:
        """The model with the probes as outputs, and the readers of `given` fed from outside."""
        model = onnx.ModelProto()
        model.CopyFrom(self._source.model)
        body, renamed = model.graph, {name: _GIVEN.format(name) for name in given}
        present = {output.name for output in body.output}
        for name in probes:
            if name not in present:
                body.output.add(name=name)
        for name, new in renamed.items():
            body.input.add(name=new).type.tensor_type.elem_type = self._values[name].dtype
        for node in body.node if renamed else ():
            node.input[:] = [renamed.get(name, name) for name in node.input]
        return self._reference.session_type(model.SerializeToString(), self._source.folder)


def _cast(given: object, value: Value) -> object:
    if isinstance(given, np.ndarray) and is_plain(value.dtype):
        return given.astype(numpy_dtype(value.dtype), copy=False)
    return given

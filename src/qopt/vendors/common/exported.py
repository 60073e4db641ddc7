"""Read an exported folder back, and run the model in it."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from qopt.data.feeds import Feed
from qopt.data.image_inputs import image_layout
from qopt.data.preprocessing import Preprocessing, feeding_steps
from qopt.errors import QoptError, some_names
from qopt.graph.core import QUANTIZE, Array, Graph, Value
from qopt.graph.extract import extract
from qopt.graph.info import InputRecord, ModelInfo
from qopt.graph.join import joined
from qopt.graph.layout import channel_count
from qopt.graph.load import load
from qopt.graph.protos import numpy_dtype
from qopt.graph.runtime import RunError, Session
from qopt.graph.save import to_model
from qopt.graph.source import open_model
from qopt.graph.spelling import Unbuildable
from qopt.options import NO_PREPROCESSING, HeadOptions
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.reader import read_qdq
from qopt.sim.profiles import Arithmetic, choose_arithmetic
from qopt.sim.simulator import GraphSimulator
from qopt.tasks.decoding import decode
from qopt.tasks.detections import Thresholds
from qopt.tasks.formulas import sigmoid
from qopt.tasks.head import Head, Tensors
from qopt.tasks.predictions import Prediction
from qopt.vendors.common.folder import QUANTIZED, REFERENCE, REWRITTEN, damaged, read_manifest
from qopt.vendors.common.handover import MODEL
from qopt.vendors.common.heads import find_head
from qopt.vendors.common.inputs import Picture, input_taken_two_ways

T = TypeVar("T")
Runner = Callable[[Feed], Tensors]
_MOST_THREADS = 4
_LEAST_SHARE = 1e-12  # stands for a sigmoid of 0, whose logit is not finite


@dataclass(frozen=True)
class Predictor:
    """Call it with a feed, for a prediction for each input, in the pixels of the model's input."""

    predict: Callable[[Feed, Thresholds], list[Prediction]]
    thresholds: Thresholds  # as the folder's files set them
    decoder: str = "the model's own decoding"
    # Where the decoder does otherwise than the model's own decoding, each as a full sentence.
    rules: tuple[str, ...] = ()

    def __call__(self, feed: Feed, score: float | None = None) -> list[Prediction]:
        """`score` replaces the folder's score threshold, since mAP needs a low one."""
        own = self.thresholds
        return self.predict(feed, own if score is None else replace(own, score=score))


@dataclass(frozen=True)
class Source:
    """Gives some of a model's tensors for a feed."""

    names: Collection[str]
    runner: Callable[[Sequence[str]], Runner]


def fed_source(names: Collection[str]) -> Source:
    """For feeds that hold these tensors already."""
    return Source(names, lambda wanted: lambda feed: {name: feed[name] for name in wanted})


class _Renamed(msgspec.Struct):
    tensors: dict[str, str] = {}


class _Manifest(msgspec.Struct):
    """The folders of release 118dd65 have only the first three."""

    vendor: str
    renamed: _Renamed
    plan: Any
    models: list[str] | None = None
    preprocessing: dict[str, InputRecord] | None = None
    head: dict[str, Any] = {}
    thresholds: Thresholds = Thresholds()
    sigmoid_steps: dict[str, int] = {}


class ExportedFolder:
    """Tensors have the names of the vendor's files. Feeds have those of the exported model."""

    def __init__(self, path: Path, task: HeadOptions | None = None) -> None:
        """What `task` holds replaces what the export was told."""
        try:
            self._manifest = manifest = msgspec.convert(read_manifest(path), _Manifest)
            asked = {key: v for key, v in vars(task or HeadOptions()).items() if v is not None}
            self._task = HeadOptions(**manifest.head | asked)
        except (msgspec.ValidationError, TypeError):
            raise damaged(path) from None
        self.path, self.vendor = path, manifest.vendor
        self.thresholds = manifest.thresholds
        self.records_preprocessing = manifest.preprocessing is not None
        self._new_names = manifest.renamed.tensors
        self._parts = [self.graph(name) for name in manifest.models or _released_models(path)]
        try:
            self._float = joined(self._parts)
        except Unbuildable as problem:
            raise QoptError(
                f"the models in {path} cannot be run as one, since {problem}",
                "export a model and a tail of the same opset",
            ) from None

    def plan(self, kind: type[T]) -> T:
        """What the vendor's `write` stored."""
        return msgspec.convert(self._manifest.plan, kind)

    def graph(self, file: str) -> Graph:
        """One of the folder's models."""
        if not (self.path / file).resolve().is_relative_to(self.path.resolve()):
            raise damaged(self.path)
        graph = load(open_model(self.path / file))
        for name, value in graph.values().items():
            value.name = self._new_names.get(name, name)
        return graph

    @property
    def _quantized_file(self) -> str | None:
        files = (QUANTIZED, f"{REFERENCE}{QUANTIZED}", MODEL)
        return next((file for file in files if (self.path / file).exists()), None)

    @cached_property
    def in_integers(self) -> tuple[QuantizedGraph, Arithmetic] | None:
        if self._quantized_file is None:
            return None
        graph = self.graph(self._quantized_file)
        if not any(node.kind == QUANTIZE for node in graph):
            return None
        return read_qdq(graph), choose_arithmetic(None, None, None, graph.header)

    @property
    def runs_in(self) -> str:
        """What computes the tensors."""
        return self.in_integers[1].description if self.in_integers else "onnxruntime, in float"

    @property
    def _fed(self) -> Graph:
        return self.in_integers[0].graph if self.in_integers else self._float

    @property
    def info(self) -> ModelInfo:
        """Of the model that is fed."""
        return self._fed.info

    @property
    def quantized(self) -> QuantizedGraph | None:
        return self.in_integers[0] if self.in_integers else None

    @cached_property
    def head(self) -> Head:
        unrounded = None
        if (self.path / REWRITTEN).exists():
            # Only a tail that the rewrite had cut off is not a part of it.
            parts = [self.graph(REWRITTEN), *(p for p in self._parts if p.info.tail_checksum)]
            unrounded = find_head(parts, self._task)[0]
        return find_head([self._float], self._task, unrounded)[0]

    @cached_property
    def _old_names(self) -> dict[str, str]:
        return {new: old for old, new in self._new_names.items()}

    @property
    def inputs(self) -> list[Value]:
        return [replace(v, name=self._old_names.get(v.name, v.name)) for v in self._fed.fed_inputs]

    @cached_property
    def preprocessing(self) -> dict[str, Preprocessing]:
        """How an image becomes each input of a feed."""
        steps = feeding_steps(self._fed, NO_PREPROCESSING)
        for name, record in (self._manifest.preprocessing or {}).items():
            folded_std = steps.get(name, Preprocessing()).folded_std
            steps[name] = replace(Preprocessing.of(record), folded_std=folded_std)
        return {self._old_names.get(name, name): step for name, step in steps.items()}

    def _as_fed(self, feed: Feed) -> Feed:
        """A vendor's writer may have put the normalization into the model."""
        fed = {}
        for value in self.inputs:
            name, array = self._new_names.get(value.name, value.name), feed[value.name]
            step = self.preprocessing.get(value.name)
            if step and name in self._fed.info.folded:
                layout = image_layout(value)
                channels = int(channel_count(value, layout))
                array = Picture(layout.channels, channels, step, True, False, False).pixels(array)
            fed[name] = array.astype(numpy_dtype(value.dtype), copy=False)
        return fed

    def runner(self, names: Sequence[str]) -> Runner:
        """Gives these tensors of the model or its tails, in the target's arithmetic if it can."""
        values = self._float.values()
        if missing := [name for name in names if name not in values]:
            raise QoptError(
                f"the models in {self.path} have no tensor {some_names(missing)}", "export again"
            )
        if self.in_integers:
            source = self._simulator(self._fed.inputs)
        elif name := input_taken_two_ways(self._parts):
            raise QoptError(
                f"the model in {self.path} takes {name!r} as pixels, and its tail does not",
                "evaluate the model that was exported, or a folder of `qopt convert`",
            )
        else:
            source = fed_source([value.name for value in self._float.fed_inputs])
        run = run_after(source, self._float, names)
        return lambda feed: run(self._as_fed(feed))

    def _simulator(self, inputs: Sequence[Value]) -> Source:
        """Of the quantized model, from these tensors on."""
        assert self.in_integers
        quantized, arithmetic = self.in_integers
        values = {n: v for n, v in quantized.graph.values().items() if v.const is None}
        starts = [values[value.name] for value in inputs if value.name in values]
        # The quantizer rounded these logits, and the chip rounds their sigmoids instead.
        steps = {
            name: count
            for name, count in self._manifest.sigmoid_steps.items()
            if values.get(name) in quantized.params
        }
        params = {value: p for value, p in quantized.params.items() if value.name not in steps}
        later = set[str]()
        for node in quantized.graph.ordered():
            if any(value.name in steps or value.name in later for value in node.reads):
                later.update(value.name for value in node.results)

        def runner(names: Sequence[str]) -> Runner:
            part = extract(quantized.graph, starts, [values[name] for name in names])
            model = replace(quantized, graph=part, params=params).copy()
            simulator = GraphSimulator(model, arithmetic, min(os.cpu_count() or 1, _MOST_THREADS))

            def run(feed: Feed) -> Tensors:
                tensors = simulator.run({v.name: feed[v.name] for v in simulator.inputs})
                for name in steps.keys() & tensors.keys():
                    tensors[name] = _rounded_behind_sigmoid(tensors[name], steps[name])
                return tensors

            return run

        return Source(values.keys() - later | {value.name for value in inputs}, runner)

    def own_predictor(self) -> Predictor:
        """Through the model's own decoding, as the folder's models and tails hold it."""
        head, run = self.head, self.runner(self.head.outputs)
        return Predictor(lambda feed, limits: decode(head, run(feed), limits), self.thresholds)


def float_runner(graph: Graph) -> Runner:
    """Runs the graph in onnxruntime, on those tensors of a feed that it reads."""
    names = [value.name for value in graph.fed_inputs]
    if not len(graph):
        return lambda feed: {value.name: feed[value.name] for value in graph.outputs}

    def failed(error: RunError) -> QoptError:
        return QoptError(f"onnxruntime cannot run the folder's model: {error}", "export again")

    try:
        session = Session(to_model(graph).SerializeToString(), fast=True)
    except RunError as error:
        raise failed(error) from None

    def run(feed: Feed) -> Tensors:
        try:
            return session.run({name: feed[name] for name in names})
        except RunError as error:
            raise failed(error) from None

    return run


def run_after(
    source: Source, graph: Graph, names: Sequence[str], never: Collection[str] = ()
) -> Runner:
    """Gives these tensors of the graph, computing in float only what the source does not have."""
    values = graph.values()
    known = [value for name, value in values.items() if name in source.names]
    rest = extract(graph, known, [values[name] for name in dict.fromkeys(names)])
    needed = [value.name for value in rest.fed_inputs]
    missing = [name for name in needed if name not in source.names]
    missing += [value.name for node in rest for value in node.results if value.name in never]
    if missing:
        raise QoptError(f"the decoding needs {some_names(missing)}, which the results lack")
    run_source, run_rest = source.runner(needed), float_runner(rest)
    return lambda feed: run_rest(dict(run_source(feed)))


def _rounded_behind_sigmoid(logits: Array, steps: int) -> Array:
    """The logits whose sigmoids are those of the given ones, in whole steps."""
    shares = np.rint(sigmoid(logits) * steps) / np.float64(steps)
    shares = shares.clip(_LEAST_SHARE, 1 - _LEAST_SHARE)
    return np.asarray(np.log(shares / (1 - shares)), logits.dtype)


def _released_models(path: Path) -> list[str]:
    chip = "float.onnx" if (path / "float.onnx").exists() else MODEL
    tails = sorted(file.name for file in path.glob("tail*.onnx"))
    return ["front.onnx"] * (path / "front.onnx").exists() + [chip, *tails]

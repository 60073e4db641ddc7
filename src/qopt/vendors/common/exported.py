"""Read an exported folder back, and run the model in it."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from qopt.data.feeds import Feed
from qopt.data.image_inputs import image_layout
from qopt.data.preprocessing import Preprocessing, feeding_steps
from qopt.errors import QoptError, some_names
from qopt.graph.core import QUANTIZE, Graph, Value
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
from qopt.tasks.head import Head, Tensors
from qopt.tasks.predictions import Prediction
from qopt.vendors.common.folder import QUANTIZED, REWRITTEN, damaged, read_manifest
from qopt.vendors.common.handover import MODEL
from qopt.vendors.common.heads import find_head
from qopt.vendors.common.inputs import Picture, input_taken_two_ways

Runner = Callable[[Feed], Tensors]
_MOST_THREADS = 4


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
        self.path, self.vendor, self.plan = path, manifest.vendor, manifest.plan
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

    def graph(self, file: str) -> Graph:
        """One of the folder's models."""
        if not (self.path / file).resolve().is_relative_to(self.path.resolve()):
            raise damaged(self.path)
        graph = load(open_model(self.path / file))
        for name, value in graph.values().items():
            value.name = self._new_names.get(name, name)
        return graph

    @cached_property
    def _quantized(self) -> tuple[QuantizedGraph, Arithmetic] | None:
        graph = self.graph(QUANTIZED if (self.path / QUANTIZED).exists() else MODEL)
        if not any(node.kind == QUANTIZE for node in graph):
            return None
        return read_qdq(graph), choose_arithmetic(None, None, None, graph.header)

    @property
    def runs_in(self) -> str:
        """What computes the tensors."""
        return self._quantized[1].description if self._quantized else "onnxruntime, in float"

    @property
    def _fed(self) -> Graph:
        return self._quantized[0].graph if self._quantized else self._float

    @property
    def info(self) -> ModelInfo:
        """Of the model that is fed."""
        return self._fed.info

    @property
    def quantized(self) -> QuantizedGraph | None:
        return self._quantized[0] if self._quantized else None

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
        fed = (value for value in self._fed.inputs if value.name not in self._fed.defaults)
        return [replace(v, name=self._old_names.get(v.name, v.name)) for v in fed]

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
        ends = [values[name] for name in dict.fromkeys(names)]
        if self._quantized is None:
            if name := input_taken_two_ways(self._parts):
                raise QoptError(
                    f"the model in {self.path} takes {name!r} as pixels, and its tail does not",
                    "evaluate the model that was exported, or a folder of `qopt convert`",
                )
            run = float_runner(extract(self._float, [], ends))
            return lambda feed: run(self._as_fed(feed))
        quantized, arithmetic = self._quantized
        simulated = {name for name, v in quantized.graph.values().items() if v.const is None}
        rest = extract(self._float, [v for n, v in values.items() if n in simulated], ends)
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        part = _ending_at(quantized, [value.name for value in rest.inputs])
        simulator, run_rest = GraphSimulator(part, arithmetic, threads), float_runner(rest)

        def simulate(feed: Feed) -> Tensors:
            fed = self._as_fed(feed)
            return run_rest(fed | simulator.run({v.name: fed[v.name] for v in simulator.inputs}))

        return simulate

    def own_predictor(self) -> Predictor:
        """Through the model's own decoding, as the folder's models and tails hold it."""
        head, run = self.head, self.runner(self.head.outputs)
        return Predictor(lambda feed, limits: decode(head, run(feed), limits), self.thresholds)


def float_runner(graph: Graph) -> Runner:
    """Runs the graph in onnxruntime, on those tensors of a feed that it reads."""
    names = [value.name for value in graph.inputs if value.name not in graph.defaults]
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


def _ending_at(quantized: QuantizedGraph, names: Collection[str]) -> QuantizedGraph:
    values = quantized.graph.values()
    graph = extract(quantized.graph, [], [values[name] for name in names])
    return replace(quantized, graph=graph).copy()


def _released_models(path: Path) -> list[str]:
    chip = "float.onnx" if (path / "float.onnx").exists() else MODEL
    tails = sorted(file.name for file in path.glob("tail*.onnx"))
    return ["front.onnx"] * (path / "front.onnx").exists() + [chip, *tails]

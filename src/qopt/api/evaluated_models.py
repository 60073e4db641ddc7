"""Open the models and folders that `evaluate` compares, and recognise their heads."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from qopt.analysis.runnable import (
    Predict,
    Runnable,
    WorkShares,
    approximation,
    in_onnxruntime,
    in_simulator,
    work_shares,
)
from qopt.api.defaults import open_with_shapes, store_class_names
from qopt.api.edited_inputs import in_whole_pixels
from qopt.data.feeds import Data
from qopt.data.preprocessing import Preprocessing
from qopt.errors import QoptError
from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Value
from qopt.graph.info import InputRecord, ModelInfo
from qopt.graph.load import Shapes, load
from qopt.graph.source import ModelLike, Source, open_model
from qopt.graph.tails import is_tail_of, tail_path
from qopt.options import HeadOptions
from qopt.qgraph.reader import read_qdq
from qopt.sim.network import Network
from qopt.sim.profiles import Arithmetic, arithmetic_of, choose_arithmetic
from qopt.sim.simulator import integer_operator
from qopt.targets.choice import TargetRequest
from qopt.targets.target import Target
from qopt.tasks import Head, Thresholds
from qopt.tasks.head import DETECTION_TASKS
from qopt.tasks.recognition.structure import image_input, sizes
from qopt.vendors.common.heads import find_head
from qopt.vendors.evaluating import open_folder


@dataclass(frozen=True)
class Simulation:
    """What the caller said about running quantized models."""

    request: TargetRequest
    arithmetic: str | None
    threads: int

    def chip(self, graph: Graph) -> tuple[Target | None, Arithmetic]:
        name, sdk, soc = self.request
        if name is None and graph.info.target is None:
            return None, choose_arithmetic(self.arithmetic, sdk, soc, graph.header)
        target = self.request.resolve(graph)
        return target, arithmetic_of(target, self.arithmetic)


@dataclass(frozen=True)
class Started:
    predict: Predict
    computed_in: str
    work: Callable[[], WorkShares | None]
    own_decoding: Predict | None = None  # where a vendor's decoder does otherwise


@dataclass
class OpenedModel:
    path: str | None
    label: str  # for messages
    head: Head
    inputs: list[Value]
    info: ModelInfo
    start: Callable[[], Started]  # not before it is needed, so that one runs at a time
    # How a photo was prepared for the original model, and for the inputs that have that built in,
    # what is left to do.
    remembered: dict[str, InputRecord]
    built_in: dict[str, Preprocessing]
    notes: list[str]
    is_folder: bool = False
    graph: Graph | None = None  # unless it is a folder


def open_all(
    models: Sequence[ModelLike],
    shapes: Shapes | None,
    data: Data,
    task: HeadOptions,
    simulation: Simulation,
) -> list[OpenedModel]:
    """A quantized or cut model is read as the float one that has the same outputs, if any has.

    The `data` must be repeatable.
    """
    files = {
        at: _File(model, at, shapes, data, task, simulation)
        for at, model in enumerate(models)
        if not (isinstance(model, str | os.PathLike) and os.path.isdir(model))
    }
    plain = {at: f.own_head(task) for at, f in files.items() if f.is_plain}

    def opened(at: int, model: ModelLike) -> OpenedModel:
        if at not in files:
            return _folder(str(model), task, simulation)
        twins = (head for other, head in plain.items() if files[other].gives_as(files[at]))
        head = plain.get(at) or next(twins, None) or files[at].own_head(task)
        return files[at].opened(head)

    return [opened(at, model) for at, model in enumerate(models)]


class _File:
    """A model, with the tail beside it if it has one."""

    def __init__(
        self,
        model: ModelLike,
        at: int,
        shapes: Shapes | None,
        data: Data,
        task: HeadOptions,
        simulation: Simulation,
    ) -> None:
        self._path = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._label = label = self._path or f"model {at + 1}"
        source, shapes, _, self._notes = open_with_shapes(model, shapes, data)
        graph, tail = load(source, shapes), _tail_beside(source)
        self.parts = [graph, tail] if tail else [graph]
        self.is_plain = tail is None and not graph.info.two_bytes
        self._start: Callable[[], Runnable] = partial(in_onnxruntime, graph)
        self._notes += store_class_names(graph, model, task)
        if graph.info.tail and not tail:
            self._notes.append(f"{label} was cut, and runs without its tail, which is not there")
        if integer_operator(graph):
            self.is_plain = False
            self._notes.append(f"{label} is not in QDQ form, so no chip's arithmetic is simulated")
        elif any(node.kind in (QUANTIZE, DEQUANTIZE) for node in graph):
            self.is_plain = False
            target, arithmetic = simulation.chip(graph)
            self._start = partial(in_simulator, read_qdq(graph), arithmetic, simulation.threads)
            self._notes += filter(None, [approximation(arithmetic, target)])

    @property
    def _image_size(self) -> tuple[int | None, ...]:
        """In whole pixels, also where each arrives as two bytes."""
        graph = self.parts[0]
        ports = Graph(graph.header, graph.opset)
        ports.inputs = tuple(in_whole_pixels(graph.inputs, graph.info.two_bytes))
        ports.defaults = graph.defaults
        return (image_input(ports) or ())[1:]

    def own_head(self, task: HeadOptions) -> Head:
        head = find_head(self.parts, task)[0]
        is_distorted = head.input_size not in (None, self._image_size)
        if is_distorted and head.task not in ("classification", "embedding", "unknown"):
            raise QoptError(
                f"{self._label} takes two bytes for each pixel, which hides its image's size",
                "give the original float model as well",
            )
        return head

    def gives_as(self, other: "_File") -> bool:
        """Whether the outputs have the same names and shapes, for images of the same size."""
        ours, theirs = ({v.name: sizes(v) for v in f.parts[-1].outputs} for f in (self, other))
        return (
            self._image_size == other._image_size
            and ours.keys() == theirs.keys()
            and all(len(shape) == len(theirs[name]) for name, shape in ours.items())
            and all(
                x == y or None in (x, y)
                for name, shape in ours.items()
                for x, y in zip(shape, theirs[name], strict=True)
            )
        )

    def opened(self, head: Head) -> OpenedModel:
        graph, *tails = self.parts
        info = graph.info

        def start() -> Started:
            model = self._start().then(*tails) if tails else self._start()
            return Started(model.predictor(head), model.computed_in, model.work)

        inputs = [v for v in graph.inputs if v.name not in graph.defaults and v.const is None]
        built_in = {name: Preprocessing(folded_std=r.std) for name, r in info.folded.items()}
        return OpenedModel(
            self._path,
            self._label,
            head,
            inputs,
            info,
            start,
            dict(info.preprocessing),
            built_in,
            self._notes,
            graph=graph,
        )


def _tail_beside(source: Source) -> Graph | None:
    if source.path is None or not (file := tail_path(source.path)).is_file():
        return None
    tail = open_model(file)
    return load(tail) if is_tail_of(source.model, tail.model) else None


def _folder(path: str, task: HeadOptions, simulation: Simulation) -> OpenedModel:
    found = open_folder(Path(path), task)
    predictor, info, quantized = found.predictor, found.folder.info, found.folder.quantized
    notes, least = list(found.notes), Thresholds().score
    if found.head.task in DETECTION_TASKS:
        notes += (f"{path}: {rule}" for rule in predictor.rules)
        if (own := predictor.thresholds.score) > least:
            notes.append(
                f"{path} keeps detections from {own:g} on the chip, but was scored from "
                f"{least:g}, as mAP requires"
            )
    if not quantized:
        notes.append(f"{path} holds a float model; its score is before the vendor quantizes it")
    elif simulation.arithmetic or any(simulation.request):
        notes.append(f"{path} always runs in the arithmetic of its own target")

    def work() -> WorkShares | None:
        return work_shares(Network(quantized.copy(), None, False)) if quantized else None

    def start() -> Started:
        own = partial(found.own_predictor, score=least) if predictor.rules else None
        computed_in = f"{found.runs_in}, with {predictor.decoder}"
        return Started(partial(predictor, score=least), computed_in, work, own)

    steps = found.preprocessing
    built_in = {name: step for name, step in steps.items() if step.folded_std}
    remembered = {name: step.record for name, step in steps.items() if step != Preprocessing()}
    for name, step in built_in.items():
        if step.mean == (0,) and step.std == (1,) and (folded := info.folded.get(name)):
            swap_rb, resize = folded.swap_rb != step.swap_rb, str(step.fit)
            remembered[name] = replace(folded, swap_rb=swap_rb, resize=resize)
    return OpenedModel(
        path, path, found.head, found.inputs, info, start, remembered, built_in, notes, True
    )

"""What a vendor's writer is given, and what it answers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

from qopt.data.dataset import Dataset
from qopt.data.feeds import Feed
from qopt.graph.core import Graph, Node, Value
from qopt.graph.cost import macs
from qopt.graph.extract import extract
from qopt.graph.protos import FLOATS
from qopt.graph.splice import remove_dead
from qopt.options import ExportOptions, HeadOptions, Progress
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.params import QuantizedArray, QuantParams
from qopt.quant.widths import FLOAT16, INT8, INT16
from qopt.reports import CheckReport
from qopt.targets.target import Target
from qopt.tasks.detections import Thresholds
from qopt.tasks.head import Head
from qopt.vendors.common.endings import set_outputs
from qopt.vendors.common.inputs import Picture

MODEL = "model.onnx"
_ON_THE_HOST = Thresholds(score=0.25, iou=0.6, most=100)


def keep_on_host(target: Target, nodes: Iterable[Node]) -> Target:
    names = {value.name for node in nodes for value in node.results}
    return replace(target, on_host=target.on_host | names)


@dataclass(kw_only=True)
class Handover:
    target: Target  # with the denied nodes on the host
    quantized: QuantizedGraph  # with fixed shapes and plain names; a float model has no params
    was_quantized: bool  # the given model, even if `quantized` has only its widths
    default_precision: str
    precisions: dict[Value, str]  # of the tensors that differ from that and have no params
    options: ExportOptions
    whole: Graph  # a float copy of the model with its tails, which no writer changes
    head: Head  # of `whole`, whose tensors have the same names as those of `graph` and `tails`
    task: HeadOptions  # what finds that head again
    dataset: Dataset
    first: list[Feed]  # of the dataset
    pictures: dict[Value, Picture]
    tails: list[Graph]  # for the host, in the order in which they run
    denied: list[Node]
    host: list[Node]  # what must stay in float although the chip takes it, such as a decoding
    own_weights: bool  # whether the weights are a float model's, not the quantized one's
    renamed_tensors: dict[str, str]
    renamed_nodes: dict[str, str]
    help: str  # for what the target does not take
    progress: Progress
    notes: list[str]
    warnings: list[str]
    inputs_written: int = 0

    @property
    def graph(self) -> Graph:
        return self.quantized.graph

    @property
    def params(self) -> dict[Value, QuantParams]:
        return self.quantized.params

    @property
    def constants(self) -> dict[Value, QuantizedArray]:
        return self.quantized.constants

    @property
    def in_float16(self) -> bool:
        return self.default_precision == FLOAT16

    def thresholds(self, usual: Thresholds = _ON_THE_HOST) -> Thresholds:
        """Those that the user gave, and otherwise the usual ones."""
        asked = self.options
        return Thresholds(
            usual.score if asked.score_threshold is None else float(asked.score_threshold),
            usual.iou if asked.iou_threshold is None else float(asked.iou_threshold),
            usual.most if asked.max_detections is None else int(asked.max_detections),
        )

    @cached_property
    def values(self) -> dict[str, Value]:
        """For finding the tensor that one of a cut-out part is a copy of."""
        return self.graph.values()

    def precision(self, value: Value) -> str:
        if value in self.params:
            return INT16 if self.params[value].bits == 16 else INT8
        if value in self.constants:
            return INT16 if self.constants[value].codes.itemsize == 2 else INT8
        return self.precisions.get(value, self.default_precision)

    def is_16_bit(self, value: Value) -> bool:
        return value.dtype in FLOATS and self.precision(value) != INT8

    def calibration_inputs(self, most: int) -> Iterator[Feed]:
        """At most so many, spread evenly over the data if their number is known."""
        if not self.dataset.has_data:
            self.notes.append("there are no calibration data: add --data, or see the README")
            return
        total = self.dataset.count
        chosen = self.dataset if total is None else self.dataset.sample(most)
        for feed in islice(chosen, most):
            yield feed
            self.inputs_written += 1
            self.progress("writing calibration input", self.inputs_written, chosen.count)
        if self.inputs_written != self.dataset.count:
            how = "spread evenly over the data" if total else "the first ones"
            self.notes.append(f"the vendor's tool needs only {self.inputs_written:,} inputs: {how}")

    def rename(self, old: str, new: str) -> None:
        """Give a tensor the name that the vendor's runtime looks for, in the tails too."""
        if old == new:
            return
        for part in (self.graph, *self.tails):
            if value := part.values().get(old):
                value.name = new
        first = next((name for name, now in self.renamed_tensors.items() if now == old), old)
        self.renamed_tensors[first] = new

    def end_at(self, ends: Sequence[Value]) -> None:
        """Make a tail of all that follows these tensors, which become the graph's outputs."""
        graph = self.graph
        if len(tail := extract(graph, ends, graph.outputs)):
            self.tails.insert(0, tail)
        set_outputs(graph, ends)
        remove_dead(graph, graph)
        graph.journal.clear()
        left = set(graph.values().values())
        self.quantized.params = {v: params for v, params in self.params.items() if v in left}
        self.quantized.constants = {v: codes for v, codes in self.constants.items() if v in left}
        self.precisions = {v: kind for v, kind in self.precisions.items() if v in left}
        self.host = [node for node in self.host if node in graph]

    def cut_off_host(self) -> None:
        """Make a tail of the host's nodes at the model's end. The graph keeps its tensors."""
        graph, leaving, host = self.graph, set[Node](), set(self.host)
        later = set(host)
        for node in graph.ordered():
            later.update([node] if not later.isdisjoint(graph.producers(node)) else [])
        for node in reversed(graph.ordered()):
            stays = node not in host and any(v in self.params for v in node.results)
            if node in later and not stays and leaving.issuperset(graph.consumers(node)):
                leaving.update([node] if node in host or not macs(node) else [])
        read = [value for node in graph.ordered() if node in leaving for value in node.reads]
        ends = [v for v in (*read, *graph.outputs) if v.producer and v.producer not in leaving]
        if not leaving or not ends:
            return
        ends = list(dict.fromkeys(ends))
        self.tails.insert(0, extract(graph, ends, graph.outputs))
        for node in leaving:
            graph.remove(node)
        set_outputs(graph, ends)
        self.host = [node for node in self.host if node not in leaving]
        self.notes.append(f"the host runs the last {len(leaving):,} nodes in float, as tail.onnx")


@dataclass(kw_only=True)
class Written:
    form: str
    check: CheckReport
    commands: list[str]
    readme: dict[str, Any]  # for the vendor's README template
    plan: dict[str, Any]  # kept in the manifest for `finish`
    float_models: list[str]  # the files that run before the tails, in order
    feed: Callable[[Feed], Feed] = dict  # what those take, from what the given model takes
    thresholds: Thresholds | None = None  # of the vendor's decoder, if the folder uses that
    photo: dict[str, Any] = field(default_factory=dict)  # for the vendor's photo.py template
    # The logits that the chip gives behind a sigmoid, each with the steps of that from 0 to 1.
    sigmoid_steps: dict[str, int] = field(default_factory=dict)
    # How to read the outputs of `float_models`, if they replace the tails. Those then go to
    # reference/, for comparing only, and may read the models' inner tensors.
    head: Head | None = None

"""What a vendor's writer is given, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from qopt.graph.core import Graph, Node, Value
from qopt.graph.cost import macs
from qopt.graph.extract import extract
from qopt.reports import CheckReport
from qopt.targets.target import Target
from qopt.vendors.common.choices import Choices
from qopt.vendors.common.inputs import Picture, Sample, Samples

MODEL = "model.onnx"


@dataclass(kw_only=True)
class Handover:
    target: Target
    graph: Graph  # in float, with fixed shapes and plain names
    choices: Choices
    pictures: dict[Value, Picture]
    samples: Samples | None
    tails: list[Graph]  # for the host, in the order in which they run
    denied: dict[str, list[Node]]  # by operator; those that were named one by one under ""
    host: list[Node]  # what must stay in float although the chip takes it, such as a decoding
    nms: bool
    own_weights: bool  # whether the weights are a float model's, not the quantized one's
    help: str  # for what the target does not take
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def values(self) -> dict[str, Value]:
        """For finding the choices that go with a tensor of a part that was cut out."""
        return self.graph.values()

    @property
    def target_without_host(self) -> Target:
        names = frozenset(value.name for node in self.host for value in node.results)
        return replace(self.target, on_host=names)

    def cut_off_host(self) -> None:
        """Make a tail of the host's nodes at the model's end. The graph keeps its tensors."""
        graph, leaving, host = self.graph, set[Node](), set(self.host)
        later = set(host)
        for node in graph.ordered():
            later.update([node] if not later.isdisjoint(graph.producers(node)) else [])
        for node in reversed(graph.ordered()):
            stays = node not in host and any(v in self.choices.codings for v in node.results)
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
        graph.outputs = tuple(ends)
        for value in ends:
            value.is_output = True
        graph.journal.clear()
        self.host = [node for node in self.host if node not in leaving]
        self.notes.append(f"the host runs the last {len(leaving):,} nodes in float, as tail.onnx")

    @property
    def is_trial(self) -> bool:
        made = self.graph.info.quantization
        return made is not None and bool(made.trial)


@dataclass(kw_only=True)
class Written:
    form: str
    check: CheckReport
    commands: list[str]
    readme: dict[str, Any]  # for the vendor's README template
    plan: dict[str, Any]  # kept in the manifest for `finish`
    float_models: list[str]  # the files that run before the tails, in order
    feed: Callable[[Sample], Sample] = dict  # what those take, from what the given model takes

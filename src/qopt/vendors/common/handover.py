"""What a vendor's writer is given, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from qopt.graph.core import Graph, Node, Value
from qopt.graph.metadata import read_metadata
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
    def is_trial(self) -> bool:
        made = read_metadata(self.graph.header).get("quantization")
        return isinstance(made, dict) and bool(made.get("trial"))


@dataclass(kw_only=True)
class Written:
    form: str
    check: CheckReport
    commands: list[str]
    readme: dict[str, Any]  # for the vendor's README template
    plan: dict[str, Any]  # kept in the manifest for `finish`
    float_models: list[str]  # the files that run before the tails, in order
    feed: Callable[[Sample], Sample] = dict  # what those take, from what the given model takes

"""The state of one evaluation of a rule's body."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qopt.graph.build import Builder
from qopt.graph.core import Graph, Node, Value
from qopt.graph.quantized import under_pairs
from qopt.graph.schemas import signature
from qopt.rulelang.outcomes import Declined, Reason
from qopt.rulelang.values import NEIGHBOUR_READS, Operator, show

MOST_STEPS = 1_000_000
MOST_NODES = 4096
MOST_SECONDS = 30


@dataclass(slots=True)
class Frame:
    graph: Graph
    chip: dict[str, Any]  # sdk and soc
    builder: Builder | None = None  # absent while a target judges
    subgraphs: Mapping[Node, list[Operator]] | None = None  # known only while a target warns
    matched: tuple[Node, ...] = ()
    undecided: bool = False  # a limit was skipped because it rests on a free dimension
    steps: int = 0
    seconds: int = 0
    next_second: float = 0.0

    def watch_clock(self) -> None:
        """Few steps can take hours on large arrays. A pause of the process counts as one second."""
        if (now := time.monotonic()) > self.next_second:
            if self.seconds > MOST_SECONDS:
                raise OverflowError(f"the rule takes more than {MOST_SECONDS} s")
            self.seconds, self.next_second = self.seconds + 1, now + 1

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS:
            raise OverflowError(f"the rule takes more than {MOST_STEPS:,} steps")

    def subgraph_of(self, tensor: Value) -> list[Operator]:
        if self.subgraphs is None:
            raise TypeError("only a @warn rule can ask for a subgraph")
        NEIGHBOUR_READS.count += 1
        node = under_pairs(tensor).producer
        return self.subgraphs.get(node, []) if node else []

    def build(self, op: Any, inputs: list[Any], operands: dict[str, Any]) -> Value | list[Value]:
        if not isinstance(op, Operator) or len(op.names) != 1:
            raise TypeError(f"{show(op)} is not one operator, so it cannot be called")
        if self.builder is None:
            raise TypeError("only rules that rewrite can build nodes")
        (kind,) = op.names
        named = signature(kind)
        if named is None:
            raise Declined(Reason("a standard operator", kind))
        if len(self.builder.nodes) >= MOST_NODES:
            raise Declined(Reason(f"a result of at most {MOST_NODES} nodes"))
        results = self.builder.op(kind, inputs, operands)
        return results if named.several_results else results[0]

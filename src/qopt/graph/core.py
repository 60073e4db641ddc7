"""Tensors, nodes and the graph that joins them.

The topology is a bipartite networkx graph: tensor -> reader, node -> result.
Every change goes through `add`, `remove` or `assign` and is written to a
journal, so that any run of changes can be undone and done again. A tensor name
is never given out twice: a name that survives still means the same values.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import onnx
from numpy.typing import NDArray

from qopt.graph.dims import Free, Shape
from qopt.graph.info import ModelInfo, read_info
from qopt.graph.origin import Origin

Array = NDArray[Any]
QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
CONTRIB_DOMAIN = "com.microsoft"
CONTEXT = "context"  # the one entry of a node's memo that also rests on the nodes before it
_NAME_JOINT = "__"
_producer_of = attrgetter("producer")
_NO_DATA: dict[str, Any] = {}  # what networkx keeps for each vertex and edge

# The types that NumPy itself has, laid out as in a model file.
PLAIN_TYPES: dict[int, np.dtype[Any]] = {
    onnx.TensorProto.FLOAT: np.dtype("float32"),
    onnx.TensorProto.DOUBLE: np.dtype("float64"),
    **{
        getattr(onnx.TensorProto, name.upper()): np.dtype(name)
        for name in "bool float16 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()  # noqa: SIM905
    },
}
_PLAIN_CODES = {dtype: code for code, dtype in PLAIN_TYPES.items()}


def dtype_code(dtype: np.dtype[Any]) -> int:
    return _PLAIN_CODES.get(dtype) or onnx.helper.np_dtype_to_tensor_dtype(dtype)


class Layout(NamedTuple):
    """What an input's axes mean."""

    channels: int | None  # None for a grey image without such an axis
    spatial: tuple[int, ...]


@dataclass(eq=False, slots=True, repr=False)
class Value:
    name: str
    dtype: int = 0  # an onnx.TensorProto.DataType; 0 where unknown or not a tensor
    shape: Shape | None = None
    const: Array | None = None
    # A small value that follows from shapes and constants. It may hold free dimensions.
    known: Array | None = None
    # The serialized TypeProto of a sequence, map or optional.
    other_type: bytes | None = None
    producer: Node | None = None
    is_input: bool = False
    is_output: bool = False
    layout: Layout | None = None  # of a model's input, if the graph shows it; see layout.py

    @staticmethod
    def of(name: str, array: Array) -> Value:
        return Value(name, dtype_code(array.dtype), array.shape, array)

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and Free not in map(type, self.shape)

    @property
    def is_weight(self) -> bool:
        """Whether this is a constant, stored plainly or behind quantization nodes."""
        if self.const is not None:
            return True
        node = self.producer
        return (
            node is not None
            and node.kind in (QUANTIZE, DEQUANTIZE)
            and all(value.is_weight for value in node.reads)
        )

    def __repr__(self) -> str:
        return f"Value({self.name!r})"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    op: str
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value | None, ...]
    # Serialized AttributeProtos: hashable, and they do not keep the loaded model alive.
    attributes: tuple[bytes, ...] = ()
    name: str = ""
    domain: str = ""
    captures: tuple[Value, ...] = ()  # outer tensors that its If, Loop or Scan bodies read
    order: tuple[int, ...] = ()  # breaks ties in the topological order
    origin: Origin | None = None
    extras: bytes = b""  # a NodeProto with the fields that only pass through
    kind: str = field(init=False)  # the operator's name in rules
    reads: list[Value] = field(init=False)  # its inputs and captures that are there
    results: list[Value] = field(init=False)  # its outputs that are there
    memo: dict[Hashable, Any] = field(default_factory=dict)  # emptied when its tensors change

    def __post_init__(self) -> None:
        if self.domain == CONTRIB_DOMAIN and self.op in (QUANTIZE, DEQUANTIZE):
            self.kind = self.op  # the same pair, but for taking 16 bits at any opset
        elif self.domain:
            self.kind = f"{self.domain}.{self.op}"
        else:
            self.kind = "Resize" if self.op == "Upsample" else self.op
        self.change()

    def change(self, **fields: Any) -> None:
        """Set fields of a node that is in no graph; `Graph.assign` does so for one that is."""
        for name, value in fields.items():
            setattr(self, name, value)
        self.reads = list(filter(None, self.inputs + self.captures))
        self.results = list(filter(None, self.outputs))

    @property
    def label(self) -> str:
        return self.name or (self.results[0].name if self.results else "")

    def __repr__(self) -> str:
        return f"{self.op} {self.label!r}"


@dataclass(slots=True)
class Change:
    """A node that came or went (`field` is empty), or one field's old and new value."""

    subject: Any
    field: str
    old: Any
    new: Any


class Graph:
    def __init__(self, header: onnx.ModelProto, opset: int) -> None:
        # The model without nodes and weights. Its inputs, outputs and value_info are as declared.
        self.header = header
        self.opset = opset
        self.topology: nx.DiGraph[Any] = nx.DiGraph()
        # The dictionaries behind networkx's methods, which cost more than the work that they wrap.
        self._vertices: dict[Any, Any] = self.topology._node  # type: ignore[attr-defined]
        self._successors: dict[Any, dict[Any, Any]] = self.topology._succ  # type: ignore[attr-defined]
        self._predecessors: dict[Any, dict[Any, Any]] = self.topology._pred  # type: ignore[attr-defined]
        self.inputs: tuple[Value, ...] = ()
        self.outputs: tuple[Value, ...] = ()
        self.defaults: dict[str, Array] = {}  # of the inputs that a caller need not feed
        self.names: set[str] = set()
        self.journal: list[Change] = []
        self.forms: dict[Hashable, Any] = {}  # see forms.py
        self.has_pairs = False  # whether it has, or ever had, a Q or DQ node
        self._nodes: dict[Node, None] = {}
        self._ordered: list[Node] | None = None
        self._suffixes: dict[str, int] = {}
        self._serial = 0

    @property
    def info(self) -> ModelInfo:
        return read_info(self.header)

    @property
    def fed_inputs(self) -> list[Value]:
        """The inputs that a caller must feed, since they have no default."""
        return [value for value in self.inputs if value.name not in self.defaults]

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def present(self, nodes: Iterable[Node]) -> list[Node]:
        return list(filter(self._nodes.__contains__, nodes))

    def __len__(self) -> int:
        return len(self._nodes)

    def __iter__(self) -> Iterator[Node]:
        """The nodes in no promised order; see `ordered`."""
        return iter(list(self._nodes))

    def ordered(self) -> list[Node]:
        """The nodes in topological order, as near to the file's order as that allows."""
        if self._ordered is None:
            self._ordered = self._sorted()
        return list(self._ordered)

    def _sorted(self) -> list[Node]:
        nodes = sorted(self._nodes, key=attrgetter("order"))
        if not [n for n in nodes for v in n.reads if v.producer and v.producer.order >= n.order]:
            return nodes
        vertices = nx.lexicographical_topological_sort(
            self.topology, key=lambda vertex: vertex.order if isinstance(vertex, Node) else ()
        )
        return [vertex for vertex in vertices if isinstance(vertex, Node)]

    def values(self) -> dict[str, Value]:
        inner = [vertex for vertex in self._vertices if isinstance(vertex, Value)]
        return {value.name: value for value in (*self.inputs, *inner, *self.outputs)}

    def readers(self, value: Value) -> list[Node]:
        return list(self._successors.get(value, ()))

    def sole_reader(self, value: Value) -> Node | None:
        """The one node that reads the tensor, unless it is an output too."""
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 and not value.is_output else None

    def is_used(self, value: Value) -> bool:
        return value.is_output or bool(self._successors.get(value))

    def keeps_name(self, value: Value) -> bool:
        """Whether a caller or a control-flow body refers to the tensor by its name."""
        return (
            value.is_input
            or value.is_output
            or any(value in reader.captures for reader in self.readers(value))
        )

    def producers(self, node: Node) -> list[Node]:
        return list(filter(None, map(_producer_of, node.reads)))

    def consumers(self, node: Node) -> list[Node]:
        readers: list[Node] = []
        for value in node.results:
            readers += self._successors.get(value, ())
        return readers

    def is_dead(self, node: Node) -> bool:
        for value in node.results:  # noqa: SIM110 (every visit asks, and a generator is slower)
            if value.is_output or self._successors.get(value):
                return False
        return True

    def fresh_name(self, near: str, word: str) -> str:
        """An unused name that shows where in the model it belongs."""
        base = f"{near.rpartition(_NAME_JOINT)[0] or near}{_NAME_JOINT}{word}"
        name = base
        while name in self.names:
            suffix = self._suffixes[base] = self._suffixes.get(base, 0) + 1
            name = f"{base}_{suffix}"
        self.names.add(name)
        return name

    def order_near(self, node: Node | None) -> tuple[int, ...]:
        """A place in the order just after `node`, or before all nodes."""
        self._serial += 1
        return (*(node.order[:8] if node else (-1,)), self._serial)

    def add(self, node: Node) -> None:
        self.journal.append(Change(node, "", False, True))
        self._link(node)

    def remove(self, node: Node) -> None:
        self.journal.append(Change(node, "", True, False))
        self._unlink(node)

    def assign(self, subject: object, **fields: Any) -> None:
        for name, new in fields.items():
            self._record(Change(subject, name, getattr(subject, name), new))

    def undo(self, mark: int) -> list[Change]:
        """Go back to when the journal was `mark` long, and return what `redo` needs."""
        changes = self.journal[mark:]
        del self.journal[mark:]
        for change in reversed(changes):
            self._apply(change.subject, change.field, change.old)
        return changes

    def redo(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self._record(change)

    def _record(self, change: Change) -> None:
        self.journal.append(change)
        self._apply(change.subject, change.field, change.new)

    def _apply(self, subject: Any, name: str, state: Any) -> None:
        if not name:
            (self._link if state else self._unlink)(subject)
        elif isinstance(subject, Node) and name == "inputs":
            before = set(subject.reads)
            subject.change(inputs=state)
            self._ordered = None
            self._forget(subject)
            # Only the edges that differ: a Concat may have thousands.
            self._join([value for value in subject.reads if value not in before], subject)
            self._part(before.difference(subject.reads), subject)
        elif isinstance(subject, Node):
            self._unlink(subject)
            subject.change(**{name: state})
            self._link(subject)
        else:
            setattr(subject, name, state)
            if isinstance(subject, Value):
                for node in (subject.producer, *self.readers(subject)):
                    if node is not None:
                        self._forget(node)
            elif subject is self and name == "opset":
                self._forget_all()

    def _forget(self, node: Node) -> None:
        node.memo.clear()
        for value in node.results:
            for reader in self._successors.get(value, ()):
                reader.memo.pop(CONTEXT, None)

    def _forget_all(self) -> None:
        for node in self._nodes:
            node.memo.clear()

    def _link(self, node: Node) -> None:
        if node.kind in (QUANTIZE, DEQUANTIZE) and not self.has_pairs:
            self.has_pairs = True
            self._forget_all()
        self._nodes[node] = self._ordered = None
        self._add_vertex(node)
        self._join(node.reads, node)
        for value in node.results:
            value.producer = node
            if value not in self._vertices:
                self._add_vertex(value)
            self._successors[node][value] = self._predecessors[value][node] = _NO_DATA
        self._forget(node)

    def _unlink(self, node: Node) -> None:
        self._forget(node)
        self._ordered = None
        for value in self._successors[node]:
            value.producer = None
            del self._predecessors[value][node]
            if not self._successors[value]:
                self._remove_vertex(value)
        self._part(list(self._predecessors[node]), node)
        self._remove_vertex(node)
        del self._nodes[node]

    def _join(self, values: Iterable[Value], reader: Node) -> None:
        for value in values:
            if value not in self._vertices:
                self._add_vertex(value)
            self._successors[value][reader] = self._predecessors[reader][value] = _NO_DATA

    def _part(self, values: Iterable[Value], reader: Node) -> None:
        for value in values:
            del self._successors[value][reader], self._predecessors[reader][value]
            if not self._successors[value] and not self._predecessors[value]:
                self._remove_vertex(value)

    def _add_vertex(self, vertex: Node | Value) -> None:
        self._vertices[vertex] = _NO_DATA
        self._successors[vertex] = {}
        self._predecessors[vertex] = {}

    def _remove_vertex(self, vertex: Node | Value) -> None:
        del self._vertices[vertex], self._successors[vertex], self._predecessors[vertex]

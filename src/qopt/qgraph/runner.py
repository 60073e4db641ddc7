"""Run a graph in onnxruntime a few nodes at a time, so that few of its tensors exist at once."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node

from qopt.errors import QoptError
from qopt.graph.core import (
    CONTRIB_DOMAIN,
    DEQUANTIZE,
    QUANTIZE,
    Array,
    Graph,
    Node,
    Value,
    dtype_code,
)
from qopt.graph.cost import elements
from qopt.graph.protos import node_proto, to_tensor, write_type
from qopt.graph.runtime import IR_VERSION, RunError, Session, memory_pool
from qopt.qgraph.params import QuantParams

Tensors = dict[str, Any]
STEP_ELEMENTS = 1 << 22
_UNSHAPED = 1 << 18  # the elements that a tensor of free size is taken to have


def size_of(value: Value) -> int:
    return elements(value) if value.is_fixed else max(elements(value), _UNSHAPED)


def split(nodes: Sequence[Node], starts_anew: Callable[[Node], bool]) -> list[list[Node]]:
    """Runs of nodes. None ends while a tensor of unknown type is still needed."""
    last_read = {value: at for at, node in enumerate(nodes) for value in node.reads}
    runs: list[list[Node]] = [[]]
    blocked_until = -1
    for at, node in enumerate(nodes):
        if at > blocked_until and starts_anew(node) and runs[-1]:
            runs.append([])
        runs[-1].append(node)
        untyped = (value for value in node.results if not value.dtype and value.other_type is None)
        blocked_until = max([blocked_until, *(last_read.get(value, -1) for value in untyped)])
    return runs


def split_by_size(nodes: Sequence[Node]) -> list[list[Node]]:
    size = 0

    def is_full(node: Node) -> bool:
        nonlocal size
        full = size > STEP_ELEMENTS
        weights = (value for value in node.reads if value.const is not None)
        size = (0 if full else size) + sum(map(size_of, [*node.results, *weights]))
        return full

    return split(nodes, is_full)


def needed_after(runs: Sequence[Sequence[Node]], ends: Collection[Value] = ()) -> list[set[Value]]:
    """For each run, the tensors that exist at its end and that later runs read."""
    live = set(ends)
    found = []
    for run in reversed(runs):
        found.append(set(live))
        live.update(value for node in run for value in node.reads if value.const is None)
        live.difference_update(value for node in run for value in node.results)
    return found[::-1]


def _session(model: bytes, pooled: bool, threads: int | None) -> Session:
    if threads:
        return Session(model, threads=threads, pooled=pooled)
    try:
        return Session(model, fast=True, pooled=pooled)
    except RunError:
        return Session(model, pooled=pooled)  # the optimizer refuses some valid models


class Step:
    """Tensors with parameters come and go as codes.

    Given a number of `threads`, it runs the nodes as they are written, and else optimized.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        wanted: Collection[Value],
        params_of: Mapping[Value, QuantParams] = {},
        pooled: bool = False,
        threads: int | None = None,
    ) -> None:
        self._model = model = onnx.ModelProto(ir_version=max(IR_VERSION, graph.header.ir_version))
        versions = {e.domain: e.version for e in graph.header.opset_import if e.domain != "ai.onnx"}
        for domain, version in (versions | {"": graph.opset, CONTRIB_DOMAIN: 1}).items():
            model.opset_import.add(domain=domain, version=version)
        self._graph, self._params_of = graph, params_of
        self._nodes = set(nodes)
        self._present: set[Value] = set()
        self._inputs: dict[str, str] = {}
        self._outputs: dict[str, str] = {}
        self._names = 0
        for node in nodes:
            self._add(node, wanted)
        data = model.SerializeToString()
        self._session = _session(data, pooled, threads) if self._outputs else None
        del self._model

    def __call__(self, tensors: Tensors) -> Tensors:
        if self._session is None:
            return {}
        results = self._session.run({own: tensors[name] for own, name in self._inputs.items()})
        return {name: results[own] for own, name in self._outputs.items()}

    def _name(self) -> str:
        self._names += 1
        name = f"<{self._names}>"
        return self._name() if name in self._graph.names else name

    def _constant(self, array: Array, name: str = "") -> str:
        tensor = to_tensor(array)
        tensor.name = name or self._name()
        self._model.graph.initializer.append(tensor)
        return tensor.name

    def _convert(self, op: str, source: str, result: str, params: QuantParams) -> None:
        parameters = [self._constant(array) for array in params.arrays]
        self._model.graph.node.append(
            make_node(op, [source, *parameters], [result], domain=CONTRIB_DOMAIN)
        )

    def _fetch(self, value: Value) -> None:
        self._present.add(value)
        fixed = self._graph.defaults.get(value.name) if value.const is None else value.const
        if fixed is not None:
            self._constant(fixed, value.name)
            return
        params = self._params_of.get(value)
        info = self._model.graph.input.add(name=self._name() if params else value.name)
        self._inputs[info.name] = value.name
        dtype = dtype_code(params.dtype) if params else value.dtype
        write_type(Value("", dtype, other_type=value.other_type), info.type, lambda _: None)
        if params:
            self._convert(DEQUANTIZE, info.name, value.name, params)

    def _add(self, node: Node, wanted: Collection[Value]) -> None:
        proto = node_proto(node)
        for value in node.reads:
            if value not in self._present:
                self._fetch(value)
        self._present.update(node.results)
        names = {value: self._name() for value in node.results if value in self._params_of}
        proto.output[:] = [names.get(v, v.name) if v else "" for v in node.outputs]
        self._model.graph.node.append(proto)
        for value in node.results:
            given = value.name
            if params := self._params_of.get(value):
                given = self._name()
                self._convert(QUANTIZE, names[value], given, params)
                if any(reader in self._nodes for reader in self._graph.readers(value)):
                    self._convert(DEQUANTIZE, given, value.name, params)
                else:
                    self._present.remove(value)
            if value in wanted:
                self._outputs[self._model.graph.output.add(name=given).name] = value.name


class FloatNodes:
    """A step from arrays to arrays, whose failures are told to the user."""

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        threads: int = 1,
        params_of: Mapping[Value, QuantParams] = {},
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._what = repr(nodes[0]) + (" and the nodes after it" if len(nodes) > 1 else "")
        try:
            self._step = Step(graph, nodes, outputs, params_of, threads=threads)
        except RunError as error:
            raise QoptError(
                f"{self._what} has no integer form, and onnxruntime cannot run it: {error}",
                "cut it off with `qopt rewrite --end`, or export the model without it",
            ) from None

    def __call__(self, *arrays: Array) -> list[Any]:
        given = zip(self._inputs, arrays, strict=True)
        try:
            found = self._step({value.name: np.asarray(array, order="C") for value, array in given})
        except RunError as error:
            raise QoptError(f"{self._what} failed: {error}", "check the model's inputs") from None
        return [found[value.name] for value in self._outputs]


class Chain:
    """Steps that run a whole graph. Each also gives those of its tensors that are `watched`.

    They share one pool, or each step's threads would keep the memory that they freed.
    """

    def __init__(
        self,
        graph: Graph,
        runs: list[list[Node]],
        watched: Collection[Value] = (),
        ends: Collection[Value] = (),
        threads: int | None = None,
    ) -> None:
        self.runs, self.kept = runs, needed_after(runs, [*graph.outputs, *ends])
        with memory_pool():
            self.steps = [
                Step(graph, run, {*later, *watched}, pooled=True, threads=threads)
                for run, later in zip(runs, self.kept, strict=True)
            ]

    def carried(self, at: int, tensors: Tensors) -> Tensors:
        """What is still needed after this step."""
        return {value.name: tensors[value.name] for value in self.kept[at] if value.name in tensors}

    def run(self, tensors: Tensors, start: int = 0) -> Tensors:
        for at in range(start, len(self.steps)):
            tensors = self.carried(at, tensors | self.steps[at](tensors))
        return tensors

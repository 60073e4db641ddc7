"""Run a few of a model's nodes as they are written, in onnxruntime."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from qopt.errors import QoptError
from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.protos import node_proto, write_type
from qopt.graph.runtime import RunError, Session

_IR_VERSION = 10


class FloatNodes:
    """On one thread, since another split of the work could round its sums differently."""

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        constant: Callable[[Value], Array],
    ) -> None:
        self._inputs = [value.name for value in inputs]
        self._what = repr(nodes[0]) + (" and the nodes after it" if len(nodes) > 1 else "")
        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=graph.header.opset_import)
        body, known = model.graph, set(inputs)
        for value in inputs:
            unshaped = Value(value.name, value.dtype, other_type=value.other_type)
            write_type(unshaped, body.input.add(name=value.name).type, str)
        for node in nodes:
            for value in [v for v in dict.fromkeys(node.reads) if v not in known]:
                body.initializer.append(onnx.numpy_helper.from_array(constant(value), value.name))
            known.update(node.reads, node.results)
            node_proto(node, body.node.add())
        for value in outputs:
            body.output.add(name=value.name)
        try:
            self._session = Session(model.SerializeToString(), threads=1)
        except RunError as error:
            raise QoptError(
                f"{self._what} has no integer form, and onnxruntime cannot run it: {error}",
                "cut it off with `qopt rewrite --end`, or export the model without it",
            ) from None

    def __call__(self, *arrays: Array) -> list[Any]:
        feeds = {
            name: np.asarray(array, order="C")
            for name, array in zip(self._inputs, arrays, strict=True)
        }
        try:
            return list(self._session.run(feeds).values())
        except RunError as error:
            raise QoptError(f"{self._what} failed: {error}", "check the model's inputs") from None

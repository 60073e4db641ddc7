"""Write the nodes of a model from before opset 9 as that opset does, while the model loads.

The rest of qopt then never meets their older forms. Of the operators that changed in opset 7 or
earlier, onnxruntime runs only the first Reshape in its old form, and so does qopt.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.protos import bodies, defined_names, nested_graphs
from qopt.graph.schemas import OLDEST_OPSET, STANDARD_DOMAINS, schema_of

_FIRST_FULL_OPSET = 7  # the first of which onnxruntime runs every operator
_FIX = f"export the model with opset {OLDEST_OPSET} or later"
Attributes = dict[str, Any]


def stated_opset(graph: Graph) -> int:
    """The graph's opset, or its file's if that is older and nothing has raised it since."""
    stated = [o.version for o in graph.header.opset_import if o.domain in STANDARD_DOMAINS]
    is_as_loaded = graph.opset == OLDEST_OPSET
    return min(max(stated), OLDEST_OPSET) if stated and is_as_loaded else graph.opset


def upgraded_nodes(graph: Graph, body: onnx.GraphProto, opset: int) -> list[NodeProto]:
    """The nodes of `body`, which is not changed, for `graph`, which gives out the new names."""
    scopes = [body, *(inner for node in body.node for inner in nested_graphs(node))]
    for scope in scopes:
        graph.names.update(defined_names(scope))
    vectors = {t.name for scope in scopes for t in scope.initializer if len(t.dims) == 1}
    return _Upgrader(graph, opset, vectors).nodes(body.node)


class _Upgrader:
    def __init__(self, graph: Graph, opset: int, vectors: set[str]) -> None:
        self._graph, self._opset, self._vectors = graph, opset, vectors
        self._upgrades: dict[str, Callable[[NodeProto, Attributes], list[NodeProto]]] = {
            "BatchNormalization": self._batch_norm,
            "MeanVarianceNormalization": self._mean_variance_norm,
            "Reshape": self._reshape,
            "Scan": self._scan,
            "Upsample": self._upsample,
        }

    def nodes(self, protos: Iterable[NodeProto]) -> list[NodeProto]:
        return [new for proto in protos for new in self._upgraded(proto)]

    def _upgraded(self, original: NodeProto) -> list[NodeProto]:
        node = NodeProto()
        node.CopyFrom(original)
        for body in bodies(node):
            inner = self.nodes(body.node)
            body.ClearField("node")
            body.node.extend(inner)
        if node.domain not in STANDARD_DOMAINS:
            return [node]
        schema = schema_of(node.op_type, self._opset)
        later = schema_of(node.op_type, max(self._opset, _FIRST_FULL_OPSET))
        changed = schema and later and schema.since_version != later.since_version
        if changed and node.op_type != "Reshape":
            raise self._refusal(node, "is in a form that onnxruntime does not run")
        if node.op_type not in self._upgrades or not (node.input and node.output):
            return [node]
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute if a.type}
        return self._upgrades[node.op_type](node, attributes)

    def _refusal(self, node: NodeProto, problem: str) -> QoptError:
        label = node.name or next(iter(node.output), "")
        return QoptError(
            f"the model has opset {self._opset}, and its {node.op_type} {label!r} {problem}", _FIX
        )

    def _helper_node(self, near: NodeProto, op: str, *inputs: str, **attributes: Any) -> NodeProto:
        result = self._graph.fresh_name(near.output[0], op)
        return helper.make_node(op, inputs, [result], **attributes)

    def _constant(self, near: NodeProto, numbers: Any, dtype: type) -> NodeProto:
        tensor = onnx.numpy_helper.from_array(np.array(numbers, dtype))
        return self._helper_node(near, "Constant", value=tensor)

    def _as_input(self, node: NodeProto, numbers: Any, dtype: type) -> list[NodeProto]:
        if not isinstance(numbers, list) or not all(isinstance(n, int | float) for n in numbers):
            raise self._refusal(node, "lacks the list of numbers that gives its result's shape")
        constant = self._constant(node, numbers, dtype)
        node.input.append(constant.output[0])
        return [constant, node]

    def _reshape(self, node: NodeProto, attributes: Attributes) -> list[NodeProto]:
        if "shape" not in attributes:
            return [node]
        _drop(node, "shape", "consumed_inputs")
        return self._as_input(node, attributes["shape"], np.int64)

    def _upsample(self, node: NodeProto, attributes: Attributes) -> list[NodeProto]:
        _drop(node, "scales")
        return self._as_input(node, attributes.get("scales"), np.float32)

    def _batch_norm(self, node: NodeProto, attributes: Attributes) -> list[NodeProto]:
        """With `spatial=0` each element of a sample has its own parameters, like a channel."""
        _drop(node, "spatial")
        x, *parameters = node.input
        # MXNet's exporter wrote spatial=0 beside parameters for each channel.
        if attributes.get("spatial", 1) or self._vectors.issuperset(parameters):
            return [node]
        if any(node.output[1:]):
            raise self._refusal(node, "is in training mode with spatial=0")
        flat, shape = self._constant(node, [-1], np.int64), self._helper_node(node, "Shape", x)
        inputs = [self._helper_node(node, "Flatten", x)]
        inputs += [self._helper_node(node, "Reshape", p, flat.output[0]) for p in parameters]
        rows = self._graph.fresh_name(node.output[0], "rows")
        back = helper.make_node("Reshape", [rows, shape.output[0]], node.output[:1])
        node.input[:], node.output[:] = [made.output[0] for made in inputs], [rows]
        return [flat, shape, *inputs, node, back]

    def _mean_variance_norm(self, node: NodeProto, attributes: Attributes) -> list[NodeProto]:
        axes = [0, 1, 2, 3] if attributes.get("across_channels") else [0, 2, 3]
        _drop(node, "across_channels", "normalize_variance")
        if attributes.get("normalize_variance", 1):
            node.attribute.append(helper.make_attribute("axes", axes))
            return [node]
        mean = self._helper_node(node, "ReduceMean", node.input[0], axes=axes)
        node.op_type = "Sub"
        node.input.append(mean.output[0])
        return [mean, node]

    def _scan(self, node: NodeProto, attributes: Attributes) -> list[NodeProto]:
        """The first Scan has a batch axis in every tensor, which an outer Scan now runs over."""
        lengths, *inputs = node.input
        if lengths:
            raise self._refusal(node, "has sequence_lens, which later opsets lack")
        sample_inputs, sample_outputs = (
            [self._graph.fresh_name(name, "sample") for name in names]
            for names in (inputs, node.output)
        )
        inner = helper.make_node("Scan", sample_inputs, sample_outputs)
        inner.attribute.extend(node.attribute)
        for attribute in inner.attribute:
            if attribute.name == "directions":
                attribute.name = "scan_input_directions"
        fed, given = (
            [onnx.ValueInfoProto(name=name) for name in names]
            for names in (sample_inputs, sample_outputs)
        )
        body = helper.make_graph([inner], "sample", fed, given)
        return [
            helper.make_node(
                "Scan", inputs, node.output, node.name, body=body, num_scan_inputs=len(inputs)
            )
        ]


def _drop(node: NodeProto, *names: str) -> None:
    for attribute in [a for a in node.attribute if a.name in names]:
        node.attribute.remove(attribute)

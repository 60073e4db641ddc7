"""Bring the nodes of a function or of an If's branch into the main graph."""

from collections.abc import Iterable, Sequence

import onnx

from qopt.graph.core import Graph, Node, Value
from qopt.graph.load import read_nodes
from qopt.graph.protos import attribute_values, nested_graphs, node_proto, with_nested, write_type
from qopt.graph.schemas import schema_of
from qopt.graph.shapes import infer
from qopt.graph.source import Weights
from qopt.graph.spelling import Unbuildable

Inlined = tuple[list[Node], list[Value | None]]


def branch_of(graph: Graph, node: Node, taken: bool) -> Inlined:
    """The nodes of one branch of an If, and what they give for its outputs."""
    body: onnx.GraphProto = attribute_values(node)["then_branch" if taken else "else_branch"]
    if body.sparse_initializer:
        raise Unbuildable("a branch without sparse constants")
    outer: dict[str, Value | None] = {value.name: value for value in node.captures}
    for tensor in body.initializer:
        name = graph.fresh_name(node.label, tensor.name)
        outer[tensor.name] = Value.of(name, Weights(None).array(tensor))
    outputs = [output.name for output in body.output]
    return _instantiated(graph, node, body.node, outer, outputs, graph.opset)


def definition_of(graph: Graph, node: Node) -> tuple[Inlined, int]:
    """The nodes by which ONNX defines an operator, and the opset that they are written in."""
    schema = None if node.domain else schema_of(node.op, graph.opset)
    fixed = schema.function_opset_versions if schema else []  # type: ignore[attr-defined]
    fitted = schema.context_dependent_function_opset_versions if schema else []  # type: ignore[attr-defined]
    opset = max((version for version in (*fixed, *fitted) if version <= graph.opset), default=0)
    if schema is None or not opset:
        raise Unbuildable("an operator that ONNX defines by others")
    if node.op == "Attention" and any(node.outputs[3:]):
        # Masked scores are the lowest float in onnxruntime, and -inf in the definition.
        raise Unbuildable("an Attention that does not give out its scores")
    call = node_proto(node)
    if opset in fixed:
        data = schema.get_function_with_opset_version(opset)  # type: ignore[attr-defined]
    else:
        types = [onnx.TypeProto() for _ in node.inputs]
        for value, into in zip(node.inputs, types, strict=True):
            write_type(value or Value(""), into, lambda dim: dim.name)
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            opset, call.SerializeToString(), [proto.SerializeToString() for proto in types]
        )
    function = onnx.FunctionProto.FromString(data)
    if not function.node or any(inner.domain for inner in function.node):
        raise Unbuildable("an operator that ONNX defines by others")
    given = {name: entry.default_value for name, entry in schema.attributes.items()}
    _bind_attributes(function.node, given | {a.name: a for a in call.attribute})
    outer = dict.fromkeys(function.input) | dict(zip(function.input, node.inputs, strict=False))
    return _instantiated(graph, node, function.node, outer, function.output, opset), opset


def _bind_attributes(
    protos: Iterable[onnx.NodeProto], given: dict[str, onnx.AttributeProto]
) -> None:
    for proto in with_nested(protos):
        for attribute in [a for a in proto.attribute if a.ref_attr_name]:
            name, actual = attribute.name, given.get(attribute.ref_attr_name)
            if actual is None or not actual.type:
                proto.attribute.remove(attribute)
            else:
                attribute.CopyFrom(actual)
                attribute.name = name


def _instantiated(
    graph: Graph,
    call: Node,
    body: Iterable[onnx.NodeProto],
    outer: dict[str, Value | None],
    outputs: Sequence[str],
    opset: int,
) -> Inlined:
    protos = [onnx.NodeProto.FromString(proto.SerializeToString()) for proto in body]
    names = {name: value.name if value else "" for name, value in outer.items()}
    for proto in protos:
        names.update((n, graph.fresh_name(call.label, proto.op_type)) for n in proto.output if n)
        for inner in nested_graphs(proto):
            for output in inner.output:
                output.name = names.get(output.name, output.name)
    for proto in with_nested(protos):
        proto.input[:] = [names.get(name, name) for name in proto.input]
    for proto in protos:
        proto.output[:] = [names.get(name, name) for name in proto.output]
        proto.name = ""
    values = {value.name: value for value in outer.values() if value}
    nodes = read_nodes(graph, protos, values, Weights(None))
    for node in nodes:
        inferred = infer(node, opset)
        if isinstance(inferred, str):
            raise Unbuildable(f"a valid {node.op} ({inferred})")
        for value, facts in zip(node.results, inferred, strict=True):
            value.dtype, value.shape, value.other_type, value.known = facts
        node.memo.clear()
    return nodes, [values.get(names.get(name, "")) for name in outputs]

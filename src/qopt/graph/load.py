"""Turn an ONNX model into a graph with its shapes inferred. The model is not changed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import networkx as nx
import numpy as np
import onnx
import onnx.inliner

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.dims import Free, Shape, is_fixed, show_shape
from qopt.graph.fold import CONTROL_FLOW
from qopt.graph.layout import traced_layout
from qopt.graph.limits import check_inlined_size, check_size, check_weights
from qopt.graph.old_opsets import upgraded_nodes
from qopt.graph.origin import Origin
from qopt.graph.protos import (
    captured_names,
    declared_value,
    defined_names,
    nested_graphs,
    with_nested,
)
from qopt.graph.schemas import OLDEST_OPSET, STANDARD_DOMAINS
from qopt.graph.shapes import infer
from qopt.graph.source import Source, Weights

Shapes = Mapping[str, Sequence[int]]

# Before this version every initializer had to be listed as an input, and none could be fed.
_IR_WITH_CONSTANTS = 4
_LITERAL_TYPES = {"float": np.float32, "int": np.int64, "string": object}
_FIX_MODEL = "export the model again, or fix the script that edited it"


def load(source: Source, shapes: Shapes | None = None) -> Graph:
    model = _inlined(source.model)
    opset = _opset(model)
    graph = Graph(_header(model), max(opset, OLDEST_OPSET))
    weights = Weights(source.folder, source.contents, source.mapped)
    constants = {tensor.name: weights.array(tensor) for tensor in model.graph.initializer}
    constants |= {s.values.name: weights.dense(s) for s in model.graph.sparse_initializer}
    values = {name: Value.of(name, array) for name, array in constants.items()}
    _check_text(*values, *(info.name for info in (*model.graph.input, *model.graph.output)))
    inputs = []
    for info in model.graph.input:
        if info.name in constants:
            if model.ir_version < _IR_WITH_CONSTANTS:
                continue
            graph.defaults[info.name] = constants[info.name]
        inputs.append(declared_value(info))
        inputs[-1].is_input = True
    graph.inputs = tuple(inputs)
    values.update((value.name, value) for value in inputs)
    sizes = _pin(graph, shapes or {})

    protos: Iterable[onnx.NodeProto] = model.graph.node
    if opset < OLDEST_OPSET:
        for proto in with_nested(protos):
            _check_text(proto.op_type, proto.name, *proto.input, *proto.output)
        protos = upgraded_nodes(graph, model.graph, opset)
    for node in read_nodes(graph, protos, values, weights):
        graph.add(node)
    for info in model.graph.output:
        if info.name not in values:
            raise QoptError(f"no node computes the output {info.name!r}", _FIX_MODEL)
        values[info.name].is_output = True
    graph.outputs = tuple(values[info.name] for info in model.graph.output)
    graph.names.update(values)
    graph.journal.clear()
    for value in inputs:
        check_size(value)
    _infer_all(graph, sizes)
    check_weights(graph)
    for value in inputs:
        value.layout = traced_layout(graph, value)
    return graph


def pin_shapes(graph: Graph, shapes: Shapes) -> None:
    _infer_all(graph, _pin(graph, shapes))


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.functions:
        return model
    check_inlined_size(model)
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True)
    except Exception as error:  # the inliner raises bare C++ errors
        raise QoptError(f"cannot inline the model's functions: {error}", _FIX_MODEL) from None


def _opset(model: onnx.ModelProto) -> int:
    versions = [o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS]
    opset, newest = max(versions, default=13), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise QoptError(
            f"the model has opset {opset}, and the installed onnx knows {newest}",
            "upgrade onnx and onnxruntime, or export with an earlier opset",
        )
    return opset


def _copy_fields(source: Any, into: Any, but: tuple[str, ...]) -> None:
    for field, value in source.ListFields():
        if field.name in but:
            continue
        if isinstance(value, str | bytes | int):
            if field.type == field.TYPE_STRING:
                _check_text(value)  # type: ignore[arg-type]
            setattr(into, field.name, value)
        else:
            getattr(into, field.name).MergeFrom(value)


def _header(model: onnx.ModelProto) -> onnx.ModelProto:
    header = onnx.ModelProto()
    _copy_fields(model, header, but=("graph",))
    _copy_fields(model.graph, header.graph, but=("node", "initializer", "sparse_initializer"))
    header.ir_version = max(header.ir_version, _IR_WITH_CONSTANTS)
    return header


def _pin(graph: Graph, shapes: Shapes) -> dict[Free, int]:
    inputs = {value.name: value for value in graph.inputs}
    sizes: dict[Free, int] = {}
    fed = [name for name in inputs if name not in graph.defaults]
    for given, wanted in shapes.items():
        if not given and len(fed) != 1:
            raise QoptError(
                f"the model has the inputs {', '.join(fed)}", "write NAME=1,3,224,224 for each"
            )
        if (name := given or fed[0]) not in inputs:
            raise unknown_name("input", name, inputs)
        if not all(isinstance(size, int | np.integer) and 0 < size < 2**31 for size in wanted):
            raise QoptError(
                f"the shape of {name!r} is given as {wanted!r}", "use positive whole numbers"
            )
        old, new = inputs[name].shape, tuple(map(int, wanted))
        if old is not None and (
            len(old) != len(new)
            or any(isinstance(a, int) and a != b for a, b in zip(old, new, strict=True))
        ):
            raise QoptError(
                f"input {name!r} has shape {show_shape(old)} and cannot become {show_shape(new)}",
                "only free dimensions can be pinned; export the model again to change the others",
            )
        sizes.update((a, b) for a, b in zip(old or (), new, strict=False) if isinstance(a, Free))
        inputs[name].shape = new
    # Inputs that share a named dimension share its size.
    for value in inputs.values():
        value.shape = _told_apart(value.name, _with_sizes(value.shape, sizes))
    return sizes


def _told_apart(name: str, shape: Shape | None) -> Shape | None:
    """Some exporters give all free axes one name, and no runtime holds them to one size."""
    return shape and tuple(
        Free.anonymous(f"{name}:{axis}") if isinstance(dim, Free) and shape.count(dim) > 1 else dim
        for axis, dim in enumerate(shape)
    )


def _with_sizes(shape: Shape | None, sizes: dict[Free, int]) -> Shape | None:
    return shape and tuple(sizes.get(dim, dim) if isinstance(dim, Free) else dim for dim in shape)


def read_nodes(
    graph: Graph, protos: Iterable[onnx.NodeProto], values: dict[str, Value], weights: Weights
) -> list[Node]:
    """Nodes over `values`, which gains their results. Constant nodes become constants."""
    pending = []
    for proto in protos:
        op, outputs = proto.op_type, proto.output[:]
        _check_text(op, proto.domain, proto.name, proto.doc_string, *outputs)
        for attribute in proto.attribute[:]:
            _check_text(attribute.name)
        if not any(outputs):
            continue  # nothing can depend on it
        for name in filter(None, outputs):
            if name in values:
                raise QoptError(f"the model defines the tensor {name!r} twice", _FIX_MODEL)
            values[name] = Value(name)
        if op == "Constant" and proto.domain in STANDARD_DOMAINS:
            values[outputs[0]] = Value.of(outputs[0], _constant(proto, weights))
        else:
            pending.append(proto)
    return [_node(graph, proto, index, values, weights) for index, proto in enumerate(pending)]


def _check_text(*texts: str | bytes) -> None:
    for text in texts:
        if isinstance(text, bytes):  # as protobuf gives what it cannot decode
            raise QoptError(f"the text {text[:60]!r} in the model is not UTF-8", _FIX_MODEL)


def _constant(proto: onnx.NodeProto, weights: Weights) -> Array:
    for attribute in proto.attribute:
        if attribute.name == "value":
            return weights.array(attribute.t)
        if attribute.name == "sparse_value":
            return weights.dense(attribute.sparse_tensor)
        dtype = _LITERAL_TYPES.get(attribute.name.removeprefix("value_").removesuffix("s"))
        if dtype:
            return np.array(onnx.helper.get_attribute_value(attribute), dtype)
    raise QoptError(f"the Constant {proto.output[0]!r} has no value", _FIX_MODEL)


def _node(
    graph: Graph, proto: onnx.NodeProto, index: int, values: dict[str, Value], weights: Weights
) -> Node:
    captured: list[str] = []
    attributes = proto.attribute[:]  # a slice is read several times as fast as the field
    if attributes and any(a.HasField("g") or a.graphs or a.HasField("t") for a in attributes):
        proto = _self_contained(graph, proto, weights)
        attributes, captured = proto.attribute[:], captured_names(proto)
    try:
        inputs = tuple([values[name] if name else None for name in proto.input[:]])
        captures = tuple(map(values.__getitem__, captured))
    except KeyError as missing:
        raise QoptError(
            f"{proto.op_type} {proto.name!r} reads {missing}, which nothing defines", _FIX_MODEL
        ) from None
    node = Node(
        proto.op_type,
        inputs,
        tuple([values[name] if name else None for name in proto.output[:]]),
        _serialized(attributes) if attributes else (),
        proto.name,
        "" if proto.domain in STANDARD_DOMAINS else proto.domain,
        captures,
        (index,),
        Origin.parse(proto.doc_string),
    )
    if (proto.doc_string and node.origin is None) or proto.metadata_props or proto.overload:
        extras = onnx.NodeProto()
        _copy_fields(
            proto, extras, but=("input", "output", "name", "op_type", "domain", "attribute")
        )
        node.extras = extras.SerializeToString()
    graph.names.add(proto.name)
    return node


def _serialized(attributes: list[onnx.AttributeProto]) -> tuple[bytes, ...]:
    return tuple([a.SerializeToString() for a in sorted(attributes, key=lambda a: a.name)])


def _self_contained(graph: Graph, original: onnx.NodeProto, weights: Weights) -> onnx.NodeProto:
    """A copy with the external data of its attributes inside it; its inner names are reserved."""
    proto = onnx.NodeProto()
    proto.CopyFrom(original)
    for body in nested_graphs(proto):
        graph.names.update(defined_names(body))
        for tensor in body.initializer:
            weights.embed(tensor)
    for attribute in (attribute for node in with_nested([proto]) for attribute in node.attribute):
        if attribute.HasField("t"):
            weights.embed(attribute.t)
    return proto


def _infer_all(graph: Graph, sizes: dict[Free, int]) -> None:
    try:
        nodes = graph.ordered()
    except nx.NetworkXUnfeasible:
        cycle = [tail for tail, *_ in nx.find_cycle(graph.topology) if isinstance(tail, Node)]
        raise _cyclic(cycle) from None
    header = graph.header.graph
    declared = {info.name: info for info in (*header.value_info, *header.output)}
    for node in nodes:
        inferred = infer(node, graph.opset)
        if isinstance(inferred, str):
            _refuse_if_invalid(node, inferred, pinned=bool(sizes))
        else:
            for value, facts in zip(node.results, inferred, strict=True):
                value.dtype, value.shape, value.other_type, value.known = facts
        node.memo.clear()
        for value in node.results:
            if value.shape is None and value.other_type is None and value.name in declared:
                # Declarations go stale when inputs are edited, so they only fill the gaps.
                stated = declared_value(declared[value.name])
                value.dtype = value.dtype or stated.dtype
                value.shape = _with_sizes(stated.shape, sizes)
                value.other_type = stated.other_type
            check_size(value)


def _cyclic(cycle: list[Node]) -> QoptError:
    shown = " -> ".join(map(repr, cycle[:6])) + (" -> ..." if len(cycle) > 6 else "")
    return QoptError(f"the graph has a cycle: {shown} feeds itself", _FIX_MODEL)


def _refuse_if_invalid(node: Node, problem: str, pinned: bool) -> None:
    # A branch that is never taken need not fit the shapes.
    if node.kind in CONTROL_FLOW or node.domain:
        return
    shapes = ", ".join(show_shape(value.shape) for value in node.reads)
    fixed = all(is_fixed(value.shape) for value in node.reads)
    raise QoptError(
        f"{node!r} is invalid with inputs {shapes}: {problem}",
        "check that the model can run at the given --shape" if pinned and fixed else _FIX_MODEL,
    )

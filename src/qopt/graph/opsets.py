"""Move nodes from one opset to another without changing what they compute."""

from dataclasses import replace

import onnx

from qopt.graph.build import Builder
from qopt.graph.core import Graph, Node
from qopt.graph.dims import Undecided
from qopt.graph.fold import CONTROL_FLOW
from qopt.graph.operands import read
from qopt.graph.origin import Origin
from qopt.graph.protos import FLOATS, attribute_values, bodies, node_proto, write_type
from qopt.graph.quantized import dequantizer
from qopt.graph.runtime import IR_VERSION, RunError, Session, has_kernel
from qopt.graph.schemas import SOFTMAXES, schema_defaults, schema_of
from qopt.graph.shapes import infer
from qopt.graph.spelling import Unbuildable
from qopt.graph.splice import splice

AXIS_SOFTMAX_OPSET = 13  # the first in which a Softmax works along one axis
# The opsets at which a node that is valid on both sides may mean something else.
_CHANGES_OF_MEANING = {
    **dict.fromkeys(SOFTMAXES, (AXIS_SOFTMAX_OPSET,)),
    "DFT": (20,),
    "GridSample": (20,),
    "GroupNormalization": (21,),
    "Resize": (11,),
    "RoiAlign": (16,),
    "Split": (18,),
}
# Attribute values that an opset added; no schema checks these.
_VALUES_SINCE = {
    ("Pad", b"wrap"): 19,
    ("Resize", b"half_pixel_symmetric"): 19,
    **{(op, mode): 18 for op in ("ScatterND", "ScatterElements") for mode in (b"max", b"min")},
}
_FLOAT_FLOOR_MOD = 28
_UNEVEN_SPLIT = 18
_BOOLEAN_DROPOUT_MASK = 10
_SCATTER_RENAMED = 11


def raise_to_opset(graph: Graph, opset: int) -> None:
    """Give the graph at least this opset and its IR version, or else change nothing."""
    if graph.opset < opset:
        move_to_opset(graph, opset)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    graph.assign(graph.header, ir_version=max(graph.header.ir_version, needed))


def unflatten_softmaxes(graph: Graph) -> None:
    """Before opset 13 a Softmax spans several axes, which later opsets cannot say in one node."""
    for node in graph.ordered():
        operands = read(node, graph.opset) if node.kind in SOFTMAXES else None
        # In a quantized model the new tensors would lack their Q/DQ pairs.
        if operands and operands.values["flatten"] and not dequantizer(node.reads[0]):
            build, x = Builder(graph, node.label), node.reads[0]
            rows = build.one(
                node.kind, build.one("Flatten", x, axis=operands.values["axis"]), axis=1
            )
            shape = list(x.shape or ()) if x.is_fixed else build.one("Shape", x)
            result = build.one("Reshape", rows, shape=shape)
            origin = Origin(("raise_opset",), (node.label,))
            splice(graph, node, {node.results[0]: result}, build.nodes, origin)


def move_to_opset(graph: Graph, opset: int) -> None:
    """Respell every node, or none."""
    converted = {}
    for node in graph.ordered():
        try:
            converted[node] = respelled(graph, node, graph.opset, opset)
        except Unbuildable as problem:
            raise Unbuildable(f"{node!r} needs {problem}") from None
    adopt_spellings(graph, converted, opset)


def adopt_spellings(graph: Graph, converted: dict[Node, Node], opset: int) -> None:
    """`converted` maps every node of the graph to what `respelled` gave for this opset."""
    for node, new in converted.items():
        graph.assign(node, op=new.op, kind=new.kind, inputs=new.inputs, attributes=new.attributes)
        if new.outputs != node.outputs:
            graph.assign(node, outputs=new.outputs)
    graph.assign(graph, opset=opset)


def respelled(graph: Graph, node: Node, old: int, new: int) -> Node:
    """The node as opset `new` writes it: itself where nothing differs."""
    before, after = schema_of(node.op, old), schema_of(node.op, new)
    if node.domain or _is_same(node, old, new):
        return node
    if before is None:
        # onnxruntime runs ONNX's withdrawn experiments, such as ImageScaler, up to opset 9.
        if not _loads(node, new) and _loads(node, old):
            raise Unbuildable(f"opset {old}, since later ones have no {node.op}")
        return node
    if node.op == "Scatter" and new >= _SCATTER_RENAMED:
        return replace(node, op="ScatterElements", memo={})
    if node.op == "Dropout" and node.outputs[1:] and old < _BOOLEAN_DROPOUT_MASK <= new:
        if any(map(graph.is_used, node.results[1:])):
            raise Unbuildable(f"opset {old} for a mask that is not boolean")
        node = replace(node, outputs=node.outputs[:1], memo={})
    proto = node_proto(node)
    for attribute in proto.attribute:
        since = _VALUES_SINCE.get((node.op, attribute.s), 0)
        if new < since:
            raise Unbuildable(f"opset {since} for {attribute.name} of {node.op}")
    floor_mod = node.op == "Mod" and not attribute_values(node).get("fmod")
    if floor_mod and node.results[0].dtype in FLOATS and new < _FLOAT_FLOOR_MOD:
        raise Unbuildable(f"opset {_FLOAT_FLOOR_MOD} for a float Mod without fmod")
    if node.op == "Split" and new < _UNEVEN_SPLIT <= old:
        operands = read(node, old)
        if operands and operands.values["split"] is None and len(node.outputs) > 1:
            raise Unbuildable(f"a fixed shape, or opset {_UNEVEN_SPLIT} for parts that may differ")
    if any(bodies(proto)):
        _convert_bodies(proto, old, new)
        result = replace(
            node, attributes=tuple(a.SerializeToString() for a in proto.attribute), memo={}
        )
        if not _loads(result, new) and _loads(node, old):
            raise Unbuildable(f"opset {old} for the types in its body")
    elif after and _fits(proto, old, new) and not isinstance(infer(node, new), str):
        result = node
    else:
        result = _rebuilt(graph, node, old, new)
    node.memo.clear()
    if not result.captures and not has_kernel(result, new) and has_kernel(node, old):
        raise Unbuildable(f"an onnxruntime kernel for this {node.op} in opset {new}")
    return result


def _loads(node: Node, opset: int) -> bool:
    """Whether onnxruntime takes a node that ONNX cannot judge, such as the types in its bodies."""
    model = onnx.ModelProto(ir_version=IR_VERSION)
    model.opset_import.add(version=opset)
    node_proto(node, model.graph.node.add())
    for value in dict.fromkeys(node.reads):
        write_type(value, model.graph.input.add(name=value.name).type, lambda dim: dim.name)
    for value in node.results:
        model.graph.output.add(name=value.name)
    try:
        Session(model.SerializeToString(), threads=1)
    except RunError:
        return False
    return True


def _is_same(node: Node, old: int, new: int) -> bool:
    before, after = schema_of(node.op, old), schema_of(node.op, new)
    if before is None or after is None or node.op in CONTROL_FLOW:
        return False
    return before.since_version == after.since_version


def _rebuilt(graph: Graph, node: Node, old: int, new: int) -> Node:
    node.memo.clear()
    operands = read(node, old)
    if operands is None or node.op == "GroupNormalization":
        raise Unbuildable(f"opset {old} for this {node.op}")
    try:
        built = Builder(graph, node.label, new).node(
            node.kind, (), operands.values, len(node.outputs)
        )
    except Undecided:
        raise Unbuildable("a fixed shape") from None
    return replace(node, op=built.op, inputs=built.inputs, attributes=built.attributes, memo={})


def _fits(proto: onnx.NodeProto, old: int, new: int) -> bool:
    schema = schema_of(proto.op_type, new)
    low, high = sorted((old, new))
    return (
        schema is not None
        and not (schema.deprecated and old < new)
        and not any(low < at <= high for at in _CHANGES_OF_MEANING.get(proto.op_type, ()))
        and schema.min_input <= len(proto.input) <= schema.max_input
        and all(a.name in schema_defaults(proto.op_type, new) for a in proto.attribute)
        and all(_VALUES_SINCE.get((proto.op_type, a.s), 0) <= new for a in proto.attribute)
    )


def _convert_bodies(proto: onnx.NodeProto, old: int, new: int) -> None:
    """Bodies only lose attributes that hold their default; anything more is refused."""
    for inner in (inner for body in bodies(proto) for inner in body.node if not inner.domain):
        if schema_of(inner.op_type, new) and schema_of(inner.op_type, old):
            defaults, kept = (schema_defaults(inner.op_type, opset) for opset in (old, new))
            for attribute in [a for a in inner.attribute if a.name not in kept]:
                value = onnx.helper.get_attribute_value(attribute)
                if defaults.get(attribute.name) == (attribute.s.decode(errors="replace") or value):
                    inner.attribute.remove(attribute)
        if not _fits(inner, old, new):
            raise Unbuildable(f"opset {old} for the {inner.op_type} in its body")
        _convert_bodies(inner, old, new)

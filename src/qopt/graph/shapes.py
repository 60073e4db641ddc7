"""Infer the types of one node's results, and the small values that shapes are made from."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import onnx

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Array, Graph, Node, Value
from qopt.graph.dims import Dim, Free, Shape, is_fixed, product
from qopt.graph.known import known_data, known_results
from qopt.graph.operands import read
from qopt.graph.protos import INDEX_TYPES, attribute_values, write_type
from qopt.graph.schemas import schema_of

_ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 3
SHAPED_BY_FLOATS = ("Resize", "Range", "OneHot")
_MOST_REMEMBERED = 8192

# An input as inference sees it: dtype, shape, other type, and data if that matters.
_Input = tuple[int, Shape | None, bytes | None, bytes | None]


class Facts(NamedTuple):
    dtype: int
    shape: Shape | None
    other_type: bytes | None
    known: Array | None


_NOTHING = Facts(0, None, None, None)
_SETTLED: dict[Hashable, list[Facts]] = {}


def infer(node: Node, opset: int) -> list[Facts] | str:
    """What follows for each result from the inputs, or why the node is invalid."""
    if node.domain and node.kind in (QUANTIZE, DEQUANTIZE) and len(node.reads) > 1:
        typed = node.reads[2:] if node.kind == QUANTIZE else node.reads[1:]
        dtype = typed[0].dtype if typed else onnx.TensorProto.UINT8
        return [Facts(dtype, node.reads[0].shape, None, None)]
    untyped = [value for value in node.reads if not value.dtype and value.other_type is None]
    if untyped or node.domain not in ("", _ML_DOMAIN):
        return [_NOTHING] * len(node.results)
    if node.kind == "GroupNormalization" and opset < 21 and node.reads:
        # ONNX has withdrawn this version, which onnxruntime still runs.
        return [Facts(node.reads[0].dtype, node.reads[0].shape, None, None)] * len(node.results)
    facts = _types(node, opset)
    if facts is None or isinstance(facts, str):
        return facts or [_NOTHING] * len(node.results)
    known = known_results(node, [(f.dtype, f.shape) for f in facts], opset)
    if known is None:
        return facts
    return [Facts(f.dtype, k.shape, None, k) for f, k in zip(facts, known, strict=True)]


def _types(node: Node, opset: int) -> list[Facts] | str | None:
    """ONNX's answer with its corrections. The list is shared: do not change it."""
    floats_matter = node.kind in SHAPED_BY_FLOATS
    inputs = tuple([_input(value, floats_matter) if value else None for value in node.inputs])
    key = node.op, node.domain, opset, node.attributes, inputs, *map(bool, node.outputs)
    correct = _CORRECTIONS.get(node.kind)
    # A correction reads the operands, and the key has their numbers only if they are plain.
    repeats = not node.captures and not (correct and any(map(_is_opaque, node.reads[1:])))
    if repeats and (facts := _SETTLED.get(key)):
        return facts
    types = _infer_types(node, _ML_OPSET if node.domain else opset, inputs)
    if types is None or isinstance(types, str):
        return types
    facts = []
    for value, (dtype, dims, other_type) in zip(node.results, types, strict=True):
        dims = correct(node, dims, opset) if correct else dims
        if dims is not None and None in dims:
            repeats = False
            dims = [
                Free.anonymous(f"{value.name}:{axis}") if dim is None else dim
                for axis, dim in enumerate(dims)
            ]
        facts.append(Facts(dtype, None if dims is None else tuple(dims), other_type, None))
    if repeats:
        if len(_SETTLED) >= _MOST_REMEMBERED:
            _SETTLED.clear()
        _SETTLED[key] = facts
    return facts


def _is_opaque(value: Value) -> bool:
    data = value.const
    return data is None or data.ndim > 1 or value.dtype not in INDEX_TYPES or data.size > 64


def refine(graph: Graph, node: Node) -> str | None:
    """Record what inference adds to the node's results; return why it is invalid, if it is."""
    inferred = infer(node, graph.opset)
    if isinstance(inferred, str):
        return inferred
    for value, facts in zip(node.results, inferred, strict=True):
        if facts.dtype and not value.dtype:
            graph.assign(value, dtype=facts.dtype)
        if facts.other_type and not value.other_type:
            graph.assign(value, other_type=facts.other_type)
        shape = _sharper(value.shape, facts.shape)
        if shape != value.shape:
            graph.assign(value, shape=shape)
        if facts.known is not None and (
            value.known is None or (value.known.dtype == object != facts.known.dtype)
        ):
            graph.assign(value, known=facts.known)
    return None


def _sharper(old: Shape | None, new: Shape | None) -> Shape | None:
    if old is None or new is None or len(old) != len(new):
        return old if new is None else new
    return tuple(a if isinstance(b, Free) else b for a, b in zip(old, new, strict=True))


def _input(value: Value, floats_matter: bool) -> _Input:
    raw = None
    if floats_matter or value.dtype in INDEX_TYPES:
        data = known_data(value)
        if data is not None and data.ndim < 2 and data.dtype != object:
            raw = data.tobytes()
    return value.dtype, value.shape, value.other_type, raw


def _infer_types(
    node: Node, opset: int, inputs: tuple[_Input | None, ...]
) -> list[tuple[int, Any, bytes | None]] | str | None:
    schema = schema_of(node.op, opset, node.domain)
    if schema is None:
        return None
    proto = onnx.NodeProto(op_type=node.op, domain=node.domain)
    proto.input.extend(f"<{i}>" if item else "" for i, item in enumerate(inputs))
    named = [(name, item) for name, item in zip(proto.input, inputs, strict=True) if item]
    named += [(value.name, _input(value, False)) for value in node.captures]
    proto.output.extend(f"<out{i}>" if value else "" for i, value in enumerate(node.outputs))
    for data in node.attributes:
        proto.attribute.add().MergeFromString(data)
    symbols: dict[Free, str] = {}
    types, constants = {}, {}
    for name, (dtype, shape, other_type, raw) in named:
        types[name] = onnx.TypeProto()
        write_type(
            Value(name, dtype, shape, other_type=other_type),
            types[name],
            lambda dim: symbols.setdefault(dim, f"<dim{len(symbols)}>"),
        )
        if raw is not None:
            constants[name] = onnx.TensorProto(data_type=dtype, dims=shape, raw_data=raw)  # type: ignore[arg-type]
    try:
        results = onnx.shape_inference.infer_node_outputs(
            schema, proto, types, constants, opset_imports=[onnx.helper.make_opsetid("", opset)]
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return str(error).strip().split("\n")[0]
    dims = {name: dim for dim, name in symbols.items()}
    return [_parsed(results.get(name, onnx.TypeProto()), dims) for name in proto.output if name]


def _parsed(proto: onnx.TypeProto, dims: dict[str, Free]) -> tuple[int, Any, bytes | None]:
    if proto.WhichOneof("value") not in ("tensor_type", None):
        return 0, None, _without_shapes(proto).SerializeToString()
    tensor = proto.tensor_type
    if not tensor.HasField("shape"):
        return tensor.elem_type, None, None
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dims.get(dim.dim_param)
        for dim in tensor.shape.dim
    )
    return tensor.elem_type, shape, None


def _without_shapes(proto: onnx.TypeProto) -> onnx.TypeProto:
    """Drop the placeholder symbols from the tensors inside a sequence or optional."""
    which = proto.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        _without_shapes(getattr(proto, which).elem_type)
    elif which == "tensor_type":
        for dim in proto.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    return proto


def _reshaped(node: Node, dims: Any, opset: int) -> Any:
    """ONNX's inference loses free dimensions here, and cannot read a shape that holds one."""
    source, wanted = node.reads[0].shape, known_data(node.reads[1])
    if wanted is None or is_fixed(dims) and None not in dims:  # noqa: RUF021
        return dims
    copies = not attribute_values(node).get("allowzero")
    sizes: list[Any] = [
        (source[axis] if source and axis < len(source) else None) if size == 0 and copies else size
        for axis, size in enumerate(wanted.tolist())
    ]
    if -1 in sizes:
        rest = [size for size in sizes if size != -1]
        total = None if source is None or None in rest or 0 in rest else product(source)
        solvable = isinstance(total, Free) or (total is not None and is_fixed(rest))
        sizes[sizes.index(-1)] = total // product(rest) if solvable else None  # type: ignore[operator]
    return sizes


def _flattened(node: Node, dims: Any, opset: int) -> Any:
    source, axis = node.reads[0].shape, attribute_values(node).get("axis", 1)
    return dims if source is None else (product(source[:axis]), product(source[axis:]))


def _squeezed(node: Node, dims: Any, opset: int) -> Any:
    """For an empty list of axes ONNX's inference drops none, and onnxruntime all of size 1."""
    source = node.reads[0].shape
    if dims is None or source is None or len(dims) < len(source):
        return dims
    return [size for size in source if size != 1] if is_fixed(source) else None


def _expanded(node: Node, dims: Any, opset: int) -> Any:
    source, wanted = node.reads[0].shape, known_data(node.reads[1])
    if source is None or wanted is None or wanted.dtype != object:
        return dims
    rank = max(len(source), wanted.size)
    old: list[Dim] = [*[1] * (rank - len(source)), *source]
    new: list[Dim] = [1] * (rank - wanted.size) + wanted.tolist()
    return [
        b if a in (1, b) else a if b == 1 or isinstance(a, int) else None
        for a, b in zip(old, new, strict=True)
    ]


def _pooled(node: Node, dims: Any, opset: int) -> Any:
    """In ceil mode onnxruntime drops a window that would start in the padding; old opsets don't."""
    operands, source = read(node, opset), node.reads[0].shape
    if dims is None or source is None or operands is None:
        return dims
    ceil_mode, dilated = operands.values["ceil_mode"], max(operands.values["dilations"]) > 1
    if operands.values["auto_pad"] != "NOTSET" and (ceil_mode or dilated):
        return [*dims[:2], *[None] * (len(dims) - 2)]  # ONNX and onnxruntime pad these differently
    if not ceil_mode:
        return dims
    dims = list(dims)
    steps, pads = operands.values["strides"], operands.values["pads"]
    for axis, (step, before) in enumerate(zip(steps, pads, strict=False), start=2):
        size, count = source[axis], dims[axis]
        if is_fixed([size, count, before]) and count and (count - 1) * step >= size + before:
            dims[axis] -= 1
    return dims


def _sliced(node: Node, dims: Any, opset: int) -> Any:
    """Count the elements as onnxruntime does, and keep a free axis that is taken whole."""
    operands, source = read(node, opset), node.reads[0].shape
    if source is None or operands is None:
        return dims
    parts = [operands.values[name] for name in ("starts", "ends", "axes", "steps")]
    if not all(isinstance(part, list) for part in parts):
        return dims
    if len(set(map(len, parts))) > 1 or not all(0 <= axis < len(source) for axis in parts[2]):
        return dims
    dims = list(source)
    for start, end, axis, step in zip(*parts, strict=True):
        if isinstance(size := source[axis], int):
            dims[axis] = len(range(size)[start:end:step])
        elif start != 0 or step != 1 or end < np.iinfo(np.int32).max:
            dims[axis] = None
    return dims


def _resized(node: Node, dims: Any, opset: int) -> Any:
    """Follow free dimensions through whole scales, and through sizes that are computed."""
    operands, source = read(node, opset), node.reads[0].shape
    if source is None or operands is None or operands.values["axes"] is not None:
        return dims
    scales, sizes = operands.values["scales"], operands.values["sizes"]
    if isinstance(sizes, Value) and operands.values["keep_aspect_ratio_policy"] == "stretch":
        known = known_data(sizes)
        return dims if known is None or known.shape != (len(source),) else known.tolist()
    if dims is None or not isinstance(scales, list) or operands.values["roi"] is not None:
        return dims
    if np.shape(scales) != (len(source),):
        return dims
    return [
        size * int(scale) if isinstance(size, Free) and scale.is_integer() else dim
        for size, scale, dim in zip(source, scales, dims, strict=False)
    ]


_CORRECTIONS: dict[str, Callable[[Node, Any, int], Any]] = {
    "AveragePool": _pooled,
    "Expand": _expanded,
    "Flatten": _flattened,
    "LpPool": _pooled,
    "MaxPool": _pooled,
    "Reshape": _reshaped,
    "Resize": _resized,
    "Slice": _sliced,
    "Squeeze": _squeezed,
}

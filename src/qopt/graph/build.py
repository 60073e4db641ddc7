"""Build nodes beside the graph, in the model's opset, from operands given by name."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.defs import OpSchema

from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.cost import elements
from qopt.graph.dims import Free, Undecided
from qopt.graph.fold import folded
from qopt.graph.protos import DTYPE_CODES, dtype_name, numpy_dtype, to_tensor
from qopt.graph.runtime import has_kernel
from qopt.graph.schemas import Signature, input_names, operand_of_attribute, schema_of, signature
from qopt.graph.shapes import infer
from qopt.graph.spelling import Unbuildable, spell

_FLOAT, _INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
_ATTRIBUTE = onnx.AttributeProto
_MOST_RESULTS = 1 << 16


class Named(NamedTuple):
    """A constant that a builder has made, and the word that it was named for."""

    value: Value
    word: str


class Built(NamedTuple):
    """A node that a builder has made, all that it was given for it, and what it gave back."""

    node: Node
    given: list[Any]
    results: list[Value]


class Builder:
    """Collects new nodes. Those whose inputs are all constant are computed at once."""

    def __init__(self, graph: Graph, near: str, opset: int | None = None) -> None:
        self.graph = graph
        self.near = near
        self.opset = opset or graph.opset
        self.nodes: list[Node] = []
        self.log: list[Named | Built] = []  # in the order in which they took their names
        self.was_asked = False  # for a node, whether or not that could be built

    def constant(self, data: Any, dtype: int, word: str = "const") -> Value:
        value = Value.of(self.graph.fresh_name(self.near, word), _converted(data, dtype))
        self.log.append(Named(value, word))
        return value

    def one(self, kind: str, *inputs: Any, **operands: Any) -> Value:
        return self.op(kind, inputs, operands)[0]

    def op(self, kind: str, inputs: Sequence[Any], operands: dict[str, Any]) -> list[Value]:
        self.was_asked = True
        node = self.node(kind, inputs, operands)
        if not has_kernel(node, self.opset):
            types = ", ".join(dtype_name(value.dtype) for value in node.reads)
            raise Unbuildable(f"an onnxruntime kernel for {kind} of {types}")
        arrays = folded(node, self.opset)
        if arrays is None:
            results = self.keep(node)
        else:
            results = [Value.of(v.name, a) for v, a in zip(node.results, arrays, strict=True)]
        self.log.append(Built(node, [*inputs, *operands.values()], results))
        return results

    def keep(self, node: Node) -> list[Value]:
        for value in node.results:
            value.producer = node
        self.nodes.append(node)
        return node.results

    def node(
        self, kind: str, inputs: Sequence[Any], operands: dict[str, Any], results: int = 0
    ) -> Node:
        """One node with the types of its results inferred, neither computed nor kept."""
        named = signature(kind)
        assert named is not None
        values = _by_name(kind, named, inputs, operands)
        first = values.get(named.inputs[0]) if named.inputs else None
        first = first[0] if named.variadic and first else first
        count = results or _result_count(kind, values)
        if count > _MOST_RESULTS:
            raise Unbuildable(f"a {kind} into at most {_MOST_RESULTS:,} parts")
        op = spell(kind, values, first if isinstance(first, Value) else None, self.opset)
        schema = schema_of(op, self.opset)
        if schema is None:
            since = next(v for v in range(self.opset, 1000) if schema_of(op, v))
            raise Unbuildable(f"opset {since} for {kind}, and the model has {self.opset}")
        node = Node(
            op,
            self._inputs(schema, named, values),
            tuple(Value(self.graph.fresh_name(self.near, op)) for _ in range(count or 1)),
            _attributes(schema, values),
        )
        for name, value in values.items():
            if isinstance(value, Value | np.ndarray) or value != named.defaults.get(name):
                raise Unbuildable(f"a later opset than {self.opset} for {name} of {kind}")
        inferred = infer(node, self.opset)
        if isinstance(inferred, str):
            raise Unbuildable(f"a valid {kind} ({inferred})")
        for value, facts in zip(node.results, inferred, strict=True):
            value.dtype, value.shape, value.other_type, value.known = facts
        if kind == "Reshape":
            _check_elements(node.reads[0], node.results[0])
        return node

    def _inputs(
        self, schema: OpSchema, named: Signature, values: dict[str, Any]
    ) -> tuple[Value | None, ...]:
        slots: list[tuple[str, str, Any]] = []
        for name, formal in zip(input_names(schema.name, self.opset), schema.inputs, strict=True):
            given = values.pop(name, None)
            several = named.variadic and name == named.inputs[-1]
            slots += [(name, formal.type_str, item) for item in (given if several else [given])]
        bound = {kind: item.dtype for _, kind, item in slots if isinstance(item, Value)}
        inputs: list[Value | None] = []
        for name, kind, item in slots:
            if item is not None and not isinstance(item, Value):
                if kind not in bound:
                    bound[kind] = _natural_dtype(schema, kind, item, bound)
                item = self.constant(item, bound[kind], name)
            inputs.append(item)
        while inputs and inputs[-1] is None:
            inputs.pop()
        return tuple(inputs)


def _check_elements(before: Value, after: Value) -> None:
    """ONNX's inference does not, and the model would only fail when it runs."""
    if before.is_fixed and after.is_fixed and elements(before) != elements(after):
        raise Unbuildable(f"a Reshape that keeps all {elements(before):,} elements")


def _by_name(
    kind: str, named: Signature, inputs: Sequence[Any], operands: dict[str, Any]
) -> dict[str, Any]:
    if named.variadic:
        fixed = len(named.inputs) - 1
        inputs = [*inputs[:fixed], list(inputs[fixed:])] if inputs else []
    if len(inputs) > len(named.inputs):
        raise TypeError(f"{kind} takes at most {len(named.inputs)} inputs")
    values = dict(zip(named.inputs, inputs, strict=False))
    for name, value in operands.items():
        if values.get(name) is not None and value is not None:
            raise TypeError(f"{kind} is given {name} twice")
        if value is not None:
            values[name] = value
    return {
        name: value.tolist()
        if name in named.settings and isinstance(value, np.ndarray | np.generic)
        else value
        for name, value in values.items()
        if value is not None
    }


def _result_count(kind: str, values: dict[str, Any]) -> int:
    if kind == "Split":
        sizes = values.get("split")
        if isinstance(sizes, Value):
            sizes = range(sizes.shape[0]) if sizes.shape else None
        return len(sizes) if sizes is not None else int(values.get("num_outputs", 1))
    schema = onnx.defs.get_schema(kind)
    return int(schema.min_output)


def _natural_dtype(schema: OpSchema, type_str: str, data: Any, bound: dict[str, int]) -> int:
    """The type for a literal that no tensor operand settles."""
    constraints = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    allowed = [
        getattr(onnx.TensorProto, text[len("tensor(") : -1].upper())
        for text in constraints.get(type_str, [type_str])
        if text.startswith("tensor(")
    ]
    array = _array(data)
    own = DTYPE_CODES.get(array.dtype.name, 0)
    siblings = [dtype for dtype in bound.values() if "float" in dtype_name(dtype)]
    if array.dtype.kind == "f" or (siblings and type_str != "Tind" and _FLOAT in allowed):
        wishes = [*siblings, _FLOAT, own, _INT64]
    else:
        wishes = [own, _INT64, _FLOAT]
    return int(next((dtype for dtype in wishes if dtype in allowed), allowed[0]))


def _array(data: Any) -> Array:
    array = np.asarray(data)
    if array.dtype.kind in "OUS":
        if any(isinstance(item, Free) for item in array.flat):
            raise Undecided
        raise TypeError("a constant must be a number, or a list or array of numbers")
    return array


def _converted(data: Any, dtype: int) -> Array:
    """`data` in the given type, provided that this costs no more than rounding."""
    array = _array(data)
    if not dtype:
        raise Undecided
    if array.dtype == numpy_dtype(dtype):
        return array
    with np.errstate(all="ignore"):
        result = array.astype(numpy_dtype(dtype))
    if "float" in dtype_name(dtype):
        finite = np.isfinite(array)
        peak = np.abs(array[finite].astype(np.float64)).max(initial=0)
        smallest = float(np.finfo(result.dtype).tiny) if result.dtype.kind == "f" else 0
        fits = np.isfinite(result[finite]).all() and not 0 < peak < smallest
    else:
        fits = np.array_equal(result, array)
    if not fits:
        raise Unbuildable(f"constants that {dtype_name(dtype)} can hold")
    return result


def _attributes(schema: OpSchema, values: dict[str, Any]) -> tuple[bytes, ...]:
    written = []
    for name, kind in _attribute_kinds(schema.name, schema.since_version):
        value = values.pop(operand_of_attribute(schema.name, name), None)
        if isinstance(value, Value):
            if value.const is None:
                raise Unbuildable(f"a constant {name} for {schema.name} in this opset")
            value = value.const
        if value is None:
            continue
        if kind == _ATTRIBUTE.TENSOR:
            value = to_tensor(np.atleast_1d(value))
        elif kind in (_ATTRIBUTE.INT, _ATTRIBUTE.INTS):
            value = _converted(value, _INT64)
            value = value.item() if kind == _ATTRIBUTE.INT else value.tolist()
        elif kind in (_ATTRIBUTE.FLOAT, _ATTRIBUTE.FLOATS):
            value = _array(value).astype(np.float64)
            value = value.item() if kind == _ATTRIBUTE.FLOAT else value.tolist()
        elif kind == _ATTRIBUTE.STRING and not isinstance(value, str | bytes):
            raise TypeError(f"{name} of {schema.name} must be text")
        written.append(
            onnx.helper.make_attribute(name, value, attr_type=int(kind)).SerializeToString()
        )
    return tuple(written)


@lru_cache(maxsize=1024)
def _attribute_kinds(op: str, version: int) -> list[tuple[str, Any]]:
    attributes = onnx.defs.get_schema(op, version).attributes
    return sorted((name, attribute.type) for name, attribute in attributes.items())

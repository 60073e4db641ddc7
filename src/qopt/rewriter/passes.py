"""Rewrites that are not patterns. Each takes a node and says whether it made a step."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx

from qopt.errors import QoptError
from qopt.graph.bodies import Inlined, branch_of, definition_of
from qopt.graph.core import DEQUANTIZE, QUANTIZE, Node, Value
from qopt.graph.fold import MOST_GROWTH, folded, is_foldable, is_pure, is_random
from qopt.graph.opsets import respelled
from qopt.graph.origin import Origin
from qopt.graph.protos import is_plain, numpy_dtype
from qopt.graph.schemas import schema_of
from qopt.graph.shapes import refine
from qopt.graph.spelling import Unbuildable
from qopt.graph.splice import needs_identity, redirect, remove_dead
from qopt.rewriter.workspace import Workspace


class Pass(NamedTuple):
    always: bool
    summary: str


PASSES = {
    "fold_constants": Pass(True, "Compute what depends only on constants and fixed shapes."),
    "dead_code": Pass(True, "Remove nodes that no output depends on."),
    "unused_outputs": Pass(True, "Drop optional outputs that nothing reads, such as indices."),
    "common_subexpressions": Pass(True, "Merge nodes that compute the same from the same."),
    "inline_constant_if": Pass(True, "Replace an If whose condition is constant by its branch."),
    "unroll_sequences": Pass(True, "Replace a sequence of a fixed length by the tensors in it."),
    "expand_definition": Pass(True, "Replace a rejected operator by ONNX's definition of it."),
    "raise_opset": Pass(True, "Write the model in a later opset, if the SDK or a rule needs one."),
    "lower_opset": Pass(True, "Write the model in an opset and IR version that the SDK reads."),
    "fold_large_constants": Pass(False, "Fold constants even where the model grows by megabytes."),
    "freeze_defaults": Pass(False, "Make constants of the inputs that have a default value."),
    "unshare": Pass(False, "Give each reader its own copy of the node named with --unshare."),
}
NodePass = Callable[[Workspace, Node], bool]
_LARGE_GROWTH = 1 << 28
_HASHED_ELEMENTS = 32
_KEY = "subexpression"  # in a node's memo


def dead_code(space: Workspace, node: Node) -> bool:
    if not space.graph.is_dead(node):
        return False
    remove_dead(space.graph, [node])
    space.log("dead_code", node.label, [node], [])
    return True


def fold_constants(space: Workspace, node: Node, most_growth: int = MOST_GROWTH) -> bool:
    graph = space.graph
    if _is_computed_at_run_time(node) and not graph.is_dead(node):
        return False
    if any(not value.is_fixed or value.known is not None for value in node.results):
        refine(graph, node)  # its inputs may have become constants since they were last seen
    if not is_foldable(node):
        return False
    used = [value for value in node.results if graph.is_used(value)]
    arrays = {value: array for value in used if (array := _known(value)) is not None}
    if len(arrays) < len(used):
        computed = folded(node, graph.opset, most_growth)
        if computed is None:
            return False
        arrays = dict(zip(node.results, computed, strict=True))
    results = {value: Value.of(value.name, arrays[value]) for value in used}
    name = "fold_constants" if most_growth == MOST_GROWTH else "fold_large_constants"
    space.replace(name, [node], results)
    return True


def _is_computed_at_run_time(node: Node) -> bool:
    """A quick test that most nodes pass: it reads a variable, and gives fixed and unknown ones."""
    for value in node.results:
        if value.known is not None or not value.is_fixed or 0 in (value.shape or ()):
            return False
    return bool(node.reads) and node.reads[0].const is None


def fold_large_constants(space: Workspace, node: Node) -> bool:
    return fold_constants(space, node, _LARGE_GROWTH)


def _known(value: Value) -> np.ndarray | None:
    if value.known is not None:
        return value.known if value.known.dtype != object else None
    if value.shape and 0 in value.shape and value.is_fixed and is_plain(value.dtype):
        return np.zeros(value.shape, numpy_dtype(value.dtype))
    return None


def unused_outputs(space: Workspace, node: Node) -> bool:
    # BatchNormalization's extra outputs are what puts it in training mode.
    if len(node.outputs) < 2 or node.domain or node.op == "BatchNormalization":
        return False
    schema = schema_of(node.op, space.graph.opset)
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    outputs = list(node.outputs)
    while (
        schema
        and 1 < len(outputs) <= len(schema.outputs)
        and schema.outputs[len(outputs) - 1].option == optional
        and not (outputs[-1] and space.graph.is_used(outputs[-1]))
    ):
        outputs.pop()
    # Attention's caches come in pairs with its inputs.
    if len(outputs) == len(node.outputs) or node.op == "Attention":
        return False
    space.graph.assign(node, outputs=tuple(outputs))
    space.log("unused_outputs", node.label, [node], [node])
    return True


class CommonSubexpressions:
    def __init__(self) -> None:
        # Entries go stale as the graph changes, so each is checked when it is found.
        self._seen: dict[Hashable, Node] = {}

    def __call__(self, space: Workspace, node: Node) -> bool:
        if (key := _key(node)) is None:
            return False
        twin = self._seen.setdefault(key, node)
        if twin is node:
            return False
        if twin not in space.graph or _key(twin) != key:
            self._seen[key] = node
            return False
        graph = space.graph
        results = {
            a: b for a, b in zip(node.results, twin.results, strict=True) if graph.is_used(a)
        }
        if (
            not all(map(_same_input, node.reads, twin.reads))
            or any(needs_identity(graph, *pair) for pair in results.items())
            or space.judge.shields(node)
            or space.judge.shields(twin)
        ):
            return False
        mark, was_rejected = space.mark, space.judge.rejects(twin)
        space.replace("common_subexpressions", [node], results)
        # Only the twin stands differently now: it has more readers.
        if space.judge.rejects(twin) and not was_rejected:
            graph.undo(mark)
        return space.mark > mark


def _is_clone(node: Node) -> bool:
    return node.origin is not None and "unshare" in node.origin.rules


def _key(node: Node) -> Hashable:
    """Equal for nodes that may be merged; None for one that must stay."""
    key: Hashable = node.memo.get(_KEY)
    if key is None and is_pure(node) and node.kind not in (QUANTIZE, DEQUANTIZE):
        if _is_clone(node):
            return None
        inputs = [
            (value.dtype, value.shape, _first_bytes(value.const))
            if value and value.const is not None
            else value
            for value in node.inputs
        ]
        key = node.memo[_KEY] = node.op, node.attributes, tuple(inputs), *map(bool, node.outputs)
    return key


def _first_bytes(array: np.ndarray) -> bytes:
    return (array if array.size <= _HASHED_ELEMENTS else array.flat[:_HASHED_ELEMENTS]).tobytes()


def _same_input(a: Value, b: Value) -> bool:
    if a is b or a.const is None or b.const is None:
        return a is b
    return a.const.size <= _HASHED_ELEMENTS or np.array_equal(a.const, b.const)


def _inline(space: Workspace, name: str, node: Node, inlined: Inlined) -> None:
    nodes, outputs = inlined
    results = {}
    for index, before in enumerate(node.outputs):
        if before and space.graph.is_used(before):
            after = outputs[index] if index < len(outputs) else None
            if after is None:
                raise Unbuildable(f"a definition that gives {before.name!r}")
            results[before] = after
    space.replace(name, [node], results, nodes)


def inline_constant_if(space: Workspace, node: Node) -> bool:
    if node.kind != "If" or (condition := node.reads[0].const) is None or condition.size != 1:
        return False
    try:
        inlined = branch_of(space.graph, node, bool(condition.item()))
        _inline(space, "inline_constant_if", node, inlined)
    except Unbuildable:
        return False
    return True


def expand_definition(space: Workspace, node: Node) -> None:
    """Raises `Unbuildable` where ONNX has no definition that this opset can hold."""
    graph = space.graph
    (nodes, outputs), opset = definition_of(graph, node)
    nodes = [respelled(graph, inner, opset, graph.opset) for inner in nodes]
    _inline(space, "expand_definition", node, (nodes, outputs))


def freeze_defaults(space: Workspace) -> None:
    graph = space.graph
    for value in graph.inputs:
        if value.name in graph.defaults:
            array = graph.defaults[value.name]
            graph.assign(value, is_input=False, const=array, shape=array.shape)
            graph.assign(graph, inputs=tuple(v for v in graph.inputs if v is not value))
            space.log("freeze_defaults", value.name, [], [])


def unshare(space: Workspace, nodes: Iterable[Node]) -> None:
    graph = space.graph
    # Readers first, so that a chain of named nodes is copied whole.
    for node in sorted(nodes, key=lambda node: node.order, reverse=True):
        if is_random(node):
            raise QoptError(f"{node!r} is random, so its copies would differ", "do not unshare it")
        readers = sorted(set(graph.consumers(node)), key=lambda reader: reader.order)
        # The original stays with whoever knows its results by name, or else the first reader.
        movable = [reader for reader in readers if not set(reader.captures) & set(node.results)]
        stays_anyway = len(movable) < len(readers) or any(v.is_output for v in node.results)
        movable = movable if stays_anyway else movable[1:]
        if not movable:
            if not _is_clone(node):
                space.note(f"unshare: {node!r} has only one reader")
            continue
        origin = Origin.merged("unshare", [node.origin or Origin((), (node.label,))])
        graph.assign(node, origin=origin)
        for reader in movable:
            outputs = tuple(
                value and replace(value, name=graph.fresh_name(value.name, "copy"), is_output=False)
                for value in node.outputs
            )
            name, order = graph.fresh_name(node.label, "copy_node"), graph.order_near(node)
            clone = replace(node, outputs=outputs, name=name, order=order, memo={})
            graph.add(clone)
            for before, after in zip(node.results, clone.results, strict=True):
                redirect(graph, before, after, [reader])
        space.log("unshare", node.label, [node], [node] * (len(movable) + 1))

"""Replace sequences of a fixed length by the tensors in them.

Each operator that makes a sequence becomes a SequenceConstruct, and each that reads one takes its
inputs. This is a pass, since rules could not judge the shapeless nodes behind a sequence.
"""

import numpy as np

from qopt.graph.build import Builder
from qopt.graph.core import Node, Value
from qopt.graph.dims import Undecided
from qopt.graph.protos import attribute_values
from qopt.graph.spelling import Unbuildable
from qopt.rewriter.workspace import Workspace

_READERS = {"ConcatFromSequence", "SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength"}


def unroll_sequences(space: Workspace, node: Node) -> bool:
    graph = space.graph
    if node.kind not in _READERS and node.kind != "SplitToSequence":
        return False
    builder, old = Builder(graph, node.label), node.results[0]
    try:
        if node.kind in _READERS:
            new = _read(builder, node)
        elif any(reader.kind in (*_READERS, "Identity") for reader in graph.readers(old)):
            new = _split(builder, node)
        else:
            return False
    except (Unbuildable, Undecided):
        return False
    if new is not None:
        space.replace("unroll_sequences", [node], {old: new}, builder.nodes)
    return new is not None


def _items(sequence: Value) -> list[Value] | None:
    node = sequence.producer
    while node is not None and node.kind == "Identity":
        node = node.reads[0].producer
    known = node is not None and node.kind in ("SequenceConstruct", "SequenceEmpty")
    return list(node.reads) if node and known else None


def _split(builder: Builder, node: Node) -> Value | None:
    x, *given = node.reads
    settings = attribute_values(node)
    axis, split = settings.get("axis", 0), given[0].const if given else np.array(1)
    if split is None or x.shape is None:
        return None
    squeezes = not settings.get("keepdims", 1)
    if given and squeezes and not split.ndim:
        return None  # onnxruntime drops the axis here, and the standard keeps it
    if split.ndim:
        sizes = split.tolist()
    elif isinstance(size := x.shape[axis], int) and split > 0:
        sizes = [min(int(split), size - start) for start in range(0, size, int(split))]
    else:
        return None
    if not sizes:
        return None
    parts = builder.op("Split", [x], {"axis": axis % len(x.shape), "split": sizes})
    if squeezes and not given:
        parts = [builder.one("Squeeze", part, axes=[axis % len(x.shape)]) for part in parts]
    return builder.one("SequenceConstruct", *parts)


def _read(builder: Builder, node: Node) -> Value | None:
    items = _items(node.reads[0])
    if items is None:
        return None
    if node.kind == "SequenceLength":
        return builder.constant(len(items), node.results[0].dtype)
    if node.kind == "ConcatFromSequence":
        return _joined(builder, node, items)
    inserts = node.kind == "SequenceInsert"
    last = len(items) if inserts else len(items) - 1
    given = node.reads[2:] if inserts else node.reads[1:]
    position = given[0].const if given else np.array(last)
    if position is None or position.size != 1 or not -len(items) <= position.item() <= last:
        return None
    if node.kind == "SequenceAt":
        return items[int(position.item())]
    if inserts:
        items.insert(position.item(), node.reads[1])
    else:
        erased = items.pop(position.item())
        if not items:
            return builder.one("SequenceEmpty", dtype=erased.dtype)
    return builder.one("SequenceConstruct", *items)


def _joined(builder: Builder, node: Node, items: list[Value]) -> Value | None:
    settings = attribute_values(node)
    if not items or items[0].shape is None:
        return None
    stacks = bool(settings.get("new_axis"))
    axis = settings["axis"] % (len(items[0].shape) + stacks)
    if stacks:
        items = [builder.one("Unsqueeze", item, axes=[axis]) for item in items]
    return builder.one("Concat", *items, axis=axis)

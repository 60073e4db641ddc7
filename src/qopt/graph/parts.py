"""Split a model's outputs into the tensors that were concatenated to make them.

A detector's scores are a thousandth of its boxes, so any figure over the whole output
describes the boxes alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter, methodcaller

import numpy as np

from qopt.graph.core import DEQUANTIZE, QUANTIZE, Array, Graph, Node, Value
from qopt.graph.operands import read
from qopt.graph.protos import FLOATS
from qopt.graph.quantized import under_pairs
from qopt.graph.traits import RESHAPES, SELECTIONS

# So many pieces are one thing over and over, such as the steps of an unrolled loop.
MOST_PARTS = 32

_Step = Callable[[Array], Array]


@dataclass(frozen=True)
class Part:
    output: str
    name: str  # the output's own if it is whole, else that of the tensor that was concatenated
    steps: tuple[_Step, ...] = ()

    def take(self, array: Array) -> Array:
        """This part of the output's array, in the shape of the tensor `name`."""
        for step in self.steps:
            array = step(array)
        return array


def comparable_tensors(graph: Graph) -> list[Value]:
    """The outputs, and in place of those that follow a selection, the floats that it reads."""
    selected, before = set[Value](), []
    for node in graph.ordered():
        follows = not selected.isdisjoint(node.reads)
        if node.kind in SELECTIONS and not follows:
            before += [v for v in node.reads if v.dtype in FLOATS and not v.is_weight]
        if follows or node.kind in SELECTIONS:
            selected.update(node.results)
    return [value for value in graph.outputs if value not in selected] + before


def output_parts(graph: Graph) -> list[Part]:
    """At least one for each output, in order. Constants that were concatenated are no parts."""
    parts = []
    for value in dict.fromkeys(graph.outputs):
        whole = Part(value.name, value.name)
        parts += _split(graph, value, whole) or [whole]
    return parts


def _split(graph: Graph, value: Value, part: Part) -> list[Part]:
    """The parts of `value`, which `part` takes; none if it is whole."""
    steps = list(part.steps)
    while (node := value.producer) and (back := _way_back(graph, node)) is not None:
        steps += back
        value = node.reads[0]
    if node is None or node.kind != "Concat" or (cuts := _cuts(graph, node)) is None:
        return []
    pieces = [
        (piece, Part(part.output, under_pairs(piece).name, (*steps, cut)))
        for piece, cut in zip(node.reads, cuts, strict=True)
        if not piece.is_weight and 0 not in (piece.shape or ())
    ]
    if len(pieces) > MOST_PARTS:
        return []
    shallow = {piece.name: piece for _, piece in pieces}
    deep = {p.name: p for value, piece in pieces for p in _split(graph, value, piece) or [piece]}
    return list((deep if len(deep) <= MOST_PARTS else shallow).values())


def _way_back(graph: Graph, node: Node) -> list[_Step] | None:
    """What gives the node's first input from its result, up to rounding."""
    if node.kind in ("Identity", "Dropout", QUANTIZE, DEQUANTIZE):
        return []
    if node.kind == "Cast" and {node.reads[0].dtype, node.results[0].dtype} <= set(FLOATS):
        return []
    shape = node.reads[0].shape if node.reads else None
    if shape is None:
        return None
    if node.kind == "Transpose" and (operands := read(node, graph.opset)):
        order = operands.values["perm"] or range(len(shape))[::-1]
        return [methodcaller("transpose", np.argsort(order).tolist())]
    sizes = [dim if isinstance(dim, int) else -1 for dim in shape]
    if node.kind in RESHAPES and sizes.count(-1) <= 1 and 0 not in sizes:
        return [methodcaller("reshape", sizes)]
    return None


def _cuts(graph: Graph, concat: Node) -> list[_Step] | None:
    """One size may be free: what follows it is counted from the end."""
    operands = read(concat, graph.opset)
    if operands is None or any(value.shape is None for value in concat.reads):
        return None
    axis = operands.values["axis"]
    dims = [value.shape[axis] for value in concat.reads if value.shape]
    free = [index for index, dim in enumerate(dims) if not isinstance(dim, int)]
    if len(free) > 1:
        return None
    sizes = [dim if isinstance(dim, int) else 0 for dim in dims]
    edges = [
        (-sum(sizes[index:]) or None) if free and index > free[0] else sum(sizes[:index])
        for index in range(len(sizes) + 1)
    ]
    return [itemgetter((*[slice(None)] * axis, slice(*ends))) for ends in pairwise(edges)]

"""Give the new tensors of a rewritten quantized node their Q/DQ pairs, or refuse.

A tensor that only rearranges a quantized input is already on that input's grid.
One that is only rearranged on its way to a quantizer can be rounded early, as
rounding commutes with moving elements and with taking a maximum. Any other new
tensor would need a range that only calibration can give.
"""

from typing import NamedTuple

from qopt.graph.build import Builder
from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Node, Value
from qopt.graph.protos import FLOATS
from qopt.graph.quantized import dequantizer, quantizer
from qopt.graph.traits import JOINS, moves_data
from qopt.rulelang.outcomes import Declined, Reason


class _Grid(NamedTuple):
    scale: Value
    zero: Value | None
    dtype: int
    domain: str


def keep_quantized(
    builder: Builder, leaving: list[Node], results: dict[Value, Value], nodes: list[Node]
) -> list[Node]:
    """`nodes` with the pairs put in."""
    graph = builder.graph
    sources = [v for node in leaving for v in node.reads if dequantizer(v) and not v.is_weight]
    if not sources or len(nodes) < 2:
        return nodes
    inner = _activations(nodes) - set(results.values())
    exact = _forward(graph, sources, nodes)
    grids = _backward(graph, results, nodes, inner) | exact
    if inner - grids.keys() and any(_reaches_quantizer(graph, value) for value in results):
        raise Declined(
            Reason("a float node, as its new tensors would have no range", "it is quantized")
        )
    if grids.keys() - exact.keys():
        # The result now reaches its quantizer already rounded, so its name no longer fits.
        for value in (value for value in results if quantizer(graph, value)):
            graph.assign(value, name=graph.fresh_name(value.name, "rounded"))
    paired, rounded = [], dict[Value, Value]()
    for node in nodes:
        node.change(inputs=tuple(value and rounded.get(value, value) for value in node.inputs))
        paired.append(node)
        for value in (value for value in node.results if value in inner and value in grids):
            scale, zero, dtype, domain = grids[value]
            zero = zero or builder.constant(0, dtype, "zero_point")
            rounded[value] = value
            for op, word, held in ((QUANTIZE, "codes", dtype), (DEQUANTIZE, "real", value.dtype)):
                result = Value(graph.fresh_name(value.name, word), held, value.shape)
                inputs, name = (rounded[value], scale, zero), graph.fresh_name(value.name, op)
                paired.append(Node(op, inputs, (result,), name=name, domain=domain))
                rounded[value] = result
    return paired


def _activations(nodes: list[Node]) -> set[Value]:
    """The float results that depend on more than weights."""
    weights: set[Value] = set()
    for node in nodes:
        if all(value.is_weight or value in weights for value in node.reads):
            weights.update(node.results)
    return {v for node in nodes for v in node.results if v.dtype in FLOATS} - weights


def _grid(node: Node | None) -> _Grid | None:
    if node is None or node.reads[1].shape not in ((), (1,)):
        return None
    codes = node.results[0] if node.kind == QUANTIZE else node.reads[0]
    return _Grid(
        node.reads[1], node.reads[2] if len(node.reads) > 2 else None, codes.dtype, node.domain
    )


def _moved_inputs(graph: Graph, node: Node) -> list[Value]:
    """The inputs whose elements the node passes on unchanged; none if it computes."""
    return node.reads if node.kind in JOINS else node.reads[:1] if moves_data(graph, node) else []


def _forward(graph: Graph, sources: list[Value], nodes: list[Node]) -> dict[Value, _Grid]:
    grids = {value: grid for value in sources if (grid := _grid(dequantizer(value)))}
    for node in nodes:
        found = {grids.get(value) for value in _moved_inputs(graph, node)}
        if len(found) == 1 and (grid := found.pop()):
            grids.update(dict.fromkeys(node.results, grid))
    return grids


def _backward(
    graph: Graph, results: dict[Value, Value], nodes: list[Node], inner: set[Value]
) -> dict[Value, _Grid]:
    wishes = {after: {_grid(quantizer(graph, before))} for before, after in results.items()}
    for node in reversed(nodes):
        found = {grid for value in node.results for grid in wishes.get(value, ())}
        moved = _moved_inputs(graph, node)
        for value in node.reads:
            wishes.setdefault(value, set()).update(found if value in moved else {None})
    agreed = {v: found.pop() for v, found in wishes.items() if v in inner and len(found) == 1}
    return {value: grid for value, grid in agreed.items() if grid}


def _reaches_quantizer(graph: Graph, value: Value) -> bool:
    return any(
        reader.kind == QUANTIZE
        or (reader.kind in ("Relu", "Clip") and _reaches_quantizer(graph, reader.results[0]))
        for reader in graph.readers(value)
    )

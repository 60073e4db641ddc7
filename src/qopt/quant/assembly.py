"""Put a plan's numbers into a copy of the float graph."""

from qopt.graph.core import Graph, Node, Value
from qopt.graph.splice import redirect, set_constant
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.params import QuantizedArray, QuantParams
from qopt.quant.opset import copy_for_pairs
from qopt.quant.plan import Plan


def assemble(plan: Plan) -> QuantizedGraph:
    placement = plan.placement
    graph = copy_for_pairs(placement.graph, any(bits > 8 for bits in plan.bits.values()))
    quantized, copies = QuantizedGraph(graph), graph.values()

    def copy(node: Node) -> Node | None:
        result = copies.get(node.results[0].name)
        return result.producer if result else None

    for (node, index), constant in plan.constants(placement.nodes):
        if reader := copy(node):
            coded = constant if isinstance(constant, QuantizedArray) else None
            real = constant.real if isinstance(constant, QuantizedArray) else constant
            value = set_constant(graph, reader, index, real)
            quantized.constants.update({value: coded} if coded else {})
    quantized.params = {copies[v.name]: p for v, p in plan.params.items() if v.name in copies}

    # The 8-bit tensors that a layer writes in 16 bits, and those that some layers read so.
    written: dict[Value, QuantParams] = {}
    read: dict[tuple[Value, QuantParams], list[Node]] = {}
    for layer in placement.layers:
        for value, wide in plan.conversions(layer).items():
            if value in layer.results:
                written[value] = wide
            else:
                readers = (copy(node) for node in layer.nodes if value in node.inputs)
                read.setdefault((value, wide), []).extend(filter(None, readers))
    narrowed = {
        v: _narrow(quantized, copies[v.name], p) for v, p in written.items() if v.name in copies
    }
    for (value, wide), nodes in read.items():
        if nodes:
            source = narrowed.get(value) or copies[value.name]
            quantized.params[_convert(graph, source, "widened", nodes)] = wide
    graph.journal.clear()
    return quantized


def _convert(graph: Graph, source: Value, word: str, readers: list[Node]) -> Value:
    result = Value(graph.fresh_name(source.name, word), source.dtype, source.shape)
    if readers:
        redirect(graph, source, result, readers)
    graph.add(Node("Identity", (source,), (result,), order=graph.order_near(source.producer)))
    return result


def _narrow(quantized: QuantizedGraph, value: Value, wide: QuantParams) -> Value:
    """Have the tensor written in 16 bits, and return what holds it in 8."""
    graph, producer = quantized.graph, value.producer
    assert producer is not None
    if value.is_output:  # it must keep its name after the conversion
        made = Value(graph.fresh_name(value.name, "wide"), value.dtype, value.shape)
        graph.assign(producer, outputs=tuple(made if v is value else v for v in producer.outputs))
        graph.add(Node("Identity", (made,), (value,), order=graph.order_near(producer)))
        quantized.params[made] = wide
        return value
    readers = [node for node in graph.readers(value) if value in node.inputs]
    narrow = _convert(graph, value, "narrowed", readers)
    quantized.params[narrow], quantized.params[value] = quantized.params[value], wide
    return narrow

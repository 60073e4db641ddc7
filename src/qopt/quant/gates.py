"""Let equalization pass an activation of the form x * gate(x), such as SiLU or HardSwish.

With x' = s x for each channel, s (x * gate(x)) = x' * gate(x' / s). So the gate needs one more
multiplication by a constant, and all else carries the factors on.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qopt.graph.build import Builder
from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.origin import Origin
from qopt.graph.runtime import evaluate
from qopt.graph.spelling import Unbuildable
from qopt.graph.splice import redirect, splice
from qopt.graph.traits import variables
from qopt.qgraph.layers import function_nodes
from qopt.quant.placement import Placement
from qopt.quant.statistics import ChannelStatistics, Statistics
from qopt.targets.judge import Judge

LEVELS = 127  # of the constant, on any chip
_GATES: dict[str, Callable[[Builder, Value], Value]] = {
    "HardSwish": lambda build, x: build.one("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "Swish": lambda build, x: build.one("Sigmoid", x),
}
_SAMPLES = 64


@dataclass(frozen=True, eq=False)
class GatedActivation:
    x: Value
    last: Node  # the product, or the one node that is all of the activation
    first: tuple[Node, ...] = ()  # the gate's nodes that read x

    @property
    def y(self) -> Value:
        return self.last.results[0]


def gated_activations(placement: Placement, statistics: Statistics) -> list[GatedActivation]:
    """Those that the chip still takes with the multiplication put in."""
    graph, found = placement.graph, []
    judge = Judge(graph, placement.target)
    for node in (node for node in placement.nodes if node in placement.layer_of):
        for x in variables(node):
            gated = _gated(graph, node, x) if x in placement.axes and x.producer else None
            if gated and _is_accepted(judge, gated, placement.axes[x], len(statistics[x].low)):
                found.append(gated)
    return found


def _gated(graph: Graph, node: Node, x: Value) -> GatedActivation | None:
    if node.kind in _GATES:
        return None if node.kind == "Swish" and node.attributes else GatedActivation(x, node)
    if node.kind != "Mul" or len(set(variables(node))) != 2:
        return None
    function = function_nodes(graph, x)
    gate = function[: function.index(node)] if node in function else []
    inner = (value for part in gate for value in part.results)
    if not gate or any(v.is_output or not {*gate, node} >= set(graph.readers(v)) for v in inner):
        return None
    return GatedActivation(x, node, tuple(part for part in gate if x in part.reads))


def gate_slopes(x: ChannelStatistics) -> Array:
    """The mean square of x times the gate's slope, which is at most a quarter and soon dies off."""
    return np.asarray(np.minimum(x.power / 16, 0.03))


def _is_accepted(judge: Judge, gated: GatedActivation, axis: int, channels: int) -> bool:
    graph, mark, names = judge.graph, len(judge.graph.journal), set(judge.graph.names)
    try:
        nodes = _insert(graph, gated, axis, np.ones(channels))
        return all(judge.verdict(node).status != "rejected" for node in nodes)
    except Unbuildable:
        return False
    finally:
        graph.undo(mark)
        graph.names = names


def _insert(graph: Graph, gated: GatedActivation, axis: int, factors: Array) -> list[Node]:
    """Returns the activation's nodes as they are now, the multiplication first."""
    x, build = gated.x, Builder(graph, gated.x.name)
    shape = (-1, *[1] * (len(x.shape or ()) - axis - 1))
    plain = build.one("Mul", x, (1 / factors).reshape(shape))
    origin = Origin(("equalize",), (gated.last.label,))
    if gated.first:
        (node,) = build.nodes
        node.order, node.origin = graph.order_near(x.producer), origin
        redirect(graph, x, plain, gated.first)
        graph.add(node)
        nodes = [node, *function_nodes(graph, plain), gated.last]
    else:
        product = build.one("Mul", x, _GATES[gated.last.kind](build, plain))
        splice(graph, gated.last, {gated.y: product}, nodes := build.nodes, origin)
    for node in build.nodes:
        node.name = graph.fresh_name(gated.last.label, f"gate_{node.op}")
    return nodes


def open_gate(
    graph: Graph, gated: GatedActivation, axis: int, factors: Array, statistics: Statistics
) -> list[Value]:
    """Undo these factors for the gate. Returns the new tensors, whose statistics it adds."""
    x, y = statistics[gated.x], statistics[gated.y]
    nodes = _insert(graph, gated, axis, factors)
    plain = nodes[0].results[0]
    statistics[plain] = replace(x, measured_gains=y.gains * gate_slopes(x), limits={})
    if gated.first:
        return [plain]
    samples = np.linspace(x.low, x.high, _SAMPLES, axis=1, dtype=np.float32)
    (values,) = evaluate(nodes[1], [samples], graph.opset) or [samples]
    gate = statistics[nodes[1].results[0]] = ChannelStatistics.empty(len(factors))
    for turn in range(2):
        gate.observe(values, 0, turn)
    gate.measured_gains = y.gains * x.power
    return [plain, nodes[1].results[0]]

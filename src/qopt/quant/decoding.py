"""Find the decoding at a model's end, which integers would ruin and the host can run in float.

Decoding is what follows the last learned layers: reshapes, activations and fixed formulas. It stays
on the chip unless it joins values of very different size, as a detector's boxes and scores, or
feeds a selection such as NMS.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from qopt.graph.core import Array, Graph, Node, Value
from qopt.graph.cost import elements, macs
from qopt.graph.traits import MOVES, POOLS, RESHAPES, SELECTIONS, variables
from qopt.qgraph.weighted import WeightedLayer, weighted_layer
from qopt.quant.insertion import append_to_layer
from qopt.quant.statistics import Statistics
from qopt.targets.scheme import softmax_lengths

_MOST_HOST_SHARE = 0.1  # of the multiply-accumulates, for the fixed formulas
_FEW_WEIGHTS = 4  # distinct sizes: such weights were written by hand or by a rule, and not learned
_MIXED = 8.0  # a ratio of ranges that costs the smaller part three bits
_UNEVEN_CHANNELS = 32.0
_WIDEST_LOG = 3.0  # beyond it, the least input of a Log has under 13 of 256 steps
_LONGEST_SOFTMAX, _FEWEST_PLACES = 256, 8
_PROBABILITIES = ("Sigmoid", "HardSigmoid", "Softmax")


def decoding_nodes(graph: Graph, statistics: Statistics) -> set[Node]:
    """The nodes to leave in float. With empty `statistics` only the graph's structure counts."""
    nodes, ending = graph.ordered(), set[Node]()
    for node in reversed(nodes):
        if not _is_learned(graph, node) and ending.issuperset(graph.consumers(node)):
            ending.add(node)
    computed = _closure((n for n in nodes if n not in ending), graph.consumers)

    def earlier(node: Node) -> list[Node]:
        return [p for p in graph.producers(node) if p in ending and not _ends_a_layer(p, ending)]

    ruined = [node for node in ending & computed if _is_ruined_by_integers(node, statistics)]
    # In a long Softmax at each of many places, as over an alphabet, close calls become ties.
    lengths = softmax_lengths(graph)
    long = (
        v.producer
        for v, n in lengths.items()
        if _LONGEST_SOFTMAX < n < elements(v) // _FEWEST_PLACES
    )
    ruined += [node for node in long if node in ending & computed and node]
    decoding = _closure(_closure(ruined, earlier), graph.consumers)
    if sum(map(macs, decoding)) > _MOST_HOST_SHARE * sum(map(macs, nodes)):
        decoding = set()
    return decoding | {part for node in nodes for part in _log_of_probabilities(node)}


def _closure(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set[Node](), list(start)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += step(node)
    return found


def _is_learned(graph: Graph, node: Node) -> bool:
    layer = weighted_layer(graph, node)
    if layer is None:
        return bool(macs(node)) and any(value.const is not None for value in node.reads)
    groups, outputs, _, _ = layer.weights.shape
    # One sum over a Softmax's shares is their expected value, as in a YOLO's box bins.
    if groups * outputs == 1 and _maker(layer.x) == "Softmax":
        return False
    sizes = np.abs(layer.weights.flat[:4096])
    return len(np.unique(sizes[sizes > 0])) > _FEW_WEIGHTS


def _ends_a_layer(node: Node, ending: set[Node]) -> bool:
    """A pool, or the bias and activation that the chip fuses into a learned layer."""
    first = variables(node)[0].producer if len(variables(node)) == 1 else None
    follows_layer = first is not None and first not in ending
    is_bias = node.kind == "Add" and first is not None and first.kind == "MatMul"
    is_row = is_bias and all(elements(v) in (v.shape or ())[-1:] for v in node.reads if v.is_weight)
    return node.kind in POOLS or (follows_layer and (node.kind in ("Relu", "Clip") or is_row))


def _before_moves(value: Value) -> Value:
    while value.producer is not None and value.producer.kind in MOVES:
        value = value.producer.reads[0]
    return value


def _maker(value: Value) -> str:
    """The operator that computed the tensor's values."""
    node = _before_moves(value).producer
    return node.kind if node else ""


def _peak(value: Value, statistics: Statistics) -> float:
    if value.const is not None:
        return float(np.abs(value.const).max(initial=0))
    if value not in statistics:
        return 0.0
    low, high = statistics[value].extremes
    return max(-float(low.min()), float(high.max()))


def _is_ruined_by_integers(node: Node, statistics: Statistics) -> bool:
    parts, result = variables(node), node.results[0]
    peaks = [peak for value in parts if (peak := _peak(value, statistics))]
    if node.kind in SELECTIONS:
        # A chip takes the ArgMax of a map of classes well, and far faster than the host.
        return bool(parts) and not (node.kind.startswith("Arg") and result.is_output)
    if result in statistics and statistics[result].broken:
        return True
    if node.kind == "Concat" and len(parts) > 1:
        kinds = {_maker(value) in _PROBABILITIES for value in parts}
        if len(kinds) > 1 or _joins_levels(parts):
            return True
    if node.kind == "Mul" and len(parts) == 1:
        constants = (value.const for value in node.reads if value.const is not None)
        sizes = (np.unique(np.abs(constant[constant != 0])) for constant in constants)
        return any(0 < len(s) <= _FEW_WEIGHTS and s[-1] >= _MIXED * s[0] for s in sizes)
    if node.kind in ("Concat", "Where") or (node.kind in ("Add", "Sub") and len(parts) == 1):
        return bool(peaks) and _peak(result, statistics) >= _MIXED * min(peaks)
    if node.kind == "Log" and result in statistics:
        return float(statistics[result].high.max() - statistics[result].low.min()) > _WIDEST_LOG
    return False


def _joins_levels(parts: list[Value]) -> bool:
    """Whether the parts are feature maps of different sizes, each flattened into a list."""

    def map_size(value: Value) -> tuple[object, ...] | None:
        flattened = False
        while (node := value.producer) and not macs(node) and (inputs := variables(node)):
            flattened |= node.kind in RESHAPES
            value = inputs[0]
        is_map = flattened and node is not None and node.kind == "Conv"
        return tuple((value.shape or ())[2:]) if is_map else None

    sizes = set(map(map_size, parts))
    return len(sizes) > 1 and None not in sizes


def _log_of_probabilities(node: Node) -> list[Node]:
    """A Log with all from the probabilities on: small ones round to 0, wherever they are."""
    chain = [node] if node.kind == "Log" else []
    while chain and len(inputs := variables(chain[-1])) == 1 and (first := inputs[0].producer):
        chain.append(first)
        if first.kind in ("Softmax", "Sigmoid"):
            return chain
        if first.kind not in MOVES | {"Add", "Clip", "Max", "Sub"}:
            break
    return []


def even_out_channels(graph: Graph, statistics: Statistics, axes: Mapping[Value, int]) -> set[Node]:
    """Bring the channels of a last layer to one size if they differ greatly, and undo that after.

    They differ where an exporter has folded a decoding's scales into the weights. Returns the
    nodes from each new multiplication on, which the host must run.
    """
    host = set[Node]()
    for layer in filter(None, (weighted_layer(graph, node) for node in graph.ordered())):
        if axes.get(layer.y) != layer.axis or axes.get(layer.node.results[0]) != layer.axis:
            continue
        sizes = np.sqrt(statistics[layer.y].power)
        if not sizes.any() or sizes.max() < _UNEVEN_CHANNELS * sizes[sizes > 0].min():
            continue
        later = _closure(graph.readers(layer.y), graph.consumers)
        if all(node.kind in MOVES | {"Concat"} and node.kind not in POOLS for node in later):
            octaves = np.log2(sizes.max() / np.where(sizes > 0, sizes, sizes.max())).astype(
                np.int32
            )
            host |= {_raise_channels(graph, layer, octaves, statistics), *later}
    graph.journal.clear()
    return host


def _raise_channels(
    graph: Graph, layer: WeightedLayer, octaves: Array, statistics: Statistics
) -> Node:
    """Returns the multiplication that brings them down again, into the layer's old result."""
    factors = np.exp2(octaves).reshape(layer.weights.shape[:2])
    layer.replace(graph, layer.weights * factors[:, :, None, None], layer.bias * factors)
    if layer.adder:
        sums = layer.node.results[0]
        statistics[sums] = statistics[sums].doubled(octaves)
        graph.assign(sums, name=graph.fresh_name(sums.name, "evened"))
    node = append_to_layer(graph, layer, "Mul", 1 / factors, ("evened", "rescale"))
    seen = statistics[node.reads[0]] = statistics[node.results[0]].doubled(octaves)
    # The loud channels hid what noise costs in the quiet ones.
    power = np.where(seen.power > 0, seen.power, seen.power.max())
    seen.measured_gains = np.maximum(seen.gains, np.mean(seen.gains * seen.power) / power)
    return node

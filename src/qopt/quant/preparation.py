"""Change a float graph, exactly, into the one that suits integers best."""

from dataclasses import dataclass, replace

from qopt.errors import some_names
from qopt.graph.core import Graph, Node
from qopt.graph.info import EqualizationRecord
from qopt.quant.decoding import decoding_nodes, even_out_channels
from qopt.quant.equalize import equalize
from qopt.quant.flat_tails import mark_flat_tails
from qopt.quant.masks import Masks
from qopt.quant.placement import Placement, ScaleGroup
from qopt.quant.statistics import Statistics
from qopt.quant.widths import Widths


@dataclass(frozen=True)
class Prepared:
    widths: Widths
    statistics: Statistics
    asked: dict[ScaleGroup, str]
    host: list[Node]  # that the chip would take, and integers would ruin
    factors: dict[str, EqualizationRecord]
    gates: int
    notes: list[str]

    @property
    def graph(self) -> Graph:
        return self.widths.placement.graph


def prepare(
    first: Placement,
    calibrated: Statistics,
    precision: dict[str, str],
    *,
    decode_on_npu: bool,
    equalizes: bool,
    skips_tails: bool,
) -> Prepared:
    """Changes the graph of `first`, and leaves the statistics as they are."""
    graph, statistics = first.graph, dict(calibrated)
    masked, host = Masks(graph).soften(statistics)
    if not decode_on_npu:
        host |= decoding_nodes(graph, statistics)
        host |= even_out_channels(graph, statistics, first.axes)
    names = frozenset(value.name for node in host for value in node.results)
    target = replace(first.target, on_host=first.target.on_host | names)
    placement = Placement(graph, target, masked)
    if not placement.groups:  # the model is all decoding, and there is nothing else to quantize
        placement, host = Placement(graph, first.target, masked), set()
    in_float = {n for node in host for n in (node.name, *(v.name for v in node.results))}
    named = [name for name in precision if name and name in in_float]
    notes = [f"{some_names(named)} stays in float on the host, with the decoding"] if named else []
    precision = {name: kind for name, kind in precision.items() if name not in named}
    if skips_tails:
        mark_flat_tails(graph, statistics, list(statistics))

    widths, factors, gates = _widths(placement, statistics), dict[str, EqualizationRecord](), 0
    if equalizes:
        # A gate's nodes are replaced when it is opened, and the user's names must stay.
        fixed = {group for name in precision if name for group in widths.asked({name: "int8"})}
        bits = widths.bits(widths.asked(precision))
        factors, gates = equalize(placement, statistics, bits, fixed)
        widths = _widths(Placement(graph, placement.target, masked), statistics)
    on_host = [n for n in graph.ordered() if n in host and (n in first.layer_of or n.origin)]
    return Prepared(widths, statistics, widths.asked(precision), on_host, factors, gates, notes)


def _widths(placement: Placement, statistics: Statistics) -> Widths:
    widths = Widths(placement)
    widths.keep_saturating_softmaxes_narrow(statistics)
    return widths

"""Choose the tensors to widen to 16 bits: those that remove the most noise for their cost."""

from collections.abc import Callable, Collection, Mapping
from typing import Generic, Protocol, TypeVar

from qopt.errors import QoptError
from qopt.qgraph.layers import FusedLayer
from qopt.qgraph.weighted import WeightedLayer
from qopt.quant.noise import Cause
from qopt.quant.placement import ScaleGroup
from qopt.quant.quality import worst
from qopt.quant.reports import CurvePoint, OutputQuality
from qopt.quant.widths import INT16, Widths

Asked = dict[ScaleGroup, str]
_NEGLIGIBLE = 0.02  # of the noise that stays: a tenth of a decibel
_CURVE_POINTS = 4
_MOST_REFITS = 3


class Measured(Protocol):
    outputs: list[OutputQuality]


Built = TypeVar("Built", bound=Measured)


def open_causes(widths: Widths, asked: Asked) -> list[Cause]:
    """The groups that the search may widen, and the layers whose weights would widen with them."""
    placement = widths.placement
    settled = {other for group in asked for other in widths.block_of[group]} | widths.narrow
    free = [group for group in placement.groups if group not in settled]
    wide = widths.widened([group for group, kind in asked.items() if kind == INT16])
    ends = {layer: placement.ends(placement.layer_of[layer.node]) for layer in placement.weighted}
    layers = [
        la
        for la in placement.weighted
        if wide.isdisjoint(ends[la]) and not settled.issuperset(ends[la])
    ]
    return [*free, *(layers if placement.scheme.wide_weights else ())]


def best_order(
    widths: Widths, asked: Asked, noises: Mapping[Cause, float], share: float
) -> dict[ScaleGroup, float]:
    """One group of each block to widen, in order, with the noise that goes with it."""
    placement = widths.placement
    wide = widths.widened([group for group, kind in asked.items() if kind == INT16])
    wide_layers = {
        fused for fused in placement.layers if not wide.isdisjoint(placement.ends(fused))
    }
    blocks = {
        max(widths.block_of[s], key=noises.__getitem__): None
        for s in noises
        if isinstance(s, ScaleGroup)
    }
    lead_of = {group: lead for lead in blocks for group in widths.block_of[lead]}
    layers: dict[ScaleGroup, dict[FusedLayer, None]] = {lead: {} for lead in blocks}
    for fused in placement.layers:
        for group in (group for group in placement.ends(fused) if group in lead_of):
            layers[lead_of[group]][fused] = None
    of_weights = {
        placement.layer_of[c.node]: noise
        for c, noise in noises.items()
        if isinstance(c, WeightedLayer)
    }

    held = widths.held_wide(wide_layers, wide)

    def terms(lead: ScaleGroup) -> tuple[float, float, float]:
        new, block = (
            [fused for fused in layers[lead] if fused not in wide_layers],
            widths.block_of[lead],
        )
        gain = sum(noises[group] for group in block) + sum(
            of_weights.get(fused, 0) for fused in new
        )
        return gain, *widths.shares(new, [v for v in widths.held_wide(new, block) if v not in held])

    offers = {lead: terms(lead) for lead in blocks}
    mac_share, tensor_share = widths.shares(wide_layers, held)
    order = {}
    while offers:
        lead = max(offers, key=lambda group: offers[group][0] / (sum(offers[group][1:]) + 1e-9))
        del offers[lead]
        gain, more_macs, more_tensors = terms(lead)
        if max(mac_share + more_macs, tensor_share + more_tensors) <= share + 1e-9:
            order[lead] = gain
            mac_share, tensor_share = mac_share + more_macs, tensor_share + more_tensors
            held.update(widths.held_wide(layers[lead], widths.block_of[lead]))
            wide_layers.update(layers[lead])
            near = {lead_of.get(group) for fused in layers[lead] for group in placement.ends(fused)}
            offers.update({other: terms(other) for other in near if other and other in offers})
    return order


class Search(Generic[Built]):
    """Tries prefixes of an order. `build` refits the weights if its second argument says so."""

    def __init__(
        self,
        widths: Widths,
        asked: Asked,
        order: dict[ScaleGroup, float],
        build: Callable[[Asked, bool], Built],
    ) -> None:
        self._widths, self._asked, self._order, self._build = widths, asked, order, build
        self._tried: dict[int, list[OutputQuality]] = {}

    def chosen(self, count: int) -> Asked:
        return self._asked | dict.fromkeys(list(self._order)[:count], INT16)

    def outputs(self, count: int) -> list[OutputQuality]:
        if count not in self._tried:
            self._tried[count] = self._build(self.chosen(count), False).outputs
        return self._tried[count]

    def worthwhile(self) -> int:
        """All, but for the last ones that together gain next to nothing."""
        count, gains = len(self._order), list(self._order.values())
        stays = sum(10 ** (-(q.sqnr_db or 0) / 10) for q in self.outputs(count) if _counts(q))
        while count and sum(gains[count - 1 :]) <= _NEGLIGIBLE * stays:
            count -= 1
        for point in range(_CURVE_POINTS):
            self.outputs(count * point**2 // _CURVE_POINTS**2)
        return count

    def reaching(self, goal: float) -> int:
        """The fewest that reach the goal; if it cannot be reached, those that are worthwhile."""
        if worst(self.outputs(0)) is None:
            raise QoptError(
                "--min-sqnr needs an output in float, and the model has none", "use --max-16bit"
            )
        low, high = -1, 0 if _reaches(self.outputs(0), goal) else len(self._order)
        if not _reaches(self.outputs(high), goal):
            return self.worthwhile()
        low = 0 if high else low
        while high - low > 1:
            # Most goals need few tensors, so the range is halved by ratio while it is wide.
            middle = (
                (low + high) // 2
                if high < 4 * low
                else max(round(((low + 1) * high) ** 0.5), low + 1)
            )
            middle = min(middle, high - 1)
            low, high = (low, middle) if _reaches(self.outputs(middle), goal) else (middle, high)
        return high

    def refitted(self, count: int, goal: float) -> tuple[int, Built]:
        """Better weights may reach the goal with fewer tensors; worse ones are not taken."""
        best = count, self._build(self.chosen(count), True)
        if not _reaches(best[1].outputs, goal):
            return (
                (count, self._build(self.chosen(count), False))
                if _reaches(self.outputs(count), goal)
                else best
            )
        low = -1
        for _ in range(_MOST_REFITS):
            if (middle := 0 if low < 0 else (low + best[0]) // 2) in (low, best[0]):
                break
            built = self._build(self.chosen(middle), True)
            low, best = (low, (middle, built)) if _reaches(built.outputs, goal) else (middle, best)
        return best

    def curve(self) -> list[CurvePoint]:
        points = (
            (self._widths.describe(self.chosen(n), []), self._tried[n]) for n in sorted(self._tried)
        )
        return [
            CurvePoint(
                mac_share=wide.mac_share, tensor_share=wide.tensor_share, sqnr_db=worst(outputs)
            )
            for wide, outputs in points
            if outputs
        ]


def _counts(output: OutputQuality) -> bool:
    return output.sqnr_db is not None and not output.after_selection


def _reaches(outputs: list[OutputQuality], goal: float) -> bool:
    found = worst(outputs)
    return found is not None and found >= goal


def left_out(
    widths: Widths, noises: Mapping[Cause, float], order: Collection[ScaleGroup]
) -> list[str]:
    """A note, if the limit keeps the search from what makes most of the noise."""
    wide = widths.widened(order)
    for group, noise in noises.items():
        if isinstance(group, ScaleGroup) and group not in wide and noise > sum(noises.values()) / 2:
            needs = widths.describe({group: INT16}, [])
            share = max(needs.mac_share, needs.tensor_share)
            return [
                f"{group.name!r} makes most of the noise, and alone needs a share of {share:.1%}"
            ]
    return []

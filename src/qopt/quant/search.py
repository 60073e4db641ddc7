"""Choose the tensors to widen to 16 bits: those that remove the most noise for their cost."""

from collections.abc import Callable, Collection, Mapping
from typing import Generic, Protocol, TypeVar

from qopt.errors import QoptError
from qopt.quant.layers import Layer
from qopt.quant.noise import Cause
from qopt.quant.quality import worst
from qopt.quant.reports import CurvePoint, OutputQuality
from qopt.quant.sites import Site, Unit
from qopt.quant.widths import INT16, Widths

Asked = dict[Site, str]
_NEGLIGIBLE = 0.02  # of the noise that stays: a tenth of a decibel
_CURVE_POINTS = 4
_MOST_REFITS = 3


class Measured(Protocol):
    outputs: list[OutputQuality]


Built = TypeVar("Built", bound=Measured)


def open_causes(widths: Widths, asked: Asked) -> list[Cause]:
    """The sites that the search may widen, and the layers whose weights would widen with them."""
    sites = widths.sites
    settled = {other for site in asked for other in widths.block_of[site]} | widths.narrow
    free = [site for site in sites.all if site not in settled]
    wide = widths.widened([site for site, kind in asked.items() if kind == INT16])
    ends = {layer: sites.ends(sites.unit_of[layer.node]) for layer in sites.layers}
    layers = [
        la for la in sites.layers if wide.isdisjoint(ends[la]) and not settled.issuperset(ends[la])
    ]
    return [*free, *(layers if sites.scheme.wide_weights else ())]


def best_order(
    widths: Widths, asked: Asked, noises: Mapping[Cause, float], share: float
) -> dict[Site, float]:
    """One site of each block to widen, in order, with the noise that goes with it."""
    sites = widths.sites
    wide = widths.widened([site for site, kind in asked.items() if kind == INT16])
    wide_units = {unit for unit in sites.units if not wide.isdisjoint(sites.ends(unit))}
    blocks = {
        max(widths.block_of[s], key=noises.__getitem__): None for s in noises if isinstance(s, Site)
    }
    lead_of = {site: lead for lead in blocks for site in widths.block_of[lead]}
    units: dict[Site, dict[Unit, None]] = {lead: {} for lead in blocks}
    for unit in sites.units:
        for site in (site for site in sites.ends(unit) if site in lead_of):
            units[lead_of[site]][unit] = None
    of_weights = {
        sites.unit_of[c.node]: noise for c, noise in noises.items() if isinstance(c, Layer)
    }

    held = widths.held_wide(wide_units, wide)

    def terms(lead: Site) -> tuple[float, float, float]:
        new, block = [unit for unit in units[lead] if unit not in wide_units], widths.block_of[lead]
        gain = sum(noises[site] for site in block) + sum(of_weights.get(unit, 0) for unit in new)
        return gain, *widths.shares(new, [v for v in widths.held_wide(new, block) if v not in held])

    offers = {lead: terms(lead) for lead in blocks}
    mac_share, tensor_share = widths.shares(wide_units, held)
    order = {}
    while offers:
        lead = max(offers, key=lambda site: offers[site][0] / (sum(offers[site][1:]) + 1e-9))
        del offers[lead]
        gain, more_macs, more_tensors = terms(lead)
        if max(mac_share + more_macs, tensor_share + more_tensors) <= share + 1e-9:
            order[lead] = gain
            mac_share, tensor_share = mac_share + more_macs, tensor_share + more_tensors
            held.update(widths.held_wide(units[lead], widths.block_of[lead]))
            wide_units.update(units[lead])
            near = {lead_of.get(site) for unit in units[lead] for site in sites.ends(unit)}
            offers.update({other: terms(other) for other in near if other and other in offers})
    return order


class Search(Generic[Built]):
    """Tries prefixes of an order. `build` refits the weights if its second argument says so."""

    def __init__(
        self,
        widths: Widths,
        asked: Asked,
        order: dict[Site, float],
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


def left_out(widths: Widths, noises: Mapping[Cause, float], order: Collection[Site]) -> list[str]:
    """A note, if the limit keeps the search from what makes most of the noise."""
    wide = widths.widened(order)
    for site, noise in noises.items():
        if isinstance(site, Site) and site not in wide and noise > sum(noises.values()) / 2:
            needs = widths.describe({site: INT16}, [])
            share = max(needs.mac_share, needs.tensor_share)
            return [
                f"{site.name!r} makes most of the noise, and alone needs a share of {share:.1%}"
            ]
    return []

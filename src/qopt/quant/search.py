"""Choose the tensors to widen to 16 bits: those that remove the most noise for their cost."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from networkx.utils import UnionFind

from qopt.graph.core import Value
from qopt.qgraph.layers import FusedLayer
from qopt.qgraph.weighted import WeightedLayer
from qopt.quant.cost import Costs
from qopt.quant.noise import Cause
from qopt.quant.placement import ScaleGroup
from qopt.quant.quality import Quality
from qopt.quant.reports import CurvePoint
from qopt.quant.widths import INT16, Widths
from qopt.targets.scheme import lists

Asked = dict[ScaleGroup, str]
Goal = Callable[[Quality, float], bool]  # is also told the share of the work in 16 bits
_NEGLIGIBLE = 0.02  # of the noise that stays: a tenth of a decibel
_FAINTEST = 1e-3  # of the noise in 8 bits: 16 bits leave some too
_FIRST_COST, _CLOSE_COST = 0.025, 0.25  # of widening everything; and of the cost reached so far
_SHIFTED = 1.2  # the noise that a step up to twice too large adds, on average
_LEAP = 0.05  # of the work, in one step
_CURVE_POINTS = 4


@dataclass(frozen=True)
class Upgrade:
    """A block to widen, with what it and all the steps before it gain and cost."""

    groups: list[ScaleGroup]
    noise: float
    cost: float


def _blocks(widths: Widths, asked: Asked, noises: Mapping[Cause, float]) -> list[list[ScaleGroup]]:
    """The groups that are open to the search and widen together, each block's noisiest first."""
    placement = widths.placement
    settled = {other for group in asked for other in widths.block_of[group]} | widths.narrow
    free = [group for group in placement.groups if group not in settled]
    joined = UnionFind(free)
    for group in free:
        joined.union(group, widths.block_of[group][0])
    # Where two such layers meet, one of them must change the width, or none could be widened alone.
    poor = [la for la in placement.layers if lists(placement.scheme.changes_width_poorly, la.kind)]

    def blocks_of(values: Iterable[Value]) -> set[ScaleGroup]:
        return {
            widths.block_of[placement.group_of[v]][0] for v in values if v in placement.group_of
        }

    made = blocks_of(value for layer in poor for value in layer.results)
    for layer in poor:
        if made.isdisjoint(blocks_of(layer.inputs)):
            joined.union(*(end for end in placement.ends(layer) if end not in settled))
    blocks: dict[ScaleGroup, list[ScaleGroup]] = {}
    for group in sorted(free, key=lambda group: -noises[group]):
        blocks.setdefault(joined[group], []).append(group)
    return list(blocks.values())


def best_order(
    widths: Widths, asked: Asked, noises: Mapping[Cause, float], share: float
) -> list[Upgrade]:
    """Within this share of the multiply-accumulates and of the tensors."""
    placement, costs = widths.placement, Costs(widths.placement)
    blocks = {block[0]: block for block in _blocks(widths, asked, noises)}
    lead_of = {group: lead for lead, block in blocks.items() for group in block}
    layers: dict[ScaleGroup, dict[FusedLayer, None]] = {lead: {} for lead in blocks}
    for fused in placement.layers:
        for group in (group for group in placement.ends(fused) if group in lead_of):
            layers[lead_of[group]][fused] = None
    of_weights = {
        placement.layer_of[cause.node]: noise
        for cause, noise in noises.items()
        if isinstance(cause, WeightedLayer) and placement.scheme.wide_weights
    }
    wide = widths.widened([group for group, kind in asked.items() if kind == INT16])
    wide_layers = {la for la in placement.layers if not wide.isdisjoint(placement.ends(la))}
    held = widths.held_wide(wide_layers, wide)

    shifting = placement.scheme.shifts_only + placement.scheme.changes_width_poorly

    def narrowed(among: Iterable[FusedLayer]) -> set[ScaleGroup]:
        """The results that are left with whatever 8-bit step a shift of 16 bits gives."""
        ends = (placement.ends(fused)[-1] for fused in among if lists(shifting, fused.kind))
        return set(ends) - wide

    def terms(lead: ScaleGroup) -> tuple[list[FusedLayer], float, float]:
        new = [fused for fused in layers[lead] if fused not in wide_layers]
        block = set(blocks[lead])
        gain = sum(noises[group] for group in blocks[lead])
        gain += sum(of_weights.get(fused, 0) for fused in new)
        spared = narrowed(fused for fused in layers[lead] if fused in wide_layers) & block
        gain += _SHIFTED * math.fsum(noises[group] for group in spared)
        gain -= _SHIFTED * math.fsum(noises.get(group, 0) for group in narrowed(new) - block)
        return new, gain, costs.of_widening(new)

    offers = {lead: terms(lead) for lead in layers}
    order, noise, cost = list[Upgrade](), 0.0, 0.0
    while offers:
        lead = max(offers, key=lambda group: offers[group][1] / (offers[group][2] + 1e-9))
        new, gain, price = offers.pop(lead)
        if share < 1:
            more_held = held | widths.held_wide(new, blocks[lead])
            if max(widths.shares([*wide_layers, *new], more_held)) > share + 1e-9:
                continue
            held = more_held
        noise, cost = noise + gain, cost + price
        # Of the groups that the chip keeps at one width, one stands for all.
        named = {widths.block_of[group][0]: group for group in reversed(blocks[lead])}
        order.append(Upgrade([*reversed(named.values())], noise, cost))
        wide_layers.update(new)
        wide.update(blocks[lead])
        near = {lead_of.get(group) for fused in layers[lead] for group in placement.ends(fused)}
        offers.update({other: terms(other) for other in near if other and other in offers})
    return order


class Search:
    """Tries the first so many steps of an order."""

    def __init__(
        self,
        widths: Widths,
        asked: Asked,
        order: list[Upgrade],
        measure: Callable[[Asked], Quality],
    ) -> None:
        self._widths, self._asked, self._measure = widths, asked, measure
        self._groups = [step.groups for step in order]
        self._noises = [0.0, *(step.noise for step in order)]
        self._costs = [0.0, *(step.cost for step in order)]
        self._tried: dict[int, Quality] = {}
        self.most = len(order)

    def chosen(self, count: int) -> Asked:
        return self._asked | {group: INT16 for own in self._groups[:count] for group in own}

    def quality(self, count: int) -> Quality:
        if count not in self._tried:
            self._tried[count] = self._measure(self.chosen(count))
        return self._tried[count]

    def worthwhile(self, all_noise: float) -> int:
        """All, but for the last ones that together gain next to nothing."""
        removed = max(self._noises)
        least = removed - _NEGLIGIBLE * max(all_noise - removed, _FAINTEST * all_noise)
        return next(count for count, noise in enumerate(self._noises) if noise >= least)

    def draw_curve(self, count: int) -> None:
        for point in range(_CURVE_POINTS + 1):
            self.quality(count * point**2 // _CURVE_POINTS**2)

    def reaching(self, goal: Goal) -> int | None:
        """About the fewest that reach the goal, if any do."""
        low = -1
        for high in self.growing(0, 2):
            if self._reaches(goal, high):
                break
            low = high
        else:
            return None
        while low >= 0 and high - low > 1 and not self._are_close(low, high):
            middle = self._within((self._costs[low] + self._costs[high]) / 2)
            middle = min(max(middle, low + 1), high - 1)
            low, high = (low, middle) if self._reaches(goal, middle) else (middle, high)
        # A leap is only taken if the goal asks for it at that price too.
        is_leap = low >= 0 and self._share(high) - self._share(low) > _LEAP
        return low if is_leap and goal(self.quality(low), self._share(high)) else high

    def _reaches(self, goal: Goal, count: int) -> bool:
        return goal(self.quality(count), self._share(count))

    def _share(self, count: int) -> float:
        return self._widths.describe(self.chosen(count), []).mac_share

    def growing(self, count: int, factor: float) -> Iterator[int]:
        """Counts from this one on, each of which costs about `factor` times as much as the last."""
        cost = max(_FIRST_COST * self._costs[-1], factor * self._costs[count])
        yield count
        while count < self.most:
            if (more := self._within(cost)) > count:
                yield (count := more)
            cost *= factor

    def _within(self, cost: float) -> int:
        return bisect_right(self._costs, cost) - 1

    def _are_close(self, low: int, high: int) -> bool:
        gap = self._costs[high] - self._costs[low]
        return gap <= _CLOSE_COST * min(self._costs[high], 8 * _FIRST_COST * self._costs[-1])

    def curve(self) -> list[CurvePoint]:
        points = []
        for count, quality in sorted(self._tried.items()):
            wide = self._widths.describe(self.chosen(count), [])
            points.append(
                CurvePoint(
                    mac_share=wide.mac_share,
                    tensor_share=wide.tensor_share,
                    sqnr_db=quality.worst_db,
                    kept=quality.score.kept if quality.score else None,
                )
            )
        return points if len(points) > 1 else []


def left_out(widths: Widths, noises: Mapping[Cause, float], order: list[Upgrade]) -> list[str]:
    """A note, if the limit keeps the search from what makes most of the noise."""
    wide = widths.widened([group for step in order for group in step.groups])
    half = sum(noises.values()) / 2
    for group, noise in noises.items():
        if isinstance(group, ScaleGroup) and group not in wide | widths.narrow and noise > half:
            needs = widths.describe({group: INT16}, [])
            share = max(needs.mac_share, needs.tensor_share)
            return [
                f"{group.name!r} makes most of the noise, and alone needs a share of {share:.1%}"
            ]
    return []

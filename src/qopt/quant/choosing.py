"""Choose a prepared model's weights and widths, by what they do to its answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from qopt.data.dataset import Dataset
from qopt.errors import QoptError, some_names
from qopt.options import Progress
from qopt.qgraph.weighted import WeightedLayer
from qopt.quant import refit
from qopt.quant.assembly import assemble
from qopt.quant.goals import Goals
from qopt.quant.heap import release_freed
from qopt.quant.noise import noises
from qopt.quant.plan import Basis, Plan
from qopt.quant.preparation import Prepared
from qopt.quant.quality import FloatReference, Quality
from qopt.quant.reports import CurvePoint
from qopt.quant.search import Asked, Search, best_order, left_out
from qopt.quant.widths import INT16

_WORTH_FITTING = 0.1  # the weights' share of the noise
_AFTER_A_MISS = 1.4  # times the cost; a miss on the held-back inputs is mostly narrow
_FAR = 4  # times the permitted loss
_NEAR_BEST = 1.15  # times the least loss that any widths give


@dataclass(frozen=True)
class Trials:
    """The inputs to fit and search on, and those that only the result is judged on."""

    fitting: Dataset
    search: FloatReference
    held_back: FloatReference | None


@dataclass
class Choice:
    plan: Plan
    asked: Asked
    quality: Quality | None = None
    curve: list[CurvePoint] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Chooser:
    """`share` bounds what may be widened. Without `trials`, nothing can be measured."""

    def __init__(
        self,
        prepared: Prepared,
        basis: Basis,
        goals: Goals,
        share: float,
        trials: Trials | None,
        progress: Progress,
    ) -> None:
        self._widths, self._asked, self._basis = prepared.widths, prepared.asked, basis
        self._goals, self._share, self._trials, self._progress = goals, share, trials, progress
        self._notes: list[str] = []
        self._known: dict[tuple[FloatReference, frozenset[object], bool], Quality] = {}
        # A vendor's tool that rounds the weights again leaves nothing of our fitting.
        self._fit_counts = basis.placement.scheme.keeps_rounding

    def choose(self, refits: bool | None) -> Choice:
        """With `refits` None, the weights are fitted if the goals need that."""
        trials, goals = self._trials, self._goals
        may_fit = refits is None and self._fit_counts and goals.are_set
        if trials and (refits or (may_fit and self._is_worth_fitting(trials))):
            self._fit(trials)
        asked, curve = self._searched()
        if trials and may_fit and not self._basis.fitted and not self._is_met(trials, asked):
            self._fit(trials)
            asked, curve = self._searched()
        if not trials:
            return Choice(self._plan(asked), asked, notes=self._notes)
        judge = trials.held_back or trials.search
        if self._basis.fitted:
            with_fit, without = (self._measure(judge, asked, fits) for fits in (True, False))
            if _rank(without, goals) > _rank(with_fit, goals):
                self._basis.fitted = {}
                self._notes.append(
                    "fitting the weights to the data did not help, so they were only rounded"
                )
            elif not self._fit_counts:
                self._notes.append(
                    "the vendor's tool rounds the weights itself, so the figures leave out what "
                    "fitting them gains in the QDQ file"
                )
        quality = self._measure(judge, asked)
        return Choice(self._plan(asked), asked, quality, curve, self._notes)

    def repeat(self, widened: Sequence[str], fits: bool) -> Choice:
        """Take what an earlier search chose, and only measure it."""
        groups = {value.name: group for value, group in self._basis.placement.group_of.items()}
        if missing := [name for name in widened if name not in groups]:
            raise QoptError(
                f"--chosen-16bit names {some_names(missing)}, which the model no longer has "
                "among its quantized tensors",
                "leave out chosen-16bit and chosen-weights, so that qopt searches again",
            )
        trials, asked = self._trials, self._asked | {groups[name]: INT16 for name in widened}
        if trials and fits:
            self._fit(trials)
        quality = self._measure(trials.held_back or trials.search, asked) if trials else None
        notes = ["the search was skipped, since the recipe or --chosen-* gave its result"]
        return Choice(self._plan(asked), asked, quality, notes=notes)

    def _is_worth_fitting(self, trials: Trials) -> bool:
        quality = self._measure(trials.search, self._asked)
        if self._goals.aims_at(quality):
            return False
        found = noises(self._plan(self._asked), self._basis.statistics)
        of_weights = sum(n for cause, n in found.items() if isinstance(cause, WeightedLayer))
        share = of_weights / (sum(found.values()) or 1)
        # Where 16-bit layers keep their 8-bit weights, nothing else removes this part of the loss,
        # which may fall as slowly as the noise's amplitude.
        is_lasting = not self._basis.placement.scheme.wide_weights
        lasting = is_lasting * share**0.5 * (1 - quality.kept)
        return share >= _WORTH_FITTING or lasting > (1 - (self._goals.keep or 0)) / 2

    def _fit(self, trials: Trials) -> None:
        tick = partial(self._progress, "fitting layer")
        self._basis.fitted = refit.refit(self._plan(self._asked), trials.fitting, tick)
        self._notes.clear()  # of an earlier search

    def _is_met(self, trials: Trials, asked: Asked) -> bool:
        return self._goals.are_met(self._measure(trials.held_back or trials.search, asked))

    def _plan(self, asked: Asked, fits: bool = True) -> Plan:
        basis = self._basis if fits else replace(self._basis, fitted={})
        return Plan(basis, self._widths.bits(asked))

    def _measure(self, on: FloatReference, asked: Asked, fits: bool | None = None) -> Quality:
        fits = bool(self._basis.fitted) and (self._fit_counts if fits is None else fits)
        if (key := (on, frozenset(asked.items()), fits)) not in self._known:
            self._progress("measuring the score", len(self._known) + 1, None)
            quantized = assemble(self._plan(asked, fits))
            self._known[key] = on.measure(quantized, self._basis.placement.target)
            release_freed()
        return self._known[key]

    def _searched(self) -> tuple[Asked, list[CurvePoint]]:
        trials, goals, widths = self._trials, self._goals, self._widths
        if not self._share or (trials and goals.are_set and self._is_enough(trials, self._asked)):
            return self._asked, []
        found = noises(self._plan(self._asked, self._fit_counts), self._basis.statistics)
        order = best_order(widths, self._asked, found, self._share)
        if self._share < 1:
            self._notes += left_out(widths, found, order)
        measure = partial(self._measure, trials.search) if trials else _unmeasured
        search = Search(widths, self._asked, order, measure)
        if trials and goals.are_set:
            count = self._reaching(search, trials)
        else:
            count = search.worthwhile(sum(found.values()))
            if trials:
                search.draw_curve(count)
        return search.chosen(count), search.curve()

    def _is_enough(self, trials: Trials, asked: Asked) -> bool:
        quality = self._measure(trials.search, asked)
        if self._goals.min_sqnr is not None and quality.worst_db is None:
            raise QoptError(
                "--min-sqnr needs an output in float, and the model has none", "use --max-16bit"
            )
        return self._goals.aims_at(quality) and self._is_met(trials, asked)

    def _reaching(self, search: Search, trials: Trials) -> int:
        goals = self._goals
        # Far from the goal, one look at the far end can spare the whole way there.
        is_far = goals.keep and 1 - search.quality(0).kept > _FAR * (1 - goals.keep)
        is_hopeless = is_far and not goals.are_met(search.quality(search.most))
        count = None if is_hopeless else search.reaching(goals.aims_at)
        if count is None:
            count = search.reaching(partial(_is_near, search.quality(search.most), goals)) or 0
        if self._is_met(trials, search.chosen(count)) or count == search.most:
            return count
        if not self._is_met(trials, search.chosen(search.most)):
            return count
        if trials.held_back:
            self._notes.append("the held-back inputs showed that more 16-bit layers were needed")
        for more in search.growing(count, _AFTER_A_MISS):
            if self._is_met(trials, search.chosen(more)):
                break
        return more


def _unmeasured(asked: Asked) -> Quality:
    raise AssertionError("without data, the search goes by estimates")


def _rank(quality: Quality, goals: Goals) -> tuple[bool, float, float]:
    clean = quality.worst_db or 0
    return quality.is_usable, quality.kept if goals.min_sqnr is None else clean, clean


def _is_near(best: Quality, goals: Goals, quality: Quality, wide_share: float) -> bool:
    """Whether it is about as good as the best, which falls short of the aim."""
    if goals.are_met(best) and not goals.are_met(quality):
        return False
    is_clean = goals.min_sqnr is None or (quality.worst_db or 0) >= (best.worst_db or 0) - 0.5
    keeps = 1 - quality.kept <= _NEAR_BEST * max(1 - best.kept, 0) or not goals.keep
    return quality.is_usable >= best.is_usable and is_clean and keeps

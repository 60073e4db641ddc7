"""Causes in a tensor's own range: too narrow, too wide, or meant for other data."""

import numpy as np

from qopt.analysis import fixes
from qopt.analysis.causes.base import (
    OUTLYING,
    WASTEFUL,
    Cause,
    CauseFinder,
    percent,
    span,
    stated_range,
    times,
)
from qopt.analysis.fixes import Fix
from qopt.analysis.layer_runner import UNBOUNDED, cut_later, narrower
from qopt.analysis.measures import spread
from qopt.graph.traits import PRODUCTS
from qopt.sim.network import QUANTIZE, Tensor

_TAIL = 0.99
# The share of an input that calibration by percentile or by least error stays well below.
_MOST_OUTSIDE = 0.05
_LEAST_INPUT_SPAN = 0.25
_FIXED_RANGE = ("Sigmoid", "Softmax", "HardSigmoid", "Tanh")
_MOST_SHOWN = 8


class Ranges(CauseFinder):
    def _first_with_params(self, tensor: Tensor) -> Tensor:
        """A pool often has its input's scale, and one mistake is one finding."""
        while tensor.producer and len(reads := self._runner.reads[tensor.producer]) == 1:
            if reads[0].params != tensor.params or tensor.producer.kind in PRODUCTS:
                break
            tensor = reads[0]
        return tensor

    def wrong_data(self, tensor: Tensor) -> Cause | None:
        """For the first codes that an input becomes."""
        source = tensor
        while (layer := source.producer) and (layer.kind == QUANTIZE or layer.moves):
            source = self._runner.reads[layer][0]
            if source.params:
                return None
        if source.producer is not None or tensor.params is None:
            return None
        figures, (low, high) = self._figures[tensor], stated_range(tensor)
        outside = figures.clipped / figures.values
        used = (figures.distribution.high - figures.distribution.low) / (high - low)
        if outside > _MOST_OUTSIDE:
            what = f"{percent(outside)} of the data for {source.name!r} lie outside"
        elif 0 < used < _LEAST_INPUT_SPAN:
            what = f"The data for {source.name!r} fill {percent(used)} of"
        else:
            return None
        evidence = [self._ranges(tensor)]
        entry = self._info.preprocessing.get(source.name)
        if entry and entry.folded:
            evidence.append("its preprocessing is folded in, so it takes pixels of 0 to 255")
        elif entry:
            evidence.append(
                f"it was calibrated with mean {list(entry.mean)}, std {list(entry.std)}"
            )
        fix = Fix(
            "Mean and scale were probably applied twice, or not at all: check --mean and --std, "
            "or how the arrays were made. If these data are right, quantize again with them."
        )
        message = f"{what} the range that it was calibrated for."
        return Cause("data_range", tensor, True, message, evidence, fix)

    def too_narrow(self, tensor: Tensor) -> Cause | None:
        figures = self._figures[tensor]
        if not figures.clipped or figures.clipping.noise < figures.rounding.noise / 2:
            return None
        first = self._first_with_params(tensor)
        if first is not tensor and (cause := self.wrong_data(first) or self.too_narrow(first)):
            return cause
        (low, high), seen = stated_range(tensor), figures.distribution
        least, most = narrower((seen.low, seen.high), self._runner.needed(tensor))
        gross = max(most - high, low - least) > 2 * (high - low)
        share = percent(figures.clipped / figures.values)
        message = f"The range of {self._name(tensor)!r} is too narrow: {share} of its values clip."
        fix = fixes.requantize(
            "Calibrate again on data like these, keeping the extremes.", method="minmax"
        )
        return Cause("range_too_narrow", tensor, gross, message, [self._ranges(tensor)], fix)

    def too_wide(self, tensor: Tensor) -> Cause | None:
        if self._slack(tensor) < WASTEFUL:
            return None
        first = self._first_with_params(tensor)
        if first is not tensor and (cause := self.wrong_data(first) or self.too_wide(first)):
            return cause
        assert tensor.producer is not None
        name, op = self._name(tensor), tensor.producer.ops[-1]
        fix = fixes.requantize(
            "Calibrate again on data like these. One odd calibration input can set a min-max range."
        )
        gross = not (op in _FIXED_RANGE and 0.99 < stated_range(tensor)[1] < 1.01)
        if not gross:
            fix = fixes.widen(f"A chip may fix the range of a {op}, so give it 16 bits.", name)
        message = f"The range of {name!r} is {times(self._slack(tensor))} as wide as its values."
        evidence = [self._ranges(tensor), self._levels(tensor)]
        coarse = self._figures[tensor].used.size / WASTEFUL
        # Its levels are in use, so it is the values that are cut off later that set the range.
        if cut_later(tensor) != UNBOUNDED and self._figures[tensor].levels > coarse:
            message = f"Most of the range of {name!r} goes to values that a Relu or Clip cuts off."
            evidence = [
                f"it is quantized for {span(*stated_range(tensor))}, and only "
                f"{self._seen(tensor)} is kept"
            ]
            gross, fix = False, fixes.widen("Give it 16 bits.", name)
        return Cause("range_too_wide", tensor, gross, message, evidence, fix)

    def outliers(self, tensor: Tensor) -> Cause | None:
        seen, name = self._figures[tensor].distribution, self._name(tensor)
        peaks, bulk = seen.channel_peaks, seen.magnitude(_TAIL)
        # With few values in each, channels differ by chance.
        many = self._figures[tensor].values >= 32 * len(peaks)
        if many and (ratio := spread(peaks) or 1) >= OUTLYING:
            wide = np.argsort(-peaks)[: np.count_nonzero(peaks > seen.peak / 2)].tolist()
            shown = ", ".join(map(str, wide[:_MOST_SHOWN])) + ", ..." * (len(wide) > _MOST_SHOWN)
            message = (
                f"A few channels set the range of {name!r}: the widest is {times(ratio)} "
                "the median one."
            )
            evidence = [
                f"{len(wide)} of {len(peaks)} channels reach over half of its range: {shown}",
                self._ranges(tensor),
            ]
            fix = self._optimize(name)
            return Cause("outlier_channels", tensor, False, message, evidence, fix)
        if seen.peak < WASTEFUL * bulk:
            return None
        message = f"A few large values set the range of {name!r}."
        evidence = [f"{_TAIL:.0%} of its values lie within {bulk:.3g} of 0", self._ranges(tensor)]
        fix = self._optimize(name)
        return Cause("range_too_wide", tensor, False, message, evidence, fix)

    def sensitive(self, tensor: Tensor) -> Cause:
        name = self._name(tensor)
        suits = tensor.params is not None and self._slack(tensor) < 2
        though = ", though its range suits it" * suits
        message = f"The outputs are very sensitive to {name!r}{though}."
        evidence = [self._ranges(tensor)] if tensor.params else []
        return Cause(
            "sensitive", tensor, False, message, evidence, fixes.widen("Give it 16 bits.", name)
        )

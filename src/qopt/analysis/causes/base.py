"""What a cause is, and the figures and phrases that all kinds of cause draw on."""

from dataclasses import dataclass

from qopt.analysis import fixes
from qopt.analysis.fixes import Fix
from qopt.analysis.survey import ErrorStatistics
from qopt.sim.network import Tensor

# A ratio of ranges that costs three bits. Other data than the calibration's explain up to about 4.
WASTEFUL = 8
# How far an error may exceed what rounding explains, before something else must have caused it.
UNEXPLAINED_DB = 10
OUTLYING = 5


@dataclass(frozen=True)
class Cause:
    kind: str
    tensor: Tensor
    gross: bool  # a mistake, or a misfit with the chip; else the ordinary price of few bits
    message: str
    evidence: list[str]
    fix: Fix


def span(low: float, high: float) -> str:
    return f"{low + 0.0:.4g} to {high + 0.0:.4g}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if ratio < 1e6 else f"{ratio:.1e} times"


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 or not share else "under 0.1%"


def stated_range(tensor: Tensor) -> tuple[float, float]:
    assert tensor.params is not None
    return tensor.params.span


class CauseFinder:
    def __init__(self, survey: ErrorStatistics) -> None:
        self._survey, self._runner = survey, survey.runner
        self._network, self._figures = survey.runner.network, survey.tensors
        self._name = survey.original.name
        self._info = self._network.graph.info
        made = self._info.quantization
        self._optimized = made is not None and made.effort in ("fast", "best")

    def _seen(self, tensor: Tensor) -> str:
        seen = self._figures[tensor].distribution
        return span(seen.low, seen.high)

    def _ranges(self, tensor: Tensor) -> str:
        quantized = span(*stated_range(tensor))
        return f"it is quantized for {quantized}, and its values run from {self._seen(tensor)}"

    def _levels(self, tensor: Tensor) -> str:
        figures = self._figures[tensor]
        return f"it uses {figures.levels:,} of its {figures.used.size:,} levels"

    def _slack(self, tensor: Tensor) -> float:
        low, high = stated_range(tensor)
        peak = self._figures[tensor].distribution.peak
        return max(-low, high) / peak if peak else 1.0

    def _optimize(self, name: str) -> Fix:
        if self._optimized:
            return fixes.widen("Give it 16 bits.", name)
        return fixes.with_default_effort()

    def _bias(self, tensor: Tensor, evidence: list[str]) -> Cause:
        message = f"The bias of {self._name(tensor)!r} is too large beside its weights."
        fix = fixes.requantize(
            "Quantize again with qopt's own methods, which also keep each bias in range."
        )
        return Cause("bias_overflow", tensor, True, message, evidence, fix)

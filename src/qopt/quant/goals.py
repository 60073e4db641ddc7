"""What the user asks of a quantized model, and where one falls short of it."""

from dataclasses import dataclass

import numpy as np

from qopt.options import QuantizeOptions
from qopt.quant.quality import Quality

DEFAULT_KEEP = 0.97
_UNUSABLE = 0.5  # of the score
_POOR_DB = 12  # the error is then a quarter as large as the values
# Of the loss that is allowed; the rest is room for the estimate's error and for other inputs. Less
# room is bought as more of the work goes to 16 bits, until most of the speed is gone anyway.
_WIDE_SHARES, _AIMED_LOSSES = (0, 0.2, 0.5, 0.75), (0.5, 1.0, 1.0, 0.5)
_TEXTS = {
    "noise": "is mostly noise ({:.1f} dB)",
    "constant": "is constant, and in the float model it is not",
    "not_finite": "holds NaN or infinity where the float model has numbers",
}


@dataclass(frozen=True)
class Goals:
    keep: float | None
    min_sqnr: float | None
    is_asked: bool  # `keep` is the user's, and not the default

    @staticmethod
    def of(options: QuantizeOptions, has_own_widths: bool) -> "Goals":
        """Who chooses the widths, or another limit for them, gives up the default."""
        is_asked = options.keep is not None
        is_default = not has_own_widths and options.max_16bit is None and options.min_sqnr is None
        keep = options.keep if is_asked else DEFAULT_KEEP if is_default else None
        return Goals(keep, options.min_sqnr, is_asked)

    @property
    def are_set(self) -> bool:
        return self.keep is not None or self.min_sqnr is not None

    def aims_at(self, quality: Quality, wide_share: float = 0) -> bool:
        """For the inputs of the search, on which a model looks better than it is."""
        is_exact = quality.score is not None and quality.score.basis == "metric"
        aimed = 1 if is_exact else float(np.interp(wide_share, _WIDE_SHARES, _AIMED_LOSSES))
        least = 1 - (1 - self.keep) * aimed if self.keep else 0
        return quality.is_usable and quality.kept >= least and self._is_clean(quality)

    def are_met(self, quality: Quality) -> bool:
        return quality.is_usable and self._keeps(quality) and self._is_clean(quality)

    def _keeps(self, quality: Quality) -> bool:
        # On a few labelled inputs, a miss that chance explains is none.
        interval = quality.score and quality.score.interval
        return (interval[1] if interval else quality.kept) >= (self.keep or 0)

    def _is_clean(self, quality: Quality) -> bool:
        reached = quality.worst_db
        return self.min_sqnr is None or (reached is not None and reached >= self.min_sqnr)

    def problems(self, quality: Quality, limit: str) -> list[str]:
        """`limit` says why more was not to be had."""
        faulty = (output for output in quality.outputs if output.problem)
        found = [f"{q.part!r} {_TEXTS[q.problem or ''].format(q.sqnr_db)}" for q in faulty]
        if not self._is_clean(quality):
            found.append(f"{self.min_sqnr:g} dB was not reached; {limit}")
        # The worst channel of an unknown output may be one that nobody reads.
        is_score = quality.score is not None and quality.score.basis != "similarity"
        if (is_score or self.is_asked) and not self._keeps(quality):
            found.append(
                f"the model keeps {quality.kept:.1%} of its score, and {self.keep:.1%} is the "
                f"goal; {limit}"
            )
        elif is_score and quality.kept < _UNUSABLE:
            found.append(f"the model keeps only {quality.kept:.1%} of its score")
        elif self.keep and quality.kept < _UNUSABLE and (quality.worst_db or _POOR_DB) < _POOR_DB:
            found.append(f"{_worst_channel(quality)}, and the SQNR is poor too; {limit}")
        return found

    def doubts(self, quality: Quality, limit: str) -> list[str]:
        if self._keeps(quality) or self.problems(quality, limit):
            return []
        return [f"{_worst_channel(quality)}; {limit}"]


def _worst_channel(quality: Quality) -> str:
    return f"the worst channel keeps only {quality.kept:.1%} of its variance"

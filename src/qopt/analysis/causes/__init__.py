"""Why a source of error is as large as it is. Whether it matters is for findings.py to say."""

from qopt.analysis.causes.base import Cause
from qopt.analysis.causes.chip import Chip
from qopt.analysis.causes.operators import Operators
from qopt.analysis.causes.ranges import Ranges
from qopt.analysis.causes.weights import Weights
from qopt.analysis.sensitivity import Source
from qopt.analysis.survey import ErrorStatistics


class Causes:
    def __init__(self, survey: ErrorStatistics) -> None:
        self.ranges, self.chip = Ranges(survey), Chip(survey)
        self._operators, self._weights = Operators(survey), Weights(survey)

    def of(self, source: Source) -> Cause:
        """The first explanation that fits, from the most particular on."""
        tensor, ranges, chip, operators = source.tensor, self.ranges, self.chip, self._operators
        if source.weights:
            return self._weights.cut_bias(tensor) or self._weights.rounding(tensor)
        if not tensor.params:
            return chip.misfit(tensor) or ranges.sensitive(tensor)
        return (
            ranges.wrong_data(tensor)
            or ranges.too_narrow(tensor)
            or chip.misfit(tensor)
            or operators.mixed(tensor)
            or ranges.too_wide(tensor)
            or operators.starved(tensor)
            or operators.near_zero(tensor)
            or chip.arithmetic(tensor)
            or ranges.outliers(tensor)
            or ranges.sensitive(tensor)
        )

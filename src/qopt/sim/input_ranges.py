"""Notice data that the model was not calibrated for: a run on it succeeds, and means nothing."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from qopt.graph.core import Array
from qopt.graph.protos import FLOATS
from qopt.qgraph.params import QuantParams
from qopt.sim.network import QUANTIZE, Network, Tensor

# Calibrating by percentile or least error cuts off far less.
_SUSPICIOUS_SHARE = 0.2


class InputRanges:
    def __init__(self) -> None:
        self._outside: Counter[tuple[str, QuantParams]] = Counter()
        self._values: Counter[tuple[str, QuantParams]] = Counter()

    def add(self, network: Network, arrays: Sequence[Array]) -> None:
        for value, array in zip(network.inputs, arrays, strict=True):
            if coding := _first_coding(network.tensors[value]):
                low, high = coding.real(coding.lowest - 0.5), coding.real(coding.highest + 0.5)
                outside = np.count_nonzero(array < low) + np.count_nonzero(array > high)
                self._outside[value.name, coding] += int(outside)
                self._values[value.name, coding] += array.size

    @property
    def notes(self) -> list[str]:
        return [
            f"{share:.0%} of the values for {name!r} lie outside its quantized range, "
            f"{coding.real(coding.lowest):.3g} to {coding.real(coding.highest):.3g}; "
            "check --mean and --std, or how the arrays were made"
            for (name, coding), count in self._outside.items()
            if (share := count / self._values[name, coding]) > _SUSPICIOUS_SHARE
        ]


def _first_coding(tensor: Tensor) -> QuantParams | None:
    """The coding that an input gets as it is, or as it is moved."""
    quantizing = (layer for layer in tensor.readers if layer.kind == QUANTIZE or layer.moves)
    return next((layer.output.coding for layer in quantizing if tensor.value.dtype in FLOATS), None)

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
            if params := _first_params(network.tensors[value]):
                low, high = params.real(params.lowest - 0.5), params.real(params.highest + 0.5)
                outside = np.count_nonzero(array < low) + np.count_nonzero(array > high)
                self._outside[value.name, params] += int(outside)
                self._values[value.name, params] += array.size

    @property
    def notes(self) -> list[str]:
        return [
            f"{share:.0%} of the values for {name!r} lie outside its quantized range, "
            f"{params.real(params.lowest):.3g} to {params.real(params.highest):.3g}; "
            "check --mean and --std, or how the arrays were made"
            for (name, params), count in self._outside.items()
            if (share := count / self._values[name, params]) > _SUSPICIOUS_SHARE
        ]


def _first_params(tensor: Tensor) -> QuantParams | None:
    """The integers that an input gets as it is, or as it is moved."""
    quantizing = (layer for layer in tensor.readers if layer.kind == QUANTIZE or layer.moves)
    return next((layer.output.params for layer in quantizing if tensor.value.dtype in FLOATS), None)

"""What the simulator answers."""

from dataclasses import dataclass

import numpy as np

from qopt.graph.core import Array
from qopt.reports import _Report


@dataclass(frozen=True, kw_only=True, eq=False)
class SimulatedTensor:
    """One tensor of one run, in ONNX's layout."""

    name: str
    data: Array  # its codes; or, if it has no scale, whatever it holds
    scale: float | None
    zero_point: int | None
    saturated_low: int  # values whose exact result lay below the lowest code
    saturated_high: int
    headroom: float | None  # bits left in the accumulator of a product; below 0 it overflowed

    def dequantized(self) -> Array:
        if self.scale is None or self.zero_point is None:
            return self.data
        return np.asarray((self.data.astype(np.float64) - self.zero_point) * self.scale, np.float32)


@dataclass(frozen=True, kw_only=True)
class SimulatedLayer:
    """A layer, by the tensor that it gives. One with several results has an entry for each."""

    name: str
    ops: list[str]  # with those folded into it
    nodes: list[str]
    form: str  # "integer", "table", "move", "quantize", "sums" or "float"
    notes: list[str]
    shape: list[int] | None  # None where it depends on the data
    dtype: str
    scale: float | None
    zero_point: int | None


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """Over all inputs."""

    name: str
    values: int
    saturated_low: int
    saturated_high: int
    headroom: float | None  # the least


@dataclass(frozen=True, kw_only=True)
class SimulateReport(_Report):
    arithmetic: str
    exact_with: str
    sdk: str | None
    soc: str | None
    inputs: int
    sources: dict[str, list[str]]  # each input's files, in the order in which they ran
    layers: list[SimulatedLayer]
    measurements: list[Measurement]
    files: list[str]
    notes: list[str]

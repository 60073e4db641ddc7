"""Causes in the chip's arithmetic: its biases, accumulators and multipliers."""

import math
from collections.abc import Iterator

import numpy as np

from qopt.analysis import fixes
from qopt.analysis.causes.base import UNEXPLAINED_DB, Cause, CauseFinder
from qopt.graph.core import Value
from qopt.graph.traits import PRODUCTS
from qopt.sim.network import Tensor


class Chip(CauseFinder):
    def misfit(self, tensor: Tensor) -> Cause | None:
        layer, name = tensor.producer, self._name(tensor)
        assert layer is not None
        # Rounding alone is no misfit, whatever the profile notes.
        if tensor.params and not self._beyond_rounding(tensor):
            return None
        if notes := [note for note in layer.notes if "bias" in note and "assumed" not in note]:
            return self._bias(tensor, notes)
        if (room := self._runner.headroom.get(layer, 0)) >= 0:
            return None
        message = f"The sums of {name!r} overflow the chip's accumulator, and wrap round."
        evidence = [f"on these inputs they need {math.ceil(-room)} more bit{'s' * (room < -1)}"]
        fix = fixes.widen("A 16-bit layer has a wider accumulator.", name)
        return Cause("accumulator_overflow", tensor, True, message, evidence, fix)

    def _beyond_rounding(self, tensor: Tensor) -> bool:
        figures, held = self._figures[tensor], self._runner.held[tensor]
        factors = self._survey.original.factors.get(tensor, np.ones(1))
        step = held.scale * float(np.sqrt(np.mean(factors**-2.0)))
        explained = figures.values * step**2 / 12 + figures.clipping.noise
        return figures.rounding.noise > explained * 10 ** (UNEXPLAINED_DB / 10)

    def arithmetic(self, tensor: Tensor) -> Cause | None:
        assert tensor.producer is not None
        if not self._beyond_rounding(tensor):
            return None
        name = self._name(tensor)
        message = f"The chip's arithmetic for {name!r} loses far more than rounding explains."
        fix = fixes.widen("Give it 16 bits, or quantize for this very chip.", name)
        return Cause("arithmetic", tensor, False, message, list(tensor.producer.notes), fix)

    def multipliers(self, most: int) -> Iterator[Cause]:
        """From the file alone: no arithmetic here imitates the failure."""
        for layer in self._runner.layers:
            if layer.kind not in PRODUCTS or not (y := layer.output.params):
                continue
            scales = [self._scale(value) for value in layer.nodes[0].reads[:2]]
            if (multiplier := math.prod(scales) / y.scale) > most:
                name = self._name(layer.output)
                message = (
                    f"The multiplier of {name!r} is {multiplier:,.0f}. Above {most} the chip gives "
                    "a constant result, with no error."
                )
                evidence = [
                    f"the scales are {scales[0]:.3g} x {scales[1]:.3g} / {y.scale:.3g}",
                    "the simulation does not imitate this, so its figures are too good",
                ]
                fix = fixes.requantize("Quantize with qopt, which keeps the multiplier in bounds.")
                yield Cause("multiplier_too_large", layer.output, True, message, evidence, fix)

    def _scale(self, value: Value) -> float:
        if (constant := self._network.constants.get(value)) is not None:
            return float(constant.scale.max())
        params = self._network.params_of(value)
        return params.scale if params else 0.0

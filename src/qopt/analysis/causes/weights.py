"""Causes in a layer's stored constants."""

import math

import numpy as np

from qopt.analysis import fixes
from qopt.analysis.causes.base import OUTLYING, UNEXPLAINED_DB, Cause, CauseFinder, times
from qopt.analysis.fixes import Fix
from qopt.analysis.measures import spread
from qopt.graph.core import Array
from qopt.graph.cost import macs
from qopt.graph.traits import PRODUCTS
from qopt.qgraph.params import QuantizedArray
from qopt.sim.network import Layer, Tensor
from qopt.tasks.sqnr import decibels


class Weights(CauseFinder):
    def _constants(self, tensor: Tensor) -> list[QuantizedArray]:
        """Those of its layer, and of the layers before it that the float model lacks."""
        found, quantized, pending, seen = [], self._network.constants, [tensor], set()
        while pending:
            if (layer := pending.pop().producer) and layer not in seen:
                seen.add(layer)
                found += [quantized[v] for n in layer.nodes for v in n.reads if v in quantized]
                pending += [
                    t for t in self._runner.reads[layer] if t not in self._survey.original.names
                ]
        return found

    def cut_bias(self, tensor: Tensor) -> Cause | None:
        for bias in (c for c in self._constants(tensor) if c.codes.dtype == np.int32):
            # Quantizers that clip in float32 stop a little short of the type's end.
            if cut := np.count_nonzero(np.abs(bias.codes.astype(np.int64)) >= 2**31 - 256):
                evidence = f"in {cut} of {bias.codes.size} channels it is stuck at the end of int32"
                return self._bias(tensor, [evidence])
        return None

    def rounding(self, tensor: Tensor) -> Cause:
        name, sqnr = self._name(tensor), self._figures[tensor].weights.sqnr
        constants = [c for c in self._constants(tensor) if c.codes.itemsize <= 2]
        kept = min(map(_rounding_sqnr, constants), default=math.inf)
        if sqnr < min(kept, self._expected_of_product(tensor)) - 2 * UNEXPLAINED_DB:
            message = f"{name!r} differs between the models even when no tensor is rounded."
            evidence = [f"with the file's weights alone its SQNR is {sqnr:.1f} dB"]
            fix = Fix(
                "Check that QDQ was made from this very model, and with which approximations."
            )
            return Cause("models_differ", tensor, True, message, evidence, fix)
        weights = min(constants, key=_rounding_sqnr)
        assert tensor.producer is not None
        if (
            weights.scale.size == 1
            and (ratio := _filter_spread(tensor.producer, weights)) >= OUTLYING
        ):
            message = (
                f"The weights of {name!r} share one scale, and the widest filter is "
                f"{times(ratio)} the median one."
            )
            return Cause("outlier_channels", tensor, False, message, [], self._optimize(name))
        message = f"Rounding the weights of {name!r} adds much noise."
        evidence = [f"the weights keep {kept:.1f} dB, and their result {sqnr:.1f} dB"]
        fix = fixes.requantize("Round the weights to suit the data.", effort="best")
        return Cause("coarse_weights", tensor, False, message, evidence, fix)

    def _expected_of_product(self, tensor: Tensor) -> float:
        """The SQNR of sums whose weights are each off by up to half a step."""
        layer = tensor.producer
        if layer is None or layer.kind not in PRODUCTS:
            return math.inf
        node, x = layer.nodes[0], self._figures.get(self._runner.reads[layer][0])
        if x is None or (weights := self._network.constants.get(node.reads[1])) is None:
            return math.inf
        terms = macs(node) / math.prod(tensor.shape)
        noise = terms * x.distribution.power * _rounding_noise(weights)
        return decibels(noise / self._figures[tensor].distribution.power)


def _rounding_noise(constant: QuantizedArray) -> float:
    return float(np.mean(np.square(constant.scale, dtype=np.float64))) / 12


def _rounding_sqnr(constant: QuantizedArray) -> float:
    signal = float(np.mean(np.square(constant.real, dtype=np.float64)))
    return decibels(_rounding_noise(constant) / signal) if signal else 0.0


def _filter_spread(layer: Layer, weights: QuantizedArray) -> float:
    if layer.kind not in PRODUCTS or weights.codes.ndim < 2:
        return 1.0
    first = layer.kind == "Conv" or layer.operands.get("transB")
    axis = 0 if first else 1 if layer.kind == "ConvTranspose" else -1
    steps: Array = np.abs(np.moveaxis(weights.codes - weights.zero_point, axis, 0))
    # A filter that rounds to nothing was narrower than half a step.
    return spread(np.maximum(steps.reshape(len(steps), -1).max(axis=1), 0.5)) or 1.0

"""Put a layer's weights on a grid, knowing only its input's statistics."""

from dataclasses import dataclass

import numpy as np

from qopt.graph.core import Array
from qopt.qgraph.params import QuantParams
from qopt.qgraph.weighted import WeightedLayer
from qopt.quant.scales import settled
from qopt.targets.scheme import Scheme, lists

_SHRINKS = 2 ** -np.array([0, 0.02, 0.05, 0.1, 0.17, 0.25, 0.35, 0.5, 0.7, 1, 1.4, 2])
_MOST_SEARCHED = 1 << 22  # weights at a time


@dataclass
class Rounded:
    codes: Array  # in the layout of `WeightedLayer.weights`
    scales: Array  # [groups, outputs of a group], or [1, 1]
    bias: Array  # real, [groups, outputs of a group]

    @property
    def real(self) -> Array:
        return np.asarray(self.codes * self.scales[:, :, None, None], np.float32)


def top_code(bits: int) -> int:
    return int(2 ** (bits - 1) - 1)


def nearest(weights: Array, scales: Array, bits: int) -> Array:
    codes = np.clip(np.rint(weights / scales[:, :, None, None]), -top_code(bits), top_code(bits))
    return np.asarray(codes, np.int8 if bits <= 8 else np.int16)


def choose_scales(
    layer: WeightedLayer,
    scheme: Scheme,
    bits: int,
    x: QuantParams | None,
    costs: tuple[Array, Array] | None,
) -> Array:
    """With the `costs` of errors by output and by input, the largest weights may be clipped."""
    weights = layer.weights
    # A grouped ConvTranspose has no axis of output channels.
    has_axis = layer.node.kind != "ConvTranspose" or len(weights) == 1
    per_channel = has_axis and lists(scheme.per_channel, layer.node.kind)
    axes = () if per_channel else (0, 1)
    scales = np.abs(weights).max((2, 3)).max(axes, keepdims=True) / top_code(bits)
    scales = np.where(scales > 0, scales, scales.max() or 1)
    if costs is not None and bits == 8:
        tried = [settled(scales * shrink, scheme.power_of_two) for shrink in _SHRINKS]
        errors = [
            (_errors(weights, own, costs[1]) * costs[0]).sum(axes, keepdims=True) for own in tried
        ]
        scales = np.take_along_axis(np.array(tried), np.argmin(errors, 0)[None], 0)[0]
    if x is not None and bits == 8:
        # Half the range is kept free for the correction of the bias, and for the zero point's term.
        room = 2.0 ** (scheme.bias_bits - 1 - (scheme.bias_bits > 16)) - 1
        scales = np.maximum(scales, np.abs(layer.bias).max(axes, keepdims=True) / x.scale / room)
    return settled(scales, scheme.power_of_two)


def _errors(weights: Array, scales: Array, powers: Array) -> Array:
    errors: Array = np.zeros(weights.shape[:2])
    rows = max(_MOST_SEARCHED // weights[:, 0].size, 1)
    scales = np.broadcast_to(scales, errors.shape)
    for part in (np.s_[:, at : at + rows] for at in range(0, errors.shape[1], rows)):
        gap = weights[part] / scales[part][:, :, None, None]
        gap -= np.clip(np.rint(gap), -top_code(8), top_code(8))
        errors[part] = np.einsum(
            "goc,gc->go", np.einsum("goct,goct->goc", gap, gap), powers.astype(np.float32)
        )
    return np.asarray(errors * scales.astype(np.float64) ** 2)


def corrected_bias(layer: WeightedLayer, rounded: Rounded, means: Array) -> Array:
    """The bias that takes off what rounding adds to each output on average."""
    return np.asarray(
        layer.bias
        - np.einsum(
            "goct,gc,t->go", rounded.real - layer.weights, means, layer.coverage(), optimize=True
        )
    )

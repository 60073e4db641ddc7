"""Put a layer's weights on a grid, knowing only its input's statistics."""

from dataclasses import dataclass

import numpy as np

from qopt.graph.core import Array
from qopt.quant.encoding import Encoding, settled
from qopt.quant.layers import Layer
from qopt.targets.scheme import Scheme, lists


@dataclass
class Rounded:
    codes: Array  # in the layout of `Layer.weights`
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


def choose_scales(layer: Layer, scheme: Scheme, bits: int, x: Encoding | None) -> Array:
    """The finest that hold every weight, and the bias."""
    weights = layer.weights
    # A grouped ConvTranspose has no axis of output channels.
    has_axis = layer.node.kind != "ConvTranspose" or len(weights) == 1
    per_channel = has_axis and lists(scheme.per_channel, layer.node.kind)
    axes = () if per_channel else (0, 1)
    scales = np.abs(weights).max((2, 3)).max(axes, keepdims=True) / top_code(bits)
    scales = np.where(scales > 0, scales, scales.max() or 1)
    if x is not None and bits == 8:
        # Half the range is kept free for the correction of the bias, and for the zero point's term.
        room = 2.0 ** (scheme.bias_bits - 1 - (scheme.bias_bits > 16)) - 1
        scales = np.maximum(scales, np.abs(layer.bias).max(axes, keepdims=True) / x.scale / room)
    return settled(scales, scheme.power_of_two)


def corrected_bias(layer: Layer, rounded: Rounded, means: Array) -> Array:
    """The bias that takes off what rounding adds to each output on average."""
    return np.asarray(
        layer.bias
        - np.einsum(
            "goct,gc,t->go", rounded.real - layer.weights, means, layer.coverage(), optimize=True
        )
    )

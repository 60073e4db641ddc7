"""Choose how the C kernels compute a convolution, and arrange its weights for that."""

import math
from typing import NamedTuple

import numpy as np

from qopt.kernels._arrays import INT32, INT64, Array, Shape, limits
from qopt.kernels._convolution import Product, Weights, sum_bounds
from qopt.kernels._packing import pack_panels, pad_to_multiple


class InstructionSet(NamedTuple):
    name: str
    lanes: int
    quads: str | None  # "signed" or "unsigned": the activations that its byte dot product takes

    @property
    def panel(self) -> int:
        return 2 * self.lanes


class Method(NamedTuple):
    kernel: str
    tile: int = 0


class Packed(NamedTuple):
    fields: dict[str, int]  # of struct qopt_product
    panels: Array


class _Winograd(NamedTuple):
    transform: list[list[int]]  # of a kernel's rows, and of its columns
    lost_bits: int  # the power of two by which the result comes out too large


# By stride and tile. csrc/winograd.h has the other two transforms of each.
_WINOGRAD = {
    (1, 4): _Winograd([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 3]], 6),
    (1, 2): _Winograd([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], 2),
    (2, 2): _Winograd([[1, 0, 0], [0, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 1]], 0),
}

# Costs in multiply-accumulates: of transforming one value, and of fetching one weight.
_TRANSFORM_COST = 12
_FETCH_COST = 2


def choose_method(isa: InstructionSet, product: Product, weights: Weights, shape: Shape) -> Method:
    """`shape` is the output's."""
    outputs, _, _, inputs = weights.values.shape
    window = product.window
    if inputs == 1 and product.groups == outputs >= isa.panel:
        return Method("depthwise")
    best = Method("convolution")
    plain_3x3 = window.kernel == (3, 3) and window.dilation == (1, 1) and product.groups == 1
    narrow = product.dtype.itemsize == 1 and product.accumulator == INT32
    # Transformed codes need int16, where a byte dot product would do twice the work.
    if not (plain_3x3 and narrow) or isa.quads:
        return best
    least = 9 * inputs * outputs * (math.prod(shape[:3]) + _FETCH_COST)
    for (stride, tile), winograd in _WINOGRAD.items():
        tiles = shape[0] * -(-shape[1] // tile) * -(-shape[2] // tile)
        padded = -(-inputs // 8) * 8
        per_product = padded * outputs * (tiles + _FETCH_COST)
        per_product += _TRANSFORM_COST * (padded + outputs) * tiles
        cost = len(winograd.transform) ** 2 * per_product
        if window.stride == (stride, stride) and cost < least and _is_exact(winograd, weights):
            best, least = Method("winograd", tile), cost
    return best


def _is_exact(winograd: _Winograd, weights: Weights) -> bool:
    """Whether the transformed weights fit int16, and the enlarged sums int32, for any input."""
    growth = max(sum(map(abs, row)) for row in winograd.transform) ** 2
    least, greatest = sum_bounds(weights.values, 0, 255)
    return (
        growth * int(np.abs(weights.values).max()) < 2**15
        and max(-int(least.min()), int(greatest.max())) << winograd.lost_bits < 2**31
    )


def product_fields(isa: InstructionSet, product: Product, least: int, most: int) -> dict[str, int]:
    """The number format for weights from `least` to `most`."""
    low, high = limits(product.dtype)
    wide = product.accumulator == INT64
    bytes_only = product.dtype.itemsize == 1 and least >= -128 and most <= 127
    depth = 4 if isa.quads and bytes_only else 2
    centred = product.dtype.itemsize == 2 or (depth == 4 and isa.quads == "signed")
    origin = (low + high + 1) // 2 if centred else low
    largest = max(-least, most, 1)
    # Splitting weights into bytes doubles the products, but lets int32 take long runs of them.
    planes = 2 if wide and largest > 2**11 else 1
    step_bound = depth * max(origin - low, high - origin) * (256 if planes == 2 else largest)
    return {
        "depth": depth,
        "origin": origin,
        "padding": product.zero_point - origin,
        "wide": wide,
        "planes": planes,
        "chunk": (2**31 - 1) // step_bound // 4 * 4,
        "tile": 0,
    }


def pack_runs(isa: InstructionSet, fields: dict[str, int], runs: Array, bias: Array) -> Array:
    """Pack (matrices, outputs, runs, terms of a run), and a bias that allows for the origin."""
    terms = pad_to_multiple(runs, 3, fields["depth"]).reshape(*runs.shape[:2], -1)
    if fields["planes"] == 2:
        low_bytes = terms.astype(np.int8)
        terms = np.concatenate([low_bytes, (terms.astype(INT32) - low_bytes) >> 8], axis=2)
    return pack_panels(terms, bias, isa.panel, fields["depth"], bool(fields["wide"]))


def pack_weights(isa: InstructionSet, method: Method, product: Product, weights: Weights) -> Packed:
    values, groups = weights.values, product.groups
    fields = product_fields(isa, product, int(values.min()), int(values.max()))
    bias = weights.bias - fields["padding"] * values.sum(axis=(1, 2, 3), dtype=INT64)
    if method.kernel == "depthwise":
        channels = np.arange(len(values))
        whole = len(values) // isa.panel * isa.panel
        if whole < len(values):
            channels = np.concatenate([channels[:whole], channels[-isa.panel :]])
        runs, bias = values[channels, :, :, 0][None], bias[channels]
    elif method.kernel == "winograd":
        runs = _winograd_runs(values, _WINOGRAD[product.window.stride[0], method.tile])[None]
    else:
        values, groups = _merge_small_groups(values, groups, isa.panel)
        outputs, height, width, _ = values.shape
        joined = groups == 1 and product.window.dilation[1] == 1
        runs = values.reshape(groups, outputs // groups, height if joined else height * width, -1)
    fields |= {
        "groups": groups,
        "inputs": values.shape[3],
        "outputs": len(values) // groups,
        "steps": runs.shape[2] * -(-runs.shape[3] // fields["depth"]),
        "tile": method.tile,
    }
    return Packed(fields, pack_runs(isa, fields, runs, bias.reshape(len(runs), -1)).reshape(-1))


def _winograd_runs(values: Array, winograd: _Winograd) -> Array:
    """Padded to four steps, which the multiplying loop takes at a time."""
    transform = np.array(winograd.transform, np.float32)
    # Exact in float32, where NumPy multiplies far faster than in integers.
    products = np.kron(transform, transform) @ values.reshape(len(values), 9, -1).astype(np.float32)
    return pad_to_multiple(products.astype(np.int16), 2, 8)


def _merge_small_groups(values: Array, groups: int, panel: int) -> tuple[Array, int]:
    """Join neighbouring groups, with zeros between them, while their outputs fit one panel."""
    outputs, height, width, inputs = values.shape
    per_group = outputs // groups
    merged = max(n for n in range(1, max(panel // per_group, 1) + 1) if groups % n == 0)
    if merged == 1:
        return values, groups
    blocks = np.zeros((outputs, height, width, merged, inputs), values.dtype)
    channels = np.arange(outputs)
    blocks[channels, :, :, channels // per_group % merged] = values
    return blocks.reshape(outputs, height, width, -1), groups // merged

"""Choose how the C kernels compute a convolution, and arrange its weights for that."""

import math
from typing import NamedTuple

import numpy as np

from qopt.kernels._arrays import INT32, INT64, Array, Shape, limits
from qopt.kernels._descriptions import Product, Weights, sum_bounds
from qopt.kernels._packing import pack_panels, pad_to_multiple
from qopt.kernels._window import Window


class InstructionSet(NamedTuple):
    name: str
    lanes: int
    quads: str | None  # the activations that its byte product takes: signed, unsigned or folded

    @property
    def panel(self) -> int:
        return 2 * self.lanes

    @property
    def folded_panel(self) -> int:
        return {8: 6, 16: 4}[self.lanes] * self.lanes  # FOLDED_VECTORS in csrc/isa_*.c

    @property
    def has_dot_product(self) -> bool:
        return self.quads in ("signed", "unsigned")

    @property
    def fused_depth(self) -> int:
        """FUSED_DEPTH in csrc/vector.h: the direct product of this depth also takes half panels."""
        return 4 if self.has_dot_product else 2 if self.lanes == 16 else 0


class Method(NamedTuple):
    kernel: str
    tile: int = 0
    whole_images: bool = False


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
    (2, 4): _Winograd(
        [[3, 0, 0], [-3, 0, -3], [-1, 0, 1], [1, 0, 2], [0, 0, 6], *[[0, 6, 0]] * 4], 2
    ),
    (2, 2): _Winograd([[1, 0, 0], [0, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 1]], 0),
}

# csrc/folded.h says why a word's weights are stored four times.
_VARIANT_SIGNS = np.array([[1, 1, 1, 1], [1, -1, 1, 1], [1, 1, 1, -1], [1, -1, 1, -1]], np.int8)

# The costs were fitted on AMD Zen 3, and affect only speed.
# In multiply-accumulates: of transforming one value, and of fetching one weight.
_TRANSFORM_COST = 7
_FETCH_COST = 2
# A network with layers of more packed bytes than this fetches them from main memory.
_FAR_BYTES, _FAR_FETCH_COST = 8 << 20, 10
# Of a folded product beside a widened one, and of folding one code, by lanes. Folding waits for
# memory, so wider vectors do not help it; that cost was fitted on Skylake.
_FOLDED_SHARE = 0.8
_FOLD_COST = {8: 6, 16: 16}
_GATHER_COST = 60  # of each further row of a window that is folded
# Of a byte product beside one of int16: a half by the count of instructions, and a little less for
# the padding that is skipped and the fused store. Checked on Ice Lake and Zen 5.
_QUAD_SHARE = 0.45
# Depthwise, in products of a staged word: staging one, and starting a row.
_STAGE_COST = 4
_ROW_COST = 70
# Of starting a row again for a further place in its tile, by depth. Fitted on Zen 5.
_PLACE_COST = {2: 46, 4: 23}
_WHOLE_IMAGE_BYTES = 36 * 1024  # staged for one panel: about what the L1 cache keeps


def method_costs(
    isa: InstructionSet, product: Product, weights: Weights, shape: Shape
) -> dict[Method, float]:
    """The methods that are exact for these weights, with an estimate for an output of `shape`."""
    outputs, _, _, inputs = weights.values.shape
    window, groups, pixels = product.window, product.groups, math.prod(shape[:-1])
    narrow = product.dtype.itemsize == 1 and product.accumulator == INT32
    least, most = int(weights.values.min()), int(weights.values.max())
    depth = _depth(isa, product, least, most)
    if inputs == 1 and groups == outputs > 1:
        costs = _depthwise_costs(isa, window, shape, depth, narrow)
        if costs:
            return costs
    # Winograd multiplies int16, which takes NEON four instructions where bytes take one.
    if isa.quads == "signed" or not narrow:
        return {Method("convolution"): 0}
    runs, terms = _run_shape(window, groups, inputs)
    columns = _round_up(outputs // groups, isa.panel)
    direct = _round_up(outputs // groups, isa.lanes) if depth == isa.fused_depth else columns
    costs = {Method("convolution"): _cost(runs, _round_up(terms, depth), direct, pixels)}
    if depth == 4:
        costs[Method("convolution")] *= _QUAD_SHARE
    can_fold = isa.quads == "folded" and groups == 1 and window.dilation[1] == 1
    negated = weights.values.reshape(outputs, -1)[:, 1::2]  # and int8 has no 128
    if can_fold and least >= -128 and most <= 127 and (least > -128 or (negated > -128).all()):
        codes = _round_up(runs * terms, 4)
        cost = _cost(1, codes, _round_up(outputs, isa.lanes), _round_up(pixels, 2), copies=2)
        preparing = _FOLD_COST[isa.lanes] * _round_up(codes, 16) + _GATHER_COST * (runs - 1)
        costs[Method("folded")] = _FOLDED_SHARE * cost + preparing * pixels
    for (stride, tile), winograd in _WINOGRAD.items():
        fits = window[:3] == ((3, 3), (stride, stride), (1, 1)) and groups == 1
        if fits and _is_exact(winograd, weights):
            tiles = shape[0] * -(-shape[1] // tile) * -(-shape[2] // tile)
            products, padded = len(winograd.transform) ** 2, _round_up(inputs, 8)
            transforming = _TRANSFORM_COST * products * tiles * (padded + columns)
            costs[Method("winograd", tile)] = _cost(products, padded, columns, tiles) + transforming
    return costs


def _depthwise_costs(
    isa: InstructionSet, window: Window, shape: Shape, depth: int, narrow: bool
) -> dict[Method, float]:
    """In multiplications of a staged word of taps, for one output."""
    costs: dict[Method, float] = {}
    _, height, width, channels = shape
    (down, across), reach = window.kernel, _round_up(window.kernel[1], depth)
    for tile in (1, 2, 4) if channels >= isa.panel else ():
        pitch = tile * window.stride[1]
        if tile == 1 or (window.dilation[1] == 1 and pitch - window.stride[1] + across <= reach):
            step = math.gcd(pitch, depth) if reach > depth else pitch
            staged = window.stride[0] * window.stride[1] / step
            products, starting = down * reach / depth, _ROW_COST + (tile - 1) * _PLACE_COST[depth]
            costs[Method("depthwise", tile)] = products + _STAGE_COST * staged + starting / width
            # With the border, which counts in a small image.
            image = staged * math.prod(
                size + ((taps - 1) * dilation + 1) / stride - 1
                for size, taps, stride, dilation in zip((height, width), *window[:3], strict=True)
            )
            if width % tile == 0 and 4 * isa.panel * image <= _WHOLE_IMAGE_BYTES:
                whole = (_STAGE_COST * image + starting) / (height * width)
                costs[Method("depthwise", tile, whole_images=True)] = products + whole
    slides = across in (3, 5) and window.stride[1] <= 2 and window.dilation[1] == 1
    if isa.quads == "folded" and narrow and slides:
        costs[Method("interleaved")] = 0  # as fast as those on one thread, and faster on two
    return costs


def _run_shape(window: Window, groups: int, inputs: int) -> tuple[int, int]:
    """How many runs of adjacent codes a window has, and their length."""
    if groups == 1 and window.dilation[1] == 1:
        return window.kernel[0], window.kernel[1] * inputs
    return window.taps, inputs


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _cost(products: int, inputs: int, outputs: int, rows: int, copies: int = 1) -> float:
    """Of matrix products whose weights take `copies` int16 each."""
    weights = products * inputs * outputs
    fetch = _FAR_FETCH_COST if 2 * copies * weights > _FAR_BYTES else _FETCH_COST
    return weights * (rows + copies * fetch)


def _is_exact(winograd: _Winograd, weights: Weights) -> bool:
    """Whether the transformed weights fit int16, and the enlarged sums int32, for any input."""
    growth = max(sum(map(abs, row)) for row in winograd.transform) ** 2
    least, greatest = sum_bounds(weights.values, 0, 255)
    return (
        growth * int(np.abs(weights.values).max()) < 2**15
        and max(-int(least.min()), int(greatest.max())) << winograd.lost_bits < 2**31
    )


def _depth(isa: InstructionSet, product: Product, least: int, most: int) -> int:
    """How many codes the direct product takes at a time, for weights from `least` to `most`."""
    bytes_only = product.dtype.itemsize == 1 and least >= -128 and most <= 127
    return 4 if isa.has_dot_product and bytes_only else 2


def product_fields(
    isa: InstructionSet, product: Product, least: int, most: int, kernel: str = "convolution"
) -> dict[str, int]:
    """The number format for weights from `least` to `most`."""
    low, high = limits(product.dtype)
    wide = product.accumulator == INT64
    depth = {"folded": 4, "winograd": 2}.get(kernel) or _depth(isa, product, least, most)
    centred = product.dtype.itemsize == 2 or (depth == 4 and isa.quads != "unsigned")
    origin = (low + high + 1) // 2 if centred else low
    largest = max(-least, most, 1)
    # Splitting weights into bytes doubles the products, but lets int32 take long runs of them.
    planes = 2 if wide and largest > 2**11 else 1
    step_bound = depth * max(origin - low, high - origin) * (256 if planes == 2 else largest)
    return {
        "depth": depth,
        "staged_size": 4 // depth,
        "origin": origin,
        "padding": product.zero_point - origin,
        "wide": wide,
        "planes": planes,
        "chunk": (2**31 - 1) // step_bound // 4 * 4,
        "tile": 0,
        "whole_images": False,
    }


def pack_runs(isa: InstructionSet, fields: dict[str, int], runs: Array, bias: Array) -> Array:
    """Pack (matrices, outputs, runs, terms of a run), and a bias that allows for the origin."""
    terms = pad_to_multiple(runs, 3, fields["depth"]).reshape(*runs.shape[:2], -1)
    if fields["planes"] == 2:
        low_bytes = terms.astype(np.int8)
        terms = np.concatenate([low_bytes, (terms.astype(INT32) - low_bytes) >> 8], axis=2)
    if isa.quads == "folded" and fields["depth"] == 4:
        words = np.ascontiguousarray(terms, np.int8).view(INT32)
        signs = np.tile(_VARIANT_SIGNS.ravel(), words.shape[2])  # NumPy is slow along short rows
        variants = words.repeat(len(_VARIANT_SIGNS), axis=2).view(np.int8) * signs
        return pack_panels(variants, bias, isa.folded_panel, 4, False)
    return pack_panels(terms, bias, isa.panel, fields["depth"], bool(fields["wide"]))


def pack_weights(isa: InstructionSet, method: Method, product: Product, weights: Weights) -> Packed:
    values, groups = weights.values, product.groups
    fields = product_fields(isa, product, int(values.min()), int(values.max()), method.kernel)
    bias = weights.bias - fields["padding"] * values.sum(axis=(1, 2, 3), dtype=INT64)
    if method.kernel == "depthwise":
        runs, bias = _depthwise_runs(values, bias, isa.panel, product.window.stride[1], method.tile)
    elif method.kernel == "interleaved":
        runs, fields["staged_size"] = _interleaved_runs(values[..., 0]), 1
    elif method.kernel == "folded":
        runs = values.reshape(1, len(values), 1, -1)
    elif method.kernel == "winograd":
        runs = _winograd_runs(values, _WINOGRAD[product.window.stride[0], method.tile])[None]
    else:
        values, groups = _merge_small_groups(values, groups, isa.panel)
        runs = values.reshape(groups, -1, *_run_shape(product.window, groups, values.shape[3]))
    fields |= {
        "groups": groups,
        "inputs": values.shape[3],
        "outputs": len(values) // groups,
        "steps": runs.shape[2] * -(-runs.shape[3] // fields["depth"]),
        "tile": method.tile,
        "whole_images": method.whole_images,
    }
    return Packed(fields, pack_runs(isa, fields, runs, bias.reshape(len(runs), -1)).reshape(-1))


def _depthwise_runs(
    values: Array, bias: Array, panel: int, stride: int, tile: int
) -> tuple[Array, Array]:
    """Each panel once for every place in the tile; the last overlaps the one before it."""
    firsts = np.minimum(np.arange(0, len(values), panel), len(values) - panel)
    channels = firsts[:, None] + np.arange(panel)
    taps, spare = values[channels, :, :, 0], (tile - 1) * stride
    shifts = range(0, spare + 1, stride)
    moved = np.stack([np.pad(taps, [(0, 0)] * 3 + [(n, spare - n)]) for n in shifts], 1)
    return moved.reshape(1, -1, *moved.shape[3:]), np.repeat(bias[channels], tile, 0)


def _interleaved_runs(taps: Array) -> Array:
    """Each tap beside the one below it, and then an odd last row as it is."""
    channels, down, across = taps.shape
    paired, last = np.split(taps, [down - down % 2], axis=1)
    paired = paired.reshape(channels, down // 2, 2, across).swapaxes(2, 3)
    return np.concatenate([part.reshape(1, channels, 1, -1) for part in (paired, last)], axis=3)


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

"""See a node's window and its tensors as the kernels do: two-dimensional, channels last."""

from collections.abc import Sequence

from qopt.graph.core import Array
from qopt.graph.dims import is_fixed
from qopt.sim.network import Layer
from qopt.sim.profiles.base import NoIntegerForm
from qopt.sim.program import CHANNELS_LAST, Assembler, Order


def planar(view: Array) -> Array:
    """(batch, channels, height, width); a sequence is an image of one row."""
    if view.ndim not in (3, 4):
        raise NoIntegerForm("the kernels take one or two spatial axes")
    return view if view.ndim == 4 else view[:, :, None]


def image(steps: Assembler, view: Array) -> Array:
    return steps.arranged(planar(view), CHANNELS_LAST)


def image_order(rank: int) -> Order:
    return 0, *range(2, rank), 1


def as_stored(out: Array) -> Array:
    """The kernel's view of a result that lies in `image_order`."""
    return planar(out).transpose(CHANNELS_LAST)


def pair(sizes: Sequence[int], missing: int = 1) -> list[int]:
    return [missing] * (2 - len(sizes)) + list(sizes)


def padding(layer: Layer) -> list[int]:
    """Top, left, bottom, right."""
    pads = layer.operands["pads"]
    if not is_fixed(pads):
        raise NoIntegerForm("its padding is not spelled out, and runtimes settle it differently")
    return pair(pads[: len(pads) // 2], 0) + pair(pads[len(pads) // 2 :], 0)


def pool_padding(layer: Layer, x: Array) -> list[int]:
    """With what `ceil_mode` adds at the bottom and the right."""
    pads, operands = padding(layer), layer.operands
    windows = [pair(operands[name]) for name in ("kernel_shape", "dilations", "strides")]
    sizes = planar(x).shape[2:], pair(layer.output.shape[2:])
    for axis, (kernel, dilation, stride, old, new) in enumerate(zip(*windows, *sizes, strict=True)):
        reach = (new - 1) * stride + (kernel - 1) * dilation + 1
        pads[2 + axis] = max(pads[2 + axis], reach - old - pads[axis])
    return pads

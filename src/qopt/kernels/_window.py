"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from qopt.kernels._arrays import KernelError, Shape, integer

Sizes: TypeAlias = int | Sequence[int]

# Keeps every product of sizes in the C kernels far from overflow.
_LARGEST = 2**16


def sizes(given: Sizes, count: int, low: int, what: str) -> tuple[int, ...]:
    several = isinstance(given, Sequence) or (isinstance(given, np.ndarray) and given.ndim)
    values = list(given) if several else [given] * count  # type: ignore[arg-type]
    if len(values) != count:
        order = "(height, width)" if count == 2 else "(top, left, bottom, right)"
        raise KernelError(f"{what} must be one integer or {order}, not {given!r}")
    return tuple(integer(value, low, _LARGEST, what) for value in values)


class Window(NamedTuple):
    """Sizes are (height, width), and padding is (top, left, bottom, right)."""

    kernel: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)

    @classmethod
    def checked(cls, kernel: Sizes, stride: Sizes, dilation: Sizes, padding: Sizes) -> Self:
        return cls(
            sizes(kernel, 2, 1, "the kernel size"),
            sizes(stride, 2, 1, "the stride"),
            sizes(dilation, 2, 1, "the dilation"),
            sizes(padding, 4, 0, "the padding"),
        )

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    def extent(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def output_shape(self, shape: Shape, channels: int | None = None) -> Shape:
        if len(shape) != 4 or 0 in shape[1:]:
            raise KernelError(f"the input must be (batch, height, width, channels), not {shape}")
        padded = [shape[1 + i] + self.padding[i] + self.padding[2 + i] for i in (0, 1)]
        if any(padded[i] < self.extent(i) for i in (0, 1)):
            raise KernelError(
                f"a {self.extent(0)}x{self.extent(1)} window does not fit "
                f"an image of {padded[0]}x{padded[1]} with its padding",
                "the input must be (batch, height, width, channels)",
            )
        height, width = ((padded[i] - self.extent(i)) // self.stride[i] + 1 for i in (0, 1))
        return shape[0], height, width, shape[3] if channels is None else channels

"""The layers that are timed, their data, and their exact results by plain NumPy."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Layer:
    """A square image and kernel, padded by half the kernel. A matmul has `size` rows."""

    kind: Literal["conv", "depthwise", "matmul", "table"]
    inputs: int
    size: int
    outputs: int
    kernel: int = 1
    stride: int = 1
    bits: int = 8

    @property
    def name(self) -> str:
        image = f"{self.inputs}x{self.size}x{self.size}"
        window = f"k{self.kernel}" + (f" s{self.stride}" if self.stride > 1 else "")
        return {
            "conv": f"conv {image} to {self.outputs}, {window}",
            "depthwise": f"depthwise {image}, {window}",
            "matmul": f"matmul {self.size}x{self.inputs}x{self.outputs}",
            "table": f"table, {self.inputs * self.size**2} elements",
        }[self.kind]

    @property
    def groups(self) -> int:
        return self.inputs if self.kind == "depthwise" else 1

    @property
    def output_size(self) -> int:
        return -(-self.size // self.stride)

    @property
    def padding(self) -> tuple[int, int, int, int]:
        """LiteRT's SAME, the only padding that all the peers can state."""
        total = max((self.output_size - 1) * self.stride + self.kernel - self.size, 0)
        return total // 2, total // 2, total - total // 2, total - total // 2

    @property
    def input_shape(self) -> tuple[int, ...]:
        matmul = self.kind == "matmul"
        return (self.size, self.inputs) if matmul else (1, self.size, self.size, self.inputs)

    @property
    def output_shape(self) -> tuple[int, ...]:
        size = self.output_size
        return (size, self.outputs) if self.kind == "matmul" else (1, size, size, self.outputs)

    @property
    def terms(self) -> int:
        return 1 if self.kind == "table" else self.kernel**2 * self.inputs // self.groups

    @property
    def work(self) -> int:
        """Multiply-accumulates of the direct sum, or elements for a table."""
        return int(np.prod(self.output_shape)) * self.terms


LAYERS = (
    Layer("conv", 3, 224, 64, 7, 2),
    Layer("conv", 3, 640, 16, 3, 2),
    Layer("conv", 64, 56, 64, 3),
    Layer("conv", 256, 14, 256, 3),
    Layer("conv", 512, 7, 512, 3),
    Layer("conv", 128, 80, 128, 3, 2),
    Layer("conv", 64, 56, 256),
    Layer("conv", 1024, 14, 256),
    Layer("conv", 16, 112, 96),
    Layer("depthwise", 144, 56, 144, 3),
    Layer("depthwise", 96, 112, 96, 3, 2),
    Layer("depthwise", 480, 14, 480, 5),
    Layer("matmul", 768, 197, 3072),
    Layer("table", 64, 256, 64),
    Layer("conv", 64, 56, 64, 3, bits=16),
    Layer("conv", 256, 14, 256, 3, bits=16),
    Layer("conv", 64, 56, 256, bits=16),
)


class Case:
    """A layer with seeded data: codes and weights are uniform over their whole range.

    8-bit inputs are uint8 with zero point 0, as after a Relu, which spares every runtime
    its correction for one. A table is a sigmoid.
    """

    def __init__(self, layer: Layer, largest_weight: int = 127) -> None:
        self.layer = layer
        self.dtype: np.dtype[Any] = np.dtype(np.uint8 if layer.bits == 8 else np.int16)
        info, rng = np.iinfo(self.dtype), np.random.default_rng(0)
        self.x = rng.integers(info.min, info.max, layer.input_shape, self.dtype, endpoint=True)
        self.x_scale = np.float32(8 / (info.max - info.min + 1))
        if layer.kind == "table":
            self.x_zero, self.y_scale, self.y_zero = 128, np.float32(1 / 256), 0
            return
        self.x_zero, self.y_zero = 0, 128 if layer.bits == 8 else 0
        shape = layer.outputs, layer.kernel, layer.kernel, layer.inputs // layer.groups
        self.weights = rng.integers(-largest_weight, largest_weight, shape, np.int8, endpoint=True)
        self.weight_scales = rng.uniform(0.005, 0.01, layer.outputs).astype(np.float32)
        # The bias centres each channel and the scale fits its spread, so few outputs saturate.
        self.bias = -self.weights.sum(axis=(1, 2, 3)) * ((info.min + info.max + 1) // 2)
        self.y_scale = np.float32(self.x_scale * 0.01 * largest_weight * layer.terms**0.5)

    @cached_property
    def sums(self) -> Array:
        """The accumulators. float64 holds them exactly."""
        layer = self.layer
        x, weights = self.x.astype(np.float64), self.weights.astype(np.float64)
        if layer.kind == "matmul":
            return np.asarray(x @ weights[:, 0, 0].T + self.bias, np.int64)
        top, left, bottom, right = layer.padding
        x = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)])
        sums, size = np.zeros(layer.output_shape) + self.bias, layer.output_size
        for i, j in np.ndindex(layer.kernel, layer.kernel):
            tap = x[:, i :: layer.stride, j :: layer.stride][:, :size, :size]
            sums += tap * weights[:, i, j, 0] if layer.groups > 1 else tap @ weights[:, i, j].T
        return np.asarray(sums, np.int64)

    @cached_property
    def expected(self) -> Array:
        """By onnxruntime's rule at 8 bits, and by LiteRT's for a 64-bit accumulator at 16."""
        if self.layer.kind == "table":
            real = (self.x.astype(np.float64) - self.x_zero) * self.x_scale
            codes = np.floor(256 / (1 + np.exp(-real)) + 0.5)
        elif self.layer.bits == 8:
            multiplier = self.x_scale * self.weight_scales / self.y_scale
            codes = np.rint(self.sums.astype(np.float32) * multiplier) + self.y_zero
        else:
            ratio = (
                float(self.x_scale) * self.weight_scales.astype(np.float64) / float(self.y_scale)
            )
            fraction, exponent = np.frexp(ratio)
            mantissa = (np.floor(fraction * 2**31 + 0.5).astype(np.int64) + 2**15) >> 16
            shift = 15 - exponent.astype(np.int64)
            codes = (self.sums * np.minimum(mantissa, 32767) + (1 << shift - 1)) >> shift
        info = np.iinfo(self.dtype)
        return np.asarray(np.clip(codes, info.min, info.max), self.dtype)

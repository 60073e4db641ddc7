"""What an arithmetic profile has to say. It sees scales and constants, never arrays in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qopt import kernels
from qopt.graph.core import Array
from qopt.kernels._arrays import all_codes, look_up
from qopt.qgraph.params import QuantizedArray, QuantParams
from qopt.sim.network import Layer, Network, Tensor
from qopt.sim.program import Kernel

Function = Callable[[Array], Array]


def kernel_params(params: QuantParams) -> kernels.Quantization:
    return kernels.Quantization(params.dtype, params.scale, params.zero_point)


class NoIntegerForm(Exception):
    """The layer runs in float, for the reason given."""


@dataclass(frozen=True)
class Weights:
    """As the file has them. `codes` are (outputs, ...); the vectors have one value per output."""

    codes: Array
    scale: Array
    zero_point: Array
    bias: QuantizedArray | Array
    gain: float = 1.0  # a Gemm's alpha

    @property
    def real(self) -> Array:
        """(outputs, terms), in float32."""
        rows = self.codes.reshape(len(self.codes), -1)
        steps = rows.astype(np.float32) - self.zero_point[:, None].astype(np.float32)
        real: Array = steps * (self.scale * np.float32(self.gain))[:, None]
        return real

    @property
    def real_bias(self) -> Array:
        return self.bias.real if isinstance(self.bias, QuantizedArray) else self.bias

    def bias_in(self, steps: Array, layer: Layer, bits: int) -> Array:
        """The bias in the accumulator's steps, cut to `bits`."""
        if isinstance(self.bias, QuantizedArray) and np.allclose(self.bias.scale, steps, 1e-5, 0):
            whole = self.bias.codes.astype(np.float64) - self.bias.zero_point
        else:
            with np.errstate(all="ignore"):
                whole = np.nan_to_num(np.rint(self.real_bias / steps)).astype(np.float64)
        return fitted_bias(whole, layer, bits)


def fitted_bias(whole: Array, layer: Layer, bits: int) -> Array:
    limit = 2.0 ** (min(bits, 54) - 1)
    fitted = np.clip(whole, -limit, limit - 1)
    if cut := np.count_nonzero(fitted != whole):
        layer.note(f"the bias does not fit {bits} bits in {cut} of {whole.size} channels")
    return fitted.astype(np.int64)


class Store(NamedTuple):
    """How a product's sums become codes."""

    requantize: kernels.Requantize
    params: QuantParams
    accumulator_bits: int
    dropped_bits: int = 0  # by the table of `requantize`


class Product(NamedTuple):
    weights: Array  # shaped as the file's
    weight_zero_point: Any
    bias: Array
    store: Store


class Operation(NamedTuple):
    """`build` takes the entries of a table to look up in the store, or None."""

    build: Callable[[Array | None], Kernel]
    params: QuantParams


class Window(NamedTuple):
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]  # top, left, bottom, right
    counted: Sequence[int] | None  # the padding that an average counts: not what ceil_mode adds


class Taps(NamedTuple):
    """One axis of a bilinear resize: x[low] * (unit - weight) + x[high] * weight."""

    low: Array
    high: Array
    weight: Array
    unit: int


class Bilinear(NamedTuple):
    rows: Taps
    columns: Taps
    divide: Function  # brings the weighted sums back to codes


def then(output: kernels.Requantize, entries: Array | None) -> kernels.Requantize:
    """`output`, followed by a table."""
    if entries is None:
        return output
    if output.table is not None:
        entries = look_up(entries, output.table.entries)
    table = kernels.Table(entries, output.dtype)
    return kernels.Requantize(
        output.multiplier, output.dtype, output.zero_point, bounds=output.bounds, table=table
    )


class Profile(ABC):
    """One for each network. Any method may raise `NoIntegerForm`."""

    name: ClassVar[str]
    exact_with: ClassVar[str]
    fuses_functions: ClassVar[bool] = False

    def __init__(self, network: Network) -> None:
        self.network = network

    @abstractmethod
    def remark(self, layer: Layer, form: str) -> str | None:
        """Why a layer that ran in this form may differ from the real runtime's, if it may."""

    def stated(self, layer: Layer) -> list[QuantParams]:
        """The file's parameters of the tensors that a layer reads and writes."""
        tensors = [*(self.network.tensors[value] for value in layer.inputs), *layer.outputs]
        return [tensor.params for tensor in tensors if tensor.params]

    # Scales and zero points

    def held_as(self, stated: QuantParams) -> QuantParams:
        """The same values in the type that the runtime computes with."""
        return stated

    def held_params(self, tensor: Tensor) -> QuantParams:
        """How a tensor is held, unless the arithmetic of its layer decides that."""
        assert tensor.params is not None
        return self.held_as(tensor.params)

    def constant(self, constant: QuantizedArray) -> tuple[Array, QuantParams]:
        """A constant with one scale, as an operand."""
        assert constant.params is not None
        held = self.held_as(constant.params)
        return self.quantize(constant.real, held).reshape(constant.codes.shape), held

    def shown(self, tensor: Tensor, held: QuantParams) -> QuantParams:
        """The integers in which a user sees the tensor."""
        assert tensor.params is not None
        return tensor.params

    def quantizer(self, y: QuantParams) -> Kernel:
        return kernels.Quantize(kernel_params(y))

    def dequantizer(self, x: QuantParams) -> Kernel:
        return kernels.Dequantize(kernel_params(x))

    def quantize(self, reals: Any, y: QuantParams) -> Array:
        with np.errstate(over="ignore"):
            reals = np.array(reals, np.float32, order="C", ndmin=1)
        out = np.empty(reals.shape, y.dtype)
        self.quantizer(y)(reals, out=out, threads=1)
        return out

    def reals(self, x: QuantParams) -> Array:
        """The value of every code."""
        out = np.empty(2**x.bits, np.float32)
        self.dequantizer(x)(all_codes(x.dtype), out=out, threads=1)
        return out

    def limits(self, tensor: Tensor, y: QuantParams) -> tuple[int, int]:
        """The codes at which the tensor saturates."""
        return y.lowest, y.highest

    def bounds(self, tensor: Tensor, y: QuantParams) -> tuple[int, int]:
        """The limits, narrowed by a folded Relu or Clip."""
        assert tensor.producer is not None
        if tensor.producer.bounds == (-np.inf, np.inf):
            return self.limits(tensor, y)  # making a quantizer for nothing takes long
        low, high = np.clip(self.quantize(tensor.producer.bounds, y), *self.limits(tensor, y))
        return int(low), int(high)

    def requantize(
        self, layer: Layer, multiplier: kernels.Multiplier, y: QuantParams
    ) -> kernels.Requantize:
        bounds = self.bounds(layer.output, y)
        return kernels.Requantize(multiplier, y.dtype, y.zero_point, bounds=bounds)

    # Layers. Those that give a table or a plain kernel leave the bounds to their caller.

    @abstractmethod
    def product(self, layer: Layer, x: QuantParams, weights: Weights) -> Product:
        """Conv, ConvTranspose, and Gemm or MatMul with constant weights."""

    @abstractmethod
    def variable_product(self, layer: Layer, a: QuantParams, b: QuantParams) -> Store: ...

    @abstractmethod
    def add(self, layer: Layer, a: QuantParams, b: QuantParams) -> Operation:
        """Add and Sub."""

    @abstractmethod
    def multiply(self, layer: Layer, a: QuantParams, b: QuantParams) -> Operation: ...

    @abstractmethod
    def rescale(self, tensor: Tensor, x: QuantParams) -> tuple[Array, QuantParams]:
        """The table for codes that were only moved or clamped on their way to `tensor`."""

    def concat(
        self, layer: Layer, inputs: Sequence[QuantParams]
    ) -> tuple[list[Array], QuantParams]:
        return [self.rescale(layer.output, x)[0] for x in inputs], self.held_params(layer.output)

    @abstractmethod
    def function(
        self, layer: Layer, x: QuantParams, function: Function
    ) -> tuple[Array, QuantParams]: ...

    @abstractmethod
    def average_pool(
        self, layer: Layer, x: QuantParams, window: Window
    ) -> tuple[Kernel, QuantParams]: ...

    @abstractmethod
    def global_pool(
        self, layer: Layer, x: QuantParams, size: Sequence[int]
    ) -> tuple[Kernel, QuantParams]: ...

    @abstractmethod
    def softmax(self, layer: Layer, x: QuantParams, length: int) -> tuple[Kernel, QuantParams]: ...

    @abstractmethod
    def bilinear(self, layer: Layer, old: Sequence[int], new: Sequence[int]) -> Bilinear:
        """From one height and width to another, in the input's integers."""


def multiplying(
    a: QuantParams, b: QuantParams, output: kernels.Requantize, y: QuantParams, bias: int = 0
) -> Operation:
    def build(entries: Array | None) -> Kernel:
        return kernels.Multiply(
            dtypes=(a.dtype, b.dtype),
            zero_points=(a.zero_point, b.zero_point),
            bias=bias,
            output=then(output, entries),
        )

    return Operation(build, y)


def accumulator_bits(*operands: QuantParams | Array) -> int:
    return 32 if all(operand.dtype.itemsize == 1 for operand in operands) else 64

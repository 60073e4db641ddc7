"""Set up the C kernels of one instruction set."""

from collections.abc import Sequence

import numpy as np

from qopt.kernels import _native
from qopt.kernels._arrays import INT32, INT64, Array, DType, Shape, limits
from qopt.kernels._descriptions import (
    CheckedTerm,
    Kernel,
    Lines,
    Lookup,
    Operand,
    Product,
    Store,
    Weights,
)
from qopt.kernels._methods import (
    InstructionSet,
    method_costs,
    pack_runs,
    pack_weights,
    product_fields,
)
from qopt.kernels._packing import pack_multiplier
from qopt.kernels._window import Window

# The least work for which a second thread pays, in multiply-accumulates, and
# what storing one output costs in the same unit.
_WORK_PER_THREAD = 2**17
_STORE_COST = 16


def _set_table(kernel: _native.Kernel, table: Lookup) -> None:
    kernel.set_table(np.roll(table.entries, table.lowest))


class CBackend:
    def __init__(self, index: int) -> None:
        self._index = index
        self._isa = InstructionSet(*_native.instruction_sets()[index])

    def _kernel(
        self,
        name: str,
        operands: Sequence[Operand] = (),
        output: Store | None = None,
        cost: int = 0,
        *,
        per_lane: bool = True,
        largest_sum: int = 2**31,
    ) -> _native.Kernel:
        """`cost` is per output. Without `per_lane`, the kernel itself indexes the multiplier."""
        kernel = _native.Kernel(self._index, name, max(_WORK_PER_THREAD // (cost + _STORE_COST), 1))
        for index, operand in enumerate(operands):
            kernel.set_operand(index, *operand)
        if output is not None:
            low, high = (bound - output.zero_point for bound in output.bounds)
            packed = pack_multiplier(output.multiplier, _native.MAX_PANEL, (low, high), largest_sum)
            packed = packed._replace(per_channel=packed.per_channel and per_lane)
            kernel.set_requantization(packed, output.dtype, output.zero_point, *output.bounds)
            if output.table is not None:
                _set_table(kernel, output.table)
        return kernel

    def requantize(self, output: Store) -> Kernel:
        return self._kernel("requantize", output=output)

    def look_up(self, table: Lookup) -> Kernel:
        kernel = self._kernel("look_up")
        _set_table(kernel, table)
        return kernel

    def copy(self, lines: Lines) -> Kernel:
        kernel, fields = self._kernel("copy"), lines._asdict()
        kernel.set_constant(fields.pop("starts"))
        kernel.set_line(**fields)
        return kernel

    def _product(self, name: str, product: Product, fields: dict[str, int]) -> _native.Kernel:
        operands = [(product.dtype, product.zero_point)]
        cost = fields["steps"] * fields["depth"]
        kernel = self._kernel(name, operands, product.output, cost, largest_sum=product.largest_sum)
        kernel.set_window(*product.window)
        kernel.set_product(**fields)
        return kernel

    def convolution(self, product: Product, weights: Weights, shape: Shape) -> Kernel:
        costs = method_costs(self._isa, product, weights, shape)
        method = min(costs, key=costs.__getitem__)
        if method not in weights.packed:
            weights.packed[method] = pack_weights(self._isa, method, product, weights)
        fields, panels = weights.packed[method]
        kernel = self._product(method.kernel, product, fields)
        kernel.set_constant(panels)
        return kernel

    def variable_product(
        self, product: Product, dtype: DType, zero_point: int, depth: int, columns: int
    ) -> Kernel:
        low, high = limits(dtype)
        fields = product_fields(self._isa, product, low - zero_point, high - zero_point)
        fields |= {"groups": 1, "inputs": depth, "outputs": columns}
        fields["steps"] = -(-depth // fields["depth"])
        run = self._product("convolution", product, fields)
        signed = np.int16 if dtype.itemsize == 1 else INT32

        def kernel(x: Array, matrices: Array, out: Array, threads: int) -> None:
            values = matrices.astype(signed) - zero_point
            bias = -fields["padding"] * values.sum(axis=1, dtype=INT64)
            run(
                x,
                pack_runs(self._isa, fields, values.swapaxes(1, 2)[:, :, None], bias),
                out,
                threads,
            )

        return kernel

    def add(
        self, terms: Sequence[CheckedTerm], bias: int, accumulator: DType, output: Store | None
    ) -> Kernel:
        kernel = self._kernel("add", [(term.dtype, term.zero_point) for term in terms], output)
        for index, term in enumerate(terms):
            kernel.set_term(index, term.factor, pack_multiplier(term.multiplier, 0))
        kernel.set_scalars(bias=bias, wide=accumulator == INT64)
        return kernel

    def multiply(
        self, operands: Sequence[Operand], bias: int, accumulator: DType, output: Store | None
    ) -> Kernel:
        kernel = self._kernel("multiply", operands, output)
        kernel.set_scalars(bias=bias, wide=accumulator == INT64)
        return kernel

    def float_add(
        self, dtypes: Sequence[DType], constants: Sequence[float], output: Store
    ) -> Kernel:
        kernel = self._kernel("float_add", [(dtype, 0) for dtype in dtypes], output)
        kernel.set_scalars(real=constants)
        return kernel

    def max_pool(self, window: Window, dtype: DType) -> Kernel:
        kernel = self._kernel("max_pool", [(dtype, 0)], cost=window.taps)
        kernel.set_window(*window)
        return kernel

    def average_pool(
        self,
        window: Window,
        counted: Sequence[int],
        operand: Operand,
        accumulator: DType,
        output: Store | None,
    ) -> Kernel:
        kernel = self._kernel("average_pool", [operand], output, 4 * window.taps, per_lane=False)
        kernel.set_window(*window, counted)
        per_count = output is not None and len(output.multiplier) > 1
        kernel.set_scalars(wide=accumulator == INT64, per_channel=per_count)
        return kernel

    def float_average_pool(
        self,
        window: Window,
        counted: Sequence[int],
        operand: Operand,
        constants: Sequence[float],
        output: Store,
    ) -> Kernel:
        kernel = self._kernel("float_average_pool", [operand], output, 4 * window.taps)
        kernel.set_window(*window, counted)
        kernel.set_scalars(real=constants)
        return kernel

    def softmax(self, dtype: DType, exponentials: Array, levels: float, output: Store) -> Kernel:
        kernel = self._kernel("softmax", [(dtype, 0)], output, cost=100)
        kernel.set_constant(exponentials)
        kernel.set_scalars(real=(levels, 0, 0))
        return kernel

    def quantize(self, output: Store, scale: Array, zero_point: Array, ties_away: bool) -> Kernel:
        kernel = self._kernel("quantize", output=output)
        kernel.set_constant(_scale_rows(scale, zero_point))
        kernel.set_scalars(per_channel=len(scale) > 1, ties_away=ties_away)
        return kernel

    def dequantize(self, dtype: DType, scale: Array, zero_point: Array, divides: bool) -> Kernel:
        kernel = self._kernel("dequantize", [(dtype, 0)])
        kernel.set_constant(_scale_rows(scale, zero_point))
        kernel.set_scalars(per_channel=len(scale) > 1, divides=divides)
        return kernel


def _scale_rows(scale: Array, zero_point: Array) -> Array:
    """The last channel's values repeat for the length of a span."""
    rows = np.empty((2, len(scale) + _native.MAX_SPAN), np.float32)
    rows[:, : len(scale)] = scale, zero_point
    rows[:, len(scale) :] = rows[:, len(scale) - 1, None]
    return rows

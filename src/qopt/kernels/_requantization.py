"""From accumulators to codes, alone or as the last step of another operator."""

from numpy.typing import DTypeLike

from qopt.kernels._arrays import (
    INT32,
    INT64,
    DType,
    KernelError,
    Shape,
    check_count,
    instance,
    integer,
    last_axis,
    limits,
    operand,
)
from qopt.kernels._backends import Backend
from qopt.kernels._descriptions import Kernel, Store
from qopt.kernels._multiplier import Multiplier
from qopt.kernels._operator import Unary
from qopt.kernels._tables import Table


class Requantize(Unary):
    """Scale int32 or int64 accumulators, add the zero point, clamp, and look up `table`.

    `bounds` narrows the clamp, for a fused Relu or Clip. Call it on accumulators, or
    pass it as the `output` of another operator, which then does it as it stores.
    """

    def __init__(
        self,
        multiplier: Multiplier,
        dtype: DTypeLike,
        zero_point: int = 0,
        *,
        bounds: tuple[int, int] | None = None,
        table: Table | None = None,
    ) -> None:
        instance(multiplier, Multiplier, "the multiplier")
        self.multiplier = multiplier
        self.dtype, self.zero_point = operand(dtype, zero_point)
        low, high = limits(self.dtype)
        if bounds is not None:
            if not isinstance(bounds, tuple | list) or len(bounds) != 2:
                raise KernelError(f"bounds must be (lowest, highest), not {bounds!r}")
            low = integer(bounds[0], low, high, "the lower bound")
            high = integer(bounds[1], low, high, "the upper bound")
        self.bounds = low, high
        if table is not None:
            instance(table, Table, "the table")
            if table.dtype != self.dtype:
                raise KernelError(f"the table takes {table.dtype}, but the codes are {self.dtype}")
        self.table = table
        lookup = None if table is None else table._lookup
        self._store = Store(multiplier, self.dtype, self.zero_point, self.bounds, lookup)
        super().__init__((INT32, INT64), self._store.output_dtype)

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        check_count(len(self.multiplier), last_axis(shapes[0]), "the multiplier")
        return shapes[0], backend.requantize(self._store)


def store_of(output: Requantize | None) -> Store | None:
    if output is None:
        return None
    instance(output, Requantize, "output")
    return output._store


def stored_type(output: Store | None, accumulator: DType, channels: int) -> DType:
    """Check an operator's `output`, and give the type of its result."""
    if output is None:
        return accumulator
    if channels == 1 and len(output.multiplier) > 1:
        raise KernelError(f"this operator takes one multiplier, not {len(output.multiplier)}")
    check_count(len(output.multiplier), channels, "the multiplier")
    return output.output_dtype

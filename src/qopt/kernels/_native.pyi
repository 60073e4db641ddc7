from collections.abc import Sequence

from qopt.kernels._arrays import Array, DType
from qopt.kernels._packing import PackedMultiplier

MAX_PANEL: int
MAX_SPAN: int

def instruction_sets() -> list[tuple[str, int, str | None]]: ...

class Kernel:
    def __init__(self, isa: int, name: str, grain: int) -> None: ...
    def set_operand(self, index: int, dtype: DType, zero_point: int) -> None: ...
    def set_constant(self, array: Array) -> None: ...
    def set_requantization(
        self, multiplier: PackedMultiplier, dtype: DType, zero_point: int, low: int, high: int
    ) -> None: ...
    def set_table(self, entries: Array) -> None: ...
    def set_window(
        self,
        kernel: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
        padding: Sequence[int],
        counted: Sequence[int] = ...,
    ) -> None: ...
    def set_product(self, **fields: int) -> None: ...
    def set_line(self, **fields: int) -> None: ...
    def set_term(self, index: int, factor: int, multiplier: PackedMultiplier) -> None: ...
    def set_scalars(
        self,
        *,
        bias: int = ...,
        wide: bool = ...,
        real: Sequence[float] = ...,
        per_channel: bool = ...,
        ties_away: bool = ...,
        divides: bool = ...,
    ) -> None: ...
    def __call__(self, x: Array, other: Array | None, y: Array, threads: int) -> None: ...

"""Concatenation, with each input brought to the output's scale by a table."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from qopt.kernels._arrays import (
    Array,
    KernelError,
    SetOnce,
    Shape,
    check_apart,
    check_array,
    check_output,
    check_threads,
    code_type,
    instance,
    integer,
    listed,
)
from qopt.kernels._tables import Table


class Concat(SetOnce):
    """Join arrays along `axis`. Each goes through its table; one with None is copied."""

    def __init__(self, tables: Sequence[Table | None], *, dtype: DTypeLike, axis: int = -1) -> None:
        self.output_dtype = code_type(dtype, "dtype")
        self._tables = listed(tables, "tables")
        self._axis = integer(axis, -64, 63, "the axis")
        if not self._tables:
            raise KernelError(
                "a Concat needs at least one input", "give a table, or None, for each"
            )
        for table in self._tables:
            if table is not None:
                instance(table, Table, "each table")
                if table.output_dtype != self.output_dtype:
                    raise KernelError(
                        f"a table gives {table.output_dtype}, not {self.output_dtype}"
                    )

    def output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes) != len(self._tables):
            raise KernelError(f"this Concat takes {len(self._tables)} inputs, not {len(shapes)}")
        rank = len(shapes[0])
        axis = integer(self._axis, -rank, rank - 1, f"the axis of shape {shapes[0]}") % rank
        if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
            raise KernelError(f"shapes {list(shapes)} must differ only along axis {self._axis}")
        return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])

    def __call__(self, *inputs: Array, out: Array | None = None, threads: int = 1) -> Array:
        for index, (x, table) in enumerate(zip(inputs, self._tables, strict=False)):
            check_array(x, (self.output_dtype if table is None else table.dtype,), f"input {index}")
        shape = self.output_shape(*(x.shape for x in inputs))
        check_threads(threads)
        if out is None:
            out = np.empty(shape, self.output_dtype)
        else:
            check_output(out, shape, self.output_dtype)
            for x in inputs:
                check_apart(out, x, in_place=False)

        axis, start = self._axis % len(shape), 0
        # Otherwise the rows of a part are not evenly spaced, and a table cannot write them.
        whole = axis == len(shape) - 1 or math.prod(shape[:axis]) == 1
        for x, table in zip(inputs, self._tables, strict=True):
            part = out[(slice(None),) * axis + (slice(start, start + x.shape[axis]),)]
            start += x.shape[axis]
            if table is None:
                part[...] = x
            elif whole:
                table(x, out=part, threads=threads)
            else:
                part[...] = table(x, threads=threads)
        return out

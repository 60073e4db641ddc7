"""Steps on arrays, and the memory that they share.

Layers are lowered on stand-ins: arrays that are never written, with the shape that ONNX gives
them and strides that say how they lie in memory. A Transpose, a Slice and most Reshapes are then
NumPy views and cost nothing. `finish` moves every view into one arena, where buffers whose
lives do not overlap share their bytes.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qopt import kernels
from qopt.graph.core import Array
from qopt.kernels._arrays import all_codes, has_even_rows, look_up
from qopt.kernels._operator import without_checks

Kernel = Callable[..., Any]  # (*inputs, out=, threads=)
Order = Sequence[int]  # axes, from the outermost in memory

CHANNELS_LAST = (0, 2, 3, 1)
_ALIGNMENT = 64
_SHORT_ROW = 4


@dataclass(eq=False)
class Step:
    kernel: Kernel
    inputs: list[Array]
    outs: list[Array]
    with_table: Callable[[Array], Kernel] | None = None  # the same step, looking up as it stores
    entries: Array | None = None  # if the step is only a table, or only a copy


def order_of(view: Array) -> list[int]:
    return sorted(range(view.ndim), key=lambda a: (view.shape[a] > 1, -abs(view.strides[a])))


def _root(view: Array) -> Array:
    while isinstance(view.base, np.ndarray):
        view = view.base
    return view


def _address(view: Array) -> int:
    return int(view.ctypes.data)


def _elements(view: Array) -> tuple[Any, ...]:
    """Equal for two views of the same elements in the same order."""
    axes = [(size, step) for size, step in zip(view.shape, view.strides, strict=True) if size > 1]
    return _address(view), view.dtype, *axes


def reshaped(view: Array, shape: Sequence[int]) -> Array | None:
    """None where that would take a copy."""
    result = view.reshape(shape)
    return result if _root(result) is _root(view) else None


def copy_into(out: Array, x: Array) -> None:
    """NumPy's inner loop runs along the destination's rows, and is slow if they are short."""
    order = order_of(out)
    if order and 1 < out.shape[order[-1]] <= _SHORT_ROW and order_of(x) != order:
        out, x = np.moveaxis(out, order[-1], 0), np.moveaxis(x, order[-1], 0)
        for index in range(len(out)):
            out[index] = x[index]
    else:
        out[...] = x


def _copy(x: Array, *, out: Array, threads: int) -> None:
    copy_into(out, x)


class Assembler:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._buffers: dict[int, Array] = {}
        self._copies: dict[tuple[Any, ...], Array] = {}

    def new(self, shape: Sequence[int], dtype: DTypeLike, order: Order | None = None) -> Array:
        order = range(len(shape)) if order is None else order
        buffer = np.empty([shape[axis] for axis in order], dtype)
        self._buffers[id(buffer)] = buffer
        return buffer.transpose(np.argsort(order).tolist())

    def emit(
        self,
        kernel: Kernel,
        inputs: Sequence[Array],
        *outs: Array,
        with_table: Callable[[Array], Kernel] | None = None,
    ) -> None:
        """A step without `outs` is kept for its effects."""
        self._steps.append(Step(kernel, list(inputs), list(outs), with_table))

    def arranged(self, view: Array, order: Order | None = None, *, whole: bool = False) -> Array:
        """The view with its axes in `order`, copied if a kernel could not take it as it lies."""
        turned = view if order is None else view.transpose(order)
        if turned.flags.c_contiguous or (not whole and has_even_rows(turned)):
            return turned
        if id(_root(view)) not in self._buffers:
            return np.ascontiguousarray(turned)
        key = turned.shape, _elements(turned)
        if key not in self._copies:
            self._copies[key] = self.new(turned.shape, view.dtype)
            self.copy(turned, self._copies[key])
        return self._copies[key]

    def copy(self, x: Array, out: Array) -> None:
        order = order_of(out)
        x, out = x.transpose(order), out.transpose(order)
        is_code = x.dtype.kind in "iu" and x.itemsize <= 2 and x.dtype == out.dtype
        self._steps.append(Step(_copy, [x], [out], entries=all_codes(x.dtype) if is_code else None))

    def map(self, kernel: Kernel, x: Array, dtype: DTypeLike, order: Order | None = None) -> Array:
        """Apply an elementwise kernel. The result lies in `order`, by default as `x` does."""
        order = order_of(x) if order is None else order
        out = self.new(x.shape, dtype, order)
        self.emit(kernel, [self.arranged(x, order)], out.transpose(order))
        return out

    def table(self, entries: Array, x: Array, out: Array | None = None) -> Array:
        if _is_identity(entries, x):
            if out is None:
                return x
            self.copy(x, out)
            return out
        order = order_of(x if out is None else out)
        if out is None:
            out = self.new(x.shape, entries.dtype, order)
        if not has_even_rows(out.transpose(order)):
            self.copy(self.table(entries, x), out)
            return out
        ends = [self.arranged(x, order)], [out.transpose(order)]
        build = partial(_two_tables, entries, x.dtype)
        self._steps.append(Step(kernels.Table(entries, x.dtype), *ends, build, entries))
        return out

    def finish(self, inputs: Sequence[Array], outputs: Sequence[Array], threads: int) -> "Program":
        steps = _fused(_needed(self._steps, outputs), outputs)
        lives: dict[int, list[int]] = {}
        uses = [inputs, *(step.inputs + step.outs for step in steps), outputs]
        for time, views in enumerate(uses):
            for key in (id(_root(view)) for view in views):
                if key in self._buffers:
                    lives.setdefault(key, [time, time])[1] = time
        offsets, size = _place({key: self._buffers[key].nbytes for key in lives}, lives)
        arena = np.zeros(size + _ALIGNMENT, np.uint8)
        start = -_address(arena) % _ALIGNMENT

        def moved(view: Array) -> Array:
            root = _root(view)
            if id(root) not in offsets:
                return view
            offset = start + offsets[id(root)] + _address(view) - _address(root)
            return np.ndarray(view.shape, view.dtype, arena.data, offset, view.strides)

        calls = []
        for step in steps:
            outs = list(map(moved, step.outs))
            out = outs[0] if len(outs) == 1 else outs
            calls.append(partial(step.kernel, *map(moved, step.inputs), out=out, threads=threads))
        return Program(list(map(moved, inputs)), calls, list(map(moved, outputs)))


@dataclass
class Program:
    """Its arrays never move, so the kernels check them on the first run only."""

    inputs: list[Array]
    calls: list[partial[Any]]
    outputs: list[Array]
    _repeats: list[Callable[[], Any]] | None = None

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        for view, array in zip(self.inputs, arrays, strict=True):
            view[...] = array
        for call in self._repeats or self.calls:
            call()
        self._repeats = self._repeats or list(map(without_checks, self.calls))
        return [view.copy() for view in self.outputs]


def _is_identity(entries: Array, x: Array) -> bool:
    return entries.dtype == x.dtype and np.array_equal(entries, all_codes(x.dtype))


def _two_tables(first: Array, dtype: DTypeLike, second: Array) -> Kernel:
    return kernels.Table(look_up(second, first), dtype)


def _needed(steps: list[Step], outputs: Sequence[Array]) -> list[Step]:
    read, needed = {id(_root(view)) for view in outputs}, []
    for step in reversed(steps):
        if not step.outs or any(id(_root(out)) in read for out in step.outs):
            read.update(id(_root(view)) for view in step.inputs)
            needed.append(step)
    return needed[::-1]


def _fused(steps: list[Step], outputs: Sequence[Array]) -> list[Step]:
    """A step whose result only a table or a copy reads does that work as it stores."""
    readers: dict[int, list[Step | None]] = defaultdict(list)
    for view in outputs:
        readers[id(_root(view))].append(None)
    for step in steps:
        for view in step.inputs:
            readers[id(_root(view))].append(step)
    absorbed = set()
    for step in steps:
        if step in absorbed or step.with_table is None:
            continue
        (out,) = step.outs
        dtype, entries = out.dtype, all_codes(out.dtype)
        while len(found := readers[id(_root(out))]) == 1 and (reader := found[0]):
            if reader.entries is None or _elements(reader.inputs[0]) != _elements(out):
                break
            target = reshaped(reader.outs[0], out.shape)
            if target is None or not has_even_rows(target):
                break
            entries, out = look_up(reader.entries, entries), target
            absorbed.add(reader)
        if entries.dtype != dtype or not np.array_equal(entries, all_codes(dtype)):
            step.kernel = step.with_table(entries)
        step.outs = [out]
    return [step for step in steps if step not in absorbed]


def _place(sizes: dict[int, int], lives: dict[int, list[int]]) -> tuple[dict[int, int], int]:
    """The largest buffers first, each at the lowest offset that is free for all its life."""
    offsets: dict[int, int] = {}
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        born, dies = lives[key]
        offset = 0
        rivals = (other for other in offsets if lives[other][0] <= dies and born <= lives[other][1])
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + sizes[key] <= offsets[other]:
                break
            offset = max(offset, -(-(offsets[other] + sizes[other]) // _ALIGNMENT) * _ALIGNMENT)
        offsets[key] = offset
    return offsets, max((offsets[key] + sizes[key] for key in sizes), default=0)

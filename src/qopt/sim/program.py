"""Steps on arrays, and the memory that they share.

Layers are lowered on stand-ins: arrays that are never written, with the shape that ONNX gives
them and strides that say how they lie in memory. A Transpose, a Slice and most Reshapes are then
NumPy views and cost nothing. `finish` moves every view into one arena, where buffers whose
lives do not overlap share their bytes. Only a run's inputs and outputs lie outside it, so that
neither is copied.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from qopt import kernels
from qopt.graph.core import Array
from qopt.kernels._arrays import all_codes, has_even_rows, look_up
from qopt.kernels._copy import Copy
from qopt.kernels._operator import Binary, Unary, bind

Kernel = Callable[..., Any]  # (*inputs, out=, threads=)
Order = Sequence[int]  # axes, from the outermost in memory

CHANNELS_LAST = (0, 2, 3, 1)
_ALIGNMENT = 64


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
    axes: list[tuple[int, int]] = []
    for size, step in zip(view.shape, view.strides, strict=True):
        if size > 1:
            continued = axes.pop()[0] if axes and axes[-1][1] == size * step else 1
            axes.append((continued * size, step))
    return _address(view), view.dtype, *axes


def reshaped(view: Array, shape: Sequence[int]) -> Array | None:
    """None where that would take a copy."""
    result = view.reshape(shape)
    return result if _root(result) is _root(view) else None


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
        self._steps.append(
            Step(Copy(), [x], [out], entries=all_codes(x.dtype) if is_code else None)
        )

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
        """The inputs are whole buffers, in the order of their axes."""
        ends = list(inputs)
        for view in outputs:
            ends.append(self._own_buffer(view, ends))
        outputs = ends[len(inputs) :]
        steps = _fused(_needed(self._steps, outputs), outputs)
        outside = {id(_root(view)): index for index, view in enumerate(ends)}
        lives: dict[int, list[int]] = {}
        for time, step in enumerate(steps):
            for key in (id(_root(view)) for view in step.inputs + step.outs):
                if key in self._buffers and key not in outside:
                    lives.setdefault(key, [time, time])[1] = time
        offsets, size = _place({key: self._buffers[key].nbytes for key in lives}, lives)
        arena = np.zeros(size + _ALIGNMENT, np.uint8)
        start = -_address(arena) % _ALIGNMENT

        def moved(view: Array) -> Array | _Outside:
            key = id(root := _root(view))
            if key not in self._buffers:
                return view
            offset = _address(view) - _address(root)
            if key in outside:
                return _Outside(outside[key], view.shape, view.dtype, offset, view.strides)
            offset += start + offsets[key]
            return np.ndarray(view.shape, view.dtype, arena.data, offset, view.strides)

        calls = [
            _Call(step.kernel, list(map(moved, step.inputs)), list(map(moved, step.outs)), threads)
            for step in steps
        ]
        types = [(view.shape, view.dtype) for view in ends]
        return Program(types[: len(inputs)], calls, types[len(inputs) :])

    def _own_buffer(self, view: Array, taken: Sequence[Array]) -> Array:
        """The view, if it is all of a buffer that none of `taken` lies in, or else a copy."""
        root = _root(view)
        whole = view.flags.c_contiguous and view.nbytes == root.nbytes and id(root) in self._buffers
        if whole and not any(root is _root(other) for other in taken):
            return view
        out = self.new(view.shape, view.dtype)
        self.copy(view, out)
        return out


class _Outside(NamedTuple):
    """A view of one of a run's inputs or outputs, which are other arrays each time."""

    end: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    strides: tuple[int, ...]

    def of(self, ends: Sequence[Array]) -> Array:
        return np.ndarray(self.shape, self.dtype, ends[self.end], self.offset, self.strides)


@dataclass
class _Call:
    """Its arrays lie alike in every run, so an operator checks them in the first only."""

    kernel: Kernel
    inputs: list[Array | _Outside]
    outs: list[Array | _Outside]
    threads: int
    repeat: Callable[[], None] | None = None  # after the first run, if all lies in the arena
    _unchecked: Kernel | None = None

    def run(self, ends: Sequence[Array]) -> None:
        inputs = [view.of(ends) if isinstance(view, _Outside) else view for view in self.inputs]
        outs = [view.of(ends) if isinstance(view, _Outside) else view for view in self.outs]
        other = inputs[1] if len(inputs) > 1 else None
        if self._unchecked:
            self._unchecked(inputs[0], other, outs[0], self.threads)
            return
        self.kernel(*inputs, out=outs[0] if len(outs) == 1 else outs, threads=self.threads)
        if isinstance(self.kernel, Unary | Binary | Copy):
            self._unchecked = self.kernel._without_checks(*inputs, out=outs[0])
        if self._unchecked and not any(isinstance(v, _Outside) for v in self.inputs + self.outs):
            self.repeat = bind(self._unchecked, inputs[0], other, outs[0], self.threads)


class Program(NamedTuple):
    inputs: list[tuple[tuple[int, ...], np.dtype[Any]]]  # the shape and the type of each
    calls: list[_Call]
    outputs: list[tuple[tuple[int, ...], np.dtype[Any]]]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        ends = [_as_planned(x, *planned) for x, planned in zip(arrays, self.inputs, strict=True)]
        ends += [np.empty(shape, dtype) for shape, dtype in self.outputs]
        for call in self.calls:
            if call.repeat:
                call.repeat()
            else:
                call.run(ends)
        return ends[len(self.inputs) :]


def _as_planned(array: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if (
        array.shape == shape
        and array.dtype == dtype
        and array.flags.c_contiguous
        and array.flags.aligned
    ):
        return array
    planned = np.empty(shape, dtype)
    planned[...] = array
    return planned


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

"""Copies between layouts, for the simulator. NumPy's are slow where the output's rows are short."""

from typing import NamedTuple

import numpy as np

from qopt.kernels._arrays import INT64, Array, KernelError
from qopt.kernels._backends import current_backend, load_backend
from qopt.kernels._descriptions import Kernel, Lines

_LEAST_ELEMENTS = 1024  # NumPy copies fewer in less time than planning takes
_LONG_RUN = 1024  # bytes
_LONG_LINE = 16  # runs
_MOST_PLANES = 4  # as in csrc/copy.h, which also needs a long line for them
_LINE_REACH = 16 * 1024  # bytes, so that the next line finds its neighbours in the L1 cache


class Copy:
    """out = x, or out = x.take(indices, axis), with any strides. They must not overlap."""

    def __init__(self, indices: Array | None = None, axis: int = 0) -> None:
        self._indices, self._axis = indices, axis
        self._backend = current_backend()
        self._kernels: dict[tuple[object, ...], Kernel | None] = {}

    def __call__(self, x: Array, *, out: Array, threads: int = 1) -> None:
        if kernel := self._without_checks(x, out=out):
            kernel(x, None, out, threads)
        else:
            out[...] = x if self._indices is None else x.take(self._indices, self._axis)

    def _without_checks(self, x: Array, *, out: Array) -> Kernel | None:
        layout = x.shape, x.strides, x.dtype, out.shape, out.strides, out.dtype
        if layout not in self._kernels:
            self._kernels[layout] = self._prepare(x, out)
        return self._kernels[layout]

    def _prepare(self, x: Array, out: Array) -> Kernel | None:
        shape = list(x.shape)
        if self._indices is not None:
            if ((self._indices < 0) | (self._indices >= shape[self._axis])).any():
                raise KernelError(f"an index lies outside axis {self._axis} of {x.shape}")
            shape[self._axis] = len(self._indices)
        if tuple(shape) != out.shape:
            raise KernelError(f"out must have shape {tuple(shape)}, not {out.shape}")
        if x.dtype != out.dtype or x.dtype.kind not in "biuf" or out.size < _LEAST_ELEMENTS:
            return None
        return load_backend(self._backend).copy(_lines(x, out, self._indices, self._axis))


class _Axis(NamedTuple):
    size: int
    x_stride: int
    y_stride: int

    @property
    def longer_stride(self) -> int:
        return max(abs(self.x_stride), abs(self.y_stride))

    @property
    def nesting(self) -> tuple[bool, int]:
        """Greater for an outer loop. Threads divide the outermost, but no cache line."""
        shorter_stride = min(abs(self.x_stride), abs(self.y_stride))
        return self.size * abs(self.y_stride) >= _LONG_RUN, shorter_stride


def _lines(x: Array, out: Array, indices: Array | None, indexed: int) -> Lines:
    axes = list(map(_Axis, out.shape, x.strides, out.strides))
    loops = []  # for each axis that is not inside a line: its positions in x, and its strides
    if indices is not None:
        loops.append((indices, axes.pop(indexed)))
    axes = sorted((axis for axis in axes if axis.size > 1), key=lambda axis: abs(axis.y_stride))
    run = x.itemsize
    while axes and axes[0].x_stride == axes[0].y_stride == run < _LONG_RUN:
        run *= axes.pop(0).size
    if _weaves(axes, run):
        planes = axes.pop(0)
        line = (axes := _merged(axes))[0]
    else:
        planes, axes = _Axis(1, 0, 0), _merged(axes) or [_Axis(1, 0, 0)]
        line = min(axes, key=lambda axis: (-min(axis.size, _LONG_LINE), axis.longer_stride))
    loops += [(np.arange(axis.size), axis) for axis in axes if axis is not line]

    starts = np.zeros((1, 2), INT64)
    for positions, axis in sorted(loops, key=lambda loop: loop[1].nesting, reverse=True):
        offsets = np.stack([positions * axis.x_stride, np.arange(axis.size) * axis.y_stride], 1)
        starts = (starts[:, None] + offsets).reshape(-1, 2)
    return Lines(starts, line.size, run, line.x_stride, line.y_stride, *planes[:2])


def _weaves(axes: list[_Axis], run: int) -> bool:
    """Whether a few planes of bytes take turns in the output, as colours or shuffled groups do."""
    if run > 1 or len(axes) < 2:
        return False
    planes, line = axes[:2]
    adjacent = (planes.y_stride, line.x_stride, line.y_stride) == (1, 1, planes.size)
    return adjacent and planes.size <= _MOST_PLANES and line.size >= _LONG_LINE


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """From the innermost on, an axis joins the one before if it continues it in both arrays."""
    merged = axes[:1]
    for axis in axes[1:]:
        size, x_stride, y_stride = merged[-1]
        continues = axis[1:] == (size * x_stride, size * y_stride)
        if continues and axis.size * axis.longer_stride <= _LINE_REACH:
            merged[-1] = _Axis(size * axis.size, x_stride, y_stride)
        else:
            merged.append(axis)
    return merged

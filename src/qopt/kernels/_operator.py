"""What all operators share: checks on each call, and a kernel prepared once per input shape."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np

from qopt.kernels._arrays import (
    Array,
    DType,
    KernelError,
    SetOnce,
    Shape,
    check_apart,
    check_array,
    check_output,
    check_threads,
    integer,
)
from qopt.kernels._backends import Backend, current_backend, load_backend
from qopt.kernels._descriptions import Kernel

_SHAPES_KEPT = 64


class Operator(SetOnce):
    """Its constants are fixed when it is built, so several threads may call it at once."""

    _inputs: ClassVar[int] = 1
    _in_place: ClassVar[bool] = False

    def __init__(self, output_dtype: DType) -> None:
        self.output_dtype = output_dtype
        self.backend = current_backend()
        self._prepared: dict[tuple[Shape, ...], tuple[Shape, Kernel]] = {}

    def _prepare(self, backend: Backend, *shapes: Shape) -> tuple[Shape, Kernel]:
        """Check the inputs' shapes; give the output's shape and the kernel."""
        raise NotImplementedError

    def _for_shapes(self, shapes: tuple[Shape, ...]) -> tuple[Shape, Kernel]:
        prepared = self._prepared.get(shapes)
        if prepared is None:
            if len(self._prepared) >= _SHAPES_KEPT:
                self._prepared.clear()
            prepared = self._prepared[shapes] = self._prepare(load_backend(self.backend), *shapes)
        return prepared

    def output_shape(self, *shapes: Shape) -> Shape:
        """The result's shape for inputs of these shapes. Does any packing that they need."""
        if len(shapes) != self._inputs:
            raise KernelError(
                f"this operator takes {self._inputs} input shape(s), not {len(shapes)}"
            )
        checked = tuple(tuple(integer(n, 0, 2**62, "a size") for n in shape) for shape in shapes)
        return self._for_shapes(checked)[0]

    def _without_checks(self, *inputs: Array, out: Array) -> Kernel | None:
        """Its own kernel, for arrays that lie as those of a call that has succeeded."""
        return self._for_shapes(tuple(x.shape for x in inputs))[1] if out.size else None

    def _run(self, x: Array, other: Array | None, out: Array | None, threads: int) -> Array:
        shape, kernel = self._for_shapes((x.shape,) if other is None else (x.shape, other.shape))
        check_threads(threads)
        if out is None:
            out = np.empty(shape, self.output_dtype)
        else:
            check_output(out, shape, self.output_dtype)
            check_apart(out, x, in_place=self._in_place)
            if other is not None:
                check_apart(out, other, in_place=self._in_place)
        if out.size:
            kernel(x, other, out, threads)
        return out


class Unary(Operator):
    def __init__(self, dtypes: tuple[DType, ...], output_dtype: DType) -> None:
        super().__init__(output_dtype)
        self._dtypes = dtypes

    def __call__(self, x: Array, *, out: Array | None = None, threads: int = 1) -> Array:
        check_array(x, self._dtypes, "the input")
        return self._run(x, None, out, threads)


class Binary(Operator):
    _inputs = 2

    def __init__(self, a: DType, b: DType, output_dtype: DType) -> None:
        super().__init__(output_dtype)
        self._a_dtypes, self._b_dtypes = (a,), (b,)

    def __call__(self, a: Array, b: Array, *, out: Array | None = None, threads: int = 1) -> Array:
        check_array(a, self._a_dtypes, "the first input")
        check_array(b, self._b_dtypes, "the second input")
        return self._run(a, b, out, threads)


def bind(kernel: Kernel, *arguments: Any) -> Callable[[], None]:
    """A call to repeat. Between layers the caches are cold, and reading arguments takes long."""
    if hasattr(kernel, "bind"):
        return cast(Callable[[], None], kernel.bind(*arguments))
    return partial(kernel, *arguments)

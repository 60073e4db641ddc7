"""Choose who does the arithmetic: one of the C instruction sets, or numba."""

import functools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeAlias

from qopt.kernels._arrays import KernelError

if TYPE_CHECKING:
    from qopt.kernels._c_backend import CBackend
    from qopt.kernels._numba_backend import NumbaBackend

Backend: TypeAlias = "CBackend | NumbaBackend"

_REBUILD = "reinstall qopt where GCC or Clang is present"
_chosen: ContextVar[str | None] = ContextVar("backend", default=None)


@functools.cache
def _instruction_sets() -> tuple[str, ...]:
    try:
        from qopt.kernels._native import instruction_sets
    except ImportError:
        return ()
    return tuple(name for name, _, _ in instruction_sets())


@functools.cache
def _announce_fallback() -> None:
    logging.getLogger("qopt.kernels").warning(
        "qopt: the C kernels are not built, so numba runs them: same results, much slower. "
        "For speed, %s.",
        _REBUILD,
    )


def available_backends() -> tuple[str, ...]:
    """The back ends that run on this machine, fastest first."""
    return (*_instruction_sets(), "numba")


def _resolve(name: str, source: str) -> str:
    built = _instruction_sets()
    if name == "c" and built:
        return built[0]
    if name in available_backends():
        return name
    choices = ", ".join(("c", *built, "numba")) if built else f"numba, or {_REBUILD}"
    raise KernelError(f"{source} asks for {name!r}, which does not run here", f"choose {choices}")


def current_backend() -> str:
    """The back end that an operator gets if it is built now."""
    if chosen := _chosen.get():
        return chosen
    if asked := os.environ.get("QOPT_BACKEND"):
        return _resolve(asked.strip().lower(), "QOPT_BACKEND")
    if not _instruction_sets():
        _announce_fallback()
    return available_backends()[0]


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Operators built in this block run on `name`, whatever QOPT_BACKEND says."""
    token = _chosen.set(_resolve(name, "use_backend"))
    try:
        yield
    finally:
        _chosen.reset(token)


@functools.cache
def load_backend(name: str) -> Backend:
    if name == "numba":
        from qopt.kernels._numba_backend import NumbaBackend

        return NumbaBackend()
    from qopt.kernels._c_backend import CBackend

    return CBackend(_instruction_sets().index(name))

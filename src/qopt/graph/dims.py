"""Dimensions that are only known when the model runs.

A free dimension is a product of symbols and a whole number, which is enough to
see that [N, 3, 4] reshaped to [-1, 12] is [N, 12]. Any other arithmetic gives a
new symbol, and any question that needs the number raises `Undecided`.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

ANONYMOUS = "?"


class Undecided(Exception):
    """The answer depends on a shape that is not fixed."""


@dataclass(frozen=True, slots=True)
class Free:
    symbols: tuple[str, ...]
    factor: int = 1

    @staticmethod
    def anonymous(origin: str) -> Free:
        """A symbol that equals only those made from the same `origin`."""
        if len(origin) > 200:
            origin = hashlib.sha256(origin.encode()).hexdigest()
        return Free((ANONYMOUS + origin,))

    @property
    def name(self) -> str | None:
        """The model's own name for this dimension, if it has one."""
        if self.factor == 1 and len(self.symbols) == 1 and self.symbols[0][0] != ANONYMOUS:
            return self.symbols[0]
        return None

    def __str__(self) -> str:
        return self.name or ANONYMOUS

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Free):
            return Free(tuple(sorted(self.symbols + other.symbols)), self.factor * other.factor)
        if not isinstance(other, int):
            raise Undecided
        return Free(self.symbols, self.factor * other) if other else 0

    __rmul__ = __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        divisor = other if isinstance(other, Free) else Free((), other)
        left = Counter(self.symbols)
        left.subtract(divisor.symbols)
        if not divisor.factor or self.factor % divisor.factor or min(left.values()) < 0:
            return Free.anonymous(f"{self!r}//{other!r}")
        symbols, factor = tuple(sorted(left.elements())), self.factor // divisor.factor
        return Free(symbols, factor) if symbols else factor

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else Free.anonymous(f"{self!r}+{other!r}")

    __radd__ = __add__

    def __sub__(self, other: Dim) -> Dim:
        return 0 if other == self else self + other * -1

    def _undecided(self, *_: object) -> NoReturn:
        raise Undecided

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = __float__ = __neg__ = _undecided
    __rsub__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _undecided
    __pow__ = __rpow__ = __abs__ = _undecided


Dim = int | Free
Shape = tuple[Dim, ...]


def is_fixed(shape: Sequence[Dim] | None) -> bool:
    return shape is not None and Free not in map(type, shape)


def product(dims: Sequence[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def show_shape(shape: Sequence[Dim] | None) -> str:
    return "[" + ("unknown" if shape is None else ", ".join(map(str, shape))) + "]"

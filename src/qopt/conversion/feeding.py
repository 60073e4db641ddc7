"""Bring the caller's data to the rewritten model, in a form that can be read several times."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.data.preprocessing import Preprocessing
from qopt.data.stacks import Stack
from qopt.errors import QoptError
from qopt.graph.core import Array, Graph, Value
from qopt.graph.extract import extract
from qopt.graph.protos import numpy_dtype
from qopt.graph.runtime import RunError, Session
from qopt.graph.save import to_model

Steps = Mapping[str, Preprocessing]


class Feeding:
    """`steps` are for the original's inputs, and `ranged` names those that have no data."""

    def __init__(
        self, original: Graph, edited: Graph, steps: Steps, ranged: Collection[str]
    ) -> None:
        self._original = original
        self._before, self._now = (
            {v.name: v for v in graph.inputs if v.name not in (*graph.defaults, *ranged)}
            for graph in (original, edited)
        )
        self._halved = edited.info.two_bytes.keys() - original.info.two_bytes.keys()
        self._inner = [name for name in self._now if name not in self._before]
        folded = edited.info.folded
        self._steps = {
            name: Preprocessing(fit=step.fit) if name in (*folded, *self._halved) else step
            for name, step in steps.items()
        }
        if self._inner and (
            folded or self._halved or not original.values().keys() >= {*self._inner}
        ):
            raise QoptError(
                "convert cannot compute the data for this --start",
                "run `qopt rewrite` first, and convert its result with data for its own inputs",
            )

    @property
    def pixels(self) -> dict[str, Any]:
        """The preprocessing that is left to do, as the arguments of `quantize`."""
        left = {n: s for n, s in self._steps.items() if n in self._now and n not in self._halved}
        own = {
            n: step
            for n, step in left.items()
            if replace(step, swap_rb=False) != Preprocessing(fit=step.fit)
        }
        return {
            "mean": {name: step.mean for name, step in own.items()} or None,
            "std": {name: step.std for name, step in own.items()} or None,
            "swap_rb": any(step.swap_rb for step in left.values()),
            "resize": {name: str(step.fit) for name, step in left.items()},
        }

    def data(self, given: Data, scratch: Path) -> Data:
        if self._halved or self._inner:
            return self._computed(given, scratch)
        if isinstance(given, Iterator):
            return Dataset(given, list(self._now.values()), self._steps)
        return given

    def _computed(self, given: Data, scratch: Path) -> Data:
        """An unchanged input that has a source of its own is still read from there."""
        kept: dict[str, Any] = {}
        if isinstance(given, Mapping):
            kept = {
                n: source for n, source in given.items() if n in self._now.keys() - self._halved
            }
            given = {n: source for n, source in given.items() if self._inner or n not in kept}
        read = [
            value if name in self._halved else self._now.get(name, value)
            for name, value in self._before.items()
            if self._inner or name not in kept
        ]
        files = {
            n: scratch / f"{number}.npy" for number, n in enumerate(self._now) if n not in kept
        }
        stacks = {name: Stack(file) for name, file in files.items()}
        for sample in self._with_inner(Dataset(given, read, self._steps)):
            for name, stack in stacks.items():
                value = self._now[name]
                array = _as_bytes(sample[name], value) if name in self._halved else sample[name]
                stack.append(array.astype(numpy_dtype(value.dtype))[None])
        return kept | files

    def _with_inner(self, feeds: Dataset) -> Iterator[dict[str, Array]]:
        if not self._inner:
            yield from feeds
            return
        values = self._original.values()
        front = extract(self._original, [], [values[name] for name in self._inner])
        types = {value.name: numpy_dtype(value.dtype) for value in front.inputs}
        try:
            session = Session(to_model(front).SerializeToString())
            for sample in feeds:
                yield sample | session.run(
                    {n: a.astype(types[n]) for n, a in sample.items() if n in types}
                )
        except RunError as error:
            raise QoptError(f"the model does not run on the data: {error}", "check them") from None


def _as_bytes(array: Array, value: Value) -> Array:
    whole = array.clip(0, 65535).astype("<u2")
    if (whole != array).any():
        raise QoptError(
            f"--two-bytes needs whole numbers of 0 to 65,535, and {value.name!r} gets others",
            "give the frames as the sensor does, with --fold-preprocessing for any scaling",
        )
    return whole.reshape(-1).view("uint8").reshape(value.shape)

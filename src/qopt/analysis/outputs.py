"""Judge a model's outputs, each part of a concatenated one on its own scale."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from qopt.analysis.layer_runner import LayerRunner, is_real
from qopt.analysis.reports import Agreement, OutputFigures
from qopt.graph.core import Array
from qopt.graph.parts import Part, output_parts
from qopt.sim.network import Tensor
from qopt.tasks.sqnr import ErrorSum
from qopt.tasks.variety import Variety, is_stuck


class MeasuredTensors:
    """Where an error's cost is measured: the outputs, or the last real values before them.

    Labels, and whatever follows a shape that depends on the data, have no SQNR.
    """

    def __init__(self, runner: LayerRunner) -> None:
        network = runner.network
        outputs = {value.name: network.tensors.get(value) for value in network.graph.outputs}
        self.parts = [
            (tensor, part)
            for part in output_parts(network.graph)
            if (tensor := outputs[part.output]) and is_real(tensor)
        ]
        self.indirect = [name for name, t in outputs.items() if t is None or not is_real(t)]
        seen = {tensor for tensor, _ in self.parts}
        pending = [network.tensors[value] for value in network.results]
        while pending:
            if (tensor := pending.pop(0)) not in seen:
                seen.add(tensor)
                if is_real(tensor):
                    self.parts.append((tensor, Part("", tensor.name)))
                elif tensor.producer:
                    pending += runner.reads[tensor.producer]
        self.tensors = {tensor for tensor, _ in self.parts}

    def errors(self) -> list[ErrorSum]:
        return [ErrorSum() for _ in self.parts]

    def add(
        self, errors: list[ErrorSum], exact: Mapping[Tensor, Array], got: Mapping[Tensor, Array]
    ) -> None:
        """A tensor that `got` lacks is exact."""
        for error, (tensor, part) in zip(errors, self.parts, strict=True):
            expected = part.take(exact[tensor])
            error.add(expected, part.take(got.get(tensor, exact[tensor])) - expected)


def cost_of(errors: list[ErrorSum]) -> float:
    """Noise over signal, with every part counting alike. One that is all 0 has no scale."""
    ratios = [error.ratio for error in errors if error.signal]
    return sum(ratios) / len(ratios) if ratios else 0.0


class Output:
    """The figures of one part of an output."""

    def __init__(self, output: str, name: str) -> None:
        self.output, self.name = output, name
        self.error: ErrorSum | None = None
        self.not_finite = self.not_finite_in_float = self._values = self._equal = 0
        self._agreed: Counter[tuple[int, ...]] = Counter()
        self._ranked: Counter[tuple[int, ...]] = Counter()
        self._actual, self._expected = Variety(), Variety()

    def add(self, expected: Any, actual: Any) -> None:
        if not all(
            isinstance(a, np.ndarray) and a.dtype.kind in "biuf" for a in (expected, actual)
        ):
            return
        self.not_finite_in_float += int(np.count_nonzero(~np.isfinite(expected)))
        self._actual.add(actual)
        self._expected.add(expected)
        if expected.shape != actual.shape or expected.dtype.kind != "f":
            self._values += max(expected.size, actual.size)
            self._equal += int(np.sum(expected == actual)) if expected.shape == actual.shape else 0
            return
        self.not_finite += int(np.count_nonzero(~np.isfinite(actual) & np.isfinite(expected)))
        expected, actual = expected.astype(np.float32), actual.astype(np.float32)
        self.error = (self.error or ErrorSum()).add(expected, actual - expected)
        for axes in _ranked_axes(expected.shape):
            same = _best(expected, axes) == _best(actual, axes)
            self._agreed[axes] += int(same.sum())
            self._ranked[axes] += same.size

    @property
    def is_stuck(self) -> bool:
        return is_stuck(self._actual, self._expected)

    @property
    def only_value(self) -> float | None:
        first = self._actual.first
        return None if self._actual.within or first is None or not first.size else first.flat[0]

    def figures(self, wide: "Output | None") -> OutputFigures:
        return OutputFigures(
            output=self.output,
            part=self.name,
            sqnr_db=self.error.sqnr if self.error else None,
            cosine=self.error.cosine if self.error else None,
            argmax=[
                Agreement(
                    axes=list(axes),
                    share=self._agreed[axes] / count,
                    wide_share=wide._agreed[axes] / count if wide else None,
                )
                for axes, count in self._ranked.items()
            ],
            equal=self._equal / self._values if self._values else None,
            wide_sqnr_db=wide.error.sqnr if wide and wide.error else None,
        )


def _ranked_axes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Classes lie along the second axis or the last, and a heat map's peak in its last two."""
    rank = len(shape)
    choices = [(1,), tuple(range(2, rank))] if rank > 2 else [(rank - 1,)] * bool(rank)
    return [axes for axes in choices if all(shape) and any(shape[axis] > 1 for axis in axes)]


def _best(array: Array, axes: tuple[int, ...]) -> Array:
    flat = array.reshape(*array.shape[: axes[0]], -1) if len(axes) > 1 else array
    return np.asarray(flat.argmax(axes[0]))

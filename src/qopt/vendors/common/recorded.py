"""An exported folder, opened to be set beside a results file.

The chip's tensors have three sources: the float model, qopt's simulator, and the results. The rest
of the model and its decoding are the same for all three, so only the chip's part can differ.
"""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec

from qopt.data.feeds import Feed
from qopt.errors import QoptError, some_names
from qopt.graph.core import Graph
from qopt.graph.extract import extract
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.reader import read_qdq
from qopt.sim.profiles import Arithmetic, choose_arithmetic
from qopt.sim.simulator import GraphSimulator
from qopt.tasks.head import Tensors
from qopt.vendors.common.exported import ExportedFolder, Runner, float_runner
from qopt.vendors.common.folder import damaged, read_manifest
from qopt.vendors.common.inputs import input_taken_two_ways
from qopt.vendors.common.recorder import model_checksums
from qopt.vendors.common.results import RECORD


class Foreseen(msgspec.Struct):
    """What an export expects of the vendor's tool. It is kept in the manifest."""

    target: str
    sdk: str
    soc: str
    model: str  # the file with the chip's part, in float
    quantized: str | None  # a QDQ model that holds that part
    off_npu: list[str]
    subgraphs: int
    milliseconds: tuple[float, float] | None


@dataclass(frozen=True)
class Source:
    """Gives some of the chip's tensors for a feed of the chip's inputs."""

    names: Collection[str]
    runner: Callable[[Sequence[str]], Runner]


def recorded_source(names: Collection[str]) -> Source:
    """For feeds that hold these tensors already."""
    return Source(names, lambda wanted: lambda feed: {name: feed[name] for name in wanted})


class RecordedFolder(ExportedFolder):
    def __init__(self, path: Path) -> None:
        manifest = read_manifest(path)
        if "foreseen" not in manifest:
            raise QoptError(
                f"{path} has no {RECORD} and no record of what qopt predicted, since an earlier "
                "qopt wrote it, or its vendor has no such script",
                f"export the model again to a new folder, compile that, and run its {RECORD}",
            )
        try:
            self.foreseen = msgspec.convert(manifest["foreseen"], Foreseen)
        except msgspec.ValidationError:
            raise damaged(path) from None
        super().__init__(path)
        self.checksums = model_checksums(manifest["files"])
        self.chip = self.graph(self.foreseen.model)
        self._source = self.in_float

    @cached_property
    def in_float(self) -> Source:
        values = self.chip.values()

        def runner(names: Sequence[str]) -> Runner:
            return float_runner(extract(self.chip, [], [values[name] for name in names]))

        return Source({name for name, value in values.items() if value.const is None}, runner)

    @cached_property
    def in_integers(self) -> tuple[QuantizedGraph, Arithmetic] | None:
        if self.foreseen.quantized is None:
            return None
        graph = self.graph(self.foreseen.quantized)
        return read_qdq(graph), choose_arithmetic(None, None, None, graph.header)

    @cached_property
    def simulated(self) -> Source | None:
        """None if qopt did not quantize the model."""
        if self.in_integers is None:
            return None
        (quantized, arithmetic), inputs = self.in_integers, {v.name for v in self.chip.inputs}
        values = {n: v for n, v in quantized.graph.values().items() if v.const is None}

        def simulator(names: Sequence[str]) -> Runner:
            starts = [values[name] for name in sorted(inputs) if name in values]
            part = extract(quantized.graph, starts, [values[name] for name in names])
            model = GraphSimulator(replace(quantized, graph=part).copy(), arithmetic)
            return lambda feed: model.run({value.name: feed[value.name] for value in model.inputs})

        known = Source(values.keys() | inputs, simulator)
        return Source(self.in_float.names, lambda names: _after(known, self.chip, names))

    def taking(self, source: Source) -> "RecordedFolder":
        """The same folder, whose runners take the chip's feeds, and its tensors from `source`."""
        other = copy(self)
        other._source, other.head = source, self.head
        return other

    def runner(self, names: Sequence[str]) -> Runner:
        if name := input_taken_two_ways(self._parts):
            raise QoptError(f"the chip takes {name!r} as pixels, and the host's tail does not")
        # What the chip did not give must not be made up in float, and then pass for its result.
        return _after(self._source, self._float, names, never=self.in_float.names)


def _after(
    source: Source, graph: Graph, names: Sequence[str], never: Collection[str] = ()
) -> Runner:
    """Gives these tensors of the graph, computing in float only what the source does not have."""
    values = graph.values()
    known = [value for name, value in values.items() if name in source.names]
    rest = extract(graph, known, [values[name] for name in dict.fromkeys(names)])
    needed = [value.name for value in rest.inputs if value.name not in rest.defaults]
    missing = [name for name in needed if name not in source.names]
    missing += [value.name for node in rest for value in node.results if value.name in never]
    if missing:
        raise QoptError(f"the decoding needs {some_names(missing)}, which the results lack")
    run_source, run_rest = source.runner(needed), float_runner(rest)

    def run(feed: Feed) -> Tensors:
        return run_rest(dict(run_source(feed)))

    return run

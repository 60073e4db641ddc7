"""`simulate`: stream the data through the model, and write what was asked for."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from qopt.analysis.trace_files import TraceFormat
from qopt.analysis.trace_writer import TraceWriter
from qopt.api.defaults import completed, open_with_shapes
from qopt.data.dataset import Dataset
from qopt.data.feeds import Data
from qopt.data.preprocessing import feeding_steps
from qopt.errors import QoptError, unknown_name
from qopt.files import Staging, check_writable, is_among, staging
from qopt.graph.load import Shapes
from qopt.graph.source import ModelLike
from qopt.options import DataOptions, PathLike, flat_options, listed
from qopt.sim.archive import Archive
from qopt.sim.input_ranges import InputRanges
from qopt.sim.network import Tensor
from qopt.sim.profiles import choose_arithmetic
from qopt.sim.reports import Measurement, SimulatedTensor, SimulateReport
from qopt.sim.simulator import GraphSimulator, load_quantized
from qopt.sources import data_files
from qopt.vendors.vendor import trace_formats

Progress = Callable[[int, int | None], None]


@flat_options
def simulate(
    model: ModelLike,
    data: Data,
    output: PathLike | None = None,
    *,
    arithmetic: str | None = None,
    sdk: str | None = None,
    soc: str | None = None,
    threads: int = 1,
    shapes: Shapes | None = None,
    pixels: DataOptions,
    tensors: str | Iterable[str] = (),
    layers: bool = False,
    trace: PathLike | None = None,
    trace_format: str = "qopt",
    progress: Progress | None = None,
) -> SimulateReport:
    """Run every input of `data` through a QDQ model, in memory that does not grow with them.

    `output` is an .npz file for the model's outputs and for `tensors`. `layers` measures every
    layer's saturation, and `trace` is a folder for every tensor of the first input.
    """
    if trace_format not in (formats := trace_formats()):
        raise unknown_name("trace format", trace_format, formats)
    if output is not None:
        check_writable(Path(output))
    source, shapes, data, notes = open_with_shapes(model, shapes, data)
    chosen = choose_arithmetic(arithmetic, sdk, soc, source.model)
    engine = GraphSimulator(load_quantized(source, shapes), chosen, threads)
    if trace_format != TraceFormat.name and (trace is None or chosen.kind.name != trace_format):
        raise QoptError(
            f"--trace-format {trace_format} is for a trace in the {trace_format} arithmetic",
            f"add --trace DIR and --arithmetic {trace_format}",
        )
    told = completed(engine.graph, model, data, pixels)
    steps = feeding_steps(engine.graph, told.pixels)
    feeds = Dataset(told.data, engine.inputs, steps, one_by_one=True, once=True)
    read = source.files() + data_files(data, (value.name for value in engine.inputs))
    if output is not None and is_among(Path(output), read):
        raise QoptError(
            f"{output} is both read and written", "give --output another name or folder"
        )

    run = _Run(engine, listed(tensors), layers)
    with ExitStack() as stack, staging() as stage:
        if trace is not None:
            run.trace = TraceWriter(Path(trace), formats, trace_format, stage, read)
            stack.callback(run.trace.remove_unused_folder)
        if output is not None:
            run.archive = stack.enter_context(Archive(Path(output)))
        for item in feeds:
            run.feed(item)
            if progress is not None:
                progress(run.count, feeds.count)
        report = run.finish(feeds, stage, [os.fspath(p) for p in (output, trace) if p is not None])
    return replace(report, notes=notes + told.notes + report.notes)


class _Run:
    def __init__(self, engine: GraphSimulator, names: Sequence[str], every_layer: bool) -> None:
        self._engine, self._names, self._every_layer = engine, names, every_layer
        self._ranges = InputRanges()
        self._measured: dict[str, Measurement] = {}
        self.archive: Archive | None = None
        self.trace: TraceWriter | None = None
        self.count = 0

    def feed(self, item: dict[str, np.ndarray]) -> None:
        build, arrays = self._engine.prepare(item)
        self._ranges.add(build.network, arrays)
        asked = {name: build.find(name) for name in self._names}
        trace = None if self.count else self.trace
        every = set(build.every_tensor()) if self._every_layer or trace else set()
        kept: dict[Tensor, SimulatedTensor] = {}

        def take(tensor: Tensor, seen: SimulatedTensor) -> None:
            if trace is not None and tensor in every:
                trace.add(seen)
            if tensor in asked.values():
                kept[tensor] = seen
            if tensor in kept or self._every_layer:
                self._measure(seen)

        results = build.run(arrays, [*every, *asked.values()], take)
        self.count += 1
        if self.archive is None:
            return
        taken = {*results, *asked}
        for name, tensor in asked.items():
            seen = kept[tensor]
            results.setdefault(name, seen.dequantized())
            if seen.scale is not None:
                for key in taken & {f"{name}.codes", f"{name}.scale", f"{name}.zero_point"}:
                    raise QoptError(f"{key!r} would name two arrays", f"ask for {name!r} in Python")
                results[f"{name}.codes"] = seen.data
                self.archive.constants[f"{name}.scale"] = np.array(seen.scale)
                self.archive.constants[f"{name}.zero_point"] = np.array(seen.zero_point)
        for name, array in results.items():
            self.archive.append(name, array)

    def _measure(self, seen: SimulatedTensor) -> None:
        nothing = Measurement(name="", values=0, saturated_low=0, saturated_high=0, headroom=None)
        before = self._measured.get(seen.name, nothing)
        rooms = [room for room in (before.headroom, seen.headroom) if room is not None]
        self._measured[seen.name] = Measurement(
            name=seen.name,
            values=before.values + seen.data.size,
            saturated_low=before.saturated_low + seen.saturated_low,
            saturated_high=before.saturated_high + seen.saturated_high,
            headroom=min(rooms, default=None),
        )

    def finish(self, feeds: Dataset, stage: Staging, files: list[str]) -> SimulateReport:
        arithmetic, build = self._engine.arithmetic, self._engine.latest
        if not self.count or build is None:
            raise QoptError("the data holds no inputs", "give at least one")
        chip = arithmetic.chip
        report = SimulateReport(
            arithmetic=arithmetic.kind.name,
            exact_with=arithmetic.kind.exact_with,
            sdk=chip.sdk if chip else None,
            soc=chip.soc if chip else None,
            inputs=self.count,
            sources={name: list(map(str, files)) for name, files in feeds.files.items()},
            layers=build.layers,
            measurements=list(self._measured.values()),
            files=files,
            notes=[*feeds.notes, *self._ranges.notes, *filter(None, [arithmetic.caveat])],
        )
        if self.trace is not None:
            header = {"arithmetic": report.arithmetic, "sdk": report.sdk, "soc": report.soc}
            self.trace.finish(header, report.layers)
        if self.archive is not None:
            self.archive.save(stage)
        return report

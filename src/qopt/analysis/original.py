"""The float model, and which of its tensors a quantized model still has.

Tensors match by name. One that the float model lacks, or holds in another shape or on another
scale, is stood in for by what its layer gives in float, so that its error shows at the next match.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qopt.analysis.layer_runner import (
    UNBOUNDED,
    Arrays,
    Bounds,
    LayerRunner,
    converts,
    is_real,
    narrower,
    of_input,
    stacked,
)
from qopt.errors import QoptError
from qopt.graph.arrays import finite
from qopt.graph.core import Array, Graph, Value
from qopt.graph.protos import FLOATS, is_plain, numpy_dtype
from qopt.graph.runtime import RunError
from qopt.graph.traits import clamp_bounds
from qopt.qgraph.runner import Chain, split_by_size
from qopt.quant.masks import Masks
from qopt.rewriter.edits.preprocessing import recorded_bridges
from qopt.rewriter.edits.two_bytes import with_recorded_bytes
from qopt.sim.network import ADOPT, QUANTIZE, RESCALE, Tensor
from qopt.tasks.sqnr import ErrorSum, decibels

_SAME_MODEL = (
    "give as FLOAT the model that was quantized, such as the one that `qopt rewrite` wrote"
)
# A tensor was rescaled on purpose if a factor for each channel mends it, and the outputs are fine.
_MENDED_DB, _HEALED_DB = 10, 6
_FEWEST_FITTED = 8  # values for each factor; fewer would fit by chance


def check_is_float(graph: Graph) -> None:
    if any(node.op == "QuantizeLinear" and not node.reads[0].is_weight for node in graph):
        raise QoptError(
            "FLOAT is a quantized model", "give the float model first, and the QDQ file second"
        )


def channel_axis(tensor: Tensor) -> int | None:
    """The second of a feature map, the last of anything else, and none of a mere vector."""
    shape, layer = tensor.shape, tensor.producer
    is_map = len(shape) > 3 or (layer is not None and layer.kind in ("Conv", "ConvTranspose"))
    return 1 if is_map else len(shape) - 1 if len(shape) > 1 else None


@dataclass
class ExactRun:
    """One input's tensors as they should be, on the quantized model's scales."""

    feed: dict[str, Array]
    values: Arrays
    weight_errors: Arrays  # what the file's weights add to a matched tensor, on exact inputs


@dataclass
class ExactRuns:
    """The same for several inputs, in stacks."""

    feeds: list[dict[str, Array]]
    values: Arrays
    weight_errors: Arrays
    outputs: list[dict[str, Any]]  # of the float model, by the quantized one's names

    def __getitem__(self, at: int) -> ExactRun:
        return ExactRun(self.feeds[at], of_input(self.values, at), of_input(self.weight_errors, at))


class FloatModel:
    def __init__(self, graph: Graph, runner: LayerRunner, first: dict[str, Array]) -> None:
        self.graph, self.values = graph, graph.values()
        self._runner, quantized = runner, runner.network.graph
        self._bridges = with_recorded_bytes(graph, quantized, recorded_bridges)
        _check_inputs(graph, quantized)
        ours, theirs = ({value.name for value in g.outputs} for g in (graph, quantized))
        self.was_edited = bool(self._bridges) or ours != theirs
        self.notes: list[str] = []
        self.names = self._by_name()
        self._outputs = [value.name for value in quantized.outputs if value.name in self.values]
        self._masks = Masks(graph)
        made = (value for node in graph.ordered() for value in node.results)
        self._carriers = [v for v in (*graph.inputs, *made) if v in self._masks.carriers]
        wanted = [self.values[name] for name in (*self.names.values(), *self._outputs)]
        self._constants = graph.defaults | {v.name: v.const for v in wanted if v.const is not None}
        try:
            runs = split_by_size(graph.ordered())
            self._chain = Chain(graph, runs, ends=wanted + self._carriers, threads=1)
        except RunError as error:
            raise QoptError(
                f"onnxruntime cannot load FLOAT: {error}",
                "give the model that `qopt rewrite` writes",
            ) from None
        found = self._run(first)
        self.names = {t: n for t, n in self.names.items() if np.shape(found[n]) == t.shape}
        if not any(tensor.producer and _is_computed(tensor) for tensor in self.names):
            raise QoptError("the two models have no computed tensor in common", _SAME_MODEL)
        self.factors = _factors(quantized, self.names)
        for tensor in self.names.keys() - self.factors.keys():
            # Quantizers leave a Relu out where the range does its work.
            implied = _clamp_around(graph, self.values[self.names[tensor]])
            if implied != UNBOUNDED and _holds_no_more(tensor, implied):
                runner.bounds[tensor] = narrower(runner.bounds[tensor], implied)
        if quantized.info.quantization is None:
            self._drop_rescaled(first, found)
        if lacking := [v.name for v in quantized.outputs if v.name not in self.values]:
            self.notes.append(
                f"FLOAT has no {', '.join(map(repr, lacking))}, so the error of any weights "
                "after the last shared tensor is not seen"
            )

    def _by_name(self) -> dict[Tensor, str]:
        network = self._runner.network
        aliases: dict[Tensor, list[str]] = {}
        for name, tensor in network.by_name.items():
            aliases.setdefault(tensor, []).append(name)
        names = {}
        for layer, tensor in self._runner.results():
            if is_real(tensor):
                tried = [tensor.name, *aliases.get(tensor, ())]
                if layer.kind in (QUANTIZE, RESCALE) and not layer.folded:
                    tried.append(self._runner.reads[layer][0].name)
                found = (self.values[name] for name in tried if name in self.values)
                floats = [v.name for v in found if v.dtype in (*FLOATS, 0) and not v.is_weight]
                if floats and floats[0] not in self._bridges:
                    names[tensor] = floats[0]
        # An output keeps its name after its last conversion.
        for tensor, name in list(names.items()):
            for stage in self._runner.stages(tensor):
                if stage.producer and is_real(stage):
                    names.setdefault(stage, name)
        return names

    @cached_property
    def rows(self) -> dict[Tensor, str]:
        """The tensors that a report lists, each under a name of its own."""
        runner, rows = self._runner, dict[str, Tensor]()
        for layer, tensor in runner.results():
            if is_real(tensor) and runner.network.is_listed(layer):
                name = self.name(tensor)
                if name in rows and converts(layer) and tensor.params:
                    name = f"{name} as {tensor.params.dtype.name}"
                rows[tensor.name if name in rows else name] = tensor
        return {tensor: name for name, tensor in rows.items()}

    def name(self, tensor: Tensor) -> str:
        return self.names.get(tensor, tensor.name)

    def float_name(self, tensor: Tensor) -> str:
        """Its own if the float model has it, and else that of the next tensor which it has."""
        pending = [tensor]
        for later in pending:
            if self.name(later) in self.values:
                return self.name(later)
            pending += [t for reader in later.readers for t in reader.outputs if t not in pending]
        return tensor.name

    def as_fed(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """From the quantized model's inputs to this one's."""
        given = {}
        for value in (value for value in self.graph.inputs if value.name in feed):
            bridge, array = self._bridges.get(value.name), feed[value.name]
            array = bridge.to_original(array) if bridge else array
            given[value.name] = np.asarray(array, numpy_dtype(value.dtype), order="C")
        return given

    def _run(self, feed: Mapping[str, Array]) -> dict[str, Any]:
        try:
            return self._constants | self._chain.run(self.as_fed(feed))
        except RunError as error:
            raise QoptError(f"FLOAT cannot run on the data: {error}", _SAME_MODEL) from None

    def _expected(self, tensor: Tensor, found: Sequence[Mapping[str, Any]]) -> Array:
        values = np.array([run[self.names[tensor]] for run in found], np.float32)
        if tensor in self.factors:
            values *= self.factors[tensor]
        return self._runner.meant(tensor, values)

    def _inputs(self, feeds: Sequence[Mapping[str, Array]]) -> Arrays:
        return {t: self._runner.decode(t, codes) for t, codes in self._runner.fed(feeds).items()}

    def exact(self, feeds: list[dict[str, Array]], weight_errors: bool = True) -> ExactRuns:
        runner, found = self._runner, list(map(self._run, feeds))
        masked = self._masked(found)
        outputs = [{name: run[name] for name in self._outputs} for run in found]
        exact = ExactRuns(feeds, self._inputs(feeds), {}, outputs)
        for layer in runner.layers:
            if not (weight_errors or masked) and all(t in self.names for t in layer.outputs):
                exact.values.update((t, self._expected(t, found)) for t in layer.outputs)
                continue
            results = runner.on_each(runner.in_float, layer, exact.values, len(feeds))
            for tensor, result in zip(layer.outputs, results, strict=True):
                exact.values[tensor] = result
                if tensor in self.names:
                    exact.values[tensor] = expected = self._expected(tensor, found)
                    if (mask := masked.get(self.names[tensor])) is not None:
                        # A mask means the same at any size, so that of the file is as good.
                        kept = np.clip(result[mask], *runner.span(tensor))
                        expected[mask] = result[mask] = kept
                    if (error := finite(np.subtract(result, expected, out=result))).any():
                        exact.weight_errors[tensor] = error
        return exact

    def _masked(self, found: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
        """Where each of the float model's tensors holds a mask."""
        masked = {}
        for value in self._carriers:
            arrays = [run[value.name] for run in found]
            data, has_mask = zip(*(self._masks.without_mask(value, x) for x in arrays), strict=True)
            if any(has_mask) and len(set(map(np.shape, arrays))) == 1:
                masked[value.name] = stacked(data) != stacked(arrays)
        return masked

    def undone(self, tensor: Tensor, values: Array) -> Array:
        """On the float model's scale."""
        return values / self.factors[tensor] if tensor in self.factors else values

    def _drop_rescaled(self, feed: Mapping[str, Array], found: Mapping[str, Any]) -> None:
        """Other tools equalize too, and keep no record of it."""
        runner, reals = self._runner, of_input(self._inputs([feed]), 0)
        sqnrs: dict[Tensor, tuple[float, float]] = {}
        for layer in runner.layers:
            reals.update(zip(layer.outputs, runner.in_float(layer, reals), strict=True))
            for tensor in (tensor for tensor in layer.outputs if tensor in self.names):
                x, y = self._expected(tensor, [found])[0, ...], reals[tensor]
                sqnrs[tensor] = ErrorSum().add(x, y - x).sqnr, _fitted(x, y, channel_axis(tensor))
            runner.release(layer, reals)
        ends = [runner.network.tensors[value] for value in runner.network.results]
        at_ends = min((sqnrs[end][0] for end in ends if end in sqnrs), default=-math.inf)
        rescaled = [
            tensor
            for tensor, (plain, fitted) in sqnrs.items()
            if plain < min(fitted - _MENDED_DB, at_ends - _HEALED_DB)
        ]
        if rescaled:
            self.notes.append(
                f"{len(rescaled)} of the tensors, such as {self.names[rescaled[0]]!r}, were "
                "rescaled by the quantizer without a record, and count as missing from FLOAT"
            )
        for tensor in rescaled:
            del self.names[tensor]
            self.factors.pop(tensor, None)


def _fitted(x: Array, y: Array, axis: int | None) -> float:
    """The SQNR of y once each channel is brought to the scale of x."""
    if axis is None or x.size < _FEWEST_FITTED * x.shape[axis]:
        axis = None
    if np.count_nonzero(x) < _FEWEST_FITTED:
        return -math.inf
    others = tuple(a for a in range(x.ndim) if a != axis)
    xx, xy, yy = (np.sum(finite(a * b), others, np.float64) for a, b in ((x, x), (x, y), (y, y)))
    left = np.sum(xx - np.square(xy) / np.maximum(yy, 1e-300))
    return decibels(float(left / xx.sum())) if xx.any() else 0.0


def _is_computed(tensor: Tensor) -> bool:
    layer = tensor.producer
    return layer is not None and not (layer.kind in (QUANTIZE, ADOPT) and layer.inputs[0].is_input)


def _check_inputs(original: Graph, quantized: Graph) -> None:
    offered = {value.name for value in quantized.inputs}
    for value in original.inputs:
        if value.name not in offered and value.name not in original.defaults:
            raise QoptError(f"FLOAT has the input {value.name!r}, and QDQ has not", _SAME_MODEL)
        if value.name in offered and not is_plain(value.dtype):
            raise QoptError(f"FLOAT's input {value.name!r} is not a tensor of numbers", _SAME_MODEL)


def _factors(quantized: Graph, names: Mapping[Tensor, str]) -> Arrays:
    recorded, factors = quantized.info.equalization, {}
    try:
        for tensor, name in names.items():
            if name in recorded:
                shape, axis = [1] * len(tensor.shape), recorded[name].axis
                shape[axis] = tensor.shape[axis]
                factors[tensor] = np.array(recorded[name].factors, np.float32).reshape(shape)
    except (ValueError, IndexError):
        raise QoptError(
            "the record of equalization in QDQ's metadata is damaged", "quantize the model again"
        ) from None
    return factors


def _clamp_around(graph: Graph, value: Value) -> Bounds:
    readers = graph.readers(value)
    after = readers[0] if len(readers) == 1 and not value.is_output else None
    return narrower(*(clamp_bounds(graph, node) or UNBOUNDED for node in (value.producer, after)))


def _holds_no_more(tensor: Tensor, bounds: Bounds) -> bool:
    """Whether the range starts where the clamp does, so that it can stand for it."""
    params = tensor.params
    return params is not None and params.real(params.lowest + 1) >= bounds[0]

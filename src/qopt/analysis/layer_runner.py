"""Run any one layer of a quantized model on any inputs: in a chip's integers, or in float.

A tensor's `codes` are what the chip holds: integers if it is quantized, else its plain values.
Its `real` values are float32, unless it holds indices or truth values.
A `stack` holds a tensor for several inputs, along an extra first axis. For a small tensor, NumPy's
calls cost more than their work, so whatever can be is done to stacks.
"""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from qopt.graph.core import Array, Value
from qopt.graph.protos import FLOATS, numpy_dtype
from qopt.qgraph.params import QuantParams
from qopt.qgraph.runner import FloatNodes
from qopt.sim.layers import lower
from qopt.sim.layers.lowering import Lowering
from qopt.sim.network import ADOPT, QUANTIZE, RESCALE, Layer, Network, Tensor
from qopt.sim.profiles.base import Profile
from qopt.sim.program import Program

Arrays = dict[Tensor, Array]
Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
_FLAT_BEYOND = {"Sigmoid": 8.0, "Tanh": 4.0}


def is_real(tensor: Tensor) -> bool:
    return tensor.params is not None or tensor.value.dtype in FLOATS


def passes_on(layer: Layer) -> bool:
    """Whether its results are elements of its inputs, which were rounded already."""
    return layer.moves or layer.kind in ("Concat", RESCALE, "GlobalMaxPool")


def converts(layer: Layer) -> bool:
    """Whether it gives the same tensor in other codes, as between 8 and 16 bits."""
    return layer.kind == RESCALE and not layer.folded


def users(tensor: Tensor) -> Iterator[Layer]:
    """The layers that read it, in these codes or converted."""
    for reader in tensor.readers:
        yield from users(reader.output) if converts(reader) else [reader]


def told_apart(layer: Layer) -> Bounds:
    """The inputs beyond which its result no longer moves."""
    if layer.ops == ["HardSigmoid"] and (alpha := layer.operands["alpha"]) > 0:
        return -layer.operands["beta"] / alpha, (1 - layer.operands["beta"]) / alpha
    end = _FLAT_BEYOND.get(layer.ops[0], math.inf) if len(layer.ops) == 1 else math.inf
    return -end, end


def clamped(values: Array, bounds: Bounds) -> Array:
    return values if bounds == UNBOUNDED else np.asarray(np.clip(values, *bounds))


def narrower(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), min(a[1], b[1])


def stacked(arrays: Sequence[Array]) -> Array:
    return arrays[0][None] if len(arrays) == 1 else np.array(arrays)


def of_input(stacks: Arrays, at: int) -> Arrays:
    return {tensor: stack[at, ...] for tensor, stack in stacks.items()}


class LayerRunner:
    def __init__(self, network: Network, profile: Profile) -> None:
        self.network, self._profile = network, profile
        self.layers = network.live
        self.inputs = [network.tensors[value] for value in network.inputs]
        self.reads = {
            layer: list(dict.fromkeys(network.tensors[value] for value in layer.inputs))
            for layer in self.layers
        }
        self.held: dict[Tensor, QuantParams] = {}
        self.forms: dict[Layer, str] = {}
        self.headroom: dict[Layer, float] = {}  # the least so far, where sums could overflow
        # What the layer's own Relu or Clip leaves, or that of every reader.
        self.bounds = {t: narrower(layer.bounds, cut_later(t)) for layer, t in self.results()}
        self._last_reader = {t: layer for layer in self.layers for t in self.reads[layer]}
        self._programs = {layer: self._lower(layer, False) for layer in self.layers}
        self._encoders = {t: profile.quantizer(held) for t, held in self.held.items()}
        self._decoders = {t: profile.dequantizer(held) for t, held in self.held.items()}
        self._limits = {t: profile.limits(t, held) for t, held in self.held.items()}
        self._floats: dict[Layer, FloatNodes] = {}
        self._insides: dict[Layer, FloatNodes] = {}
        self._cut_later = cache(cut_later)
        self.span, self.harmless = cache(self._span), cache(self._harmless)

    def row_of(self, tensor: Tensor) -> Tensor:
        """The result of the fused layer that the tensor lies inside; else the tensor itself."""
        while tensor.producer and not self.network.is_listed(tensor.producer):
            tensor = next(r.output for t in tensor.producer.outputs for r in t.readers)
        return tensor

    def results(self) -> Iterator[tuple[Layer, Tensor]]:
        return ((layer, tensor) for layer in self.layers for tensor in layer.outputs)

    def _lower(self, layer: Layer, with_sums: bool) -> tuple[Program, int | None]:
        lowering = Lowering(self.network, self._profile, layer.outputs if with_sums else ())
        lowering.held = self.held
        for tensor in self.reads[layer]:
            held = self.held.get(tensor)
            dtype = held.dtype if held else numpy_dtype(tensor.value.dtype)
            lowering.views[tensor] = lowering.steps.new(tensor.shape, dtype)
        inputs = [lowering.views[tensor] for tensor in self.reads[layer]]
        self.forms[layer] = lower(lowering, layer)
        outputs, exact = (
            [lowering.views[t] for t in layer.outputs],
            lowering.exact.get(layer.output),
        )
        bits = exact.accumulator_bits if exact else None
        if exact and bits:
            if not with_sums:
                return self._lower(layer, True)
            outputs.append(exact.view)
        return lowering.steps.finish(inputs, outputs, 1), bits

    def fed(self, feeds: Sequence[Mapping[str, Array]]) -> Arrays:
        """The stacks of the model's inputs."""
        return {tensor: stacked([feed[tensor.name] for feed in feeds]) for tensor in self.inputs}

    def on_each(
        self, run: Callable[[Layer, Arrays], list[Array]], layer: Layer, stacks: Arrays, count: int
    ) -> list[Array]:
        """`in_integers` or `in_float`, from stacks of `count` inputs to stacks."""
        read = {tensor: stacks[tensor] for tensor in self.reads[layer]}
        results = (run(layer, of_input(read, at)) for at in range(count))
        return list(map(stacked, zip(*results, strict=True)))

    def in_integers(self, layer: Layer, codes: Mapping[Tensor, Array]) -> list[Array]:
        """Not for two threads at once."""
        program, bits = self._programs[layer]
        results = program.run([codes[tensor] for tensor in self.reads[layer]])
        if bits:
            sums = results.pop()
            room = bits - 1 - math.log2(max(int(sums.max()) + 1, -int(sums.min())))
            self.headroom[layer] = min(room, self.headroom.get(layer, room))
        return results

    def in_float(self, layer: Layer, reals: Mapping[Tensor, Array]) -> list[Array]:
        """With the file's weights, and nothing rounded. The results are new arrays."""
        pairs = zip(layer.outputs, self.uncut(layer, reals), strict=True)
        return [self.meant(t, result) if is_real(t) else result for t, result in pairs]

    def uncut(self, layer: Layer, reals: Mapping[Tensor, Array]) -> list[Array]:
        """As `in_float`, but before any Relu or Clip."""
        if layer.kind in (QUANTIZE, RESCALE, ADOPT):
            results = [np.array(reals[self.reads[layer][0]], np.float32)]
            if layer.kind == ADOPT and (params := layer.output.params):
                results = [params.dequantize(results[0])]
        else:
            if layer not in self._floats:
                graph, ends = self.network.graph, layer.nodes[-1].results
                self._floats[layer] = FloatNodes(graph, layer.nodes, layer.inputs, ends)
            results = self._floats[layer](*(self._as_read(v, reals) for v in layer.inputs))
        for index, tensor in enumerate(layer.outputs):
            if is_real(tensor):
                results[index] = np.require(results[index], np.float32, "W")
        return results

    def inside(self, layer: Layer, reals: Mapping[Tensor, Array]) -> dict[str, Array]:
        """By name, all that the layer's nodes read and write. `reals` has its results too."""
        read = [self._as_read(value, reals) for value in layer.inputs]
        values = dict(zip(layer.inputs, read, strict=True))
        if inner := [value for node in layer.nodes[:-1] for value in node.results]:
            if layer not in self._insides:
                graph = self.network.graph
                self._insides[layer] = FloatNodes(graph, layer.nodes[:-1], layer.inputs, inner)
            values.update(zip(inner, self._insides[layer](*read), strict=True))
        values.update(
            zip(layer.nodes[-1].results, map(reals.__getitem__, layer.outputs), strict=True)
        )
        return {value.name: array for value, array in values.items()}

    def meant(self, tensor: Tensor, values: Array) -> Array:
        """Cut off, in place, what a Relu or a Clip is meant to."""
        if self.bounds[tensor] != UNBOUNDED:
            np.clip(values, *self.bounds[tensor], out=values)
        return values

    def _as_read(self, value: Value, reals: Mapping[Tensor, Array]) -> Array:
        tensor = self.network.tensors[value]
        if (params := tensor.params) and value.dtype not in FLOATS:
            return params.quantize(reals[tensor])
        return reals[tensor].astype(numpy_dtype(value.dtype), copy=False)

    def encode(self, tensor: Tensor, real: Array) -> Array:
        if (held := self.held.get(tensor)) is None:
            return real
        codes, limits = np.empty(real.shape, held.dtype), self._limits[tensor]
        self._encoders[tensor](np.ravel(real), out=codes.reshape(-1), threads=1)
        return codes if limits == (held.lowest, held.highest) else np.clip(codes, *limits)

    def decode(self, tensor: Tensor, codes: Array) -> Array:
        if tensor not in self.held:
            real = codes.astype(np.float32, copy=False) if is_real(tensor) else codes
        else:
            real = np.empty(codes.shape, np.float32)
            self._decoders[tensor](np.ravel(codes), out=real.reshape(-1), threads=1)
        return clamped(real, self._cut_later(tensor))

    def stages(self, tensor: Tensor) -> list[Tensor]:
        """The tensor as its layer wrote it, and each conversion from there up to this one."""
        layer = tensor.producer
        earlier = self.stages(self.reads[layer][0]) if layer and converts(layer) else []
        return [*earlier, tensor]

    def coarsest(self, tensor: Tensor) -> Tensor:
        """Of its stages: converting to finer codes brings nothing back."""
        return max(self.stages(tensor), key=lambda t: self.held[t].scale if t in self.held else 0)

    def shown(self, tensor: Tensor) -> QuantParams | None:
        held = self.held.get(tensor)
        return held and self._profile.shown(tensor, held)

    def _span(self, tensor: Tensor) -> Bounds:
        """The least and the greatest value that the chip can hold."""
        if (held := self.held.get(tensor)) is None:
            return UNBOUNDED
        low, high = self._limits[tensor]
        most = float(np.finfo(np.float32).max)
        return narrower((held.real(low), held.real(high)), (-most, most))

    def _harmless(self, tensor: Tensor) -> Bounds:
        """Each end of its range, if all readers are flat beyond it, so clipping costs nothing."""
        if tensor not in self.held:
            return UNBOUNDED
        (low, high), step = self.span(tensor), self.held[tensor].scale
        least, most = self.needed(tensor)
        return low if low - step <= least else -math.inf, high if high + step >= most else math.inf

    def needed(self, tensor: Tensor) -> Bounds:
        """The values that any of its readers tells apart."""
        ends = (self.network.tensors[value] for value in self.network.results)
        if not tensor.readers or any(tensor in self.stages(end) for end in ends):
            return UNBOUNDED
        lows, highs = zip(*map(told_apart, users(tensor)), strict=True)
        return min(lows), max(highs)

    def release(self, layer: Layer, *stores: MutableMapping[Tensor, Any], keep: Any = ()) -> None:
        """Drop the tensors that no layer after this one reads."""
        for tensor in self.reads[layer]:
            if self._last_reader[tensor] is layer and tensor not in keep:
                for store in stores:
                    store.pop(tensor, None)


def cut_later(tensor: Tensor) -> Bounds:
    """What only a Relu reads may lose its negative values, and is no worse for it."""
    if not tensor.readers or any(reader.kind != RESCALE for reader in tensor.readers):
        return UNBOUNDED
    lows, highs = zip(*(reader.bounds for reader in tensor.readers), strict=True)
    return min(lows), max(highs)

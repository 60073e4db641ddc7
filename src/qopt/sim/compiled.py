"""One model at one set of input shapes, and the programs made from it."""

from collections.abc import Sequence
from typing import Any

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Array, Node
from qopt.graph.protos import dtype_name
from qopt.graph.traits import is_activation
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.runner import FloatNodes
from qopt.sim.layers import lower
from qopt.sim.layers.lowering import Lowering
from qopt.sim.network import Layer, Network, Tensor, constant, fixed_shape
from qopt.sim.profiles import Arithmetic
from qopt.sim.program import Program
from qopt.sim.reports import SimulatedLayer, SimulatedTensor
from qopt.sim.watch import Sink, watch

_PROGRAMS_KEPT = 3


class _Relay:
    """Passes watched tensors to the current run's sink.

    Programs hold this and not their model, so that their memory is freed with it at once.
    """

    sink: Sink | None = None

    def __call__(self, tensor: Tensor, seen: SimulatedTensor) -> None:
        assert self.sink is not None
        self.sink(tensor, seen)


class CompiledModel:
    """Not for two threads at once: a program has one arena."""

    def __init__(self, quantized: QuantizedGraph, arithmetic: Arithmetic, threads: int) -> None:
        network = Network(quantized, arithmetic.fusing_target, arithmetic.kind.fuses_functions)
        self.network = network
        self._profile = arithmetic.build(network)
        self._threads = threads
        self._programs: dict[frozenset[Tensor], Program] = {}
        self._relay = _Relay()
        self._described: dict[Tensor, SimulatedLayer] = {}
        # Float layers that feed one another run as one step, and so do all those of the host.
        groups = network.grouped(lambda x: network.runs_in_float(x) and x not in network.host)
        runs = [*groups.values(), [layer for layer in network.live if layer in network.host]]
        self._float_runs = {run[-1]: run for run in runs if len(run) > 1}
        self._late = [v for v in dict.fromkeys(network.graph.outputs) if v.producer in network.tail]
        self._late_params = {
            value: params
            for value, params in quantized.params.items()
            if value.producer in network.tail and is_activation(value)
        }
        self._tail = None
        if network.tail:
            ends = network.results, self._late
            self._tail = FloatNodes(network.graph, [*network.tail], *ends, 1, self._late_params)
        self._program(frozenset())

    @property
    def layers(self) -> list[SimulatedLayer]:
        listed = filter(self.network.is_listed, self.network.live)
        settled = [self._described[tensor] for layer in listed for tensor in layer.outputs]
        return settled + [_describe_late(node) for node in self.network.tail]

    def every_tensor(self) -> list[Tensor]:
        """Of a float tensor and the codes that it becomes, which share a name, the codes."""
        tensors = [self.network.tensors[value] for value in self.network.inputs]
        listed = filter(self.network.is_listed, self.network.live)
        tensors += [tensor for layer in listed for tensor in layer.outputs]
        return [tensor for tensor in tensors if self.network.by_name[tensor.name] is tensor]

    def find(self, name: str) -> Tensor:
        if name in self.network.by_name:
            return self.network.by_name[name]
        for layer in self.network.layers:
            if any(v.name == name for node in layer.nodes + layer.folded for v in node.results):
                raise QoptError(
                    f"{name!r} is never computed: it lies inside the layer {layer.output.name!r}",
                    "ask for that tensor",
                )
        if name in self.network.graph.names:
            raise QoptError(
                f"{name!r} is a constant, is folded away, or follows a data-dependent shape",
                "`qopt simulate --layers` lists the tensors",
            )
        raise unknown_name("tensor", name, self.network.by_name)

    def run(
        self, arrays: Sequence[Array], watched: Sequence[Tensor] = (), sink: Sink | None = None
    ) -> dict[str, Any]:
        network, program = self.network, self._program(frozenset(watched))
        self._relay.sink = sink
        try:
            results = dict(zip(network.results, program.run(arrays), strict=True))
        finally:
            self._relay.sink = None
        if self._tail is not None:
            for value, array in zip(self._late, self._tail(*results.values()), strict=True):
                params = self._late_params.get(value)
                results[value] = params.dequantize(array) if params else array
        return {
            value.name: results[value] if value in results else constant(value).copy()
            for value in network.graph.outputs
        }

    def _program(self, watched: frozenset[Tensor]) -> Program:
        program = self._programs.pop(watched, None) or self._assemble(watched)
        self._programs[watched] = program
        if len(self._programs) > _PROGRAMS_KEPT:
            del self._programs[next(iter(self._programs))]
        return program

    def _assemble(self, watched: frozenset[Tensor]) -> Program:
        network = self.network
        lowering = Lowering(network, self._profile, watched, self._threads)
        lowering.merged = {layer for run in self._float_runs.values() for layer in run}
        inputs = dict(lowering.views)
        for tensor in (tensor for tensor in inputs if tensor in watched):
            watch(lowering, tensor, self._relay)
        for layer in network.needed([*watched, *(network.tensors[v] for v in network.results)]):
            form = lower(lowering, layer)
            if run := self._float_runs.get(layer):
                _run_at_once(lowering, run)
            for tensor in layer.outputs:
                self._described[tensor] = _describe(lowering, layer, tensor, form)
                if tensor in watched:
                    watch(lowering, tensor, self._relay)
        outputs = [lowering.plain(v, range(len(fixed_shape(v)))) for v in network.results]
        return lowering.steps.finish(list(inputs.values()), outputs, self._threads)


def _run_at_once(lowering: Lowering, run: list[Layer]) -> None:
    """The steps of the single layers then go, unless a tensor among them is watched."""
    network = lowering.network
    if run[-1] in network.host:
        tensors = [t for layer in run for t in layer.outputs if t.value in network.results]
        views = lowering.in_float(run, [tensor.value for tensor in tensors])
    else:
        tensors, views = run[-1].outputs, lowering.in_float(run)
    for tensor, view in zip(tensors, views, strict=True):
        lowering.define_plain(tensor, view)


def _describe(lowering: Lowering, layer: Layer, tensor: Tensor, form: str) -> SimulatedLayer:
    held = lowering.held.get(tensor)
    shown = held and lowering.profile.shown(tensor, held)
    nodes, parts = lowering.network.nodes_of(layer), lowering.network.fused.get(layer, [layer])
    return SimulatedLayer(
        name=tensor.name,
        ops=[op for op, _ in nodes],
        nodes=[label for _, label in nodes],
        form=form,
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        shape=list(tensor.shape),
        dtype=(shown or lowering.views[tensor]).dtype.name,
        scale=shown.scale if shown else None,
        zero_point=shown.zero_point if shown else None,
    )


def _describe_late(node: Node) -> SimulatedLayer:
    return SimulatedLayer(
        name=node.results[0].name,
        ops=[node.op],
        nodes=[node.label],
        form="float",
        notes=["it has, or follows, a shape or a type that cannot be planned"],
        shape=None,
        dtype=dtype_name(node.results[0].dtype),
        scale=None,
        zero_point=None,
    )

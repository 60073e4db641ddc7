"""One model at one set of input shapes, and the programs made from it."""

from collections.abc import Sequence
from typing import Any

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Array, Graph, Node
from qopt.graph.protos import dtype_name
from qopt.sim.floats import FloatNodes
from qopt.sim.layers import lower
from qopt.sim.layers.lowering import Lowering
from qopt.sim.network import Layer, Network, Tensor, fixed_shape
from qopt.sim.profiles import Arithmetic
from qopt.sim.program import Program
from qopt.sim.reports import SimulatedLayer, SimulatedTensor
from qopt.sim.watch import Sink, watch

_PROGRAMS_KEPT = 3


class Build:
    """Not for two threads at once: a program has one arena."""

    def __init__(self, graph: Graph, arithmetic: Arithmetic, threads: int) -> None:
        self.network = network = Network(graph, arithmetic.kind.folds_across_pairs)
        self._profile = arithmetic.build(network)
        self._threads = threads
        self._programs: dict[frozenset[Tensor], Program] = {}
        self._sink: Sink | None = None
        self._described: dict[Tensor, SimulatedLayer] = {}
        self._tail = None
        if network.tail:
            late = [v for v in dict.fromkeys(graph.outputs) if v.producer in network.tail]
            self._tail = (
                late,
                FloatNodes(graph, network.tail, network.results, late, network.constants.real),
            )
        self._program(frozenset())

    @property
    def layers(self) -> list[SimulatedLayer]:
        settled = [self._described[t] for layer in self.network.live for t in layer.outputs]
        return settled + [_describe_late(node) for node in self.network.tail]

    def every_tensor(self) -> list[Tensor]:
        """Of a float tensor and the codes that it becomes, which share a name, the codes."""
        tensors = [self.network.tensors[value] for value in self.network.inputs]
        tensors += [tensor for layer in self.network.live for tensor in layer.outputs]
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
        if name in self.network.graph.values():
            raise QoptError(
                f"{name!r} is a constant, is folded away, or follows a data-dependent shape",
                "`qopt simulate --layers` lists the tensors",
            )
        raise unknown_name("tensor", name, self.network.by_name)

    def run(
        self, arrays: Sequence[Array], watched: Sequence[Tensor] = (), sink: Sink | None = None
    ) -> dict[str, Any]:
        network, program = self.network, self._program(frozenset(watched))
        self._sink = sink
        try:
            results = dict(zip(network.results, program.run(arrays), strict=True))
        finally:
            self._sink = None
        if self._tail is not None:
            late, nodes = self._tail
            results |= zip(late, nodes(*results.values()), strict=True)
        return {
            value.name: results[value] if value in results else network.constants.real(value).copy()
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
        lowering = Lowering(network, self._profile, watched)
        inputs = dict(lowering.views)
        for tensor in (tensor for tensor in inputs if tensor in watched):
            watch(lowering, tensor, self._deliver)
        for layer in network.needed([*watched, *(network.tensors[v] for v in network.results)]):
            form = lower(lowering, layer)
            for tensor in layer.outputs:
                self._described[tensor] = _describe(lowering, layer, tensor, form)
                if tensor in watched:
                    watch(lowering, tensor, self._deliver)
        outputs = [lowering.plain(v, range(len(fixed_shape(v)))) for v in network.results]
        return lowering.steps.finish(list(inputs.values()), outputs, self._threads)

    def _deliver(self, tensor: Tensor, seen: SimulatedTensor) -> None:
        assert self._sink is not None
        self._sink(tensor, seen)


def _describe(lowering: Lowering, layer: Layer, tensor: Tensor, form: str) -> SimulatedLayer:
    held = lowering.codings.get(tensor)
    shown = held and lowering.profile.shown(tensor, held)
    nodes = list(dict.fromkeys(layer.nodes + layer.folded))
    return SimulatedLayer(
        name=tensor.name,
        ops=[node.op for node in nodes],
        nodes=[node.label for node in nodes],
        form=form,
        notes=list(layer.notes),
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

"""What the layers share as they become steps: where each tensor lies, and how it is coded."""

from collections.abc import Callable, Collection, Hashable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import Array, Node, Value
from qopt.graph.protos import FLOATS, numpy_dtype
from qopt.graph.quantized import dequantizer
from qopt.graph.traits import ARITHMETIC
from qopt.kernels._arrays import all_codes, look_up
from qopt.qgraph.params import QuantParams
from qopt.qgraph.runner import FloatNodes
from qopt.sim.network import Layer, Network, Tensor, fixed_shape, is_elementwise, variable_inputs
from qopt.sim.profiles.base import NoIntegerForm, Profile
from qopt.sim.program import Assembler, Order, order_of

# onnxruntime gives the same bits for these however its threads share the work.
_THREAD_SAFE = ARITHMETIC | {"Clip", "LeakyRelu", "PRelu", "Relu", "Sigmoid", "Tanh"}


class Codes(NamedTuple):
    view: Array
    params: QuantParams


class Exact(NamedTuple):
    """A layer's result before it is rounded and saturated. The view has the tensor's shape."""

    view: Array
    real: Callable[[Array], Array] = np.asarray
    accumulator_bits: int | None = None  # if the view holds the sums of a product


class Lowering:
    def __init__(
        self, network: Network, profile: Profile, watched: Collection[Tensor], threads: int = 1
    ) -> None:
        self.network = network
        self.profile = profile
        self.watched = set(watched)
        self._threads = threads
        self.merged: Collection[Layer] = ()  # those that a later float step computes anew
        self.steps = Assembler()
        self.views = {
            network.tensors[value]: self.steps.new(fixed_shape(value), numpy_dtype(value.dtype))
            for value in network.inputs
        }
        self.held: dict[Tensor, QuantParams] = {}
        self.exact: dict[Tensor, Exact] = {}
        self._tables: dict[Tensor, tuple[Array, Array]] = {}
        self._plain: dict[tuple[object, ...], Array] = {}

    def codes(self, value: Value) -> Codes:
        """An operand of an integer layer."""
        if self.network.params_of(value) is None:
            raise self.uncoded(value)
        if value in self.network.constants:
            return Codes(*self.profile.constant(self.network.constants[value]))
        tensor = self.network.tensors[value]
        return Codes(self.views[tensor], self.held[tensor])

    def uncoded(self, value: Value) -> NoIntegerForm:
        """Why an operand has no integers."""
        what = "constant" if value.const is not None else "input"
        if dequantizer(value) or value in self.network.constants:
            return NoIntegerForm(f"its {what} is not 8 or 16 bits with one scale")
        return NoIntegerForm(f"its {what} is not quantized")

    def coded_result(self, layer: Layer) -> Tensor:
        if layer.output.params is None:
            raise NoIntegerForm("its result is not quantized")
        return layer.output

    def as_table(self, value: Value) -> tuple[Array, Array]:
        """The earliest codes that the tensor is an elementwise function of, and that function."""
        tensor = self.network.tensors[value]
        return self._tables.get(tensor) or (self.views[tensor], all_codes(self.views[tensor].dtype))

    def plain(self, value: Value, order: Order | None = None) -> Array:
        """What ONNX says the value holds. Anything new lies in `order`."""
        if value.const is not None:
            return value.const
        tensor = self.network.tensors[value]
        view, held = self.views[tensor], self.held.get(tensor)
        if held is None or tensor.params is None:
            return view
        key = tensor, value.dtype, order and tuple(order)
        if key not in self._plain:
            if value.dtype in FLOATS:
                reals = self.steps.map(self.profile.dequantizer(held), view, np.float32, order)
                self._plain[key] = self.cast(reals, numpy_dtype(value.dtype))
            else:
                self._plain[key] = self.steps.table(self.recoding(held, tensor.params), view)
        return self._plain[key]

    def recoding(self, old: QuantParams, new: QuantParams) -> Array:
        """The table that keeps each value as nearly as `new` can."""
        if old.with_sign(new.signed) == new:
            return all_codes(new.dtype)
        return self.profile.quantize(self.profile.reals(old), new)

    def cast(self, view: Array, dtype: np.dtype) -> Array:
        if view.dtype == dtype:
            return view
        out = self.steps.new(view.shape, dtype, order_of(view))
        self.steps.copy(view, out)
        return out

    def define(
        self, tensor: Tensor, view: Array, params: QuantParams, *, bounded: bool = False
    ) -> None:
        """Unless the codes are `bounded` already, they are clamped as the layer asks."""
        low, high = self.profile.bounds(tensor, params)
        if not bounded and (low, high) != (params.lowest, params.highest):
            view = self.steps.table(np.clip(all_codes(view.dtype), low, high), view)
        self.views[tensor], self.held[tensor] = view, params

    def define_table(
        self, tensor: Tensor, root: Array, entries: Array, params: QuantParams
    ) -> None:
        entries = np.clip(entries, *self.profile.bounds(tensor, params))
        self._tables[tensor] = root, entries
        self.define(tensor, self.steps.table(entries, root), params, bounded=True)

    def define_function(
        self, tensor: Tensor, x: Value, entries: Array, params: QuantParams
    ) -> None:
        """A chain of tables is one table, and those in between run only if something reads them."""
        root, before = self.as_table(x)
        self.define_table(tensor, root, look_up(entries, before), params)

    def define_moved(self, tensor: Tensor, moved: Codes) -> None:
        entries, params = self.profile.rescale(tensor, moved.params)
        self.exact[tensor] = Exact(moved.view, partial(look_up, self.profile.reals(moved.params)))
        self.define_table(tensor, moved.view, entries, params)

    def define_plain(self, tensor: Tensor, view: Array) -> None:
        if tensor.params is None:
            self.views[tensor] = view
            return
        params, reals = self.profile.held_params(tensor), self.cast(view, np.dtype(np.float32))
        self.exact[tensor] = Exact(reals)
        self.define(
            tensor, self.steps.map(self.profile.quantizer(params), reals, params.dtype), params
        )

    def function(self, layer: Layer, result: Value) -> FloatNodes:
        """An elementwise layer in float. Models repeat these, and a session is slow to open."""
        inputs = variable_inputs(layer.nodes)
        key, sessions = _formula(layer.nodes, inputs, result), self.network.sessions
        if key not in sessions:
            sessions[key] = FloatNodes(self.network.graph, layer.nodes, inputs, [result])
        return sessions[key]

    def in_float(self, layers: list[Layer], results: list[Value] | None = None) -> list[Array]:
        """In one step. By default the last layer's results, without its folded activations."""
        nodes, order = _nodes(layers), None
        values, results = variable_inputs(nodes), results or nodes[-1].results
        alike = len({value.shape for value in values}) == 1
        if alike and all(map(is_elementwise, nodes)):
            order = order_of(self.views[self.network.tensors[values[0]]])
        inputs = [
            self.plain(value, order).transpose(order)
            if order
            else self.plain(value, range(len(fixed_shape(value))))
            for value in values
        ]
        outs = [self.steps.new(fixed_shape(v), numpy_dtype(v.dtype), order) for v in results]
        turned = [out.transpose(order) for out in outs] if order else outs
        threaded = layers[0] in self.network.host or {node.kind for node in nodes} <= _THREAD_SAFE
        threads = self._threads if threaded else 1
        # The step must not refer to `self`: that cycle would keep every buffer alive.
        session = cache(partial(FloatNodes, self.network.graph, nodes, values, results, threads))
        if len(layers) > 1 or layers[0] not in self.merged:
            session()  # to fail now, if onnxruntime cannot run it
        self.steps.emit(partial(_run_nodes, session, nodes[-1]), inputs, *turned)
        return outs


def _nodes(layers: list[Layer]) -> list[Node]:
    return list(dict.fromkeys(node for layer in layers for node in layer.nodes))


def _formula(nodes: list[Node], inputs: list[Value], result: Value) -> Hashable:
    """Equal for elementwise nodes that compute the same, on tensors of any name and size."""
    places = {v: at for at, v in enumerate([*inputs, *(v for node in nodes for v in node.results)])}

    def operand(value: Value | None) -> Hashable:
        if value is None or value.const is None:
            return value and (value.dtype, places[value])
        return value.dtype, value.const.shape, value.const.tobytes()

    steps = ((node.kind, node.attributes, *map(operand, node.inputs)) for node in nodes)
    return *steps, operand(result)


def _run_nodes(
    nodes: Callable[[], FloatNodes],
    last: Node,
    *arrays: Array,
    out: Array | list[Array],
    threads: int,
) -> None:
    for view, result in zip(out if isinstance(out, list) else [out], nodes()(*arrays), strict=True):
        if view.shape != result.shape:
            raise QoptError(
                f"{last!r} gives shape {list(result.shape)} in onnxruntime, "
                f"and {list(view.shape)} by ONNX's rules",
                "spell out its padding and sizes, which runtimes read differently",
            )
        view[...] = result

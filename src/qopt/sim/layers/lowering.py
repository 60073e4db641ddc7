"""What the layers share as they become steps: where each tensor lies, and how it is coded."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from qopt.errors import QoptError
from qopt.graph.core import Array, Value
from qopt.graph.protos import FLOATS, numpy_dtype
from qopt.qgraph.params import QuantParams, all_codes, look_up
from qopt.sim.constants import DEQUANTIZERS
from qopt.sim.floats import FloatNodes
from qopt.sim.network import Layer, Network, Tensor, fixed_shape
from qopt.sim.profiles.base import NoIntegerForm, Profile
from qopt.sim.program import Assembler, Order, order_of


class Codes(NamedTuple):
    view: Array
    coding: QuantParams


class Exact(NamedTuple):
    """A layer's result before it is rounded and saturated. The view has the tensor's shape."""

    view: Array
    real: Callable[[Array], Array] = np.asarray
    accumulator_bits: int | None = None  # if the view holds the sums of a product


class Lowering:
    def __init__(self, network: Network, profile: Profile, watched: Collection[Tensor]) -> None:
        self.network = network
        self.profile = profile
        self.watched = watched
        self.steps = Assembler()
        self.views = {
            network.tensors[value]: self.steps.new(fixed_shape(value), numpy_dtype(value.dtype))
            for value in network.inputs
        }
        self.codings: dict[Tensor, QuantParams] = {}
        self.exact: dict[Tensor, Exact] = {}
        self._tables: dict[Tensor, tuple[Array, Array]] = {}
        self._plain: dict[tuple[object, ...], Array] = {}

    def codes(self, value: Value) -> Codes:
        """An operand of an integer layer."""
        if self.network.coding(value) is None:
            raise self.uncoded(value)
        if value in self.network.constants:
            return Codes(*self.profile.constant(self.network.constants.quantized[value]))
        tensor = self.network.tensors[value]
        return Codes(self.views[tensor], self.codings[tensor])

    def uncoded(self, value: Value) -> NoIntegerForm:
        """Why an operand has no coding."""
        what = "constant" if value in self.network.constants else "input"
        dequantized = value.producer is not None and value.producer.kind in DEQUANTIZERS
        if dequantized or value in self.network.constants.quantized:
            return NoIntegerForm(f"its {what} is not 8 or 16 bits with one scale")
        return NoIntegerForm(f"its {what} is not quantized")

    def coded_result(self, layer: Layer) -> Tensor:
        if layer.output.coding is None:
            raise NoIntegerForm("its result is not quantized")
        return layer.output

    def as_table(self, value: Value) -> tuple[Array, Array]:
        """The earliest codes that the tensor is an elementwise function of, and that function."""
        tensor = self.network.tensors[value]
        return self._tables.get(tensor) or (self.views[tensor], all_codes(self.views[tensor].dtype))

    def plain(self, value: Value, order: Order | None = None) -> Array:
        """What ONNX says the value holds. Anything new lies in `order`."""
        if value in self.network.constants:
            return self.network.constants.real(value)
        tensor = self.network.tensors[value]
        view, held = self.views[tensor], self.codings.get(tensor)
        if held is None or tensor.coding is None:
            return view
        key = tensor, value.dtype, order and tuple(order)
        if key not in self._plain:
            if value.dtype in FLOATS:
                reals = self.steps.map(self.profile.dequantizer(held), view, np.float32, order)
                self._plain[key] = self.cast(reals, numpy_dtype(value.dtype))
            else:
                self._plain[key] = self.steps.table(self.recoding(held, tensor.coding), view)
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
        self, tensor: Tensor, view: Array, coding: QuantParams, *, bounded: bool = False
    ) -> None:
        """Unless the codes are `bounded` already, they are clamped as the layer asks."""
        low, high = self.profile.bounds(tensor, coding)
        if not bounded and (low, high) != (coding.lowest, coding.highest):
            view = self.steps.table(np.clip(all_codes(view.dtype), low, high), view)
        self.views[tensor], self.codings[tensor] = view, coding

    def define_table(
        self, tensor: Tensor, root: Array, entries: Array, coding: QuantParams
    ) -> None:
        entries = np.clip(entries, *self.profile.bounds(tensor, coding))
        self._tables[tensor] = root, entries
        self.define(tensor, self.steps.table(entries, root), coding, bounded=True)

    def define_function(
        self, tensor: Tensor, x: Value, entries: Array, coding: QuantParams
    ) -> None:
        """A chain of tables is one table, and those in between run only if something reads them."""
        root, before = self.as_table(x)
        self.define_table(tensor, root, look_up(entries, before), coding)

    def define_moved(self, tensor: Tensor, moved: Codes) -> None:
        entries, coding = self.profile.rescale(tensor, moved.coding)
        self.exact[tensor] = Exact(moved.view, partial(look_up, self.profile.reals(moved.coding)))
        self.define_table(tensor, moved.view, entries, coding)

    def define_plain(self, tensor: Tensor, view: Array) -> None:
        if tensor.coding is None:
            self.views[tensor] = view
            return
        coding, reals = self.profile.coding(tensor), self.cast(view, np.dtype(np.float32))
        self.exact[tensor] = Exact(reals)
        self.define(
            tensor, self.steps.map(self.profile.quantizer(coding), reals, coding.dtype), coding
        )

    def float_nodes(self, layer: Layer) -> FloatNodes:
        network, results = self.network, layer.nodes[-1].results
        return FloatNodes(network.graph, layer.nodes, layer.inputs, results, network.constants.real)

    def in_float(self, layer: Layer) -> list[Array]:
        """The results of the layer's nodes, without its folded activations."""
        results, order = layer.nodes[-1].results, None
        if layer.inputs and all(map(self.network.is_elementwise, layer.nodes)):
            order = order_of(self.views[self.network.tensors[layer.inputs[0]]])
        inputs = [
            self.plain(value, order).transpose(order)
            if order
            else self.plain(value, range(len(fixed_shape(value))))
            for value in layer.inputs
        ]
        outs = [self.steps.new(fixed_shape(v), numpy_dtype(v.dtype), order) for v in results]
        turned = [out.transpose(order) for out in outs] if order else outs
        self.steps.emit(partial(_run_nodes, self.float_nodes(layer), layer), inputs, *turned)
        return outs


def _run_nodes(
    nodes: FloatNodes, layer: Layer, *arrays: Array, out: Array | list[Array], threads: int
) -> None:
    for view, result in zip(out if isinstance(out, list) else [out], nodes(*arrays), strict=True):
        if view.shape != result.shape:
            raise QoptError(
                f"{layer.nodes[-1]!r} gives shape {list(result.shape)} in onnxruntime, "
                f"and {list(view.shape)} by ONNX's rules",
                "spell out its padding and sizes, which runtimes read differently",
            )
        view[...] = result

"""The public class: check a call, and hand it to the model as compiled for its input shapes."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import DEQUANTIZE, QUANTIZE, Array, Graph, Node, Value
from qopt.graph.dims import show_shape
from qopt.graph.load import Shapes, load, pin_shapes
from qopt.graph.protos import dtype_name, is_plain, numpy_dtype
from qopt.graph.source import ModelLike, Source, open_model
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.reader import read_qdq
from qopt.sim.compiled import CompiledModel
from qopt.sim.network import Tensor, fixed_shape
from qopt.sim.profiles import Arithmetic, choose_arithmetic
from qopt.sim.reports import SimulatedLayer, SimulatedTensor

_SHAPES_KEPT = 4
_MOST_THREADS = 256


def check_threads(threads: int) -> None:
    if not isinstance(threads, int | np.integer) or not 1 <= threads <= _MOST_THREADS:
        raise QoptError(f"threads cannot be {threads!r}", f"give 1 to {_MOST_THREADS}")


class GraphSimulator:
    """Runs a quantized graph, which it leaves as it is. Not for two threads at once."""

    def __init__(self, quantized: QuantizedGraph, arithmetic: Arithmetic, threads: int = 1) -> None:
        check_threads(threads)
        self.quantized, self.graph, self.arithmetic = quantized, quantized.graph, arithmetic
        self.inputs = self.graph.fed_inputs
        self.latest: CompiledModel | None = None
        self._threads = int(threads)
        self._compiled: dict[tuple[tuple[int, ...], ...], CompiledModel] = {}
        if all(value.is_fixed for value in self.inputs):
            self.latest = CompiledModel(quantized.copy(), arithmetic, self._threads)
            self._compiled[tuple(map(fixed_shape, self.inputs))] = self.latest

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        compiled, arrays = self.prepare(feeds)
        return compiled.run(arrays)

    def prepare(self, feeds: Mapping[str, Any]) -> tuple[CompiledModel, list[Array]]:
        if not isinstance(feeds, Mapping):
            raise QoptError("the inputs are not a dict", "give {input name: array}")
        names = [value.name for value in self.inputs]
        for name in (name for name in feeds if name not in names):
            if name in self.graph.defaults:
                raise QoptError(
                    f"{name!r} is an initializer, and so a constant here", "leave it out"
                )
            raise unknown_name("input", str(name), names)
        arrays = [_checked(value, feeds) for value in self.inputs]
        key = tuple(array.shape for array in arrays)
        compiled = self._compiled.pop(key, None)
        if compiled is None:
            graph = self._pinned(dict(zip(names, key, strict=True)))
            compiled = CompiledModel(graph, self.arithmetic, self._threads)
        self._compiled[key] = self.latest = compiled
        if len(self._compiled) > _SHAPES_KEPT:
            del self._compiled[next(iter(self._compiled))]
        return compiled, arrays

    def _pinned(self, shapes: dict[str, tuple[int, ...]]) -> QuantizedGraph:
        pinned = self.quantized.copy()
        try:
            pin_shapes(pinned.graph, shapes)
        except QoptError as error:
            given = ", ".join(f"{name!r} of shape {list(shape)}" for name, shape in shapes.items())
            raise QoptError(
                f"the model cannot run on {given}: {error.message}",
                "give data of a size that it takes; images keep their own unless --shape sets one",
            ) from None
        return pinned


class Simulator:
    """Runs a QDQ model in the integers of one arithmetic. The manual is docs/simulate.md.

    The model is lowered once for each set of input shapes. Calls from several threads take turns.
    """

    def __init__(
        self,
        model: ModelLike,
        arithmetic: str | None = None,
        threads: int = 1,
        *,
        sdk: str | None = None,
        soc: str | None = None,
        shapes: Shapes | None = None,
    ) -> None:
        source = open_model(model)
        chosen = choose_arithmetic(arithmetic, sdk, soc, source.model)
        self._simulator = GraphSimulator(load_quantized(source, shapes), chosen, threads)
        self._lock = threading.Lock()

    @property
    def layers(self) -> list[SimulatedLayer]:
        """How each layer runs, at the shapes of the latest call."""
        if self._simulator.latest is None:
            raise QoptError("the model's shapes are not known yet", "run it first, or pass shapes=")
        return self._simulator.latest.layers

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The model's outputs, by name."""
        with self._lock:
            return self._simulator.run(feeds)

    def inspect(
        self, feeds: Mapping[str, Any], names: str | Iterable[str] | None = None
    ) -> dict[str, SimulatedTensor]:
        """These tensors, or every layer's, with what saturated on the way to each."""
        with self._lock:
            compiled, arrays = self._simulator.prepare(feeds)
            if names is None:
                wanted = {tensor.name: tensor for tensor in compiled.every_tensor()}
            else:
                wanted = {
                    n: compiled.find(n) for n in ([names] if isinstance(names, str) else names)
                }
            seen: dict[Tensor, SimulatedTensor] = {}
            compiled.run(arrays, list(wanted.values()), seen.__setitem__)
            return {name: seen[tensor] for name, tensor in wanted.items()}


def integer_operator(graph: Graph) -> Node | None:
    """The first node that shows a model to be quantized in another form than QDQ."""
    others = ("QGemm", "ConvInteger", "MatMulInteger")
    return next((n for n in graph.ordered() if n.op.startswith("QLinear") or n.op in others), None)


def load_quantized(source: Source, shapes: Shapes | None) -> QuantizedGraph:
    graph = load(source, shapes)
    if found := integer_operator(graph):
        raise QoptError(
            f"the model has the integer operator {found!r}, and qopt simulates the QDQ form",
            "quantize it statically, with quant_format=QuantFormat.QDQ",
        )
    if not any(node.kind in (QUANTIZE, DEQUANTIZE) for node in graph):
        raise QoptError(
            "the model is not quantized: it has no QuantizeLinear or DequantizeLinear",
            "quantize it to a QDQ file first",
        )
    for value in graph.fed_inputs:
        if not is_plain(value.dtype) or 0 in (value.shape or ()):
            raise QoptError(
                f"input {value.name!r} is not a tensor of numbers",
                "begin the model after it with `qopt rewrite --start`",
            )
    return read_qdq(graph)


def _checked(value: Value, feeds: Mapping[str, Any]) -> Array:
    if value.name not in feeds:
        raise QoptError(
            f"there is no data for input {value.name!r}", "give an array for each input"
        )
    array, shape, dtype = np.asarray(feeds[value.name]), value.shape, numpy_dtype(value.dtype)
    if array.shape != shape and shape is not None:
        sizes = zip(array.shape, shape, strict=False)
        if array.ndim != len(shape) or any(isinstance(b, int) and a != b for a, b in sizes):
            raise QoptError(
                f"input {value.name!r} has shape {list(array.shape)}, not {show_shape(shape)}",
                "give one input of that shape; `qopt.simulate` runs through many",
            )
    if array.dtype != dtype:
        fits = array.dtype.kind in "biuf"
        with np.errstate(all="ignore"):
            fits = fits and (dtype.kind == "f" or np.array_equal(array.astype(dtype), array))
        if not fits:
            wanted = dtype_name(value.dtype)
            raise QoptError(
                f"input {value.name!r} is {array.dtype}, and does not fit {wanted}",
                f"give {wanted}",
            )
    return array

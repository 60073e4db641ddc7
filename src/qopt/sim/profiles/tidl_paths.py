"""Which of TIDL's layers run on path B (multiplier and shift), and which tensors get a zero point.

The rest run on path A (shift only). docs/profiles.md has the table.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from qopt.graph.core import Graph, Value
from qopt.qgraph.params import QuantizedArray, QuantParams
from qopt.sim.network import ADOPT, FUNCTION, QUANTIZE, RESCALE, Layer, Network, Tensor, fixed_shape
from qopt.targets.scheme import softmax_lengths

Firmware = tuple[int, ...]

SOFTMAX_STEPS = 254  # on path A, a 16-bit Softmax has a scale of this times its length
_ANY: Firmware = (0,)
_10_1, _11_0, _11_1 = (10, 1, 4), (11, 0, 8), (11, 1, 6)
# The first firmware that has the layer on path B, at 8 bits and at 16.
_SINCE: dict[str, tuple[Firmware, Firmware | None]] = {
    "Conv": (_ANY, _11_0),
    "InnerProduct": (_ANY, _11_0),
    "LeakyRelu": (_ANY, None),
    "Add": (_10_1, _11_0),
    "Concat": (_10_1, _11_0),
    "LayerNormalization": (_10_1, _11_0),
    "Softmax": (_10_1, _11_0),
    "Gelu": (_10_1, None),
    "move": (_10_1, _10_1),
    "SiLU": (_11_0, None),
    "Mul": (_11_1, None),
    "activation": (_11_1, None),
}
_ALWAYS_SYMMETRIC = (QUANTIZE, ADOPT, "LayerNormalization", "Softmax")
_LINEAR = {"Add", "Sub", "Mul", "Div", "Neg", "PRelu"}  # a BatchNorm or PRelu layer


class Chip(NamedTuple):
    sdk: str
    soc: str
    firmware: Firmware

    @property
    def has_path_b(self) -> bool:
        return self.soc != "TDA4VM"

    @property
    def has_tables(self) -> bool:
        return self.soc != "AM62A"


def keeps_params(layer: Layer) -> bool:
    return layer.moves or layer.kind in (RESCALE, "Resize", "GlobalMaxPool")


def takes_symmetric_type(
    graph: Graph, all_params: Mapping[Value, QuantParams], constants: Iterable[QuantizedArray]
) -> bool:
    """Whether `export` asks for `quantization_scale_type` 0, and so path A, on every SoC.

    It does for a model wholly in 16 bits that needs nothing of path B.
    """
    return (
        {(params.bits, params.zero_point) for params in all_params.values()} == {(16, 0)}
        and all(constant.scale.size == 1 for constant in constants)
        and all(
            n * SOFTMAX_STEPS < 2**16 for v, n in softmax_lengths(graph).items() if v in all_params
        )
    )


class Paths:
    def __init__(self, network: Network, chip: Chip) -> None:
        self._network = network
        self._bits: dict[Tensor, int] = {}
        self.on_b: set[Layer] = set()
        for layer in network.layers:
            source = self._inputs(layer)[:1] if keeps_params(layer) else []
            for tensor in (t for t in layer.outputs if t.params):
                assert tensor.params is not None
                self._bits[tensor] = self._bits[source[0]] if source else tensor.params.bits
        # TIDL reads QDQ files of 8 bits only.
        self.goes_as_float = 16 in self._bits.values()
        has_path_b = chip.has_path_b and not takes_symmetric_type(
            network.graph, network.quantized.params, network.constants.values()
        )
        for layer in reversed(network.layers):
            since = _SINCE.get(self._role(layer), (None, None))[self.bits(layer) == 16]
            if has_path_b and since is not None and chip.firmware >= since:
                passes_on = self._role(layer) == "move"
                if not passes_on or all(map(self._readers_qualify, layer.outputs)):
                    self.on_b.add(layer)

    def bits(self, layer: Layer) -> int:
        """A 16-bit input, output or constant makes the whole layer 16 bits wide."""
        wide = any(constant.codes.itemsize == 2 for constant in self._network.constants_of(layer))
        return 16 if wide else max(self._widths(layer), default=8)

    def has_zero_point(self, tensor: Tensor) -> bool:
        layer = tensor.producer
        if layer not in self.on_b or layer.kind in _ALWAYS_SYMMETRIC:
            return False
        return self._readers_qualify(tensor)

    def _readers_qualify(self, tensor: Tensor) -> bool:
        """What the host reads is an output to the chip."""
        return all(reader in self.on_b or reader in self._network.host for reader in tensor.readers)

    def _inputs(self, layer: Layer) -> list[Tensor]:
        return [t for value in layer.inputs if (t := self._network.tensors[value]).params]

    def _widths(self, layer: Layer) -> set[int]:
        return {self._bits[t] for t in self._inputs(layer) + layer.outputs if t.params}

    def _role(self, layer: Layer) -> str:
        """The layer's row in `_SINCE`, or nothing."""
        kind, operands, ops = layer.kind, layer.operands, set(layer.ops)
        changes_width = len(self._widths(layer)) > 1
        if layer.moves or kind == RESCALE:
            return "move"
        if kind == "Conv":
            return "" if operands["group"] > 1 and changes_width else kind
        if kind in ("Gemm", "MatMul"):
            x, weights = layer.nodes[0].reads[:2]
            plain = weights.const is not None and not operands.get("transB")
            return "InnerProduct" if plain and math.prod(fixed_shape(x)[:-3]) == 1 else ""
        if kind in ("Add", "Sub", "Mul"):
            return "" if changes_width else "Mul" if kind == "Mul" else "Add"
        if kind != FUNCTION:
            return kind
        if ops & {"Gelu", "Erf"}:
            return "Gelu"
        if ops in ({"Sigmoid", "Mul"}, {"Swish"}):
            return "SiLU"
        return "LeakyRelu" if ops == {"LeakyRelu"} else "" if ops <= _LINEAR else "activation"

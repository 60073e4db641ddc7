"""How a chip quantizes: the [quantization] table of its target.toml. See docs/targets.md."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from qopt.errors import QoptError, unknown_name
from qopt.graph.core import Graph, Node, Value
from qopt.graph.operands import read
from qopt.graph.schemas import signature

ANY = "ANY"
SPECIAL_LAYERS = (ANY, "Input", "Move", "VariableMatMul", "Function")
ARITHMETICS = ("onnx", "tflite", "tidl")


@dataclass(frozen=True)
class Scheme:
    """Lists name kinds of layer; `symmetric` and `signed` name ports, as in "MatMul.1"."""

    zero_points: list[str] = field(default_factory=lambda: [ANY])
    symmetric: list[str] = field(default_factory=list)
    signed: list[str] = field(default_factory=list)
    per_channel: list[str] = field(default_factory=list)
    power_of_two: bool = False
    fused: list[str] = field(default_factory=lambda: ["Conv Relu", "Conv Clip", "Gemm Relu"])
    shares_scale: list[str] = field(default_factory=list)
    fixed_ranges: dict[str, list[float]] = field(default_factory=dict)
    shifts_only: list[str] = field(default_factory=list)  # layers that rescale by a power of two
    most_multiplier: int = 0  # 0 stands for no limit
    bias_bits: int = 32
    wide_bits: int = 16  # of the 16 that a wide tensor is stored in
    wide_weights: bool = False  # whether a layer on a wide tensor has 16-bit weights
    changes_width: list[str] = field(default_factory=lambda: [ANY])
    changes_width_poorly: list[str] = field(default_factory=list)  # the search avoids that
    converts_around: list[str] = field(default_factory=list)  # layers with one width inside
    never_wide: list[str] = field(default_factory=list)
    float16: bool = False
    keeps_rounding: bool = True  # whether the vendor's tool leaves weights on the grid given
    arithmetic: str = "onnx"  # the simulator's profile that is nearest to the chip
    symmetric_16bit: bool = False  # whether a model wholly in 16 bits is better off symmetric
    symmetric_softmax_length: int = 0  # a longer Softmax rules that out; 0 stands for no limit
    softmax_16bit_length: int = 0  # a 16-bit Softmax saturates at this / its length; 0 for never

    def for_16_bits(self, graph: Graph, host: Collection[Node] = ()) -> "Scheme":
        """The scheme for this model if all its tensors are in 16 bits."""
        lengths = softmax_lengths(graph)
        longest = max((lengths[v] for v in lengths if v.producer not in host), default=0)
        if not self.symmetric_16bit or 0 < self.symmetric_softmax_length < longest:
            return self
        return replace(self, zero_points=[], per_channel=[])


SETTINGS = {entry.name: getattr(Scheme(), entry.name) for entry in fields(Scheme)}


def lists(kinds: list[str], kind: str) -> bool:
    return kind in kinds or ANY in kinds


def softmax_lengths(graph: Graph) -> dict[Value, int]:
    """The result of each Softmax whose axis has a fixed length, with that length."""
    lengths = {}
    for node in (node for node in graph if node.kind == "Softmax"):
        operands, result = read(node, graph.opset), node.results[0]
        if (
            operands
            and result.shape
            and isinstance(n := result.shape[operands.values["axis"]], int)
        ):
            lengths[result] = n
    return lengths


def check_names(key: str, setting: Any, layers: Collection[str]) -> None:
    """A misspelt name would match nothing, and so change the quantization without a word."""
    if key == "arithmetic" and setting.strip().lower() not in ARITHMETICS:
        raise unknown_name("arithmetic", setting, ARITHMETICS)
    for entry in setting if isinstance(setting, list | dict) else ():
        is_port = key in ("symmetric", "signed")
        names = entry.split() if key == "fused" else [entry.partition(".")[0] if is_port else entry]
        for name in names:
            if name not in layers:
                raise unknown_name("layer", name, layers)
        if is_port:
            _check_port(entry)


def _check_port(entry: str) -> None:
    layer, _, port = entry.partition(".")
    operator = signature(layer.removeprefix("Variable"))
    inputs = [str(index) for index in range(len(operator.inputs) if operator else 1)]
    takes_any_number = not operator or operator.variadic
    if port not in ("out", *inputs) and not (takes_any_number and port.isdecimal()):
        raise unknown_name("port", entry, [f"{layer}.{name}" for name in ("out", *inputs)])


def check_numbers(path: Path, prefix: str, table: dict[str, Any]) -> None:
    for name, low, high in (
        ("bias_bits", 8, 32),
        ("wide_bits", 9, 16),
        ("most_multiplier", 0, 2**31),
        ("symmetric_softmax_length", 0, 2**31),
        ("softmax_16bit_length", 0, 2**31),
    ):
        if not low <= table.get(name, low) <= high:
            raise QoptError(f"{path}: {prefix}{name} must lie between {low} and {high}")
    for kind, ends in table.get("fixed_ranges", {}).items():
        numbers = isinstance(ends, list) and all(type(end) in (int, float) for end in ends)
        if not (numbers and len(ends) == 2 and ends[0] <= 0 < ends[1] and math.isfinite(sum(ends))):
            raise QoptError(
                f"{path}: {prefix}fixed_ranges.{kind} is {ends!r}",
                "write a range that holds 0, as [0, 1]",
            )

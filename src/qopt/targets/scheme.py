"""How a chip quantizes: the [quantization] table of its target.toml. See docs/quantize.md."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from qopt.errors import QoptError

ANY = "ANY"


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
    most_multiplier: int = 0  # 0 stands for no limit
    bias_bits: int = 32
    wide_bits: int = 16  # of the 16 that a wide tensor is stored in
    wide_weights: bool = False  # whether a layer on a wide tensor has 16-bit weights
    changes_width: list[str] = field(default_factory=lambda: [ANY])
    converts_around: list[str] = field(default_factory=list)  # layers with one width inside
    never_wide: list[str] = field(default_factory=list)
    float16: bool = False


SETTINGS = {entry.name: getattr(Scheme(), entry.name) for entry in fields(Scheme)}


def lists(kinds: list[str], kind: str) -> bool:
    return kind in kinds or ANY in kinds


def check_numbers(path: Path, prefix: str, table: dict[str, Any]) -> None:
    for name, low, high in (
        ("bias_bits", 8, 32),
        ("wide_bits", 9, 16),
        ("most_multiplier", 0, 2**31),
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

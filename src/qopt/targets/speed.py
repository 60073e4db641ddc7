"""How long a chip takes for a layer: the [speed] table of its target.toml. See docs/targets.md."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from qopt.errors import QoptError, unknown_name

_MOST_USEFUL_ERROR = 2


@dataclass(frozen=True)
class Speed:
    """The defaults stand for no real chip, so they give relative costs only."""

    macs_per_second: float = 2e12
    depthwise_macs_per_second: float = 2e11
    activation_bytes_per_second: float = 3e10
    weight_bytes_per_second: float = 1e10
    seconds_per_layer: float = 1e-5
    seconds_per_frame: float = 3e-4
    # By how much each slows a multiply-accumulate. A layer that has both pays both.
    slowdown_16bit_activations: float = 2.0
    slowdown_16bit_weights: float = 2.0
    # Nine in ten published times that the fit had not seen lay within this factor. 0: not known.
    error_factor: float = 0.0
    basis: str = "constants that stand for no real chip"  # what they were fitted to

    @property
    def gives_times(self) -> bool:
        """Whether its seconds are near enough to the chip's to be shown as such."""
        return 0 < self.error_factor <= _MOST_USEFUL_ERROR


@dataclass(frozen=True)
class LayerWork:
    """What a layer does for one frame. Activations and weights are counted in elements."""

    macs: int
    activations: int  # read and written
    weights: int = 0
    is_depthwise: bool = False


def layer_seconds(
    speed: Speed, work: LayerWork, activation_bits: int = 8, weight_bits: int = 8
) -> float:
    """A fixed cost, the time to compute, and the time to move activations and weights."""
    if not work.activations:
        return 0.0
    rate = speed.depthwise_macs_per_second if work.is_depthwise else speed.macs_per_second
    computing = work.macs / rate
    if activation_bits > 8:
        computing *= speed.slowdown_16bit_activations
    if weight_bits > 8:
        computing *= speed.slowdown_16bit_weights
    activation_bytes = work.activations * math.ceil(activation_bits / 8)
    weight_bytes = work.weights * math.ceil(weight_bits / 8)
    return (
        speed.seconds_per_layer
        + computing
        + activation_bytes / speed.activation_bytes_per_second
        + weight_bytes / speed.weight_bytes_per_second
    )


def check_speed_table(path: Path, name: str, table: Any) -> None:
    if not isinstance(table, dict):
        raise QoptError(f"{path}: {name} must be a table")
    known = [entry.name for entry in fields(Speed)]
    for key, value in table.items():
        if key not in known:
            error = unknown_name("setting", f"{name}.{key}", [f"{name}.{k}" for k in known])
            raise QoptError(f"{path}: {error.message}", error.help)
        if key == "basis":
            fits, wanted = isinstance(value, str), "text in quotes"
        else:
            number = value if type(value) in (int, float) and value < math.inf else math.nan
            if key.endswith("per_second"):
                fits, wanted = number >= 1, "a rate of at least 1, such as 2e12"
            elif key.startswith("seconds"):
                fits, wanted = number >= 0, "a time of at least 0, such as 1e-5"
            else:
                fits, wanted = number >= 1, "a factor of at least 1, such as 1.5"
        if not fits:
            raise QoptError(f"{path}: {name}.{key} is {value!r}", f"write {wanted}")

"""What an export is asked for, and the checks that need no long work."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from qopt.data.feeds import Data
from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.dims import show_shape
from qopt.graph.load import Shapes
from qopt.graph.source import ModelLike
from qopt.options import PerInput, Progress, Resize
from qopt.targets.choice import TargetRequest
from qopt.targets.target import Target
from qopt.vendors import VENDORS, vendor_of

_VENDORS_OPTIONS = {
    "deny": ("ti", "tidl"),
    "weights": ("hailo", "hailo"),
    "no-nms": ("hailo", "hailo"),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    model: ModelLike
    folder: Path
    target: TargetRequest
    shapes: Shapes | None = None
    data: Data | None = None
    mean: PerInput = None
    std: PerInput = None
    swap_rb: bool = False
    resize: Resize = None
    precision: str | Mapping[str, str] | None = None
    tail: ModelLike | None = None
    deny: Sequence[str] = ()
    weights: ModelLike | None = None
    nms: bool = True
    verify: bool = True
    progress: Progress = lambda *_: None


def writer_of(target: Target, request: Request) -> ModuleType:
    """The vendor's `export` module, once it is known to take the request's options."""
    if not (vendor := vendor_of(target)):
        raise QoptError(
            f"the target {target.name} names no vendor, so qopt knows no files to write for it",
            "give its compiler the model of `qopt rewrite` or `qopt quantize`, or set vendor in "
            f"its target.toml to one of {', '.join(VENDORS)}",
        )
    given = {
        "deny": request.deny,
        "weights": request.weights is not None,
        "no-nms": not request.nms,
    }
    for option, (owner, name) in _VENDORS_OPTIONS.items():
        if given[option] and vendor != owner:
            raise QoptError(f"--{option} is for {name}, and the target is {target.name}", "drop it")
    return importlib.import_module(f"qopt.vendors.{vendor}.export")


def takes_float_weights(target: Target) -> bool:
    return vendor_of(target) == _VENDORS_OPTIONS["weights"][0]


def require_fixed_inputs(graph: Graph) -> None:
    for value in graph.inputs:
        if not value.is_fixed and value.name not in graph.defaults:
            raise QoptError(
                f"input {value.name!r} has shape {show_shape(value.shape)}, which is not fixed",
                f"pin it with --shape {value.name}=SIZES",
            )

"""Fill the model's ranges into a quantization prototxt that TI's compiler wrote."""

import math
from dataclasses import dataclass
from pathlib import Path

import msgspec

from qopt.errors import QoptError, some_names
from qopt.files import read_text, refuse_to_replace
from qopt.vendors.common.folder import add_files
from qopt.vendors.reports import FinishReport
from qopt.vendors.ti import prototxt
from qopt.vendors.ti.traces import TidlTraces

RANGES = "ranges.prototxt"
_MOST_BYTES = 64 << 20
_FLOAT_LIMIT = 3.4e38  # stands for a bound that is not known
_WRITE_AGAIN = "give the file that `python3 tidl.py compile --prototxt write` writes in that folder"


@dataclass(frozen=True)
class Plan:
    ranges: dict[str, tuple[float, float]]
    subgraphs: int
    raw_tensors: tuple[str, ...] = ()  # those that TIDL's detection layer decodes, if it does


def finish(folder: Path, stored: object, file: Path) -> FinishReport:
    plan = msgspec.convert(stored, Plan)
    if not plan.ranges:
        raise QoptError(
            f"{folder} holds a float model, which has no ranges", "export a quantized one"
        )
    if plan.subgraphs != 1:
        raise QoptError(
            f"TIDL reads ranges for one subgraph only, and the model has {plan.subgraphs}",
            "rewrite or cut the model until it has one",
        )
    refuse_to_replace(folder / RANGES, [file])
    text = read_text(file, _MOST_BYTES)
    network = prototxt.parse(text, str(file), "give the prototxt as TI's compiler wrote it")
    layers = network.messages.get("layers", [])
    if not layers or network.text("num_layers") not in ("", str(len(layers))):
        raise QoptError(f"{file} does not hold all the layers of a network", _WRITE_AGAIN)
    if network.text("quant_type") == "ASYMMETRIC":
        raise QoptError(f"{file} is asymmetric, and TIDL reads only symmetric ranges", _WRITE_AGAIN)
    edits, kept, unbounded = list[tuple[int, int, str]](), list[str](), list[str]()
    for layer in layers:
        name, outputs = layer.text("layer_name"), layer.messages.get("outputs", [])
        own = plan.ranges.get(name) or plan.ranges.get(name.removesuffix(TidlTraces.converted))
        others = [t for key in ("weights", "bias", "slope") for t in layer.messages.get(key, [])]
        if own and len(outputs) == 1:
            edits += _bounds(outputs[0], *own)
        elif outputs:
            kept.append(name)
            others += outputs
        if not all(_number(t, key) is not None for t in others for key in ("min", "max")):
            unbounded.append(name)
    computing = [la for la in layers if la.text("layer_type") != "TIDL_DataLayer"]
    if not edits or all(la.text("layer_name") in kept for la in computing):
        raise QoptError(f"no layer of {file} is a tensor of the model in {folder}", _WRITE_AGAIN)
    add_files(folder, {RANGES: [_edited(text, edits).encode()]})
    notes = [f"{len(layers) - len(kept):,} of {len(layers):,} layers have the model's ranges"]
    if kept:
        notes.append(f"these keep the ranges of TI's calibration: {some_names(kept)}")
    warnings = [f"TIDL will calibrate anew, since these lack a bound: {some_names(unbounded)}"]
    warnings *= bool(unbounded)
    return FinishReport(
        ok=not warnings, files=[str(folder / RANGES)], notes=notes, warnings=warnings
    )


def _number(tensor: prototxt.Message, key: str) -> float | None:
    try:
        number = float(tensor.text(key))
    except ValueError:
        return None
    return number if math.isfinite(number) and abs(number) < _FLOAT_LIMIT else None


def _bounds(tensor: prototxt.Message, low: float, high: float) -> list[tuple[int, int, str]]:
    # A layer that TIDL found unsigned would lose a bit to a negative bound.
    if tensor.text("element_type").lower() in ("0", "2", "uint8", "uint16"):
        low = max(low, 0.0)
    edits = []
    for key, bound in (("min", low), ("max", high)):
        tokens = tensor.values.get(key, [])
        edits += [(token.start, token.end, f"{bound:.9g}") for token in tokens]
        if not tokens:
            edits.append((tensor.inside, tensor.inside, f" {key}: {bound:.9g} "))
    return edits


def _edited(text: str, edits: list[tuple[int, int, str]]) -> str:
    pieces, done = [], 0
    for start, end, new in sorted(edits):
        pieces += [text[done:start], new]
        done = end
    return "".join([*pieces, text[done:]])

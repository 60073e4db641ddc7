"""Calibration statistics in a file, from which a model can be quantized without its data."""

import io
import json
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from qopt.data.preprocessing import Preprocessing
from qopt.errors import QoptError
from qopt.graph.core import Array, Graph
from qopt.graph.info import InputRecord
from qopt.quant.calibration import channel_count, observed
from qopt.quant.placement import Placement
from qopt.quant.reports import DataWarning
from qopt.quant.statistics import ChannelStatistics, Statistics

VERSION = 1
_HEADER = "header.json"
_MOST_HEADER_BYTES = 64 << 20
_CHANNEL_AXES = {"low": 0, "high": 0, "sums": 1, "bins": 0, "tops": 0, "peaks": 1}
_AGAIN = "save them again with --save-stats, from this model and for this target"


@dataclass
class Calibration:
    statistics: Statistics
    inputs: int
    trial: list[str]
    preprocessing: dict[str, InputRecord]
    warnings: list[DataWarning]


def fingerprint(graph: Graph) -> int:
    """Of a model's operators and weights as it was given, whatever their names and order."""
    weights = (v.const for v in graph.values().values() if v.const is not None)
    sums = [
        zlib.crc32(np.ascontiguousarray(w).data)
        for w in weights
        if w.dtype == np.float32 and w.size
    ]
    sums += (zlib.crc32(b"".join([n.op.encode(), *n.attributes])) for n in graph.ordered())
    return sum(sums) % 2**32


def steps_for(calibration: Calibration, told: dict[str, Preprocessing]) -> dict[str, Preprocessing]:
    """More data must be prepared as those behind the statistics were."""
    steps, unset = dict(told), vars(Preprocessing())
    for name, entry in calibration.preprocessing.items():
        steps[name] = Preprocessing.of(entry)
        for key in ("mean", "std", "swap_rb", "fit"):
            given = getattr(told.get(name, Preprocessing()), key)
            if given not in (unset[key], getattr(steps[name], key)):
                raise QoptError(
                    f"the statistics are of {name!r} with another preprocessing: mean "
                    f"{list(entry.mean)}, std {list(entry.std)}, resize {entry.resize}",
                    "leave out --mean, --std, --swap-rb and --resize, or calibrate again",
                )
    return steps


def to_bytes(calibration: Calibration, model: int) -> bytes:
    statistics = calibration.statistics
    tensors = [
        {
            "name": v.name,
            "channels": len(c.low),
            "sampled": c.sampled,
            "largest": c.largest,
            "masked": c.masked,
            "broken": c.broken,
            "coherence": c.coherence,
            "tail_weights": c.tail_weights,
            "gains": None if c.measured_gains is None else c.measured_gains.tolist(),
        }
        for v, c in statistics.items()
    ]
    header = {
        "version": VERSION,
        "model": model,
        "inputs": calibration.inputs,
        "trial": calibration.trial,
        "preprocessing": msgspec.to_builtins(calibration.preprocessing),
        "warnings": list(map(asdict, calibration.warnings)),
        "tensors": tensors,
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        # A ZipInfo has a fixed date, so the same statistics give the same bytes.
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header), zipfile.ZIP_DEFLATED)
        for field, axis in _CHANNEL_AXES.items():
            joined = np.concatenate([getattr(c, field) for c in statistics.values()], axis)
            data = joined.astype(joined.dtype.newbyteorder("<")).tobytes()
            archive.writestr(zipfile.ZipInfo(field), data, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def read(path: Path, placement: Placement, model: int) -> Calibration:
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(path, archive, placement, model)
    except OSError as error:
        raise QoptError(f"cannot read {path}: {error.strerror}", "check the path") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        KeyError,
        TypeError,
        ValueError,
        msgspec.ValidationError,
    ):
        raise QoptError(f"{path} holds no statistics of qopt's, or is damaged", _AGAIN) from None


def _read(path: Path, archive: zipfile.ZipFile, placement: Placement, model: int) -> Calibration:
    with archive.open(_HEADER) as file:
        header = json.loads(file.read(_MOST_HEADER_BYTES))
    if header["version"] > VERSION:
        raise QoptError(f"a newer qopt wrote {path}", "upgrade qopt")
    if header["model"] != model:
        raise QoptError(
            f"the statistics in {path} are of a model with other weights or operators", _AGAIN
        )
    places, total = {}, 0
    for entry in header["tensors"]:
        places[entry["name"], entry["channels"]] = entry, total
        total += entry["channels"]
    counts = {value: channel_count(placement, value) for value in observed(placement)}
    for value in (value for value, count in counts.items() if (value.name, count) not in places):
        raise QoptError(f"{path} has no statistics that fit the tensor {value.name!r}", _AGAIN)
    if not 0 < total <= 2 * sum(counts.values()):
        raise ValueError
    like = ChannelStatistics.empty(total)
    arrays = {field: _array(archive, field, getattr(like, field)) for field in _CHANNEL_AXES}
    statistics = {}
    for value, count in counts.items():
        entry, start = places[value.name, count]
        own: dict[str, Any] = {
            f: arrays[f].take(range(start, start + count), axis)
            for f, axis in _CHANNEL_AXES.items()
        }
        statistics[value] = ChannelStatistics(
            **own,
            sampled=int(entry["sampled"]),
            largest=int(entry["largest"]),
            masked=bool(entry["masked"]),
            broken=bool(entry["broken"]),
            coherence=float(entry.get("coherence", 1)),
            tail_weights=msgspec.convert(entry.get("tail_weights", (1, 1)), tuple[float, float]),
            measured_gains=_gains(entry.get("gains"), count),
        )
    warnings = [
        DataWarning(kind=str(w["kind"]), message=str(w["message"])) for w in header["warnings"]
    ]
    trial = list(map(str, header["trial"]))
    return Calibration(
        statistics,
        int(header["inputs"]),
        trial,
        msgspec.convert(header["preprocessing"], dict[str, InputRecord]),
        warnings,
    )


def _gains(given: list[float] | None, count: int) -> Array | None:
    gains = None if given is None else np.array(given, float).reshape(count)
    if gains is not None and not (np.isfinite(gains) & (gains >= 0)).all():
        raise ValueError
    return gains


def _array(archive: zipfile.ZipFile, name: str, like: Array) -> Array:
    with archive.open(name) as file:
        data = file.read(like.nbytes + 1)
    array = np.frombuffer(data, like.dtype.newbyteorder("<")).reshape(like.shape)
    if np.isnan(array).any():
        raise ValueError
    return array

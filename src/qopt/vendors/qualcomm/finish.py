"""Pack a DLC and the folder's config.json as an NN Archive."""

import csv
import io
import json
import math
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from qopt.errors import QoptError
from qopt.files import read_text
from qopt.vendors.common.folder import add_files, as_json, blaming
from qopt.vendors.reports import FinishReport

CONFIG, DLC, ARCHIVE = "config.json", "model.dlc", "model.tar.xz"
IMAGE_TYPES = {"BGR888i": 3, "RGB888i": 3, "GRAY8": 1, "RAW8": 1}  # with their channels
_INFO = "info.csv"  # modelconverter's description of the DLC, which it leaves beside it
_MOST_INFO_BYTES = 256 << 20
_KINDS = {
    "ufxp": "uint",
    "uint": "uint",
    "sfxp": "int",
    "fxp": "int",
    "int": "int",
    "float": "float",
}
_AS_NN_DATA = 'set its input_type to "raw", remove its dai_type, and send it as NNData'
_Ports = dict[str, dict[str, tuple[list[int], str]]]  # by group and name, the shape and the type


def layout_of(rank: int, channels_are_last: bool) -> str:
    """One letter for each axis. SNPE leaves the layouts that end in C as they are."""
    if rank == 4 and not channels_are_last:
        return "NCHW"
    return {1: "F", 2: "NF", 3: "NFC", 4: "NHWC", 5: "NDHWC"}.get(rank) or "NABCDEFGHIJKLM"[:rank]


def finish(folder: Path, plan: object, file: Path) -> FinishReport:
    """All that is needed is in config.json, which the user may have edited."""
    if file.suffix.lower() != ".dlc" or not file.stat().st_size:
        raise QoptError(f"{file} is not a DLC", "give the .dlc file that modelconverter wrote")
    info, warnings = file.with_name(_INFO), list[str]()
    # A description in an unknown form should not stand between the user and the archive.
    ports = _ports(info) if info.is_file() else {}
    is_described = bool(ports) and all(ports.values())
    with blaming(folder / CONFIG):
        config = json.loads(read_text(folder / CONFIG))
        config["model"]["metadata"]["path"] = DLC
        if is_described:
            warnings += _take_ports(config["model"], ports, info)
        for entry in config["model"]["inputs"]:
            _check_image(entry)
    if not is_described:
        warnings.append(
            f"there is no {_INFO} beside the DLC that lists its inputs and outputs, so they were "
            f"not checked and the outputs have no shapes; "
            f"`snpe-dlc-info -i {file.name} -s {_INFO}` writes it"
        )
    add_files(folder, {ARCHIVE: _packed(as_json(config).encode(), file)})
    notes = [f"took the types and shapes of the inputs and outputs from {info}"] * is_described
    return FinishReport(
        ok=not warnings, files=[str(folder / ARCHIVE)], notes=notes, warnings=warnings
    )


def _check_image(entry: dict[str, Any]) -> None:
    name, dai_type = entry["name"], entry["preprocessing"].get("dai_type")
    if entry["input_type"] != "image" and dai_type is None:
        return
    if dai_type not in IMAGE_TYPES:
        raise QoptError(
            f"input {name!r} has the image type {dai_type}, and the RVC4 takes only "
            + ", ".join(IMAGE_TYPES),
            f"choose one of those in {CONFIG}, or {_AS_NN_DATA}",
        )
    if (
        entry["dtype"] != "uint8"
        or entry["shape"][entry["layout"].index("C")] != IMAGE_TYPES[dai_type]
    ):
        raise QoptError(
            f"input {name!r} is {entry['dtype']}{entry['shape']}, which a {dai_type} frame is not",
            f"in {CONFIG}, {_AS_NN_DATA}",
        )


def _ports(info: Path) -> _Ports:
    """The tables of inputs and outputs, which come as CSV or ruled with bars."""
    tables: _Ports = {"inputs": {}, "outputs": {}}
    table = None
    for line in read_text(info, _MOST_INFO_BYTES).split("\n"):
        if table is None and " Name" not in line[:40]:
            continue
        try:
            ruled = line.lstrip().startswith("|")
            cells = line.strip().strip("|").split("|") if ruled else next(csv.reader([line]), [])
        except csv.Error:
            continue
        name, sizes, kind = (cell.strip().strip('"') for cell in [*cells, "", "", ""][:3])
        prefix, _, bits = kind.lower().partition("_")
        if name.endswith(" Name"):
            table = tables.get(name.removesuffix(" Name").lower() + "s")
        elif table is not None and bits and all(n.strip().isdecimal() for n in sizes.split(",")):
            dtype = _KINDS[prefix] + bits if prefix in _KINDS else prefix.replace("bool", "boolean")
            table[name] = list(map(int, sizes.split(","))), dtype
    return tables


def _take_ports(model: dict[str, Any], ports: _Ports, info: Path) -> list[str]:
    """Returns a warning for each whose type is not the one that was asked for."""
    warnings = []
    for group, found in ports.items():
        names = [entry["name"] for entry in model[group]]
        if sorted(names) != sorted(found):
            raise QoptError(
                f"the {group} of the DLC are {list(found)} by {info}, and the model's are {names}",
                "give the DLC that was converted from this folder",
            )
        for entry in model[group]:
            asked = entry["dtype"]
            shape, entry["dtype"] = found[entry["name"]]
            if entry["dtype"] != asked:
                warnings.append(
                    f"{entry['name']!r} is {entry['dtype']} in the DLC, and not {asked} as in the "
                    f"folder, so what the README says of it does not hold; {info} has its range"
                )
            if group == "inputs" and math.prod(shape) != math.prod(entry["shape"]):
                raise QoptError(
                    f"input {entry['name']!r} is {shape} by {info}, and not {entry['shape']}",
                    "give the DLC that was converted from this folder",
                )
            if group == "inputs" and shape != entry["shape"]:
                is_moved_back = (
                    len(shape) == 4 and [shape[a] for a in (0, 2, 3, 1)] == entry["shape"]
                )
                entry["layout"] = layout_of(len(shape), not is_moved_back)
            entry["shape"] = shape
    return warnings


def _packed(config: bytes, dlc: Path) -> Iterator[bytes]:
    """A flat tar without owners or times, so that the same files give the same bytes."""
    with tempfile.TemporaryFile() as packed, dlc.open("rb") as model:
        with tarfile.open(fileobj=packed, mode="w:xz", preset=1) as archive:
            members = {CONFIG: (len(config), io.BytesIO(config)), DLC: (dlc.stat().st_size, model)}
            for name, (size, content) in members.items():
                member = tarfile.TarInfo(name)
                member.size = size
                archive.addfile(member, content)
        packed.seek(0)
        yield from iter(partial(packed.read, 1 << 20), b"")

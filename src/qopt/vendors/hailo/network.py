"""Read the layers of a parsed network: a .hn file, which is JSON, or a .har archive with one."""

import json
import re
import tarfile
import zlib
from lzma import LZMAError
from pathlib import Path
from typing import Any, NamedTuple

from qopt.errors import QoptError

MOST_BYTES = 64 << 20
_OTHER_STAGES = (".native.hn", ".fp.hn")
_BARE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_FIX = "give the .har that `hailo parser` or `hailo optimize` wrote, or the .hn in it"


class Layer(NamedTuple):
    name: str  # with its network in front, as in net/conv74
    type: str
    inputs: list[str]
    original_names: list[str]  # of the ONNX nodes that it came from
    shape: list[int]  # of its first output, without the batch; empty if the file does not say


def read_layers(path: Path) -> dict[str, Layer]:
    try:
        return layers_in(_content(path), path)
    except OSError as error:
        raise QoptError(f"cannot read {path}: {error.strerror or error}", _FIX) from None
    except (tarfile.TarError, EOFError, ValueError, zlib.error, LZMAError) as error:
        raise QoptError(f"{path} is a damaged archive: {error}", _FIX) from None


def layers_in(content: bytes, path: Path) -> dict[str, Layer]:
    try:
        # Bytes, so that json finds the encoding and skips a byte-order mark.
        layers = json.loads(content)["layers"]
        return {name: _layer(name, entry) for name, entry in layers.items()}
    except (ValueError, RecursionError) as error:
        raise QoptError(f"{path} is neither a .har nor a .hn file: {error}", _FIX) from None
    except (KeyError, TypeError, AttributeError):
        raise QoptError(f"{path} has no `layers` as a .hn file lists them", _FIX) from None


def _layer(name: str, entry: dict[str, Any]) -> Layer:
    inputs, originals = entry.get("input") or [], entry.get("original_names") or []
    for texts in ([entry["type"]], inputs, originals):
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise TypeError
    shape: list[int] = next(iter(entry.get("output_shapes") or []), [])
    return Layer(name, entry["type"], inputs, originals, list(shape[1:]))


def without_net(name: str) -> str:
    return name.rpartition("/")[2]


def bare_name(name: str, file: str) -> str:
    """A script has no quoting for layers, so anything else in a name would become a command."""
    if not _BARE_NAME.fullmatch(bare := without_net(name)):
        raise QoptError(
            f"{file} has a layer {name!r}, which a model script cannot name",
            "give the file as Hailo's parser wrote it",
        )
    return bare


def _content(path: Path) -> bytes:
    if not tarfile.is_tarfile(path):
        with path.open("rb") as file:
            return _bounded(path, file.read(MOST_BYTES + 1))
    with tarfile.open(path) as archive:
        members = [
            member
            for member in archive
            if member.isfile()
            and member.name.endswith(".hn")
            and not member.name.endswith(_OTHER_STAGES)
            and not Path(member.name).name.startswith("._")  # added by macOS
        ]
        if len(members) != 1:
            raise QoptError(f"{path} holds {len(members)} networks (.hn files), not one", _FIX)
        content = archive.extractfile(members[0])
        assert content is not None
        return _bounded(path, content.read(MOST_BYTES + 1))


def _bounded(path: Path, content: bytes) -> bytes:
    if len(content) > MOST_BYTES:
        raise QoptError(f"the network in {path} is larger than {MOST_BYTES >> 20} MB", _FIX)
    return content

"""Read a folder's config.json back."""

from pathlib import Path
from typing import Any

import msgspec

from qopt.errors import QoptError
from qopt.files import read_text
from qopt.vendors.qualcomm.finish import CONFIG


class _Input(msgspec.Struct):
    name: str
    preprocessing: dict[str, Any] = {}


class _Model(msgspec.Struct):
    inputs: list[_Input]


class _Config(msgspec.Struct):
    model: _Model


def _model(folder: Path) -> _Model:
    try:
        return msgspec.json.decode(read_text(folder / CONFIG), type=_Config).model
    except msgspec.MsgspecError as error:
        raise QoptError(
            f"{folder / CONFIG} is damaged: {error}", "fix it, or export again"
        ) from None


def bgr_inputs(folder: Path) -> list[str]:
    inputs = _model(folder).inputs
    return [entry.name for entry in inputs if entry.preprocessing.get("dai_type") == "BGR888i"]

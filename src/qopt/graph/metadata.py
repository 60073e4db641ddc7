"""The one entry of a model's metadata in which qopt leaves facts for later commands."""

import json
from typing import Any

import onnx

from qopt.errors import QoptError

KEY = "qopt"
VERSION = 1


def read_metadata(model: onnx.ModelProto) -> dict[str, Any]:
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
    if text is None:
        return {}
    try:
        facts = json.loads(text)
        version = int(facts.pop("version"))
        if not all(isinstance(facts.get(key, {}), dict) for key in ("target", "preprocessing")):
            raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError):
        raise QoptError(
            f"the model's metadata entry {KEY!r} is damaged",
            "start again from the exported model, or delete that entry",
        ) from None
    if version > VERSION:
        raise QoptError(f"a newer qopt wrote this model (metadata {version})", "upgrade qopt")
    return dict(facts)


def update_metadata(model: onnx.ModelProto, **facts: Any) -> None:
    text = json.dumps({"version": VERSION, **read_metadata(model), **facts}, sort_keys=True)
    entry = next((entry for entry in model.metadata_props if entry.key == KEY), None)
    (entry or model.metadata_props.add(key=KEY)).value = text

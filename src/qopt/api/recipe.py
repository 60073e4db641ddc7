"""Write the recipe from which `convert` makes the same folder again. docs/recipes.md has it."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from qopt.options import RECIPE_FORMAT, Options
from qopt.targets.target import shipped_targets

RECIPE = "recipe.toml"
_HEADING = """\
# To make this folder again: qopt convert MODEL NEW_FOLDER --recipe recipe.toml
# Paths are relative to this file. Delete the chosen-* keys to search for the 16-bit layers again.
"""
_KEYS = {"shapes": "shape", "ranges": "range"}
_PATHS = ("data", "labels", "class_names", "rules")


class _OnlyInPython(Exception):
    """A value, such as an array of data or a function, that no flag can give."""


def recipe_text(folder: Path, arguments: Mapping[str, Any], *groups: Options) -> str:
    """`arguments` and the fields of `groups` are those of `convert`. Defaults are left out."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for group in groups:
        for field in fields(group):
            value = getattr(group, field.name)
            if type(value) is not type(field.default) or value != field.default:
                given[field.name] = value
    content: dict[str, Any] = {"format": RECIPE_FORMAT}
    heading = _HEADING
    for name, value in given.items():
        key = _KEYS.get(name, name).replace("_", "-")
        try:
            if value is False:
                content[f"no-{key}"] = True
            elif value is not None and (spelled := _spelled(name, value, folder)) not in ({}, []):
                content[key] = spelled
        except _OnlyInPython:
            heading += f"# The argument `{name}` was a Python object, and must be given again.\n"
    return heading + "".join(f"{key} = {_toml(value)}\n" for key, value in content.items())


def _toml(value: Any) -> str:
    """TOML spells texts, numbers and lists as JSON does."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + " }"
    has_texts = isinstance(value, list) and len(value) > 1 and isinstance(value[0], str)
    return json.dumps(value, ensure_ascii=False, indent=4 if has_texts else None)


def _spelled(name: str, value: Any, folder: Path) -> Any:
    if name == "metric":
        raise _OnlyInPython
    if name == "rules":
        return [_relative(path, folder) for path in value]
    if name == "data" and isinstance(value, Mapping):
        return {key: _relative(path, folder) for key, path in value.items()}
    is_shipped = isinstance(value, str) and value.lower() in shipped_targets()
    if name in _PATHS or (name == "target" and not is_shipped):
        return _relative(value, folder)
    if name == "precision" and isinstance(value, Mapping):
        return [f"{tensor}={kind}" if tensor else str(kind) for tensor, kind in value.items()]
    return _plain(value)


def _relative(path: object, folder: Path) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fsdecode(path).isprintable():
        raise _OnlyInPython
    if os.path.isabs(path):
        return Path(path).as_posix()
    if Path(path).resolve().drive != folder.resolve().drive:  # no relative path leads there
        return Path(path).resolve().as_posix()
    place = Path(path).parent.resolve() / Path(path).name if ".." in Path(path).parts else path
    return Path(os.path.relpath(place, folder.resolve())).as_posix()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str) else np.asarray(value).tolist()

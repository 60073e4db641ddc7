"""Read a recipe: a command's options, from a TOML file.

Each value becomes the text that its flag would get, so both are parsed and checked by one code.
"""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from qopt.errors import QoptError, unknown_name
from qopt.files import read_text
from qopt.options import RECIPE_FORMAT

_PATH_METAVAR = re.compile(r"PATH|FILE|DIR|FLOAT|\.html|\.npz")
_BACKSLASHES = "write a path with / or in 'single quotes'"


class Recipe:
    """`values` are by parameter, as click's defaults. `unused` keys belong to other commands."""

    def __init__(self, path: Path, command: click.Command, program: click.Group) -> None:
        self.path, self._command, self._tables = path, command, list(program.commands)
        self.values: dict[str, Any] = {}
        self.unused: list[str] = []
        shared = self._load()
        tables = {
            name: shared.pop(name) for name in program.commands if type(shared.get(name)) is dict
        }
        own = _options(command)
        known = {key for other in _commands(program) for key in _options(other)}
        self.unused = [key for key in shared if key not in own and key in known]
        self._take({key: value for key, value in shared.items() if key not in self.unused})
        for name, table in tables.items():
            if command in _commands(program.commands[name]):
                self._take(self._by_key(table))

    def _load(self) -> dict[str, Any]:
        try:
            # As a float, the SDK version 2.40 would become 2.4.
            content = self._by_key(tomllib.loads(read_text(self.path), parse_float=Decimal))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise QoptError(
                f"{self.path} is not valid TOML: {error}",
                f'write one option on each line, as target = "tidl"; {_BACKSLASHES}',
            ) from None
        version = str(content.pop("format", RECIPE_FORMAT))
        if version != str(RECIPE_FORMAT):
            is_newer = version.isdecimal() and int(version) > RECIPE_FORMAT
            raise QoptError(
                f"{self.path} has format {version}, and this qopt reads format {RECIPE_FORMAT}",
                "upgrade qopt" if is_newer else f"write format = {RECIPE_FORMAT}",
            )
        return content

    def _by_key(self, table: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for key, value in table.items():
            if _key(key) in found:
                raise QoptError(f"{self.path} gives {key!r} twice", "delete one of the two")
            found[_key(key)] = value
        return found

    def _take(self, table: Mapping[str, Any]) -> None:
        own, taken = _options(self._command), set[str]()
        for key, value in table.items():
            if key not in own:
                raise self._unknown(key)
            if (name := str(own[key].name)) in taken:
                raise QoptError(f"{self.path} gives {key!r} twice", "delete one of the two")
            taken.add(name)
            self.values[name] = self._value(key, own[key], value)

    def _unknown(self, key: str) -> QoptError:
        command = self._command
        if any(isinstance(p, click.Argument) and p.name == key for p in command.params):
            return QoptError(
                f"{self.path} gives {key!r}, which is not an option",
                "delete that line, and give it on the command line",
            )
        error = unknown_name("key", key, [*_options(command), *self._tables])
        fix = error.help or f"`qopt {command.name} --help` lists the options"
        return QoptError(f"{self.path}: {error.message}", fix)

    def _value(self, key: str, option: click.Option, value: Any) -> Any:
        if option.is_flag:
            if not isinstance(value, bool):
                raise self._wrong(key, "write true or false, without quotes")
            # `nms = false` means `no-nms = true`.
            return value != (option.opts[0] == f"--no-{key}")
        if isinstance(value, dict):
            entries = [(f"{name}=" if name else "", item) for name, item in value.items()]
        elif isinstance(value, list) and not _is_one_vector(option, value):
            entries = [("", item) for item in value]
        else:
            entries = [("", value)]
        if not option.multiple and isinstance(value, list | dict):
            raise self._wrong(key, "give one value")
        texts = [name + self._text(key, option, item, bool(name)) for name, item in entries]
        return texts if option.multiple else texts[0]

    def _text(self, key: str, option: click.Option, value: Any, is_named: bool) -> str:
        if isinstance(value, list):
            return ",".join(self._text(key, option, item, is_named) for item in value)
        if isinstance(value, bool) or not isinstance(value, str | int | Decimal):
            raise self._wrong(key, f"give what {option.opts[0]} takes: {option.metavar}")
        text = str(value)
        if option.name == "target":
            return self._target(key, text)
        if option.name == "data" and not is_named and "=" in text:
            name, _, path = text.partition("=")
            if not os.path.exists(self._located(key, text)):
                return f"{name}={self._located(key, path)}"
        is_path = _PATH_METAVAR.search(option.metavar or "")
        if is_path or (option.name == "images" and not text.isdecimal()):
            return self._located(key, text)
        return text

    def _target(self, key: str, text: str) -> str:
        from qopt.targets.target import shipped_targets  # it loads onnx

        if text.lower() in shipped_targets():
            return text
        folder = self._located(key, text)
        if not os.path.isdir(folder):
            return text if Path(text).name == text else folder
        return os.path.join(os.curdir, folder) if folder.lower() in shipped_targets() else folder

    def _located(self, key: str, text: str) -> str:
        if not text:
            raise self._wrong(key, "it is empty; give a path, or delete the line")
        if re.search(r"[\x00-\x1f]", text):  # as in "data\new"
            raise self._wrong(key, _BACKSLASHES)
        path = os.path.join(self.path.parent, os.path.expanduser(text.replace("\\", "/")))
        short = os.path.normpath(path)  # which is another place if `..` follows a link
        return short if os.path.realpath(short) == os.path.realpath(path) else path

    def _wrong(self, key: str, fix: str) -> QoptError:
        return QoptError(f"{self.path}: cannot read the value of {key!r}", fix)


def _key(text: str) -> str:
    return text.strip().lower().replace("_", "-").removeprefix("--")


def _options(command: click.Command) -> dict[str, click.Option]:
    """By the flag's name, and by that of the Python argument."""
    options = [p for p in command.params if isinstance(p, click.Option) and p.name != "recipe"]
    return {_key(str(name)): o for o in options for name in (o.name, o.opts[0])}


def _commands(command: click.Command) -> Iterator[click.Command]:
    if isinstance(command, click.Group):
        for inner in command.commands.values():
            yield from _commands(inner)
    else:
        yield command


def _is_one_vector(option: click.Option, items: list[Any]) -> bool:
    """`mean = [1, 2, 3]` is one value, whereas `threads = [1, 2]` repeats its flag."""
    are_numbers = bool(items) and all(isinstance(item, int | Decimal) for item in items)
    return are_numbers and "," in (option.metavar or "")

"""Read and write protobuf's text format without a schema. Reading keeps where each value stands.

TI's schema changed between SDKs, and a file must go back to the compiler with every field that
it had. So values are replaced in the text, and all else stays as it is.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from qopt.errors import QoptError

_DEEPEST = 32
_TOKEN = re.compile(
    r"""(?P<skip>\s+|\#[^\n]*)
      | (?P<text>"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')
      | (?P<word>[\w.+-]+)
      | (?P<mark>[{}<>\[\]:,;])
      | (?P<other>.)""",
    re.VERBOSE | re.ASCII,
)
_CLOSING = {"{": "}", "<": ">"}

Fields = dict[str, Any]  # a list repeats its field, and a dict is a message


class Word(str):
    """An enum's value, which has no quotes."""


def write(fields: Fields) -> str:
    return "".join(f"{line}\n" for line in _lines(fields))


def _lines(fields: Fields) -> Iterator[str]:
    for name, given in fields.items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, dict):
                yield from (f"{name} {{", *(f"  {line}" for line in _lines(value)), "}")
            elif isinstance(value, float):
                yield f"{name}: {float(f'{value:.7g}')}"
            else:
                yield f"{name}: {value if isinstance(value, Word) else json.dumps(value)}"


@dataclass(frozen=True)
class Token:
    kind: str
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@dataclass
class Message:
    inside: int  # where its first field could begin
    values: dict[str, list[Token]] = field(default_factory=dict)
    messages: dict[str, list["Message"]] = field(default_factory=dict)

    def text(self, name: str) -> str:
        """The field's last value, or an empty text."""
        return (self.texts(name) or [""])[-1]

    def texts(self, name: str) -> list[str]:
        """Without quotes. Exported names need no escapes."""
        return [t.text[1:-1] if t.kind == "text" else t.text for t in self.values.get(name, [])]

    def numbers(self, name: str) -> list[float]:
        return list(map(float, self.texts(name)))


def parse(text: str, file: str, fix: str) -> Message:
    """`fix` is the help for an error."""
    return _Parser(text, file, fix).message("", 0, 0)


class _Parser:
    def __init__(self, text: str, file: str, fix: str) -> None:
        self._text, self._file, self._fix = text, file, fix
        self._tokens = self._scan()
        self._next = next(self._tokens)

    def _scan(self) -> Iterator[Token]:
        for found in _TOKEN.finditer(self._text):
            if found.lastgroup != "skip":
                yield Token(str(found.lastgroup), found[0], found.start())
        while True:
            yield Token("end", "", len(self._text))

    def _take(self) -> Token:
        token, self._next = self._next, next(self._tokens)
        return token

    def _skip(self, *marks: str) -> bool:
        return self._next.text in marks and bool(self._take())

    def _error(self, token: Token, wanted: str) -> QoptError:
        line = self._text.count("\n", 0, token.start) + 1
        found = repr(token.text[:40]) if token.text else "the end of the file"
        return QoptError(f"{self._file}:{line}: expected {wanted}, and found {found}", self._fix)

    def message(self, closing: str, inside: int, depth: int) -> Message:
        message = Message(inside)
        while (name := self._take()).text != closing:
            if name.kind != "word" or not name.text.isidentifier():
                raise self._error(name, "a field's name" + (f" or {closing}" if closing else ""))
            has_colon = self._skip(":")
            if self._next.text in _CLOSING:
                opening = self._take()
                if depth == _DEEPEST:
                    raise self._error(opening, f"at most {_DEEPEST} levels")
                inner = self.message(_CLOSING[opening.text], opening.end, depth + 1)
                message.messages.setdefault(name.text, []).append(inner)
            elif has_colon:
                message.values.setdefault(name.text, []).extend(self._values())
            else:
                raise self._error(self._next, f"a colon or a brace after {name.text[:40]}")
            self._skip(",", ";")
        return message

    def _values(self) -> list[Token]:
        if not self._skip("["):
            return [self._value()]
        values = []
        while not self._skip("]"):
            values.append(self._value())
            self._skip(",")
        return values

    def _value(self) -> Token:
        if self._next.kind not in ("word", "text"):
            raise self._error(self._next, "a value")
        return self._take()

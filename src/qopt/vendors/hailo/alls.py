"""Parse a model script (.alls): commands such as `a, b = name(x, [y, z], key={conv*})`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_DEEPEST = 32
_TOKEN = re.compile(
    r"""(?P<skip>[^\S\n]+|\#[^\n]*|\\\n)
      | (?P<newline>\n)
      | (?P<text>"[^"\n]*+"|'[^'\n]*+')
      | (?P<patterns>\{[^{}()="':\#\n]*+\})
      | (?P<mapping>\{[^{}()="'\#]*+\}(?=[^\S\n]*=))
      | (?P<word>[^\s,()\[\]{}="'\#]+)
      | (?P<mark>.)""",
    re.VERBOSE,
)
_CLOSING = {"(": ")", "[": "]", "{": "}"}


class Term(NamedTuple):
    kind: str  # "word", "text", an opening bracket, or "call"
    text: str  # without quotes; of a call, its name
    items: tuple["Term", ...] = ()

    def leaves(self) -> Iterator["Term"]:
        """The words and texts in it, but for those in calls."""
        if self.kind in ("word", "text"):
            yield self
        elif self.kind != "call":
            yield from (leaf for item in self.items for leaf in item.leaves())


@dataclass
class Command:
    line: int
    name: str
    results: list[str] = field(default_factory=list)
    arguments: list[Term] = field(default_factory=list)
    options: dict[str, Term] = field(default_factory=dict)
    spare_bracket: bool = False  # one ) too many at its end

    @property
    def subject(self) -> str:
        return self.arguments[0].text if self.arguments else ""

    def word(self, key: str) -> str | None:
        return self.options[key].text if key in self.options else None

    def whole(self, key: str) -> int | None:
        text = self.word(key) or ""
        return int(text) if re.fullmatch(r"[0-9]{1,12}", text) else None


class Mistake(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


def parse(text: str) -> tuple[list[Command], list[Mistake]]:
    """A mistake costs its own line, and reading goes on at the next that begins a command."""
    parser, commands, mistakes = _Parser(text), [], []
    while parser.find_command(recovering=parser.failed):
        try:
            commands.append(parser.command())
        except Mistake as mistake:
            mistakes.append(mistake)
    return commands, mistakes


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens, self._at, self._start, line = [], 0, 0, 1
        self.failed = False
        for found in _TOKEN.finditer(text):
            if found.lastgroup != "skip":
                self._tokens.append(_Token(str(found.lastgroup), found[0], line))
            line += found[0].count("\n")
        self._tokens.append(_Token("end", "", line))

    def _peek(self, ahead: int = 0) -> _Token:
        return self._tokens[min(self._at + ahead, len(self._tokens) - 1)]

    def _take(self) -> _Token:
        self._at += 1
        return self._peek(-1)

    def _skip(self, text: str) -> bool:
        return self._peek().text == text and bool(self._take())

    def _skip_newlines(self) -> None:
        while self._skip("\n"):
            pass

    def find_command(self, recovering: bool) -> bool:
        if recovering:
            # A bracket left open is noticed only in the next command, which is then read again.
            while self._at > self._start + 1 and self._peek(-1).kind != "newline":
                self._at -= 1
            self._at = max(self._at, self._start + 1)
            while self._peek().kind != "end" and not self._begins_command():
                self._at += 1
        self._skip_newlines()
        self._start, self.failed = self._at, False
        return self._peek().kind != "end"

    def _begins_command(self) -> bool:
        calls = self._peek(1).text == "(" or (self._peek(1).text, self._peek(3).text) == ("=", "(")
        return self._peek(-1).kind == "newline" and self._peek().kind == "word" and calls

    def _mistake(self, wanted: str) -> Mistake:
        token, line, self.failed = self._peek(), self._tokens[self._start].line, True
        ends = {"newline": "the end of the line", "end": "the end of the file"}
        found = ends.get(token.kind) or repr(token.text[:40])
        found = "a quote that is not closed" if token.text in ("'", '"') else found
        where = f" on line {token.line}" if token.line != line and token.kind != "end" else ""
        return Mistake(line, f"expected {wanted}, and found {found}{where}")

    def _word(self) -> str:
        if self._peek().kind not in ("word", "patterns", "mapping"):  # {a: [b]} = defuse_block(a)
            raise self._mistake("a name")
        return self._take().text

    def command(self) -> Command:
        command = Command(self._peek().line, self._word())
        if self._peek().text in (",", "="):
            command.results = [command.name]
            while self._skip(","):
                command.results.append(self._word())
            if not self._skip("="):
                raise self._mistake("=")
            command.name = self._word()
        if not self._skip("("):
            raise self._mistake(f"( after {command.name[:40]}")
        for key, term in self._items(")", 0):
            if key is None:
                command.arguments.append(term)
            else:
                command.options[key] = term
        command.spare_bracket = self._skip(")")
        if self._peek().kind not in ("newline", "end"):
            raise self._mistake("one command on the line")
        return command

    def _items(self, closing: str, depth: int) -> list[tuple[str | None, Term]]:
        if depth == _DEEPEST:
            raise self._mistake(f"at most {_DEEPEST} levels of brackets")
        items: list[tuple[str | None, Term]] = []
        self._skip_newlines()
        while not self._skip(closing):
            key = None
            if self._peek().kind == "word" and self._peek(1).text == "=":
                key, _ = self._take().text, self._take()
                self._skip_newlines()
            items.append((key, self._term(depth)))
            self._skip_newlines()
            if not self._skip(",") and self._peek().text != closing:
                raise self._mistake(f"a comma or {closing}")
            self._skip_newlines()
        return items

    def _term(self, depth: int) -> Term:
        token = self._peek()
        if token.kind == "patterns":  # as in {conv[0-9]*, dw*}
            patterns = filter(None, re.split(r"[\s,]+", self._take().text[1:-1]))
            return Term("{", "", tuple(Term("word", pattern) for pattern in patterns))
        if token.kind not in ("word", "text") and token.text not in _CLOSING:
            raise self._mistake("a value")
        self._take()
        if token.kind == "text":
            return Term("text", token.text[1:-1])
        if token.kind == "word" and not self._skip("("):
            return Term("word", token.text)
        items = tuple(term for _, term in self._items(_CLOSING.get(token.text, ")"), depth + 1))
        return (
            Term("call", token.text, items) if token.kind == "word" else Term(token.text, "", items)
        )

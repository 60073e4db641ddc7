"""Which rules made a node, and from which nodes, kept in its doc_string."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

_PREFIX = "qopt:"
_VERSION = 1
_MOST_SOURCES = 8


class Origin(NamedTuple):
    rules: tuple[str, ...]  # oldest first
    sources: tuple[str, ...]

    @staticmethod
    def merged(rule: str, parts: Iterable[Origin]) -> Origin:
        parts = list(parts)
        rules = {name: None for part in parts for name in part.rules if name != rule}
        sources = {name: None for part in parts for name in part.sources}
        return Origin((*rules, rule), tuple(sources)[:_MOST_SOURCES])

    @staticmethod
    def parse(doc: str) -> Origin | None:
        if not doc.startswith(_PREFIX):
            return None
        try:
            entry = json.loads(doc.removeprefix(_PREFIX))
            origin = Origin(tuple(map(str, entry["rules"])), tuple(map(str, entry["from"])))
            return origin if entry["version"] == _VERSION and origin.rules else None
        except (ValueError, KeyError, TypeError):
            return None  # someone else's text, which then passes through

    def __str__(self) -> str:
        rules, sources = (",".join(map(json.dumps, names)) for names in self)
        return f'{_PREFIX}{{"version":{_VERSION},"rules":[{rules}],"from":[{sources}]}}'

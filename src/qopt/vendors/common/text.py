"""Write a folder's README, program and YAML files."""

import pprint
import textwrap
from functools import cache
from typing import Any

import jinja2
import yaml

import qopt.vendors
from qopt.graph.core import Value
from qopt.graph.dims import show_shape
from qopt.graph.protos import dtype_name


def readme(vendor: str, **facts: Any) -> str:
    return _render([f"{vendor}/README.md.jinja"], facts)


def program(vendor: str, **facts: Any) -> str:
    return _render([f"{vendor}/photo.py.jinja", "common/photo.py.jinja"], facts)


def _render(names: list[str], facts: dict[str, Any]) -> str:
    return _templates(tuple(qopt.vendors.__path__)).select_template(names).render(facts)


@cache
def _templates(folders: tuple[str, ...]) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"literal": _literal, "typed": _typed, "python": _python}
    return templates


def _python(content: Any) -> str:
    """As a literal, in which a model's own words cannot become code."""
    return pprint.pformat(content, width=96, compact=True, sort_dicts=False)


def _literal(text: str) -> str:
    """As an indented code block, in which a model's own words cannot become markup."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    # A name stays in one piece, so that it can be copied.
    whole_words = textwrap.TextWrapper(
        96, "    ", "      ", break_long_words=False, break_on_hyphens=False
    )
    return whole_words.fill(shown)


def _typed(value: Value) -> str:
    return dtype_name(value.dtype) + show_shape(value.shape)


class _YamlWriter(yaml.SafeDumper):  # type: ignore[misc]
    """The vendors' readers differ in what they take for a number, so only a word goes unquoted."""

    def represent_data(self, data: Any) -> Any:
        if isinstance(data, str) and not (data.isascii() and data.isidentifier()):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        self.represented_objects.clear()  # or a list that comes twice would become an alias
        return super().represent_data(data)


def as_yaml(content: dict[str, Any]) -> str:
    return str(yaml.dump(content, Dumper=_YamlWriter, sort_keys=False, default_flow_style=None))

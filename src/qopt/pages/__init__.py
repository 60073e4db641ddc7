"""A report as one HTML page that needs no other file and no network.

It sees only the report's JSON object and its pictures. Jinja2 escapes every name, the script sets
names only as text, and the page's policy lets no other script run and nothing load.
"""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

_FOLDER = "templates"
_EXACT_DB = 150
_OPENED, _MOST_ITEMS = ("quantize", "export", "score", "problems"), 20


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, _FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(db=_decibels, percent=_percent, counted=_counted, interval=_interval)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def render(page: str, report: dict[str, Any], pictures: list[list[bytes]]) -> str:
    """`pictures` are JPEG files, a row of them for each of the report's `differences`."""
    style, script = (
        (files(__name__) / _FOLDER / name).read_text("utf-8") for name in ("page.css", "layers.js")
    )
    return (
        _environment()
        .get_template(f"{page}.html")
        .render(
            report=_shown(report),
            pictures=[[base64.b64encode(one).decode() for one in row] for row in pictures],
            style=Markup(style),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def framed(page: str) -> str:
    """A page for a notebook, whose own styles and scripts must stay apart from it."""
    frame = '<iframe sandbox="allow-scripts" style="width:100%;height:40em;border:0" srcdoc="{}">'
    return str(Markup(frame + "</iframe>").format(page))


def outline(title: str, report: dict[str, Any]) -> str:
    """For a notebook, a report that has no page: a table whose long parts unfold."""
    template = _environment().get_template("notebook.html")
    return template.render(title=title, report=_shown(report), opened=_OPENED, most=_MOST_ITEMS)


def _shown(value: Any) -> Any:
    """With control characters spelled out, as in the terminal, and no more digits than matter."""
    if isinstance(value, dict):
        return {_shown(key): _shown(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_shown, value))
    if isinstance(value, str) and not value.isprintable():
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in value)
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _decibels(value: float | None) -> str:
    if value is None:
        return ""
    return "exact" if value >= _EXACT_DB else "lost" if value <= -_EXACT_DB else f"{value:.1f} dB"


def _percent(share: float | None) -> str:
    """Rounding must not turn "nearly all" into 100%."""
    return "" if share is None else f"{min(share, 0.999) if share < 1 else 1:.1%}"


def _interval(figure: dict[str, float]) -> str:
    return "{low:.1f} to {high:.1f}".format(**figure)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

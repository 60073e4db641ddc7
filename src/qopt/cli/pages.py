"""The --html option."""

from pathlib import Path

import click

from qopt.cli.terminal import say
from qopt.errors import QoptError
from qopt.files import PAGE, check_writable, refuse_another_kind, refuse_to_replace, staging
from qopt.reports import PageReport

option = click.option("--html", metavar="PAGE.html", help="Also write the report as one web page.")


def check(html: str | None, *others: object) -> None:
    """`others` are the command's other arguments that may name files."""
    if html is None:
        return
    check_writable(Path(html))
    given = (
        path for item in others for path in (item.values() if isinstance(item, dict) else [item])
    )
    paths = [Path(path) for path in given if isinstance(path, str)]
    refuse_to_replace(Path(html), paths)
    # As in `--html qdq.onnx`, where the page's name was forgotten.
    if Path(html).suffix.lower() == ".onnx" or Path(html).resolve() in map(Path.resolve, paths):
        raise QoptError(f"the page cannot be {html}, a model's name", "name it as report.html")
    # This also covers the files that those arguments stand for: weights, photos, rules, traces.
    refuse_another_kind(Path(html), PAGE)


def write(html: str | None, report: PageReport) -> None:
    if html is not None:
        with staging() as stage:
            stage.write(Path(html), [report.to_html().encode()])


def announce(html: str | None) -> None:
    if html is not None:
        say(f"wrote {html}")

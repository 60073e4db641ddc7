"""`qopt traces`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options, pages
from qopt.cli.command import Command
from qopt.cli.findings import ROWS_SHOWN, decibels, filled_table, percent, show_findings
from qopt.cli.terminal import counted, say, say_json, say_notes

if TYPE_CHECKING:
    from qopt.analysis.reports import TracedLayer, TracesReport


@click.command(cls=Command)
@click.argument("a")
@click.argument("b")
@click.option(
    "--layer-info",
    multiple=True,
    metavar="PATH",
    help="The layer_info.txt that names the layers, or its folder. Give it twice for A's and B's.",
)
@click.option(
    "--min-sqnr",
    type=float,
    metavar="DB",
    help="A layer departs if its SQNR is below this.  [default: 20, or any difference between "
    "integers of the same type]",
)
@click.option("--all", "everything", is_flag=True, help="List every layer.")
@pages.option
@options.as_json
def traces(everything: bool, html: str | None, as_json: bool, **arguments: Any) -> None:
    """Name the first layer at which two runs differ.

    A and B are folders of per-layer dumps, and A is the run that you trust. It exits with 1 if a
    layer of B departs from A, or a run stopped.

    \b
    Example:
      qopt traces traces_32bit/ traces_8bit/ --layer-info artifacts/tempDir
    """
    pages.check(html, *arguments["layer_info"])
    report = qopt.traces(**arguments)
    pages.write(html, report)
    if as_json:
        say_json(report.to_dict())
    else:
        _traced(report, everything)
        show_findings(report.findings, everything, "No layer departs: the two runs agree.")
        say_notes(report.notes)
        pages.announce(html)
    sys.exit(0 if report.ok else 1)


def _traced(report: TracesReport, everything: bool) -> None:
    layers, compared = report.layers, sum(bool(layer.compared) for layer in report.layers)
    limit = report.min_sqnr
    rule = "A layer departs if " + (
        "it differs at all." if limit is None else f"its SQNR is below {limit:g} dB."
    )
    say(f"Compared {compared:,} of {counted(len(layers), 'layer')}. {rule}")
    if not everything:
        named = report.findings[0].tensor if report.findings else None
        at = next((i for i, layer in enumerate(layers) if layer.name == named), len(layers))
        first = max(min(at - ROWS_SHOWN // 2, len(layers) - ROWS_SHOWN), 0)
        layers = layers[first : first + ROWS_SHOWN]
    say()
    head = "tensor", "id in A", "id in B", "status", "SQNR", "cosine", "largest gap", "differing"
    filled_table([head, *map(_traced_row, layers)])
    if len(layers) < len(report.layers):
        say(f"and {len(report.layers) - len(layers):,} more; --all lists them")


def _traced_row(layer: TracedLayer) -> tuple[str, ...]:
    return (
        layer.name,
        *("" if number is None else str(number) for number in (layer.id_a, layer.id_b)),
        layer.status,
        decibels(layer.sqnr_db),
        "" if layer.cosine is None else f"{layer.cosine:.4f}",
        f"{layer.max_abs:.3g}" if layer.max_abs else "",
        percent(layer.differing),
    )

"""`qopt confirm`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options
from qopt.cli.command import Command
from qopt.cli.terminal import counted, paragraph, say, say_json

if TYPE_CHECKING:
    from qopt.vendors.reports import ConfirmReport


@click.command(cls=Command)
@click.argument("folder", metavar="DIR")
@click.argument("results")
@click.option(
    "--report", metavar="FILE", help="Write a JSON file for a bug report, without weights or data."
)
@options.as_json
def confirm(as_json: bool, **arguments: Any) -> None:
    """Compare the results on your board with qopt's predictions.

    RESULTS is the file that record.py in the exported DIR wrote, on the board or with the vendor's
    tools. It exits with 1 if they disagree.

    \b
    Example:
      qopt confirm out/ results.zip
    """
    report = qopt.confirm(**arguments)
    if as_json:
        say_json(report.to_dict())
    else:
        _findings(report)
        if arguments["report"]:
            say(f"Wrote {arguments['report']}. It names nodes, but holds no weights or data.")
    sys.exit(0 if report.ok else 1)


def _findings(report: ConfirmReport) -> None:
    kind = "calibration input" if report.on_calibration_data else "input"
    say(
        f"Results of {report.source}" + f", on {counted(report.inputs, kind)}" * bool(report.inputs)
    )
    if report.inputs and report.arithmetic:
        say(f"Predictions of {report.arithmetic}")
    say()
    for agreement in report.agreements:
        paragraph(f"as predicted: {agreement}", 2)
    for found in report.disagreements:
        colour = "red" if found.severity == "error" else "yellow"
        paragraph(f"{found.severity}[{found.kind}]: {found.message}", 2, colour)
        if found.reason:
            say("  the tool says: " + found.reason.replace("\n", "\n    "))
        paragraph(f"  help: {found.remedy}", 4)
    for note in report.notes:
        paragraph(f"note: {note}", 2)
    say()
    if not report.ok:
        say("The results are not what qopt predicted; see the errors above.", "red")
    elif report.disagreements:
        say(f"Confirmed, with {counted(len(report.disagreements), 'warning')}.", "yellow")
    else:
        say("Confirmed." if report.inputs else "The placement is confirmed.", "green")

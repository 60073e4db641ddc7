"""`qopt export`, `qopt finish`, and the report of `qopt check --alls`."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options, render
from qopt.cli.command import Command
from qopt.cli.progress import showing_progress
from qopt.cli.speed import show_speed
from qopt.cli.terminal import counted, heading, paragraph, say, say_error, say_json, say_notes, warn

if TYPE_CHECKING:
    from qopt.vendors.reports import ExportReport, ScriptReport

_COLOURS = {"error": "red", "warning": "yellow"}


@click.command(cls=Command)
@click.argument("model")
@click.argument("folder", metavar="DIR")
@options.target
@options.shape
@options.optional_data
@options.float_precision
@click.option(
    "--tail",
    metavar="PATH",
    help="The part that `qopt rewrite` cut off for the host.  [default: MODEL.tail.onnx]",
)
@click.option(
    "--weights",
    metavar="FLOAT",
    help="Take the weights from this float model, so that the vendor's tool rounds them once.",
)
@options.head
@options.handover
@options.switch_off("verify", "Accept a folder that cannot be compared with MODEL.")
@options.as_json
def export(as_json: bool, **arguments: Any) -> None:
    """Write the folder for the vendor's compiler.

    MODEL is a float or a QDQ model, and is not rewritten. It exits with 1 if the folder's models
    differ from MODEL, or could not be compared with it.

    \b
    Example:
      qopt export qdq.onnx out/ --target rvc4 --data photos/
    """
    with showing_progress() as progress:
        report = qopt.export(progress=progress, **arguments)
    if as_json:
        say_json(report.to_dict())
    else:
        render.target(report.check)
        paragraph(f"\nThe model is {report.head}.", 2)
        summary(report)
        next_steps(report)
    alarms(report)
    sys.exit(0 if report.verified else 1)


def alarms(report: ExportReport) -> None:
    warn(*report.warnings)
    if report.verified:
        return
    if report.agreement is None:
        render.unverified("the exported model could not be compared with the given one")
    else:
        say_error(
            "the exported model does not give the results of the given one",
            "do not deploy it; `qopt evaluate MODEL DIR` shows what that costs",
        )


def summary(report: ExportReport, source: str = "the given model") -> None:
    paragraph(f"Exported {report.form}.", 2)
    colour = None if report.ok else "yellow"
    say(f"Of the exported model, the NPU runs {render.placement(report.check)}.", colour)
    if risks := dict.fromkeys(risk.rule for risk in report.check.warnings):
        model = shlex.quote(str(Path(report.folder, "model.onnx")))
        paragraph(f"`qopt check {model}` explains its known risks: {', '.join(risks)}.", 2)
    if report.calibration_inputs:
        count = counted(report.calibration_inputs, "calibration input")
        say(f"The folder has {count} for the vendor's tool.")
    _agreement(report, source)
    if report.speed:
        show_speed(report.speed)
    say_notes(report.notes)
    paragraph(f"wrote {report.folder}: {', '.join(report.files)}", 2)


def _agreement(report: ExportReport, source: str) -> None:
    if (agreement := report.agreement) is None:
        return
    if agreement.sqnr_db is None:
        text = f"The export gives the same results as {source}"
    elif report.calibration_inputs or not report.verified:
        outcome = "passed" if report.verified else "failed"
        text = f"The export {outcome} its comparison with {source}"
        text += f", at an SQNR of {agreement.sqnr_db:g} dB"
    else:  # on noise, a quantized model is held to no limit
        text = f"The export matches {source} to {agreement.sqnr_db:g} dB; --data checks it better"
    paragraph(f"{text} ({agreement.checked_against}).", 2)


def next_steps(report: ExportReport) -> None:
    heading("To compile it, run these with the vendor's tools, as the folder's README explains:")
    for command in (f"cd {shlex.quote(report.folder)}", *report.commands):
        say(f"  {command}")


@click.command(cls=Command)
@click.argument("folder", metavar="DIR")
@click.argument("file")
@options.as_json
def finish(as_json: bool, **arguments: Any) -> None:
    """Complete an exported folder with a file from the vendor's tool.

    The folder's README says which FILE to give, and when.

    \b
    Example:
      qopt finish out/ out/model.har
    """
    report = qopt.finish(**arguments)
    if as_json:
        say_json(report.to_dict())
    else:
        for note in report.notes:
            say(note)
        say(f"wrote {', '.join(report.files)}")
    warn(*report.warnings)


def check_script(script: str, images: str | None, as_json: bool, arguments: dict[str, Any]) -> None:
    report = qopt.check_alls(
        script,
        arguments["model"],
        arguments["target"],
        shapes=arguments["shapes"],
        har=arguments["har"],
        images=int(images) if images and images.isascii() and images.isdecimal() else images,
    )
    if as_json:
        say_json(report.to_dict())
    else:
        _findings(report, script)
    sys.exit(0 if report.ok else 1)


def _findings(report: ScriptReport, script: str) -> None:
    for found in report.findings:
        place = f"{script}:{found.line}" if found.line else script
        say(f"{found.severity}[{found.rule}]: {place}", _COLOURS.get(found.severity))
        say(f"  {found.message}\n  help: {found.remedy}\n")
    count = sum(found.severity in _COLOURS for found in report.findings)
    verdict = counted(count, "problem") if count else "no known problem"
    colour = "green" if report.ok else "yellow"
    say(f"Found {verdict} in the script's {counted(report.commands, 'command')}.", colour)
    say(f"  Checked against {report.checked_against}.")

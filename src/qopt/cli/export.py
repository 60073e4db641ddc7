"""`qopt export`, `qopt finish`, and the report of `qopt check --alls`."""

from __future__ import annotations

import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options, render
from qopt.cli.command import Command
from qopt.cli.progress import showing_progress
from qopt.cli.speed import show_speed
from qopt.cli.terminal import counted, say, say_error, say_json, warn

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
@click.option("--tail", metavar="PATH", help="The host's part that `qopt rewrite` cut off MODEL.")
@click.option(
    "--weights", metavar="FLOAT", help="For hailo: take the unrounded weights from the float model."
)
@options.head
@options.handover
@options.switch_off("verify", "Accept a folder that cannot be compared with MODEL.")
@options.as_json
def export(as_json: bool, **arguments: Any) -> None:
    """Write DIR for the vendor's compiler, from a float or a QDQ model.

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
        summary(report)
    alarms(report)
    sys.exit(0 if report.verified else 1)


def alarms(report: ExportReport) -> None:
    warn(*report.warnings)
    if report.verified:
        return
    if report.agreement is None:
        render.unverified("the exported model could not be compared with the given one")
    else:
        say_error("the exported model does not give the results of the given one")


def summary(report: ExportReport, source: str = "the given model") -> None:
    risks = dict.fromkeys(risk.rule for risk in report.check.warnings)
    say(f"exported {report.form}")
    say(f"  {render.summary(report.check)}", None if report.ok else "yellow")
    say(f"  the model is {report.head}")
    if report.speed:
        show_speed(report.speed)
    if risks:
        say(f"  `qopt check` on its model.onnx warns of {', '.join(risks)}")
    if report.calibration_inputs:
        say(f"  with {counted(report.calibration_inputs, 'calibration input')}")
    if agreement := report.agreement:
        how = "exactly" if agreement.sqnr_db is None else f"to {agreement.sqnr_db:g} dB"
        say(f"  in float it agrees with {source} {how} ({agreement.checked_against})")
    for note in report.notes:
        say(f"note: {note}")
    say(f"wrote {report.folder}: {', '.join(report.files)}")
    say("\nnext, as its README explains:")
    for command in (f"cd {shlex.quote(report.folder)}", *report.commands):
        say(f"  {command}")


@click.command(cls=Command)
@click.argument("folder", metavar="DIR")
@click.argument("file")
@options.as_json
def finish(as_json: bool, **arguments: Any) -> None:
    """Complete an exported DIR with a FILE that the vendor's tool made from it.

    A .har names the layers in the model scripts, a quantization prototxt gets the model's
    ranges, and a .dlc is packed as an NN Archive.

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
    traps = sum(found.severity in _COLOURS for found in report.findings)
    verdict = counted(traps, "trap") if traps else "no known trap"
    say(f"{verdict} in {counted(report.commands, 'command')}", "green" if report.ok else "yellow")
    say(f"  checked against {report.checked_against}")

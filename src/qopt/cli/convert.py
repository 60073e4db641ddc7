"""`qopt convert`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options, render
from qopt.cli.analyze import analyze, tried_fixes
from qopt.cli.command import Command
from qopt.cli.export import alarms as export_alarms
from qopt.cli.export import summary as export_summary
from qopt.cli.models import rewrite
from qopt.cli.progress import showing_progress
from qopt.cli.quantize import alarms as quantize_alarms
from qopt.cli.quantize import results as quantize_results
from qopt.cli.terminal import counted, paragraph, say, say_json

if TYPE_CHECKING:
    from qopt.api.convert import ConvertReport

_FINDINGS_SHOWN = 3
_OF_REWRITE = (
    *("enable", "disable", "rules", "unshare", "start", "end", "cut_tail", "fold_preprocessing"),
    *("nhwc", "uint8", "float32", "int32_inputs", "two_bytes", "verify", "strict"),
)


@click.command(cls=Command)
@click.argument("model")
@click.argument("folder", metavar="DIR")
@options.target
@options.shape
@options.calibration
@options.head
@options.handover
@options.switch_off("analysis", "Skip the search for the layers that lose most.")
@options.as_json
def convert(strict: bool, as_json: bool, **arguments: Any) -> None:
    """Rewrite, quantize, analyze and export MODEL, into a DIR for the vendor's compiler.

    \b
    Example:
      qopt convert model.onnx out/ --target tidl --data photos/ --mean imagenet --std imagenet
    """
    with showing_progress() as progress:
        report = qopt.convert(
            progress=progress,
            **arguments,
        )
    if as_json:
        say_json(report.to_dict())
    else:
        _summary(report)
    render.rewrite_alarms(report.rewrite)
    if report.quantize:
        quantize_alarms(report.quantize)
    export_alarms(report.export)
    missed = report.quantize is not None and not report.quantize.ok
    unverified = report.rewrite.unverified_changes or not report.export.verified
    sys.exit(1 if missed or unverified or (strict and not report.ok) else 0)


# The very options of the steps, so that the two cannot drift apart.
convert.params += [option for option in rewrite.params if option.name in _OF_REWRITE]
convert.params += [option for option in analyze.params if option.name == "sensitivity"]


def _summary(report: ConvertReport) -> None:
    rewritten = report.rewrite
    render.target(rewritten.after)
    say(f"\nrewrote it in {counted(sum(use.count for use in rewritten.rules), 'step')}")
    for text in (*rewritten.edits, *rewritten.notes):
        say(f"  {text}")
    say(f"  before: {render.summary(rewritten.before)}")
    say(f"  after:  {render.summary(rewritten.after)}")
    if rewritten.after.cut:
        say("  the target has no CPU fallback, so those nodes are cut off for the host")
    render.verification(rewritten.verification, with_outputs=False)
    if report.quantize:
        say()
        quantize_results(report.quantize)
    if report.analyze:
        findings, page = report.analyze.findings, Path(report.export.folder, "report.html")
        found_in = f"{counted(len(findings), 'finding')}, in {page}"
        say(f"\nanalyzed {counted(report.analyze.inputs, 'input')}: {found_in}")
        for found in findings[:_FINDINGS_SHOWN]:
            paragraph(f"  {found.severity}[{found.kind}]: {found.message}", 4, "yellow")
        if (verdict := report.analyze.verdict) and not verdict.ok:
            paragraph(f"  {verdict.next_step}", 2)
        tried_fixes(report.analyze)
    say()
    export_summary(report.export, "quantized.onnx" if report.quantize else "rewritten.onnx")

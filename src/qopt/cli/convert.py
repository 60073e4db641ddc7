"""`qopt convert`."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options, render
from qopt.cli.analyze import analyze, tried_fixes
from qopt.cli.command import Command
from qopt.cli.export import alarms as export_alarms
from qopt.cli.export import next_steps
from qopt.cli.export import summary as export_summary
from qopt.cli.models import rewrite
from qopt.cli.progress import showing_progress
from qopt.cli.quantize import alarms as quantize_alarms
from qopt.cli.quantize import results as quantize_results
from qopt.cli.quantize import verdict as quantize_verdict
from qopt.cli.terminal import counted, heading, paragraph, say, say_json, say_notes

if TYPE_CHECKING:
    from qopt.analysis.reports import AnalyzeReport
    from qopt.api.convert import ConvertReport
    from qopt.reports import RewriteReport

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
@options.switch_off("analysis", "Skip the analysis of each layer, which saves time.")
@options.as_json
def convert(strict: bool, as_json: bool, **arguments: Any) -> None:
    """Rewrite, quantize, analyze and export MODEL, in one command.

    DIR gets the files for the vendor's compiler, with a README that has the next commands. It
    exits with 1 if `rewrite`, `quantize` or `export` would.

    \b
    Example:
      qopt convert model.onnx out/ --target tidl --data photos/ --mean imagenet --std imagenet
    """
    with showing_progress() as progress:
        report = qopt.convert(progress=progress, **arguments)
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
    render.target(report.rewrite.after)
    heading("Rewriting")
    _rewritten(report.rewrite)
    if report.quantize:
        heading("Quantizing")
        quantize_results(report.quantize)
    if report.analyze:
        heading("Analyzing")
        _analyzed(report.analyze, Path(report.export.folder, "report.html"))
    heading("Exporting")
    told = report.quantize.notes if report.quantize else []
    exported = replace(report.export, notes=[n for n in report.export.notes if n not in told])
    export_summary(exported, "quantized.onnx" if report.quantize else "rewritten.onnx")
    if report.quantize:
        heading("Result")
        quantize_verdict(report.quantize)
    next_steps(report.export)


def _rewritten(report: RewriteReport) -> None:
    say(f"Made {counted(sum(use.count for use in report.rules), 'change')} to the graph.")
    for edit in report.edits:
        say(f"edit: {edit}")
    say_notes(report.notes)
    render.before_and_after(report)
    if report.after.cut:
        say("This chip has no CPU fallback, so the other nodes are cut off for the host.")
    elif report.after.cpu_nodes:
        say("The other nodes run on the CPU. `qopt check` on rewritten.onnx says why.")
    render.verification(report.verification, with_outputs=False)


def _analyzed(report: AnalyzeReport, page: Path) -> None:
    say(f"{page} shows the error of each layer, on {counted(report.inputs, 'input')}.")
    is_kept = report.verdict is not None and report.verdict.ok
    serious = [found for found in report.findings if found.severity == "error" or not is_kept]
    for found in serious[:_FINDINGS_SHOWN]:
        paragraph(f"{found.severity}[{found.kind}]: {found.message}", 2, "yellow")
    if report.findings and not serious:
        count = counted(len(report.findings), "finding")
        say(f"The score is kept, so you need not act on its {count}.")
    if report.verdict and not is_kept:
        paragraph(report.verdict.next_step, 0)
    tried_fixes(report)

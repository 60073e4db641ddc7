"""`qopt quantize`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options, render
from qopt.cli.command import Command
from qopt.cli.progress import showing_progress
from qopt.cli.terminal import counted, say, say_error, say_json, table, warn
from qopt.errors import some_names
from qopt.files import refuse_to_lose

if TYPE_CHECKING:
    from qopt.quant.reports import OutputQuality, QuantizeReport, TaskScore, Widening


@click.command(cls=Command)
@click.argument("model", metavar="IN")
@click.argument("out")
@options.target
@options.shape
@options.calibration
@options.head
@click.option(
    "--stats", metavar="FILE", help="Take the statistics from here; --data may then be left out."
)
@click.option("--save-stats", metavar="FILE", help="Also write the calibration's statistics.")
@options.switch_off("verify", "Do not compare the rewritten model with the original.")
@options.as_json
def quantize(out: str, save_stats: str | None, as_json: bool, **arguments: Any) -> None:
    """Rewrite IN for the target, quantize it, and write OUT as a QDQ model.

    \b
    Example:
      qopt quantize in.onnx out.onnx --target rvc4 --data photos/ --mean imagenet --std imagenet
    """
    from qopt.sources import check_destinations, label_files  # --help does without onnx

    model = arguments["model"]
    refuse_to_lose(Path(out), [Path(model)], "is quantized")
    labels = label_files(arguments["labels"], arguments["class_names"])
    read = model, arguments["stats"], *labels
    check_destinations([out, save_stats], model, arguments["data"], *read)
    with showing_progress() as progress:
        result = qopt.quantize(progress=progress, **arguments)
    written, report = list(map(str, result.save(out, save_stats))), result.report
    if as_json:
        say_json(report.to_dict() | {"files": written})
    else:
        summary(report)
        say("wrote " + " and ".join(written))
    if report.rewrite:
        render.rewrite_alarms(report.rewrite)
    render.stray_tail(out)
    alarms(report)
    sys.exit(0 if report.ok else 1)


def summary(report: QuantizeReport) -> None:
    render.target(report.check)
    if rewrite := report.rewrite:
        changes = counted(sum(use.count for use in rewrite.rules), "change")
        checked = "verified equal" if rewrite.verification.ok else "not verified"
        say(f"rewritten first: {changes}, {checked}")
    risks = len(report.check.warnings)
    see = "; `qopt check` on the result explains" if risks or not report.check.ok else ""
    say(render.summary(report.check) + (f", {counted(risks, 'warning')}" if risks else "") + see)
    say()
    results(report)


def results(report: QuantizeReport) -> None:
    say(
        f"quantized {counted(report.tensors, 'tensor')} and {counted(report.layers, 'layer')}, "
        f"calibrated on {counted(report.inputs, 'input')}{' (a trial)' if report.trial else ''}"
    )
    steps = [f"ranges by {report.method}", f"{counted(report.equalized, 'tensor')} equalized"]
    steps[-1] += f" (through {counted(report.gates, 'gate')})" * bool(report.gates)
    steps += [f"{counted(report.refitted, 'layer')} refitted"] * bool(report.refitted)
    say(f"  effort {report.effort}: {', '.join(steps)}")
    _widening(report.wide)
    if report.float16:
        say(f"left in float: {some_names(report.float16)}")
    if report.float_nodes:
        say(
            f"the host runs {counted(len(report.float_nodes), 'node')} in float, which integers "
            f"would ruin: {some_names(report.float_nodes, 3)}"
        )
    for note in report.notes:
        say(f"note: {note}")
    say()
    if report.outputs:
        table([("output", "SQNR"), *map(_quality, report.outputs)])
    if report.score:
        say()
        _score(report.score, report.wide)
    say(f"  checked against {report.checked_against}")


def _score(score: TaskScore, wide: Widening) -> None:
    say(f"the model is {score.model}")
    for assumption in score.assumptions:
        say(f"  {assumption}")
    kept = {
        "estimate": f"it keeps an estimated {score.kept:.1%} of its score",
        "similarity": f"its worst channel keeps {score.kept:.1%} of its variance",
    }.get(score.basis, f"it keeps {score.kept:.1%} of its {score.metric or 'score'}")
    goal = f" (the goal is {score.goal:.1%})" if score.goal else ""
    say(f"{kept}{goal}, with {1 - wide.mac_share:.1%} of the multiply-accumulates in 8 bits")
    if score.interval:
        low, high = score.interval
        say(
            f"  from {score.before:.1f} to {score.after:.1f}; on other inputs it may keep "
            f"{low:.1%} to {high:.1%}"
        )
    elif score.basis == "estimate":
        say("  the estimate is from the float model's answers; `qopt evaluate` scores with labels")


def alarms(report: QuantizeReport) -> None:
    warn(*(warning.message for warning in report.warnings))
    for problem in report.problems:
        say_error(problem)
    if any(output.problem for output in report.outputs):
        say("  help: do not deploy this model; `qopt analyze` finds the layer at fault", err=True)
    elif report.problems:
        say("  help: the best model was written; `qopt analyze` finds what it loses to", err=True)


def _quality(found: OutputQuality) -> tuple[str, str]:
    name = repr(found.output) + ("" if found.part == found.output else f", its part {found.part!r}")
    if found.sqnr_db is None:
        return name, f"{found.equal_share:.1%} of its values equal"
    return name, f"{found.sqnr_db:.1f} dB" + " (any change of order counts)" * found.after_selection


def _widening(wide: Widening) -> None:
    if wide.tensors:
        say(
            f"in 16 bits: {wide.tensor_share:.1%} of the tensors and {wide.mac_share:.1%} of the "
            f"multiply-accumulates, with {counted(wide.changes, 'change')} of width"
        )
    if wide.tensors and wide.tensor_share < 1:
        say(f"  {some_names(wide.tensors)}")
    if wide.neighbours:
        say(f"  and with them, as the chip keeps one width there: {some_names(wide.neighbours)}")
    if wide.curve:
        say()
        rows = [
            (
                f"{p.tensor_share:.1%}",
                f"{p.mac_share:.1%}",
                "" if p.sqnr_db is None else f"{p.sqnr_db:.1f} dB",
                "" if p.kept is None else f"{p.kept:.1%}",
            )
            for p in wide.curve
        ]
        table([("16-bit tensors", "MACs", "worst SQNR", "score kept"), *rows], indent=2)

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
from qopt.cli.terminal import counted, paragraph, say, say_error, say_json, say_notes, table, warn
from qopt.errors import some_names
from qopt.files import refuse_to_lose

if TYPE_CHECKING:
    from qopt.quant.reports import OutputQuality, QuantizeReport, TaskScore, Widening

_OUTPUTS_SHOWN = 4
_STEPS = {"error": "least error", "minmax": "their extremes"}


@click.command(cls=Command)
@click.argument("model", metavar="IN")
@click.argument("out")
@options.target
@options.shape
@options.calibration
@options.head
@click.option(
    "--stats",
    metavar="FILE",
    help="Use the statistics of --save-stats in place of calibrating again.",
)
@click.option("--save-stats", metavar="FILE", help="Also write the calibration's statistics.")
@options.switch_off("verify", "Do not compare the rewritten model with the original.")
@options.as_json
def quantize(out: str, save_stats: str | None, as_json: bool, **arguments: Any) -> None:
    """Rewrite and quantize IN, and write OUT as a QDQ model.

    It gives 16 bits to as few layers as it takes to keep the model's score. It exits with 1 if the
    score is not kept, an output is unusable, or the rewrite could not be verified.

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
        say(f"The model was first rewritten, with {changes}, and {checked}.")
    accepted, hosted = render.placement(report.check), len(report.float_nodes)
    host = f", but the host will run {hosted:,} of them in float" if hosted else ""
    paragraph(f"Of the QDQ model, the NPU accepts {accepted}{host}.", 2)
    if report.check.warnings or not report.check.ok:
        risks = counted(len(report.check.warnings), "warning") if report.check.ok else "rest"
        say(f"  Run `qopt check` on the result to read about the {risks}.", "yellow")
    say()
    results(report)
    say()
    verdict(report)


def results(report: QuantizeReport) -> None:
    if score := report.score:
        render.head("The model", score.task, score.model, score.assumptions)
    say(
        f"Quantized {counted(report.layers, 'layer')} and {counted(report.tensors, 'tensor')}, "
        f"calibrated on {counted(report.inputs, 'input')}{' (a trial)' if report.trial else ''}."
    )
    steps = [f"chose the ranges by {_STEPS.get(report.method, report.method)}"]
    if report.equalized:
        steps.append(f"equalized the channels of {counted(report.equalized, 'tensor')}")
    if report.refitted:
        steps.append(f"fitted the weights of {counted(report.refitted, 'layer')}")
    paragraph(f"  With --effort {report.effort}, qopt {' and '.join(steps)}.", 2)
    _in_16_bits(report.wide, score)
    if report.float16:
        paragraph(f"These tensors stay in float16, as you asked: {some_names(report.float16)}", 2)
    if nodes := report.float_nodes:
        paragraph(
            f"To keep the outputs accurate, qopt left {counted(len(nodes), 'node')} in float: "
            f"{some_names(nodes, 3)}",
            2,
        )
    _outputs(report)
    say_notes(report.notes)


def verdict(report: QuantizeReport) -> None:
    if score := report.score:
        _score(score, report.wide, report.ok)
    paragraph(f"  Checked against {report.checked_against}.", 2)


def _score(score: TaskScore, wide: Widening, ok: bool) -> None:
    kept = {
        "estimate": f"The model keeps an estimated {score.kept:.1%} of its score",
        "similarity": f"The worst output channel keeps {score.kept:.1%} of its variance",
    }.get(score.basis, f"The model keeps {score.kept:.1%} of its {score.metric or 'score'}")
    is_met = score.goal is None or score.kept >= score.goal
    goal = f", which {'meets' if is_met else 'misses'} the goal of {100 * (score.goal or 0):g}%"
    colour = "red" if not ok else "green" if is_met else "yellow"
    paragraph(f"{kept}{goal if score.goal else ''}.", 0, colour)
    say(f"  {1 - wide.mac_share:.1%} of its multiply-accumulates are in 8 bits.")
    if score.interval:
        low, high = score.interval
        paragraph(
            f"  The score went from {score.before:.1f} to {score.after:.1f}. On other inputs the "
            f"model may keep {low:.1%} to {high:.1%}"
            + (", so the miss may be chance." if ok and not is_met else "."),
            2,
        )
    elif score.basis == "estimate":
        say("  The estimate needs no labels. `qopt evaluate --labels` measures the real score.")


def alarms(report: QuantizeReport) -> None:
    warn(*(warning.message for warning in report.warnings))
    for problem in report.problems:
        say_error(problem)
    if any(output.problem for output in report.outputs):
        say("  help: do not deploy this model; `qopt analyze` finds the layer at fault", err=True)
    elif report.problems:
        say("  help: the best model was written; `qopt analyze` finds the cause", err=True)


def _outputs(report: QuantizeReport) -> None:
    if not (outputs := report.outputs):
        return
    if len(outputs) > _OUTPUTS_SHOWN:
        outputs = sorted(outputs, key=lambda o: (not o.problem, o.sqnr_db is None, o.sqnr_db))
    has_score = report.score and report.score.basis != "similarity"
    paragraph(
        "The outputs have these signal-to-noise ratios (SQNR). Higher is better"
        + (", but the score decides:" if has_score else ":"),
        2,
    )
    table([_quality(output) for output in outputs[:_OUTPUTS_SHOWN]], indent=2)
    if better := outputs[_OUTPUTS_SHOWN:]:
        say(f"  and {len(better):,} more, which --json lists")


def _quality(found: OutputQuality) -> tuple[str, str]:
    name = repr(found.output) + ("" if found.part == found.output else f", its part {found.part!r}")
    if found.sqnr_db is None:
        return name, f"{found.equal_share:.1%} of its values are equal"
    return name, f"{found.sqnr_db:.1f} dB" + " (any change of order counts)" * found.after_selection


def _in_16_bits(wide: Widening, score: TaskScore | None) -> None:
    if wide.tensor_share == 1:
        say("All tensors are in 16 bits, which is more accurate than 8 but slower.")
    elif wide.tensors:
        paragraph(
            f"{wide.tensor_share:.1%} of the tensors are in 16 bits, which is more accurate than 8 "
            f"but slower: {some_names(wide.tensors, 3)}",
            2,
        )
    if wide.neighbours:
        paragraph(f"  The chip needs these in 16 bits too: {some_names(wide.neighbours, 3)}", 4)
    if len(wide.curve) > 1:
        has_margin = score and score.goal and score.basis != "metric"
        aim = ", which leaves a margin above the goal," if has_margin else ""
        say(f"  The search{aim} tried these shares in 16 bits:")
        rows = [
            (
                f"{p.tensor_share:.1%}",
                f"{p.mac_share:.1%}",
                "" if p.sqnr_db is None else f"{p.sqnr_db:.1f} dB",
                "" if p.kept is None else f"{p.kept:.1%}",
            )
            for p in wide.curve
        ]
        table([("tensors", "multiply-accumulates", "worst SQNR", "score kept"), *rows], indent=4)

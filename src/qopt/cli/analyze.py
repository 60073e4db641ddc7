"""`qopt analyze`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options, pages, render
from qopt.cli.command import Command
from qopt.cli.findings import ROWS_SHOWN, decibels, filled_table, percent, show_findings
from qopt.cli.progress import showing_progress
from qopt.cli.terminal import counted, paragraph, say, say_json, say_notes

if TYPE_CHECKING:
    from qopt.analysis.reports import (
        AnalyzeReport,
        Effect,
        OutputFigures,
        TensorFigures,
        Verdict,
    )

_LEGEND = (
    "SQNR is the signal-to-noise ratio in dB, so higher is better; `own` counts only this layer's "
    "error. `levels` are the integer values in use, and `spread` is the largest channel's range "
    "over the median one's. `noise` is its share of the outputs' noise, and the gains are the dB "
    "that the outputs would win if it were exact. A ~ marks an estimate."
)
_FILES = ("model", "quantized", "data", "labels", "class_names")


@click.command(cls=Command)
@click.argument("model", metavar="FLOAT")
@click.argument("quantized", metavar="[QDQ]", required=False)
@options.required_data
@options.labels
@options.head
@options.share(
    "--keep",
    "Try fixes if less than this share of the score is left.  [default: QDQ's --keep, or 97%]",
)
@options.target
@options.arithmetic
@options.shape
@click.option(
    "--sensitivity",
    type=int,
    metavar="N",
    help="Use N inputs to find how much each layer harms the outputs; 0 skips that slow step.  "
    "[default: 1 to 8, by the model's size]",
)
@options.threads
@click.option("--all", "everything", is_flag=True, help="List every finding and every tensor.")
@pages.option
@options.as_json
def analyze(everything: bool, html: str | None, as_json: bool, **arguments: Any) -> None:
    """Find where a quantized model loses its score, and try fixes.

    FLOAT is the original of the quantized model QDQ. Without QDQ, qopt quantizes FLOAT as a
    vendor's tool would, in 8 bits and in 16. It exits with 0 whatever it finds.

    \b
    Example:
      qopt analyze model.onnx qdq.onnx --data photos/ --html report.html
    """
    pages.check(html, *(arguments[name] for name in _FILES))
    with showing_progress() as progress:
        report = qopt.analyze(progress=progress, **arguments)
    pages.write(html, report)
    if as_json:
        say_json(report.to_dict())
        return
    _heading(report)
    if report.verdict:
        _verdict(report.verdict)
    tried_fixes(report)
    needs_fix = not (report.verdict and report.verdict.ok)
    show_findings(report.findings, everything, "No layer stands out.", needs_fix)
    say()
    _tensors(report, everything)
    say()
    _outputs(report)
    say_notes(report.notes)
    pages.announce(html)


def _verdict(verdict: Verdict) -> None:
    say()
    head = verdict.head
    render.head("The model", head.task, head.description, head.assumptions)
    kept = f"{'an estimated ' * (verdict.basis == 'estimate')}{verdict.kept:.1f}%"
    if verdict.kept_interval:
        kept += " ({:.1f} to {:.1f})".format(*verdict.kept_interval)
    paragraph(
        f"It keeps {kept} of its score, which {'meets' if verdict.ok else 'misses'} the goal of "
        f"{verdict.goal:g}%. {verdict.int8_share:.1%} of its multiply-accumulates are in 8 bits.",
        0,
        "green" if verdict.ok else "red",
    )
    score = f"Its {verdict.metric} is {verdict.after:.1f}"
    if verdict.basis == "labels":
        score += f" ({verdict.before:.1f} in float)"
    paragraph(f"  {score}, checked against {verdict.checked_against}.", 2)
    paragraph(verdict.next_step, 0)


def tried_fixes(report: AnalyzeReport) -> None:
    for number, fix in enumerate(report.fixes, 1):
        say()
        paragraph(f"fix {number}: {fix.text}", 2, "green")
        score = f"; {fix.score.metric} {fix.score}" if fix.score else ""
        paragraph(
            f"  tried  it kept {fix.kept:.1f}% of the score ({fix.gain:+.1f}), with "
            f"{fix.int16_share:.1%} of the multiply-accumulates in 16 bits{score}",
            9,
        )
        for command in fix.commands:
            say(f"         {command}")


def _heading(report: AnalyzeReport) -> None:
    if chosen := report.target:
        say(f"Target: {render.target_name(chosen)}")
    if report.quantized_here:
        say("qopt quantized the model with min-max ranges, as vendors' tools do, in 8 and 16 bits.")
    tensors, inputs = counted(len(report.tensors), "tensor"), counted(report.inputs, "input")
    say(f"Compared {tensors} with the float model's, on {inputs}.")
    if probed := report.sensitivity_inputs:
        effects = [effect for tensor in report.tensors for effect in _effects(tensor)]
        estimated = sum(effect.estimated for effect in effects)
        paragraph(
            f"  On {probed:,} of them, the effect on the outputs was measured for "
            f"{counted(len(effects) - estimated, 'source')} of error"
            f"{f', and estimated from gradients for {estimated:,}' if estimated else ''}.",
            2,
        )
    paragraph(f"  The {report.arithmetic} arithmetic is bit-exact with {report.exact_with}.", 2)


def _effects(tensor: TensorFigures) -> list[Effect]:
    return [effect for effect in (tensor.sensitivity, tensor.weights_sensitivity) if effect]


def _noise_share(tensor: TensorFigures) -> float:
    return sum(effect.share for effect in _effects(tensor))


def _noise(tensor: TensorFigures) -> str:
    """Marked by the larger of its two sources."""
    larger = max(_effects(tensor), key=lambda effect: effect.share, default=None)
    return "~" * bool(larger and larger.estimated) + percent(_noise_share(tensor))


def _gain(effect: Effect | None) -> str:
    return "" if effect is None else f"{'' if effect.measured else '~'}{effect.gain_db:.1f}"


def _tensors(report: AnalyzeReport, everything: bool) -> None:
    tensors = report.tensors
    if not everything:
        tensors = sorted(tensors, key=lambda t: (-_noise_share(t), t.local_sqnr_db))[:ROWS_SHOWN]
        say("These tensors add the most noise to the outputs:")
    head = "tensor", "SQNR", "16-bit", "own", "clipped", "levels", "spread", "noise", "gain"
    rows = [
        (
            t.name,
            *map(decibels, (t.sqnr_db, t.wide_sqnr_db, t.local_sqnr_db)),
            percent(t.clipped),
            "" if t.levels is None else str(t.levels),
            "" if t.channel_spread is None else f"{t.channel_spread:.3g}",
            _noise(t),
            *map(_gain, (t.sensitivity, t.weights_sensitivity)),
        )
        for t in tensors
    ]
    filled_table([(*head, "weights' gain"), *rows])
    paragraph(f"  {_LEGEND}", 2)


def _agreement(output: OutputFigures) -> str:
    if output.equal is not None:
        return f"{output.equal:.1%} of the values"
    return "; ".join(
        f"{found.share:.1%}"
        + ("" if found.wide_share is None else f" (16-bit {found.wide_share:.1%})")
        + f" over {'axis' if len(found.axes) == 1 else 'axes'} {','.join(map(str, found.axes))}"
        for found in output.argmax
    )


def _outputs(report: AnalyzeReport) -> None:
    rows = [
        (
            o.output,
            o.part * (o.part != o.output),
            decibels(o.sqnr_db),
            decibels(o.wide_sqnr_db),
            "" if o.cosine is None else f"{o.cosine:.4f}",
            _agreement(o),
        )
        for o in report.outputs
    ]
    say("The outputs compare with the float model's as follows:")
    filled_table([("output", "part", "SQNR", "16-bit", "cosine", "arg-max agrees"), *rows])

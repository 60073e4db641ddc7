"""`qopt analyze` and `qopt traces`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options, pages, render
from qopt.cli.command import Command
from qopt.cli.progress import showing_progress
from qopt.cli.terminal import counted, paragraph, say, say_json, say_notes, table

if TYPE_CHECKING:
    from qopt.analysis.reports import (
        AnalyzeReport,
        Effect,
        Finding,
        OutputFigures,
        TensorFigures,
        TracedLayer,
        TracesReport,
        Verdict,
    )

_FINDINGS_SHOWN = 5
_ROWS_SHOWN = 8
_EXACT_DB = 150
_LEGEND = (
    "SQNR is the signal-to-noise ratio in dB, so higher is better; `own` counts only this layer's "
    "error. `levels` are the integer values in use, and `spread` is the largest channel's range "
    "over the median one's. `noise` is its share of the outputs' noise, and the gains are the dB "
    "that the outputs would win if it were exact (~ marks an estimate)."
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
    help="Measure on N inputs how much each layer harms the outputs; 0 skips that slow step.  "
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
    _findings(report.findings, everything, "No layer stands out.", needs_fix)
    say()
    _tensors(report, everything)
    say()
    _outputs(report)
    _close(report.notes, html)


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
        _findings(report.findings, everything, "No layer departs: the two runs agree.")
        _close(report.notes, html)
    sys.exit(0 if report.ok else 1)


def _close(notes: list[str], html: str | None) -> None:
    say_notes(notes)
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


def _findings(
    findings: list[Finding], everything: bool, otherwise: str, needs_fix: bool = True
) -> None:
    if not findings:
        say(f"\n{otherwise}", "green")
    shown = findings if everything else findings[:_FINDINGS_SHOWN]
    for found in shown:
        say()
        colour = "red" if found.severity == "error" else "yellow"
        paragraph(f"{found.severity}[{found.kind}]: {found.message}", 2, colour)
        for line in found.evidence:
            paragraph(f"  found  {line}", 9)
        if found.command is None and not found.tried:
            paragraph(f"  fix    {found.cure}", 9)
        elif found.command and not found.tried and needs_fix:
            paragraph(f"  idea   {found.cure} This was not tried.", 9)
            say(f"         {found.command}")
    if rest := findings[len(shown) :]:
        kinds = ", ".join(dict.fromkeys(found.kind for found in rest))
        say(f"\nand {len(rest)} more ({kinds}); --all lists them")


def _db(value: float | None) -> str:
    if value is None:
        return ""
    return "exact" if value >= _EXACT_DB else "lost" if value <= -_EXACT_DB else f"{value:.1f}"


def _share(value: float | None) -> str:
    return "" if not value else "<0.1%" if value < 0.001 else f"{value:.1%}"


def _table(rows: list[tuple[str, ...]]) -> None:
    """Without the columns that are empty."""
    used = [column for column in zip(*rows, strict=True) if any(column[1:])]
    table(list(zip(*used, strict=True)))


def _heading(report: AnalyzeReport) -> None:
    if chosen := report.target:
        say(f"Target: {render.target_name(chosen)}")
    if report.quantized_here:
        say("qopt quantized the model with min-max ranges, as vendors' tools do, in 8 and 16 bits.")
    tensors, inputs = counted(len(report.tensors), "tensor"), counted(report.inputs, "input")
    say(f"Compared {tensors} with the float model's, on {inputs}.")
    if probed := report.sensitivity_inputs:
        say(f"  Each one's effect on the outputs was measured on {probed:,} of them.")
    paragraph(f"  The {report.arithmetic} arithmetic is bit-exact with {report.exact_with}.", 2)


def _noise_share(tensor: TensorFigures) -> float:
    return sum(e.share for e in (tensor.sensitivity, tensor.weights_sensitivity) if e)


def _gain(effect: Effect | None) -> str:
    return "" if effect is None else f"{'' if effect.measured else '~'}{effect.gain_db:.1f}"


def _tensors(report: AnalyzeReport, everything: bool) -> None:
    tensors = report.tensors
    if not everything:
        tensors = sorted(tensors, key=lambda t: (-_noise_share(t), t.local_sqnr_db))[:_ROWS_SHOWN]
        say("These tensors add the most noise to the outputs:")
    head = "tensor", "SQNR", "16-bit", "own", "clipped", "levels", "spread", "noise", "gain"
    rows = [
        (
            t.name,
            *map(_db, (t.sqnr_db, t.wide_sqnr_db, t.local_sqnr_db)),
            _share(t.clipped),
            "" if t.levels is None else str(t.levels),
            "" if t.channel_spread is None else f"{t.channel_spread:.3g}",
            _share(_noise_share(t)),
            *map(_gain, (t.sensitivity, t.weights_sensitivity)),
        )
        for t in tensors
    ]
    _table([(*head, "weights' gain"), *rows])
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
            _db(o.sqnr_db),
            _db(o.wide_sqnr_db),
            "" if o.cosine is None else f"{o.cosine:.4f}",
            _agreement(o),
        )
        for o in report.outputs
    ]
    say("The outputs compare with the float model's as follows:")
    _table([("output", "part", "SQNR", "16-bit", "cosine", "arg-max agrees"), *rows])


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
        first = max(min(at - _ROWS_SHOWN // 2, len(layers) - _ROWS_SHOWN), 0)
        layers = layers[first : first + _ROWS_SHOWN]
    say()
    head = "tensor", "id in A", "id in B", "status", "SQNR", "cosine", "largest gap", "differing"
    _table([head, *map(_traced_row, layers)])
    if len(layers) < len(report.layers):
        say(f"and {len(report.layers) - len(layers):,} more; --all lists them")


def _traced_row(layer: TracedLayer) -> tuple[str, ...]:
    return (
        layer.name,
        *("" if number is None else str(number) for number in (layer.id_a, layer.id_b)),
        layer.status,
        _db(layer.sqnr_db),
        "" if layer.cosine is None else f"{layer.cosine:.4f}",
        f"{layer.max_abs:.3g}" if layer.max_abs else "",
        _share(layer.differing),
    )

"""`qopt analyze` and `qopt traces`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options, pages, render
from qopt.cli.command import Command
from qopt.cli.progress import showing_progress
from qopt.cli.terminal import counted, paragraph, say, say_json, table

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
_FILES = ("model", "quantized", "data", "labels", "class_names")


@click.command(cls=Command)
@click.argument("model", metavar="FLOAT")
@click.argument("quantized", metavar="[QDQ]", required=False)
@options.required_data
@options.labels
@options.head
@options.share("--keep", "Try fixes if less than this share of the score is left.  [default: 97%]")
@options.target
@options.arithmetic
@options.shape
@click.option(
    "--sensitivity",
    type=int,
    metavar="N",
    help="Measure sensitivities on N inputs.  [default: 1 to 8, by the model's size]",
)
@click.option("--threads", type=int, metavar="N", help="The results are the same for any number.")
@click.option("--all", "everything", is_flag=True, help="List every finding and every tensor.")
@pages.option
@options.as_json
def analyze(everything: bool, html: str | None, as_json: bool, **arguments: Any) -> None:
    """Find the layers at which a quantized model loses its score, and try fixes.

    Without QDQ, FLOAT is quantized as a vendor's tool would, in 8 bits and in 16.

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
    _findings(report.findings, everything, "no finding: nothing stands out", needs_fix)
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
    help="TIDL's layer_info.txt or its folder, if not in A and B. Give it twice for one each.",
)
@click.option(
    "--min-sqnr",
    type=float,
    metavar="DB",
    help="A layer departs below this.  [default: 20; any difference if the types are the same]",
)
@click.option("--all", "everything", is_flag=True, help="List every layer.")
@pages.option
@options.as_json
def traces(everything: bool, html: str | None, as_json: bool, **arguments: Any) -> None:
    """Compare the trace folder B with the trusted A, and name the first layer that departs.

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
        _findings(report.findings, everything, "no layer departs")
        _close(report.notes, html)
    sys.exit(0 if report.ok else 1)


def _close(notes: list[str], html: str | None) -> None:
    for note in notes:
        paragraph(f"note: {note}", 6)
    pages.announce(html)


def _verdict(verdict: Verdict) -> None:
    say()
    paragraph(f"The model is {verdict.head.description}.", 2)
    for assumption in verdict.head.assumptions:
        paragraph(f"  assumed: {assumption}", 4)
    kept = f"{'an estimated ' * (verdict.basis == 'estimate')}{verdict.kept:.1f}%"
    if verdict.kept_interval:
        kept += " ({:.1f} to {:.1f})".format(*verdict.kept_interval)
    paragraph(
        f"It keeps {kept} of its score, with {verdict.int8_share:.1%} of the multiply-accumulates "
        f"in 8 bits. The goal is {verdict.goal:g}%.",
        0,
        "green" if verdict.ok else "red",
    )
    score = f"{verdict.metric} {verdict.after:.1f}"
    if verdict.basis == "labels":
        score += f" (float {verdict.before:.1f})"
    paragraph(f"  {score}, checked against {verdict.checked_against}", 2)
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
        say(f"target: {render.target_name(chosen)}")
    if report.quantized_here:
        say("quantized plainly on these inputs, in 8 bits and in 16")
    probed = report.sensitivity_inputs
    say(
        f"compared {counted(len(report.tensors), 'tensor')} on {counted(report.inputs, 'input')}"
        + (f", with sensitivities from {probed}" if probed else "")
    )
    say(f"  in {report.arithmetic} arithmetic, which is bit-exact with {report.exact_with}")


def _noise_share(tensor: TensorFigures) -> float:
    return sum(e.share for e in (tensor.sensitivity, tensor.weights_sensitivity) if e)


def _gain(effect: Effect | None) -> str:
    return "" if effect is None else f"{'' if effect.measured else '~'}{effect.gain_db:.1f}"


def _tensors(report: AnalyzeReport, everything: bool) -> None:
    tensors = report.tensors
    if not everything:
        tensors = sorted(tensors, key=lambda t: (-_noise_share(t), t.local_sqnr_db))[:_ROWS_SHOWN]
        say("the costliest tensors (SQNR and gains in dB):")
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
    _table([("output", "part", "SQNR", "16-bit", "cosine", "arg-max agrees"), *rows])


def _traced(report: TracesReport, everything: bool) -> None:
    layers, compared = report.layers, sum(bool(layer.compared) for layer in report.layers)
    limit = report.min_sqnr
    rule = "any difference counts" if limit is None else f"a layer departs below {limit:g} dB"
    say(f"compared {compared:,} of {counted(len(layers), 'layer')}; {rule}")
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

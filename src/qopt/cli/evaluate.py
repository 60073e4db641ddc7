"""`qopt evaluate`."""

from __future__ import annotations

import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options, pages
from qopt.cli.command import Command
from qopt.cli.progress import showing_progress
from qopt.cli.terminal import counted, paragraph, say, say_error, say_json, table

if TYPE_CHECKING:
    from qopt.analysis.reports import EvaluatedModel, EvaluateReport


@click.command(cls=Command)
@click.argument("models", metavar="MODEL [OTHER...]", nargs=-1, required=True)
@options.required_data
@options.labels
@options.head
@options.share("--keep", "Exit with 1 unless each OTHER keeps this share of MODEL's score.")
@options.target
@options.arithmetic
@options.shape
@click.option("--threads", type=int, metavar="N", help="The results are the same for any number.")
@pages.option
@options.as_json
def evaluate(models: tuple[str, ...], html: str | None, as_json: bool, **arguments: Any) -> None:
    """Score float models, QDQ models and exported folders by their task's metric.

    Without --labels, MODEL's answers stand in for them, and the score is called agreement.

    \b
    Example:
      qopt evaluate model.onnx qdq.onnx --data photos/ --labels labels/
    """
    pages.check(html, *models, *(arguments[name] for name in ("data", "labels", "class_names")))
    with showing_progress() as progress:
        report = qopt.evaluate(*models, progress=progress, **arguments)
    pages.write(html, report)
    if as_json:
        say_json(report.to_dict())
    else:
        _summary(report)
        pages.announce(html)
    if not report.ok:
        say_error(
            f"not every model keeps {100 * (report.keep or 0):g}% of the score of {models[0]}",
            "`qopt analyze` finds the cause, and tries fixes",
        )
        sys.exit(1)


def _summary(report: EvaluateReport) -> None:
    described = {model.head.description: model for model in reversed(report.models)}
    for model in reversed(described.values()):
        paragraph(f"{model.path} is {model.head.description}.", 2)
        for assumption in model.head.assumptions:
            paragraph(f"  assumed: {assumption}", 4)
    first, inputs = report.models[0], counted(report.inputs, "input")
    if report.labelled:
        say(f"Scores on {inputs}, in percent, with 95% intervals:")
    else:
        say(f"Agreement with {first.path} on {inputs}, in percent, with 95% intervals:")
    say()
    metrics = dict.fromkeys(score.metric for model in report.models for score in model.scores)
    kept = f"{report.metric} kept" if report.labelled else "real score kept"
    rows = [("model", *metrics, kept, "work in 8 bits")]
    for model in report.models if report.labelled else report.models[1:]:
        scores = {score.metric: str(score) for score in model.scores}
        work = "" if model.int8_share is None else f"{model.int8_share:.1%}"
        rows.append((model.path or "", *(scores.get(m, "") for m in metrics), _kept(model), work))
    table(list(zip(*(col for col in zip(*rows, strict=True) if any(col[1:])), strict=True)))
    say()
    for model in report.models:
        fed = f"; images got {shlex.join(model.preprocessing)}" if model.preprocessing else ""
        paragraph(f"{model.path} ran in {model.computed_in}{fed}.", 2)
        if model.own_decoding_score is not None:
            say(f"  With the model's own decoding it gets {model.own_decoding_score:.1f}.")
    if not report.labelled:
        paragraph(
            "Agreement is stricter than accuracy, so the share of the real score is estimated. "
            "--labels measures it.",
            0,
        )
    for note in report.notes:
        paragraph(f"note: {note}", 6)


def _kept(model: EvaluatedModel) -> str:
    if model.estimated_kept is not None:
        return f"about {model.estimated_kept:.1f}"
    return str(model.kept or "")

"""`qopt evaluate`."""

from __future__ import annotations

import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options, pages, render
from qopt.cli.command import Command
from qopt.cli.progress import showing_progress
from qopt.cli.terminal import counted, paragraph, say, say_error, say_json, say_notes, table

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
@options.threads
@pages.option
@options.as_json
def evaluate(models: tuple[str, ...], html: str | None, as_json: bool, **arguments: Any) -> None:
    """Score models and exported folders by mAP, top-1 and the like.

    Each OTHER is compared with MODEL, which is usually the float model. Without --labels, MODEL's
    answers stand in for them, and the score is called agreement.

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
        head = model.head
        render.head(str(model.path), head.task, head.description, head.assumptions)
    first, inputs = report.models[0], counted(report.inputs, "input")
    if report.labelled:
        say(f"Scores on {inputs}, in percent, with 95% intervals:")
    else:
        say(f"Agreement with {first.path} on {inputs}, in percent, with 95% intervals:")
    say()
    metrics = dict.fromkeys(score.metric for model in report.models for score in model.scores)
    kept = f"{report.metric} kept" if report.labelled else "real score kept"
    rows = [("model", *metrics, kept, "MACs in 8 bits")]
    for model in report.models if report.labelled else report.models[1:]:
        scores = {score.metric: str(score) for score in model.scores}
        work = "" if model.int8_share is None else f"{model.int8_share:.1%}"
        rows.append((model.path or "", *(scores.get(m, "") for m in metrics), _kept(model), work))
    table(list(zip(*(col for col in zip(*rows, strict=True) if any(col[1:])), strict=True)))
    say()
    for model in report.models[1:]:
        _verdict(model, report)
    for model in report.models:
        flags = shlex.join(model.preprocessing)
        fed = f". Its images were prepared with {flags}" if flags else ""
        paragraph(f"{model.path} ran in {model.computed_in}{fed}.", 2)
        if model.own_decoding_score is not None:
            say(
                "  With the model's own decoding in place of the vendor's, it scores "
                f"{model.own_decoding_score:.1f}."
            )
    if not report.labelled:
        paragraph(
            "Agreement counts every changed answer as wrong, so it is lower than the share of the "
            "real score that is kept. Add --labels to measure that.",
            0,
        )
    say_notes(report.notes)


def _verdict(model: EvaluatedModel, report: EvaluateReport) -> None:
    from qopt.quant.goals import DEFAULT_KEEP  # it loads onnx, which --help does without

    if model.kept:
        kept, text = model.kept.value, f"{model.kept.value:.1f}% of the {report.metric}"
    elif model.estimated_kept is not None:
        kept, text = model.estimated_kept, f"an estimated {model.estimated_kept:.1f}% of the score"
    else:
        return
    goal = 100 * (report.keep or DEFAULT_KEEP)
    is_met, whose = kept >= goal, "your" if report.keep else "qopt's usual"
    text = f"{model.path} keeps {text}, which {'meets' if is_met else 'misses'} {whose} goal"
    text += f" of {goal:g}%."
    own = model.own_decoding_score
    if not is_met and model.kept and own and kept * own >= goal * model.score:
        text += (
            " The cause is the vendor's decoding, whose rules the notes give. To decode as the "
            "model does, export with --no-nms."
        )
    elif not is_met and model.kept and model.kept.high >= goal:
        text += " On so few inputs that may be chance; more inputs would tell."
    elif not is_met and not report.keep:
        text += " `qopt analyze` finds the cause."
    paragraph(text, 2, "green" if is_met else "yellow")


def _kept(model: EvaluatedModel) -> str:
    if model.estimated_kept is not None:
        return f"about {model.estimated_kept:.1f}"
    return str(model.kept or "")

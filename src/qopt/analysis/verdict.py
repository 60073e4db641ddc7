"""From scores and trials to what a report opens with: the verdict, the fixes and their curve."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from qopt.analysis import fixes
from qopt.analysis.answers import figures, recognized
from qopt.analysis.fixes import Fix
from qopt.analysis.reports import CostPoint, Figure, Finding, TriedFix, Verdict
from qopt.analysis.scorer import Outcome, Scorer
from qopt.analysis.trials import Trial
from qopt.quant.reports import QuantizeReport

Commands = Callable[[Fix], list[str]]


def measured_verdict(scorer: Scorer, outcome: Outcome, goal: float) -> Verdict:
    head, reference = scorer.task.head, scorer.reference
    if scorer.float_score and outcome.score:
        basis, before, after = "labels", scorer.float_score.value, outcome.score
    else:
        basis = "similarity" if head.task in ("unknown", "map") else "estimate"
        before, after = 100.0, figures(outcome.answers.agreement(reference))[0]
    inputs = len(reference.rows)
    others = " that no fix was calibrated on" * scorer.is_held_out
    return Verdict(
        ok=outcome.kept >= goal,
        head=recognized(head),
        basis=basis,
        metric=after.metric,
        before=round(before, 4),
        after=after.value,
        kept=outcome.kept,
        kept_interval=_ends(outcome.interval),
        goal=goal,
        int8_share=outcome.work.int8,
        int16_share=outcome.work.int16,
        checked_against=f"the float model on {inputs:,} input{'s' * (inputs > 1)}{others}",
    )


def _ends(figure: Figure | None) -> list[float] | None:
    return [figure.low, figure.high] if figure else None


def was_kept(report: QuantizeReport, goal: float) -> bool:
    """With labels the quantizer also accepts a miss that chance explains."""
    if (score := report.score) is None:
        return False
    return 100 * score.kept >= goal or bool(report.ok and score.goal and score.interval)


def quantizers_verdict(measured: Verdict, report: QuantizeReport) -> Verdict:
    """The quantizer has scored its model on inputs that its search did not see."""
    if (score := report.score) is None:
        return measured
    return replace(
        measured,
        ok=was_kept(report, measured.goal),
        basis=score.basis,
        metric=score.metric,
        before=score.before,
        after=score.after,
        kept=100 * score.kept,
        kept_interval=[100 * end for end in score.interval] if score.interval else None,
        int8_share=1 - report.wide.mac_share,
        int16_share=report.wide.mac_share,
        checked_against=report.checked_against,
    )


def tried_fixes(ranked: Sequence[Trial], before: Outcome, commands: Commands) -> list[TriedFix]:
    return [
        TriedFix(
            text=trial.fix.text,
            commands=commands(trial.fix),
            options=fixes.flags(trial.fix.options),
            kept=trial.outcome.kept,
            gain=round(trial.outcome.kept - before.kept, 4),
            score=trial.outcome.score,
            int16_share=trial.outcome.work.int16,
        )
        for trial in ranked
    ]


def with_tried_fix(
    finding: Finding, own: Fix, ranked: Sequence[Trial], shown: Sequence[TriedFix]
) -> Finding:
    """Its own fix if that helped, and otherwise the best one. Advice without a command stays."""
    if own.command is None:
        return finding
    if not ranked:
        text = "None of the fixes that were tried helps."
        return replace(finding, cure=text, command=None, options=[], tried=True)
    at = next((at for at, trial in enumerate(ranked) if trial.proposed_as == own), 0)
    fix = shown[at]
    return replace(
        finding, cure=fix.text, command=fix.commands[0], options=fix.options, tried=True, fix=at + 1
    )


def next_step(verdict: Verdict, shown: Sequence[TriedFix], obstacle: str | None) -> str:
    """`obstacle` is why no fix was tried, as a sentence that says what to do."""
    if obstacle:
        return obstacle
    if verdict.ok:
        check = " `qopt evaluate` measures it against labels." * (verdict.basis == "estimate")
        return f"The model keeps its score, and needs no fix.{check}"
    if not shown:
        return "None of the fixes that were tried helps. Any findings say where the score is lost."
    best = shown[0]
    step = (
        f"Use fix 1. It kept {best.kept:.1f}% of the score, with {best.int16_share:.1%} of the "
        "multiply-accumulates in 16 bits."
    )
    if best.kept >= verdict.goal:
        return step
    for number, fix in enumerate(shown, 1):
        if fix.kept >= verdict.goal:
            return f"{step} Fix {number} reaches the goal, with {fix.int16_share:.1%} in 16 bits."
    return f"{step} No fix that was tried reaches the goal."


def curve(
    verdict: Verdict, shown: Sequence[TriedFix], searched: QuantizeReport | None
) -> list[CostPoint]:
    points = [CostPoint(int16_share=verdict.int16_share, kept=verdict.kept, label="this model")]
    points += (
        CostPoint(int16_share=fix.int16_share, kept=fix.kept, label=f"fix {number}")
        for number, fix in enumerate(shown, 1)
    )
    points += (
        CostPoint(int16_share=point.mac_share, kept=100 * point.kept, label=None)
        for point in (searched.wide.curve if searched else ())
        if point.kept is not None
    )
    return sorted(points, key=lambda point: (point.int16_share, point.kept))

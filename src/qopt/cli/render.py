"""Reports in words."""

import shlex
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from qopt.cli.terminal import counted, paragraph, say, say_error, say_notes, table, warn
from qopt.errors import some_names
from qopt.reports import (
    CheckReport,
    CompilerVerdict,
    CpuNode,
    Cut,
    Difference,
    RewriteReport,
    RuleUse,
    TargetChoice,
    VerifyReport,
)

_FEW = 3


def check(report: CheckReport, everything: bool) -> None:
    target(report)
    _findings(report, everything)
    say()
    say(f"The NPU accepts {placement(report)}.", "green" if report.ok else "yellow")
    _evidence(report)
    if report.compiler:
        _compiler(report.compiler, everything)
    if any(map(_is_refused, report.cpu_nodes)) or report.obstacles:
        say("help: `qopt rewrite` replaces rejected nodes with equivalent ones, where it can")


def rewrite(report: RewriteReport, everything: bool) -> None:
    target(report.after)
    for edit in report.edits:
        say(f"edit: {edit}")
    say()
    say("These rules changed the model:" if report.rules else "No rewrite rule applied.")
    if everything:
        changes = [(use.rule, change) for use in report.rules for change in use.changes]
        table([(rule, repr(c.node), _change(c.before, c.after)) for rule, c in changes], 2)
    else:
        table([(use.rule, f"{use.count}x", _commonest(use)) for use in report.rules], 2)
    _findings(report.after, everything)
    say()
    say_notes(report.notes)
    before_and_after(report)
    _evidence(report.after)
    verification(report.verification, with_outputs=report.verification.status == "approximate")


def before_and_after(report: RewriteReport) -> None:
    colour = "green" if report.after.ok else "yellow"
    say(f"before: The NPU accepted {placement(report.before)}.")
    say(f"after:  The NPU accepts {placement(report.after)}.", colour)


def rewrite_alarms(report: RewriteReport) -> None:
    """What must be seen even when the report goes into a file."""
    for dropped in report.dropped:
        warn(
            f"rule {dropped.rule} was dropped, and the model rewritten without it: {dropped.reason}"
        )
    if report.unverified_changes:
        unverified(f"the model was changed and not verified: {report.verification.notes[0]}")


def unverified(cause: str) -> None:
    say_error(cause, "compare the result with the original yourself, and pass --no-verify")


def stray_tail(model: str) -> None:
    from qopt.graph import tails  # it loads onnx, which --help does without

    if file := tails.stray_tail(Path(model)):
        warn(f"{file} is not the tail of {model}; rename or delete it")


def verification(report: VerifyReport, with_outputs: bool) -> None:
    if report.status == "unverified":
        say(f"The result was not verified, since {report.notes[0]}.", "yellow")
        return
    if found := report.first_difference:
        where = f"{found.tensor!r} has " if found.tensor else ""
        say(f"The two models differ: {where}{found.detail}.", "red")
    elif report.status == "approximate":
        say("Verified: the results are equal, but for the approximations you enabled.", "yellow")
    else:
        gap = max((output.max_abs or 0 for output in report.outputs), default=0)
        rounding = f", apart from float rounding of up to {gap:.2g}" if gap else ""
        say(f"Verified: the results are equal{rounding}.", "green")
    if with_outputs:
        table([(repr(output.tensor), _error(output)) for output in report.outputs], indent=2)
    for note in report.notes:
        say(f"  note: {note}")
    scope = f"{counted(report.tensors, 'tensor')} in {counted(report.samples, 'run')}"
    paragraph(f"  Checked {scope} against {report.checked_against}.", 2)


def _error(found: Difference) -> str:
    if found.error is None:
        return found.detail
    return f"off by at most {found.max_abs:.2g}, and {found.error:.2g} of a channel's scale"


def target_name(chosen: TargetChoice) -> str:
    parts = [
        f"{label}{value}{' (assumed)' if key in chosen.assumed else ''}"
        for key, label, value in (("sdk", "SDK ", chosen.sdk), ("soc", "", chosen.soc))
        if value
    ]
    return ", ".join([chosen.name, *parts])


def target(report: CheckReport) -> None:
    say(f"Target: {target_name(report.target)}")
    paragraph(f"  What it accepts is judged by {report.target.basis}.", 2)


def head(subject: str, task: str, description: str, assumptions: Sequence[str]) -> None:
    paragraph(f"{subject} is {description}.", 2)
    if task in ("unknown", "map"):
        say("  So its outputs are compared as plain numbers. Name its --task to get a real score.")
    for assumption in assumptions:
        paragraph(f"  {assumption}", 2)


def placement(report: CheckReport) -> str:
    """Completes "The NPU accepts ..."."""
    nodes, subgraphs = counted(report.nodes, "node"), counted(report.subgraphs, "subgraph")
    if not report.npu_nodes:
        return f"0 of {nodes}"
    if report.npu_nodes == report.nodes:
        return f"all {nodes}, in {subgraphs}"
    text = f"{report.npu_nodes:,} of {nodes}, in {subgraphs}"
    if not report.macs or report.free_inputs:
        return text
    # Rounding must not turn "nearly all" into 100%.
    share = min(report.npu_share, 0.999) if report.npu_macs < report.macs else 1
    return f"{text}, with {share:.1%} of the {_amount(report.macs)} multiply-accumulates"


def _amount(count: int) -> str:
    scale, unit = next(
        (s, u) for s, u in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")) if count >= s
    )
    return f"{count / scale:.3g}{unit}" if count / scale < 999.5 else f"{count / scale:.0f}{unit}"


def _findings(report: CheckReport, everything: bool) -> None:
    causes: dict[tuple[str | None, str, str], list[CpuNode]] = {}
    for node in report.cpu_nodes:
        if _is_refused(node):
            causes.setdefault((node.rule, node.op, node.needs), []).append(node)
    for nodes in sorted(causes.values(), key=len, reverse=True):
        _cause(nodes, everything)
    others = [node for node in report.cpu_nodes if not _is_refused(node)]
    _unknown([node for node in others if node.status == "unknown"], report, everything)
    for rule in dict.fromkeys(node.rule for node in others if node.status == "cut"):
        nodes = [node for node in others if node.rule == rule]
        count = counted(len(nodes), "node")
        say(f"\nhost[{rule}]: The host should run {count} at the end{_known(nodes[0])}.", "yellow")
        say(f"  nodes  {_some([node.name for node in nodes], everything)}")
    for obstacle in report.obstacles:
        say(f"\nThe SDK cannot read the model: {obstacle}.", "red")
    for risk in report.warnings:
        say()
        paragraph(f"warning[{risk.rule}]: {risk.message}", 2, "yellow")
        if risk.nodes:
            say(f"  nodes  {_some(risk.nodes, everything)}")
        if risk.evidence:
            say(f"  evidence: {risk.evidence}")
        if risk.remedy:
            paragraph(f"  help:  {risk.remedy}", 9)
        for line in risk.script:
            say(f"    {line}")
    if report.cut:
        _cut(report.cut, any(node.evidence == "unknown" for node in report.cpu_nodes))


def _is_refused(node: CpuNode) -> bool:
    """By a limit, or for want of evidence; not for its shape or its place."""
    return node.status == "rejected" or node.evidence == "unknown"


def _known(node: CpuNode) -> str:
    return f" (evidence: {node.evidence})" if node.evidence else ""


def _evidence(report: CheckReport) -> None:
    if report.evidence:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in report.evidence.items())
        say(f"  By the strength of the evidence, these nodes are: {counts}.")


def _cut(cut: Cut, doubtful: bool) -> None:
    if not cut.end_nodes:
        say("\ncut: This chip has no CPU fallback, and can run no part of the model.", "red")
        return
    share = "under 0.1%" if cut.host_share < 0.001 else f"{cut.host_share:.1%}"
    say("\ncut: This chip has no CPU fallback, so give its parser these nodes:", "yellow")
    for role, names in (("start nodes", cut.start_nodes), ("end nodes  ", cut.end_nodes)):
        if names:
            say(f"  {role}  {shlex.join(names)}")
    say(f"  The host runs the rest, with {share} of the multiply-accumulates.")
    if doubtful:
        say("  note:  unknown nodes count as rejected, but the vendor's parser may accept them")
    for note in cut.notes:
        say(f"  note:  {note}")
    if cut.start_nodes:
        say("  help:  `qopt rewrite` cuts there, given --start and --end for each of these")
    else:
        say("  help:  `qopt rewrite --cut-tail` cuts the model and saves the host's part")


def _compiler(verdict: CompilerVerdict, everything: bool) -> None:
    if verdict.error:
        say(f"The vendor's compiler failed on the model: {verdict.error}", "red")
    elif verdict.ok:
        say("The vendor's compiler accepts every node.", "green")
    else:
        say(f"The vendor's compiler rejects {counted(len(verdict.refused), 'node')}.", "red")
        say(f"  nodes  {_some(verdict.refused, everything)}")
    if verdict.disputed:
        say(
            f"  It disagrees with qopt on {_some(verdict.disputed, everything)}; trust the "
            "compiler."
        )
    say(f"  Checked against {verdict.checked_against}.")


def _cause(nodes: list[CpuNode], everything: bool) -> None:
    first = nodes[0]
    rule = f"[{first.rule}]" if first.rule else ""
    count = counted(len(nodes), f"{first.op} node")
    if first.status == "unknown":
        say(f"\nunknown{rule}: No source says if the NPU accepts {count}, so assume not.", "yellow")
    else:
        say(f"\ncpu{rule}: The NPU rejects {count}{_known(first)}.", "red")
    say(f"  needs  {first.needs}")
    found = list(dict.fromkeys(node.found for node in nodes if node.found))
    for text in found if everything else found[:_FEW]:
        say(f"  found  {text}")
    say(f"  nodes  {_some([node.name for node in nodes], everything)}")
    declined: dict[str, tuple[str, dict[str, None]]] = {}
    for attempt in (attempt for node in nodes for attempt in node.tried):
        declined.setdefault(attempt.needs, (attempt.found, {}))[1][attempt.rule] = None
    for needs, (instead, rules) in declined.items():
        say(
            f"  tried  {', '.join(rules)}: needs {needs}"
            + (f"; found {instead}" if instead else "")
        )


def _unknown(nodes: list[CpuNode], report: CheckReport, everything: bool) -> None:
    if nodes:
        say(
            f"\nunknown: The NPU needs fixed shapes, and {counted(len(nodes), 'node')} had none.",
            "yellow",
        )
        say(f"  nodes  {_some([node.name for node in nodes], everything)}")
    if nodes and not report.free_inputs:
        say("  help:  the data or an unknown operator decide them; try `rewrite --cut-tail`")
    if report.free_inputs and report.cpu_nodes:
        pins = " ".join(f"--shape {_pin(name, dims)}" for name, dims in report.free_inputs.items())
        say(f"  help:  add {pins}, with your own sizes")


def _pin(name: str, dims: list[int | str]) -> str:
    letters = "NCHW" if len(dims) == 4 else ["N", *(f"D{axis}" for axis in range(1, len(dims)))]
    sizes = [
        str(d) if isinstance(d, int) else "1" if n == "N" else n
        for d, n in zip(dims, letters, strict=False)
    ]
    return shlex.quote(f"{name}={','.join(sizes) or 'SIZES'}")


def _some(names: Sequence[str], everything: bool) -> str:
    return some_names(names, len(names) if everything or len(names) <= _FEW + 1 else _FEW)


def _operators(ops: list[str]) -> str:
    runs = [(op, len(list(same))) for op, same in groupby(ops)]
    runs = runs if len(runs) <= 6 else list(Counter(ops).items())
    return ", ".join(op if count == 1 else f"{count} {op}" for op, count in runs)


def _change(before: list[str], after: list[str]) -> str:
    return f"{_operators(before)} -> {_operators(after) or 'no node'}" if before else ""


def _commonest(use: RuleUse) -> str:
    forms = Counter(_change(c.before, c.after) or c.node for c in use.changes)
    return forms.most_common(1)[0][0] + (" (and others)" if len(forms) > 1 else "")

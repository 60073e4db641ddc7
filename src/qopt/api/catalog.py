"""The calls that list and test rules and targets."""

from collections.abc import Iterable

from qopt.options import PathLike, listed
from qopt.reports import ExampleResult, RuleInfo, TargetInfo
from qopt.rewriter.passes import PASSES
from qopt.rewriter.selection import available_rules
from qopt.rewriter.selftest import run_examples
from qopt.rulelang.examples import prose
from qopt.rulelang.library import user_rules
from qopt.rulelang.rule import TARGET_KINDS
from qopt.targets.target import load_target, shipped_targets


def list_rules(
    target: PathLike | None = None, *, rules: PathLike | Iterable[PathLike] = ()
) -> list[RuleInfo]:
    """The rules and passes that `enable` and `disable` can name, then those of the target."""
    chosen = None if target is None else load_target(target)
    found = list(available_rules(chosen, user_rules(listed(rules))).values())
    judging = [rule for rule in (chosen.rules if chosen else ()) if rule.kind in TARGET_KINDS]
    described = [
        RuleInfo(
            name=r.name,
            kind=r.kind,
            summary=r.summary,
            doc=prose(r),
            file=r.path,
            line=r.line,
            text=r.text,
        )
        for r in found + judging
    ]
    passes = [
        RuleInfo(name=name, kind="pass" if always else "optional pass", summary=doc, doc=doc)
        for name, (always, doc) in PASSES.items()
    ]
    return described[: len(found)] + passes + described[len(found) :]


def check_rules(path: PathLike | None = None) -> list[ExampleResult]:
    """Run the examples of a rule file, a folder or a target; by default all that qopt ships."""
    return list(run_examples(path))


def list_targets() -> list[TargetInfo]:
    return [
        TargetInfo(
            name=target.name,
            description=target.description,
            basis=target.basis,
            default_sdk=target.sdk,
            default_soc=target.soc,
            sdks=list(target.sdks),
            socs=list(target.socs),
        )
        for target in map(load_target, shipped_targets())
    ]

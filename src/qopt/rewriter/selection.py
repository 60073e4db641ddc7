"""Decide which rules and passes a run uses, and in which role."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from qopt.errors import QoptError, unknown_name
from qopt.rewriter.passes import PASSES
from qopt.rulelang.library import shipped_rules
from qopt.rulelang.parser import check_unique
from qopt.rulelang.rule import REWRITE_KINDS, Rule
from qopt.targets.target import SETTINGS_FILE, Target


@dataclass(frozen=True)
class Selection:
    forced: list[Rule]
    simplify: list[Rule]
    legalize: list[Rule]
    prefer: list[Rule]
    passes: frozenset[str]


def available_rules(target: Target | None, own: Sequence[Rule]) -> dict[str, Rule]:
    """The user's rules come first, and so are tried first. One of theirs replaces its namesake."""
    added = [
        *own,
        *(rule for rule in (target.rules if target else ()) if rule.kind in REWRITE_KINDS),
    ]
    check_unique(added, PASSES)
    rules = {rule.name: rule for rule in added}
    return rules | {rule.name: rule for rule in shipped_rules() if rule.name not in rules}


def canonical_names(names: Collection[str], rules: dict[str, Rule]) -> list[str]:
    known = [*rules, *PASSES]
    spelled = [name if name in known else name.strip().replace("-", "_") for name in names]
    for name in spelled:
        if name not in known:
            raise unknown_name("rule", name, known, "`qopt rules list` shows them all")
    return spelled


def select(
    target: Target, rules: dict[str, Rule], enable: Collection[str], disable: Collection[str]
) -> Selection:
    for name in target.prefer:
        if name not in rules:
            error = unknown_name("rule", name, rules)
            raise QoptError(f"{target.folder / SETTINGS_FILE}: prefer: {error.message}", error.help)
    active = [rule for rule in rules.values() if rule.name not in disable]
    forced = [rule for rule in active if rule.name in enable]
    # Whoever passes a rule file wants its @prefer rules; the library's wait for a target's wish.
    wished = [rule for rule in active if rule.name in target.prefer or rule.is_users_preference]
    prefer = [rule for rule in wished if rule.kind != "approximate" and rule not in forced]
    always = {name for name, entry in PASSES.items() if entry.always or name in enable}
    return Selection(
        forced=forced,
        simplify=[rule for rule in active if rule.kind == "simplify" and rule not in forced],
        legalize=[rule for rule in active if rule.kind == "legalize" or rule in prefer],
        prefer=prefer,
        passes=frozenset(always - set(disable)),
    )

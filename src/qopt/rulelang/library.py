"""The rule files that ship with qopt, and a user's own beside them."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from qopt.errors import QoptError
from qopt.rulelang.parser import load_rules, rule_files_in
from qopt.rulelang.rule import REWRITE_KINDS, Rule

_COMMON = "common.rules"


def shipped_folder() -> Path:
    package = Path(__file__).parents[1]
    installed = package / "_rules"
    return installed if installed.is_dir() else package.parents[1] / "rules"


@cache
def common_names() -> dict[str, Any]:
    """The functions and constants that every rule file may use."""
    return load_rules([shipped_folder() / _COMMON], (), {}, built_in=True).shared


@cache
def shipped_rules() -> tuple[Rule, ...]:
    paths = [path for path in rule_files_in([shipped_folder()]) if path.name != _COMMON]
    return tuple(load_rules(paths, REWRITE_KINDS, common_names(), built_in=True).rules)


def user_rules(paths: Iterable[str | os.PathLike[str]]) -> list[Rule]:
    files = rule_files_in(paths)
    rules = load_rules(files, REWRITE_KINDS, common_names(), built_in=False).rules
    if files and not rules:
        raise QoptError(
            f"{files[0]} holds no rules", "a rule is a def under a kind such as @legalize"
        )
    return rules

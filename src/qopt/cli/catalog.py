"""The commands that show rules and targets."""

import sys
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import click

import qopt
from qopt.cli import options
from qopt.cli.command import Command
from qopt.cli.terminal import counted, say, say_json, table
from qopt.errors import unknown_name
from qopt.reports import REPORT_VERSION

_with_target = click.option("--target", "-t", metavar="T", help="Include this target's own rules.")


def _list_json(key: str, entries: Iterable[Any], **fields: Any) -> None:
    say_json({"version": REPORT_VERSION, **fields, key: list(map(asdict, entries))})


@click.group()
def rules() -> None:
    """List, show and test rewrite rules."""


@rules.command("list", cls=Command)
@_with_target
@options.rule_files
@options.as_json
def list_rules(target: str | None, rules: tuple[str, ...], as_json: bool) -> None:
    """List the rules and passes.

    \b
    Example:
      qopt rules list --target tidl
    """
    found = qopt.list_rules(target, rules=rules)
    if as_json:
        _list_json("rules", found)
    else:
        table([(rule.name, rule.kind, rule.summary) for rule in found])


@rules.command(cls=Command)
@click.argument("name")
@_with_target
@options.rule_files
@options.as_json
def show(name: str, target: str | None, rules: tuple[str, ...], as_json: bool) -> None:
    """Show a rule as it is written, with its examples.

    \b
    Example:
      qopt rules show slice_per_axis
    """
    targets = [target] if target else [entry.name for entry in qopt.list_targets()]
    known = dict.fromkeys(rule for t in targets for rule in qopt.list_rules(t, rules=rules))
    found = [rule for rule in known if rule.name in (name, name.replace("-", "_"))]
    if not found:
        raise unknown_name(
            "rule", name, (rule.name for rule in known), "`qopt rules list` shows them all"
        )
    if as_json:
        _list_json("rules", found)
        return
    for rule in found:
        say(
            f"# {rule.file}:{rule.line}" if rule.file else f"# {rule.name}: {rule.kind}",
            "bright_black",
        )
        say(rule.text or rule.doc)


@rules.command(cls=Command)
@click.argument("path", required=False)
@options.as_json
def test(path: str | None, as_json: bool) -> None:
    """Run rules' examples against onnxruntime: those in PATH, or all of qopt's.

    It exits with 1 if an example fails.

    \b
    Example:
      qopt rules test my.rules
    """
    results = qopt.check_rules(path)
    failed = [result for result in results if result.problem]
    if as_json:
        _list_json("examples", results, ok=not failed)
    else:
        for result in failed:
            say(f"{result.file}:{result.line}: {result.rule}: {result.problem}", "red")
        held = len(results) - len(failed)
        count = len({(result.file, result.rule) for result in results})
        say(
            f"Tested {counted(count, 'rule')}: {counted(held, 'example')} passed, {len(failed)} "
            "failed."
        )
    sys.exit(1 if failed else 0)


@click.command(cls=Command)
@options.as_json
def targets(as_json: bool) -> None:
    """List the targets, with their SDKs, chips and arithmetic.

    \b
    Example:
      qopt targets
    """
    from qopt.targets.target import load_target  # it loads onnx, which --help does without

    found = qopt.list_targets()
    if as_json:
        _list_json("targets", found)
        return
    for target in found:
        say(f"{target.name}: {target.description}", "cyan")
        for flag, choices, default in (
            ("--sdk", target.sdks, target.default_sdk),
            ("--soc", target.socs, target.default_soc),
        ):
            if choices:
                marked = (f"{c} (default)" if c == default else c for c in choices)
                say(f"  {flag}  {', '.join(marked)}")
        say(f"  It is simulated with --arithmetic {load_target(target.name).scheme.arithmetic}.")
        say(f"  What it accepts is judged by {target.basis}.")

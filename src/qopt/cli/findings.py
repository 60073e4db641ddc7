"""Print the findings and the tables of layers that `analyze` and `traces` give."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qopt.cli.terminal import paragraph, say, table

if TYPE_CHECKING:
    from qopt.analysis.reports import Finding

ROWS_SHOWN = 8
_FINDINGS_SHOWN = 5
_EXACT_DB = 150


def show_findings(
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


def decibels(value: float | None) -> str:
    if value is None:
        return ""
    return "exact" if value >= _EXACT_DB else "lost" if value <= -_EXACT_DB else f"{value:.1f}"


def percent(value: float | None) -> str:
    return "" if not value else "<0.1%" if value < 0.001 else f"{value:.1%}"


def filled_table(rows: list[tuple[str, ...]]) -> None:
    """Without the columns that are empty."""
    used = [column for column in zip(*rows, strict=True) if any(column[1:])]
    table(list(zip(*used, strict=True)))

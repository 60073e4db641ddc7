"""Write docs/rules/ from the rules' own docstrings: `make docs`."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import qopt

FOLDER = Path(__file__).parent / "rules"
NOTICE = "<!-- Written by `make docs` from the rules' docstrings. Change those, not this page. -->"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("*", "\\*")


def _page(title: str, intro: str, rules: list) -> Iterator[str]:
    yield f"{NOTICE}\n\n# {title}\n\n{intro} `qopt rules show NAME` prints one with its examples."
    for file, group in groupby(rules, key=lambda rule: rule.file):
        yield f"\n## {Path(file).name if file else 'Passes'}\n"
        yield "| Name | Kind | What it does |\n|---|---|---|"
        yield from (f"| `{rule.name}` | {rule.kind} | {_cell(rule.doc)} |" for rule in group)


def pages() -> dict[Path, str]:
    library = qopt.list_rules()
    intro = "The rules and passes that `--enable` and `--disable` can name."
    found = {FOLDER / "library.md": _page("Rule library", intro, library)}
    for target in qopt.list_targets():
        own = [rule for rule in qopt.list_rules(target.name) if rule not in library]
        intro = f"What `{target.name}` accepts and warns of, judged by {target.basis}."
        found[FOLDER / f"{target.name}.md"] = _page(f"Rules of {target.name}", intro, own)
    return {path: "\n".join(lines) + "\n" for path, lines in found.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")

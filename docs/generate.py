"""Write the generated pages, from the rules' docstrings and the commands' help: `make docs`."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import click

import qopt
from qopt.cli import main
from qopt.cli.command import SECTIONS, section_of

FOLDER = Path(__file__).parent / "rules"
NOTICE = "<!-- Written by `make docs` from the rules' docstrings. Change those, not this page. -->"
COMMANDS = """\
<!-- Written by `make docs` from the help in src/qopt/cli/. Change that, not this page. -->

# Commands and options

`qopt COMMAND --help` shows one command's options, with an example. Each command is also
[a Python call](python.md). [Errors, files and limits](limits.md) explains the exit statuses.

To complete commands, options and names with the Tab key, add
`eval "$(_QOPT_COMPLETE=bash_source qopt)"` to your shell's start-up file. For zsh write
`zsh_source`, and for fish `_QOPT_COMPLETE=fish_source qopt | source`.

| Command | What it does |
|---|---|"""


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("*", "\\*")


def _page(title: str, intro: str, rules: list) -> Iterator[str]:
    yield f"{NOTICE}\n\n# {title}\n\n{intro} `qopt rules show NAME` prints one with its examples."
    for file, group in groupby(rules, key=lambda rule: rule.file):
        yield f"\n## {Path(file).name if file else 'Passes'}\n"
        yield "| Name | Kind | What it does |\n|---|---|---|"
        yield from (f"| `{rule.name}` | {rule.kind} | {_cell(rule.doc)} |" for rule in group)


def _commands(group: click.Group, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from _commands(command, f"{name} ")
        else:
            yield prefix + name, command


def _command_page() -> Iterator[str]:
    yield COMMANDS
    commands = dict(_commands(main))
    takers: dict[tuple[str, str, str], list[str]] = {}
    for name, command in commands.items():
        context = click.Context(command, **command.context_settings)
        usage = " ".join([name, *command.collect_usage_pieces(context)[1:]])
        summary = command.help.partition("\b")[0]  # without the example
        yield f"| `qopt {usage}` | {_cell(summary)} |"
        for option in (p for p in command.params if isinstance(p, click.Option)):
            row = section_of(option), *option.get_help_record(context)
            takers.setdefault(row, []).append(name)
    flags = [flag for _, flag, _ in takers]
    rows = sorted(takers, key=lambda row: flags.index(row[1]))  # a flag's meanings stay together
    for section in SECTIONS:
        yield f"\n## {section}\n\n| Option | Meaning | Commands |\n|---|---|---|"
        for row in (row for row in rows if row[0] == section):
            names = "all" if len(takers[row]) == len(commands) else ", ".join(takers[row])
            yield f"| `{row[1]}` | {_cell(row[2])} | {names} |"


def pages() -> dict[Path, str]:
    library = qopt.list_rules()
    intro = "The rules and passes that `--enable` and `--disable` can name."
    found = {FOLDER / "library.md": _page("Rule library", intro, library)}
    found[FOLDER.with_name("commands.md")] = _command_page()
    for target in qopt.list_targets():
        own = [rule for rule in qopt.list_rules(target.name) if rule not in library]
        intro = f"What `{target.name}` accepts and warns of, judged by {target.basis}."
        found[FOLDER / f"{target.name}.md"] = _page(f"Rules of {target.name}", intro, own)
    return {path: "\n".join(lines) + "\n" for path, lines in found.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")

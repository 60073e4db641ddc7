"""What every command has: `--recipe`, and a `--help` that groups the options."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from qopt.cli.terminal import say
from qopt.errors import QoptError, some_names
from qopt.files import ARCHIVE, MODEL, refuse_another_kind, refuse_to_replace

_GROUPS = {
    "Chip": "target sdk soc arithmetic",
    "Inputs": "shapes data mean std swap_rb resize ranges",
    "Task and score": "labels keep task class_names anchors",
    "Quantizing": "precision effort method max_16bit min_sqnr decode_on_npu stats save_stats "
    "chosen_16bit chosen_weights",
    "Rewrite rules": "enable disable rules unshare",
    "Editing the model": "start end cut_tail tail fold_preprocessing nhwc uint8 float32 "
    "int32_inputs two_bytes opset",
    "Detectors": "nms score_threshold iou_threshold max_detections",
    "For one vendor's tools": "compiler har alls images weights deny",
    "Checks": "verify strict analysis sensitivity",
    "Results": "output tensors layers trace trace_format everything html as_json",
}
_GROUP_OF = {name: title for title, names in _GROUPS.items() for name in names.split()}
_OTHERS = "Other options"
SECTIONS = (*_GROUPS, _OTHERS)
_MOST_UNGROUPED = 8
_RESULTS = {"out": MODEL, "tail": MODEL, "output": ARCHIVE, "save_stats": ARCHIVE}
_DESTINATIONS = (*_RESULTS, "html", "report")
_CHOICE = ("chosen_16bit", "chosen_weights")
_STEERING = ("precision", "effort", "max_16bit", "min_sqnr")  # a recorded choice would undo them


class Command(click.Command):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # Not only inherited: click keeps the help option of the first context that it sees.
        self.context_settings["help_option_names"] = ["-h", "--help"]
        recipe = click.Option(
            ["--recipe"],
            metavar="PATH",
            is_eager=True,
            callback=_read_recipe,
            help="Take options from this TOML file. A flag wins over the file.",
        )
        self.params.append(recipe)

    def invoke(self, ctx: click.Context) -> Any:
        if (recipe := ctx.params.pop("recipe")) is not None:
            _protect(Path(recipe), ctx)
            _let_flags_steer(ctx)
        if self.name != "export":  # which reads its --tail
            _check_kinds(ctx.params)
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [p for p in self.get_params(ctx) if isinstance(p, click.Option)]
        if len(options) <= _MOST_UNGROUPED:
            return super().format_options(ctx, formatter)
        for title in SECTIONS:
            own = (o for o in options if section_of(o) == title)
            if rows := [row for option in own if (row := option.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(rows)


def section_of(option: click.Option) -> str:
    return _GROUP_OF.get(str(option.name), _OTHERS)


def _read_recipe(ctx: click.Context, _: click.Parameter, path: str | None) -> str | None:
    if path is None or ctx.resilient_parsing:
        return None
    from qopt.cli.recipes import Recipe  # --help does without TOML

    program = ctx.find_root().command
    assert isinstance(program, click.Group)
    recipe = Recipe(Path(path), ctx.command, program)
    if recipe.unused:
        unused = some_names(recipe.unused, len(recipe.unused))
        say(f"note: {ctx.command.name} does not use {unused} of {path}", "yellow", err=True)
    ctx.default_map = recipe.values
    return path


def _protect(recipe: Path, ctx: click.Context) -> None:
    for destination in filter(None, map(ctx.params.get, _DESTINATIONS)):
        refuse_to_replace(Path(destination), [recipe])
    is_replaced = ctx.command.name in ("convert", "export")
    if is_replaced and recipe.resolve().is_relative_to(Path(ctx.params["folder"]).resolve()):
        raise QoptError(
            f"{recipe} is read, and lies in the folder to be written", "give a new or empty folder"
        )


def _check_kinds(arguments: dict[str, Any]) -> None:
    for name, kind in _RESULTS.items():
        # For a path that another argument names too, the command has a more exact message.
        if (path := arguments.get(name)) and list(arguments.values()).count(path) == 1:
            refuse_another_kind(Path(path), kind)


def _let_flags_steer(ctx: click.Context) -> None:
    source = ctx.get_parameter_source
    flags = [name for name in _STEERING if source(name) is ParameterSource.COMMANDLINE]
    recorded = [name for name in _CHOICE if source(name) is ParameterSource.DEFAULT_MAP]
    if flags and recorded:
        for name in recorded:
            del ctx.params[name]
        flag = "--" + flags[0].replace("_", "-")
        say(f"note: {flag} is given, so the recipe's chosen-* keys are not used", err=True)

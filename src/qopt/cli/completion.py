"""What the shell offers at Tab. click completes commands and options, and this their values."""

from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem

import qopt

_PATH_WORDS = ("PATH", "DIR", "OUT", "REPORT")


class _Names(click.types.StringParamType):
    """Offers these names, but leaves it to the API to explain a wrong one."""

    def __init__(self, names: Callable[[], Iterable[str]]) -> None:
        self._names = names

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        names = dict.fromkeys(self._names())
        return [CompletionItem(n) for n in names if n.lower().startswith(incomplete.lower())]


def _arithmetics() -> Iterable[str]:
    from qopt.targets.scheme import ARITHMETICS  # it loads onnx, which --help does without

    return ARITHMETICS


_RULES = _Names(lambda: (rule.name for rule in qopt.list_rules()))
_BY_PARAMETER = {
    "arithmetic": _Names(_arithmetics),
    "disable": _RULES,
    "enable": _RULES,
    "name": _RULES,
    "sdk": _Names(lambda: (sdk for target in qopt.list_targets() for sdk in target.sdks)),
    "soc": _Names(lambda: (soc for target in qopt.list_targets() for soc in target.socs)),
    "target": _Names(lambda: (target.name for target in qopt.list_targets())),
}


def add_completion(command: click.Command) -> None:
    for parameter in (p for p in command.params if p.type is click.STRING):
        is_path = any(word in (parameter.metavar or "") for word in _PATH_WORDS)
        if parameter.name in _BY_PARAMETER:
            parameter.type = _BY_PARAMETER[parameter.name]
        elif is_path or isinstance(parameter, click.Argument):
            parameter.type = click.Path(readable=False)
    for inner in command.commands.values() if isinstance(command, click.Group) else ():
        add_completion(inner)

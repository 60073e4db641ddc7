"""The `qopt` command: arguments in, one call of the API, a report out."""

import atexit
import gc
import inspect
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import qopt
from qopt.cli.analyze import analyze
from qopt.cli.bench import bench
from qopt.cli.catalog import rules, targets
from qopt.cli.completion import add_completion
from qopt.cli.confirm import confirm
from qopt.cli.convert import convert
from qopt.cli.evaluate import evaluate
from qopt.cli.export import export, finish
from qopt.cli.models import check, rewrite, verify
from qopt.cli.quantize import quantize
from qopt.cli.signals import Terminated, terminating_cleanly
from qopt.cli.simulate import simulate
from qopt.cli.terminal import say, say_error
from qopt.cli.traces import traces
from qopt.errors import QoptError, unknown_name

BAD_INPUT = 2
_BY_SIGNAL = 128  # plus its number, as shells report it


class _Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with terminating_cleanly():
                return super().invoke(ctx)
        except QoptError as error:
            say_error(error.message, error.help)
        except MemoryError:
            say_error("qopt ran out of memory", "close other programs, or use a smaller --shape")
        except BrokenPipeError:
            raise  # the reader has seen enough, and click leaves quietly
        except OSError as error:  # what no step expected, such as a full disk under stdout
            place = f"{error.filename}: " if error.filename else ""
            say_error(f"{place}{error.strerror or error}", "check the paths and the free space")
        except KeyboardInterrupt as stop:
            with suppress(OSError):  # after SIGHUP there is no terminal
                say("interrupted", err=True)
            ctx.exit(_BY_SIGNAL + (stop.number if isinstance(stop, Terminated) else signal.SIGINT))
        ctx.exit(BAD_INPUT)


@click.group(
    cls=_Program,
    commands=[
        check,
        rewrite,
        verify,
        quantize,
        evaluate,
        simulate,
        analyze,
        traces,
        export,
        convert,
        finish,
        confirm,
        rules,
        targets,
        bench,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="qopt-npu")
def main() -> None:
    """Take an ONNX model to an edge NPU, and keep its accuracy.

    Start with `convert`, which does every step, and score its result with `evaluate`.

    \b
    Example:
      qopt targets
      qopt convert model.onnx out/ --target hailo --data photos/ --std 255
      qopt evaluate model.onnx out/ --data val/ --labels labels/

    The exit status is 0 on success, 1 if the result failed a check, and 2 for bad input.
    """
    atexit.register(gc.freeze)  # or Python walks all objects several times before it exits


add_completion(main)


def read_recipe(path: str | os.PathLike[str], command: str = "convert") -> dict[str, Any]:
    """A recipe's options, as keyword arguments for the Python call of this command.

    Those that only the command line has, such as `json` and `html`, are left out.
    """
    from qopt.cli.recipes import Recipe

    if command not in (calls := main.commands.keys() & qopt.__all__):
        raise unknown_name("command", command, calls)
    chosen = main.commands[command]
    values, context = Recipe(Path(path), chosen, main).values, click.Context(chosen)
    wanted = values.keys() & inspect.signature(getattr(qopt, command)).parameters
    try:
        options = (option for option in chosen.params if option.name in wanted)
        return {str(o.name): o.process_value(context, values[str(o.name)]) for o in options}
    except click.BadParameter as error:
        raise QoptError(f"{path}: {error.format_message()}", "fix that value") from None

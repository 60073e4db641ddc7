"""The commands that take a model."""

import sys
from pathlib import Path
from typing import Any

import click

import qopt
from qopt.cli import options, pages, render
from qopt.cli.command import Command
from qopt.cli.export import check_script
from qopt.cli.progress import showing_progress
from qopt.cli.terminal import say, say_json
from qopt.files import refuse_to_lose, refuse_to_replace

NO = 1


@click.command(cls=Command)
@click.argument("model", required=False)
@options.target
@options.shape
@click.option("--compiler", is_flag=True, help="Also ask the vendor's own compiler.")
@click.option("--har", metavar="PATH", help="Take layer names from the vendor's .har or .hn file.")
@click.option(
    "--alls", metavar="FILE", help="Look for known mistakes in this model script instead."
)
@click.option(
    "--images",
    metavar="N",
    help="With --alls: the calibration images, as a count, a folder or a .npy file.",
)
@click.option(
    "--all", "everything", is_flag=True, help="List every node, not a few for each cause."
)
@pages.option
@options.as_json
def check(
    alls: str | None,
    images: str | None,
    as_json: bool,
    everything: bool,
    html: str | None,
    **arguments: Any,
) -> None:
    """Say which nodes the NPU rejects, and why.

    It changes nothing. It exits with 1 if a node is rejected, if the SDK cannot read the model, or
    if the script of --alls has an error or a warning.

    \b
    Example:
      qopt check model.onnx --target tidl --soc AM62A --sdk 10.1
    """
    if alls is not None:
        if html is not None or arguments["compiler"]:
            raise qopt.QoptError("--alls reads only a script", "leave out --html and --compiler")
        return check_script(alls, images, as_json, arguments)
    if images is not None:
        raise qopt.QoptError("--images is for a model script", "add --alls FILE")
    if arguments["model"] is None:
        raise click.MissingParameter(param_type="argument", param_hint="'MODEL'")
    pages.check(html, arguments["model"], arguments["har"])
    report = qopt.check(**arguments)
    pages.write(html, report)
    if as_json:
        say_json(report.to_dict())
    else:
        render.check(report, everything)
        pages.announce(html)
    sys.exit(0 if report.ok else NO)


@click.command(cls=Command)
@click.argument("model", metavar="IN")
@click.argument("out")
@options.target
@options.shape
@click.option(
    "--enable",
    multiple=True,
    callback=options.names,
    metavar="RULE",
    help="Apply this rule wherever it matches, even if the NPU does not need it.",
)
@click.option(
    "--disable",
    multiple=True,
    callback=options.names,
    metavar="RULE",
    help="Never apply this rule. The model remembers that, until you --enable it.",
)
@options.rule_files
@click.option(
    "--unshare", multiple=True, metavar="NODE", help="Give each consumer its own copy of this node."
)
@click.option(
    "--start", multiple=True, metavar="NAME", help="Begin the model at this tensor or node."
)
@click.option("--end", multiple=True, metavar="NAME", help="End the model at this tensor or node.")
@click.option(
    "--cut-tail",
    is_flag=True,
    help="Cut off the last nodes that the NPU rejects, as a second model for the host.",
)
@click.option(
    "--tail", metavar="PATH", help="Write the part that is cut off here.  [default: OUT.tail.onnx]"
)
@options.data
@click.option(
    "--fold-preprocessing", is_flag=True, help="Move --mean, --std and --swap-rb into the model."
)
@click.option("--nhwc", is_flag=True, help="With --fold-preprocessing: take images channels last.")
@click.option("--uint8", is_flag=True, help="With --fold-preprocessing: take images as bytes.")
@click.option("--float32", is_flag=True, help="Convert a float16 or float64 model to float32.")
@click.option("--int32-inputs", is_flag=True, help="Make int64 inputs take int32.")
@click.option(
    "--two-bytes",
    multiple=True,
    metavar="INPUT",
    help="Make this input take each 16-bit pixel as two bytes.",
)
@click.option("--opset", type=int, metavar="N", help="Write the model in this opset.")
@options.switch_off("verify", "Do not compare the result with the original.")
@click.option("--strict", is_flag=True, help="Exit with 1 if nodes are left off the NPU.")
@click.option("--all", "everything", is_flag=True, help="List every change and every node left.")
@pages.option
@options.as_json
def rewrite(
    out: str,
    tail: str | None,
    strict: bool,
    everything: bool,
    html: str | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Replace the nodes that the NPU rejects with equivalent ones.

    It compares the result with IN, and writes it to OUT. It exits with 1 if it changed the model
    and could not verify the result.

    \b
    Example:
      qopt rewrite in.onnx out.onnx --target tidl --shape images=1,3,640,640
    """
    if tail and not (arguments["end"] or arguments["cut_tail"]):
        raise qopt.QoptError("--tail names a file, but nothing is cut", "add --end or --cut-tail")
    _check_destinations(out, tail, arguments)
    pages.check(html, arguments["model"], out, tail, arguments["data"], *arguments["rules"])
    with showing_progress() as progress:
        progress("rewriting" + " and verifying" * arguments["verify"], 0, 1)
        result = qopt.rewrite(**arguments)
    written = result.save(out, tail)
    pages.write(html, result.report)
    if as_json:
        say_json(result.report.to_dict() | {"files": list(map(str, written))})
    else:
        render.rewrite(result.report, everything)
        say("wrote " + " and, for the host, ".join(map(str, written)))
        pages.announce(html)
    render.rewrite_alarms(result.report)
    render.stray_tail(out)
    sys.exit(NO if result.report.unverified_changes or (strict and not result.report.ok) else 0)


def _check_destinations(out: str, tail: str | None, arguments: dict[str, Any]) -> None:
    from qopt.graph.tails import tail_path  # these load onnx, which --help does without
    from qopt.sources import check_destinations, rule_files

    model, rules = arguments["model"], rule_files(arguments["rules"], None)
    check_destinations([out], model, arguments["data"], *rules)
    if arguments["end"] or arguments["cut_tail"]:
        beside = Path(tail) if tail else tail_path(Path(out))
        check_destinations([out, beside], model, arguments["data"], *rules)
        refuse_to_replace(beside, [Path(model)])
    if any(arguments[edit] for edit in ("start", "end", "fold_preprocessing", "two_bytes")):
        refuse_to_lose(Path(out), [Path(model)], "is cut or edited")


@click.command(cls=Command)
@click.argument("a")
@click.argument("b")
@options.shape
@options.data
@options.as_json
def verify(as_json: bool, **arguments: Any) -> None:
    """Say whether model B gives the same results as model A.

    Both run in onnxruntime. It exits with 1 if they differ, and with 2 if A cannot run.

    \b
    Example:
      qopt verify in.onnx out.onnx --data photos/ --mean imagenet --std imagenet
    """
    report = qopt.verify(**arguments)
    if as_json:
        say_json(report.to_dict())
    if report.status == "unverified":
        raise qopt.QoptError(
            f"nothing was verified: {report.notes[0]}", "A must run in onnxruntime"
        )
    if not as_json:
        render.verification(report, with_outputs=True)
    sys.exit(0 if report.ok else NO)

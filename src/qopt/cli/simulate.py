"""`qopt simulate`."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import qopt
from qopt.cli import options
from qopt.cli.command import Command
from qopt.cli.progress import showing_progress
from qopt.cli.terminal import counted, say, say_json, table

if TYPE_CHECKING:
    from qopt.sim.reports import Measurement, SimulatedLayer, SimulateReport

_NOT_INTEGER = ("sums", "float")
_PATHS = ("path A", "path B")
_EXAMPLES = 3


@click.command(cls=Command)
@click.argument("model", metavar="QDQ")
@options.required_data
@click.option("--output", "-o", metavar="OUT.npz", help="Write the model's outputs here.")
@options.arithmetic
@click.option("--sdk", metavar="VERSION", help="The SDK or firmware, if the arithmetic needs it.")
@click.option("--soc", metavar="NAME", help="The chip, if the arithmetic needs it.")
@options.shape
@click.option(
    "--tensor", "tensors", multiple=True, metavar="NAME", help="Also write and measure this tensor."
)
@click.option("--layers", is_flag=True, help="List every layer, with its saturation and headroom.")
@click.option("--trace", metavar="DIR", help="Write every tensor of the first input here.")
@click.option(
    "--trace-format",
    default="qopt",
    metavar="F",
    help="The file layout of --trace: qopt, or the --arithmetic's name for its vendor's.  "
    "[default: qopt]",
)
@click.option(
    "--threads",
    default=1,
    metavar="N",
    help="The number of threads; it changes no integer.  [default: 1]",
)
@options.as_json
def simulate(as_json: bool, **arguments: Any) -> None:
    """Run a quantized model in a chip's integer arithmetic.

    \b
    Example:
      qopt simulate qdq.onnx --data photos/ --mean imagenet --std imagenet --output out.npz
    """
    with showing_progress() as progress:
        report = qopt.simulate(progress=partial(progress, "simulated"), **arguments)
    for note in report.notes:
        say(f"note: {note}", "yellow", err=True)
    if as_json:
        say_json(report.to_dict())
        return
    _summary(report)
    if report.measurements:
        _measurements(report)
    if arguments["output"] is not None:
        say(f"wrote {arguments['output']}")
    if arguments["trace"] is not None:
        say(f"wrote the trace of the first input to {arguments['trace']}")


def _summary(report: SimulateReport) -> None:
    chip = f" (SDK {report.sdk}, {report.soc})" if report.soc else ""
    say(f"Ran {counted(report.inputs, 'input')} in {report.arithmetic} arithmetic{chip}.")
    floats = [layer for layer in report.layers if layer.form in _NOT_INTEGER]
    remarks = any(note not in _PATHS for layer in report.layers for note in layer.notes)
    say(f"  {'Unless noted below, it' if remarks else 'It'} is bit-exact with {report.exact_with}.")
    paths = Counter(note for layer in report.layers for note in layer.notes if note in _PATHS)
    count = counted(len(report.layers), "layer")
    say(f"  {len(report.layers) - len(floats):,} of {count} ran in integers.")
    if paths:
        shifting, multiplying = (paths[path] for path in _PATHS)
        say(
            f"  {shifting:,} rescale by a shift (path A), and {multiplying:,} by a multiplier "
            "(path B)."
        )
    _grouped("These layers ran in float", floats, "yellow")
    integers = [layer for layer in report.layers if layer.form not in _NOT_INTEGER]
    _grouped("These layers ran in integers, with a remark", integers, None)


def _grouped(title: str, layers: list[SimulatedLayer], colour: str | None) -> None:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for layer in layers:
        for note in (note for note in layer.notes if note not in _PATHS):
            groups[layer.ops[0], note].append(layer.name)
    if groups:
        say(f"\n{title}:", colour)
    for (op, note), names in groups.items():
        more = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
        say(f"  {op}: {note}\n    {', '.join(names[:_EXAMPLES])}{more}")


def _measurements(report: SimulateReport) -> None:
    measured = {measurement.name: measurement for measurement in report.measurements}
    rows: list[tuple[str, ...]] = [
        ("tensor", "layer", "form", "type", "scale", "zero", "saturated", "headroom")
    ]
    # Of a float tensor and the codes that it becomes, only the codes are measured.
    for layer in {layer.name: layer for layer in report.layers}.values():
        if layer.name in measured:
            path = [note[-1] for note in layer.notes if note in _PATHS]
            coding = (
                ("", "") if layer.scale is None else (f"{layer.scale:.4g}", str(layer.zero_point))
            )
            names = layer.name, "+".join(layer.ops), " ".join([layer.form, *path]), layer.dtype
            rows.append((*names, *coding, *_losses(measured[layer.name])))
    say()
    table(rows)
    say(
        "  `saturated` counts the values that were clipped, and `headroom` the accumulator's free "
        "bits."
    )
    say()


def _losses(measured: Measurement) -> tuple[str, str]:
    count = measured.saturated_low + measured.saturated_high
    share = count / measured.values
    shown = "<0.01%" if share < 1e-4 else f"{share:.2%}"
    saturated = f"{count:,} ({shown})" if count else ""
    if measured.headroom is None:
        return saturated, ""
    return saturated, "overflowed" if measured.headroom < 0 else f"{measured.headroom:.1f} bits"

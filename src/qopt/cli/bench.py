"""`qopt bench`."""

import statistics
from typing import TYPE_CHECKING

import click

from qopt.cli import options
from qopt.cli.command import Command
from qopt.cli.terminal import say, say_json, table

if TYPE_CHECKING:
    from qopt.bench import Report


@click.command(cls=Command)
@click.option("--peers", is_flag=True, help="Also time LiteRT and OpenVINO (the `peers` extra).")
@click.option(
    "--threads",
    type=click.IntRange(1, 256),
    multiple=True,
    default=(1, 2),
    metavar="N",
    help="Thread count; may be repeated.  [default: 1 and 2]",
)
@click.option("--only", default="", metavar="TEXT", help="Only layers whose name contains TEXT.")
@options.as_json
def bench(peers: bool, threads: tuple[int, ...], only: str, as_json: bool) -> None:
    """Time the fixed-point kernels beside onnxruntime.

    \b
    Example:
      qopt bench --peers --threads 1 --only depthwise
    """
    from qopt.bench import run_bench

    report = run_bench(
        peers=peers, threads=threads, only=only, progress=lambda text: say(text, err=True)
    )
    if as_json:
        say_json(report.to_json())
    else:
        _summary(report)


def _summary(report: "Report") -> None:
    peers = list(report.peer_versions)
    cells = [["layer", "bits", "threads", "qopt", *peers, "ratio"]]
    for row in report.results:
        rates = [
            f"{'*' if row.wrong[peer] else ''}{row.peers[peer]:.1f}" if peer in row.peers else "-"
            for peer in peers
        ]
        ratio = f"{row.ratio:.2f}" if row.ratio else "-"
        cells.append([row.name, str(row.bits), str(row.threads), f"{row.rate:.1f}", *rates, ratio])
    versions = ", ".join(f"{peer} {version}" for peer, version in report.peer_versions.items())
    say(f"{report.cpu}, back end {report.backend}; {versions}\n")
    table(cells, right=True)
    say("\nBest GMAC/s, or Gelem/s for the table. The ratio is qopt over the fastest right peer.")
    say("qopt's outputs all equal an exact NumPy model.")
    if any(share for row in report.results for share in row.wrong.values()):
        say("* Some of this peer's outputs are more than one step from the exact result.")
    for bits in (8, 16):
        if mean := report.geometric_mean(bits):
            lowest = min(report.ratios(bits))
            say(f"{bits} bits: geometric mean ratio {mean:.2f}, lowest {lowest:.2f}")
    rows = [row for row in report.results if row.bits == 8]
    ratios = [row.rate / row.fastest for row in rows if row.fastest]
    if ratios != report.ratios(8):
        mean, lowest = statistics.geometric_mean(ratios), min(ratios)
        say(f"8 bits, if wrong results count too: geometric mean {mean:.2f}, lowest {lowest:.2f}")

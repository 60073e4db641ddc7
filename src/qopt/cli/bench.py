"""`qopt bench`."""

import json
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from qopt.bench import Report


@click.command()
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
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def bench(peers: bool, threads: tuple[int, ...], only: str, as_json: bool) -> None:
    """Time the fixed-point kernels beside onnxruntime.

    \b
    Example:
      qopt bench --peers --threads 1 --only depthwise
    """
    from qopt.bench import run_bench

    report = run_bench(
        peers=peers, threads=threads, only=only, progress=lambda text: click.echo(text, err=True)
    )
    click.echo(json.dumps(report.to_json(), indent=2) if as_json else _table(report))


def _table(report: "Report") -> str:
    peers = list(report.peer_versions)
    cells = [["layer", "bits", "threads", "qopt", *(f"{peer} " for peer in peers), "ratio"]]
    for row in report.results:
        rates = [
            f"{row.peers[peer]:.1f}{'*' if row.wrong[peer] else ' '}" if peer in row.peers else "- "
            for peer in peers
        ]
        ratio = f"{row.ratio:.2f}" if row.ratio else "-"
        cells.append([row.name, str(row.bits), str(row.threads), f"{row.rate:.1f}", *rates, ratio])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    versions = ", ".join(f"{peer} {version}" for peer, version in report.peer_versions.items())
    lines = [f"{report.cpu}, back end {report.backend}; {versions}", ""]
    for name, *numbers in cells:
        lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]))
    lines += [
        "",
        "Best GMAC/s, or Gelem/s for the table. The ratio is qopt over the fastest peer.",
        "qopt's outputs all equal an exact NumPy model.",
    ]
    if any(share for row in report.results for share in row.wrong.values()):
        lines.append("* Some of this peer's outputs are more than one step from the exact result.")
    for bits in (8, 16):
        if mean := report.geometric_mean(bits):
            lowest = min(report.ratios(bits))
            lines.append(f"{bits} bits: geometric mean ratio {mean:.2f}, lowest {lowest:.2f}")
    return "\n".join(lines)

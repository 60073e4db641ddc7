"""Show the estimate of the chip's time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qopt.cli.terminal import paragraph, say, table

if TYPE_CHECKING:
    from qopt.reports import LayerSpeed, SpeedEstimate

_SLOWEST = 3


def show_speed(speed: SpeedEstimate) -> None:
    has_16_bits = any(max(x.activation_bits, x.weight_bits) > 8 for x in speed.layers)
    if speed.milliseconds:
        fastest, slowest = (f"{float(f'{1000 / end:.3g}'):,g}" for end in speed.milliseconds)
        say(
            f"The NPU should take {_range(speed.milliseconds)} for a frame "
            f"({slowest} to {fastest} frames per second)."
        )
        paragraph(f"  That is an estimate, fitted to {speed.basis}.", 2)
    else:
        say(f"qopt does not estimate the frame rate, since {speed.why_no_time}.")
    if has_16_bits:
        at_8_bits = speed.milliseconds_at_8_bits
        say(
            f"  With its 16-bit layers it should take {speed.relative_cost:.2f} times as long as "
            "in 8 bits" + (f" ({_range(at_8_bits)})." if at_8_bits else ".")
        )
    say("  These layers should take the largest shares of the time:")
    slow = sorted(speed.layers, key=lambda layer: -layer.share)[:_SLOWEST]
    table([_row(layer) for layer in slow if layer.share], indent=4)


def _row(layer: LayerSpeed) -> list[str]:
    time = _range(layer.milliseconds) if layer.milliseconds else ""
    return [layer.name, layer.kind, f"{layer.activation_bits}-bit", f"{layer.share:.0%}", time]


def _range(milliseconds: list[float]) -> str:
    return " to ".join(f"{end:,g}" for end in milliseconds) + " ms"

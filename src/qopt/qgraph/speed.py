"""Estimate how long the chip takes for each layer of a model, from the target's constants."""

from collections.abc import Callable
from dataclasses import dataclass

from qopt.graph.core import Node, Value
from qopt.graph.cost import elements, macs
from qopt.graph.traits import CONVOLUTIONS, PRODUCTS, RESHAPES
from qopt.qgraph.graph import QuantizedGraph
from qopt.qgraph.layers import FusedLayer, fused_layers
from qopt.reports import LayerSpeed, SpeedEstimate
from qopt.targets.speed import LayerWork, Speed, layer_seconds
from qopt.targets.target import Target


@dataclass(frozen=True)
class LayerTime:
    layer: FusedLayer
    activation_bits: int
    weight_bits: int
    seconds: float
    seconds_at_8_bits: float


def layer_work(layer: FusedLayer) -> LayerWork:
    first = layer.nodes[0]
    if all(node.kind in RESHAPES for node in layer.nodes):
        return LayerWork(0, 0)
    weights = [
        value
        for node in layer.nodes
        if node.kind in PRODUCTS
        for value in node.reads[:2]
        if value.const is not None
    ]
    channels = [(value.shape or ())[1:2] for value in first.reads[:2]]
    return LayerWork(
        macs=sum(map(macs, layer.nodes)),
        activations=sum(map(elements, layer.inputs + layer.results)),
        weights=sum(map(elements, weights)),
        # Each output reads one channel of the many that there are.
        is_depthwise=first.kind == "Conv" and channels[0] != channels[1] == (1,),
    )


def layer_times(
    model: QuantizedGraph, target: Target, planned_bits: Callable[[Value], int] = lambda _: 8
) -> list[LayerTime]:
    """In the order in which they run. `planned_bits` gives the widths in a float model."""
    times = []
    for layer in fused_layers(model.graph, target):
        work = layer_work(layer)
        bits, weight_bits = _widths(model, layer, planned_bits)
        if bits > 8 and target.scheme.wide_weights:
            weight_bits = 16
        seconds = layer_seconds(target.speed, work, bits, weight_bits)
        # A model all in 8 bits has no layer that converts between widths.
        is_conversion = all(map(model.converts, layer.nodes))
        at_8_bits = 0.0 if is_conversion else layer_seconds(target.speed, work)
        times.append(LayerTime(layer, bits, weight_bits, seconds, at_8_bits))
    return times


def _widths(
    model: QuantizedGraph, layer: FusedLayer, planned_bits: Callable[[Value], int]
) -> tuple[int, int]:
    """Of the layer's widest activation, and of its weights."""
    tensors = layer.inputs + layer.results
    if not model.params:
        return max(map(planned_bits, tensors), default=8), 8
    held = [model.params[value].bits for value in tensors if value in model.params]
    if not held:  # a chip runs what was left in float as float16, or in its 16-bit integers
        return 16, 16
    operands = [node.reads[1] for node in layer.nodes if node.kind in PRODUCTS]
    stored = [8 * model.constants[v].codes.itemsize for v in operands if v in model.constants]
    variable = [model.params[v].bits for v in operands if v in model.params]
    return max(held), max(stored + variable, default=8)


def estimate_speed(
    model: QuantizedGraph, target: Target, planned_bits: Callable[[Value], int] = lambda _: 8
) -> SpeedEstimate | None:
    """None if the NPU has nothing to do."""
    speed, times = target.speed, layer_times(model, target, planned_bits)
    in_layers = sum(time.seconds for time in times)
    if not in_layers:
        return None
    total = speed.seconds_per_frame + in_layers
    at_8_bits = speed.seconds_per_frame + sum(time.seconds_at_8_bits for time in times)
    why_no_time = _why_no_time(speed, [node for time in times for node in time.layer.nodes])

    def milliseconds(seconds: float) -> list[float] | None:
        ends = (
            (seconds / speed.error_factor, seconds * speed.error_factor) if not why_no_time else ()
        )
        return [float(f"{1000 * end:.3g}") for end in ends] or None

    return SpeedEstimate(
        milliseconds=milliseconds(total),
        milliseconds_at_8_bits=milliseconds(at_8_bits),
        relative_cost=round(total / (at_8_bits or total), 3),
        why_no_time=why_no_time,
        basis=speed.basis,
        layers=[
            LayerSpeed(
                name=time.layer.nodes[0].label,
                kind=time.layer.kind,
                activation_bits=time.activation_bits,
                weight_bits=time.weight_bits,
                share=round(time.seconds / in_layers, 5),
                milliseconds=milliseconds(time.seconds),
            )
            for time in times
        ],
    )


def _why_no_time(speed: Speed, nodes: list[Node]) -> str:
    if not speed.error_factor:
        return "the target has no measured speed for this SoC"
    if not speed.gives_times:
        return f"on this SoC the estimate can be off by a factor of {speed.error_factor:g}"
    if 2 * sum(macs(node) for node in nodes if node.kind in CONVOLUTIONS) <= sum(map(macs, nodes)):
        return "the estimate was fitted to convolutional networks, and this model is not one"
    return ""

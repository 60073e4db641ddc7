"""Signs that a model cannot be quantized, or that its calibration data are not what it expects."""

from collections.abc import Iterator

import numpy as np

from qopt.data.dataset import Dataset
from qopt.data.preprocessing import Preprocessing
from qopt.errors import QoptError
from qopt.graph.core import DEQUANTIZE, QUANTIZE, Graph, Value
from qopt.graph.cost import macs
from qopt.graph.protos import FLOATS
from qopt.qgraph.weighted import WeightedLayer
from qopt.quant.placement import Placement
from qopt.quant.reports import DataWarning
from qopt.quant.statistics import Statistics

FEWEST_INPUTS = 16
# Trained first layers give results of about 1 on the data that they were trained with.
_TOO_QUIET, _LOUD, _TOO_LOUD = 0.02, 24.0, 200.0
_LIKE_PIXELS = 32.0
_FAINT = 0.04
_LEAST_BESIDE_BIAS = 0.2  # trained first layers vary by half their biases or more
_QUANTIZED = (QUANTIZE, DEQUANTIZE, "DynamicQuantizeLinear", "ConvInteger", "MatMulInteger")


def refuse_unfit(graph: Graph) -> None:
    for node in graph.ordered():
        if node.op in _QUANTIZED or node.op.startswith("QLinear"):
            raise QoptError(
                f"the model is already quantized: it has {node!r}", "give the float model"
            )
        for value in node.reads[:2]:  # an infinite bias is a mask
            weights = value.const if value.dtype in FLOATS and macs(node) else None
            if weights is not None and np.isinf(weights).any():
                raise QoptError(
                    f"the weights {value.name!r} of {node!r} hold infinity",
                    "export the model again from a sound checkpoint",
                )


def data_warnings(
    placement: Placement, statistics: Statistics, inputs: Dataset
) -> Iterator[DataWarning]:
    for value in inputs.ranges:
        yield DataWarning(
            kind="trial",
            message=f"{value.name!r} was calibrated on noise within its --range, so this model is "
            "only a trial: use it to test compilation and speed, not accuracy",
        )
    if not inputs.has_data:
        return
    count = seen = inputs.size()
    if count < FEWEST_INPUTS and inputs.prepared:  # a batch holds several photos
        seen = sum(len(inputs.row_files(example)) for example in inputs.examples())
    if seen < FEWEST_INPUTS:
        yield DataWarning(
            kind="few",
            message=f"ranges from so few inputs ({seen}) may clip other inputs; give 100 or more",
        )
    fed = [v for v in placement.graph.inputs if v in statistics and v not in inputs.ranges]
    for value in fed:
        low, high = float(statistics[value].low.min()), float(statistics[value].high.max())
        if statistics[value].masked:
            continue  # a mask may well be the same for every input
        if low == high or (count > 1 and not _varies(inputs, value.name)):
            what = f"{low:g} everywhere" if low == high else "the same in every input"
            yield DataWarning(
                kind="constant", message=f"{value.name!r} is {what}: give real, varied data"
            )
        elif layer := _first_layer(placement, value):
            std = inputs.steps.get(value.name, Preprocessing()).std
            yield from _scaling(value, layer, statistics, max(std))
    # A Softmax's NaN for a row that is all masked is meant, if the model looks for it.
    guarded = {node.reads[0] for node in placement.nodes if node.kind == "IsNaN"}
    suspects = (v for v, seen in statistics.items() if seen.broken and v in placement.group_of)
    if broken := next((value for value in suspects if value not in guarded), None):
        yield DataWarning(
            kind="not_finite",
            message=f"the float model gives NaN or infinity at {broken.name!r}, which integers "
            "cannot hold: check the data, --mean and --std",
        )


def data_problems(placement: Placement, statistics: Statistics) -> Iterator[str]:
    """Ranges that fit only the calibration data, on which the model then looks perfect."""
    fed = {v: statistics[v] for v in placement.graph.fed_inputs if v in placement.group_of}
    flat = {v: seen for v, seen in fed.items() if seen.low.min() == seen.high.max()}
    for value, seen in flat.items():
        # One constant input among others, such as a picture's size, has a range that suits it.
        if not seen.masked and (
            not seen.high.any() or len(flat) == len(placement.graph.fed_inputs)
        ):
            yield (
                f"{value.name!r} is {seen.high.max():g} throughout the data, so the model's ranges "
                "fit no real input"
            )


def _varies(inputs: Dataset, name: str) -> bool:
    arrays = (feed[name] for feed in inputs)
    first = next(arrays)
    return any(not np.array_equal(first, array) for array in arrays)


def _first_layer(placement: Placement, start: Value) -> WeightedLayer | None:
    reached = {start}
    for node in placement.nodes:
        reads = [value for value in node.reads if value.const is None]
        if reads and reached.issuperset(reads):
            if node in placement.products:
                return placement.products[node]
            reached.update(node.results)
    return None


def _scaling(
    value: Value, layer: WeightedLayer, statistics: Statistics, std: float
) -> Iterator[DataWarning]:
    seen, low, high = statistics[layer.y], statistics[value].low.min(), statistics[value].high.max()
    spread, size = np.sqrt(seen.variance.mean()), np.sqrt(seen.power.mean())
    # A layer's padding makes even a constant vary, so an offset input is judged by itself.
    ripple, offset = np.sqrt(statistics[value].variance.max()), np.abs(statistics[value].mean).max()
    if size > (_LOUD if max(high, -low) > _LIKE_PIXELS else _TOO_LOUD):
        fault = "may be missing or wrong" if std >= 1 else "are for pixels of 0 to 255, not 0 to 1"
        sign = f"gives values of about {size:.3g}: --mean and --std {fault}"
    elif spread < _TOO_QUIET:
        sign = f"varies by only {spread:.2g}: the data may have been scaled twice"
    elif ripple < _FAINT * min(offset, 1):
        sign = f"gets a ripple of {ripple:.2g} on an offset: the data may have been scaled twice"
    elif spread < _LEAST_BESIDE_BIAS * np.sqrt(np.mean(layer.bias**2)):
        sign = "hardly varies beside its bias: --std may be too large for this model"
    else:
        return
    yield DataWarning(
        kind="scale",
        message=f"{value.name!r} runs from {low:.4g} to {high:.4g}, and the first layer {sign}",
    )

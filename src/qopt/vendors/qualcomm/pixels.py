"""Put an input's normalization into the model, since a camera can only send bytes.

modelconverter could add it too, but as a Sub and a Mul that round twice, and that no override
can name. One depthwise Conv has weights that are exact in 8 bits, and rounds once.
"""

from dataclasses import replace

import numpy as np
import onnx

from qopt.errors import QoptError
from qopt.graph.build import Builder
from qopt.graph.core import Value
from qopt.graph.info import update_info
from qopt.graph.protos import FLOATS, dtype_name
from qopt.graph.splice import redirect
from qopt.qgraph.params import QuantizedArray, QuantParams
from qopt.rewriter.edits.retype import replace_input
from qopt.vendors.common.handover import Handover
from qopt.vendors.common.inputs import Picture

BYTES = QuantParams(np.dtype(np.uint8), 1.0, 0)
_WORDS = QuantParams(np.dtype(np.uint16), 1.0, 0)
_FLOAT, _UINT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.UINT16
_TOP_CODE = 127
_SLACK = 1.1


def holds_bytes(handover: Handover, value: Value, picture: Picture) -> bool:
    """Whether the pixels are a camera's. A depth frame has one channel too, and larger values."""
    if value.dtype == _UINT16 or handover.params.get(value) == _WORDS:
        return False
    if picture.normalizes and value.dtype not in FLOATS:  # as int8 with a mean of 128
        return False
    if picture.deep or picture.axis not in (1, 3) or len(value.shape or ()) != 4:
        return False
    if picture.channels != 1:
        return picture.channels == 3
    seen, params = [feed[value.name] for feed in handover.first], handover.params.get(value)
    if any(pixels.min() < -1 or pixels.max() > 256 for pixels in map(picture.pixels, seen)):
        return False
    ends = picture.step.apply(np.array([[0.0, 255.0]]), 0)
    return params is None or max(map(abs, params.span)) <= _SLACK * np.abs(ends).max()


def take_pixels(handover: Handover, old: Value, picture: Picture) -> Value:
    """The input, which then takes pixels in the model's order of channels."""
    graph, new = handover.graph, old
    if picture.normalizes and old.dtype != _FLOAT:
        raise QoptError(
            f"input {old.name!r} is {dtype_name(old.dtype)}, and its normalization needs float32",
            "add --float32 to `qopt rewrite` or `qopt convert`",
        )
    if picture.normalizes:
        new, builder = replace(old, is_input=False), Builder(graph, old.name)
        mean, std = map(np.array, picture.mean_and_std)
        x = new if picture.axis == 1 else builder.one("Transpose", new, perm=[0, 3, 1, 2])
        x = builder.one("Conv", x, (1 / std).reshape(-1, 1, 1, 1), -mean / std, group=len(std))
        weights = builder.nodes[-1].reads[1]
        if picture.axis != 1:
            builder.one("Transpose", x, perm=[0, 2, 3, 1])
        results = [node.results[0] for node in builder.nodes]
        replace_input(graph, old, new, results[-1], builder)
        if params := handover.params.pop(old, None):
            handover.quantized.params |= {
                v: BYTES if i < results.index(x) else params for i, v in enumerate(results)
            }
            assert weights.const is not None
            codes = (np.sign(weights.const) * _TOP_CODE).astype(np.int8)
            scale = np.abs(weights.const) / np.float32(_TOP_CODE)
            handover.constants[weights] = QuantizedArray(
                codes, scale, np.zeros((1, 1, 1, 1), np.int64)
            )
        if old in handover.precisions:
            handover.precisions |= dict.fromkeys(results, handover.precisions.pop(old))
    if not picture.folded:
        record = replace(picture.step, swap_rb=False).folded_record()
        update_info(graph.header, preprocessing=graph.info.preprocessing | {new.name: record})
    return new


def take_words(handover: Handover, value: Value) -> None:
    """Make a uint16 input that is only cast to float a float input whose codes are its values.

    The chip refuses that Cast, and the same 16 bits are then sent to it.
    """
    graph = handover.graph
    casts = graph.readers(value)
    results = [node.results[0] for node in casts if node.kind == "Cast"]
    is_cast = len(results) == len(casts) and {result.dtype for result in results} == {_FLOAT}
    keeps_a_name = value.is_output or any(map(graph.keeps_name, results))
    if value.dtype != _UINT16 or not is_cast or keeps_a_name:
        return
    for node, result in zip(casts, results, strict=True):
        graph.remove(node)
        redirect(graph, result, value)
        handover.params.pop(result, None)
    graph.assign(value, dtype=_FLOAT)
    handover.params[value] = _WORDS
    handover.notes.append(f"the Cast of {value.name!r} is gone: its 16 bits are the input's codes")

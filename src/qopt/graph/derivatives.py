"""Carry gradients backwards through a graph, from its results to its inputs.

The gradients only say how much noise matters, so where an operator's derivative is not known, one
of about the right size stands in for it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from qopt.graph.arrays import finite
from qopt.graph.core import Array, Node, Value
from qopt.graph.operands import read
from qopt.graph.runtime import evaluate
from qopt.graph.traits import ELEMENTWISE, MOVES, RESHAPES, is_activation

_OPSET = 17
_EXACT_INDICES = 1 << 24  # in float32


@dataclass(frozen=True)
class _Call:
    """One node in one run, with the gradient at each of its results."""

    node: Node
    opset: int
    inputs: list[Any]
    results: list[Array]
    gradients: list[Array]

    @property
    def operands(self) -> dict[str, Any]:
        operands = read(self.node, self.opset)
        if operands is None or operands.rank is not None:
            return operands.values if operands else {}
        # The graph does not know the input's rank, and this run does.
        ranked, values = replace(operands, rank=self.x.ndim), dict(operands.values)
        if "perm" in values and values["perm"] is None:
            values["perm"] = list(range(self.x.ndim))[::-1]
        return values | {k: ranked.from_front(values[k]) for k in ("axis", "axes") if k in values}

    @property
    def x(self) -> Array:
        return np.asarray(self.inputs[0])

    @property
    def y(self) -> Array:
        return self.results[0]

    @property
    def g(self) -> Array:
        return self.gradients[0]

    def again(self, index: int, array: Array) -> list[Array] | None:
        """The node's results with another array as one of its inputs."""
        inputs = [array if at == index else given for at, given in enumerate(self.inputs)]
        return evaluate(self.node, inputs, self.opset)


def backpropagate(
    nodes: Sequence[Node], opset: int, tensors: dict[str, Any], gradients: dict[Value, Array]
) -> Iterator[tuple[Value, Array]]:
    """The gradient at each tensor that the given `gradients` reach, from the last to the inputs.

    `tensors` holds one run. Each is dropped once its gradient has been given, to save memory.
    """
    for node in reversed(nodes):
        arriving = [gradients.pop(value, None) for value in node.results]
        pairs = zip(node.results, arriving, strict=True)
        if reached := [(value, gradient) for value, gradient in pairs if gradient is not None]:
            yield from reached
            for value, part in backwards(node, opset, tensors, arriving):
                part = finite(part)
                gradients[value] = gradients[value] + part if value in gradients else part
        for value in node.results:
            tensors.pop(value.name, None)
    yield from gradients.items()


def backwards(
    node: Node, opset: int, tensors: Mapping[str, Any], gradients: list[Array | None]
) -> list[tuple[Value, Array]]:
    """The gradient at each variable float input. `gradients` has None for a result without one."""

    def array(value: Value | None) -> Any:
        return value and (tensors.get(value.name) if value.const is None else value.const)

    pairs = [
        (array(v), g) for v, g in zip(node.results, gradients, strict=True) if is_activation(v)
    ]
    results = [result for result, _ in pairs]
    filled = [np.zeros_like(result) if g is None else g for result, g in pairs]
    call, found = _Call(node, opset, list(map(array, node.inputs)), results, filled), []
    for index, value in enumerate(node.inputs):
        if value and is_activation(value) and (x := tensors.get(value.name)) is not None and x.size:
            gradient = _rule(node)(call, index) if call.y.size else None
            gradient = _stand_in(call, x) if gradient is None else _summed_to(gradient, x.shape)
            found.append((value, gradient))
    return found


def _rule(node: Node) -> Callable[[_Call, int], Array | None]:
    if node.kind in _RULES:
        return _RULES[node.kind]
    if node.kind in RESHAPES | {"Identity", "Cast"}:
        return lambda call, _: call.g.reshape(call.x.shape)
    if node.kind in MOVES:
        return _moved
    return _by_differences if node.kind in ELEMENTWISE | {"Where", "Sum", "Mean"} else _unknown


def _unknown(call: _Call, index: int) -> None:
    return None


def _stand_in(call: _Call, x: Array) -> Array:
    """As if the result were as noisy, for its spread, as the input."""
    energy = float(np.square(call.g).sum()) * float(call.y.var()) if call.y.size else 0.0
    size = math.sqrt(energy / x.size / max(float(x.var()), 1e-30))
    return np.random.default_rng(0).standard_normal(x.shape, np.float32) * np.float32(size)


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    if gradient.shape == shape:
        return gradient
    extra = gradient.ndim - len(shape)
    axes = tuple(a for a in range(gradient.ndim) if a < extra or shape[a - extra] == 1)
    return np.broadcast_to(gradient.sum(axes, keepdims=True)[(0,) * extra], shape)


def _run(op: str, *arrays: Array, results: int = 1, **attributes: Any) -> list[Array] | None:
    inputs = tuple(Value("", onnx.TensorProto.FLOAT) for _ in arrays)
    written = (onnx.helper.make_attribute(*item).SerializeToString() for item in attributes.items())
    node = Node(op, inputs, tuple(Value("") for _ in range(results)), tuple(written))
    return evaluate(node, arrays, _OPSET)


def _window(call: _Call) -> tuple[dict[str, Any], list[int]] | None:
    """A windowed operator's strides and dilations, and its padding."""
    operands = call.operands
    pads = operands.get("pads")
    if not isinstance(pads, list) or not all(isinstance(pad, int) for pad in pads):
        return None
    return {name: operands[name] for name in ("strides", "dilations") if operands.get(name)}, pads


def _cropped(full: Array, starts: list[int], shape: tuple[int, ...]) -> Array:
    ends = zip(starts, shape[2:], full.shape[2:], strict=False)
    spans = [(start, start + size, max(start + size - have, 0)) for start, size, have in ends]
    if any(missing for *_, missing in spans):
        full = np.pad(full, [(0, 0), (0, 0), *((0, missing) for *_, missing in spans)])
    return full[(slice(None),) * 2 + tuple(slice(start, stop) for start, stop, _ in spans)]


def _convolution(call: _Call, index: int) -> Array | None:
    if index or (window := _window(call)) is None:
        return None
    (steps, pads), weights, groups = window, call.inputs[1], call.operands["group"]
    if call.node.kind == "ConvTranspose":
        found = _run("Conv", call.g, weights, group=groups, pads=pads, **steps)
        return _cropped(found[0], [0] * len(pads), call.x.shape) if found else None
    reach = [(k - 1) * d for k, d in zip(weights.shape[2:], steps["dilations"], strict=True)] * 2
    back = [whole - pad for whole, pad in zip(reach, pads, strict=True)]
    if max(steps["strides"]) > 1 or min(back) < 0:
        found = _run("ConvTranspose", call.g, weights, group=groups, **steps)
        return _cropped(found[0], pads, call.x.shape) if found else None
    # onnxruntime's Conv is several times as fast as its ConvTranspose.
    turned = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    turned = np.flip(turned.reshape(-1, *turned.shape[2:]), tuple(range(2, weights.ndim)))
    found = _run("Conv", call.g, turned, group=groups, pads=back, **steps)
    return found[0] if found else None


def _matrix_product(call: _Call, index: int) -> Array | None:
    a, b, operands = call.inputs[0], call.inputs[1], call.operands
    if index > 1 or operands.get("transA") or b.ndim < 2 or (index and a.ndim < 2):
        return call.g if index == 2 else None
    turned = bool(operands.get("transB"))
    if index:
        gradient = a.swapaxes(-1, -2) @ call.g
        return np.asarray((gradient.T if turned else gradient) * operands.get("alpha", 1))
    return np.asarray(call.g @ (b if turned else b.swapaxes(-1, -2)) * operands.get("alpha", 1))


def _by_differences(call: _Call, index: int) -> Array | None:
    x = np.broadcast_to(call.inputs[index], call.y.shape)
    step = np.abs(x) * np.float32(1e-2) + np.float32(1e-3 * float(np.abs(x).mean()) + 1e-20)
    found = call.again(index, x + step)
    return call.g * (found[0] - call.y) / step if found else None


def _moved(call: _Call, index: int) -> Array | None:
    """The node moves each element's number just as it moves the element."""
    if index or call.x.size >= _EXACT_INDICES or call.operands.get("constant_value"):
        return None
    if call.operands.get("mode") in ("linear", "cubic"):
        return _resampled(call, index)
    numbers = np.arange(1, call.x.size + 1, dtype=np.float32).reshape(call.x.shape)
    if (places := call.again(0, numbers)) is None:
        return None
    return _scattered(places[0].astype(np.intp), call.g, call.x.size + 1)[1:].reshape(call.x.shape)


def _scattered(places: Array, gradient: Array, size: int) -> Array:
    return np.bincount(places.ravel(), gradient.ravel(), size).astype(np.float32)


def _max_pool(call: _Call, index: int) -> Array | None:
    if (window := _window(call)) is None:
        return None
    rest = {name: call.operands[name] for name in ("kernel_shape", "ceil_mode")}
    found = _run("MaxPool", call.x, results=2, pads=window[1], **window[0], **rest)
    return _scattered(found[1], call.g, call.x.size).reshape(call.x.shape) if found else None


def _resampled(call: _Call, index: int) -> Array:
    """For averages of neighbours: each part of the gradient goes to the nearest places."""
    gradient = call.g
    for axis, (old, new) in enumerate(zip(call.x.shape, call.y.shape, strict=True)):
        if old > new:
            gradient = gradient.take(np.arange(old) * new // old, axis) * np.float32(new / old)
        elif old < new:
            gradient = np.add.reduceat(gradient, np.arange(old) * new // old, axis)
    return gradient


def _reduced(call: _Call, index: int) -> Array | None:
    axes = call.operands.get("axes", list(range(2, call.x.ndim)))
    if not isinstance(axes, list):
        return None
    kept = [1 if axis in axes else size for axis, size in enumerate(call.x.shape)]
    g, y = call.g.reshape(kept), call.y.reshape(kept)
    if call.node.kind.endswith(("Max", "Min", "MaxPool")):
        return np.asarray(g * (call.x == y))
    share = 1 if call.node.kind == "ReduceSum" else call.y.size / call.x.size
    return np.broadcast_to(g * np.float32(share), call.x.shape)


def _softmax(call: _Call, index: int) -> Array:
    axis, g = call.operands["axis"], call.g
    if call.node.kind == "LogSoftmax":
        return np.asarray(g - np.exp(call.y) * g.sum(axis, keepdims=True))
    return np.asarray(call.y * (g - (g * call.y).sum(axis, keepdims=True)))


def _normalization(call: _Call, index: int) -> Array | None:
    x, scale, operands = call.x, call.inputs[1], call.operands
    if index:
        return None
    if call.node.kind != "LayerNormalization":
        scale = scale.reshape(-1, *[1] * (x.ndim - 2))
    if call.node.kind == "BatchNormalization":
        spread = np.sqrt(call.inputs[4] + operands["epsilon"]).reshape(scale.shape)
        return np.asarray(call.g * (scale / spread))
    axes = tuple(range(operands.get("axis", 2), x.ndim))
    spread = np.sqrt(x.var(axes, keepdims=True) + np.float32(operands["epsilon"]))
    unit, g = (x - x.mean(axes, keepdims=True)) / spread, call.g * scale
    along = (g * unit).mean(axes, keepdims=True)
    return np.asarray((g - g.mean(axes, keepdims=True) - unit * along) / spread)


def _concat(call: _Call, index: int) -> Array:
    axis = call.operands["axis"]
    start = sum(part.shape[axis] for part in call.inputs[:index])
    own = slice(start, start + call.inputs[index].shape[axis])
    return np.asarray(call.g[(slice(None),) * axis + (own,)])


_RULES: dict[str, Callable[[_Call, int], Array | None]] = {
    "Add": lambda call, _: call.g,
    "Sub": lambda call, index: -call.g if index else call.g,
    "Mul": lambda call, index: call.g * call.inputs[1 - index],
    "Div": lambda call, index: call.g * (-call.y if index else 1) / call.inputs[1],
    "Relu": lambda call, _: call.g * (call.y > 0),
    "Clip": lambda call, index: None if index else call.g * (call.y == call.x),
    "Sigmoid": lambda call, _: call.g * call.y * (1 - call.y),
    "Transpose": lambda call, _: call.g.transpose(np.argsort(call.operands["perm"])),
    "Split": lambda call, _: np.concatenate(call.gradients, call.operands["axis"]),
    "Concat": _concat,
    "MaxPool": _max_pool,
    "AveragePool": _resampled,
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("Gemm", "MatMul"), _matrix_product),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _reduced),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"), _reduced),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _normalization),
    "LayerNormalization": _normalization,
}

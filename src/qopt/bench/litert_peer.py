"""LiteRT with its default delegate: XNNPACK at 8 bits, and its own kernels at 16."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import ArrayLike

from qopt.bench.layers import Array, Case
from qopt.bench.runner import Runner, to_signed, to_unsigned

VERSION = version("ai-edge-litert")

_OPERATOR_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 5}


class Tensor(NamedTuple):
    """Unless it is `constant`, `data` gives only the shape and the type."""

    data: Array
    scale: ArrayLike
    zero_point: int = 0
    constant: bool = False
    axis: int = 0


def one_operator_model(
    operator: str, tensors: Sequence[Tensor], options: str | None = None, **fields: Any
) -> bytes:
    """The last tensor is the output. `options` names a table of the schema, with its `fields`."""
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs, model.buffers = 3, [graph], [schema.BufferT()]
    graph.tensors = []
    for given in tensors:
        tensor = schema.TensorT()
        tensor.shape = list(given.data.shape)
        tensor.type = getattr(schema.TensorType, given.data.dtype.name.upper())
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale = np.atleast_1d(given.scale).astype(np.float32)
        tensor.quantization.zeroPoint = np.full(np.size(given.scale), given.zero_point, np.int64)
        tensor.quantization.quantizedDimension = given.axis
        if given.constant:
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.frombuffer(given.data.tobytes(), np.uint8)
        graph.tensors.append(tensor)

    code, node = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = getattr(schema.BuiltinOperator, operator)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.version = _OPERATOR_VERSIONS.get(operator, 2)
    node.inputs, node.outputs = list(range(len(tensors) - 1)), [len(tensors) - 1]
    if options:
        node.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        node.builtinOptions = getattr(schema, options + "T")()
        vars(node.builtinOptions).update(fields)
    model.operatorCodes, graph.operators = [code], [node]
    graph.inputs = [index for index in node.inputs if not tensors[index].constant]
    graph.outputs = node.outputs
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def runners(case: Case, threads: int) -> Iterator[Runner]:
    layer = case.layer
    x, offset = (to_signed(case.x), -128) if layer.bits == 8 else (case.x, 0)
    source = Tensor(x, case.x_scale, case.x_zero + offset)
    target = Tensor(np.empty(layer.output_shape, x.dtype), case.y_scale, case.y_zero + offset)
    if layer.kind == "table":
        model = one_operator_model("LOGISTIC", [source, target])
    else:
        window = {"strideH": layer.stride, "strideW": layer.stride}
        values, axis, operator, options, fields = {
            "conv": (case.weights, 0, "CONV_2D", "Conv2DOptions", window),
            "depthwise": (
                case.weights.transpose(3, 1, 2, 0),
                3,
                "DEPTHWISE_CONV_2D",
                "DepthwiseConv2DOptions",
                window | {"depthMultiplier": 1},
            ),
            "matmul": (case.weights[:, 0, 0], 0, "FULLY_CONNECTED", "FullyConnectedOptions", {}),
        }[layer.kind]
        weights = Tensor(values, case.weight_scales, constant=True, axis=axis)
        # The bias's type sets the accumulator's: with int32, 16-bit sums would wrap.
        bias = case.bias.astype(np.int32 if layer.bits == 8 else np.int64)
        biases = Tensor(bias, case.x_scale * case.weight_scales, constant=True)
        model = one_operator_model(operator, [source, weights, biases, target], options, **fields)
    interpreter = Interpreter(model_content=model, num_threads=threads)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    index = interpreter.get_output_details()[0]["index"]
    yield Runner(interpreter.invoke, lambda: to_unsigned(interpreter.get_tensor(index)))

"""onnxruntime: one integer operator, channels last, with its input and output bound."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime

from qopt.bench.layers import Array, Case
from qopt.bench.runner import Runner, to_signed, to_unsigned

VERSION: str = onnxruntime.__version__


def one_node_session(
    op: str,
    inputs: dict[str, Array],
    variable: tuple[str, ...],
    output_dtype: np.dtype[Any],
    threads: int = 1,
    domain: str = "com.microsoft",
    **attributes: Any,
) -> Any:
    """`inputs` are in the operator's order, and constant unless named in `variable`."""
    helper = onnx.helper
    element = helper.np_dtype_to_tensor_dtype
    graph = helper.make_graph(
        [helper.make_node(op, list(inputs), ["y"], domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(n, element(inputs[n].dtype), inputs[n].shape)
            for n in variable
        ],
        [helper.make_tensor_value_info("y", element(output_dtype), None)],
        [onnx.numpy_helper.from_array(v, n) for n, v in inputs.items() if n not in variable],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def bound_call(session: Any, inputs: dict[str, Array], out: Array) -> Callable[[], Array]:
    """Runs the session with no copying and no allocation."""
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)

    def call() -> Array:
        session.run_with_iobinding(binding)
        return out  # the binding holds only its address, so this also keeps it alive

    return call


def runners(case: Case, threads: int) -> Iterator[Runner]:
    """Each mix of types takes other kernels. Which is fastest, and right, depends on the CPU."""
    if case.layer.bits == 8:
        yield _runner(case, threads, case.x, 0)
        yield _runner(case, threads, to_signed(case.x), -128)
        if case.layer.kind != "table":
            yield _runner(case, threads, case.x, 0, unsigned_weights=True)


def _runner(
    case: Case, threads: int, x: Array, offset: int, *, unsigned_weights: bool = False
) -> Runner:
    layer = case.layer
    source: dict[str, Array] = {
        "x": x,
        "sx": np.array(case.x_scale),
        "zx": np.array(case.x_zero + offset, x.dtype),
    }
    target = {"sy": np.array(case.y_scale), "zy": np.array(case.y_zero + offset, x.dtype)}
    attributes: dict[str, Any] = {}
    if layer.kind == "table":
        op, inputs = "QLinearSigmoid", source | target
    else:
        codes, zeros = case.weights, np.zeros(layer.outputs, np.int8)
        if unsigned_weights:  # as its option session.x64quantprecision makes them
            codes, zeros = to_unsigned(codes), to_unsigned(zeros)
        scales: dict[str, Array] = {"sw": case.weight_scales, "zw": zeros}
        bias = {"bias": case.bias.astype(np.int32)}
        if layer.kind == "matmul":
            op, inputs = "QGemm", source | {"w": codes[:, 0, 0].T} | scales | bias | target
        else:
            weights = {"w": codes.transpose(0, 3, 1, 2)}
            op, inputs = "QLinearConv", source | weights | scales | target | bias
            attributes = {
                "channels_last": 1,
                "strides": [layer.stride] * 2,
                "pads": layer.padding,
                "group": layer.groups,
            }
    session = one_node_session(op, inputs, ("x",), x.dtype, threads, **attributes)
    out = np.empty(layer.output_shape, x.dtype)
    return Runner(bound_call(session, {"x": x}, out), lambda: to_unsigned(out))

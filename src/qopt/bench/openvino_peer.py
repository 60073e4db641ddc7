"""OpenVINO's CPU plugin, on a quantized graph that it fuses into one integer node."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from qopt.bench.layers import Case
from qopt.bench.runner import Runner

# Importing openvino reports the import over the network, unless this package is missing.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402
import openvino.opset13 as ops  # noqa: E402

VERSION: str = openvino.__version__.split("-")[0]


def runners(case: Case, threads: int) -> Iterator[Runner]:
    """Channels last suits most layers, but a first layer may be faster from planes."""
    if case.layer.bits == 8:
        yield _runner(case, threads, planar=False)
        if case.layer.kind == "conv" and case.layer.inputs <= 4:
            yield _runner(case, threads, planar=True)


def _real(value: Any) -> Any:
    return ops.constant(np.asarray(value, np.float32))


def _layer(case: Case, x: Any) -> Any:
    layer = case.layer
    if layer.kind == "table":
        return ops.sigmoid(x)
    values = case.weights.transpose(0, 3, 1, 2)
    values = {"conv": values, "depthwise": values[:, None], "matmul": values[:, :, 0, 0]}[
        layer.kind
    ]
    scales = case.weight_scales.reshape(-1, *[1] * (values.ndim - 1))
    weights = ops.convert(ops.constant(np.ascontiguousarray(values)), np.float32)
    weights = ops.multiply(weights, _real(scales))
    bias = case.bias * case.weight_scales * case.x_scale
    if layer.kind == "matmul":
        return ops.add(ops.matmul(x, weights, False, True), _real(bias[None]))
    convolve = ops.convolution if layer.kind == "conv" else ops.group_convolution
    y = convolve(x, weights, [layer.stride] * 2, layer.padding[:2], layer.padding[2:], [1, 1])
    return ops.add(y, _real(bias.reshape(1, -1, 1, 1)))


def _runner(case: Case, threads: int, planar: bool) -> Runner:
    image = case.layer.kind in ("conv", "depthwise")
    codes = np.ascontiguousarray(case.x.transpose(0, 3, 1, 2)) if planar else case.x
    x = parameter = ops.parameter(codes.shape, np.uint8)
    x = ops.convert(x, np.float32)
    if case.x_zero:
        x = ops.subtract(x, _real(case.x_zero))
    x = ops.multiply(x, _real(case.x_scale))
    if image and not planar:
        # Before the dequantization, this would make the plugin run the layer in float32.
        x = ops.transpose(x, np.array([0, 3, 1, 2]))
    y = _layer(case, x)
    low, high = ((code - case.y_zero) * case.y_scale for code in (0, 255))
    y = ops.fake_quantize(y, _real(low), _real(high), _real(0), _real(255), 256)
    y = ops.convert(y, np.uint8)
    if image:
        y = ops.transpose(y, np.array([0, 2, 3, 1]))
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that the others run on too
    }
    model = openvino.Core().compile_model(openvino.Model([y], [parameter]), "CPU", settings)
    request = model.create_infer_request()
    request.get_input_tensor().data[...] = codes
    return Runner(
        lambda: request.infer(share_outputs=True), lambda: request.get_output_tensor().data
    )

"""What the timing loop needs of a runtime, and qopt's own side of it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qopt import kernels
from qopt.bench.layers import Array, Case


class Runner(NamedTuple):
    """One prepared way to compute a case. Only `run` is timed."""

    run: Callable[[], object]
    result: Callable[[], Array]  # of the last run, channels last, in the case's own codes


def qopt_runner(case: Case, threads: int) -> Runner:
    operator = operator_for(case)
    x, out = case.x, np.empty(operator.output_shape(case.x.shape), operator.output_dtype)
    return Runner(lambda: operator(x, out=out, threads=threads), lambda: out)


def operator_for(case: Case) -> kernels.Convolution | kernels.Table:
    layer = case.layer
    if layer.kind == "table":
        return kernels.Table.from_function(
            lambda real: 1 / (1 + math.exp(-real)),
            kernels.Quantization(case.dtype, case.x_scale, case.x_zero),
            kernels.Quantization(case.dtype, case.y_scale, case.y_zero),
        )
    scales = case.x_scale, case.weight_scales, case.y_scale
    if layer.bits == 8:
        multiplier = kernels.Multiplier.float32(*scales)
    else:
        multiplier = kernels.Multiplier.wide(kernels.Multiplier.real_ratio(*scales))
    output = kernels.Requantize(multiplier, case.dtype, case.y_zero)
    if layer.kind == "matmul":
        return kernels.MatMul(case.weights[:, 0, 0].T, case.bias, dtype=case.dtype, output=output)
    return kernels.Convolution(
        case.weights,
        case.bias,
        dtype=case.dtype,
        stride=layer.stride,
        padding=layer.padding,
        groups=layer.groups,
        output=output,
    )


def to_signed(codes: Array) -> Array:
    """uint8 codes as the int8 ones that stand for the same values."""
    signed: Array = (codes ^ 128).view(np.int8)
    return signed


def to_unsigned(codes: Array) -> Array:
    return codes.view(np.uint8) ^ np.uint8(128) if codes.dtype == np.int8 else codes

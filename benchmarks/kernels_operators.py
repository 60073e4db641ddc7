"""Time what `qopt bench` leaves out, on one thread: python benchmarks/kernels_operators.py

The other operators beside onnxruntime's, each rounding rule inside a convolution, and
the cost of a call.
"""

import numpy as np

from qopt import kernels
from qopt.bench.onnxruntime_peer import bound_call, one_node_session
from qopt.bench.race import Race
from qopt.kernels import Multiplier, Quantization, Requantize

rng = np.random.default_rng(0)
Q = Quantization(np.uint8, 0.05, 120)
SHARES = Quantization(np.uint8, 1 / 256)


def codes(*shape):
    return rng.integers(0, 256, shape, np.uint8)


def call(operator, *inputs):
    out = operator(*inputs)
    return lambda: operator(*inputs, out=out)


def best_times(calls):
    race = Race(calls, threads=1)
    for _ in range(30):
        race.run_round()
    return race.best


def beside_onnxruntime(name, operator, op, operands, **attributes):
    """Arrays among `operands` are the inputs; a Quantization stands for its two constants."""
    named, inputs = {}, {}
    for index, operand in enumerate(operands):
        if isinstance(operand, Quantization):
            named[f"s{index}"] = operand.scale.squeeze()
            named[f"z{index}"] = operand.zero_point.astype(operand.dtype).squeeze()
        else:
            named[f"x{index}"] = inputs[f"x{index}"] = operand
    expected = operator(*inputs.values())
    session = one_node_session(op, named, tuple(inputs), expected.dtype, **attributes)
    out = np.empty_like(expected)
    calls = call(operator, *inputs.values()), bound_call(session, inputs, out)
    ours, theirs = best_times(calls)
    same = "equal" if np.array_equal(out, expected) else "DIFFERENT"
    print(f"{name:34}{ours * 1e6:9.1f}{theirs * 1e6:13.1f}  {same}")


def other_operators():
    print(f"{'microseconds':34}{'qopt':>9}{'onnxruntime':>13}")
    a, b, image = codes(1, 56, 56, 64), codes(1, 56, 56, 64), codes(1, 112, 112, 64)
    beside_onnxruntime("add 64x56x56", kernels.FloatAdd(Q, Q, Q), "QLinearAdd", [a, Q, b, Q, Q])
    output = Requantize(Multiplier.float32(Q.scale, Q.scale, Q.scale, offset=True), np.uint8, 120)
    multiply = kernels.Multiply(dtypes=(np.uint8, np.uint8), zero_points=(120, 120), output=output)
    beside_onnxruntime("multiply 64x56x56", multiply, "QLinearMul", [a, Q, b, Q, Q])
    concat = kernels.Concat([kernels.Table.rescaling(SHARES, Q)] * 2, dtype=np.uint8)
    beside_onnxruntime(
        "concat 2 of 64x56x56", concat, "QLinearConcat", [Q, a, SHARES, b, SHARES], axis=3
    )

    window = {"stride": 2, "padding": 1}
    attributes = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    largest = kernels.MaxPool(3, dtype=np.uint8, **window)
    beside_onnxruntime("max pool 64x112x112, k3 s2", largest, "NhwcMaxPool", [image], **attributes)
    average, attributes["channels_last"] = kernels.FloatAveragePool(3, Q, Q, **window), 1
    beside_onnxruntime(
        "average pool 64x56x56, k3 s2", average, "QLinearAveragePool", [a, Q, Q], **attributes
    )
    output = Requantize(Multiplier.float32(Q.scale, 1, Q.scale * 49), np.uint8, 120)
    whole = kernels.AveragePool(7, dtype=np.uint8, zero_point=120, output=output)
    operands = [codes(1, 7, 7, 1280), Q, Q]
    beside_onnxruntime(
        "global pool 1280x7x7", whole, "QLinearGlobalAveragePool", operands, channels_last=1
    )

    softmax, operands = kernels.Softmax(Q, SHARES), [codes(12, 197, 197), Q, SHARES]
    beside_onnxruntime("softmax 12x197x197", softmax, "QLinearSoftmax", operands, axis=-1, opset=13)
    output = Requantize(Multiplier.float32(Q.scale, SHARES.scale, Q.scale), np.uint8, 120)
    product = kernels.VariableMatMul(
        197, dtypes=(np.uint8, np.uint8), zero_points=(0, 120), output=output
    )
    operands = [codes(12, 197, 197) // 64, SHARES, codes(12, 197, 64), Q, Q]
    beside_onnxruntime(
        "variable matmul 12x197x197x64", product, "QLinearMatMul", operands, domain=""
    )
    reals = rng.normal(size=(1, 224, 224, 3)).astype(np.float32)
    beside_onnxruntime(
        "quantize 3x224x224", kernels.Quantize(Q), "QuantizeLinear", [reals, Q], domain=""
    )
    beside_onnxruntime(
        "dequantize 64x56x56", kernels.Dequantize(Q), "DequantizeLinear", [a, Q], domain=""
    )
    beside_onnxruntime(
        "add of 1 element: a call",
        kernels.FloatAdd(Q, Q, Q),
        "QLinearAdd",
        [codes(1), Q, codes(1), Q, Q],
    )


def rounding_rules():
    ratios = rng.uniform(1e-3, 2e-3, 256)
    sigmoid = kernels.Table.from_function(lambda v: 1 / (1 + np.exp(-v)), Q, SHARES)
    outputs = {
        "float32": Requantize(Multiplier("float32", ratios), np.uint8),
        "float32 and a table": Requantize(Multiplier("float32", ratios), np.uint8, table=sigmoid),
        "float64": Requantize(Multiplier.float64(ratios), np.uint8),
        "double": Requantize(Multiplier.double(ratios), np.uint8),
        "half_up": Requantize(Multiplier.best_8bit(ratios), np.uint8),
    }
    x, weights = codes(1, 56, 56, 64), rng.integers(-127, 128, (256, 1, 1, 64), np.int8)
    layers = [kernels.Convolution(weights, dtype=np.uint8, output=o) for o in outputs.values()]
    print("\nconv 64x56x56 to 256, k1, storing by")
    for name, seconds in zip(
        outputs, best_times([call(layer, x) for layer in layers]), strict=True
    ):
        print(f"{name:34}{seconds * 1e6:9.1f}")


if __name__ == "__main__":
    print(f"back end {kernels.current_backend()}\n")
    other_operators()
    rounding_rules()

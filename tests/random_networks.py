"""Seeded small networks of common layers, and what TIDL's arithmetic costs them."""

import numpy as np
from oracle import session
from random_models import Sketch

import qopt

# Path A alone, and each step by which path B grew.
CHIPS = [
    ("TDA4VM", "11.0"),
    ("AM68A", "10.0"),
    ("AM62A", "10.1"),
    ("AM68A", "11.0"),
    ("AM62A", "11.1"),
]
CHANNELS, INPUTS = 8, 8


def conv(s, x, channels=CHANNELS):
    k, gain = s.pick([1, 3]), s.pick([0.3, 1, 1, 1, 4])
    group = s.pick([1, 1, CHANNELS]) if k == 3 and channels == CHANNELS else 1
    shape = [CHANNELS, channels // group, k, k]
    w = s.random.standard_normal(shape) * gain / np.sqrt(np.prod(shape[1:]))
    b = s.random.standard_normal(CHANNELS) * s.pick([0.02, 0.3, 1])
    return s.node("Conv", x, s.constant(w), s.constant(b), group=group, pads=[k // 2] * 4)


def activation(s, x):
    op = s.pick(
        ["Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "SiLU"]
    )
    x = conv(s, x)
    if op == "SiLU":
        return s.node("Mul", x, s.node("Sigmoid", x))
    return s.node(op, x, **({"min": 0.0, "max": 6.0} if op == "Clip" else {}))


def two_branches(s, x):
    op, other = s.pick(["Add", "Add", "Sub", "Mul", "Concat"]), s.pick([conv, activation])(s, x)
    if op == "Concat":
        return conv(s, s.node(op, x, other, axis=1), 2 * CHANNELS)
    return s.node(op, x, other)


def with_constant(s, x):
    c = s.weight(s.pick([[], [CHANNELS, 1, 1]]))
    return s.node(s.pick(["Add", "Mul"]), s.node("Relu", x), c)


def pool(s, x):
    k, stride = s.pick([(2, 2), (3, 1), (3, 2)])
    window = {"kernel_shape": [k, k], "strides": [stride] * 2, "pads": [s.int(0, k - 2)] * 4}
    op = s.pick(["MaxPool", "AveragePool", "AveragePool"])
    return s.node(op, x, **window, count_include_pad=s.int(0, 1), ceil_mode=s.int(0, 1))


def squeeze_and_excite(s, x):
    gate = conv(s, s.node("GlobalAveragePool", x))
    return s.node("Mul", x, s.node(s.pick(["Sigmoid", "HardSigmoid"]), gate))


def resize(s, x):
    return s.node("Resize", x, scales=[1, 1, 2, 2], mode=s.pick(["nearest", "linear"]))


def classifier(s, x):
    classes = s.pick([4, 10, 400])
    flat = s.node("Flatten", s.node("GlobalAveragePool", x))
    y = s.node("Gemm", flat, s.weight([classes, CHANNELS]), s.weight([classes]), transB=1)
    return s.node("Softmax", y) if s.chance() else y


BLOCKS = [
    conv,
    activation,
    activation,
    two_branches,
    with_constant,
    pool,
    squeeze_and_excite,
    resize,
]


def random_network(seed):
    """The model and its inputs, whose channels have means of their own, as a photo's do."""
    s = Sketch(seed)
    s.opset, shape = 17, [1, 3, s.int(15, 30), s.int(15, 30)]
    name = s.input(shape)
    x = conv(s, name, 3)
    for _ in range(s.int(1, 3)):
        x = s.pick(BLOCKS)(s, x)
    model = s.model(classifier(s, x) if s.chance(0.3) else x)
    xs = s.random.uniform(-1, 1, (INPUTS, 1, 3, 1, 1)) + s.random.normal(0, 0.5, (INPUTS, *shape))
    return model, [{name: x.astype(np.float32)} for x in xs]


def decibels(model, feeds, soc, sdk, precision):
    """The quantized model's SQNR against the float one, in the profiles `onnx` and `tidl`."""
    result = qopt.quantize(
        model, feeds, "tidl", soc=soc, sdk=sdk, precision=precision, verify=False
    )
    exact = session(model)
    right = np.array([exact.run(None, feed)[0] for feed in feeds], np.float64)
    figures = []
    for arithmetic in ("onnx", "tidl"):
        simulator = qopt.Simulator(result.model, arithmetic)
        found = np.array([next(iter(simulator.run(feed).values())) for feed in feeds])
        noise = max(np.square(found - right).sum(), 1e-30)
        figures.append(float(10 * np.log10(np.square(right).sum() / noise)))
    return figures


def is_spoiled(onnx_db, tidl_db):
    """Over 10 dB worse in TIDL's arithmetic, and by enough to matter: 50 dB is an error of 0.3%."""
    return tidl_db < min(onnx_db - 10, 50)

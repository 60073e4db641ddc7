"""The `tidl` profile against a big-integer model of its formulas. No device was at hand."""

import numpy as np
import oracle
import pytest
from onnx import numpy_helper
from qdq import float_run, forms, quantize
from tidl_model import Model

import qopt

NETWORK = """(float[2,3,8,8] x) => (float y, float scores)
<float[6,3,3,3] w1, float[6] b1, float[6,1,3,3] w2, float[6] b2, float[6,6,1,1] w3, float[6] b3,
 float[6,6,1,1] w4, float[6] b4, float[4,12,1,1] w5, float[4] b5, float[4,9] w6, float[9] b6,
 float zero = {0}, float six = {6}, float[4] up = {1, 1, 2, 2}>
{
  stem = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
  unclipped = Conv<group = 6, pads = [1, 1, 1, 1]>(stem, w2, b2)
  depthwise = Clip(unclipped, zero, six)
  mixed = Conv(depthwise, w3, b3)
  residual = Add(mixed, stem)
  wide = Conv(residual, w4, b4)
  gate = Tanh(wide)
  gated = Mul(residual, gate)
  joined = Concat<axis = 1>(gated, mixed)
  pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(joined)
  linear = Conv(pooled, w5, b5)
  head = Relu(linear)
  large = Resize<mode = "linear">(head, , up)
  smooth = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(large)
  small = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(smooth)
  product = MatMul(small, small)
  mean = GlobalAveragePool(product)
  flat = Flatten(mean)
  y = Gemm(flat, w6, b6)
  scores = Softmax(y)
}"""
PRODUCTS = {"stem", "depthwise", "mixed", "wide", "head", "y"}
SINCE_10_1 = PRODUCTS | {"residual", "joined", "scores"}
ASYMMETRIC_10_1 = {"stem", "depthwise", "mixed", "joined", "y"}
EVERYTHING = SINCE_10_1 | {"gate", "gated"}

# Read off the table of paths by hand: the layers on path B, and the tensors with a zero point.
CHIPS = [
    (np.uint8, "11.0", "TDA4VM", set(), set()),
    (np.int8, "10.0", "AM68A", PRODUCTS, {"depthwise"}),
    (np.uint8, "10.1", "AM69A", PRODUCTS, {"depthwise"}),
    (np.uint8, "10_01_04_00", "AM62A", SINCE_10_1, ASYMMETRIC_10_1),
    (np.int8, "11.0", "AM68A", SINCE_10_1, ASYMMETRIC_10_1),
    (np.uint8, "11.1", "AM67A", EVERYTHING, EVERYTHING - {"head", "scores"}),
    (np.int16, "11.0", "AM68A", set(), set()),
    (np.uint16, "11_00_08_00", "AM68A", SINCE_10_1, ASYMMETRIC_10_1),
]


def assert_equals_model(q, model, **chip):
    simulator = qopt.Simulator(q.model, "tidl", **chip)
    seen, expected = simulator.inspect(q.feeds), model.run(q.feeds["x"])
    for name, tensor in expected.items():
        found = seen[name]
        assert (np.float32(1 / found.scale), found.zero_point) == (float(tensor.s), tensor.z), name
        assert found.data.dtype == f"{'' if tensor.signed else 'u'}int{tensor.bits}", name
        np.testing.assert_array_equal(found.data, tensor.codes.astype(int), name)
    y = expected["y"]
    real = (y.codes - y.z).astype(np.float32) / np.float32(float(y.s))
    np.testing.assert_array_equal(simulator.run(q.feeds)["y"], real)
    assert {layer.name for layer in simulator.layers if "path B" in layer.notes} == model.on_b
    assert "float" not in forms(simulator).values()


def scaled(q, name, factor):
    """Scales a quantized constant's real values."""
    codes, scale, zero = q.constants[name]
    q.constants[name] = codes, scale * np.float32(factor), zero
    (tensor,) = (t for t in q.model.graph.initializer if t.name == f"{name}/scale")
    tensor.CopyFrom(numpy_helper.from_array(q.constants[name][1], tensor.name))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("dtype", "sdk", "soc", "on_b", "asymmetric"), CHIPS)
def test_every_tensor_of_a_network(dtype, sdk, soc, on_b, asymmetric, seed):
    # A Relu folds whether or not a quantizer comes before it. At 16 bits a float32 tanh would
    # round a few codes otherwise than the model's, so the gate saturates there.
    codings = {"wide": (dtype, 10, 9)} if np.dtype(dtype).itemsize == 2 else {}
    q = quantize(NETWORK, dtype, bare=["unclipped"], codings=codings, seed=seed)
    useful = {"wide": 4} if "gate" in on_b else {}
    assert_equals_model(q, Model(q, on_b, asymmetric, useful), sdk=sdk, soc=soc)


TWO_LAYERS = """(float[1,4,6,6] x) => (float y)
<float[5,4,3,3] w, float[5] b, float[5,5,1,1] v, float[5] c> { a = Conv(x, w, b)
      y = Conv(a, v, c) }"""


@pytest.mark.parametrize(("sdk", "on_b"), [("11.0", set()), ("11.1", {"a", "y"})])
def test_from_8_bits_to_16_and_back(sdk, on_b):
    q = quantize(TWO_LAYERS, types={"a": np.int16})
    assert_equals_model(q, Model(q, on_b, on_b), sdk=sdk)


@pytest.mark.parametrize("factor", [1e-2, 30, 1e7])
@pytest.mark.parametrize(("soc", "on_b"), [("TDA4VM", set()), ("AM68A", {"a", "y"})])
def test_small_and_large_biases(soc, on_b, factor):
    q = quantize(TWO_LAYERS)
    scaled(q, "b", factor)
    assert_equals_model(q, Model(q, on_b, on_b), soc=soc)
    notes = qopt.Simulator(q.model, "tidl", soc=soc).layers[1].notes
    squeezed = factor > (1e6 if on_b else 1)
    assert any("the bias costs the weights" in note for note in notes) == squeezed


@pytest.mark.parametrize(("factor", "kept"), [(1.9, 1), (100.5, 100)])
def test_a_bias_that_loses_to_its_truncated_factor_is_noted(factor, kept):
    """With Sx = 1 and Sw = 128, a bias b has the factor b, and should give y = b."""
    model = oracle.model(
        f"""(int8[1,1,1,1] x) => (float y) <float s = {{1}}, int8 o = {{0}},
      int8[1,1,1,1] w = {{1}}, float[1] b = {{{factor}}}, float t = {{{factor / 127}}}>
      {{ a = DequantizeLinear(x, s, o)  v = DequantizeLinear(w, s, o)  c = Conv(a, v, b)
         q = QuantizeLinear(c, t, o)  y = DequantizeLinear(q, t, o) }}""",
        opset=13,
    )
    simulator = qopt.Simulator(model, "tidl", soc="TDA4VM")
    y = simulator.run({"x": np.zeros((1, 1, 1, 1), np.int8)})["y"]
    assert y.item() == pytest.approx(kept, rel=0.02)
    assert any("too small" in note for note in simulator.layers[-1].notes) == (kept == 1)


def test_a_wide_input_starves_a_sigmoid_on_path_a():
    """The scales are those of a user's log: Sx = 0.01743 gave Sy = 2.23."""
    wide = {"x": (np.int8, 127 / 128 / 0.01743, 0), "y": (np.uint8, 1 / 255, 0)}
    q = quantize("(float[999] x) => (float y) { y = Sigmoid(x) }", codings=wide)
    feeds = {"x": np.linspace(-3959, 1865, 999, dtype=np.float32)}
    starved = qopt.Simulator(q.model, "tidl", sdk="10.1", soc="AM62A")
    y = starved.inspect(feeds)["y"]
    assert round(1 / y.scale, 2) == 2.23
    assert np.unique(y.data).tolist() == [0, 1, 2]
    assert "the wide range of its input leaves the output 3 levels" in starved.layers[1].notes
    cured = qopt.Simulator(q.model, "tidl", sdk="11.2", soc="AM62A").inspect(feeds)
    assert (round(1 / cured["y"].scale), round(127 * cured["x"].scale)) == (255, 6)


def test_a_transposed_inner_product_is_on_path_a():
    text = (
        "(float[3,9] x) => (float y) <float[7,9] w, float[7] b> { y = Gemm<transB = 1>(x, w, b) }"
    )
    q = quantize(text)
    assert_equals_model(q, Model(q, set(), set()))


@pytest.mark.parametrize("soc", ["TDA4VM", "AM68A"])
@pytest.mark.parametrize(
    "layers",
    [
        "y = Sub(a, x)",
        "y = Add(a, c)",
        "y = Mul(c, a)",
        "y = Concat<axis = 1>(a, a)",
        "y = ConvTranspose(a, v)",
        'y = Resize<mode = "linear">(a, , four)',
        "y = HardSwish(a)",
        "y = Pad(a, pads)",
    ],
)
def test_the_other_layers_stay_near_the_file(layers, soc):
    q = quantize(f"""(float[1,4,6,6] x) => (float y) <float[4,4,1,1] w, float[4,4,2,2] v,
      float[4,1,1] c, float[4] four = {{1, 1, 4, 4}}, int64[8] pads = {{0, 0, 1, 1, 0, 0, 1, 1}}>
      {{ a = Conv(x, w)  {layers} }}""")
    feeds = {"x": q.feeds["x"] / 2}
    expected, actual = (
        float_run(q.model, feeds)["y"],
        qopt.Simulator(q.model, "tidl", soc=soc).run(feeds)["y"],
    )
    assert np.abs(actual - expected).max() < 0.06 * np.abs(expected).max()


def test_a_model_remembers_its_chip():
    q = quantize(TWO_LAYERS)
    q.model.metadata_props.add(
        key="qopt",
        value='{"version": 1, "target": {"name": "tidl", "sdk": "10.1", "soc": "TDA4VM"}}',
    )
    assert_equals_model(q, Model(q, set(), set()))
    report = qopt.simulate(q.model, [q.feeds])
    assert (report.arithmetic, report.sdk, report.soc) == ("tidl", "10.1", "TDA4VM")

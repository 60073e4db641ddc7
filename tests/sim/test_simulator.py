"""`qopt.Simulator`: what moves, what falls back to float, what it shows, and what it refuses."""

import gc
import itertools
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import oracle
import pytest
from qdq import NETWORK, NETWORK_LAYOUT, assert_same, float_run, forms, quantize, with_outputs

import qopt
from qopt import kernels
from qopt.sim.program import Assembler

ARITHMETICS = [
    {},
    {"arithmetic": "tflite"},
    {"arithmetic": "tidl"},
    {"arithmetic": "tidl", "soc": "TDA4VM"},
]


def ints(name, *values):
    return f"int64[{len(values)}] {name} = {{{', '.join(map(str, values))}}}"


MOVES = [
    ("y = Transpose<perm = [0, 3, 1, 2]>(a)", []),
    ("y = Reshape(a, s)", [ints("s", 2, 4, 6, -1)]),
    ("y = Flatten<axis = 2>(a)", []),
    ("t = Unsqueeze(a, s)  y = Squeeze(t, s)", [ints("s", 2)]),
    (
        "y = Slice(a, s, e, ax, st)",
        [ints("s", -1, 1), ints("e", -99, 6), ints("ax", 3, 1), ints("st", -2, 3)],
    ),
    ("p, y = Split<axis = 1>(a, s)", [ints("s", 3, 5)]),
    ("p, r = Split<axis = 2, num_outputs = 2>(a)  y = Concat<axis = 3>(r, p)", []),
    ("y = Gather<axis = 1>(a, s)", [ints("s", -1, 0, 0)]),
    ("t = Unsqueeze(a, s)  y = Expand(t, e)", [ints("s", 1), ints("e", 3, 1, 1, 1)]),
    ("y = Tile(a, s)", [ints("s", 1, 2, 1, 3)]),
    ("y = Pad(a, s)", [ints("s", 0, 1, -1, 2, 0, 0, 3, -2)]),
    ("y = Pad(a, s, v)", [ints("s", 0, 0, 1, 2, 0, 0, 3, 0), "float v = {-30}"]),
    ('y = Pad<mode = "reflect">(a, s)', [ints("s", 0, 0, 1, 2, 0, 0, 3, 0)]),
    ('y = Pad<mode = "edge">(a, s, , ax)', [ints("s", 2, 1), ints("ax", -1)]),
    ("y = DepthToSpace<blocksize = 2>(a)", []),
    ('y = DepthToSpace<blocksize = 2, mode = "CRD">(a)', []),
    ("y = SpaceToDepth<blocksize = 2>(a)", []),
    ('y = Resize<nearest_mode = "ceil">(a, , , s)', [ints("s", 2, 8, 9, 5)]),
    (
        "y = MaxPool<kernel_shape = [3, 2], strides = [2, 3], ceil_mode = 1, "
        "pads = [0, 1, 0, 0]>(a)",
        [],
    ),
    ("y = MaxPool<kernel_shape = [2, 2], dilations = [2, 1]>(a)", []),
    (
        "t = Reshape(a, s)  u = Transpose<perm = [0, 2, 1, 3, 4]>(t)  y = Reshape(u, e)",
        [ints("s", 2, 2, 4, 4, 6), ints("e", 2, 8, 4, 6)],
    ),
]


@pytest.mark.parametrize("dtype", [np.int8, np.uint16])
@pytest.mark.parametrize("pairs_between", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("nodes", "constants"), MOVES)
def test_moved_codes_are_those_of_onnx(nodes, constants, channels_last, pairs_between, dtype):
    first = "MaxPool<kernel_shape = [1, 1]>" if channels_last else "Identity"
    declared = f"<{', '.join(constants)}>" if constants else ""
    text = f"(float[2,8,4,6] x) => (float y) {declared} {{ a = {first}(x)  {nodes} }}"
    q = quantize(text, dtype, bare=[] if pairs_between else ["a", "t", "u", "p", "r"])
    simulator = qopt.Simulator(q.model)
    assert_same(simulator.run(q.feeds), float_run(q.model, q.feeds))
    assert "float" not in forms(simulator).values()


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_with_and_without_fusion(seed):
    """Steps share memory and store into one another; watching every tensor turns that off."""
    random, names, lines, weights = np.random.default_rng(seed), ["x"], [], []
    for index in range(14):
        (a, b), y = random.choice(names[-4:], 2), f"t{index}"
        axis, op = random.integers(1, 4), random.choice(["Add", "Mul", "Sub"])
        weights.append(f"float[6,6,1,1] w{index}, float[6,12,1,1] v{index}")
        choices = [
            f"{y} = Conv({a}, w{index})",
            f"{y} = {op}({a}, {b})",
            f"{y} = {random.choice(['Tanh', 'Relu', 'Neg'])}({a})",
            f"{y} = Transpose<perm = {[0, *random.permutation([1, 2, 3]).tolist()]}>({a})",
            f"{y}c = Concat<axis = 1>({a}, {b})  {y} = Conv({y}c, v{index})",
            f"{y}c = Concat<axis = {axis}>({a}, {b}, {a})"
            f"{y}p, {y}, {y}r = Split<axis = {axis}, num_outputs = 3>({y}c)",
        ]
        lines.append(random.choice(choices))
        names.append(y)
    outputs = ", ".join(f"float {name}" for name in {names[-1], random.choice(names[1:])})
    text = f"(float[2,6,6,6] x) => ({outputs}) <{', '.join(weights)}> {{ {' '.join(lines)} }}"
    q = quantize(text, types={name: np.int16 for name in names if random.random() < 0.2}, seed=seed)
    for options in ARITHMETICS:
        simulator = qopt.Simulator(q.model, **options)
        seen, outputs = simulator.inspect(q.feeds), simulator.run(q.feeds)
        assert_same(outputs, {name: seen[name].dequantized() for name in outputs})
    # Each layer, given the codes that it read, is within a step of ONNX's float layer.
    seen = qopt.Simulator(q.model).inspect(q.feeds)
    cut = with_outputs(q.model, [f"{name}/codes" for name in seen])
    for node in cut.graph.node:
        if node.op_type == "DequantizeLinear" and (name := node.input[0][:-6]) in seen:
            node.input[0] += "/fed"
            cut.graph.initializer.append(
                onnx.numpy_helper.from_array(seen[name].data, node.input[0])
            )
    for name, codes in zip(seen, oracle.run(cut, q.feeds), strict=True):
        assert np.abs(codes.astype(int) - seen[name].data).max() <= 1, name


@pytest.mark.parametrize("options", ARITHMETICS)
def test_every_back_end_and_thread_count_agree(options):
    text = NETWORK.replace("2,3,20,20", "2,3,72,72").replace("[2,40,10,10]", "")
    q = quantize(text, types={"mixed": np.int16, "small": np.uint16}, **NETWORK_LAYOUT)
    expected = qopt.Simulator(q.model, **options).run(q.feeds)
    for backend in kernels.available_backends():
        with kernels.use_backend(backend):
            for threads in (1, 2, 5):
                assert_same(
                    qopt.Simulator(q.model, threads=threads, **options).run(q.feeds), expected
                )


def test_results_outlive_the_next_run_and_threads_take_turns():
    q = quantize(NETWORK, **NETWORK_LAYOUT)
    inputs = [{"x": q.feeds["x"] * np.float32(k)} for k in np.linspace(-1, 1, 12)]
    expected = [qopt.Simulator(q.model).run(feeds) for feeds in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(qopt.Simulator(q.model).run, inputs))
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("options", ARITHMETICS)
def test_a_dropped_simulator_frees_its_memory_without_the_cycle_collector(options, monkeypatch):
    q = quantize(
        "(float[1,3,8,8] x) => (float y) <float[4,3,3,3] w> "
        "{ a = Conv(x, w)  y = LpNormalization(a) }"
    )
    held, finish = [], Assembler.finish

    def recording(assembler, *arguments):
        program = finish(assembler, *arguments)
        held.extend(map(weakref.ref, [assembler, *program.calls]))
        return program

    monkeypatch.setattr(Assembler, "finish", recording)
    gc.disable()
    try:
        simulator = qopt.Simulator(q.model, **options)
        simulator.run(q.feeds)
        simulator.inspect(q.feeds)
        assert "float" in {layer.form for layer in simulator.layers}
        assert {type(ref()).__name__ for ref in held} == {"NoneType", "_Call"}
        del simulator
        assert not any(ref() for ref in held)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "given",
    [np.asfortranarray, lambda x: x.astype(np.float64), lambda x: np.broadcast_to(x, x.shape)],
    ids=["strided", "another type", "read-only"],
)
def test_inputs_are_read_in_place_and_outputs_share_nothing(given):
    q = quantize(
        "(float[1,3,24,24] x) => (float y, float same, float z) "
        "{ a = MaxPool<kernel_shape = [2, 2]>(x)  y = Sigmoid(a)  same = Identity(y)  "
        "z = Identity(x) }",
        bare=["same", "z"],
    )
    simulator, x = qopt.Simulator(q.model), q.feeds["x"]
    for feed in (x, -x, x[..., ::-1].copy()):  # the kernels check the first run only
        kept = given(feed.copy())
        results = simulator.run({"x": kept})
        assert_same(results, float_run(q.model, {"x": feed}))
        np.testing.assert_array_equal(kept, feed)
        arrays = [kept, *results.values()]
        assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_any_batch_and_size_through_quantized_shape_arithmetic():
    q = quantize(
        """(float[N,3,H,W] x) => (float y) <float[4,3,1,1] w, int64[1] rest = {-1}> {
      a = Conv(x, w)  size = Shape<end = 1>(a)  real = Cast<to = 1>(size)  whole = Round(real)
      count = Cast<to = 7>(whole)  s = Concat<axis = 0>(count, rest)  y = Reshape(a, s) }""",
        codings={"real": (np.uint8, 0.5, 0), "whole": (np.uint8, 1, 0)},
    )
    simulator = qopt.Simulator(q.model)
    with pytest.raises(qopt.QoptError, match="not known yet"):
        _ = simulator.layers
    for batch in (1, 2, 3, 4, 5, 6, 1):
        feeds = {
            "x": np.random.default_rng(batch).normal(size=(batch, 3, 7 - batch, 4)).astype("f")
        }
        difference = simulator.run(feeds)["y"] - float_run(q.model, feeds)["y"]
        assert np.abs(difference).max() <= 1.01 * q.codings["y"][1]
        assert forms(simulator) == {"x": "quantize", "a": "integer", "y": "move"}


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_elementwise_nodes_between_quantizers_are_one_table(dtype):
    text = """(float[1,4,9,9] x) => (float y)
      <float r = {1.414}, float one = {1}, float[1,1] h = {0.5}>
    { a = Div(x, r)  b = Erf(a)  c = Add(b, one)  d = Mul(x, c)  y = Mul(d, h) }"""
    q = quantize(text, dtype, bare=["a", "b", "c", "d", "one", "h"])
    simulator = qopt.Simulator(q.model)
    assert_same(simulator.run(q.feeds), float_run(q.model, q.feeds))
    assert [(layer.form, layer.ops) for layer in simulator.layers[1:]] == [
        ("table", ["Div", "Erf", "Add", "Mul", "Mul"])
    ]
    inner = float_run(with_outputs(q.model, ["b"]), q.feeds)["b"]
    np.testing.assert_array_equal(simulator.inspect(q.feeds, "b")["b"].data, inner)


def test_functions_that_look_alike_keep_their_own_constants():
    q = quantize(
        "(float[64] x) => (float a, float b, float c, float d, float e) "
        "<float two = {2}, float three = {3}> { a = LeakyRelu<alpha = 0.1>(x) "
        "b = LeakyRelu<alpha = 0.5>(x)  c = Sub(two, x)  d = Sub(x, two)  e = Sub(x, three) }",
        bare=["two", "three"],
    )
    simulator = qopt.Simulator(q.model)
    assert {layer.form for layer in simulator.layers} == {"quantize", "table"}
    assert_same(simulator.run(q.feeds), float_run(q.model, q.feeds))


def test_a_bias_and_activations_fold_into_a_product():
    text = """(float[5,9] x) => (float y)
      <float[9,8] w, float[8] b, float low = {-1}, float high = {2}>
    { p = MatMul(x, w)  s = Add(b, p)  r = Relu(s)  y = Clip(r, low, high) }"""
    q = quantize(text, bare=["p", "s", "r", "b"], codings={"y": (np.uint8, 0.05, 100)})
    simulator = qopt.Simulator(q.model)
    y = simulator.inspect(q.feeds)["y"]
    assert (y.data.min(), y.data.max(), y.saturated_low, y.saturated_high) == (100, 140, 0, 0)
    assert np.abs(y.dequantized() - float_run(q.model, q.feeds)["y"]).max() < 0.051
    assert simulator.layers[1].ops == ["MatMul", "Add", "Relu", "Clip"]
    with pytest.raises(qopt.QoptError, match="inside the layer 'y'"):
        simulator.inspect(q.feeds, ["p"])


@pytest.mark.parametrize(
    ("nodes", "bare", "form", "reason"),
    [
        ("y = LayerNormalization(x, c)", [], "float", "no integer form"),
        ("y = Conv(x, w)", ["w"], "float", "its weights are not"),
        ("y = Conv(x, w)", ["x"], "float", "its input is not quantized"),
        ("y = Conv(x, w)", ["y"], "sums", "no quantizer follows"),
        ("y = MatMul(x, x)", ["y"], "sums", "no quantizer follows"),
        ("y = Add(x, c)", ["c"], "float", "its constant is not quantized"),
        ("y = Sigmoid(x)", ["y"], "float", "its result is not quantized"),
        ('y = Resize<mode = "cubic">(x, , up)', [], "float", "only nearest and bilinear"),
        ("y, i = MaxPool<kernel_shape = [2, 2]>(x)", [], "float", "no integer form"),
        ("i = NonZero(x)  f = Cast<to = 1>(i)  y = Tanh(f)", [], "float", "cannot be planned"),
    ],
)
def test_a_layer_in_float_is_right_and_listed(nodes, bare, form, reason):
    constants = "<float[4,4,1,1] w, float[6] c, float[4] up = {1, 1, 2, 2}>"
    q = quantize(f"(float[1,4,6,6] x) => (float y) {constants} {{ {nodes} }}", bare=bare)
    simulator = qopt.Simulator(q.model)
    oracle.assert_close(simulator.run(q.feeds)["y"], float_run(q.model, q.feeds)["y"], 1e-5)
    (layer,) = (layer for layer in simulator.layers if layer.name == "y")
    assert layer.form == form
    assert reason in layer.notes[-1]


HAND_WRITTEN = {
    "codes in and out": """(int8[2,6] x) => (int8 y, float z)
      <float s = {0.1}, int8 o = {-3}, float t = {0.03}>
      { a = DequantizeLinear(x, s, o)  b = Tanh(a)  y = QuantizeLinear(b, t, o)
      z = DequantizeLinear(y, s) }""",
    "moves between Q and DQ": """(float[2,6] x) => (float y) <float s = {0.1}, int8 o = {-3}>
      { q = QuantizeLinear(x, s, o)  t = Transpose(q)  y = DequantizeLinear(t, s, o) }""",
    "two quantizers and a float reader": """(float[2,6] x) => (float y, float a)
      <float s = {0.1}, float t = {0.3}>
      { a = Abs(x)  p = QuantizeLinear(a, s)  q = QuantizeLinear(a, t)  b = DequantizeLinear(p, s)
        c = DequantizeLinear(q, t)  y = Max(b, c) }""",
    "scales per channel": """(float[1,2,3] x) => (float y)
      <float[2] s = {0.1, 0.02}, int8[2] o = {1, -5}>
      { q = QuantizeLinear(x, s, o)  y = DequantizeLinear(q, s, o) }""",
    "an embedding": """(int64[5] x) => (float y) <int8[3,4] e, float s = {0.1}>
      { t = DequantizeLinear(e, s)  y = Gather(t, x) }""",
    "turned weights": """(float[2,4] x) => (float y)
      <int8[3,4] e, float[3] s = {1, 0.5, 4}, float t = {0.25}>
      { w = DequantizeLinear<axis = 0>(e, s)  v = Transpose(w)  q = QuantizeLinear(x, t)
        a = DequantizeLinear(q, t)  y = MatMul(a, v) }""",
    "scales along the depth": """(float[2,3] x) => (float y)
      <int8[3,4] e, float[3] s = {1, 0.5, 4}, float t = {0.25}>
      { w = DequantizeLinear<axis = 0>(e, s)  q = QuantizeLinear(x, t)
      a = DequantizeLinear(q, t)  y = MatMul(a, w) }""",
    "4-bit weights in blocks": """(float[2,4] x) => (float y)
      <float[4,3] e, float[2,3] s = {1, 2, 4, 0.5, 0.125, 1}, float t = {0.25}>
      { n = QuantizeLinear<axis = 0, block_size = 2, output_dtype = 22>(e, s)
        w = DequantizeLinear<axis = 0, block_size = 2>(n, s)
        q = QuantizeLinear(x, t)  a = DequantizeLinear(q, t)  y = MatMul(a, w) }""",
    "a branch": """(float[4] x, bool c) => (float y) <float s = {0.1}>
      { q = QuantizeLinear(x, s)  a = DequantizeLinear(q, s)
        y = If<then_branch = t () => (float[4] p) { p = Neg(a) },
      else_branch = e () => (float[4] r) { r = Exp(a) }>(c) }""",
    "constant and input as outputs": """(float[4] x) => (float[4] x, float y)
      <int8[3] e, float s = {0.1}>
      { y = DequantizeLinear(e, s) }""",
    "half precision": """(float16[9] x) => (float16 y) <float16 s = {12288}>
      { q = QuantizeLinear(x, s)  a = DequantizeLinear(q, s)  y = Identity(a) }""",
}


@pytest.mark.parametrize("name", HAND_WRITTEN)
def test_unusual_files_mean_what_onnx_says(name):
    model = oracle.model(HAND_WRITTEN[name], opset=21)
    model.ir_version = 10
    feeds = oracle.feeds_for(model)
    if name == "codes in and out":
        feeds["x"] = np.arange(-18, 18, 3, dtype=np.int8).reshape(2, 6)
    simulator = qopt.Simulator(model)
    assert_same(simulator.run(feeds), float_run(model, feeds))
    assert simulator.inspect(feeds)


def test_saturation_counts_what_was_cut_and_not_what_merely_reached_the_end():
    codings = {"x": (np.int8, 1, 0), "y": (np.int8, 1, 0)}
    q = quantize("(float[8] x) => (float y) { y = Add(x, x) }", codings=codings)
    x = np.float32([-300, -128, -64, 0, 63, 64, 127, 128])
    seen = qopt.Simulator(q.model).inspect({"x": x})
    assert [(t.saturated_low, t.saturated_high) for t in seen.values()] == [(1, 1), (2, 3)]
    assert seen["y"].data.tolist() == [-128, -128, -128, 0, 126, 127, 127, 127]


@pytest.mark.parametrize("options", ARITHMETICS)
def test_a_products_saturation_is_that_of_its_float_result(options):
    text = "(float[1,8,20,20] x) => (float y) <float[9,8,1,1] w, float[9] b> { y = Conv(x, w, b) }"
    q = quantize(text, codings={"y": (np.int8, 0.03, -20)})
    y = qopt.Simulator(q.model, **options).inspect(q.feeds, "y")["y"]
    steps = float_run(with_outputs(q.model, ["y/raw"]), q.feeds)["y/raw"] / y.scale + y.zero_point
    expected = (steps < -128.5).sum(), (steps > 127.5).sum()
    assert min(expected) > 100
    assert (y.saturated_low, y.saturated_high) == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize(("bias", "wraps"), [(1000, False), (2**31 - 9, True)])
def test_headroom_and_an_accumulator_that_overflows(bias, wraps):
    model = oracle.model(
        f"""(uint8[1,2] x) => (int8 y)
      <float s = {{1}}, int8[2,1] w = {{100, 20}}, int32[1] b = {{{bias}}},
      float t = {{{bias / 50}}}, int8 o = {{0}}>
      {{ a = DequantizeLinear(x, s)  v = DequantizeLinear(w, s)  c = DequantizeLinear(b, s)
         g = Gemm(a, v, c)  y = QuantizeLinear(g, t, o) }}""",
        opset=13,
    )
    simulator, feeds = qopt.Simulator(model), {"x": np.uint8([[2, 10]])}
    y = simulator.inspect(feeds)["g"]
    for _ in range(2):  # the second run skips the kernels' checks
        assert simulator.run(feeds)["y"].item() == (-50 if wraps else 70)
    assert y.headroom == pytest.approx(31 - math.log2(bias + 401))
    assert (y.headroom < 0, y.data.item()) == (wraps, -50 if wraps else 70)


@pytest.mark.parametrize("arithmetic", ["onnx", "tidl"])
def test_a_dead_channel_of_16_bit_weights_keeps_its_bias(arithmetic):
    model = oracle.model(
        """(int16[1,1,1,1] x) => (float y)
      <float s = {0.00001}, int16[2,1,1,1] w = {20000, 100}, float[2] u = {0.0001, 1e-12},
      float[2] b = {0.5, 3}, float t = {0.0001}, int16 o = {0}>
      { a = DequantizeLinear(x, s, o)  v = DequantizeLinear<axis=0>(w, u)  c = Conv(a, v, b)
        q = QuantizeLinear(c, t, o)  y = DequantizeLinear(q, t, o) }""",
        opset=21,
    )
    y = qopt.Simulator(model, arithmetic).run({"x": np.full((1, 1, 1, 1), 10000, np.int16)})["y"]
    assert y.ravel() == pytest.approx([0.1 * 2 + 0.5, 3], abs=0.01)


def test_a_bias_of_another_scale_keeps_its_value():
    text = "(float[4,6] x) => (float y) <float[6,5] w, float[5] b> { y = Gemm(x, w, b) }"
    q = quantize(text)
    (scale,) = (t for t in q.model.graph.initializer if t.name == "x/scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(q.codings["x"][1] * np.float32(4), scale.name))
    difference = qopt.Simulator(q.model).run(q.feeds)["y"] - float_run(q.model, q.feeds)["y"]
    assert np.abs(difference).max() <= 1.01 * q.codings["y"][1]


SMALL = "(float[1,4] x) => (float y) { y = Relu(x) }"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arithmetic": "tflight"}, "did you mean 'tflite'"),
        ({"threads": 0}, "threads cannot be 0"),
        ({"soc": "AM62A"}, "add --arithmetic tidl"),
        ({"arithmetic": "tidl", "soc": "AM62A", "sdk": "11.0"}, "not released"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(qopt.QoptError, match=message):
        qopt.Simulator(quantize(SMALL).model, **options)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "no data for input 'x'"),
        ({"X": 0}, "did you mean 'x'"),
        ({"x": np.zeros(4)}, r"shape \[4\], not \[1, 4\]"),
        ({"x": np.full((1, 4), "a")}, "does not fit float32"),
        (np.zeros((1, 4)), "not a dict"),
    ],
)
def test_bad_inputs(feeds, message):
    with pytest.raises(qopt.QoptError, match=message):
        qopt.Simulator(quantize(SMALL).model).run(feeds)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (oracle.model(SMALL), "not quantized"),
        (quantize(SMALL, codings={"y": (np.uint8, 0, 0)}).model, "has the scale 0.0"),
        (oracle.model("(uint8[2,2] x) => (int32 y) { y = MatMulInteger(x, x) }"), "QDQ form"),
    ],
    ids=["float", "scale", "operators"],
)
def test_bad_models(model, message):
    with pytest.raises(qopt.QoptError, match=message):
        qopt.Simulator(model)


def test_an_index_out_of_range_is_named():
    simulator = qopt.Simulator(oracle.model(HAND_WRITTEN["an embedding"], opset=13))
    with pytest.raises(qopt.QoptError, match="index 3, and has 3 entries"):
        simulator.run({"x": [0, 1, 3, -3, 0]})


@pytest.mark.parametrize("length", [1023, 1024, 2047, 4095])
def test_a_long_flat_softmax_rounds_to_zero_in_litert_arithmetic(length):
    """Each share is under half a step."""
    codings = {"x": (np.int8, 0.1, 0), "y": (np.int8, 1 / 256, -128)}
    text = f"(float[2,{length}] x) => (float y) {{ y = Softmax(x) }}"
    simulator = qopt.Simulator(quantize(text, np.int8, codings=codings).model, "tflite")
    assert simulator.layers[-1].form == "integer"
    assert not simulator.run({"x": np.zeros((2, length), np.float32)})["y"].any()


def test_a_slice_whose_bounds_numpy_reads_otherwise():
    """ONNX moves a start before the first element onto it; NumPy would give nothing."""
    bounds = ", ".join([ints("s", -9), ints("e", -99), ints("ax", 1), ints("st", -1)])
    q = quantize(f"(float[2,4] x) => (float y) <{bounds}> {{ y = Slice(x, s, e, ax, st) }}")
    assert_same(qopt.Simulator(q.model).run(q.feeds), float_run(q.model, q.feeds))


def test_activations_with_a_scale_for_each_channel_are_named_as_the_cause():
    """As NNCF writes them before a depthwise convolution."""
    model = oracle.model(
        """(float[1,2,3,3] x) => (float y) <float[2] s = {0.1, 0.02}, int8[2] o = {0, 0},
      int8[2,1,1,1] e = {3, -5}, float t = {0.5}>
      { q = QuantizeLinear(x, s, o)  a = DequantizeLinear(q, s, o)  w = DequantizeLinear(e, t)
        y = Conv<group = 2>(a, w) }""",
        opset=13,
    )
    simulator, feeds = qopt.Simulator(model, "tidl"), oracle.feeds_for(model)
    assert_same(simulator.run(feeds), float_run(model, feeds))
    assert "only its first scale" in simulator.layers[0].notes[-1]
    assert simulator.layers[-1].notes == ["its input is not 8 or 16 bits with one scale"]


@pytest.mark.parametrize(
    ("arithmetic", "op", "options", "remark"),
    [
        ("onnx", "Conv", {}, None),
        ("onnx", "Conv", {"dtype": np.int16}, "runs 16 bits in float"),
        ("onnx", "Conv", {"weight_type": np.int16}, "runs 16 bits in float"),
        ("onnx", "ConvTranspose", {}, "runs it in float"),
        ("tflite", "Conv", {"weight_type": np.uint8}, None),
        ("tflite", "Conv", {"dtype": np.int16, "symmetric": True}, None),
        ("tflite", "Conv", {"dtype": np.int16}, "a zero point at 16 bits"),
        (
            "tflite",
            "Conv",
            {"dtype": np.int8, "symmetric": True, "types": {"y": np.int16}},
            "width",
        ),
        ("tflite", "Conv", {"weight_type": np.int16}, "symmetric 8-bit"),
    ],
)
def test_exactness_is_not_claimed_beyond_what_was_compared(arithmetic, op, options, remark):
    text = f"(float[1,4,6,6] x) => (float y) <float[4,4,1,1] w> {{ y = {op}(x, w) }}"
    notes = qopt.Simulator(quantize(text, **options).model, arithmetic).layers[-1].notes
    assert [remark in note for note in notes] == ([True] if remark else [])


def test_a_free_size_that_the_model_cannot_take_is_named():
    q = quantize("(float[1,T] x) => (float y) <float[3,5] w> { y = MatMul(x, w) }")
    with pytest.raises(qopt.QoptError, match=r"(?s)'x' of shape \[1, 4\].*--shape"):
        qopt.Simulator(q.model).run({"x": np.zeros((1, 4))})

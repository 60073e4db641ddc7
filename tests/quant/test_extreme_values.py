"""Values that must not set a range or be quantized: masks, anchors, and a detector's decoding."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from oracle import model, run
from quantized_models import activations, constants, data, network, quantized, scaled, sqnr

import qopt

TARGETS = ["rvc4", "tidl", "hailo"]
LARGEST = float(np.finfo(np.float32).max)
WINDOWS = (np.arange(16) // 8)[:, None] == np.arange(16) // 8


def with_constant(proto, name, array):
    (tensor,) = (tensor for tensor in proto.graph.initializer if tensor.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(array, np.float32), name))
    return proto


def attention(masking, inputs="", more="", ending="y = MatMul(p, v)"):
    proto = model(f"""(float[1,16,16] x {inputs}) => (float[1,16,16] y)
        <float[16,16] wq, float[16,16] wk, float[16,16] wv, float one={{1}}, float zero={{0}} {more}> {{
        q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) t = Transpose<perm=[0,2,1]>(k)
        s = MatMul(q, t) {masking} p = Softmax(z) {ending} }}""")
    return scaled(proto, wq=0.125, wk=0.125, wv=0.25)


def worst_db(result):
    """In the chip's arithmetic."""
    assert result.report.ok, result.report.problems
    return min(output.sqnr_db for output in result.report.outputs)


@pytest.mark.parametrize("target", ["rvc4", "tidl"])
@pytest.mark.parametrize("level", [-60, -1000, -1e9, -LARGEST, -np.inf])
def test_a_constant_mask_of_any_size_sets_no_range(target, level):
    original = attention("z = Add(s, m)", more=", float[16,16] m")
    bias = np.random.default_rng(0).normal(size=(16, 16))
    with_constant(original, "m", np.where(WINDOWS, bias, level))
    result = quantized(original, target)
    assert min(worst_db(result), sqnr(original, result.model, data(original))) > 24
    assert not result.report.wide.tensors


def test_masks_of_two_sizes_in_one_constant_set_no_range():
    original = attention("z = Add(s, m)", more=", float[16,16] m")
    with_constant(original, "m", np.where(WINDOWS, 0, [-1e4, -np.inf] * 8))
    assert sqnr(original, quantized(original, precision="int8").model, data(original)) > 24


@pytest.mark.parametrize("level", [-100, -1e4, -LARGEST, -np.inf])
def test_a_mask_that_is_an_input_sets_no_range_and_is_not_called_constant(level):
    original = attention("z = Add(s, m)", ", float[1,1,16] m")
    masks = (np.where(np.arange(16) < 6 + n % 9, 0, level).reshape(1, 1, 16) for n in range(24))
    feeds = [feed | {"m": np.float32(m)} for feed, m in zip(data(original), masks, strict=True)]
    result = quantized(original, "tidl", feeds)
    assert min(worst_db(result), sqnr(original, result.model, feeds)) > 24
    assert not result.report.warnings
    assert not result.report.wide.tensors


@pytest.mark.parametrize(
    "masking",
    [
        "n = Sub(one, m) f = Mul(n, low) z = Add(s, f)",
        "n = Sub(m, one) high = Neg(low) f = Mul(n, high) z = Add(s, f)",
        "n = Sub(one, m) high = Neg(low) f = Mul(n, high) z = Sub(s, f)",
        "f = Log(m) z = Add(s, f)",
        "b = Cast<to=9>(m) z = Where(b, s, low)",
        "b = Cast<to=9>(m) f = Where(b, zero, low) e = Equal(f, low) g = Where(e, low, f) z = Add(s, g)",
    ],
)
def test_a_mask_is_found_however_it_is_made(masking):
    original = attention(masking, ", float[1,1,16] m", ", float low={-1e9}")
    keep = np.float32(np.arange(16) < 9).reshape(1, 1, 16)
    feeds = [feed | {"m": keep} for feed in data(original)]
    result = quantized(original, "rvc4", feeds, precision="int8")
    assert sqnr(original, result.model, feeds) > 24


def test_scores_far_apart_without_a_mask_are_all_kept():
    original = attention("z = Add(s, m)", more=", float[16,1] m")
    with_constant(original, "m", np.where(np.arange(16) < 8, 0, -20)[:, None])
    assert sqnr(original, quantized(original).model, data(original)) > 24


@pytest.mark.parametrize("target", TARGETS)
def test_rows_that_are_all_masked_still_meet_their_guard(target):
    original = attention(
        "m = Where(keep, zero, never) z = Add(s, m)",
        ", bool[1,16,16] keep",
        ", float never={-inf}",
        "e = IsNaN(p) g = Where(e, zero, p) y = MatMul(g, v)",
    )
    real = np.arange(16) < 11
    feeds = [feed | {"keep": (real[:, None] & real)[None]} for feed in data(original)]
    result = quantized(original, target, feeds)
    assert np.abs(run(result.model, feeds[0])[0][0, 11:]).max() < 0.05
    assert sqnr(original, result.model, feeds) > 24
    assert not [warning for warning in result.report.warnings if warning.kind == "not_finite"]


@pytest.mark.parametrize("invalid", [LARGEST, np.inf, -np.inf])
def test_invalid_anchors_before_a_sigmoid_set_no_range(invalid, tmp_path):
    original = model("""(float[1,8,16] x) => (float[1,8,4] y) <float[16,4] w, float[8,4] anchors>
        { d = MatMul(x, w) a = Add(d, anchors) y = Sigmoid(a) }""")
    anchors = constants(original)["anchors"].copy()
    anchors[:2] = invalid
    original = with_constant(scaled(original, w=0.2), "anchors", anchors)
    report = qopt.convert(original, tmp_path / "out", "tidl", data=data(original))
    assert report.ok
    assert sqnr(original, tmp_path / "out/quantized.onnx", data(original)) > 30


HEAD = """(float[1,3,16,16] x) => (float[1,8,64] y)
    <float[16,3,3,3] w, float[4,16,1,1] u, float[4,16,1,1] v, float side={640}, int64[3] rows={1,4,64}> {
    a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w) r = Relu(a)
    p = Conv(r, u) places = Reshape(p, rows) shares = Sigmoid(places) boxes = Mul(shares, side)
    c = Conv(r, v) logits = Reshape(c, rows) scores = Sigmoid(logits) y = Concat<axis=1>(boxes, scores) }"""


def head():
    return scaled(model(HEAD), w=0.2, u=0.3, v=0.3)


@pytest.mark.parametrize("target", TARGETS)
def test_a_decoding_stays_in_float_and_each_vendor_gets_it_so(target, tmp_path):
    original, feeds = head(), data(head())
    result = quantized(original, target)
    assert {"p", "c"} <= activations(result.model).keys()
    assert not {"boxes", "scores", "y"} & activations(result.model).keys()
    for part in (np.s_[:, :4], np.s_[:, 4:]):
        assert sqnr(original, result.model, feeds, part=part) > 30
    for name, given in (("quantized", result.model), ("float", original)):
        folder = tmp_path / name
        assert qopt.export(given, folder, target).ok
        if target == "tidl":
            denied = json.loads((folder / "options.json").read_text())["compile"]
            nodes = {
                node.name: node.op_type for node in onnx.load(folder / "model.onnx").graph.node
            }
            kinds = {nodes[node] for node in denied["deny_list:layer_name"].split(",")}
            assert kinds == {"Reshape", "Sigmoid", "Mul", "Concat"}
            continue
        raw = run(folder / "model.onnx", feeds[0])
        (found,) = run(folder / "tail.onnx", dict(zip("pc", raw, strict=True)))
        assert np.abs(found - run(original, feeds[0])[0])[:, 4:].max() < 0.03


def test_the_decoding_can_be_quantized_on_request_and_is_then_found_unusable():
    report = quantized(head(), decode_on_npu=True, precision="int8", method="minmax").report
    assert not report.ok
    assert [output.problem for output in report.outputs] == [None, "constant"]


def test_naming_a_tensor_of_the_decoding_is_no_error():
    report = quantized(head(), precision={"y": "int16"}).report
    assert "'y' stays in float on the host, with the decoding" in report.notes


def test_a_classifiers_softmax_and_an_even_concat_stay_on_the_chip():
    original = model("""(float[1,8] x) => (float[1,4] y, float[1,8] z) <float[8,4] u, float[8,4] v>
        { a = MatMul(x, u) b = MatMul(x, v) y = Softmax(a) z = Concat<axis=1>(a, b) }""")
    assert quantized(original).report.float_nodes == []


@pytest.mark.parametrize("target", TARGETS)
def test_channels_of_very_different_size_in_the_last_layer_each_keep_their_digits(target):
    original = model(
        "(float[1,8,4,4] x) => (float[1,4,4,4] y) <float[4,8,1,1] w> { y = Conv(x, w) }"
    )
    original = scaled(original, w=np.array([640, 480, 0.2, 0.2]))
    result = quantized(original, target).model
    for channel in range(4):
        assert sqnr(original, result, data(original), part=np.s_[:, channel]) > 28


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("ending", "level"),
    [("Identity", -1e9), ("Identity", -np.inf), ("Softmax", -1e4), ("Sigmoid", -np.inf)],
)
def test_a_mask_that_is_merged_into_a_bias_drowns_no_other_channel(target, ending, level):
    original = model(f"""(float[1,8,16] x) => (float[1,8,16] y) <float[16,16] w, float[16] m>
        {{ a = MatMul(x, w) b = Add(a, m) y = {ending}(b) }}""")
    original = with_constant(scaled(original, w=0.25), "m", [0.5] * 12 + [level] * 4)
    result, feeds = quantized(original, target, precision="int8").model, data(original)
    assert sqnr(original, result, feeds, part=np.s_[..., :12]) > 26
    assert run(result, feeds[0])[0][..., 12:].max() <= (level if ending == "Identity" else 1e-5)


def test_an_unknown_model_that_is_poor_by_both_measures_is_no_success():
    original = model("""(float[1,1] t) => (float[1,16] y) <float[1,16] rates>
        { m = MatMul(t, rates) y = Sin(m) }""")
    with_constant(original, "rates", np.logspace(0, -3, 16)[None])
    feeds = [{"t": np.float32([[t]])} for t in np.random.default_rng(0).uniform(0, 200, 24)]
    result = quantized(original, "rvc4", feeds, precision={"t": "int8"})
    assert 6 < sqnr(original, result.model, feeds) < 12
    assert not result.report.ok


@pytest.mark.parametrize("target", ["rvc4", "tidl"])
def test_a_large_offset_in_the_output_hides_no_error(target):
    original = model("""(float[1,8,4,4] x) => (float[1,4,4,4] y)
        <float[4,8,1,1] w, float[4] b={1000,1000,1000,1000}> { y = Conv(x, w, b) }""")
    original, feeds = scaled(original, w=0.35), data(original)

    def variance_kept(result):
        right, found = (np.array([run(m, f)[0] for f in feeds]) for m in (original, result.model))
        return 1 - np.square(found - right).mean() / right.var()

    narrow = quantized(original, target, precision="int8")
    assert max(narrow.report.score.kept, variance_kept(narrow)) < 0.5
    assert variance_kept(quantized(original, target)) > 0.97


@pytest.mark.parametrize(
    ("x", "state", "is_usable"), [(None, 0, False), (None, 3, True), (2, 3, False)]
)
def test_data_that_give_an_input_no_range_are_no_success(x, state, is_usable):
    original = model("""(float[1,8] x, float[1,8] state) => (float[1,4] y) <float[8,4] w>
        { s = Add(x, state) y = MatMul(s, w) }""")
    flat = {n: np.full((1, 8), v, "f") for n, v in (("x", x), ("state", state)) if v is not None}
    report = quantized(original, feeds=[feed | flat for feed in data(original)]).report
    assert report.ok == is_usable
    assert any("'state' is" in problem for problem in report.problems) != is_usable


@pytest.mark.parametrize("target", TARGETS)
def test_class_offsets_before_nms_are_not_quantized(target):
    original = model(
        """(float[1,8,6] x) => (int64[N,3] kept) <float[6,4] u, float[6,6] v,
        float[1,8,4] anchors, float apart={7680}, int64[1] most={9}, float[1] iou={0.5}, int64[3] row={1,1,8}> {
        d = MatMul(x, u) boxes = Add(d, anchors) l = MatMul(x, v) c = Sigmoid(l)
        best = ReduceMax<axes=[2]>(c) scores = Reshape(best, row) label = ArgMax<axis=2>(c)
        number = Cast<to=1>(label) offset = Mul(number, apart) moved = Add(boxes, offset)
        kept = NonMaxSuppression(moved, scores, most, iou) }""",
        17,
    )
    corners = np.arange(4).repeat(2)[None, :, None] * 160 + np.array([0, 0, 80, 80])
    with_constant(original, "anchors", corners)
    with_constant(original, "v", np.eye(6) + 0.02 * constants(original)["v"])
    labels = np.eye(6)[np.array([5, 0, 3, 4]).repeat(2)]
    feeds = [{"x": np.float32(0.1 * feed["x"] + 3 * labels)} for feed in data(original)]
    result = quantized(original, target, feeds)
    assert result.report.ok
    assert sorted(run(result.model, feeds[0])[0][:, 2] // 2) == [0, 1, 2, 3]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "ending",
    ["y = Log(p)", "e = Add(p, tiny) y = Log(e)", "l = Log(p) y = MatMul(l, v)"],
)
def test_the_log_of_small_probabilities_survives(target, ending):
    original = model(f"""(float[1,16] x) => (float[1,10] y) <float[16,10] w, float[10,10] v, float tiny={{1e-9}}>
        {{ h = MatMul(x, w) p = Softmax(h) {ending} }}""")
    original = scaled(original, w=0.6)
    assert sqnr(original, quantized(original, target).model, data(original)) > 26


def drowned():
    original = model("""(float[1,3,8,8] a, float[1,3,8,8] b) => (float[1,4,6,6] y) <float[4,3,3,3] w>
        { d = Sub(a, b) y = Conv(d, w) }""")
    return original, lambda gap: [
        f | {"b": f["a"] + np.float32(gap) * f["b"]} for f in data(original)
    ]


def test_noise_is_no_success(tmp_path):
    original, feeds = drowned()
    report = quantized(original, "tidl", feeds(3e-6)).report
    assert not report.ok
    assert report.outputs[0].problem in ("noise", "constant")
    assert not qopt.convert(original, tmp_path / "out", "tidl", data=feeds(3e-6)).ok


def test_a_model_that_8_bits_ruin_gets_16_unless_8_were_asked_for():
    original, feeds = drowned()
    result = quantized(original, "rvc4", feeds(3e-3))
    assert result.report.ok
    assert sqnr(original, result.model, feeds(3e-3)) > 19
    assert not quantized(original, "rvc4", feeds(3e-3), precision="int8").report.ok


@pytest.mark.parametrize("soc", ["AM62A", "TDA4VM"])
def test_the_figure_is_the_one_that_the_simulator_gives(soc):
    original, feeds = network(), data(network())
    result = quantized(original, "tidl", soc=soc)
    simulator = qopt.Simulator(result.model, "tidl", soc=soc)
    right = np.array([run(original, feed)[0] for feed in feeds])
    noise = np.square([simulator.run(feed)["y"] for feed in feeds] - right).sum()
    assert worst_db(result) == pytest.approx(
        10 * np.log10(np.square(right).sum() / noise), abs=0.02
    )
    assert soc in result.report.checked_against
    assert np.array_equal(
        qopt.Simulator(result.model).run(feeds[0])["y"], simulator.run(feeds[0])["y"]
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_float16_model_is_taken_as_it_is(target, tmp_path):
    original = model("""(float16[1,3,8,8] x) => (float16[1,4,6,6] y) <float16[8,3,3,3] w, float16[4,8,1,1] v>
        { a = Conv(x, w) r = Relu(a) y = Conv(r, v) }""")
    feeds = data(original)
    result = qopt.quantize(original, feeds, target)
    ports = [*result.model.graph.input, *result.model.graph.output]
    assert [(p.name, p.type.tensor_type.elem_type) for p in ports] == [("x", 10), ("y", 10)]
    assert sqnr(original, result.model, feeds) > 28
    assert qopt.analyze(original, result.model, data=feeds).sqnr_db > 28
    assert qopt.export(result.model, tmp_path / "exported", data=feeds).agreement.sqnr_db > 28
    assert qopt.convert(original, tmp_path / "converted", target, data=feeds).ok


@pytest.mark.parametrize("target", TARGETS)
def test_a_plain_session_multiplies_no_unsigned_by_signed_bytes(target, tmp_path):
    """Those are the kernels that saturate on x86 without VNNI."""
    original = attention("z = Mul(s, one)")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(quantized(original, target).model.SerializeToString(), options)
    optimized = onnx.load(tmp_path / "optimized.onnx")
    products = [node for node in optimized.graph.node if node.op_type == "QLinearMatMul"]
    assert products
    assert {constants(optimized)[node.input[5]].dtype.name for node in products} == {"uint8"}


def test_a_file_of_mixed_widths_passes_onnxruntimes_optimizer():
    original = model("""(float[1,4,8] x) => (float[1,4,8] y) <float[8,8] w, float[8] b, float[8,8] v, float[8] c,
        float[1,4,8] g> { m = MatMul(x, w) a = Add(m, b) r = Mul(a, g) n = MatMul(r, v) y = Add(n, c) }""")
    result, feed = quantized(original, "tidl", precision={"y": "int16"}).model, data(original)[0]
    (found,) = onnxruntime.InferenceSession(result.SerializeToString()).run(None, feed)
    assert np.abs(found - run(original, feed)[0]).max() < 0.05 * np.abs(found).max()


@pytest.mark.parametrize("span", [(0, 1e39), (0, np.inf), (-2e38, 2e38)])
def test_a_range_near_the_end_of_float32_is_called_too_large(span):
    with pytest.raises(qopt.QoptError, match="is too large"):
        qopt.quantize(network(), None, "tidl", ranges={"x": span})


def test_a_silu_of_large_values_can_be_searched():
    original = model("""(float[1,3,8,8] x) => (y) <float[8,3,3,3] w, float[4,8,1,1] v>
        { a = Conv(x, w) s = Sigmoid(a) m = Mul(a, s) y = Conv(m, v) }""")
    original = scaled(original, w=15)
    assert sqnr(original, quantized(original, max_16bit=1).model, data(original)) > 30

"""Cuts, folded preprocessing and changes of type, each against the same done by hand."""

import numpy as np
import onnx
import onnx.parser
import pytest
from oracle import assert_close, feeds_for, model, ops, run, session

import qopt

NETWORK = """(float[1,3,8,8] x) => (y, z) <float[4,3,3,3] w, int64[1] k={2}> {
    [conv] c = Conv(x, w) [relu] r = Relu(c) s = Shape(c) [tanh] t = Tanh(r) f = Reshape(t, s)
    [join] y = Add(f, c) [flat] l = Flatten(y) [sign] g = Sign(l) z = Mul(g, l) }"""
MEAN, STD = np.array([120.0, 110, 100]), np.array([60.0, 50, 40])


def names(infos):
    return [info.name for info in infos]


def run_named(proto, available):
    opened = session(proto)
    results = opened.run(None, {info.name: available[info.name] for info in opened.get_inputs()})
    return dict(zip(names(opened.get_outputs()), results, strict=True))


def assert_runs_in_turn(original, result):
    for part in (result.model, result.tail):
        onnx.checker.check_model(part, full_check=True)
    available = feeds_for(original)
    expected = run_named(original, available)
    available |= run_named(result.model, available)
    available |= run_named(result.tail, available)
    assert_close([available[name] for name in expected], list(expected.values()))
    assert result.report.verification.status == "equal"


@pytest.mark.parametrize(
    ("end", "outputs", "tail_inputs"),
    [
        (["join"], ["y"], ["y"]),
        (["t", "conv"], ["t", "c"], ["t", "c"]),
        (["relu"], ["r"], ["x", "r"]),  # the tail computes the skipped tensor again
    ],
)
def test_end_cuts_at_tensors_or_nodes_and_the_tail_does_the_rest(end, outputs, tail_inputs):
    original = model(NETWORK)
    result = qopt.rewrite(original, "tidl", end=end)
    assert (names(result.model.graph.output), names(result.tail.graph.input)) == (
        outputs,
        tail_inputs,
    )
    assert_runs_in_turn(original, result)


@pytest.mark.parametrize("start", ["relu", "c"])
def test_start_makes_an_input_of_what_the_node_reads(start):
    result = qopt.rewrite(model(NETWORK), "tidl", start=start, end="join")
    c = np.random.default_rng(0).standard_normal((1, 4, 6, 6), np.float32)
    assert_close(run(result.model, {"c": c}), [np.tanh(np.maximum(c, 0)) + c])
    assert result.report.verification.status == "equal"


def test_cut_tail_takes_off_only_what_it_must():
    original = model(NETWORK)
    result = qopt.rewrite(original, "tidl", cut_tail=True)
    assert (result.report.ok, ops(result.tail)) == (True, ["Sign", "Mul"])
    assert_runs_in_turn(original, result)


def test_cut_tail_takes_off_a_detectors_nms():
    original = model("""(float[1,12,4] x) => (y) <int64[1] most={5}, float overlap={0.5}> {
        boxes = Sigmoid(x) t = Transpose<perm=[0,2,1]>(x) scores = Tanh(t)
        y = NonMaxSuppression(boxes, scores, most, overlap) }""")
    result = qopt.rewrite(original, "tidl", cut_tail=True)
    assert (result.report.ok, ops(result.tail)) == (True, ["NonMaxSuppression"])
    assert_runs_in_turn(original, result)


def test_cut_tail_leaves_a_leading_cpu_node_and_a_whole_model_alone():
    embedding = model("(int64[4] i) => (y) <float[9,3] t> { e = Gather(t, i) y = Relu(e) }")
    assert qopt.rewrite(embedding, "tidl", cut_tail=True).tail is None


def test_tail_is_saved_beside_the_model(tmp_path):
    written = qopt.rewrite(model(NETWORK), "tidl", end="y").save(tmp_path / "net.onnx")
    assert [path.name for path in written] == ["net.onnx", "net.tail.onnx"]
    assert ops(onnx.load(written[1])) == ["Flatten", "Sign", "Mul"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"end": "rleu"}, "did you mean 'relu'"),
        ({"end": "w"}, "is a constant"),
        ({"start": "tanh", "end": "conv"}, "do not depend on the start"),
        ({"start": "r", "end": "r"}, "no node lies between"),
        ({"end": "r", "cut_tail": True}, "both say where"),
        ({"uint8": True}, "add --fold-preprocessing"),
        ({"fold_preprocessing": True, "mean": [1, 2]}, "3 channels"),
        ({"fold_preprocessing": True, "std": 0}, "cannot be 0"),
        ({"fold_preprocessing": True, "mean": {"xx": 1}}, "unknown input"),
    ],
)
def test_impossible_edit_is_refused(options, message):
    with pytest.raises(qopt.QoptError, match=message):
        qopt.rewrite(model(NETWORK), "tidl", **options)


def conv_model(pad, group=1):
    pads = ",".join([str(pad)] * 4)
    return model(
        f"(float[1,3,6,7] x) => (y) <float[3,{3 // group},3,3] w> {{ y = Conv<pads=[{pads}], group={group}>(x, w) }}"
    )


@pytest.mark.parametrize(
    ("pad", "group", "options", "expected"),
    [
        (0, 1, {}, ["Conv"]),
        (0, 1, {"swap_rb": True}, ["Conv"]),
        (1, 1, {"swap_rb": True}, ["Add", "Conv"]),
        (
            1,
            1,
            {"swap_rb": True, "nhwc": True, "uint8": True},
            ["Cast", "Transpose", "Add", "Conv"],
        ),
        (1, 3, {"swap_rb": True}, ["Add", "Gather", "Conv"]),
    ],
)
def test_preprocessing_folds_as_far_as_is_exact(pad, group, options, expected):
    original = conv_model(pad, group)
    result = qopt.rewrite(original, "tidl", fold_preprocessing=True, mean=MEAN, std=STD, **options)
    assert (ops(result.model), result.report.ok, result.report.dropped) == (expected, True, [])
    image = np.random.default_rng(0).integers(0, 256, (1, 6, 7, 3), np.uint8)
    by_hand = ((image[..., ::-1] if options.get("swap_rb") else image) - MEAN) / STD
    fed = image if options.get("nhwc") else image.transpose(0, 3, 1, 2)
    assert_close(
        run(result.model, {"x": fed if options.get("uint8") else fed.astype(np.float32)}),
        run(original, {"x": by_hand.transpose(0, 3, 1, 2).astype(np.float32)}),
    )
    assert qopt.verify(original, result.model).ok


def test_preprocessing_folds_into_a_model_that_takes_nhwc():
    original = model(
        "(float[1,6,7,3] x) => (y) <float[4,3,3,3] w> { t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w) }"
    )
    result = qopt.rewrite(
        original, "tidl", fold_preprocessing=True, mean="imagenet", std="imagenet"
    ).model
    image = np.random.default_rng(0).uniform(0, 255, (1, 6, 7, 3)).astype(np.float32)
    by_hand = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert ops(result) == ["Transpose", "Conv"]
    assert_close(run(result, {"x": image}), run(original, {"x": by_hand.astype(np.float32)}))


def test_preprocessing_is_never_folded_twice():
    once = qopt.rewrite(conv_model(1), "tidl", fold_preprocessing=True, std=255).model
    assert qopt.rewrite(once, fold_preprocessing=True, std=255).model == once
    with pytest.raises(qopt.QoptError, match="twice"):
        qopt.rewrite(once, fold_preprocessing=True, std=128)


def test_mean_alone_does_not_change_the_model():
    result = qopt.rewrite(conv_model(0), "tidl", mean=MEAN)
    assert result.model == qopt.rewrite(conv_model(0), "tidl").model
    assert "only with --fold-preprocessing" in result.report.notes[0]


@pytest.mark.parametrize(("kind", "code"), [("float16", 10), ("double", 11)])
def test_float32_converts_weights_casts_and_bodies(kind, code):
    original = model(f"""({kind}[2,4] x, float[2,3] v, bool c) => (y) <{kind}[4,3] w> {{
        m = MatMul(x, w) h = Cast<to={code}>(v) a = Add(m, h)
        y = If(c) <then_branch = t () => ({kind}[2,3] p) {{ k = Cast<to={code}>(v) p = Add(a, k) }},
                   else_branch = e () => ({kind}[2,3] q) {{ q = Neg(a) }}> }}""")
    result = qopt.rewrite(original, "tidl", float32=True)
    onnx.checker.check_model(result.model, full_check=True)
    assert (ops(result.model), result.report.verification.status) == (
        ["MatMul", "Add", "If"],
        "equal",
    )
    feeds = feeds_for(original)
    (single,) = run(result.model, feeds | {"x": feeds["x"].astype(np.float32)})
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, run(original, feeds)[0], atol=0.01)


def test_int32_inputs_need_no_cast_where_their_readers_take_them():
    original = model("""(int64[1,4] ids, int64[1,4] mask) => (y) <float[9,3] t, int64[1] a={2}> {
        e = Gather(t, ids) u = Unsqueeze(mask, a) f = Cast<to=1>(u) y = Mul(e, f) }""")
    result = qopt.rewrite(original, "tidl", int32_inputs=True)
    assert sorted(ops(result.model)) == ["Cast", "Gather", "Mul", "Unsqueeze"]
    feeds = {"ids": np.array([[8, 0, 3, 5]]), "mask": np.array([[1, 1, 0, 1]])}
    narrow = {name: array.astype(np.int32) for name, array in feeds.items()}
    assert_close(run(result.model, narrow), run(original, feeds))


def test_tail_takes_a_shared_input_as_the_model_now_does():
    original = model(
        "(float[1,3,4,4] x, int64[1] n) => (y) <float[3,3,1,1] w> { f = Cast<to=1>(n) c = Conv(x, w) m = Mul(c, f) a = Add(m, x) g = Cast<to=1>(n) y = Mul(a, g) }"
    )
    options = {"mean": MEAN, "std": STD, "fold_preprocessing": True, "int32_inputs": True}
    result = qopt.rewrite(original, "tidl", end="m", uint8=True, **options)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 3, 4, 4), np.uint8)
    available = {"x": pixels, "n": np.int32([3])}
    available |= run_named(result.model, available)
    by_hand = ((pixels - MEAN[:, None, None]) / STD[:, None, None]).astype(np.float32)
    expected = run(original, {"x": by_hand, "n": np.int64([3])})
    assert_close([run_named(result.tail, available)["y"]], expected)


def test_float16_model_is_verified_with_both_edits():
    original = model("(float16[1,3,4,4] x) => (y) <float16[3,3,1,1] w> { y = Conv(x, w) }")
    result = qopt.rewrite(original, "tidl", float32=True, fold_preprocessing=True, std=[255])
    assert result.report.verification.status == "equal"


def test_no_part_of_the_input_is_overwritten_by_another_kind_of_file(tmp_path):
    given = tmp_path / "m.tail.onnx"
    onnx.save(model(NETWORK), given, save_as_external_data=True, location="data", size_threshold=64)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = qopt.rewrite(given, "tidl", end="relu")
    for name in ("m.onnx", "data"):
        with pytest.raises(qopt.QoptError, match="destroy part of the input"):
            result.save(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

"""The figures, against onnxruntime's runs of the two models and against plain NumPy."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import oracle
import pytest
from planted import (
    CNN,
    built,
    changed,
    constant,
    feeds_for,
    first,
    healthy,
    kinds,
    quantized,
    row,
    sqnr,
    tensors_of,
)

import qopt

NAMES = ["x", "stem", "branch", "joined", "pooled", "deep", "mean", "flat", "y"]


def floats(case, name):
    return np.stack([tensors_of(case.model, feed, [name])[name] for feed in case.feeds])


def dequantized(case, name):
    scale = constant(case.qdq, f"{name}_quantized_scale" if name[0] == "b" else f"{name}_scale")
    codes = constant(case.qdq, f"{name}_quantized")
    return codes * scale.reshape(-1, *[1] * (codes.ndim - 1))


def rounded(case, name, values):
    scale, zero = (constant(case.qdq, f"{name}_{part}") for part in ("scale", "zero_point"))
    return (np.clip(np.rint(values / scale) + zero, -128, 127) - zero) * scale


@pytest.mark.parametrize("arithmetic", ["onnx", "tflite", "tidl"])
def test_accumulated_errors_are_those_of_the_simulator(arithmetic):
    case = healthy()
    report, simulator = case.analyze(arithmetic=arithmetic), qopt.Simulator(case.qdq, arithmetic)
    assert [tensor.name for tensor in report.tensors] == NAMES
    runs = [simulator.inspect(feed) for feed in case.feeds]
    for tensor in report.tensors:
        x, y = floats(case, tensor.name), np.stack([run[tensor.name].dequantized() for run in runs])
        assert tensor.sqnr_db == pytest.approx(sqnr(x, y), abs=0.01)
        cosine = (
            np.sum(x * y, dtype=float)
            / np.linalg.norm(x.astype(float))
            / np.linalg.norm(y.astype(float))
        )
        assert tensor.cosine == pytest.approx(cosine, abs=1e-6)
        assert tensor.levels == len(np.unique(y))
        assert tensor.seen == pytest.approx([x.min(), x.max()])
        assert tensor.histogram.low <= x.min() <= x.max() <= tensor.histogram.high
        assert max(point[0] for point in tensor.points) == pytest.approx(x.max(), rel=1e-3)
    (output,) = report.outputs
    assert output.sqnr_db == pytest.approx(sqnr(x, y), abs=0.01)
    assert output.argmax[0].share == np.mean(x.argmax(-1) == y.argmax(-1))


def test_a_layers_own_error_is_its_weights_and_its_rounding_whatever_comes_before():
    case = healthy()
    exact = floats(case, "branch")
    coarse = changed(
        case.model, w2=lambda _: dequantized(case, "w2"), b2=lambda _: dequantized(case, "b2")
    )
    with_weights = floats(replace(case, model=coarse), "branch")
    for given in (case, case.scaled("stem", 10)):
        found = row(given.analyze(), "branch")
        assert found.weights_sqnr_db == pytest.approx(sqnr(exact, with_weights), abs=0.01)
        assert found.local_sqnr_db == pytest.approx(
            sqnr(exact, rounded(case, "branch", with_weights)), abs=0.3
        )
    assert row(case.analyze(), "pooled").local_sqnr_db == 150


def test_the_share_clipped_and_the_spread_of_channels():
    case = healthy().scaled("branch", 0.25)
    x, found = floats(case, "branch"), row(case.analyze(), "branch")
    outside = np.abs(rounded(case, "branch", x) - x) > found.scale / 2
    assert found.clipped == pytest.approx(outside.mean(), abs=1e-3)
    assert found.clipped > 0.1
    peaks = np.abs(x).max(axis=(0, 1, 3, 4))
    assert found.channel_spread == pytest.approx(peaks.max() / np.median(peaks))


def without_pair(model, name):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for node in copy.graph.node:
        node.input[:] = [name if n == f"{name}_DequantizeLinear_Output" else n for n in node.input]
    return copy


def test_a_measured_gain_is_that_of_the_model_without_the_pair():
    case = healthy().scaled("branch", 12)
    before, after = (
        floats(replace(case, model=m), "y") for m in (case.qdq, without_pair(case.qdq, "branch"))
    )
    effect = row(case.analyze(sensitivity=8), "branch").sensitivity
    assert effect.measured
    exact = floats(case, "y")
    assert effect.gain_db == pytest.approx(sqnr(exact, after) - sqnr(exact, before), abs=0.3)


def test_the_cost_of_weights_is_that_of_the_float_model_with_only_those_rounded():
    case = healthy()
    coarse = changed(
        case.model, w1=lambda _: dequantized(case, "w1"), b1=lambda _: dequantized(case, "b1")
    )
    report = case.analyze(sensitivity=8)
    expected = sqnr(floats(case, "y"), floats(replace(case, model=coarse), "y"))
    assert row(report, "stem").weights_sensitivity.alone_db == pytest.approx(expected, abs=0.3)
    effects = [e for t in report.tensors for e in (t.sensitivity, t.weights_sensitivity) if e]
    assert sum(effect.share for effect in effects) == pytest.approx(1)


def test_the_report_is_strict_json_and_the_same_on_any_threads():
    case = healthy().scaled("deep", 1 / 50)
    texts = {json.dumps(case.analyze(threads=n).to_dict(), allow_nan=False) for n in (1, 3)}
    assert len(texts) == 1


NORMED = """(float[1,3,8,8] x) => (float[1,4,8,8] y)
<float[8,3,1,1] w1, float[8] gamma = {1, 30, 1, 0.1, 1, 5, 1, 1}, float[8] b, float[8] m, float[8] v, float[4,8,1,1] w2>
{ c = Conv(x, w1)  n = BatchNormalization(c, gamma, b, m, v)  hidden = Relu(n)  y = Conv(hidden, w2) }"""


def equalized():
    model = built(NORMED)
    feeds = feeds_for(model, 256)  # from few inputs, the channels' peaks are not trusted
    qdq = qopt.quantize(model, feeds, "rvc4").model
    return replace(healthy(), model=model, feeds=feeds[:8], qdq=qdq)


def test_recorded_equalization_is_undone():
    case = equalized()
    record = json.loads(case.qdq.metadata_props[0].value)["equalization"]["hidden"]
    factors = np.reshape(record["factors"], (-1, 1, 1))
    assert factors.max() > 3 * factors.min()
    simulator = qopt.Simulator(case.qdq)
    got = np.stack([simulator.inspect(feed)["hidden"].dequantized() for feed in case.feeds])
    report = case.analyze()
    assert row(report, "hidden").sqnr_db == pytest.approx(
        sqnr(floats(case, "hidden"), got / factors), abs=0.01
    )
    assert (report.findings, report.target.name) == ([], "rvc4")


def test_equalization_without_a_record_is_noticed_and_not_blamed():
    case = equalized()
    del case.qdq.metadata_props[:]
    report = case.analyze()
    assert not row(report, "hidden").matched
    assert report.findings == []
    assert "rescaled" in report.notes[0]
    assert first(case.changed("hidden__scale", lambda scale: 40 * scale).analyze())[1] == "hidden"


def test_a_file_with_folded_preprocessing_is_compared_with_the_exported_model():
    model = built(CNN)
    folded = qopt.rewrite(
        model, "rvc4", mean=120, std=58, fold_preprocessing=True, nhwc=True, uint8=True
    )
    pixels = np.random.default_rng(0).integers(0, 256, (8, 12, 12, 3), np.uint8)
    qdq = qopt.quantize(folded.model, {"x": pixels}, effort="plain").model
    report = qopt.analyze(model, qdq, data={"x": pixels})
    assert report.findings == []
    assert report.outputs[0].sqnr_db > 25


def test_a_cut_file_is_compared_with_the_whole_model():
    case = healthy()
    cut = quantized(qopt.rewrite(case.model, "rvc4", end="joined").model)
    (output,) = replace(case, qdq=cut.qdq).analyze().outputs
    assert output.sqnr_db == pytest.approx(row(case.analyze(), "joined").sqnr_db)


@pytest.mark.parametrize(
    "options",
    [
        {"ActivationSymmetric": True},
        {"DedicatedQDQPair": True},
        {"AddQDQPairToWeight": True},
        {"QDQKeepRemovableActivations": True},
    ],
)
def test_other_styles_of_file(options):
    case = quantized(built(CNN), extra_options=options)
    report = case.analyze()
    assert report.findings == []
    assert min(tensor.local_sqnr_db for tensor in report.tensors) > 25
    assert len({tensor.name for tensor in report.tensors}) == len(report.tensors)
    assert first(case.scaled("joined", 40).analyze()) == ("range_too_wide", "joined")


def test_labels_are_counted_and_the_tensor_before_them_is_judged():
    text = """(float[1,3,8,8] x) => (int64[1,8,8] labels, int64[N,M] places) <float[5,3,1,1] w>
    { c = Conv(x, w)  labels = ArgMax<axis = 1, keepdims = 0>(c)  places = NonZero(labels) }"""
    case = quantized(built(text), op_types_to_quantize=["Conv"]).scaled("c", 40)
    report = case.analyze()
    same = floats(case, "labels") == floats(replace(case, model=case.qdq), "labels")
    assert report.outputs[0].equal == pytest.approx(same.mean(), abs=0.01)
    assert report.outputs[0].sqnr_db is None
    assert report.outputs[1].equal < 1
    assert first(report) == ("range_too_wide", "c")


def test_a_heat_maps_peaks_and_a_masks_classes_are_both_compared():
    case = quantized(
        built("(float[1,3,8,8] x) => (float[1,5,8,8] y) <float[5,3,1,1] w> { y = Conv(x, w) }")
    )
    case = case.scaled("y", 6)
    x, y = (
        floats(case, "y"),
        np.stack([qopt.Simulator(case.qdq).run(feed)["y"] for feed in case.feeds]),
    )
    peaks = [a.reshape(8, 5, 64).argmax(-1) for a in (x, y)]
    shares = {tuple(a.axes): a.share for a in case.analyze().outputs[0].argmax}
    assert shares == {
        (1,): np.mean(x.argmax(2) == y.argmax(2)),
        (2, 3): np.mean(peaks[0] == peaks[1]),
    }


@pytest.mark.parametrize("target", ["rvc4", "tidl"])
def test_without_a_file_both_widths_are_shown_also_for_data_that_comes_once(target):
    case = healthy()
    report = qopt.analyze(case.model, data=iter(case.feeds), target=target)
    for precision, found in (
        ("int8", report.outputs[0].sqnr_db),
        ("int16", report.outputs[0].wide_sqnr_db),
    ):
        qdq = qopt.quantize(
            case.model, case.feeds, target, effort="plain", precision=precision
        ).model
        got = [qopt.Simulator(qdq).run(feed)["y"] for feed in case.feeds]
        assert found == pytest.approx(sqnr(floats(case, "y"), got), abs=0.01)
    assert report.quantized_here
    assert row(report, "stem").wide_sqnr_db > row(report, "stem").sqnr_db


def test_memory_does_not_grow_with_the_inputs():
    case = quantized(
        built("(float[1,3,64,64] x) => (float[1,4,64,64] y) <float[4,3,1,1] w> { y = Conv(x, w) }")
    )

    def peak(count):
        tracemalloc.start()
        case.analyze(
            data=(oracle.feeds_for(case.model, seed) for seed in range(count)), sensitivity=1
        )
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2)
    assert peak(44) < peak(4) + 10 * 3 * 64 * 64 * 4


def test_a_loader_may_fill_one_array_again_and_again():
    case = healthy()
    shared = np.empty_like(case.feeds[0]["x"])

    class Loader:
        def __len__(self):
            return len(case.feeds)

        def __getitem__(self, index):
            shared[...] = case.feeds[index]["x"]
            return {"x": shared}

    assert case.analyze(data=Loader()).tensors == case.analyze().tensors


def test_the_callers_models_are_left_alone():
    case = healthy()
    before = case.model.SerializeToString(), case.qdq.SerializeToString()
    assert kinds(case.analyze()) == []
    assert (case.model.SerializeToString(), case.qdq.SerializeToString()) == before


FREE = "(float[1,N] x) => (float[1,N] y) { t = Sigmoid(x)  y = Mul(t, x) }"
BAD = {
    "FLOAT is a quantized model": lambda c: qopt.analyze(c.qdq, c.model, data=c.feeds),
    "not quantized": lambda c: qopt.analyze(c.model, c.model, data=c.feeds),
    "no target": lambda c: qopt.analyze(c.model, data=c.feeds),
    "hold no inputs": lambda c: c.analyze(data=[]),
    "--sensitivity cannot be -1": lambda c: c.analyze(sensitivity=-1),
    "threads cannot be 0": lambda c: c.analyze(threads=0),
    "unknown arithmetic": lambda c: c.analyze(arithmetic="tdil"),
    "has the input 'z'": lambda c: replace(
        c, model=built("(float[2] z) => (float[2] y) { y = Neg(z) }")
    ).analyze(),
    "no computed tensor in common": lambda c: replace(
        c, model=built("(float[1,3,12,12] x) => (float[1,3,12,12] y) { y = Neg(x) }")
    ).analyze(),
    "analyzed at one": lambda c: quantized(built(FREE)).analyze(
        data=[{"x": np.ones((1, n), "f")} for n in (3, 4)]
    ),
}


@pytest.mark.parametrize(("message", "call"), BAD.items(), ids=BAD)
def test_bad_input_is_explained(message, call):
    with pytest.raises(qopt.QoptError, match=message):
        call(healthy())


def test_an_output_that_is_always_0_is_said_to_be_untested():
    text = """(float[4,8] x) => (float[4,8] y) <float[8,8] w, float[8] b>
    { m = Gemm(x, w, b)  y = Relu(m) }"""
    report = quantized(built(text, b=lambda b: b - 50)).analyze()
    assert report.sqnr_db is None
    assert any("'y' is 0 on all these inputs" in note for note in report.notes)


def test_an_input_with_outputs_of_0_gives_way_to_the_next_for_the_sensitivities():
    text = """(float[4,8] x) => (float[4,8] y) <float[8,8] w1, float[8,8] w2, float[8] b>
    { m = Gemm(x, w1)  n = Gemm(m, w2, b)  y = Relu(n) }"""
    case = quantized(built(text, b=lambda b: b - 0.5)).scaled("m", 40)
    blank = {"x": np.zeros((4, 8), np.float32)}
    report = case.analyze(data=[blank, *case.feeds], sensitivity=1)
    assert (report.findings[0].tensor, report.sensitivity_inputs) == ("m", 1)

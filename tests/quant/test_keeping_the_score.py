"""The default keeps the task's score, and says on what it measured that."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from oracle import model, session
from quantized_models import (
    activations,
    data,
    network,
    quantized,
    scaled,
    smooth_data,
    sqnr,
)

import qopt
from qopt.cli.quantize import quantize as quantize_command
from qopt.quant.goals import Goals
from qopt.quant.rounding import Moments, fitted_codes
from qopt.quant.search import Search, Upgrade

CLASSIFIER = """(float[1,16,1,1] x) => (float[1,10] y)
    <float[16,16,1,1] w1, float[16,16,1,1] w2, float[10,16] w3, float[10] b3, float far = {{{}}}> {{
    c1 = Conv(x, w1)  raised = Add(c1, far)  r = Abs(raised)  lowered = Sub(r, far)
    c2 = Conv(lowered, w2)  flat = Flatten(c2)  logits = Gemm<transB=1>(flat, w3, b3)
    y = Softmax(logits) }}"""


def classifier(offset=0.0):
    """A large offset in its middle leaves the signal only a few of 256 steps."""
    return scaled(model(CLASSIFIER.format(float(offset))), w1=0.25, w2=0.25, w3=1.5, b3=0.1)


def classes(proto, feeds):
    run = session(proto).run
    return np.array([run(None, feed)[0].argmax() for feed in feeds])


def agreement(proto, result):
    feeds = data(proto, 300, start=1000)
    return np.mean(classes(proto, feeds) == classes(result.model, feeds))


def widths(result):
    return {coding.dtype for coding in activations(result.model).values()}


def test_the_default_widens_a_model_that_needs_it():
    proto = classifier(300)
    result = quantized(proto, feeds=data(proto, 128))
    assert result.report.ok
    assert (result.report.score.basis, result.report.score.goal) == ("estimate", 0.97)
    assert widths(result) == {"uint8", "uint16"}
    assert agreement(proto, result) > 0.93


def test_the_default_leaves_a_good_model_in_8_bits():
    proto = classifier()
    result = quantized(proto, feeds=data(proto, 128))
    assert (result.report.ok, widths(result)) == (True, {"uint8"})
    assert agreement(proto, result) > 0.93


def test_int8_widens_nothing_whatever_it_costs():
    proto = classifier(300)
    result = quantized(proto, feeds=data(proto, 128), precision="int8")
    assert (widths(result), result.report.score.goal) == ({"uint8"}, None)
    assert agreement(proto, result) < 0.8
    assert result.report.score.kept < 0.9


def test_keep_sets_the_goal():
    proto = classifier(100)
    modest, usual = (quantized(proto, feeds=data(proto, 64), keep=keep) for keep in (0.3, 0.97))
    assert (modest.report.ok, widths(modest)) == (True, {"uint8"})
    assert "uint16" in widths(usual)


def test_labels_give_the_real_score():
    proto = classifier(300)
    feeds = data(proto, 24)  # too few to hold any back
    labels = classes(proto, feeds)
    labels[:6] = (labels[:6] + 1) % 10
    result = quantized(proto, feeds=feeds, labels=labels.tolist(), precision="int8")
    score = result.report.score
    assert (score.basis, score.before) == ("labels", 75)
    assert score.after == pytest.approx(100 * np.mean(classes(result.model, feeds) == labels))


def test_a_metric_is_kept_on_its_own_inputs():
    proto = classifier(300)
    feeds = data(proto, 50, start=500)
    labels = classes(proto, feeds)

    def top1(run):
        return np.mean([run(feed["x"])["y"].argmax() for feed in feeds] == labels)

    result = quantized(proto, feeds=data(proto, 64), metric=top1, keep=0.9)
    assert (result.report.score.basis, result.report.score.before) == ("metric", 1)
    assert result.report.score.after == np.mean(classes(result.model, feeds) == labels) >= 0.9


def test_held_back_inputs_are_not_calibrated_on():
    """An input's range is its extremes, so it shows whether a loud input was seen."""
    proto = model("(float[1,1,2,2] x) => (y) <float[1,1,1,1] w> { y = Conv(x, w) }")
    unseen = 0
    for loud in range(32):
        feeds = data(proto, 32)
        feeds[loud]["x"][0, 0, 0, 0] = 100
        result = quantized(proto, feeds=feeds, precision="int8", effort="plain")
        unseen += activations(result.model)["x"].range[1] < 50
    assert unseen == 32 - result.report.inputs == 8
    assert "8 inputs held back from calibration" in result.report.checked_against


def test_saved_statistics_are_not_said_to_lack_the_held_back_inputs(tmp_path):
    proto = classifier()
    quantized(proto, feeds=data(proto, 16)).save(tmp_path / "q.onnx", tmp_path / "stats")
    report = quantized(proto, feeds=data(proto, 32), stats=tmp_path / "stats").report
    assert "held back from the search" in report.checked_against


@pytest.fixture
def command(tmp_path):
    proto = classifier(300)
    onnx.save(proto, tmp_path / "in.onnx")
    np.save(tmp_path / "x.npy", np.concatenate([feed["x"] for feed in data(proto, 64)]))

    def run(out, *more):
        given = [tmp_path / "in.onnx", out, "--target", "rvc4", "--data", tmp_path / "x.npy", *more]
        return CliRunner().invoke(quantize_command, list(map(str, given)))

    return run


def test_a_score_that_cannot_be_kept_exits_with_1(command, tmp_path):
    assert command(tmp_path / "kept.onnx").exit_code == 0
    result = command(tmp_path / "lost.onnx", "--precision", "int8", "--keep", "0.97")
    assert result.exit_code == 1
    assert "97.0% is the goal" in result.output
    assert (tmp_path / "lost.onnx").exists()


@pytest.mark.parametrize("option", ["labels", "class_names"])
def test_the_result_never_replaces_the_labels_or_names(command, tmp_path, option):
    proto, path, folder = classifier(), tmp_path / "mine.csv", tmp_path / "inputs"
    folder.mkdir()
    for number, feed in enumerate(feeds := data(proto, 10)):
        np.save(folder / f"{number}.npy", feed["x"])
    rows = [f"{number}.npy,{label}" for number, label in enumerate(classes(proto, feeds))]
    path, lines = (path, rows) if option == "labels" else (path.with_suffix(".txt"), "abcdefghij")
    path.write_text(text := "".join(f"{line}\n" for line in lines))
    assert "would destroy" in str(command(path, "--" + option.replace("_", "-"), path).exception)
    with pytest.raises(qopt.QoptError, match="would destroy"):
        quantized(proto, feeds=folder, **{option: path}).save(path)
    assert path.read_text() == text


def test_a_trial_on_noise_is_judged_by_its_outputs_and_not_by_a_score():
    good, bad = (
        qopt.quantize(classifier(offset), None, "rvc4", ranges={"x": (-1, 1)}, precision="int8")
        for offset in (0, 3000)
    )
    assert (good.report.ok, good.report.score) == (True, None)
    assert bad.report.outputs[0].problem in ("noise", "constant")
    assert not any("score" in problem for problem in bad.report.problems)


def test_hailos_figure_leaves_out_fitting():
    proto, feeds = network(), smooth_data(24)
    fast, best = (
        quantized(proto, "hailo", feeds, precision="int8", effort=e) for e in ("fast", "best")
    )
    assert best.report.refitted
    assert sqnr(proto, best.model, feeds) > sqnr(proto, fast.model, feeds)
    assert (best.report.outputs, best.report.score) == (fast.report.outputs, fast.report.score)
    assert any("leave out what fitting" in note for note in best.report.notes)


@pytest.mark.parametrize("target", ["tidl", "rvc4"])
@pytest.mark.parametrize("feeds", [smooth_data(40), data(network(), 40)], ids=["smooth", "noise"])
def test_best_is_never_worse_than_fast_on_the_held_back_inputs(target, feeds):
    fast, best = (
        quantized(network(), target, feeds, precision="int8", effort=effort).report
        for effort in ("fast", "best")
    )
    assert "held back" in best.checked_against
    assert best.score.kept >= fast.score.kept


def test_fitted_weights_keep_each_rows_peak_code():
    """A tool that derives the scales from the weights then finds the same grid."""
    random = np.random.default_rng(0)
    weights = random.standard_normal((1, 64, 24), np.float32)
    patches = random.standard_normal((1, 4000, 1)) + 0.1 * random.standard_normal((1, 4000, 24))
    moments = Moments.about(np.zeros((1, 1, 24), np.float32))
    moments.add(patches.astype(np.float32))
    scales = np.abs(weights).max(2) / 127
    codes = fitted_codes(weights, scales, moments, centred=False)
    fitted, nearest = (
        np.std(patches @ (own * scales[..., None] - weights)[0].T)
        for own in (codes, np.rint(weights / scales[..., None]))
    )
    assert fitted < nearest / 2
    assert np.abs(codes).max(2).tolist() == [[127] * 64]


def test_a_cut_model_is_scored_with_its_tail(tmp_path):
    proto = classifier(300)
    feeds = data(proto, 24)
    options = {"data": feeds, "labels": classes(proto, feeds).tolist(), "analysis": False}
    report = qopt.convert(proto, tmp_path / "out", "rvc4", end="c2", **options).quantize
    assert [quality.output for quality in report.outputs] == ["c2"]
    assert (report.score.task, report.score.before) == ("classification", 100)
    assert report.wide.tensors


def test_a_precise_detector_is_not_taken_for_one_with_cocos_rough_boxes(tmp_path):
    runpy.run_path(Path(__file__).parents[2] / "examples/shapes.py")["write_folder"](tmp_path, 64)
    original, photos = tmp_path / "shapes.onnx", tmp_path / "photos"
    plainly = {"soc": "TDA4VM", "effort": "plain", "precision": "int8", "std": 255}
    result = qopt.quantize(original, photos, "tidl", **plainly)
    labelled = {"data": tmp_path / "val", "labels": tmp_path / "labels", "std": 255}
    before, after = qopt.evaluate(original, result.model, **labelled).models
    assert after.score / before.score < 0.95
    assert result.report.score.kept == pytest.approx(after.score / before.score, abs=0.03)


@pytest.mark.parametrize(("before_the_leap", "count"), [(0.981, 1), (0.96, 2)])
def test_a_costly_layer_is_widened_for_the_goal_and_not_for_a_margin(before_the_leap, count):
    shares, kept = [0, 0.03, 0.17], [0.95, before_the_leap, 0.99]
    widths = SimpleNamespace(
        describe=lambda asked, _: SimpleNamespace(mac_share=shares[len(asked)])
    )
    order = [Upgrade([step], step, shares[step]) for step in (1, 2)]

    def measure(asked):
        return SimpleNamespace(kept=kept[len(asked)], is_usable=True, score=None, worst_db=None)

    assert Search(widths, {}, order, measure).reaching(Goals(0.97, None, False).aims_at) == count

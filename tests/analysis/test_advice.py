"""A fix is shown only after a trial, and its command gives the score that the trial gave."""

import shlex
from dataclasses import replace

import numpy as np
import onnx
import oracle
import pytest
from click.testing import CliRunner
from planted import CNN, built, feeds_for, healthy, quantized
from test_findings import DETECTOR
from test_fixes import offsets

import qopt
from qopt.analysis import trials
from qopt.analysis.fixes import Fix
from qopt.analysis.runnable import WorkShares
from qopt.analysis.scorer import Outcome
from qopt.cli import main


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, feeds):
    onnx.save(model, "model.onnx")
    np.save("x.npy", np.concatenate([feed["x"] for feed in feeds]))


def follow(fix):
    """Gives the path of the quantized model."""
    for command in fix.commands:
        words = [{"DATA": "x.npy"}.get(word, word) for word in shlex.split(command)[1:]]
        result = CliRunner().invoke(main, words)
        assert result.exit_code == 0, result.output
    return "QDQ" if len(fix.commands) > 1 else "OUT"


def test_the_first_fix_keeps_what_it_says_and_one_that_does_not_help_is_left_out():
    saved(model := offsets(), feeds := feeds_for(model))
    report = qopt.analyze("model.onnx", quantized(model).qdq, data=feeds, target="rvc4")
    assert report.verdict.kept < 97 < report.fixes[0].kept
    assert len(report.fixes) < report.fixes_tried
    assert all(fix.int16_share > 0 for fix in report.fixes)
    assert {finding.command for finding in report.findings} <= {f.commands[0] for f in report.fixes}
    followed = qopt.evaluate("model.onnx", follow(report.fixes[0]), data=feeds).models[1]
    assert followed.estimated_kept == pytest.approx(report.fixes[0].kept, abs=0.1)
    assert followed.int16_share == report.fixes[0].int16_share


def test_trials_of_one_model_share_a_calibration():
    told, model = [], offsets()
    report = qopt.analyze(
        model,
        quantized(model).qdq,
        data=feeds_for(model),
        target="rvc4",
        progress=lambda what, *_: told.append(what),
    )
    assert report.fixes_tried > 1
    assert {what for what in told if "calibrating" in what} == {"trial 1: calibrating"}


def test_a_cut_is_tried_with_its_tail_and_followed_by_quantizing():
    case = quantized(built(DETECTOR))
    saved(case.model, case.feeds)
    report = qopt.analyze("model.onnx", case.qdq, data=case.feeds, target="rvc4")
    assert (report.fixes_tried, report.fixes[0].options[0]) == (1, "--end")
    assert report.fixes[0].kept > 97
    assert [value.name for value in onnx.load(follow(report.fixes[0])).graph.output] == [
        "boxes",
        "scores",
    ]


def test_with_labels_the_scores_are_counts_on_inputs_that_no_fix_was_calibrated_on():
    text = "(float[1,16] x) => (float[1,8] y) <float[8,16] w> { m = Gemm<transB = 1>(x, w)  y = Softmax(m) }"
    feeds = feeds_for(model := built(text), 40)
    case = quantized(model, feeds).scaled("m", 100)
    labels = [int(oracle.run(model, feed)[0].argmax()) for feed in feeds]
    report = case.analyze(target="rvc4", labels=labels)
    found = report.verdict
    assert (found.basis, found.metric, found.before, found.ok) == ("labels", "top-1", 100, False)
    assert found.checked_against.endswith("on 20 inputs that no fix was calibrated on")
    assert found.after == found.kept < 80 < report.fixes[0].score.value
    with pytest.raises(qopt.QoptError, match="39 labels for 40 inputs"):
        case.analyze(labels=labels[1:])


def test_a_model_that_keeps_its_score_gets_no_trial_and_no_error():
    report = healthy().scaled("branch", 40).analyze(target="rvc4", keep=0.01)
    assert (report.verdict.ok, report.fixes_tried) == (True, 0)
    assert {finding.severity for finding in report.findings} == {"warning"}


def test_severity_and_order_follow_the_share_of_the_noise():
    first, second = healthy().scaled("stem", 1 / 50).scaled("mean", 40).analyze().findings[:2]
    assert (first.tensor, first.severity, second.severity) == ("stem", "error", "warning")
    assert first.share > 0.8 > 0.2 > second.share


def test_wrong_data_are_not_fixed_by_calibrating_on_them():
    case = healthy()
    report = replace(case, feeds=[{"x": 58 * f["x"]} for f in case.feeds]).analyze(target="rvc4")
    assert (report.fixes_tried, report.verdict.ok) == (0, False)
    assert "check --mean and --std" in report.verdict.next_step


def test_a_cut_model_is_scored_through_the_rest_of_its_original():
    feeds = feeds_for(model := built(CNN))
    cut = quantized(qopt.rewrite(model, "rvc4", end=["deep"]).model, feeds)
    assert qopt.analyze(model, cut.qdq, data=feeds).verdict.head.task == "classification"


@pytest.mark.parametrize(("precision", "tries"), [(None, False), ("int8", True)])
def test_convert_tries_fixes_only_if_the_score_was_lost(precision, tries):
    feeds = feeds_for(model := offsets())
    report = qopt.convert(model, "out", "rvc4", data=feeds, precision=precision)
    found = report.analyze
    assert (bool(found.fixes), found.verdict.ok) == (tries, not tries)
    assert found.verdict.kept == pytest.approx(100 * report.quantize.score.kept)
    assert len(found.curve) > 1


def test_fixes_are_ranked_by_score_and_cost():
    def trial(name, kept, cost):
        outcome = Outcome(kept, None, None, WorkShares(1 - cost, cost), None)
        return trials.Trial(Fix(name), outcome, Fix(name))

    tried = [
        trial("worse", 40, 0),
        trial("hardly better", 52, 0),
        trial("everything", 99.9, 1),
        trial("free", 80, 0),
        trial("dearer and no better", 80, 0.1),
        trial("search", 97.5, 0.2),
    ]
    ranked = trials.helpful(tried, before=50, goal=97)
    assert [one.fix.text for one in ranked] == ["search", "everything", "free"]

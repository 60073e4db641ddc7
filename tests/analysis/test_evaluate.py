"""`evaluate` gives the scores that a plain count gives, for every form of a model."""

import json
import tracemalloc
from pathlib import Path

import head_models as heads
import numpy as np
import onnx
import oracle
import pytest
from click.testing import CliRunner
from head_models import yolov8
from PIL import Image
from planted import built, changed, quantized

import qopt
from qopt.cli import main

CLASSIFIER = """(float[%s,3,8,8] x) => (float[%s,6] y) <float[8,3,3,3] w1, float[6,288] w2, float[6] b2>
{ c = Conv(x, w1)  r = Relu(c)  f = Flatten(r)  logits = Gemm<transB = 1>(f, w2, b2)  y = Softmax(logits) }"""
PIXELS = {"mean": 128, "std": 16}
PLAIN = {"effort": "plain", "precision": "int8"}
COUNT = 21


def classifier(batch=1):
    return built(CLASSIFIER % (batch, batch))


@pytest.fixture(autouse=True)
def feeds(tmp_path, monkeypatch):
    """Of the photos. Their labels are the float model's answers, but for every third."""
    monkeypatch.chdir(tmp_path)
    onnx.save(model := classifier(), "float.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (COUNT, 8, 8, 3), np.uint8)
    feeds = [{"x": (np.float32(one.transpose(2, 0, 1)[None]) - 128) / 16} for one in pixels]
    Path("photos").mkdir()
    lines = []
    for number, (image, feed) in enumerate(zip(pixels, feeds, strict=True)):
        Image.fromarray(image).save(f"photos/{number:02}.png")
        answer = oracle.run(model, feed)[0].argmax()
        lines.append(f"{number:02}.png,{(answer + (number % 3 == 0)) % 6}")
    Path("labels.csv").write_text("\n".join(lines))
    return feeds


def labels():
    return [int(line[-1]) for line in Path("labels.csv").read_text().splitlines()]


def scores(*models, **options):
    report = qopt.evaluate(*models, **{"data": "photos", "labels": "labels.csv"} | options)
    return [model.score for model in report.models]


def command(line, status=0):
    result = CliRunner().invoke(main, ["evaluate", *line.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def coarse(feeds):
    """A QDQ file of another tool, which changes some answers."""
    onnx.save(qdq := quantized(classifier(), feeds).scaled("r", 60).qdq, "coarse.onnx")
    return np.array([qopt.Simulator(qdq).run(feed)["y"].argmax() for feed in feeds])


@pytest.mark.parametrize("batch", [1, 4, "N"])
def test_top_1_is_a_plain_count_whatever_the_batch(batch):
    assert scores(classifier(batch), **PIXELS) == pytest.approx([100 * 14 / 21])


def test_the_share_kept_is_the_ratio_of_the_counts(feeds):
    right = np.sum(coarse(feeds) == labels())
    report = qopt.evaluate(
        "float.onnx", "coarse.onnx", data="photos", labels="labels.csv", **PIXELS
    )
    first, other = report.models
    assert right < 14
    assert (other.score, other.kept.value) == pytest.approx((100 * right / 21, 100 * right / 14))
    assert other.kept.low < other.kept.value < other.kept.high
    assert (first.kept, first.int8_share, other.int8_share) == (None, None, 1)


def test_without_labels_the_score_is_agreement_and_the_worst_inputs_are_drawn(feeds):
    exact = [oracle.run(classifier(), feed)[0].argmax() for feed in feeds]
    same = coarse(feeds) == exact
    report = qopt.evaluate("float.onnx", "coarse.onnx", data=iter(feeds))
    assert (report.metric, report.labelled) == ("top-1 agreement", False)
    assert [model.score for model in report.models] == pytest.approx([100, 100 * same.mean()])
    assert not same[report.differences[0].input]
    assert report.to_html().count("data:image/jpeg") == len(report.differences) == 6
    assert "pictures" not in report.to_dict()


@pytest.mark.parametrize("given", [{}, PIXELS])
def test_cut_and_folded_models_are_fed_as_they_need(given):
    folding = {"fold_preprocessing": True, "nhwc": True, "uint8": True, **PIXELS}
    qopt.rewrite("float.onnx", "rvc4", **folding).save("folded.onnx")
    qopt.rewrite("float.onnx", "rvc4", end="r").save("cut.onnx")
    assert scores("float.onnx", "folded.onnx", "cut.onnx", **given) == pytest.approx([200 / 3] * 3)
    with pytest.raises(qopt.QoptError, match="would get it twice"):
        scores("float.onnx", "folded.onnx", mean=0, std=255)


def test_arrays_cannot_suit_a_folded_model_and_its_original(feeds):
    qopt.rewrite("float.onnx", "rvc4", fold_preprocessing=True, **PIXELS).save("folded.onnx")
    with pytest.raises(qopt.QoptError, match="the same arrays cannot suit both"):
        qopt.evaluate("float.onnx", "folded.onnx", data=feeds)


def test_a_qdq_file_lends_its_preprocessing_and_runs_in_its_targets_arithmetic():
    qopt.quantize("float.onnx", "photos", "tidl", **PIXELS, **PLAIN).save("qdq.onnx")
    for options, arithmetic in (({}, "tidl"), ({"arithmetic": "tflite"}, "tflite")):
        report = qopt.evaluate("float.onnx", "qdq.onnx", data="photos", labels=labels(), **options)
        assert report.models[0].score == pytest.approx(200 / 3)
        assert f"the {arithmetic} arithmetic" in report.models[1].computed_in
    assert "float.onnx gets the preprocessing that qdq.onnx remembers" in report.notes


@pytest.mark.parametrize("target", ["tidl", "hailo", "rvc4"])
@pytest.mark.parametrize("folding", [{}, {"fold_preprocessing": True}])
def test_a_converted_folder_scores_as_the_quantized_model_in_it(target, folding):
    options = {"analysis": False, "resize": "crop:0.9", **PIXELS, **PLAIN, **folding}
    qopt.convert("float.onnx", "out", target, data="photos", **options)
    expected = scores("float.onnx", "out/quantized.onnx", resize="crop:0.9", **PIXELS)
    assert scores("float.onnx", "out") == expected
    assert expected[0] < 200 / 3  # the crop shows


@pytest.mark.parametrize("target", ["tidl", "hailo", "rvc4"])
@pytest.mark.parametrize("given", [{}, PIXELS])
def test_a_float_folder_scores_as_its_model(target, given):
    qopt.export("float.onnx", "out", target, **PIXELS)
    assert scores("out", "float.onnx", **given) == pytest.approx([200 / 3] * 2)


def test_a_detector_is_recognised_across_the_cut_to_its_tail():
    onnx.save(model := yolov8(), "detector.onnx")
    qopt.rewrite(model, "hailo", cut_tail=True).save("cut.onnx")
    report = qopt.evaluate("cut.onnx", "detector.onnx", data="photos", std=32, mean=128)
    assert "decodes its boxes" in report.models[0].head.description
    assert report.models[1].score > 99


def segmenter():
    return heads.built(lambda n: n("Softmax", n.conv(n.features(1), 3), axis=1))


@pytest.mark.parametrize(
    ("make", "metric"),
    [
        (lambda: yolov8(extra="masks"), "mask mAP agreement"),
        (lambda: yolov8(extra="keypoints"), "keypoint mAP agreement"),
        (segmenter, "mIoU agreement"),
    ],
)
def test_both_answers_are_drawn_on_each_photo(make, metric):
    model = make()
    first = model.graph.initializer[0].name
    other = changed(model, **{first: lambda weights: weights * 0.7})
    report = qopt.evaluate(model, other, data="photos", resize="letterbox", **PIXELS)
    assert (report.metric, report.models[0].score) == (metric, pytest.approx(100))
    assert report.models[1].score < 100
    assert all(len(set(row)) == 2 for row in report.pictures)
    assert report.to_html().count("data:image/jpeg") == 12


def test_masks_are_counted_in_the_photos_pixels():
    model = segmenter()
    Path("masks").mkdir()
    Path("large").mkdir()
    for number in range(2):
        image = Image.open(f"photos/0{number}.png").resize((heads.WIDTH, heads.HEIGHT))
        image.save(f"large/{number}.png")
        x = (np.float32(image).transpose(2, 0, 1)[None] - 128) / 16
        classes = oracle.run(model, {"x": x})[0][0].argmax(0).astype(np.uint8)
        classes[: len(classes) // 4] = (classes[: len(classes) // 4] + 1) % 3
        Image.fromarray(classes).save(f"masks/{number}.png")
    report = qopt.evaluate(model, data="large", labels="masks", **PIXELS)
    assert report.models[0].scores[1].value == pytest.approx(75)


def test_a_model_that_takes_two_bytes_gets_the_frames_of_its_original():
    model = built("(float[1,1,4,4] x) => (float[1,2,4,4] y) <float[2,1,1,1] w> { y = Conv(x, w) }")
    halved = qopt.rewrite(model, "rvc4", two_bytes="x").model
    frames = np.random.default_rng(0).integers(0, 9000, (3, 1, 4, 4))
    assert scores(model, halved, data=frames, labels=None) == pytest.approx([100, 100])


def test_the_command_prints_the_calls_report_and_keep_sets_its_status(feeds):
    coarse(feeds)
    given = "float.onnx coarse.onnx --data photos --mean 128 --std 16 --labels labels.csv"
    printed = json.loads(command(f"{given} --json --html page.html").stdout)
    assert (printed["version"], printed["ok"], printed["task"]) == (1, True, "classification")
    assert [model["path"] for model in printed["models"]] == ["float.onnx", "coarse.onnx"]
    assert "66.7 top-1" in Path("page.html").read_text()
    assert "66.7 (45.4 to 82.8)" in command(f"{given} --keep 97%", status=1).stdout
    command(f"{given} --keep 0.01")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("float.onnx --data photos", "nothing to compare"),
        ("float.onnx float.onnx --data photos --keep 97", "--keep cannot be 97"),
        ("float.onnx detector.onnx --data photos", "is a classifier with 6 classes, and"),
        ("float.onnx --data photos --labels nowhere.csv", "do not exist"),
        ("float.onnx --data photos --labels labels.csv --html labels.csv", "labels.csv"),
        ("float.onnx photos --data photos", "photos"),
    ],
)
def test_bad_input_is_named(line, message):
    onnx.save(yolov8(), "detector.onnx")
    assert message in command(line, status=2).stderr


def test_memory_does_not_grow_with_the_inputs():
    model = built(
        "(float[1,1,64,64] x) => (float[1,4,64,64] y) <float[4,1,1,1] w> { y = Conv(x, w) }"
    )

    def peak(count):
        data = (np.random.default_rng(n).random((1, 1, 64, 64), np.float32) for n in range(count))
        tracemalloc.start()
        try:
            qopt.evaluate(model, model, data=data, task="map")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)
    outputs = 2 * 50 * 4 * 64 * 64 * 4
    assert peak(70) - peak(20) < outputs / 3


def test_a_low_top_1_points_to_the_assumed_order_of_the_classes():
    for given, is_noted in ((labels(), False), ([5 - label for label in labels()], True)):
        report = qopt.evaluate("float.onnx", data="photos", labels=given, **PIXELS)
        assert any("--class-names" in note for note in report.notes) == is_noted

"""Scores, their intervals, agreement and the estimate of the score that is kept."""

from dataclasses import replace

import numpy as np
import pytest
from head_models import built, graph_of, outputs_of, yolov8
from PIL import Image
from test_recognizing import DETECTORS, OTHERS

import qopt
from qopt.data.preprocessing import Fit
from qopt.tasks import (
    Framing,
    Head,
    agreement,
    decode,
    difference,
    draw,
    estimated_share_kept,
    on_photo,
    recognize,
    score,
    share_kept,
)
from qopt.tasks.geometry import outline_iou, outlines
from qopt.tasks.predictions import Classes, DenseMap, Detections, Keypoints, Raster, Segments


def head_for(task, **fields):
    return Head(task, "yolov8", ("y",), (100, 100), **fields)


def objects(boxes, scores=None, **fields):
    boxes = np.array(boxes, float).reshape(-1, 4)
    scores = np.ones(len(boxes)) if scores is None else np.array(scores)
    return Detections((100, 100), boxes, np.zeros(len(boxes), int), scores, **fields)


def test_top_1_is_a_plain_count_and_twenty_hits_are_no_proof():
    head, found = head_for("classification"), [Classes(-np.arange(10.0))] * 20
    top1, top5 = score(head, found, [0] * 15 + [4] * 3 + [5] * 2)
    assert (top1.value, top5.value) == (75, 90)
    perfect = score(head, found, [0] * 20)[0]
    assert (perfect.low, perfect.high) == pytest.approx((83.89, 100), abs=0.01)  # Wilson's
    assert share_kept(perfect, perfect).low < 90


def test_the_share_kept_is_paired_and_so_tighter_than_either_score():
    head, right, wrong = (
        head_for("classification"),
        Classes(np.array([1, 0])),
        Classes(np.array([0, 1])),
    )
    a, b = (
        score(head, [right] * hits + [wrong] * (400 - hits), [0] * 400)[0] for hits in (200, 196)
    )
    kept = share_kept(a, b)
    assert kept.value == pytest.approx(98)
    assert 94 < kept.low < 98 < kept.high < 101
    assert a.high - a.low > 9


def test_map_of_a_case_worked_by_hand():
    # A false alarm comes first. The one hit has an IoU of 0.72, so 5 of 10 thresholds take it.
    found = [objects([(50, 50, 60, 60), (0, 0, 10, 7.2)], [0.9, 0.8])]
    strict, loose = score(head_for("detection"), found, [objects([(0, 0, 10, 10)])])
    assert (strict.value, loose.value) == pytest.approx((25, 50))
    assert score(head_for("detection"), [objects([])], [objects([(0, 0, 10, 10)])])[0].value == 0


def test_the_interval_of_map_shrinks_with_more_images():
    truth, images = objects([(0, 0, 10, 10)]), [objects([(0, 0, 10, 10)]), objects([])]
    few, many = (score(head_for("detection"), images * n, [truth] * 2 * n)[0] for n in (10, 160))
    # Half the objects are found, so the interval is nearly that of a proportion.
    assert few.high - few.low == pytest.approx(2 * 196 * (0.25 / 20) ** 0.5, rel=0.25)
    assert many.high - many.low == pytest.approx(2 * 196 * (0.25 / 320) ** 0.5, rel=0.25)


@pytest.mark.parametrize(
    ("box", "angle", "iou"),
    [((0, 0, 2, 2), 0, 1), ((0, 0, 2, 2), np.pi / 2, 1), ((0, 0, 2, 2), np.pi / 4, 0.5**0.5),
     ((1, 0, 3, 2), 0, 1 / 3), ((0.5, 0.5, 1.5, 1.5), 1, 0.25), ((2, 0, 4, 2), 0, 0), ((5, 5, 6, 6), 1, 0)],
)  # fmt: skip
def test_the_overlap_of_turned_boxes(box, angle, iou):
    square, other = outlines(np.array([(0, 0, 2, 2), box]), np.array([0, angle]))
    assert outline_iou(square, other) == pytest.approx(iou, abs=1e-5)
    assert outline_iou(other, square) == pytest.approx(iou, abs=1e-5)


def test_oriented_map_minds_the_angle():
    truth = objects([(40, 40, 60, 60)], angles=np.zeros(1))
    turned = replace(truth, angles=np.array([np.pi / 4]))  # an IoU of 0.707
    assert score(head_for("oriented-detection"), [turned], [truth])[0].value == pytest.approx(50)


def test_miou_skips_the_pixels_that_do_not_count():
    found = Segments(Raster(np.array([[0, 1]]), (0, 0, 4, 2)))
    truth = Segments(Raster(np.array([[0, 0, 0, 1], [0, -1, 1, 1]]), (0, 0, 4, 2)))
    miou, pixels = score(head_for("segmentation"), [found], [truth])
    assert (miou.value, pixels.value) == pytest.approx((75, 600 / 7))


def test_keypoints_count_within_a_twentieth_of_the_object():
    truth = Keypoints(np.array([(0, 0, 2), (0, 0, 1), (0, 0, 0)]), 100)
    found = Keypoints(np.array([(3, 3, 1), (4, 4, 1), (50, 50, 1)]), 500)
    assert score(head_for("keypoints"), [found], [truth])[0].value == 50


@pytest.mark.parametrize("unit", [lambda depth: 7 * depth, lambda depth: 3 / depth + 1])
def test_depth_may_come_in_any_unit_or_inverted(unit):
    depths = np.linspace(1, 9, 16).reshape(4, 4)
    found, truth = (DenseMap(Raster(values, (0, 0, 4, 4))) for values in (unit(depths), depths))
    accuracy, error = score(head_for("depth"), [found], [truth])
    assert (accuracy.value, error.value) == pytest.approx((100, 0), abs=1e-3)


def test_text_is_scored_by_lines_and_characters():
    head = head_for(
        "text", classes=3, class_names=("", "a", "b"), background=0, activation="softmax"
    )
    found = decode(head, {"y": np.eye(3)[[[1, 2, 1], [1, 0, 1]]]})
    lines, characters = score(head, found, ["aba", "abba"])
    assert (lines.value, characters.value) == pytest.approx((50, 500 / 7))


@pytest.mark.parametrize(
    ("fit", "expected"),
    [
        ("stretch", (40, 20, 120, 60)),
        ("letterbox", (40, -10, 120, 70)),
        ("crop", (70, 20, 110, 60)),
    ],
)
def test_boxes_go_back_to_the_photo(fit, expected):
    framing = Framing.of((100, 200), (100, 100), Fit.parse(fit))
    np.testing.assert_allclose(on_photo(objects([(20, 20, 60, 60)]), framing).boxes, [expected])


def test_a_mask_is_its_coefficients_times_the_prototypes_within_its_box():
    head = recognize(graph_of(yolov8(1, "masks")))
    table, prototypes = np.zeros((1, 13, 126), np.float32), np.full((1, 8, 16, 24), -1, np.float32)
    table[0, :6, 0], prototypes[0, 0, :, :12] = (48, 32, 32, 16, 0.9, 1), 1
    (found,) = decode(head, dict(zip(head.outputs, (table, prototypes), strict=True)))
    found = on_photo(found, Framing.of((128, 192), (64, 96), Fit()))
    expected = np.zeros((128, 192), bool)
    expected[48:80, 64:96] = True
    assert np.array_equal(found.mask(0, np.arange(192) + 0.5, np.arange(128) + 0.5), expected)


MODELS = {name: DETECTORS[name][0] for name in ("v5", "v8 pose", "v8 masks", "v8 oriented", "v10")}
MODELS |= {
    name: lambda name=name: built(OTHERS[name][0])
    for name in (
        "normalized",
        "two heads",
        "class maps",
        "class numbers",
        "an image",
        "depth",
        "heatmaps",
        "simcc",
    )
}
MODELS["text"] = lambda: built(lambda n: n("Softmax", n.linear(n.tokens(), 9)), (1, 3, 16, 112))
MODELS["classes"] = lambda: built(lambda n: n.linear(n("Flatten", n.features(32)), 20, inputs=36))


@pytest.mark.parametrize("name", MODELS)
def test_agreement_is_full_for_the_same_model_and_falls_with_noise(name):
    model = MODELS[name]()
    head = recognize(graph_of(model))
    same, near, far = (
        [decode(head, outputs_of(model, seed, noise))[0] for seed in range(4)]
        for noise in (0, 0.01, 3)
    )
    assert agreement(head, same, same)[0].value == pytest.approx(100)
    assert agreement(head, same, far)[0].value < 100
    kept = [estimated_share_kept(head, same, other) for other in (same, near, far)]
    assert kept[0] == pytest.approx(1, abs=1e-5)
    assert kept[1] > 0.9 > kept[2]
    apart = [sum(map(difference, [head] * 4, same, other)) for other in (same, near, far)]
    assert apart[0] == pytest.approx(0, abs=1e-4)
    assert apart[1] < apart[2]
    photo = Image.new("RGB", (120, 90))
    shown = on_photo(same[0], Framing.of((90, 120), head.input_size, Fit("letterbox")))
    picture = draw(head, shown, photo, longer_side=60, least_score=0.01)
    assert picture.width == 60
    assert np.asarray(picture).any() == (head.task not in ("embedding", "unknown"))


def test_the_estimate_from_32_inputs_follows_the_top_1_of_many():
    random, head = np.random.default_rng(0), head_for("classification")
    logits = random.normal(0, 2, (20000, 10))
    labels = (2 * logits + random.gumbel(size=logits.shape)).argmax(1)
    noisy = logits + random.normal(0, 0.35, logits.shape)
    real = np.mean(noisy.argmax(1) == labels) / np.mean(logits.argmax(1) == labels)
    groups = np.arange(640).reshape(20, 32)
    estimates = [
        estimated_share_kept(head, [*map(Classes, logits[g])], [*map(Classes, noisy[g])])
        for g in groups
    ]
    plain = [np.mean(noisy[g].argmax(1) == logits[g].argmax(1)) for g in groups]
    assert np.mean(estimates) == pytest.approx(real, abs=0.01)
    assert np.std(estimates) < np.std(plain) / 3


@pytest.mark.parametrize("activation", ["none", "softmax"])
def test_a_classifier_that_gives_only_zeros_keeps_nothing(activation):
    head, sure = head_for("classification", activation=activation), np.eye(20) * 0.98 + 0.001
    before = decode(head, {"y": sure if activation == "softmax" else np.log(sure)})
    assert estimated_share_kept(head, before, decode(head, {"y": 0 * sure})) < 0.1


def test_two_close_calls_do_not_make_a_sound_classifier_look_ruined():
    head, random = head_for("classification", assumptions=("no softmax",)), np.random.default_rng(0)
    logits = random.normal(size=(2, 1000))
    logits[:, 0] = 5  # always the same class, as with measurements
    noisy = logits + 0.05 * random.normal(size=logits.shape)
    assert estimated_share_kept(head, *([*map(Classes, side)] for side in (logits, noisy))) > 0.9


@pytest.mark.parametrize("noise", [0.02, 0.05, 0.08])
def test_the_estimate_for_embeddings_minds_lookalikes(noise):
    random, head = np.random.default_rng(0), head_for("embedding")
    items = random.normal(size=(8, 32))[np.arange(1000) % 8] + random.normal(0, 0.1, (1000, 32))
    exact = items + random.normal(0, 0.06, (2, *items.shape))
    noisy = exact + random.normal(0, noise, exact.shape)

    def recall(queries, gallery):
        distances = np.square(gallery).sum(1) - 2 * queries @ gallery.T
        return np.mean(distances.argmin(1) == np.arange(len(queries)))

    rows = [0, *range(32)]  # with one input twice
    before, after = (decode(head, {"y": side[0, rows]}) for side in (exact, noisy))
    lost = 1 - recall(*noisy) / recall(*exact)
    assert 0 < 0.9 * lost < 1 - estimated_share_kept(head, before, after) < 0.5


def test_a_small_apparent_loss_counts_half_for_upright_boxes_and_wholly_for_turned_ones():
    before, after = (
        [objects([(10, 40, right, 60)], [0.5], angles=np.zeros(1))] for right in (70, 69)
    )
    upright, turned = (
        1 - estimated_share_kept(head_for(task), before, after)
        for task in ("detection", "oriented-detection")
    )
    assert turned == pytest.approx(2 * upright, rel=0.02)
    assert turned > 1e-4


def test_a_small_channel_of_a_joined_output_cannot_hide():
    def make(n):
        large = n("Mul", n.conv(n.features(8), 9), np.array([1e3] * 8 + [1e-3]).reshape(9, 1, 1))
        return n("Concat", large, n("Sigmoid", n.conv(n.features(8), 2)), axis=1)

    model = built(make)
    head, outputs = recognize(graph_of(model)), outputs_of(model)
    ((name, values),) = outputs.items()
    for channel in (8, 10):
        broken = values * (np.arange(11) != channel)[:, None, None]
        assert estimated_share_kept(head, decode(head, outputs), decode(head, {name: broken})) < 0.1


def test_there_is_no_agreement_with_a_detector_that_finds_nothing():
    for measure in (agreement, estimated_share_kept):
        with pytest.raises(qopt.QoptError, match="finds nothing"):
            measure(head_for("detection"), [objects([])], [objects([])])


def test_a_space_at_the_end_of_a_line_changes_nothing():
    head = head_for(
        "text", classes=3, class_names=("", "a", " "), background=0, activation="softmax"
    )
    plain, spaced = (decode(head, {"y": np.eye(3)[[path]]}) for path in ([1, 0, 0], [1, 0, 2]))
    assert agreement(head, plain, spaced)[0].value == 100
    assert estimated_share_kept(head, spaced, plain) == pytest.approx(1)


def test_the_estimate_allows_for_close_calls_that_the_sample_lacks():
    """A lead of 4 always survives errors of 0.7, but other inputs will have smaller leads."""
    random = np.random.default_rng(0)
    exact = random.normal(size=(32, 10))
    exact[np.arange(32), exact.argmax(1)] += 4
    noisy = exact + random.normal(0, 0.7, exact.shape)
    assert (noisy.argmax(1) == exact.argmax(1)).all()
    head = Head("classification", "classification", ("y",), classes=10)
    before, after = (decode(head, {"y": logits}) for logits in (exact, noisy))
    assert 0.9 < estimated_share_kept(head, before, after) < 0.99

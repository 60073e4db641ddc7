"""Heads are recognised from structure, and a head that is not understood stays unknown."""

from dataclasses import replace

import numpy as np
import pytest
from head_models import (
    ANCHORS,
    HEIGHT,
    STRIDES,
    WIDTH,
    Net,
    built,
    detr,
    graph_of,
    in_float16,
    nanodet,
    outputs_of,
    ssd,
    yolov5,
    yolov8,
    yolox,
)
from onnx import TensorProto
from onnx.helper import make_tensor_value_info

import qopt
from qopt.graph.extract import extract
from qopt.graph.save import to_model
from qopt.qgraph.reader import read_qdq
from qopt.tasks import decode, read_labels, recognize
from qopt.tasks.detections import Thresholds, from_levels

# name: (model, task, family, classes, proved)
DETECTORS = {
    "v5": (yolov5, "detection", "yolov5", 3, True),
    "v5 masks": (lambda: yolov5(extra="masks"), "instance-segmentation", "yolov5", 3, True),
    "v7 pose": (lambda: yolov5(1, extra="keypoints"), "pose", "yolov5", 1, True),
    "v6 without DFL": (lambda: yolov8(bins=1, ending="rows"), "detection", "yolov6", 3, True),
    "x": (yolox, "detection", "yolox", 3, False),
    "x decoded, one class": (lambda: yolox(1, True), "detection", "yolox", 1, True),
    "v8": (yolov8, "detection", "yolov8", 3, True),
    "v8, as many classes as box channels": (lambda: yolov8(64), "detection", "yolov8", 64, True),
    "v8 pose": (lambda: yolov8(1, "keypoints"), "pose", "yolov8", 1, True),
    "v8 masks": (lambda: yolov8(8, "masks"), "instance-segmentation", "yolov8", 8, True),
    "v8 oriented": (lambda: yolov8(1, "angle"), "oriented-detection", "yolov8", 1, True),
    "v8 with NMS": (lambda: yolov8(ending="nms"), "detection", "yolov8", 3, True),
    "v8 world": (lambda: yolov8(words=True), "detection", "yolov8", 3, True),
    "v10": (lambda: yolov8(ending="topk"), "detection", "yolov10", 3, True),
    "v6": (lambda: yolov8(bins=17), "detection", "yolov6", 3, True),
    "26": (lambda: yolov8(4, bins=1, ending="topk"), "detection", "yolo26", 4, True),
    "nanodet": (nanodet, "detection", "nanodet", 3, False),
    "ssd": (ssd, "detection", "ssd", 4, True),
    "ssd raw": (lambda: ssd(decoded=False), "detection", "ssd", 4, False),
}


def cut(model, head):
    graph = graph_of(model)
    return to_model(extract(graph, [], [graph.values()[name] for name in head.raw_tensors]))


def decode_raw(head, raw):
    raw_head = replace(head, layouts=tuple(level.raw_layout() for level in head.levels))
    return [from_levels(raw_head, {name: array[0] for name, array in raw.items()}, Thresholds())]


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_gives_the_same_objects_from_its_outputs_and_its_raw_tensors(name):
    make, *expected = DETECTORS[name]
    model = make()
    head = recognize(graph_of(model))
    assert [head.task, head.family, head.classes, head.proved] == expected
    assert head.strides == STRIDES
    (a,), (b,) = decode(head, outputs_of(model)), decode_raw(head, outputs_of(cut(model, head)))
    assert len(a) >= 10
    assert a.classes[:10].tolist() == b.classes[:10].tolist()
    for field in ("boxes", "scores", "angles", "keypoints"):
        if getattr(a, field) is not None:
            np.testing.assert_allclose(getattr(a, field)[:10], getattr(b, field)[:10], atol=2e-3)


@pytest.mark.parametrize("target", ["tidl", "hailo", "rvc4"])
@pytest.mark.parametrize("name", ["v5", "x", "v8 pose", "v8 oriented", "ssd"])
def test_a_rewrite_leaves_the_head_as_it_was(name, target):
    model = DETECTORS[name][0]()
    before = recognize(graph_of(model))
    after = recognize(graph_of(qopt.rewrite(model, target, verify=False).model))
    assert (after.description, after.coding, after.proved) == (
        before.description,
        before.coding,
        before.proved,
    )


@pytest.mark.parametrize("name", ["v5", "x", "v8", "v8 pose", "v8 masks", "v8 oriented", "26"])
def test_a_cut_model_gives_its_tensors_the_same_roles(name):
    model = DETECTORS[name][0]()
    whole = recognize(graph_of(model))
    head = recognize(graph_of(cut(model, whole)))
    assert (head.task, head.coding) == (whole.task, whole.coding)
    assert [level.tensors for level in head.levels] == [level.tensors for level in whole.levels]
    assert not head.proved
    assert head.assumptions


@pytest.mark.parametrize(("bias", "task"), [(-4.0, "detection"), (0.0, "oriented-detection")])
def test_without_branches_the_bias_tells_an_objectness_from_an_angle(bias, task):
    def make(n):
        layers = ((4, 0.0), (3, -4.0), (1, bias))
        return [n.conv(x, *layer) for x in map(n.features, STRIDES) for layer in layers]

    assert recognize(graph_of(built(make))).task == task


def test_anchors_are_read_off_the_graph():
    assert tuple(level.anchors for level in recognize(graph_of(yolov5())).levels) == ANCHORS
    head = recognize(graph_of(ssd()))
    np.testing.assert_allclose(head.levels[0].anchors, ANCHORS[0][:2], atol=1e-3)
    assert (head.background, head.coding.variances) == (0, (0.1, 0.2))


def test_a_head_is_proved_in_float16_too():
    head = recognize(graph_of(in_float16(yolov5())))
    assert (head.proved, tuple(level.anchors for level in head.levels)) == (True, ANCHORS)
    assert recognize(graph_of(in_float16(yolov8(1, "keypoints")))).proved
    assert recognize(graph_of(in_float16(yolov5(gain=1.9)))).task == "unknown"


def test_anchors_show_that_three_bare_convolutions_are_a_detector():
    net = Net()
    graph = graph_of(net.model(*(net.conv(net.features(s), 24, -1) for s in STRIDES)))
    assert recognize(graph).task == "unknown"
    head = recognize(graph, anchors=ANCHORS)
    assert (head.family, head.classes, head.levels[1].anchors) == ("yolov5", 3, ANCHORS[1])


def test_missing_anchors_must_be_given_before_labels_are_used():
    model = yolov5()
    graph = graph_of(cut(model, recognize(graph_of(model))))
    with pytest.raises(qopt.QoptError, match="does not hold its anchors"):
        read_labels([], 0, recognize(graph))
    head = recognize(graph, anchors=ANCHORS)
    assert (head.anchors_missing, head.levels[2].anchors) == (False, ANCHORS[2])
    with pytest.raises(qopt.QoptError, match="anchors do not fit"):
        recognize(graph, anchors=ANCHORS[:2])


def test_a_formula_that_is_slightly_different_is_not_recognised():
    assert recognize(graph_of(yolov5(gain=1.9))).task == "unknown"


def test_outputs_need_no_batch_axis():
    def make(n):
        rows = [
            n("Transpose", n("Reshape", n.conv(n.features(s), c), [c, -1]))
            for s in STRIDES
            for c in (3, 32)
        ]
        return [*(n("Sigmoid", one) for one in rows[::2]), *rows[1::2]]

    model = built(make)
    head, outputs = recognize(graph_of(model)), outputs_of(model)
    (found,) = decode(head, outputs)
    assert found.scores[0] == max(one.max() for one in list(outputs.values())[:3])


def test_a_free_batch_gives_a_prediction_for_each_input():
    model = yolov8(batch="n")
    head, outputs = recognize(graph_of(model)), outputs_of(model, batch=2)
    (table,) = outputs.values()
    found = decode(head, outputs)
    assert [one.scores[0] for one in found] == table[:, 4:].max((1, 2)).tolist()


@pytest.mark.parametrize(("bias", "background"), [(0.0, 4), (-4.0, None)])
def test_a_detr_has_a_class_for_nothing_unless_its_scores_are_sigmoids(bias, background):
    model = detr(bias=bias)
    head, outputs = recognize(graph_of(model)), outputs_of(model)
    assert (head.family, head.background) == ("detr", background)
    logits, boxes = (array[0] for array in outputs.values())
    powers = np.exp(logits)
    scores = (powers / powers.sum(1, keepdims=True))[:, :4] if background else powers / (1 + powers)
    x, y, w, h = boxes[scores.max(1).argmax()] * [96, 64, 96, 64]
    (found,) = decode(head, outputs)
    assert found.scores[0] == pytest.approx(scores.max(), rel=1e-5)
    np.testing.assert_allclose(
        found.boxes[0], [x - w / 2, y - h / 2, x + w / 2, y + h / 2], atol=1e-4
    )


@pytest.mark.parametrize("boxes", ["refined", "corners"])
@pytest.mark.parametrize("layers", [0, 1, 3])
def test_a_detr_that_refines_its_boxes_has_no_class_for_nothing(boxes, layers):
    head = recognize(graph_of(detr(2, -0.7, boxes, layers)))
    assert (head.family, head.classes, head.background) == ("detr", 2, None)


def _spelled_softmax(n):
    powers = n("Exp", n.linear(n.pooled(), 128))
    return n("Div", powers, n("ReduceSum", powers, [1]))


def _pooled_layer(n, channels):
    return n("Flatten", n("GlobalAveragePool", n("Relu", n.conv(n.features(8), channels))))


def _two_classifiers(n):
    return n("Div", n("Add", n.linear(n.pooled(), 10), n.linear(n.pooled(), 10)), 2.0)


def _rms_normalized(n):
    x = n.linear(n.tokens(), 96)
    return n("Mul", x, n("Div", 1.0, n("Sqrt", n("ReduceMean", n("Mul", x, x), axes=[2]))))


def _normalized(n):
    x = n.linear(n.pooled(), 100)
    return n("Div", x, n("ReduceL2", x, axes=[1]))


def _normalized_by_torch(n):
    x = n.linear(n.pooled(), 100)
    return n("Div", x, n("Clip", n("ReduceL2", x, axes=[1]), 1e-12))


def _upsampled(n, channels):
    return n("Resize", n.conv(n.features(8), channels), "", [1.0, 1, 8, 8], mode="linear")


def _simcc(n):
    rows = n("Reshape", n.features(32), [1, 6, 6])
    return n.linear(rows, 128), n.linear(rows, 192)


OTHERS = {
    "logits": (lambda n: n.linear(n.pooled(), 10), "classification"),
    "softmax": (lambda n: n("Softmax", n.linear(n.pooled(), 128)), "classification"),
    "a spelled-out softmax": (_spelled_softmax, "classification"),
    "the mean of two heads": (_two_classifiers, "classification"),
    "pooled classes": (lambda n: _pooled_layer(n, 1000), "classification"),
    "pooled features": (lambda n: _pooled_layer(n, 1024), "embedding"),
    "normalized tokens": (_rms_normalized, "embedding"),
    "projection": (lambda n: n.linear(n.pooled(), 128), "embedding"),
    "normalized": (_normalized, "embedding"),
    "normalized by torch": (_normalized_by_torch, "embedding"),
    "several labels": (lambda n: n("Sigmoid", n.linear(n.pooled(), 10)), "unknown"),
    "two heads": (lambda n: (n.linear(n.pooled(), 10), n.linear(n.pooled(), 4)), "unknown"),
    "class maps": (lambda n: _upsampled(n, 5), "segmentation"),
    "class numbers": (lambda n: n("ArgMax", _upsampled(n, 3), axis=1), "segmentation"),
    "an image": (lambda n: _upsampled(n, 3), "map"),
    "a matte": (lambda n: n("Sigmoid", _upsampled(n, 1)), "map"),
    "depth": (lambda n: n("Relu", _upsampled(n, 1)), "depth"),
    "softplus": (lambda n: n("Softplus", _upsampled(n, 1)), "depth"),
    "exponential": (lambda n: n("Exp", _upsampled(n, 1)), "depth"),
    "metres": (lambda n: n("Mul", n("Sigmoid", _upsampled(n, 1)), 80.0), "depth"),
    "a matte in bytes": (lambda n: n("Mul", 255.0, n("Sigmoid", _upsampled(n, 1))), "map"),
    "heatmaps": (lambda n: n.conv(n.features(4), 17), "keypoints"),
    "heatmaps or classes": (lambda n: n.conv(n.features(4), 21), "unknown"),
    "simcc": (_simcc, "keypoints"),
    "a feature pyramid": (lambda n: [n.conv(n.features(s), 96) for s in STRIDES], "unknown"),
    "tokens": (lambda n: n.linear(n.tokens(), 30), "unknown"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_tasks_are_only_named_where_the_graph_shows_them(name):
    make, task = OTHERS[name]
    assert recognize(graph_of(built(make))).task == task


@pytest.mark.parametrize("target", ["tidl", "hailo", "rvc4"])
@pytest.mark.parametrize("name", [name for name in OTHERS if OTHERS[name][1] != "unknown"])
def test_a_rewrite_leaves_the_task_as_it_was(name, target):
    make, task = OTHERS[name]
    assert recognize(graph_of(qopt.rewrite(built(make), target, verify=False).model)).task == task


def test_a_text_model_reads_its_characters_from_the_metadata():
    model = built(
        lambda n: n("Softmax", n.linear(n.tokens(), 4)), (1, 3, 16, 112), character="a\nb"
    )
    head = recognize(graph_of(model))
    steps = np.eye(4, dtype=np.float32)[[1, 1, 0, 1, 3, 2, 2]][None]
    assert decode(head, {head.outputs[0]: steps})[0].text == "aa b"
    assert steps.sum() == 7


def test_class_names_come_from_the_metadata_or_a_file(tmp_path):
    graph = graph_of(yolov8(names="{0: 'cat', 1: \"dog's\", 2: 'no'}"))
    assert recognize(graph).class_names == ("cat", "dog's", "no")
    (tmp_path / "data.yaml").write_text("names: [yes, no, 007]")
    assert recognize(graph, class_names=tmp_path / "data.yaml").class_names == ("yes", "no", "007")
    with pytest.raises(qopt.QoptError, match="2 class names were given"):
        recognize(graph, class_names=["a", "b"])


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "0 cat\n1 sea lion\n2 no\n"),
        ("txt", "Classes\n\n2: no\r\n0: cat\r\n1: sea lion"),
        ("txt", "1. cat\n2. sea lion\n3. no"),
        ("txt", "cat, sea lion, no\n"),
        ("txt", "{0: 'cat',\n 1: 'sea lion',\n 2: 'no'}"),
        ("csv", 'My classes;\nid;name\n0;cat\n1;"sea lion"\n;\n2;no'),
        (
            "csv",
            "# Made: today\n# By: a, b\nName,id,checked,\nno,2.0,x,\ncat,0.0,x,\nsea lion,1.0,x,",
        ),
        ("json", '{"no": 2, "cat": 0, "sea lion": 1}'),
        ("json", '{"0": ["n01", "cat"], "1": ["n02", "sea lion"], "2": ["n03", "no"]}'),
    ],
)
def test_class_names_are_read_as_tools_write_them(tmp_path, suffix, text):
    (path := tmp_path / f"names.{suffix}").write_text(text)
    assert recognize(graph_of(yolov8()), class_names=path).class_names == ("cat", "sea lion", "no")


@pytest.mark.parametrize(
    "names", ["1 cent/2 cents/3 coins", "0 km/1 km/2 km", "0.5/1.0/2.5", "0 stop/30 slow/50 go"]
)
def test_numbers_that_are_part_of_the_names_stay(tmp_path, names):
    (path := tmp_path / "names.txt").write_text(names.replace("/", "\n"))
    assert recognize(graph_of(yolov8()), class_names=path).class_names == tuple(names.split("/"))


def test_a_task_overrides_the_graph_if_the_outputs_allow_it():
    graph = graph_of(built(OTHERS["heatmaps or classes"][0]))
    assert "--task segmentation" in recognize(graph).assumptions[0]
    assert recognize(graph, "Segmentation").classes == 21
    assert recognize(graph, "keypoints").keypoint_shape == (21, 3)
    assert recognize(graph_of(yolov8(1, "keypoints")), "detection").task == "detection"
    with pytest.raises(qopt.QoptError, match=r"cannot be read for the task 'depth'"):
        recognize(graph, "depth")
    with pytest.raises(qopt.QoptError, match="did you mean 'detection'"):
        recognize(graph, "detecton")


@pytest.mark.parametrize(("shrunk", "task"), [(1, "keypoints"), (2, "unknown")])
def test_a_depth_frame_of_the_photos_size_hides_no_head(shrunk, task):
    model = built(OTHERS["heatmaps"][0])
    shape = [1, 1, HEIGHT // shrunk, WIDTH // shrunk]
    model.graph.input.append(make_tensor_value_info("depth", TensorProto.FLOAT, shape))
    assert recognize(graph_of(model)).task == task


def test_a_head_is_seen_through_the_conversion_before_a_16_bit_layer():
    model = yolox()
    raw = recognize(graph_of(model)).levels[0].tensor("box")
    photos = np.random.default_rng(0).random((4, 3, HEIGHT, WIDTH), np.float32)
    result = qopt.quantize(model, photos, "rvc4", precision={"": "int8", raw: "int16"})
    assert recognize(read_qdq(graph_of(result.model)).graph).family == "yolox"

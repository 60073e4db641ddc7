"""The `heads` of an RVC4 archive, and the outputs that go with them."""

import json

import head_models as heads
import numpy as np
import onnx
import pytest
from handed_models import read_json
from oracle import session

import qopt
from qopt import tasks
from qopt.vendors.evaluating import open_folder

DATA = np.random.default_rng(0).random((4, 3, heads.HEIGHT, heads.WIDTH), np.float32)
FEED = {"x": DATA[:1]}


def archive_of(folder):
    return read_json(folder / "config.json")["model"]


def run(model):
    runner = session(model)
    return {o.name: a for o, a in zip(runner.get_outputs(), runner.run(None, FEED), strict=True)}


def each(name):
    return [name.format(number) for number in (1, 2, 3)]


@pytest.mark.parametrize(
    ("make", "subtype", "outputs"),
    [
        (heads.yolov5, "yolov5", each("output{}_yolov5")),
        (heads.yolox, "yolov6r1", each("output{}_yolov6")),
        (heads.yolov8, "yolov8", each("output{}_yolov6r2")),
        (heads.nanodet, "yolov8", each("output{}_yolov6r2")),
        (lambda: heads.yolov8(ending="nms"), "yolov8", each("output{}_yolov6r2")),
        (lambda: heads.yolov8(ending="topk"), "yolov10", each("output{}_yolov10")),
        (
            lambda: heads.yolov8(1, "keypoints"),
            "yolov8",
            each("output{}_yolov8") + each("kpt_output{}"),
        ),
        (
            lambda: heads.yolov8(2, "masks"),
            "yolov8",
            [*each("output{}_yolov8"), *each("output{}_masks"), "protos_output"],
        ),
    ],
)
def test_the_parser_gets_its_outputs_and_finds_the_best_object(make, subtype, outputs, tmp_path):
    model, out = make(), tmp_path / "out"
    report = qopt.export(model, out, "rvc4", score_threshold=0.01)
    (head,) = archive_of(out)["heads"]
    assert report.ok
    assert head["metadata"]["subtype"] == subtype
    assert head["metadata"]["iou_threshold"] == (1 if subtype == "yolov10" else 0.5)
    assert sorted(head["outputs"]) == sorted(run(onnx.load(out / "model.onnx"))) == sorted(outputs)
    (wanted,) = tasks.decode(tasks.recognize(heads.graph_of(model)), run(model))
    (found,) = open_folder(out).predictor(FEED)
    best = wanted.boxes[0].clip(0, [heads.WIDTH, heads.HEIGHT] * 2)
    assert found.scores[0] == pytest.approx(wanted.scores[0], abs=1e-3)
    assert np.abs(found.boxes - best).max(1).min() < 0.2


def test_a_yolox_score_holds_its_objectness(tmp_path):
    model = heads.yolox()
    qopt.export(model, tmp_path / "out", "rvc4")
    (rows,) = run(model).values()
    coarsest = run(onnx.load(tmp_path / "out/model.onnx"))["output3_yolov6"].reshape(8, -1).T
    assert coarsest[:, 5:] == pytest.approx(rows[0, -6:, 5:] * rows[0, -6:, 4:5], abs=1e-6)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (heads.ssd, "no SSD's anchors"),
        (lambda: heads.yolov8(1, "angle"), "ignores the angles"),
        (lambda: heads.yolov5(extra="masks"), "only beside YOLOv8-style boxes"),
        (lambda: heads.yolov5(gain=1.5), "does not recognise"),
        (lambda: heads.yolov8(batch=2), "batch of several"),
        (heads.detr, "no grid"),
    ],
)
def test_a_head_that_the_parser_would_misread_stays_on_the_host(make, why, tmp_path):
    report = qopt.export(make(), tmp_path / "out", "rvc4")
    assert archive_of(tmp_path / "out")["heads"] == []
    assert any(why in note for note in report.notes), report.notes


def test_no_nms_keeps_the_tail(tmp_path):
    report = qopt.export(heads.yolov8(), tmp_path / "out", "rvc4", nms=False)
    assert ("tail.onnx" in report.files, archive_of(tmp_path / "out")["heads"]) == (True, [])


def test_a_converted_head_is_float16_and_follows_its_edited_config(tmp_path):
    model, out = heads.yolov8(2, "masks", names="{0: 'a \"b\"', 1: 'no'}"), tmp_path / "out"
    report = qopt.convert(model, out, "rvc4", data=DATA, effort="plain", analysis=False)
    config = read_json(out / "config.json")
    types = {entry["name"]: entry["dtype"] for entry in config["model"]["outputs"]}
    assert report.export.ok
    assert (types["output1_yolov8"], types["output1_masks"]) == ("float16", "uint8")
    metadata = config["model"]["heads"][0]["metadata"]
    assert metadata["classes"] == ['a "b"', "no"]
    metadata.update(conf_threshold=0.01, iou_threshold=1)
    (out / "config.json").write_text(json.dumps(config))
    opened = open_folder(out)
    (found,), (own,) = opened.predictor(FEED), opened.own_predictor(FEED, 0.01)
    assert len(found) == sum(len(heads.cells(stride)) for stride in heads.STRIDES)
    assert found.scores[0] == pytest.approx(own.scores[0], abs=1e-3)
    assert not len(opened.predictor(FEED, 0.999)[0])


@pytest.mark.parametrize(
    ("make", "parser", "is_softmax"),
    [
        (lambda n: n.linear(n.pooled(), 5), "ClassificationParser", False),
        (lambda n: n("Softmax", n.linear(n.pooled(), 5)), "ClassificationParser", True),
        (lambda n: n.conv(n.features(1), 5), "SegmentationParser", False),
    ],
)
def test_classes_and_segments_get_a_head(make, parser, is_softmax, tmp_path):
    qopt.export(heads.built(make), tmp_path / "out", "rvc4", class_names=list("vwxyz"))
    (head,) = archive_of(tmp_path / "out")["heads"]
    assert (head["parser"], head["metadata"]["is_softmax"]) == (parser, is_softmax)
    assert head["metadata"]["classes"] == list("vwxyz")


def test_masks_whose_grid_does_not_divide_the_input_get_no_parser(tmp_path):
    """DepthAI 3.12 aborts on them."""
    model = heads.yolov8(2, "masks")
    layer = next(n for n in model.graph.node if [4, 4] in (list(a.ints) for a in n.attribute))
    layer.attribute.append(onnx.helper.make_attribute("pads", [0, 0, 0, 4]))
    del model.graph.value_info[:]
    model.graph.output[1].type.tensor_type.shape.dim[3].dim_value = 25
    report = qopt.export(model, tmp_path / "out", "rvc4")
    assert read_json(tmp_path / "out/config.json")["model"]["heads"] == []
    assert "a multiple of the masks' 25x16" in " ".join(report.notes)


@pytest.mark.parametrize(("size", "count"), [((64, 16), 0), ((16, 64), 1), ((16, 16), 1)])
def test_a_map_narrower_than_its_classes_and_height_gets_no_parser(size, count, tmp_path):
    """The parser of depthai-nodes 0.7 would take the width for the classes."""
    model = heads.built(lambda n: n("Softmax", n.conv(n.features(1), 21), axis=1), (1, 3, *size))
    qopt.export(model, tmp_path / "out", "rvc4")
    assert len(read_json(tmp_path / "out/config.json")["model"]["heads"]) == count

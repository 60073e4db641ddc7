"""What every vendor's folder shares: the head, the decoder's proof, photo.py, and reading it back."""

from dataclasses import replace
from itertools import groupby
from pathlib import Path

import head_models as heads
import numpy as np
import pytest
from onnx import helper, numpy_helper
from oracle import session
from photo_programs import printed_by, save_photo, table
from PIL import Image

import qopt
from qopt import tasks
from qopt.data.dataset import Dataset
from qopt.data.preprocessing import Fit
from qopt.graph.save import to_model
from qopt.options import DataOptions
from qopt.tasks.geometry import outlines
from qopt.vendors.common import decoder
from qopt.vendors.evaluating import open_folder
from qopt.vendors.qualcomm import VENDOR

PIXELS = {"mean": [120, 110, 100], "std": [40, 50, 60], "swap_rb": True, "resize": "letterbox"}
BEST = {"score_threshold": 0.1, "iou_threshold": 0.5, "max_detections": 8}
DETECTORS = {
    "yolov5": heads.yolov5,
    "yolox": heads.yolox,
    "masks": lambda: heads.yolov8(1, "masks"),
    "pose": lambda: heads.yolov8(1, "keypoints"),
    "oriented": lambda: heads.yolov8(1, "angle"),
    "topk": lambda: heads.yolov8(ending="topk"),
    "nms": lambda: heads.yolov8(ending="nms"),
    "nanodet": heads.nanodet,
    "ssd": heads.ssd,
    "detr": heads.detr,
}


@pytest.fixture
def photo(tmp_path):
    return save_photo(tmp_path / "photo.png")


def feed_of(model, photo):
    return next(iter(Dataset.for_model(heads.graph_of(model), photo, DataOptions(**PIXELS))))


def own_answer(model, photo, thresholds=tasks.Thresholds(0.1, 0.5, 8)):  # noqa: B008
    runner = session(model)
    names = [output.name for output in runner.get_outputs()]
    outputs = dict(zip(names, runner.run(None, feed_of(model, photo)), strict=True))
    return tasks.decode(tasks.recognize(heads.graph_of(model)), outputs, thresholds)[0]


@pytest.mark.parametrize(
    ("name", "target"), [*((n, "rvc4") for n in DETECTORS), ("yolox", "tidl"), ("yolox", "hailo")]
)
def test_the_program_draws_the_models_boxes_on_the_photo(name, target, photo, tmp_path, capsys):
    model, out = DETECTORS[name](), tmp_path / "out"
    assert qopt.export(model, out, target, nms=False, **PIXELS, **BEST).verified
    framing = tasks.Framing.of((72, 144), (heads.HEIGHT, heads.WIDTH), Fit.parse("letterbox"))
    wanted = tasks.on_photo(own_answer(model, photo, tasks.Thresholds(0.1, 0.5, 200)), framing)
    angles = np.zeros(len(wanted)) if wanted.angles is None else wanted.angles
    corners = outlines(wanted.boxes, angles)
    rows = np.column_stack([corners.min(1), corners.max(1), wanted.scores])
    found = table(printed_by(out, capsys, photo, "--pc"))
    assert len(found) == min(len(rows), 8)
    assert found[0] == pytest.approx(rows[0], abs=0.06)
    assert np.abs(found[:, None] - rows).max(2).min(1).max() < 0.06
    drawn = np.array(Image.open(photo.with_suffix(".result.png")))
    assert (drawn != np.array(Image.open(photo))).any()
    assert "qopt" not in (out / "photo.py").read_text()


def test_class_names_stay_text_in_the_program(photo, tmp_path, capsys):
    names = ['"""]; raise SystemExit #', "{{ 7 * 7 }} \\", "猫'"]
    model = heads.built(lambda n: n("Softmax", n.linear(n.pooled(), 3)))
    qopt.export(model, tmp_path / "out", "tidl", class_names=names, **PIXELS)
    lines = printed_by(tmp_path / "out", capsys, photo, "--pc")
    assert [line[5:] for line in lines] == [names[n] for n in own_answer(model, photo).top(3)]


def test_the_program_takes_segments_back_to_the_photo(photo, tmp_path, capsys):
    model = heads.built(lambda n: n("Softmax", n.conv(n.features(1), 3), axis=1))
    qopt.export(model, tmp_path / "out", "tidl", **PIXELS)
    seen = own_answer(model, photo).classes.values[8:56]  # between the letterbox's bars
    shares = [float(x.split("%")[0]) for x in printed_by(tmp_path / "out", capsys, photo, "--pc")]
    assert shares == pytest.approx([100 * (seen == n).mean() for n in np.unique(seen)], abs=1)


def test_the_program_takes_heatmap_peaks_back_through_a_crop(photo, tmp_path, capsys):
    model, out = heads.built(lambda n: n.conv(n.features(4), 5)), tmp_path / "out"
    options = DataOptions(std=255, resize="crop:0.8")
    qopt.export(model, out, "hailo", task="keypoints", **vars(options))
    (feed,) = Dataset.for_model(heads.graph_of(model), photo, options)
    maps = session(model).run(None, feed)[0][0]
    rows, columns = np.divmod(maps.reshape(5, -1).argmax(1), 24)
    # The photo of 144 x 72 is scaled to 160 x 80, and the input begins at (32, 8) of that.
    wanted = (np.stack([columns, rows], 1) * 4 + [32, 8]) * 0.9
    found = [line.split() for line in printed_by(out, capsys, photo, "--pc")]
    assert np.array(found, float) == pytest.approx(wanted, abs=0.06)


def test_the_program_gives_a_depth_maps_range(photo, tmp_path, capsys):
    model = heads.built(lambda n: n("Exp", n.conv(n.features(2), 1)))
    qopt.export(model, tmp_path / "out", "rvc4", **PIXELS)
    depth = own_answer(model, photo).map.values
    (line,) = printed_by(tmp_path / "out", capsys, photo, "--pc")
    assert line == f"black is {depth.min():.4g}, and white {depth.max():.4g}"


def test_the_program_reads_a_line_of_text(photo, tmp_path, capsys):
    model = heads.built(lambda n: n("Softmax", n.linear(n.tokens(), 5), axis=2))
    qopt.export(model, tmp_path / "out", "tidl", task="text", class_names=list("abcd"), **PIXELS)
    path = session(model).run(None, feed_of(model, photo))[0][0].argmax(1)
    wanted = "".join(" abcd"[number] for number, _ in groupby(path) if number)
    assert printed_by(tmp_path / "out", capsys, photo, "--pc") == [wanted]


def test_folded_preprocessing_is_applied_once(photo, tmp_path, capsys):
    model, out = heads.yolov8(), tmp_path / "out"
    folding = {"fold_preprocessing": True, "nhwc": True, "uint8": True}
    qopt.convert(
        model, out, "rvc4", data=photo, effort="plain", analysis=False, **folding, **PIXELS, **BEST
    )
    opened, best = open_folder(out), own_answer(model, photo).scores[0]
    (feed,) = Dataset(photo, opened.inputs, opened.preprocessing)
    assert opened.predictor(feed)[0].scores[0] == pytest.approx(best, abs=0.03)
    assert table(printed_by(out, capsys, photo, "--pc"))[0, 4] == pytest.approx(best, abs=0.03)


@pytest.mark.parametrize("target", ["tidl", "hailo", "rvc4"])
def test_a_folder_read_back_gives_the_models_boxes(target, photo, tmp_path):
    model = heads.yolov8(names="{0: 'a', 1: 'b', 2: 'c'}")
    qopt.export(model, tmp_path / "out", target, nms=False, **PIXELS, **BEST)
    opened = open_folder(tmp_path / "out")
    (feed,) = Dataset(photo, opened.inputs, opened.preprocessing)
    assert np.array_equal(feed["x"], feed_of(model, photo)["x"])
    assert opened.head.class_names == ("a", "b", "c")
    assert opened.predictor(feed)[0].boxes == pytest.approx(
        own_answer(model, photo).boxes, abs=0.01
    )


@pytest.mark.parametrize("target", ["tidl", "hailo", "rvc4"])
def test_a_qdq_model_that_goes_as_float_is_still_simulated(target, tmp_path):
    data = np.random.default_rng(0).random((2, 3, 64, 96), np.float32)
    qdq = qopt.quantize(heads.yolov5(), data, target, effort="plain", precision="int8").model
    qopt.export(qdq, tmp_path / "out", data=data)
    folder, feed = open_folder(tmp_path / "out").folder, {"x": data[:1]}
    inner = next(v.name for v in folder.quantized.params if v.producer)
    wanted = qopt.Simulator(qdq).inspect(feed, inner)[inner].dequantized()
    np.testing.assert_allclose(folder.runner([inner])(feed)[inner], wanted, atol=1e-6)


def test_a_converted_folder_runs_in_the_targets_arithmetic(photo, tmp_path):
    model, out = heads.yolov8(), tmp_path / "out"
    options = {"effort": "plain", "analysis": False, "cut_tail": True, "nms": False}
    qopt.convert(model, out, "rvc4", data=photo, **options, **PIXELS, **BEST)
    opened, wanted = open_folder(out), own_answer(model, photo)
    (found,) = opened.predictor(feed_of(model, photo))
    assert "simulator" in opened.runs_in
    assert 0 < abs(found.scores[0] - wanted.scores[0]) < 0.02


@pytest.mark.parametrize("name", ["tidl", "hailo", "rvc4", "converted"])
def test_the_folders_of_the_first_release_open(name):
    opened = open_folder(Path(__file__).parents[1] / "released/118dd65" / name)
    assert len(opened.predictor({v.name: np.ones(v.shape, np.float32) for v in opened.inputs})) == 1


def yolox_formulas(head, shift=0.0, objectness=True):
    def formulas(raw):
        boxes, scores = [], []
        for level, stride in zip(head.levels, heads.STRIDES, strict=True):
            box, there, classes = (
                raw[level.tensor(role)][0].reshape(-1, level.cells).T
                for role in ("box", "objectness", "classes")
            )
            centre = (box[:, :2] + heads.cells(stride) + shift * (stride == 32)) * stride
            half = np.exp(box[:, 2:]) * stride / 2
            boxes.append(np.hstack([centre - half, centre + half]))
            scores.append(1 / (1 + np.exp(-classes)) / (1 + np.exp(-there) * objectness))
        return decoder.Decoded(np.concatenate(boxes), np.concatenate(scores))

    return formulas


def handover_of(model, tmp_path, monkeypatch, call=qopt.export, **options):
    class TakenError(Exception):
        pass

    def take(handover, draft):
        raise TakenError(handover)

    monkeypatch.setattr(VENDOR, "write", take)
    with pytest.raises(TakenError) as taken:
        call(model, tmp_path / "out", "rvc4", **options)
    return taken.value.args[0]


def test_the_proof_refuses_formulas_that_differ_on_one_stride(tmp_path, monkeypatch):
    handover = handover_of(heads.yolox(decoded=True), tmp_path, monkeypatch)

    def offer(**changes):
        formulas = yolox_formulas(handover.head, **changes)
        decoder.offer(handover, "it", lambda given: decoder.prove(given, "it", formulas))
        return handover.notes[-1]

    assert offer() == "the formulas of it gave the model's own boxes and scores"
    assert offer(shift=0.5).endswith("its formulas give other boxes than the model's")
    assert offer(objectness=False).endswith("its formulas give other scores than the model's")
    handover.head = replace(handover.head, input_size=(64, 90))
    assert offer(shift=0.5).endswith("multiples of 32 may fix that")
    handover.head, handover.host = replace(handover.head, anchors_missing=True), []
    assert offer().startswith(
        "the model itself decodes the boxes, and not it, since the model does"
    )


@pytest.mark.parametrize("bad", [{"score_threshold": 25}, {"max_detections": 0}])
def test_a_threshold_out_of_range_is_refused(bad, tmp_path):
    with pytest.raises(qopt.QoptError, match="cannot be"):
        qopt.export(heads.yolox(), tmp_path / "out", "rvc4", **bad)


def test_raw_tensors_that_were_evened_out_get_their_true_values_back(tmp_path, monkeypatch):
    model, data = heads.yolox(), np.random.default_rng(0).random((4, 3, 64, 96), np.float32)
    for weights in model.graph.initializer:
        if weights.dims[:1] == [4]:  # the boxes' layers get one very small channel
            array = numpy_helper.to_array(weights).copy()
            array[0] /= 500
            weights.CopyFrom(numpy_helper.from_array(array, weights.name))
    options = {"data": data, "effort": "plain", "analysis": False}
    handover = handover_of(model, tmp_path, monkeypatch, qopt.convert, **options)
    raws = [handover.graph.values()[name] for name in handover.head.raw_tensors]
    handover.end_at(raws)
    assert "Mul" in {raw.producer.kind for raw in raws}
    before = session(to_model(handover.graph)).run(None, {"x": data[:1]})
    assert {raw.producer.kind for raw in decoder.raw_tensors_from_layers(handover)} == {"Conv"}
    after = session(to_model(handover.graph)).run(None, {"x": data[:1]})
    for raw, old, new in zip(raws, before, after, strict=True):
        weights = raw.producer.reads[1]
        assert new == pytest.approx(old, rel=1e-5, abs=1e-8)
        assert np.array_equal(handover.constants[weights].real, weights.const)
        assert raw in handover.params


TARGETS = ["tidl", "hailo", "rvc4"]
QUICK = {"effort": "plain", "precision": "int8", "analysis": False}


@pytest.mark.parametrize("target", TARGETS)
def test_a_quantized_detector_that_ends_in_nms_is_verified(target, photo, tmp_path):
    """Its float form keeps another number of boxes."""
    model = heads.yolov8(ending="nms")
    report = qopt.convert(model, tmp_path / "out", target, data=photo, std=255, **QUICK).export
    assert report.verified
    assert 20 < report.agreement.sqnr_db < 70
    assert "own NMS is replaced" in " ".join(report.notes)


@pytest.mark.parametrize("last", [("ArgMax",), ("Greater", 0.0)], ids=lambda last: last[0])
def test_a_model_that_gives_integers_is_compared_before_them(last, tmp_path, monkeypatch):
    model = heads.built(lambda n: n(last[0], n.conv(n.features(8), 5), *last[1:]))
    assert qopt.export(model, tmp_path / "good", "rvc4").verified
    assert len(model.graph.output) == 1
    write = VENDOR.write

    def with_wrong_weights(handover, draft):
        weights = handover.graph.ordered()[0].reads[1]
        weights.const = -weights.const
        return write(handover, draft)

    monkeypatch.setattr(VENDOR, "write", with_wrong_weights)
    assert not qopt.export(model, tmp_path / "bad", "rvc4").verified


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "mean"), [(np.uint8, None), (np.int8, 128)])
def test_an_integer_input_keeps_its_preprocessing(target, dtype, mean, photo, tmp_path, capsys):
    weights, out = np.eye(3, dtype=np.float32)[..., None, None] / 4, tmp_path / "out"
    model = heads.built(
        lambda n: n(
            "Softmax",
            n("Flatten", n("GlobalAveragePool", n("Conv", n("Cast", "x", to=1), weights))),
        )
    )
    model.graph.input[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(
        np.dtype(dtype)
    )
    Image.new("RGB", (9, 9), (130, 126, 122)).save(photo)
    assert qopt.export(model, out, target, data=photo, swap_rb=True, mean=mean).verified
    # The logits of blue, green and red are 1 apart.
    assert printed_by(out, capsys, photo, "--pc") == ["0.67 2", "0.24 1", "0.09 0"]
    told = "BGR888i" if (target, mean) == ("rvc4", None) else "red and blue are swapped"
    assert told in (out / "README.md").read_text()


def test_photos_of_8_bits_stay_frames_with_a_std_above_256(photo, tmp_path):
    qopt.export(heads.yolox(), tmp_path / "out", "rvc4", data=photo, std=1 / 0.0039)
    assert "RGB888i" in (tmp_path / "out/config.json").read_text()
    assert (tmp_path / "out/photo.py").exists()


def test_the_help_for_a_free_batch_has_the_whole_shape(tmp_path):
    model = heads.built(lambda n: n.pooled(), ("N", 3, 64, 96))
    with pytest.raises(qopt.QoptError) as raised:
        qopt.export(model, tmp_path / "out", "tidl")
    assert raised.value.help == "pin it with --shape x=1,3,64,96"


def test_a_score_that_few_detections_lower_is_explained(tmp_path):
    qopt.export(heads.yolox(), tmp_path / "out", "tidl", max_detections=5)
    assert "--max-detections 5" in " ".join(open_folder(tmp_path / "out").notes)


@pytest.mark.parametrize("target", TARGETS)
def test_a_class_that_a_bias_masks_keeps_the_decoder(target, photo, tmp_path, capsys):
    model, out = heads.yolov8(), tmp_path / "out"
    for bias in (tensor for tensor in model.graph.initializer if tensor.dims == [3]):
        if bias.data_type == bias.FLOAT:
            masked = numpy_helper.to_array(bias) + np.float32([0, -1e9, 0])
            bias.CopyFrom(numpy_helper.from_array(masked, bias.name))
    options = {"data": photo, "std": 255, "score_threshold": 0.01}
    assert qopt.convert(model, out, target, **options, **QUICK).export.verified
    assert {line.split()[-1] for line in printed_by(out, capsys, photo, "--pc")} <= {"0", "2"}
    assert open_folder(out).predictor.rules  # the model's own decoding has none

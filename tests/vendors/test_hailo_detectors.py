"""Detectors for Hailo: the cut, the NMS file, the scripts, the decoding and photo.py.

The expected NMS files have the keys and values of Model Zoo 2.18's `postprocess_config/`.
"""

import json
import re
import sys
from unittest import mock

import head_models as heads
import numpy as np
import onnx
import pytest
from handed_models import checked, parsed, read_json
from oracle import run
from photo_programs import printed_by, save_photo, table
from PIL import Image

import qopt
from qopt import tasks
from qopt.vendors.common.decoder import Decoded
from qopt.vendors.evaluating import open_folder
from qopt.vendors.hailo import hailort

PIXELS = {"mean": [120, 110, 100], "std": [40, 50, 60], "swap_rb": True, "resize": "letterbox"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def sigmoid_ssd():
    model = heads.ssd()
    (node,) = (node for node in model.graph.node if node.op_type == "Softmax")
    node.op_type = "Sigmoid"
    del node.attribute[:]
    return model


def yolov6():
    n, sides, scores = heads.Net(), [], []
    for x in map(n.features, heads.STRIDES):
        sides.append(n("Reshape", n.conv(n.branch(x), 4, 2.0), [1, 4, -1]))
        scores.append(n("Reshape", n("Sigmoid", n.conv(n.branch(x), 3, -2)), [1, 3, -1]))
    grid, steps = heads._all_cells()
    near, far = n.split(n("Concat", *sides, axis=2), [2, 2], 1)
    corners = n("Concat", n("Sub", grid + 0.5, near), n("Add", grid + 0.5, far), axis=1)
    both = n("Concat", n("Mul", corners, steps), n("Concat", *scores, axis=2), axis=1)
    return n.model(n("Transpose", both, perm=[0, 2, 1]))


def fractional_anchors():
    with mock.patch.object(heads, "ANCHORS", np.add(heads.ANCHORS, 0.4)):
        return heads.yolov5()


NO_BACKGROUND = {"background_removal": False, "background_removal_index": 0}
TWO_LAYERS = {"reg_layer": 4, "cls_layer": 3}
# The model, its meta_arch and engine, the file's own keys, and each layer's channels.
DECODED = {
    "yolov5": (
        heads.yolov5,
        "yolov5, engine=cpu",
        {"nms_iou_th": 0.6, "background_removal": False},
        {"encoded_layer": 24},
    ),
    "yolox": (
        heads.yolox,
        "yolox, engine=cpu",
        {"nms_iou_th": 0.45, "number_of_detection_heads": 3},
        {"reg_layer": 4, "objectness_layer": 1, "cls_layer": 3},
    ),
    "yolov6": (yolov6, "yolov6, engine=nn_core", {"nms_iou_th": 0.65}, TWO_LAYERS),
    "yolov8": (
        heads.yolov8,
        "yolov8, engine=cpu",
        {"nms_iou_th": 0.7, "regression_length": 16, **NO_BACKGROUND},
        {"reg_layer": 64, "cls_layer": 3},
    ),
    "yolov10": (
        lambda: heads.yolov8(ending="topk"),
        "yolov8, engine=cpu",
        {"nms_iou_th": 0.7, "regression_length": 16, **NO_BACKGROUND},
        {"reg_layer": 64, "cls_layer": 3},
    ),
    "nanodet": (
        heads.nanodet,
        "yolov8, engine=cpu",
        {"nms_iou_th": 0.6, "regression_length": 8, **NO_BACKGROUND},
        {"combined_layer": 35},
    ),
}


def layers_of(out, names):
    """For each of Hailo's layers that ends the model, its NCHW shape and its last operator."""
    graph = checked(out / "model.onnx").graph
    makers = {node.output[0]: node for node in graph.node}
    return {
        names[makers[info.name].name]: (
            [dim.dim_value for dim in info.type.tensor_type.shape.dim],
            makers[info.name].op_type,
        )
        for info in graph.output
    }


def finished(out):
    names = parsed(out, out.parent / "model.hn")
    assert qopt.finish(out, out.parent / "model.hn").ok
    assert qopt.check_alls(out / "level1.alls", har=out.parent / "model.hn").ok
    return layers_of(out, names), (out / "level1.alls").read_text()


def wide_layers(script):
    return set(
        re.search(r"quantization_param\(\[(.*)\], precision_mode=a16_w16", script)[1].split(", ")
    )


def assert_same_detections(out, model):
    feed = {"x": np.random.default_rng(3).standard_normal((1, 3, 64, 96), np.float32)}
    outputs = dict(zip((info.name for info in model.graph.output), run(model, feed), strict=True))
    folder = open_folder(out)
    limits = tasks.Thresholds(0.05, folder.predictor.thresholds.iou, 1000)
    (wanted,) = tasks.decode(tasks.recognize(heads.graph_of(model)), outputs, limits)
    (found,) = folder.predictor(feed, score=0.05)
    assert folder.predictor.decoder.startswith("Hailo's")
    assert len(wanted) > 10
    best = slice(1 if folder.head.selection else 10)  # NMS thins out what TopK has picked
    assert found.classes[best].tolist() == wanted.classes[best].tolist()
    np.testing.assert_allclose(found.boxes[best], wanted.boxes[best], atol=0.01)
    np.testing.assert_allclose(found.scores[best], wanted.scores[best], atol=1e-4)


@pytest.mark.parametrize("name", DECODED)
def test_each_head_gets_the_model_zoos_cut_script_and_nms_file(name, out):
    make, command, own_keys, channels = DECODED[name]
    report = qopt.export(model := make(), out, "hailo")
    assert (report.ok, report.warnings) == (True, [])
    assert ("qopt finish . model.har" in report.commands) is (name != "nanodet")
    layers, script = finished(out)
    assert f'nms_postprocess("nms.json", meta_arch={command})' in script
    assert len(layers) == 3 * len(channels)

    config = read_json(out / "nms.json")
    decoders = config.pop("bbox_decoders")
    usual = {"nms_scores_th": 0.2, "image_dims": [64, 96], "max_proposals_per_class": 100}
    assert config == usual | {"classes": 3} | own_keys
    scored = set()
    for entry, stride, anchors in zip(decoders, heads.STRIDES, heads.ANCHORS, strict=True):
        assert entry.pop("name")
        for key, count in channels.items():
            layer = entry.pop(key)
            if key != "combined_layer":
                assert layers[layer][0] == [1, count, 64 // stride, 96 // stride]
            scored |= {layer} if key in ("cls_layer", "objectness_layer") else set()
        sizes = dict(zip("wh", np.transpose(anchors).tolist(), strict=True))
        assert entry == {"stride": stride} | (sizes if name == "yolov5" else {})

    # Each score has its sigmoid just once: in the graph, or from the script.
    in_graph = [layer for layer, (_, op) in layers.items() if op == "Sigmoid"]
    by_line = re.findall(r"change_output_activation\((\w+), sigmoid\)", script)
    assert sorted(in_graph + by_line) == sorted(scored)
    assert bool(in_graph) is (name in ("yolox", "yolov6"))
    assert ("change_output_activation(sigmoid)" in script) is (name == "yolov5")
    assert_same_detections(out, model)


def test_an_ssd_gives_its_boxes_as_y_x_h_w_and_all_outputs_in_one_width(out):
    model = sigmoid_ssd()
    first = tasks.recognize(heads.graph_of(model)).levels[0].tensor("box")
    assert qopt.export(model, out, "hailo", precision={first: "int16"}).ok
    layers, script = finished(out)
    config = read_json(out / "nms.json")
    assert (config["centers_scale_factor"], config["bbox_dimensions_scale_factor"]) == (10, 5)
    entry = config["bbox_decoders"][0]
    assert entry.keys() == {"name", "w", "h", "reg_layer", "cls_layer"}
    assert entry["w"] + entry["h"] == pytest.approx([5 / 96, 9 / 96, 7 / 64, 6 / 64])
    assert f"change_output_activation({entry['cls_layer']}, sigmoid)" in script
    assert wide_layers(script) >= layers.keys()

    feed = {"x": np.random.default_rng(0).standard_normal((1, 3, 64, 96), np.float32)}
    given = run(checked(out / "model.onnx"), feed)[0]
    assert_same_detections(out, model)
    model.graph.output.append(onnx.ValueInfoProto(name=first))
    np.testing.assert_allclose(given, run(model, feed)[-1][:, [1, 0, 3, 2, 5, 4, 7, 6]], atol=1e-6)


def test_boxes_are_told_from_as_many_classes(out):
    model = heads.yolov8(classes=64)
    qopt.export(model, out, "hailo")
    assert read_json(out / "nms.json")["classes"] == 64
    assert_same_detections(out, model)


def test_a_model_that_ends_at_distances_in_pixels_gives_the_decoded_models_boxes(tmp_path, capsys):
    photo, drawn = save_photo(tmp_path / "photo.png"), []
    for ending in ("", "distances"):
        out = tmp_path / f"out{ending}"
        qopt.export(heads.yolov8(ending=ending), out, "hailo", max_detections=10, **PIXELS)
        drawn.append(table(printed_by(out, capsys, photo, "--pc")))
    assert len(drawn[0]) == 10
    np.testing.assert_allclose(*drawn, atol=0.11)
    assert_same_detections(out, heads.yolov8())


def test_a_stride_has_one_width(out):
    model = heads.yolov8()
    box = tasks.recognize(heads.graph_of(model)).levels[1].tensor("box")
    qopt.export(model, out, "hailo", precision={box: "int16"})
    layers, script = finished(out)
    assert [layers[name][0][2] for name in wide_layers(script) & layers.keys()] == [4, 4]


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (heads.ssd, {}, "no softmax"),
        (lambda: heads.ssd(decoded=False), {}, "does not hold its anchors"),
        (fractional_anchors, {}, "whole pixels"),
        (yolov6, {"soc": "hailo15l"}, "Hailo-15L"),
        (lambda: heads.yolov8(1, "masks"), {"task": "detection"}, "no masks"),
    ],
)
def test_a_head_that_hailo_decodes_otherwise_stays_on_the_host(make, options, reason, out):
    report = qopt.export(make(), out, "hailo", **options)
    assert (report.ok, "tail.onnx" in report.files, "nms.json" in report.files) == (
        True,
        True,
        False,
    )
    assert [note for note in report.notes if "the host decodes" in note and reason in note]
    assert not re.search("nms|sigmoid", (out / "level1.alls").read_text())


def test_formulas_that_fail_the_proof_are_not_used(out, monkeypatch):
    right = hailort.candidates

    def shifted(*arguments):
        found = right(*arguments)
        return Decoded(found.boxes + 4, found.scores)

    monkeypatch.setattr(hailort, "candidates", shifted)
    report = qopt.export(heads.yolov8(), out, "hailo")
    assert "nms.json" not in report.files
    assert [note for note in report.notes if "other boxes" in note]


@pytest.mark.parametrize(
    ("make", "ends", "wide_channels"),
    [
        (lambda: heads.yolov8(1, "keypoints"), 9, {15}),
        (lambda: heads.yolov8(2, "masks"), 10, {8}),
        (lambda: heads.yolov8(2, "angle"), 9, {1}),
        (lambda: heads.yolov5(extra="masks"), 4, {48}),
        (lambda: heads.yolov8(bins=1), 6, {4, 3}),
        (lambda: heads.yolov8(bins=1, ending="topk"), 6, {4, 3}),
    ],
)
def test_the_host_decodes_other_heads_from_16_bit_outputs(make, ends, wide_channels, out):
    report = qopt.export(make(), out, "hailo")
    assert (report.ok, "nms.json" in report.files) == (True, False)
    layers, script = finished(out)
    wide = wide_layers(script)
    assert len(layers) == ends
    assert {layers[name][0][1] for name in wide & layers.keys()} == wide_channels
    assert sum(name.startswith("output_layer") for name in wide) == 3 * len(wide_channels)
    assert "sigmoid" not in script  # the tail has it


def test_nms_can_be_left_out(out):
    assert "nms.json" not in qopt.export(heads.yolov5(), out, "hailo", nms=False).files
    assert not re.search("nms|sigmoid", (out / "level1.alls").read_text())
    assert open_folder(out).predictor.decoder == "the model's own decoding"


def test_a_model_that_was_cut_and_quantized_before_gets_its_decoder(tmp_path, out):
    data = {"x": np.random.default_rng(0).standard_normal((2, 3, 64, 96), np.float32)}
    report = qopt.convert(
        heads.yolox(decoded=True),
        out,
        "hailo",
        data=data,
        cut_tail=True,
        effort="plain",
        analysis=False,
    )
    assert [note for note in report.export.notes if "Hailo's tool quantizes again" in note]
    folder, feed = open_folder(out), {"x": data["x"][:1]}
    (found,), (wanted,) = folder.predictor(feed, 0.01), folder.own_predictor(feed, 0.01)
    assert folder.predictor.decoder == "Hailo's yolox decoder"
    np.testing.assert_allclose(found.boxes[:10], wanted.boxes[:10], atol=0.01)


def test_a_head_whose_channels_were_evened_out_keeps_its_decoder(out):
    model, data = heads.yolox(), np.random.default_rng(0).random((4, 3, 64, 96), np.float32)
    for weights in (w for w in model.graph.initializer if w.dims[:1] == [4]):
        array = onnx.numpy_helper.to_array(weights).copy()
        array[0] /= 500
        weights.CopyFrom(onnx.numpy_helper.from_array(array, weights.name))
    assert qopt.convert(model, out, "hailo", data=data, effort="plain", analysis=False).ok
    assert "Mul" in {node.op_type for node in onnx.load(out / "quantized.onnx").graph.node}
    layers, script = finished(out)
    boxes = {name for name, (shape, op) in layers.items() if (shape[1], op) == (4, "Conv")}
    assert (len(boxes), "meta_arch=yolox" in script) == (3, True)
    assert boxes <= wide_layers(script)
    folder, feed = open_folder(out), {"x": data[:1]}
    (found,), (wanted,) = folder.predictor(feed, 0.01), folder.own_predictor(feed, 0.01)
    np.testing.assert_allclose(found.boxes[:5], wanted.boxes[:5], atol=0.01)


def test_scoring_follows_the_nms_file(out):
    qopt.export(heads.yolox(), out, "hailo", score_threshold=0, iou_threshold=1, max_detections=7)
    feed, config = {"x": np.ones((1, 3, 64, 96), np.float32)}, read_json(out / "nms.json")
    assert np.bincount(open_folder(out).predictor(feed)[0].classes).tolist() == [7] * 3
    (out / "nms.json").write_text(json.dumps(config | {"max_proposals_per_class": 2}))
    assert len(open_folder(out).predictor(feed)[0]) == 6
    (out / "nms.json").write_text(json.dumps(config | {"bbox_decoders": []}))
    with pytest.raises(qopt.QoptError, match="does not fit the model"):
        open_folder(out).predictor(feed)


def test_a_released_folders_plan_still_names_its_heads(out):
    qopt.export(heads.yolov8(), out, "hailo")
    manifest = read_json(out / "qopt.json")
    for key in ("meta_arch", "keys", "sigmoids"):
        del manifest["plan"][key]
    (out / "qopt.json").write_text(json.dumps(manifest))
    _, script = finished(out)
    classes = [entry["cls_layer"] for entry in read_json(out / "nms.json")["bbox_decoders"]]
    assert re.findall(r"change_output_activation\((\w+), sigmoid\)", script) == classes


def stand_in_for_hailort(out, monkeypatch, results, sources=None):
    """`results` gives the outputs by name for the bound frame, and `sources` their ONNX nodes."""
    hailo = mock.MagicMock(HailoRTException=KeyError)
    model = hailo.VDevice().__enter__().create_infer_model()
    first = results(np.zeros((64, 96, 3), np.uint8))
    model.output_names = sorted(first, reverse=True)
    model.output = lambda name: mock.Mock(shape=getattr(first[name], "shape", [1]))
    model.hef.get_sorted_output_names.return_value = list(first)
    model.hef.get_original_names_from_vstream_name = (sources or {}).__getitem__
    bindings = model.configure().__enter__().create_bindings()

    def output(name):
        (frame,) = bindings.input().set_buffer.call_args.args
        assert (frame.dtype, frame.flags.c_contiguous) == (np.uint8, True)
        return mock.Mock(get_buffer=lambda: results(frame)[name])

    bindings.output = output
    monkeypatch.setitem(sys.modules, "hailo_platform", hailo)
    (out / "model.hef").touch()


def test_the_program_takes_hailorts_boxes_back_to_the_photo(out, tmp_path, capsys, monkeypatch):
    qopt.export(heads.yolov5(), out, "hailo", **PIXELS)
    photo = save_photo(tmp_path / "photo.png", (192, 64))  # halved, with 16 rows above and below
    by_class = [
        np.array([[0.25, 0, 0.5, 0.5, 0.3]]),
        np.empty((0, 5)),
        np.array([[0.5, 0.25, 0.75, 1, 0.9]]),
    ]
    stand_in_for_hailort(out, monkeypatch, lambda frame: {"model/yolov5_nms_postprocess": by_class})
    lines = printed_by(out, capsys, photo)
    assert table(lines).tolist() == [[48, 32, 192, 64, 0.9], [0, 0, 96, 32, 0.3]]
    assert [line.split()[-1] for line in lines] == ["2", "0"]


@pytest.mark.parametrize("nms", [True, False])
def test_the_program_draws_the_same_boxes_on_the_pc_and_from_the_chips_outputs(
    nms, out, tmp_path, capsys, monkeypatch
):
    model = heads.yolov8(classes=1)
    qopt.export(model, out, "hailo", nms=nms, max_detections=5, score_threshold=0.05, **PIXELS)
    photo = save_photo(tmp_path / "photo.png", (96, 64))

    def by_the_script(frame):
        pixels = (frame[..., ::-1] - np.array(PIXELS["mean"])) / PIXELS["std"]
        return {"x": np.float32(pixels.transpose(2, 0, 1)[None])}

    (rows,) = run(model, by_the_script(np.array(Image.open(photo))))[0]
    x, y, w, h, score = rows[:, rows[4].argmax()]
    on_pc = table(printed_by(out, capsys, photo, "--pc"))
    assert on_pc[0] == pytest.approx([x - w / 2, y - h / 2, x + w / 2, y + h / 2, score], abs=0.06)
    if not nms:
        part = checked(out / "model.onnx")

        def results(frame):
            maps = run(part, by_the_script(frame))
            return {f"model/conv{i}": one[0].transpose(1, 2, 0) for i, one in enumerate(maps)}

        stand_in_for_hailort(out, monkeypatch, results)
        np.testing.assert_allclose(table(printed_by(out, capsys, photo)), on_pc, atol=0.11)


@pytest.mark.parametrize(("classes", "listed"), [(64, 6), (64, 5), (5, 0)])
def test_the_program_finds_the_outputs_in_any_order(
    classes, listed, out, tmp_path, capsys, monkeypatch
):
    """With 64 classes, only their nodes tell a stride's boxes from its scores."""
    qopt.export(heads.yolov8(classes), out, "hailo", nms=False, max_detections=5, std=50)
    part, photo = checked(out / "model.onnx"), save_photo(tmp_path / "photo.png", (96, 64))
    makers = {node.output[0]: node.name for node in part.graph.node}
    ends = [makers[output.name] for output in part.graph.output]

    def backwards(frame):
        maps = run(part, {"x": np.float32(frame.transpose(2, 0, 1)[None] / 50)})
        return {f"model/conv{i}": maps[i][0].transpose(1, 2, 0) for i in reversed(range(6))}

    sources = {f"model/conv{i}": ["an earlier node", ends[i]] for i in range(6 - listed, 6)}
    stand_in_for_hailort(out, monkeypatch, backwards, sources)
    on_pc = table(printed_by(out, capsys, photo, "--pc"))
    assert len(on_pc) == 5
    np.testing.assert_allclose(table(printed_by(out, capsys, photo)), on_pc, atol=0.11)


@pytest.mark.parametrize("nms", [True, False])
@pytest.mark.parametrize("make", [heads.yolox, heads.yolov8])
def test_a_folder_is_scored_with_the_scores_in_the_chips_steps(make, nms, out):
    data = {"x": np.random.default_rng(0).standard_normal((2, 3, 64, 96), np.float32)}
    options = {"effort": "plain", "precision": "int8", "analysis": False, "nms": nms}
    qopt.convert(model := make(), out, "hailo", data=data, **options)
    folder, feed = open_folder(out), {"x": data["x"][:1]}
    logits = folder.head.levels[0].tensor("classes")
    model.graph.output.append(onnx.ValueInfoProto(name=logits))
    found, wanted = (
        255 / (1 + np.exp(-np.float64(x)))
        for x in (folder.folder.runner([logits])(feed)[logits], run(model, feed)[-1])
    )
    assert np.abs(found - wanted).mean() < 2
    # Without NMS, a YOLOv8's sigmoid is the host's.
    assert np.allclose(found, found.round(), atol=1e-3) is (nms or make is heads.yolox)

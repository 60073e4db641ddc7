"""TIDL's detection layer: its file, its outputs, the demo apps' files and the photo program."""

import re
from dataclasses import replace

import head_models as heads
import numpy as np
import onnx
import pytest
import yaml
from google.protobuf import descriptor_pb2, json_format, message_factory, text_format
from handed_models import checked, read_json
from oracle import onnxruntime, run, session
from photo_programs import printed_by, save_photo, table
from PIL import Image
from tidl_stand_in import META_ARCH, script_of

import qopt
from qopt import tasks
from qopt.tasks.head import Coding, Head, Level, RawTensor
from qopt.vendors.evaluating import open_folder
from qopt.vendors.ti import meta_arch

PIXELS = {"mean": [120, 110, 100], "std": [40, 50, 60], "swap_rb": True, "resize": "letterbox"}
BEST = {"score_threshold": 0.05, "iou_threshold": 0.5, "max_detections": 8}
FEATURES = "advanced_options:output_feature_16bit_names_list"
FEED = {"x": np.random.default_rng(3).standard_normal((1, 3, 64, 96), np.float32)}


def caffe_anchors(smallest, largest, ratios):
    sides = [(smallest, 1), ((smallest * largest) ** 0.5, 1)]
    sides += [(smallest, r) for ratio in ratios for r in (ratio, 1 / ratio)]
    return tuple((side * ratio**0.5, side / ratio**0.5) for side, ratio in sides)


def ssd():
    """`heads.ssd` gives its first level two anchors."""
    anchors = ((8, 8), (12, 12)), caffe_anchors(20, 30, [2]), caffe_anchors(30, 55, [2, 3])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heads, "ANCHORS", anchors)
        return heads.ssd()


def raw_yolov8():
    def outputs(n):
        features = [n.features(stride) for stride in heads.STRIDES]
        return [n.conv(n.branch(x), *more) for x in features for more in ((64, 2.0), (3, -5))]

    return heads.built(outputs)


DETECTORS = {
    "yolov5": (heads.yolov5, 6),
    "yolox": (heads.yolox, 6),
    "yolov8": (heads.yolov8, 8),
    "ssd": (ssd, 3),
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def by_protobuf(text):
    """Parsed by protobuf itself, which refuses a field that TI does not document."""
    kinds = descriptor_pb2.FieldDescriptorProto
    scalars = {
        "f": kinds.TYPE_FLOAT,
        "i": kinds.TYPE_INT32,
        "s": kinds.TYPE_STRING,
        "b": kinds.TYPE_BOOL,
    }
    block = "name:s in_width:i in_height:i output:s* framework:s detection_output_param:Output"
    file = descriptor_pb2.FileDescriptorProto(name="meta.proto", package="meta")
    for name, words in {
        "Code": "CENTER_SIZE CODE_TYPE_YOLO_V5 CODE_TYPE_YOLO_X CODE_TYPE_DIST2BBOX",
        "Scores": "SOFTMAX SIGMOID",
    }.items():
        enum = file.enum_type.add(name=name)
        for number, word in enumerate(words.split()):
            enum.value.add(name=word, number=number)
    for name, fields in {
        "Nms": "nms_threshold:f top_k:i",
        "Output": "num_classes:i share_location:b background_label_id:i nms_param:Nms "
        "code_type:Code keep_top_k:i confidence_threshold:f num_keypoint:i "
        "keypoint_confidence:b",
        "Level": "input:s anchor_width:f* anchor_height:f*",
        "Prior": "min_size:f* max_size:f* aspect_ratio:f* flip:b clip:b variance:f* step:f",
        "Yolo": f"{block} yolo_param:Level*",
        "Ssd": f"{block} box_input:s* class_input:s* score_converter:Scores prior_box_param:Prior*",
        "Top": "name:s tidl_yolo:Yolo caffe_ssd:Ssd",
    }.items():
        message = file.message_type.add(name=name)
        for number, (key, kind, star) in enumerate(re.findall(r"(\w+):(\w+)(\*?)", fields), 1):
            label = kinds.LABEL_REPEATED if star else kinds.LABEL_OPTIONAL
            typed = {"type": scalars[kind]} if kind in scalars else {"type_name": f".meta.{kind}"}
            message.field.add(name=key, number=number, label=label, **typed)
    top = text_format.Parse(text, message_factory.GetMessages([file])["meta.Top"]())
    found = json_format.MessageToDict(top, preserving_proto_field_name=True)
    return found.get("tidl_yolo") or found["caffe_ssd"]


def described(coding, side, classes, roles, anchors, **more):
    """`anchors` are by stride, and `roles` are those of each raw tensor."""
    levels = tuple(
        Level(
            (-(-side // stride),) * 2,
            (stride, stride),
            tuple(RawTensor(f"{own[0]}{stride}", tuple((r, 1) for r in own)) for own in roles),
            own_anchors,
        )
        for stride, own_anchors in anchors.items()
    )
    head = Head("detection", "net", (), (side, side), classes=classes, **more)
    made = meta_arch.describe(
        replace(head, coding=coding, levels=levels), meta_arch.USUAL_THRESHOLDS, str
    )
    found = by_protobuf(made.text)
    assert (found.pop("name"), found.pop("in_width"), found.pop("in_height")) == ("net", side, side)
    return made, found


def usual_output(code_type, classes=80, background=-1):
    return {
        "num_classes": classes,
        "share_location": True,
        "background_label_id": background,
        "nms_param": {"nms_threshold": 0.45, "top_k": 200},
        "code_type": code_type,
        "keep_top_k": 200,
        "confidence_threshold": 0.3,
    }


# The next four hold the figures of examples/models/prototxt in edgeai-tidl-tools 11.0.
def test_the_file_agrees_with_tis_for_yolov5():
    widths = {8: [10, 16, 33], 16: [30, 62, 59], 32: [116, 156, 373]}
    heights = {8: [13, 30, 23], 16: [61, 45, 119], 32: [90, 198, 326]}
    anchors = {s: tuple(zip(widths[s], heights[s], strict=True)) for s in widths}
    made, found = described(Coding("yolov5"), 640, 80, [("box", "objectness", "classes")], anchors)
    assert made.type == 6
    assert found == {
        "yolo_param": [
            {"input": f"box{s}", "anchor_width": widths[s], "anchor_height": heights[s]}
            for s in widths
        ],
        "detection_output_param": usual_output("CODE_TYPE_YOLO_V5"),
        "output": ["detections"],
    }


def test_the_file_agrees_with_tis_for_yolox():
    roles, strides = [("classes",), ("box",), ("objectness",)], dict.fromkeys((8, 16, 32), ())
    made, found = described(Coding("yolox"), 416, 80, roles, strides)
    assert (made.type, made.made["head_stride_8"].raws) == (6, ["box8", "objectness8", "classes8"])
    assert found == {
        "yolo_param": [
            {"input": f"head_stride_{s}", "anchor_width": [s], "anchor_height": [s]}
            for s in strides
        ],
        "detection_output_param": usual_output("CODE_TYPE_YOLO_X"),
        "output": ["detections"],
    }


def test_the_file_agrees_with_tis_for_yolox_pose():
    """As tools/export_onnx.py of edgeai-yolox writes it, but for the thresholds."""
    roles = [("keypoints",), ("classes",), ("box",), ("objectness",)]
    made, found = described(Coding("yolox"), 640, 1, roles, {8: ()}, keypoint_shape=(17, 3))
    assert made.made["head_stride_8"].raws == ["box8", "objectness8", "classes8", "keypoints8"]
    assert (made.type, found["output"]) == (6, ["detections"])
    assert found["detection_output_param"] == usual_output("CODE_TYPE_YOLO_X", 1) | {
        "num_keypoint": 17,
        "keypoint_confidence": True,
    }


def test_the_file_agrees_with_tis_for_yolov8():
    strides = dict.fromkeys((8, 16, 32), ())
    made, found = described(Coding("distances", 16), 640, 80, [("box",), ("classes",)], strides)
    assert made.type == 8
    assert found == {
        "box_input": ["box8", "box16", "box32"],
        "class_input": ["classes8", "classes16", "classes32"],
        "score_converter": "SIGMOID",
        "detection_output_param": usual_output("CODE_TYPE_DIST2BBOX"),
        "output": ["detections"],
    }


def test_the_file_agrees_with_tis_for_ssd():
    sizes, steps = [20, 51, 153, 256, 358, 460, 563], [16, 32, 64, 128, 256, 512]
    ratios = [[2], [2, 3], [2, 3], [2, 3], [2, 3], [2]]
    anchors = {s: caffe_anchors(*sizes[i : i + 2], ratios[i]) for i, s in enumerate(steps)}
    coding = Coding("ssd", scores="softmax")
    made, found = described(coding, 512, 81, [("box",), ("classes",)], anchors, background=80)
    shared = {"flip": True, "clip": False, "variance": [0.1, 0.1, 0.2, 0.2]}
    assert made.type == 3
    assert found == {
        "box_input": [f"box{step}" for step in steps],
        "class_input": [f"classes{step}" for step in steps],
        "score_converter": "SOFTMAX",
        "prior_box_param": [
            {"min_size": [sizes[i]], "max_size": [sizes[i + 1]], "aspect_ratio": ratios[i]}
            | {"step": step, **shared}
            for i, step in enumerate(steps)
        ],
        "detection_output_param": usual_output("CENTER_SIZE", 81, 80),
        "output": ["boxes", "labels"],
        "framework": "MMDetection",
    }


def own_rows(model, feed=FEED, thresholds=(0.05, 0.5, 8)):
    runner = session(model)
    names = [output.name for output in runner.get_outputs()]
    outputs = dict(zip(names, runner.run(None, feed), strict=True))
    head = tasks.recognize(heads.graph_of(model))
    (found,) = tasks.decode(head, outputs, tasks.Thresholds(*thresholds))
    return np.column_stack([found.boxes, found.scores, found.classes])


def compile_options(folder):
    return read_json(folder / "options.json")["compile"]


@pytest.mark.parametrize("name", DETECTORS)
def test_the_model_has_what_the_importer_needs_and_gives_the_same_boxes(name, out, tmp_path):
    make, meta_arch_type = DETECTORS[name]
    report = qopt.export(model := make(), out, "tidl", **PIXELS, **BEST)
    options, graph = compile_options(out), checked(out / "model.onnx").graph
    assert (report.ok, report.check.subgraphs) == (True, 1)
    assert options["object_detection:meta_arch_type"] == meta_arch_type
    assert not [key for key in options if "deny" in key]

    file = by_protobuf((out / options[META_ARCH]).read_text())
    assert file["output"] == [output.name for output in graph.output]
    assert len({node.name for node in graph.node} - {""}) == len(graph.node)
    producers = {node.output[0]: node for node in graph.node}
    named = [level["input"] for level in file.get("yolo_param", [])]
    named += file.get("box_input", []) + file.get("class_input", [])
    if name == "yolox":
        named = [part for joined in named for part in producers[joined].input]
    assert {producers[tensor].op_type for tensor in named} == {"Conv"}
    assert set(options.get(FEATURES, "").split(",")) == ({""} if name == "ssd" else set(named))

    wanted = own_rows(model)
    assert len(wanted) == 8
    assert np.column_stack(run(out / "model.onnx", FEED)) == pytest.approx(wanted, abs=0.02)
    (found,) = open_folder(out).predictor(FEED)
    assert found.boxes == pytest.approx(wanted[:, :4], abs=0.02)
    assert found.classes.tolist() == wanted[:, 5].tolist()

    # Artifacts name nodes by their index, so they fit with or without onnxruntime's optimizer.
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(out / "model/model.onnx", settings)
    optimized = onnx.load(tmp_path / "optimized.onnx").graph.node
    assert {node.name for node in optimized} == {node.name for node in graph.node}


def yolox_pose(offset=-0.5, values=3):
    """By default with the formulas of TI's edgeai-yolox."""
    n, rows = heads.Net(), []
    for stride in heads.STRIDES:
        x, grid = n.features(stride), heads.cells(stride)
        box, own = n.branch(x), n.branch(x)
        parts = n.conv(box, 4), n.conv(box, 1), n.conv(own, 1), n.conv(own, 5 * values)
        raw = n("Reshape", n("Concat", *parts, axis=1), [1, 6 + 5 * values, -1])
        xy, wh, scores, points = n.split(
            n("Transpose", raw, perm=[0, 2, 1]), [2, 2, 2, 5 * values], 2
        )
        points = n("Reshape", points, [-1, 5, values])
        places, *seen = n.split(points, [2, 1], 2) if values == 3 else [points]
        places = n("Mul", n("Add", n("Mul", places, 2.0), grid[:, None] + offset), float(stride))
        points = n("Concat", places, *(n("Sigmoid", each) for each in seen), axis=2)
        xy, wh = (n("Mul", each, float(stride)) for each in (n("Add", xy, grid), n("Exp", wh)))
        points = n("Reshape", points, [1, -1, 5 * values])
        rows.append(n("Concat", xy, wh, n("Sigmoid", scores), points, axis=2))
    return n.model(n("Concat", *rows, axis=1))


@pytest.mark.parametrize("make", [yolox_pose, lambda: heads.yolov5(1, extra="keypoints")])
def test_a_yolos_keypoints_follow_its_box_in_each_row(make, out, tmp_path, capsys):
    report = qopt.export(model := make(), out, "tidl", **PIXELS, **BEST)
    assert (report.ok, "param.yaml" in report.files) == (True, False)
    (table_of_all,), (rows,) = run(model, FEED)[0], run(out / "model.onnx", FEED)
    assert rows[:, :6] == pytest.approx(own_rows(model), abs=0.02)
    scores = table_of_all[:, 4] * table_of_all[:, 5]
    wanted = table_of_all[np.abs(scores - rows[:, 4:5]).argmin(1), 6:]
    assert rows[:, 6:] == pytest.approx(wanted, abs=0.02)
    (found,) = open_folder(out).predictor(FEED)
    assert found.keypoints.reshape(wanted.shape) == pytest.approx(wanted, abs=0.02)
    graph = checked(out / "model.onnx").graph
    wide = compile_options(out)[FEATURES].split(",")
    assert sum(node.op_type == "Conv" and node.output[0] in wide for node in graph.node) in (6, 12)
    assert len(printed_by(out, capsys, save_photo(tmp_path / "photo.png"), "--pc")) == 8


def test_an_unused_row_holds_minus_one_and_the_score_zero(out):
    model = heads.yolov5()
    least = float(own_rows(model)[2:4, 4].mean())
    qopt.export(model, out, "tidl", score_threshold=least, iou_threshold=0.5, max_detections=5)
    (rows,) = run(out / "model.onnx", FEED)
    assert rows[:3] == pytest.approx(own_rows(model)[:3], abs=0.02)
    assert rows[3:].tolist() == [[-1, -1, -1, -1, 0, -1]] * 2


def test_a_model_that_ends_in_its_raw_tensors_gets_the_layer_too(out):
    limits = {"score_threshold": 0.001, "iou_threshold": 0.5, "max_detections": 8}
    model = raw_yolov8()
    assert qopt.export(model, out, "tidl", **limits).ok
    opened, wanted = open_folder(out), own_rows(model, thresholds=(0.001, 0.5, 8))
    for predictor in (opened.predictor, opened.own_predictor):
        assert predictor(FEED)[0].boxes == pytest.approx(wanted[:, :4], abs=0.02)


def test_a_head_that_gives_each_object_once_gets_no_suppression(out):
    qopt.export(
        model := heads.yolov8(ending="topk"), out, "tidl", score_threshold=0.1, max_detections=20
    )
    wanted = own_rows(model, thresholds=(0.1, 1, 20))
    assert len(wanted) > 5
    assert run(out / "model.onnx", FEED)[0][: len(wanted)] == pytest.approx(wanted, abs=0.02)


def test_an_ssd_with_any_anchors_gives_the_same_boxes_and_its_heads_have_one_width(out):
    model = heads.ssd()
    raw = tasks.recognize(heads.graph_of(model)).raw_tensors[0]
    assert qopt.export(model, out, "tidl", precision={raw: "int16"}, **BEST).ok
    wanted = own_rows(model)
    assert np.column_stack(run(out / "model.onnx", FEED)) == pytest.approx(wanted, abs=0.02)
    assert open_folder(out).predictor(FEED)[0].boxes == pytest.approx(wanted[:, :4], abs=0.02)
    file = by_protobuf((out / "meta_arch.prototxt").read_text())
    assert set(compile_options(out)[FEATURES].split(",")) == {
        *file["box_input"],
        *file["class_input"],
    }


@pytest.mark.parametrize("cut_tail", [False, True])
def test_a_converted_detector_goes_as_float_and_is_scored_in_tidls_arithmetic(cut_tail, out):
    options = {"effort": "plain", "analysis": False, "cut_tail": cut_tail}
    model = heads.yolox(decoded=True)
    assert qopt.convert(model, out, "tidl", data=FEED, **options, **BEST).ok
    assert "advanced_options:prequantized_model" not in compile_options(out)
    opened = open_folder(out)
    (found,), (own,) = opened.predictor(FEED), opened.own_predictor(FEED)
    assert "simulator" in opened.runs_in
    assert found.scores == pytest.approx(own.scores, abs=2e-3)
    assert 0 < abs(found.scores[0] - own_rows(model)[0, 4]) < 0.03


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lambda: heads.yolov8(1, "keypoints"), {}, "no keypoints"),
        (lambda: yolox_pose(offset=0), {}, "other keypoints"),
        (lambda: yolox_pose(values=2), {}, "no keypoints"),
        (lambda: heads.yolov8(1, "masks"), {}, "no masks"),
        (lambda: heads.yolov8(1, "angle"), {}, "no angles"),
        (lambda: heads.yolov8(bins=1), {}, "16 bins for each side of a box, and the model has 1"),
        (lambda: heads.yolov8(257), {}, "at most 256 classes"),
        (lambda: heads.ssd(decoded=False), {}, "does not hold its anchors"),
        (heads.yolov5, {"deny": "t1_0"}, "all strides in one subgraph"),
        (heads.yolov5, {"nms": False}, ""),
    ],
)
def test_any_other_head_keeps_its_own_outputs_and_the_report_says_why(make, options, reason, out):
    report = qopt.export(model := make(), out, "tidl", **PIXELS, **options)
    assert not reason or any(reason in note for note in report.notes)
    assert META_ARCH not in compile_options(out)
    assert not (out / "param.yaml").exists()
    assert run(out / "model.onnx", FEED)[0] == pytest.approx(run(model, FEED)[0], abs=1e-3)


def test_a_file_whose_formulas_give_other_boxes_is_not_written(out, monkeypatch):
    monkeypatch.setitem(meta_arch._CODE_TYPES, "yolov5", "CODE_TYPE_YOLO_X")
    report = qopt.export(heads.yolov5(), out, "tidl")
    assert any("its formulas give other boxes" in note for note in report.notes)
    assert not (out / "meta_arch.prototxt").exists()


def test_a_folder_is_scored_as_its_file_says_now(out):
    qopt.export(heads.yolox(), out, "tidl", **BEST)
    file = out / "meta_arch.prototxt"
    text, before = file.read_text(), open_folder(out).predictor(FEED)[0]
    file.write_text(re.sub(r"anchor_width: (\d+)", lambda m: f"anchor_width: {m[1]}0", text))
    after = open_folder(out).predictor(FEED)[0]
    assert np.ptp(after.boxes[0, ::2]) == pytest.approx(10 * np.ptp(before.boxes[0, ::2]), 1e-4)
    file.write_text(text.replace(" top_k: 200", " top_k: 1"))
    assert sorted(open_folder(out).predictor(FEED, 0.001)[0].classes) == [0, 1, 2]
    for old, new in (
        ("}\n}", ""),
        ("YOLO_X", "RTMDET"),
        ("stride_8", "x"),
        ("classes: 3", "classes: 9"),
    ):
        file.write_text(text.replace(old, new) if new else text[:-4])
        with pytest.raises(qopt.QoptError, match=r"meta_arch\.prototxt"):
            open_folder(out).predictor(FEED)


@pytest.mark.parametrize("name", ["yolov5", "ssd"])
def test_the_program_draws_the_boxes_on_the_pc_and_through_tidl(
    name, out, tmp_path, capsys, monkeypatch
):
    # Half as high as the input, so that it is padded and not scaled.
    photo = save_photo(tmp_path / "photo.png", (96, 32))
    qopt.export(model := DETECTORS[name][0](), out, "tidl", data=photo, **PIXELS, **BEST)
    pixels = np.pad(Image.open(photo), ((16, 16), (0, 0), (0, 0)), constant_values=114)
    x = ((pixels[..., ::-1] - np.array(PIXELS["mean"])) / PIXELS["std"]).transpose(2, 0, 1)
    wanted = own_rows(model, {"x": np.float32(x[None])})[:, :5] - [0, 16, 0, 16, 0]
    on_pc = table(printed_by(out, capsys, photo, "--pc"))
    assert on_pc[:, 4] == pytest.approx(wanted[:, 4], abs=0.006)
    assert np.abs(on_pc[:, None] - wanted).max(2).min(1).max() < 0.07
    assert (np.array(Image.open(photo.with_suffix(".result.png"))) != Image.open(photo)).any()

    script, runtime = script_of(out, tmp_path, monkeypatch)
    runtime.alter = lambda rows: rows[::-1]
    script.main(["compile"])
    assert sorted(table(printed_by(out, capsys, photo)).tolist()) == sorted(on_pc.tolist())
    script.main(["run"])
    assert "TIDL has 8 of the 8" in capsys.readouterr().out
    runtime.alter = lambda rows: rows + 1000
    script.main(["run"])
    assert "TIDL has 0 of the 8" in capsys.readouterr().out


def as_the_apps_run_it(folder, pixels):
    """By the documented meaning of each key. `pixels` are RGB, and have the size of `crop`."""
    params = yaml.safe_load((folder / "param.yaml").read_text())
    before, files = params["preprocess"], params["session"]
    assert (before["crop"], before["data_layout"]) == (list(pixels.shape[:2]), "NCHW")
    x = pixels[..., ::-1] if before["reverse_channels"] else pixels
    if not files["input_optimization"]:
        x = (x - np.array(files["input_mean"])) * files["input_scale"]
    runner = session(onnx.load(folder / files["model_path"]))
    for side, ports in (("input", runner.get_inputs()), ("output", runner.get_outputs())):
        details = [{"name": p.name, "shape": p.shape, "type": p.type} for p in ports]
        assert files[f"{side}_details"] == details
    return params, runner.run(None, {"x": np.float32(x.transpose(2, 0, 1)[None])})


@pytest.fixture
def pixels():
    return np.random.default_rng(0).integers(0, 256, (64, 96, 3))


def normalized(pixels):
    x = (pixels[..., ::-1] - np.array(PIXELS["mean"])) / PIXELS["std"]
    return {"x": np.float32(x.transpose(2, 0, 1)[None])}


@pytest.mark.parametrize("name", ["yolov8", "ssd"])
def test_the_demo_apps_get_box_label_and_score(name, out, pixels):
    qopt.export(model := DETECTORS[name][0](), out, "tidl", **PIXELS, **BEST)
    params, outputs = as_the_apps_run_it(out, pixels)
    rows, formatter = np.column_stack(outputs), params["postprocess"]["formatter"]
    rows[:, formatter["dst_indices"]] = rows[:, formatter["src_indices"]]
    assert (params["task_type"], params["preprocess"]["resize"]) == ("detection", [64, 96])
    wanted = own_rows(model, normalized(pixels))[:, [0, 1, 2, 3, 5, 4]]
    assert rows == pytest.approx(wanted, abs=0.02)


def test_the_demo_apps_get_a_map_of_classes_and_model_onnx_keeps_its_scores(out, pixels):
    model = heads.built(lambda n: n("Softmax", n.conv(n.features(1), 3), axis=1))
    qopt.export(model, out, "tidl", **PIXELS)
    params, (classes,) = as_the_apps_run_it(out, pixels)
    (scores,) = run(model, normalized(pixels))
    assert (params["task_type"], classes.dtype) == ("segmentation", np.uint8)
    assert (classes.squeeze() == scores[0].argmax(0)).mean() > 0.999
    assert run(out / "model.onnx", normalized(pixels))[0].shape == scores.shape


def test_the_demo_apps_get_a_classifier_with_its_names_as_text(out, tmp_path, monkeypatch):
    names = ["no", '"a": {b} #\n- c', "猫 \U0001f408"]
    model = heads.built(lambda n: n("Softmax", n.linear(n.pooled(), 3)), (1, 3, 56, 56))
    photo = save_photo(tmp_path / "photo.png")
    given = PIXELS | {"resize": "crop:0.875", "class_names": names, "data": photo}
    qopt.export(model, out, "tidl", **given)
    pixels = np.random.default_rng(0).integers(0, 256, (56, 56, 3))
    params, (scores,) = as_the_apps_run_it(out, pixels)
    assert scores == pytest.approx(run(model, normalized(pixels))[0], abs=1e-5)
    assert (params["task_type"], params["preprocess"]["resize"]) == ("classification", 64)
    categories = yaml.safe_load((out / "dataset.yaml").read_text())["categories"]
    assert [(entry["id"], entry["name"]) for entry in categories] == list(enumerate(names))
    script_of(out, tmp_path, monkeypatch)[0].main(["compile", "--app"])
    assert any((out / params["session"]["artifacts_folder"]).glob("*.bin"))


def test_the_demo_apps_leave_folded_preprocessing_to_the_model(out):
    options = {"fold_preprocessing": True, "nhwc": True, "uint8": True}
    folded = qopt.rewrite(heads.yolox(), "tidl", mean=100, std=50, swap_rb=True, **options)
    assert qopt.export(folded.model, out).ok
    params = yaml.safe_load((out / "param.yaml").read_text())
    before, files = params["preprocess"], params["session"]
    assert (before["crop"], before["data_layout"], before["reverse_channels"]) == (
        [64, 96],
        "NHWC",
        False,
    )
    assert (files["input_optimization"], files["input_mean"]) == (True, None)
    assert files["input_details"][0]["type"] == "tensor(uint8)"

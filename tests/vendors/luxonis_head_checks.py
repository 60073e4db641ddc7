"""Hold the archives' heads to DepthAI's own parsers. `make test-luxonis` runs this.

With DETECTOR (a model that takes RGB of 0 to 1) and PHOTOS (a folder), that model is tried too.
"""

import os
import subprocess
from pathlib import Path

import head_models as heads
import numpy as np
import onnx
import pytest
from handed_models import read_json
from oracle import session
from photo_programs import save_photo

import qopt
from qopt import tasks
from qopt.data.dataset import Dataset
from qopt.graph.protos import numpy_dtype
from qopt.tasks.predictions import pixel_centres
from qopt.vendors.evaluating import open_folder

PIXELS = {"mean": [120, 110, 100], "std": [40, 50, 60], "swap_rb": True, "resize": "letterbox"}
DETECTORS = {
    "yolov5": heads.yolov5,
    "yolox": lambda: heads.yolox(decoded=True),
    "yolov8": heads.yolov8,
    "topk": lambda: heads.yolov8(bins=1, ending="topk"),
    "nanodet": heads.nanodet,
    "pose": lambda: heads.yolov8(1, "keypoints"),
    "masks": lambda: heads.yolov8(2, "masks"),
}
OTHERS = {
    "limited": heads.nanodet,
    "ssd": heads.ssd,
    "classes": lambda: heads.built(lambda n: n.linear(n.pooled(), 5)),
    "segments": lambda: heads.built(lambda n: n.conv(n.features(1), 5)),
    "indices": lambda: heads.built(lambda n: n("ArgMax", n.conv(n.features(1), 3), axis=1)),
}


def by_luxonis(root, jobs):
    """The answers for each pair of a folder and a photo."""
    (root / "model.dlc").write_bytes(b"stands for a DLC")
    for folder in {folder for folder, _ in jobs}:
        qopt.finish(folder, root / "model.dlc")
    driver = [os.environ["LUXONIS_PYTHON"], Path(__file__).with_name("luxonis_parsers.py")]
    subprocess.run(
        [*driver, root / "answers.json", *(path for job in jobs for path in job)],
        check=True,
        cwd=root,
        env={"PATH": os.environ["PATH"], "HOME": str(root)},
    )
    return read_json(root / "answers.json")


def answers_of(model, folder, photo):
    """The given model's, without NMS, and qopt's idea of the parser's."""
    opened, runner = open_folder(folder), session(model)
    (feed,) = Dataset(photo, opened.inputs, opened.preprocessing)
    names = [output.name for output in runner.get_outputs()]
    types = {value.name: numpy_dtype(value.dtype) for value in heads.graph_of(model).inputs}
    typed = {name: array.astype(types[name]) for name, array in feed.items()}
    outputs = dict(zip(names, runner.run(None, typed), strict=True))
    head, every = tasks.recognize(heads.graph_of(model)), tasks.Thresholds(0.01, 1, 3000)
    return tasks.decode(head, outputs, every)[0], opened.predictor(feed)[0]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    photo = save_photo(root / "photo.png")
    models = {name: make() for name, make in (DETECTORS | OTHERS).items()}
    for name, model in models.items():
        options = {"score_threshold": {"yolox": 0.04, "topk": 0.6}.get(name, 0.1)}
        options = {"indices": {"class_names": ["a", "b", "c"]}}.get(name, options)
        options |= {"max_detections": 2} if name == "limited" else {}
        qopt.export(model, root / name, "rvc4", **PIXELS, **options)
    answers = by_luxonis(root, [(root / name, photo) for name in models])
    return {
        name: (answer, *answers_of(model, root / name, photo))
        for (name, model), answer in zip(models.items(), answers, strict=True)
    }


def rows_among(own, found, pixels=0.6, score=2e-3):
    """For each object that the parser found, the model's detection that it is."""
    limits = np.tile(own.size[::-1], 2)
    same = (
        np.abs(np.reshape(found["boxes"], (-1, 1, 4)) - own.boxes.clip(0, limits)).max(2) < pixels
    )
    same &= np.abs(np.array(found["scores"])[:, None] - own.scores) < score
    same &= np.array(found["classes"])[:, None] == own.classes
    assert same.any(1).all()
    return same.argmax(1)


def check_detector(answer, own, predicted, *tolerances):
    assert answer["schema"] == ["HeadYOLOMetadata"]
    found = answer["device"]
    rows_among(own, found, *tolerances)
    assert sorted(found["scores"]) == pytest.approx(sorted(predicted.scores), abs=2e-3)
    assert sorted(found["scores"]) == pytest.approx(sorted(answer["pc"]["scores"]), abs=2e-3)


@pytest.mark.parametrize("name", DETECTORS)
def test_the_native_parser_gives_the_models_boxes(cases, name):
    answer, own, predicted = cases[name]
    assert max(answer["device"]["scores"]) == pytest.approx(own.scores[0], abs=2e-3)
    check_detector(answer, own, predicted)


@pytest.mark.parametrize("name", DETECTORS.keys() - {"yolov5"})
def test_the_python_parser_gives_the_models_scores(cases, name):
    """For a YOLOv5 it leaves out the objectness."""
    answer, own, _ = cases[name]
    assert answer["python"]["scores"][0] == pytest.approx(own.scores[0], abs=2e-3)
    assert answer["python"]["labels"][0] == own.classes[0]


def test_the_native_parser_ignores_max_det(cases):
    answer, _, predicted = cases["limited"]
    assert answer["count"] == len(predicted) > len(answer["device"]["scores"]) == 2


def test_the_native_parser_gives_the_models_keypoints(cases):
    answer, own, _ = cases["pose"]
    wanted = own.keypoints[rows_among(own, answer["device"])].clip(0, [*own.size[::-1], 1])
    assert np.array(answer["device"]["keypoints"]) == pytest.approx(wanted, abs=0.1)


def test_both_parsers_give_the_models_masks(cases):
    answer, own, predicted = cases["masks"]
    grid = pixel_centres(own.size)
    wanted = own.mask(0, *grid)
    assert 0.05 < wanted.mean() < 0.95
    assert (predicted.mask(0, *grid) == wanted).mean() > 0.99
    assert ((np.array(answer["device"]["masks"][0]) > 0) == wanted).mean() > 0.95
    assert (np.array(answer["python"]["masks"]) >= 0)[wanted].mean() > 0.95


def test_a_detector_without_a_head_is_decoded_on_the_host(cases):
    answer, own, _ = cases["ssd"]
    assert answer["schema"] == []
    assert answer["device"]["boxes"][0] == pytest.approx(own.boxes[0], abs=0.2)


def test_both_parsers_give_the_models_classes(cases):
    answer, own, _ = cases["classes"]
    wanted = np.exp(own.logits) / np.exp(own.logits).sum()
    assert answer["schema"] == ["HeadClassificationMetadata"]
    native = [answer["native"][str(number)] for number in range(5)]
    for found in (native, answer["python"], answer["device"]):
        assert found == pytest.approx(wanted, abs=2e-3)


@pytest.mark.parametrize("name", ["segments", "indices"])
def test_both_parsers_give_the_models_segments(cases, name):
    answer, own, _ = cases[name]
    assert answer["schema"] == ["HeadSegmentationMetadata"]
    for way in ("native", "python", "device"):
        assert (np.array(answer[way]) == own.classes.values).mean() > 0.99, way


@pytest.mark.skipif("DETECTOR" not in os.environ, reason="needs DETECTOR and PHOTOS")
def test_a_trained_detector_on_photos(tmp_path):
    model, out = onnx.load(os.environ["DETECTOR"]), tmp_path / "out"
    photos = sorted(Path(os.environ["PHOTOS"]).glob("*.jpg"))[:8]
    qopt.export(model, out, "rvc4", std=255, resize="letterbox", score_threshold=0.25)
    answers = by_luxonis(tmp_path, [(out, photo) for photo in photos])
    assert sum(len(answer["device"]["scores"]) for answer in answers) > 0
    for answer, photo in zip(answers, photos, strict=True):
        check_detector(
            answer, *answers_of(model, out, photo), 1.5, 0.01
        )  # the model may be float16

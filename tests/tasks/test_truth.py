"""Predictions for some examples meet the right labels, in the photos' pixels."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image

from qopt import QoptError
from qopt.data.dataset import Dataset
from qopt.data.preprocessing import Fit, Preprocessing
from qopt.graph.core import Value
from qopt.tasks import GroundTruth, Head
from qopt.tasks.predictions import Classes, Detections

DETECTOR = Head("detection", "yolov8", ("y",), (32, 32), classes=5)
CLASSIFIER = replace(DETECTOR, task="classification")


def dataset(data, batch=1):
    value = Value("x", onnx.TensorProto.FLOAT, (batch, 3, 32, 32))
    return Dataset(data, [value], {"x": Preprocessing(fit=Fit.parse("letterbox"))})


@pytest.fixture
def photos(tmp_path):
    for number in range(5):
        Image.new("RGB", (128, 64)).save(tmp_path / f"{number}.png")
    return tmp_path


def answers(*classes):
    return [Classes(np.eye(5)[number]) for number in classes]


@pytest.mark.parametrize("form", ["folder", "array", "iterator"])
def test_the_rows_that_fill_the_last_batch_do_not_count(photos, form):
    arrays = np.zeros((5, 3, 32, 32), np.float32)
    data = {"folder": photos, "array": arrays, "iterator": iter(arrays)}[form]
    truth = GroundTruth(CLASSIFIER, dataset(data, batch=2).sample(1), [0, 1, 2, 3, 4])
    for indices, found in [([0, 2], (0, 3, 4, 0)), ([2, 0], (4, 0, 0, 3)), ([0, 2], (0, 3, 4))]:
        top_1 = truth.score(indices, answers(*found))[0]
        assert (top_1.inputs, top_1.value) == (3, pytest.approx(200 / 3))
    with pytest.raises(QoptError, match="3 answers for 2 inputs"):
        truth.score([1], answers(2, 3, 4))


def test_boxes_go_back_through_the_letterbox_of_a_mapped_dataset(photos):
    mapped = dataset(photos).map(lambda feed: {"inner": feed["x"]}, replaces=["x"])
    labels = [{"boxes": [[8 * n, 16, 64, 48]], "classes": [1]} for n in range(5)]
    truth = GroundTruth(DETECTOR, mapped, labels)
    # A quarter of the size, and 8 pixels down.
    found = Detections((32, 32), np.array([[6.0, 12, 16, 20]]), np.array([1]), np.array([0.9]))
    assert truth.score([3], [found])[0].value == pytest.approx(100)
    assert truth.score([0], [found])[0].value < 50


def test_images_in_memory_cannot_be_scored_against_places():
    images = dataset([Image.new("RGB", (128, 64))])
    with pytest.raises(QoptError, match="not every image was given as a file"):
        GroundTruth(DETECTOR, images, [{"boxes": [[0, 0, 9, 9]], "classes": [1]}])
    assert GroundTruth(CLASSIFIER, images, [2]).score([0], answers(2))[0].value == 100

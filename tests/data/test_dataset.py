"""Samples of a dataset: which inputs they hold, and what is read for them."""

import numpy as np
import onnx
import pytest
from PIL import Image

from qopt.data.dataset import Dataset
from qopt.graph.core import Value


def inputs(*shape):
    return [Value("x", onnx.TensorProto.FLOAT, shape)]


def numbers(dataset):
    return [feed["x"].ravel().astype(int).tolist() for feed in dataset]


@pytest.mark.parametrize("form", ["array", "file", "dicts", "iterator"])
def test_samples_are_spread_and_disjoint(form, tmp_path):
    rows = np.arange(100, dtype=np.float32).reshape(100, 1, 1)
    np.save(tmp_path / "rows.npy", rows)
    forms = {"array": rows, "file": tmp_path / "rows.npy", "iterator": iter(rows)}
    dataset = Dataset(forms.get(form, [{"x": row} for row in rows]), inputs(1, 1), {})
    few, rest = dataset.split(10)
    chosen = [example.index for example in few.examples()]
    assert numbers(few) == [[index] for index in chosen]
    assert np.diff([*chosen, 100]).max() <= 15
    assert sorted(numbers(few) + numbers(rest)) == numbers(dataset) == [[n] for n in range(100)]


def test_a_sampled_batch_keeps_its_own_rows():
    parts = [np.zeros(1), np.array([[1.0], [2.0]]), *np.arange(3.0, 7.0).reshape(4, 1)]
    dataset = Dataset(parts, inputs(2, 1), {})
    assert numbers(dataset) == [[0, 1], [2, 3], [4, 5], [6, 6]]
    singles = [batch for skip in range(4) for batch in numbers(dataset.sample(1, skip))]
    assert sorted(singles) == numbers(dataset)


def test_a_sample_opens_only_its_own_images(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "0.png")
    (tmp_path / "1.png").write_text("no image")
    (example,) = Dataset(tmp_path, inputs(1, 3, 4, 4), {}).sample(1).examples()
    assert (example.index, example.files) == (0, {"x": [tmp_path / "0.png"]})

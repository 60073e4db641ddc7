"""Labels in each format give the same objects, and labels that do not fit are refused."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask

from qopt import QoptError
from qopt.tasks import Head, read_labels
from qopt.tasks.recognition.names import given_names

DETECTOR = Head("detection", "yolov8", ("y",), (64, 64), classes=2, class_names=("dog", "cat"))
CLASSIFIER = replace(DETECTOR, task="classification")
READER = Head("text", "ctc", ("y",), classes=8, class_names=("", *'ab0 ,;"'), background=0)


@pytest.fixture
def images(tmp_path):
    paths = [tmp_path / "images/val" / name for name in ("a.1.jpg", "B.png")]
    paths[0].parent.mkdir(parents=True)
    for path in paths:
        Image.new("RGB", (200, 100)).save(path)
    return paths


@pytest.fixture
def write(tmp_path):
    def written(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text), "utf-8")
        return tmp_path / name

    return written


def coco(categories=((3, "Cat"), (7, "dog")), used=3, width=200, **fields):
    return {
        "images": [{"id": n, "file_name": f"x\\{name}", "width": width, "height": 100} for n, name in enumerate(["a.1.jpg", "b.PNG"])],
        "annotations": [{"id": 1, "image_id": 0, "category_id": used, "bbox": [80, 30, 40, 40], **fields}],
        "categories": [{"id": number, "name": name} for number, name in categories],
    }  # fmt: skip


def voc(*names):
    box = "<bndbox><xmin>80</xmin><ymin>30</ymin><xmax>120</xmax><ymax>70</ymax></bndbox>"
    return f"<annotation>{''.join(f'<object><name>{n}</name>{box}</object>' for n in names)}</annotation>"


def test_each_format_gives_the_same_cat(images, write, tmp_path):
    write("labels/val/a.1.txt", "0 0.5 0.5 0.2 0.4\n\n")
    write("labels/train/a.1.txt", "1 0.1 0.1 0.1 0.1")
    write("polygons/a.1.txt", "1 0.4 0.3 0.6 0.3 0.5 0.7")
    write("commas/a.1.txt", "1\t0,5\t0,5\t0,2\t0,4")
    write("voc/a.1.xml", voc("cat"))
    write("voc/B.xml", voc())
    for given in (
        write("coco.json", coco()),
        write("data.yaml", "names:\n  0: cat\n  1: dog"),
        *(tmp_path / name for name in ("polygons", "commas", "voc")),
        [{"boxes": [(80, 30, 120, 70)], "classes": [1]}, {"boxes": [], "classes": []}],
    ):
        first, second = read_labels(given, images, DETECTOR)
        np.testing.assert_allclose(first.boxes, [(80, 30, 120, 70)])
        assert (first.classes.tolist(), len(second)) == ([1], 0)


@pytest.mark.parametrize(("family", "classes", "background", "expected"), [("yolox", 80, None, 11), ("ssd", 81, 0, 12), ("detr", 92, 91, 13)])  # fmt: skip
def test_the_gaps_in_cocos_ids_are_bridged(images, write, family, classes, background, expected):
    head = Head("detection", family, ("y",), classes=classes, background=background)
    as_coco = write("coco.json", coco([(13, "stop sign")], 13))
    for given in (as_coco, write("labels/a.1.txt", "11 0.5 0.5 0.2 0.4").parent):
        assert read_labels(given, images, head)[0].classes.tolist() == [expected]


def test_yolo_lines_hold_outlines_keypoints_and_corners(images, write):
    def first(line, task, **fields):
        folder = write("labels/a.1.txt", line).parent
        return read_labels(folder, images, replace(DETECTOR, task=task, **fields))[0]

    assert mask.area(first("0 .1 .1 .3 .1 .3 .4 .1 .4", "instance-segmentation").masks[0]) == 1200
    posed = first("0 .5 .5 .2 .4 .5 .4 2 0 0 0", "pose", keypoint_shape=(2, 3))
    assert posed.keypoints.tolist() == [[[100, 40, 2], [0, 0, 0]]]
    turned = first("0 .1 .1 .25 .5 .21 .56 .06 .16", "oriented-detection")
    np.testing.assert_allclose(turned.boxes[0, 2:] - turned.boxes[0, :2], (50, 10))
    assert turned.angles[0] == pytest.approx(np.arctan2(4, 3))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels/other.txt", "0 .5 .5 .2 .4", "no label for 2 of the 2 images"),
        ("labels/a.1.txt", "2 .5 .5 .2 .4", "has the class 2, and the model's go from 0 to 1"),
        ("labels/a.1.txt", "0 100 50 40 40", r"a\.1\.txt:1: the coordinates are not between"),
        ("labels/a.1.txt", "\ncat .5 .5 .2 .4", r"txt:2: this is not a YOLO label"),
        ("labels/a.1.txt", "0 .5 .5 .2 .4 .9", "5 numbers make no box"),
        ("labels/a.1.xml", voc("cat"), "no label for 1 of the 2 images: 'B.png'"),
        ("labels/c.json", coco([(3, "horse")]), "classes that the model lacks: 'horse'"),
        ("labels/c.json", coco(width=400), "at 400x100 pixels, and the image has 200x100"),
        ("labels/c.json", {"images": [{}]}, "lacks the field 'file_name'"),
        ("labels/c.json", "[1, 2]", "not in COCO's format"),
    ],
)
def test_labels_that_do_not_fit_are_refused(images, write, name, text, message):
    with pytest.raises(QoptError, match=message):
        read_labels(write(name, text).parent, images, DETECTOR)


def test_a_mask_model_needs_outlines(images, write):
    with pytest.raises(QoptError, match="--task detection"):
        read_labels(
            write("c.json", coco()), images, replace(DETECTOR, task="instance-segmentation")
        )


@pytest.mark.parametrize(
    "text",
    [
        "a.1.jpg,1\nB.png,0",
        "val/a.1.jpg 1\r\nval/B.png   0\r\nother.jpg 7",
        "My labels\n\nFile;Label;Notes\nb.png;Dog;x, y\n;;\na.1.jpg;cat;",
        'label\timage\n"cat"\ta.1\n"dog"\tB',
        ",file,class\n0,a.1.jpg,1.0\n1,B.png,0.0",
        'a.1.jpg, "cat"\nB.png, "dog"',
        "cat\ndog\n",
        "1.000000000000000000e+00\n0.000000000000000000e+00\n",
        "a.1.jpg,1E+00\nB.png,0E+00",
        "my photos/a.1.jpg 1\nmy photos/B.png 0",
        "a.1.jpg,\uff43\uff41\uff54\nB.png,dog",
    ],
)
def test_a_list_of_classes_is_read_however_it_was_saved(images, write, text):
    assert read_labels(write("labels.csv", text), images, CLASSIFIER) == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a.1.jpg,1,0\nB.png,0,1", "add a header"), ("a.1.jpg,1\na.1.jpg,0\nB.png,0", "2 different labels"),
     ("c.jpg,1\nd.jpg,0", "no label for 2"), ("a.1.jpg,1\nB.png,", "no label for 1"),
     ("file,label,seen\na.1.jpg,,1\nB.png,,0", "no label for 2"), ("a.1.jpg,1\nB.png,n/a", "'n/a' among its class numbers")],
)  # fmt: skip
def test_an_unclear_list_is_refused(images, write, text, message):
    with pytest.raises(QoptError, match=message):
        read_labels(write("labels.csv", text), images, CLASSIFIER)


def test_folders_are_classes_by_name_or_else_in_alphabetical_order(write, tmp_path):
    images = [write("set/dog/1.jpg", ""), write("set/cat/1.jpg", "")]
    nameless = replace(CLASSIFIER, class_names=())
    assert read_labels(tmp_path / "set", images, CLASSIFIER) == [0, 1]
    assert read_labels(tmp_path / "set", images, nameless) == [1, 0]
    with pytest.raises(QoptError, match="names 2 classes"):
        read_labels(tmp_path / "set", images, replace(nameless, classes=10))


@pytest.mark.parametrize(
    ("name", "text"),
    [("gt.txt", 'a.1.jpg\t"a, b"\nB.png\t00'), ("gt.txt", 'a.1.jpg "a, b"\nB.png 00'), ("gt.csv", 'a.1.jpg,"""a, b"""\nB.png,00')],
)  # fmt: skip
def test_a_transcription_stays_text(images, write, name, text):
    assert read_labels(write(name, text), images, READER) == ['"a, b"', "00"]


def test_masks_are_class_numbers_or_black_and_white(images, tmp_path):
    head = Head("segmentation", "segmentation", ("y",), classes=3)
    (tmp_path / "masks").mkdir()

    def read(values, head):
        Image.fromarray(np.array(values, np.uint8)).save(tmp_path / "masks/B_mask.png")
        return read_labels(tmp_path / "masks", images[1:], head)[0].classes.values.tolist()

    assert read([[2, 255]], head) == [[2, -1]]
    assert read([[0, 255]], replace(head, classes=2)) == [[0, 1]]
    for values, message in (
        ([[0, 3]], "has the class 3"),
        ([[0]], "1x1 pixels"),
        ([[(9, 0, 0)] * 2], "colour"),
    ):
        with pytest.raises(QoptError, match=message):
            read(values, head)


def test_python_labels_are_checked_too():
    assert (
        read_labels(np.array([1, 0]), 2, CLASSIFIER)
        == read_labels(["cat", "dog"], 2, CLASSIFIER)
        == [1, 0]
    )
    for labels, message in (
        ([1], "1 labels for 2"),
        ([0, 2], "has the class 2"),
        ([0.5, 1], "not classes"),
    ):
        with pytest.raises(QoptError, match=message):
            read_labels(labels, 2, CLASSIFIER)


def test_an_accent_may_be_stored_apart_from_its_letter():
    head = replace(CLASSIFIER, class_names=("tea", "caf\xe9"))
    assert read_labels(["cafe\u0301"], 1, head) == [1]
    assert read_labels(["a\xa0b"], 1, READER) == ["a b"]


def test_an_empty_data_yaml_is_refused(images, write):
    with pytest.raises(QoptError, match="does not list its classes"):
        read_labels(write("data.yaml", ""), images, DETECTOR)


def test_an_unused_class_without_a_name_does_not_stop_the_matching_by_name(images, write):
    head = replace(DETECTOR, classes=3, class_names=("dog", "cat", "bird"))
    file = write("coco.json", coco(categories=((3, "Cat"), (7, "dog"), (9, ""))))
    assert read_labels(file, images, head)[0].classes.tolist() == [1]


def test_a_used_class_without_a_name_does_not_mix_up_the_others(images, write):
    write("labels/val/a.1.txt", "0 0.5 0.5 0.2 0.4")
    agreeing = write("data.yaml", "names:\n  0:\n  1: cat")
    assert read_labels(agreeing, images, DETECTOR)[0].classes.tolist() == [0]
    with pytest.raises(QoptError, match="no name for the class 0"):
        read_labels(write("data.yaml", "names:\n  0:\n  1: dog"), images, DETECTOR)


def test_a_name_and_its_text_may_both_hold_spaces(write):
    images = [write("my shot.png", ""), write("b.png", "")]
    assert read_labels(write("gt.txt", "my shot.png a b\nb a.png b"), images, READER) == [
        "a b",
        "a.png b",
    ]


def test_curly_quotes_are_straight_for_a_model_that_lacks_them():
    assert read_labels(["\u201ca\u201d"], 1, READER) == ['"a"']
    curly = replace(READER, class_names=(*READER.class_names, "\u201c"))
    assert read_labels(["\u201ca\u201d"], 1, curly) == ['\u201ca"']


def test_files_of_class_names(write):
    names = ("no", "\U0001f600", "7")
    assert given_names(write("a.json", json.dumps(dict(enumerate(names)), indent="\t"))) == names
    assert given_names(write("a.txt", "a \n \nb\t\n"), characters=True) == ("a", " ", "b")
    for text in ('["a", null]', '{"0": []}', '{"0": "a", "2": "c"}'):
        with pytest.raises(QoptError, match="no class names, or lacks one"):
            given_names(write("a.json", text))


def test_labels_may_be_tensors():
    class Tensor:
        def size(self):  # a method, as in PyTorch
            return ()

        def __array__(self, dtype=None, copy=None):
            return np.array(1)

    assert read_labels([Tensor(), np.array([0])], 2, CLASSIFIER) == [1, 0]


@pytest.mark.parametrize(
    ("folder", "names", "text"),
    [
        ("labels/val", "data.yaml", "names: [cat, dog]"),
        ("valid/labels", "dataset.yaml", "names: [cat, dog]"),
        ("labels/val", "labels/classes.txt", "cat\ndog"),
        ("obj_train_data", "obj.names", "cat\ndog"),
    ],
)
def test_a_folder_of_yolo_files_has_the_classes_of_its_data_set(images, write, folder, names, text):
    write(names, text)
    own, foreign = (write(f"{f}/a.1.txt", "0 .5 .5 .2 .4").parent for f in (folder, "other/labels"))
    assert read_labels(own, images, DETECTOR)[0].classes.tolist() == [1]
    assert read_labels(foreign, images, DETECTOR)[0].classes.tolist() == [0]


def test_an_image_does_not_get_the_label_of_its_namesake_in_another_split(images, write, tmp_path):
    write("labels/train/B.txt", "1 .5 .5 .2 .4")
    assert list(map(len, read_labels(tmp_path / "labels", images, DETECTOR))) == [0, 1]
    write("labels/val/a.1.txt", "0 .5 .5 .2 .4")
    assert list(map(len, read_labels(tmp_path / "labels", images, DETECTOR))) == [1, 0]
    with pytest.raises(QoptError, match="no label for 1"):
        read_labels(write("all.csv", "val/a.1.jpg,1\ntrain/B.png,0"), images, CLASSIFIER)


def test_splits_are_not_classes(write, tmp_path):
    images = [write(f"set/{name}/1.jpg", "") for name in ("train/dog", "val/cat", "val/dog")]
    write("set/__MACOSX/val/cat/._1.jpg", "")
    assert read_labels(tmp_path / "set", images, replace(CLASSIFIER, class_names=())) == [1, 0, 1]


def test_imagenets_folders_suit_a_model_that_has_words_for_them(write, tmp_path):
    images = [write(f"set/{name}/1.jpg", "") for name in ("n02123045", "n02084071")]
    assert read_labels(tmp_path / "set", images, CLASSIFIER) == [1, 0]
    by_synset = replace(CLASSIFIER, class_names=("n02123045", "n02084071"))
    assert read_labels(tmp_path / "set", images, by_synset) == [0, 1]


def test_an_order_that_people_and_programs_sort_differently_is_not_guessed(write, tmp_path):
    images = [write(f"set/class{n}/{n}.jpg", "") for n in (10, 2)]
    with pytest.raises(QoptError, match="whether 'class10' or 'class2'"):
        read_labels(tmp_path / "set", images, replace(CLASSIFIER, class_names=()))
    np.save(tmp_path / "bare.npy", [0, 1])
    for bare in (write("bare.txt", "0\n1"), tmp_path / "bare.npy"):
        with pytest.raises(QoptError, match="its order is unclear"):
            read_labels(bare, images, CLASSIFIER)
        assert read_labels(bare, images[::-1], CLASSIFIER) == [0, 1]
        assert read_labels(bare, 2, CLASSIFIER) == [0, 1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("_classes.csv", "filename, cat, dog\nB.png, 0, 1\na.1.jpg, 1, 0"),
        ("labels.csv", "file,label,seen\nB.png,0,1\na.1.jpg,1,0"),
        ("labels.json", {"B.png": 0, "a.1.jpg": 1}),
        ("labels.json", ["cat", "dog"]),
        ("labels.json", [{"label": "dog", "image": "B.png"}, {"image": "a.1.jpg", "label": "cat"}]),
        ("metadata.jsonl", '{"file_name": "B.png", "label": 0}\n{"file_name": "a.1.jpg", "label": 1}\n'),
    ],
)  # fmt: skip
def test_classes_in_json_or_with_a_column_for_each(images, write, name, text):
    assert read_labels(write(name, text), images, CLASSIFIER) == [1, 0]


def test_merged_coco_files_whose_ids_collide_are_refused(images, write):
    merged = coco()
    merged["images"].append({"id": 0, "file_name": "c.jpg"})
    with pytest.raises(QoptError, match=r"c\.jpg the same id, 0"):
        read_labels(write("coco.json", merged), images, DETECTOR)


@pytest.mark.parametrize(
    ("palette", "wanted"),
    [([2, 2, 2, 1, 1, 1], [2, 1]), ([0, 0, 0, 128, 128, 128], [0, 1]), ([0, 0, 0, 255, 255, 255], [0, 1]), ([0, 0, 0, 2, 0, 0], [0, 1])],
)  # fmt: skip
def test_a_palette_of_class_numbers_is_not_read_by_its_indices(images, tmp_path, palette, wanted):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette(palette)
    image.save(tmp_path / "B_mask.png")
    head = Head("segmentation", "segmentation", ("y",), classes=3)
    assert read_labels(tmp_path, images[1:], head)[0].classes.values.tolist() == [wanted]

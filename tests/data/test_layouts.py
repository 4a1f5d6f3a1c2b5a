import os
import re
from pathlib import PureWindowsPath

import pytest

import athena
from athena import AthenaError
from athena.core.outputs import open_output_directory
from tests.data.support import get_label_names, get_levels, write_images


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [
        ("train", "val"),
        ("training_set", "test_set"),
        ("Training", "Testing"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
        ("TrainData", "Validation Images"),
        ("trainset", "testset"),
    ],
)
def test_split_directories_are_recognized(tmp_path, train_name, test_name):
    write_images(tmp_path, f"{train_name}/2/a.png", f"{train_name}/10/a.png", f"{test_name}/10/a.png", "predict/a.png")
    train = athena.load_data(tmp_path)
    assert (train.classes, get_levels(train)) == (["2", "10"], [1, 2])
    assert get_levels(athena.load_data(tmp_path, "test")) == [3]


@pytest.mark.parametrize(
    "classes",
    [["bus", "car", "train"], ["bullet_train", "test_tube"], [".22", "9mm"], ["Zebra", "ant", "bee"], ["01", "1"]],
)
def test_every_class_directory_is_a_class(tmp_path, classes):
    write_images(tmp_path, *(f"{name}/a.png" for name in classes), ".ipynb_checkpoints/a.png")
    data = athena.load_data(tmp_path)
    assert data.classes == get_label_names(data) == classes


def test_order_does_not_follow_the_path_comparison_of_windows(tmp_path, monkeypatch):
    write_images(tmp_path, "B/Z.png", "B/a.png", "a/a.png")
    monkeypatch.setattr(type(tmp_path), "__lt__", lambda *paths: PureWindowsPath.__lt__(*map(PureWindowsPath, paths)))
    assert get_levels(athena.load_data(tmp_path)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["bus/old/a.png", "train/old/a.png"], "could be splits, or classes"),
        (["bus/a.png", "train/a.png", "test/a.png"], "could be splits, or classes"),
        (["train/a.png", "test/a.png"], "have no labels"),
        (["test/cat/a.png"], "no train split, only test"),
        (["train1/cat/a.png", "train2/cat/a.png"], "several directories for one split"),
        (["cat/a.png", ".NET/a.png"], "hidden directory"),
        (["cat/a.png", "b.png"], "in no class directory: b.png"),
        (["caf\u00e9/a.png", "cafe\u0301/a.png"], "two Unicode forms"),
        ([os.fsdecode(b"caf\xe9/a.png")], "not valid UTF-8"),
        ([], "holds no images"),
    ],
)
def test_ambiguous_layout_is_an_error(tmp_path, names, message):
    with pytest.raises(AthenaError, match=message):
        athena.load_data(write_images(tmp_path, *names))


@pytest.mark.parametrize("link", ["dog", "cat/more"])
def test_broken_link_is_an_error(tmp_path, link):
    (write_images(tmp_path, "cat/a.png", "cat/z.png") / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(AthenaError, match=re.escape(f"{link} is a broken link")):
        athena.load_data(tmp_path)


@pytest.mark.parametrize("out", ["results", "results/first", "cat/results", "cat", "."])
def test_results_inside_the_dataset_are_not_read_back(tmp_path, out):
    write_images(tmp_path, "cat/a.png", "dog/a.png")
    for _ in range(2):
        with open_output_directory(tmp_path / out) as output:
            write_images(output.staging, "pictures/adversarial.png")
            data = athena.load_data(tmp_path)
    assert (data.classes, len(data)) == (["cat", "dog"], 2)


def test_empty_directory_keeps_its_class_index_and_one_of_other_files_is_no_class(tmp_path):
    write_images(tmp_path, "dog/a.png")
    (tmp_path / "cat").mkdir()
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations" / "boxes.json").write_text("{}")
    assert athena.load_data(tmp_path).classes == ["cat", "dog"]


@pytest.mark.parametrize("table_name", ["train.csv", "trainLabels.csv", "labels.csv"])
def test_id_table_labels_the_flat_training_directory(tmp_path, table_name):
    write_images(tmp_path, "train/0.png", "train/1.jpg", "test/0.png")
    (tmp_path / table_name).write_text("id,breed\n1,pug\n0,collie\n")
    (tmp_path / "test.csv").write_text("id\n0\n")
    data = athena.load_data(tmp_path)
    assert (get_label_names(data), get_levels(data)) == (["pug", "collie"], [2, 1])
    with pytest.raises(AthenaError, match=r"test images of .* have no labels"):
        athena.load_data(tmp_path, "test")


def test_each_split_has_its_own_table(tmp_path):
    write_images(tmp_path, "images/a.png", "images/b.png")
    (tmp_path / "train.csv").write_text("image_name,label\na.png,cat\n")
    with pytest.raises(AthenaError, match=r"no test split, only train\.csv"):
        athena.load_data(tmp_path, "test")
    (tmp_path / "valid.csv").write_text("image_name,label\nb.png,dog\n")
    assert [get_levels(athena.load_data(tmp_path, split)) for split in ("train", "test")] == [[1], [2]]

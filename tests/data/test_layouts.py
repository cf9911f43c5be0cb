"""Layouts and splits of `dataset=custom`."""

import shutil
import subprocess
import sys
import unicodedata

import pytest

from lpld.config.dataset import DatasetConfig
from lpld.data.datasets import open_source
from lpld.utils.errors import LpldError
from tests.data import trees
from tests.data.reading import CAR, CLASSES, SPLITS, get_names, get_objects, open_custom, read_both_splits
from tests.data.writers import (
    LAYOUTS,
    build_coco,
    format_voc_xml,
    format_yolo,
    write_dataset,
    write_file,
    write_image,
    write_json,
    write_list,
    write_voc,
)


def is_label_file(path):
    return path.suffix in (".xml", ".json") or (path.suffix == ".txt" and path.stem not in ("train", "val"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("damage", ["delete", "corrupt"])
def test_adaptation_images_do_not_depend_on_labels(layout, damage, tmp_path):
    before = open_custom(write_dataset(layout, tmp_path, SPLITS, CLASSES)).train_images()
    assert get_names(before) == ["a.jpg", "none.jpg", "été 1.jpg"]
    for path in filter(is_label_file, list(tmp_path.rglob("*"))):
        if damage == "delete":
            path.unlink()
        else:
            path.write_bytes(b"\xff<{")
    domain = open_custom(tmp_path)
    assert domain.train_images() == before
    if damage == "delete":
        assert [(sample.name, sample.labels) for sample in domain.test().samples] == [("c.jpg", None)]
        with pytest.raises(LpldError, match="no labels were found"):
            domain.train()
    else:
        with pytest.raises(LpldError, match="line 1"):
            domain.test()
        split = domain.test_or_unlabelled()
        assert [(sample.name, sample.labels) for sample in split.samples] == [("c.jpg", None)]
        assert str(tmp_path) in split.notes[-1] and "line 1" in split.notes[-1]
        assert domain.protocol["labels"] == "none"
        assert not domain.read_train_sample(before[:1]).labelled


@pytest.mark.parametrize("layout", LAYOUTS)
def test_windows_and_macos_file_conventions(layout, tmp_path):
    write_dataset(layout, tmp_path, SPLITS, CLASSES)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        write_file(path.with_name(f"._{path.name}"), b"\0\5\26\7")
        if path.suffix == ".jpg":
            path.rename(path.with_name(unicodedata.normalize("NFD", path.name.upper())))
        else:
            write_file(path, "\ufeff\r\n" + path.read_text("utf-8").replace("\n", " \r\n\r\n"))
    for split, actual in read_both_splits(open_custom(tmp_path)).items():
        assert {
            unicodedata.normalize("NFC", name.lower()): value for name, value in actual.items()
        } == SPLITS[split]


def test_single_train_directory_is_not_a_split(tmp_path):
    for name in ("train/1.jpg", "car/1.jpg", "2.png"):
        write_image(tmp_path / name)
    write_file(tmp_path / "phone.HEIC", "")
    domain = open_custom(tmp_path)
    assert [sample.name for sample in domain.test().samples] == ["2.png", "car/1.jpg", "train/1.jpg"]
    assert domain.protocol["test_is_train"] and domain.protocol["labels"] == "none"
    assert "phone.HEIC" in domain.test().notes[0]


def test_corrupt_image_is_reported_before_training(tmp_path):
    write_image(tmp_path / "good.jpg")
    write_file(tmp_path / "page.jpg", "<html>404</html>")
    with pytest.raises(LpldError, match=r"page\.jpg: cannot be read"):
        open_custom(tmp_path).train_images()


def test_voc_lists_define_splits(tmp_path):
    write_voc(tmp_path, {"trainval": {"a": CAR, "b.v2": CAR}, "test": {"c": CAR}})
    lists = tmp_path / "ImageSets" / "Main"
    for name, lines in {"train": ["a"], "trainval": ["b.v2  1", "a.jpg", "a"], "car_test": ["c -1"]}.items():
        write_list(lists / f"{name}.txt", lines)
    assert get_names(open_custom(tmp_path).train_images()) == ["a.jpg", "b.v2.jpg"]
    assert get_names(open_custom(tmp_path, target_splits=["train", "test"]).train_images()) == ["a.jpg"]
    with pytest.raises(LpldError, match="its splits are car_test, test, train, trainval"):
        open_custom(tmp_path, target_splits=["day", "test"])
    write_list(lists / "test.txt", ["c", "", "gone"])
    with pytest.raises(LpldError, match=r"test\.txt, line 3: there is no image for 'gone'"):
        open_custom(tmp_path).test()


def test_empty_training_list_is_an_error(tmp_path):
    with pytest.raises(LpldError, match="'train' split has no images"):
        open_custom(write_voc(tmp_path, {"train": {}, "test": {"c": CAR}})).train_images()


def test_val_is_scored_when_test_has_only_blank_labels(tmp_path):
    domain = open_custom(write_voc(tmp_path, {"train": {"a": CAR}, "val": {"b": CAR}, "test": {"c": []}}))
    assert list(get_objects(domain.test())) == ["b.jpg"]
    assert domain.protocol["test_split"] == "val"


def test_roboflow_yolo_with_the_same_names_in_two_splits(tmp_path):
    write_file(tmp_path / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: ['car', 'vélo']")
    for split in ("train", "valid"):
        write_image(tmp_path / split / "images" / "1.jpg")
        write_image(tmp_path / split / "images" / f"{split}2.jpg")
        write_file(tmp_path / split / "labels" / f"{split}2.txt", format_yolo(CAR, CLASSES))
    write_file(tmp_path / "valid/labels/1.txt", format_yolo(CAR, CLASSES))
    write_list(tmp_path / "valid/labels/classes.txt", ["stale", "names"])
    assert read_both_splits(open_custom(tmp_path)) == {
        "train": {"1.jpg": [], "train2.jpg": CAR},
        "val": {"1.jpg": CAR, "valid2.jpg": CAR},
    }
    assert open_custom(tmp_path).train().notes == (
        "images without a label file, taken to show no objects: 1 (1.jpg)",
    )


def test_copied_yolo_directory_ignores_stale_path(tmp_path):
    original = write_dataset("ultralytics", tmp_path / "clear", SPLITS, CLASSES)
    write_file(original / "data.yaml", f"path: {original}\ntrain: images/train\nnames: [car, vélo]")
    copy = shutil.copytree(original, tmp_path / "foggy")
    assert {image.parent for image in open_custom(copy).train_images()} == {copy / "images" / "train"}
    write_file(copy / "data.yaml", f"train: {original}/images/train\nnames: [car, vélo]")
    with pytest.raises(LpldError, match="but the file's directory has"):
        open_custom(copy)
    shutil.rmtree(original)
    assert get_objects(open_custom(copy).train()) == SPLITS["train"]


def test_yaml_path_outside_its_directory(tmp_path):
    write_dataset("ultralytics", tmp_path / "data", SPLITS, CLASSES)
    text = "path: ../data\ntrain: images/train\nval: [images/val]\ntest:\nnames: [car, vélo]"
    assert read_both_splits(open_custom(write_file(tmp_path / "conf" / "streets.yaml", text))) == SPLITS


def test_coco_files_split_one_image_directory(tmp_path):
    for split, scenes in SPLITS.items():
        write_json(tmp_path / "annotations" / f"instances_{split.title()}.json", build_coco(scenes, CLASSES))
        for name in scenes:
            write_image(tmp_path / "images" / name)
    assert read_both_splits(open_custom(tmp_path)) == SPLITS
    test = open_custom(tmp_path).test()
    assert (test.category_ids, test.samples[0].image_id, test.notes) == ((1, 3), 100, ())


@pytest.mark.parametrize("layout", ["voc", "darknet", "coco"])
def test_labels_in_a_separate_directory(layout, tmp_path):
    labels = write_dataset(layout, tmp_path / "labels", {"val": SPLITS["train"]}, CLASSES)
    (tmp_path / "photos").mkdir()
    for image in list(labels.rglob("*.jpg")):
        image.rename(tmp_path / "photos" / image.name)
    label_path = next(labels.rglob("*.json"), labels)
    assert get_objects(open_custom(tmp_path / "photos", target_labels=label_path).test()) == SPLITS["train"]
    write_image(tmp_path / "others" / "x.jpg")
    with pytest.raises(LpldError, match=r"named like|none of its images"):
        open_custom(tmp_path / "others", target_labels=label_path).test()


def test_label_matching_two_images_is_rejected(tmp_path):
    for name in ("day/1.jpg", "night/1.jpg"):
        write_image(tmp_path / name)
    write_file(tmp_path / "Annotations" / "1.xml", format_voc_xml(CAR))
    with pytest.raises(LpldError, match="same subdirectories"):
        open_custom(tmp_path).test()


def test_cityscapes_as_custom_dataset(tmp_path):
    trees.write_cityscapes(tmp_path, foggy=True)
    domain = open_custom(tmp_path)
    assert len(domain.train_images()) == trees.TRAIN_IMAGES
    assert domain.protocol.items() >= {"labels": "Cityscapes", "test_split": "val", "fog": "0.02"}.items()
    trees.write_cityscapes(tmp_path)
    with pytest.raises(LpldError, match="clear and foggy"):
        open_custom(tmp_path)


def test_converted_cityscapes_uses_separate_lists_per_side(tmp_path):
    directory = trees.write_converted_cityscapes(tmp_path)
    source = open_source(DatasetConfig(name="custom", source=directory), None)
    assert (source.protocol["train_split"], open_custom(directory).protocol["train_split"]) == (
        "train_s",
        "train_t",
    )


def test_missing_paths_are_reported(tmp_path):
    with pytest.raises(LpldError, match=r"dataset\.target: .*typo does not exist"):
        open_custom(tmp_path / "typo")
    with pytest.raises(LpldError, match="unpack archives"):
        open_custom(write_file(tmp_path / "export.zip", ""))
    with pytest.raises(LpldError, match="weights=FILE"):
        open_source(DatasetConfig(name="custom"), None)


def test_check_imports_no_deep_learning_library():
    code = "import sys, lpld.pipelines.check; print({'torch', 'lightning', 'hydra'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

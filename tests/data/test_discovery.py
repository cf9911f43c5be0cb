"""Discovery prefers what the user gave, ignores what is not data, and identifies formats by content."""

import pytest

from lpld.utils.errors import LpldError
from tests.data.reading import (
    BICYCLE,
    CAR,
    CLASSES,
    get_names,
    get_objects,
    open_custom,
    read_both_splits,
    write_tree,
)
from tests.data.writers import build_coco, format_voc_xml

YOLO_ROW = "0 0.5 0.5 0.5 0.5\n"
CAR_XML = format_voc_xml(CAR)
SIDECAR_FILES = {
    "a.xml": "<gps><lat>1.5</lat></gps>",
    "a.json": {"exposure": 0.01, "name": "front"},
    "b.json": '{"frame": 0}\n{"frame": 1}\n',
    "b.txt": "a street at 7 in the morning",
    "camera.yaml": "%YAML:1.0\n---\nmatrix: !!opencv-matrix\n  rows: 1\n",
    "captions/a.txt": "une rue à Paris".encode("latin-1"),
    "dates.csv": "file,year,month,day,max1\na.jpg,2024,1,2,3\n",
    "fixes/a.txt": "1700000000 48.1 11.5 520.0 0.3\n",
    "meta.json": {"regions": ["eu"], "objects": []},
    "cameras.json": [{"name": "front", "fps": 30}],
    "detections.json": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9], "score": 0.9}],
    "gps.csv": "filename,lat,lon,x,y\na.jpg,48.1,11.5,3,4\n",
    "imu.txt": "1 0.1 0.2 0.3 0.4\n",
    "log.json": '{"frame": 0}\n{"frame": 1}\n',
    "poses/a.txt": "1.0 0.0 0.0 0.5\n0.0 1.0 0.0 0.5\n",
    "test.txt": "notes from the test drive on Monday",
    "train_log.json": {"epochs": 3},
    "val_log.json": {"epochs": 3},
}


def test_images_without_a_label_file_are_adapted_to_but_not_scored(tmp_path):
    domain = open_custom(
        write_tree(tmp_path, {"a.jpg": None, "a.xml": CAR_XML, "b.jpg": None, "c.jpg": None})
    )
    assert get_names(domain.train_images()) == ["a.jpg", "b.jpg", "c.jpg"]
    assert get_objects(domain.test()) == {"a.jpg": CAR}
    assert domain.test().notes == (
        "images without labels, not scored and used only for adaptation: 2 (first: b.jpg)",
    )


def test_prefixed_lists_and_label_files_with_the_image_suffix(tmp_path):
    files = {f"JPEGImages/ink/{name}": None for name in ("a.jpg", "a.png", "c.jpg", "d.jpg")}
    files |= {f"Annotations/ink/{name}.jpg.xml": CAR_XML for name in "ac"}
    files["Annotations/car_train.txt"] = "ink/a.jpg 1\nink/a.png -1"
    files["Annotations/car_test.txt"] = "ink/c.jpg 1\nink/d.jpg -1"
    expected = {"train": {"a.jpg": CAR, "a.png": []}, "val": {"c.jpg": CAR, "d.jpg": []}}
    assert read_both_splits(open_custom(write_tree(tmp_path, files))) == expected


def test_relative_file_names_select_the_split(tmp_path):
    content = build_coco({"train/0.jpg": CAR, "test/0.jpg": BICYCLE}, CLASSES)
    write_tree(tmp_path, {"train/0.jpg": None, "test/0.jpg": None, "coco.json": content})
    assert read_both_splits(open_custom(tmp_path)) == {"train": {"0.jpg": CAR}, "val": {"0.jpg": BICYCLE}}
    assert get_objects(open_custom(tmp_path / "test", target_labels=tmp_path / "coco.json").test()) == {
        "0.jpg": BICYCLE
    }


@pytest.mark.parametrize(
    "labels",
    [
        {"coco.json": build_coco({"train/0.jpg": CAR}, CLASSES)},
        {"annotations/instances_train.json": build_coco({"0.jpg": CAR}, CLASSES)},
        {"xml/train/0.xml": CAR_XML},
        {"train_labels/0.txt": YOLO_ROW, "classes.txt": "car"},
    ],
)
def test_test_split_does_not_get_the_labels_of_a_training_namesake(labels, tmp_path):
    domain = open_custom(write_tree(tmp_path, {"train/0.jpg": None, "test/0.jpg": None} | labels))
    assert get_objects(domain.train()) == {"0.jpg": CAR}
    assert not domain.test().labelled


@pytest.mark.parametrize("pattern", ["{}/{}.jpg", "{}/images/{}.jpg"])
def test_label_of_a_missing_image_is_not_given_to_a_namesake(pattern, tmp_path):
    content = build_coco({pattern.format("day", index): CAR for index in (0, 1)}, CLASSES)
    files = {pattern.format("night", 0): None, pattern.format("day", 1): None, "coco.json": content}
    assert get_objects(open_custom(write_tree(tmp_path, files)).test()) == {pattern.format("day", 1): CAR}


def test_everyday_words_in_directory_names_are_not_splits(tmp_path):
    write_tree(tmp_path, {"train_station/a.jpg": None, "test_track/b.jpg": None})
    assert len(open_custom(tmp_path).train_images()) == 2


def test_second_label_set_does_not_fill_gaps(tmp_path):
    files = {"images/a.jpg": None, "images/b.jpg": None, "labels/a.txt": YOLO_ROW, "classes.txt": "car"}
    files |= {f"runs/predict/labels/{name}.txt": YOLO_ROW * 2 for name in "ab"}
    assert get_objects(open_custom(write_tree(tmp_path, files)).test()) == {"a.jpg": CAR}


def test_named_yaml_provides_names_and_keypoint_shape(tmp_path):
    files = {
        "images/val/a.jpg": None,
        "labels/val/a.txt": "0 0.5 0.5 0.5 0.5 0.1 0.1",
        "ImageSets/Main/val.txt": "x",
    }
    files["data.yaml"] = "val: images/val\nnames: [person]"
    files["mine.yaml"] = "val: images/val\nnames: [car]\nkpt_shape: [1, 2]"
    assert get_objects(open_custom(write_tree(tmp_path, files) / "mine.yaml").test()) == {"a.jpg": CAR}


@pytest.mark.parametrize(
    ("target", "base"), [("data.yaml", "night"), ("data.yaml", "{}/night"), (".", "night")]
)
def test_yaml_path_takes_precedence_over_the_yaml_directory(target, base, tmp_path):
    files = {"images/val/a.jpg": None, "labels/val/a.txt": YOLO_ROW}
    files |= {"night/images/val/b.jpg": None, "night/labels/val/b.txt": YOLO_ROW.replace("0 ", "1 ", 1)}
    files["data.yaml"] = f"path: {base.format(tmp_path)}\nval: images/val\nnames: [car, vélo]"
    assert get_objects(open_custom(write_tree(tmp_path, files) / target).test()) == {"b.jpg": BICYCLE}


@pytest.mark.parametrize(
    ("yaml_text", "list_path", "line"),
    [
        ("path: {}/data\ntrain: train.txt", "data/train.txt", "./images/a.jpg"),
        ("train: ../data/train.txt", "data/train.txt", "images/a.jpg"),
        ("train: train.txt", "conf/train.txt", "{}/data/images/a.jpg"),
    ],
)
def test_yaml_outside_the_dataset_with_an_image_list(yaml_text, list_path, line, tmp_path):
    files = {"data/images/a.jpg": None, "data/images/unlisted.jpg": None, "data/labels/a.txt": YOLO_ROW}
    files[list_path] = line.format(tmp_path)
    files["conf/streets.yaml"] = yaml_text.format(tmp_path) + "\nnames: [car]"
    assert get_objects(open_custom(write_tree(tmp_path, files) / "conf/streets.yaml").train()) == {
        "a.jpg": CAR
    }


def test_yaml_files_are_never_replaced_by_a_guess(tmp_path):
    write_tree(
        tmp_path,
        {f"{name}.yaml": f"val: {name}\nnames: [car]" for name in ("day", "night")} | {"day/a.jpg": None},
    )
    with pytest.raises(LpldError, match=r"day\.yaml and .*night\.yaml define a dataset"):
        open_custom(tmp_path)
    with pytest.raises(LpldError, match=r"night\.yaml: none of its splits exists"):
        open_custom(tmp_path / "night.yaml")


def test_each_directory_uses_its_nearest_class_file(tmp_path):
    files = {
        "classes.txt": "dog",
        "train/classes.txt": "car\nvélo",
        "val/classes.txt": "# reordered\nvélo\ncar",
    }
    for split in ("train", "val"):
        files |= {f"{split}/a.jpg": None, f"{split}/a.txt": YOLO_ROW}
    assert read_both_splits(open_custom(write_tree(tmp_path, files))) == {
        "train": {"a.jpg": CAR},
        "val": {"a.jpg": BICYCLE},
    }


@pytest.mark.parametrize("export_file", [".lpld-output", "detectron2.pth"])
def test_class_file_of_an_export_is_ignored(export_file, tmp_path):
    files = {
        "images/a.jpg": None,
        "labels/a.txt": YOLO_ROW,
        "meta/classes.txt": "car",
        "home/classes.txt": "dog",
    }
    with pytest.raises(LpldError, match="could name its classes"):
        open_custom(write_tree(tmp_path, files)).test()
    write_tree(tmp_path, {f"home/{export_file}": "classes.txt\n"})
    assert get_objects(open_custom(tmp_path).test()) == {"a.jpg": CAR}


@pytest.mark.parametrize(
    ("pattern", "expected_layout"),
    [
        ("images_thermal_{}/data", "split directories"),
        ("Thermal{1}", "split directories"),
        ("{0}{0}_{0}", "split directories"),
        ("{} (2024)", "split directories"),
        ("{0}s", "one directory"),
    ],
)
def test_split_directories_may_share_a_prefix_or_suffix(pattern, expected_layout, tmp_path):
    files = {f"{pattern.format(split, split.title())}/{split}.jpg": None for split in ("train", "val")}
    domain = open_custom(write_tree(tmp_path, files))
    assert domain.layout == expected_layout
    assert len(domain.train_images()) == (2 if expected_layout == "one directory" else 1)


def test_sidecar_files_are_not_labels(tmp_path):
    domain = open_custom(write_tree(tmp_path, {"a.jpg": None, "b.jpg": None} | SIDECAR_FILES))
    split = domain.test()
    assert (len(split.samples), split.labelled, split.notes) == (2, False, ())


@pytest.mark.parametrize(
    "labels",
    [
        {"Annotations/b.xml": CAR_XML},
        {"b.xml": CAR_XML},
        {"a.txt": YOLO_ROW, "classes.txt": "car"},
        {"boxes.json": build_coco({"a.jpg": CAR}, CLASSES)},
    ],
)
def test_labels_are_found_among_sidecar_files(labels, tmp_path):
    domain = open_custom(write_tree(tmp_path, {"a.jpg": None, "b.jpg": None} | SIDECAR_FILES | labels))
    assert list(get_objects(domain.test()).values()) == [CAR]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("annotations/a.jpg.txt", "% bbGt version=3\nCar 24 16 48 32 0 0 0 0 0 0 0"),
        ("annotations/a.txt", "24,16,48,32,1,4,0,0"),
        ("labelTxt/a.txt", "imagesource:x\n24 16 72 16 72 48 24 48 car 0"),
        ("a.txt", "Traffic light 24.5 16 72 48"),
        ("a.txt", "0 48 32 10 10"),
        ("_annotations.txt", "a.jpg 24,16,72,48,0"),
        ("gt/gt.txt", "1,1,24,16,48,32,1,1,1"),
        ("export.json", [{"image": "a.jpg", "annotations": [{"label": "car", "coordinates": {}}]}]),
        ("via.json", {"a.jpg9": {"filename": "a.jpg", "regions": [{"shape_attributes": {}}]}}),
        ("ann/a.jpg.json", {"size": {}, "objects": [{"classTitle": "car"}]}),
        ("export.xml", '<annotations><track id="0"/></annotations>'),
        ("export.xml", "<dataset><images><image file='a.jpg'><box top='1'/></image></images></dataset>"),
        ("a.xml", "<annotation><object><name>car</name><polygon/></object></annotation>"),
        ("metadata.jsonl", '{"file_name": "a.jpg", "objects": {"bbox": [[24, 16, 48, 32]]}}'),
        ("export.csv", "a.jpg,24,16,72,48,car"),
        ("export.csv", 'image_id,width,height,bbox\na,96,64,"[24, 16, 48, 32]"'),
    ],
)
def test_unsupported_format_is_named_and_does_not_block_adaptation(name, content, tmp_path):
    domain = open_custom(write_tree(tmp_path, {"a.jpg": None, name: content}))
    message = f"{tmp_path / name}: lpld does not read this label format"
    with pytest.raises(LpldError) as error:
        domain.test()
    assert str(error.value).startswith(message)
    assert get_names(domain.train_images()) == ["a.jpg"]
    assert message in domain.test_or_unlabelled().notes[-1]


def test_converted_labels_take_precedence_over_unsupported_originals(tmp_path):
    files = {"images/a.jpg": None, "annotations/a.txt": "24,16,48,32,1,4,0,0", "labels/a.txt": YOLO_ROW}
    assert get_objects(open_custom(write_tree(tmp_path, files | {"classes.txt": "car"})).test()) == {
        "a.jpg": CAR
    }


@pytest.mark.parametrize("labels", [{"xml/b.xml": CAR_XML}, {"labels/b.txt": YOLO_ROW}])
def test_labels_named_like_no_image_are_an_error(labels, tmp_path):
    with pytest.raises(LpldError, match="no label file here is named like an image"):
        open_custom(write_tree(tmp_path, {"a.jpg": None} | labels)).test()


@pytest.mark.parametrize(
    "files",
    [
        {"train.json": '{"images": [{"file_name": ', "val.json": build_coco({"b.jpg": CAR}, CLASSES)},
        {"train.txt": "a.jpg", "val.txt": "missing.jpg"},
        {"train.txt": "a.jpg", "val.txt": "b.jpg", "b.xml": format_voc_xml([])},
        {"train.txt": "a.jpg", "val.txt": "b.jpg", "b.txt": YOLO_ROW, "data.yaml": "val: x\nnames: [car"},
    ],
)
def test_label_problem_in_any_split_is_a_note_for_adaptation(files, tmp_path):
    domain = open_custom(write_tree(tmp_path, {"a.jpg": None, "b.jpg": None} | files))
    assert get_names(domain.train_images()) == ["a.jpg"]
    assert str(tmp_path) in domain.test_or_unlabelled().notes[-1]
    assert domain.protocol["train_split"] == "train"


def test_corrupt_test_image_is_not_treated_as_a_label_problem(tmp_path):
    write_tree(tmp_path, {"train/a.jpg": None, "val/b.jpg": "not an image"})
    with pytest.raises(LpldError, match=r"b\.jpg: cannot be read"):
        open_custom(tmp_path).test_or_unlabelled()


def test_data_yaml_with_cr_line_endings_and_a_missing_split_is_noted(tmp_path):
    write_tree(tmp_path, {"images/a.jpg": None, "data.yaml": "names: [car]\rval: missing\r"})
    assert open_custom(tmp_path).test().notes == ("data.yaml has `val: missing`, which does not exist",)


def test_unsupported_file_of_one_split_is_reported_although_another_split_has_labels(tmp_path):
    files = {
        "train/a.jpg": None,
        "train/a.xml": CAR_XML,
        "val/b.jpg": None,
        "val/b.csv": "b.jpg,24,16,72,48,car",
    }
    domain = open_custom(write_tree(tmp_path, files))
    assert get_objects(domain.train()) == {"a.jpg": CAR}
    with pytest.raises(LpldError, match=r"b\.csv: lpld does not read"):
        domain.test()

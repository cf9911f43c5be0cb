import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from PIL import Image

from lpld.data.dataset_writer import write_dataset
from lpld.data.images import load_image, read_header
from lpld.data.sample import Sample
from lpld.utils.errors import LpldError
from tests.data.reading import BICYCLE, CAR, get_objects, open_custom
from tests.data.writers import create_exif, write_image
from tests.helpers import STORED_MODEL

FORMATS = ("coco", "yolo", "voc")
CLASSES = ("car", "unused 1", "vélo")


def create_item(path, name, *class_scores):
    """Return a sample, and one detection at 24, 16, 72, 48 for each (class index, score)."""
    rows = np.array(class_scores, np.float32).reshape(-1, 2)
    boxes = np.tile(np.float32([24, 16, 72, 48]), (len(rows), 1))
    detections = SimpleNamespace(boxes=boxes, classes=rows[:, 0].astype(np.int64), scores=rows[:, 1])
    return Sample(path, name, read_header(path).upright_size), detections


@pytest.fixture
def items(tmp_path):
    return [
        create_item(write_image(tmp_path / "in/0.jpg"), "cam 0/0.jpg", (0, 0.9), (1, 0.9), (2, 0.49)),
        create_item(write_image(tmp_path / "in/1.png"), "cam 0/0.png", (2, 0.5)),
        create_item(write_image(tmp_path / "in/2.jpg"), "cam 1/0.jpg"),
        create_item(
            write_image(tmp_path / "in/3.jpg", size=(64, 96), exif=create_exif(6)), "é.v2.jpg", (0, 1)
        ),
    ]


def write_items(directory, dataset_format, items, **options):
    assert list(write_dataset(directory, dataset_format, iter(items), CLASSES, 0.5, **options)) == items
    return directory


@pytest.mark.parametrize("dataset_format", FORMATS)
def test_written_dataset_round_trips_and_is_marked(dataset_format, items, tmp_path):
    domain = open_custom(write_items(tmp_path / "dataset", dataset_format, items))
    split = domain.train()
    assert get_objects(split) == {
        "cam 0/0.jpg": CAR,
        "cam 0/0_png.png": BICYCLE,
        "cam 1/0.jpg": [],
        "é.v2.png": CAR,
    }
    assert domain.protocol["labels"] == dataset_format.upper()
    assert split.notes == ("the labels are a model's unreviewed detections, as MODEL-LABELLED.md says",)
    assert split.samples[0].path.read_bytes() == items[0][0].path.read_bytes()
    assert np.array_equal(load_image(split.samples[3].path, upright=False), load_image(items[3][0].path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dataset", "in"]


def test_coco_dataset_loads_in_pycocotools(items, tmp_path):
    from pycocotools.coco import COCO

    coco = COCO(write_items(tmp_path / "dataset", "coco", items) / "annotations/instances_default.json")
    assert {key: category["name"] for key, category in coco.cats.items()} == {1: "car", 3: "vélo"}
    rows = [
        (item["image_id"], item["category_id"], item["bbox"], item["area"]) for item in coco.anns.values()
    ]
    assert rows == [
        (image_id, category_id, [24, 16, 48, 32], 1536) for image_id, category_id in ((1, 1), (2, 3), (4, 1))
    ]
    assert coco.dataset["info"]["description"].startswith("Model-labelled")


def test_yolo_dataset_loads_in_ultralytics(items, tmp_path):
    if not find_spec("ultralytics"):
        pytest.skip("needs the ultralytics extra")
    import_module("lpld.models.adapters.ultralytics.library")  # imports Ultralytics offline
    from ultralytics.data import YOLODataset

    directory = write_items(tmp_path / "dataset", "yolo", items)
    data = yaml.safe_load((directory / "data.yaml").read_text("utf-8"))
    labels = YOLODataset(img_path=str(directory / data["val"]), data=data, augment=False).labels
    assert [label["cls"].flatten().tolist() for label in labels] == [[0], [2], [], [0]]
    assert (labels[3]["shape"], labels[3]["bboxes"].tolist()) == ((64, 96), [[0.5] * 4])


def test_coco_dataset_without_detections_is_valid(items, tmp_path):
    assert get_objects(open_custom(write_items(tmp_path / "dataset", "coco", items[2:3])).test()) == {
        "0.jpg": []
    }


def test_raw_images_are_exported_with_the_intensity_range(tmp_path):
    Image.new("I;16", (96, 64), 7440).save(tmp_path / "a.tiff")
    write_items(
        tmp_path / "dataset",
        "voc",
        [create_item(tmp_path / "a.tiff", "a.tiff")],
        intensity_range=(7400, 7600),
    )
    assert load_image(tmp_path / "dataset/JPEGImages/a.png").getpixel((0, 0)) == (51, 51, 51)


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems require valid Unicode")
@pytest.mark.parametrize("dataset_format", FORMATS)
def test_file_name_that_is_not_utf8_is_replaced(dataset_format, tmp_path):
    item = create_item(write_image(tmp_path / "a.jpg"), os.fsdecode(b"caf\xe9.jpg"), (0, 1))
    assert get_objects(open_custom(write_items(tmp_path / "dataset", dataset_format, [item])).test()) == {
        "caf_.jpg": CAR
    }


def test_items_are_streamed_and_an_interruption_leaves_nothing(items, tmp_path):
    source = iter(items)
    stream = write_dataset(tmp_path / "dataset", "coco", source, CLASSES, 0.5)
    assert next(stream) == items[0]
    stream.close()
    assert len(list(source)) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_predict_command_writes_its_confident_detections(run_cli, clear, tmp_path):
    arguments = (f"weights={STORED_MODEL}", f"images={clear / 'JPEGImages'}", "draw=false", f"out={tmp_path}")
    assert run_cli("predict", *arguments, "format=yolo", "label_min_score=0.9") == 0
    rows = json.loads((tmp_path / "predictions.json").read_text("utf-8"))
    expected = [row["bbox"][0] for row in rows if row["score"] >= 0.9]
    actual = [
        item[1]
        for objects in get_objects(open_custom(tmp_path / "dataset").test()).values()
        for item in objects
    ]
    assert 0 < len(expected) < len(rows)
    assert actual == pytest.approx(expected, abs=0.02)
    with pytest.raises(LpldError, match="holds no images"):
        open_custom(tmp_path)

import json
import os
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from lpld.config.commands import DatasetCommandConfig
from lpld.config.dataset import DatasetConfig
from lpld.data.images import find_images
from lpld.pipelines.check import run_check
from lpld.report.contact_sheet import MARGIN, TILE_HEIGHT
from lpld.utils.errors import LpldError
from tests.data import trees
from tests.data.writers import format_voc_xml, write_file, write_image, write_voc

CAR = [("car", 8, 16, 44, 32)]


def check_dataset(root, name="custom", **options):
    """Return the exit status and the content of check.json."""
    config = DatasetCommandConfig(
        dataset=DatasetConfig(name=name, **options), data_root=root, out=root / "out"
    )
    status = run_check(config)
    return status, json.loads((root / "out/check.json").read_text("utf-8"))


def test_valid_benchmark_has_no_errors(tmp_path, capsys):
    trees.write_benchmark("voc2watercolor", tmp_path)
    status, report = check_dataset(tmp_path, "voc2watercolor")
    assert (status, report["errors"]) == (0, [])
    sizes = {"smallest": 32, "median": 32, "largest": 32}
    assert report["target"]["test"]["classes"]["car"] == {"objects": 2, "images": 2, "ignored": 0, **sizes}
    assert "2 images, where the benchmark has 1,000" in capsys.readouterr().out
    sheets = sorted(path.stem for path in (tmp_path / "out").glob("*.png"))
    assert sheets == ["source-train", "target-test", "target-train"]


def test_every_problem_is_listed_with_its_file(tmp_path):
    source = write_voc(tmp_path / "s", {"train": {"a": CAR}, "test": {"b": CAR}})
    directory = write_voc(tmp_path / "t", {"train": dict.fromkeys("abcde", CAR), "test": {"twin": CAR}})
    write_file(directory / "JPEGImages/a.jpg", "not an image")
    write_file(directory / "Annotations/b.xml", "<annotation>")
    write_file(
        directory / "Annotations/c.xml", format_voc_xml([("car", 200, 1, 300, 9), ("auto", 1, 1, 9, 9)])
    )
    write_file(directory / "Annotations/d.xml", format_voc_xml(CAR, (192, 128)))
    shutil.copy(directory / "JPEGImages/e.jpg", directory / "JPEGImages/twin.jpg")
    status, report = check_dataset(tmp_path, source=source, target=directory, class_map={"lorry": "truck"})
    assert status == 1
    assert "b.xml, line 1" in report["errors"][0]
    assert "a.jpg" in report["errors"][1]
    assert report["target"]["train"]["files"] == {
        "boxes outside their image, skipped": {str(directory / "JPEGImages/c.jpg"): 1},
        "images whose labels state another size, boxes scaled to the image": {
            str(directory / "JPEGImages/d.jpg"): 1
        },
    }
    for warning, expected in zip(report["warnings"], ("'lorry'", "'auto'", "twin.jpg"), strict=True):
        assert expected in warning


def test_contact_sheet_draws_boxes_at_their_coordinates(tmp_path):
    write_image(tmp_path / "t" / "a.png")
    write_file(tmp_path / "t" / "a.xml", format_voc_xml(CAR))
    status, report = check_dataset(tmp_path, target=tmp_path / "t")
    assert status == 0 and "source" not in report
    pixels = np.asarray(Image.open(tmp_path / "out" / "target-train.png")).astype(int)
    rows, columns = np.nonzero(np.ptp(pixels, axis=2) > 100)
    top = MARGIN + (TILE_HEIGHT - 4 * 64) // 2  # the image is enlarged four times, and centred
    assert (columns.min() - MARGIN, columns.max() - MARGIN, rows.max() - top) == (4 * 8, 4 * 44, 4 * 32)


def test_missing_source_does_not_hide_the_target(tmp_path):
    trees.write_art(tmp_path, "clipart")
    status, report = check_dataset(tmp_path, "voc2clipart")
    assert status == 1 and "VOCtrainval" in report["errors"][0]
    assert report["target"]["train"]["images"] == trees.TRAIN_IMAGES


def test_unlabelled_source_is_an_error(tmp_path):
    status, report = check_dataset(tmp_path, source=write_image(tmp_path / "s" / "a.jpg").parent)
    assert status == 1 and "the source has no labels" in report["errors"][0]


def test_custom_dataset_without_paths_is_rejected(tmp_path):
    with pytest.raises(LpldError, match="nothing to check"):
        check_dataset(tmp_path)


def test_partly_labelled_target_reports_both_counts(tmp_path, capsys):
    for name in "abc":
        write_image(tmp_path / f"{name}.jpg")
    write_file(tmp_path / "a.xml", format_voc_xml(CAR))
    status, report = check_dataset(tmp_path, target=tmp_path)
    assert (status, report["target"]["train"]["images"], report["target"]["train"]["labelled_images"]) == (
        0,
        3,
        1,
    )
    assert "3 images, 1 with labels" in capsys.readouterr().out
    assert len(find_images(tmp_path)) == 3  # without the contact sheet


def test_images_are_checked_despite_unsupported_labels(tmp_path):
    write_image(tmp_path / "t/a.jpg")
    write_file(tmp_path / "t/a.txt", "24,16,48,32,1,4,0,0")
    status, report = check_dataset(tmp_path, target=tmp_path / "t")
    assert (status, report["target"]["train"]["images"]) == (1, 1)
    assert ["does not read this label format" in error for error in report["errors"]] == [True]


def test_contact_sheet_uses_the_intensity_range(tmp_path):
    pixels = np.full((64, 96), 7400, np.uint16)
    pixels[16:48, 24:72] = 7600
    Image.fromarray(pixels).save(tmp_path / "a.tiff")
    _, report = check_dataset(tmp_path, target=tmp_path)
    assert report["target"]["intensity_range"] == [7400, 7600]
    with Image.open(tmp_path / "out/target-train.png") as sheet:
        assert (sheet.getpixel((30, 150)), sheet.getpixel((200, 150))) == ((0, 0, 0), (255, 255, 255))


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems require valid Unicode")
def test_file_name_that_is_not_utf8(tmp_path):
    stem = os.fsdecode(b"caf\xe9")
    Image.new("RGB", (96, 64)).save(tmp_path / f"{stem}.jpg")
    write_file(tmp_path / f"{stem}.xml", format_voc_xml([*CAR, ("car", 5, 5, 2, 2)]))
    status, report = check_dataset(tmp_path, target=tmp_path)
    assert (status, report["target"]["train"]["classes"]["car"]["objects"]) == (0, 1)

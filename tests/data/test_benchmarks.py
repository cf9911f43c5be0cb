import json
import shutil
from pathlib import Path

import pytest
import yaml

from lpld.config.dataset import DatasetConfig
from lpld.data.classes import CITYSCAPES_CLASSES, VOC_CLASSES
from lpld.data.datasets import open_source, open_target
from lpld.data.formats import cityscapes
from lpld.utils.errors import LpldError
from tests.data import trees
from tests.data.reading import get_objects
from tests.data.writers import write_json, write_list, write_mask, write_voc

CONFIG_DIRECTORY = Path(__file__).parents[2] / "conf" / "dataset"
ART = ("bicycle", "bird", "car", "cat", "dog", "person")
EXPECTED = {  # the source's classes, the target's, and the objects of a test image
    "city2foggy": (CITYSCAPES_CLASSES, CITYSCAPES_CLASSES, ["car", "person", "car"]),
    "kitti2city": (("car",), ("car",), ["car", "car"]),
    "sim2city": (("car",), ("car",), ["car", "car"]),
    "voc2clipart": (VOC_CLASSES, VOC_CLASSES, ["person", "car"]),
    "voc2watercolor": (VOC_CLASSES, ART, ["person", "car"]),
    "voc2comic": (VOC_CLASSES, ART, ["person", "car"]),
    "city2bdd": (CITYSCAPES_CLASSES, (*CITYSCAPES_CLASSES[:5], "motorcycle", "bicycle"), ["person", "car"]),
}


def load_config(name, **overrides):
    return DatasetConfig(**yaml.safe_load((CONFIG_DIRECTORY / f"{name}.yaml").read_text("utf-8")) | overrides)


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    """All downloads in one directory, where Sim10k's VOC2012 is beside Pascal's."""
    root = tmp_path_factory.mktemp("downloads")
    for builder in trees.BUILDERS.values():
        builder(root)
    return root


@pytest.mark.parametrize("name", [*trees.BENCHMARKS, "custom"])
def test_config_files_match_the_schema_defaults(name):
    assert load_config(name) == DatasetConfig(name=name)


@pytest.mark.parametrize("name", trees.BENCHMARKS)
def test_official_layout(name, data_root):
    source_classes, target_classes, expected_names = EXPECTED[name]
    source = open_source(load_config(name), data_root).train()
    target = open_target(load_config(name), data_root)
    assert (source.classes, len(source.samples)) == (source_classes, trees.TRAIN_IMAGES)
    assert ("car", 33, 4, 61, 40) in next(iter(get_objects(source).values()))
    test = target.test()
    assert (test.classes, len(test.samples)) == (target_classes, trees.TEST_IMAGES)
    first = next(iter(get_objects(test).values()))
    assert [item[0] for item in first] == expected_names
    assert ("car", 33, 4, 61, 40) in first
    assert len(target.train_images()) == trees.TRAIN_IMAGES
    assert target.protocol["test_images_in_train"] == 0
    assert any("where the benchmark has" in note for note in test.notes)


@pytest.mark.parametrize(
    ("name", "labels"), [("city2foggy", "gtFine"), ("sim2city", "gtFine"), ("voc2comic", "comic/Annotations")]
)
def test_adaptation_needs_neither_source_nor_labels(name, labels, tmp_path):
    trees.BUILDERS[name.split("2")[1]](tmp_path)
    before = open_target(load_config(name), tmp_path).train_images()
    shutil.rmtree(tmp_path / labels)
    domain = open_target(load_config(name), tmp_path)
    assert domain.train_images() == before
    assert not domain.test().labelled
    assert ".zip" in domain.test().notes[-1]


@pytest.mark.parametrize(
    ("name", "open_side", "archive", "tree"),
    [
        ("city2foggy", open_source, "leftImg8bit_trainvaltest.zip", "leftImg8bit/"),
        ("city2foggy", open_target, "leftImg8bit_trainvaltest_foggy.zip", "leftImg8bit_foggy/"),
        ("kitti2city", open_source, "data_object_image_2.zip", "training/"),
        ("sim2city", open_source, "repro_10k_images.tgz", "VOC2012/"),
        ("voc2clipart", open_source, "VOCtrainval_11-May-2012.tar", "VOCdevkit/"),
        ("voc2clipart", open_target, "clipart.zip", "clipart/"),
        ("city2bdd", open_target, "bdd100k_det_20_labels_trainval.zip", "labels/det_20"),
    ],
)
def test_missing_data_error_names_archive_site_and_tree(name, open_side, archive, tree, tmp_path):
    with pytest.raises(LpldError, match=rf"(?s){archive}.* from http.*{tree}"):
        open_side(load_config(name), tmp_path)
    with pytest.raises(LpldError, match="LPLD_DATA"):
        open_side(load_config(name), None)


def test_pascal_voc_is_not_detected_as_sim10k(tmp_path):
    trees.write_pascal_voc(tmp_path)
    with pytest.raises(LpldError, match="Sim10k is not there"):
        open_source(load_config("sim2city"), tmp_path)


def test_archives_unpacked_into_separate_directories(tmp_path):
    trees.write_cityscapes(tmp_path / "cityscapes" / "leftImg8bit_trainvaltest")
    (tmp_path / "gtFine_trainvaltest").mkdir()
    next(tmp_path.rglob("gtFine")).rename(tmp_path / "gtFine_trainvaltest" / "gtFine")
    assert open_target(load_config("kitti2city"), tmp_path).test().labelled


def test_two_copies_are_ambiguous(tmp_path):
    for copy in "ab":
        trees.write_art(tmp_path / copy, "clipart")
    with pytest.raises(LpldError, match=r"dataset\.target=DIR"):
        open_target(load_config("voc2clipart"), tmp_path)
    assert open_target(load_config("voc2clipart", target=tmp_path / "b"), None).root == tmp_path / "b/clipart"


def test_missing_label_file_is_an_error(tmp_path):
    trees.write_art(tmp_path, "clipart")
    (tmp_path / "clipart/Annotations/201.xml").unlink()
    with pytest.raises(LpldError, match=r"201\.jpg: its label file is missing"):
        open_target(load_config("voc2clipart"), tmp_path).test()


@pytest.mark.parametrize(("fog", "count"), [(0.02, 2), (0.005, 2), ("all", 6)])
def test_fog_level_selects_images(fog, count, data_root):
    domain = open_target(load_config("city2foggy", fog=fog), data_root)
    actual = [sample.name for sample in domain.test().samples]
    assert len(actual) == count
    assert fog == "all" or all(name.endswith(f"_{fog}.png") for name in actual)
    assert domain.protocol["fog"] == str(fog)


@pytest.mark.parametrize(
    ("groups", "crowds"), [("object", [False] * 3), ("crowd", [True, False, False]), ("skip", [False] * 2)]
)
def test_cityscapes_groups_option(groups, crowds, data_root):
    domain = open_target(load_config("city2foggy", groups=groups), data_root)
    assert domain.test().samples[0].labels.crowd.tolist() == crowds
    assert domain.protocol["groups"] == groups
    assert any(note.startswith("groups of objects, skipped: 2") for note in domain.test().notes) == (
        groups == "skip"
    )


def test_split_all_joins_train_and_test_without_extra(data_root):
    domain = open_target(load_config("voc2watercolor", split="all"), data_root)
    assert len(domain.train_images()) == len(domain.test().samples) == 6
    assert domain.protocol["test_is_train"]


@pytest.mark.parametrize(("time_of_day", "count"), [("night", 1), ("all", 5)])
def test_time_of_day_selects_images(time_of_day, count, data_root):
    domain = open_target(load_config("city2bdd", time_of_day=time_of_day), data_root)
    assert len(domain.train_images()) == count
    assert domain.protocol["time_of_day"] == time_of_day


def test_class_map_applies_after_benchmark_synonyms(data_root):
    test = open_target(load_config("city2bdd", class_map={"Person": "human"}), data_root).test()
    assert [item[0] for item in get_objects(test)["val0-day.jpg"]] == ["human", "car"]


def test_source_is_scored_on_voc_2007_test_if_present(tmp_path):
    trees.write_pascal_voc(tmp_path)
    assert open_source(load_config("voc2clipart"), tmp_path).protocol["test_is_train"]
    write_voc(tmp_path / "VOCdevkit/VOC2007", {"test": {"000900": [("cat", 1, 1, 9, 9)]}})
    assert list(get_objects(open_source(load_config("voc2clipart"), tmp_path).test())) == ["000900.jpg"]


def test_converted_cityscapes_matches_official_boxes(tmp_path, data_root):
    trees.write_converted_cityscapes(tmp_path / "foggy")
    trees.write_converted_cityscapes(tmp_path / "cityscape")
    for name, prefix in (("city2foggy", "target_lindau"), ("kitti2city", "source_lindau")):
        converted, official = (open_target(load_config(name), root) for root in (tmp_path, data_root))
        assert converted.protocol["layout"] == "converted to VOC"
        assert all(sample.name.startswith(prefix) for sample in converted.test().samples)
        expected = list(map(sorted, get_objects(official.test()).values()))
        assert list(map(sorted, get_objects(converted.test()).values())) == expected
    with pytest.raises(LpldError, match=r"no images at fog level 0\.01"):
        open_target(load_config("city2foggy", fog=0.01), tmp_path).test()


def test_converted_cityscapes_excludes_test_images_from_training(tmp_path):
    lists = trees.write_converted_cityscapes(tmp_path) / "ImageSets" / "Main"
    leaky = [line for name in ("train_s.txt", "test_s.txt") for line in (lists / name).read_text().split()]
    write_list(lists / "train_s.txt", leaky)
    domain = open_target(load_config("sim2city"), tmp_path)
    assert len(domain.train_images()) == trees.TRAIN_IMAGES
    assert "not trained on: 2" in domain.test().notes[0]


def test_mask_scans_are_cached_until_the_mask_changes(tmp_path, monkeypatch):
    trees.write_cityscapes(tmp_path)
    scans = []
    find_instances = cityscapes._find_instances
    monkeypatch.setattr(cityscapes, "_find_instances", lambda mask: scans.append(1) or find_instances(mask))
    files = sorted(tmp_path.rglob("*"))

    def read_objects():
        return list(get_objects(open_target(load_config("sim2city"), tmp_path).test()).values())

    assert read_objects() == read_objects()
    assert len(scans) == trees.TEST_IMAGES
    write_mask(min(tmp_path.glob("gtFine/val/*/*Ids.png")), [("car", 1, 2, 3, 4), ("caravan", 9, 9, 20, 20)])
    assert read_objects()[0] == [("car", 1, 2, 3, 4)]
    assert len(scans) == trees.TEST_IMAGES + 1
    assert sorted(tmp_path.rglob("*")) == files  # so a read-only directory works


@pytest.mark.parametrize("source", [".", "VOCdevkit", "VOCdevkit/VOC2012"])
def test_voc_2012_alone_is_used_and_recorded(source, tmp_path):
    trees.write_pascal_voc(tmp_path)
    assert "voc2007" not in open_source(load_config("voc2clipart"), tmp_path).protocol
    shutil.rmtree(tmp_path / "VOCdevkit/VOC2007")
    domain = open_source(load_config("voc2clipart", source=tmp_path / source), None)
    assert list(get_objects(domain.train())) == ["2008_000000.jpg", "2008_000001.jpg"]
    assert domain.protocol.items() >= {"train_split": "2012 trainval", "voc2007": "missing"}.items()
    assert domain.train().notes[0].startswith("VOC 2007 is missing")


@pytest.mark.parametrize(
    ("image_directory", "label_pattern"),
    [
        ("bdd100k/images/100k", "release/bdd100k/labels/bdd100k_labels_images_{split}.json"),
        ("bdd100k/images/100k", "bdd100k/labels/100k/{split}/{stem}.json"),
        ("bdd100k_images_100k/100k", "bdd100k_labels/100k/{split}/{stem}.json"),
        ("100k", "100k/{split}/{stem}.json"),
    ],
)
def test_bdd100k_2018_labels_match_the_2020_layout(image_directory, label_pattern, tmp_path, data_root):
    shutil.copytree(data_root / "bdd100k/images/100k", tmp_path / image_directory)
    for split in ("train", "val"):
        text = (data_root / f"bdd100k/labels/det_20/det_{split}.json").read_text()
        frames = json.loads(text.replace("pedestrian", "person"))
        if "{stem}" not in label_pattern:
            write_json(tmp_path / label_pattern.format(split=split), frames)
            continue
        for frame in frames:
            stem = frame["name"].removesuffix(".jpg")
            content = {
                "name": stem,
                "frames": [{"objects": frame["labels"]}],
                "attributes": frame["attributes"],
            }
            write_json(tmp_path / label_pattern.format(split=split, stem=stem), content)
    actual = open_target(load_config("city2bdd"), tmp_path)
    expected = open_target(load_config("city2bdd"), data_root)
    assert get_objects(actual.test()) == get_objects(expected.test())
    assert len(actual.train_images()) == trees.TRAIN_IMAGES
    assert (actual.protocol["label_release"], expected.protocol["label_release"]) == ("2018", "2020")

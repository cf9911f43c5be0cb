from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from lpld.data import demo
from lpld.data.demo import fog as fog_model
from lpld.data.demo import scene as scene_module
from lpld.data.demo.background import draw_background
from lpld.data.demo.objects import CLASSES
from lpld.utils.errors import LpldError


@pytest.fixture
def tiny_demo(tmp_path, monkeypatch):
    monkeypatch.setenv("LPLD_CACHE", str(tmp_path))
    monkeypatch.setattr(demo, "SOURCE_IMAGES", (2, 1))
    monkeypatch.setattr(demo, "TARGET_IMAGES", (2, 1))


def read_files(directory, pattern="*.*"):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob(pattern)}


def test_scenes_have_imbalanced_classes_and_varied_sizes():
    scenes = [scene_module.draw_scene(Random(seed)) for seed in range(60)]
    assert {len(scene.objects) for scene in scenes} == set(range(3, 9))
    counts = Counter(name for scene in scenes for name, _ in scene.objects)
    assert set(counts) == set(CLASSES)
    assert counts["car"] > counts["person"] > 3 * counts["bus"]
    boxes = np.array([box for scene in scenes for _, box in scene.objects])
    assert boxes.min() >= 0 and (boxes[:, 2:] <= (256, 128)).all()
    sides = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    assert 12 <= sides.min() < 20 and 60 < sides.max() <= 72


def test_boxes_are_tight(monkeypatch):
    """An object is nearer than the background, so the depth map shows its outline."""
    monkeypatch.setattr(scene_module, "MAX_OCCLUSION", 0)
    for seed in range(5):
        scene = scene_module.draw_scene(Random(seed))
        empty = draw_background(Random(seed))
        changed = np.asarray(scene.depth) != np.asarray(empty.depth.reduce(3))
        for _, (x1, y1, x2, y2) in scene.objects:
            inside = changed[y1:y2, x1:x2]
            assert all(edge.any() for edge in (inside[0], inside[-2:], inside[:, 0], inside[:, -1]))


def test_voc_boxes_are_one_based(tmp_path):
    demo.write_scenes(tmp_path, train=1, test=0, fog=False, seed=3)
    assert (tmp_path / "ImageSets/Main/train.txt").read_text() == "train_0000\n"
    written = ElementTree.parse(tmp_path / "Annotations/train_0000.xml").iter("bndbox")
    drawn = scene_module.draw_scene(Random("3/train_0000")).objects
    assert [[int(edge.text) for edge in box] for box in written] == [
        [x1 + 1, y1 + 1, x2, y2] for _, (x1, y1, x2, y2) in drawn
    ]


def test_seed_determines_scenes_and_fog_keeps_labels(tmp_path):
    first, repeated, foggy, other = (
        demo.write_scenes(tmp_path / str(index), train=1, test=1, fog=fog, seed=seed)
        for index, (fog, seed) in enumerate([(False, 0), (False, 0), (True, 0), (False, 1)])
    )
    assert read_files(first) == read_files(repeated)
    assert read_files(first, "*.xml") == read_files(foggy, "*.xml")
    assert (
        len(
            {
                image
                for directory in (first, foggy, other)
                for image in read_files(directory, "*.jpg").values()
            }
        )
        == 6
    )


def test_fog_opacity_increases_with_depth():
    depth = Image.fromarray(np.repeat(np.float32([[0], [8], [24], [90]]), 200, axis=1))
    black = scene_module.Scene(Image.new("RGB", depth.size), depth, [])
    zero_depth, near, far, sky = np.asarray(fog_model.add_fog(black, Random(0))).mean(axis=(1, 2))
    assert zero_depth < 3 < near < far < sky
    assert sky > 180


@pytest.mark.usefixtures("tiny_demo")
def test_demo_is_cached_until_its_parameters_change(monkeypatch):
    drawn = []
    monkeypatch.setattr(demo, "draw_scene", lambda rng: drawn.append(1) or scene_module.draw_scene(rng))
    with ThreadPoolExecutor(3) as pool:
        ((source, target),) = set(pool.map(lambda _: demo.get_demo_directories(), range(3)))
    assert len(drawn) == 6
    assert read_files(source, "*.xml") != read_files(target, "*.xml")
    monkeypatch.setattr(fog_model, "FOG_DENSITY", 2 * fog_model.FOG_DENSITY)
    assert demo.get_demo_directories()[0] == source
    assert demo.get_demo_directories()[1] != target


@pytest.mark.usefixtures("tiny_demo")
def test_interrupted_generation_is_not_reused(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(LpldError, match=r"No space.*LPLD_CACHE"):
        patch.setattr(fog_model, "add_fog", raise_disk_full)
        demo.get_demo_directories()
    assert [len(read_files(directory, "*.jpg")) for directory in demo.get_demo_directories()] == [3, 3]

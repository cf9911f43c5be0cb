from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from lpld.config.components import AugmentationConfig
from lpld.data.sample import Labels, Sample
from lpld.data.sampler import ResumableBatchSampler, SampleIndex
from lpld.data.transforms import build_augmentation
from lpld.data.views import LabelledViewDataset, PairedViewDataset
from lpld.resizing import ShortestEdgeResize

UNIFORM_VIEW = torch.tensor([200, 90, 40], dtype=torch.uint8)[:, None, None].repeat(1, 48, 64)


def find_white_box(view):
    y, x = (view[0] > 127).nonzero().T
    return torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]).float()


@pytest.fixture
def white_box_image(tmp_path):
    image = Image.new("RGB", (192, 128))
    image.paste("white", (20, 30, 70, 100))
    image.save(tmp_path / "a.png")
    return tmp_path / "a.png"


@pytest.mark.parametrize(
    ("size", "expected"), [((1024, 2048), (600, 1200)), ((375, 1242), (402, 1333)), ((500, 333), (901, 600))]
)
def test_shortest_edge_resize(size, expected):
    assert ShortestEdgeResize(600, 1333).compute_size(*size) == expected


def test_strong_augmentation_probabilities_and_noise():
    augmentation = build_augmentation(AugmentationConfig())
    views = [augmentation(UNIFORM_VIEW, np.random.default_rng(seed)) for seed in range(400)]
    assert all(view.shape == UNIFORM_VIEW.shape and view.dtype == torch.uint8 for view in views)
    assert (UNIFORM_VIEW[0] == 200).all()

    colors = [view.flatten(1).mode(1).values for view in views]
    gray_fraction = np.mean([len(color.unique()) == 1 for color in colors])
    unchanged_fraction = np.mean([color.equal(UNIFORM_VIEW[:, 0, 0]) for color in colors])
    erased_fraction = np.mean([len(view.unique()) > 3 for view in views])
    assert gray_fraction == pytest.approx(0.2, abs=0.05)
    assert unchanged_fraction == pytest.approx(0.2 * 0.8, abs=0.05)
    assert erased_fraction == pytest.approx(1 - 0.3 * 0.5 * 0.7, abs=0.05)

    noise = torch.cat(
        [view[0][(view != color[:, None, None]).any(0)] for view, color in zip(views, colors, strict=True)]
    )
    assert (noise.min(), noise.max()) == (0, 255)
    assert noise.float().mean() == pytest.approx(127.5, abs=2)


def test_uniform_image_stays_uniform_without_erasing():
    augmentation = build_augmentation(AugmentationConfig(), erase=False)
    for seed in range(10):
        assert len(augmentation(UNIFORM_VIEW, np.random.default_rng(seed))[0].unique()) == 1


def test_pseudo_labels_follow_strong_view_geometry(white_box_image):
    identity = build_augmentation(AugmentationConfig(target=None))
    dataset = PairedViewDataset([white_box_image], ShortestEdgeResize(128, 256), identity, 0, (0.8, 1.25))
    pairs = [dataset(SampleIndex(epoch, 0)) for epoch in range(8)]
    assert {pair.flipped for pair in pairs} == {False, True}
    assert len({pair.strong.shape for pair in pairs}) > 4
    for pair in pairs:
        assert_close(
            pair.map_to_strong_view(find_white_box(pair.weak)), find_white_box(pair.strong), rtol=0, atol=1
        )


def test_labels_follow_flips_and_scales(white_box_image):
    boxes = np.array([[20, 30, 70, 100], [100, 60, 150, 90]], np.float32)
    labels = Labels(boxes, np.array([1, 0]), difficult=np.array([True, False]), crowd=np.array([False, True]))
    dataset = LabelledViewDataset(
        [Sample(white_box_image, "a.png", (192, 128), labels)], ShortestEdgeResize(64, 256), 0, 0.3
    )
    is_on_left = set()
    for epoch in range(8):
        view, targets = dataset(SampleIndex(epoch, 0))
        assert_close(targets.boxes[0], find_white_box(view), rtol=0, atol=1)
        assert (targets.classes.tolist(), len(targets.ignored)) == ([1], 1)
        is_on_left.add(bool(targets.boxes[0, 0] < view.shape[2] / 2))
    assert is_on_left == {True, False}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    image_count=st.integers(1, 30),
    batch_size=st.integers(1, 4),
    world_size=st.integers(1, 3),
    accumulated=st.integers(1, 3),
    start=st.integers(0, 20),
)
def test_sampler_covers_every_image_and_resumes(image_count, batch_size, world_size, accumulated, start):
    sampler = ResumableBatchSampler(
        image_count, batch_size, world_size, seed=1, epochs=2, accumulated_batches=accumulated
    )
    per_rank = [list(sampler.iterate_steps(0, rank)) for rank in range(world_size)]
    counts = Counter(index for steps in per_rank for step in steps for index in step)
    assert set(counts) == {SampleIndex(epoch, image) for epoch in range(2) for image in range(image_count)}
    assert counts.total() <= 2 * (image_count + world_size - 1)
    assert all(len(steps) == sampler.step_count and all(steps) for steps in per_rank)
    assert list(sampler.iterate_steps(start, world_size - 1)) == per_rank[-1][start:]


def test_sampler_reshuffles_each_epoch():
    first, second = ResumableBatchSampler(20, 20, 1, 0, epochs=2).iterate_steps(0, 0)
    assert [index.image for index in first] != [index.image for index in second]

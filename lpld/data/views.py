"""The training datasets: two views of an image without labels, or one view with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lpld.box_ops import clip_boxes, flip_boxes, is_larger_than, rescale_boxes, scale_boxes
from lpld.data.images import load_image
from lpld.data.sample import Sample
from lpld.data.sampler import RandomStream, SampleIndex, create_rng
from lpld.data.transforms import Augmentation
from lpld.resizing import Resize
from lpld.structures import Targets, get_image_size


class ViewPair(NamedTuple):
    """An image as adaptation sees it. The type has no field for labels."""

    weak: Tensor
    strong: Tensor
    flipped: bool = False

    def map_to_strong_view(self, boxes: Tensor, clip: bool = False) -> Tensor:
        """Map boxes (..., 4) from the weak view's frame to the strong view's."""
        strong_size = get_image_size(self.strong)
        if self.strong.shape != self.weak.shape:
            boxes = scale_boxes(boxes, get_image_size(self.weak), strong_size)
            boxes = clip_boxes(boxes, strong_size) if clip else boxes
        return flip_boxes(boxes, strong_size[1]) if self.flipped else boxes


class LabelledView(NamedTuple):
    image: Tensor
    targets: Targets


@dataclass(frozen=True)
class PairedViewDataset:
    paths: Sequence[Path]
    resize: Resize
    augmentation: Augmentation
    seed: int
    scale_range: tuple[float, float] | None = None  # if set, the strong view is also scaled and flipped
    intensity_range: tuple[float, float] | None = None

    def __call__(self, index: SampleIndex) -> ViewPair:
        image = load_image(self.paths[index.image], intensity_range=self.intensity_range)
        rng = create_rng(self.seed, RandomStream.AUGMENTATION, *index)
        weak = strong = self.resize(image)
        flipped = False
        if self.scale_range is not None:
            strong = self.resize(image, math.exp(rng.uniform(*np.log(self.scale_range))))
            flipped = rng.random() < 0.5
            strong = strong.flip(2) if flipped else strong
        if strong.is_floating_point():
            strong = strong.round().byte()
        return ViewPair(weak, self.augmentation(strong, rng), flipped)


@dataclass(frozen=True)
class LabelledViewDataset:
    """Scaled, and flipped with probability 0.5. Difficult objects are trained on, and crowds are ignored."""

    samples: Sequence[Sample]
    resize: Resize
    seed: int
    scale_jitter: float
    intensity_range: tuple[float, float] | None = None

    def __call__(self, index: SampleIndex) -> LabelledView:
        sample = self.samples[index.image]
        labels = sample.labels
        assert labels is not None
        rng = create_rng(self.seed, RandomStream.AUGMENTATION, *index)
        original = load_image(sample.path, sample.upright, self.intensity_range)
        image = self.resize(original, (1 + self.scale_jitter) ** rng.uniform(-1, 1))
        width, height = sample.size
        boxes = rescale_boxes(torch.tensor(labels.boxes), (height, width), get_image_size(image))
        if rng.random() < 0.5:
            image = image.flip(2)
            boxes = flip_boxes(boxes, image.shape[2])
        is_crowd = torch.tensor(labels.crowd)
        is_object = ~is_crowd & is_larger_than(boxes, 1e-3)
        targets = Targets(boxes[is_object], torch.tensor(labels.classes)[is_object], boxes[is_crowd])
        return LabelledView(image, targets)

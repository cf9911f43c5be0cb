"""The strong view's augmentation. It changes pixel values and leaves the geometry unchanged."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torchvision.transforms.v2.functional as TF
from PIL import Image, ImageFilter
from torch import Tensor
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

from lpld.config.components import (
    STRONG_AUGMENTATION,
    AugmentationConfig,
    ErasingConfig,
    StrongAugmentationConfig,
)
from lpld.resizing import convert_to_tensor
from lpld.structures import get_image_size
from lpld.utils.errors import LpldError
from lpld.utils.instantiate import instantiate_target

Augmentation = Callable[[Tensor, np.random.Generator], Tensor]  # RGB (3, H, W) uint8, in and out

ERASING_ATTEMPTS = 10


def build_augmentation(config: AugmentationConfig, erase: bool = True) -> Augmentation:
    if config.target == STRONG_AUGMENTATION:
        return StrongAugmentation(**config.arguments | ({} if erase else {"erasings": ()}))
    if config.target is None:
        return SeededTransform(v2.Identity())
    return SeededTransform(instantiate_target("augmentation", config.target, config.arguments))


class StrongAugmentation:
    """The paper's color jitter, grayscale, blur and erasing. Arguments: `StrongAugmentationConfig`."""

    def __init__(self, **arguments: Any) -> None:
        self.config = StrongAugmentationConfig(**arguments)

    def __call__(self, view: Tensor, rng: np.random.Generator) -> Tensor:
        config = self.config
        image = Image.fromarray(view.permute(1, 2, 0).numpy())
        if rng.random() < config.jitter_probability:
            image = self._jitter_colors(image, rng)
        if rng.random() < config.grayscale_probability:
            image = image.convert("L")
        if rng.random() < config.blur_probability:
            image = image.filter(ImageFilter.GaussianBlur(rng.uniform(*config.blur_sigma)))
        view = convert_to_tensor(image.convert("RGB"))
        for erasing in config.erasings:
            if rng.random() < erasing.probability:
                _erase_rectangle(view, erasing, rng)
        return view

    def _jitter_colors(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        adjustments = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
        for index in rng.permutation(len(adjustments)):
            if adjustments[index] is TF.adjust_hue:
                factor = rng.uniform(-self.config.hue_jitter, self.config.hue_jitter)
            else:
                factor = rng.uniform(1 - self.config.jitter, 1 + self.config.jitter)
            image = adjustments[index](image, factor)
        return image


def _erase_rectangle(view: Tensor, config: ErasingConfig, rng: np.random.Generator) -> None:
    """Fill a rectangle with uniform noise. `v2.RandomErasing` would fill a uint8 image with near-black."""
    image_height, image_width = get_image_size(view)
    for _ in range(ERASING_ATTEMPTS):
        area = image_height * image_width * rng.uniform(*config.scale)
        ratio = math.exp(rng.uniform(*np.log(config.ratio)))
        height = round(math.sqrt(area * ratio))
        width = round(math.sqrt(area / ratio))
        if height < image_height and width < image_width:
            top = rng.integers(image_height - height + 1)
            left = rng.integers(image_width - width + 1)
            noise = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
            view[:, top : top + height, left : left + width] = torch.from_numpy(noise).permute(2, 0, 1)
            return


@dataclass(frozen=True)
class SeededTransform:
    """A transform that draws from torch's global RNG, seeded per image so that a run resumes exactly."""

    transform: Callable[..., Any]

    def __call__(self, view: Tensor, rng: np.random.Generator) -> Tensor:
        probe = BoundingBoxes([[0.0, 1, 5, 7]], format="XYXY", canvas_size=get_image_size(view))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            if isinstance(self.transform, v2.Transform):
                result, boxes = self.transform(view.clone(), probe.clone())
            else:
                result, boxes = self.transform(view.clone()), probe
        if result.shape != view.shape or result.dtype != torch.uint8 or not boxes.equal(probe):
            raise LpldError(
                "augmentation: the transform must return a uint8 image with unchanged geometry, since the "
                "pseudo labels do not follow it. For flips and scales use method.vary_geometry=true."
            )
        return result

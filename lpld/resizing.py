"""Resizing of an image to a detector's input size. It runs in loader processes, apart from the detector."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lpld.structures import ImageSize

MIN_SIDE = 16  # one cell of the coarsest unpadded feature map


class Resize(Protocol):
    """Maps the whole image onto the whole result. Padding and normalization belong to the detector."""

    @property
    def short_side(self) -> int: ...

    def __call__(self, image: Image.Image, scale: float = 1) -> Tensor:
        """RGB (3, H, W) on 0–255, uint8 or fp32. `scale` multiplies the size, for augmentation."""


def convert_to_tensor(image: Image.Image) -> Tensor:
    """RGB (3, H, W) uint8, channels-last in memory."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


@dataclass(frozen=True)
class ShortestEdgeResize:
    """Bilinear. `pillow` antialiases and rounds, as in Detectron2; `tensor` does not, as in torchvision."""

    short_side: int
    max_side: int
    backend: Literal["pillow", "tensor"] = "pillow"

    def compute_size(self, height: int, width: int, scale: float = 1) -> ImageSize:
        factor = min(round(self.short_side * scale) / min(height, width), self.max_side / max(height, width))
        rounding = 0.5 if self.backend == "pillow" else 0
        return max(MIN_SIDE, int(height * factor + rounding)), max(MIN_SIDE, int(width * factor + rounding))

    def __call__(self, image: Image.Image, scale: float = 1) -> Tensor:
        height, width = self.compute_size(image.height, image.width, scale)
        if self.backend == "pillow":
            return convert_to_tensor(image.resize((width, height), Image.Resampling.BILINEAR))
        return F.interpolate(convert_to_tensor(image)[None].float(), (height, width), mode="bilinear")[0]

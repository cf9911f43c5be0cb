"""Ultralytics' letterbox, split into the resize in the loader and the padding in the detector."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

PADDING_VALUE = 114


@dataclass(frozen=True)
class LetterboxResize:
    """Fits the image into a square, with OpenCV's bilinear interpolation."""

    short_side: int  # of the square: Ultralytics' imgsz

    def __call__(self, image: Image.Image, scale: float = 1) -> Tensor:
        factor = round(self.short_side * scale) / max(image.size)
        size = [max(1, round(side * factor)) for side in image.size]
        resized = cv2.resize(np.asarray(image), size, interpolation=cv2.INTER_LINEAR)
        return torch.from_numpy(resized).permute(2, 0, 1)


def pad_images(images: Sequence[Tensor], stride: int) -> tuple[Tensor, list[tuple[int, int]]]:
    """A batch (B, 3, H, W) on 0–1, and the (left, top) offset of each image in it.

    Each image is centred in the smallest rectangle whose sides are multiples of `stride`.
    """
    padded_images = []
    offsets = []
    for image in images:
        vertical, horizontal = ((side + stride - 1) // stride * stride - side for side in image.shape[1:])
        left = horizontal // 2
        top = vertical // 2
        padding = (left, horizontal - left, top, vertical - top)
        padded_images.append(F.pad(image.float(), padding, value=PADDING_VALUE))
        offsets.append((left, top))
    if len(images) > 1:
        height = max(image.shape[1] for image in padded_images)
        width = max(image.shape[2] for image in padded_images)
        padded_images = [
            F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1]), value=PADDING_VALUE)
            for image in padded_images
        ]
    return torch.stack(padded_images) / 255, offsets

"""Resizing by the checkpoint's image processor, and the normalization and padding that it specifies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

SizeDict = dict[str, int]  # the processors' format, e.g. {"shortest_edge": 800, "longest_edge": 1333}


def get_size_dict(size: Any) -> SizeDict:
    """A processor's `size` or `pad_size` without its unset keys."""
    return {key: value for key, value in dict(size or {}).items() if value is not None}


def scale_size(size: Mapping[str, int], factor: float, multiple: int) -> SizeDict:
    return {key: max(1, round(value * factor / multiple)) * multiple for key, value in size.items()}


@dataclass(frozen=True)
class ProcessorResize:
    """Implements `lpld.resizing.Resize`."""

    processor: Any
    size_multiple: int  # of a scaled size
    min_short_side: int  # below it, the encoder has fewer positions than the decoder selects as queries

    @property
    def short_side(self) -> int:
        return min(get_size_dict(self.processor.size).values())

    def __call__(self, image: Image.Image, scale: float = 1) -> Tensor:
        size = get_size_dict(self.processor.size)
        scale = max(scale, min(1, self.min_short_side / self.short_side))
        if get_pad_size(self.processor):
            scale = min(scale, 1)  # the result must fit into `pad_size`
        if scale != 1:
            size = scale_size(size, scale, self.size_multiple)
        # `rescale_factor=1` keeps the range. Disabling the step would make RF-DETR resize in uint8.
        batch = self.processor(
            images=image, size=size, do_rescale=True, rescale_factor=1.0, do_normalize=False, do_pad=False
        )
        return batch["pixel_values"][0].float()


def get_pad_size(processor: Any) -> SizeDict:
    """The fixed size to which `processor` pads every image; empty if there is none."""
    return get_size_dict(processor.pad_size) if processor.do_pad else {}


def normalize_and_pad(images: Tensor, processor: Any) -> tuple[Tensor, Tensor]:
    """`pixel_values` (B, 3, H', W') and `pixel_mask` (B, H', W') for resized images (B, 3, H, W) on 0–255."""
    pixel_values = images.float() * (processor.rescale_factor if processor.do_rescale else 1)
    if processor.do_normalize:
        statistics = torch.tensor([processor.image_mean, processor.image_std])
        mean, std = statistics.to(images.device, non_blocking=True).reshape(2, -1, 1, 1)
        pixel_values = (pixel_values - mean) / std
    pixel_mask = torch.ones_like(pixel_values[:, 0], dtype=torch.long)
    if pad_size := get_pad_size(processor):
        padding = (0, pad_size["width"] - images.shape[3], 0, pad_size["height"] - images.shape[2])
        return F.pad(pixel_values, padding), F.pad(pixel_mask, padding)
    return pixel_values, pixel_mask

"""Intermediate results of Faster R-CNN."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lpld.structures import ImageSize


class ImageBatch(NamedTuple):
    """Normalized images, padded at the bottom and right to a common size."""

    pixels: Tensor  # (N, 3, H, W)
    image_sizes: Sequence[ImageSize]  # without padding


class Features(NamedTuple):
    """The backbone's outputs for a batch."""

    rpn_maps: Sequence[Tensor]  # one per RPN level, finest first
    roi_maps: Sequence[Tensor]  # the box head's inputs
    middle_map: Tensor  # the output of `BackboneConfig.middle_stage`
    image_sizes: Sequence[ImageSize]  # without padding
    padded_size: ImageSize


class RoiPredictions(NamedTuple):
    """The box head's outputs for R RoIs, in fp32."""

    boxes: Tensor  # (R, 4)
    embeddings: Tensor  # (R, D)
    logits: Tensor  # (R, K + 1)
    deltas: Tensor  # (R, K, 4)

    def select(self, rows: slice) -> "RoiPredictions":
        return RoiPredictions(*(column[rows] for column in self))

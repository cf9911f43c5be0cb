"""RoIAlign over one feature map or a feature pyramid."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import roi_align

from lpld.box_ops import box_area

# A box of CANONICAL_SIZE pixels per side is pooled from the level with CANONICAL_STRIDE.
CANONICAL_SIZE = 224
CANONICAL_STRIDE = 16


def convert_to_rois(boxes: Sequence[Tensor]) -> Tensor:
    """Concatenate each image's boxes to rows (R, 5) of image index, x1, y1, x2, y2."""
    image_indices = [torch.full_like(image_boxes[:, :1], index) for index, image_boxes in enumerate(boxes)]
    return torch.cat([torch.cat(image_indices), torch.cat(list(boxes))], 1)


class RoiPooler(nn.Module):
    def __init__(self, strides: Sequence[int], output_size: int, sampling_ratio: int, aligned: bool) -> None:
        super().__init__()
        self.strides = strides
        self.output_size = output_size
        self.sampling_ratio = sampling_ratio  # 0: one sample per cell that a bin spans
        self.aligned = aligned

    def forward(self, feature_maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        """The features (R, C, P, P) of the boxes of all images, in order."""
        rois = convert_to_rois(boxes)
        if len(feature_maps) == 1:
            return self._pool_level(feature_maps, 0, rois)
        levels = self._assign_levels(rois[:, 1:])
        indices = [(levels == level).nonzero()[:, 0] for level in range(len(feature_maps))]
        pooled = [self._pool_level(feature_maps, level, rois[rows]) for level, rows in enumerate(indices)]
        return torch.cat(pooled)[torch.cat(indices).argsort()]

    def _assign_levels(self, boxes: Tensor) -> Tensor:
        ideal_stride = box_area(boxes).sqrt() * (CANONICAL_STRIDE / CANONICAL_SIZE)
        levels = torch.zeros_like(ideal_stride, dtype=torch.long)
        for stride in self.strides[1:]:
            levels = levels + (ideal_stride >= stride).long()
        return levels

    def _pool_level(self, feature_maps: Sequence[Tensor], level: int, rois: Tensor) -> Tensor:
        x = feature_maps[level]
        scale = 1 / self.strides[level]
        return roi_align(x.float(), rois, self.output_size, scale, self.sampling_ratio, self.aligned).to(
            x.dtype
        )

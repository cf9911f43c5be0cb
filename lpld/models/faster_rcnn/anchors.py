"""Anchor boxes, in the order of the RPN's outputs: level, row, column, size, aspect ratio."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lpld.config.architecture import RpnConfig
from lpld.structures import ImageSize


class AnchorGenerator(nn.Module):
    cell_anchors: Tensor  # (levels, anchors per cell, 4), centered on the origin

    def __init__(self, config: RpnConfig, strides: Sequence[int]) -> None:
        super().__init__()
        self.config = config
        self.strides = strides
        anchors = torch.tensor([self._compute_cell_anchors(sizes) for sizes in config.anchor_sizes])
        if config.whole_pixel_anchors:
            anchors = anchors.round()
        self.register_buffer("cell_anchors", anchors, persistent=False)

    def _compute_cell_anchors(self, sizes: Sequence[float]) -> list[list[float]]:
        anchors = []
        for size in sizes:
            for ratio in self.config.anchor_ratios:
                width = size / math.sqrt(ratio)
                height = size * math.sqrt(ratio)
                anchors.append([-width / 2, -height / 2, width / 2, height / 2])
        return anchors

    def _compute_centers(self, cell_count: int, pixel_count: int, stride: int) -> Tensor:
        if self.config.whole_pixel_anchors:
            stride = pixel_count // cell_count
        cells = torch.arange(cell_count, dtype=torch.float32, device=self.cell_anchors.device)
        return (cells + self.config.anchor_offset) * stride

    def forward(self, feature_maps: Sequence[Tensor], padded_size: ImageSize) -> list[Tensor]:
        """The anchors (A, 4) of each feature map."""
        anchors = []
        for level, (feature_map, stride) in enumerate(zip(feature_maps, self.strides, strict=True)):
            rows = self._compute_centers(feature_map.shape[2], padded_size[0], stride)
            columns = self._compute_centers(feature_map.shape[3], padded_size[1], stride)
            y, x = torch.meshgrid(rows, columns, indexing="ij")
            centers = torch.stack([x, y, x, y], -1).reshape(-1, 1, 4)
            anchors.append((centers + self.cell_anchors[level]).reshape(-1, 4))
        return anchors

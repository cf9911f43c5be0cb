"""RoIAlign without data-dependent shapes: a dense matrix product for one small map, else torchvision's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lpld.models.faster_rcnn.pooling import convert_to_rois
from lpld.models.optimizations.roi_heads import AxisBins, StridedRoiPooler, compute_linear_weights

MAX_DENSE_CELLS = 128 * 128  # the cost of the dense product grows with the size of the map
WIDTH_ALIGNMENT = 8  # for tensor cores
OUTSIDE_COORDINATE = -1e4  # an RoI here pools zeros
MAX_SAMPLES_PER_CELL = (
    4  # adaptive samples are more than half a cell apart, and a cell's support is two cells
)


class DenseRoiPooler(StridedRoiPooler):
    def forward(self, feature_maps: Sequence[Tensor], boxes: Sequence[Tensor], bin_stride: int = 1) -> Tensor:
        if len(feature_maps) > 1:
            bins = self._pool_every_level(feature_maps, boxes)[:, :, ::bin_stride, ::bin_stride]
            return bins.contiguous(memory_format=torch.channels_last)
        if feature_maps[0].shape[2:].numel() <= MAX_DENSE_CELLS:
            return self._pool_by_dense_product(feature_maps[0], boxes, bin_stride)
        return super().forward(feature_maps, boxes, bin_stride)

    def _pool_every_level(self, feature_maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        """Pool all RoIs from each level, with those of other levels moved outside the map."""
        rois = convert_to_rois(boxes)
        levels = self._assign_levels(rois[:, 1:])[:, None]
        outside = F.pad(torch.full_like(rois[:, 1:], OUTSIDE_COORDINATE), (1, 0))
        bins = self._pool_level(feature_maps, 0, rois.where(levels == 0, outside))
        for level in range(1, len(feature_maps)):
            bins = bins + self._pool_level(feature_maps, level, rois.where(levels == level, outside))
        return bins

    def _pool_by_dense_product(self, feature_map: Tensor, boxes: Sequence[Tensor], bin_stride: int) -> Tensor:
        height, width = feature_map.shape[2:]
        padding = (0, -width % WIDTH_ALIGNMENT)
        tables = F.pad(feature_map.permute(0, 2, 3, 1), (0, 0, *padding))
        bins = []
        for table, image_boxes in zip(tables, boxes, strict=False):
            x1, y1, x2, y2 = image_boxes.T / self.strides[0]
            row_weights = self._compute_cell_weights(self._compute_bins(y1, y2, bin_stride), height)
            column_weights = self._compute_cell_weights(self._compute_bins(x1, x2, bin_stride), width)
            column_weights = F.pad(column_weights, padding)
            bin_count = row_weights.shape[1]
            weights = table.new_empty(len(image_boxes), bin_count, bin_count, *table.shape[:2])
            torch.mul(row_weights[:, :, None, :, None], column_weights[:, None, :, None, :], out=weights)
            bins.append(weights.flatten(3) @ table.flatten(0, 1))
        return (torch.cat(bins) if len(bins) > 1 else bins[0]).permute(0, 3, 1, 2)

    def _compute_cell_weights(self, bins: AxisBins, cell_count: int) -> Tensor:
        """The weight (R, P, cell_count) of each cell in each bin, along one axis."""
        cells = torch.arange(cell_count, device=bins.starts.device)
        sample_indices = torch.arange(self.sampling_ratio or MAX_SAMPLES_PER_CELL, device=cells.device)
        sample_indices = sample_indices.view(-1, 1, 1, 1)
        if not self.sampling_ratio:  # start at the first sample that can reach each cell
            first = ((cells - 1 - bins.starts) / bins.sample_spacing.clamp(min=0.5) - 0.5).ceil().clamp(min=0)
            sample_indices = sample_indices + first.where(bins.sample_count > 1, 0)
        positions, sample_weights = bins.locate_samples(sample_indices, cell_count)
        return (compute_linear_weights(positions, cells) * sample_weights).sum(0)

"""RoIAlign as a sparse matrix product, which is faster than torchvision's kernel on a CPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lpld.models.faster_rcnn.pooling import convert_to_rois
from lpld.models.optimizations.pointwise import flatten_cells
from lpld.models.optimizations.roi_heads import AxisBins, StridedRoiPooler, compute_linear_weights


class SparseRoiPooler(StridedRoiPooler):
    def forward(self, feature_maps: Sequence[Tensor], boxes: Sequence[Tensor], bin_stride: int = 1) -> Tensor:
        rois = convert_to_rois(boxes)
        levels = self._assign_levels(rois[:, 1:])
        # The table has one row per cell, ordered by level, image, row and column.
        tables = [flatten_cells(feature_map) for feature_map in feature_maps]
        table = (torch.cat(tables) if len(tables) > 1 else tables[0]).float()
        map_sizes = torch.tensor([feature_map.shape[2:] for feature_map in feature_maps])
        cell_counts = map_sizes.prod(1)
        level_offsets = (cell_counts.cumsum(0) - cell_counts) * len(feature_maps[0])
        map_offsets = level_offsets[levels] + rois[:, 0].long() * cell_counts[levels]

        heights, widths = map_sizes[levels].T
        x1, y1, x2, y2 = (rois[:, 1:] / torch.tensor(self.strides)[levels, None]).T
        rows, row_weights = self._compute_taps(self._compute_bins(y1, y2, bin_stride), heights)
        columns, column_weights = self._compute_taps(self._compute_bins(x1, x2, bin_stride), widths)
        row_offsets = map_offsets[:, None, None] + rows * widths[:, None, None]
        indices = row_offsets[:, :, None, :, None] + columns[:, None, :, None, :]
        weights = (row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]).flatten(3)

        is_used = weights > 0
        tap_counts = is_used.sum(3).flatten()
        used_taps = is_used.flatten().nonzero()[:, 0]
        bins = F.embedding_bag(
            indices.flatten()[used_taps],
            table,
            offsets=tap_counts.cumsum(0) - tap_counts,
            mode="sum",
            per_sample_weights=weights.flatten()[used_taps],
        )
        return bins.view(*weights.shape[:3], table.shape[1]).permute(0, 3, 1, 2).to(feature_maps[0].dtype)

    def _compute_taps(self, bins: AxisBins, cell_counts: Tensor) -> tuple[Tensor, Tensor]:
        """The indices (R, P, taps) of the cells that each bin reads along one axis, and their weights."""
        max_sample_count = int(F.pad(bins.sample_count.flatten(), (0, 1), value=1).max())
        positions, sample_weights = bins.locate_samples(
            torch.arange(max_sample_count), cell_counts[:, None, None]
        )
        if self.sampling_ratio:
            lower = positions.floor()
            lower_weights = (lower + 1 - positions) * sample_weights
            upper_weights = (positions - lower) * sample_weights
            return torch.cat([lower, lower + 1], 2).long(), torch.cat([lower_weights, upper_weights], 2)
        # Adaptive samples are at most one cell apart, so a bin reads a short range of consecutive cells.
        cells = positions[:, :, :1].floor() + torch.arange(max_sample_count + 1)
        weights = compute_linear_weights(positions[..., None], cells[:, :, None]) * sample_weights[..., None]
        return cells.long(), weights.sum(2)

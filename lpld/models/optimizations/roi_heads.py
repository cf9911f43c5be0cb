"""RoIAlign that pools only the bins that a strided res5 reads, and the geometry of RoIAlign's samples.

A bin is a weighted sum of cells, and a cell's weight is the product of a row weight and a column weight.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lpld.models.faster_rcnn.heads import Res5Head
from lpld.models.faster_rcnn.pooling import RoiPooler
from lpld.models.optimizations.base import OptimizedModule


class AxisBins(NamedTuple):
    """The bins of R boxes along one axis, in units of feature map cells."""

    starts: Tensor  # (R, P, 1)
    sample_spacing: Tensor  # (R, 1, 1)
    sample_count: Tensor  # (R, 1, 1), per bin

    def locate_samples(self, sample_indices: Tensor, cell_count: Tensor | int) -> tuple[Tensor, Tensor]:
        """The positions of the samples at `sample_indices`, and the weight of each in its bin."""
        positions = self.starts + (sample_indices + 0.5) * self.sample_spacing
        is_used = (sample_indices < self.sample_count) & (positions >= -1) & (positions <= cell_count)
        return positions.clamp(min=0).clamp(max=cell_count - 1), is_used / self.sample_count.clamp(min=1)


def compute_linear_weights(positions: Tensor, cells: Tensor) -> Tensor:
    """The weights of `cells` in a linear interpolation at `positions`."""
    return (1 - (positions - cells).abs()).clamp(min=0)


class StridedRoiPooler(OptimizedModule, RoiPooler):
    def forward(self, feature_maps: Sequence[Tensor], boxes: Sequence[Tensor], bin_stride: int = 1) -> Tensor:
        """Every `bin_stride`-th row and column of the bins, channels-last."""
        bins = super().forward(feature_maps, boxes)[:, :, ::bin_stride, ::bin_stride]
        return bins.contiguous(memory_format=torch.channels_last)

    def _compute_bins(self, start: Tensor, end: Tensor, bin_stride: int) -> AxisBins:
        bin_size = ((end - start).clamp(min=0 if self.aligned else 1) / self.output_size)[:, None, None]
        sample_count = (
            torch.full_like(bin_size, self.sampling_ratio) if self.sampling_ratio else bin_size.ceil()
        )
        bin_indices = torch.arange(0, self.output_size, bin_stride, device=start.device)[:, None]
        origin = start - 0.5 if self.aligned else start
        starts = origin[:, None, None] + bin_indices * bin_size
        return AxisBins(starts, bin_size / sample_count.clamp(min=1), sample_count)


class StridedRes5Head(OptimizedModule, Res5Head):
    """Moves the stride of res5's two input convolutions, which are 1 × 1, into the pooler."""

    bin_stride = 1

    def prepare(self) -> None:
        block: Any = self.res5[0]
        if block.conv1.stride != (1, 1):  # the shortcut then has the same stride
            self.bin_stride = block.conv1.stride[0]
            block.conv1.stride = block.shortcut.stride = (1, 1)

    def forward(self, feature_maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        return self._average_bins(self.res5(self.pooler(feature_maps, boxes, self.bin_stride)))

    @staticmethod
    def _average_bins(x: Tensor) -> Tensor:
        # Unlike that of `mean`, this gradient is a channels-last view and is not written out for every bin.
        return x.permute(0, 2, 3, 1).sum((1, 2), dtype=torch.float32) / (x.shape[2] * x.shape[3])

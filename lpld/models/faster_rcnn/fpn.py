"""The feature pyramid network (Lin et al., 2017)."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from lpld.config.architecture import FpnConfig
from lpld.models.faster_rcnn.layers import Conv2d


class FeaturePyramid(nn.Module):
    def __init__(self, config: FpnConfig, stage_channels: Sequence[int], norm_eps: float) -> None:
        super().__init__()
        self.finest_only = config.finest_only
        eps = norm_eps if config.norm else None
        output_count = 1 if config.finest_only else len(stage_channels)
        self.lateral = nn.ModuleList(
            Conv2d(in_channels, config.channels, 1, norm_eps=eps) for in_channels in stage_channels
        )
        self.output = nn.ModuleList(
            Conv2d(config.channels, config.channels, 3, norm_eps=eps) for _ in range(output_count)
        )

    def forward(self, stage_outputs: Sequence[Tensor]) -> list[Tensor]:
        """The pyramid's levels, finest first."""
        inputs = stage_outputs[-len(self.lateral) :]
        merged = [conv(x) for conv, x in zip(self.lateral, inputs, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] += F.interpolate(merged[level + 1], size=merged[level].shape[2:], mode="nearest")
        levels = [conv(x) for conv, x in zip(self.output, merged, strict=False)]
        if not self.finest_only:
            levels.append(F.max_pool2d(levels[-1], kernel_size=1, stride=2))
        return levels

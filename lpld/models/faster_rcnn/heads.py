"""Box heads. Each maps feature maps and every image's boxes to fp32 embeddings (R, D)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lpld.config.architecture import BackboneConfig, BoxHeadConfig
from lpld.models.faster_rcnn.backbones import build_resnet_stage, get_stage_channels
from lpld.models.faster_rcnn.layers import Conv2d, FullyConnected
from lpld.models.faster_rcnn.pooling import RoiPooler


class Res5Head(nn.Module):
    """The ResNet's last stage and global average pooling."""

    def __init__(self, config: BoxHeadConfig, backbone_config: BackboneConfig, pooler: RoiPooler) -> None:
        super().__init__()
        self.embedding_width = get_stage_channels(backbone_config, 5)
        self.pooler = pooler
        self.res5 = build_resnet_stage(backbone_config, 5, config.res5_stride)

    def forward(self, feature_maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        return self.res5(self.pooler(feature_maps, boxes)).mean((2, 3), dtype=torch.float32)


class FcHead(nn.Module):
    """Optional convolutions, followed by fully connected layers."""

    def __init__(self, config: BoxHeadConfig, channels: int, norm_eps: float, pooler: RoiPooler) -> None:
        super().__init__()
        self.embedding_width = config.width
        self.pooler = pooler
        self.convs = nn.Sequential(
            *(Conv2d(channels, channels, 3, norm_eps=norm_eps, relu=True) for _ in range(config.convs))
        )
        self.fcs = nn.Sequential(
            FullyConnected(channels, config.width, config.pool_size),
            *(FullyConnected(config.width, config.width) for _ in range(config.fcs - 1)),
        )

    def forward(self, feature_maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        return self.fcs(self.convs(self.pooler(feature_maps, boxes))).float()

"""ResNet and VGG backbones. Stage n has stride 2**n."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from lpld.config.architecture import BackboneConfig
from lpld.models.faster_rcnn.layers import Conv2d

RESNET_BLOCK_COUNTS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3)}
VGG_CHANNELS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
STEM_CHANNELS = 64


def _build_shortcut(in_channels: int, out_channels: int, stride: int, norm_eps: float) -> nn.Module:
    if in_channels == out_channels:
        return nn.Identity()
    return Conv2d(in_channels, out_channels, 1, stride, norm_eps=norm_eps)


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, config: BackboneConfig) -> None:
        super().__init__()
        self.conv1 = Conv2d(in_channels, out_channels, 3, stride, norm_eps=config.norm_eps, relu=True)
        self.conv2 = Conv2d(out_channels, out_channels, 3, norm_eps=config.norm_eps, relu=True)
        self.shortcut = _build_shortcut(in_channels, out_channels, stride, config.norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(x)
        residual = self.shortcut(x)
        return self.conv2(hidden, residual)


class Bottleneck(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, config: BackboneConfig) -> None:
        super().__init__()
        width = out_channels // 4
        stride_1x1, stride_3x3 = (stride, 1) if config.stride_in_1x1 else (1, stride)
        self.conv1 = Conv2d(in_channels, width, 1, stride_1x1, norm_eps=config.norm_eps, relu=True)
        self.conv2 = Conv2d(width, width, 3, stride_3x3, norm_eps=config.norm_eps, relu=True)
        self.conv3 = Conv2d(width, out_channels, 1, norm_eps=config.norm_eps, relu=True)
        self.shortcut = _build_shortcut(in_channels, out_channels, stride, config.norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv2(self.conv1(x))
        residual = self.shortcut(x)
        return self.conv3(hidden, residual)


def get_stage_channels(config: BackboneConfig, stage: int) -> int:
    """The number of output channels of a stage."""
    if config.name == "vgg16":
        return VGG_CHANNELS[stage][-1]
    if stage == 1:
        return STEM_CHANNELS
    expansion = 1 if config.name == "resnet18" else 4
    return expansion * STEM_CHANNELS * 2 ** (stage - 2)


def build_resnet_stage(config: BackboneConfig, stage: int, stride: int) -> nn.Sequential:
    block_class = BasicBlock if config.name == "resnet18" else Bottleneck
    channels = get_stage_channels(config, stage)
    blocks = [block_class(get_stage_channels(config, stage - 1), channels, stride, config)]
    for _ in range(RESNET_BLOCK_COUNTS[config.name][stage - 2] - 1):
        blocks.append(block_class(channels, channels, 1, config))
    return nn.Sequential(*blocks)


class ResNet(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.stem = Conv2d(3, STEM_CHANNELS, 7, 2, norm_eps=config.norm_eps)
        self.stages = nn.ModuleDict()
        for stage in range(2, config.last_stage + 1):
            self.stages[f"res{stage}"] = build_resnet_stage(config, stage, stride=1 if stage == 2 else 2)
        for module in [self.stem, *self.stages.values()][: config.frozen_stages]:
            module.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """The outputs of stages 2 and up."""
        x = F.max_pool2d(self.stem(images), 3, 2, 1).relu_()  # ReLU commutes with max pooling
        outputs = []
        for stage in self.stages.values():
            x = stage(x)
            outputs.append(x)
        return outputs


class Vgg(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList()
        in_channels = 3
        for block_channels in VGG_CHANNELS:
            convs = [Conv2d(*channels, 3, relu=True) for channels in pairwise((in_channels, *block_channels))]
            self.blocks.append(nn.Sequential(*convs))
            in_channels = block_channels[-1]
        self.blocks[: config.frozen_stages].requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """The output of conv5_3."""
        x = self.blocks[0](images)
        for block in self.blocks[1:]:
            x = block(F.max_pool2d(x, 2))
        return [x]

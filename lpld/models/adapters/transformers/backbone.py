"""The strides of a backbone's layers and outputs, which transformers' configs do not state uniformly."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

PROBE_SIDE = 64  # a multiple of every convolutional backbone's stride


@dataclass(frozen=True)
class BackboneLayout:
    layer_strides: dict[str, int]  # output stride of each leaf module that returns a map, by name
    output_channels: tuple[int, ...]  # of each feature map that the backbone returns
    output_strides: tuple[int, ...]
    size_multiple: int  # input sides that are multiples of this give exactly aligned feature maps


def get_feature_maps(backbone_output: Any) -> list[Tensor]:
    """The maps (B, C, H, W) of a `ConvEncoder`, which returns one (map, mask) pair or a list of them."""
    pairs = backbone_output if isinstance(backbone_output, list) else [backbone_output]
    return [feature_map for feature_map, _ in pairs]


def is_batch_norm(module: nn.Module) -> bool:
    """Excludes timm's subclasses of `BatchNorm2d`, whose output includes an activation."""
    return type(module) is nn.BatchNorm2d or type(module).__name__.endswith("FrozenBatchNorm2d")


def _iterate_leaf_modules(backbone: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in backbone.named_modules() if not list(module.children()))


@torch.no_grad()
def trace_backbone(backbone: nn.Module, backbone_config: Any) -> BackboneLayout:
    """Run `backbone`, in eval mode, on a small blank image and record the sizes of its maps."""
    window_side = getattr(backbone_config, "patch_size", 0) * getattr(backbone_config, "num_windows", 0)
    side = window_side or PROBE_SIDE
    names = {module: name for name, module in _iterate_leaf_modules(backbone)}
    layer_strides = {}

    def record_stride(module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.dim() == 4:
            layer_strides[names[module]] = round(side / output.shape[2])

    handles = [module.register_forward_hook(record_stride) for module in names]
    feature_maps = get_feature_maps(backbone(torch.zeros(1, 3, side, side), torch.ones(1, side, side)))
    for handle in handles:
        handle.remove()
    strides = tuple(side // feature_map.shape[2] for feature_map in feature_maps)
    channels = tuple(feature_map.shape[1] for feature_map in feature_maps)
    return BackboneLayout(layer_strides, channels, strides, window_side or max(strides))

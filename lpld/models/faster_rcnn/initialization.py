"""Initial weights for supervised training: random heads on an ImageNet backbone from timm."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lpld.config.architecture import FasterRcnnConfig
from lpld.models.faster_rcnn.backbones import BasicBlock, Bottleneck
from lpld.models.faster_rcnn.layers import Conv2d, FullyConnected
from lpld.models.faster_rcnn.model import FasterRcnn
from lpld.utils.errors import LpldError

RESIDUAL_GAIN = 0.25  # with frozen BatchNorm, the activations of a deep random ResNet would overflow


@torch.no_grad()
def initialize_detector(architecture: FasterRcnnConfig, classes: Sequence[str], seed: int) -> FasterRcnn:
    """Draw all weights from `seed`, then load `architecture.backbone.imagenet` if it is set."""
    detector = FasterRcnn(architecture, classes)
    generator = torch.Generator().manual_seed(seed)
    for name, module in detector.named_modules():
        if isinstance(module, Conv2d | FullyConnected | nn.Linear):
            std = _get_weight_std(name, fan_in=module.weight[0].numel())
            module.weight.copy_(torch.randn(module.weight.shape, generator=generator) * std)
            if module.bias is not None:
                module.bias.zero_()
        elif isinstance(module, BasicBlock | Bottleneck):
            last_conv = module.conv3 if isinstance(module, Bottleneck) else module.conv2
            last_conv.get_buffer("norm.weight").fill_(RESIDUAL_GAIN)
    if architecture.backbone.imagenet:
        _load_imagenet_weights(detector, architecture.backbone.imagenet)
    return detector


def _get_weight_std(module_name: str, fan_in: int) -> float:
    stds = {"rpn": 0.01, "classifier": 0.01, "regressor": 0.001, "pyramid": fan_in**-0.5}
    return stds.get(module_name.split(".")[0], (2 / fan_in) ** 0.5)


def _convert_resnet_key(key: str, res5_is_head: bool) -> str:
    """The detector's state dict key for a key of a timm ResNet."""
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    key = re.sub(r"^conv1", "backbone.stem", key)
    key = key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
    key = re.sub(r"^layer(\d)", lambda match: f"backbone.stages.res{int(match[1]) + 1}", key)
    return key.replace("backbone.stages.res5", "head.res5") if res5_is_head else key


def _load_imagenet_weights(detector: FasterRcnn, timm_name: str) -> None:
    import timm  # slow to import, and only source training needs it

    try:
        pretrained: dict[str, Tensor] = timm.create_model(timm_name, pretrained=True).state_dict()
    except Exception as error:  # huggingface_hub passes on the errors of its HTTP client
        raise LpldError(
            f"The ImageNet weights {timm_name} could not be fetched: {error}\nConnect once so that they are "
            "cached, or start from a trained detector with weights=FILE."
        ) from error
    state_dict = detector.state_dict()
    backbone_name = detector.architecture.backbone.name
    head = detector.architecture.head
    keys = [key for key in state_dict if key.startswith(("backbone.", "head.res5."))]
    if backbone_name == "vgg16":  # matched by position: the convolutions, then fc6 and fc7
        if (head.width, head.pool_size, head.fcs) == (4096, 7, 2):
            keys += [key for key in state_dict if key.startswith("head.fcs.")]
        pretrained = dict(zip(keys, pretrained.values(), strict=False))
    else:
        pretrained = {
            _convert_resnet_key(key, head.kind == "res5"): value for key, value in pretrained.items()
        }
    for key in keys:
        if key not in pretrained or pretrained[key].shape != state_dict[key].shape:
            raise LpldError(
                f"The weights {timm_name} do not fit {backbone_name} at {key}. "
                f"Set model.backbone.imagenet to timm weights of a {backbone_name}."
            )
        state_dict[key].copy_(pretrained[key])

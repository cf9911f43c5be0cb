"""The configuration of a torchvision detector, and the construction of the library's model from it."""

from functools import partial
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import nn
from torchvision.models import get_model
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from lpld.config.base import BaseConfig, Probability
from lpld.models.adapters.dense import iterate_stages

MAX_FROZEN_STRIDE = 4  # a ResNet's stem and layer1, as torchvision freezes them

Kind = Literal["retinanet", "fcos", "fasterrcnn"]
Backbone = Literal[
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "resnext50_32x4d",
    "resnext101_32x8d",
    "resnext101_64x4d",
    "wide_resnet50_2",
    "wide_resnet101_2",
    "mobilenet_v3_large",
    "mobilenet_v3_small",
]


class Arguments(BaseConfig):
    """Keyword arguments of the library's builders. None stands for the library's default."""

    min_size: PositiveInt = 800
    max_size: PositiveInt = 1333
    image_mean: tuple[float, float, float] | None = None
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None


class DenseArguments(Arguments):
    score_thresh: Probability | None = None
    nms_thresh: Probability | None = None
    detections_per_img: PositiveInt | None = None
    topk_candidates: PositiveInt | None = None


class RetinaNetArguments(DenseArguments):
    fg_iou_thresh: Probability | None = None
    bg_iou_thresh: Probability | None = None


class FcosArguments(DenseArguments):
    center_sampling_radius: PositiveFloat | None = None


class FasterRcnnArguments(Arguments):
    rpn_pre_nms_top_n_train: PositiveInt | None = None
    rpn_pre_nms_top_n_test: PositiveInt | None = None
    rpn_post_nms_top_n_train: PositiveInt | None = None
    rpn_post_nms_top_n_test: PositiveInt | None = None
    rpn_nms_thresh: Probability | None = None
    rpn_fg_iou_thresh: Probability | None = None
    rpn_bg_iou_thresh: Probability | None = None
    rpn_batch_size_per_image: PositiveInt | None = None
    rpn_positive_fraction: Probability | None = None
    rpn_score_thresh: NonNegativeFloat | None = None
    box_score_thresh: Probability | None = None
    box_nms_thresh: Probability | None = None
    box_detections_per_img: PositiveInt | None = None
    box_fg_iou_thresh: Probability | None = None
    box_bg_iou_thresh: Probability | None = None
    box_batch_size_per_image: PositiveInt | None = None
    box_positive_fraction: Probability | None = None
    bbox_reg_weights: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] | None = None


class ExtraSettings(BaseConfig):
    """What `weights_config=` may set besides `Arguments`."""

    num_classes: PositiveInt | None = None  # only checked
    anchor_sizes: list[list[PositiveFloat]] | None = None
    aspect_ratios: list[PositiveFloat] | None = None
    first_label: int | None = Field(None, ge=0, le=1)
    norm_eps: NonNegativeFloat | None = None


ARGUMENT_TYPES: dict[Kind, type[Arguments]] = {
    "retinanet": RetinaNetArguments,
    "fcos": FcosArguments,
    "fasterrcnn": FasterRcnnArguments,
}


class TorchvisionConfig(BaseConfig):
    kind: Kind
    backbone: Backbone
    v2: bool = False  # the normalized heads of the `_v2` builders
    fpn_channels: PositiveInt = 256
    fpn_stage_count: int = Field(ge=1, le=4)  # the FPN reads this many of the backbone's last stages
    p6_channels: PositiveInt | None = None  # the input width of P6 and P7; None adds one max-pooled level
    anchor_sizes: list[list[PositiveFloat]]  # per level
    aspect_ratios: list[PositiveFloat]
    first_label: int = Field(1, ge=0, le=1)  # the library's label of the first class
    arguments: dict[str, Any] = Field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.backbone}_fpn{'_v2' if self.v2 else ''}"

    @model_validator(mode="after")
    def check_levels(self) -> Self:
        level_count = self.fpn_stage_count + (2 if self.p6_channels else 1)
        if len(self.anchor_sizes) != level_count or len({len(sizes) for sizes in self.anchor_sizes}) > 1:
            raise ValueError(f"anchor_sizes needs {level_count} lists of equal length, one per FPN level")
        if self.kind == "fasterrcnn" and self.first_label != 1:
            raise ValueError("first_label must be 1, since label 0 of a Faster R-CNN is the background")
        self.get_builder_arguments()  # validates them
        return self

    def get_builder_arguments(self) -> dict[str, Any]:
        return ARGUMENT_TYPES[self.kind].model_validate(self.arguments).model_dump(exclude_none=True)


def get_output_channels(stage: nn.Module) -> int:
    return [layer for layer in stage.modules() if isinstance(layer, nn.Conv2d)][-1].out_channels


def _build_backbone(config: TorchvisionConfig) -> BackboneWithFPN:
    classifier = get_model(config.backbone, norm_layer=FrozenBatchNorm2d)
    if config.backbone.startswith("mobilenet"):
        body = classifier.features
        # The first block at each stride, and the last layer.
        first_blocks = {stride: name for name, _, stride in reversed(list(iterate_stages(body)))}
        stage_names = [*reversed(first_blocks.values()), str(len(body) - 1)]
    else:
        body = classifier
        stage_names = ["layer1", "layer2", "layer3", "layer4"]
    for _, stage, stride in iterate_stages(body):
        stage.requires_grad_(stride > MAX_FROZEN_STRIDE)
    stage_names = stage_names[-config.fpn_stage_count :]
    return BackboneWithFPN(
        body,
        return_layers={name: str(level) for level, name in enumerate(stage_names)},
        in_channels_list=[get_output_channels(body.get_submodule(name)) for name in stage_names],
        out_channels=config.fpn_channels,
        extra_blocks=LastLevelP6P7(config.p6_channels, config.fpn_channels) if config.p6_channels else None,
        norm_layer=FrozenBatchNorm2d if config.v2 and config.kind == "fasterrcnn" else None,
    )


def build_model(config: TorchvisionConfig, class_count: int) -> RetinaNet | FCOS | FasterRCNN:
    """A model with random weights and frozen BatchNorm, for `class_count` classes besides the background."""
    backbone = _build_backbone(config)
    anchors = AnchorGenerator(config.anchor_sizes, [config.aspect_ratios] * len(config.anchor_sizes))
    anchors_per_cell = anchors.num_anchors_per_location()[0]
    channels = config.fpn_channels
    label_count = class_count + config.first_label
    arguments = config.get_builder_arguments()
    if config.kind == "fcos":
        return FCOS(backbone, label_count, anchor_generator=anchors, **arguments)
    if config.kind == "retinanet":
        if config.v2:
            head = RetinaNetHead(
                channels, anchors_per_cell, label_count, norm_layer=partial(nn.GroupNorm, 32)
            )
            head.regression_head._loss_type = "giou"  # as retinanet_resnet50_fpn_v2 sets it
            arguments["head"] = head
        return RetinaNet(backbone, label_count, anchor_generator=anchors, **arguments)
    if config.v2:
        arguments["rpn_head"] = RPNHead(channels, anchors_per_cell, conv_depth=2)
        arguments["box_head"] = FastRCNNConvFCHead((channels, 7, 7), [256] * 4, [1024], FrozenBatchNorm2d)
    return FasterRCNN(backbone, label_count, rpn_anchor_generator=anchors, **arguments)

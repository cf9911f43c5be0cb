"""A detector's architecture and conventions. A model file stores them, so it loads without a config.

The defaults are the paper's ResNet-50 C4 on an ImageNet backbone from timm. Every convention in which
Detectron2 and torchvision differ from those, or from each other, is a field here.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lpld.config.base import BaseConfig, Probability

ShortSide = Annotated[int, Field(ge=32, le=4096)]
BoxWeights = tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]


class PreprocessingConfig(BaseConfig):
    """Resizing and normalization. `mean` and `std` are on 0–255, in the backbone's channel order."""

    short_side: ShortSide = 600
    max_side: PositiveInt = 1333
    # pillow: antialiased, rounded size, uint8 result. tensor: no antialiasing, truncated size, fp32 result.
    resize: Literal["pillow", "tensor"] = "pillow"
    bgr: bool = False
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (58.395, 57.12, 57.375)
    pad_to: PositiveInt = 1  # a batch is padded to a multiple of this height and width


class BackboneConfig(BaseConfig):
    """Stages are numbered by their stride: stage n has stride 2**n, and stage 1 is a ResNet's stem."""

    name: Literal["resnet18", "resnet50", "resnet101", "vgg16"] = "resnet50"
    imagenet: str | None = None  # the timm weights that supervised training starts from
    last_stage: Literal[3, 4, 5] = 4
    frozen_stages: Annotated[int, Field(ge=0, le=5)] = 2
    stride_in_1x1: bool = False
    norm_eps: NonNegativeFloat = 1e-5

    @property
    def middle_stage(self) -> int:
        """The stage that prototypes use. Its features are not yet specific to the source's classes."""
        return min(4, self.last_stage)


class FpnConfig(BaseConfig):
    """A feature pyramid over the backbone's stages from `first_stage` on."""

    first_stage: Literal[2, 3, 4] = 2
    channels: PositiveInt = 256
    norm: bool = False
    finest_only: bool = False  # one merged map, instead of one per stage plus a coarser level


class RpnConfig(BaseConfig):
    anchor_sizes: tuple[tuple[PositiveFloat, ...], ...] = ((128, 256, 512),)  # per level
    anchor_ratios: tuple[PositiveFloat, ...] = (0.5, 1, 2)
    anchor_offset: Probability = 0
    # torchvision rounds anchors to whole pixels, and spaces them by image size // map size.
    whole_pixel_anchors: bool = False
    convs: PositiveInt = 1
    box_weights: BoxWeights = (1, 1, 1, 1)
    background_iou: Probability = 0.3
    foreground_iou: Probability = 0.7
    samples: PositiveInt = 256
    positive_share: Probability = 0.5
    smooth_l1_beta: NonNegativeFloat = 0
    nms_iou: Probability = 0.7
    min_size: NonNegativeFloat = 0
    train_pre_nms: PositiveInt = 12000  # per level
    train_post_nms: PositiveInt = 2000
    test_pre_nms: PositiveInt = 6000
    test_post_nms: PositiveInt = 300


class BoxHeadConfig(BaseConfig):
    """res5: the ResNet's last stage, mean-pooled. fc: `convs` convolutions, then `fcs` linear layers."""

    kind: Literal["res5", "fc"] = "res5"
    pool_size: PositiveInt = 7
    sampling_ratio: NonNegativeInt = 0  # 0: adaptive
    aligned: bool = True
    res5_stride: Literal[1, 2] = 1
    convs: NonNegativeInt = 0
    fcs: PositiveInt = 2
    width: PositiveInt = 1024
    box_weights: BoxWeights = (10, 10, 5, 5)
    foreground_iou: Probability = 0.5
    samples: PositiveInt = 512
    positive_share: Probability = 0.25
    smooth_l1_beta: NonNegativeFloat = 0
    min_score: Probability = 0.05
    nms_iou: Probability = 0.5
    max_detections: PositiveInt = 100


class FasterRcnnConfig(BaseConfig):
    name: str = "r50"
    pixels: PreprocessingConfig = PreprocessingConfig()
    backbone: BackboneConfig = BackboneConfig()
    pyramid: FpnConfig | None = None
    rpn: RpnConfig = RpnConfig()
    head: BoxHeadConfig = BoxHeadConfig()

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides of the RPN's feature maps, finest first."""
        if self.pyramid is None:
            return (2**self.backbone.last_stage,)
        last_stage = self.pyramid.first_stage if self.pyramid.finest_only else self.backbone.last_stage + 1
        return tuple(2**stage for stage in range(self.pyramid.first_stage, last_stage + 1))

    def with_short_side(self, short_side: int) -> Self:
        """A copy in which `max_side` is scaled by the same factor."""
        max_side = round(self.pixels.max_side * short_side / self.pixels.short_side)
        pixels = self.pixels.model_copy(update={"short_side": short_side, "max_side": max_side})
        return self.model_copy(update={"pixels": pixels})

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        sizes = self.rpn.anchor_sizes
        backbone = self.backbone
        if self.pyramid and self.pyramid.first_stage > backbone.last_stage:
            raise ValueError("pyramid.first_stage must not exceed backbone.last_stage")
        if len(sizes) != len(self.strides) or len({len(level) for level in sizes}) != 1:
            raise ValueError(f"rpn.anchor_sizes needs {len(self.strides)} equally long lists, one per level")
        if not (sizes[0] and self.rpn.anchor_ratios):
            raise ValueError("rpn.anchor_sizes and rpn.anchor_ratios must not be empty")
        if backbone.name == "vgg16" and (self.pyramid or backbone.last_stage != 4 or self.head.kind != "fc"):
            raise ValueError("vgg16 needs backbone.last_stage=4, head.kind=fc and no pyramid")
        is_bottleneck_c4 = backbone.name != "resnet18" and backbone.last_stage == 4 and not self.pyramid
        if self.head.kind == "res5" and not is_bottleneck_c4:
            raise ValueError("head.kind=res5 needs resnet50 or resnet101, last_stage=4 and no pyramid")
        return self

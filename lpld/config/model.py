"""A `model=` option: an architecture with its recipes for supervised training and adaptation."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lpld.config.architecture import FasterRcnnConfig
from lpld.config.base import BaseConfig, Probability

Momentum = Annotated[float, Field(ge=0, lt=1)]
ScaleRange = tuple[PositiveFloat, PositiveFloat]
OptimizerName = Literal["sgd", "adamw"]


class SupervisedRecipe(BaseConfig):
    """Training from ImageNet weights. The learning rate warms up, holds, and decays linearly to zero."""

    steps: PositiveInt = 70_000
    batch_size: PositiveInt = 1
    optimizer: OptimizerName = "sgd"
    lr: PositiveFloat = 0.001
    backbone_lr_share: PositiveFloat = 1  # multiplies the backbone's learning rate
    momentum: Momentum = 0.9  # AdamW's beta1
    weight_decay: NonNegativeFloat = 0.0001
    clip: PositiveFloat | None = 10.0
    warmup_share: Probability = 0.015  # fraction of the steps
    decay_share: Probability = 0.3
    scale_jitter: Probability = 0  # the scale is between 1 / (1 + scale_jitter) and 1 + scale_jitter


class AdaptationRecipe(BaseConfig):
    """The values that `auto` stands for in an adaptation. The defaults are the paper's."""

    epochs: PositiveInt = 10
    optimizer: OptimizerName = "sgd"
    hpl_threshold: Probability = 0.7
    hpl_nms_iou: Probability | None = None  # per-class NMS on the HPL, for a detector that has none
    ignore_threshold: Probability | None = None  # detections from here to hpl_threshold are not background
    guard_threshold: Probability = 1  # the guard counts detections above this, if it is below hpl_threshold
    soft_label_weight: PositiveFloat = 1  # multiplies method.terms.soft_labels, to match the family's losses
    scale_range: ScaleRange = (0.8, 1.25)  # of the strong view, with method.vary_geometry
    warmup_steps: NonNegativeInt = 0  # of the learning rate, unless `scheduler` names a class
    alignment_max_stride: PositiveInt = 8  # deeper statistics depend on the content, which may differ
    lr: PositiveFloat = 0.001
    clip: PositiveFloat | None = None
    momentum: Momentum = 0.9
    weight_decay: NonNegativeFloat = 0.0001
    batch_size: PositiveInt = 1
    # These replace head.samples and rpn.train_post_nms in a Faster R-CNN student. An object without a pseudo
    # label is trained as background whenever it is sampled, which few samples of many proposals make rare.
    samples: PositiveInt | None = None
    proposals: PositiveInt | None = None


class ModelConfig(FasterRcnnConfig):
    supervised: SupervisedRecipe = SupervisedRecipe()
    adaptation: AdaptationRecipe = AdaptationRecipe()

    @property
    def architecture(self) -> FasterRcnnConfig:
        return FasterRcnnConfig(**{name: getattr(self, name) for name in FasterRcnnConfig.model_fields})

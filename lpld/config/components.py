"""The config groups with a `_target_`: optimizer, scheduler, augmentation, callbacks, logger."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat

from lpld.config.base import Auto, BaseConfig, Probability, TargetConfig, resolve_auto
from lpld.config.model import AdaptationRecipe, Momentum, SupervisedRecipe

OPTIMIZER_TARGETS = {"sgd": "torch.optim.SGD", "adamw": "torch.optim.AdamW"}
STRONG_AUGMENTATION = "lpld.data.transforms.StrongAugmentation"
TENSORBOARD_LOGGER = "lightning.pytorch.loggers.TensorBoardLogger"


class Optimizer(TargetConfig):
    builtin_targets: ClassVar = {
        "auto": (),
        "torch.optim.SGD": ("dampening", "nesterov"),
        "torch.optim.AdamW": ("betas", "eps", "amsgrad"),
    }

    target: str = Field(default="auto", alias="_target_")
    lr: PositiveFloat | Auto = "auto"
    clip: PositiveFloat | Auto | None = "auto"
    momentum: Momentum | Auto = "auto"
    weight_decay: NonNegativeFloat | Auto = "auto"

    def resolve(self, recipe: AdaptationRecipe | SupervisedRecipe) -> Self:
        """Replace each `auto` with the recipe's value."""
        names = ("lr", "clip", "momentum", "weight_decay")
        update = {name: resolve_auto(getattr(self, name), getattr(recipe, name)) for name in names}
        if self.target == "auto":
            update["target"] = OPTIMIZER_TARGETS[recipe.optimizer]
        return self.model_copy(update=update)


class SchedulerConfig(TargetConfig):
    """Stepped after each optimizer step. An argument with the value `auto` gets the run's step count."""

    builtin_targets: ClassVar = {
        "torch.optim.lr_scheduler.CosineAnnealingLR": ("T_max", "eta_min"),
        "torch.optim.lr_scheduler.LinearLR": ("start_factor", "end_factor", "total_iters"),
    }

    @classmethod
    def create_warmup(cls, step_count: int) -> Self:
        target = "torch.optim.lr_scheduler.LinearLR"
        return cls.model_validate(
            {"_target_": target, "start_factor": 1 / (step_count + 1), "total_iters": step_count}
        )


class ErasingConfig(BaseConfig):
    probability: Probability
    scale: tuple[Probability, Probability]  # range of the fraction of the image's area
    ratio: tuple[PositiveFloat, PositiveFloat]


class StrongAugmentationConfig(BaseConfig):
    jitter_probability: Probability = 0.8
    jitter: Probability = 0.4  # of brightness, contrast and saturation
    hue_jitter: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    grayscale_probability: Probability = 0.2
    blur_probability: Probability = 0.5
    blur_sigma: tuple[NonNegativeFloat, NonNegativeFloat] = (0.1, 2.0)
    erasings: tuple[ErasingConfig, ...] = (
        ErasingConfig(probability=0.7, scale=(0.05, 0.2), ratio=(0.3, 3.3)),
        ErasingConfig(probability=0.5, scale=(0.02, 0.2), ratio=(0.1, 6.0)),
        ErasingConfig(probability=0.3, scale=(0.02, 0.2), ratio=(0.05, 8.0)),
    )


class AugmentationConfig(TargetConfig):
    builtin_targets: ClassVar = {STRONG_AUGMENTATION: tuple(StrongAugmentationConfig.model_fields)}

    target: str | None = Field(default=STRONG_AUGMENTATION, alias="_target_")

    def model_post_init(self, context: Any) -> None:
        if self.target == STRONG_AUGMENTATION and self.model_extra is not None:
            self.model_extra.update(StrongAugmentationConfig(**self.arguments).model_dump(mode="json"))


class CallbackConfig(TargetConfig):
    builtin_targets: ClassVar = {"lightning.pytorch.callbacks.DeviceStatsMonitor": ("cpu_stats",)}


class Logger(TargetConfig):
    """metrics.csv is always written. `_target_` adds a Lightning logger."""

    builtin_targets: ClassVar = {TENSORBOARD_LOGGER: ("save_dir", "version", "default_hp_metric")}

    wandb: bool = True
    project: str | None = None
    group: str | None = None
    name: str | None = None
    images: bool = False


BUILTIN_TARGETS = {
    target
    for config in (Optimizer, SchedulerConfig, AugmentationConfig, CallbackConfig, Logger)
    for target in config.builtin_targets
}

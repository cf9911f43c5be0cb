"""The config of `lpld train`. `auto` stands for the value in the model's recipe."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, StrictBool, model_validator

from lpld.config.base import Auto, BaseConfig, Probability, UserPath
from lpld.config.commands import DatasetCommandConfig, DevicesConfig, ModelCommandConfig
from lpld.config.components import AugmentationConfig, CallbackConfig, Logger, Optimizer, SchedulerConfig
from lpld.config.method import LPLD, SUPERVISED_METHODS, Ema, Hpl, Lpl, Method
from lpld.config.model import ModelConfig
from lpld.utils.errors import LpldError

Seed = Annotated[int, Field(ge=0, lt=2**32)]

# These keys, and the keys below them, do not affect the weights. They may change when a run is resumed.
RESULT_NEUTRAL_KEYS = (
    "out",
    "resume",
    "report",
    "logger",
    "checkpoint",
    "data_root",
    "data.workers",
    "trainer.accelerator",
    "trainer.enable_progress_bar",
    "trainer.log_every_n_steps",
    "trainer.check_val_every_n_epoch",
)


class SourceConfig(BaseConfig):
    seed: Seed = 0
    steps: PositiveInt | Auto = "auto"
    lr: PositiveFloat | Auto = "auto"


class TrainerConfig(DevicesConfig):
    max_epochs: PositiveInt | Auto = "auto"
    max_steps: PositiveInt | Literal[-1] | None = None
    limit_train_batches: PositiveInt | None = None
    accumulate_grad_batches: PositiveInt = 1
    fast_dev_run: StrictBool | PositiveInt = False
    check_val_every_n_epoch: PositiveInt | None = 1
    log_every_n_steps: PositiveInt = 20
    deterministic: bool = False
    enable_progress_bar: bool = True

    @property
    def step_limit(self) -> int | None:
        if self.fast_dev_run:
            return int(self.fast_dev_run)
        return None if self.max_steps == -1 else self.max_steps  # -1 is Lightning's "no limit"


class CheckpointConfig(BaseConfig):
    every_n_steps: PositiveInt | None = None
    every_n_minutes: PositiveFloat = 5
    keep: PositiveInt = 2


class Guard(BaseConfig):
    enabled: bool = True
    images: PositiveInt = 64
    min_hpl_per_image: NonNegativeFloat = 0.02
    healthy_share: Probability = 0.9
    collapse_share: Probability = 0.5
    class_score_share: Probability = 0.75


class TrainConfig(ModelCommandConfig, DatasetCommandConfig):
    model: ModelConfig | None = None
    method: Method = LPLD
    lpl: Lpl = Lpl()
    hpl: Hpl = Hpl()
    ema: Ema = Ema()
    optimizer: Optimizer = Optimizer()
    scheduler: SchedulerConfig = SchedulerConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    callbacks: dict[str, CallbackConfig] = Field(default_factory=dict)
    source: SourceConfig = SourceConfig()
    trainer: TrainerConfig = TrainerConfig()
    logger: Logger = Logger()
    checkpoint: CheckpointConfig = CheckpointConfig()
    guard: Guard = Guard()
    seed: Seed = 0
    report: bool = True
    resume: UserPath | None = None
    overrides: tuple[str, ...] = Field(
        default=(), exclude=True
    )  # as typed on the command line; only recorded

    @property
    def is_supervised(self) -> bool:
        return self.method.name in SUPERVISED_METHODS

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.is_supervised and self.weights:
            raise ValueError(f"method={self.method.name} trains from ImageNet weights: omit weights=")
        if self.is_supervised and self.speed == "fast":
            raise ValueError(f"speed=fast is for adaptation and inference, not for method={self.method.name}")
        if not self.weights and (self.classes or self.weights_config or self.weights_key):
            raise ValueError(
                "classes=, weights_config= and weights_key= describe a weights= file: name one, or omit them"
            )
        return self

    def get_result_settings(self) -> dict[str, Any]:
        """By dotted key, the settings that can affect the weights."""
        settings = flatten_config(self.model_dump(mode="json"))
        return {key: value for key, value in settings.items() if not is_key_under(key, RESULT_NEUTRAL_KEYS)}

    def get_ignored_keys(self) -> list[str]:
        """The keys and sections that the chosen method does not read."""
        if self.is_supervised:
            method_keys = [f"method.{name}" for name in Method.model_fields if name != "name"]
            return ["lpl", "hpl", "ema", "guard", "augmentation", "keep_classes", *method_keys]
        method = self.method
        is_read = {
            "lpl": method.terms.get("distillation"),
            "method.irg": method.terms.get("irg"),
            "method.soft_labels": method.terms.get("soft_labels"),
            "method.alignment": method.align,
            "method.prototype": method.prototypes,
            "method.scale_range": method.vary_geometry,
            "augmentation.erasings": method.erase,
        }
        return [key for key, value in is_read.items() if not value]

    def check_no_ignored_settings(self, typed_keys: Collection[str] = ()) -> None:
        """Refuse a setting that the method ignores, if it was typed or differs from its default."""
        defaults = TrainConfig(out=self.out, dataset=self.dataset, method=Method(name=self.method.name))
        default_settings = defaults.get_result_settings()
        changed = [
            key for key, value in self.get_result_settings().items() if default_settings.get(key) != value
        ]
        ignored = self.get_ignored_keys()
        if self.ema.every_n_steps and "ema.updates_per_epoch" in typed_keys:
            raise LpldError("ema.updates_per_epoch: has no effect with ema.every_n_steps. Omit one of them.")
        for key in (*typed_keys, *changed):
            if is_key_under(key, ignored):
                hint = " Only LPL distillation reads it: use method=lpld." if key.startswith("lpl") else ""
                raise LpldError(
                    f"{key}: has no effect with method={self.method.name} as configured. Omit it.{hint}"
                )


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def is_key_under(key: str, sections: Collection[str]) -> bool:
    """Whether the dotted `key` is one of `sections` or lies below one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)

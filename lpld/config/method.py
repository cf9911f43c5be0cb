"""The adaptation method and its hyperparameters. The defaults are the paper's."""

from typing import Annotated, Any, Self

import yaml
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from lpld.config.base import Auto, BaseConfig, Probability, TargetConfig
from lpld.config.model import ScaleRange
from lpld.utils.errors import LpldError
from lpld.utils.files import get_config_directory

SUPERVISED_METHODS = ("source", "oracle")
BUILTIN_TERMS = ("distillation", "irg", "soft_labels")


class Lpl(BaseConfig):
    tau_iou: Probability = 0.4
    tau_bg: Probability = 0.99
    tau_lc: Probability = 0.9


class Hpl(BaseConfig):
    threshold: Probability | Auto = "auto"  # `AdaptationRecipe.hpl_threshold`


class Ema(BaseConfig):
    keep: Probability = 0.75  # the decay per epoch, or per update with `every_n_steps`
    every_n_steps: PositiveInt | None = None
    updates_per_epoch: PositiveInt = 1
    slowdown: NonNegativeFloat = 0  # the decay is raised to the power 1 / (1 + slowdown × epoch)


class IrgConfig(BaseConfig):
    graph_width: PositiveInt = 512
    xavier_gain: PositiveFloat = 0.02
    positive_threshold: Probability = 0.5
    temperature: PositiveFloat = 0.07
    contrastive_weight: NonNegativeFloat = 0.5


class SoftLabelConfig(BaseConfig):
    top_count: PositiveInt = 32  # candidates with the lowest background probability
    other_count: PositiveInt = 32  # candidates evenly spaced over the remainder


class AlignmentConfig(BaseConfig):
    max_stride: PositiveInt | Auto = "auto"  # `AdaptationRecipe.alignment_max_stride`
    image_count: PositiveInt = 48
    min_confidence_ratio: NonNegativeFloat = 0.9  # after / before; below it, the alignment is reverted


class PrototypeConfig(BaseConfig):
    grid_size: PositiveInt = 3  # RoIAlign bins per side
    max_images: PositiveInt = 512
    min_examples: Annotated[int, Field(ge=2)] = 3  # per class
    max_examples: PositiveInt = 100
    min_agreement: Probability = 0.75
    logit_std: PositiveFloat = 7.5  # of a typical example's scaled cosine similarities
    initial_weight: Probability = 0.5
    half_life: PositiveFloat = 3  # of the weight, in epochs; the teacher learns the correction meanwhile


class Method(BaseConfig):
    name: str
    terms: dict[str, NonNegativeFloat] = Field(default_factory=dict)  # loss name → weight
    losses: dict[str, TargetConfig] = Field(default_factory=dict)  # the user's losses, by name
    append_hpl: bool = False  # add the HPL to a two-stage student's proposals
    align: bool = False
    prototypes: bool = False
    vary_geometry: bool = False  # flip and scale the strong view
    scale_range: ScaleRange | Auto = "auto"  # log-uniform; `AdaptationRecipe.scale_range`
    erase: bool = True  # apply `augmentation.erasings`
    irg: IrgConfig = IrgConfig()
    soft_labels: SoftLabelConfig = SoftLabelConfig()
    alignment: AlignmentConfig = AlignmentConfig()
    prototype: PrototypeConfig = PrototypeConfig()

    @model_validator(mode="after")
    def _check_terms(self) -> Self:
        known = [*BUILTIN_TERMS, *self.losses]
        for name in self.terms:
            if name not in known:
                raise ValueError(
                    f"there is no term {name}; choose from {', '.join(known)}, "
                    f"or define method.losses.{name}._target_"
                )
        for name, loss in self.losses.items():
            if name not in self.terms or loss.target is None:
                raise ValueError(f"method.losses.{name} needs a _target_ and a weight in method.terms.{name}")
        return self


LPLD = Method(name="lpld", terms={"distillation": 0.1})


def get_default_method(dataset_name: str, sets_lpl: bool) -> str:
    """The paper's method for the demo, the benchmarks and studies of its thresholds; otherwise LPLD+."""
    return "lpld_plus" if dataset_name == "custom" and not sets_lpl else "lpld"


def read_method_preset(name: str) -> dict[str, Any]:
    """The config sections that `method=NAME` sets on the command line."""
    paths = {path.stem: path for path in get_config_directory().glob("method/*.yaml")}
    if name not in (names := sorted(paths.keys() - SUPERVISED_METHODS)):
        raise LpldError(f"method={name}: is not an adaptation method. Choose from {', '.join(names)}.")
    values = yaml.safe_load(paths[name].read_bytes())
    return values if "method" in values else {"method": values}

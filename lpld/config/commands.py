"""The config sections that commands share, and the configs of all commands but `train`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from lpld.config.architecture import ShortSide
from lpld.config.base import Auto, BaseConfig, Probability, UserPath
from lpld.config.dataset import DatasetConfig, DatasetFormat
from lpld.config.method import Hpl, Lpl

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Speed = Literal["exact", "fast"]
Accelerator = Literal["auto", "cpu", "gpu", "cuda"]
ExportFormat = Literal["detectron2", "torchvision", "transformers", "ultralytics", "onnx"]


class DataConfig(BaseConfig):
    batch_size: PositiveInt | Auto = "auto"
    short_side: ShortSide | Auto = "auto"
    workers: NonNegativeInt | Auto = "auto"


class DevicesConfig(BaseConfig):
    accelerator: Accelerator = "auto"
    devices: PositiveInt = 1
    num_nodes: PositiveInt = 1
    strategy: Literal["auto", "ddp"] = "auto"


class SingleDeviceConfig(DevicesConfig):
    devices: Literal[1] = 1
    num_nodes: Literal[1] = 1
    strategy: Literal["auto"] = "auto"


class CommandConfig(BaseConfig):
    out: UserPath


class DatasetCommandConfig(CommandConfig):
    dataset: DatasetConfig
    data_root: UserPath | None = None


class WeightsConfig(BaseConfig):
    weights: str | None = None  # a path, or hf://OWNER/NAME
    weights_config: UserPath | None = None
    weights_key: str | None = None
    classes: tuple[str, ...] | str | None = None


class RuntimeConfig(WeightsConfig):
    """Which model to run, and how."""

    keep_classes: tuple[str, ...] | str | None = None
    data: DataConfig = DataConfig()
    trainer: DevicesConfig = DevicesConfig()
    precision: Precision = "auto"
    speed: Speed = "exact"
    compile: bool = False
    gpu_shortcuts: bool | Auto = "auto"


class ModelCommandConfig(RuntimeConfig, CommandConfig):
    pass


class EvaluateConfig(ModelCommandConfig, DatasetCommandConfig):
    predictions: UserPath | None = None

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if (self.weights is None) == (self.predictions is None):
            raise ValueError("name either weights=FILE or predictions=FILE")
        return self


class PredictConfig(ModelCommandConfig):
    weights: str
    images: UserPath
    min_score: Probability = 0.05
    draw: bool = True
    draw_min_score: Probability = 0.5
    format: DatasetFormat | None = None
    label_min_score: Probability = 0.5
    trainer: SingleDeviceConfig = SingleDeviceConfig()


class ExportConfig(WeightsConfig, CommandConfig):
    weights: str
    format: ExportFormat


class ReportConfig(CommandConfig):
    runs: Annotated[tuple[UserPath, ...], Field(min_length=1)]


class ThresholdGrid(BaseConfig):
    tau_iou: Annotated[tuple[Probability, ...], Field(min_length=1)] = (0.2, 0.3, 0.4, 0.5)
    tau_bg: Annotated[tuple[Probability, ...], Field(min_length=1)] = (0.9, 0.95, 0.99, 0.999)
    tau_lc: Annotated[tuple[Probability, ...], Field(min_length=1)] = (0.3, 0.5, 0.7, 0.9)


class ThresholdsConfig(ModelCommandConfig, DatasetCommandConfig):
    weights: str
    trainer: SingleDeviceConfig = SingleDeviceConfig()
    hpl: Hpl = Hpl()
    lpl: Lpl = Lpl()
    grid: ThresholdGrid = ThresholdGrid()
    max_images: PositiveInt = 200

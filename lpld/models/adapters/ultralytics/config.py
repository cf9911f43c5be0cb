"""The configuration of a YOLO detector, and the construction of the library's model from it."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PositiveInt, StrictBool, StrictFloat, StrictInt
from torch import nn

from lpld.config.base import BaseConfig, Probability
from lpld.models.adapters.ultralytics.library import DEFAULT_CFG, DetectionModel

ACTIVATIONS = {layer.__name__: layer for layer in (nn.Identity, nn.SiLU, nn.ReLU, nn.ReLU6, nn.Hardswish)}
ACTIVATION_PATTERN = "|".join(ACTIVATIONS)
CLASS_BRANCHES = ("cv3", "one2one_cv3")

ActivationName = Annotated[str, Field(pattern=f"^({ACTIVATION_PATTERN})$")]
LayerType = Literal[
    "C2", "C2PSA", "C2f", "C3Ghost", "C3k2", "Concat", "Conv", "Detect", "GhostConv", "SPPF", "nn.Upsample"
]
LayerArgument = StrictBool | StrictInt | StrictFloat | Literal["nc", "nearest", "None"] | None
Layer = tuple[
    int | list[int], PositiveInt, LayerType, list[LayerArgument]
]  # inputs, repeats, type, arguments


class ModelYaml(BaseConfig):
    """The keys that `parse_model` reads. It resolves and evaluates strings, so only known ones are valid."""

    model_config = ConfigDict(extra="ignore")

    nc: PositiveInt
    backbone: list[Layer] = Field(min_length=1)
    head: list[Layer] = Field(min_length=1)
    scale: Annotated[str, Field(pattern=r"^\w*$")] | None = None
    scales: dict[str, tuple[float, float, int]] | None = None
    depth_multiple: float = 1
    width_multiple: float = 1
    activation: Annotated[str, Field(pattern=rf"^(torch\.)?nn\.({ACTIVATION_PATTERN})\(\)$")] | None = None
    end2end: bool = False
    reg_max: PositiveInt = 16


class PredictArguments(BaseConfig):
    """What `weights_config=` may set, under the names of `YOLO.predict`."""

    imgsz: PositiveInt = 640
    conf: Probability = 0.001  # as in `YOLO.val`: AP needs the low scores
    iou: Probability = 0.5
    max_det: PositiveInt = 1000


class YoloConfig(BaseConfig):
    name: str
    yaml: ModelYaml
    arguments: PredictArguments = PredictArguments()
    # The rest is what a checkpoint's model can have in addition to its YAML.
    class_branch_channels: PositiveInt | None = None  # fine-tuning keeps the pretrained width
    activations: dict[str, ActivationName] = Field(default_factory=dict)  # by layer name
    fused: bool = False
    nms_free: bool = False  # fusion kept only the one-to-one head


def build_model(config: YoloConfig) -> Any:
    """A `DetectionModel` with random weights, whose parameters are trainable, except the DFL's."""
    yaml = config.yaml.model_dump(mode="json", exclude_none=True)
    class_count = config.yaml.nc
    # `Detect` derives the width of its class branch from nc.
    model: Any = DetectionModel(yaml | {"nc": config.class_branch_channels or class_count}, verbose=False)
    head = model.model[-1]
    if head.nc != class_count:
        for name in CLASS_BRANCHES:
            for branch in getattr(head, name, ()):
                branch[-1] = nn.Conv2d(branch[-1].in_channels, class_count, 1)
        head.no += class_count - head.nc
        head.nc = model.yaml["nc"] = class_count
    for name, activation in config.activations.items():
        if name not in dict(model.named_modules(remove_duplicate=False)):
            raise ValueError(f"activations names the layer {name}, which the model lacks")
        model.set_submodule(name, ACTIVATIONS[activation]())
    if config.fused:
        model.end2end = config.nms_free
        model.eval().fuse(verbose=False)
    model.args = DEFAULT_CFG  # the loss weights
    model.requires_grad_(True)
    head.dfl.requires_grad_(False)
    return model.eval()

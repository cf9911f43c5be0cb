"""Import of a torchvision state dict, and export to a state dict and to ONNX."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from lpld.config.model import AdaptationRecipe
from lpld.models.adapters.dense import DENSE_RECIPE
from lpld.models.adapters.dense_arguments import read_arguments
from lpld.models.adapters.torchvision.architecture import get_default_anchors, infer_architecture
from lpld.models.adapters.torchvision.config import ARGUMENT_TYPES, ExtraSettings, TorchvisionConfig
from lpld.models.adapters.torchvision.detector import TorchvisionDetector
from lpld.models.base import Detector
from lpld.models.checkpoint import Checkpoint
from lpld.models.model_file import Model
from lpld.models.norm_statistics import get_stored_moments
from lpld.models.onnx import ONNX_FILE, DetectionGraph, export_onnx
from lpld.models.registry import ImportRequest
from lpld.models.serialization import serialize_with_torch
from lpld.utils.errors import LpldError

WEIGHTS_FILE = "torchvision.pth"
CONFIG_FILE = "torchvision.json"
DEFAULT_NORM_EPS = 1e-5
MOBILENET_ARGUMENTS = {"rpn_score_thresh": 0.05}  # as fasterrcnn_mobilenet_v3_large_fpn sets it
# An unexpected tensor in these modules affects inference, so it is an error.
DETECTION_MODULES = re.compile(r"(backbone|head|rpn\.head|roi_heads\.box_(head|predictor))\.")
# Before version 0.13, single convolutions were not wrapped in a Sequential.
LEGACY_RENAMES = (
    (r"^(backbone\.fpn\.(?:inner|layer)_blocks\.\d)\.(weight|bias)$", r"\1.0.\2"),
    (r"^rpn\.head\.conv\.(weight|bias)$", r"rpn.head.conv.0.0.\1"),
)
LEGACY_RETINANET_RENAME = (
    r"^(head\.\w+\.conv)\.(\d)\.(weight|bias)$",
    lambda match: f"{match[1]}.{int(match[2]) // 2}.0.{match[3]}",
)
TWO_STAGE_RECIPE = AdaptationRecipe(clip=10)


def import_weights(request: ImportRequest) -> Model:
    checkpoint = request.checkpoint
    assert checkpoint is not None
    config, norm_eps = _create_config(checkpoint, request.config_path)
    classes = _resolve_classes(checkpoint, config, request.classes)
    detector = TorchvisionDetector.from_config(config.model_dump(), classes).eval()
    _load_tensors(detector, checkpoint)
    if norm_eps is None:
        # RetinaNet's COCO_V1 weights predate the eps of FrozenBatchNorm2d, and torchvision runs them without.
        is_legacy = checkpoint.has_tensor(LEGACY_RENAMES[0][0]) and not checkpoint.has_tensor("num_batches")
        norm_eps = 0 if is_legacy and config.name == "retinanet_resnet50_fpn" else DEFAULT_NORM_EPS
    _fold_norm_eps(detector, norm_eps)
    checkpoint.assumptions += _describe_settings(config, norm_eps)

    # Only BatchNorm that was trained has the source's statistics. Frozen BatchNorm has ImageNet's.
    counters = [tensor for name, tensor in checkpoint.tensors.items() if name.endswith("num_batches_tracked")]
    moments = get_stored_moments(detector) if any(counters) else {}
    recipe = TWO_STAGE_RECIPE if config.kind == "fasterrcnn" else DENSE_RECIPE
    return Model(detector, recipe, ({"event": "imported", "assumed": checkpoint.assumptions},), moments)


def _create_config(
    checkpoint: Checkpoint, config_path: Path | None
) -> tuple[TorchvisionConfig, float | None]:
    """The config, and the `norm_eps` that `weights_config=` states."""
    fields = infer_architecture(checkpoint.tensors)
    if fields is None:
        raise LpldError(
            f"{checkpoint.path}: its backbone is not a ResNet, ResNeXt, Wide ResNet or MobileNetV3 with "
            "torchvision's feature pyramid. Use a model that docs/torchvision.md lists."
        )
    argument_type = ARGUMENT_TYPES[fields["kind"]]
    stated = dict(checkpoint.stored_settings)
    if config_path:
        stated |= read_arguments(config_path, argument_type, ExtraSettings)
    extras = {name: stated.pop(name) for name in ExtraSettings.model_fields if name in stated}
    norm_eps = extras.pop("norm_eps", None)
    label_count = extras.pop("num_classes", None)
    if fields["kind"] == "fasterrcnn" and fields["backbone"].startswith("mobilenet"):
        stated = MOBILENET_ARGUMENTS | stated
    try:
        config = TorchvisionConfig.model_validate(fields | extras | {"arguments": stated})
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise LpldError(
            f"{config_path or checkpoint.path}: {cause}. Correct it with weights_config=FILE."
        ) from None
    if label_count not in (None, actual := _count_labels(checkpoint, config)):
        raise LpldError(
            f"{config_path}: num_classes is {label_count}, but the weights have {actual}. Correct it."
        )
    return config, norm_eps


def _resolve_classes(
    checkpoint: Checkpoint, config: TorchvisionConfig, names: tuple[str, ...] | None
) -> tuple[str, ...]:
    class_count = _count_labels(checkpoint, config) - config.first_label
    try:
        return checkpoint.resolve_classes(names, class_count)
    except LpldError as error:
        if config.kind == "fasterrcnn" or config.first_label == 0:
            raise
        raise LpldError(
            f"{error} If label 0 is a class, set first_label: 0 in weights_config=FILE."
        ) from None


def _count_labels(checkpoint: Checkpoint, config: TorchvisionConfig) -> int:
    """The library's `num_classes`. Also checks the anchor count, on which that of a dense head depends."""
    is_two_stage = config.kind == "fasterrcnn"
    regressor = "rpn.head.bbox_pred.weight" if is_two_stage else "head.regression_head.bbox_reg.weight"
    anchor_count = checkpoint.get_row_count(regressor) // 4
    configured_count = len(config.anchor_sizes[0]) * len(config.aspect_ratios)
    if anchor_count != configured_count:
        raise LpldError(
            f"{checkpoint.path}: has {anchor_count} anchors per cell, not {configured_count}. "
            "Give the anchor_sizes and aspect_ratios of its training in weights_config=FILE."
        )
    if is_two_stage:
        return checkpoint.get_row_count("roi_heads.box_predictor.cls_score.weight")
    return checkpoint.get_row_count("head.classification_head.cls_logits.weight") // anchor_count


def _load_tensors(detector: TorchvisionDetector, checkpoint: Checkpoint) -> None:
    renames: list[Any] = [*LEGACY_RENAMES]
    if detector.config.kind == "retinanet":
        renames.append(LEGACY_RETINANET_RENAME)
    remaining = {}
    for name, tensor in checkpoint.tensors.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        if not name.endswith("num_batches_tracked"):
            remaining[name] = tensor
    for name, destination in detector.model.state_dict().items():
        if name not in remaining:
            raise checkpoint.create_tensor_error(name, "is missing")
        tensor = remaining.pop(name)
        if tensor.shape != destination.shape:
            cause = f"has the shape {tuple(tensor.shape)}, not {tuple(destination.shape)}"
            raise checkpoint.create_tensor_error(name, cause)
        if not tensor.isfinite().all():
            raise checkpoint.create_tensor_error(name, "holds NaN or infinity")
        destination.copy_(tensor)
    if unexpected := next(filter(DETECTION_MODULES.match, remaining), None):
        raise checkpoint.create_tensor_error(unexpected, f"is not part of {detector.name}")
    if remaining:
        checkpoint.assumptions.append(
            f"no box depends on {len(remaining)} tensors, such as {next(iter(remaining))}"
        )


def _fold_norm_eps(detector: nn.Module, eps: float) -> None:
    """Rescale each BatchNorm's weight, so that it computes with the default eps what it did with `eps`."""
    for norm in detector.modules():
        if isinstance(norm, FrozenBatchNorm2d):
            norm.weight.mul_(((norm.running_var + norm.eps) / (norm.running_var + eps)).sqrt())


def _describe_settings(config: TorchvisionConfig, norm_eps: float) -> list[str]:
    arguments = config.get_builder_arguments()
    sizes = "; ".join(", ".join(f"{size:g}" for size in level) for level in config.anchor_sizes)
    descriptions = [
        "whatever no weights_config= states is torchvision's default",
        f"anchor sizes {sizes}; ratios {', '.join(f'{ratio:g}' for ratio in config.aspect_ratios)}",
        f"min_size {arguments['min_size']}, max_size {arguments['max_size']}; BatchNorm eps {norm_eps:g}",
    ]
    if config.kind != "fasterrcnn":
        descriptions.append(f"the first class has the label {config.first_label} (first_label)")
    elif config.backbone == "mobilenet_v3_large" and "min_size" not in config.arguments:
        descriptions.append("it is not the 320 variant, whose weights_config= is in docs/torchvision.md")
    return descriptions


def export_files(detector: Detector, format: str, directory: Path) -> dict[str, bytes]:
    assert isinstance(detector, TorchvisionDetector)
    config = detector.config
    arguments = config.get_builder_arguments()
    if format == "onnx":
        metadata = {
            "resize": "tensor",
            "short_side": arguments["min_size"],
            "max_side": arguments["max_size"],
        }
        return {
            ONNX_FILE: export_onnx(DetectionGraph(detector), torch.zeros(3, 150, 200), detector, metadata)
        }
    if format != "torchvision":
        raise LpldError(f"format={format} is not possible for {detector.name}. Use torchvision or onnx.")
    # For a model of one of the library's builders, this leaves only arguments that the builder takes.
    defaults = get_default_anchors(config.kind, config.backbone) | {"first_label": 1}
    extras = {
        name: getattr(config, name) for name, default in defaults.items() if getattr(config, name) != default
    }
    settings = {"num_classes": len(detector.classes) + config.first_label} | arguments | extras
    # A plain dict has no module versions, so a live BatchNorm2d loads it without num_batches_tracked.
    return {
        WEIGHTS_FILE: serialize_with_torch(dict(detector.model.state_dict())),
        CONFIG_FILE: f"{json.dumps(settings, indent=1)}\n".encode(),
    }

"""Import and export of Detectron2's Faster R-CNN."""

import math
import re
import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lpld.config.architecture import FasterRcnnConfig
from lpld.models.checkpoint import Checkpoint
from lpld.models.faster_rcnn.convert.detectron2_config import (
    ANCHOR_RATIOS,
    ANCHOR_SIZES,
    FlatConfig,
    find_config,
    format_config,
    read_config,
)
from lpld.models.faster_rcnn.convert.detectron2_keys import (
    BACKBONE_NAME,
    BOX_HEAD,
    DEFAULTS,
    FPN_BUILDER,
    NUM_CLASSES,
    RESNET_BUILDER,
    RESNETS,
    ROI_HEADS,
    RPN,
    broadcast_to_levels,
    convert_from_detectron2,
    convert_to_detectron2,
)
from lpld.models.faster_rcnn.convert.fields import check_equivalent, create_export_error, describe_settings
from lpld.models.faster_rcnn.convert.layouts import PREDICTOR, get_detectron2_layout
from lpld.models.faster_rcnn.model import FasterRcnn
from lpld.models.serialization import serialize_with_torch
from lpld.utils.errors import LpldError

WEIGHTS_FILE = "detectron2.pth"
CONFIG_FILE = "detectron2.yaml"

LPLD_AUTHORS_CONFIG: FlatConfig = {
    ANCHOR_SIZES: [[128, 256, 512]],
    f"{RPN}.POST_NMS_TOPK_TEST": 300,
    "INPUT.MIN_SIZE_TEST": 600,
}
ZOO_FPN_CONFIG: FlatConfig = {
    f"{RESNETS}.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
    "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
    ANCHOR_SIZES: [[32], [64], [128], [256], [512]],
    f"{RPN}.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
    f"{RPN}.PRE_NMS_TOPK_TRAIN": 2000,
    f"{RPN}.POST_NMS_TOPK_TRAIN": 1000,
    f"{RPN}.PRE_NMS_TOPK_TEST": 1000,
    f"{ROI_HEADS}.NAME": "StandardROIHeads",
    f"{ROI_HEADS}.IN_FEATURES": ["p2", "p3", "p4", "p5"],
    f"{BOX_HEAD}.NAME": "FastRCNNConvFCHead",
    f"{BOX_HEAD}.NUM_FC": 2,
    f"{BOX_HEAD}.POOLER_RESOLUTION": 7,
}
PRESETS = {  # (backbone, anchors per position): the origin of the settings, and the settings
    (RESNET_BUILDER, 9): ("the LPLD and IRG authors'", LPLD_AUTHORS_CONFIG),
    (RESNET_BUILDER, 15): ("the model zoo's", {}),
    (FPN_BUILDER, 3): ("the model zoo's", ZOO_FPN_CONFIG),
}
UNSUPPORTED_PARTS = {  # a pattern in a tensor's name: the part that it reveals
    r"^backbone\..*vgg": "a VGG backbone",
    r"^backbone\.net\.": "a ViT backbone",
    r"relative_position_bias_table": "a Swin backbone",
    r"\.dwconv\.": "a ConvNeXt backbone",
    r"^backbone\.bottom_up\.s1\.": "a RegNet backbone",
    r"conv2_offset": "deformable convolutions",
    r"box_predictor\.\d": "a cascade of box heads",
    r"^backbone\.res5\.": "a dilated res5 (DC5)",
    r"\.res3\.7\.": "a ResNet-152 backbone",
}
DEFAULT_LOSSES: FlatConfig = {  # they do not affect inference
    f"{RPN}.BBOX_REG_LOSS_TYPE": "smooth_l1",
    f"{RPN}.BBOX_REG_LOSS_WEIGHT": 1,
    f"{RPN}.LOSS_WEIGHT": 1,
    f"{RPN}.BOUNDARY_THRESH": -1,
    f"{ROI_HEADS}.PROPOSAL_APPEND_GT": True,
    f"{ROI_HEADS}.LOSS": "CrossEntropy",  # a key of Unbiased Teacher and Adaptive Teacher
    f"{BOX_HEAD}.BBOX_REG_LOSS_TYPE": "smooth_l1",
    f"{BOX_HEAD}.BBOX_REG_LOSS_WEIGHT": 1,
    f"{BOX_HEAD}.TRAIN_ON_PRED_BOXES": False,
    f"{BOX_HEAD}.USE_FED_LOSS": False,
}


def import_detectron2(
    checkpoint: Checkpoint, config_path: Path | None, classes: Sequence[str] | None
) -> FasterRcnn:
    """The settings come from `config_path`, else from a config beside the checkpoint, else from a preset."""
    if part := _find_unsupported_part(checkpoint):
        raise LpldError(
            f"{checkpoint.path}: is a Detectron2 model with {part}, which lpld does not support. "
            "Give a C4 or FPN model on a ResNet-50 or ResNet-101 with BatchNorm."
        )
    inferred = _infer_config(checkpoint)
    if config_path:
        architecture = _apply_config(checkpoint, inferred, config_path)
    elif adjacent_path := find_config(checkpoint.path):
        architecture = _apply_config(checkpoint, inferred, adjacent_path)
        checkpoint.assumptions.append(
            f"its settings are those of {adjacent_path.name}, in the same directory"
        )
        checkpoint.assumptions += describe_settings(architecture)
    else:
        architecture = _apply_preset(checkpoint, inferred)
    detector = FasterRcnn(architecture, checkpoint.resolve_classes(classes, inferred[NUM_CLASSES]))
    return get_detectron2_layout(architecture).load_checkpoint(detector, checkpoint)


def _find_unsupported_part(checkpoint: Checkpoint) -> str | None:
    for pattern, part in UNSUPPORTED_PARTS.items():
        if checkpoint.has_tensor(pattern):
            return part
    if not checkpoint.has_tensor(r"^backbone\.(bottom_up\.)?res2\."):
        name = next(
            (name for name in checkpoint.tensors if re.match(r"backbone\.(?!fpn_)", name)), "no tensor"
        )
        return f"a backbone that is not Detectron2's ResNet ({name})"
    if checkpoint.has_tensor(r"\.norm\.") and not checkpoint.has_tensor(r"\.norm\.running_"):
        return "GroupNorm"
    for name, tensor in checkpoint.tensors.items():
        if name.endswith("res2.0.conv2.weight") and tensor.dim() == 4 and tensor.shape[0] != tensor.shape[1]:
            return "a ResNeXt backbone"
    return None


def _round_numbers(values: Iterable[Any]) -> list[float]:
    """Remove the rounding errors of fp32."""
    return [float(f"{value:.6g}") for value in values]


def _infer_config(checkpoint: Checkpoint) -> FlatConfig:
    """The settings that the tensors determine."""
    tensors = checkpoint.tensors
    depth = 18
    if checkpoint.has_tensor(r"\.conv3\."):
        depth = 101 if checkpoint.has_tensor(r"\.res4\.\d\d\.") else 50
    config: FlatConfig = {
        BACKBONE_NAME: FPN_BUILDER if checkpoint.has_tensor(r"^backbone\.bottom_up\.") else RESNET_BUILDER,
        f"{RESNETS}.DEPTH": depth,
        NUM_CLASSES: checkpoint.get_row_count(f"{PREDICTOR}.cls_score.weight") - 1,
    }
    # Old releases saved the following buffers with the weights.
    for name in {"pixel_mean", "pixel_std"} & tensors.keys():
        config[f"MODEL.{name.upper()}"] = _round_numbers(tensors[name].flatten())
    for name in sorted(name for name in tensors if ".cell_anchors." in name):
        anchors = tensors[name].double()
        widths, heights = (anchors[:, 2:] - anchors[:, :2]).T
        for key, values in ((ANCHOR_SIZES, (widths * heights).sqrt()), (ANCHOR_RATIOS, heights / widths)):
            config.setdefault(key, []).append(list(dict.fromkeys(_round_numbers(values))))
    return config


def _are_values_close(configured: Any, inferred: Any) -> bool:
    if isinstance(configured, list) and isinstance(inferred, list):
        if isinstance(inferred[0], list):
            configured = broadcast_to_levels(configured, len(inferred))
        return len(configured) == len(inferred) and all(map(_are_values_close, configured, inferred))
    if isinstance(configured, int | float) and isinstance(inferred, float):
        return math.isclose(configured, inferred, rel_tol=1e-4)
    return configured == inferred


def _apply_config(checkpoint: Checkpoint, inferred: FlatConfig, path: Path) -> FasterRcnnConfig:
    configured = {BACKBONE_NAME: RESNET_BUILDER} | read_config(path)
    for key in sorted(configured.keys() & inferred.keys()):
        if not _are_values_close(configured[key], inferred[key]):
            raise LpldError(
                f"{path}: {key} is {reprlib.repr(configured[key])}, but the tensors of {checkpoint.path} "
                f"imply {inferred[key]}. Give the config that they were trained with as weights_config=."
            )
    changed_losses = [
        key for key, default in DEFAULT_LOSSES.items() if configured.get(key, default) != default
    ]
    if changed_losses:
        checkpoint.assumptions.append(
            f"adaptation may use Detectron2's default for {', '.join(changed_losses)}"
        )
    return convert_from_detectron2(inferred | configured, path)


def _apply_preset(checkpoint: Checkpoint, inferred: FlatConfig) -> FasterRcnnConfig:
    backbone = inferred[BACKBONE_NAME]
    anchor_count = checkpoint.get_row_count("proposal_generator.rpn_head.objectness_logits.weight")
    if (backbone, anchor_count) not in PRESETS:
        if ANCHOR_SIZES not in inferred:
            raise LpldError(
                f"{checkpoint.path}: has {anchor_count} anchors per position, but not their sizes. "
                "Give its Detectron2 config: weights_config=FILE."
            )
        anchor_count = 3 if backbone == FPN_BUILDER else 15  # the model zoo's preset, with the stored anchors
    origin, preset = PRESETS[backbone, anchor_count]
    config = DEFAULTS | preset | inferred
    if config["MODEL.PIXEL_MEAN"][:1] > config["MODEL.PIXEL_MEAN"][-1:]:
        # ImageNet's mean in RGB order marks a backbone that was converted from torchvision.
        config |= {"INPUT.FORMAT": "RGB", f"{RESNETS}.STRIDE_IN_1X1": False}
    architecture = convert_from_detectron2(config, checkpoint.path)
    checkpoint.assumptions.append(
        f"its settings are {origin}, since there is no config.yaml or weights_config="
    )
    checkpoint.assumptions += describe_settings(architecture)
    return architecture


def export_detectron2(detector: FasterRcnn, directory: Path) -> dict[str, bytes]:
    architecture = detector.architecture
    if architecture.backbone.name == "vgg16":
        raise create_export_error(architecture, "Detectron2", "it has no VGG backbone")
    if architecture.pyramid and architecture.pyramid.finest_only:
        raise create_export_error(architecture, "Detectron2", "its FPN has a map for every stage")
    config = convert_to_detectron2(architecture)
    unused_field = "head.fcs" if architecture.head.kind == "res5" else "head.res5_stride"
    exported = convert_from_detectron2(config, architecture.name)
    check_equivalent(architecture, exported, "Detectron2", ("backbone.norm_eps", unused_field))
    config |= {
        "VERSION": 2,
        NUM_CLASSES: len(detector.classes),
        "MODEL.WEIGHTS": str(directory.absolute() / WEIGHTS_FILE),
        "INPUT.MIN_SIZE_TRAIN": [architecture.pixels.short_side],
        "INPUT.MAX_SIZE_TRAIN": architecture.pixels.max_side,
    }
    state_dict = get_detectron2_layout(architecture).export_state_dict(detector)
    return {
        WEIGHTS_FILE: serialize_with_torch({"model": state_dict}),
        CONFIG_FILE: format_config(config).encode(),
    }

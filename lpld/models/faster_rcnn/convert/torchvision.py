"""torchvision's `fasterrcnn_resnet50_fpn` and `fasterrcnn_resnet50_fpn_v2`, import and export."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lpld.config.architecture import FasterRcnnConfig
from lpld.data.text import create_parse_error, parse_number, read_yaml
from lpld.models.checkpoint import Checkpoint
from lpld.models.faster_rcnn.convert.fields import (
    build_architecture,
    check_equivalent,
    create_export_error,
    describe_settings,
    flatten_architecture,
)
from lpld.models.faster_rcnn.convert.layouts import DEFAULT_NORM_EPS, PREDICTOR, get_torchvision_layout
from lpld.models.faster_rcnn.model import FasterRcnn
from lpld.models.serialization import serialize_with_torch

WEIGHTS_FILE = "torchvision.pth"
CONFIG_FILE = "torchvision.json"

V1_FIELDS: dict[str, Any] = {
    "name": "fasterrcnn_resnet50_fpn",
    "pixels.short_side": 800,
    "pixels.resize": "tensor",
    "pixels.pad_to": 32,
    "backbone.last_stage": 5,
    "pyramid.first_stage": 2,
    "rpn.anchor_sizes": [[32], [64], [128], [256], [512]],
    "rpn.whole_pixel_anchors": True,
    "rpn.smooth_l1_beta": 1 / 9,
    "rpn.min_size": 1e-3,
    "rpn.train_pre_nms": 2000,
    "rpn.test_pre_nms": 1000,
    "rpn.test_post_nms": 1000,
    "head.kind": "fc",
    "head.sampling_ratio": 2,
    "head.aligned": False,
    "head.smooth_l1_beta": 1 / 9,
}
V2_FIELDS = V1_FIELDS | {
    "name": "fasterrcnn_resnet50_fpn_v2",
    "pyramid.norm": True,
    "rpn.convs": 2,
    "head.convs": 4,
    "head.fcs": 1,
}
FIELD_BY_ARGUMENT = {  # the keyword arguments of the two builders
    "min_size": "pixels.short_side",
    "max_size": "pixels.max_side",
    "image_mean": "pixels.mean",
    "image_std": "pixels.std",
    "rpn_pre_nms_top_n_train": "rpn.train_pre_nms",
    "rpn_post_nms_top_n_train": "rpn.train_post_nms",
    "rpn_pre_nms_top_n_test": "rpn.test_pre_nms",
    "rpn_post_nms_top_n_test": "rpn.test_post_nms",
    "rpn_nms_thresh": "rpn.nms_iou",
    "rpn_fg_iou_thresh": "rpn.foreground_iou",
    "rpn_bg_iou_thresh": "rpn.background_iou",
    "rpn_batch_size_per_image": "rpn.samples",
    "rpn_positive_fraction": "rpn.positive_share",
    "box_score_thresh": "head.min_score",
    "box_nms_thresh": "head.nms_iou",
    "box_detections_per_img": "head.max_detections",
    "box_fg_iou_thresh": "head.foreground_iou",
    "box_bg_iou_thresh": "head.foreground_iou",
    "box_batch_size_per_image": "head.samples",
    "box_positive_fraction": "head.positive_share",
    "bbox_reg_weights": "head.box_weights",
}
FIELD_BY_KEY = FIELD_BY_ARGUMENT | {  # with the settings that torchvision takes as objects
    "norm_eps": "backbone.norm_eps",
    "anchor_sizes": "rpn.anchor_sizes",
    "aspect_ratios": "rpn.anchor_ratios",
}
UNIT_SCALE_ARGUMENTS = ("image_mean", "image_std")  # on 0–1, and natively on 0–255
TRAINING_FIELDS = ("backbone.frozen_stages", "rpn.smooth_l1_beta", "head.smooth_l1_beta")


def _read_config(path: Path, class_count: int) -> dict[str, Any]:
    config = read_yaml(path)
    num_classes = config.pop("num_classes", None)
    if num_classes not in (None, str(class_count + 1)):
        raise create_parse_error(
            path, None, f"num_classes is {num_classes}, but the weights have {class_count + 1}"
        )
    if unknown_keys := sorted(config.keys() - FIELD_BY_KEY.keys()):
        remedy = f"For torchvision weights, weights_config= may set {', '.join(FIELD_BY_KEY)}."
        raise create_parse_error(path, None, f"{unknown_keys[0]} is not a supported setting", remedy)
    return config


def _apply_settings(
    default_fields: dict[str, Any], settings: dict[str, Any], origin: Path
) -> FasterRcnnConfig:
    fields = default_fields | {FIELD_BY_KEY[key]: value for key, value in settings.items()}
    for key in settings.keys() & UNIT_SCALE_ARGUMENTS:
        try:
            fields[FIELD_BY_KEY[key]] = [round(255 * parse_number(value), 6) for value in settings[key]]
        except ValueError as error:
            raise create_parse_error(origin, None, f"{key} is not a list of three numbers") from error
    return build_architecture(fields, origin, {FIELD_BY_KEY[key]: key for key in settings})


def import_torchvision(
    checkpoint: Checkpoint, config_path: Path | None, classes: Sequence[str] | None
) -> FasterRcnn:
    class_count = checkpoint.get_row_count(f"{PREDICTOR}.cls_score.weight") - 1
    legacy_names = checkpoint.has_tensor(r"^rpn\.head\.conv\.(weight|bias)")
    # The COCO_V1 weights predate the eps of frozen BatchNorm, and torchvision still runs them without it.
    is_coco_v1 = legacy_names and not checkpoint.has_tensor("num_batches_tracked")
    is_v2 = checkpoint.has_tensor(r"^roi_heads\.box_head\.\d")
    fields = (V2_FIELDS if is_v2 else V1_FIELDS) | {
        "backbone.norm_eps": 0 if is_coco_v1 else DEFAULT_NORM_EPS
    }
    settings = checkpoint.stored_settings | (_read_config(config_path, class_count) if config_path else {})
    architecture = _apply_settings(fields, settings, config_path or checkpoint.path)
    checkpoint.assumptions.append(
        f"what neither the file nor weights_config= sets is the default of {architecture.name}"
    )
    checkpoint.assumptions += describe_settings(architecture)
    detector = FasterRcnn(architecture, checkpoint.resolve_classes(classes, class_count))
    return get_torchvision_layout(architecture, legacy_names).load_checkpoint(detector, checkpoint)


def export_torchvision(detector: FasterRcnn) -> dict[str, bytes]:
    architecture = detector.architecture
    if architecture.backbone.name != "resnet50" or not architecture.pyramid:
        raise create_export_error(
            architecture, "torchvision", "its Faster R-CNN is a ResNet-50 with a feature pyramid"
        )
    fields = flatten_architecture(architecture)
    default_fields = V2_FIELDS if architecture.pyramid.norm else V1_FIELDS
    exported_fields = default_fields | {field: fields[field] for field in FIELD_BY_ARGUMENT.values()}
    exported = build_architecture(exported_fields, architecture.name)
    check_equivalent(architecture, exported, "torchvision", ("backbone.norm_eps", *TRAINING_FIELDS))

    arguments: dict[str, Any] = {"num_classes": len(detector.classes) + 1}
    arguments |= {argument: fields[field] for argument, field in FIELD_BY_ARGUMENT.items()}
    for argument in UNIT_SCALE_ARGUMENTS:
        arguments[argument] = [round(value / 255, 9) for value in arguments[argument]]
    state_dict = get_torchvision_layout(architecture).export_state_dict(detector)
    return {
        WEIGHTS_FILE: serialize_with_torch(state_dict),
        CONFIG_FILE: f"{json.dumps(arguments, indent=1)}\n".encode(),
    }

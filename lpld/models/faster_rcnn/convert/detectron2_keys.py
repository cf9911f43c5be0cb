"""Translation between Detectron2's config keys and a `FasterRcnnConfig`."""

import re
import reprlib
from difflib import get_close_matches
from typing import Any

from lpld.config.architecture import FasterRcnnConfig
from lpld.models.faster_rcnn.backbones import get_stage_channels
from lpld.models.faster_rcnn.convert.detectron2_config import (
    ANCHOR_RATIOS,
    ANCHOR_SIZES,
    RENAMED_KEYS,
    FlatConfig,
)
from lpld.models.faster_rcnn.convert.fields import build_architecture, flatten_architecture
from lpld.utils.errors import LpldError

RESNETS = "MODEL.RESNETS"
RPN = "MODEL.RPN"
ROI_HEADS = "MODEL.ROI_HEADS"
BOX_HEAD = "MODEL.ROI_BOX_HEAD"
BACKBONE_NAME = "MODEL.BACKBONE.NAME"
NUM_CLASSES = f"{ROI_HEADS}.NUM_CLASSES"
RESNET_BUILDER = "build_resnet_backbone"
FPN_BUILDER = "build_resnet_fpn_backbone"

FIELDS: dict[str, tuple[str, Any]] = {  # key: the native field, and Detectron2's default
    "INPUT.MIN_SIZE_TEST": ("pixels.short_side", 800),
    "INPUT.MAX_SIZE_TEST": ("pixels.max_side", 1333),
    "MODEL.PIXEL_MEAN": ("pixels.mean", [103.53, 116.28, 123.675]),
    "MODEL.PIXEL_STD": ("pixels.std", [1.0, 1.0, 1.0]),
    "MODEL.BACKBONE.FREEZE_AT": ("backbone.frozen_stages", 2),
    f"{RESNETS}.STRIDE_IN_1X1": ("backbone.stride_in_1x1", True),
    "MODEL.FPN.OUT_CHANNELS": ("pyramid.channels", 256),
    ANCHOR_SIZES: ("rpn.anchor_sizes", [[32, 64, 128, 256, 512]]),
    "MODEL.ANCHOR_GENERATOR.OFFSET": ("rpn.anchor_offset", 0.0),
    "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": ("rpn.min_size", 0),
    f"{RPN}.BBOX_REG_WEIGHTS": ("rpn.box_weights", [1.0, 1.0, 1.0, 1.0]),
    f"{RPN}.BATCH_SIZE_PER_IMAGE": ("rpn.samples", 256),
    f"{RPN}.POSITIVE_FRACTION": ("rpn.positive_share", 0.5),
    f"{RPN}.SMOOTH_L1_BETA": ("rpn.smooth_l1_beta", 0.0),
    f"{RPN}.NMS_THRESH": ("rpn.nms_iou", 0.7),
    f"{RPN}.PRE_NMS_TOPK_TRAIN": ("rpn.train_pre_nms", 12000),
    f"{RPN}.POST_NMS_TOPK_TRAIN": ("rpn.train_post_nms", 2000),
    f"{RPN}.PRE_NMS_TOPK_TEST": ("rpn.test_pre_nms", 6000),
    f"{RPN}.POST_NMS_TOPK_TEST": ("rpn.test_post_nms", 1000),
    f"{ROI_HEADS}.BATCH_SIZE_PER_IMAGE": ("head.samples", 512),
    f"{ROI_HEADS}.POSITIVE_FRACTION": ("head.positive_share", 0.25),
    f"{ROI_HEADS}.SCORE_THRESH_TEST": ("head.min_score", 0.05),
    f"{ROI_HEADS}.NMS_THRESH_TEST": ("head.nms_iou", 0.5),
    f"{BOX_HEAD}.POOLER_RESOLUTION": ("head.pool_size", 14),
    f"{BOX_HEAD}.POOLER_SAMPLING_RATIO": ("head.sampling_ratio", 0),
    f"{BOX_HEAD}.NUM_CONV": ("head.convs", 0),
    f"{BOX_HEAD}.FC_DIM": ("head.width", 1024),
    f"{BOX_HEAD}.BBOX_REG_WEIGHTS": ("head.box_weights", [10.0, 10.0, 5.0, 5.0]),
    f"{BOX_HEAD}.SMOOTH_L1_BETA": ("head.smooth_l1_beta", 0.0),
    "TEST.DETECTIONS_PER_IMAGE": ("head.max_detections", 100),
}
REQUIRED_VALUES: FlatConfig = {  # any other value builds an unsupported model
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.ANCHOR_GENERATOR.NAME": "DefaultAnchorGenerator",
    "MODEL.PROPOSAL_GENERATOR.NAME": "RPN",
    "MODEL.FPN.FUSE_TYPE": "sum",
    f"{RESNETS}.NORM": "FrozenBN",
    f"{RESNETS}.NUM_GROUPS": 1,
    f"{RESNETS}.WIDTH_PER_GROUP": 64,
    f"{RESNETS}.STEM_OUT_CHANNELS": 64,
    f"{RESNETS}.RES5_DILATION": 1,
    f"{RESNETS}.DEFORM_ON_PER_STAGE": [False] * 4,
    f"{RPN}.HEAD_NAME": "StandardRPNHead",
    f"{BOX_HEAD}.CLS_AGNOSTIC_BBOX_REG": False,
}
DEFAULTS: FlatConfig = (
    {key: default for key, (_, default) in FIELDS.items()}
    | REQUIRED_VALUES
    | {
        "INPUT.FORMAT": "BGR",
        BACKBONE_NAME: RESNET_BUILDER,
        f"{RESNETS}.DEPTH": 50,
        f"{RESNETS}.RES2_OUT_CHANNELS": 256,
        f"{RESNETS}.OUT_FEATURES": ["res4"],
        "MODEL.FPN.IN_FEATURES": [],
        "MODEL.FPN.NORM": "",
        ANCHOR_RATIOS: [[0.5, 1.0, 2.0]],
        f"{RPN}.IN_FEATURES": ["res4"],
        f"{RPN}.CONV_DIMS": [-1],
        f"{RPN}.IOU_THRESHOLDS": [0.3, 0.7],
        f"{ROI_HEADS}.NAME": "Res5ROIHeads",
        f"{ROI_HEADS}.IN_FEATURES": ["res4"],
        f"{ROI_HEADS}.IOU_THRESHOLDS": [0.5],
        f"{BOX_HEAD}.NAME": "",
        f"{BOX_HEAD}.POOLER_TYPE": "ROIAlignV2",
        f"{BOX_HEAD}.NUM_FC": 0,
        f"{BOX_HEAD}.CONV_DIM": 256,
        f"{BOX_HEAD}.NORM": "",
        f"{BOX_HEAD}.USE_SIGMOID_CE": False,  # unknown to release 0.6, so it is not exported
    }
)
BATCH_NORMS = "BN|SyncBN|nnSyncBN|naiveSyncBN"
# key: a pattern of values, and the value that gives the same inference. Forks such as Unbiased Teacher and
# Adaptive Teacher subclass the stock modules to change their losses.
EQUIVALENT_VALUES = {
    "MODEL.META_ARCHITECTURE": ("(?i).*(RCNN|PanopticFPN).*", "GeneralizedRCNN"),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("PseudoLabRPN", "RPN"),
    f"{ROI_HEADS}.NAME": ("StandardROIHeadsPseudoLab", "StandardROIHeads"),
    f"{RESNETS}.NORM": (BATCH_NORMS, "FrozenBN"),
    "MODEL.FPN.NORM": (BATCH_NORMS, "FrozenBN"),
    f"{BOX_HEAD}.NORM": (BATCH_NORMS, "FrozenBN"),
}
CHOICES = {
    BACKBONE_NAME: (RESNET_BUILDER, FPN_BUILDER),
    f"{ROI_HEADS}.NAME": ("Res5ROIHeads", "StandardROIHeads"),
}
LIST_ITEM_FIELDS = {  # native field: the key of a list, and an index into it
    "backbone.last_stage": (f"{RESNETS}.OUT_FEATURES", -1),
    "pyramid.first_stage": ("MODEL.FPN.IN_FEATURES", 0),
    "rpn.anchor_ratios": (ANCHOR_RATIOS, 0),
    "rpn.background_iou": (f"{RPN}.IOU_THRESHOLDS", 0),
    "rpn.foreground_iou": (f"{RPN}.IOU_THRESHOLDS", -1),
    "head.foreground_iou": (f"{ROI_HEADS}.IOU_THRESHOLDS", 0),
}
KEY_BY_FIELD = (
    {field: key for key, (field, _) in FIELDS.items()}
    | {field: key for field, (key, _) in LIST_ITEM_FIELDS.items()}
    | {"backbone.name": f"{RESNETS}.DEPTH", "head.fcs": f"{BOX_HEAD}.NUM_FC"}
)
STAGE_BY_NAME = {f"res{stage}": stage for stage in range(2, 6)}


def broadcast_to_levels(value: Any, level_count: int) -> Any:
    """An anchor setting may be one list, a list of one list, or a list for each level."""
    if not isinstance(value, list) or not value:
        return value
    lists = value if isinstance(value[0], list) else [value]
    return lists * level_count if len(lists) == 1 else lists


def convert_to_detectron2(architecture: FasterRcnnConfig) -> FlatConfig:
    """The Detectron2 config that is closest to `architecture`."""
    backbone = architecture.backbone
    fpn = architecture.pyramid
    rpn = architecture.rpn
    head = architecture.head
    first_stage = fpn.first_stage if fpn else backbone.last_stage
    stages = [f"res{stage}" for stage in range(first_stage, backbone.last_stage + 1)]
    levels = [f"p{stride.bit_length() - 1}" for stride in architecture.strides] if fpn else stages

    fields = flatten_architecture(architecture)
    config = dict(REQUIRED_VALUES)
    for key, (field, default) in FIELDS.items():
        if field in fields:  # Detectron2 refuses an int for a float, and the reverse
            config[key] = type(default)(fields[field])
    config |= {
        "INPUT.FORMAT": "BGR" if architecture.pixels.bgr else "RGB",
        BACKBONE_NAME: FPN_BUILDER if fpn else RESNET_BUILDER,
        f"{RESNETS}.DEPTH": int(backbone.name.removeprefix("resnet")),
        f"{RESNETS}.RES2_OUT_CHANNELS": 64 if backbone.name == "resnet18" else 256,
        f"{RESNETS}.OUT_FEATURES": stages,
        ANCHOR_RATIOS: [list(rpn.anchor_ratios) for _ in levels],
        f"{RPN}.IN_FEATURES": list(levels),
        f"{RPN}.CONV_DIMS": [-1] * rpn.convs,
        f"{RPN}.IOU_THRESHOLDS": [rpn.background_iou, rpn.foreground_iou],
        f"{ROI_HEADS}.NAME": "Res5ROIHeads" if head.kind == "res5" else "StandardROIHeads",
        f"{ROI_HEADS}.IN_FEATURES": levels[:-1] or list(levels),
        f"{ROI_HEADS}.IOU_THRESHOLDS": [head.foreground_iou],
        f"{BOX_HEAD}.POOLER_TYPE": "ROIAlignV2" if head.aligned else "ROIAlign",
    }
    if fpn:
        config |= {"MODEL.FPN.IN_FEATURES": list(stages), "MODEL.FPN.NORM": "FrozenBN" if fpn.norm else ""}
    if head.kind == "fc":
        config |= {f"{BOX_HEAD}.NAME": "FastRCNNConvFCHead", f"{BOX_HEAD}.NUM_FC": head.fcs}
    if head.kind == "fc" and head.convs:
        channels = fpn.channels if fpn else get_stage_channels(backbone, backbone.last_stage)
        config |= {f"{BOX_HEAD}.NORM": "FrozenBN", f"{BOX_HEAD}.CONV_DIM": channels}
    return config


def convert_from_detectron2(overrides: FlatConfig, origin: object) -> FasterRcnnConfig:
    """Apply `overrides` to Detectron2's defaults. Raises for a setting that the native model lacks."""
    _check_key_spelling(overrides, origin)
    config = DEFAULTS | overrides
    for key, (pattern, equivalent) in EQUIVALENT_VALUES.items():
        if re.fullmatch(pattern, str(config[key])):
            config[key] = equivalent
    _check_values(config, REQUIRED_VALUES | {f"{BOX_HEAD}.USE_SIGMOID_CE": False}, origin)
    for key, choices in CHOICES.items():
        if config[key] not in choices:
            raise _create_value_error(origin, key, config[key], " or ".join(choices))
    level_count = len(_get_list(config, f"{RPN}.IN_FEATURES", origin))
    for key in (ANCHOR_SIZES, ANCHOR_RATIOS):
        config[key] = broadcast_to_levels(config[key], level_count)
    architecture = build_architecture(_convert_to_fields(config, origin), origin, KEY_BY_FIELD)
    _check_values(config, convert_to_detectron2(architecture), origin)
    return architecture


def _convert_to_fields(config: FlatConfig, origin: object) -> dict[str, Any]:
    has_fpn = config[BACKBONE_NAME] == FPN_BUILDER
    has_res5_head = config[f"{ROI_HEADS}.NAME"] == "Res5ROIHeads"
    depth = config[f"{RESNETS}.DEPTH"]
    fields = {
        "name": f"Detectron2's R{depth}{'-FPN' if has_fpn else '-C4' if has_res5_head else ''}",
        "pixels.bgr": config["INPUT.FORMAT"] == "BGR",
        "backbone.name": f"resnet{depth}",
        "rpn.convs": len(_get_list(config, f"{RPN}.CONV_DIMS", origin)),
        "head.aligned": config[f"{BOX_HEAD}.POOLER_TYPE"] != "ROIAlign",
    }
    for key, (field, _) in FIELDS.items():
        if has_fpn or not field.startswith("pyramid."):
            fields[field] = config[key]
    for field, (key, index) in LIST_ITEM_FIELDS.items():
        if has_fpn or not field.startswith("pyramid."):
            item = _get_list(config, key, origin)[index]
            fields[field] = STAGE_BY_NAME.get(str(item), item)
    if has_res5_head:
        fields["head.res5_stride"] = 2
    else:
        fields |= {"head.kind": "fc", "head.fcs": config[f"{BOX_HEAD}.NUM_FC"]}
    if has_fpn:
        fields["pyramid.norm"] = config["MODEL.FPN.NORM"] == "FrozenBN"
        if fields["backbone.last_stage"] in STAGE_BY_NAME.values():
            fields["pixels.pad_to"] = 2 ** fields["backbone.last_stage"]
    return fields


def _get_list(config: FlatConfig, key: str, origin: object) -> list[Any]:
    if not isinstance(config[key], list) or not config[key]:
        raise _create_value_error(origin, key, config[key], "a list")
    return config[key]


def _check_values(config: FlatConfig, expected_values: FlatConfig, origin: object) -> None:
    for key, expected in expected_values.items():
        if config[key] != expected:
            raise _create_value_error(origin, key, config[key], repr(expected))


def _check_key_spelling(config: FlatConfig, origin: object) -> None:
    """Forks add keys, so an unknown key is an error only if it is a likely typo or replaces a section."""
    known_keys = [*DEFAULTS, *RENAMED_KEYS, NUM_CLASSES]
    for key in sorted(config.keys() - set(known_keys)):
        if config[key] != "" and any(known_key.startswith(f"{key}.") for known_key in known_keys):
            raise _create_value_error(origin, key, config[key], "a section of keys")
        section, _, name = key.rpartition(".")
        siblings = [known.rpartition(".")[2] for known in known_keys if known.rpartition(".")[0] == section]
        if matches := get_close_matches(name, siblings, n=1, cutoff=0.9):
            raise LpldError(f"{origin}: there is no key {key}. Did you mean {section}.{matches[0]}?")


def _create_value_error(origin: object, key: str, value: Any, expected: str) -> LpldError:
    return LpldError(
        f"{origin}: {key} is {reprlib.repr(value)}, but lpld supports only {expected} for this detector. "
        "Check that it is the model's config; docs/weights.md lists the supported models."
    )

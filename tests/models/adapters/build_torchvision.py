"""Tiny torchvision detectors with random weights, built by the library's classes."""

import json
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from lpld.models.loading import load_model

KINDS = ("retinanet", "fcos", "fasterrcnn")
CLASSES = ("bus", "car", "person")
FPN_CHANNELS = 64
SIZE_ARGUMENTS = {"min_size": 64, "max_size": 96}
ARGUMENTS = {
    "retinanet": SIZE_ARGUMENTS | {"detections_per_img": 50},
    "fcos": SIZE_ARGUMENTS | {"detections_per_img": 50},
    "fasterrcnn": SIZE_ARGUMENTS
    | {"rpn_post_nms_top_n_test": 40, "box_batch_size_per_image": 32, "rpn_score_thresh": 0.0},
}


@torch.no_grad()
def randomize_model(model):
    """Set BatchNorm's statistics, and scale the output layers so that the scores spread."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.fill_(0.3)  # a near-linear network does not amplify rounding errors
    model.train().backbone(nn.functional.interpolate(torch.randn(4, 3, 8, 8), 64))
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and not name.startswith("backbone"):
            is_classifier = name.endswith(("cls_logits", "cls_score"))
            is_regressor = name.endswith(("bbox_reg", "bbox_pred"))
            nn.init.kaiming_normal_(layer.weight).mul_(3 if is_classifier else 0.3 if is_regressor else 1)
    if isinstance(model, detection.FCOS):
        model.head.regression_head.bbox_reg.bias.fill_(1.5)
        model.head.classification_head.cls_logits.bias.fill_(-1)
    return model.eval()


def build_library_model(kind, classes=CLASSES):
    return deepcopy(_build_library_model(kind, len(classes) + 1))


@cache
def _build_library_model(kind, label_count):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        body = models.mobilenet_v3_small(norm_layer=partial(nn.BatchNorm2d, eps=1e-5)).features
        if kind == "fasterrcnn":
            backbone = BackboneWithFPN(body, {"9": "0", "12": "1"}, [96, 576], FPN_CHANNELS)
            anchors = detection.rpn.AnchorGenerator([[32, 64, 128, 256, 512]] * 3, [0.5, 1, 2])
            model = detection.FasterRCNN(
                backbone, label_count, rpn_anchor_generator=anchors, **ARGUMENTS[kind]
            )
        else:
            extra_levels = LastLevelP6P7(FPN_CHANNELS, FPN_CHANNELS)
            layers = {"4": "0", "9": "1", "12": "2"}
            backbone = BackboneWithFPN(body, layers, [40, 96, 576], FPN_CHANNELS, extra_levels)
            model_type = detection.FCOS if kind == "fcos" else detection.RetinaNet
            model = model_type(backbone, label_count, **ARGUMENTS[kind])
        return randomize_model(model)


def import_state_dict(directory, state_dict, arguments, classes=CLASSES):
    torch.save(state_dict, directory / "model.pth")
    (directory / "config.json").write_text(json.dumps(arguments))
    return load_model(directory / "model.pth", directory / "config.json", classes)


def build_tiny_model(kind, classes=CLASSES):
    state_dict = build_library_model(kind, classes).state_dict()
    with TemporaryDirectory() as directory:
        return import_state_dict(Path(directory), state_dict, ARGUMENTS[kind], classes)

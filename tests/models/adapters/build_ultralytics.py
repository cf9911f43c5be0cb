"""Tiny YOLO models with random weights, built and saved by Ultralytics."""

from copy import deepcopy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from lpld.models.adapters.ultralytics import import_weights
from lpld.models.adapters.ultralytics.library import DetectionModel
from lpld.models.registry import ImportRequest

KINDS = ("yolov8", "yolo11", "yolo26")
CLASSES = ("bus", "car", "person")
IMAGE_SIZE = 96


def build_library_model(kind, classes=CLASSES):
    return deepcopy(_build_library_model(kind, tuple(classes)))


@cache
def _build_library_model(kind, classes):
    from ultralytics.nn.tasks import yaml_model_load

    # C2PSA needs at least 128 channels.
    yaml = yaml_model_load(f"{kind}n.yaml") | {"scales": {"n": [0.1, 0.125, 1024]}}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = DetectionModel(yaml, nc=len(classes), verbose=False)
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1
                layer.weight.fill_(0.3)  # a near-linear network does not amplify rounding errors
        model(nn.functional.interpolate(torch.rand(4, 3, 12, 12), IMAGE_SIZE))  # sets the running statistics
        for name, layer in model.model[-1].named_modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                is_classifier = "cv3" in name
                layer.weight.mul_(15 if is_classifier else 3)  # spreads the scores and the boxes
                layer.bias.fill_(-3.5 if is_classifier else 1.5)
                if len(layer.bias) == 64:
                    layer.bias.copy_(-0.7 * torch.arange(16).repeat(4))  # DFL bins: small boxes
    model.names = dict(enumerate(classes))
    return model.eval()


def save_checkpoint(path, model=None, ema=None, image_size=IMAGE_SIZE):
    """In the library's layout, which stores fp16."""
    content = {"model": model and deepcopy(model).half(), "ema": ema and deepcopy(ema).half()}
    torch.save(content | {"train_args": {"imgsz": image_size, "task": "detect"}}, path)
    return path


def build_tiny_model(kind, classes=CLASSES):
    with TemporaryDirectory() as directory:
        path = save_checkpoint(Path(directory, "model.pt"), build_library_model(kind, classes))
        return import_weights(ImportRequest(path))

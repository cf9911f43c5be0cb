"""Random models and the comparison of detections. Detectron2's interpreter imports this without lpld."""

import math
import zlib
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

BOX_TOLERANCE = 0.1  # pixels
SCORE_TOLERANCE = 1e-3
OUTPUT_STD_BY_SUFFIX = {
    ("cls_score", "classifier"): 2.5,
    ("objectness_logits", "cls_logits"): 1.5,
    ("bbox_pred", "anchor_deltas", "regressor"): 0.3,
}
# Factors on He initialization that keep the activations near 1 and spread the scores.
GAIN_BY_SUFFIX = {"stem.conv1.weight": 0.005, "anchor_deltas.weight": 0.03, "bbox_pred.weight": 0.2}


class Agreement(NamedTuple):
    expected_count: int
    actual_count: int
    matched_count: int
    max_box_error: float | None  # among the matched detections
    max_score_error: float | None


def compare_detections(expected, actual):
    """Both arguments have one (boxes, scores, classes) per image."""
    expected_count = 0
    box_errors = []
    score_errors = []
    for expected_detections, actual_detections in zip(expected, actual, strict=True):
        boxes, scores, classes = map(np.asarray, actual_detections)
        for box, score, label in zip(*map(np.asarray, expected_detections), strict=True):
            expected_count += 1
            if not (classes == label).any():
                continue
            distances = np.where(classes == label, np.abs(boxes - box).max(1), np.inf)
            score_distances = np.abs(scores - score)
            nearest = np.lexsort((score_distances, distances))[0]
            if distances[nearest] <= BOX_TOLERANCE and score_distances[nearest] <= SCORE_TOLERANCE:
                box_errors.append(float(distances[nearest]))
                score_errors.append(float(score_distances[nearest]))
    return Agreement(
        expected_count,
        actual_count=sum(len(boxes) for boxes, _, _ in actual),
        matched_count=len(box_errors),
        max_box_error=max(box_errors, default=None),
        max_score_error=max(score_errors, default=None),
    )


@torch.no_grad()
def calibrate_random_weights(model, run_inference):
    """Rescale each layer by its output during `run_inference()`, so that scores and boxes vary."""
    for module in model.modules():
        if hasattr(module, "running_var"):
            module.running_var.uniform_(0.5, 1.5)
            module.weight.uniform_(0.5, 1)
            module.running_mean.normal_(0, 0.1)
            module.bias.normal_(0, 0.1)
    names = {
        module: name for name, module in model.named_modules() if isinstance(module, nn.Conv2d | nn.Linear)
    }

    def rescale_layer(layer, inputs, output):
        hooks[layer].remove()
        for suffixes, target_std in OUTPUT_STD_BY_SUFFIX.items():
            if names[layer].endswith(suffixes):
                std, mean = torch.std_mean(output.transpose(0, 1).flatten(1), 1)
                layer.weight *= target_std / std.mean()
                layer.bias.sub_(mean).mul_(target_std / std.mean())
                break
        else:
            layer.weight /= output.std()
        return layer.forward(*inputs)

    hooks = {layer: layer.register_forward_hook(rescale_layer) for layer in names}
    run_inference()
    return model


def generate_state_dict(shapes):
    """Weights that depend only on Detectron2's tensor names and `shapes`, in every version of NumPy."""
    state_dict = {}
    for name, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        if len(shape) > 1:
            gain = next((gain for suffix, gain in GAIN_BY_SUFFIX.items() if name.endswith(suffix)), 1)
            values *= gain * math.sqrt(6 / math.prod(shape[1:]))
        elif name.endswith("norm.running_var"):
            values = 1 + 0.5 * values
        elif name.endswith("norm.weight"):
            values = 0.7 + 0.2 * values
        else:
            values *= 0.1
        state_dict[name] = torch.from_numpy(values).float()
    return state_dict


def generate_image(width=150, height=100):
    """An RGB array (height, width, 3) of uint8, made of random 9 × 9 blocks."""
    blocks = np.random.RandomState(width).randint(256, size=(height // 9 + 1, width // 9 + 1, 3))
    return blocks.repeat(9, 0).repeat(9, 1)[:height, :width].astype(np.uint8)


def patch_randperm():
    """Make a permutation depend only on its length, so that two detectors draw the same samples."""

    def create_permutation(length, **_):
        return torch.from_numpy(np.random.RandomState(0).permutation(length))

    return patch("torch.randperm", create_permutation)

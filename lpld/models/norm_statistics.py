"""The mean and variance of the outputs of a detector's BatchNorm layers, and a correction of their drift."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lpld.models.base import Detector

Moments = Mapping[str, Tensor]  # name in `Detector.get_norm_layers` → (2, C): mean and variance

VARIANCE_FLOOR = 0.01  # relative to the layer's mean variance; bounds the scale of a dead channel


def get_stored_moments(detector: Detector) -> Moments:
    """The moments that the running statistics imply. They are the source's if BatchNorm was trained."""
    layers: dict[str, Any] = detector.get_norm_layers()
    moments = {}
    for name, norm in layers.items():
        scale = norm.weight * (norm.running_var + getattr(norm, "eps", 1e-5)).rsqrt()
        moments[name] = torch.stack([norm.bias, scale.square() * norm.running_var]).detach().float()
    return moments


def _compute_correction(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and shift (C,) that turn outputs with the `actual` moments into the `expected` ones."""
    floor = VARIANCE_FLOOR * expected[1].mean() + 1e-12
    scale = ((expected[1] + floor) / (actual[1] + floor)).sqrt()
    return scale, expected[0] - scale * actual[0]


@torch.no_grad()
def measure_moments(detector: Detector, images: Iterable[Tensor], expected: Moments | None = None) -> Moments:
    """With `expected`, only its layers are measured, each behind the corrected layers before it.

    One pass serves all layers, since each is corrected by its running estimate. Later images pass through
    better corrections, and have a larger weight.
    """
    reference = detector.clone().to(detector.device)  # an optimized layer may bypass its hooks
    raw_moments: dict[str, Tensor] = {}
    moments: dict[str, Tensor] = {}

    def record_output(name: str, layer: object, inputs: object, output: Tensor) -> Tensor:
        current = torch.stack([output.mean((0, 2, 3)), output.square().mean((0, 2, 3))])
        raw_moments[name] = raw_moments.get(name, current).lerp(current, image_weight)
        mean, mean_square = raw_moments[name]
        moments[name] = torch.stack([mean, (mean_square - mean.square()).clamp(min=0)])
        if expected is None:
            return output
        scale, shift = _compute_correction(moments[name], expected[name].to(output.device))
        return torch.addcmul(shift[:, None, None], output, scale[:, None, None])

    for name, norm in reference.get_norm_layers().items():
        if expected is None or name in expected:
            norm.register_forward_hook(partial(record_output, name))
    for index, image in enumerate(images):
        image_weight = 1 / (index + 1) if expected is None else 2 / (index + 2)
        reference.run_backbone([image])
    return {name: value.cpu() for name, value in moments.items()}


@torch.no_grad()
def correct_moments(norm: Any, actual: Tensor, expected: Tensor) -> None:
    """Change the affine parameters of the BatchNorm layer `norm` in place."""
    scale, shift = _compute_correction(actual.to(norm.weight.device), expected.to(norm.weight.device))
    norm.weight.mul_(scale)
    norm.bias.mul_(scale).add_(shift)

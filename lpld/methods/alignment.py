"""Alignment of the backbone's BatchNorm outputs on the target with their statistics on the source."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

from torch import Tensor

from lpld.models.base import Detector
from lpld.models.norm_statistics import Moments, correct_moments, measure_moments


class AlignmentResult(NamedTuple):
    confidence_before: float
    confidence_after: float
    is_kept: bool


def measure_confidence(detector: Detector, images: Sequence[Tensor]) -> float:
    """The sum of the detections' squared scores, per image. It approximates the count of confident ones."""
    scores = (detector.predict([image])[0].detections.scores for image in images)
    return sum(float(image_scores.square().sum()) for image_scores in scores) / len(images)


def align_norm_statistics(
    detector: Detector,
    source_moments: Moments,
    images: Sequence[Tensor],
    max_stride: int,
    min_confidence_ratio: float,
) -> AlignmentResult:
    """Correct the norms up to `max_stride` in place, unless the confidence on `images` decreases too much."""
    norms = detector.get_norm_layers(max_stride)
    expected = {name: moments for name, moments in source_moments.items() if name in norms}
    original_states = {name: deepcopy(norms[name].state_dict()) for name in expected}
    confidence_before = measure_confidence(detector, images)
    for name, actual in measure_moments(detector, images, expected).items():
        correct_moments(norms[name], actual, expected[name])
    confidence_after = measure_confidence(detector, images)
    is_kept = confidence_after >= min_confidence_ratio * confidence_before
    if not is_kept:
        for name, state in original_states.items():
            norms[name].load_state_dict(state)
    return AlignmentResult(confidence_before, confidence_after, is_kept)

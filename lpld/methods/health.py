"""A label-free assessment of a teacher: its detections against the source model's on the same images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch

from lpld.box_ops import pairwise_iou
from lpld.config.training import Guard
from lpld.methods.pseudo_labels import filter_by_score
from lpld.structures import Detections
from lpld.utils.console import format_class_names

MIN_COUNT = 10  # ratios of fewer pseudo labels are dominated by noise
MATCH_IOU = 0.5
RETAINED_SCORE_FRACTION = 0.5  # of the threshold; scores near it fluctuate in healthy runs too
TOP_SCORE_COUNT = 3  # further down, a rare class's detections are mostly false positives
MIN_TOP_SCORE = 0.25  # lower top scores are mostly false positives, too noisy to judge one class by

Level = Literal["healthy", "doubtful", "declining", "collapsed"]  # from best to worst


@dataclass(frozen=True)
class PseudoLabelStatistics:
    """One entry per class, over all probe images."""

    image_count: int
    hpl: list[int]
    retained: list[int]  # the source model's HPL that the teacher still detects, with the same class
    top_score: list[
        float
    ]  # the mean of the TOP_SCORE_COUNT highest scores; it also covers a class without HPL


class TeacherStatus(NamedTuple):
    level: Level
    reason: str = ""


def compute_statistics(
    source_hpl: Sequence[Detections], detections: Sequence[Detections], threshold: float, class_count: int
) -> PseudoLabelStatistics:
    """Both sequences have one entry per probe image. `detections` includes those below `threshold`."""
    hpl = torch.zeros(class_count, dtype=torch.long)
    retained = torch.zeros(class_count, dtype=torch.long)
    for expected, actual in zip(source_hpl, detections, strict=True):
        hpl += filter_by_score(actual, threshold).classes.bincount(minlength=class_count)
        actual = filter_by_score(actual, RETAINED_SCORE_FRACTION * threshold)
        is_match = pairwise_iou(expected.boxes, actual.boxes) > MATCH_IOU
        is_match &= expected.classes[:, None] == actual.classes
        retained += expected.classes[is_match.any(1)].bincount(minlength=class_count)
    scores = torch.cat([item.scores for item in detections])
    classes = torch.cat([item.classes for item in detections])
    top_scores = [
        float(scores[classes == index].sort(descending=True).values[:TOP_SCORE_COUNT].sum()) / TOP_SCORE_COUNT
        for index in range(class_count)
    ]
    return PseudoLabelStatistics(len(detections), hpl.tolist(), retained.tolist(), top_scores)


def _get_min_healthy_count(count: int, config: Guard) -> float:
    return min(config.healthy_share * count, count - math.sqrt(count))  # the root is a count's Poisson noise


def get_teacher_status(
    current: PseudoLabelStatistics,
    history: Sequence[PseudoLabelStatistics],
    classes: Mapping[int, str],
    config: Guard,
) -> TeacherStatus:
    """The worst status of the total and of each of `classes`. `history` begins with the source model."""
    source = history[0]
    weak_classes = {index: name for index, name in classes.items() if source.top_score[index] < MIN_TOP_SCORE}
    groups = [{index: name} for index, name in classes.items() if index not in weak_classes]
    statuses = [_get_overall_status(current, history, config)]
    statuses += [_get_group_status(current, source, group, config) for group in (*groups, weak_classes)]
    return max(statuses, key=lambda status: get_args(Level).index(status.level))


def _get_group_status(
    current: PseudoLabelStatistics, source: PseudoLabelStatistics, classes: Mapping[int, str], config: Guard
) -> TeacherStatus:
    """The status of one class, or of several whose statistics are summed."""
    names = format_class_names(list(classes.values()))
    count, source_count = (sum(item.hpl[index] for index in classes) for item in (current, source))
    if source_count >= MIN_COUNT and count + math.sqrt(source_count) < config.collapse_share * source_count:
        return TeacherStatus("collapsed", f"the HPL of {names} decreased from {source_count} to {count}")
    score, source_score = (sum(item.top_score[index] for index in classes) for item in (current, source))
    if source_score < MIN_TOP_SCORE or score >= config.class_score_share * source_score:
        return TeacherStatus("healthy")
    # A moderate decrease does not stop a run: it also occurs while the class's AP increases.
    reason = f"the top scores of {names} decreased by {1 - score / source_score:.0%}"
    return TeacherStatus("collapsed" if score < config.collapse_share * source_score else "doubtful", reason)


def _get_overall_status(
    current: PseudoLabelStatistics, history: Sequence[PseudoLabelStatistics], config: Guard
) -> TeacherStatus:
    count = sum(current.hpl)
    retained = sum(current.retained)
    source_count = sum(history[0].hpl)
    peak_count = max(sum(statistics.hpl) for statistics in history)
    decreased = f"the teacher's HPL on {current.image_count} images decreased from {peak_count} to {count}"
    lost = f"the teacher retains {retained} of the source model's {source_count} HPL"

    if count == 0 < peak_count or (peak_count >= MIN_COUNT and count < config.collapse_share * peak_count):
        return TeacherStatus("collapsed", decreased)
    if source_count >= MIN_COUNT and retained < config.collapse_share * source_count:
        return TeacherStatus("collapsed", lost)
    if count < _get_min_healthy_count(peak_count, config):
        return TeacherStatus("declining", decreased)
    if retained < _get_min_healthy_count(source_count, config):
        return TeacherStatus("doubtful", lost)
    if count < config.healthy_share * source_count:
        return TeacherStatus(
            "doubtful", f"the teacher has {count} HPL, and the source model had {source_count}"
        )
    return TeacherStatus("healthy")

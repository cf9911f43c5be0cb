"""The scores of a split: which classes count, and their average precision by each rule."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from lpld.data.classes import match_classes
from lpld.data.sample import Labels, Split
from lpld.evaluation import voc
from lpld.evaluation.coco import compute_coco_metrics
from lpld.evaluation.predictions import Prediction
from lpld.utils.console import format_class_names
from lpld.utils.errors import LpldError

SCORING_RULE = (
    "VOC 2007 11-point AP at IoU > 0.5, with Detectron2's recall points; difficult objects and crowds "
    "ignored; the mean is over the classes that the model has and that have an object to find"
)


@dataclass(frozen=True)
class Scores:
    """Scores range from 0 to 100. Classes have the dataset's names and order."""

    ap50: float
    per_class: dict[str, float]
    ap50_all_points: float
    per_class_all_points: dict[str, float]
    coco: dict[str, float | None] | None
    instances: dict[str, int]  # objects that are neither difficult nor crowds, of unscored classes too
    unscored: dict[str, str]  # the reason why a class is excluded from the means


def score(
    split: Split,
    predictions: Sequence[Prediction],
    classes: Sequence[str],
    coco: bool = True,
    kept_classes: Collection[int] | None = None,
) -> Scores:
    """Score one prediction per sample. `Prediction.classes` and `kept_classes` index `classes`."""
    check_scorable(split, classes, kept_classes)
    matches = match_scored_classes(split, predictions, classes, kept_classes)
    curves = {name: voc.precision_recall(class_matches) for name, class_matches in matches.items()}
    eleven_point = {name: voc.compute_eleven_point_ap(*curve) for name, curve in curves.items()}
    all_point = {name: voc.compute_all_point_ap(*curve) for name, curve in curves.items()}
    return Scores(
        ap50=fmean(eleven_point.values()),
        per_class=eleven_point,
        ap50_all_points=fmean(all_point.values()),
        per_class_all_points=all_point,
        coco=compute_coco_metrics(list(matches.values()), len(split.samples)) if coco else None,
        instances=_count_instances(split),
        unscored=_get_unscored_classes(split, classes, kept_classes),
    )


def check_scorable(split: Split, classes: Sequence[str], kept_classes: Collection[int] | None = None) -> None:
    """Raise an LpldError that names the cause if no class can be scored. It needs no predictions."""
    if len(_get_unscored_classes(split, classes, kept_classes)) < len(split.classes):
        return
    prefix = f"{split.name}: nothing can be scored, because"
    instances = _count_instances(split)
    if not any(instances.values()) and any(len(labels.boxes) for labels in _get_labels(split).values()):
        raise LpldError(
            f"{prefix} every object has difficult=1 or iscrowd=1, and those are ignored. "
            "Set both to 0 for the objects that should be scored."
        )
    model_classes = classes if kept_classes is None else [classes[index] for index in kept_classes]
    present_classes = [name for name, count in instances.items() if count]
    raise LpldError(
        f"{prefix} it has no object of the model's classes ({format_class_names(model_classes)}). "
        f"Its classes with objects are: {format_class_names(present_classes)}. "
        f"Check its labels and {'classes=' if kept_classes is None else 'keep_classes='}."
    )


def match_split(
    split: Split, predictions: Sequence[Prediction], classes: Sequence[str]
) -> dict[str, voc.Matches]:
    """The matches of each of the split's classes. Samples whose `labels` is None are skipped."""
    if len(predictions) != len(split.samples):
        raise ValueError(f"got {len(predictions)} predictions for {len(split.samples)} samples")
    labels_by_image = _get_labels(split)
    image_indices, labels = list(labels_by_image), list(labels_by_image.values())
    predictions = [predictions[index] for index in image_indices]

    object_images = np.repeat(image_indices, [len(image_labels.classes) for image_labels in labels])
    object_classes = _concatenate(labels, "classes")
    object_boxes = _concatenate(labels, "boxes").astype(float)
    difficult = _concatenate(labels, "difficult")
    crowd = _concatenate(labels, "crowd")
    detection_images = np.repeat(image_indices, [len(prediction.classes) for prediction in predictions])
    detection_classes = _concatenate(predictions, "classes")
    detection_boxes = _concatenate(predictions, "boxes").astype(float)
    scores = _concatenate(predictions, "scores").astype(float)

    matches = {}
    for dataset_class, model_class in enumerate(match_classes(split.classes, classes)):
        rows = np.flatnonzero(object_classes == dataset_class)
        objects = voc.GroundTruth(object_images[rows], object_boxes[rows], difficult[rows], crowd[rows])
        rows = np.flatnonzero(detection_classes == (-1 if model_class is None else model_class))
        name = split.classes[dataset_class]
        matches[name] = voc.match_detections(
            objects, detection_images[rows], detection_boxes[rows], scores[rows]
        )
    return matches


def match_scored_classes(
    split: Split,
    predictions: Sequence[Prediction],
    classes: Sequence[str],
    kept_classes: Collection[int] | None = None,
) -> dict[str, voc.Matches]:
    """`match_split`, restricted to the classes that enter the mean."""
    unscored = _get_unscored_classes(split, classes, kept_classes)
    matches = match_split(split, predictions, classes)
    return {name: class_matches for name, class_matches in matches.items() if name not in unscored}


def _get_labels(split: Split) -> dict[int, Labels]:
    """The labels of the labelled samples, by sample index."""
    labels = {index: sample.labels for index, sample in enumerate(split.samples) if sample.labels is not None}
    if not labels:
        raise LpldError(f"{split.name}: has no labels, so nothing can be scored. Choose a labelled split.")
    return labels


def _count_instances(split: Split) -> dict[str, int]:
    labels = list(_get_labels(split).values())
    is_ignored = _concatenate(labels, "difficult") | _concatenate(labels, "crowd")
    counts = np.bincount(_concatenate(labels, "classes")[~is_ignored], minlength=len(split.classes))
    return dict(zip(split.classes, counts.tolist(), strict=True))


def _get_unscored_classes(
    split: Split, classes: Sequence[str], kept_classes: Collection[int] | None
) -> dict[str, str]:
    """The split's classes that are excluded from the mean, with the reason."""
    instances = _count_instances(split)
    reasons = {}
    for name, model_class in zip(split.classes, match_classes(split.classes, classes), strict=True):
        if model_class is None:
            reasons[name] = "the model has no such class"
        elif kept_classes is not None and model_class not in kept_classes:
            reasons[name] = "keep_classes excludes it"
        elif not instances[name]:
            reasons[name] = "the split has no object to find"
    return reasons


def _concatenate(per_image: Sequence[Labels | Prediction], field: str) -> np.ndarray:
    return np.concatenate([getattr(item, field) for item in per_image])

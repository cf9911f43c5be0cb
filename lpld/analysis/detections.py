"""Statistics of detections: by object size, by recall, by score, and between two models."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import torch

from lpld.analysis.schema import BIN_COUNT, RECALL_POINTS, SCORE_THRESHOLD, SIZE_EDGES, Histogram2d
from lpld.box_ops import pairwise_iou
from lpld.evaluation import voc
from lpld.evaluation.predictions import Prediction


def compute_size_histograms(class_matches: Iterable[voc.Matches]) -> tuple[Histogram2d, Histogram2d]:
    """The true positives and the false negatives at SCORE_THRESHOLD, by the object's width and height."""
    detected_boxes = []
    missed_boxes = []
    for matches in class_matches:
        objects = matches.objects
        is_confident_match = matches.true_positive & (matches.scores >= SCORE_THRESHOLD)
        is_detected = np.zeros(len(objects.boxes), bool)
        is_detected[matches.matched_objects[is_confident_match]] = True
        detected_boxes.append(objects.boxes[is_detected])
        missed_boxes.append(objects.boxes[objects.is_scored & ~is_detected])
    return _count_by_size(np.concatenate(detected_boxes)), _count_by_size(np.concatenate(missed_boxes))


def _count_by_size(boxes: voc.FloatArray) -> Histogram2d:
    edges = [*SIZE_EDGES, np.inf]
    counts, _, _ = np.histogram2d(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1], [edges, edges])
    return counts.astype(int).tolist()


def compute_precision_curve(matches: voc.Matches) -> list[float]:
    """The interpolated precision at RECALL_POINTS."""
    precision, recall = voc.precision_recall(matches)
    return voc.interpolate_precision(precision, recall, np.array(RECALL_POINTS)).round(4).tolist()


def compute_score_histogram(predictions: Sequence[Prediction]) -> list[int]:
    scores = np.concatenate([prediction.scores for prediction in predictions])
    return np.histogram(scores, BIN_COUNT, (0, 1))[0].tolist()


def filter_confident(prediction: Prediction) -> Prediction:
    mask = prediction.scores >= SCORE_THRESHOLD
    return Prediction(prediction.boxes[mask], prediction.scores[mask], prediction.classes[mask])


def count_confident_detections(
    predictions: Sequence[Prediction], classes: Sequence[str], kept_classes: Collection[int] | None = None
) -> dict[str, int]:
    """By class name. Classes that share a name, such as the placeholder N/A, are summed."""
    class_indices = np.concatenate([filter_confident(prediction).classes for prediction in predictions])
    counts: dict[str, int] = {}
    for index, count in enumerate(np.bincount(class_indices, minlength=len(classes)).tolist()):
        if kept_classes is None or index in kept_classes:
            counts[classes[index]] = counts.get(classes[index], 0) + count
    return counts


def count_changed_detections(before: Prediction, after: Prediction) -> int:
    """The confident detections of either model that match none of the other's."""
    before = filter_confident(before)
    after = filter_confident(after)
    iou = pairwise_iou(torch.from_numpy(before.boxes), torch.from_numpy(after.boxes)).numpy()
    is_match = (iou > voc.IOU_THRESHOLD) & (before.classes[:, None] == after.classes)
    return int((~is_match.any(0)).sum() + (~is_match.any(1)).sum())

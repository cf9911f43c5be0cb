"""PASCAL VOC matching and average precision, for one class over all images at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

IOU_THRESHOLD = 0.5  # a match must exceed it
# As in Detectron2. Rounding puts three points just above their tenth, which affects published scores.
RECALL_POINTS = np.arange(0, 1.1, 0.1)

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]


@dataclass(frozen=True)
class GroundTruth:
    """One class's G objects, sorted by image."""

    images: IndexArray  # (G,), indices into the split's samples
    boxes: FloatArray  # (G, 4), x1, y1, x2, y2
    difficult: BoolArray
    crowd: BoolArray

    @property
    def is_scored(self) -> BoolArray:
        return ~(self.difficult | self.crowd)


@dataclass(frozen=True)
class Matches:
    """One class's D detections by descending score. An ignored one is neither a true nor a false positive."""

    objects: GroundTruth
    images: IndexArray  # (D,)
    boxes: FloatArray  # (D, 4)
    scores: FloatArray  # (D,)
    matched_objects: IndexArray  # (D,), the object of a true positive, otherwise -1
    false_positive: BoolArray  # (D,)

    @property
    def true_positive(self) -> BoolArray:
        return self.matched_objects >= 0

    @property
    def missed(self) -> BoolArray:
        """(G,): the false negatives among `objects`."""
        missed = self.objects.is_scored
        missed[self.matched_objects[self.true_positive]] = False
        return missed


def match_detections(
    objects: GroundTruth, images: IndexArray, boxes: FloatArray, scores: FloatArray
) -> Matches:
    """Assign each detection to its object of highest IoU. An object's top-scoring detection is correct."""
    order = np.argsort(-scores, kind="stable")
    images = images[order]
    boxes = boxes[order]
    assignments, is_in_crowd = _assign_detections(objects, images, boxes)

    assigned_rows = np.flatnonzero(assignments >= 0)
    is_difficult = objects.difficult[assignments[assigned_rows]]
    eligible_rows = assigned_rows[~is_difficult]
    object_indices, first_occurrences = np.unique(assignments[eligible_rows], return_index=True)
    matched_objects = np.full(len(order), -1)
    matched_objects[eligible_rows[first_occurrences]] = object_indices
    false_positive = (matched_objects < 0) & ~is_in_crowd
    false_positive[assigned_rows[is_difficult]] = False
    return Matches(objects, images, boxes, scores[order], matched_objects, false_positive)


def _assign_detections(
    objects: GroundTruth, images: IndexArray, boxes: FloatArray
) -> tuple[IndexArray, BoolArray]:
    """Each detection's object of highest IoU or -1, and whether most of its area lies in a crowd."""
    assignments = np.full(len(boxes), -1)
    best_iou = np.full(len(boxes), IOU_THRESHOLD)
    is_in_crowd = np.zeros(len(boxes), bool)
    for rows, object_indices in _iterate_pairs(images, objects.images):
        detection_boxes = boxes[rows]
        object_boxes = objects.boxes[object_indices]
        is_crowd = objects.crowd[object_indices]
        top_left = np.maximum(detection_boxes[:, :2], object_boxes[:, :2])
        bottom_right = np.minimum(detection_boxes[:, 2:], object_boxes[:, 2:])
        intersection = compute_areas(np.hstack([top_left, bottom_right]))
        detection_areas = compute_areas(detection_boxes)
        union = detection_areas + compute_areas(object_boxes) - intersection
        iou = intersection / np.maximum(union, np.finfo(float).tiny)

        is_in_crowd[rows] |= is_crowd & (intersection > IOU_THRESHOLD * detection_areas)
        is_better = ~is_crowd & (iou > best_iou[rows])
        best_iou[rows[is_better]] = iou[is_better]
        assignments[rows[is_better]] = object_indices[is_better]
    return assignments, is_in_crowd


def _iterate_pairs(images: IndexArray, object_images: IndexArray) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Pair all detections with their image's first object, then its second, so that memory stays linear."""
    object_counts = np.bincount(object_images, minlength=images.max(initial=0) + 1)
    ends = object_counts.cumsum()[images]
    starts = ends - object_counts[images]
    rows = np.arange(len(images))
    for offset in range(object_counts.max()):
        rows = rows[starts[rows] + offset < ends[rows]]
        yield rows, starts[rows] + offset


def compute_areas(boxes: FloatArray) -> FloatArray:
    return (boxes[:, 2] - boxes[:, 0]).clip(0) * (boxes[:, 3] - boxes[:, 1]).clip(0)


def precision_recall(matches: Matches) -> tuple[FloatArray, FloatArray]:
    """Precision and recall, 0 to 1, after each detection that is not ignored."""
    true_positives = matches.true_positive[matches.true_positive | matches.false_positive].cumsum()
    precision = true_positives / np.arange(1, len(true_positives) + 1)
    recall = true_positives / max(matches.objects.is_scored.sum(), 1)
    return precision, recall


def compute_envelope(precision: FloatArray) -> FloatArray:
    """The maximum precision at each position of the last axis or after it."""
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]


def interpolate_precision(precision: FloatArray, recall: FloatArray, points: FloatArray) -> FloatArray:
    """The maximum precision at a recall of at least each of `points`, or 0 if it is never reached."""
    return np.append(compute_envelope(precision), 0)[np.searchsorted(recall, points)]


def compute_eleven_point_ap(precision: FloatArray, recall: FloatArray) -> float:
    """VOC 2007 AP, 0 to 100."""
    return 100 * float(interpolate_precision(precision, recall, RECALL_POINTS).mean())


def compute_all_point_ap(precision: FloatArray, recall: FloatArray) -> float:
    """VOC 2010 AP, 0 to 100: the area under the precision envelope."""
    return 100 * float((compute_envelope(precision) * np.diff(recall, prepend=0)).sum())

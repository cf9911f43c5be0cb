import json
from pathlib import Path

import numpy as np
import pytest

from lpld.evaluation import voc
from lpld.evaluation.scores import match_split, score
from tests.evaluation.build import CROWD, DIFFICULT, NORMAL, create_labels, create_prediction, create_split


def score_rows(classes, image_count, objects, detections):
    """Each row is an image index, followed by a row for `create_labels` or `create_prediction`."""
    image_labels = []
    predictions = []
    for image in range(image_count):
        image_labels.append(create_labels(*(row[1:] for row in objects if row[0] == image)))
        predictions.append(create_prediction(*(row[1:] for row in detections if row[0] == image)))
    return score(create_split(classes, *image_labels), predictions, classes, coco=False)


def test_reproduces_detectron2():
    """The objects are the labels of 100 PASCAL VOC 2012 images; the APs are Detectron2's.

    Objects are image, class, x1, y1, x2, y2, difficult; detections are image, class, x, y, w, h, score.
    """
    reference = json.loads(Path(__file__).with_name("voc100.json").read_text())
    classes = list(reference["per_class"])
    detections = [
        (image, category, x, y, x + width, y + height, confidence)
        for image, category, x, y, width, height, confidence in reference["detections"]
    ]
    scores = score_rows(classes, reference["images"], reference["objects"], detections)
    assert scores.per_class == pytest.approx(reference["per_class"], abs=1e-6, rel=0)
    assert scores.ap50 == pytest.approx(reference["ap50"], abs=1e-6, rel=0)


def compute_area(box):
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def compute_intersection(a, b):
    return compute_area((max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])))


def compute_reference_aps(objects, detections):
    """11-point and all-point AP of one class, by a loop over the detections."""
    object_count = sum(row[-1] == NORMAL for row in objects)
    matched_objects = set()
    false_positives = 0
    curve = []
    for image, _, *box, _ in sorted(detections, key=lambda row: -row[-1]):
        best_iou, best_index, best_kind = 0, None, None
        is_in_crowd = False
        for index, (object_image, _, *object_box, kind) in enumerate(objects):
            intersection = compute_intersection(box, object_box) if object_image == image else 0
            iou = intersection / (compute_area(box) + compute_area(object_box) - intersection)
            if kind == CROWD:
                is_in_crowd |= intersection > compute_area(box) / 2
            elif iou > best_iou:
                best_iou, best_index, best_kind = iou, index, kind
        if best_iou > 0.5 and best_kind == DIFFICULT:
            continue
        if best_iou > 0.5 and best_index not in matched_objects:
            matched_objects.add(best_index)
        elif not is_in_crowd:
            false_positives += 1
        true_positives = len(matched_objects)
        curve.append(
            (true_positives / max(true_positives + false_positives, 1), true_positives / object_count)
        )

    def compute_ap(recall_points):
        precisions = [max((p for p, r in curve if r >= point), default=0) for point in recall_points]
        return 100 * np.mean(precisions)

    all_points = [(count + 1) / object_count for count in range(object_count)]
    return compute_ap([0.1 * step for step in range(11)]), compute_ap(all_points)


@pytest.mark.parametrize("seed", range(60))
def test_equals_the_reference_loop(seed):
    """The coarse grid makes tied scores, tied overlaps and an IoU of exactly 0.5 frequent."""
    rng = np.random.default_rng(seed)

    def generate_rows(count, last_column_values):
        corners = rng.integers(0, 3, (count, 2))
        boxes = np.hstack([corners, corners + rng.integers(2, 6, (count, 2))]).tolist()
        rows = [(int(rng.integers(4)), 0, *box, rng.choice(last_column_values)) for box in boxes]
        return sorted(rows, key=lambda row: row[0])

    objects = generate_rows(1, [NORMAL])
    objects += generate_rows(rng.integers(14), [NORMAL] * 5 + [DIFFICULT, DIFFICULT, CROWD])
    detections = generate_rows(rng.integers(40), np.arange(8) / 8)
    scores = score_rows(["car"], 4, objects, detections)
    assert (scores.ap50, scores.ap50_all_points) == pytest.approx(compute_reference_aps(objects, detections))


def test_matches_classify_each_detection_and_object():
    labels = create_labels(
        (0, 0, 0, 10, 10, NORMAL),
        (0, 20, 0, 30, 10, NORMAL),
        (0, 40, 0, 50, 10, DIFFICULT),
        (0, 100, 100, 200, 200, CROWD),
    )
    prediction = create_prediction(
        (0, 20, 0, 30, 10, 0.5),  # a duplicate
        (0, 20, 0, 30, 9, 0.9),
        (0, 40, 0, 50, 10, 0.8),  # on the difficult object
        (0, 110, 110, 120, 120, 0.7),  # in the crowd
        (0, 0, 0, 10, 5, 0.6),  # IoU exactly 0.5
    )
    matches = match_split(create_split(["car"], labels), [prediction], ["car"])["car"]
    assert matches.matched_objects.tolist() == [1, -1, -1, -1, -1]
    assert matches.false_positive.tolist() == [False, False, False, True, True]
    assert matches.missed.tolist() == [True, False, False, False]
    precision, recall = voc.precision_recall(matches)
    assert precision.tolist() == [1, 1 / 2, 1 / 3]
    assert recall.tolist() == [0.5] * 3

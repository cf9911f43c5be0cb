"""Splits and predictions from rows of numbers."""

from pathlib import Path

import numpy as np

from lpld.data.sample import Labels, Sample, Split
from lpld.evaluation.predictions import Prediction

NORMAL, DIFFICULT, CROWD = range(3)


def create_labels(*rows):
    """Each row is class, x1, y1, x2, y2, and one of NORMAL, DIFFICULT and CROWD."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Labels(table[:, 1:5], table[:, 0].astype(np.int64), table[:, 5] == DIFFICULT, table[:, 5] == CROWD)


def create_prediction(*rows):
    """Each row is class, x1, y1, x2, y2, score."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Prediction(table[:, 1:5], table[:, 5], table[:, 0].astype(np.int64))


def create_split(classes, *image_labels, names=None, image_ids=None, category_ids=None):
    names = names or [f"{index}.jpg" for index in range(len(image_labels))]
    image_ids = image_ids or [None] * len(names)
    samples = tuple(
        Sample(Path("/data/images", name), name, (500, 500), labels, image_id=image_id)
        for name, labels, image_id in zip(names, image_labels, image_ids, strict=True)
    )
    return Split("test split", samples, tuple(classes), category_ids=category_ids)


def generate_labels(rng, class_count, kinds=(NORMAL,)):
    """Up to 4 objects, in all of COCO's size ranges."""
    count = rng.integers(5)
    corners = rng.uniform(0, 300, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 150, (count, 1))])
    return create_labels(
        *np.column_stack([rng.integers(class_count, size=count), boxes, rng.choice(kinds, count)])
    )


def generate_prediction(rng, labels, jitter=0.2):
    """Three detections per object, whose corners move by up to `jitter` times the object's width."""
    boxes = labels.boxes.repeat(3, axis=0)
    boxes = boxes + rng.uniform(-jitter, jitter, boxes.shape) * (boxes[:, 2:3] - boxes[:, 0:1])
    return create_prediction(*np.column_stack([labels.classes.repeat(3), boxes, rng.random(len(boxes))]))

"""The twelve COCO metrics. hotcoco computes them; docs/scores.md compares it with torchmetrics."""

from collections.abc import Sequence

import numpy as np

from lpld.evaluation.voc import FloatArray, GroundTruth, Matches, compute_areas

METRIC_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def compute_coco_metrics(class_matches: Sequence[Matches], image_count: int) -> dict[str, float | None]:
    """Each metric from 0 to 100, or None if no object is in its size range."""
    from hotcoco import COCO, COCOeval

    class_objects = [matches.objects for matches in class_matches]
    ground_truth = COCO.from_arrays(
        [{"id": image, "width": 0, "height": 0} for image in range(image_count)],
        [{"id": category, "name": str(category)} for category in range(len(class_objects))],
        np.concatenate([objects.images for objects in class_objects]),
        np.repeat(np.arange(len(class_objects)), [len(objects.images) for objects in class_objects]),
        np.concatenate([convert_to_xywh(objects.boxes) for objects in class_objects]),
        area=np.concatenate([_get_coco_areas(objects) for objects in class_objects]),
        iscrowd=np.concatenate([objects.crowd for objects in class_objects]),
    )
    rows = []
    for category, matches in enumerate(class_matches):
        categories = np.full_like(matches.images, category)
        rows.append(
            np.column_stack([matches.images, convert_to_xywh(matches.boxes), matches.scores, categories])
        )
    evaluator = COCOeval(ground_truth, ground_truth.load_res(np.concatenate(rows)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summary_lines()  # fills `stats` without printing
    return {
        name: 100 * float(value) if value >= 0 else None
        for name, value in zip(METRIC_NAMES, evaluator.stats, strict=True)
    }


def convert_to_xywh(boxes: FloatArray) -> FloatArray:
    """x1, y1, x2, y2 to COCO's x, y, width, height."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def _get_coco_areas(objects: GroundTruth) -> FloatArray:
    # COCO has no `difficult` flag, but it ignores an object whose area is outside every size range.
    return np.where(objects.difficult, -1, compute_areas(objects.boxes))

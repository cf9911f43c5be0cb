import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from lpld.evaluation.scores import score
from lpld.utils.errors import LpldError
from tests.evaluation.build import (
    CROWD,
    DIFFICULT,
    NORMAL,
    create_labels,
    create_prediction,
    create_split,
    generate_labels,
    generate_prediction,
)

BOX = (0, 0, 10, 10)
OTHER_BOX = (50, 50, 60, 60)


def test_classes_are_matched_by_name_and_unscored_ones_have_a_reason():
    labels = create_labels((0, *BOX, NORMAL), (1, *BOX, NORMAL), (2, *BOX, NORMAL), (3, *BOX, DIFFICULT))
    prediction = create_prediction((2, *BOX, 0.5), (0, *OTHER_BOX, 0.9))
    scores = score(
        create_split(["car", "dog", "bus", "cat"], labels), [prediction], ["boat", "cat", "car", "dog"]
    )
    assert scores.per_class == {"car": 100, "dog": 0}
    assert scores.ap50 == scores.ap50_all_points == 50
    assert scores.coco["AP"] == pytest.approx(50)
    assert scores.instances == {"car": 1, "dog": 1, "bus": 1, "cat": 0}
    assert scores.unscored == {"bus": "the model has no such class", "cat": "the split has no object to find"}


def test_no_detections_score_zero():
    scores = score(create_split(["car"], create_labels((0, *BOX, NORMAL))), [create_prediction()], ["car"])
    assert scores.ap50 == scores.ap50_all_points == scores.coco["AP"] == 0


@pytest.mark.parametrize(("second_labels", "expected"), [(None, 100), (create_labels(), 50)])
def test_empty_image_is_scored_and_unlabelled_image_is_not(second_labels, expected):
    split = create_split(["car"], create_labels((0, *BOX, NORMAL)), second_labels)
    scores = score(split, [create_prediction((0, *BOX, 0.5)), create_prediction((0, *BOX, 0.9))], ["car"])
    assert (scores.ap50, scores.coco["AP50"]) == pytest.approx((expected, expected))


def test_coco_metrics_depend_on_iou_and_size(capfd):
    scores = score(
        create_split(["car"], create_labels((0, *BOX, NORMAL))),
        [create_prediction((0, 0, 0, 10, 7.2, 0.5))],
        ["car"],
    )
    assert [scores.coco[name] for name in ("AP", "AP50", "AP75", "APs")] == pytest.approx([50, 100, 0, 50])
    assert scores.coco["APl"] is None
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("kind", "box", "expected"),
    [(DIFFICULT, OTHER_BOX, 100), (DIFFICULT, (51, 51, 53, 53), 50), (CROWD, (51, 51, 53, 53), 100)],
)
def test_detection_inside_an_object_is_ignored_only_for_a_crowd(kind, box, expected):
    split = create_split(["car"], create_labels((0, *BOX, NORMAL), (0, *OTHER_BOX, kind)))
    scores = score(split, [create_prediction((0, *box, 0.9), (0, *BOX, 0.5))], ["car"])
    assert (scores.ap50, scores.coco["AP50"]) == pytest.approx((expected, expected))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "has no labels"),
        (create_labels((0, *BOX, NORMAL)), "dog.*car"),
        (create_labels((1, *BOX, CROWD), (1, *BOX, DIFFICULT)), "every object has difficult=1 or iscrowd=1"),
    ],
)
def test_unscorable_split_is_refused_with_the_cause(labels, message):
    with pytest.raises(LpldError, match=message):
        score(create_split(["car", "dog"], labels), [create_prediction()], ["dog"])


def test_only_kept_classes_are_scored():
    split = create_split(["car", "dog"], create_labels((0, *BOX, NORMAL), (1, *BOX, NORMAL)))
    classes = ["dog", "boat", "car"]
    predictions = [create_prediction((2, *BOX, 0.5))]
    scores = score(split, predictions, classes, kept_classes=(1, 2))
    assert (scores.ap50, scores.coco["AP"]) == pytest.approx((100, 100))
    assert scores.unscored == {"dog": "keep_classes excludes it"}
    with pytest.raises(LpldError, match=r"\(boat\).*keep_classes="):
        score(split, predictions, classes, kept_classes=(1,))


def create_coco_index(image_annotations, class_count):
    """`image_annotations` has, for each image, the boxes, the classes and a dict of further columns."""
    annotations = []
    for image_id, (boxes, classes, columns) in enumerate(image_annotations):
        for row, (x1, y1, x2, y2) in enumerate(boxes.tolist()):
            annotation = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(classes[row])}
            annotation |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            annotations.append(annotation | {name: column[row].item() for name, column in columns.items()})
    index = COCO()
    index.dataset = {
        "images": [{"id": image_id} for image_id in range(len(image_annotations))],
        "categories": [{"id": category_id} for category_id in range(class_count)],
        "annotations": annotations,
    }
    index.createIndex()
    return index


@pytest.mark.parametrize("seed", range(3))
def test_coco_metrics_equal_pycocotools(seed):
    rng = np.random.default_rng(seed)
    image_labels = [generate_labels(rng, 3, [NORMAL] * 5 + [CROWD]) for _ in range(30)]
    predictions = [generate_prediction(rng, labels) for labels in image_labels]
    objects = [(labels.boxes, labels.classes, {"iscrowd": labels.crowd}) for labels in image_labels]
    detections = [(item.boxes, item.classes, {"score": item.scores}) for item in predictions]
    evaluator = COCOeval(create_coco_index(objects, 3), create_coco_index(detections, 3), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    actual = score(create_split("abc", *image_labels), predictions, "abc").coco
    assert list(actual.values()) == pytest.approx(100 * evaluator.stats, abs=1e-6)

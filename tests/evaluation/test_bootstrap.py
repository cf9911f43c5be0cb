import numpy as np
import pytest

from lpld.evaluation.bootstrap import ResampledAp, compute_gain_interval
from lpld.evaluation.scores import match_scored_classes, score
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

CLASSES = tuple("abcd")


def test_resampled_ap_equals_the_score_of_the_resampled_split():
    rng = np.random.default_rng(0)
    image_labels = [generate_labels(rng, len(CLASSES), [NORMAL] * 4 + [DIFFICULT, CROWD]) for _ in range(10)]
    predictions = [generate_prediction(rng, labels, jitter=0.3) for labels in image_labels]
    matches = match_scored_classes(create_split(CLASSES, *image_labels), predictions, CLASSES)
    resamples = rng.integers(10, size=(20, 10))
    expected = []
    for indices in resamples:
        split = create_split(CLASSES, *(image_labels[index] for index in indices))
        expected.append(score(split, [predictions[index] for index in indices], CLASSES, coco=False))
    assert any(len(scores.per_class) < len(matches) for scores in expected)  # a class drops out of the mean
    image_counts = np.array([np.bincount(indices, minlength=10) for indices in resamples], np.int32)
    assert ResampledAp(matches.values())(image_counts) == pytest.approx([scores.ap50 for scores in expected])


def test_interval_is_paired_reproducible_and_contains_the_gain():
    rng = np.random.default_rng(0)
    image_labels = [generate_labels(rng, len(CLASSES)) for _ in range(60)]
    split = create_split(CLASSES, *image_labels)
    before = [generate_prediction(rng, labels, jitter=0.45) for labels in image_labels]
    after = [generate_prediction(rng, labels, jitter=0.1) for labels in image_labels]
    gain = score(split, after, CLASSES).ap50 - score(split, before, CLASSES).ap50
    low, high = compute_gain_interval(split, before, after, CLASSES)
    assert 0 < low < gain < high
    assert compute_gain_interval(split, after, before, CLASSES) == pytest.approx([-high, -low])
    assert compute_gain_interval(split, before, before, CLASSES) == [0, 0]


def test_interval_matches_the_binomial_distribution():
    """`after` detects the only object in 55 of 100 images: recall is 0.45 to 0.65 in 95% of the resamples."""
    split = create_split(["a"], *[create_labels((0, 0, 0, 10, 10, NORMAL))] * 100, None)
    before = [create_prediction()] * 101
    after = [create_prediction((0, 0, 0, 10, 10, 0.9))] * 55 + before[55:]
    assert compute_gain_interval(split, before, after, ["a"]) == pytest.approx([500 / 11, 700 / 11])


def test_single_labelled_image_has_no_interval():
    split = create_split(["a"], create_labels((0, 0, 0, 10, 10, NORMAL)), None)
    assert compute_gain_interval(split, [create_prediction()] * 2, [create_prediction()] * 2, ["a"]) is None

"""The paired bootstrap interval of an AP50 gain. Shapes: B resamples, N images, T true positives."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from lpld.data.sample import Split
from lpld.evaluation import voc
from lpld.evaluation.predictions import Prediction
from lpld.evaluation.scores import match_scored_classes

RESAMPLE_COUNT = 1000
RESAMPLES_PER_CHUNK = 20  # bounds the memory, which is proportional to resamples × detections
PERCENTILES = (2.5, 97.5)
SEED = 0


def compute_gain_interval(
    split: Split,
    before: Sequence[Prediction],
    after: Sequence[Prediction],
    classes: Sequence[str],
    kept_classes: Collection[int] | None = None,
) -> list[float] | None:
    """The 95% percentile interval of AP50(after) − AP50(before), or None with under two labelled images.

    The labelled images are drawn with replacement, and both models are scored on the same resamples.
    """
    labelled = [index for index, sample in enumerate(split.samples) if sample.labels is not None]
    if len(labelled) < 2:
        return None
    ap_before = ResampledAp(match_scored_classes(split, before, classes, kept_classes).values())
    ap_after = ResampledAp(match_scored_classes(split, after, classes, kept_classes).values())
    rng = np.random.default_rng(SEED)
    probabilities = np.full(len(labelled), 1 / len(labelled))
    image_counts = np.zeros((RESAMPLES_PER_CHUNK, len(split.samples)), np.int32)
    gains = []
    for _ in range(RESAMPLE_COUNT // RESAMPLES_PER_CHUNK):
        image_counts[:, labelled] = rng.multinomial(len(labelled), probabilities, RESAMPLES_PER_CHUNK)
        gains.append(ap_after(image_counts) - ap_before(image_counts))
    return np.nanpercentile(np.concatenate(gains), PERCENTILES).tolist()


class ResampledAp:
    """Mean 11-point AP as a function of how often each image is drawn.

    Matching is per image, so it is done once. A resample only reweights objects and detections.
    """

    def __init__(self, class_matches: Collection[voc.Matches]) -> None:
        self.curves = [_WeightedCurve(matches) for matches in class_matches]

    def __call__(self, image_counts: NDArray[np.int32]) -> voc.FloatArray:
        """(B, N) to (B,). A class counts only in resamples that have an object of it; NaN if none has."""
        ap_sum = np.zeros(len(image_counts))
        class_count = np.zeros(len(image_counts))
        for curve in self.curves:
            object_count = image_counts.take(curve.object_images, axis=1).sum(1)
            ap_sum += curve.compute_ap(image_counts, object_count)
            class_count += object_count > 0
        return ap_sum / np.where(class_count > 0, class_count, np.nan)


class _WeightedCurve:
    """One class's precision-recall curve at its true positives, where the envelope has its corners."""

    def __init__(self, matches: voc.Matches) -> None:
        is_counted = matches.true_positive | matches.false_positive
        images = matches.images[is_counted]
        true_positive_ranks = np.flatnonzero(matches.true_positive[is_counted])
        self.object_images = matches.objects.images[matches.objects.is_scored]
        self.true_positive_images = images[true_positive_ranks]
        self.detection_images = images[: true_positive_ranks.max(initial=-1) + 1]
        self.segment_starts = np.append(0, true_positive_ranks[:-1] + 1)  # a segment ends on a true positive

    def compute_ap(self, image_counts: NDArray[np.int32], object_count: voc.IndexArray) -> voc.FloatArray:
        if not len(self.true_positive_images):
            return np.zeros(len(image_counts))
        weights = image_counts.take(self.detection_images, axis=1)
        detections = np.add.reduceat(weights, self.segment_starts, axis=1, dtype=np.int32).cumsum(1)  # (B, T)
        true_positives = image_counts.take(self.true_positive_images, axis=1).cumsum(1)
        precision = true_positives / np.maximum(detections, 1)
        recall = true_positives / np.maximum(object_count, 1)[:, None]
        envelope = np.hstack([voc.compute_envelope(precision), np.zeros((len(precision), 1))])
        indices = np.stack([row.searchsorted(voc.RECALL_POINTS) for row in recall])
        return 100 * np.take_along_axis(envelope, indices, axis=1).mean(1)

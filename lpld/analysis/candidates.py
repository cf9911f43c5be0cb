"""A detector's candidates against the labels: confidence by IoU, and the funnel of LPL mining."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lpld.analysis.schema import BIN_COUNT, FunnelStage, Histogram2d, MiningFunnel
from lpld.box_ops import pairwise_iou
from lpld.config.method import Lpl
from lpld.data.classes import match_classes
from lpld.data.sample import Labels, Split
from lpld.evaluation.inference import ImageResult, InferenceResult
from lpld.evaluation.voc import IOU_THRESHOLD
from lpld.methods.pseudo_labels import (
    MiningStatistics,
    compute_mining_statistics,
    mine_low_confidence_labels,
    select_hpl,
)
from lpld.structures import Detections

NO_MATCH = -1


class _Objects(NamedTuple):
    """An image's ground truth, without crowds and without classes that the model does not predict."""

    boxes: Tensor
    classes: Tensor  # the model's indices
    is_scored: Tensor


class ImageCandidates(NamedTuple):
    """One image's R candidates. Without labels, the last four fields are as for an empty image."""

    hpl: Detections
    statistics: MiningStatistics
    confidence: Tensor  # (R,), the maximum class probability, with background in the softmax
    is_labelled: Tensor  # (R,)
    iou: Tensor  # (R,), the maximum IoU of the reference box with an object
    agrees: Tensor  # (R,), whether the object of highest IoU has the candidate's class
    recovered_objects: Tensor  # (R,), the missed object that the decoded box matches, or NO_MATCH
    missed_count: int  # objects that no HPL matches


class CandidateAnalysis:
    """The candidates in `result.image_results`, prepared for mining at any LPL thresholds."""

    def __init__(
        self,
        split: Split,
        result: InferenceResult,
        classes: Sequence[str],
        hpl_threshold: float,
        hpl_nms_iou: float | None = None,
    ) -> None:
        self.has_labels = any(split.samples[index].labels is not None for index in result.image_results)
        class_mapping = np.full(len(split.classes), NO_MATCH)
        if self.has_labels:
            for dataset_class, model_class in enumerate(match_classes(split.classes, classes)):
                is_kept = result.kept_classes is None or model_class in result.kept_classes
                if model_class is not None and is_kept:
                    class_mapping[dataset_class] = model_class
        self.images: dict[int, ImageCandidates] = {}
        for index, image_result in result.image_results.items():
            hpl = select_hpl(image_result.detections, hpl_threshold, hpl_nms_iou)
            self.images[index] = _analyze_image(image_result, hpl, split.samples[index].labels, class_mapping)

        images = list(self.images.values())
        columns = zip(*(image.statistics for image in images), strict=True)
        self._statistics = MiningStatistics(*map(torch.cat, columns))
        self._is_labelled = torch.cat([image.is_labelled for image in images])
        self._agrees = torch.cat([image.agrees for image in images])
        # Object ids that are unique across images. NO_MATCH stays negative.
        self._recovered_ids = torch.cat(
            [image.recovered_objects * len(images) + offset for offset, image in enumerate(images)]
        )

    def compute_histogram(self) -> Histogram2d:
        """The candidates of the labelled images, by IoU and confidence."""
        iou = torch.cat([image.iou for image in self.images.values()])[self._is_labelled]
        confidence = torch.cat([image.confidence for image in self.images.values()])[self._is_labelled]
        counts, _, _ = np.histogram2d(
            iou.clamp(max=1).numpy(), confidence.numpy(), BIN_COUNT, [(0, 1), (0, 1)]
        )
        return counts.astype(int).tolist()

    def compute_funnel(self, thresholds: Lpl) -> MiningFunnel:
        images = self.images.values()
        masks = (torch.ones_like(self._agrees), *mine_low_confidence_labels(self._statistics, thresholds))
        return MiningFunnel(
            images=len(images),
            hpl=sum(len(image.hpl) for image in images),
            missed=sum(image.missed_count for image in images) if self.has_labels else None,
            stages=[self._summarize_stage(mask) for mask in masks],
        )

    def _summarize_stage(self, mask: Tensor) -> FunnelStage:
        if not self.has_labels:
            return FunnelStage(int(mask.sum()), None, None)
        return FunnelStage(
            boxes=int(mask.sum()),
            agreeing=int((mask & self._agrees).sum()),
            recovered=len(self._recovered_ids[mask & (self._recovered_ids >= 0)].unique()),
            unlabelled=int((mask & ~self._is_labelled).sum()),
        )


def _analyze_image(
    result: ImageResult, hpl: Detections, labels: Labels | None, class_mapping: np.ndarray
) -> ImageCandidates:
    objects = _get_objects(labels, class_mapping)
    candidates = result.candidates
    statistics = compute_mining_statistics(candidates, hpl.boxes)

    iou, nearest, agrees = _find_nearest_objects(objects, result.rescale_to_original(hpl.boxes), hpl.classes)
    is_missed = F.pad(objects.is_scored, (0, 1))  # the appended False is the entry for NO_MATCH
    is_missed[nearest[agrees & (iou > IOU_THRESHOLD)]] = False

    decoded_boxes = result.rescale_to_original(statistics.boxes)
    iou, nearest, agrees = _find_nearest_objects(objects, decoded_boxes, statistics.classes)
    reference_boxes = result.rescale_to_original(candidates.reference_boxes)
    reference_iou, _, _ = _find_nearest_objects(objects, reference_boxes, statistics.classes)
    return ImageCandidates(
        hpl=hpl,
        statistics=statistics,
        confidence=candidates.logits.softmax(1)[:, :-1].amax(1),
        is_labelled=torch.full_like(agrees, labels is not None),
        iou=reference_iou,
        agrees=agrees,
        recovered_objects=nearest.where(agrees & (iou > IOU_THRESHOLD) & is_missed[nearest], NO_MATCH),
        missed_count=int(is_missed.sum()),
    )


def _get_objects(labels: Labels | None, class_mapping: np.ndarray) -> _Objects:
    if labels is None:
        return _Objects(torch.empty(0, 4), torch.empty(0, dtype=torch.long), torch.empty(0, dtype=torch.bool))
    classes = class_mapping[labels.classes]
    mask = (classes != NO_MATCH) & ~labels.crowd
    return _Objects(
        *(torch.from_numpy(column[mask]) for column in (labels.boxes, classes, ~labels.difficult))
    )


def _find_nearest_objects(objects: _Objects, boxes: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Per box: the maximum IoU, that object's index or NO_MATCH, and whether it has the box's class."""
    # The prepended row of zeros stands for NO_MATCH, and is the argmax if no object overlaps.
    iou, padded_indices = F.pad(pairwise_iou(objects.boxes, boxes), (0, 0, 1, 0)).max(0)
    padded_classes = F.pad(objects.classes, (1, 0), value=NO_MATCH)
    return iou, padded_indices - 1, padded_classes[padded_indices] == classes

"""Matching of anchors or proposals to ground truth, and sampling of those that a step trains on.

No shape depends on tensor values, so nothing here synchronizes with the device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from lpld.box_ops import box_area, encode_boxes, pairwise_intersection, pairwise_iou
from lpld.config.architecture import BoxHeadConfig, RpnConfig
from lpld.structures import Targets

IGNORED_AREA_FRACTION = 0.5  # a box with this much of its area in an ignored region is not a negative
MIN_POSITIVE_IOU = 1e-9


class SampledBoxes(NamedTuple):
    """S sampled boxes: positives, then negatives, then rows of weight 0 if there are too few of those."""

    indices: Tensor  # (S,), into the boxes that were sampled from
    boxes: Tensor  # (S, 4)
    weights: Tensor  # (S,), the number of samples that each row represents
    is_positive: Tensor  # (S,)
    classes: Tensor  # (S,), of each positive's ground truth
    target_deltas: Tensor  # (S, 4), from each positive to its ground truth

    def select(self, rows: slice) -> "SampledBoxes":
        return SampledBoxes(*(column[rows] for column in self))

    def compute_box_regression_loss(self, deltas: Tensor, beta: float) -> Tensor:
        """The smooth L1 loss (S,) of the predicted `deltas` (S, 4). It is zero for negatives."""
        loss = F.smooth_l1_loss(deltas, self.target_deltas, beta=beta, reduction="none")
        return loss.sum(1) * self.is_positive


def sample_boxes(
    boxes: Tensor,
    targets: Targets,
    config: RpnConfig | BoxHeadConfig,
    generator: Generator | None,
    max_rows: int | None = None,
) -> SampledBoxes:
    """Sample `config.samples` of `boxes`, or a subsample of `max_rows` whose weights keep a loss unbiased."""
    # The appended empty box matches nothing, so an image without objects needs no special case.
    target_boxes = F.pad(targets.boxes, (0, 0, 0, 1))
    target_classes = F.pad(targets.classes, (0, 1))
    masks, matches = _match_boxes(boxes, target_boxes, targets.ignored, config)

    available_positives, available_negatives = masks.sum(1)
    positive_count = available_positives.clamp(max=int(config.samples * config.positive_share))
    negative_count = available_negatives.minimum(config.samples - positive_count)
    positive_rows = positive_count
    negative_rows = negative_count
    if max_rows:  # positives carry most of the gradient, so they get up to half of the rows
        positive_rows = positive_count.clamp(max=max_rows // 2)
        negative_rows = negative_count.minimum(max_rows - positive_rows)

    rows = torch.arange(min(max_rows or config.samples, len(boxes)), device=boxes.device)
    is_positive = rows < positive_rows
    positives, negatives = _shuffle_indices(masks, len(rows), generator)
    indices = positives.where(is_positive, negatives[(rows - positive_rows).clamp(min=0)])
    weights = (positive_count / positive_rows).where(is_positive, negative_count / negative_rows)
    weights = weights.where(rows < positive_rows + negative_rows, 0)

    boxes = boxes[indices]
    matches = matches[indices]
    deltas = encode_boxes(boxes, target_boxes[matches], config.box_weights).where(is_positive[:, None], 0)
    return SampledBoxes(indices, boxes, weights, is_positive, target_classes[matches], deltas)


def _match_boxes(
    boxes: Tensor, target_boxes: Tensor, ignored_boxes: Tensor | None, config: RpnConfig | BoxHeadConfig
) -> tuple[Tensor, Tensor]:
    """The masks (2, A) of the positives and the negatives, and the index (A,) of each box's best target."""
    ious = pairwise_iou(target_boxes, boxes)
    areas = box_area(boxes)
    best_ious, matches = ious.max(0)
    is_positive = best_ious >= max(config.foreground_iou, MIN_POSITIVE_IOU)
    is_negative = areas > 0
    if isinstance(config, RpnConfig):  # each target's best anchors are positive, whatever their IoU
        is_positive |= (ious == ious.amax(1, keepdim=True).clamp(min=MIN_POSITIVE_IOU)).any(0)
        is_negative &= best_ious < config.background_iou
    if ignored_boxes is not None and len(ignored_boxes):
        is_negative &= pairwise_intersection(ignored_boxes, boxes).amax(0) < IGNORED_AREA_FRACTION * areas
    return torch.stack([is_positive, is_negative & ~is_positive]), matches


def _shuffle_indices(masks: Tensor, count: int, generator: Generator | None) -> Tensor:
    """`count` indices for each mask: its true entries in random order, followed by false entries."""
    keys = torch.rand(masks.shape[1], generator=generator, device=masks.device)
    return keys.where(masks, -1).topk(count).indices

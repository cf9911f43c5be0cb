"""High-confidence pseudo labels (HPL), and the mining of low-confidence pseudo labels (LPL)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from lpld.box_ops import pairwise_iou
from lpld.config.method import Lpl
from lpld.structures import Candidates, Detections

DUPLICATE_IOU = 0.5


def filter_by_score(detections: Detections, threshold: float) -> Detections:
    return detections.filter(detections.scores > threshold)


def select_hpl(detections: Detections, threshold: float, nms_iou: float | None = None) -> Detections:
    """Eq. 2. `nms_iou` is for a detector whose detections have not passed through NMS."""
    hpl = filter_by_score(detections, threshold)
    return hpl if nms_iou is None else hpl[batched_nms(hpl.boxes, hpl.scores, hpl.classes, nms_iou)]


def select_uncertain_boxes(detections: Detections, hpl: Detections, threshold: float) -> Tensor:
    """The boxes (I, 4) of the detections above `threshold` that are neither HPL nor duplicates of one."""
    boxes = filter_by_score(detections, threshold).boxes
    return boxes[(pairwise_iou(hpl.boxes, boxes) <= DUPLICATE_IOU).all(0)]


class MiningStatistics(NamedTuple):
    """The inputs of the three filters, for each of the teacher's R candidates."""

    boxes: Tensor  # (R, 4), refined for the arg-max class
    overlap: Tensor  # (R,), the maximum IoU with an HPL; infinite if the image has none, so it gets no LPL
    background: Tensor  # (R,), the background probability
    confidence: Tensor  # (R,), the maximum of q, the softmax over the foreground logits
    classes: Tensor  # (R,), the arg-max of q


def compute_mining_statistics(candidates: Candidates, hpl_boxes: Tensor) -> MiningStatistics:
    boxes = candidates.select_boxes(candidates.logits.argmax(1))
    confidence, classes = candidates.logits[:, :-1].softmax(1).max(1)
    overlap = (
        pairwise_iou(hpl_boxes, boxes).amax(0) if len(hpl_boxes) else torch.full_like(confidence, torch.inf)
    )
    return MiningStatistics(boxes, overlap, candidates.logits.softmax(1)[:, -1], confidence, classes)


class MiningMasks(NamedTuple):
    """Masks (R,) of the candidates that remain after each filter. The last one marks the LPL."""

    after_iou: Tensor
    after_bg: Tensor
    after_lc: Tensor


def mine_low_confidence_labels(statistics: MiningStatistics, thresholds: Lpl) -> MiningMasks:
    after_iou = statistics.overlap <= thresholds.tau_iou  # Eq. 3
    after_bg = after_iou & (statistics.background <= thresholds.tau_bg)  # Eq. 4
    after_lc = after_bg & (statistics.confidence >= thresholds.tau_lc)  # Eq. 5
    return MiningMasks(after_iou, after_bg, after_lc)

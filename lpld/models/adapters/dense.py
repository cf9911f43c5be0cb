"""What the convolutional adapters share: candidates from a dense head, NMS, and the strides of a backbone.

Shapes, besides those of `lpld.structures`: B images, A anchors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d, batched_nms

from lpld.box_ops import clip_boxes
from lpld.config.model import AdaptationRecipe
from lpld.models.base import LossOptions
from lpld.structures import Candidates, Detections, ImageSize, Targets

MAX_CANDIDATES = 1000
ANCHOR_SIZE_WEIGHT = 1000  # pixels per unit of log size, so that size takes precedence over position
ALIGNMENT_CHUNK_SIZE = 64  # bounds the memory of the (R, A) distance matrix

# Sigmoid scores are lower than a box head's. AdamW's step size does not depend on the scale of the losses.
# Zooming out turns confident pseudo labels into examples of the small objects that the teacher misses.
DENSE_RECIPE = AdaptationRecipe(
    epochs=4,
    optimizer="adamw",
    lr=1e-4,
    warmup_steps=10,
    clip=10,
    hpl_threshold=0.4,
    ignore_threshold=0.1,
    scale_range=(0.55, 1.1),
)


@dataclass(frozen=True)
class AnchorPredictions:
    """A dense head's fp32 predictions for one image. The anchors of one cell are consecutive rows."""

    boxes: Tensor  # (A, 4), decoded
    logits: Tensor  # (A, K), of sigmoid scores
    anchors: Tensor  # (A, 4); for an anchor point, its cell
    cell_features: Tensor  # (cell count, D), the input of the classification layer

    def select_candidates(self, indices: Tensor) -> Candidates:
        anchors_per_cell = len(self.anchors) // len(self.cell_features)
        return Candidates(
            boxes=self.boxes[indices, None],
            logits=F.pad(self.logits[indices], (0, 1)),
            reference_boxes=self.anchors[indices],
            embeddings=self.cell_features[indices // anchors_per_cell].float(),
        )

    def select_best_candidates(self, class_mask: Tensor) -> Candidates:
        """The anchors with the highest score among the classes in `class_mask` (K,)."""
        best_logits = self.logits.where(class_mask, -torch.inf).amax(1)
        return self.select_candidates(best_logits.topk(min(MAX_CANDIDATES, len(best_logits))).indices)

    def find_nearest_anchors(self, reference_boxes: Tensor) -> Tensor:
        """Indices (R,): among the anchors of the most similar size, the one with the nearest centre."""
        anchors = _encode_geometry(self.anchors)
        chunks = _encode_geometry(reference_boxes).split(ALIGNMENT_CHUNK_SIZE)
        return torch.cat([torch.cdist(chunk, anchors).argmin(1) for chunk in chunks])


def _encode_geometry(boxes: Tensor) -> Tensor:
    corners = boxes.double()  # cdist expands the square, which cancels in fp32
    sizes = (corners[:, 2:] - corners[:, :2]).clamp(min=1)
    return torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, ANCHOR_SIZE_WEIGHT * sizes.log()], 1)


def _is_center_inside(anchors: Tensor, boxes: Tensor) -> Tensor:
    centers = (anchors[:, None, :2] + anchors[:, None, 2:]) / 2
    return ((centers >= boxes[:, :2]) & (centers <= boxes[:, 2:])).all(2).any(1)


def align_with_teacher(
    predictions: Sequence[AnchorPredictions],
    targets: Sequence[Targets],
    teacher_candidates: Sequence[Candidates] | None,
    options: LossOptions,
) -> tuple[list[Candidates], Tensor]:
    """The student's rows for `teacher_candidates`, and the mask (B, A) of the anchors with a class loss.

    With `options.classification=False` only the aligned anchors lose their class loss. Unlike a box head, a
    dense head has no RPN to reject background, and a few dozen soft labels cannot train thousands of anchors.
    """
    aligned = []
    masks = []
    for index, (prediction, target) in enumerate(zip(predictions, targets, strict=True)):
        anchors = prediction.anchors
        has_class_loss = torch.ones_like(anchors[:, 0], dtype=torch.bool)
        if target.ignored is not None:
            is_ignored = _is_center_inside(anchors, target.ignored.to(anchors.device))
            has_class_loss = ~is_ignored | _is_center_inside(anchors, target.boxes.to(anchors.device))
        if teacher_candidates is not None:
            indices = prediction.find_nearest_anchors(teacher_candidates[index].reference_boxes)
            aligned.append(prediction.select_candidates(indices))
            if not options.classification:
                has_class_loss[indices] = False
        masks.append(has_class_loss)
    return aligned, torch.stack(masks)


def mask_gradient(logits: Tensor, mask: Tensor) -> Tensor:
    """`logits` with a gradient only where `mask` is set. The libraries' losses take no per-anchor weights."""
    return logits.where(mask, logits.detach())


def select_detections(
    boxes: Tensor,
    scores: Tensor,
    image_size: ImageSize,
    min_score: float,
    nms_iou: float,
    max_detections: int,
) -> Detections:
    """Score threshold, per-class NMS and limit, for `boxes` (R, K, 4) or (R, 1, 4) and `scores` (R, K)."""
    rows, classes = (scores > min_score).nonzero().unbind(1)
    boxes = boxes.expand(-1, scores.shape[1], -1)[rows, classes]
    scores = scores[rows, classes]
    kept = batched_nms(boxes, scores, classes, nms_iou)[:max_detections]
    return Detections(clip_boxes(boxes[kept], image_size), scores[kept], classes[kept])


def iterate_stages(backbone: nn.Module) -> Iterator[tuple[str, nn.Module, int]]:
    """The name, module and output stride of each child of a sequential `backbone`."""
    stride = 1
    for name, stage in backbone.named_children():
        if any(getattr(layer, "stride", 1) in (2, (2, 2)) for layer in stage.modules()):
            stride *= 2
        yield name, stage, stride


def find_norm_layers(backbone: nn.Module, prefix: str, max_stride: int | None) -> dict[str, nn.Module]:
    """`Detector.get_norm_layers` for a sequential `backbone` whose name in the detector is `prefix`."""
    return {
        name: layer
        for stage_name, stage, stride in iterate_stages(backbone)
        for name, layer in stage.named_modules(prefix=f"{prefix}.{stage_name}")
        if isinstance(layer, nn.BatchNorm2d | FrozenBatchNorm2d) and stride <= (max_stride or stride)
    }

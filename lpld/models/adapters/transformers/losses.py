"""Glue around the library's losses, and the matching of a student's queries with its teacher's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou

from lpld.box_ops import pairwise_iou
from lpld.structures import Candidates, Targets

IGNORE_IOU = 0.5
L1_COST, GIOU_COST = 5, 2  # DETR's, relative to a class cost of 1
MIN_BOX_COST_WEIGHT = 0.05
EXCLUDED_CLASSES_WEIGHT = 5  # as the recipe's `soft_label_weight`


def convert_to_labels(targets: Targets) -> dict[str, Tensor]:
    """An entry of the library's `labels`, from `targets` in normalized coordinates."""
    return {"class_labels": targets.classes, "boxes": box_convert(targets.boxes, "xyxy", "cxcywh")}


def split_loss(total: Tensor, loss_dict: Mapping[str, Tensor], config: Any) -> dict[str, Tensor]:
    """The weighted terms of the library's `loss`. Only RT-DETR's and D-FINE's `loss_dict` is weighted."""
    classification = loss_dict["loss_vfl" if "loss_vfl" in loss_dict else "loss_ce"]
    l1_loss = getattr(config, "bbox_loss_coefficient", 1) * loss_dict["loss_bbox"]
    giou_loss = getattr(config, "giou_loss_coefficient", 1) * loss_dict["loss_giou"]
    losses = {
        "classification": getattr(config, "class_loss_coefficient", 1) * classification,
        "box": l1_loss + giou_loss,
    }
    if any(name.startswith("loss_bbox_") for name in loss_dict):  # earlier layers, encoder and denoising
        losses["auxiliary"] = total - losses["classification"] - losses["box"]
    return losses


def compute_excluded_classes_loss(logits: Tensor, is_kept: Tensor) -> Tensor:
    """The cross-entropy of softmax `logits` (R, K + 1) against "a class in `is_kept` (K,), or background".

    Soft labels cannot tell an excluded class from the background. But DETR reports only a query's most
    probable class, so an excluded class that keeps its probability hides the kept one.
    """
    allowed_logits = logits.masked_fill(~F.pad(is_kept, (0, 1), value=True), -torch.inf)
    return EXCLUDED_CLASSES_WEIGHT * (logits.logsumexp(1) - allowed_logits.logsumexp(1)).mean()


def _detach_ignored(logits: Tensor, boxes: Tensor, targets: Sequence[Targets], batch_dim: int = 0) -> Tensor:
    """`logits` without gradient where a query overlaps an ignored region more than it overlaps any target."""
    masks = []
    for image_boxes, image_targets in zip(boxes.detach().unbind(batch_dim), targets, strict=True):
        corners = box_convert(image_boxes.reshape(-1, 4), "cxcywh", "xyxy")
        ignored = corners[:0] if image_targets.ignored is None else image_targets.ignored
        ignored_iou = F.pad(pairwise_iou(corners, ignored), (0, 1)).amax(1)
        target_iou = F.pad(pairwise_iou(corners, image_targets.boxes), (0, 1), value=IGNORE_IOU).amax(1)
        masks.append((ignored_iou > target_iou).view(image_boxes.shape[:-1]))
    return torch.where(torch.stack(masks, batch_dim)[..., None], logits.detach(), logits)


def apply_ignored_regions(
    loss_function: Callable[..., Any], targets: Sequence[Targets], layers_first: bool
) -> Callable[..., Any]:
    """Wrap a model's `loss_function`, which has no ignored regions, so that it honours `Targets.ignored`."""

    def compute_loss(
        logits: Tensor, labels: Any, device: Any, boxes: Tensor, config: Any, *auxiliary: Any, **kwargs: Any
    ) -> Any:
        layer_logits, layer_boxes, *encoder_outputs = auxiliary
        if layer_logits is not None:
            layer_logits = _detach_ignored(layer_logits, layer_boxes, targets, batch_dim=int(layers_first))
        if encoder_outputs:
            encoder_outputs[0] = _detach_ignored(encoder_outputs[0], encoder_outputs[1], targets)
        if "enc_topk_logits" in kwargs:
            kwargs["enc_topk_logits"] = _detach_ignored(
                kwargs["enc_topk_logits"], kwargs["enc_topk_bboxes"], targets
            )
        logits = _detach_ignored(logits, boxes, targets)
        return loss_function(
            logits, labels, device, boxes, config, layer_logits, layer_boxes, *encoder_outputs, **kwargs
        )

    return compute_loss


@torch.no_grad()
def match_queries(teacher: Candidates, student: Candidates, box_scale: Tensor) -> Tensor:
    """For each row of `teacher`, the index of a row of `student`. `box_scale` (4,) normalizes the boxes.

    This is DETR's Hungarian matching with soft labels. A row's box cost is weighted by its foreground
    probability, so that a likely object is matched first. Equal rows are matched with the same query.
    """
    if not len(teacher):
        return torch.zeros(0, dtype=torch.long, device=student.logits.device)
    rows = torch.cat([teacher.boxes[:, 0] / box_scale, teacher.logits.softmax(1)], 1)
    rows, inverse = rows.unique(dim=0, return_inverse=True)
    teacher_boxes, probabilities, background = rows[:, :4], rows[:, 4:-1], rows[:, -1:]
    student_boxes = student.boxes[:, 0] / box_scale
    l1_distance = torch.cdist(
        box_convert(teacher_boxes, "xyxy", "cxcywh"), box_convert(student_boxes, "xyxy", "cxcywh"), p=1
    )
    giou = generalized_box_iou(teacher_boxes, student_boxes).nan_to_num(-1)  # NaN between empty boxes
    box_cost = L1_COST * l1_distance + GIOU_COST * (1 - giou)
    class_cost = -probabilities @ student.logits.softmax(1)[:, :-1].T
    cost = ((1 - background + MIN_BOX_COST_WEIGHT) * box_cost + class_cost).nan_to_num().cpu()
    matches = cost.argmin(1)  # remains only for rows in excess of the student's queries
    teacher_indices, student_indices = linear_sum_assignment(cost.numpy())
    matches[teacher_indices] = torch.from_numpy(student_indices)
    return matches.to(inverse.device)[inverse]

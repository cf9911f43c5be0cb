"""Non-maximum suppression."""

from torch import Tensor, nn
from torchvision.ops import batched_nms, nms


class NonMaxSuppression(nn.Module):
    def __init__(self, iou_threshold: float) -> None:
        super().__init__()
        self.iou_threshold = iou_threshold

    def forward(
        self, boxes: Tensor, scores: Tensor, groups: Tensor | None, is_valid: Tensor, max_count: int
    ) -> Tensor:
        """The indices of up to `max_count` valid boxes that survive NMS within their group, best first."""
        return self._suppress_among(is_valid.nonzero()[:, 0], boxes, scores, groups)[:max_count]

    def gather(self, values: Tensor, indices: Tensor) -> Tensor:
        """The rows of `values` for the `indices` that `forward` returned."""
        return values[indices]

    def _suppress_among(
        self, indices: Tensor, boxes: Tensor, scores: Tensor, groups: Tensor | None
    ) -> Tensor:
        if groups is None:
            return indices[nms(boxes[indices], scores[indices], self.iou_threshold)]
        return indices[batched_nms(boxes[indices], scores[indices], groups[indices], self.iou_threshold)]

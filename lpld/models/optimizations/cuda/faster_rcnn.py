"""Faster R-CNN with static shapes, so that a pass has no host synchronization and can be a CUDA graph.

Lists of boxes are padded with empty boxes. The unpadded image sizes are a tensor input, so with
`pixels.pad_to` images of different sizes share a graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from lpld.box_ops import is_larger_than
from lpld.models.base import LossOptions
from lpld.models.faster_rcnn.model import FasterRcnn
from lpld.models.faster_rcnn.nms import NonMaxSuppression
from lpld.models.faster_rcnn.structures import ImageBatch
from lpld.models.optimizations.base import OptimizedModule
from lpld.models.optimizations.cuda.graphs import CapturePolicy, CudaGraphCache
from lpld.models.optimizations.torch_internals import register_dataclass
from lpld.structures import Candidates, Detections, DetectorOutput, ImageSize, Targets

ROI_COUNT_DIVISOR = 32  # small, since each padding RoI costs a pass through the box head
TARGET_COUNT_DIVISOR = 128
COARSE_PADDING = 64  # with this `pixels.pad_to` or more, nearly every input size recurs

register_dataclass(Candidates)
register_dataclass(Detections)


def select_capture_policy(pad_to: int) -> CapturePolicy:
    if pad_to >= COARSE_PADDING:
        return CapturePolicy(capture_at_call=2, max_graphs=256)
    return CapturePolicy(capture_at_call=3, max_graphs=64)


class FixedSizeNms(OptimizedModule, NonMaxSuppression):
    """Pads its indices with -1, for which `gather` returns zeros."""

    def forward(
        self, boxes: Tensor, scores: Tensor, groups: Tensor | None, is_valid: Tensor, max_count: int
    ) -> Tensor:
        from lpld.models.optimizations.cuda.kernels import compute_greedy_nms

        order = scores.where(is_valid, -torch.inf).argsort(descending=True, stable=True)
        groups = torch.zeros_like(order) if groups is None else groups[order]
        max_count = min(max_count, len(boxes))
        kept = compute_greedy_nms(boxes[order], groups, is_valid.sum(), self.iou_threshold, max_count)
        return F.pad(order, (0, 1), value=-1)[kept]

    def gather(self, values: Tensor, indices: Tensor) -> Tensor:
        return torch.cat([values, torch.zeros_like(values[:1])])[indices]


class GraphedFasterRcnn(OptimizedModule, FasterRcnn):
    def prepare(self) -> None:
        self._graph_cache: CudaGraphCache | None = None

    @property
    def graph_cache(self) -> CudaGraphCache:
        if self._graph_cache is None:
            self._graph_cache = CudaGraphCache(self, select_capture_policy(self.architecture.pixels.pad_to))
        return self._graph_cache

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._graph_cache = None  # its graphs hold the addresses from before a move or cast
        return super()._apply(fn, recurse)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._graph_cache = None
        return super().requires_grad_(requires_grad)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_graph_cache": None}

    def preprocess_images(self, images: Sequence[Tensor]) -> ImageBatch:
        pixels, sizes = super().preprocess_images(images)
        # Each row unpacks to a height and a width that clip boxes like the integers do.
        size_rows: Any = torch.tensor(sizes, dtype=torch.float32).to(self.device, non_blocking=True)
        return ImageBatch(pixels, size_rows)

    def postprocess_detections(
        self, candidates: Candidates, image_size: ImageSize, min_score: float | None = None
    ) -> Detections:
        detections = super().postprocess_detections(candidates, image_size, min_score)
        return detections[: int(_count_boxes(detections.boxes))]

    def _predict_batch(self, batch: ImageBatch, min_score: float | None) -> list[DetectorOutput]:
        outputs = self._call_graphed(super()._predict_batch, batch, min_score)
        counts = []
        for output in outputs:
            counts += [_count_boxes(output.candidates.reference_boxes), _count_boxes(output.detections.boxes)]
        count_pairs = torch.stack(counts).view(-1, 2).tolist()  # the only synchronization
        return [
            DetectorOutput(output.candidates[:roi_count], output.detections[:count], output.feature_map)
            for output, (roi_count, count) in zip(outputs, count_pairs, strict=True)
        ]

    def _compute_batch_losses(
        self,
        batch: ImageBatch,
        targets: Sequence[Targets],
        extra_boxes: Sequence[Tensor],
        generator: Generator,
        options: LossOptions,
    ) -> tuple[dict[str, Tensor], list[Candidates]]:
        padded_boxes = _pad_rows(extra_boxes, ROI_COUNT_DIVISOR)
        losses, candidates = self._call_graphed(
            super()._compute_batch_losses, batch, _pad_targets(targets), padded_boxes, generator, options
        )
        return losses, [padded[: len(boxes)] for padded, boxes in zip(candidates, extra_boxes, strict=True)]

    def _call_graphed(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self.graph_cache.call(method, self.fast_mode, *arguments)


def _count_boxes(padded_boxes: Tensor) -> Tensor:
    return is_larger_than(padded_boxes, 0).sum()


def _pad_rows(tensors: Sequence[Tensor], divisor: int) -> list[Tensor]:
    """Append rows of zeros up to a common length, which is a positive multiple of `divisor`."""
    length = divisor * math.ceil(max([1, *map(len, tensors)]) / divisor)
    return [F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, length - len(tensor))) for tensor in tensors]


def _pad_targets(targets: Sequence[Targets]) -> list[Targets]:
    columns = [[target.boxes for target in targets], [target.classes for target in targets]]
    if any(target.ignored is not None for target in targets):
        columns.append([target.boxes[:0] if target.ignored is None else target.ignored for target in targets])
    padded_columns = [_pad_rows(column, TARGET_COUNT_DIVISOR) for column in columns]
    return [Targets(*row) for row in zip(*padded_columns, strict=True)]

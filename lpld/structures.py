"""The tensors that detectors, methods and evaluation exchange.

Shapes: K classes, R rows, G ground-truth boxes, D embedding width, C channels.
Boxes are 0-based x1, y1, x2, y2 in fp32 pixels of the resized image. Image sizes are (height, width).
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

ImageSize = tuple[int, int]


def get_image_size(image: Tensor) -> ImageSize:
    """The (height, width) of an image of shape (3, H, W)."""
    return image.shape[1], image.shape[2]


@dataclass(frozen=True)
class _Rows:
    """Tensors that share their first dimension."""

    boxes: Tensor

    def __len__(self) -> int:
        return self.boxes.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return self.map(lambda column: column[rows])

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*(function(getattr(self, field.name)) for field in fields(self)))

    def filter(self, mask: Tensor) -> Self:
        # Indexing each column with the mask would synchronize with the device once per column.
        return self[mask.nonzero()[:, 0]]


@dataclass(frozen=True)
class Detections(_Rows):
    """One image's detections, in descending order of score."""

    boxes: Tensor  # (R, 4)
    scores: Tensor  # (R,)
    classes: Tensor  # (R,), indices into `Detector.classes`


@dataclass(frozen=True)
class Candidates(_Rows):
    """One image's predictions before thresholds and NMS: RoIs, queries, or the best anchors. All fp32."""

    boxes: Tensor  # decoded: (R, K + 1, 4) per class with background last, or (R, 1, 4) if class-agnostic
    logits: Tensor  # (R, K + 1), background last; a sigmoid head appends a zero logit
    reference_boxes: Tensor  # (R, 4), the proposal, anchor or reference box
    embeddings: Tensor  # (R, D), for Eq. 7

    def select_boxes(self, classes: Tensor) -> Tensor:
        """Each row's box (R, 4) for its entry of `classes` (R,), in which K is the background."""
        if self.boxes.shape[1] == 1:
            return self.boxes[:, 0]
        return self.boxes[torch.arange(len(self), device=classes.device), classes]

    def transform_boxes(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """The same candidates in another view of the image. `transform` maps boxes (..., 4)."""
        return replace(self, boxes=transform(self.boxes), reference_boxes=transform(self.reference_boxes))


class Targets(NamedTuple):
    """One image's labels or pseudo labels."""

    boxes: Tensor  # (G, 4)
    classes: Tensor  # (G,)
    ignored: Tensor | None = None  # (I, 4), regions that are not trained as background


class DetectorOutput(NamedTuple):
    """The result of inference on one image."""

    candidates: Candidates
    detections: Detections
    feature_map: Tensor | None = None  # (C, H, W), see `Detector.feature_map_spec`

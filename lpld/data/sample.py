"""Validated images and labels. Boxes are 0-based x1, y1, x2, y2 in fp32 pixels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Labels:
    """The N objects of an image. Evaluation ignores difficult objects and crowds."""

    boxes: NDArray[np.float32]  # (N, 4)
    classes: NDArray[np.int64]  # (N,), indices into Split.classes
    difficult: NDArray[np.bool_]  # (N,)
    crowd: NDArray[np.bool_]  # (N,)


@dataclass(frozen=True, slots=True)
class Sample:
    """An image, and its labels if the split has any."""

    path: Path
    name: str  # unique within the split; the `file_name` of predictions
    size: tuple[int, int]  # width and height of the coordinate frame of the boxes
    labels: Labels | None = None
    upright: bool = True  # whether that frame is the EXIF-rotated image, or else the stored pixels
    image_id: int | None = None  # if the label file has one


@dataclass(frozen=True)
class Split:
    """Samples that are trained on or evaluated together."""

    name: str  # for messages, such as "test split of /data/clipart"
    samples: tuple[Sample, ...]
    classes: tuple[str, ...]
    notes: tuple[str, ...] = ()  # what was clipped, skipped or assumed, with counts
    category_ids: tuple[int, ...] | None = None  # one for each class, if the label file has them

    @property
    def labelled(self) -> bool:
        return any(sample.labels is not None for sample in self.samples)

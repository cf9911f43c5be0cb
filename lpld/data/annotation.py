"""The output of the label readers, before it is validated against the images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lpld.utils.errors import LpldError

LABEL_FORMATS = (
    "Pascal VOC, COCO, YOLO, KITTI, Cityscapes, BDD100K, LabelMe, Label Studio, CVAT for images or CSV"
)
MODEL_LABELLED_FILE = "MODEL-LABELLED.md"  # marks a dataset that `lpld predict` wrote


class UnusableLabelsError(LpldError):
    """A file holds labels that cannot be used. It is reported only if no other file labels the split."""


def create_unsupported_format_error(path: Path, description: str, remedy: str = "") -> UnusableLabelsError:
    remedy = remedy or f"Export the labels as {LABEL_FORMATS}."
    return UnusableLabelsError(f"{path}: lpld does not read this label format ({description}). {remedy}")


class Box(NamedTuple):
    """One object, with 0-based corners."""

    name: str
    x1: float
    y1: float
    x2: float
    y2: float
    difficult: bool = False
    crowd: bool = False


class Annotation(NamedTuple):
    """The labels of one image, in the coordinates of the label file."""

    boxes: Sequence[Box] = ()
    size: tuple[int, int] | None = None  # image width and height, if the file states them
    relative: bool = False  # whether the corners are fractions of the image size
    image_id: int | None = None
    notes: Sequence[str] = ()  # one entry for each object that the reader skipped or reinterpreted


class Frame(NamedTuple):
    """One image's entry in a document."""

    file_name: str
    annotation: Annotation
    time_of_day: str | None = None  # BDD100K only


class Document(NamedTuple):
    """A label file that names the images that it labels."""

    path: Path
    format: str
    frames: Sequence[Frame]
    classes: Sequence[str] = ()  # if the file declares them
    category_ids: Sequence[int] = ()  # one for each class


@dataclass(frozen=True)
class LabelIndex:
    """Maps images to entries. `read` parses an entry, and returns None if it holds no labels after all."""

    format: str
    entries: Mapping[Path, Any]
    read: Callable[[Any], Annotation | None]
    classes: tuple[str, ...] | None = None  # if the format declares them
    category_ids: tuple[int, ...] | None = None
    missing_is_empty: bool = True  # whether an image without an entry has no objects, or is unlabelled
    orphan_labels: Sequence[Path] = ()  # labels whose image is missing


@dataclass(frozen=True)
class Subset:
    """The images of a split. They are listed lazily, so an error in an unused split is never raised."""

    name: str
    list_images: Callable[[], Sequence[Path]] = field(repr=False)
    official_count: int | None = None

    @cached_property
    def images(self) -> tuple[Path, ...]:
        return tuple(sorted(set(self.list_images()), key=lambda image: image.parts))

"""An image's detections, and predictions.json: COCO's results format plus `file_name` and `category`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from lpld.data.classes import match_classes
from lpld.data.sample import Sample, Split
from lpld.evaluation.coco import convert_to_xywh
from lpld.evaluation.prediction_rows import BOX_FORMAT_HINT, PredictionRows, read_rows
from lpld.utils.errors import LpldError
from lpld.utils.files import write_atomically

PREDICTIONS_FILE = "predictions.json"
# Python decodes a file name's invalid bytes to lone surrogates, which UTF-8 cannot encode.
SURROGATE_ESCAPES = {0xDC00 + byte: f"%{byte:02X}" for byte in range(0x80, 0x100)}


@dataclass(frozen=True, slots=True)
class Prediction:
    """An image's N detections."""

    boxes: NDArray[np.float32]  # (N, 4), 0-based x1, y1, x2, y2 in pixels of the original image
    scores: NDArray[np.float32]  # (N,)
    classes: NDArray[np.int64]  # (N,), indices into the model's class names


def escape_invalid_bytes(text: str) -> str:
    """Percent-encode the bytes of a file name that are not valid UTF-8."""
    return text.translate(SURROGATE_ESCAPES)


def write_predictions(
    path: Path,
    predictions: Iterable[tuple[Sample, Prediction]],
    classes: Sequence[str],
    split: Split | None = None,
) -> int:
    """Stream the detections to `path`, and return their count. `split` supplies the category ids."""
    category_ids = _get_category_ids(classes, split)
    row_count = 0
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(b"[")
        for index, (sample, prediction) in enumerate(predictions):
            if not (np.isfinite(prediction.boxes).all() and np.isfinite(prediction.scores).all()):
                raise LpldError(
                    f"{sample.path}: its detections are not finite. Use weights that have not diverged."
                )
            file_name = escape_invalid_bytes(sample.name)
            boxes = convert_to_xywh(prediction.boxes.astype(float))  # in fp64, x + width equals x2 exactly
            for box, score, class_index in zip(
                boxes.tolist(), prediction.scores.tolist(), prediction.classes.tolist(), strict=True
            ):
                row = {
                    "image_id": index if sample.image_id is None else sample.image_id,
                    "file_name": file_name,
                    "category_id": category_ids[class_index],
                    "category": classes[class_index],
                    "bbox": box,
                    "score": score,
                }
                file.write((b",\n" if row_count else b"\n") + to_json(row))
                row_count += 1
        file.write(b"\n]\n")
    return row_count


def read_predictions(path: Path, split: Split) -> tuple[list[Prediction], tuple[str, ...]]:
    """One prediction per sample, and the class names that they index."""
    return group_rows_by_image(split, read_rows(path))


def group_rows_by_image(split: Split, rows: PredictionRows) -> tuple[list[Prediction], tuple[str, ...]]:
    """The class names start with all of the split's, so that a class without rows is scored as missed."""
    image_indices = rows.images.resolve(_ImageLookup(split).get_index)
    class_lookup = _ClassLookup(split)
    class_indices = rows.classes.resolve(class_lookup.get_index)
    _check_box_format(rows, np.array([sample.size for sample in split.samples])[image_indices])
    if len(class_indices) and class_indices.min() >= len(split.classes):
        raise LpldError(
            f"{rows.path}: no category is a class of the dataset.\n  dataset: {', '.join(split.classes)}\n"
            f"  file: {', '.join(class_lookup.names[len(split.classes) :])}\n"
            "If they are synonyms, add 'dataset.class_map={name in the dataset:name in the file}'."
        )

    order = np.argsort(image_indices, kind="stable")
    boundaries = np.bincount(image_indices, minlength=len(split.samples)).cumsum()[:-1]
    corners = np.hstack([rows.boxes[:, :2], rows.boxes[:, :2] + rows.boxes[:, 2:]])
    boxes = np.split(corners.astype(np.float32)[order], boundaries)
    scores = np.split(rows.scores.astype(np.float32)[order], boundaries)
    classes = np.split(class_indices[order], boundaries)
    return list(map(Prediction, boxes, scores, classes)), tuple(class_lookup.names)


def _get_category_ids(classes: Sequence[str], split: Split | None) -> list[int]:
    """The dataset's ids, with unused ones for the classes that it lacks. Without ids, the class indices."""
    if split is None or not split.category_ids:
        return list(range(len(classes)))
    id_by_class = dict(zip(match_classes(split.classes, classes), split.category_ids, strict=True))
    unused_ids = count(max(split.category_ids) + 1)
    return [id_by_class[index] if index in id_by_class else next(unused_ids) for index in range(len(classes))]


class _ImageLookup:
    """Finds a sample by `image_id`, by its name, or by the longest matching suffix of its path."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.by_key: dict[int | tuple[str, ...] | None, list[int]] = defaultdict(list)
        for index, sample in enumerate(split.samples):
            self.by_key[sample.image_id].append(index)
            self.by_key[_split_path(sample.name)].append(index)
        self.by_suffix: dict[int, dict[tuple[str, ...], list[int]]] = {}  # by suffix length, built on demand
        self.first_names: dict[int, str] = {}

    def get_index(self, key: str | int) -> int:
        indices = self.by_key[key] if isinstance(key, int) else self._find_by_name(key)
        if len(indices) != 1:
            example = escape_invalid_bytes(self.split.samples[indices[0] if indices else 0].name)
            raise LookupError(
                f"matches {len(indices) or 'no'} images of the {self.split.name}. "
                f"Keep only that split's rows, and give each a file_name such as {example!r}."
            )
        (index,) = indices
        if isinstance(key, str) and self.first_names.setdefault(index, key) != key:
            raise LookupError(
                f"and {self.first_names[index]!r} match the same image of the {self.split.name}. "
                "Keep only that split's rows, with one name for each image."
            )
        return index

    def _find_by_name(self, name: str) -> list[int]:
        parts = _split_path(name)
        if indices := self.by_key.get(parts):
            return indices
        for length in range(len(parts), 0, -1):
            if length not in self.by_suffix:
                self.by_suffix[length] = defaultdict(list)
                for index, sample in enumerate(self.split.samples):
                    self.by_suffix[length][_split_path(str(sample.path))[-length:]].append(index)
            if indices := self.by_suffix[length].get(parts[-length:]):
                return indices
        return []


def _split_path(path: str) -> tuple[str, ...]:
    """The components, independent of macOS's decomposed accents and of Windows' separator."""
    return tuple(normalize("NFC", escape_invalid_bytes(path)).replace("\\", "/").split("/"))


class _ClassLookup:
    """Maps every spelling of a dataset class to that class, and appends other categories to `names`."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.names = list(split.classes)

    def get_index(self, key: str | int) -> int:
        if isinstance(key, int):
            ids = self.split.category_ids or ()
            if ids.count(key) != 1:
                raise LookupError(
                    f"names no single class of the {self.split.name} "
                    f"(its ids: {', '.join(map(str, ids)) or 'none'}). Add a category to each row."
                )
            return ids.index(key)
        if key in self.split.classes:
            return self.split.classes.index(key)
        try:
            return match_classes(self.split.classes, [key]).index(0)
        except LpldError:
            self.names.append(key)
            return len(self.names) - 1


def _check_box_format(rows: PredictionRows, image_sizes: NDArray[np.int64]) -> None:
    """Refuse normalized and x1, y1, x2, y2 boxes, which are well-formed but would score about 0."""
    boxes = rows.boxes
    if len(boxes) and 0 < boxes.max() <= 1.5:
        raise LpldError(f"{rows.path}: every bbox looks like fractions of the image. {BOX_FORMAT_HINT}")
    origins, extents = boxes[:, :2], boxes[:, 2:]
    are_valid_corners = len(boxes) >= 10 and (extents >= origins).all() and (extents <= image_sizes + 1).all()
    if are_valid_corners and (origins + extents > 1.1 * image_sizes).any():
        raise LpldError(f"{rows.path}: every bbox looks like two corners, x1, y1, x2, y2. {BOX_FORMAT_HINT}")

"""YOLO text files, one per image. A row is a class index, then coordinates as fractions of the image size.

The coordinates are a box (center and size) or a polygon. Keypoints, a confidence and a track id may
follow. Nothing in a row marks these variants, so the variant is inferred from a directory's rows.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lpld.data.annotation import Annotation, Box
from lpld.data.text import MAX_LABEL_BYTES, create_parse_error, parse_numbers, read_lines
from lpld.utils.errors import LpldError

MAX_FRACTION = 2  # a box may cross the image border, but a larger value is in pixels
SAMPLED_FILES = 200
TOLERANCE = 0.02  # fraction of the image size
MIN_KEYPOINT_ROW_FRACTION = 0.8


class RowLayout(NamedTuple):
    """The meaning of rows with more than five values after the class."""

    is_polygon: bool
    trailing_count: int = 0  # the confidence and track id after a polygon


@dataclass
class YoloReader:
    """Reads the label files of one directory."""

    files: Sequence[Path]
    classes: Sequence[str]
    has_keypoints: bool = False  # the dataset YAML has `kpt_shape`
    has_polygons: bool = False  # it has `task: segment` or `task: obb`
    _layout: RowLayout | None = None

    def read(self, path: Path) -> Annotation:
        boxes, notes = [], []
        for line, text in read_lines(path, MAX_LABEL_BYTES):
            if text[0] == "#":
                continue
            try:
                class_index, *values = parse_numbers(text.split())
                if len(values) == 5:
                    notes.append("rows with a confidence or track id, read as labels")
                    values.pop()
                elif len(values) > 5:
                    layout = self._get_layout(path, line)
                    values = values[: len(values) - layout.trailing_count if layout.is_polygon else 4]
                boxes.append(self._create_box(class_index, values))
            except ValueError as error:
                remedy = "A line is `class x_center y_center width height`, in fractions of the image size."
                raise create_parse_error(path, line, str(error), remedy) from error
        return Annotation(boxes, relative=True, notes=notes)

    def _create_box(self, class_index: float, values: Sequence[float]) -> Box:
        if len(values) < 4 or len(values) % 2:
            raise ValueError(f"has {len(values) + 1} values, not 5")
        if not class_index.is_integer() or not 0 <= class_index < len(self.classes):
            raise ValueError(
                f"class {class_index:g} is not among the named classes, 0 to {len(self.classes) - 1}"
            )
        if max(values) > MAX_FRACTION:
            raise ValueError(f"{max(values):g} is not a fraction between 0 and 1")
        name = self.classes[int(class_index)]
        if len(values) > 4:
            return Box(name, min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        x, y, width, height = values
        return Box(name, x - width / 2, y - height / 2, x + width / 2, y + height / 2)

    def _get_layout(self, path: Path, line: int) -> RowLayout:
        if self._layout is None:
            self._layout = RowLayout(False) if self.has_keypoints else self._infer_layout(path, line)
        return self._layout

    def _infer_layout(self, path: Path, line: int) -> RowLayout:
        field_rows = self._sample_long_rows(path)
        rows = list(map(parse_numbers, field_rows))
        lengths = set(map(len, rows))
        ends_with_integer = all(fields[-1].isdigit() for fields in field_rows)
        trailing_count = int(ends_with_integer and any(row[-1] > 1 for row in rows))
        trailing_count += all((length - trailing_count) % 2 for length in lengths)
        if self.has_polygons or len(lengths) > 1 or all(map(_is_parallelogram, rows)):
            return RowLayout(True, trailing_count)
        if all(map(_has_visibility_flags, rows)):
            return RowLayout(False)
        if lengths == {6} and (ends_with_integer or any(max(row[4:]) > MAX_FRACTION for row in rows)):
            return RowLayout(False)  # a confidence and a track id
        if sum(map(_may_be_box_with_extra_values, rows)) >= MIN_KEYPOINT_ROW_FRACTION * len(rows):
            cause = (
                f"rows of {len(rows[0]) + 1} values are ambiguous: they fit both a polygon and a box that is "
                "followed by keypoints or other values"
            )
            remedy = (
                "In a data.yaml that has the `names:`, add `task: segment` for polygons, or "
                "`kpt_shape: [COUNT, 2]` for boxes."
            )
            raise create_parse_error(path, line, cause, remedy)
        return RowLayout(True, trailing_count)

    def _sample_long_rows(self, path: Path) -> list[list[str]]:
        """Return the fields after the class, for the long rows of `path` and of evenly spaced files."""
        step = math.ceil(len(self.files) / SAMPLED_FILES)
        rows = []
        for file in dict.fromkeys([path, *self.files[::step]]):
            with suppress(LpldError, ValueError):  # reported when that file is read
                for _, text in read_lines(file, MAX_LABEL_BYTES):
                    fields = text.split()
                    if text[0] != "#" and len(parse_numbers(fields)) > 6:
                        rows.append(fields[1:])
        return rows


def _is_parallelogram(row: Sequence[float]) -> bool:
    """Whether the row is an oriented box, with or without a confidence."""
    if len(row) not in (8, 9):
        return False
    x1, y1, x2, y2, x3, y3, x4, y4 = row[:8]
    return abs(x1 + x3 - x2 - x4) + abs(y1 + y3 - y2 - y4) < TOLERANCE


def _has_visibility_flags(row: Sequence[float]) -> bool:
    return len(row) % 3 == 1 and all(flag in (0, 1, 2) for flag in row[6::3])


def _may_be_box_with_extra_values(row: Sequence[float]) -> bool:
    x, y, width, height = row[:4]
    if max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + TOLERANCE:
        return False  # as a box, it would leave the image
    if len(row) == 6 and row[5].is_integer():
        return True  # a track id that was written as a float
    for stride in (2, 3):
        points = [(row[index], row[index + 1]) for index in range(4, len(row) - stride + 1, stride)]
        inside_count = sum(
            (abs(point_x - x) < width / 2 + TOLERANCE and abs(point_y - y) < height / 2 + TOLERANCE)
            or point_x == point_y == 0  # an unlabelled keypoint
            for point_x, point_y in points
        )
        if points and inside_count >= MIN_KEYPOINT_ROW_FRACTION * len(points):
            return True
    return False

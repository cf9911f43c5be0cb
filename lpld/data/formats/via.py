"""The CSV export of the VGG Image Annotator, whose shape and attribute columns hold JSON."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lpld.data.annotation import Annotation, Box, Document, Frame
from lpld.data.formats.common import (
    Corners,
    enclose_ellipse,
    enclose_points,
    locate_errors,
    parse_json_cell,
    parse_name,
    parse_points,
)
from lpld.data.text import parse_numbers

CLASS_ATTRIBUTES = ("class", "label", "category", "type", "name")


def parse_via(path: Path, rows: Iterable[tuple[int, dict[str, str]]]) -> Document:
    boxes: dict[str, list[Box]] = {}
    notes = defaultdict(list)
    for line, row in rows:
        with locate_errors(path, f"line {line}"):
            file_name = parse_name(row["filename"])
            image_boxes = boxes.setdefault(file_name, [])
            shape = parse_json_cell(row["regionshapeattributes"] or "{}")
            if corners := _parse_shape(shape):
                name = _find_class(parse_json_cell(row["regionattributes"] or "{}"))
                image_boxes.append(Box(name, *corners))
            elif shape:
                notes[file_name].append("points and lines, skipped")
    return Document(path, "CSV", [Frame(name, Annotation(boxes[name], notes=notes[name])) for name in boxes])


def _parse_shape(shape: dict[str, Any]) -> Corners | None:
    def parse_fields(*names: str) -> list[float]:
        return parse_numbers([shape[name] for name in names])

    shape_name = shape.get("name")
    if shape_name == "rect":
        x, y, width, height = parse_fields("x", "y", "width", "height")
        return x, y, x + width, y + height
    if shape_name == "circle":
        return enclose_ellipse(*parse_fields("cx", "cy", "r", "r"))
    if shape_name == "ellipse":
        x, y, radius_x, radius_y = parse_fields("cx", "cy", "rx", "ry")
        return enclose_ellipse(x, y, radius_x, radius_y, math.degrees(shape.get("theta") or 0))
    if shape_name == "polygon":
        return enclose_points(
            parse_points(list(zip(shape["all_points_x"], shape["all_points_y"], strict=True)))
        )
    return None


def _find_class(attributes: dict[str, Any]) -> str:
    """Return the only region attribute, or else the one whose name is in CLASS_ATTRIBUTES."""
    keys = (
        list(attributes) if len(attributes) == 1 else [key for key in CLASS_ATTRIBUTES if key in attributes]
    )
    if not keys:
        raise ValueError("the region has no attribute named `class`")
    value = attributes[keys[0]]
    if isinstance(value, dict) and len(value) == 1:  # a checkbox attribute: {"car": true}
        (value,) = value
    return parse_name(value)

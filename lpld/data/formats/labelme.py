"""LabelMe JSON, one file per image, as LabelMe and AnyLabeling write it. Points are in pixels."""

import math
from pathlib import Path
from typing import Any

from lpld.data.annotation import Annotation, Box, Document, Frame
from lpld.data.formats.common import (
    enclose_ellipse,
    enclose_points,
    locate_errors,
    parse_name,
    parse_points,
    parse_size,
)
from lpld.data.text import parse_bool

SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
GROUPED_SHAPES = ("polygon", "mask")  # those with the same label and group_id are parts of one object


def parse_labelme(path: Path, content: dict[str, Any]) -> Document:
    with locate_errors(path, "the file"):
        shapes = list(content["shapes"])
        size = parse_size(content.get("imagewidth"), content.get("imageheight"))
        file_name = parse_name(content.get("imagepath") or path.stem)
    boxes: dict[object, Box] = {}
    notes = []
    for number, shape in enumerate(shapes, 1):
        with locate_errors(path, f"shape {number}"):
            shape_type = shape.get("shape_type") or "polygon"
            name = parse_name(shape["label"])
            if shape_type in SHAPES_WITHOUT_AREA or name == "__ignore__":
                notes.append("points, lines and __ignore__ regions, skipped")
                continue
            points = parse_points(shape["points"])
            is_grouped = shape_type in GROUPED_SHAPES and shape.get("group_id") is not None
            key = (name, shape["group_id"]) if is_grouped else number
            if previous := boxes.get(key):
                points += [(previous.x1, previous.y1), (previous.x2, previous.y2)]
            if shape_type == "circle":  # the center, then a point on the circle
                radius = math.dist(points[0], points[1])
                corners = enclose_ellipse(*points[0], radius, radius)
            else:
                corners = enclose_points(points)
            boxes[key] = Box(name, *corners, difficult=parse_bool(shape.get("difficult")))
    return Document(path, "LabelMe", [Frame(file_name, Annotation(list(boxes.values()), size, notes=notes))])

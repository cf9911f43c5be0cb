"""COCO JSON: `bbox` is x, y, width and height in pixels."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lpld.data.annotation import Annotation, Box, Document, Frame
from lpld.data.formats.common import (
    CONTENT_ERRORS,
    create_content_error,
    enclose_rotated_box,
    locate_errors,
    parse_name,
    parse_rotation_attribute,
    parse_size,
)
from lpld.data.text import parse_bool, parse_number, parse_numbers


def parse_coco(path: Path, content: dict[str, Any]) -> Document | None:
    """Return None for COCO's files of captions and of unlabelled test images."""
    with locate_errors(path, "'annotations'"):
        if "annotations" not in content or any("caption" in item for item in content["annotations"][:1]):
            return None
    with locate_errors(path, "'images'"):
        images = _index_by_id(content["images"])
    with locate_errors(path, "'categories'"):
        categories = _index_by_id(content["categories"])
        names = {int(parse_number(key)): parse_name(category["name"]) for key, category in categories.items()}
        parent_names = [category.get("supercategory") for category in categories.values()]

    boxes = defaultdict(list)
    for number, item in enumerate(content["annotations"], 1):
        try:  # locate_errors is too slow for a million annotations
            image_id = _parse_id(item["image_id"])
            if image_id not in images:
                raise ValueError(f"no image has the id {image_id!r}")
            boxes[image_id].append(_parse_box(item, names))
        except CONTENT_ERRORS as error:
            raise create_content_error(path, f"annotation {number}", error) from error

    is_parent = 0 in names and names[0] in parent_names
    if is_parent and all(_parse_id(item["category_id"]) != 0 for item in content["annotations"]):
        del names[0]  # Roboflow's placeholder category

    frames = []
    for image_id, image in images.items():
        with locate_errors(path, f"image {image_id}"):
            size = parse_size(image.get("width"), image.get("height"))
            numeric_id = image_id if isinstance(image_id, int) else None
            annotation = Annotation(boxes[image_id], size, image_id=numeric_id)
            frames.append(Frame(parse_name(image["file_name"]), annotation))
    category_ids = sorted(names)
    return Document(path, "COCO", frames, [names[key] for key in category_ids], category_ids)


def _parse_box(item: dict[str, Any], names: Mapping[Any, str]) -> Box:
    category_id = _parse_id(item["category_id"])
    if category_id not in names:
        raise ValueError(f"no category has the id {category_id!r}")
    if not isinstance(item["bbox"], list) or len(item["bbox"]) != 4:
        raise ValueError("'bbox' is not [x, y, width, height]")
    x, y, width, height = parse_numbers(item["bbox"])
    corners = x, y, x + width, y + height
    difficult = False
    if attributes := item.get("attributes"):  # CVAT stores the box before its rotation
        corners = enclose_rotated_box(corners, parse_rotation_attribute(attributes.get("rotation", 0)))
        difficult = parse_bool(attributes.get("difficult"))
    return Box(names[category_id], *corners, difficult, parse_bool(item.get("iscrowd")))


def _parse_id(value: Any) -> int | str:
    """7, 7.0 and "7" are the same id."""
    if isinstance(value, int):
        return value
    text = parse_name(int(value) if isinstance(value, float) and value.is_integer() else value)
    return int(text) if text.removeprefix("-").isdecimal() else text


def _index_by_id(items: list[dict[str, Any]]) -> dict[int | str, dict[str, Any]]:
    by_id: dict[int | str, dict[str, Any]] = {}
    for item in items:
        if by_id.setdefault(_parse_id(item["id"]), item) is not item:
            raise ValueError(f"the id {item['id']!r} occurs twice")
    return by_id

"""Identifies the label format of a JSON file from its structure."""

import re
import sys
from pathlib import Path
from typing import Any

from lpld.data.annotation import Document, create_unsupported_format_error
from lpld.data.formats.bdd100k import parse_bdd100k
from lpld.data.formats.coco import parse_coco
from lpld.data.formats.label_studio import is_label_studio_task, parse_label_studio
from lpld.data.formats.labelme import parse_labelme
from lpld.data.text import read_head, read_json

UNUSED_LARGE_KEYS = frozenset({"segmentation", "keypoints", "poly2d", "imageData"})
LABEL_KEY = re.compile(
    r'"(annotations|objects|regions|shapes|bbox|bboxes|boxes|box2d|bounding_?box(es)?)"'
    r"\s*:\s*(\{|\[\s*[\[{\d-])",  # followed by an object, or by a list of objects or numbers
    re.IGNORECASE,
)
COCO_LIST = re.compile(r'"annotations"\s*:\s*\[|"images"\s*:\s*\[\s*\{[^}]*"file_name"')
DETECTIONS_OR_GEOJSON = re.compile(r'"score"\s*:|"type"\s*:\s*"Feature')


def has_json_label_keys(path: Path) -> bool:
    """Whether the start of the file, which need not be valid JSON, looks like object labels."""
    head = read_head(path)
    has_keys = LABEL_KEY.search(head) or COCO_LIST.search(head)
    return bool(has_keys) and not DETECTIONS_OR_GEOJSON.search(head)


def read_json_labels(path: Path) -> Document | None:
    """Return None if the file holds no labels, like a log or a file of detections."""
    content = read_json(path, _compact_object)
    if isinstance(content, dict):
        if _is_coco(content):
            return parse_coco(path, content)
        if _is_labelme(content):
            return parse_labelme(path, content)
        if _is_bdd100k_image(content):
            return parse_bdd100k(path, [content])
        if is_label_studio_task(content):
            return parse_label_studio(path, [content])

    items = content.get("frames") if isinstance(content, dict) else content
    if not isinstance(items, list):
        items = []
    objects = [item for item in items if isinstance(item, dict)]
    if any(map(is_label_studio_task, objects)):
        return parse_label_studio(path, items)
    if any(map(_is_bdd100k_frame, objects)):
        return parse_bdd100k(path, items)
    if has_json_label_keys(path):
        raise create_unsupported_format_error(path, "JSON with an unknown structure")
    return None


def _compact_object(item: dict[str, Any]) -> dict[str, Any]:
    """Lower-case the keys, and drop masks and embedded images during parsing to save memory."""
    if "".join(item).islower() and UNUSED_LARGE_KEYS.isdisjoint(item):
        return item
    return {sys.intern(key.lower()): value for key, value in item.items() if key not in UNUSED_LARGE_KEYS}


def _is_coco(content: dict[str, Any]) -> bool:
    keys = {"images", "annotations", "categories"} & content.keys()
    return len(keys) > 1 or keys == {"images"}


def _is_labelme(content: dict[str, Any]) -> bool:
    shapes = content.get("shapes")
    if not isinstance(shapes, list):
        return "shapes" in content and "imagepath" in content
    return "imagepath" in content or all(isinstance(shape, dict) and "points" in shape for shape in shapes)


def _is_bdd100k_frame(item: dict[str, Any]) -> bool:
    labels = item.get("labels")
    has_objects = isinstance(labels, list) and any(isinstance(label, dict) for label in labels)
    is_empty_frame = (
        not labels and isinstance(item.get("attributes"), dict) and "timeofday" in item["attributes"]
    )
    return "name" in item and (has_objects or is_empty_frame)


def _is_bdd100k_image(content: dict[str, Any]) -> bool:
    frames = content.get("frames")
    first_frame = frames[0] if isinstance(frames, list) and frames else None
    return "name" in content and isinstance(first_frame, dict) and "objects" in first_frame

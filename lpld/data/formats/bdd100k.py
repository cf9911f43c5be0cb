"""BDD100K JSON: a list of frames, or one file per image as in the 2018 release. Corners are inclusive."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lpld.data.annotation import Annotation, Box, Document, Frame
from lpld.data.formats.common import locate_errors, parse_name
from lpld.data.text import parse_bool, parse_numbers

# The official evaluation treats these categories as ignore regions of another class.
IGNORE_REGION_CLASSES = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}


def parse_bdd100k(path: Path, items: Sequence[Any]) -> Document:
    frames = []
    for number, item in enumerate(items, 1):
        with locate_errors(path, f"frame {number}"):
            labels = item["frames"][0]["objects"] if "frames" in item else item.get("labels")
            time_of_day = (item.get("attributes") or {}).get("timeofday")
            frames.append(Frame(parse_name(item["name"]), _parse_labels(labels or ()), time_of_day))
    return Document(path, "BDD100K", frames)


def _parse_labels(labels: Sequence[dict[str, Any]]) -> Annotation:
    boxes, notes = [], []
    for label in labels:
        if not label.get("box2d"):
            notes.append("labels without a box, such as lanes, skipped")
            continue
        name = parse_name(label["category"])
        attributes = label.get("attributes") or {}
        x1, y1, x2, y2 = parse_numbers([label["box2d"][corner] for corner in ("x1", "y1", "x2", "y2")])
        is_flagged = parse_bool(attributes.get("crowd")) or parse_bool(attributes.get("ignored"))
        crowd = is_flagged or name in IGNORE_REGION_CLASSES
        boxes.append(Box(IGNORE_REGION_CLASSES.get(name, name), x1, y1, x2 + 1, y2 + 1, crowd=crowd))
    return Annotation(boxes, notes=notes)

"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image size."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from lpld.data.annotation import Annotation, Box, Document, Frame
from lpld.data.formats.common import (
    Corners,
    enclose_ellipse,
    enclose_points,
    enclose_rotated_box,
    locate_errors,
    parse_name,
    parse_points,
    parse_size,
)
from lpld.data.images import IMAGE_SUFFIXES
from lpld.data.text import parse_number, parse_numbers

Region = dict[str, Any]  # a result's `value`, with `original_width` and `original_height`

LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
SHAPE_KEYS = ("x", "points", "rle")
COMPLETED_KEYS = ("annotation_id", "annotator")  # set in JSON-MIN once a task is submitted


def is_label_studio_task(item: dict[str, Any]) -> bool:
    if isinstance(item.get("data"), dict):
        return "annotations" in item or "completions" in item
    has_regions = any("original_width" in region for region in _get_flat_regions(item))
    return has_regions or all(key in item for key in COMPLETED_KEYS)


def parse_label_studio(path: Path, tasks: Sequence[Any]) -> Document:
    """A task without a submitted annotation is unlabelled. Predictions are not labels."""
    frames: dict[str, Frame] = {}  # JSON-MIN repeats a task for each annotation, and the last one is kept
    for number, task in enumerate(tasks, 1):
        with locate_errors(path, f"task {number}"):
            is_flat = not isinstance(task.get("data"), dict)
            annotations = _get_flat_annotations(task) if is_flat else _get_annotations(task)
            if not annotations:
                continue
            file_name = _find_file_name(task.values() if is_flat else task["data"].values())
            notes = []
            if len(annotations) > 1 or file_name in frames:
                notes.append("tasks with several annotations, the ground truth or else the last one used")
            frames[file_name] = Frame(file_name, _parse_regions(annotations[-1], notes))
    return Document(path, "Label Studio", list(frames.values()))


def _get_annotations(task: dict[str, Any]) -> list[list[Region]]:
    """Return the regions of each submitted annotation, with the preferred annotation last."""
    annotations = task.get("annotations") or task.get("completions") or []
    submitted = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    submitted.sort(key=lambda item: (bool(item.get("ground_truth")), str(item.get("updated_at"))))
    return [
        [result | result["value"] for result in annotation["result"] if "value" in result]
        for annotation in submitted
    ]


def _get_flat_annotations(task: dict[str, Any]) -> list[list[Region]]:
    regions = _get_flat_regions(task)
    return [regions] if regions or any(task.get(key) for key in COMPLETED_KEYS) else []


def _get_flat_regions(task: dict[str, Any]) -> list[Region]:
    lists = [value for value in task.values() if isinstance(value, list)]
    return [item for items in lists for item in items if isinstance(item, dict)]


def _find_file_name(values: Iterable[Any]) -> str:
    """Return the image among a task's data, whose key the project's template chooses."""
    for value in values:
        if not isinstance(value, str):
            continue
        url = urlsplit(value)
        local_files = parse_qs(url.query).get("d", [])  # /data/local-files/?d=PATH
        for name in (*local_files, unquote(url.path), value):
            if PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES:
                return name
    raise ValueError("no value names an image file")


def _parse_regions(regions: Sequence[Region], notes: list[str]) -> Annotation:
    # Each control that applies to a region (rectangle, labels, choices) repeats its geometry.
    shapes = [region for region in regions if any(key in region for key in SHAPE_KEYS)]
    labelled = [region for region in shapes if _get_labels(region)]
    labelled_geometry = list(map(_get_geometry, labelled))
    for region in shapes:
        if _get_geometry(region) not in labelled_geometry:
            notes.append("keypoints, brush masks and regions without a label, skipped")

    boxes = []
    size = None
    for region in labelled:
        size = parse_size(region.get("original_width"), region.get("original_height"))
        corners = _parse_corners(region, size)
        boxes += [Box(parse_name(label), *corners) for label in _get_labels(region)]
    return Annotation(boxes, size, relative=True, notes=notes)


def _get_labels(region: Region) -> list[Any]:
    """Return no labels for a region that has no box."""
    has_extent = any(key in region for key in ("height", "radiusx", "points"))
    return next((region[key] for key in LABEL_KEYS if key in region and has_extent), [])


def _get_geometry(region: Region) -> list[Any]:
    return [region.get(key) for key in ("x", "y", "width", "height", "points")]


def _parse_corners(region: Region, size: tuple[int, int] | None) -> Corners:
    """Return the corners as fractions. Rotation is applied in pixels, where it preserves lengths."""
    degrees = parse_number(region.get("rotation") or 0)
    if degrees and size is None:
        raise ValueError("a rotated region has no original_width and original_height")
    width, height = size or (1, 1)
    if "points" in region:
        x1, y1, x2, y2 = enclose_points(parse_points(region["points"]))
        return x1 / 100, y1 / 100, x2 / 100, y2 / 100

    is_ellipse = "radiusx" in region
    keys = ("x", "y", "radiusx", "radiusy") if is_ellipse else ("x", "y", "width", "height")
    percentages = parse_numbers([region[key] for key in keys])
    sides = (width, height, width, height)
    x, y, extent_x, extent_y = (value * side / 100 for value, side in zip(percentages, sides, strict=True))
    if is_ellipse:
        x1, y1, x2, y2 = enclose_ellipse(x, y, extent_x, extent_y, degrees)
    else:
        x1, y1, x2, y2 = enclose_rotated_box((x, y, x + extent_x, y + extent_y), degrees, pivot=(x, y))
    return x1 / width, y1 / height, x2 / width, y2 / height

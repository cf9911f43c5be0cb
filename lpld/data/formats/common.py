"""Parsing helpers and geometry that the readers share."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lpld.data.text import create_parse_error, parse_number, parse_numbers
from lpld.utils.errors import LpldError

Corners = tuple[float, float, float, float]  # x1, y1, x2, y2
Point = tuple[float, float]

CONTENT_ERRORS = (LookupError, ValueError, TypeError, AttributeError)  # raised by parsing malformed content


@contextmanager
def locate_errors(path: Path, location: str) -> Iterator[None]:
    """Convert CONTENT_ERRORS in the block to an LpldError that names `location`."""
    try:
        yield
    except CONTENT_ERRORS as error:
        raise create_content_error(path, location, error) from error


def create_content_error(path: Path, location: str, error: Exception) -> LpldError:
    if isinstance(error, KeyError):
        return create_parse_error(path, None, f"in {location}, {error} is missing")
    if isinstance(error, ValueError):
        return create_parse_error(path, None, f"in {location}, {error}")
    return create_parse_error(path, None, f"{location} has the wrong structure", "Export the labels again.")


def parse_name(value: Any) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"{value!r:.40} is not a name")
    return str(value).strip()


def parse_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return None for a missing or zero size, which some tools write when they do not know it."""
    size = round(parse_number(width or 0)), round(parse_number(height or 0))
    return size if min(size) > 0 else None


def parse_points(points: Sequence[Sequence[Any]]) -> list[Point]:
    if not points or any(isinstance(point, str) or len(point) != 2 for point in points):
        raise ValueError("the points are not a list of x, y pairs")
    return [(x, y) for x, y in map(parse_numbers, points)]


def parse_json_cell(text: str) -> Any:
    """Parse the JSON in a CSV cell, with lower-case keys."""
    return json.loads(text, object_hook=lambda item: {key.lower(): value for key, value in item.items()})


def parse_rotation_attribute(value: Any) -> float:
    """Return CVAT's `rotation` in degrees. Another value under that name is a user's attribute."""
    with suppress(ValueError):
        return parse_number(value)
    return 0


def enclose_points(points: Sequence[Point]) -> Corners:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rotated_box(corners: Corners, degrees: float, pivot: Point | None = None) -> Corners:
    """Return the bounds of a box that is rotated clockwise about `pivot`, by default its center."""
    if not degrees:
        return corners
    x1, y1, x2, y2 = corners
    pivot_x, pivot_y = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cosine, sine = _get_cosine_and_sine(degrees)
    offsets = [(x - pivot_x, y - pivot_y) for x in (x1, x2) for y in (y1, y2)]
    return enclose_points(
        [(pivot_x + x * cosine - y * sine, pivot_y + x * sine + y * cosine) for x, y in offsets]
    )


def enclose_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Corners:
    cosine, sine = _get_cosine_and_sine(degrees)
    half_width = math.hypot(radius_x * cosine, radius_y * sine)
    half_height = math.hypot(radius_x * sine, radius_y * cosine)
    return x - half_width, y - half_height, x + half_width, y + half_height


def _get_cosine_and_sine(degrees: float) -> tuple[float, float]:
    radians = math.radians(degrees)
    return round(math.cos(radians), 12), round(math.sin(radians), 12)  # exact at right angles

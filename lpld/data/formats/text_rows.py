"""Identifies the label format of a text file from its first rows."""

import re
from itertools import islice
from pathlib import Path

from lpld.data.annotation import create_unsupported_format_error
from lpld.data.formats.yolo import MAX_FRACTION
from lpld.data.images import IMAGE_SUFFIXES
from lpld.data.text import MAX_LABEL_BYTES, read_head, read_text

BLANK = "blank"  # valid in both KITTI and YOLO
SAMPLED_ROWS = 5
WORDS = re.compile(r"[^\W\d]{2,}")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?|nan", re.IGNORECASE)
CLASS_INDEX = re.compile(r"-?\d{1,5}(\.0*(e\+00)?)?|\d\.\d+e\+0\d")


def detect_text_format(path: Path) -> str | None:
    """Return "YOLO", "KITTI" or BLANK, or None for text without boxes, such as a caption.

    Raises:
        UnusableLabelsError: The rows hold boxes in another format.
    """
    head = read_head(path)
    if not WORDS.search(head):  # raises on a binary file; prose is a sidecar file in any encoding
        read_text(path, MAX_LABEL_BYTES)
    stripped = map(str.strip, head.splitlines())
    lines = ((line, text) for line, text in enumerate(stripped, 1) if text and not text.startswith("#"))
    rows = list(islice(lines, SAMPLED_ROWS))
    for line, text in rows:
        first, *fields = text.split()
        numeric_count = sum(map(_is_number, fields))
        if description := _describe_unsupported_row(text):
            raise create_unsupported_format_error(path, f"line {line}: {description}")
        if CLASS_INDEX.fullmatch(first) and len(fields) >= 4 and numeric_count >= 3:
            return "YOLO"
        if first[0].isalpha() and not first.endswith(":") and numeric_count >= 13:
            return "KITTI"
    return None if rows else BLANK


def names_image_with_box(text: str) -> bool:
    """Whether a row holds an image file name and at least four integers, like `a.jpg,24,16,72,48,car`."""
    fields = re.split(r'[\s,;|"]+', text.lower())
    has_image = any(field.endswith(tuple(IMAGE_SUFFIXES)) for field in fields)
    return has_image and sum(bool(CLASS_INDEX.fullmatch(field)) for field in fields) >= 4


def _describe_unsupported_row(text: str) -> str | None:
    fields = text.split()
    is_numeric = list(map(_is_number, fields))
    comma_fields = [field.strip() for field in text.rstrip(",").split(",")]
    if text.startswith("% bbGt"):
        return "bbGt, as in ExDark"
    if len(fields) in (9, 10) and all(is_numeric[:8]) and not is_numeric[8]:
        return "oriented boxes, as in DOTA"
    if (
        len(comma_fields) >= 5
        and all(map(_is_number, comma_fields[:4]))
        and CLASS_INDEX.fullmatch(comma_fields[0])
    ):
        return "comma-separated values, as in VisDrone"
    if names_image_with_box(text):
        return "an image name followed by boxes"
    if len(fields) >= 5 and all(is_numeric[:4]) and CLASS_INDEX.fullmatch(fields[0]):
        values = [float(field.replace(",", ".")) for field in fields[1:4]]
        if max(values) > MAX_FRACTION:
            return f"pixel coordinates; {max(values):g} is not a fraction of the image size"
    if (
        5 <= len(fields) < 14
        and fields[0][0].isalpha()
        and not fields[0].endswith(":")
        and all(is_numeric[-4:])
    ):
        return "a class name followed by coordinates"
    return None


def _is_number(text: str) -> bool:
    return bool(NUMBER.fullmatch(text))

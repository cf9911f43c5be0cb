"""KITTI text files, one per image: a class name and 14 numbers, of which the 4th to 7th are the box."""

from pathlib import Path

from lpld.data.annotation import Annotation, Box
from lpld.data.text import MAX_LABEL_BYTES, create_parse_error, parse_numbers, read_lines

FIELD_COUNTS = (15, 16)  # the 16th field is a score


def read_kitti(path: Path) -> Annotation:
    boxes, notes = [], []
    for line, text in read_lines(path, MAX_LABEL_BYTES):
        name, *fields = text.split()
        try:
            if len(fields) + 1 not in FIELD_COUNTS:
                raise ValueError(f"has {len(fields) + 1} values, not 15")
            x1, y1, x2, y2 = parse_numbers(fields)[3:7]
        except ValueError as error:
            remedy = "A KITTI line is a class name without spaces, then 14 numbers."
            raise create_parse_error(path, line, str(error), remedy) from error
        if name.lower() == "dontcare":
            notes.append("DontCare regions, skipped")
        else:
            boxes.append(Box(name, x1, y1, x2, y2))
    return Annotation(boxes, notes=notes)

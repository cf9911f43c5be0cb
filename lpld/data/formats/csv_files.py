"""CSV with a header row and one object per row. The column names define the box convention."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lpld.data.annotation import Annotation, Box, Document, Frame, create_unsupported_format_error
from lpld.data.formats.common import (
    Corners,
    locate_errors,
    parse_json_cell,
    parse_name,
    parse_size,
)
from lpld.data.formats.label_studio import parse_label_studio
from lpld.data.formats.text_rows import names_image_with_box
from lpld.data.formats.via import parse_via
from lpld.data.text import (
    MAX_DOCUMENT_BYTES,
    create_parse_error,
    parse_bool,
    parse_numbers,
    read_head,
    read_text,
)

Row = dict[str, str]

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 10  # spreadsheets put a title or `sep=;` above the header
MAX_FRACTION = 1.01

# Column names in lower case without punctuation, in order of preference.
IMAGE_COLUMNS = (
    *("filename", "imagepath", "filepath", "imagename", "imagefile", "image", "imgpath", "imgname"),
    *("path", "file", "img", "frame", "imageid"),
)
CLASS_COLUMNS = (
    *("classname", "labelname", "categoryname", "class", "label", "category", "annotationtag"),
    *("labels", "name", "tag", "type", "classid", "categoryid", "labelid"),
)
SIZE_COLUMNS = (("imagewidth", "imageheight"), ("imgwidth", "imgheight"), ("width", "height"))
EXTENT_COLUMNS = (
    ("w", "h"),
    ("bboxw", "bboxh"),
    ("bboxwidth", "bboxheight"),
    ("boxwidth", "boxheight"),
    ("width", "height"),
)
CORNER_COLUMNS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
    ("xtl", "ytl", "xbr", "ybr"),
    ("minx", "miny", "maxx", "maxy"),
)
CENTER_COLUMNS = (
    ("xcenter", "ycenter"),
    ("centerx", "centery"),
    ("xcentre", "ycentre"),
    ("cx", "cy"),
    ("xc", "yc"),
)
ORIGIN_COLUMNS = (("xmin", "ymin"), ("left", "top"), ("x1", "y1"), ("bboxx", "bboxy"), ("x", "y"))
BOX_COLUMN_HINT = re.compile(r"(?<![a-z])([xy][ _]?(min|max)|x1|bbox|bounding[ _]?box|boxes|corner)(?![a-z])")
HEADER_REMEDY = "Give it the header row `filename,class,xmin,ymin,xmax,ymax`, in the order of its columns."


class BoxColumns(NamedTuple):
    convention: str  # "xyxy", "xywh" or "cxcywh"
    names: tuple[str, ...]


def read_csv_labels(path: Path) -> Document | None:
    """Return None for a table without boxes, such as timestamps or GPS positions."""
    lines = read_head(path).splitlines()[:MAX_HEADER_LINE]
    for index, text in enumerate(lines):
        for delimiter in DELIMITERS:
            header = [re.sub("[^a-z0-9]", "", name.lower()) for name in text.split(delimiter)]
            if len(header) > 2 and _is_label_header(header):
                return _parse_table(path, header, _read_rows(path, header, delimiter, index + 1), delimiter)
    if lines and names_image_with_box(lines[0]):
        raise create_unsupported_format_error(path, "CSV without a known header row", HEADER_REMEDY)
    if lines and BOX_COLUMN_HINT.search(lines[0].lower()):
        raise create_unsupported_format_error(path, "CSV with unknown columns", HEADER_REMEDY)
    return None


def _is_label_header(header: Sequence[str]) -> bool:
    return "regionshapeattributes" in header or "annotationid" in header or bool(_find_box_columns(header))


def _find_columns(header: Sequence[str], groups: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    return next((group for group in groups if all(name in header for name in group)), ())


def _find_box_columns(header: Sequence[str]) -> BoxColumns | None:
    if corners := _find_columns(header, CORNER_COLUMNS):
        return BoxColumns("xyxy", corners)
    if extent := _find_columns(header, EXTENT_COLUMNS):
        if center := _find_columns(header, CENTER_COLUMNS):
            return BoxColumns("cxcywh", center + extent)
        if origin := _find_columns(header, ORIGIN_COLUMNS):
            return BoxColumns("xywh", origin + extent)
    return None


def _read_rows(
    path: Path, header: Sequence[str], delimiter: str, header_line: int
) -> Iterator[tuple[int, Row]]:
    text = io.StringIO(read_text(path, MAX_DOCUMENT_BYTES), newline="")
    reader = csv.reader(islice(text, header_line, None), delimiter=delimiter, skipinitialspace=True)
    try:
        for fields in reader:
            values = [field.strip() for field in fields]
            line = header_line + reader.line_num
            if any(values[len(header) :]):
                cause = f"has {len(values)} values, but the header has {len(header)}"
                raise create_parse_error(path, line, cause, f"Quote values that contain {delimiter!r}.")
            if any(values):
                yield line, defaultdict(str, zip(header, values, strict=False))
    except csv.Error as error:
        raise create_parse_error(
            path, header_line + reader.line_num, f"is not valid CSV ({error})"
        ) from error


def _parse_table(
    path: Path, header: Sequence[str], rows: Iterator[tuple[int, Row]], delimiter: str
) -> Document:
    if {"x3", "y3"} <= set(header) or {"angle", "rotation"} & set(header):
        raise create_unsupported_format_error(path, "CSV of rotated boxes")
    if "regionshapeattributes" in header:
        return parse_via(path, rows)
    if columns := _find_box_columns(header):
        return _parse_box_rows(path, header, columns, rows, has_decimal_commas=delimiter == ";")
    tasks = []
    for line, row in rows:  # Label Studio's CSV is JSON-MIN with the regions as JSON text
        with locate_errors(path, f"line {line}"):
            task = {key: parse_json_cell(text) if text.startswith("[") else text for key, text in row.items()}
            tasks.append(task | {"annotation_id": row["annotationid"]})
    return parse_label_studio(path, tasks)


def _parse_box_rows(
    path: Path,
    header: Sequence[str],
    columns: BoxColumns,
    rows: Iterator[tuple[int, Row]],
    has_decimal_commas: bool,
) -> Document:
    image_column = next((name for name in IMAGE_COLUMNS if name in header), None)
    class_column = next((name for name in CLASS_COLUMNS if name in header), None)
    if image_column is None or class_column is None:
        missing = "class" if image_column else "filename"
        raise create_unsupported_format_error(path, f"CSV without a `{missing}` column", HEADER_REMEDY)
    size_columns = _find_columns([name for name in header if name not in columns.names], SIZE_COLUMNS)

    boxes: dict[str, list[Box]] = {}
    sizes = {}
    for line, row in rows:
        with locate_errors(path, f"line {line}"):
            texts = [row[name] for name in columns.names + size_columns]
            if has_decimal_commas:
                texts = [text.replace(",", ".") for text in texts]
            file_name = parse_name(row[image_column])
            image_boxes = boxes.setdefault(file_name, [])
            sizes[file_name] = parse_size(*texts[4:]) if size_columns else None
            if any(texts[:4]):  # a row without a box lists an image without objects
                corners = _convert_to_corners(parse_numbers(texts[:4]), columns.convention)
                difficult = parse_bool(row["difficult"])
                crowd = parse_bool(row["iscrowd"] or row["isgroupof"] == "1")
                image_boxes.append(Box(parse_name(row[class_column]), *corners, difficult, crowd))

    relative = _has_relative_coordinates(path, columns, boxes)
    frames = [Frame(name, Annotation(boxes[name], sizes[name], relative)) for name in boxes]
    return Document(path, "CSV", frames)


def _convert_to_corners(values: Sequence[float], convention: str) -> Corners:
    x, y, width, height = values
    if convention == "cxcywh":
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if convention == "xywh":
        return x, y, x + width, y + height
    return values[0], values[1], values[2], values[3]


def _has_relative_coordinates(path: Path, columns: BoxColumns, boxes: Mapping[str, Sequence[Box]]) -> bool:
    sides = (
        max(box.x2 - box.x1, box.y2 - box.y1, box.x1, box.y1) for items in boxes.values() for box in items
    )
    relative = 0 < max(sides, default=0) <= MAX_FRACTION
    if relative and columns.names[0] in ("x", "bboxx"):
        cause = "its boxes are fractions of the image size, so `x` and `y` could be the corner or the center"
        raise create_parse_error(path, None, cause, "Rename them to `xmin,ymin` or to `x_center,y_center`.")
    return relative

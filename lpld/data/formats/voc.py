"""Pascal VOC XML, one file per image. Corners are 1-based and inclusive."""

import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from lpld.data.annotation import Annotation, Box, create_unsupported_format_error
from lpld.data.formats.common import enclose_rotated_box, parse_rotation_attribute, parse_size
from lpld.data.formats.xml_files import parse_xml
from lpld.data.text import MAX_LABEL_BYTES, create_parse_error, parse_bool, parse_numbers, read_bytes

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(path: Path) -> Annotation:
    content = read_bytes(path, MAX_LABEL_BYTES)
    root = parse_xml(path, content)
    if root.tag != "annotation":
        raise create_unsupported_format_error(path, f"XML that starts with <{root.tag}>, not <annotation>")
    boxes = []
    size = None
    for element in root:  # direct children only: <part> and <owner> also contain a <name>
        try:
            if element.tag == "object":
                boxes.append(_parse_object(path, element))
            elif element.tag == "size":
                size = parse_size(
                    element.findtext("width", "").strip(), element.findtext("height", "").strip()
                )
            elif element.tag == "objects":
                raise ValueError("<object> belongs directly inside <annotation>")
        except ValueError as error:
            line = _find_line(content, element.tag, len(boxes) if element.tag == "object" else 0)
            raise create_parse_error(path, line, f"in this <{element.tag}>, {error}") from error
    return Annotation(boxes, size)


def format_voc(
    file_name: str, size: tuple[int, int], boxes: Iterable[Box], database: str | None = None
) -> bytes:
    """Serialize one image's labels, with integer corners. `database` describes their origin."""

    def append_fields(parent: Element, **fields: object) -> Element:
        for tag, value in fields.items():
            SubElement(parent, tag).text = str(value)
        return parent

    root = append_fields(Element("annotation"), filename=file_name)
    if database:
        append_fields(SubElement(root, "source"), database=database)
    append_fields(SubElement(root, "size"), width=size[0], height=size[1], depth=3)
    for box in boxes:
        element = append_fields(SubElement(root, "object"), name=box.name, difficult=int(box.difficult))
        x1, y1, x2, y2 = map(round, (box.x1, box.y1, box.x2, box.y2))
        append_fields(SubElement(element, "bndbox"), xmin=x1 + 1, ymin=y1 + 1, xmax=x2, ymax=y2)
    indent(root)
    return tostring(root)


def _parse_object(path: Path, element: Element) -> Box:
    name = element.findtext("name", "").strip()
    bounds = element.find("bndbox")
    if bounds is None:
        for tag in ("polygon", "robndbox"):
            if element.find(tag) is not None:
                raise create_unsupported_format_error(path, f"XML with <{tag}> in place of <bndbox>")
        raise ValueError("<bndbox> is missing")
    if not name:
        raise ValueError("<name> is missing")
    texts = list(map(bounds.findtext, CORNER_TAGS))
    if None in texts:
        raise ValueError(f"<{CORNER_TAGS[texts.index(None)]}> is missing")
    x1, y1, x2, y2 = parse_numbers(texts)
    is_point = x1 == x2 and y1 == y2  # an accidental click or a dummy box, which must stay empty
    corners = (x1, y1, x2, y2) if is_point else (x1 - 1, y1 - 1, x2, y2)
    attributes = element.find("attributes")  # CVAT stores the box before its rotation
    for attribute in () if attributes is None else attributes:
        if attribute.findtext("name") == "rotation":
            corners = enclose_rotated_box(corners, parse_rotation_attribute(attribute.findtext("value")))
    return Box(name, *corners, parse_bool(element.findtext("difficult")))


def _find_line(content: bytes, tag: str, occurrence: int) -> int | None:
    starts = [match.start() for match in re.finditer(rf"<{tag}[\s/>]".encode(), content, re.IGNORECASE)]
    return content.count(b"\n", 0, starts[occurrence]) + 1 if occurrence < len(starts) else None

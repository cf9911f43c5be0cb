"""The "CVAT for images" XML export: one file for a task or project, in pixels."""

from pathlib import Path
from xml.etree.ElementTree import Element

from lpld.data.annotation import Annotation, Box, Document, Frame, create_unsupported_format_error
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
from lpld.data.formats.xml_files import parse_xml
from lpld.data.text import MAX_DOCUMENT_BYTES, parse_bool, parse_number, parse_numbers, read_bytes

LABEL_TYPES_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton")


def read_cvat(path: Path) -> Document:
    root = parse_xml(path, read_bytes(path, MAX_DOCUMENT_BYTES))
    if root.find("track") is not None:
        raise create_unsupported_format_error(path, "CVAT for video", "Export it as CVAT for images.")
    if root.find("image") is None:
        raise create_unsupported_format_error(path, "XML without <image> elements")
    frames = []
    for number, image in enumerate(root.iterfind("image"), 1):
        with locate_errors(path, f"image {image.get('name', number)}"):
            file_name = parse_name(image.attrib["name"])
            if subset := image.get("subset"):  # a project export has images/SUBSET/NAME
                file_name = f"{subset}/{file_name}"
            frames.append(Frame(file_name, _parse_image(image)))

    classes = [
        label.findtext("name", "").strip()
        for label in root.iterfind("meta/*/labels/label")
        if label.findtext("type") not in LABEL_TYPES_WITHOUT_AREA
    ]
    if classes:  # the declared list may be out of date
        classes += [box.name for frame in frames for box in frame.annotation.boxes]
    return Document(path, "CVAT", frames, list(dict.fromkeys(filter(None, classes))))


def _parse_image(image: Element) -> Annotation:
    boxes, notes = [], []
    for shape in image:
        if shape.tag == "tag" or parse_bool(shape.get("outside")):
            continue
        corners = _parse_corners(shape)
        if corners is None:
            notes.append(f"<{shape.tag}> shapes, skipped")
            continue
        difficult = parse_bool(shape.findtext("attribute[@name='difficult']"))
        boxes.append(Box(parse_name(shape.attrib["label"]), *corners, difficult))
    return Annotation(boxes, parse_size(image.get("width"), image.get("height")), notes=notes)


def _parse_corners(shape: Element) -> Corners | None:
    def parse_attributes(*names: str) -> list[float]:
        return parse_numbers([shape.attrib[name] for name in names])

    degrees = parse_number(shape.get("rotation") or 0)
    if shape.tag == "box":
        x1, y1, x2, y2 = parse_attributes("xtl", "ytl", "xbr", "ybr")
        return enclose_rotated_box((x1, y1, x2, y2), degrees)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
        return enclose_ellipse(x, y, radius_x, radius_y, degrees)
    if shape.tag == "mask":
        x, y, width, height = parse_attributes("left", "top", "width", "height")
        return x, y, x + width, y + height
    if shape.tag == "polygon":
        return enclose_points(parse_points([point.split(",") for point in shape.attrib["points"].split(";")]))
    return None

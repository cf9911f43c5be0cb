"""Figures with target images. The boxes are SVG overlays, so that a row embeds its image only once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256

from markupsafe import Markup
from rich.cells import cell_len

from lpld.analysis.schema import SCORE_THRESHOLD, Box, ExampleImage
from lpld.report.charts import LineStyle, Panel, create_element
from lpld.report.colors import get_class_color, get_text_color
from lpld.report.page import Figure
from lpld.report.tables import Cell, create_plain_table

IMAGE_WIDTH = 380  # in SVG units, like the next two
CHARACTER_WIDTH = 5.5
CAPTION_HEIGHT = 12
MAX_CAPTIONED_BOXES = 12  # more captions would hide the image; every box still has a tooltip
MAX_BOLD_BOXES = 40
DETECTIONS_CAPTION = (
    f"Detections with a score of at least {SCORE_THRESHOLD}. Hover over a box for its class and score."
)


def build_image_figures(
    key: str, title: str, caption: str, examples: Sequence[ExampleImage], classes: Sequence[str]
) -> list[Figure]:
    """One figure, or none without examples. An example is a row, with a column per set of boxes.

    The order of `classes` determines the colors.
    """
    if not examples:
        return []
    examples = [
        example
        if example.labels is None
        else replace(example, boxes=example.boxes | {"labels": example.labels})
        for example in examples
    ]
    rows: list[list[Cell]] = []
    drawn_classes: dict[str, None] = {}
    for example in examples:
        for column, boxes in example.boxes.items():
            rows += [[example.name, column, *box] for box in boxes]
            drawn_classes |= dict.fromkeys(box.name for box in boxes)
    all_classes = dict.fromkeys(classes) | drawn_classes
    colors = {name: get_class_color(index) for index, name in enumerate(all_classes) if name in drawn_classes}
    figure = Figure(
        key,
        title,
        caption,
        table=create_plain_table(("image", "column", "x1", "y1", "x2", "y2", "class", "score"), rows),
        legend={name: LineStyle(color) for name, color in colors.items()},
        image_rows={example.name: _draw_row(example, colors) for example in examples},
    )
    return [figure]


def _draw_row(example: ExampleImage, colors: Mapping[str, str]) -> list[Panel]:
    scale = IMAGE_WIDTH / example.size[0]
    height = example.size[1] * scale
    image_id = f"image-{sha256(repr(example).encode()).hexdigest()[:12]}"
    data_uri = f"data:image/jpeg;base64,{example.jpeg}"
    image = create_element("image", id=image_id, href=data_uri, width=IMAGE_WIDTH, height=height)
    panels: list[Panel] = []
    for title, boxes in example.boxes.items():
        boxes = sorted(boxes, key=lambda box: box.score or 0)  # higher scores are drawn on top
        line_width = 1.6 if len(boxes) <= MAX_BOLD_BOXES else 0.9
        elements = [create_element("use", href=f"#{image_id}") if panels else image]
        elements += [_draw_box(box, scale, colors[box.name], line_width) for box in boxes]
        if len(boxes) <= MAX_CAPTIONED_BOXES:
            elements += [_draw_caption(box, scale, colors[box.name]) for box in boxes]
        view_box = f"0 0 {IMAGE_WIDTH} {height:.1f}"
        svg = create_element("svg", *elements, viewBox=view_box, preserveAspectRatio="xMinYMin", font_size=10)
        panels.append(Panel(f"{title} ({len(boxes)})", svg))
    return panels


def _draw_box(box: Box, scale: float, color: str, line_width: float) -> Markup:
    tooltip = create_element("title", box.name if box.score is None else f"{box.name} {box.score:.2f}")
    x1, y1, x2, y2 = (value * scale for value in box[:4])
    stroke = {"stroke": color, "stroke_width": line_width, "fill": "transparent"}
    return create_element("rect", tooltip, x=x1, y=y1, width=x2 - x1, height=y2 - y1, **stroke)


def _draw_caption(box: Box, scale: float, color: str) -> Markup:
    width = min(IMAGE_WIDTH, CHARACTER_WIDTH * cell_len(box.name) + 4)
    left = min(box.x1 * scale, IMAGE_WIDTH - width)
    top = max(0, box.y1 * scale - CAPTION_HEIGHT)
    background = create_element("rect", x=left, y=top, width=width, height=CAPTION_HEIGHT, fill=color)
    layout = {"x": left + 2, "y": top + CAPTION_HEIGHT - 3, "textLength": width - 4}
    text = create_element(
        "text", box.name, fill=get_text_color(color), lengthAdjust="spacingAndGlyphs", **layout
    )
    return background + text

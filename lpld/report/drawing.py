"""Draws captioned boxes on an image."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from lpld.evaluation.predictions import Prediction
from lpld.report.colors import get_class_color, get_text_color

FONT_PATH = Path(__file__).with_name("fonts") / "DejaVuSans.ttf"  # Pillow's default font has no accents
MIN_TEXT_SIZE = 10  # pixels
RELATIVE_TEXT_SIZE = 1 / 55  # of the mean of the image's width and height


class BoxLabel(NamedTuple):
    box: Sequence[float]  # x1, y1, x2, y2
    class_index: int  # selects the color
    caption: str = ""


def draw_detections(
    image: Image.Image, prediction: Prediction, classes: Sequence[str], min_score: float
) -> Image.Image:
    """A copy of the image with the detections that reach `min_score`. Higher scores are drawn on top."""
    rows = zip(
        prediction.scores.tolist(), prediction.boxes.tolist(), prediction.classes.tolist(), strict=True
    )
    box_labels = [
        BoxLabel(box, class_index, f"{_get_drawable_name(classes[class_index], class_index)} {score:.2f}")
        for score, box, class_index in sorted(rows)
        if score >= min_score
    ]
    return draw_boxes(image, box_labels)


def draw_boxes(
    image: Image.Image, box_labels: Sequence[BoxLabel], text_size: int | None = None
) -> Image.Image:
    """A copy of the image with the boxes. By default, text size and line width scale with the image."""
    text_size = text_size or max(MIN_TEXT_SIZE, round(RELATIVE_TEXT_SIZE * (image.width + image.height) / 2))
    line_width = max(1, round(text_size / 7))
    font = load_font(text_size)
    result = image.convert("RGB")
    draw = ImageDraw.Draw(result)
    for box, class_index, _ in box_labels:
        draw.rectangle(box, outline=get_class_color(class_index), width=line_width)
    for box, class_index, caption in box_labels:
        if caption := " ".join(caption.split()):
            color = get_class_color(class_index)
            width = font.getlength(caption) + 2 * line_width
            height = 1.25 * text_size
            left = max(0, min(box[0], image.width - width))
            top = max(0, box[1] - height)
            draw.rectangle((left, top, left + width, top + height), color)
            draw.text(
                (left + line_width, top + height / 2), caption, get_text_color(color), font, anchor="lm"
            )
    return result


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_PATH, size)


@cache
def _get_drawable_name(name: str, class_index: int) -> str:
    """`class N` if the font lacks a glyph of the name, as for Chinese."""
    font = load_font(MIN_TEXT_SIZE)
    missing_glyph = bytes(font.getmask("\uffff"))
    is_drawable = all(bytes(font.getmask(character)) != missing_glyph for character in name)
    return name if is_drawable else f"class {class_index}"

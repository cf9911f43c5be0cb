"""A grid of a split's images with their boxes, to verify that the labels fit the images."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from lpld.data.images import IntensityRange, load_image
from lpld.data.sample import Sample, Split
from lpld.report.drawing import BoxLabel, draw_boxes, load_font

COLUMNS = 5
ROWS = 4
TILE_WIDTH = 384
TILE_HEIGHT = 288
CAPTION_HEIGHT = 20
MARGIN = 6
FONT_SIZE = 12
MAX_CAPTION_LENGTH = 52


def draw_contact_sheet(
    split: Split, flagged_images: Collection[Path] = (), intensity_range: IntensityRange | None = None
) -> Image.Image:
    """Draw up to one row of `flagged_images`, then evenly spaced labelled images, then unlabelled ones."""
    samples = [sample for sample in split.samples if sample.path in flagged_images][:COLUMNS]
    flagged_paths = {sample.path for sample in samples}
    for is_labelled in (True, False):
        candidates = [
            sample
            for sample in split.samples
            if (sample.labels is not None) == is_labelled and sample.path not in flagged_paths
        ]
        count = min(len(candidates), COLUMNS * ROWS - len(samples))
        samples += [candidates[index * len(candidates) // count] for index in range(count)]

    cell_width = TILE_WIDTH + MARGIN
    cell_height = TILE_HEIGHT + CAPTION_HEIGHT + MARGIN
    column_count = min(len(samples), COLUMNS)
    row_count = math.ceil(len(samples) / COLUMNS)
    sheet = Image.new("RGB", (column_count * cell_width + MARGIN, row_count * cell_height + MARGIN), "white")
    for index, sample in enumerate(samples):
        row, column = divmod(index, COLUMNS)
        tile = _draw_tile(sample, split.classes, intensity_range)
        sheet.paste(tile, (MARGIN + column * cell_width, MARGIN + row * cell_height))
    return sheet


def _draw_tile(sample: Sample, classes: Sequence[str], intensity_range: IntensityRange | None) -> Image.Image:
    image = load_image(sample.path, sample.upright, intensity_range)
    scale = min(TILE_WIDTH / image.width, TILE_HEIGHT / image.height)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    if (labels := sample.labels) is not None:
        rows = zip(
            (labels.boxes * scale).tolist(),
            labels.classes.tolist(),
            labels.difficult | labels.crowd,
            strict=True,
        )
        box_labels = [
            BoxLabel(box, class_index, f"({classes[class_index]})" if ignored else classes[class_index])
            for box, class_index, ignored in rows
        ]
        image = draw_boxes(image, box_labels, FONT_SIZE)
    tile = Image.new("RGB", (TILE_WIDTH, TILE_HEIGHT + CAPTION_HEIGHT), "#eeeeee")
    tile.paste(image, ((TILE_WIDTH - image.width) // 2, (TILE_HEIGHT - image.height) // 2))
    caption = sample.name[-MAX_CAPTION_LENGTH:].encode(errors="replace").decode()  # it need not be UTF-8
    ImageDraw.Draw(tile).text((3, TILE_HEIGHT + 2), caption, "black", load_font(FONT_SIZE))
    return tile

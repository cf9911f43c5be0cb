"""Draw the README's figure from a demo run: python benchmarks/demo_picture.py RUN docs/demo.png"""

import sys
from base64 import b64decode
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageDraw

from lpld.analysis.schema import ANALYSIS_FILE, ExampleImage, read_analysis
from lpld.evaluation.results import read_results
from lpld.report.drawing import BoxLabel, draw_boxes, load_font

TILE_WIDTH = 384
TILE_HEIGHT = 192
HEADING_HEIGHT = 32
GAP = 6


def draw_figure(run_directory: Path) -> Image.Image:
    """The source model and the teacher on evenly spaced test images, which are not selected by result."""
    results = read_results(run_directory)
    analysis = read_analysis(run_directory / ANALYSIS_FILE)
    assert results.source is not None, "the run must be an adaptation"
    headings = {
        "source": f"Trained on clear scenes: AP50 {results.source.ap50:.1f} in fog",
        "teacher": f"Adapted to fog without labels: AP50 {results.ap50:.1f}",
    }
    width = len(analysis.evenly_spaced) * (TILE_WIDTH + GAP) + GAP
    figure = Image.new("RGB", (width, 2 * (HEADING_HEIGHT + TILE_HEIGHT) + GAP), "white")
    for row, (model, heading) in enumerate(headings.items()):
        top = row * (HEADING_HEIGHT + TILE_HEIGHT) + HEADING_HEIGHT
        ImageDraw.Draw(figure).text((GAP, top - 8), heading, "black", load_font(17), anchor="ls")
        for column, example in enumerate(analysis.evenly_spaced):
            figure.paste(
                draw_tile(example, model, analysis.classes), (GAP + column * (TILE_WIDTH + GAP), top)
            )
    return figure


def draw_tile(example: ExampleImage, model: str, classes: list[str]) -> Image.Image:
    image = Image.open(BytesIO(b64decode(example.jpeg))).resize((TILE_WIDTH, TILE_HEIGHT))
    scale = TILE_WIDTH / example.size[0]
    box_labels = [
        BoxLabel([value * scale for value in box[:4]], classes.index(box.name), box.name)
        for box in reversed(example.boxes[model])
    ]
    return draw_boxes(image, box_labels, text_size=11)


if __name__ == "__main__":
    run_directory, output_path = map(Path, sys.argv[1:])
    figure = draw_figure(run_directory).quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2)
    figure.save(output_path, optimize=True)

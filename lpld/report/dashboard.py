"""Logs a finished run to W&B: summary values to sort a sweep by, tables and figures."""

from base64 import b64decode
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import wandb
from PIL import Image

from lpld.analysis.runs import StoredRun
from lpld.analysis.schema import Box, ExampleImage
from lpld.report.page import Figure, Page, Section

PRIVATE_FIGURES = {"protocol"}  # contains directory names
TABLE_FIGURES = {"per_class", "funnel"}  # also logged as W&B tables


def log_run(wandb_run: Any, run: StoredRun, figures: Sequence[Figure], images: bool) -> None:
    """Target images and their names are sent only if `images` is set."""
    wandb_run.summary.update({f"result/{name}": value for name, value in _get_summary(run).items()})
    if not figures:
        return
    values: dict[str, Any] = {}
    for figure in figures:
        if figure.key in PRIVATE_FIGURES or (figure.image_rows and not images):
            continue
        html = Page("", "", [Section("", [figure])]).render_html()
        values[f"figures/{figure.key}"] = wandb.Html(html, inject=False, data_is_not_path=True)
        if figure.key in TABLE_FIGURES and figure.table:
            header, *rows = figure.table.to_values()
            values[f"tables/{figure.key}"] = wandb.Table(list(map(str, header)), rows)
    if images and run.analysis:
        values["images/pseudo_labels"] = [_create_image(example) for example in run.analysis.most_lpl]
    wandb_run.log(values)


def _get_summary(run: StoredRun) -> dict[str, Any]:
    summary: dict[str, Any] = {"status": run.status}
    if results := run.scored_results:
        summary |= {"ap50": results.ap50, "ap50_all_points": results.ap50_all_points}
        if results.source:
            summary |= {"source_ap50": results.source.ap50, "gain": results.gain}
    return summary


def _create_image(example: ExampleImage) -> wandb.Image:
    layers = {"HPL": example.boxes["HPL"], "LPL": example.boxes["LPL"], "labels": example.labels or []}
    classes = sorted({box.name for boxes in layers.values() for box in boxes})
    overlays = {}
    for layer, boxes in layers.items():
        if boxes:
            box_data = [_convert_box(box, example.size, classes) for box in boxes]
            overlays[layer] = {"box_data": box_data, "class_labels": dict(enumerate(classes))}
    image = Image.open(BytesIO(b64decode(example.jpeg)))
    return wandb.Image(image, caption=example.name.rpartition("/")[2], boxes=overlays)


def _convert_box(box: Box, image_size: tuple[int, int], classes: list[str]) -> dict[str, Any]:
    width, height = image_size
    position = {
        "minX": box.x1 / width,
        "minY": box.y1 / height,
        "maxX": box.x2 / width,
        "maxY": box.y2 / height,
    }
    scores = {} if box.score is None else {"scores": {"score": box.score}}
    return {"position": position, "class_id": classes.index(box.name), "box_caption": box.name, **scores}

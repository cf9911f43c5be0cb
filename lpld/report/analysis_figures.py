"""The figures that compare models: the supplement's analyses, precision-recall curves and scores."""

from collections.abc import Iterable, Mapping

import numpy as np

from lpld.analysis.schema import (
    BIN_COUNT,
    RECALL_POINTS,
    SCORE_THRESHOLD,
    SIZE_EDGES,
    STAGE_NAMES,
    AccuracyStatistics,
    Analysis,
    Histogram2d,
    MiningFunnel,
)
from lpld.report.charts import (
    Axis,
    ColorScale,
    Line,
    assign_line_styles,
    create_numeric_axis,
    draw_heat_map,
    draw_line_chart,
)
from lpld.report.page import Figure
from lpld.report.tables import Cell, Column, Table, create_plain_table

AnalyzedModels = Mapping[str, tuple[Analysis, str]]  # display name → an analysis and a key of its `models`
HeatMapCells = dict[tuple[int, int], int]


def build_analysis_figures(models: AnalyzedModels) -> list[Figure]:
    """Without labels, the figures that need them are omitted."""
    statistics = {name: analysis.models[key] for name, (analysis, key) in models.items()}
    accuracies = {name: model.accuracy for name, model in statistics.items() if model.accuracy}
    funnel = build_funnel_figure({name: model.mining for name, model in statistics.items()})
    if not accuracies:
        return [_build_confidence_figure(models), funnel]
    return [
        _build_precision_recall_figure(accuracies),
        _build_proposal_figure(accuracies),
        funnel,
        _build_size_figure(accuracies),
        _build_confidence_figure(models),
    ]


def build_funnel_figure(funnels: Mapping[str, MiningFunnel]) -> Figure:
    has_labels = any(funnel.missed is not None for funnel in funnels.values())
    columns = [Column("Model"), Column("Stage"), Column("Boxes", ","), Column("Per image", ".1f", True)]
    caption = (
        f"Boxes that remain after each filter on {next(iter(funnels.values())).images:,} images, with the "
        "model as the teacher. The last stage holds the LPL. An image without HPL has no LPL."
    )
    if has_labels:
        columns += [
            Column("Class agrees, %", ",.1f", True),
            Column("Recovered", ","),
            Column("of missed", ","),
        ]
        caption += (
            " On a labelled image, a box agrees if it has the class of the object that it overlaps most. It "
            "recovers that object if their IoU also exceeds 0.5 and no HPL matches the object."
        )
    rows = []
    for name, funnel in funnels.items():
        for stage_name, stage in zip(STAGE_NAMES, funnel.stages, strict=True):
            row: list[Cell] = [name, stage_name, stage.boxes, stage.boxes / funnel.images]
            rows.append([*row, stage.agreement, stage.recovered, funnel.missed] if has_labels else row)
    return Figure("funnel", "LPL mining funnel", caption, table=Table(columns, rows))


def _build_precision_recall_figure(models: Mapping[str, AccuracyStatistics]) -> Figure:
    charts = []
    rows: list[list[Cell]] = []
    for class_name in next(iter(models.values())).precision:
        curves = {name: model.precision[class_name] for name, model in models.items()}
        charts.append((class_name, curves))
        for name, curve in curves.items():
            rows += [[name, class_name, *point] for point in zip(RECALL_POINTS, curve, strict=True)]
    if len(charts) > 1:
        means = {name: np.mean(list(model.precision.values()), 0).tolist() for name, model in models.items()}
        charts.insert(0, ("Mean over the classes", means))

    styles = assign_line_styles(list(models))
    axes = create_numeric_axis("recall", [0, 1]), create_numeric_axis("precision", [0, 1])
    panels = []
    for title, curves in charts:
        lines = [
            Line(name, styles[name], list(zip(RECALL_POINTS, curves[name], strict=True))) for name in curves
        ]
        panels.append(draw_line_chart(title, lines, *axes)._replace(legend={}))
    return Figure(
        "precision_recall",
        "Precision and recall",
        "Interpolated precision at IoU > 0.5.",
        panels,
        create_plain_table(("model", "class", "recall", "precision"), rows),
        legend=styles,
        compact=True,
    )


def _build_proposal_figure(models: Mapping[str, AccuracyStatistics]) -> Figure:
    heat_maps = {name: _get_nonzero_cells(model.proposals) for name, model in models.items()}
    scale = _create_count_scale(heat_maps.values())
    ticks = {BIN_COUNT * fraction: f"{fraction:g}" for fraction in (0, 0.25, 0.5, 0.75, 1)}
    axes = Axis("IoU with the nearest object", ticks), Axis("confidence", ticks)
    rows: list[list[Cell]] = []
    for name, cells in heat_maps.items():
        rows += [[name, i / BIN_COUNT, j / BIN_COUNT, count] for (i, j), count in cells.items()]
    return Figure(
        "proposals",
        "Proposals: confidence against IoU",
        "Proposals (or queries, or anchors) by confidence and by IoU with a labelled object, on a "
        "logarithmic scale. A well-adapted model is confident above IoU 0.5 and not below it.",
        [draw_heat_map(name, cells, *axes, scale) for name, cells in heat_maps.items()],
        create_plain_table(("model", "IoU from", "confidence from", "proposals"), rows),
    )


def _build_size_figure(models: Mapping[str, AccuracyStatistics]) -> Figure:
    heat_maps = {}
    for name, model in models.items():
        heat_maps[name, "true positives"] = _get_nonzero_cells(model.true_positives)
        heat_maps[name, "false negatives"] = _get_nonzero_cells(model.false_negatives)
    occupied_bins = [index for cells in heat_maps.values() for cell in cells for index in cell]
    start = min(occupied_bins) // 2 * 2  # even, so that the labelled edges are powers of two
    end = max(occupied_bins) + 1
    ticks: dict[float, str] = {start: "", end: ""}
    ticks |= {index: str(SIZE_EDGES[index]) for index in range(start + 1, min(end + 1, len(SIZE_EDGES)), 2)}
    axes = Axis("width, px", ticks), Axis("height, px", ticks)
    scale = _create_count_scale(heat_maps.values())

    panels = []
    rows: list[list[Cell]] = []
    for (name, outcome), cells in heat_maps.items():
        panels.append(draw_heat_map(f"{name}: {sum(cells.values()):,} {outcome}", cells, *axes, scale))
        rows += [[name, outcome, SIZE_EDGES[i], SIZE_EDGES[j], count] for (i, j), count in cells.items()]
    return Figure(
        "sizes",
        "Detected and missed objects by size",
        f"Objects detected with a score of at least {SCORE_THRESHOLD} (true positives) and the "
        "others (false negatives), by their size in the original image. All three scales are logarithmic.",
        panels,
        create_plain_table(("model", "outcome", "width from", "height from", "objects"), rows),
        compact=True,
    )


def _build_confidence_figure(models: AnalyzedModels) -> Figure:
    styles = assign_line_styles(list(models))
    lines = []
    rows: list[list[Cell]] = []
    for name, (analysis, key) in models.items():
        rates = [count / analysis.images for count in analysis.models[key].scores]
        points = [((index + 0.5) / BIN_COUNT, rate) for index, rate in enumerate(rates)]
        lines.append(
            Line(name, styles[name], points[1:])
        )  # the detector's score threshold cuts the first bin
        rows += [[name, index / BIN_COUNT, rate] for index, rate in enumerate(rates)]
    return Figure(
        "confidence",
        "Confidence",
        "Detections by score. Self-training raises the scores of correct and of wrong boxes.",
        [draw_line_chart("All classes", lines, "score", "detections per image")],
        create_plain_table(("model", "score from", "detections per image"), rows),
    )


def _get_nonzero_cells(histogram: Histogram2d) -> HeatMapCells:
    return {(i, j): histogram[i][j] for i, j in np.argwhere(histogram).tolist()}


def _create_count_scale(heat_maps: Iterable[HeatMapCells]) -> ColorScale:
    """One scale for all heat maps of a figure, so that they are comparable."""
    return ColorScale(1, max((count for cells in heat_maps for count in cells.values()), default=1), True)

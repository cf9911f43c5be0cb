"""Training curves."""

from collections.abc import Mapping, Sequence
from heapq import nlargest

import numpy as np

from lpld.analysis.comparison import SOURCE_MODEL_NAME
from lpld.analysis.runs import Series, StoredRun
from lpld.report.charts import (
    BASELINE_STYLE,
    Line,
    Panel,
    create_numeric_axis,
    draw_line_chart,
    get_line_style,
)
from lpld.report.page import Figure

MAX_POINTS = 150  # per line
MAX_CLASSES = 8  # per chart


def build_training_figures(run: StoredRun) -> list[Figure]:
    """One figure, or none if the run logged no metrics."""
    panels = []
    teacher_ap50 = run.get_teacher_ap50()
    if teacher_ap50:
        last_epoch = max(epoch for epoch, _ in run.metrics["epoch"])
        lines = [
            Line(SOURCE_MODEL_NAME, BASELINE_STYLE, [teacher_ap50[0], (last_epoch, teacher_ap50[0][1])]),
            Line("teacher", get_line_style(0), teacher_ap50),
            Line("final student", get_line_style(1), run.metrics.get("ap50/student", [])),
            Line("delivered after the stop", get_line_style(2), run.metrics.get("ap50/delivered", [])),
        ]
        panels.append(draw_ap50_chart("AP50 on the test split", lines))

    panels += _draw_series("Losses", run.get_metric_group("loss"), "loss")
    pseudo_labels = {name.upper(): series for name, series in run.get_metric_group("pseudo_labels").items()}
    panels += _draw_series("Pseudo labels in training", pseudo_labels, "per image")
    hpl_per_class = run.get_metric_group("hpl_per_class")
    panels += _draw_hpl_per_class(hpl_per_class)
    retention = [(epoch, 100 * fraction) for epoch, fraction in run.metrics.get("health/source_kept", [])]
    panels += _draw_series("Retained HPL of the source model", {"teacher": retention}, "%")

    caption = "metrics.csv has every value."
    if hpl_per_class:
        caption += " HPL per class and retained HPL are counted on the guard's fixed training images."
    if teacher_ap50:
        caption += " Intermediate scores are informative only: no label selects the delivered model."
    return [Figure("curves", "Training curves", caption, panels)] if panels else []


def draw_ap50_chart(title: str, lines: Sequence[Line]) -> Panel:
    """The y axis does not start at zero, because gains are small relative to the scores."""
    values = [value for line in lines for _, value in line.points]
    return draw_line_chart(title, lines, "epoch", create_numeric_axis("AP50", values))


def _draw_hpl_per_class(hpl_per_class: Mapping[str, Series]) -> list[Panel]:
    peaks = {name: max(value for _, value in series) for name, series in hpl_per_class.items()}
    names = nlargest(MAX_CLASSES, peaks, peaks.__getitem__)
    title = "HPL per class"
    if len(names) < len(peaks):
        names = [name for name in names if peaks[name]]
        title += f": the {len(names)} most frequent of {len(peaks)}"
    return _draw_series(title, {name: hpl_per_class[name] for name in names}, "per image")


def _draw_series(title: str, series_by_name: Mapping[str, Series], unit: str) -> list[Panel]:
    """One panel, or none without data."""
    lines = [
        Line(name, get_line_style(index), _downsample(series))
        for index, (name, series) in enumerate(series_by_name.items())
    ]
    return [draw_line_chart(title, lines, "epoch", unit)] if any(series_by_name.values()) else []


def _downsample(series: Series) -> Series:
    """At most MAX_POINTS means of consecutive points."""
    if len(series) <= MAX_POINTS:
        return series
    return [tuple(chunk.mean(0).tolist()) for chunk in np.array_split(np.array(series), MAX_POINTS)]

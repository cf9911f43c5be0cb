"""AP50 over the swept thresholds: a line chart for each, and a heat map for each pair."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from lpld.analysis.comparison import Comparison, Mean, compute_mean
from lpld.analysis.settings import format_settings, group_by
from lpld.report.charts import (
    ColorScale,
    Line,
    Panel,
    assign_line_styles,
    create_category_axis,
    create_numeric_axis,
    draw_heat_map,
    draw_line_chart,
)
from lpld.report.page import Figure
from lpld.report.tables import create_plain_table

AXIS_TITLES = {
    "lpl.tau_iou": "τ_IoU",
    "lpl.tau_bg": "τ_bg",
    "lpl.tau_lc": "τ_lc",
    "hpl.threshold": "HPL threshold",
}
CURVES_CAPTION = (
    "Error bars are ± one standard deviation over the seeds. Selecting thresholds by these scores uses test "
    "labels, so confirm the selection on other images."
)
HEAT_MAPS_CAPTION = "Means over the seeds. An empty cell has no scored run."


class _SweepPoint(NamedTuple):
    name: str
    settings: Mapping[str, Any]
    ap50: Mean


def build_sweep_figures(comparison: Comparison) -> list[Figure]:
    points = []
    for name, scores in comparison.source_scores.items():
        if ap50 := compute_mean(source.ap50 for source in scores):
            points.append(_SweepPoint(name, {}, ap50))
    for group in comparison.groups:
        if ap50 := compute_mean(results.ap50 for results in group.scores):
            points.append(_SweepPoint(group.name, group.settings, ap50))
    swept_values = {}
    for key in AXIS_TITLES:
        if values := {group.settings[key] for group in comparison.groups if key in group.settings}:
            swept_values[key] = sorted(values, key=lambda value: -1 if value == "auto" else value)

    curves = [panel for key in swept_values for panel in _draw_curves(points, key, swept_values[key])]
    heat_maps = []
    for x_key, y_key in combinations(swept_values, 2):
        heat_maps += _draw_heat_maps(points, x_key, y_key, swept_values)
    rows = [[point.name, *map(point.settings.get, swept_values), point.ap50] for point in points]
    table = create_plain_table(("model", *swept_values, "AP50"), rows)
    figures = [
        Figure("sweep_curves", "AP50 by threshold", CURVES_CAPTION, curves, table),
        Figure("sweep_maps", "AP50 by two thresholds", HEAT_MAPS_CAPTION, heat_maps, table),
    ]
    return [figure for figure in figures if figure.panels]


def _draw_curves(points: Sequence[_SweepPoint], key: str, values: list[float]) -> list[Panel]:
    """A line per value of the first other setting, and a panel per combination of the remaining ones.

    Models to which `key` does not apply are horizontal lines.
    """
    swept, other_keys = _select_points(points, key)
    baselines = {point.name: point.ap50.value for point in points if key not in point.settings}
    styles = assign_line_styles([*baselines, *_group_points(swept, other_keys[:1])])
    limits = [point.ap50.value + sign * (point.ap50.std or 0) for point in points for sign in (-1, 1)]
    panels = []
    for title, panel_points in _group_points(swept, other_keys[1:]).items():
        series = _group_points(panel_points, other_keys[:1])
        if len(series) == len(panel_points):  # no line would have two points
            continue
        lines = [
            Line(name, styles[name], [(0, ap50), (len(values), ap50)]) for name, ap50 in baselines.items()
        ]
        for name, line_points in series.items():
            line_points.sort(key=lambda point: values.index(point.settings[key]))
            coordinates = [
                (values.index(point.settings[key]) + 0.5, point.ap50.value) for point in line_points
            ]
            errors = [point.ap50.std for point in line_points]
            lines.append(Line(name or "adapted", styles[name], coordinates, errors))
        x_axis = create_category_axis(AXIS_TITLES[key], values)
        panels.append(draw_line_chart(title, lines, x_axis, create_numeric_axis("AP50", limits)))
    return panels


def _draw_heat_maps(
    points: Sequence[_SweepPoint], x_key: str, y_key: str, swept_values: Mapping[str, list[float]]
) -> list[Panel]:
    """A panel per combination of the other settings."""
    swept, other_keys = _select_points(points, x_key, y_key)
    x_values, y_values = swept_values[x_key], swept_values[y_key]
    axes = (
        create_category_axis(AXIS_TITLES[x_key], x_values),
        create_category_axis(AXIS_TITLES[y_key], y_values),
    )
    scores = [point.ap50.value for point in swept]
    panels = []
    for title, panel_points in _group_points(swept, other_keys).items():
        if len(panel_points) > 1:
            cells = {
                (
                    x_values.index(point.settings[x_key]),
                    y_values.index(point.settings[y_key]),
                ): point.ap50.value
                for point in panel_points
            }
            scale = ColorScale(min(scores), max(scores), number_format=".1f")
            panels.append(draw_heat_map(title, cells, *axes, scale, annotate=True))
    return panels


def _select_points(points: Sequence[_SweepPoint], *keys: str) -> tuple[list[_SweepPoint], list[str]]:
    """The points that have all of `keys`, and the other keys that vary among them."""
    selected = [point for point in points if all(key in point.settings for key in keys)]
    other_keys = dict.fromkeys(key for point in selected for key in point.settings if key not in keys)
    varying_keys = [
        key for key in other_keys if len({repr(point.settings.get(key)) for point in selected}) > 1
    ]
    return selected, varying_keys


def _group_points(points: Sequence[_SweepPoint], keys: Sequence[str]) -> dict[str, list[_SweepPoint]]:
    """By the formatted values of `keys`."""

    def format_keys(point: _SweepPoint) -> str:
        return format_settings({key: value for key, value in point.settings.items() if key in keys})

    return group_by(points, format_keys)

"""The report of `lpld thresholds`: the mining funnel over a grid of thresholds."""

from collections.abc import Mapping

from lpld.analysis.schema import MiningFunnel
from lpld.config.method import Lpl
from lpld.report.analysis_figures import build_funnel_figure
from lpld.report.charts import ColorScale, Panel, create_category_axis, draw_heat_map
from lpld.report.page import Figure, Page, Section
from lpld.report.tables import Cell, Column, Table

# The figure's key, title and caption, by the property of `MiningFunnel` that it shows.
HEAT_MAPS = {
    "lpl_per_image": ("lpl", "LPL per image", ""),
    "lpl_agreement": (
        "agreement",
        "Class agrees, %",
        "LPL with the class of the object that they overlap most.",
    ),
    "lpl_recovery": (
        "recovered",
        "Recovered, %",
        "Of the objects that no HPL matches, those that an LPL does.",
    ),
}


def build_thresholds_page(
    grid: Mapping[Lpl, MiningFunnel], configured: Lpl, configured_funnel: MiningFunnel, summary: str
) -> Page:
    figures = []
    for attribute, (key, title, caption) in HEAT_MAPS.items():
        if panels := _draw_heat_maps({lpl: getattr(funnel, attribute) for lpl, funnel in grid.items()}):
            figures.append(Figure(key, title, caption, panels, compact=True))
    figures.append(Figure("grid", "All combinations", "Boxes are per image.", table=build_grid_table(grid)))
    name = " ".join(f"{key}={value:g}" for key, value in configured)
    sections = [
        Section("At the configured thresholds", [build_funnel_figure({name: configured_funnel})]),
        Section("Over the grid", figures),
    ]
    return Page("Mining thresholds", summary, sections)


def build_grid_table(grid: Mapping[Lpl, MiningFunnel]) -> Table:
    has_labels = any(funnel.missed is not None for funnel in grid.values())
    columns = [Column(key, "g") for key in Lpl.model_fields]
    columns += [Column(title, ".2f") for title in ("After τ_IoU", "After τ_bg", "LPL")]
    if has_labels:
        columns += [Column("Class agrees, %", ".1f"), Column("Recovered, %", ".1f")]
    rows = []
    for lpl, funnel in grid.items():
        row: list[Cell] = [*dict(lpl).values(), *(stage.boxes / funnel.images for stage in funnel.stages[1:])]
        rows.append([*row, funnel.lpl_agreement, funnel.lpl_recovery] if has_labels else row)
    return Table(columns, rows)


def _draw_heat_maps(values: Mapping[Lpl, float | None]) -> list[Panel]:
    """A panel per τ_IoU, or none if no value is defined."""
    defined = {lpl: value for lpl, value in values.items() if value is not None}
    if not defined:
        return []
    scale = ColorScale(min(defined.values()), max(defined.values()), number_format=".1f")
    x_values = sorted({lpl.tau_lc for lpl in values})
    y_values = sorted({lpl.tau_bg for lpl in values})
    axes = create_category_axis("τ_lc", x_values), create_category_axis("τ_bg", y_values)
    panels = []
    for tau_iou in sorted({lpl.tau_iou for lpl in values}):
        cells = {
            (x_values.index(lpl.tau_lc), y_values.index(lpl.tau_bg)): value
            for lpl, value in defined.items()
            if lpl.tau_iou == tau_iou
        }
        panels.append(draw_heat_map(f"τ_IoU = {tau_iou:g}", cells, *axes, scale, annotate=True))
    return panels

"""The report of several runs: a score table per test set, then the models side by side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from lpld.analysis.comparison import SOURCE_MODEL_NAME, Comparison, Mean, RunGroup, compute_mean
from lpld.analysis.runs import StoredRun
from lpld.analysis.schema import Analysis, ExampleImage
from lpld.evaluation.results import SplitScores
from lpld.report.analysis_figures import AnalyzedModels, build_analysis_figures
from lpld.report.charts import Line, assign_line_styles
from lpld.report.image_figures import DETECTIONS_CAPTION, build_image_figures
from lpld.report.page import Figure, Page, Section
from lpld.report.run_page import CLASS_COLUMN, OBJECTS_COLUMN, get_warnings, sort_classes_by_instances
from lpld.report.sweep_figures import build_sweep_figures
from lpld.report.tables import Cell, Column, Table
from lpld.report.training_figures import draw_ap50_chart

MAX_DETAILED_GROUPS = 5  # shown side by side, after the source model
SUMMARY = (
    "Each score is that of a run's delivered model, never of its best epoch. Runs that differ only in their "
    "seeds are averaged: mean ± sample standard deviation."
)


def build_comparison_page(comparisons: Sequence[Comparison]) -> Page:
    runs = [run for comparison in comparisons for group in comparison.groups for run in group.runs]
    warnings = []
    if len(comparisons) == 1:
        sections = [Section("Results", _build_figures(comparisons[0]))]
    else:
        warnings.append(
            f"These runs have {len(comparisons)} different test sets, by images, labels and scored classes. "
            "Nothing is averaged across them."
        )
        sections = []
        for number, comparison in enumerate(comparisons, 1):
            figures = [replace(figure, key=f"{figure.key}_{number}") for figure in _build_figures(comparison)]
            sections.append(Section(f"Test set {number}", figures))
    if count := sum(run.results is None for run in runs):
        warnings.append(f"{count} of the {len(runs)} runs failed or are still running, and have no score.")
    sections.append(Section("Runs", [_build_run_list(runs)]))
    return Page(f"{len(runs)} runs compared", SUMMARY, sections, warnings=warnings)


def build_score_table(comparisons: Sequence[Comparison], per_class: bool = True) -> Table:
    """A row for each source model and each group, with the means over its scored runs."""
    classes: dict[str, None] = {}
    if per_class:
        for comparison in comparisons:
            classes |= dict.fromkeys(name for results in comparison.scores for name in results.per_class)

    def create_cells(
        scores: Sequence[SplitScores], remarks: str = "", gain: Mean | None = None
    ) -> list[Cell]:
        ap50 = compute_mean(run_scores.ap50 for run_scores in scores)
        all_points = compute_mean(run_scores.ap50_all_points for run_scores in scores)
        class_means = [
            compute_mean(run_scores.per_class.get(name) for run_scores in scores) for name in classes
        ]
        return [len(scores), remarks, ap50, gain, all_points, *class_means]

    rows: list[list[Cell]] = []
    has_remarks = False
    for comparison in comparisons:
        for name, scores in comparison.source_scores.items():
            rows.append([comparison.name, name, *create_cells(scores)])
        for group in comparison.groups:
            remarks = _format_remarks(group)
            has_remarks |= bool(remarks)
            cells = create_cells(group.scores, remarks, comparison.compute_gain(group))
            rows.append([comparison.name, group.name, *cells])

    columns = [Column("Test set"), Column("Model"), Column("Runs", "d"), Column("Remarks")]
    columns += [Column("AP50", ".1f"), Column("Gain", "+.1f", True), Column("All-point AP50", ".1f")]
    table = Table([*columns, *(Column(name, ".1f") for name in classes)], rows)
    if len(comparisons) == 1:
        table = table.drop_columns("Test set")
    return table if has_remarks else table.drop_columns("Remarks")


def _format_remarks(group: RunGroup) -> str:
    counts: Counter[str] = Counter()
    for run in group.runs:
        if run.status != "finished":
            counts[run.status] += 1
        elif not run.scored_results:
            counts["without labels"] += 1
    counts["with a repeated seed"] = group.count_repeated_seeds()
    return ", ".join(f"{count} {remark}" for remark, count in counts.items() if count)


def _build_figures(comparison: Comparison) -> list[Figure]:
    caption = f"On {comparison.name}. table.csv also has each class."
    scores = Figure("scores", "Scores", caption, table=build_score_table([comparison], per_class=False))
    finished = [group for group in comparison.groups if any(run.results for run in group.runs)]
    count = min(MAX_DETAILED_GROUPS, len(finished))
    # Evenly spaced, including the first and the last.
    groups = [finished[index * (len(finished) - 1) // max(1, count - 1)] for index in range(count)]
    details = [
        *_build_gain_figures(comparison, groups),
        *_build_curve_figures(groups),
        *_build_model_figures(groups),
    ]
    if count < len(finished):
        note = f"From here on, {count} of the {len(finished)} settings are shown; runs= selects them."
        details = _append_to_first_caption(details, note)
    return [scores, *build_sweep_figures(comparison), *details]


def _build_gain_figures(comparison: Comparison, groups: Sequence[RunGroup]) -> list[Figure]:
    groups = [group for group in groups if comparison.compute_gain(group)]
    if not groups:
        return []
    results = comparison.scores[0]
    rows: list[list[Cell]] = []
    for name in sort_classes_by_instances(results):
        rows.append(
            [name, results.instances[name], *(comparison.compute_gain(group, name) for group in groups)]
        )
    table = Table(
        [CLASS_COLUMN, OBJECTS_COLUMN, *(Column(group.name, "+.1f", True) for group in groups)], rows
    )
    caption = "AP50 minus the source model's, sorted by the object count in the test split."
    return [Figure("gains", "Gain per class", caption, table=table)]


def _build_curve_figures(groups: Sequence[RunGroup]) -> list[Figure]:
    styles = assign_line_styles([group.name for group in groups])
    lines = [
        Line(group.name, styles[group.name], run.get_teacher_ap50()) for group in groups for run in group.runs
    ]
    if not any(line.points for line in lines):
        return []
    panel = draw_ap50_chart("Teacher AP50 on the test split", lines)
    return [Figure("curves", "Training curves", "One line per run.", [panel])]


def _build_model_figures(groups: Sequence[RunGroup]) -> list[Figure]:
    """A group is represented by its first run that has an analysis."""
    models: dict[str, tuple[Analysis, str]] = {}
    for group in groups:
        if analysis := next((run.analysis for run in group.runs if run.analysis), None):
            if len(analysis.models) > 1 and SOURCE_MODEL_NAME not in models:
                models = {SOURCE_MODEL_NAME: (analysis, next(iter(analysis.models))), **models}
            models[group.name] = (analysis, analysis.delivered_model)
    if not models:
        return []
    first_analysis, _ = next(iter(models.values()))
    figures = build_analysis_figures(models)
    examples = _merge_common_examples(models)
    figures += build_image_figures(
        "detections", "Detections", DETECTIONS_CAPTION, examples, first_analysis.classes
    )
    note = "From here on, each setting shows its first run. The source model is the first setting's."
    return _append_to_first_caption(figures, note)


def _merge_common_examples(models: AnalyzedModels) -> list[ExampleImage]:
    """The images that every model's analysis has, with each model's boxes."""
    examples_by_model = {}
    for name, (analysis, _) in models.items():
        examples = (*analysis.evenly_spaced, *analysis.most_changed)
        examples_by_model[name] = {example.name: example for example in examples}
    merged = []
    for image_name, example in next(iter(examples_by_model.values())).items():
        if all(image_name in model_examples for model_examples in examples_by_model.values()):
            boxes = {
                name: examples_by_model[name][image_name].boxes[key] for name, (_, key) in models.items()
            }
            merged.append(replace(example, boxes=boxes))
    return merged


def _append_to_first_caption(figures: list[Figure], note: str) -> list[Figure]:
    return [replace(figure, caption=f"{figure.caption} {note}") for figure in figures[:1]] + figures[1:]


def _build_run_list(runs: Sequence[StoredRun]) -> Figure:
    rows: list[list[Cell]] = []
    for run in runs:
        remarks = []
        if run.results:
            remarks = get_warnings(run.results) + ([] if run.analysis else ["No analyses."])
        ap50 = run.results.ap50 if run.results else None
        rows.append(
            [str(run.directory), run.method, run.config.get("seed"), run.status, ap50, " ".join(remarks)]
        )
    columns = [
        *map(Column, ("Directory", "Method", "Seed", "Status")),
        Column("AP50", ".1f"),
        Column("Remarks"),
    ]
    return Figure("runs", "All runs", table=Table(columns, rows))

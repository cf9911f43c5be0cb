"""The report of one run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lpld.analysis.comparison import SOURCE_MODEL_NAME
from lpld.analysis.runs import StoredRun
from lpld.analysis.schema import SCORE_THRESHOLD, Analysis, ExampleImage
from lpld.analysis.settings import group_by
from lpld.config.training import flatten_config
from lpld.data.classes import is_placeholder
from lpld.evaluation.results import Results
from lpld.report.analysis_figures import build_analysis_figures
from lpld.report.image_figures import DETECTIONS_CAPTION, build_image_figures
from lpld.report.page import Figure, Page, Section
from lpld.report.tables import Cell, Column, Table, create_plain_table
from lpld.report.training_figures import build_training_figures
from lpld.utils.console import format_class_names, format_count

LISTED_CONFIG_KEYS = (
    *("method.name", "method.terms.", "hpl.", "lpl.", "ema.", "optimizer.", "data."),
    *("seed", "model.name", "weights", "keep_classes"),
)
CLASS_COLUMN = Column("Class")
OBJECTS_COLUMN = Column("Objects", ",", True)
PSEUDO_LABELS_CAPTION = (
    "The delivered model as the teacher, on the test images with the most LPL: its high-confidence pseudo "
    "labels (HPL), the boxes that overlap no HPL by more than τ_IoU, and the low-confidence pseudo labels "
    "(LPL) among those. An LPL's score is its probability among the foreground classes."
)


def build_run_page(run: StoredRun) -> Page:
    """With labels, the page leads with scores. Without, it leads with detection counts and images."""
    results, analysis = run.results, run.analysis
    assert results is not None, "the run must be finished"
    training = Section("Training", build_training_figures(run))
    analyses = Section("Analyses", [])
    images = Section("Images", [])
    if analysis:
        names = dict.fromkeys(analysis.models, SOURCE_MODEL_NAME) | {analysis.delivered_model: run.method}
        models = {name: (analysis, key) for key, name in names.items()}
        analyses = Section("Analyses", build_analysis_figures(models))
        images = Section("Images", _build_example_figures(analysis, names))

    if run.scored_results:
        sections = [Section("Result", [_build_ap50_figure(results)]), training, analyses, images]
    else:
        counts = [_build_detection_count_figure(analysis)] if analysis else []
        sections = [Section("Result", counts), images, training, analyses]
    target = run.config.get("dataset.target") or run.config.get("dataset.name", "a test set")
    return Page(
        title=f"{run.method} on {Path(target).name}",
        summary=_format_summary(results),
        sections=[*sections, Section("Protocol", [_build_protocol_figure(run, results)])],
        headline=_get_headline(results, analysis),
        warnings=get_warnings(results),
    )


def get_warnings(results: Results) -> list[str]:
    warnings = []
    if guard := results.guard:
        if guard.stop_reason:
            warnings.append(f"The guard stopped this run at step {guard.last_step:,}: {guard.stop_reason}.")
        elif guard.doubt:
            warnings.append(f"Inspect the detections before you rely on this model: {guard.doubt}.")
        if classes := [name for name in guard.classes_without_pseudo_labels if not is_placeholder(name)]:
            names = format_class_names(classes)
            warnings.append(
                f"These classes have few or no pseudo labels, so their AP50 may decrease: {names}."
            )
    if (results.gain or 0) < 0:
        warnings.append("The adapted model scores less than the source model.")
    if results.ap50 is not None and (count := results.protocol.data.get("test_images_in_train")):
        warnings.append(f"{count:,} of the scored images are also in the target's training split.")
    return warnings


def sort_classes_by_instances(results: Results) -> list[str]:
    """The scored classes, most frequent first."""
    return sorted(results.per_class, key=results.instances.__getitem__, reverse=True)


def _get_headline(results: Results, analysis: Analysis | None) -> dict[str, str]:
    if results.source and results.gain is not None:
        headline = {
            "AP50 before": f"{results.source.ap50:.1f}",
            "AP50 after": f"{results.ap50:.1f}",
            "Gain": f"{results.gain:+.1f}",
        }
        if results.gain_interval:
            low, high = results.gain_interval
            headline["95% interval of the gain"] = f"{low:+.1f} to {high:+.1f}"
        return headline
    if results.ap50 is not None:
        return {"AP50": f"{results.ap50:.1f}"}
    if analysis is None:
        return {}
    return {
        title: f"{sum(counts.values()) / analysis.images:.1f}"
        for title, counts in _get_detection_counts(analysis, "Detections per image").items()
    }


def _format_summary(results: Results) -> str:
    sentences = [f"The delivered model is {results.protocol.checkpoint}."] if results.source else []
    if results.ap50 is None:
        sentences.append(
            "The images have no labels, so nothing is scored. More detections are not necessarily better "
            "ones: inspect the images below."
        )
        return " ".join(sentences)
    all_points = f"{results.ap50_all_points:.1f}"
    if results.source:
        all_points = f"{results.source.ap50_all_points:.1f} before and {all_points} after"
    images = format_count(results.protocol.images, "labelled image")
    sentences.append(f"AP50 is VOC's 11-point AP on {images}; all-point AP50 is {all_points}.")
    if results.gain_interval:
        sentences.append("The interval is a paired bootstrap over those images, and excludes seed variance.")
    if results.source_domain:
        sentences.append(f"The source model scores {results.source_domain.ap50:.1f} on the source domain.")
    return " ".join(sentences)


def _build_ap50_figure(results: Results) -> Figure:
    rows: list[list[Cell]] = []
    for name in sort_classes_by_instances(results):
        scores = [results.per_class[name]]
        if results.source:
            before, after = results.source.per_class[name], results.per_class[name]
            scores = [before, after, after - before]
        rows.append([name, results.instances[name], *scores])
    score_columns = [Column("AP50", ".1f", True)]
    if results.source:
        score_columns = [Column("Before", ".1f"), Column("After", ".1f"), Column("Gain", "+.1f", True)]
    caption = "Sorted by the object count in the test split."
    for reason, names in group_by(results.unscored, results.unscored.get).items():
        caption += f" Not scored, because {reason}: {format_class_names(names)}."
    table = Table([CLASS_COLUMN, OBJECTS_COLUMN, *score_columns], rows)
    return Figure("per_class", "AP50 per class", caption, table=table)


def _get_detection_counts(analysis: Analysis, title: str) -> dict[str, dict[str, int]]:
    """Each model's detections per class, under `title` with the suffix "before" or "after"."""
    titles = [f"{title} before", f"{title} after"] if len(analysis.models) > 1 else [title]
    return {title: model.confident for title, model in zip(titles, analysis.models.values(), strict=True)}


def _build_detection_count_figure(analysis: Analysis) -> Figure:
    counts_by_title = _get_detection_counts(analysis, "Detections")
    rows: list[list[Cell]] = []
    for name in analysis.classes:
        counts = [class_counts[name] for class_counts in counts_by_title.values()]
        if any(counts):
            rows.append([name, *counts])
    caption = f"With a score of at least {SCORE_THRESHOLD}, on {analysis.images:,} evenly spaced images."
    if undetected_count := len(analysis.classes) - len(rows):
        caption += f" {undetected_count} of the {len(analysis.classes)} classes are never detected."
    table = Table([CLASS_COLUMN, *(Column(title, ",", True) for title in counts_by_title)], rows)
    return Figure("per_class", "Detections per class", caption, table=table)


def _build_example_figures(analysis: Analysis, display_names: Mapping[str, str]) -> list[Figure]:
    changed = _rename_models(analysis.most_changed, display_names)
    spaced = _rename_models(analysis.evenly_spaced, display_names)
    classes = analysis.classes
    return [
        *build_image_figures(
            "most_changed", "Images that changed most", DETECTIONS_CAPTION, changed, classes
        ),
        *build_image_figures("detections", "Evenly spaced images", DETECTIONS_CAPTION, spaced, classes),
        *build_image_figures(
            "pseudo_labels", "Pseudo labels", PSEUDO_LABELS_CAPTION, analysis.most_lpl, classes
        ),
    ]


def _rename_models(examples: Sequence[ExampleImage], names: Mapping[str, str]) -> list[ExampleImage]:
    return [
        replace(example, boxes={names[key]: boxes for key, boxes in example.boxes.items()})
        for example in examples
    ]


def _build_protocol_figure(run: StoredRun, results: Results) -> Figure:
    entries = flatten_config(results.protocol.to_dict())
    entries |= {key: value for key, value in run.config.items() if key.startswith(LISTED_CONFIG_KEYS)}
    if results.coco:
        entries["coco"] = [f"{name} {value:.1f}" for name, value in results.coco.items() if value is not None]
    rows = [
        (key, "; ".join(map(str, value)) if isinstance(value, list) else str(value))
        for key, value in entries.items()
        if value not in (None, [])
    ]
    caption = "From results.json and the config. config.yaml has every setting."
    return Figure(
        "protocol", "Protocol and settings", caption, table=create_plain_table(("Key", "Value"), rows)
    )

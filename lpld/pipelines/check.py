"""`lpld check`: reports the content and the problems of a dataset before any training."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table

from lpld.config.commands import DatasetCommandConfig
from lpld.config.dataset import DatasetConfig, Side
from lpld.data.classes import match_classes
from lpld.data.datasets import Domain, open_domain
from lpld.data.diagnostics import Diagnostics
from lpld.data.domain import UNLABELLED_NOTE
from lpld.data.images import IntensityRange, estimate_intensity_range
from lpld.data.paths import normalize_name
from lpld.data.split_report import SplitReport, compute_class_statistics, find_duplicate_images, inspect_split
from lpld.report.contact_sheet import draw_contact_sheet
from lpld.utils.console import console, format_count, print_message
from lpld.utils.errors import LpldError
from lpld.utils.files import create_output_directory, write_atomically, write_json

CHECK_FILE = "check.json"
SIDES: tuple[Side, ...] = ("source", "target")
CONTACT_SHEETS = {(side, role): f"{side}-{role}.png" for side in SIDES for role in ("train", "test")}
MAX_PRINTED_PROBLEMS = 20


def run_check(config: DatasetCommandConfig) -> int:
    """Write check.json and a contact sheet for each split. Return 1 if there is an error, or else 0."""
    sides = [side for side in SIDES if config.dataset.name != "custom" or config.dataset.get_path(side)]
    if not sides:
        raise LpldError("There is nothing to check. Give dataset.source=DIR, dataset.target=DIR or both.")
    create_output_directory(config.out, [CHECK_FILE, *CONTACT_SHEETS.values()])
    checker = _DatasetChecker(config.out)
    for side in sides:
        with checker.diagnostics.handle_errors():
            checker.check_domain(open_domain(config.dataset, config.data_root, side), side)
    warnings = checker.warnings
    with checker.diagnostics.handle_errors():
        warnings = _get_class_warnings(config.dataset, checker.classes) + warnings
    errors = list(dict.fromkeys(checker.diagnostics.errors))

    write_json(config.out / CHECK_FILE, {"errors": errors, "warnings": warnings, **checker.summaries})
    _print_problems("Warning", warnings)
    _print_problems("Error", errors)
    print_message(
        f"Errors: {len(errors):,}. Warnings: {len(warnings):,}. "
        f"Contact sheets and {CHECK_FILE} are in {config.out}"
    )
    return 1 if errors else 0


@dataclass
class _DatasetChecker:
    output_directory: Path
    diagnostics: Diagnostics = field(default_factory=lambda: Diagnostics(collect_errors=True))
    warnings: list[str] = field(default_factory=list)
    summaries: dict[str, dict[str, Any]] = field(default_factory=dict)
    classes: dict[Side, list[str]] = field(default_factory=dict)

    def check_domain(self, domain: Domain, side: Side) -> None:
        summary = self.summaries[side] = {"folder": str(domain.root)}
        subsets = {"train": domain.train_subset, "test": domain.test_candidates[0]}
        with self.diagnostics.handle_errors():
            subsets["test"] = domain.test_subset
            summary["protocol"] = domain.protocol
        if subsets["test"] is subsets["train"]:
            del subsets["test"]
            self.warnings.append(f"The {side} has one split, so it is scored on the images it is trained on.")

        intensity_range = None
        with suppress(LpldError):  # inspect_split reports an invalid image list
            intensity_range = estimate_intensity_range(domain.train_subset.images)
        summary["intensity_range"] = intensity_range
        if intensity_range:
            low, high = intensity_range
            print_message(
                f"The {side} has raw images: values from {low:g} to {high:g} map to black and white."
            )

        reports = {role: inspect_split(domain, subset, intensity_range) for role, subset in subsets.items()}
        for role, report in reports.items():
            summary[role] = _summarize_split(report)
            _print_summary(f"{side.capitalize()} {role}", summary[role])
            _write_contact_sheet(self.output_directory / CONTACT_SHEETS[side, role], report, intensity_range)
            self.diagnostics.errors += report.diagnostics.errors
        if "test" in reports:
            for test_image, train_image in find_duplicate_images(reports["train"], reports["test"]).items():
                self.warnings.append(f"{test_image}: a test image that is also trained on, as {train_image}")
        self.classes[side] = list(
            dict.fromkeys(name for report in reports.values() for name in report.split.classes)
        )

        train = reports["train"]
        if (
            side == "source"
            and train.split.samples
            and not train.split.labelled
            and not train.diagnostics.errors
        ):
            raise LpldError(f"{domain.root}: the source has no labels. {domain.label_advice}")


def _summarize_split(report: SplitReport) -> dict[str, Any]:
    split = report.split
    return {
        "split": split.name,
        "images": len(split.samples),
        "labelled_images": sum(sample.labels is not None for sample in split.samples),
        "classes": compute_class_statistics(split),
        "notes": split.notes,
        "files": {
            note: {str(path): count for path, count in counts.items()}
            for note, counts in report.diagnostics.files.items()
        },
    }


def _print_summary(title: str, summary: dict[str, Any]) -> None:
    heading = f"{title}: {format_count(summary['images'], 'image')}"
    if not summary["labelled_images"]:
        heading += " without labels"
    elif summary["labelled_images"] < summary["images"]:
        heading += f", {summary['labelled_images']:,} with labels"
    print_message(f"{heading}\n  the {summary['split']}")
    if summary["classes"]:
        table = Table(
            Column("class", overflow="fold"), box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True
        )
        for column in ("objects", "images", "ignored", "min px", "median px", "max px"):
            table.add_column(column, justify="right")
        for name, row in summary["classes"].items():
            table.add_row(name, *("–" if value is None else f"{value:,}" for value in row.values()))
        console.print(table)
    for note in summary["notes"]:
        print_message(f"  {note}")
    print_message("")


def _write_contact_sheet(path: Path, report: SplitReport, intensity_range: IntensityRange | None) -> None:
    if not report.split.samples:
        return
    flagged_images: set[Path] = set()
    for note, counts in report.diagnostics.files.items():
        if "unscored" not in note and note != UNLABELLED_NOTE:
            flagged_images.update(counts)
    with write_atomically(path) as temporary_path:
        draw_contact_sheet(report.split, flagged_images, intensity_range).save(temporary_path, "PNG")


def _print_problems(kind: str, problems: list[str]) -> None:
    for problem in problems[:MAX_PRINTED_PROBLEMS]:
        print_message(f"{kind}: {problem}")
    if len(problems) > MAX_PRINTED_PROBLEMS:
        print_message(f"… and {len(problems) - MAX_PRINTED_PROBLEMS:,} more in {CHECK_FILE}")


def _get_class_warnings(config: DatasetConfig, classes: dict[Side, list[str]]) -> list[str]:
    known_names = {normalize_name(name) for names in classes.values() for name in names}
    warnings = [
        f"dataset.class_map renames {name!r} to {new_name!r}, but no label has either name."
        for name, new_name in config.class_map.items()
        if normalize_name(new_name) not in known_names
    ]
    if classes.get("source") and classes.get("target"):
        matches = match_classes(classes["target"], classes["source"])
        warnings += [
            f"The source lacks the target's class {name!r}. If it is a synonym, set dataset.class_map."
            for name, match in zip(classes["target"], matches, strict=True)
            if match is None
        ]
    return warnings

"""`lpld report`: compare runs, or rebuild one run's report. It needs neither the data nor the models."""

from dataclasses import replace
from pathlib import Path

import yaml

from lpld.analysis.comparison import build_comparisons
from lpld.analysis.runs import StoredRun
from lpld.analysis.schema import ANALYSES_DIRECTORY
from lpld.config.commands import ReportConfig
from lpld.config.training import flatten_config
from lpld.evaluation.results import RESULTS_FILE, read_results
from lpld.pipelines.run_directory import CONFIG_FILE, RUN_FILE, read_run_file
from lpld.report.comparison_page import build_comparison_page, build_score_table
from lpld.report.page import REPORT_FILE, write_text
from lpld.report.run_page import build_run_page
from lpld.report.tables import Table
from lpld.utils.console import console, print_message
from lpld.utils.errors import LpldError
from lpld.utils.files import create_output_directory

TABLE_FORMATS = {"table.md": Table.to_markdown, "table.csv": Table.to_csv, "table.tex": Table.to_latex}


def run_report(config: ReportConfig) -> int:
    directories = [directory.resolve() for path in config.runs for directory in _find_run_directories(path)]
    runs = [_read_run(directory) for directory in dict.fromkeys(directories)]
    if not any(run.results for run in runs):
        raise LpldError(
            f"{runs[0].directory}: has no {RESULTS_FILE}, and no other run has finished. Wait for it, or "
            f"continue it with lpld train resume={runs[0].directory}"
        )
    comparisons = build_comparisons(runs)
    page = build_run_page(_resolve_config(runs[0])) if len(runs) == 1 else build_comparison_page(comparisons)
    create_output_directory(config.out, [REPORT_FILE, ANALYSES_DIRECTORY, *TABLE_FORMATS])
    page.write(config.out)
    table = build_score_table(comparisons)
    for file_name, convert in TABLE_FORMATS.items():
        write_text(config.out / file_name, convert(table))

    for comparison in comparisons:
        print_message(f"{comparison.name}:")
        console.print(build_score_table([comparison], per_class=False).to_rich())
    for warning in page.warnings:
        print_message(warning)
    print_message(f"Report: {config.out / REPORT_FILE}, beside {', '.join(TABLE_FORMATS)}")
    return 0


def _find_run_directories(path: Path) -> list[Path]:
    """`path` if it is a run, and otherwise the jobs of a sweep in numerical order."""
    if _is_run_directory(path):
        return [path]
    if jobs := [directory for directory in path.glob("*/") if _is_run_directory(directory)]:
        return sorted(jobs, key=lambda job: (len(job.name), job.name))
    problem = "contains no run" if path.is_dir() else "is not a directory"
    raise LpldError(
        f"{path}: {problem}. Pass the out= directory of lpld train, of a sweep or of lpld evaluate."
    )


def _is_run_directory(directory: Path) -> bool:
    return (directory / RUN_FILE).exists() or (directory / RESULTS_FILE).exists()


def _read_run(directory: Path) -> StoredRun:
    results = read_results(directory) if (directory / RESULTS_FILE).exists() else None
    if not (directory / RUN_FILE).exists():  # the output of `lpld evaluate`
        return StoredRun(directory, {"method.name": f"{directory.parent.name}/{directory.name}"}, results)
    record = read_run_file(directory / RUN_FILE)
    config = flatten_config(record["settings"]) | record.get("retired", {})
    return StoredRun(directory, config, results, record.get("overrides") or ())


def _resolve_config(run: StoredRun) -> StoredRun:
    """Replace each `auto` of run.json with its value in config.yaml."""
    path = run.directory / CONFIG_FILE
    if not path.exists():
        return run
    try:
        resolved = flatten_config(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise LpldError(f"{path}: is damaged. Restore it, or delete it to report without it.") from error
    config = {
        key: resolved.get(key, value) if value == "auto" else value for key, value in run.config.items()
    }
    return replace(run, config=config)

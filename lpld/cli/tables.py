"""The tables and summaries that a command prints at its end."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table

from lpld.utils.console import console, format_count, print_message
from lpld.utils.files import MODEL_FILE

if TYPE_CHECKING:
    from lpld.evaluation.results import Results

FAILED = 1
STOPPED_BY_GUARD = 3


def get_exit_status(results: "Results | None") -> int:
    if results is None:
        return FAILED
    return STOPPED_BY_GUARD if results.status == "stopped" else 0


def _create_table(*headers: str, text_column_count: int = 1) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_column_count else "right", overflow="fold")
    return table


def _format_score(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}"


def _format_change(before: float | None, after: float | None) -> list[str]:
    gain = "–" if before is None or after is None else f"{after - before:+.1f}"
    return [_format_score(before), _format_score(after), gain]


def print_scores(results: "Results") -> None:
    if results.ap50 is None:
        print_message("Nothing was scored, since the images have no usable labels.")
        return
    if source := results.source:
        table = _create_table("AP50", "Before", "After", "Gain")
        for name, value in results.per_class.items():
            table.add_row(name, *_format_change(source.per_class[name], value))
        table.add_section()
        table.add_row("Mean", *_format_change(source.ap50, results.ap50), style="bold")
        table.add_row("Mean, all points", *_format_change(source.ap50_all_points, results.ap50_all_points))
    else:
        table = _create_table("Class", "Objects", "AP50", "All-point AP50")
        for name, value in results.per_class.items():
            all_points = results.per_class_all_points[name]
            table.add_row(name, str(results.instances[name]), _format_score(value), _format_score(all_points))
        table.add_section()
        table.add_row(
            "Mean", "", _format_score(results.ap50), _format_score(results.ap50_all_points), style="bold"
        )
    console.print(table)
    if results.gain_interval:
        print_message(
            "The gain's 95% bootstrap interval is {:+.1f} to {:+.1f}.".format(*results.gain_interval)
        )
    coco = [
        f"{name} {_format_score(value)}"
        for name, value in (results.coco or {}).items()
        if name.startswith("AP")
    ]
    print_message(f"COCO: {', '.join(coco)}")
    for name, reason in results.unscored.items():
        print_message(f"Not scored: {name}, since {reason}.")
    protocol = results.protocol
    print_message(
        f"Scored: {protocol.scored}, on {format_count(protocol.images, 'image')} of the {protocol.split}."
    )


def print_run_summary(directory: Path, results: "Results") -> None:
    print_scores(results)
    if scores := results.source_domain:
        images = f"{scores.images:,} {'test' if scores.held_out else 'training'} images"
        print_message(f"On {images} of the source domain, the source model scores {scores.ap50:.1f}.")
    if (guard := results.guard) and guard.stop_reason:
        print_message(f"STOPPED at step {guard.last_step:,}: {guard.stop_reason}.")
        remedy = (
            "a lower optimizer.lr"
            if results.method == "lpld_plus"
            else "method=lpld_plus or a lower optimizer.lr"
        )
        print_message(f"Delivered: {results.protocol.checkpoint}. Try {remedy}.")
    elif guard and guard.doubt:
        print_message(f"Inspect the detections before you rely on this model: {guard.doubt}.")
    print_message(f"Model: {directory / MODEL_FILE}")
    if (directory / "report.html").exists():
        print_message(f"Report: {directory / 'report.html'}")


def print_sweep_summary(
    directory: Path, swept: Sequence[Sequence[str]], results: "Sequence[Results | None]"
) -> None:
    """`swept` holds each job's swept overrides. A job that failed has no results."""
    table = _create_table("Job", "Settings", "Status", "Before", "After", "Gain", text_column_count=3)
    for index, (overrides, result) in enumerate(zip(swept, results, strict=True)):
        before = result.source.ap50 if result and result.source else None
        after = result.ap50 if result else None
        table.add_row(
            str(index),
            " ".join(overrides),
            result.status if result else "failed",
            *_format_change(before, after),
        )
    console.print(table)
    print_message(f"AP50 of each job's delivered model. The jobs are in {directory}")

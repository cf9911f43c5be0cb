"""The stored outputs of a run."""

import csv
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lpld.analysis.schema import ANALYSIS_FILE, Analysis, read_analysis
from lpld.evaluation.results import Results
from lpld.utils.errors import LpldError

Series = list[tuple[float, float]]  # epoch and value


@dataclass(frozen=True)
class StoredRun:
    directory: Path
    config: Mapping[str, Any]  # by dotted key
    results: Results | None  # None if the run did not finish
    overrides: Sequence[str] = ()  # key=value as typed; empty for API runs and for run.json before version 3

    @property
    def method(self) -> str:
        return self.config["method.name"]

    @property
    def status(self) -> str:
        return self.results.status if self.results else "unfinished"

    @property
    def scored_results(self) -> Results | None:
        """`results` if the run finished and its test split has labels."""
        return self.results if self.results and self.results.ap50 is not None else None

    @cached_property
    def analysis(self) -> Analysis | None:
        """None after `report=false`."""
        path = self.directory / ANALYSIS_FILE
        return read_analysis(path) if self.results and path.exists() else None

    @cached_property
    def metrics(self) -> dict[str, Series]:
        """The finite values of each column of metrics.csv."""
        path = self.directory / "metrics.csv"
        if not path.exists():
            return {}
        metrics = defaultdict(list)
        try:
            with path.open(newline="", encoding="utf-8") as file:
                for row in csv.DictReader(file):
                    for name, text in row.items():
                        if text and math.isfinite(value := float(text)):
                            metrics[name].append((float(row["epoch"]), value))
        except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
            raise LpldError(
                f"{path}: is damaged. Restore it, or delete it to report on this run without its curves."
            ) from error
        return dict(metrics)

    def get_metric_group(self, group: str) -> dict[str, Series]:
        """The metrics `group/NAME`, by NAME."""
        prefix = f"{group}/"
        return {
            name.removeprefix(prefix): series
            for name, series in self.metrics.items()
            if name.startswith(prefix)
        }

    def get_teacher_ap50(self) -> Series:
        """Starts with the source model, from which the teacher is initialized. Empty for a supervised run."""
        if not (self.results and self.results.source):
            return []
        return self.metrics.get("ap50/source", []) + self.metrics.get("ap50/teacher", [])

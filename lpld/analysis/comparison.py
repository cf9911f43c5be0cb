"""The grouping of runs by test set and by settings, and their means over seeds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, NamedTuple

from lpld.analysis.runs import StoredRun
from lpld.analysis.settings import SEED_KEYS, format_settings, get_distinguishing_settings, group_by
from lpld.evaluation.results import Results, SplitScores

SOURCE_MODEL_NAME = "source model"


class Mean(NamedTuple):
    value: float
    std: float | None  # the sample standard deviation; None for a single value


def compute_mean(values: Iterable[float | None]) -> Mean | None:
    """Skips None, and is None without any other value."""
    numbers = [value for value in values if value is not None]
    if not numbers:
        return None
    return Mean(fmean(numbers), stdev(numbers) if len(numbers) > 1 else None)


@dataclass(frozen=True)
class RunGroup:
    """Runs that differ only in their seeds."""

    settings: Mapping[str, Any]  # those that distinguish it from the other groups
    runs: Sequence[StoredRun]

    @property
    def name(self) -> str:
        settings = {key: value for key, value in self.settings.items() if key != "method.name"}
        return f"{self.runs[0].method} {format_settings(settings)}".strip()

    @property
    def scores(self) -> list[Results]:
        """Of the scored runs, including those that the guard stopped."""
        return [run.scored_results for run in self.runs if run.scored_results]

    def count_repeated_seeds(self) -> int:
        seeds = [tuple(map(run.config.get, SEED_KEYS)) for run in self.runs if run.scored_results]
        return len(seeds) - len(set(seeds))


@dataclass(frozen=True)
class Comparison:
    """The runs on one test set."""

    name: str
    groups: Sequence[RunGroup]

    @property
    def scores(self) -> list[Results]:
        return [results for group in self.groups for results in group.scores]

    @cached_property
    def source_scores(self) -> dict[str, list[SplitScores]]:
        """By display name. Source models are identified by their AP50, and listed for their first group."""
        sources: dict[str, dict[float | None, SplitScores]] = {}
        for group in self.groups:
            by_ap50 = {results.source.ap50: results.source for results in group.scores if results.source}
            if by_ap50 and not any(by_ap50.keys() <= listed.keys() for listed in sources.values()):
                sources[f"{SOURCE_MODEL_NAME} of {group.name}"] = by_ap50
        return {
            name if len(sources) > 1 else SOURCE_MODEL_NAME: list(by_ap50.values())
            for name, by_ap50 in sources.items()
        }

    def compute_gain(self, group: RunGroup, class_name: str | None = None) -> Mean | None:
        """The AP50 gain over each run's source model, for one class or for the mean."""
        sources = [scores for listed in self.source_scores.values() for scores in listed]
        common_source = sources[0] if len(sources) == 1 else None  # the baseline of a supervised run
        gains = []
        for results in group.scores:
            if source := results.source or common_source:
                before = source.ap50 if class_name is None else source.per_class[class_name]
                after = results.ap50 if class_name is None else results.per_class[class_name]
                gains.append(None if before is None or after is None else after - before)
        return compute_mean(gains)


def build_comparisons(runs: Sequence[StoredRun]) -> list[Comparison]:
    """One per test set. An unfinished run is assigned to the test set of the runs with its dataset config."""
    test_set_by_dataset = {
        _get_dataset_key(run): _get_test_set_key(run.results) for run in runs if run.results
    }

    def get_key(run: StoredRun) -> str:
        if run.results:
            return _get_test_set_key(run.results)
        return test_set_by_dataset.get(_get_dataset_key(run), _get_dataset_key(run))

    test_sets = group_by(runs, get_key)
    comparisons = []
    for number, test_set_runs in enumerate(test_sets.values(), 1):
        protocol = next((run.results.protocol for run in test_set_runs if run.results), None)
        name = f"{protocol.images:,} images of the {protocol.split}" if protocol else "unknown images"
        prefix = f"{number}: " if len(test_sets) > 1 else ""
        comparisons.append(Comparison(prefix + name, _build_groups(test_set_runs)))
    return comparisons


def _build_groups(runs: Sequence[StoredRun]) -> list[RunGroup]:
    settings = get_distinguishing_settings(runs)
    index_groups = group_by(range(len(runs)), lambda index: repr(settings[index])).values()
    return [RunGroup(settings[indices[0]], [runs[index] for index in indices]) for indices in index_groups]


def _get_dataset_key(run: StoredRun) -> str:
    return repr(
        {key: value for key, value in run.config.items() if key.startswith(("dataset.", "data_root"))}
    )


def _get_test_set_key(results: Results) -> str:
    """Equal for the same images and labels, with a mean over the same classes."""
    protocol = results.protocol
    images = protocol.fingerprint or (protocol.split, protocol.images, protocol.data)
    return repr((images, results.instances, list(results.per_class)))

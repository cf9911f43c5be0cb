"""The settings that distinguish runs: those that vary, except the ones that follow from a config group."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from lpld.analysis.runs import StoredRun
from lpld.config.training import RESULT_NEUTRAL_KEYS, is_key_under

Item = TypeVar("Item")

SEED_KEYS = ("seed", "source.seed")
# For each config section, the key that identifies the option of the config group that fills it.
SELECTOR_KEYS = {
    "method": "method.name",
    "ema": "method.name",
    "hpl": "method.name",
    "lpl": "method.name",
    "model": "model.name",
    "dataset": "dataset.name",
    "optimizer": "optimizer._target_",
    "scheduler": "scheduler._target_",
    "augmentation": "augmentation._target_",
}
# Below these keys, a missing entry is a value. Elsewhere it means that the key does not apply to the run.
OPEN_MAPPINGS = ("method.terms", "method.losses", "dataset.class_map", "callbacks")


def get_distinguishing_settings(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """For each run, the settings to show for it. They are equal for runs that differ only in seeds.

    A key that varies only between options of a config group, such as `ema.keep` between methods, is
    shown only for an option with which the user typed it.
    """
    settings: list[dict[str, Any]] = [{} for _ in runs]
    for key in dict.fromkeys(key for run in runs for key in run.config):
        if is_key_under(key, (*RESULT_NEUTRAL_KEYS, *SEED_KEYS)) or not _varies(key, runs):
            continue
        for indices in _group_by_option(key, runs):
            option_runs = [runs[index] for index in indices]
            if _varies(key, option_runs) or any(_is_typed(key, run) for run in option_runs):
                for index in indices:
                    if key in runs[index].config:
                        settings[index][key] = runs[index].config[key]
    return settings


def format_settings(settings: Mapping[str, Any]) -> str:
    """As overrides, with keys shortened."""
    overrides = []
    for key, value in settings.items():
        if key.endswith("._target_") and value:
            value = value.rpartition(".")[2]
        short_key = key.removeprefix("lpl.").removesuffix(".name").removesuffix("._target_")
        overrides.append(f"{short_key}={'null' if value is None else value}")
    return " ".join(overrides)


def group_by(items: Iterable[Item], get_key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    """In the order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def _group_by_option(key: str, runs: Sequence[StoredRun]) -> list[list[int]]:
    """The indices of the runs, by their option of the config group that can set `key`."""
    selector = SELECTOR_KEYS.get(key.partition(".")[0])
    if selector is None or selector == key:
        return [list(range(len(runs)))]
    return list(group_by(range(len(runs)), lambda index: runs[index].config.get(selector)).values())


def _varies(key: str, runs: Sequence[StoredRun]) -> bool:
    is_open = is_key_under(key, OPEN_MAPPINGS)
    return len({repr(run.config.get(key)) for run in runs if is_open or key in run.config}) > 1


def _is_typed(key: str, run: StoredRun) -> bool:
    """`lpl=strict` types every `lpl.*`. `method=irg` does not type `method.*`, since its name is shown."""
    typed_keys = {override.lstrip("+~").partition("=")[0] for override in run.overrides}
    named_groups = {selector.partition(".")[0] for selector in SELECTOR_KEYS.values()}
    return is_key_under(key, typed_keys - named_groups)

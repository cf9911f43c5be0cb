"""From a job's composed Hydra config to its typed config."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lpld.cli.overrides import TEXT_KEYS, get_override_key, is_hydra_key
from lpld.config.commands import CommandConfig
from lpld.config.components import BUILTIN_TARGETS
from lpld.config.training import RESULT_NEUTRAL_KEYS, TrainConfig
from lpld.config.validation import validate_config
from lpld.pipelines.run_directory import RUN_FILE, is_same_run, read_run_file
from lpld.utils.errors import LpldError
from lpld.utils.instantiate import find_targets

Config = TypeVar("Config", bound=CommandConfig)


def build_job_config(
    config_class: type[Config],
    composed: DictConfig,
    overrides: Sequence[str],
    job_index: int | None = None,
    swept_keys: Sequence[str] = (),
) -> Config:
    """`job_index` and `swept_keys` are set in a sweep."""
    values = _convert_to_values(composed, config_class)
    overrides = [
        override.lstrip("+") for override in overrides if not is_hydra_key(get_override_key(override))
    ]
    keys = list(map(get_override_key, overrides))
    if values.get("weights") and (ignored := [key for key in keys if key.startswith(("model.", "source."))]):
        raise LpldError(f"{ignored[0]}: has no effect, since a weights= file defines its model. Omit it.")
    is_training = config_class is TrainConfig
    if is_training and values.get("resume"):
        return validate_config(config_class, _merge_with_stored_run(values, keys))
    if job_index is not None:
        sweep_directory = Path(values["out"])
        values["out"] = sweep_directory / str(job_index)
        if is_training and (logger := values["logger"]).get("wandb"):
            logger["group"] = logger.get("group") or sweep_directory.name
            logger["name"] = logger.get("name") or _format_run_name(
                values["method"]["name"], overrides, swept_keys
            )
    config = validate_config(config_class, values | {"overrides": overrides} if is_training else values)
    if isinstance(config, TrainConfig):
        config.check_no_ignored_settings(keys)
        if job_index is not None and is_same_run(config):  # a repeated sweep, or a job that Slurm requeued
            return config.model_copy(update={"resume": config.out})
    return config


def _convert_to_values(composed: DictConfig, config_class: type[CommandConfig]) -> dict[str, Any]:
    try:
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise LpldError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    if "model" not in config_class.model_fields or values.get("weights"):
        values.pop("model", None)
    if "data_root" in config_class.model_fields:
        values["data_root"] = values.get("data_root") or os.environ.get("LPLD_DATA")
    if isinstance(dataset := values.get("dataset"), dict) and isinstance(dataset.get("class_map"), list):
        dataset["class_map"] = dict(dataset["class_map"])
    if isinstance(values.get("runs"), str):
        values["runs"] = [values["runs"]]
    return values


def _format_run_name(method: str, overrides: Sequence[str], swept_keys: Sequence[str]) -> str:
    """The method and the swept values. Paths are reduced to their last part."""
    parts = [method]
    for override in overrides:
        key, _, value = override.partition("=")
        if key in swept_keys and key != "method":
            value = value.strip("'")
            parts.append(f"{key}={Path(value).name if key in TEXT_KEYS else value}")
    return " ".join(parts)


def _merge_with_stored_run(values: dict[str, Any], typed_keys: Sequence[str]) -> dict[str, Any]:
    """The settings of the run in `resume=`, with those that were typed beside it."""
    directory = Path(values["resume"]).expanduser().absolute()
    merged: dict[str, Any] = read_run_file(directory / RUN_FILE)["settings"] | {"out": directory}
    for key in typed_keys:
        *parents, name = key.split(".")
        destination, source = merged, values
        for parent in parents:
            destination[parent] = destination.get(parent) or {}
            destination, source = destination[parent], source[parent]
        if name in source:
            destination[name] = source[name]

    allowed = [*BUILTIN_TARGETS, *find_targets(values)]
    if unrequested := [target for target in find_targets(merged) if target not in allowed]:
        raise LpldError(
            f"{directory}: the run uses _target_={unrequested[0]}, which a stored run may not import. "
            f"If you trust it, repeat the run's original command with out={directory}"
        )
    config = validate_config(TrainConfig, merged)
    if config.out != directory or not is_same_run(config):
        raise LpldError(
            f"{directory}: a run resumes in the same directory and with its own settings. "
            f"Beside resume=, only these may change: {', '.join(RESULT_NEUTRAL_KEYS[2:])}."
        )
    return merged

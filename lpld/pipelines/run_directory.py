"""A run directory: its lock, and run.json, from which the run resumes."""

import json
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from lpld.config.training import TrainConfig
from lpld.config.validation import validate_config
from lpld.utils.console import print_message
from lpld.utils.errors import LpldError
from lpld.utils.files import (
    MODEL_FILE,
    check_format_version,
    check_no_overwrite,
    create_output_directory,
    get_config_directory,
    write_atomically,
    write_json,
)

FORMAT_VERSION = 3
RUN_FILE = "run.json"
RESULTS_FILE = "results.json"
CONFIG_FILE = "config.yaml"
SOURCE_MODEL_FILE = "source.safetensors"
IMAGE_MANIFEST_FILE = "images.json"
RUN_ENTRIES = (
    *(RUN_FILE, RESULTS_FILE, CONFIG_FILE, MODEL_FILE, SOURCE_MODEL_FILE, IMAGE_MANIFEST_FILE),
    *("predictions.json", "metrics.csv", "report.html", "analyses", "checkpoints"),
)


def read_run_file(path: Path) -> dict[str, Any]:
    """The content of a run.json, migrated to the current format."""
    try:
        run = json.loads(path.read_bytes())
        check_format_version(path, run["format_version"], FORMAT_VERSION)
        if run["format_version"] <= 1:
            _migrate_from_version_1(run)
        if run["format_version"] <= 2:
            _migrate_from_version_2(run)
    except FileNotFoundError:
        raise LpldError(
            f"{path.parent}: has no {path.name}. Pass the out= directory of lpld train."
        ) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LpldError(f"{path}: is damaged, or was not written by lpld. Restore it from a copy.") from error
    return run


def _migrate_from_version_1(run: dict[str, Any]) -> None:
    """Settings that no longer exist move to `retired`, by dotted key."""
    settings = run["settings"]
    if (ignore_above := settings["method"].pop("ignore_above", None)) is not None:
        run["retired"] = {"method.ignore_above": ignore_above}
    settings["method"] |= {"prototypes": False, "erase": True}
    settings["ema"] |= {"updates_per_epoch": 1, "slowdown": 0.0}


def _migrate_from_version_2(run: dict[str, Any]) -> None:
    """Version 2 called the backbone `trunk`, appended the HPL in every method, and ignored some keys."""
    settings = run["settings"]
    if model := settings["model"]:
        model["backbone"] = model.pop("trunk")
        model["supervised"]["backbone_lr_share"] = model["supervised"].pop("trunk_lr_share")
    settings["method"]["append_hpl"] = settings["method"]["name"] not in ("source", "oracle")
    settings["trainer"]["strategy"] = "auto"
    if settings["dataset"]["name"] == "demo":
        settings["dataset"] = {"name": "demo"}


def write_config(directory: Path, config: dict[str, Any]) -> None:
    with write_atomically(directory / CONFIG_FILE) as path:
        path.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")


def is_same_run(config: TrainConfig) -> bool:
    """Whether `config.out` holds a run that differs from `config` only in result-neutral keys."""
    if not (config.out / RUN_FILE).exists():
        return False
    stored = validate_config(TrainConfig, read_run_file(config.out / RUN_FILE)["settings"])
    return stored.get_result_settings() == config.get_result_settings()


def _has_checkpoint(directory: Path) -> bool:
    return any(directory.glob("checkpoints/*.ckpt"))


def check_run_directory(config: TrainConfig) -> None:
    """Refuse a directory in which this run would overwrite anything."""
    directory = config.out
    if (directory / RESULTS_FILE).exists():
        raise LpldError(
            f"{directory}: holds a finished run, which is not overwritten. Choose another out=DIR."
        )
    if not (directory / RUN_FILE).exists():
        check_no_overwrite(directory, RUN_ENTRIES)
    elif _has_checkpoint(directory) and not is_same_run(config):
        raise LpldError(
            f"{directory}: holds an unfinished run with other settings. Continue it with resume={directory} "
            "and no setting that affects the weights, or choose another out=DIR."
        )


@contextmanager
def claim_run_directory(config: TrainConfig, data_fingerprint: str | None) -> Iterator[str]:
    """Lock the directory on rank 0, and yield the run's id on every rank. The same unfinished run resumes.

    A `data_fingerprint` must equal that of the run that is resumed.
    """
    from lpld.utils.distributed import run_on_main_process  # imports PyTorch

    def claim() -> str:
        check_run_directory(config)
        create_output_directory(config.out, [] if (config.out / RUN_FILE).exists() else RUN_ENTRIES)
        try:
            stack.enter_context(FileLock(config.out / ".lock").acquire(blocking=False))
        except Timeout:
            raise LpldError(
                f"{config.out}: another process is running there. Wait for it, or choose another out=DIR."
            ) from None
        if is_same_run(config) and (config.resume or _has_checkpoint(config.out)):
            return _resume_run(config.out, data_fingerprint)
        return _start_run(config, data_fingerprint)

    with ExitStack() as stack:
        yield run_on_main_process(claim)


def _resume_run(directory: Path, data_fingerprint: str | None) -> str:
    run = read_run_file(directory / RUN_FILE)
    if data_fingerprint not in (None, run["data"]):
        raise LpldError(
            f"{directory}: the training data changed since the run began. Restore it, or start a new run."
        )
    for key, value in run.get("retired", {}).items():
        print_message(f"The run began with {key}={value}, which no longer exists. It continues without it.")
    return str(run["id"])


def _start_run(config: TrainConfig, data_fingerprint: str | None) -> str:
    for name in (SOURCE_MODEL_FILE, IMAGE_MANIFEST_FILE):  # of an attempt that never reached a checkpoint
        (config.out / name).unlink(missing_ok=True)
    run_id = uuid.uuid4().hex[:12]
    run = {
        "format_version": FORMAT_VERSION,
        "id": run_id,
        "data": data_fingerprint,
        "git_commit": _get_git_commit(),
        "overrides": config.overrides,
        "settings": config.model_dump(mode="json"),
    }
    write_json(config.out / RUN_FILE, run)
    return run_id


def _get_git_commit() -> str | None:
    """The commit of lpld's checkout, with `-dirty` for uncommitted changes. None outside a checkout."""
    checkout = get_config_directory().parent
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(
                command, cwd=checkout, capture_output=True, text=True, check=True
            ).stdout.strip()
    return None

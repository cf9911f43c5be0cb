"""A run's Lightning loggers: metrics.csv, W&B, and the one that `logger._target_` names."""

import csv
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import Logger, WandbLogger

from lpld.config import components
from lpld.config.training import flatten_config
from lpld.utils import distributed
from lpld.utils.console import print_message
from lpld.utils.files import write_atomically
from lpld.utils.instantiate import instantiate_target

METRICS_FILE = "metrics.csv"
PATH_KEYS = ("out", "resume", "data_root", "weights", "weights_config", "classes", "keep_classes")
DATASET_PATH_KEYS = ("source", "target", "source_labels", "target_labels")


class CsvLogger(Logger):
    """Checkpoints hold `rows`. Unlike with Lightning's CSVLogger, a resumed run repeats or loses no row."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / METRICS_FILE
        self.rows: list[dict[str, float]] = []
        self._columns: list[str] = []

    @property
    def name(self) -> str:
        return "csv"

    @property
    def version(self) -> int:
        return 0

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step or 0, "epoch": 0, **metrics}
        self.rows.append(row)
        if not distributed.is_main_process():
            return
        if row.keys() <= set(self._columns):
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            return
        self._columns = list(dict.fromkeys(name for row in self.rows for name in row))
        with write_atomically(self.path) as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(self.rows)

    def restore_rows(self, rows: list[dict[str, float]]) -> None:
        self.rows = rows
        self._columns = []


class RunLoggers:
    """They outlive the Trainer, since scores are logged before and after `fit`."""

    def __init__(self, directory: Path) -> None:
        self.csv = CsvLogger(directory)
        self.loggers: list[Logger] = [self.csv]
        self.wandb_run: Any = None

    def log_metrics(self, step: int, epoch: float, metrics: Mapping[str, float]) -> None:
        values = {"epoch": round(epoch, 4), **metrics}
        for logger in self.loggers:
            logger.log_metrics({"step": step, **values} if isinstance(logger, WandbLogger) else values, step)


@contextmanager
def open_loggers(
    config: components.Logger, directory: Path, run_id: str, run_config: dict[str, Any]
) -> Iterator[RunLoggers]:
    """`run_config` is the resolved config. Loggers receive its paths without their directories."""
    loggers = RunLoggers(directory)
    public_config = _remove_directories(run_config, PATH_KEYS)
    public_config["dataset"] = _remove_directories(run_config["dataset"], DATASET_PATH_KEYS)
    if config.target and distributed.is_main_process():
        arguments = {
            key: str(directory) if value == "auto" else value for key, value in config.arguments.items()
        }
        arguments |= config.model_dump(include={"name", "project", "group"}, exclude_none=True)
        logger = instantiate_target("logger", config.target, arguments)
        logger.log_hyperparams(flatten_config(public_config))
        loggers.loggers.append(logger)
    if config.wandb and distributed.is_main_process() and get_wandb_mode() != "disabled":
        loggers.wandb_run = _start_wandb_run(config, directory, run_id, public_config)
    if loggers.wandb_run is not None:
        loggers.loggers.append(WandbLogger(experiment=loggers.wandb_run))
    succeeded = False
    try:  # as a context manager, a W&B run would print a traceback for an LpldError
        yield loggers
        succeeded = True
    finally:
        for logger in loggers.loggers:
            logger.finalize("success" if succeeded else "failed")
        if loggers.wandb_run is not None:
            loggers.wandb_run.finish(0 if succeeded else 1)


def _remove_directories(config: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return config | {key: Path(config[key]).name for key in keys if isinstance(config[key], str)}


def get_wandb_mode() -> Literal["online", "offline", "disabled"]:
    """Online only with a key in the environment, so that W&B never prompts for one."""
    requested = os.environ.get("WANDB_MODE") or "online"
    if requested == "disabled":
        return "disabled"
    return "online" if requested == "online" and os.environ.get("WANDB_API_KEY") else "offline"


def _start_wandb_run(
    config: components.Logger, directory: Path, run_id: str, run_config: dict[str, Any]
) -> Any:
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb  # slow to import

    mode = get_wandb_mode()
    method = run_config["method"]["name"]
    try:
        run = wandb.init(
            id=run_id,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            mode=mode,
            dir=directory,
            project=config.project or os.environ.get("WANDB_PROJECT") or "lpld",
            group=config.group,
            name=config.name or f"{method} {directory.name}",
            job_type=method,
            config=run_config,
            settings=wandb.Settings(
                console="off", disable_git=True, save_code=False, x_disable_meta=True, silent=True
            ),
        )
    except wandb.Error as error:
        print_message(f"W&B did not start ({error}). The run continues and logs to {METRICS_FILE}.")
        return None
    # W&B's internal step cannot decrease, whereas `step` does when a run resumes from a checkpoint.
    run.define_metric("*", step_metric="step")
    print_message(f"W&B: {run.url}" if mode == "online" else "W&B is offline: nothing leaves this machine.")
    return run

"""Logging of the training metrics, and the progress bar."""

import time
from typing import Any

from lightning.pytorch import Trainer

from lpld.engine.callbacks.base import StepCallback
from lpld.engine.loggers import RunLoggers
from lpld.engine.module import DetectorModule, Metrics
from lpld.utils import distributed
from lpld.utils.console import create_progress_bar

PROGRESS_BAR_METRICS = {"loss/total": "loss", "pseudo_labels/hpl": "HPL", "pseudo_labels/lpl": "LPL"}


class MetricsLogger(StepCallback[DetectorModule]):
    """Logs each metric's mean over the ranks and over the steps since the last row."""

    def __init__(self, loggers: RunLoggers, interval: int, label: str, show_progress: bool) -> None:
        self.loggers = loggers
        self.interval = interval
        self.label = label
        self.show_progress = show_progress
        self.sums: Metrics = {}
        self.step_count = 0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        progress = pl_module.progress
        self.bar = create_progress_bar(
            self.label, progress.sampler.step_count, progress.step, "step", self.show_progress
        )
        self.reset_timer()

    def on_train_batch_start(self, *_: Any) -> None:
        self.batch_time = time.perf_counter()

    def on_step_end(self, module: DetectorModule, metrics: Metrics) -> None:
        progress = module.progress
        if progress.is_due(self.interval) or progress.is_due():
            float(metrics["loss/total"])  # synchronize, so that queued device work counts towards this step
        times = {
            "time/step": time.perf_counter() - self.start_time,
            "time/data": self.batch_time - self.start_time,
        }
        # The sums stay on the device until a row is due, so that a step does not synchronize.
        self.sums = {name: self.sums.get(name, 0) + value for name, value in (metrics | times).items()}
        self.step_count += 1
        if progress.is_due(self.interval):
            self._log_means(module)
        self.bar.update()

    def _log_means(self, module: DetectorModule) -> None:
        per_rank = distributed.all_gather(
            {name: float(total) / self.step_count for name, total in self.sums.items()}
        )
        means = {name: sum(values[name] for values in per_rank) / len(per_rank) for name in self.sums}
        # This feeds `trainer.callback_metrics`. The loggers need the run's step, which Lightning lacks.
        module.log_dict(means, logger=False, batch_size=1)
        self.loggers.log_metrics(module.progress.step, module.progress.epoch, means)
        shown = {label: means[name] for name, label in PROGRESS_BAR_METRICS.items() if name in means}
        self.bar.set_postfix(shown, refresh=False)
        self.sums = {}
        self.step_count = 0

    def reset_timer(self) -> None:
        self.start_time = time.perf_counter()

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def state_dict(self) -> dict[str, Any]:
        sums = {name: float(total) for name, total in self.sums.items()}
        return {"sums": sums, "steps": self.step_count, "rows": self.loggers.csv.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.sums = state_dict["sums"]
        self.step_count = state_dict["steps"]
        self.loggers.csv.restore_rows(state_dict["rows"])


class TimerReset(StepCallback[DetectorModule]):
    """As the last callback, it excludes evaluation and checkpointing from the next step's time."""

    def __init__(self, metrics_logger: MetricsLogger) -> None:
        self.metrics_logger = metrics_logger

    def on_step_end(self, module: DetectorModule, metrics: Metrics) -> None:
        self.metrics_logger.reset_timer()

"""Stops a run that diverges or collapses, and keeps the last healthy teacher. It uses no labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from torch import Tensor

from lpld.config.method import Ema
from lpld.config.training import Guard
from lpld.data.sampler import shuffle_for_probe
from lpld.engine.callbacks.base import StepCallback
from lpld.engine.loggers import RunLoggers
from lpld.engine.mean_teacher import MeanTeacherModule
from lpld.engine.module import DetectorModule, Metrics, TrainingProgress
from lpld.evaluation.inference import predict_images
from lpld.methods.health import MIN_COUNT, PseudoLabelStatistics, compute_statistics, get_teacher_status
from lpld.methods.pseudo_labels import filter_by_score
from lpld.structures import Detections
from lpld.utils import distributed
from lpld.utils.console import format_class_names, print_message
from lpld.utils.errors import LpldError

MAX_PROBE_IMAGES = 256
PROBE_FRACTION = 0.1  # of an epoch if that exceeds guard.images; of the whole run for a disabled guard
MAX_CHECK_INTERVAL = 1000  # steps, for a teacher that is updated within an epoch
GPU_LOSS_CHECK_INTERVAL = 20  # steps; reading a loss synchronizes with the device


def has_diverged(module: DetectorModule, metrics: Metrics) -> bool:
    """A non-finite loss corrupts the weights, so later losses are non-finite too."""
    if module.device.type != "cpu" and not module.progress.is_due(GPU_LOSS_CHECK_INTERVAL):
        return False
    return bool(distributed.all_reduce_max(not math.isfinite(metrics["loss/total"])))


def _get_threshold(module: MeanTeacherModule) -> float:
    """The score above which the guard counts a detection."""
    return min(module.recipe.hpl_threshold, module.recipe.guard_threshold)


class FiniteLossCheck(StepCallback[DetectorModule]):
    """For supervised training, which has no earlier model to deliver."""

    def on_step_end(self, module: DetectorModule, metrics: Metrics) -> None:
        if has_diverged(module, metrics):
            raise LpldError(
                f"Training diverged: the loss is not finite at step {module.progress.step}. Lower source.lr."
            )


class CollapseGuard(StepCallback[MeanTeacherModule]):
    """Checks the teacher on a fixed probe of the target's training images."""

    def __init__(
        self,
        config: Guard,
        ema: Ema,
        classes: Mapping[int, str],
        images: Sequence[Path],
        seed: int,
        loggers: RunLoggers,
        workers: int,
    ) -> None:
        self.config = config
        self.classes = classes  # those that are judged, by index
        self.teacher_moves_within_epoch = bool(ema.every_n_steps) or ema.updates_per_epoch > 1
        self.images = shuffle_for_probe(images, seed)[: max(MAX_PROBE_IMAGES, config.images)]
        self.loggers = loggers
        self.workers = workers
        self.source_hpl: list[Detections] = []  # one entry per probe image
        self.history: list[PseudoLabelStatistics] = []
        self.baseline_summary = ""
        self.healthy_step = 0
        self.healthy_teacher: dict[str, Tensor] | None = None  # None: the source model
        self.doubt = ""
        self.stop_reason = ""

    def measure_baseline(self, module: MeanTeacherModule) -> None:
        """Probe the initial teacher, with which all later teachers are compared."""
        threshold = _get_threshold(module)
        detections = distributed.run_on_main_process(lambda: self._probe_source_model(module))
        self.source_hpl = [filter_by_score(item, threshold) for item in detections]
        self.history = []
        count = sum(self._record_statistics(module, detections).hpl)
        best_score = median(max(item.scores.tolist(), default=0) for item in detections)
        self.baseline_summary = (
            f"On {len(detections)} target images the initial teacher yields {count / len(detections):.2f} "
            f"pseudo labels per image above a score of {threshold}. "
            f"An image's best score has the median {best_score:.2f}."
        )

    @property
    def has_enough_pseudo_labels(self) -> bool:
        baseline = self.history[0]
        return sum(baseline.hpl) >= self.config.min_hpl_per_image * baseline.image_count

    def check_baseline(self) -> None:
        """Refuse to start with almost no pseudo labels, and name the classes that have few."""
        if self.config.enabled and not self.has_enough_pseudo_labels:
            raise LpldError(
                f"{self.baseline_summary} That is below guard.min_hpl_per_image="
                f"{self.config.min_hpl_per_image}, so adaptation would train every object as background. "
                "Check that the weights are trained and fit these images, set method.align=true, "
                "or lower hpl.threshold. guard.enabled=false skips this check."
            )
        print_message(self.baseline_summary)
        if names := self.get_classes_without_pseudo_labels():
            print_message(
                f"These classes have fewer than {MIN_COUNT} pseudo labels: {format_class_names(names)}. "
                "If you do not need them in the target, list the others in keep_classes=."
            )

    def get_classes_without_pseudo_labels(self) -> list[str]:
        """The classes with fewer than MIN_COUNT source HPL on the probe."""
        return [name for index, name in self.classes.items() if self.history[0].hpl[index] < MIN_COUNT]

    def _probe_source_model(self, module: MeanTeacherModule) -> list[Detections]:
        """Predict on the probe, which grows while it yields fewer than MIN_COUNT HPL."""
        sampler = module.progress.sampler
        epoch_images = sampler.steps_per_epoch * sampler.images_per_step
        min_images = max(self.config.images, PROBE_FRACTION * epoch_images)
        if not self.config.enabled:
            min_images = min(min_images, PROBE_FRACTION * sampler.step_count * sampler.images_per_step)
        detections = []
        hpl_count = 0
        for result in predict_images(module.teacher, self.images, "Checking the source model", self.workers):
            detections.append(result.detections)
            hpl_count += len(filter_by_score(result.detections, _get_threshold(module)))
            if len(detections) >= min_images and (hpl_count >= MIN_COUNT or not self.config.enabled):
                break
        return detections

    def _probe_teacher(self, module: MeanTeacherModule) -> list[Detections]:
        images = self.images[: len(self.source_hpl)]
        return [
            result.detections
            for result in predict_images(module.teacher, images, "Checking the teacher", self.workers)
        ]

    def _record_statistics(
        self, module: MeanTeacherModule, detections: Sequence[Detections]
    ) -> PseudoLabelStatistics:
        teacher = module.teacher
        statistics = compute_statistics(
            self.source_hpl, detections, _get_threshold(module), len(teacher.classes)
        )
        self.history.append(statistics)
        metrics = {"health/hpl": sum(statistics.hpl) / statistics.image_count}
        if source_count := sum(self.history[0].hpl):
            metrics["health/source_kept"] = sum(statistics.retained) / source_count
        for index, name in self.classes.items():
            metrics[f"hpl_per_class/{name}"] = statistics.hpl[index] / statistics.image_count
        self.loggers.log_metrics(module.progress.step, module.progress.epoch, metrics)
        return statistics

    def _is_check_due(self, progress: TrainingProgress) -> bool:
        """At the end of each epoch, and at least once within it if the teacher is updated within it."""
        steps_per_epoch = progress.sampler.steps_per_epoch
        interval = min(MAX_CHECK_INTERVAL, math.ceil(steps_per_epoch / 2))
        is_due_within_epoch = (
            self.teacher_moves_within_epoch and progress.step % steps_per_epoch % interval == 0
        )
        return progress.is_due() or is_due_within_epoch

    def on_step_end(self, module: MeanTeacherModule, metrics: Metrics) -> None:
        if self.config.enabled and has_diverged(module, metrics):
            self._stop_run(module, "the loss is no longer finite")
        elif self._is_check_due(module.progress):
            self._check_teacher(module)

    def _check_teacher(self, module: MeanTeacherModule) -> None:
        detections = distributed.run_on_main_process(lambda: self._probe_teacher(module))
        statistics = self._record_statistics(module, detections)
        level, self.doubt = get_teacher_status(statistics, self.history[:-1], self.classes, self.config)
        if level == "healthy":
            self.healthy_step = module.progress.step
            self.healthy_teacher = {
                name: value.to("cpu", copy=True) for name, value in module.teacher.state_dict().items()
            }
        elif self.config.enabled and (
            level == "collapsed" or (level == "declining" and module.progress.is_finished)
        ):
            self._stop_run(module, self.doubt)

    def _stop_run(self, module: MeanTeacherModule, reason: str) -> None:
        self.stop_reason = reason
        module.trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "source_hpl": [asdict(detections) for detections in self.source_hpl],
            "history": [asdict(statistics) for statistics in self.history],
            "healthy_step": self.healthy_step,
            "healthy_teacher": self.healthy_teacher,
            "doubt": self.doubt,
            "stop_reason": self.stop_reason,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)
        self.source_hpl = [Detections(**detections) for detections in state_dict["source_hpl"]]
        self.history = [PseudoLabelStatistics(**statistics) for statistics in state_dict["history"]]

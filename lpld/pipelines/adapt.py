"""An adaptation run: get the source model, adapt it to unlabelled images, then score and save the teacher."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lpld.config.base import resolve_auto
from lpld.config.training import TrainConfig
from lpld.data.classes import is_placeholder, match_classes
from lpld.data.datasets import Domain, open_source, open_target
from lpld.data.sample import Split
from lpld.data.sampler import ResumableBatchSampler
from lpld.data.transforms import build_augmentation
from lpld.data.views import PairedViewDataset
from lpld.engine.callbacks.checkpoint import CheckpointCallback
from lpld.engine.callbacks.ema import EmaCallback
from lpld.engine.callbacks.evaluation import EvaluationCallback, Evaluator
from lpld.engine.callbacks.guard import CollapseGuard
from lpld.engine.callbacks.metrics import MetricsLogger, TimerReset
from lpld.engine.hardware import Hardware
from lpld.engine.loggers import RunLoggers, open_loggers
from lpld.engine.mean_teacher import MeanTeacherModule
from lpld.engine.trainer import Callback, build_callbacks, fit_module
from lpld.evaluation.bootstrap import compute_gain_interval
from lpld.evaluation.inference import InferenceResult
from lpld.evaluation.results import GuardSummary, Results, SourceDomainScores
from lpld.models.base import Detector
from lpld.models.model_file import Model, have_equal_weights, read_model, save_model
from lpld.pipelines.common import fit_intensity_range, load_configured_model, resolve_hardware
from lpld.pipelines.image_manifest import ImageManifest
from lpld.pipelines.outputs import save_run_outputs, select_scored_split
from lpld.pipelines.preparation import prepare_module
from lpld.pipelines.protocol import compute_listing_fingerprint, describe_protocol, print_split_summary
from lpld.pipelines.run_directory import (
    IMAGE_MANIFEST_FILE,
    SOURCE_MODEL_FILE,
    claim_run_directory,
    write_config,
)
from lpld.pipelines.source_model import get_cached_source_model
from lpld.utils import distributed
from lpld.utils.console import format_count, print_message
from lpld.utils.errors import LpldError

HISTORY_KEYS = {"method", "lpl", "hpl", "ema", "optimizer", "seed", "speed"}  # stored in the model file


def run_adaptation(config: TrainConfig, model: Model | None = None) -> Results:
    """`model` replaces `config.weights`, and is not modified."""
    hardware = resolve_hardware(config)
    target = open_target(config.dataset, config.data_root)
    all_images = target.train_images()
    test = print_split_summary(target.test_or_unlabelled())
    manifest = ImageManifest(config.out / IMAGE_MANIFEST_FILE, target.root)
    with claim_run_directory(
        config, None if manifest.path.exists() else compute_listing_fingerprint(all_images)
    ) as run_id:
        images = distributed.run_on_main_process(lambda: manifest.verify_images(all_images))
        with manifest.record_unreadable_image():
            distributed.run_on_main_process(lambda: _store_source_model(config, model, images, hardware))
            source = read_model(config.out / SOURCE_MODEL_FILE)
            config = _resolve_config(config, source)
            test = select_scored_split(test, source.detector, config.trainer.fast_dev_run)
            values = config.model_dump(mode="json")
            model_values = {"name": source.detector.name, **source.detector.get_config()}
            distributed.run_on_main_process(
                lambda: write_config(config.out, values | {"model": model_values})
            )
            # Another library's config may hold local paths, so the loggers get only the model's name.
            values["model"] = values["model"] or {"name": source.detector.name}
            with open_loggers(config.logger, config.out, run_id, values) as loggers:
                run = AdaptationRun(config, source, target, images, test, hardware, loggers)
                source_result = run.train(run_id)
                return run.finish(test, source_result)


def _store_source_model(
    config: TrainConfig, model: Model | None, images: Sequence[Path], hardware: Hardware
) -> None:
    """The run keeps a copy, so that it can be resumed and compared if the original file changes."""
    path = config.out / SOURCE_MODEL_FILE
    if path.exists() and config.resume:
        return
    if model is None and not config.weights:
        model = get_cached_source_model(config, open_source(config.dataset, config.data_root), hardware)
    model = load_configured_model(config, model)
    model = replace(model, detector=fit_intensity_range(model.detector, images))
    if not path.exists():
        save_model(model, path)
    elif not have_equal_weights(model.detector, read_model(path).detector):
        raise LpldError(
            f"{config.out}: holds an unfinished run that began from other weights. Continue it with "
            f"resume={config.out}, or choose another out=DIR."
        )


def _resolve_config(config: TrainConfig, source: Model) -> TrainConfig:
    """Replace each `auto` with the source model's value."""
    recipe = source.adaptation
    data = {
        "batch_size": resolve_auto(config.data.batch_size, recipe.batch_size),
        "short_side": source.detector.resize.short_side,
    }
    # As in Lightning, max_steps alone sets the length of a run.
    max_epochs = resolve_auto(config.trainer.max_epochs, None if config.trainer.step_limit else recipe.epochs)
    update = {
        "optimizer": config.optimizer.resolve(recipe),
        "hpl": config.hpl.model_copy(
            update={"threshold": resolve_auto(config.hpl.threshold, recipe.hpl_threshold)}
        ),
        "data": config.data.model_copy(update=data),
        "trainer": config.trainer.model_copy(update={"max_epochs": max_epochs or "auto"}),
    }
    return config.model_copy(update=update)


def _select_guarded_classes(detector: Detector, benchmark_classes: Sequence[str] | None) -> dict[int, str]:
    """The classes that adaptation must not lose. A benchmark defines its own, independently of any label."""
    indices = set(detector.kept_classes or range(len(detector.classes)))
    if benchmark_classes:
        indices.intersection_update(match_classes(benchmark_classes, detector.classes))
    return {
        index: name
        for index, name in enumerate(detector.classes)
        if index in indices and not is_placeholder(name)
    }


class AdaptationRun:
    """`config` is resolved. `source.detector` becomes the teacher."""

    def __init__(
        self,
        config: TrainConfig,
        source: Model,
        target: Domain,
        images: Sequence[Path],
        test: Split,
        hardware: Hardware,
        loggers: RunLoggers,
    ) -> None:
        self.config = config
        self.source = source
        self.target = target
        self.images = images
        self.hardware = hardware
        self.loggers = loggers
        sampler = ResumableBatchSampler(
            len(images),
            int(config.data.batch_size),
            distributed.get_world_size(),
            config.seed,
            resolve_auto(config.trainer.max_epochs, None),
            config.trainer.step_limit,
            config.trainer.limit_train_batches,
            config.trainer.accumulate_grad_batches,
        )
        recipe = source.adaptation.model_copy(update={"hpl_threshold": config.hpl.threshold})
        self.module = MeanTeacherModule(
            source.detector,
            recipe,
            config.method,
            config.lpl,
            sampler,
            config.optimizer,
            config.scheduler,
            config.speed,
        )
        hardware.prepare_detector(self.module.teacher, save_memory=True)
        hardware.prepare_detector(self.module.student)
        self.evaluator = Evaluator(test, loggers, self.module.progress, hardware.workers, config.report)
        self.guard = CollapseGuard(
            config.guard,
            config.ema,
            _select_guarded_classes(source.detector, target.scored_classes),
            images,
            config.seed,
            loggers,
            hardware.workers,
        )

    def train(self, run_id: str) -> InferenceResult:
        """Train from the latest checkpoint, if there is one. Returns the source model's test result."""
        config, module, evaluator = self.config, self.module, self.evaluator
        scale_range = resolve_auto(config.method.scale_range, module.recipe.scale_range)
        dataset = PairedViewDataset(
            self.images,
            module.teacher.resize,
            build_augmentation(config.augmentation, config.method.erase),
            config.seed,
            scale_range if config.method.vary_geometry else None,
            module.teacher.intensity_range,
        )
        metrics = MetricsLogger(
            self.loggers, config.trainer.log_every_n_steps, "Adapting", config.trainer.enable_progress_bar
        )
        user_callbacks = build_callbacks(config.callbacks)
        checkpoints = CheckpointCallback(
            config.out, run_id, config.checkpoint, [metrics, self.guard, *user_callbacks]
        )

        source_result = evaluator.run_inference("source", module.teacher)
        if not checkpoints.restore_latest(module):
            evaluator.log_scores(
                "source", evaluator.compute_scores(source_result, module.teacher, coco=False)
            )
            prepare_module(module, self.guard, self.source.moments, self.images, self.hardware.workers)
        if self.guard.stop_reason:
            return source_result

        callbacks: list[Callback] = [metrics, EmaCallback(config.ema), self.guard]
        if evaluator.split.labelled and (epochs := config.trainer.check_val_every_n_epoch):
            callbacks.append(
                EvaluationCallback(epochs, lambda: evaluator.evaluate_and_log("teacher", module.teacher))
            )
        callbacks += [*user_callbacks, checkpoints, TimerReset(metrics)]
        images = format_count(len(self.images), "image")
        steps = format_count(module.progress.sampler.step_count, "step")
        print_message(
            f"Adapting to {images} with method={config.method.name} for {steps} on {self.hardware}."
        )
        fit_module(module, dataset, callbacks, self.loggers, self.hardware, config.trainer)
        return source_result

    def finish(self, test: Split, source_result: InferenceResult) -> Results:
        """Select the teacher to deliver, without labels, then score and save it."""
        config, guard, evaluator, teacher = self.config, self.guard, self.evaluator, self.module.teacher
        delivered_step = self.module.progress.step
        selection = "the teacher after the last step"
        student_scores = None
        if guard.stop_reason:
            delivered_step = guard.healthy_step
            teacher.load_state_dict(
                guard.healthy_teacher or read_model(config.out / SOURCE_MODEL_FILE).detector.state_dict()
            )
            name = f"the teacher of step {delivered_step}" if delivered_step else "the source model"
            selection = f"{name}, the last that the guard found healthy, without labels"
        elif test.labelled:
            student_scores = evaluator.evaluate_and_log("student", self.module.student)
        teacher_result = evaluator.run_inference("teacher", teacher)
        scores = evaluator.compute_scores(teacher_result, teacher)
        evaluator.log_scores("delivered" if guard.stop_reason else "teacher", scores)

        gain_interval = compute_gain_interval(
            evaluator.split,
            source_result.predictions,
            teacher_result.predictions,
            teacher.classes,
            teacher.kept_classes,
        )
        source_domain = self.source.history[-1].get("score") if self.source.history else None
        results = Results.create(
            scores,
            method=config.method.name,
            status="stopped" if guard.stop_reason else "finished",
            gain_interval=gain_interval,
            source=evaluator.compute_scores(source_result, teacher),
            student=student_scores,
            source_domain=source_domain and SourceDomainScores.model_validate(source_domain),
            guard=GuardSummary(
                stop_reason=guard.stop_reason or None,
                doubt=guard.doubt or None,
                last_step=self.module.progress.step,
                delivered_step=delivered_step,
                classes_without_pseudo_labels=guard.get_classes_without_pseudo_labels(),
            ),
            protocol=describe_protocol(
                self.target,
                test,
                "the delivered teacher",
                selection,
                self.hardware,
                adapted_on_images=len(self.images),
                speed=config.speed,
                source_data=self.source.history[0].get("data") if self.source.history else None,
            ),
        )
        event = {"event": "adapted", "images": len(self.images), "steps": delivered_step}
        event |= config.model_dump(mode="json", include=HISTORY_KEYS)
        # The moments describe the source model's layers, which adaptation has changed.
        model = replace(self.source, history=(*self.source.history, event), moments={})
        inference_results = {"source": source_result, "teacher": teacher_result}
        distributed.run_on_main_process(
            lambda: save_run_outputs(
                config, model, results, evaluator.split, inference_results, self.loggers.wandb_run
            )
        )
        return results

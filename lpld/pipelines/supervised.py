"""`method=source` and `method=oracle`: training on the source's labels, or on the target's."""

from dataclasses import replace

from lpld.config.base import resolve_auto
from lpld.config.training import TrainConfig
from lpld.data.datasets import open_source, open_target
from lpld.engine.callbacks.evaluation import Evaluator
from lpld.engine.loggers import open_loggers
from lpld.engine.module import TrainingProgress
from lpld.evaluation.results import Results
from lpld.evaluation.scores import check_scorable
from lpld.models.model_file import save_model
from lpld.pipelines.common import fit_intensity_range, resolve_hardware
from lpld.pipelines.outputs import save_run_outputs, select_scored_split
from lpld.pipelines.protocol import describe_protocol, print_split_summary
from lpld.pipelines.run_directory import claim_run_directory, write_config
from lpld.pipelines.source_model import (
    SupervisedTrainingSpec,
    build_supervised_model,
    create_training_spec,
    get_cache_path,
    train_supervised,
)
from lpld.utils import distributed
from lpld.utils.console import print_message


def run_supervised_training(config: TrainConfig) -> Results:
    name = config.method.name
    hardware = resolve_hardware(config)
    training_domain = (open_source if name == "source" else open_target)(config.dataset, config.data_root)
    has_other_target = name == "source" and (
        config.dataset.name != "custom" or config.dataset.target is not None
    )
    scored_domain = open_target(config.dataset, config.data_root) if has_other_target else training_domain
    spec = _apply_run_settings(
        create_training_spec(config, print_split_summary(training_domain.train())), config
    )
    test = print_split_summary(scored_domain.test())
    if test.labelled:
        check_scorable(test, spec.split.classes)
    source_test = (
        print_split_summary(training_domain.test()) if has_other_target else replace(test, samples=())
    )
    fingerprint = spec.compute_fingerprint()
    values = config.model_copy(update={"model": spec.model}).model_dump(mode="json")

    with (
        claim_run_directory(config, fingerprint) as run_id,
        open_loggers(config.logger, config.out, run_id, values) as loggers,
    ):
        distributed.run_on_main_process(lambda: write_config(config.out, values))
        step_count = spec.sampler.step_count
        print_message(f"Training {spec.model.name} for {step_count:,} steps on {hardware}.")
        detector = train_supervised(spec, config, hardware, config.out, run_id, loggers)
        source_test = select_scored_split(source_test, detector, config.trainer.fast_dev_run)
        model = build_supervised_model(spec, training_domain, detector, source_test, hardware.workers)
        if (
            source_test.labelled
            and spec.is_cacheable
            and not config.callbacks
            and distributed.is_main_process()
        ):
            save_model(model, get_cache_path(fingerprint))  # an adaptation would train the same model

        test = select_scored_split(test, detector, config.trainer.fast_dev_run)
        if has_other_target and detector.intensity_range is None:
            detector = hardware.prepare_detector(
                fit_intensity_range(detector, [sample.path for sample in test.samples])
            )
        evaluator = Evaluator(
            test, loggers, TrainingProgress(spec.sampler, step_count), hardware.workers, config.report
        )
        inference_result = evaluator.run_inference(name, detector)
        scores = evaluator.compute_scores(inference_result, detector)
        evaluator.log_scores(name, scores)
        results = Results.create(
            scores,
            method=name,
            status="finished",
            source_domain=model.history[0]["score"],
            protocol=describe_protocol(
                scored_domain,
                test,
                f"the {name} model",
                "the last step",
                hardware,
                source_data=training_domain.protocol,
            ),
        )
        distributed.run_on_main_process(
            lambda: save_run_outputs(
                config, model, results, evaluator.split, {name: inference_result}, loggers.wandb_run
            )
        )
        return results


def _apply_run_settings(spec: SupervisedTrainingSpec, config: TrainConfig) -> SupervisedTrainingSpec:
    """This training is the run itself, so `trainer.*`, `optimizer.*` and `seed` override `source.*`."""
    recipe, trainer = spec.model.supervised, config.trainer
    spec = replace(
        spec,
        seed=config.seed or spec.seed,
        max_batches_per_epoch=trainer.limit_train_batches,
        accumulated_batches=trainer.accumulate_grad_batches,
        optimizer=config.optimizer,
        scheduler=config.scheduler,
    )
    optimizer = config.optimizer.resolve(recipe)
    update = {name: getattr(optimizer, name) for name in ("lr", "clip", "momentum", "weight_decay")}
    update["batch_size"] = resolve_auto(config.data.batch_size, recipe.batch_size)
    epochs = resolve_auto(trainer.max_epochs, None)
    if epochs or trainer.step_limit:
        sampler = replace(
            spec.sampler, batch_size=update["batch_size"], epochs=epochs, max_steps=trainer.step_limit
        )
        update["steps"] = sampler.step_count
    return replace(spec, model=spec.model.model_copy(update={"supervised": recipe.model_copy(update=update)}))

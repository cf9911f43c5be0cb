"""The split that a run scores, and the files that it leaves."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lpld.analysis.builder import build_analysis
from lpld.analysis.runs import StoredRun
from lpld.analysis.schema import ANALYSIS_FILE, write_analysis
from lpld.config.base import resolve_auto
from lpld.config.training import TrainConfig, flatten_config
from lpld.data.sample import Split
from lpld.evaluation.inference import InferenceResult
from lpld.evaluation.predictions import PREDICTIONS_FILE, write_predictions
from lpld.evaluation.results import Results, write_results
from lpld.evaluation.scores import check_scorable
from lpld.models.base import Detector
from lpld.models.model_file import Model, save_model
from lpld.report.run_page import build_run_page
from lpld.utils.console import print_message
from lpld.utils.errors import LpldError
from lpld.utils.files import MODEL_FILE


def save_run_outputs(
    config: TrainConfig,
    model: Model,
    results: Results,
    split: Split,
    inference_results: Mapping[str, InferenceResult],
    wandb_run: Any = None,
) -> None:
    """The last of `inference_results` is the delivered model's."""
    save_model(model, config.out / MODEL_FILE)
    if split.labelled:
        predictions = list(inference_results.values())[-1].predictions
        pairs = zip(split.samples, predictions, strict=True)
        write_predictions(config.out / PREDICTIONS_FILE, pairs, model.classes, split)
    write_results(config.out, results)

    run = StoredRun(config.out, flatten_config(config.model_dump(mode="json")), results)
    try:
        figures = []
        if config.report:
            threshold = resolve_auto(config.hpl.threshold, model.adaptation.hpl_threshold)
            analysis = build_analysis(
                split,
                inference_results,
                model.classes,
                threshold,
                config.lpl,
                model.detector.intensity_range,
                model.adaptation.hpl_nms_iou,
            )
            write_analysis(config.out / ANALYSIS_FILE, analysis)
            page = build_run_page(run)
            page.write(config.out)
            figures = page.figures
        if wandb_run is not None:
            from lpld.report.dashboard import log_run  # imports W&B, which is slow

            log_run(wandb_run, run, figures, config.logger.images)
    except Exception as error:  # whatever the cause, the user must learn that the run itself succeeded
        raise LpldError(
            f"{config.out}: the report could not be written ({type(error).__name__}: {error}). "
            f"{MODEL_FILE} and results.json are saved. To retry: lpld report runs={config.out}"
        ) from error


def select_scored_split(test: Split, detector: Detector, fast_dev_run: int) -> Split:
    """The part of `test` that a run scores. If its labels do not fit the model, the run goes unscored."""
    if fast_dev_run:
        test = replace(test, samples=test.samples[:fast_dev_run])
    if not test.labelled:
        return test
    try:
        check_scorable(test, detector.classes, detector.kept_classes)
    except LpldError as error:
        note = f"The labels are not used, so the run is unscored. {error}"
        print_message(note)
        samples = tuple(replace(sample, labels=None) for sample in test.samples)
        return Split(test.name, samples, (), (*test.notes, note))
    return test

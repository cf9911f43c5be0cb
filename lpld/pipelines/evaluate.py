"""`lpld evaluate`: score a model or a predictions file on the target's test split.

PyTorch is imported only for a model, so that `predictions=` starts in a fraction of the time.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from lpld.config.commands import EvaluateConfig
from lpld.config.dataset import DatasetConfig
from lpld.data.datasets import Domain, open_target
from lpld.data.diagnostics import Diagnostics
from lpld.data.sample import Split
from lpld.evaluation.prediction_rows import read_rows_in_background
from lpld.evaluation.predictions import PREDICTIONS_FILE, Prediction, group_rows_by_image, write_predictions
from lpld.evaluation.results import RESULTS_FILE, Results, SplitScores, write_results
from lpld.evaluation.scores import Scores, check_scorable, score
from lpld.pipelines.protocol import describe_protocol, print_split_summary
from lpld.utils.errors import LpldError
from lpld.utils.files import create_output_directory

if TYPE_CHECKING:
    from lpld.models.base import Detector
    from lpld.models.model_file import Model


def run_evaluate(config: EvaluateConfig, model: "Model | None" = None) -> Results:
    """Write results.json, and predictions.json for a model. `model` replaces `config.weights`."""
    if model is None and config.predictions is not None:
        return _run_on_predictions(config, config.predictions)
    return _run_on_model(config, model)


def load_labelled_test_split(
    dataset: DatasetConfig, data_root: Path | None = None, keep_unlabelled: bool = False
) -> tuple[Domain, Split]:
    """`keep_unlabelled` retains the images without labels in a partly labelled split."""
    domain = open_target(dataset, data_root)
    split = print_split_summary(domain.read(domain.test_subset, Diagnostics(), keep_unlabelled))
    if not split.labelled:
        raise LpldError(
            f"{split.name}: has no labels, so nothing can be scored. Pass them as dataset.target_labels=, "
            "or use lpld predict for detections only."
        )
    return domain, split


def evaluate_model(detector: "Detector", split: Split, workers: int = 0) -> Scores:
    """Score a detector that is on its device. No file is written."""
    check_scorable(split, detector.classes, detector.kept_classes)
    predictions = _predict_split(detector, split, workers)
    return score(split, predictions, detector.classes, kept_classes=detector.kept_classes)


def _predict_split(detector: "Detector", split: Split, workers: int) -> list[Prediction]:
    from lpld.evaluation.inference import run_inference

    return run_inference(detector, split.samples, "Scoring", workers).predictions


def _run_on_predictions(config: EvaluateConfig, path: Path) -> Results:
    with read_rows_in_background(path) as get_rows:
        # `lpld predict` also writes rows for images without labels. Those rows are valid, but not scored.
        domain, split = load_labelled_test_split(config.dataset, config.data_root, keep_unlabelled=True)
        predictions, classes = group_rows_by_image(split, get_rows())
    scores = SplitScores.from_scores(score(split, predictions, classes))
    results = Results.create(scores, protocol=describe_protocol(domain, split, str(path), "as given"))
    create_output_directory(config.out, [RESULTS_FILE])
    write_results(config.out, results)
    return results


def _run_on_model(config: EvaluateConfig, model: "Model | None") -> Results:
    from lpld.pipelines.common import load_detector, resolve_hardware
    from lpld.utils.distributed import run_on_main_process

    hardware = resolve_hardware(config)
    domain, split = load_labelled_test_split(config.dataset, config.data_root)
    detector = load_detector(config, hardware, [sample.path for sample in split.samples], model)
    check_scorable(split, detector.classes, detector.kept_classes)
    run_on_main_process(lambda: create_output_directory(config.out, [RESULTS_FILE, PREDICTIONS_FILE]))
    with detector.use_speed(config.speed):
        predictions = _predict_split(detector, split, hardware.workers)

    def write_outputs() -> Results:
        pairs = zip(split.samples, predictions, strict=True)
        write_predictions(config.out / PREDICTIONS_FILE, pairs, detector.classes, split)
        scores = score(split, predictions, detector.classes, kept_classes=detector.kept_classes)
        scored = config.weights or "the given model"
        protocol = describe_protocol(domain, split, scored, "as given", hardware, speed=config.speed)
        results = Results.create(SplitScores.from_scores(scores), protocol=protocol)
        write_results(config.out, results)
        return results

    return run_on_main_process(write_outputs)

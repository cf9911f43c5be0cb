"""Scoring on the test split. Scores go to the loggers only, so no callback can stop or select by them."""

from collections.abc import Callable
from dataclasses import replace

from lpld.data.sample import Split
from lpld.engine.callbacks.base import StepCallback
from lpld.engine.loggers import RunLoggers
from lpld.engine.module import DetectorModule, Metrics, TrainingProgress
from lpld.evaluation.inference import InferenceResult, run_inference, select_evenly_spaced
from lpld.evaluation.results import SplitScores
from lpld.evaluation.scores import score
from lpld.models.base import Detector

MAX_ANALYZED_IMAGES = 200  # whose candidates are kept for the report
UNLABELLED_FRACTION = 0.05  # of the images trained on; without labels, inference serves only the report


class Evaluator:
    def __init__(
        self, split: Split, loggers: RunLoggers, progress: TrainingProgress, workers: int, report: bool
    ) -> None:
        self.loggers = loggers
        self.progress = progress
        self.workers = workers
        max_analyzed = MAX_ANALYZED_IMAGES if report else 0
        if not split.labelled:
            trained_count = progress.sampler.step_count * progress.sampler.images_per_step
            count = min(max_analyzed, max(1, int(UNLABELLED_FRACTION * trained_count)))
            split = replace(split, samples=tuple(select_evenly_spaced(split.samples, count)))
        self.split = split
        self.analyzed_indices = select_evenly_spaced(range(len(split.samples)), max_analyzed)

    def run_inference(self, name: str, detector: Detector) -> InferenceResult:
        label = f"Running the {name} model"
        return run_inference(detector, self.split.samples, label, self.workers, self.analyzed_indices)

    def compute_scores(self, result: InferenceResult, detector: Detector, coco: bool = True) -> SplitScores:
        if not self.split.labelled:
            return SplitScores()
        scores = score(
            self.split, result.predictions, detector.classes, coco, kept_classes=detector.kept_classes
        )
        return SplitScores.from_scores(scores)

    def log_scores(self, name: str, scores: SplitScores) -> None:
        if scores.ap50 is not None and scores.ap50_all_points is not None:
            metrics = {f"ap50/{name}": scores.ap50, f"ap50_all_points/{name}": scores.ap50_all_points}
            self.loggers.log_metrics(self.progress.step, self.progress.epoch, metrics)

    def evaluate_and_log(self, name: str, detector: Detector) -> SplitScores:
        scores = self.compute_scores(self.run_inference(name, detector), detector, coco=False)
        self.log_scores(name, scores)
        return scores


class EvaluationCallback(StepCallback[DetectorModule]):
    """Calls `evaluate` every `epochs` epochs. The pipeline scores the end of the run."""

    def __init__(self, epochs: int, evaluate: Callable[[], object]) -> None:
        self.epochs = epochs
        self.evaluate = evaluate

    def on_step_end(self, module: DetectorModule, metrics: Metrics) -> None:
        progress = module.progress
        is_last_step = progress.is_finished or module.trainer.should_stop
        if not is_last_step and progress.is_due(self.epochs * progress.sampler.steps_per_epoch):
            self.evaluate()

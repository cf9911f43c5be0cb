"""Builds a run's `Analysis` from the inference results of its models."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from io import BytesIO

from lpld.analysis import detections
from lpld.analysis.candidates import CandidateAnalysis, ImageCandidates
from lpld.analysis.schema import AccuracyStatistics, Analysis, Box, ExampleImage, ModelStatistics
from lpld.config.method import Lpl
from lpld.data.classes import match_classes
from lpld.data.images import load_image
from lpld.data.sample import Labels, Split
from lpld.evaluation.inference import ImageResult, InferenceResult, select_evenly_spaced
from lpld.evaluation.predictions import Prediction, escape_invalid_bytes
from lpld.evaluation.scores import match_scored_classes
from lpld.methods.pseudo_labels import mine_low_confidence_labels

EXAMPLE_COUNT = 3  # per figure
MINING_EXAMPLE_COUNT = 2
THUMBNAIL_SIZE = (720, 720)


def build_analysis(
    split: Split,
    inference_results: Mapping[str, InferenceResult],
    classes: Sequence[str],
    hpl_threshold: float,
    lpl: Lpl,
    intensity_range: tuple[float, float] | None = None,
    hpl_nms_iou: float | None = None,
) -> Analysis:
    """`inference_results` is keyed by model name. The source model is first and the delivered model last."""
    candidates = {}
    models = {}
    for name, result in inference_results.items():
        candidates[name] = CandidateAnalysis(split, result, classes, hpl_threshold, hpl_nms_iou)
        models[name] = ModelStatistics(
            scores=detections.compute_score_histogram(result.predictions),
            confident=detections.count_confident_detections(result.predictions, classes, result.kept_classes),
            mining=candidates[name].compute_funnel(lpl),
            accuracy=_compute_accuracy(split, result, classes, candidates[name]) if split.labelled else None,
        )

    first = next(iter(inference_results.values()))
    delivered_name, delivered = list(inference_results.items())[-1]
    # In a partly labelled split, the examples of detections are scored images.
    indices = [index for index, sample in enumerate(split.samples) if sample.labels is not None]
    indices = indices or list(range(len(split.samples)))
    changes = {
        index: detections.count_changed_detections(first.predictions[index], delivered.predictions[index])
        for index in indices
    }
    changed_count = EXAMPLE_COUNT if split.labelled else 2 * EXAMPLE_COUNT
    most_changed = nlargest(
        changed_count, [index for index in indices if changes[index]], changes.__getitem__
    )
    mined = {
        index: _get_mined_boxes(delivered.image_results[index], image_candidates, lpl)
        for index, image_candidates in candidates[delivered_name].images.items()
    }
    most_lpl = nlargest(MINING_EXAMPLE_COUNT, mined, lambda index: len(mined[index]["LPL"].boxes))

    factory = _ExampleFactory(split, classes, intensity_range)
    return Analysis(
        images=len(split.samples),
        models=models,
        evenly_spaced=factory.create_for_models(
            select_evenly_spaced(indices, EXAMPLE_COUNT), inference_results
        ),
        most_changed=factory.create_for_models(most_changed, inference_results),
        most_lpl=[factory.create(index, mined[index]) for index in most_lpl],
    )


def _compute_accuracy(
    split: Split, result: InferenceResult, classes: Sequence[str], candidates: CandidateAnalysis
) -> AccuracyStatistics:
    matches = match_scored_classes(split, result.predictions, classes, result.kept_classes)
    true_positives, false_negatives = detections.compute_size_histograms(matches.values())
    precision = {name: detections.compute_precision_curve(matches[name]) for name in matches}
    return AccuracyStatistics(candidates.compute_histogram(), true_positives, false_negatives, precision)


def _get_mined_boxes(result: ImageResult, candidates: ImageCandidates, lpl: Lpl) -> dict[str, Prediction]:
    """The HPL, the candidates after Eq. 3, and the LPL."""
    statistics = candidates.statistics
    masks = mine_low_confidence_labels(statistics, lpl)
    columns = (result.rescale_to_original(statistics.boxes), statistics.confidence, statistics.classes)
    return {
        "HPL": result._replace(detections=candidates.hpl).to_prediction(),
        "after τ_IoU": Prediction(*(column[masks.after_iou].numpy() for column in columns)),
        "LPL": Prediction(*(column[masks.after_lc].numpy() for column in columns)),
    }


@dataclass(frozen=True)
class _ExampleFactory:
    split: Split
    classes: Sequence[str]  # the model's
    intensity_range: tuple[float, float] | None

    def create_for_models(
        self, indices: Sequence[int], inference_results: Mapping[str, InferenceResult]
    ) -> list[ExampleImage]:
        examples = []
        for index in indices:
            predictions = {
                name: detections.filter_confident(result.predictions[index])
                for name, result in inference_results.items()
            }
            examples.append(self.create(index, predictions))
        return examples

    def create(self, index: int, predictions: Mapping[str, Prediction]) -> ExampleImage:
        sample = self.split.samples[index]
        image = load_image(sample.path, sample.upright, self.intensity_range)
        image.thumbnail(THUMBNAIL_SIZE)
        buffer = BytesIO()
        image.save(buffer, "JPEG", quality=85, comment=b"")
        return ExampleImage(
            name=escape_invalid_bytes(sample.name),
            size=sample.size,
            jpeg=b64encode(buffer.getvalue()).decode(),
            boxes={title: self._convert_prediction(prediction) for title, prediction in predictions.items()},
            labels=None if sample.labels is None else self._convert_labels(sample.labels),
        )

    def _convert_prediction(self, prediction: Prediction) -> list[Box]:
        rows = zip(prediction.boxes.tolist(), prediction.classes, prediction.scores.tolist(), strict=True)
        return [_create_box(box, self.classes[index], round(score, 3)) for box, index, score in rows]

    def _convert_labels(self, labels: Labels) -> list[Box]:
        """A class that the model has gets the model's name, and so the color of its detections."""
        matches = zip(self.split.classes, match_classes(self.split.classes, self.classes), strict=True)
        names = [name if model_class is None else self.classes[model_class] for name, model_class in matches]
        rows = zip(labels.boxes.tolist(), labels.classes, strict=True)
        return [_create_box(box, names[index], None) for box, index in rows]


def _create_box(corners: Sequence[float], name: str, score: float | None) -> Box:
    x1, y1, x2, y2 = (round(value, 1) for value in corners)
    return Box(x1, y1, x2, y2, name, score)

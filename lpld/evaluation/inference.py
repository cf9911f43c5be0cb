"""Inference over images, for scores, predictions and analyses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from torch import Tensor

from lpld.box_ops import rescale_boxes
from lpld.data.images import load_image
from lpld.data.loader import BatchLoader
from lpld.data.sample import Sample
from lpld.evaluation.predictions import Prediction
from lpld.models.base import Detector
from lpld.resizing import Resize
from lpld.structures import Candidates, Detections, ImageSize, get_image_size
from lpld.utils import distributed
from lpld.utils.console import track_progress

MIN_IMAGES_PER_WORKER = 4

Item = TypeVar("Item")


class ImageResult(NamedTuple):
    """A detector's output for one image, on the CPU. Boxes are in pixels of the resized image."""

    candidates: Candidates  # without embeddings
    detections: Detections
    size: ImageSize  # of the resized image
    original_size: ImageSize

    def rescale_to_original(self, boxes: Tensor) -> Tensor:
        """`boxes` (R, 4) in pixels of the original image."""
        return rescale_boxes(boxes, self.size, self.original_size)

    def to_prediction(self) -> Prediction:
        detections = self.detections
        tensors = (self.rescale_to_original(detections.boxes), detections.scores, detections.classes)
        # Copied, because retaining a small tensor prevents the release of the large blocks around it.
        return Prediction(*(tensor.numpy().copy() for tensor in tensors))


@dataclass(frozen=True)
class InferenceResult:
    """One detector's output for a sequence of images."""

    predictions: list[Prediction]  # one per image
    image_results: dict[int, ImageResult]  # by image index, for the images in `keep`
    kept_classes: tuple[int, ...] | None = None  # the detector's


def select_evenly_spaced(items: Sequence[Item], max_count: int) -> list[Item]:
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def load_resized_images(
    detector: Detector, images: Sequence[Sample | Path], workers: int
) -> Iterator[tuple[Tensor, ImageSize]]:
    """Each image resized for `detector`, and its original size."""
    keys = ([(image, True) if isinstance(image, Path) else (image.path, image.upright)] for image in images)
    load = partial(_load_resized_image, detector.resize, detector.intensity_range)
    workers = min(workers, len(images) // MIN_IMAGES_PER_WORKER)
    batches = BatchLoader(load, keys, len(images), workers, detector.device.type == "cuda")
    return (image for (image,) in batches)


def predict_image(
    detector: Detector, image: Tensor, original_size: ImageSize, min_score: float | None = None
) -> ImageResult:
    """The batch size is 1, because padding would make the result depend on the other images."""
    (output,) = detector.predict([image], min_score)
    embeddings = output.candidates.embeddings
    candidates = replace(output.candidates, embeddings=embeddings.new_empty(len(embeddings), 0))
    return ImageResult(
        candidates.map(Tensor.cpu), output.detections.map(Tensor.cpu), get_image_size(image), original_size
    )


def predict_images(
    detector: Detector,
    images: Sequence[Sample | Path],
    label: str,
    workers: int = 0,
    min_score: float | None = None,
) -> Iterator[ImageResult]:
    """`label` is the title of the progress bar."""
    for image, original_size in track_progress(
        load_resized_images(detector, images, workers), label, len(images)
    ):
        yield predict_image(detector, image, original_size, min_score)


def run_inference(
    detector: Detector,
    images: Sequence[Sample | Path],
    label: str,
    workers: int = 0,
    keep: Sequence[int] = (),
) -> InferenceResult:
    """Shard the images over the ranks and gather the result. The images in `keep` retain candidates."""
    shard = range(distributed.get_rank(), len(images), distributed.get_world_size())
    kept_indices = set(keep)
    outputs = {}
    results = predict_images(detector, [images[index] for index in shard], label, workers)
    for result, index in zip(results, shard, strict=True):
        outputs[index] = (result.to_prediction(), result if index in kept_indices else None)
    for rank_outputs in distributed.all_gather(outputs):
        outputs = outputs | rank_outputs

    predictions = []
    image_results = {}
    for index in range(len(images)):
        prediction, image_result = outputs[index]
        predictions.append(prediction)
        if image_result is not None:
            image_results[index] = image_result
    return InferenceResult(predictions, image_results, detector.kept_classes)


def _load_resized_image(
    resize: Resize, intensity_range: tuple[float, float] | None, key: tuple[Path, bool]
) -> tuple[Tensor, ImageSize]:
    path, upright = key
    image = load_image(path, upright, intensity_range)
    return resize(image), (image.height, image.width)

"""`lpld predict` and `lpld.predict`: detections, one image at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from lpld.config.commands import PredictConfig, RuntimeConfig
from lpld.data.dataset_writer import DATASET_DIRECTORY, write_dataset
from lpld.data.images import convert_to_rgb, find_images, load_image, scan_images
from lpld.data.loader import BatchLoader
from lpld.data.sample import Sample
from lpld.engine.hardware import Hardware
from lpld.evaluation.inference import predict_image
from lpld.evaluation.predictions import PREDICTIONS_FILE, Prediction, write_predictions
from lpld.models.base import Detector
from lpld.models.model_file import Model
from lpld.pipelines.common import load_detector, resolve_hardware
from lpld.report.drawing import draw_detections
from lpld.resizing import Resize
from lpld.structures import ImageSize
from lpld.utils.console import print_message, track_progress
from lpld.utils.errors import LpldError
from lpld.utils.files import create_output_directory, write_atomically

DRAWN_DIRECTORY = "drawn"

ImageInput = str | Path | Image.Image | np.ndarray | Tensor


@dataclass
class PredictSummary:
    image_count: int = 0
    detection_count: int = 0
    errors: list[str] = field(default_factory=list)  # one per unreadable image


@dataclass
class ImageReader:
    """Caches the last image, which a run without loader workers draws on next."""

    resize: Resize
    intensity_range: tuple[float, float] | None
    cached: tuple[Path, Image.Image] | None = None

    def load_original(self, path: Path) -> Image.Image:
        if self.cached is None or self.cached[0] != path:
            self.cached = path, load_image(path, intensity_range=self.intensity_range)
        return self.cached[1]

    def load_resized(self, source: ImageInput) -> tuple[Tensor, ImageSize]:
        """The resized image and its original size."""
        if isinstance(source, str | Path):
            image = self.load_original(Path(source))
        else:
            image = convert_to_rgb(_convert_to_pil(source), self.intensity_range)
        return self.resize(image), (image.height, image.width)


@dataclass(frozen=True)
class DrawingWriter:
    reader: ImageReader
    directory: Path
    classes: Sequence[str]
    min_score: float

    def __call__(self, item: tuple[Sample, Prediction]) -> tuple[Sample, Prediction]:
        sample, prediction = item
        drawing = draw_detections(
            self.reader.load_original(sample.path), prediction, self.classes, self.min_score
        )
        # The suffix is appended, not replaced, since a.png and a.tif may both exist.
        path = self.directory / f"{sample.name.removesuffix('.jpg')}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary:
            drawing.save(temporary, "JPEG", quality=90)
        return item


def run_predict(config: PredictConfig) -> PredictSummary:
    """Stream the detections to predictions.json and to annotated copies. An unreadable image is skipped."""
    paths, notes = scan_images(config.images)
    for note in notes:
        print_message(note)
    hardware = resolve_hardware(config)
    detector = load_detector(config, hardware, paths)
    dataset_names = [DATASET_DIRECTORY] if config.format else []
    create_output_directory(config.out, [PREDICTIONS_FILE, DRAWN_DIRECTORY, *dataset_names])
    root = config.images if config.images.is_dir() else config.images.parent
    reader = ImageReader(detector.resize, detector.intensity_range)
    summary = PredictSummary()

    def iterate_samples() -> Iterator[tuple[Sample, Prediction]]:
        inputs = track_progress(_load_files(reader, paths, hardware), "Predicting", len(paths))
        for loaded, path in zip(inputs, paths, strict=True):
            if isinstance(loaded, LpldError):
                summary.errors.append(str(loaded))
                continue
            view, (height, width) = loaded
            summary.image_count += 1
            result = predict_image(detector, view, (height, width), config.min_score)
            yield Sample(path, path.relative_to(root).as_posix(), (width, height)), result.to_prediction()

    samples = iterate_samples()
    if config.draw:
        writer = DrawingWriter(reader, config.out / DRAWN_DIRECTORY, detector.classes, config.draw_min_score)
        workers = min(hardware.workers, len(paths) // 4)
        batches = BatchLoader(writer, ([item] for item in samples), len(paths), workers, pin=False)
        samples = chain.from_iterable(batches)
    if config.format:
        directory = config.out / DATASET_DIRECTORY
        min_score = max(config.min_score, config.label_min_score)
        samples = write_dataset(
            directory, config.format, samples, detector.classes, min_score, detector.intensity_range
        )
    with detector.use_speed(config.speed):
        summary.detection_count = write_predictions(config.out / PREDICTIONS_FILE, samples, detector.classes)
    return summary


def iterate_predictions(
    config: RuntimeConfig,
    model: Model,
    images: ImageInput | Iterable[ImageInput],
    min_score: float,
    progress: bool,
) -> Iterator[tuple[Any, Prediction]]:
    """Yields each file's path, or each in-memory image's index, with its prediction."""
    is_single = isinstance(images, str | Path | Image.Image) or getattr(images, "ndim", 4) < 4
    sources: Any = [images] if is_single else images
    hardware = resolve_hardware(config)
    is_paths = isinstance(sources, Sequence) and all(isinstance(source, str | Path) for source in sources)
    paths = list(_expand_directories(sources)) if is_paths else []
    detector = load_detector(config, hardware, paths, model)
    reader = ImageReader(detector.resize, detector.intensity_range)
    inputs: Iterable[tuple[Any, Any]]
    if is_paths:
        inputs = zip(paths, _load_files(reader, paths, hardware), strict=True)
    else:  # possibly an endless stream
        inputs = (
            (source if isinstance(source, Path) else index, reader.load_resized(source))
            for index, source in enumerate(_expand_directories(sources))
        )
    return _predict_inputs(
        detector, track_progress(inputs, "Predicting", len(paths) or None, progress), min_score
    )


def _predict_inputs(
    detector: Detector, inputs: Iterable[tuple[Any, Any]], min_score: float
) -> Iterator[tuple[Any, Prediction]]:
    for key, loaded in inputs:
        if isinstance(loaded, LpldError):
            raise loaded
        yield key, predict_image(detector, loaded[0], loaded[1], min_score).to_prediction()


def _expand_directories(sources: Iterable[ImageInput]) -> Iterator[Any]:
    for source in sources:
        yield from find_images(Path(source).expanduser()) if isinstance(source, str | Path) else [source]


def _load_files(
    reader: ImageReader, paths: Sequence[Path], hardware: Hardware
) -> Iterator[tuple[Tensor, ImageSize] | LpldError]:
    workers = min(hardware.workers, len(paths) // 4)
    pin_memory = hardware.device.type == "cuda"
    keys = ([path] for path in paths)
    return chain.from_iterable(
        BatchLoader(reader.load_resized, keys, len(paths), workers, pin_memory, raises=False)
    )


def _convert_to_pil(image: Image.Image | np.ndarray | Tensor) -> Image.Image:
    try:
        if isinstance(image, Image.Image):
            return ImageOps.exif_transpose(image)
        if isinstance(image, np.ndarray):
            return Image.fromarray(image)
        if image.is_floating_point() and not 0 <= image.min() <= image.max() <= 1:
            raise ValueError("its values are outside 0–1")
        return to_pil_image(image.mul(255).round().byte() if image.is_floating_point() else image)
    except (TypeError, ValueError, AttributeError) as error:
        raise LpldError(
            f"images: a {type(image).__name__} cannot be read as an image ({error}). Pass paths, PIL images, "
            "uint8 RGB arrays (H, W, 3), or RGB tensors (3, H, W) as uint8 or as floats from 0 to 1."
        ) from error

"""CPU time of the COCO metrics in lpld and in torchmetrics, and of the bootstrap interval.

python benchmarks/scoring.py [--images 500]
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torchmetrics.detection import MeanAveragePrecision

from lpld.data.sample import Labels, Sample, Split
from lpld.evaluation.bootstrap import compute_gain_interval
from lpld.evaluation.predictions import Prediction
from lpld.evaluation.scores import score

CLASSES = tuple(str(index) for index in range(20))
OBJECTS_PER_IMAGE = 7  # as in COCO
DETECTIONS_PER_IMAGE = 100  # half are near an object


def generate_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    corners = rng.uniform(0, 300, (count, 2))
    return np.hstack([corners, corners + rng.uniform(20, 200, (count, 2))]).astype(np.float32)


def generate_sample(rng: np.random.Generator, name: str) -> Sample:
    flags = np.zeros(OBJECTS_PER_IMAGE, bool)
    classes = rng.integers(len(CLASSES), size=OBJECTS_PER_IMAGE)
    return Sample(
        Path(name), name, (500, 500), Labels(generate_boxes(rng, len(classes)), classes, flags, flags)
    )


def generate_prediction(rng: np.random.Generator, sample: Sample) -> Prediction:
    assert sample.labels is not None
    count = DETECTIONS_PER_IMAGE // 2
    objects = rng.integers(OBJECTS_PER_IMAGE, size=count)
    jittered = sample.labels.boxes[objects] + rng.uniform(-5, 5, (count, 4)).astype(np.float32)
    classes = np.append(sample.labels.classes[objects], rng.integers(len(CLASSES), size=count))
    return Prediction(
        np.vstack([jittered, generate_boxes(rng, count)]), rng.random(2 * count, np.float32), classes
    )


def compute_lpld_ap(split: Split, predictions: Sequence[Prediction]) -> float | None:
    """Includes the VOC metrics."""
    return (score(split, predictions, CLASSES).coco or {})["AP"]


def compute_torchmetrics_ap(split: Split, predictions: Sequence[Prediction], backend: str) -> float:
    metric = MeanAveragePrecision(backend=backend)  # type: ignore[arg-type]
    for sample, prediction in zip(split.samples, predictions, strict=True):
        assert sample.labels is not None
        detections = {"boxes": prediction.boxes, "scores": prediction.scores, "labels": prediction.classes}
        targets = {"boxes": sample.labels.boxes, "labels": sample.labels.classes}
        metric.update(
            [{key: torch.from_numpy(array) for key, array in detections.items()}],
            [{key: torch.from_numpy(array) for key, array in targets.items()}],
        )
    return 100 * float(metric.compute()["map"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=500)
    rng = np.random.default_rng(0)
    samples = tuple(generate_sample(rng, f"{index}.jpg") for index in range(parser.parse_args().images))
    split = Split("generated", samples, CLASSES)
    before = [generate_prediction(rng, sample) for sample in samples]
    after = [generate_prediction(rng, sample) for sample in samples]

    cases: dict[str, Callable[[], object]] = {"lpld": partial(compute_lpld_ap, split, before)}
    for backend in filter(find_spec, ("faster_coco_eval", "pycocotools")):
        cases[f"torchmetrics with {backend}"] = partial(compute_torchmetrics_ap, split, before, backend)
    cases["gain_interval"] = partial(compute_gain_interval, split, before, after, CLASSES)
    seconds = {}
    for name, compute in cases.items():
        start = time.process_time()
        value = compute()
        seconds[name] = time.process_time() - start
        print(
            f"{name}: {seconds[name]:.2f} CPU s, {seconds[name] / seconds['lpld']:.1f}× lpld, result {value}"
        )


if __name__ == "__main__":
    main()

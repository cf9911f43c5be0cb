"""Inspects a split for `lpld check`: every image is decoded, and errors are collected instead of raised."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from lpld.data.annotation import Subset
from lpld.data.diagnostics import Diagnostics
from lpld.data.domain import Domain
from lpld.data.images import IntensityRange, load_image
from lpld.data.sample import Split
from lpld.utils.console import track_progress
from lpld.utils.errors import LpldError, capture_error

DECODER_THREADS = 4  # Pillow releases the GIL while it decodes


@dataclass(frozen=True)
class SplitReport:
    split: Split  # the readable images, labelled or not
    diagnostics: Diagnostics
    pixel_hashes: Mapping[Path, bytes]


def inspect_split(domain: Domain, subset: Subset, intensity_range: IntensityRange | None) -> SplitReport:
    diagnostics = Diagnostics(collect_errors=True)
    split = Split(domain.get_split_name(subset), (), ())
    with diagnostics.handle_errors():
        split = domain.read(subset, diagnostics, keep_unlabelled=True)

    paths = [sample.path for sample in split.samples]
    hash_image = partial(capture_error, partial(_hash_pixels, intensity_range=intensity_range))
    pixel_hashes = {}
    pool = ThreadPoolExecutor(DECODER_THREADS)
    try:
        results = track_progress(pool.map(hash_image, paths), "Decoding images", len(paths))
        for path, result in zip(paths, results, strict=True):
            if isinstance(result, LpldError):
                diagnostics.errors.append(str(result))
            else:
                pixel_hashes[path] = result
    finally:
        pool.shutdown(cancel_futures=True)
    readable = tuple(sample for sample in split.samples if sample.path in pixel_hashes)
    return SplitReport(replace(split, samples=readable), diagnostics, pixel_hashes)


def find_duplicate_images(train: SplitReport, test: SplitReport) -> dict[Path, Path]:
    """Map each test image to the first training image with the same pixels, if there is one."""
    by_hash: dict[bytes, Path] = {}
    for path, pixel_hash in train.pixel_hashes.items():
        by_hash.setdefault(pixel_hash, path)
    return {
        path: by_hash[pixel_hash] for path, pixel_hash in test.pixel_hashes.items() if pixel_hash in by_hash
    }


def compute_class_statistics(split: Split) -> dict[str, dict[str, int | None]]:
    """Return the counts of each class, and its box sizes as the square root of the area in pixels."""
    image_labels = [sample.labels for sample in split.samples if sample.labels is not None]
    if not image_labels:
        return {}
    boxes = np.concatenate([labels.boxes for labels in image_labels])
    classes = np.concatenate([labels.classes for labels in image_labels])
    ignored = np.concatenate([labels.difficult | labels.crowd for labels in image_labels])
    image_indices = np.repeat(np.arange(len(image_labels)), [len(labels.classes) for labels in image_labels])
    sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    statistics = {}
    for class_index, name in enumerate(split.classes):
        mask = classes == class_index
        statistics[name] = {
            "objects": int(mask.sum()),
            "images": len(np.unique(image_indices[mask])),
            "ignored": int(ignored[mask].sum()),
            **{
                key: round(float(np.quantile(sizes[mask], quantile))) if mask.any() else None
                for key, quantile in (("smallest", 0), ("median", 0.5), ("largest", 1))
            },
        }
    return statistics


def _hash_pixels(path: Path, intensity_range: IntensityRange | None) -> bytes:
    image = load_image(path, intensity_range=intensity_range)
    return hashlib.sha256(image.tobytes()).digest() + repr(image.size).encode()

"""Cityscapes instance masks. A pixel is class id × 1000 + instance number, or the class id in a group."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from lpld.config.dataset import Groups
from lpld.data.annotation import Annotation, Box, LabelIndex
from lpld.data.classes import CITYSCAPES_CLASSES
from lpld.data.images import open_image
from lpld.data.paths import normalize_name
from lpld.utils.errors import LpldError
from lpld.utils.files import get_cache_directory, write_json

CLASS_NAMES = dict(zip((24, 25, 26, 27, 28, 31, 32, 33), CITYSCAPES_CLASSES, strict=True))
MASK_SUFFIX = "_gtfine_instanceids.png"
FOG_LEVEL = re.compile(r"_foggy_beta_(\d+\.\d+)", re.IGNORECASE)

MaskScan = tuple[list[int], list[list[int]]]  # width and height; then id, x1, y1, x2, y2 of each instance


def index_masks(images: Iterable[Path], files: Iterable[Path], groups: Groups) -> LabelIndex | None:
    """Pair clear and foggy images with their scene's mask. The blank masks of the test set are ignored."""
    masks = {
        normalize_name(file.name).removesuffix(MASK_SUFFIX): file
        for file in files
        if file.name.lower().endswith(MASK_SUFFIX) and file.parts[-4:-2] != ("gtFine", "test")
    }
    if not masks:
        return None
    scenes = {image: normalize_name(image.stem).partition("_leftimg8bit")[0] for image in images}
    entries = {image: masks[scene] for image, scene in scenes.items() if scene in masks}
    return LabelIndex("Cityscapes", entries, partial(read_mask, groups=groups), CITYSCAPES_CLASSES)


def get_fog_level(image: Path) -> str | None:
    match = FOG_LEVEL.search(image.name)
    return match[1] if match else None


def filter_by_fog_level(images: Sequence[Path], level: str) -> list[Path]:
    selected = [image for image in images if level == "all" or get_fog_level(image) in (None, level)]
    if images and not selected:
        raise LpldError(
            f"{images[0].parent}: has no images at fog level {level}. "
            f"Set dataset.fog={get_fog_level(images[0])}, or download the full Foggy Cityscapes archive."
        )
    return selected


def read_mask(path: Path, groups: Groups) -> Annotation:
    (width, height), instances = _scan_mask_cached(path)
    boxes, notes = [], []
    for instance_id, x1, y1, x2, y2 in instances:
        is_group = instance_id < 1000
        name = CLASS_NAMES.get(instance_id if is_group else instance_id // 1000)
        if name is None:
            notes.append("caravans and trailers, skipped")
        elif is_group and groups == "skip":
            notes.append("groups of objects, skipped")
        else:
            boxes.append(Box(name, x1, y1, x2, y2, crowd=is_group and groups == "crowd"))
    return Annotation(boxes, (width, height), notes=notes)


def _scan_mask_cached(path: Path) -> MaskScan:
    with open_image(path) as mask:
        status = path.stat()
        cache_key = repr((path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        digest = hashlib.sha256(cache_key.encode()).hexdigest()[:32]
        cache_path = get_cache_directory("masks") / f"{digest}.json"
        with suppress(OSError, ValueError, TypeError):  # a cache miss or a corrupt entry
            size, instances = json.loads(cache_path.read_bytes())
            return size, instances
        if not mask.mode.startswith("I"):
            raise ValueError("an instance mask has 16 bits per pixel, so this one was converted")
        scan = list(mask.size), _find_instances(np.asarray(mask))
    write_json(cache_path, scan)
    return scan


def _find_instances(mask: np.ndarray) -> list[list[int]]:
    rows, columns = np.nonzero(mask >= min(CLASS_NAMES))
    ids = mask[rows, columns]
    instances = []
    for instance_id in np.unique(ids):
        is_instance = ids == instance_id
        xs = columns[is_instance]
        ys = rows[is_instance]  # sorted
        instances.append([int(value) for value in (instance_id, xs.min(), ys[0], xs.max() + 1, ys[-1] + 1)])
    return instances

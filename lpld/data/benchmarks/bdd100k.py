"""BDD100K, with the detection labels of 2020 or else the original labels of 2018."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from lpld.data.annotation import Document, LabelIndex, Subset
from lpld.data.benchmarks import archives
from lpld.data.benchmarks.locator import DatasetLocator
from lpld.data.discovery.documents import index_documents
from lpld.data.discovery.files import list_files
from lpld.data.discovery.references import ImageIndex
from lpld.data.domain import Domain
from lpld.data.formats.json_files import read_json_labels
from lpld.data.images import find_images
from lpld.data.paths import normalize_name
from lpld.utils.console import track_progress
from lpld.utils.errors import LpldError

SPLITS = ("train", "val")
SPLIT_SIZES = {"daytime": {"train": 36_728, "val": 5_258}, "all": {"train": 70_000, "val": 10_000}}
CITYSCAPES_NAMES = {"pedestrian": "person", "motor": "motorcycle", "bike": "bicycle"}
IMAGE_PATHS = ("images/100k", "100k")
LABEL_RELEASES = {  # by the path of a split's file, or of its directory of per-image files
    "labels/det_20/det_{}.json": "2020",
    "det_{}.json": "2020",
    "labels/bdd100k_labels_images_{}.json": "2018",
    "bdd100k_labels_images_{}.json": "2018",
    "labels/100k/{}": "2018",
    "100k/{}": "2018",
}


def open_bdd100k(locator: DatasetLocator) -> Domain:
    directory = locator.require_directory(archives.BDD100K, _find_image_directory)
    image_directory = _find_image_directory(directory)
    assert image_directory is not None
    label_paths, release = _find_label_paths(locator, directory)
    time_of_day = locator.config.time_of_day

    @cache
    def read_document(split: str) -> Document | None:
        if split not in label_paths:
            return None
        files = [file for file in list_files(label_paths[split]) if file.suffix.lower() == ".json"]
        documents = filter(None, map(read_json_labels, track_progress(files, "Reading labels", len(files))))
        frames = [
            frame
            for document in documents
            for frame in document.frames
            if time_of_day in ("all", frame.time_of_day)
        ]
        return Document(label_paths[split], "BDD100K", frames)

    def list_images(split: str) -> list[Path]:
        images = find_images(image_directory / split)
        if time_of_day == "all":
            return images
        if (document := read_document(split)) is None:
            raise LpldError(
                f"{directory}: the {split} labels, which give each image's time of day, are missing. "
                f"{archives.BDD100K.advice}\nOr set dataset.time_of_day=all."
            )
        return list(index_documents([document], ImageIndex(images)).entries)

    def find_labels(subset: Subset) -> LabelIndex | None:
        document = read_document(subset.name)
        return index_documents([document], ImageIndex(subset.images)) if document else None

    sizes = SPLIT_SIZES.get(time_of_day, {})
    subsets = [Subset(split, partial(list_images, split), sizes.get(split)) for split in SPLITS]
    domain = locator.create_domain(
        directory, archives.BDD100K, subsets, find_labels, time_of_day=time_of_day, label_release=release
    )
    # dataset.class_map applies to the result of CITYSCAPES_NAMES.
    user_map = {normalize_name(name): new_name for name, new_name in domain.class_map.items()}
    class_map = {name: user_map.get(new_name, new_name) for name, new_name in CITYSCAPES_NAMES.items()}
    return replace(domain, class_map=class_map | user_map)


def _find_image_directory(directory: Path) -> Path | None:
    candidates = (directory / relative_path for relative_path in IMAGE_PATHS)
    return next((path for path in candidates if any(path.glob("val/*.jpg"))), None)


def _find_label_paths(locator: DatasetLocator, image_directory: Path) -> tuple[dict[str, Path], str]:
    """Return the label path of each split that has one, and the year of their release."""
    for pattern, release in LABEL_RELEASES.items():
        if directory := locator.search_labels(image_directory, partial(_list_label_paths, pattern)):
            return _list_label_paths(pattern, directory), release
    return {}, "none"


def _list_label_paths(pattern: str, directory: Path) -> dict[str, Path]:
    paths = {split: directory / pattern.format(split) for split in SPLITS}
    return {split: path for split, path in paths.items() if path.is_file() or any(path.glob("*.json"))}

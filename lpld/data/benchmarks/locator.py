"""Locates the images and labels of one side of a benchmark below `data_root`."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lpld.config.dataset import DatasetConfig, Side
from lpld.data.annotation import LabelIndex, Subset
from lpld.data.benchmarks.archives import DatasetArchives
from lpld.data.discovery.files import list_directory, list_files
from lpld.data.discovery.image_lists import read_image_lists
from lpld.data.domain import Domain
from lpld.data.formats.voc import read_voc
from lpld.data.images import find_images
from lpld.data.paths import normalize_name
from lpld.utils.errors import LpldError

Predicate = Callable[[Path], object]

MAX_SEARCH_DEPTH = 3  # archive tools add a directory level or two
UNSEARCHED_DIRECTORIES = frozenset(  # large, and never above a dataset
    {"jpegimages", "annotations", "images", "labels", "training", "testing", "train", "val", "test"}
)


@dataclass(frozen=True)
class DatasetLocator:
    config: DatasetConfig
    side: Side
    root: Path  # dataset.source or dataset.target if it is set, or else data_root
    data_root: Path | None
    classes: Sequence[str]

    def find_directory(self, predicate: Predicate) -> Path | None:
        return _find_topmost_directory(self.root, predicate, f"dataset.{self.side}")

    def require_directory(self, archives: DatasetArchives, predicate: Predicate) -> Path:
        if directory := self.find_directory(predicate):
            return directory
        raise LpldError(
            f"{self.root}: {archives.title} is not there. {archives.advice}\n"
            f"Set data_root=DIR or LPLD_DATA; dataset.{self.side}=DIR overrides both."
        )

    def is_named(self, directory: Path, word: str) -> bool:
        """Whether the path of `directory` below the root contains `word`, or the user chose `directory`."""
        is_chosen = directory == self.config.get_path(self.side)
        return is_chosen or word in normalize_name(str(directory.relative_to(self.root)))

    def search_labels(self, image_directory: Path, predicate: Predicate) -> Path | None:
        """Labels come in a separate archive, which may be unpacked beside the images or elsewhere."""
        explicit_labels = self.config.get_labels(self.side)
        roots = [explicit_labels] if explicit_labels else [image_directory, self.root, self.data_root]
        for root in dict.fromkeys(filter(None, roots)):
            if directory := _find_topmost_directory(root, predicate, f"dataset.{self.side}_labels"):
                return directory
        return None

    def find_label_directory(self, image_directory: Path, relative_path: str) -> Path:
        """The result need not exist."""
        if parent := self.search_labels(image_directory, lambda path: (path / relative_path).is_dir()):
            return parent / relative_path
        return self.config.get_labels(self.side) or image_directory / relative_path

    def index_voc_labels(self, subset: Subset) -> LabelIndex:
        image_directories = {image.parent for image in subset.images}
        directories = sorted({directory.parent / "Annotations" for directory in image_directories})
        if explicit_labels := self.config.get_labels(self.side):
            directories = [explicit_labels]
        return LabelIndex("VOC", pair_by_stem(subset.images, directories, ".xml"), read_voc)

    def create_domain(
        self,
        directory: Path,
        label_archives: DatasetArchives,
        subsets: Sequence[Subset],
        find_labels: Callable[[Subset], LabelIndex | None],
        **options: str,
    ) -> Domain:
        """The first of `subsets` is the training split, and the last is the test split."""
        return Domain(
            root=directory,
            layout="official",
            train_subset=subsets[0],
            test_candidates=subsets[-1:],
            find_labels=find_labels,
            label_advice=label_archives.advice,
            class_map=self.config.class_map,
            scored_classes=self.classes,
            options={**options},
        )


def get_voc_list_path(directory: Path, name: str) -> Path:
    return directory / "ImageSets" / "Main" / f"{name}.txt"


def list_voc_images(directories: Sequence[Path], *list_names: str) -> list[Path]:
    images = []
    for directory in directories:
        list_paths = [get_voc_list_path(directory, name) for name in list_names]
        images += read_image_lists(list_paths, find_images(directory / "JPEGImages"))
    return images


def pair_by_stem(images: Iterable[Path], directories: Iterable[Path], suffix: str) -> dict[Path, Path]:
    files = (file for directory in directories if directory.exists() for file in list_files(directory))
    by_stem = {normalize_name(file.stem): file for file in files if file.suffix.lower() == suffix}
    return {image: by_stem[stem] for image in images if (stem := normalize_name(image.stem)) in by_stem}


def _find_topmost_directory(root: Path, predicate: Predicate, config_key: str) -> Path | None:
    level = [root] if root.is_dir() else []
    for _ in range(MAX_SEARCH_DEPTH + 1):
        matches = list(
            {directory.resolve(): directory for directory in level if predicate(directory)}.values()
        )
        if len(matches) > 1:
            raise LpldError(
                f"Both {matches[0]} and {matches[1]} could be meant. Choose with {config_key}=DIR."
            )
        if matches:
            return matches[0]
        level = [
            Path(entry)
            for directory in level
            if directory == root or directory.name.lower() not in UNSEARCHED_DIRECTORIES
            for entry in list_directory(directory)
            if entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)
        ]
    return None

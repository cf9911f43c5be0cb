"""Assigns the images of a directory to splits. Per-image label files are never opened for this."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lpld.data.annotation import Subset
from lpld.data.discovery.dataset_yaml import DatasetYaml, find_dataset_yaml, read_dataset_yaml
from lpld.data.discovery.documents import DocumentFinder, index_documents
from lpld.data.discovery.files import list_files
from lpld.data.discovery.image_lists import is_prose, is_voc_list, lists_known_images, read_image_lists
from lpld.data.discovery.references import ImageIndex
from lpld.data.discovery.roles import (
    ROLES,
    find_directory_role,
    find_role_word,
    normalize_split_name,
    remove_role_words,
)
from lpld.data.images import select_images
from lpld.data.paths import get_relative_parts
from lpld.data.text import read_yaml
from lpld.utils.errors import LpldError, capture_error

SPLIT_DIRECTORIES = "split directories"
MAX_LIST_DEPTH = 2


@dataclass(frozen=True)
class Layout:
    name: str  # what defines the splits, for the protocol
    subsets: dict[str, Subset]
    notes: list[str] = field(default_factory=list)
    dataset_yaml: Path | None = None


def find_declared_layout(
    root: Path, files: Sequence[Path], images: Sequence[Path]
) -> tuple[Layout | None, list[str]]:
    """Return the splits that VOC lists, a dataset YAML or other image lists declare, in that order.

    The second value has notes on a dataset YAML that could not be used.
    """
    text_files = [file for file in files if file.name.lower().endswith(".txt")]
    voc_lists = [
        file
        for file in text_files
        if is_voc_list(file) and not find_directory_role(get_relative_parts(file, root)[:-1])
    ]
    if voc_lists:
        min_depth = min(len(file.parts) for file in voc_lists)
        names = {file: normalize_split_name(file.stem) for file in voc_lists if len(file.parts) == min_depth}
        return Layout("VOC lists", _create_list_subsets(names, images)), []

    notes = []
    if path := find_dataset_yaml(files, root):
        if isinstance(error := capture_error(read_yaml, path), LpldError):
            notes = [f"splits not read: {error}"]
        else:
            dataset = read_dataset_yaml(path, is_named=False)
            if layout := create_yaml_layout(dataset, images, is_named=False):
                return layout, []
            notes = dataset.notes
    names = _find_image_lists(root, text_files, ImageIndex(images))
    return Layout("image lists", _create_list_subsets(names, images)) if names else None, notes


def create_yaml_layout(dataset: DatasetYaml, images: Sequence[Path], is_named: bool) -> Layout | None:
    subsets = {}
    for role, locations in dataset.locations.items():
        split_images: list[Path] = []
        for location in locations:
            if location.is_dir():
                split_images += select_images(list_files(location), location).images
            else:
                split_images += read_image_lists([location], images, [dataset.root] if is_named else [])
        if split_images:
            subsets[role] = Subset(role, split_images.copy)
    return Layout(dataset.path.name, subsets, dataset.notes, dataset.path) if subsets else None


def infer_layout(root: Path, images: Sequence[Path], documents: DocumentFinder) -> Layout:
    """Return the splits that the names of directories or of label files imply, or else one split."""
    return (
        _infer_from_directories(root, images)
        or _infer_from_documents(images, documents)
        or Layout("one directory", {"all": Subset("all", lambda: images)})
    )


def choose_splits(
    subsets: Mapping[str, Subset], requested: tuple[str, str] | None, side: str, root: Path
) -> tuple[Subset, list[Subset]]:
    """Return the training split, and the candidates for the test split in order of preference."""
    if requested is None and f"train_{side[0]}" in subsets:  # Cityscapes converted to VOC
        requested = f"train_{side[0]}", f"test_{side[0]}"
    if requested:
        train_name, test_name = map(normalize_split_name, requested)
        if train_name in subsets and test_name in subsets:
            return subsets[train_name], [subsets[test_name]]
    train_order = ("trainval", "train") if "test" in subsets else ("train", "trainval")
    train_names = [name for name in (*train_order, "val", "test", "default", "all") if name in subsets]
    if requested or (not train_names and len(subsets) > 1):
        raise LpldError(
            f"{root}: its splits are {', '.join(subsets)}. Name the training split and the test split: "
            f"dataset.{side}_splits=[TRAIN,TEST]."
        )
    train = subsets[(train_names or list(subsets))[0]]
    return train, [subsets[name] for name in ("test", "val") if name in subsets] or [train]


def _find_image_lists(root: Path, text_files: Sequence[Path], index: ImageIndex) -> dict[Path, str]:
    """Return the split of each list: `train.txt`, or else names like `person_train.txt` for two splits."""
    roles = {}
    for file in text_files:
        if len(file.parts) - len(root.parts) <= MAX_LIST_DEPTH and not index.find_by_label_file(file):
            roles[file] = find_role_word([file.stem])
    plain_lists = {
        file: role
        for file, role in roles.items()
        if role and file.stem.lower() in ROLES and not is_prose(file, index)
    }
    if plain_lists:
        return plain_lists
    prefixed_lists = {file: role for file, role in roles.items() if role and lists_known_images(file, index)}
    return prefixed_lists if len(set(prefixed_lists.values())) > 1 else {}


def _create_list_subsets(names: Mapping[Path, str], images: Sequence[Path]) -> dict[str, Subset]:
    by_name = defaultdict(list)
    for file, name in names.items():
        by_name[name].append(file)
    return {name: Subset(name, partial(read_image_lists, files, images)) for name, files in by_name.items()}


def _infer_from_directories(root: Path, images: Sequence[Path]) -> Layout | None:
    by_directory = defaultdict(list)
    for image in images:
        by_directory[get_relative_parts(image, root)[:-1]].append(image)
    roles = {directory: find_directory_role(directory) for directory in by_directory}
    if len(set(roles.values()) - {None}) < 2:
        roles = _find_prefixed_roles(list(by_directory))
    by_role: dict[str, list[Path]] = defaultdict(list)
    for directory, role in roles.items():
        if role:
            by_role[role] += by_directory[directory]
    if len(by_role) < 2:  # a single `train` directory may hold pictures of trains
        return None
    notes = []
    if unassigned_count := len(images) - sum(map(len, by_role.values())):
        notes.append(f"images outside the split directories, skipped: {unassigned_count:,}")
    return Layout(
        SPLIT_DIRECTORIES, {role: Subset(role, paths.copy) for role, paths in by_role.items()}, notes
    )


def _find_prefixed_roles(directories: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], str | None]:
    """Find names that differ only in a split name, like `thermal_train` and `thermal_val`."""
    by_pattern: dict[tuple[str, ...], dict[tuple[str, ...], str | None]] = defaultdict(dict)
    for directory in directories:
        if part := next((part for part in directory if find_role_word([part])), None):
            by_pattern[remove_role_words(part)][directory] = find_role_word([part])
    roles: dict[tuple[str, ...], str | None] = {}
    for pattern_roles in by_pattern.values():
        if len(set(pattern_roles.values())) > 1:
            roles |= pattern_roles
    all_roles = {
        directory: role for pattern_roles in by_pattern.values() for directory, role in pattern_roles.items()
    }
    # Unlike `train` and `test`, `val` has no other meaning, so `day_train` and `night_val` are splits too.
    return roles or (all_roles if "val" in all_roles.values() else {})


def _infer_from_documents(images: Sequence[Path], documents: DocumentFinder) -> Layout | None:
    """Use files like `instances_train.json`. A split with an unreadable file gets the remaining images."""
    by_role = defaultdict(list)
    for path in documents.list_candidates():
        if (role := find_role_word([path.stem])) and not documents.index.find_by_label_file(path):
            by_role[role].append(path)
    if len(by_role) < 2:
        return None
    split_images: dict[str, list[Path]] = {}
    errors = {}
    for role, paths in by_role.items():
        try:
            if role_documents := documents.read_preferred(paths):
                split_images[role] = list(index_documents(role_documents, documents.index).entries)
        except LpldError as error:
            errors[role] = error
    if not split_images or len(split_images) + len(errors) < 2:
        return None
    assigned = {image for paths in split_images.values() for image in paths}
    remaining = [image for image in images if image not in assigned]
    notes = []
    for role, cause in errors.items():
        if remaining:
            split_images[role] = remaining
        notes.append(f"the {role} split is taken to be the images of no other split, because of {cause}")
    return Layout(
        "label files", {role: Subset(role, paths.copy) for role, paths in split_images.items()}, notes
    )

"""Pairs per-image label files with their images."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from lpld.data.discovery.references import ImageIndex
from lpld.data.discovery.roles import find_role_word, roles_conflict
from lpld.data.paths import get_relative_parts, normalize_name
from lpld.utils.errors import LpldError

Key = tuple[tuple[str, ...], str]  # the normalized directories and stem

# Removing these words gives `images/train` and `labels/train` the same key.
CONTENT_WORD = re.compile(r"(?<![a-z])((jpeg)?images?|labels?|annotations?)(?![a-z])")
NON_LABEL_PREFIXES = ("classes", "labels", "readme", "license", "licence", "source", "train", "val", "test")


class Pairing(NamedTuple):
    entries: dict[Path, Path]  # from image to label file
    orphan_labels: list[Path]


def pair_label_files(
    files: Sequence[Path], label_root: Path, index: ImageIndex, image_root: Path, by_name: bool = True
) -> Pairing:
    """Give each image the file in the parallel directory, or with `by_name` else any file with its name."""
    by_key: dict[Key, list[Path]] = defaultdict(list)
    orphan_labels = []
    for file in files:
        if namesakes := index.find_by_label_file(file):
            by_key[_get_key(file, label_root, namesakes[0].stem)].append(file)
        elif not file.stem.lower().startswith(NON_LABEL_PREFIXES) and not find_role_word([file.stem]):
            orphan_labels.append(file)

    entries: dict[Path, Path] = {}
    unpaired: dict[Path, Key] = {}
    paired_keys = set()
    for image in index.images if by_key else ():
        key = _get_key(image, image_root, image.stem)
        if key in by_key and (label_file := _choose_file(image, by_key[key], index)):
            entries[image] = label_file
            paired_keys.add(key)
        else:
            unpaired[image] = key
    unclaimed = {key: key_files for key, key_files in by_key.items() if key not in paired_keys}
    if by_name:
        entries |= _pair_by_name(unpaired, unclaimed, index)
    if unclaimed:
        used = set(entries.values())
        orphan_labels += [file for key_files in unclaimed.values() for file in key_files if file not in used]
    return Pairing(entries, orphan_labels)


def _pair_by_name(
    unpaired: dict[Path, Key], unclaimed: dict[Key, list[Path]], index: ImageIndex
) -> dict[Path, Path]:
    unpaired_stems = {stem for _, stem in unpaired.values()}
    # A directory that repeats labelled images is a second label set, such as a backup or predictions.
    duplicate_directories = {directories for directories, stem in unclaimed if stem not in unpaired_stems}
    by_stem = defaultdict(list)
    for key in unclaimed:
        if key[0] not in duplicate_directories:
            by_stem[key[1]].append(key)

    entries = {}
    for image, (directories, stem) in unpaired.items():
        keys = [
            key
            for key in by_stem.get(stem, ())
            if not roles_conflict(_get_role(directories), _get_role(key[0]))
        ]
        files = [file for key in keys for file in unclaimed[key]]
        if label_file := _choose_file(image, files, index):
            entries[image] = label_file
    claim_counts = Counter(
        label_file for label_file, _ in {(file, unpaired[image]) for image, file in entries.items()}
    )
    for image, label_file in entries.items():
        if claim_counts[label_file] > 1:
            raise _create_ambiguity_error(image, label_file)
    return entries


def _choose_file(image: Path, files: Sequence[Path], index: ImageIndex) -> Path | None:
    namesakes = index.find_by_stem(image.stem)
    if len(files) == len(namesakes) == 1:
        return files[0]
    other_names = {other.name for other in namesakes} - {image.name}
    files = [file for file in files if file.stem not in other_names]  # a.png.xml does not label a.jpg
    if len(files) > 1:  # names that differ only in letter case
        files = [file for file in files if file.stem in (image.stem, image.name)] or files
    if len(files) > 1:
        raise _create_ambiguity_error(image, files[-1])
    return files[0] if files else None


def _create_ambiguity_error(image: Path, label_file: Path) -> LpldError:
    return LpldError(
        f"{image}: several images or label files have this name, so it is unclear whether "
        f"{label_file} belongs to it. Give the labels the same subdirectories as the images."
    )


def _get_key(file: Path, root: Path, stem: str) -> Key:
    return _normalize_directories(get_relative_parts(file, root)[:-1]), normalize_name(stem)


@lru_cache(1024)
def _normalize_directories(directories: tuple[str, ...]) -> tuple[str, ...]:
    names = (CONTENT_WORD.sub("", normalize_name(directory)).strip(" _-") for directory in directories)
    return tuple(filter(None, names))


@lru_cache(1024)
def _get_role(directories: tuple[str, ...]) -> str | None:
    return find_role_word(directories)

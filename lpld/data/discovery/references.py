"""Resolves the image names and paths that lists and label files contain."""

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath

from lpld.data.discovery.roles import find_directory_role, roles_conflict
from lpld.data.images import IMAGE_SUFFIXES
from lpld.data.paths import count_common_prefix, normalize_name

# Label Studio puts a hash before the name of an uploaded file, and removes its special characters.
UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}(?:-|__)(.+)")
UPLOAD_UNSAFE_CHARACTERS = re.compile(r"[^-\w.]")


class ImageIndex:
    """Finds images by an id, a file name, or a path that may have been written on another machine."""

    def __init__(self, images: Sequence[Path]) -> None:
        self.images = images

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        by_stem = defaultdict(list)
        for image in self.images:
            by_stem[normalize_name(image.stem)].append(image)
        return by_stem

    @cached_property
    def _by_uploaded_stem(self) -> dict[str, list[Path]]:
        by_stem: dict[str, list[Path]] = defaultdict(list)
        for stem, images in self._by_stem.items():
            by_stem[UPLOAD_UNSAFE_CHARACTERS.sub("", stem.replace(" ", "_"))] += images
        return by_stem

    @cached_property
    def _directory_suffixes(self) -> set[tuple[str, ...]]:
        """Every trailing part of an image directory's path."""
        directories = [
            tuple(map(normalize_name, parts)) for parts in {image.parts[:-1] for image in self.images}
        ]
        return {directory[start:] for directory in directories for start in range(len(directory))}

    def find_by_stem(self, stem: str) -> list[Path]:
        stem = normalize_name(stem)
        if images := self._by_stem.get(stem):
            return images
        match = UPLOAD_PREFIX.fullmatch(stem)
        return self._by_uploaded_stem.get(match[1], []) if match else []

    def find_by_label_file(self, file: Path) -> list[Path]:
        """Return the images that a per-image label file such as `a.xml` or `a.jpg.xml` is named after."""
        file_stem = file.stem
        if images := self.find_by_stem(file_stem):
            return images
        stem, dot, suffix = file_stem.rpartition(".")
        return self.find_by_stem(stem) if f"{dot}{suffix.lower()}" in IMAGE_SUFFIXES else []

    def resolve(self, reference: str, base: Path, preferred: Container[Path] = ()) -> Path | None:
        """Return the image that `reference` matches best, or None. `base` is the referring file's directory.

        Raises:
            ValueError: Two images match equally well.
        """
        *directories, name = reference.replace("\\", "/").split("/")
        candidates = self.find_by_stem(name) or self.find_by_stem(name.rpartition(".")[0])
        if directories:
            candidates = [
                image for image in candidates if not self._contradicts(reference, directories, image)
            ]
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        scores = {image: score_match(reference, base, image, image in preferred) for image in candidates}
        best, second = sorted(candidates, key=scores.__getitem__, reverse=True)[:2]
        if scores[best] == scores[second]:
            raise ValueError(f"{reference!r} could mean {best} or {second}")
        return best

    def _contradicts(self, reference: str, directories: Sequence[str], image: Path) -> bool:
        """Whether a relative `reference` names another directory of the dataset than that of `image`."""
        if image.parts[-1 - len(directories) : -1] == tuple(directories):
            return False
        if PureWindowsPath(reference).anchor or "://" in reference:
            return False
        written = tuple(map(normalize_name, directories))
        actual = tuple(map(normalize_name, image.parts[:-1]))
        if roles_conflict(
            find_directory_role(written[::-1]), find_directory_role(actual[::-1][: len(written)])
        ):
            return True
        # It does if a longer part of the written path matches another directory than matches this one.
        matching_count = count_common_prefix(written[::-1], actual[::-1])
        return matching_count < len(written) and written[-matching_count - 1 :] in self._directory_suffixes


def score_match(reference: str, base: Path, image: Path, is_preferred: bool = False) -> tuple[int, ...]:
    """Return a sort key that is greater for a better match of `reference` and `image`."""
    *directories, name = reference.replace("\\", "/").split("/")
    written = tuple(map(normalize_name, reversed(directories)))
    actual = tuple(map(normalize_name, reversed(image.parts[:-1])))
    return (
        image.parent == base.joinpath(*directories),
        count_common_prefix(written, actual),
        is_preferred,
        count_common_prefix(base.parts, image.parts),
        normalize_name(image.name) == normalize_name(name),
        image.name == name,
    )

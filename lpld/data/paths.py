"""Comparison of file names and paths."""

import re
import unicodedata
from pathlib import Path


def normalize_name(name: str) -> str:
    """Return `name` without differences in letter case, Unicode normal form or no-break spaces."""
    if name.isascii():
        return name.lower()
    return unicodedata.normalize("NFC", name).casefold().replace("\xa0", " ")


def split_words(name: str) -> list[str]:
    """Split `AnnotationsVisualization` or `images_train2017` into lower-case words, dropping digits."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def get_relative_parts(path: Path, root: Path) -> tuple[str, ...]:
    """`path.relative_to(root).parts`, several times faster. A path outside `root` keeps all its parts."""
    depth = len(root.parts)
    return path.parts[depth:] if path.parts[:depth] == root.parts else path.parts


def count_common_prefix(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    for index, (first_part, second_part) in enumerate(zip(first, second, strict=False)):
        if first_part != second_part:
            return index
    return min(len(first), len(second))

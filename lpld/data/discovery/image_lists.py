"""Text files that list the images of a split, as in Pascal VOC and Darknet."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from lpld.data.discovery.references import ImageIndex
from lpld.data.images import IMAGE_SUFFIXES
from lpld.data.text import create_parse_error, read_head, read_lines

SAMPLED_LINES = 20
PATH_PREFIX = re.compile(r".*[/\\]")


def is_voc_list(file: Path) -> bool:
    return [part.lower() for part in file.parts[-3:-1]] == ["imagesets", "main"]


def read_image_lists(
    list_files: Sequence[Path], images: Sequence[Path], literal_bases: Sequence[Path] = ()
) -> list[Path]:
    """Return the images that the lists name by id or path, with or without a suffix or further columns.

    Args:
        images: The candidates. Those below a list's dataset directory take precedence.
        literal_bases: If given, a line that is a valid path from the list's directory or from one of these
            is taken literally, even if it is not among `images`.
    """
    listed = []
    for path in list_files:
        base = path.parents[2] if is_voc_list(path) else path.parent
        images_below_base = [image for image in images if image.parts[: len(base.parts)] == base.parts]
        index = ImageIndex(images_below_base or images)
        for line, text in read_lines(path):
            image = _find_literal_path(text, [base, *literal_bases]) if literal_bases else None
            try:
                image = image or _resolve_line(text, base, index)
            except ValueError as error:
                raise create_parse_error(
                    path, line, str(error), "Write its directory and suffix too."
                ) from error
            if image := image or _find_literal_path(text, [base]):
                listed.append(image)
            elif not text.startswith("#"):
                cause = f"there is no image for {text!r:.200} in {base}"
                raise create_parse_error(path, line, cause, "Add the image, or remove the line.")
    return listed


def lists_known_images(path: Path, index: ImageIndex) -> bool:
    """Whether most of the first lines of `path` name an image of `index`."""
    lines = _read_first_lines(path)
    names = [PATH_PREFIX.sub("", _get_first_column(text)) for text in lines]
    known_count = sum(
        bool(index.find_by_stem(name) or index.find_by_stem(name.rpartition(".")[0])) for name in names
    )
    return known_count > len(lines) / 2


def is_prose(path: Path, index: ImageIndex) -> bool:
    """Whether `path` holds sentences, and is therefore not a list of images."""
    lines = _read_first_lines(path)
    has_suffix = any(suffix in text.lower() for text in lines for suffix in IMAGE_SUFFIXES)
    has_sentence = any(len(text.split()) > 2 and not index.find_by_stem(text) for text in lines)
    return has_sentence and not has_suffix and not lists_known_images(path, index)


def _read_first_lines(path: Path) -> list[str]:
    lines = map(str.strip, read_head(path).splitlines())
    return [text for text in lines if text and not text.startswith("#")][:SAMPLED_LINES]


def _get_first_column(text: str) -> str:
    return re.split(r"[\s,;]", text, maxsplit=1)[0]


def _resolve_line(text: str, base: Path, index: ImageIndex) -> Path | None:
    without_last_column = text.rsplit(None, 1)[0]
    if without_last_column.lower().endswith(tuple(IMAGE_SUFFIXES)):
        return index.resolve(without_last_column, base)
    return (
        index.resolve(text, base)
        or index.resolve(without_last_column, base)
        or index.resolve(_get_first_column(text), base)
    )


def _find_literal_path(text: str, bases: Sequence[Path]) -> Path | None:
    for base in bases:
        path = Path(os.path.normpath(base / text.replace("\\", "/")))
        if path.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(path):  # noqa: PTH113  # never raises
            return path
    return None

"""Identifies per-image label files by their content. One sample identifies a directory's format."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from json import JSONDecodeError
from pathlib import Path

from lpld.data.annotation import Annotation, UnusableLabelsError, create_unsupported_format_error
from lpld.data.discovery.documents import DocumentFinder, create_unmatched_name_error, has_label_name
from lpld.data.formats.json_files import read_json_labels
from lpld.data.formats.text_rows import BLANK, detect_text_format
from lpld.data.formats.xml_files import read_root_tag
from lpld.data.paths import get_relative_parts
from lpld.data.text import read_head
from lpld.utils.errors import LpldError

NON_LABEL_DIRECTORIES = frozenset({"imagesets", "calib", "planes", "oxts"})
PER_IMAGE_FORMATS = {".xml": ("VOC",), ".txt": ("KITTI", "YOLO"), ".json": ("LabelMe", "BDD100K")}
MAX_ERRORS_PER_DIRECTORY = 20


@dataclass
class FileClassification:
    """The files with one suffix, sorted by what their directory holds."""

    by_format: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    undetermined: list[Path] = field(default_factory=list)  # blank, invalid or in an unsupported format
    other: list[Path] = field(default_factory=list)  # sidecar files and documents
    errors: dict[Path, LpldError] = field(default_factory=dict)


def classify_files(suffix: str, documents: DocumentFinder) -> FileClassification:
    by_directory = defaultdict(list)
    for file in documents.files:
        if file.name.lower().endswith(suffix):
            by_directory[get_relative_parts(file, documents.label_root)[:-1]].append(file)

    result = FileClassification()
    for directory, files in by_directory.items():
        if not NON_LABEL_DIRECTORIES.isdisjoint(map(str.lower, directory)):
            continue
        label_format, errors = _identify_directory(files, documents)
        if label_format in PER_IMAGE_FORMATS[suffix]:
            result.by_format[label_format] += files
            continue
        result.errors |= errors
        for file in files:
            is_undetermined = (errors or label_format == BLANK) and documents.index.find_by_label_file(file)
            (result.undetermined if is_undetermined else result.other).append(file)
    return result


def _identify_directory(
    files: Sequence[Path], documents: DocumentFinder
) -> tuple[str | None, dict[Path, LpldError]]:
    """Return the format of the first identifiable file that is named like an image, and earlier errors."""
    errors: dict[Path, LpldError] = {}
    formats = set()
    for file in filter(documents.index.find_by_label_file, files):
        try:
            label_format = detect_format(file, documents)
        except LpldError as error:
            errors[file] = error
            if len(errors) == MAX_ERRORS_PER_DIRECTORY:
                break
            continue
        if label_format not in (None, BLANK):
            return label_format, {}
        formats.add(label_format)
    return BLANK if formats == {BLANK} else None, errors


def detect_format(file: Path, documents: DocumentFinder) -> str | None:
    """Return the format of a file that is named like an image, or None if it is a sidecar file."""
    suffix = file.suffix.lower()
    if suffix == ".txt":
        label_format = detect_text_format(file)
        if label_format is None and _is_in_label_directory(file, documents):
            raise create_unsupported_format_error(file, "text without YOLO or KITTI rows")
        return label_format
    if suffix == ".xml" and read_root_tag(file) in ("annotation", None):  # the VOC reader reports invalid XML
        return "VOC"
    file_documents = documents.read_preferred([file])
    if not file_documents:
        return None
    return file_documents[0].format if len(file_documents[0].frames) == 1 else "document"


def _is_in_label_directory(file: Path, documents: DocumentFinder) -> bool:
    is_beside_image = any(image.parent == file.parent for image in documents.index.find_by_label_file(file))
    return not is_beside_image and has_label_name(file.parent, documents.label_root)


def read_json_annotation(path: Path) -> Annotation:
    document = read_json_labels(path)
    if document is None or len(document.frames) != 1:
        raise create_unsupported_format_error(path, "JSON that does not label exactly one image")
    return document.frames[0].annotation


def read_unless_sidecar(
    read: Callable[[Path], Annotation], documents: DocumentFinder, file: Path
) -> Annotation | None:
    """Return None for a sidecar file among label files, such as a caption or a GPS record."""
    try:
        return read(file)
    except LpldError as error:
        is_corrupt = isinstance(error.__cause__, JSONDecodeError) or read_head(file).lstrip()[:1].isdigit()
        if detect_format(file, documents) is None and not is_corrupt:
            return None
        raise


def find_unmatched_text_labels(files: Sequence[Path], documents: DocumentFinder) -> dict[Path, LpldError]:
    """Return errors for text files that hold boxes but are not named like an image."""
    errors: dict[Path, LpldError] = {}
    candidates = (file for file in files if has_label_name(file, documents.label_root))
    for file in islice(candidates, MAX_ERRORS_PER_DIRECTORY):
        try:
            if detect_text_format(file) not in (None, BLANK):
                errors[file] = create_unmatched_name_error(file, documents.index.images[0])
        except UnusableLabelsError as error:
            errors[file] = error
        except LpldError:
            continue  # unreadable, so there is no evidence that it holds labels
    return errors

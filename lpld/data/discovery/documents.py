"""Finds and reads documents: label files that name their images, like COCO JSON, CVAT XML and CSV."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from json import JSONDecodeError
from pathlib import Path

from lpld.data.annotation import (
    Annotation,
    Document,
    LabelIndex,
    UnusableLabelsError,
    create_unsupported_format_error,
)
from lpld.data.discovery.references import ImageIndex, score_match
from lpld.data.formats.csv_files import read_csv_labels
from lpld.data.formats.cvat import read_cvat
from lpld.data.formats.json_files import has_json_label_keys, read_json_labels
from lpld.data.formats.xml_files import read_root_tag
from lpld.data.paths import get_relative_parts, split_words
from lpld.data.text import create_parse_error, read_head
from lpld.utils.errors import LpldError, capture_error

DOCUMENT_SUFFIXES = (".json", ".xml", ".csv", ".tsv", ".jsonl", ".ndjson")
FORMAT_PRIORITY = ("COCO", "BDD100K", "LabelMe", "Label Studio", "CVAT", "CSV")
# COCO and BDD100K ship the files of other tasks beside these.
DETECTION_FILE_PREFIXES = ("instances_", "det_")
LABEL_WORDS = frozenset(
    {"label", "labels", "annotation", "annotations", "ann", "gt", "instances", "det", "coco"}
)
XML_BOX_TAG = re.compile(r"<(bndbox|bbox|box|bounding_?box|xmin)\b", re.IGNORECASE)


def has_label_name(path: Path, label_root: Path) -> bool:
    """Whether the name of the file or of a directory above it says that it holds labels."""
    parts = get_relative_parts(path, label_root)
    if not parts:
        return path.is_file()  # the user named this file
    return any(not LABEL_WORDS.isdisjoint(split_words(part)) for part in parts)


def create_unmatched_name_error(path: Path, image: Path) -> UnusableLabelsError:
    return UnusableLabelsError(
        f"{path}: no label file here is named like an image, such as {image.name}. "
        "Give each label file the name of its image, up to the suffix."
    )


class DocumentFinder:
    """Reads each of `files`, which are below `label_root`, at most once."""

    def __init__(self, label_root: Path, files: Sequence[Path], index: ImageIndex) -> None:
        self.label_root = label_root
        self.files = files
        self.index = index
        self._cache: dict[Path, Document | LpldError | None] = {}

    def list_candidates(self, suffixes: tuple[str, ...] = DOCUMENT_SUFFIXES) -> list[Path]:
        paths = [file for file in self.files if file.name.lower().endswith(suffixes)]
        json_paths = [path for path in paths if path.name.lower().endswith(".json")]
        if any(path.name.lower().startswith(DETECTION_FILE_PREFIXES) for path in json_paths):
            other_tasks = {
                path for path in json_paths if not path.name.lower().startswith(DETECTION_FILE_PREFIXES)
            }
            return [path for path in paths if path not in other_tasks]
        return paths

    def read_preferred(self, paths: Iterable[Path]) -> list[Document]:
        """Read `paths`, and return the documents of the first format in FORMAT_PRIORITY.

        Raises:
            UnusableLabelsError: There is no document, but there are labels in an unsupported format.
            LpldError: A label file is invalid.
        """
        by_format = defaultdict(list)
        unusable = None
        for path in paths:
            if path not in self._cache:
                self._cache[path] = capture_error(self._read_document, path)
            result = self._cache[path]
            if isinstance(result, UnusableLabelsError):
                unusable = unusable or result
            elif isinstance(result, LpldError):
                raise result
            elif result is not None:
                by_format[result.format].append(result)
        if unusable and not by_format:
            raise unusable
        return next((by_format[name] for name in FORMAT_PRIORITY if name in by_format), [])

    def _read_document(self, path: Path) -> Document | None:
        suffix = path.suffix.lower()
        if suffix == ".xml":
            return self._read_xml(path)
        if suffix in (".csv", ".tsv"):
            return read_csv_labels(path)
        if suffix != ".json":
            if has_json_label_keys(path):
                raise create_unsupported_format_error(path, "JSON Lines")
            return None
        try:
            return read_json_labels(path)
        except LpldError as error:
            is_syntax_error = isinstance(error.__cause__, JSONDecodeError | UnicodeError | RecursionError)
            if (
                is_syntax_error
                and not has_json_label_keys(path)
                and not has_label_name(path, self.label_root)
            ):
                return None  # a log in JSON Lines, for example
            raise

    def _read_xml(self, path: Path) -> Document | None:
        root_tag = read_root_tag(path)
        if root_tag == "annotations" or (root_tag is None and has_label_name(path, self.label_root)):
            return read_cvat(path)
        if root_tag == "annotation":
            raise create_unmatched_name_error(path, self.index.images[0])
        if XML_BOX_TAG.search(read_head(path)):
            raise create_unsupported_format_error(path, f"XML that starts with <{root_tag}>")
        return None


def index_documents(
    documents: Sequence[Document], index: ImageIndex, preferred: Container[Path] = ()
) -> LabelIndex:
    """Pair the frames of `documents`, which have one format, with the images of `index`.

    Args:
        preferred: The images to choose where a file name alone is ambiguous.
    """
    entries: dict[Path, Annotation] = {}
    references: dict[Path, tuple[str, Path]] = {}
    orphan_labels = []
    for document in documents:
        base = document.path.parent
        for file_name, annotation, _ in document.frames:
            try:
                image = index.resolve(file_name, base, preferred)
            except ValueError as error:
                remedy = "Write the directory in the file name too."
                raise create_parse_error(document.path, None, str(error), remedy) from error
            previous = references.get(image) if image else None
            if image is None or (previous and not _is_better_match(document, file_name, previous, image)):
                orphan_labels.append(Path(file_name))
                continue
            if previous:
                orphan_labels.append(Path(previous[0]))
            entries[image] = annotation
            references[image] = file_name, base
    if orphan_labels and not entries:
        raise UnusableLabelsError(
            f"{documents[0].path}: none of its images, such as {orphan_labels[0]}, is in the dataset. "
            "Give the images the names and directories that it lists."
        )

    category_ids: dict[str, int] = {}
    if len(documents) == 1:
        for name, category_id in zip(documents[0].classes, documents[0].category_ids, strict=False):
            category_ids.setdefault(name, category_id)
    else:  # ids are unique only within one file
        entries = {image: annotation._replace(image_id=None) for image, annotation in entries.items()}
    classes = tuple(dict.fromkeys(name for document in documents for name in document.classes))
    return LabelIndex(
        format=documents[0].format,
        entries=entries,
        read=lambda annotation: annotation,
        classes=classes or None,
        category_ids=tuple(category_ids.values()) or None,
        missing_is_empty=False,
        orphan_labels=orphan_labels,
    )


def _is_better_match(document: Document, file_name: str, previous: tuple[str, Path], image: Path) -> bool:
    """Decide between two references to `image`. The image of the weaker one is missing."""
    score = score_match(file_name, document.path.parent, image)
    previous_score = score_match(*previous, image)
    if score == previous_score:
        cause = f"{file_name!r} means {image}, which has labels already"
        remedy = (
            "Remove the duplicate, or choose one file with dataset.target_labels or dataset.source_labels."
        )
        raise create_parse_error(document.path, None, cause, remedy)
    return score > previous_score

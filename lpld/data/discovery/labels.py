"""Finds the labels of a split among a directory's files."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

from lpld.config.dataset import Groups
from lpld.data.annotation import Annotation, LabelIndex, Subset, UnusableLabelsError
from lpld.data.discovery.class_files import ClassFileFinder
from lpld.data.discovery.documents import DOCUMENT_SUFFIXES, DocumentFinder, index_documents
from lpld.data.discovery.files import list_directory
from lpld.data.discovery.image_labels import (
    PER_IMAGE_FORMATS,
    FileClassification,
    classify_files,
    find_unmatched_text_labels,
    read_json_annotation,
    read_unless_sidecar,
)
from lpld.data.discovery.pairing import Pairing, pair_label_files
from lpld.data.discovery.roles import find_role_word, roles_conflict
from lpld.data.formats.cityscapes import index_masks
from lpld.data.formats.kitti import read_kitti
from lpld.data.formats.voc import read_voc
from lpld.data.paths import get_relative_parts
from lpld.utils.errors import LpldError

READERS: dict[str, Callable[[Path], Annotation]] = {
    "VOC": read_voc,
    "KITTI": read_kitti,
    "LabelMe": read_json_annotation,
    "BDD100K": read_json_annotation,
}


class LabelFinder:
    """Tries the formats in a fixed order, and returns the first one that labels an image of the split."""

    def __init__(
        self,
        root: Path,
        documents: DocumentFinder,
        split_names: Collection[str],
        groups: Groups,
        dataset_yaml: Path | None,
    ) -> None:
        self.root = root
        self.documents = documents
        self.split_roles = {find_role_word([name]) for name in split_names} - {None}
        self.groups = groups
        self.dataset_yaml = dataset_yaml
        self._classifications: dict[str, FileClassification] = {}
        self._pairings: dict[tuple[str, str], Pairing] = {}

    def find_labels(self, subset: Subset) -> LabelIndex | None:
        """Return None if the split is unlabelled. Labels that cannot be used raise an LpldError instead."""
        if self._masks:
            return self._masks
        errors: dict[Path, LpldError] = {}
        labels_other_split = False
        for index in self._iterate_indexes(subset, errors):
            if any(image in index.entries for image in subset.images):
                return index
            labels_other_split = labels_other_split or bool(index.entries)

        for classification in self._classifications.values():
            errors = classification.errors | errors
        errors |= find_unmatched_text_labels(self._classify(".txt").other, self.documents)
        role = find_role_word([subset.name])
        for path, error in errors.items():
            file_role = self._get_role(path)  # a file of no split is ignored if the dataset has other labels
            if not roles_conflict(role, file_role) and (file_role or not labels_other_split):
                raise error
        return None

    def _iterate_indexes(self, subset: Subset, errors: dict[Path, LpldError]) -> Iterator[LabelIndex]:
        yield from self._index_image_labels(".xml", subset)
        yield from self._index_documents(".json", subset, errors)
        yield from self._index_image_labels(".txt", subset)
        yield from self._index_image_labels(".json", subset)
        for suffix in DOCUMENT_SUFFIXES[1:]:
            yield from self._index_documents(suffix, subset, errors)

    @cached_property
    def _masks(self) -> LabelIndex | None:
        return index_masks(self.documents.index.images, self.documents.files, self.groups)

    @cached_property
    def _class_files(self) -> ClassFileFinder:
        files = list(self.documents.files)
        label_root = self.documents.label_root
        if label_root != self.root:
            for directory in (self.root, label_root.parent):
                files += map(Path, list_directory(directory))
        return ClassFileFinder(files, self.dataset_yaml)

    def _classify(self, suffix: str) -> FileClassification:
        if suffix not in self._classifications:
            self._classifications[suffix] = classify_files(suffix, self.documents)
        return self._classifications[suffix]

    def _get_role(self, path: Path) -> str | None:
        """Return the split of the dataset that `path` is named after."""
        role = find_role_word(get_relative_parts(path, self.documents.label_root))
        is_split = role in self.split_roles or "trainval" in (role, *self.split_roles)
        return role if is_split else None

    def _index_documents(
        self, suffix: str, subset: Subset, errors: dict[Path, LpldError]
    ) -> Iterator[LabelIndex]:
        """Yield the labels in the documents named after the split, then in those named after no split."""
        paths = self.documents.list_candidates((suffix,))
        if suffix in PER_IMAGE_FORMATS:
            other_files = set(self._classify(suffix).other)
            paths = [path for path in paths if path in other_files]
        role = find_role_word([subset.name])
        roles = {path: self._get_role(path) if role else None for path in paths}
        split_paths = [path for path in paths if roles[path] and not roles_conflict(role, roles[path])]
        split_paths = [path for path in split_paths if roles[path] == role] or split_paths
        shared_paths = [path for path in paths if not roles[path]]
        for candidates, preferred in ((split_paths, subset.images), (shared_paths, ())):
            try:
                if documents := self.documents.read_preferred(candidates):
                    yield index_documents(documents, self.documents.index, set(preferred))
            except UnusableLabelsError as error:
                errors[candidates[0]] = error

    def _index_image_labels(self, suffix: str, subset: Subset) -> Iterator[LabelIndex]:
        for label_format in PER_IMAGE_FORMATS[suffix]:
            if label_format not in self._classify(suffix).by_format:
                continue
            entries, orphan_labels = self._pair_files(suffix, label_format)
            classes = None
            if label_format == "YOLO":
                read, classes = self._create_yolo_reader(
                    [entries[image] for image in subset.images if image in entries]
                )
            else:
                read = READERS[label_format]
            read_entry = partial(read_unless_sidecar, read, self.documents)
            yield LabelIndex(label_format, entries, read_entry, classes, orphan_labels=orphan_labels)

    def _pair_files(self, suffix: str, label_format: str) -> Pairing:
        """Files of undetermined format fill the gaps, so that an invalid file is reported, not ignored."""
        if (suffix, label_format) not in self._pairings:
            classification = self._classify(suffix)
            pair = partial(
                pair_label_files,
                label_root=self.documents.label_root,
                index=self.documents.index,
                image_root=self.root,
            )
            pairing = pair(classification.by_format[label_format])
            entries = pair(classification.undetermined, by_name=False).entries | pairing.entries
            self._pairings[suffix, label_format] = Pairing(entries, pairing.orphan_labels)
        return self._pairings[suffix, label_format]

    def _create_yolo_reader(
        self, files: Sequence[Path]
    ) -> tuple[Callable[[Path], Annotation], tuple[str, ...]]:
        """Each directory has a separate reader, because each may have its own class file."""
        by_directory = defaultdict(list)
        for file in files:
            by_directory[file.parts[:-1]].append(file)
        readers = {
            directory: self._class_files.create_reader(paths) for directory, paths in by_directory.items()
        }
        classes = tuple(dict.fromkeys(name for reader in readers.values() for name in reader.classes))
        return lambda file: readers[file.parts[:-1]].read(file), classes

"""A source or target domain: its training split, its test split, and how they were determined."""

import gc
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from lpld.data.annotation import Annotation, LabelIndex, Subset
from lpld.data.assembly import build_class_table, build_labelled_sample, get_sample_names
from lpld.data.diagnostics import Diagnostics
from lpld.data.headers import prefetch_headers
from lpld.data.images import ImageHeader
from lpld.data.sample import Sample, Split
from lpld.utils.console import track_progress
from lpld.utils.errors import LpldError

DataProtocol = dict[str, str | int | float | bool]

MAX_RELATIVE_COORDINATE = 1.01
UNLABELLED_NOTE = "images without labels, not scored and used only for adaptation"


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Parsing boxes allocates millions of small objects without cycles, so collection only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass
class Domain:
    root: Path
    layout: str  # what defines the splits
    train_subset: Subset
    test_candidates: Sequence[Subset]
    find_labels: Callable[[Subset], LabelIndex | None]
    label_advice: str  # the remedy for missing labels
    class_map: Mapping[str, str]
    scored_classes: Sequence[str] | None = None  # set for a benchmark, which also labels every image
    options: DataProtocol = field(default_factory=dict)
    notes: Sequence[str] = ()
    _headers: dict[Path, ImageHeader] = field(default_factory=dict, repr=False)
    _indexes: dict[str, LabelIndex | None] = field(default_factory=dict, repr=False)
    _unlabelled_test_subset: Subset | None = field(default=None, repr=False)

    def train_images(self) -> tuple[Path, ...]:
        """Return every image of the training split, with its header checked. Labels are not read."""
        with self._check_images(self.train_subset, Diagnostics()):
            return self.train_subset.images

    def train(self) -> Split:
        """Read the labelled images of the training split, for supervised training."""
        if self._get_label_index(self.train_subset) is None:
            raise LpldError(
                f"{self.root}: no labels were found for its {self.train_subset.name!r} images, and "
                f"supervised training needs them. {self.label_advice}"
            )
        split = self.read(self.train_subset, Diagnostics())
        if not _has_objects(split):
            raise LpldError(f"The {split.name} has no usable box to train on. `lpld check` shows why.")
        return split

    def test(self) -> Split:
        """Read the test split. Any problem with its labels raises an LpldError."""
        return self.read(self.test_subset, Diagnostics())

    def test_or_unlabelled(self) -> Split:
        """Read the test split, or after a label problem its images alone, with a note on the cause.

        `protocol` describes the split that this method returned, so call this first.
        """
        try:
            split = self.test()
            if split.labelled and not _has_objects(split):
                raise LpldError(f"The {split.name} has no usable box. `lpld check` shows why.")
            return split
        except LpldError as error:
            self._unlabelled_test_subset = next(filter(_has_images, self.test_candidates), self.train_subset)
            return self._read_without_labels(self._unlabelled_test_subset, error)

    def read_train_sample(self, images: Sequence[Path]) -> Split:
        """Read some images of the training split, with their labels only if there is no label problem."""
        subset = Subset(self.train_subset.name, lambda: images)
        try:
            index = self._get_label_index(self.train_subset)
            is_covered = index is not None and any(image in index.entries for image in images)
            return self._read_split(subset, lambda _: index if is_covered else None, Diagnostics())
        except LpldError as error:
            return self._read_without_labels(subset, error)

    @cached_property
    def test_subset(self) -> Subset:
        """The first candidate that has an object, because public test sets often have blank labels."""
        for subset in self.test_candidates if len(self.test_candidates) > 1 else ():
            if index := self._get_label_index(subset):
                annotations = (
                    index.read(index.entries[image]) for image in subset.images if image in index.entries
                )
                if any(annotation and annotation.boxes for annotation in annotations):
                    return subset
        return self.test_candidates[0]

    @property
    def protocol(self) -> DataProtocol:
        train = self.train_subset
        test = self._unlabelled_test_subset or self.test_subset
        index = None if self._unlabelled_test_subset else self._get_label_index(test)
        return {
            "layout": self.layout,
            "labels": index.format if index else "none",
            "train_split": train.name,
            "test_split": test.name,
            "test_is_train": train.images == test.images,
            "test_images_in_train": len(set(train.images) & set(test.images)),
            **self.options,
            **({"class_map": str(dict(self.class_map))} if self.class_map else {}),
        }

    def get_split_name(self, subset: Subset) -> str:
        return f"directory {self.root}" if subset.name == "all" else f"{subset.name} split of {self.root}"

    @pause_garbage_collection()
    def read(self, subset: Subset, diagnostics: Diagnostics, keep_unlabelled: bool = False) -> Split:
        """Read a split. Of a partly labelled one, only the labelled images unless `keep_unlabelled`."""
        return self._read_split(subset, self._get_label_index, diagnostics, keep_unlabelled)

    def _read_without_labels(self, subset: Subset, error: LpldError) -> Split:
        split = self._read_split(subset, lambda _: None, Diagnostics())
        return replace(split, notes=(*split.notes, f"labels not read, so nothing is scored: {error}"))

    def _read_split(
        self,
        subset: Subset,
        get_index: Callable[[Subset], LabelIndex | None],
        diagnostics: Diagnostics,
        keep_unlabelled: bool = False,
    ) -> Split:
        index = None
        annotations: dict[Path, Annotation] = {}
        with self._check_images(subset, diagnostics), diagnostics.handle_errors():
            if index := get_index(subset):
                annotations = self._read_annotations(subset.images, index, diagnostics)
                self._validate_annotations(subset, index.format, annotations.values())

        classes: tuple[str, ...] = ()
        class_indices: dict[str, int] = {}
        category_ids = None
        if index:
            label_counts = Counter(
                box.name for annotation in annotations.values() for box in annotation.boxes
            )
            classes, class_indices = build_class_table(
                label_counts, index.classes, self.scored_classes, self.class_map
            )
            if index.classes and index.category_ids and not self.scored_classes:
                declared_indices = [class_indices[name] for name in index.classes]
                category_ids = tuple(
                    index.category_ids[declared_indices.index(i)] for i in range(len(classes))
                )

        samples = []
        for image, name in get_sample_names(subset.images).items():
            header = self._headers.get(image)
            annotation = annotations.pop(image, None)
            if header and annotation:
                samples.append(
                    build_labelled_sample(image, name, header, annotation, class_indices, diagnostics)
                )
            elif header and (index is None or keep_unlabelled):
                samples.append(Sample(image, name, header.upright_size))

        notes = list(self.notes)
        if subset.official_count not in (None, len(subset.images)):
            notes.append(f"{len(subset.images):,} images, where the benchmark has {subset.official_count:,}")
        if index is None and self.scored_classes:
            notes.append(f"its labels are missing. {self.label_advice}")
        notes += diagnostics.format_notes()
        return Split(self.get_split_name(subset), tuple(samples), classes, tuple(notes), category_ids)

    @pause_garbage_collection()
    def _get_label_index(self, subset: Subset) -> LabelIndex | None:
        if subset.name not in self._indexes:
            index = self.find_labels(subset)
            is_covered = index is not None and any(image in index.entries for image in subset.images)
            self._indexes[subset.name] = index if is_covered else None
        return self._indexes[subset.name]

    @contextmanager
    def _check_images(self, subset: Subset, diagnostics: Diagnostics) -> Iterator[None]:
        """Read the headers while the block runs. On exit, `_headers` has every readable image."""
        if not subset.images:
            raise LpldError(f"{self.root}: its {subset.name!r} split has no images. Add some, or remove it.")
        unchecked = [image for image in subset.images if image not in self._headers]
        with prefetch_headers(unchecked) as headers:
            yield
            progress = track_progress(headers, "Checking images", len(unchecked))
            for header, image in zip(progress, unchecked, strict=True):
                if isinstance(header, LpldError):
                    diagnostics.add_error(header)
                else:
                    self._headers[image] = header

    def _read_annotations(
        self, images: Sequence[Path], index: LabelIndex, diagnostics: Diagnostics
    ) -> dict[Path, Annotation]:
        annotations = {}
        for image in track_progress(images, "Reading labels", len(images)):
            try:
                entry = index.entries.get(image)
                if annotation := entry and index.read(entry):
                    annotations[image] = annotation
                elif not index.missing_is_empty:
                    diagnostics.add_note(UNLABELLED_NOTE, image)
                elif self.scored_classes:
                    raise LpldError(f"{image}: its label file is missing. {self.label_advice}")
                else:
                    diagnostics.add_note("images without a label file, taken to show no objects", image)
                    annotations[image] = Annotation()
            except LpldError as error:
                diagnostics.add_error(error)
        for orphan in index.orphan_labels:
            diagnostics.add_note("labels that belong to no image, skipped", orphan)
        return annotations

    def _validate_annotations(
        self, subset: Subset, label_format: str, annotations: Collection[Annotation]
    ) -> None:
        right_edges = (
            box.x2 for annotation in annotations if not annotation.relative for box in annotation.boxes
        )
        if 0 < max(right_edges, default=0) <= MAX_RELATIVE_COORDINATE:
            raise LpldError(
                f"{self.root}: no box extends beyond the first pixel, so the coordinates seem to be "
                f"fractions of the image. {label_format} labels are in pixels: export them again."
            )
        has_boxes = any(annotation.boxes for annotation in annotations)
        if has_boxes and all(box.crowd for annotation in annotations for box in annotation.boxes):
            raise LpldError(
                f"{self.get_split_name(subset)}: every object has iscrowd=1, so training and evaluation "
                "ignore all of them. CVAT exports masks this way. Set iscrowd to 0 in the label file."
            )


def _has_objects(split: Split) -> bool:
    return any(sample.labels is not None and len(sample.labels.boxes) for sample in split.samples)


def _has_images(subset: Subset) -> bool:
    try:
        return bool(subset.images)
    except LpldError:  # an invalid image list
        return False

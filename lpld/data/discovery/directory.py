"""Opens `dataset=custom`: a directory in any layout, or a dataset YAML."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lpld.config.dataset import DatasetConfig, Side
from lpld.data.annotation import LABEL_FORMATS, MODEL_LABELLED_FILE, LabelIndex, Subset
from lpld.data.classes import YAML_SUFFIXES
from lpld.data.discovery.dataset_yaml import read_dataset_yaml
from lpld.data.discovery.documents import DocumentFinder
from lpld.data.discovery.files import list_files
from lpld.data.discovery.labels import LabelFinder
from lpld.data.discovery.references import ImageIndex
from lpld.data.discovery.splits import (
    SPLIT_DIRECTORIES,
    Layout,
    choose_splits,
    create_yaml_layout,
    find_declared_layout,
    infer_layout,
)
from lpld.data.domain import DataProtocol, Domain
from lpld.data.formats.cityscapes import MASK_SUFFIX, filter_by_fog_level, get_fog_level
from lpld.data.images import create_no_images_error, select_images
from lpld.utils.errors import LpldError


def open_directory(path: Path, config: DatasetConfig, side: Side) -> Domain:
    is_yaml = path.suffix.lower() in YAML_SUFFIXES and path.is_file()
    named_yaml = read_dataset_yaml(path, is_named=True) if is_yaml else None
    root = named_yaml.root if named_yaml else path
    if not root.is_dir():
        raise LpldError(f"dataset.{side}: {path} is a file. Give a directory, and unpack archives first.")
    files = list_files(root)
    images, notes = select_images(files, root)
    explicit_labels = config.get_labels(side)
    label_files = list_files(explicit_labels) if explicit_labels else files

    if named_yaml and named_yaml.locations:
        declared_layout = create_yaml_layout(named_yaml, images, is_named=True)
        if declared_layout is None:
            raise LpldError(f"{path}: its splits hold no images. Correct `path`, or the splits.")
    else:
        declared_layout, yaml_notes = find_declared_layout(root, files, images)
        notes += yaml_notes
    dataset_yaml = path if is_yaml else None
    if declared_layout and declared_layout.dataset_yaml:
        dataset_yaml = dataset_yaml or declared_layout.dataset_yaml
        external_images = _find_external_images(declared_layout, images)
        images += external_images
        if external_images and not explicit_labels:
            label_files = list(dict.fromkeys([*label_files, *_find_parallel_labels(external_images)]))
    if not images:
        raise create_no_images_error(root, notes)

    if ((explicit_labels or root) / MODEL_LABELLED_FILE).exists():
        notes.append(f"the labels are a model's unreviewed detections, as {MODEL_LABELLED_FILE} says")

    documents = DocumentFinder(explicit_labels or root, label_files, ImageIndex(images))
    layout = declared_layout or infer_layout(root, images, documents)
    train, test_candidates = choose_splits(layout.subsets, config.get_splits(side), side, root)
    options = _get_cityscapes_options(config, side, layout, images, label_files)
    if "fog" in options:
        subsets = {subset.name: _filter_fog(subset, config.fog) for subset in (train, *test_candidates)}
        train = subsets[train.name]
        test_candidates = [subsets[subset.name] for subset in test_candidates]
    finder = LabelFinder(root, documents, layout.subsets, config.groups, dataset_yaml)

    def find_labels(subset: Subset) -> LabelIndex | None:
        index = finder.find_labels(subset)
        if index is None and explicit_labels and not any(map(finder.find_labels, (train, *test_candidates))):
            raise LpldError(
                f"{explicit_labels}: holds no {LABEL_FORMATS} labels named like the images in {root}."
            )
        if index and not declared_layout:  # only a list says that an image without a label file was examined
            return replace(index, missing_is_empty=False)
        return index

    return Domain(
        root=root,
        layout=layout.name,
        train_subset=train,
        test_candidates=test_candidates,
        find_labels=find_labels,
        label_advice=f"Labels are {LABEL_FORMATS} files. If they are elsewhere, set dataset.{side}_labels.",
        class_map=config.class_map,
        options=options,
        notes=[*layout.notes, *notes],
    )


def _find_external_images(layout: Layout, images: Sequence[Path]) -> list[Path]:
    """Return the images that a dataset YAML names in addition to `images`."""
    listed_images = {image for subset in layout.subsets.values() for image in subset.images}
    return sorted(listed_images - set(images))


def _find_parallel_labels(images: Sequence[Path]) -> list[Path]:
    """Apply Ultralytics' rule: replace the last `images` directory by `labels`."""
    paths = (Path("/labels/".join(image.as_posix().rsplit("/images/", 1))) for image in images)
    return [label for path in paths if (label := path.with_suffix(".txt")).is_file()]


def _get_cityscapes_options(
    config: DatasetConfig, side: Side, layout: Layout, images: Sequence[Path], label_files: Sequence[Path]
) -> DataProtocol:
    options: DataProtocol = {}
    if any(file.name.lower().endswith(MASK_SUFFIX) for file in label_files):
        options["groups"] = config.groups
    fog_levels = set(map(get_fog_level, images))
    if len(fog_levels - {None}) > 1:
        options["fog"] = config.fog
    if layout.name == SPLIT_DIRECTORIES and None in fog_levels and len(fog_levels) > 1:
        raise LpldError(
            f"{config.get_path(side)}: holds clear and foggy Cityscapes images. Use dataset=city2foggy, or "
            f"give one image directory as dataset.{side} and gtFine as dataset.{side}_labels."
        )
    return options


def _filter_fog(subset: Subset, level: str) -> Subset:
    return replace(subset, list_images=lambda: filter_by_fog_level(subset.images, level))

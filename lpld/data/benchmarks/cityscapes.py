"""Cityscapes and Foggy Cityscapes, in the official layout or converted to VOC."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from lpld.data.annotation import LabelIndex, Subset
from lpld.data.benchmarks import archives
from lpld.data.benchmarks.locator import DatasetLocator, get_voc_list_path, list_voc_images
from lpld.data.discovery.files import list_files
from lpld.data.domain import Domain
from lpld.data.formats.cityscapes import filter_by_fog_level, index_masks
from lpld.data.images import find_images
from lpld.data.text import read_lines
from lpld.utils.errors import LpldError

SPLIT_SIZES = {"train": 2_975, "val": 500}
FOG_LEVEL_COUNT = 3
CONVERTED_TEST_LISTS = {  # by the name of the training list
    "train_s": "test_s",
    "train_t": "test_t",
    "train_city": "val_city",
    "train_foggy_0.02": "val_foggy_0.02",
}


def open_cityscapes(locator: DatasetLocator, foggy: bool) -> Domain:
    config = locator.config
    name = "leftImg8bit_foggy" if foggy else "leftImg8bit"
    fog_options: dict[str, str] = {"fog": config.fog} if foggy else {}
    directory = locator.find_directory(
        lambda path: all((path / name / split).is_dir() for split in SPLIT_SIZES)
    )
    if directory is None:
        return _open_converted(locator, foggy, fog_options)

    def list_images(split: str) -> list[Path]:
        return filter_by_fog_level(find_images(directory / name / split), config.fog)

    def find_labels(subset: Subset) -> LabelIndex | None:
        mask_directory = locator.find_label_directory(directory, "gtFine")
        if not mask_directory.exists():
            return None
        return index_masks(subset.images, list_files(mask_directory), config.groups)

    level_count = FOG_LEVEL_COUNT if foggy and config.fog == "all" else 1
    subsets = [
        Subset(split, partial(list_images, split), level_count * size) for split, size in SPLIT_SIZES.items()
    ]
    return locator.create_domain(
        directory, archives.GT_FINE, subsets, find_labels, groups=config.groups, **fog_options
    )


def _open_converted(locator: DatasetLocator, foggy: bool, fog_options: dict[str, str]) -> Domain:
    """Open the VOC conversion that many papers use."""
    official_archives = archives.FOGGY_CITYSCAPES if foggy else archives.CITYSCAPES
    find_train_list = partial(_find_train_list, foggy=foggy)
    directory = locator.find_directory(
        lambda path: locator.is_named(path, "fog") == foggy and find_train_list(path)
    )
    directory = directory or locator.require_directory(official_archives, find_train_list)
    if locator.config.groups != "object":
        raise LpldError(
            f"{directory}: a VOC copy does not mark groups. dataset.groups needs the official gtFine."
        )

    def list_images(list_name: str) -> list[Path]:
        return filter_by_fog_level(list_voc_images([directory], list_name), locator.config.fog)

    train_name = str(find_train_list(directory))
    test_name = CONVERTED_TEST_LISTS[train_name]
    train = Subset(train_name, partial(list_images, train_name), SPLIT_SIZES["train"])
    subsets = [train]
    notes = []
    if locator.side == "target" or get_voc_list_path(directory, test_name).is_file():
        test = Subset(test_name, partial(list_images, test_name), SPLIT_SIZES["val"])
        if leaked := set(train.images) & set(test.images):
            train = replace(train, list_images=list(set(train.images) - leaked).copy)
            notes.append(
                f"images of {test_name} that {train_name} lists too, not trained on: {len(leaked):,}"
            )
        subsets = [train, test]
    domain = locator.create_domain(
        directory, official_archives, subsets, locator.index_voc_labels, **fog_options
    )
    return replace(domain, layout="converted to VOC", notes=notes)


def _find_train_list(directory: Path, foggy: bool) -> str | None:
    """List names vary between copies, so the image ids distinguish clear from foggy."""
    for name in CONVERTED_TEST_LISTS:
        path = get_voc_list_path(directory, name)
        if path.is_file():
            _, first_id = next(read_lines(path), (0, ""))
            if "leftimg8bit" in first_id.lower() and ("foggy" in first_id.lower()) == foggy:
                return name
    return None

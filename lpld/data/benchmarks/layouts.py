"""Opens one side of a benchmark such as `dataset=voc2clipart`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from lpld.config.dataset import DatasetConfig, Side
from lpld.data.annotation import LabelIndex, Subset
from lpld.data.benchmarks import archives
from lpld.data.benchmarks.bdd100k import open_bdd100k
from lpld.data.benchmarks.cityscapes import open_cityscapes
from lpld.data.benchmarks.locator import DatasetLocator, get_voc_list_path, list_voc_images, pair_by_stem
from lpld.data.classes import CITYSCAPES_CLASSES, VOC_CLASSES
from lpld.data.domain import Domain
from lpld.data.formats.kitti import read_kitti
from lpld.data.images import find_images
from lpld.utils.errors import LpldError

ART_CLASSES = ("bicycle", "bird", "car", "cat", "dog", "person")
DATASET_CLASSES = {
    "voc": VOC_CLASSES,
    "clipart": VOC_CLASSES,
    "watercolor": ART_CLASSES,
    "comic": ART_CLASSES,
    "bdd": tuple(name for name in CITYSCAPES_CLASSES if name != "train"),
}
BENCHMARK_CLASSES = {  # for the datasets that are not in DATASET_CLASSES
    "city2foggy": CITYSCAPES_CLASSES,
    "city2bdd": CITYSCAPES_CLASSES,
    "kitti2city": ("car",),
    "sim2city": ("car",),
}


def open_benchmark(config: DatasetConfig, data_root: Path | None, side: Side) -> Domain:
    root = config.get_path(side) or data_root
    if root is None:
        raise LpldError(
            f"dataset={config.name} needs the directory that holds the unpacked archives. "
            "Give data_root=DIR, or set LPLD_DATA in .env."
        )
    source_name, target_name = config.name.split("2")
    name = source_name if side == "source" else target_name
    classes = DATASET_CLASSES.get(name) or BENCHMARK_CLASSES[config.name]
    return OPENERS[name](DatasetLocator(config, side, root, data_root, classes))


def _open_voc(locator: DatasetLocator) -> Domain:
    def has_list(directory: Path, name: str = "trainval") -> bool:
        return get_voc_list_path(directory, name).is_file()

    devkit = locator.find_directory(lambda path: has_list(path / "VOC2007") and has_list(path / "VOC2012"))
    if devkit is None and locator.root.name == "VOC2012" and has_list(locator.root):
        devkit = locator.root.parent
    devkit = devkit or locator.require_directory(archives.VOC, lambda path: has_list(path / "VOC2012"))
    voc2007 = devkit / "VOC2007"
    voc2012 = devkit / "VOC2012"
    has_voc2007 = has_list(voc2007)
    if has_voc2007:
        subsets = [
            Subset("2007+2012 trainval", partial(list_voc_images, [voc2007, voc2012], "trainval"), 16_551)
        ]
    else:
        subsets = [Subset("2012 trainval", partial(list_voc_images, [voc2012], "trainval"), 11_540)]
    if has_list(voc2007, "test"):  # a separate archive, used only to score the source model
        subsets.append(Subset("2007 test", partial(list_voc_images, [voc2007], "test"), 4_952))
    domain = locator.create_domain(devkit, archives.VOC, subsets, locator.index_voc_labels)
    if has_voc2007:
        return domain
    note = "VOC 2007 is missing, so training uses VOC 2012 alone; the paper trains on both"
    return replace(domain, options={"voc2007": "missing"}, notes=[note])


def _open_art(style: str, split_size: int, locator: DatasetLocator) -> Domain:
    directory = locator.require_directory(
        archives.ART[style],
        lambda path: locator.is_named(path, style) and get_voc_list_path(path, "test").is_file(),
    )
    split = locator.config.split
    if split == "all":
        subsets = [
            Subset("train+test", partial(list_voc_images, [directory], "train", "test"), 2 * split_size)
        ]
    else:
        subsets = [
            Subset(name, partial(list_voc_images, [directory], name), split_size)
            for name in ("train", "test")
        ]
    return locator.create_domain(
        directory, archives.ART[style], subsets, locator.index_voc_labels, split=split
    )


def _open_sim10k(locator: DatasetLocator) -> Domain:
    def is_sim10k(directory: Path) -> bool:
        is_pascal_voc = (
            get_voc_list_path(directory, "trainval").is_file() or directory.parent.name == "VOCdevkit"
        )
        has_archive_name = directory.name == "VOC2012" and not is_pascal_voc
        is_named = locator.is_named(directory, "sim") or get_voc_list_path(directory, "trainval10k").is_file()
        return (directory / "JPEGImages").is_dir() and (has_archive_name or is_named)

    directory = locator.require_directory(archives.SIM10K, is_sim10k)
    if get_voc_list_path(directory, "trainval10k").is_file():
        subset = Subset("trainval10k", partial(list_voc_images, [directory], "trainval10k"), 10_000)
    else:
        subset = Subset("all", partial(find_images, directory / "JPEGImages"), 10_000)
    return locator.create_domain(directory, archives.SIM10K, [subset], locator.index_voc_labels)


def _open_kitti(locator: DatasetLocator) -> Domain:
    directory = locator.require_directory(archives.KITTI, lambda path: (path / "training/image_2").is_dir())

    def find_labels(subset: Subset) -> LabelIndex:
        label_directory = locator.find_label_directory(directory, "training/label_2")
        return LabelIndex("KITTI", pair_by_stem(subset.images, [label_directory], ".txt"), read_kitti)

    subset = Subset("training", partial(find_images, directory / "training/image_2"), 7_481)
    return locator.create_domain(directory, archives.KITTI, [subset], find_labels)


OPENERS: dict[str, Callable[[DatasetLocator], Domain]] = {
    "city": partial(open_cityscapes, foggy=False),
    "foggy": partial(open_cityscapes, foggy=True),
    "kitti": _open_kitti,
    "sim": _open_sim10k,
    "voc": _open_voc,
    "clipart": partial(_open_art, "clipart", 500),
    "watercolor": partial(_open_art, "watercolor", 1_000),
    "comic": partial(_open_art, "comic", 1_000),
    "bdd": open_bdd100k,
}

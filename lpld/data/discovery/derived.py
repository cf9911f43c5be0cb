"""Detects images that were derived from other images: previews, masks, thumbnails and training plots."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from lpld.data.discovery.roles import find_role_word
from lpld.data.paths import get_relative_parts, split_words

Directory = tuple[str, ...]  # path components below the dataset root

AUXILIARY_DIRECTORIES = frozenset(
    {"annotations", "labels", "gtfine", "gtcoarse", "segmentationclass", "segmentationobject"}
    | {"disparity", "leftimg8bit_transmittance", "rightimg8bit", "image_3", "prev_2", "prev_3"}
)
IMAGE_DIRECTORIES = frozenset({"images", "jpegimages"})
PREVIEW_WORDS = frozenset(
    {"visualization", "visualizations", "visualisation", "visualisations", "visualized", "viz"}
    | {"preview", "previews", "thumbnail", "thumbnails", "thumbs"}
)
# These words also name real data, so they count only if all the images have namesakes elsewhere.
AMBIGUOUS_WORDS = frozenset(
    {"vis", "drawn", "annotated", "overlay", "overlays", "boxes", "bboxes", "masks", "segmentation", "depth"}
    | {"predict", "predictions", "detections", "results", "output", "outputs", "analytics"}
)
# Files that identify a LabelMe export of one image, and a training run of Ultralytics or YOLOv5.
TOOL_OUTPUT_FILES = frozenset(
    {"label_viz.png", "labels_correlogram.jpg", "train_batch0.jpg", "val_batch0_pred.jpg"}
)
DERIVED_ENDINGS = (
    "vis",
    "viz",
    "preview",
    "thumb",
    "thumbnail",
    "overlay",
    "annotated",
    "mask",
    "depth",
    "pred",
)
DERIVED_STEM = re.compile(rf"(.+)[_.-](?:{'|'.join(DERIVED_ENDINGS)})")


def find_derived_images(images: Sequence[Path], root: Path) -> set[Path]:
    """Return the subset of `images` that is not input data. It is never all of them."""
    by_directory: dict[Directory, list[Path]] = defaultdict(list)
    for image in images:
        by_directory[get_relative_parts(image, root)[:-1]].append(image)

    derived: set[Path] = set()
    for directory in _find_derived_directories(by_directory):
        derived.update(by_directory.pop(directory))
    for directory_images in by_directory.values():
        stems = {image.stem for image in directory_images}
        matches = (DERIVED_STEM.fullmatch(stem) for stem in stems if stem.endswith(DERIVED_ENDINGS))
        derived_stems = {match[0] for match in matches if match and match[1] in stems}
        if derived_stems:
            derived.update(image for image in directory_images if image.stem in derived_stems)
    return derived if len(derived) < len(images) else set()


def _find_derived_directories(by_directory: Mapping[Directory, Sequence[Path]]) -> list[Directory]:
    derived, ambiguous, inputs = [], [], []
    for directory, images in by_directory.items():
        words = {word for part in directory for word in split_words(part)}
        if (
            not AUXILIARY_DIRECTORIES.isdisjoint(map(str.lower, directory))
            or words & PREVIEW_WORDS
            or any(image.name in TOOL_OUTPUT_FILES for image in images)
        ):
            derived.append(directory)
        elif words & AMBIGUOUS_WORDS or "mask" in map(str.lower, directory):
            ambiguous.append(directory)
        else:
            inputs.append(directory)
    derived += _find_copies_of_image_directories(inputs, by_directory)
    if not ambiguous:
        return derived

    input_stems = {image.stem for directory in inputs for image in by_directory[directory]}
    for directory in ambiguous:
        # `vis/` beside `ir/` is the visible band, and `mask/` beside `no_mask/` is a class.
        needs_image_directory = not {"vis", "mask"}.isdisjoint(map(str.lower, directory))
        if needs_image_directory and not any(map(_is_main_image_directory, inputs)):
            continue
        if all(_get_original_stem(image) in input_stems for image in by_directory[directory]):
            derived.append(directory)
    return derived


def _find_copies_of_image_directories(
    directories: Sequence[Directory], by_directory: Mapping[Directory, Sequence[Path]]
) -> list[Directory]:
    """Return the directories beside `images/` or `JPEGImages/` that only repeat its file names."""
    if len(directories) < 2:
        return []
    stems_by_parent: dict[Directory, set[str]] = defaultdict(set)
    others = []
    for directory in directories:
        depths = [depth for depth, part in enumerate(directory) if part.lower() in IMAGE_DIRECTORIES]
        if depths:
            stems_by_parent[directory[: depths[0]]].update(image.stem for image in by_directory[directory])
        else:
            others.append(directory)

    copies = []
    for directory in others:
        for depth, part in enumerate(directory):
            words = split_words(part)
            is_second_image_set = "images" in words and "with" not in words  # but not images_with_labels
            stems = stems_by_parent.get(directory[:depth])
            if not stems or is_second_image_set or find_role_word([part]):
                continue
            if all(_get_original_stem(image) in stems for image in by_directory[directory]):
                copies.append(directory)
                break
    return copies


def _is_main_image_directory(directory: Directory) -> bool:
    return not directory or not IMAGE_DIRECTORIES.isdisjoint(map(str.lower, directory))


def _get_original_stem(image: Path) -> str:
    match = DERIVED_STEM.fullmatch(image.stem)
    return match[1] if match else image.stem

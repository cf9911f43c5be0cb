"""Turns annotations into samples: one coordinate frame per image, one class list, every change counted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lpld.data.annotation import Annotation
from lpld.data.classes import canonicalize_class_name
from lpld.data.diagnostics import Diagnostics
from lpld.data.images import ImageHeader
from lpld.data.paths import count_common_prefix, normalize_name
from lpld.data.sample import Labels, Sample

ROUNDING_TOLERANCE = 1.0  # pixels; formats differ by this much in origin and rounding
MIN_BOX_SIDE = 0.01  # pixels; a thinner box has no width in fp32
ASPECT_RATIO_TOLERANCE = 0.02


def build_class_table(
    label_counts: Counter[str],
    declared_classes: Sequence[str] | None,
    scored_classes: Sequence[str] | None,
    class_map: Mapping[str, str],
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the split's classes, and the class index of each name in the labels that is kept.

    The classes are a benchmark's `scored_classes`, or else the format's `declared_classes`, or else the
    names in `label_counts`, where `Car` and `car` are one class with the more frequent spelling.
    """
    synonyms = {normalize_name(name): new_name for name, new_name in class_map.items()}
    normalize = canonicalize_class_name if scored_classes else normalize_name

    def apply_class_map(name: str) -> str:
        return synonyms.get(normalize_name(name), name)

    fixed_classes = scored_classes or declared_classes
    by_frequency = sorted(label_counts, key=lambda name: (-label_counts[name], name))
    spellings: dict[str, str] = {}
    for name in map(apply_class_map, fixed_classes or by_frequency):
        spellings.setdefault(normalize(name), name)
    keys = list(spellings) if fixed_classes else sorted(spellings)

    key_indices = {key: index for index, key in enumerate(keys)}
    class_indices = {}
    for name in [*label_counts, *(declared_classes or ())]:
        if (key := normalize(apply_class_map(name))) in key_indices:
            class_indices[name] = key_indices[key]
    return tuple(spellings[key] for key in keys), class_indices


def get_sample_names(sorted_images: Sequence[Path]) -> dict[Path, str]:
    """Return the path of each image relative to the common parent directory."""
    depth = count_common_prefix(sorted_images[0].parts[:-1], sorted_images[-1].parts[:-1])
    return {image: "/".join(image.parts[depth:]) for image in sorted_images}


def build_labelled_sample(
    image: Path,
    name: str,
    header: ImageHeader,
    annotation: Annotation,
    class_indices: Mapping[str, int],
    diagnostics: Diagnostics,
) -> Sample:
    upright = annotation.size != header.stored_size or header.stored_size == header.upright_size
    size = header.upright_size if upright else header.stored_size
    if header.orientation != 1:
        frame = "taken to fit the rotated image" if upright else "found to fit the stored pixels"
        diagnostics.add_note(f"images with an EXIF rotation, labels {frame}", image)
    scale_x, scale_y = _get_scale(image, annotation, size, diagnostics)
    for note in annotation.notes:
        diagnostics.add_note(note, image)

    width, height = size
    rows = []
    for class_name, x1, y1, x2, y2, difficult, crowd in annotation.boxes:
        corners = x1, y1, x2, y2 = x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y
        crosses_border = x1 < 0 or y1 < 0 or x2 > width or y2 > height
        if crosses_border:
            corners = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
        left, top, right, bottom = corners
        if class_name not in class_indices:
            diagnostics.add_note(f"objects of the unscored class {class_name!r}, skipped", image)
        elif x2 - x1 < MIN_BOX_SIDE or y2 - y1 < MIN_BOX_SIDE:
            diagnostics.add_note("empty boxes, skipped", image)
        elif right - left < MIN_BOX_SIDE or bottom - top < MIN_BOX_SIDE:
            diagnostics.add_note("boxes outside their image, skipped", image)
        else:
            if crosses_border and max(-x1, -y1, x2 - width, y2 - height) > ROUNDING_TOLERANCE:
                diagnostics.add_note("boxes that cross their image's edge, clipped", image)
            rows.append((left, top, right, bottom, class_indices[class_name], difficult, crowd))
    table = np.array(rows, np.float32).reshape(-1, 7)
    labels = Labels(table[:, :4].copy(), table[:, 4].astype(np.int64), table[:, 5] > 0, table[:, 6] > 0)
    return Sample(image, name, size, labels, upright, annotation.image_id)


def _get_scale(
    image: Path, annotation: Annotation, size: tuple[int, int], diagnostics: Diagnostics
) -> tuple[float, float]:
    """Return the x and y factors from the label file's coordinates to the image's pixels."""
    if annotation.relative:
        return size
    if annotation.size is None or annotation.size == size:
        return 1, 1
    width, height = size
    scale_x = width / annotation.size[0]
    scale_y = height / annotation.size[1]
    boxes_fit = all(max(box.x2 - width, box.y2 - height) <= ROUNDING_TOLERANCE for box in annotation.boxes)
    # A resized copy keeps the aspect ratio or leaves boxes outside. Otherwise the stated size is wrong.
    is_resized = abs(scale_x / scale_y - 1) < ASPECT_RATIO_TOLERANCE or not boxes_fit
    outcome = "scaled to the image" if is_resized else "kept as they are"
    diagnostics.add_note(f"images whose labels state another size, boxes {outcome}", image)
    return (scale_x, scale_y) if is_resized else (1, 1)

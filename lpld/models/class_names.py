"""Class names for the outputs of an imported detector."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lpld.data.classes import CLASS_PRESETS, COCO_CLASSES, resolve_class_names
from lpld.utils.errors import LpldError

UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_ID_COUNT = len(COCO_CLASSES) + len(UNUSED_COCO_IDS)
PRESET_BY_CLASS_COUNT = {len(names): name for name, names in CLASS_PRESETS.items()} | {COCO_ID_COUNT: "coco"}
BACKGROUND_NAME = re.compile(r"(?i)_*(background|bg|no[ _-]?object|unused 0)_*")
# The keys under which training scripts store class names in a checkpoint.
CLASS_NAMES_KEY = re.compile(
    r"(?i)(thing_)?classes|(class_?|label_?|category_)?names|class_(list|labels)|categories|labels"
    r"|(label|class)_map(ping)?|(idx?|index)(2|_to_)(label|class|name)|(label|class|name)(2|_to_)(idx?|index)"
)


def fit_class_names(names: Sequence[str] | None, class_count: int, origin: object) -> tuple[str, ...]:
    """One name for each of a head's `class_count` foreground outputs. `names` may include the background."""
    if class_count < 1:
        raise LpldError(
            f"{origin}: its classifier has no class besides the background. Give a trained model."
        )
    foreground = remove_background_name(tuple(names or ()), class_count)
    if foreground == COCO_CLASSES and class_count == COCO_ID_COUNT:
        # The head has an output for each id. The unused outputs stay, since the softmax includes them.
        used_names = iter(COCO_CLASSES)
        return tuple(
            f"unused {coco_id}" if coco_id in UNUSED_COCO_IDS else next(used_names)
            for coco_id in range(1, class_count + 1)
        )
    if len(foreground) == class_count:
        return foreground
    cause = f"but classes= names {len(foreground)}" if names else "and carries no names for them"
    hint = ""
    if class_count in PRESET_BY_CLASS_COUNT:
        hint = f" If they are the usual {class_count}, that is classes={PRESET_BY_CLASS_COUNT[class_count]}."
    elif class_count == 2 and foreground == ("car",):
        hint = " For the LPLD and IRG authors' KITTI model, that is classes=[car,background]."
    raise LpldError(
        f"{origin}: has {class_count} classes besides the background, {cause}. "
        f"Name them in the order of training: classes=[a,b,...] or classes=FILE.{hint}"
    )


def remove_background_name(names: tuple[str, ...], class_count: int) -> tuple[str, ...]:
    """A plain `background` is removed only if it is surplus: some models have a class of that name."""
    if len(names) == class_count + 1:
        if BACKGROUND_NAME.fullmatch(names[0]):
            return names[1:]
        if BACKGROUND_NAME.fullmatch(names[-1]):
            return names[:-1]
    return tuple(name for name in names if name != "__background__")


def parse_stored_names(value: Any) -> tuple[str, ...] | None:
    """The names in a list, a mapping between names and indices, or COCO categories; otherwise None."""
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        value = {str(category.get("id")): category.get("name") for category in value}
    if isinstance(value, Mapping):
        value = _sort_names_by_index(value)
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        return None
    try:
        return resolve_class_names(value)
    except LpldError:  # empty or repeated names: the user has to give classes=
        return None


def _sort_names_by_index(mapping: Mapping[Any, Any]) -> list[Any] | None:
    """None unless the indices are consecutive, since a gap leaves the order of the outputs open."""
    if all(isinstance(index, int) for index in mapping.values()):
        mapping = {index: name for name, index in mapping.items()}
    if not all(str(index).isdecimal() for index in mapping):
        return None
    names = {int(index): name for index, name in mapping.items()}
    first_index = 0 if 0 in names else 1
    return [names.get(index) for index in range(first_index, first_index + len(names))]

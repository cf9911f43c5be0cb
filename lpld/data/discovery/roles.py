"""Recognises split names in the names of files and directories."""

import re
from collections.abc import Iterable

from lpld.data.paths import normalize_name, split_words

ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}
SPLIT_DIRECTORY = re.compile(r"(?:obj_)?([a-z]+)[ _-]?(?:\d{4}|data|set|images)?")


def normalize_split_name(name: str) -> str:
    """Map `Valid` and `validation` to `val`. Other names are only normalized."""
    return ROLES.get(normalize_name(name), normalize_name(name))


def find_directory_role(parts: Iterable[str]) -> str | None:
    """Return the role of the first component that is a split name as a whole, like `valid` or `train2017`."""
    for part in parts:
        match = SPLIT_DIRECTORY.fullmatch(part.lower())
        if match and match[1] in ROLES:
            return ROLES[match[1]]
    return None


def find_role_word(parts: Iterable[str]) -> str | None:
    """Return the role of the first word that is a split name, as in `instances_val.json`."""
    words = (word for part in parts for word in _split_role_words(part))
    return next((ROLES[word] for word in words if word in ROLES), None)


def remove_role_words(part: str) -> tuple[str, ...]:
    return tuple(word for word in _split_role_words(part) if word not in ROLES)


def roles_conflict(first: str | None, second: str | None) -> bool:
    """Whether two roles name disjoint splits."""
    if first is None or second is None or first == second:
        return False
    return "trainval" not in (first, second) or "test" in (first, second)


def _split_role_words(part: str) -> list[str]:
    return split_words(part.replace("TrainVal", "Trainval"))
